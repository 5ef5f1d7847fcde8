"""From a problem to a launch of one of the Hopper GEMMs."""

from triton import cdiv

from fewbits._kernels.hopper.gemm import gemv as streamed
from fewbits._kernels.hopper.gemm import heuristics as cost
from fewbits._kernels.hopper.gemm import wgmma_rs as decoded
from fewbits._kernels.hopper.gemm import wgmma_ss as stored
from fewbits._kernels.hopper.gemm.operands import decoded_dtype, element_bits, operand_obstacle
from fewbits._kernels.hopper.gemm.tile_configs import STEP, Choice
from fewbits._kernels.problems import Gemm, Plan
from fewbits._kernels.runtime.target import Target


def unsupported_reason(problem: Gemm, target: Target | None = None) -> str | None:
    """Why no Hopper kernel can take a problem, if none can."""
    if problem.groups and problem.groups.along_k:
        return "the Hopper kernel has no groups along K"
    if fault := operand_obstacle(problem):
        return fault
    if decoded_dtype(problem) and problem.block > 64:
        return f"no tile of these operands has {problem.block} columns in one warpgroup"
    return None


def choices(problem: Gemm, target: Target, shortlisted: bool = False) -> list[Choice]:
    """Every tile and split that can solve a problem, the fastest by the cost model first.

    All tiles give a row the same bits, so only a split makes them depend on the row count.
    """
    work = work_of(problem, target)
    offered = cost.choices(work)
    usable = frozenset(offered) if work.decodes else stored.usable(problem, target)
    if target.batch_invariant:
        usable = frozenset(each for each in usable if each.splits == 1)
    if shortlisted and not work.decodes:
        usable = cost.shortlist(work._replace(rows=0), usable)
    return sorted((each for each in offered if each in usable), key=lambda choice: cost.estimate(work, choice))


def work_of(problem: Gemm, target: Target) -> cost.Work:
    (count, M, N), groups, decodes = problem.shape, problem.groups, decoded_dtype(problem) is not None
    row_bytes = cdiv(problem.depth * element_bits(problem, problem.w[0]), 8)
    steps, rows = cdiv(problem.depth if decodes else row_bytes, STEP), groups.expected_rows if groups else M
    card = target.num_sms, target.bytes_per_ns
    return cost.Work(count if groups else 0, rows, N, len(problem.w), steps, row_bytes, decodes, *card)


def plan_gemm(problem: Gemm, target: Target, choice: Choice | None = None) -> Plan:
    if choice is None and (shares := streamed.chosen(problem, target)):
        return streamed.plan_gemm(problem, target, shares)
    choice, groups = choice or choices(problem, target, shortlisted=True)[0], problem.groups
    rows = f"{problem.shape[0]} groups of {groups.expected_rows}" if groups else problem.shape[1]
    reason = f"the cost model's best for {rows} x {problem.shape[2]} x {problem.depth} on {target.num_sms} processors"
    name = "grouped" if groups else "few_rows" if choice.tile.rows < 64 else "many_rows"
    return (decoded if choice.tile.decodes else stored).plan_gemm(problem, target, choice, name, reason)
