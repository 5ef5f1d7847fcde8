"""Which Hopper GEMM takes a problem, and the cost model that chooses its tile and split-K.

Times are nanoseconds. `python -m benchmarks.tune` shows how far the choice is from the best.
"""

from functools import lru_cache
from math import ceil, inf, sqrt
from typing import NamedTuple

from fewbits._kernels.hopper.gemm import tile_configs
from fewbits._kernels.hopper.gemm.gemv import plan as gemv
from fewbits._kernels.hopper.gemm.operands import dequant_dtype, element_bits, unsupported_operand
from fewbits._kernels.hopper.gemm.tile_configs import CLUSTERS, STEP, KernelVariant, TileChoice, TileConfig
from fewbits._kernels.hopper.gemm.wgmma_rs import mxfp4_x
from fewbits._kernels.hopper.gemm.wgmma_rs import plan as wgmma_rs
from fewbits._kernels.hopper.gemm.wgmma_ss import plan as wgmma_ss
from fewbits._kernels.mma_sync import plan as mma_sync
from fewbits._kernels.problems import Gemm, Plan, cdiv
from fewbits._kernels.runtime.target import Target

OF_PEAK = 0.96  # the part of the memory's peak that long reads reach
SHORT_RUNS = 0.11  # how much longer it takes to read 128 bytes of each row at a time
READ_APART = 0.54  # how much longer weights take where several clusters read them
IDLE_GAIN = 0.39  # of a step's time, if the other SMs were all idle
OVERLAP = 5.1  # the norm that adds the times of arithmetic and memory. They overlap least when they are alike.
LAST_WRITE = 8.5  # for each column of a staged tile that no other follows
HALF_TILE = 0.65  # the time of a tile that has rows for only one of its two warpgroups
UNEVEN_END = 0.25  # of a tile's time, for which a grouped GEMM waits on its last SM
SPREAD = 2  # standard deviations
DENSE_ROWS = (8, 192, 256)  # of tiles that a grouped GEMM gains nothing by
MOST_ROWS_ALONE = 512  # for tiles of one warpgroup, whose times leave out the traffic in L2 of many rows
MOST_KERNELS = 8  # for all the row counts of one weight
# Whatever can take 64 rows can take fewer, and whatever can take the last can take any number above 64.
SAMPLE_ROWS = (16, 32, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 1 << 20)


class Workload(NamedTuple):
    groups: int  # 0 for a dense GEMM
    rows: int  # of a typical group
    columns: int  # of each weight
    weights: int
    steps: int
    row_bytes: int  # of a weight
    dequantizes: int  # the bytes of what w becomes, or 0
    num_sms: int
    bytes_per_ns: int


def unsupported_reason(problem: Gemm, target: Target) -> str | None:
    """Why no Hopper kernel can take a problem, if none can."""
    if problem.groups and problem.groups.along_k:
        return "the Hopper kernel has no groups along K"
    if reason := unsupported_operand(problem):
        return reason
    return wgmma_rs.unsupported_reason(problem) if dequant_dtype(problem) else None


def choices(problem: Gemm, target: Target, shortlisted: bool = False) -> list[TileChoice]:
    """Every tile and split that can solve a problem, the fastest by the cost model first.

    With `batch_invariant`, all that are offered give a row the same bits.
    """
    workload = workload_of(problem, target)
    offered = _offered(workload)
    usable = (wgmma_rs if workload.dequantizes else wgmma_ss).usable(problem, target)
    if target.batch_invariant:
        usable = frozenset(each for each in usable if each.splits == 1)
    if shortlisted:
        usable = shortlist(workload._replace(rows=0), usable)
    return sorted((each for each in offered if each in usable), key=lambda each: estimate(workload, each))


def workload_of(problem: Gemm, target: Target) -> Workload:
    (count, M, N), groups, dtype = problem.shape, problem.groups, dequant_dtype(problem)
    dequantizes = dtype.itemsize if dtype else 0
    row_bytes = cdiv(problem.k * element_bits(problem, problem.w[0]), 8)
    steps, rows = cdiv(problem.k if dequantizes else row_bytes, STEP), groups.expected_rows if groups else M
    gpu = target.num_sms, target.bytes_per_ns
    return Workload(count if groups else 0, rows, N, len(problem.w), steps, row_bytes, dequantizes, *gpu)


def _plan_few_rows(problem: Gemm, target: Target) -> Plan | None:
    """Up to 16 rows, dense W4A16 is faster in `mma.sync` than in wgmma. `mma_gemm` spreads over every SM."""
    if partition := gemv.chosen(problem, target):
        return gemv.plan_gemm(problem, target, partition)
    is_few = problem.shape[1] <= gemv.MAX_ROWS and not (problem.groups or problem.x.format)
    if not is_few or target.batch_invariant or target.is_limited:
        return None
    choice = mma_sync.chosen(problem, target)
    return choice and mma_sync.plan_gemm(problem, target, choice, "hopper")


