"""From a problem to a launch of the portable GEMM."""

import math
from typing import NamedTuple

import torch
import triton.language as tl

from fewbits._formats import ELEMENTS, Format
from fewbits._kernels.portable.gemm import gemm_kernel
from fewbits._kernels.portable.gemm_config import Config, Side
from fewbits._kernels.portable.gemm_instructions import BLOCK_SCALED, FP8, INT8, MatrixInstruction, instruction
from fewbits._kernels.problems import Gemm, Operand, Plan
from fewbits._kernels.shared import evaluator, split_k
from fewbits._kernels.shared.factors import factored
from fewbits._kernels.shared.gemm import Arguments, gemm_plan, most_tiles, shares_scale
from fewbits._kernels.shared.launch import Launch
from fewbits._kernels.shared.pdl import pdl_mode
from fewbits._kernels.shared.routines import with_literals
from fewbits._kernels.shared.target import Target
from fewbits._program import tensors_of

FEW_ROWS, SOME_ROWS = 16, 256  # the most that the two smaller tiles are chosen for
INT32_DEPTH = 1 << 17  # from this K on, a sum of products of int8 can overflow int32
_TRITON_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, None: None}


class Tile(NamedTuple):
    """What one program multiplies, and with what."""

    x_rows: int
    w_rows: int  # of each w
    warps: int
    stages: int  # the most
    boxes: int = 1  # the rows of x are multiplied in this many parts, whose products share their registers
    resident: int = 1  # the programs that are to share a processor's registers and shared memory


