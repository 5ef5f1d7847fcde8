"""From a problem to a launch of the fused GEMV."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch

from fewbits import _quant
from fewbits._formats import WHOLE, Format, axis_blocks
from fewbits._ir import Node, accumulator, apply, constant, flatten, kept, rebuild
from fewbits._kernels.common import evaluator
from fewbits._kernels.common.gemm.arguments import GemmArguments
from fewbits._kernels.common.tile_eval import TileProgram
from fewbits._kernels.gluon import gl
from fewbits._kernels.gluon.inline_ptx import Assembly
from fewbits._kernels.hopper.fused_gemv import ptx
from fewbits._kernels.hopper.fused_gemv.kernel import BLOCK, LINE, STAGE, WARPS, fused_gemv_kernel
from fewbits._kernels.hopper.fused_gemv.parameters import STRIP, StepParameters, step_parameters
from fewbits._kernels.hopper.gemm.gemv.plan import unaligned
from fewbits._kernels.hopper.gemm.operands import element_bits
from fewbits._kernels.mma_sync.dequant import DequantConfig
from fewbits._kernels.mma_sync.ptx import multiplying
from fewbits._kernels.problems import Gemm, Operand, Plan, cdiv, next_power_of_2
from fewbits._kernels.problems.fused import FusedGemv, padded_row
from fewbits._kernels.runtime.launch import ConstexprStruct, Launch, Number, Opaque, Pointer, stored_pointer
from fewbits._kernels.runtime.pdl import pdl_mode
from fewbits._kernels.runtime.target import Target

KIB = 1024
LEAST_STAGES, MOST_STAGES = 3, 6
SHARE_OF_PEAK = 0.9  # that memory reaches
MARGIN = 256  # bytes


@dataclass(frozen=True)
class FusedGemvSmem:
    """Offsets in bytes. The warps' stages come first."""

    parameters: int
    x: int
    x_scales: int
    sums: int


@dataclass(frozen=True)
class FusedGemvConfig(ConstexprStruct):
    k: int
    padded_k: int  # of x in shared memory
    row_bytes: int  # of w
    bits: int  # of an element of w
    element: str | None
    parameters: StepParameters
    splits: bool
    spreads: bool
    dequant: DequantConfig | None
    dtype: Any  # of mma's operands
    steps: int  # of a strip
    strips: int  # of a tile: one, a pair's two, or one for each choice that is combined
    summed: int  # the strips that make one sum
    is_pair: bool
    rows: int  # of x, that a strip multiplies
    x_rows: int
    x_tile: tuple[int, int]  # rows and blocks
    x_tiles: int
    norm_offset: float
    scales_rows: bool  # whether a scale of x covers its row, and not a block
    x_codes: TileProgram  # of a value and the largest magnitude beside it
    x_scale: TileProgram
    tokens: int
    choices: int  # or 0 without experts
    experts: int
    normalized: bool
    combines: bool
    reads_early: bool
    fills_first: bool  # whether its stages are filled before x is read
    stages: int
    smem: FusedGemvSmem
    copy: Assembly
    store_x: Assembly
    load_x: Assembly
    await_stage: Assembly
    mma: Assembly
    epilogue: TileProgram


@kept
def _x_programs(format: Format | None, needs_range: bool) -> tuple[TileProgram, TileProgram]:
    """What mma takes for an element of x, and its scale. With `needs_range` that is f16, and x may not fit."""
    value, largest = accumulator(0), accumulator(1)
    if format is not None:
        data, scale, *_ = _quant.quantized(value, format, _quant.Given())
        codes = data.round_to("e4m3") if format.element == "e4m3" else _quant.steps(data, None)
    elif needs_range:  # the largest goes to between 2^14 and 2^15, and those within 2^-28 of it keep all their bits
        exponent = apply("max", (largest.bitcast() >> 23) & 0xFF, 15) - 14
        codes, scale = value * ((254 - exponent) << 23).bitcast(), (exponent << 23).bitcast()
    else:
        codes, scale = value, constant(1, "f32")

    def program(root: Node) -> TileProgram:
        result = rebuild(flatten([root]), lambda node: largest if node.op == "block_max" else node)[-1]
        steps = tuple(evaluator.step(each) for each in flatten([result]))
        return TileProgram(steps, len(steps), 0, True)

    return program(codes), program(scale)