def plan_gemm(problem: Gemm, target: Target, choice: TileChoice | None = None, residuals: int | None = None) -> Plan:
    """`residuals` is for `mxfp4_x`."""
    if choice is None and mxfp4_x.applies(problem, target):
        return mxfp4_x.plan_gemm(problem, target, lambda shifted, slot: plan_gemm(shifted, target, None, slot))
    if choice is None and (plan := _plan_few_rows(problem, target)):
        return plan
    choice, groups = choice or choices(problem, target, shortlisted=True)[0], problem.groups
    rows = f"{problem.shape[0]} groups of {groups.expected_rows}" if groups else problem.shape[1]
    reason = f"the cost model's best for {rows} x {problem.shape[2]} x {problem.k} on {target.num_sms} SMs"
    reason += ", with swap-AB" * choice.tile.swap_ab
    if choice.tile.dequantizes:
        return wgmma_rs.plan_gemm(problem, target, choice, reason, residuals)
    return wgmma_ss.plan_gemm(problem, target, choice, reason)


def tiles(workload: Workload) -> list[TileConfig]:
    """Any group may turn out to be large, so a grouped GEMM takes only tiles with two warpgroups."""
    known = tile_configs.RS_TILES[workload.dequantizes == 1] if workload.dequantizes else tile_configs.SS_TILES
    offered = [tile for tile in known if tile.weights == workload.weights]
    if workload.groups:
        return [tile for tile in offered if tile.warpgroups == 2 and tile.rows not in DENSE_ROWS]
    if workload.dequantizes:
        return offered
    return [tile for tile in offered if _takes(tile, workload.rows)]


def _takes(tile: TileConfig, rows: int) -> bool:
    if tile.swap_ab:
        return rows <= tile.rows
    return rows <= MOST_ROWS_ALONE if tile.warpgroups == 1 else rows > 64


def _offered(workload: Workload) -> list[TileChoice]:
    """K is split only to occupy idle SMs."""
    return [TileChoice(tile, splits) for tile in tiles(workload) for splits in (1, *_splits(workload, tile))]


def _splits(workload: Workload, tile: TileConfig) -> list[int]:
    if workload.groups:
        return []
    count = tile_count(workload, tile)
    if 2 * count > workload.num_sms:
        return []
    stages = ceil(workload.steps / tile.steps)
    fitting = [each for each, part in CLUSTERS.items() if count * each <= workload.num_sms * part]
    return [each for each in fitting if (each - 1) * ceil(stages / each) < stages]


def _planned_rows(workload: Workload) -> float:
    """A group that just overflows a tile has its weights dequantized twice, so most of a random routing must fit."""
    return workload.rows + SPREAD * sqrt(workload.rows) * bool(workload.groups and workload.dequantizes)


def tile_count(workload: Workload, tile: TileConfig) -> int:
    return max(workload.groups, 1) * ceil(_planned_rows(workload) / tile.rows) * ceil(workload.columns / tile.columns)


def estimate(workload: Workload, choice: TileChoice) -> float:
    """The time beyond the launch."""
    (tile, splits), (groups, M, N, weights, steps, row_bytes, dequantizes, num_sms, bytes_per_ns) = choice, workload
    half = not tile.swap_ab and tile.rows == 128 and M <= 64
    num_ctas = tile_count(workload, tile) * splits
    waves = ceil(num_ctas / num_sms)
    idle = 0 if dequantizes else 1 - num_ctas / (waves * num_sms)
    step = tile.step_ns * (HALF_TILE if half else 1) * (1 - IDLE_GAIN * idle)
    own_steps = ceil(steps / splits / tile.steps) * tile.steps if dequantizes else ceil(steps / splits)
    compute = waves * own_steps * step + (waves - 1) * tile.finish_ns
    slowdown = 1 if groups or dequantizes else 1 + SHORT_RUNS / tile.steps
    w_rows = N * weights * (1 + READ_APART * (splits > 1 and tile.rows < M and not dequantizes))
    memory = max(groups, 1) * ((M + w_rows) * row_bytes + 2 * M * N) / (OF_PEAK * bytes_per_ns) * slowdown
    split_k = (400 + 200 * splits if dequantizes else 89 * splits) + tile.rows * tile.width / 11
    ending = (
        tile.finish_ns
        + LAST_WRITE * tile.width * (tile.staged and not dequantizes)
        + (UNEVEN_END * steps * step if groups else 0)
    )
    return (compute**OVERLAP + memory**OVERLAP) ** (1 / OVERLAP) + ending + split_k * (splits > 1)


@lru_cache(4096)
def shortlist(workload: Workload, usable: frozenset[TileChoice]) -> frozenset[TileChoice]:
    """The choices for a weight, whatever its rows. The kernels that are missed least go until few are left."""
    samples = []
    for rows in (8,) * bool(workload.dequantizes) + SAMPLE_ROWS:
        sample = workload._replace(rows=rows)
        timed = sorted((estimate(sample, each), each.kernel) for each in _offered(sample) if each in usable)
        samples.append([(time / timed[0][0], kernel) for time, kernel in timed])

    def loss(kernels: set[KernelVariant]) -> float:
        return sum(next((time for time, kernel in timed if kernel in kernels), inf) for timed in samples)

    kept = {timed[0][1] for timed in samples}
    while len(kept) > MOST_KERNELS:
        kept = min((kept - {kernel} for kernel in sorted(kept)), key=loss)
    return frozenset(each for each in usable if each.kernel in kept)