def plan_gemm(problem: Gemm, target: Target, tile: Tile | None = None) -> Plan:
    chosen = instruction(_kind(problem.x), _kind(problem.w[0]), target, problem.depth)
    problem = factored(problem, chosen.dtype)
    operands, groups = (problem.x, *problem.w), problem.groups
    rows = groups.expected_rows if groups else problem.shape[1]
    sums = _sums(problem, chosen)
    tile = tile or _tile(problem, target, chosen, rows)
    step = _step(problem, chosen, tile)
    stages, resident = _occupancy(problem, target, chosen, tile, step)
    tiles = most_tiles(problem, tile.x_rows, tile.w_rows)
    # The hand-over of parts is tested on NVIDIA's memory model.
    may_split = rows <= SOME_ROWS and target.vendor != "hip" and not (groups or target.batch_invariant)
    may_split &= sums != tl.int64
    splits = _splits(tiles, problem.depth, target) if may_split else 1
    scratch = split_k.scratch_layout(tiles, splits, tile.x_rows * tile.w_rows * len(problem.w))
    arguments = Arguments(problem, target)
    x, *w = [_side(problem, arguments, chosen, each, tile) for each in operands]
    config = Config(
        x=x,
        w=w[0],
        second_w=w[1] if w[1:] else None,
        boxes=tile.boxes,
        step=step,
        stages=stages,
        dot=_TRITON_TYPES[chosen.dtype],
        sums=sums,
        block_scaled=chosen.name == BLOCK_SCALED,
        promotes=chosen.name == FP8 or sums == tl.int64 or any(each.scale is not None for each in operands),
        swapped=_swaps(problem, target, chosen, tile.x_rows // tile.boxes),
        native=target.converts_fp8,
        may_split=may_split,
        masked=bool(groups and groups.masked),
        epilogue=arguments.routine(problem.epilogue, problem.shape),
        rest=arguments.routine(problem.rest, problem.shape) if problem.rest else None,
    )
    programs = min(tiles, target.processors * resident) if groups else tiles * splits
    given = arguments.common(splits, scratch) | {"K": problem.depth, "C": config}
    options = evaluator.options(target) | {"num_warps": tile.warps, "num_stages": stages}
    if tile.resident > 1 and target.vendor == "cuda":
        options["maxnreg"] = min(target.registers // (tile.resident * tile.warps * target.warp_size) // 8 * 8, 255)
    launch = Launch(gemm_kernel, programs, given, pdl_mode(target), **options)
    sizes = {"m": tile.x_rows, "n": tile.w_rows, "k": step, "splits": splits, "stages": stages}
    return gemm_plan("portable", "gemm", sizes, f"{rows} rows, multiplied by {chosen}", launch, scratch)


def _kind(operand: Operand) -> Format | torch.dtype:
    kind = operand.format or operand.dtype
    assert kind is not None
    return kind


def _is_stored(operand: Operand, chosen: MatrixInstruction) -> bool:
    """Whether the instruction takes an operand as it lies in memory."""
    return operand.data is not None and operand.dtype == chosen.dtype


def _sums(problem: Gemm, chosen: MatrixInstruction) -> tl.dtype:
    if chosen.name != INT8 or problem.x.scale is not None or problem.w[0].scale is not None:
        return tl.float32
    return tl.int32 if problem.depth < INT32_DEPTH else tl.int64


def _side(problem: Gemm, arguments: Arguments, chosen: MatrixInstruction, operand: Operand, tile: Tile) -> Side:
    rows = tile.x_rows // tile.boxes if operand is problem.x else tile.w_rows
    shape, stored, format = arguments.shape_of(operand), _is_stored(operand, chosen), operand.format
    half_byte = format is not None and ELEMENTS[format.element].packed and problem.depth % 2 == 1
    shifted = operand.zero_point is not None and problem.depth % 128 != 0
    routine = None if stored else arguments.routine(operand.value, shape)
    return Side(
        rows=rows,
        data=arguments.reach(operand.data, shape) if stored else None,
        routine=with_literals(routine) if routine and format else routine,
        clamps=stored
        and tile.x_rows * tile.w_rows > 64 * 64
        and problem.access(operand.data).strides[1] * rows < 1 << 30,
        trims=operand.data is None or half_byte or shifted,
        scale=None if operand.scale is None else arguments.reach(operand.scale, shape),
        shares_scale=operand.scale is not None and shares_scale(problem, operand, rows),
    )


def _least_rows(target: Target, chosen: MatrixInstruction) -> int:
    """Of the instruction's first operand."""
    return 128 if chosen.name == BLOCK_SCALED and target.has_tensor_memory else target.instruction_rows


def _swaps(problem: Gemm, target: Target, chosen: MatrixInstruction, rows: int) -> bool:
    """A decoded tile stays in registers only as the first operand. The second goes through shared memory.

    That suits it better where several warps would each have to decode it: with many rows, and an instruction of 16.
    """
    once = rows <= FEW_ROWS or (target.instruction_rows > FEW_ROWS and _is_stored(problem.x, chosen))
    return rows < _least_rows(target, chosen) or (once and not _is_stored(problem.w[0], chosen))


def _tile(problem: Gemm, target: Target, chosen: MatrixInstruction, rows: int) -> Tile:
    """With `batch_invariant` no tile is so small that it changes the instruction, its operands' order or the step."""
    least, deep = _least_rows(target, chosen), target.copies_asynchronously
    columns = max(64, problem.block, least)
    if rows <= FEW_ROWS and not target.batch_invariant:
        return Tile(16, columns, 4, 6 if deep else 2)
    roomy = chosen.dtype != torch.float32 and _sums(problem, chosen) != tl.int64 and target.registers >= 1 << 16
    if (rows <= SOME_ROWS or not roomy) and not (target.batch_invariant and least > 64):
        return Tile(64, columns, columns // 16, 4 if deep else 2)
    if len(problem.w) == 1:
        return Tile(128, 128, 8, 4 if deep else 2)
    return Tile(max(8192 // columns, least), columns, 8, 4 if deep else 2)


def _step(problem: Gemm, chosen: MatrixInstruction, tile: Tile) -> int:
    """128 bytes of the instruction's type, or more for few rows, whose time goes on reading a narrower w."""
    if chosen.name == BLOCK_SCALED:
        return 128
    step = 128 // (chosen.dtype or torch.int8).itemsize
    if chosen.dtype and tile.x_rows <= FEW_ROWS and problem.w[0].format:
        step *= 2
    scales = [each.scale for each in (problem.x, *problem.w) if each.scale is not None]
    return math.gcd(step, *(problem.access(each).blocks[2] for each in scales))


def _occupancy(problem: Gemm, target: Target, chosen: MatrixInstruction, tile: Tile, step: int) -> tuple[int, int]:
    """The stages that shared memory holds, and how many programs then fit on a processor."""
    stage, decoded = 0, 0
    for operand in (problem.x, *problem.w):
        rows = tile.x_rows if operand is problem.x else tile.w_rows
        for slot in tensors_of(operand.value) + ([] if operand.scale is None else [operand.scale]):
            access = problem.access(slot)
            places = step // math.gcd(step, access.blocks[2]) if access.blocks[2] < problem.depth else 1
            places = step if slot == operand.data and access.blocks[2] == 1 else places
            stage += rows * max(places * access.layout.dtype.itemsize, 4)
        if chosen.dtype and not _is_stored(operand, chosen):  # it may change its layout through shared memory
            decoded += rows * step * chosen.dtype.itemsize
    stages = max(min((target.shared_memory // tile.resident - decoded) // stage, tile.stages), 1)
    resident = min(target.shared_memory // (stages * stage + decoded), 512 // (tile.warps * target.warp_size))
    return stages, max(resident, tile.resident)


def _splits(tiles: int, depth: int, target: Target) -> int:
    """Enough to give every processor a program, while each still has 1024 of K."""
    return 1 << max(1, min(target.processors // tiles, depth // 1024, split_k.MAX_SPLITS)).bit_length() - 1
