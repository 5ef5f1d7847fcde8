"""From a problem to a launch of the Hopper GEMM."""

import torch
from triton import cdiv

from fewbits._kernels.hopper import cost, staging
from fewbits._kernels.hopper.configure import boxes, configure, decoding, reserved_bytes, staged_scales
from fewbits._kernels.hopper.cost import STEP, Choice, Tile
from fewbits._kernels.hopper.gemm import gemm_kernel
from fewbits._kernels.hopper.operands import (
    as_matrix,
    decoded_dtype,
    element_bits,
    operand_obstacle,
)
from fewbits._kernels.problems import Gemm, Plan, Strided
from fewbits._kernels.shared import evaluator, split_k
from fewbits._kernels.shared.factors import factored
from fewbits._kernels.shared.gemm import Arguments, gemm_plan, most_tiles
from fewbits._kernels.shared.launch import Launch
from fewbits._kernels.shared.pdl import pdl_mode
from fewbits._kernels.shared.target import Target

_COUNTER = Strided((2,), (1,), torch.float32, True)


def obstacle(problem: Gemm) -> str | None:
    """Why the Hopper kernel cannot take a problem, if it cannot."""
    if problem.groups and problem.groups.along_k:
        return "the Hopper kernel has no groups along K"
    if fault := operand_obstacle(problem):
        return fault
    if not any(_suits(problem, tile) for tile in cost.tiles(work_of(problem, 1))):
        return f"no tile of these operands has {problem.block} columns in one warpgroup"
    return None


def choices(problem: Gemm, target: Target) -> list[Choice]:
    """Every tile and split that can solve a problem, the fastest by the cost model first.

    All tiles give a row the same bits, so only a split makes them depend on the row count.
    """
    work = work_of(problem, target.processors)
    usable = [
        c for c in cost.choices(work) if _suits(problem, c.tile) and (c.splits == 1 or not target.batch_invariant)
    ]
    return sorted(usable, key=lambda choice: cost.estimate(work, choice))


def work_of(problem: Gemm, processors: int) -> cost.Work:
    (count, M, N), groups, decodes = problem.shape, problem.groups, decoded_dtype(problem) is not None
    row_bytes = cdiv(problem.depth * element_bits(problem, problem.w[0]), 8)
    steps, rows = cdiv(problem.depth if decodes else row_bytes, STEP), groups.expected_rows if groups else M
    return cost.Work(count if groups else 0, rows, N * len(problem.w), steps, row_bytes, decodes, processors)


def _suits(problem: Gemm, tile: Tile) -> bool:
    if len(problem.w) != tile.w_boxes and not tile.largest:
        return False
    if tile.largest and staged_scales(problem, problem.w, tile.w_box) > 1:
        return False  # two accumulators leave no registers for a scale in every column
    return problem.block <= (64 if tile.swapped else tile.w_box)


def plan_gemm(problem: Gemm, target: Target, choice: Choice | None = None) -> Plan:
    tile, splits = choice or choices(problem, target)[0]
    dtype, groups, given = decoded_dtype(problem), problem.groups, problem
    problem = factored(problem, dtype)
    arguments, weights = Arguments(problem, target), [as_matrix(problem, each) for each in problem.w]
    step, x, w = boxes(problem, tile, dtype)
    stages = min((target.shared_memory - reserved_bytes(problem, tile)) // (x.in_stage + w.in_stage), tile.stages)
    inputs = staging.matrix(problem, dtype, tile.x_rows, step) if dtype else as_matrix(problem, problem.x)
    decodes = decoding(given, arguments, dtype) if dtype else None
    config = configure(problem, arguments, tile, stages, decodes, pdl_mode(target))
    tiles = most_tiles(problem, tile.x_rows, tile.w_rows // len(weights))
    part = tile.x_rows * tile.w_rows // tile.warpgroups
    scratch = _COUNTER if groups else split_k.scratch_layout(tiles * tile.warpgroups, splits, part)
    values = arguments.common(splits, scratch) | {
        "x": inputs.descriptor(x.rows, x.step),
        "w": weights[0].descriptor(w.rows, w.step),
        "second_w": weights[1].descriptor(w.rows, w.step) if weights[1:] else None,
        "x_group": inputs.group_rows,
        "w_group": weights[0].group_rows,
        "second_group": weights[-1].group_rows,
        "items": tiles * splits,
        "K": problem.depth,
        "C": config,
    }
    programs = min(tiles * splits, target.processors)
    # Every warp starts with `maxnreg` registers. The loading warps then give theirs to those that multiply.
    options = evaluator.options(target) | {"num_warps": 4, "maxnreg": 168 if tile.warpgroups == 2 else 128}
    launch = Launch(gemm_kernel, programs, values, pdl_mode(target), **options)
    sizes = {"m": tile.x_rows, "n": tile.w_rows, "k": step, "splits": splits, "stages": stages, "programs": programs}
    rows = f"{problem.shape[0]} groups of {groups.expected_rows}" if groups else problem.shape[1]
    reason = (
        f"the cost model's best for {rows} x {problem.shape[2]} x {problem.depth} on {target.processors} processors"
    )
    kernel = "grouped" if groups else "few_rows" if tile.x_rows < 64 else "many_rows"
    plan = gemm_plan("hopper", kernel, sizes, reason, launch, scratch)
    return staging.before(plan, problem, target, inputs, scratch) if dtype else plan