def _strides(gemm: Gemm, w: Operand, bias: int | None) -> list[int]:
    """The kernel's `Strides`."""

    def in_bytes(slot: int | None) -> list[int]:
        access = None if slot is None else gemm.access(slot)
        return [0, 0, 0] if access is None else [each * access.layout.dtype.itemsize for each in access.strides]

    by_expert = 0 if bias is None else gemm.access(bias).strides[0]
    return [in_bytes(w.data)[0], *in_bytes(w.scale), *in_bytes(w.zero_point)[::2], by_expert]


def _parameters(gemm: Gemm, w: Operand, step: int) -> StepParameters:
    _, rows, block = axis_blocks(w.format, 3) if w.format else (1, 1, WHOLE)
    scale, block = None if w.scale is None else gemm.access(w.scale), BLOCK.value if block == WHOLE else block
    return step_parameters(scale, max(rows, 1), w.zero_point is not None, gemm.k, block, step)


def _delay(problem: FusedGemv, target: Target) -> int:
    """The nanoseconds until the kernel before has asked for its last weights. Too few only lose some of the gain.

    Memory would idle from then until this one has its input. Filling the stages any earlier only slows the other.
    """
    held = target.num_sms * WARPS.value * MOST_STAGES * STAGE.value
    return int(max(problem.follows - held, 0) / (SHARE_OF_PEAK * target.bytes_per_ns)) if target.launches_early else 0


