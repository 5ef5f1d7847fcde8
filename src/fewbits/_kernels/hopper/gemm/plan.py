"""Which Hopper GEMM takes a problem, and with which tile and split-K."""

from fewbits._kernels.hopper.gemm import gemv, heuristics, wgmma_rs, wgmma_ss
from fewbits._kernels.hopper.gemm.operands import dequant_dtype, element_bits, unsupported_operand
from fewbits._kernels.hopper.gemm.tile_configs import STEP, TileChoice
from fewbits._kernels.problems import Gemm, Plan
from fewbits._kernels.problems.sizes import cdiv
from fewbits._kernels.runtime.target import Target


def unsupported_reason(problem: Gemm, target: Target) -> str | None:
    """Why no Hopper kernel can take a problem, if none can."""
    if problem.groups and problem.groups.along_k:
        return "the Hopper kernel has no groups along K"
    if reason := unsupported_operand(problem):
        return reason
    if dequant_dtype(problem) and problem.block > 64:
        return f"no tile of these operands has {problem.block} columns in one warpgroup"
    return None


def choices(problem: Gemm, target: Target, shortlisted: bool = False) -> list[TileChoice]:
    """Every tile and split that can solve a problem, the fastest by the cost model first.

    All tiles give a row the same bits, so only a split makes them depend on the row count.
    """
    workload = workload_of(problem, target)
    offered = heuristics.choices(workload)
    usable = frozenset(offered) if workload.dequantizes else wgmma_ss.usable(problem, target)
    if target.batch_invariant:
        usable = frozenset(each for each in usable if each.splits == 1)
    if shortlisted and not workload.dequantizes:
        usable = heuristics.shortlist(workload._replace(rows=0), usable)
    return sorted((each for each in offered if each in usable), key=lambda each: heuristics.estimate(workload, each))


def workload_of(problem: Gemm, target: Target) -> heuristics.Workload:
    (count, M, N), groups, dequantizes = problem.shape, problem.groups, dequant_dtype(problem) is not None
    row_bytes = cdiv(problem.k * element_bits(problem, problem.w[0]), 8)
    steps, rows = cdiv(problem.k if dequantizes else row_bytes, STEP), groups.expected_rows if groups else M
    gpu = target.num_sms, target.bytes_per_ns
    return heuristics.Workload(count if groups else 0, rows, N, len(problem.w), steps, row_bytes, dequantizes, *gpu)


def plan_gemm(problem: Gemm, target: Target, choice: TileChoice | None = None) -> Plan:
    if choice is None and (partition := gemv.chosen(problem, target)):
        return gemv.plan_gemm(problem, target, partition)
    choice, groups = choice or choices(problem, target, shortlisted=True)[0], problem.groups
    rows = f"{problem.shape[0]} groups of {groups.expected_rows}" if groups else problem.shape[1]
    reason = f"the cost model's best for {rows} x {problem.shape[2]} x {problem.k} on {target.num_sms} SMs"
    reason += ", with swap-AB" * choice.tile.swap_ab
    return (wgmma_rs if choice.tile.dequantizes else wgmma_ss).plan_gemm(problem, target, choice, reason)
