"""Planning the portable GEMM: its matrix instruction, its tile, its split-K and its launch."""

import math
import operator
from typing import NamedTuple

import torch
import triton.language as tl

from fewbits._compat import is_known_triton
from fewbits._formats import ELEMENTS, WHOLE, Format, as_format
from fewbits._ir import tensors_of
from fewbits._kernels.common import evaluator
from fewbits._kernels.common.gemm import split_k
from fewbits._kernels.common.gemm.arguments import GemmArguments, gemm_plan, most_tiles, shares_scale
from fewbits._kernels.common.gemm.scale_placement import factored
from fewbits._kernels.common.tile_eval import TensorView, with_literals
from fewbits._kernels.portable.gemm.kernel import GemmConfig, GemmOperand, gemm_kernel
from fewbits._kernels.problems import INT32_K, Gemm, Operand, Plan
from fewbits._kernels.runtime.launch import Launch
from fewbits._kernels.runtime.pdl import pdl_mode
from fewbits._kernels.runtime.target import Target

# Which matrix instruction multiplies two formats on a target.

BLOCK_SCALED, FP8, INT8 = "block-scaled", "FP8", "int8"
_SCALED_BLOCKS = {"e8m0": 32, "e4m3": 16}  # what a block-scaled instruction takes
_LEAST_K = 32  # of an instruction for 8-bit elements

Kind = Format | torch.dtype


class MatrixInstruction(NamedTuple):
    name: str  # one of the three above, or that of a floating dtype
    native: bool  # whether the hardware knows both formats. Otherwise the kernel dequantizes, or applies MX scales

    @property
    def dtype(self) -> torch.dtype | None:
        """What quantized operands are dequantized to, or None if it takes their elements as they are stored."""
        return None if self.name in (BLOCK_SCALED, FP8, INT8) else getattr(torch, self.name)

    def __str__(self) -> str:
        return f"{self.name} instructions ({'native' if self.native else 'emulated'})"


def instruction(x: Kind | str, w: Kind | str, target: Target, k: int | None = None) -> MatrixInstruction:
    """The best instruction that takes both operands exactly. Each is a format, or the dtype of a plain tensor."""
    kinds = [each if isinstance(each, torch.dtype) else as_format(each) for each in (x, w)]
    formats = [each for each in kinds if isinstance(each, Format)]
    if plain := [each for each in kinds if isinstance(each, torch.dtype)]:
        return _floating(plain[0], target, native=not formats)
    elements, scales = {each.element for each in formats}, {each.scale for each in formats}
    blocks = [_k_block(each, k) for each in formats]
    mixed = len(elements) > 1
    if (
        len(scales) == 1
        and formats[0].scale in target.block_scales
        and set(blocks) == {_SCALED_BLOCKS[formats[0].scale]}
        and (target.mixes_block_scaled_widths or len({ELEMENTS[each].bits for each in elements}) == 1)
    ):
        return MatrixInstruction(BLOCK_SCALED, True)
    if math.gcd(*blocks) % _LEAST_K == 0:
        if elements <= {"e4m3", "e5m2"} and (target.mixes_fp8 if mixed else target.multiplies_fp8):
            return MatrixInstruction(FP8, "e8m0" not in scales)
        if all(map(is_symmetric_int8, formats)) and target.has_matrix_instruction:
            return MatrixInstruction(INT8, True)
    return _floating(torch.bfloat16 if "e8m0" in scales else torch.float16, target, native=False)


def is_symmetric_int8(format: Format | None) -> bool:
    return format is not None and format.element == "int8" and not format.zero_point


def _floating(dtype: torch.dtype, target: Target, native: bool) -> MatrixInstruction:
    if dtype == torch.bfloat16 and not target.multiplies_bf16:
        return MatrixInstruction("float32", False)
    return MatrixInstruction(str(dtype).removeprefix("torch."), native)


def _k_block(format: Format, k: int | None) -> int:
    """0 if one scale covers all of K."""
    block = WHOLE if format.block is None else (1, *format.block)[-1]
    return 0 if block == WHOLE or (k is not None and block >= k) else block


# The tile of the portable GEMM, from a target's limits. Problems here are `factored`.

FEW_ROWS, SOME_ROWS = 16, 256  # the most that the two smaller tiles are chosen for
LONGEST_STEP = 128
LARGE_TILE_REGISTERS = 1 << 16
RESIDENT_THREADS = 512  # as many as have 128 registers each


