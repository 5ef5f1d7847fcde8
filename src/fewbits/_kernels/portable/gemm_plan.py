"""From a problem to a launch of the portable GEMM."""

import math

import torch
import triton.language as tl

from fewbits._kernels.portable.gemm import Config, Side, gemm_kernel
from fewbits._kernels.problems import Gemm, Operand, Plan
from fewbits._kernels.shared import evaluator, split_k
from fewbits._kernels.shared.factors import factored, scaled_along_k
from fewbits._kernels.shared.gemm import Arguments, gemm_plan, most_tiles, shares_scale
from fewbits._kernels.shared.launch import Launch
from fewbits._kernels.shared.pdl import pdl_mode
from fewbits._kernels.shared.target import Target
from fewbits._program import tensors_of

_TRITON_TYPES = {
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float8_e4m3fn: tl.float8e4nv,
}


def plan_gemm(problem: Gemm, target: Target) -> Plan:
    problem = factored(problem, None)
    operands, groups = (problem.x, *problem.w), problem.groups
    rows = groups.expected_rows if groups else problem.shape[1]
    dot = _dot_dtype(problem, target)
    x_rows, w_rows, warps = _tile(problem, rows, dot)
    k_blocks = [problem.access(each.scale).blocks[2] for each in operands if scaled_along_k(problem, each)]
    step = math.gcd(128 // dot.itemsize, *k_blocks)
    stage_bytes = sum(
        (x_rows if each is problem.x else w_rows) * (step * _staged_bytes(problem, each, dot) + 4) for each in operands
    )
    most_stages = 2 if target.vendor == "hip" else 6 if x_rows == 16 else 4
    stages = max(min(target.shared_memory // stage_bytes, most_stages), 1)
    tiles = most_tiles(problem, x_rows, w_rows)
    # The hand-over of parts is tested on NVIDIA's memory model.
    may_split = x_rows < 128 and target.vendor != "hip" and groups is None
    splits = _splits(tiles, problem.depth, target) if may_split else 1
    scratch = split_k.scratch_layout(tiles, splits, x_rows * w_rows * len(problem.w))
    arguments = Arguments(problem, target)
    sides = [_side(problem, arguments, each, x_rows if each is problem.x else w_rows) for each in operands]
    config = Config(
        x=sides[0],
        w=sides[1],
        second_w=sides[2] if sides[2:] else None,
        step=step,
        stages=stages,
        dot=_TRITON_TYPES[dot],
        promotes=dot.itemsize == 1 or bool(k_blocks),
        native=target.converts_fp8,
        may_split=may_split,
        masked=bool(groups and groups.masked),
        epilogue=arguments.routine(problem.epilogue, problem.shape),
        rest=arguments.routine(problem.rest, problem.shape) if problem.rest else None,
    )
    resident = min(target.shared_memory // (stages * stage_bytes), 16 // warps) or 1
    programs = min(tiles, target.processors * resident) if groups else tiles * splits
    given = arguments.common(splits, scratch) | {"K": problem.depth, "C": config}
    options = evaluator.options(target) | {"num_warps": warps, "num_stages": stages}
    launch = Launch(gemm_kernel, programs, given, pdl_mode(target), **options)
    sizes = {"m": x_rows, "n": w_rows, "k": step, "splits": splits, "stages": stages}
    instruction = "FP8" if dot.itemsize == 1 else str(dot).removeprefix("torch.")
    return gemm_plan("portable", "gemm", sizes, f"{rows} rows, multiplied in {instruction}", launch, scratch)


def _side(problem: Gemm, arguments: Arguments, operand: Operand, rows: int) -> Side:
    shape = arguments.shape_of(operand)
    if operand.data is None:
        return Side(rows, None, arguments.routine(operand.value, shape), None, False)
    data = arguments.reach(operand.data, shape)
    if not scaled_along_k(problem, operand):
        return Side(rows, data, None, None, False)
    return Side(rows, data, None, arguments.reach(operand.scale, shape), shares_scale(problem, operand, rows))


def _staged_bytes(problem: Gemm, operand: Operand, dot: torch.dtype) -> int:
    """The shared memory that an element takes in a stage. A `fuse` stages each of its tensors, and its result."""
    if operand.data is not None:
        return dot.itemsize
    return dot.itemsize + sum(problem.access(slot).layout.dtype.itemsize for slot in tensors_of(operand.value))


def _dot_dtype(problem: Gemm, target: Target) -> torch.dtype:
    """The type that the matrix instruction takes, or stands for both FP8 types. It holds both operands exactly."""
    x, w = problem.x, problem.w[0]
    if x.format and w.format:
        # For AMD, Triton 3.6 cannot compile a product of e4m3 and e5m2.
        mixed = x.format.element != w.format.element and target.vendor == "hip"
        return torch.float8_e4m3fn if target.multiplies_fp8 and not mixed else torch.float16
    plain = x.dtype or w.dtype
    assert plain is not None
    return torch.float32 if plain == torch.bfloat16 and not target.multiplies_bf16 else plain


def _tile(problem: Gemm, rows: int, dot: torch.dtype) -> tuple[int, int, int]:
    """The rows of x and of each w in a tile, and its warps."""
    least = max(64, problem.block)
    if rows <= 16:
        return 16, least, 4
    if rows <= 256 or dot == torch.float32:
        return 64, least, least // 16
    return (128, 128, 8) if len(problem.w) == 1 else (8192 // least, least, 8)


def _splits(tiles: int, depth: int, target: Target) -> int:
    """Enough to give every processor a program, while each still has 1024 of K."""
    return 1 << max(1, min(target.processors // tiles, depth // 1024, split_k.MAX_SPLITS)).bit_length() - 1