def plan_fused_gemv(problem: FusedGemv, target: Target) -> Plan:
    gemm, routing, norm, format = unaligned(problem.gemm), problem.routing, problem.norm, problem.input_format
    w, x, k = gemm.w[0], problem.gemm.access(gemm.x.data).layout, gemm.k
    bits, heights = element_bits(gemm, w), [gemm.access(each.data).layout.shape[-2] for each in gemm.w]
    x_rows, combines = x.shape[0], bool(routing and routing.combines)
    choices = routing.choices if routing else 0
    rows, summed = 1 if routing else x_rows, choices if combines else 1
    strips, tiles = 2 if problem.is_pair else summed, gemm.shape[2] // STRIP.value
    num_ctas, padded_k = min(target.num_sms, tiles), padded_row(k, bits)
    parameters = _parameters(gemm, w, 8 * LINE.value // bits)
    splits, parameter_bytes = int(parameters.blocks) > 2, int(parameters.nbytes)

    # Two CTAs share an SM, where each also has a KiB of the driver's and one of Triton's. Two of one kernel
    # would leave another SM with none. So every other kernel takes just over half, and the rest just under.
    half = (target.shared_memory + KIB) // 2 - 2 * KIB
    sums = (cdiv(tiles, num_ctas) * strips // summed + WARPS.value) * rows * STRIP.value * 4
    x_bytes, x_scale_bytes = 2 * x_rows * padded_k, cdiv(4 * x_rows * padded_k // BLOCK.value, 16) * 16
    room = half - MARGIN - x_bytes - x_scale_bytes - sums
    stages = min(max(room // (WARPS.value * (STAGE.value + parameter_bytes)), LEAST_STAGES), MOST_STAGES)
    weight_bytes = WARPS.value * stages * STAGE.value
    first_x = weight_bytes + WARPS.value * stages * parameter_bytes
    smem = FusedGemvSmem(weight_bytes, first_x, first_x + x_bytes, first_x + x_bytes + x_scale_bytes)
    own_memory = max(cdiv(smem.sums + sums, 128) * 128, half + (MARGIN if problem.is_alone else -MARGIN))

    dtype = torch.float16 if bits < 16 else x.dtype
    operand_type = gl.float16 if dtype == torch.float16 else gl.bfloat16
    dequant = DequantConfig(w.format.element, operand_type, "f32", False, False, True, ()) if w.format else None
    x_codes, x_scale = _x_programs(format, dtype != x.dtype)
    tall = next_power_of_2(x_rows)
    wide = 2 * WARPS.value // min(tall, WARPS.value)
    fills_first = routing is None or (problem.steady and routing.combines and routing.chosen is None)
    fetched = [slot for each in gemm.w for slot in (each.data, each.scale, each.zero_point)]
    early = [norm and norm.weight, *([*fetched, routing and routing.scores] if fills_first else ())]
    steady = frozenset([slot for slot in early if slot is not None and problem.steady])
    arguments = GemmArguments(gemm, target)
    config = FusedGemvConfig(
        k=k,
        padded_k=padded_k,
        row_bytes=k * bits // 8,
        bits=bits,
        element=w.format.element if w.format else None,
        parameters=parameters,
        splits=splits,
        spreads=splits and rows == 1,
        dequant=dequant,
        dtype=operand_type,
        steps=cdiv(k * bits // 8, LINE.value),
        strips=strips,
        summed=summed,
        is_pair=problem.is_pair,
        rows=rows,
        x_rows=x_rows,
        x_tile=(tall, wide),
        x_tiles=cdiv(padded_k // BLOCK.value, wide),
        norm_offset=float(norm.offset) if norm else 0.0,
        scales_rows=format is not None and axis_blocks(format, 2)[1] == WHOLE,
        x_codes=x_codes,
        x_scale=x_scale,
        tokens=x_rows // summed,
        choices=choices,
        experts=gemm.access(w.data).layout.shape[0] if routing else 0,
        normalized=bool(routing and routing.normalized),
        combines=combines,
        reads_early=bool(steady),
        fills_first=fills_first,
        stages=stages,
        smem=smem,
        copy=ptx.copying_rows(k * bits // 8),
        store_x=ptx.storing_x(bits),
        load_x=ptx.loading_x(16 // bits, splits and rows == 1),
        await_stage=ptx.awaiting(stages),
        mma=multiplying(dtype),
        epilogue=arguments.tile_program(gemm.epilogue, gemm.shape),
    )

    def pointer(slot: int | None) -> Pointer | None:
        return None if slot is None else stored_pointer(slot, problem.gemm.access(slot))

    is_joined = not problem.is_pair
    values = arguments.common(1, x) | {
        "x": pointer(gemm.x.data),
        "gain": pointer(norm and norm.weight),
        "eps": (Number(len(gemm.tensors) + norm.eps),) if norm else (),
        "index": pointer(routing and routing.chosen),
        "scores": pointer(routing and routing.scores),
        "data": tuple(pointer(each.data) for each in gemm.w),
        "scales": tuple(pointer(each.data if each.scale is None else each.scale) for each in gemm.w),
        "zeros": tuple(pointer(each.zero_point) for each in gemm.w if each.zero_point is not None),
        "w_strides": Opaque(stride for each in zip_longest(gemm.w, problem.biases) for stride in _strides(gemm, *each)),
        "first_rows": Opaque(sum(heights[:i]) * is_joined for i in range(len(heights))),
        "biases": tuple(map(pointer, problem.biases)),
        "tiles": tiles,
        "tiles_across": (sum(heights) if is_joined else heights[0]) // STRIP.value,
        "own_memory": own_memory,
        "delay": _delay(problem, target) if config.reads_early else 0,
        "C": config,
    }
    options = evaluator.options(target) | {"num_warps": WARPS.value, "maxnreg": target.registers // (64 * WARPS.value)}
    launch = Launch(fused_gemv_kernel, num_ctas, values, pdl_mode(target), 1, own_memory, **options)
    launch = launch.reading_early(steady)
    reason = f"{x_rows} rows are prepared by each of {num_ctas} CTAs, while its weights arrive"
    return Plan("hopper", "fused_gemv", {"stages": stages, "ctas": num_ctas}, reason, launch, launches=(launch,))
