"""From a problem to a launch of the portable GEMM."""

import torch
import triton.language as tl

from fewbits._formats import ELEMENTS, Format
from fewbits._kernels.common import evaluator
from fewbits._kernels.common.gemm import split_k
from fewbits._kernels.common.gemm.arguments import Arguments, gemm_plan, most_tiles, shares_scale
from fewbits._kernels.common.gemm.scale_placement import factored
from fewbits._kernels.common.tile_eval import with_literals
from fewbits._kernels.portable.gemm.config import Config, Side
from fewbits._kernels.portable.gemm.instructions import BLOCK_SCALED, FP8, INT8, MatrixInstruction, instruction
from fewbits._kernels.portable.gemm.kernel import gemm_kernel
from fewbits._kernels.portable.gemm.tile_configs import (
    LONGEST_STEP,
    SOME_ROWS,
    Tile,
    choose_tile,
    is_stored,
    occupancy,
    step_of,
    sums_of,
    swaps,
)
from fewbits._kernels.problems import Gemm, Operand, Plan
from fewbits._kernels.runtime.launch import Launch
from fewbits._kernels.runtime.pdl import pdl_mode
from fewbits._kernels.runtime.target import Target

_TRITON_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, None: None}


def plan_gemm(problem: Gemm, target: Target, tile: Tile | None = None) -> Plan:
    chosen = instruction(_kind(problem.x), _kind(problem.w[0]), target, problem.depth)
    problem = factored(problem, chosen.dtype)
    operands, groups = (problem.x, *problem.w), problem.groups
    rows = groups.expected_rows if groups else problem.shape[1]
    sums = sums_of(problem)
    own_sums = tl.int32 if chosen.name == INT8 else tl.float32  # the instruction's
    tile = tile or choose_tile(problem, target, chosen, rows)
    step = step_of(problem, target, chosen, tile)
    stages, resident = occupancy(problem, target, chosen, tile, step)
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
        promotes=chosen.name == FP8 or sums != own_sums or any(each.scale is not None for each in operands),
        swapped=swaps(problem, target, chosen, tile.x_rows // tile.boxes),
        native=target.converts_fp8,
        may_split=may_split,
        masked=bool(groups and groups.masked),
        along_k=bool(groups and groups.along_k),
        epilogue=arguments.routine(problem.epilogue, problem.shape),
        rest=arguments.routine(problem.rest, problem.shape) if problem.rest else None,
    )
    programs = min(tiles, target.num_sms * resident) if groups and not groups.along_k else tiles * splits
    given = arguments.common(splits, scratch) | {"K": problem.depth, "C": config}
    options: dict[str, int] = {**evaluator.options(target), "num_warps": tile.warps, "num_stages": stages}
    if tile.resident > 1 and target.vendor == "cuda":
        options["maxnreg"] = min(target.registers // (tile.resident * tile.warps * target.warp_size) // 8 * 8, 255)
    launch = Launch(gemm_kernel, programs, given, pdl_mode(target), **options)
    sizes = {"m": tile.x_rows, "n": tile.w_rows, "k": step, "splits": splits, "stages": stages}
    return gemm_plan("portable", "gemm", sizes, f"{rows} rows, multiplied by {chosen}", launch, scratch)


def _kind(operand: Operand) -> Format | torch.dtype:
    kind = operand.format or operand.dtype
    assert kind is not None
    return kind


def _side(problem: Gemm, arguments: Arguments, chosen: MatrixInstruction, operand: Operand, tile: Tile) -> Side:
    rows = tile.x_rows // tile.boxes if operand is problem.x else tile.w_rows
    shape, stored, format = arguments.shape_of(operand), is_stored(operand, chosen), operand.format
    half_byte = format is not None and ELEMENTS[format.element].packed and problem.depth % 2 == 1
    shifted = operand.zero_point is not None and problem.depth % LONGEST_STEP != 0
    near = stored and problem.access(operand.data).strides[1] * rows < 1 << 30  # so that int32 spans the tile
    routine = None if stored else arguments.routine(operand.value, shape)
    return Side(
        rows=rows,
        data=arguments.reach(operand.data, shape) if stored else None,
        routine=with_literals(routine) if routine and format else routine,
        clamps=near and tile.x_rows * tile.w_rows > 64 * 64,
        trims=operand.data is None or half_byte or shifted,
        scale=None if operand.scale is None else arguments.reach(operand.scale, shape),
        shares_scale=operand.scale is not None and shares_scale(problem, operand, rows),
    )


def _splits(tiles: int, depth: int, target: Target) -> int:
    """Enough to give every processor a program, while each still has 1024 of K."""
    return 1 << max(1, min(target.num_sms // tiles, depth // 1024, split_k.MAX_SPLITS)).bit_length() - 1