class GemmTile(NamedTuple):
    """What one CTA multiplies, and with what."""

    x_rows: int
    w_rows: int  # of each w
    warps: int
    stages: int  # the most
    boxes: int = 1  # the rows of x are multiplied in this many parts, whose products share their registers
    resident: int = 1  # the CTAs that must fit on an SM at once


def is_stored(operand: Operand, chosen: MatrixInstruction) -> bool:
    """Whether the instruction takes an operand as it lies in memory."""
    return operand.data is not None and operand.dtype == chosen.dtype


def sums_of(problem: Gemm) -> tl.dtype:
    """The type of the accumulators. Without an instruction for int8, the product of one step is exact in fp32."""
    if not all(is_symmetric_int8(each.format) and each.scale is None for each in (problem.x, *problem.w)):
        return tl.float32
    return tl.int32 if problem.k < INT32_K else tl.int64


def choose_tile(problem: Gemm, target: Target, chosen: MatrixInstruction, rows: int) -> GemmTile:
    """With `batch_invariant` no tile is so small that it changes the instruction, its operands' order or the step."""
    least, w = _least_rows(target, chosen), problem.w[0]
    columns, stages = max(64, problem.block, least), 4 if target.copies_asynchronously else 2
    if rows <= FEW_ROWS and not target.batch_invariant:
        return GemmTile(FEW_ROWS, columns, 4, 6 if target.copies_asynchronously else 2)
    wide = chosen.dtype == torch.float32 or sums_of(problem) == tl.int64
    small = rows <= SOME_ROWS or wide or target.registers < LARGE_TILE_REGISTERS
    if len(problem.w) > 1 and columns > 64 and _is_cramped(target):
        return GemmTile(64, columns, 16, stages)
    if small and not (target.batch_invariant and least > 64):
        # With 8-bit `mma.sync`, eight warps that share x are 1.2 times as fast as four, in sm89's PTX on an H200.
        if chosen.name in (FP8, INT8) and least == FEW_ROWS and target.copies_asynchronously and not wide:
            columns = max(columns, 128 // len(problem.w))
        return GemmTile(64, columns, columns // 16, stages)
    # A step's product doubles the accumulators.
    warps = 16 if target.repeats_operands or (chosen.name == FP8 and _is_cramped(target)) else 8
    if len(problem.w) > 1:
        return GemmTile(max(8192 // columns, least), columns, warps, stages)
    # A warpgroup's FP8 instruction is awaited at every step, so it takes a second CTA to keep it busy. On an H100
    # that is 1.2 to 1.3 times as fast. Two boxes leave no registers for a scale in every column.
    awaited = chosen.name == FP8 and least > FEW_ROWS and not target.has_tensor_memory
    if awaited and (w.scale is None or shares_scale(problem, w, 128)):
        return GemmTile(128, 128, 4, 3, boxes=2, resident=2)
    if w.zero_point is not None and least == FEW_ROWS and target.copies_asynchronously:  # the widest tile would spill
        return GemmTile(128, columns, warps, stages)
    return GemmTile(128, 128, warps, stages)


def swaps_ab(problem: Gemm, target: Target, chosen: MatrixInstruction, rows: int) -> bool:
    """Whether w is to be the instruction's first operand, beside a box of `rows` of x.

    A dequantized tile stays in registers only as the first. The second goes through shared memory, which suits it
    better where several warps would each have to dequantize it: with many rows, and an instruction of one warp.
    On AMD a thread has few rows of the first operand and many of the second, and loads a scale for each.
    """
    if target.vendor == "hip" and problem.w[0].scale is not None and problem.x.scale is None:
        return True
    once = rows <= FEW_ROWS or (target.instruction_rows > FEW_ROWS and is_stored(problem.x, chosen))
    return rows < _least_rows(target, chosen) or (once and not is_stored(problem.w[0], chosen))


def step_of(problem: Gemm, target: Target, chosen: MatrixInstruction, tile: GemmTile) -> int:
    """128 bytes of the instruction's type, or more for few rows, whose time goes on reading a narrower w."""
    if chosen.name == BLOCK_SCALED:
        return LONGEST_STEP
    step, operands = LONGEST_STEP // (chosen.dtype or torch.int8).itemsize, (problem.x, *problem.w)
    if chosen.dtype and tile.x_rows <= FEW_ROWS and problem.w[0].format:
        step *= 2
    if _is_cramped(target) and tile.x_rows > FEW_ROWS and not all(_in_runs(problem, each, step) for each in operands):
        step //= 2
    scales = [each.scale for each in operands if each.scale is not None]
    return math.gcd(step, *(problem.access(each).blocks[2] for each in scales))


def occupancy(problem: Gemm, target: Target, chosen: MatrixInstruction, tile: GemmTile, step: int) -> tuple[int, int]:
    """The stages that shared memory holds, and how many CTAs then fit on an SM."""
    stage, dequantized = 1, 0  # an operand may have no tensors
    for i, operand in enumerate((problem.x, *problem.w)):
        rows = tile.w_rows if i else tile.x_rows
        for slot in tensors_of(operand.value) + ([] if operand.scale is None else [operand.scale]):
            access = problem.access(slot)
            block = access.blocks[2]
            if slot != operand.data and (block >= problem.k or block % step == 0):
                values = 1
            else:  # each element loads its own copy of a block that straddles steps
                values = step // block if step % block == 0 else step
            stage += rows * max(values * access.layout.dtype.itemsize, 4)
        if chosen.dtype and not is_stored(operand, chosen):  # it may change its layout through shared memory
            dequantized += rows * step * chosen.dtype.itemsize
    # For a warp's instruction one of Triton's stages is in registers. More that are to be dequantized would spill.
    spare = int(target.instruction_rows == FEW_ROWS and not (dequantized and target.copies_asynchronously))
    stages = max(min((target.shared_memory // tile.resident - dequantized) // stage + spare, tile.stages), 1)
    taken, threads = max(stages - spare, 1) * stage + dequantized, tile.warps * target.warp_size
    return stages, max(min(target.shared_memory // taken, RESIDENT_THREADS // threads), 1)


def _is_cramped(target: Target) -> bool:
    """Whether the next step waits in registers, and warps are narrow, so that each thread has more of it."""
    return not target.copies_asynchronously and target.warp_size == 32


def _in_runs(problem: Gemm, operand: Operand, step: int) -> bool:
    """Whether every step of it is whole, aligned runs of 16 bytes, which take the fewest registers to load."""
    is_whole = step >= _LEAST_K and problem.k % step == 0
    return is_whole and operand.data is not None and problem.access(operand.data).is_aligned(2)


def _least_rows(target: Target, chosen: MatrixInstruction) -> int:
    """Of the instruction's first operand."""
    return 128 if chosen.name == BLOCK_SCALED and target.has_tensor_memory else target.instruction_rows


# The launch.

_TRITON_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, None: None}


def plan_fastest(problem: Gemm, target: Target) -> Plan:
    """W4A16 on NVIDIA has a kernel of its own, in Gluon, which is imported only with a Triton that is known."""
    if target.has_mma_sync and is_known_triton() and not _outruns_mma_sync(problem, target):
        from fewbits._kernels.mma_sync import plan as mma_sync

        if choice := mma_sync.chosen(problem, target):
            return mma_sync.plan_gemm(problem, target, choice, "portable")
    return plan_gemm(problem, target)


def _outruns_mma_sync(problem: Gemm, target: Target) -> bool:
    """Whether there are rows enough for sm100's own matrix instruction to be the faster."""
    return target.has_tensor_memory and (target.batch_invariant or _typical_rows(problem) > 64)


def _typical_rows(problem: Gemm) -> int:
    return problem.groups.expected_rows if problem.groups else problem.shape[1]


def plan_gemm(problem: Gemm, target: Target, tile: GemmTile | None = None) -> Plan:
    chosen = instruction(_kind(problem.x), _kind(problem.w[0]), target, problem.k)
    problem = factored(problem, chosen.dtype)
    operands, groups = (problem.x, *problem.w), problem.groups
    rows, sums = _typical_rows(problem), sums_of(problem)
    own_sums = tl.int32 if chosen.name == INT8 else tl.float32  # the instruction's
    tile = tile or choose_tile(problem, target, chosen, rows)
    step = step_of(problem, target, chosen, tile)
    stages, resident = occupancy(problem, target, chosen, tile, step)
    tiles = most_tiles(problem, tile.x_rows, tile.w_rows)
    # The hand-over of parts is tested on NVIDIA's memory model.
    may_split = rows <= SOME_ROWS and target.vendor != "hip" and not (groups or target.batch_invariant)
    may_split &= sums != tl.int64
    splits = _splits(tiles, problem.k, target) if may_split else 1
    scratch = split_k.scratch_layout(tiles, splits, tile.x_rows * tile.w_rows * len(problem.w))
    arguments = GemmArguments(problem, target)
    x, *w = [_operand(problem, arguments, chosen, each, tile, step, target) for each in operands]
    epilogue = arguments.tile_program(problem.epilogue, problem.shape)
    rest = arguments.tile_program(problem.rest, problem.shape) if problem.rest else None
    config = GemmConfig(
        x=x,
        w=w[0],
        second_w=w[1] if w[1:] else None,
        boxes=tile.boxes,
        step=step,
        stages=stages,
        dot=_TRITON_TYPES[chosen.dtype],
        sums=sums,
        block_scaled=chosen.name == BLOCK_SCALED,
        promotes=chosen.name == FP8 or sums != own_sums or any(each.scale is not None for each in operands),
        swap_ab=swaps_ab(problem, target, chosen, tile.x_rows // tile.boxes),
        native=target.converts_fp8,
        may_split=may_split,
        masked=bool(groups and groups.masked),
        along_k=bool(groups and groups.along_k),
        factors=() if target.copies_asynchronously else _factors(arguments.views),
        epilogue=epilogue,
        rest=rest,
    )
    num_ctas = min(tiles, target.num_sms * resident) if groups and not groups.along_k else tiles * splits
    given = arguments.common(splits, scratch) | {"K": problem.k, "C": config}
    options: dict[str, int] = {**evaluator.options(target), "num_warps": tile.warps, "num_stages": stages}
    if tile.resident > 1 and target.vendor == "cuda":
        options["maxnreg"] = min(target.registers // (tile.resident * tile.warps * target.warp_size) // 8 * 8, 255)
    launch = Launch(gemm_kernel, num_ctas, given, pdl_mode(target), **options)
    sizes = {"m": tile.x_rows, "n": tile.w_rows, "k": step, "splits": splits, "stages": stages}
    return gemm_plan("portable", "gemm", sizes, f"{rows} rows, multiplied by {chosen}", launch, scratch)


def _kind(operand: Operand) -> Format | torch.dtype:
    kind = operand.format or operand.dtype
    assert kind is not None
    return kind


def _operand(
    problem: Gemm,
    arguments: GemmArguments,
    chosen: MatrixInstruction,
    operand: Operand,
    tile: GemmTile,
    step: int,
    target: Target,
) -> GemmOperand:
    rows = tile.x_rows // tile.boxes if operand is problem.x else tile.w_rows
    shape, stored, format = arguments.shape_of(operand), is_stored(operand, chosen), operand.format
    half_byte = format is not None and ELEMENTS[format.element].packed and problem.k % 2 == 1
    shifted = operand.zero_point is not None and problem.k % LONGEST_STEP != 0
    near = stored and problem.access(operand.data).strides[1] * rows < 1 << 30  # so that int32 spans the tile
    tile_program = None if stored else arguments.tile_program(operand.value, shape)
    is_exact = format is not None and format.element != "nf4" and chosen.dtype != torch.float32
    block = None if target.copies_asynchronously else _words_block(problem, operand, step)
    return GemmOperand(
        rows=rows,
        data=arguments.view(operand.data, shape) if stored else None,
        tile_program=with_literals(tile_program) if tile_program and format else tile_program,
        clamps=near and tile.x_rows * tile.w_rows > 64 * 64,
        block=block,
        truncates=is_exact and not target.copies_asynchronously,
        trims=operand.data is None or half_byte or shifted,
        scale=None if operand.scale is None else arguments.view(operand.scale, shape),
        shares_scale=operand.scale is not None and shares_scale(problem, operand, rows),
    )


def _words_block(problem: Gemm, operand: Operand, step: int) -> int | None:
    """If `words` can load it, the part of a step that has one scale and one zero point in its value."""
    if operand.format is None or not _in_runs(problem, operand, step):
        return None
    blocks = [problem.access(slot).blocks[2] for slot in tensors_of(operand.value) if slot != operand.data]
    block = min([step, *blocks])
    return block if step % block == 0 and all(each >= problem.k or each % block == 0 for each in blocks) else None


def _factors(views: list[TensorView]) -> tuple[int, ...]:
    """What each tensor's `Strides` are multiples of, which its view already says."""
    runs = [(operator.index(each.run), operator.index(each.dense_axis)) for each in views]
    return tuple(factor for run, axis in runs for factor in (run, run if axis == 1 else 1, run if axis == 0 else 1, 1))


def _splits(tiles: int, k: int, target: Target) -> int:
    """Enough to give every SM a CTA, while each still has 1024 of K."""
    return 1 << max(1, min(target.num_sms // tiles, k // 1024, split_k.MAX_SPLITS)).bit_length() - 1
