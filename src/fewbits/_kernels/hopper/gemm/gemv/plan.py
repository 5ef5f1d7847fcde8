"""Planning the GEMV: how its warps and CTAs share a problem, where things lie in shared memory, and its launch."""

import itertools
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import triton

from fewbits._ir import PACKED, kept, tensors_of
from fewbits._kernels.common import evaluator
from fewbits._kernels.common.gemm.arguments import GemmArguments
from fewbits._kernels.common.gemm.scale_placement import factored
from fewbits._kernels.common.gemm.split_k import scratch_layout
from fewbits._kernels.common.tile_eval import TileProgram
from fewbits._kernels.gluon.inline_ptx import Assembly
from fewbits._kernels.hopper.gemm.gemv import ptx
from fewbits._kernels.hopper.gemm.gemv.kernel import MAX_ROWS, SPAN, STAGES, SUMS_BYTES, TILE, WARPS, gemv_kernel
from fewbits._kernels.mma_sync.dequant import DequantConfig, dequant_config
from fewbits._kernels.mma_sync.plan import scale_words, takes
from fewbits._kernels.mma_sync.ptx import multiplying
from fewbits._kernels.problems import Gemm, Plan, cdiv
from fewbits._kernels.runtime.launch import ConstexprStruct, Launch, Opaque, stored_pointer
from fewbits._kernels.runtime.pdl import pdl_mode
from fewbits._kernels.runtime.target import Target


class GemvPartition(NamedTuple):
    """How a problem is shared out among warps, teams of warps and CTAs."""

    tiles: int  # of each weight, that a warp multiplies by one span of K at a time
    across: int  # the warps of a team that cover the CTA's columns
    width: int  # the spans in a team's stage, each with its own warps
    cluster: int  # the CTAs that split K

    @property
    def columns(self) -> int:
        return TILE * self.tiles * self.across

    @property
    def step(self) -> int:
        return self.width * SPAN.value

    @property
    def teams(self) -> int:
        return WARPS.value // (self.across * self.width)


@dataclass(frozen=True)
class GemvSmem:
    """In bytes. Each team has its stages and then a table for each. After them all come an inbox and its barrier."""

    weight: int  # a stage holds each weight, and then x
    stage: int
    entry: int  # of a table: the scales of one row in one span
    span: int
    scales: int  # of one weight
    table: int
    team: int
    inbox: int
    barrier: int
    total: int


@dataclass(frozen=True)
class GemvConfig(ConstexprStruct):
    tiles: int
    across: int
    width: int
    teams: int
    cluster: int
    splits: bool  # whether the cluster has several CTAs
    columns: int
    weights: int
    smem: GemvSmem
    dequant: DequantConfig
    quick: DequantConfig | None  # for steps in which every e8m0 scale is below 2, so that it can lift the elements too
    scale_words: int
    table_rows: int  # whose entries a team's threads take at once
    copy_w: Assembly
    copy_x: Assembly
    mma: Assembly
    epilogue: TileProgram


class GemvWeights(NamedTuple):
    """All that shared memory depends on, beside the partition."""

    number: int
    scale_words: int


def weights_of(problem: Gemm) -> GemvWeights:
    return GemvWeights(len(problem.w), scale_words(problem))


@kept
def smem_layout(w: GemvWeights, partition: GemvPartition) -> GemvSmem:
    (tiles, across, width, cluster), weights = partition, w.number
    weight = partition.columns * partition.step // 2
    stage = weights * weight + MAX_ROWS * partition.step * 2
    entry = 8 * w.scale_words
    # Every thread writes its entries, even past the last row. The excess puts the spans in different banks.
    span = 32 * across * cdiv(tiles, 4) * entry + 128 // width
    table = weights * width * span
    team = cdiv(STAGES.value * (stage + table), 1024) * 1024
    inbox = partition.teams * team
    barrier = inbox + (cluster - 1) * weights * tiles * across * SUMS_BYTES.value
    return GemvSmem(weight, stage, entry, span, width * span, table, team, inbox, barrier, barrier + 8)


def unaligned(problem: Gemm) -> Gemm:
    """A thread's columns are not neighbours, so no tensor may be read or written in runs."""
    tensors = (each and each._replace(layout=each.layout._replace(aligned=False)) for each in problem.tensors)
    return problem._replace(tensors=tuple(tensors))


def configure(given: Gemm, problem: Gemm, arguments: GemmArguments, partition: GemvPartition) -> GemvConfig:
    """Takes the problem before and after it was factored."""
    (tiles, across, width, cluster), dtype = partition, given.x.dtype
    assert dtype
    dequant, words = dequant_config(given, arguments, dtype), scale_words(given)
    is_mx = words == 1 and given.access(given.w[0].scale).storage == "uint8"
    return GemvConfig(
        tiles=tiles,
        across=across,
        width=width,
        teams=partition.teams,
        cluster=cluster,
        splits=cluster > 1,
        columns=partition.columns,
        weights=len(given.w),
        smem=smem_layout(weights_of(given), partition),
        dequant=dequant,
        quick=replace(dequant, lifts_scales=True) if is_mx else None,
        scale_words=words,
        table_rows=32 * across // words,
        copy_w=ptx.copying_w(tiles, TILE * across),
        copy_x=ptx.copying_x(MAX_ROWS // (2 * across), 2 * across),
        mma=multiplying(dtype),
        epilogue=arguments.tile_program(problem.epilogue, problem.shape),
    )


# Which problems the kernel can take, and with which partitions.

ACROSS, WIDTHS, CLUSTERS = (2, 4), (2, 4), (1, 2)


def most_tiles(scale_words: int, pdl: str) -> int:
    """The tiles of all the weights that a warp has registers for.

    A spilled address would be reloaded behind the loads of the scales, and hold up the next copies.
    """
    return 7 if scale_words == 2 or (pdl == "eager" and triton.__version__.startswith("3.8")) else 8


def usable(problem: Gemm, target: Target) -> list[GemvPartition]:
    """The partitions that give the right result, however slowly. There may be none.

    Up to `MAX_ROWS` they do not depend on the row count. Beyond it another kernel sums in another order.
    """
    if target.batch_invariant or not _takes(problem):
        return []
    w = weights_of(problem)
    return list(_fitting(w, most_tiles(w.scale_words, target.pdl), problem.shape[2], problem.k, target.shared_memory))


@kept
def _fitting(w: GemvWeights, most: int, columns: int, k: int, shared_memory: int) -> list[GemvPartition]:
    tiles = range(1, most // w.number + 1)
    return [
        partition
        for partition in itertools.starmap(GemvPartition, itertools.product(tiles, ACROSS, WIDTHS, CLUSTERS))
        if partition.columns <= columns and k % partition.step == 0 and smem_layout(w, partition).total <= shared_memory
    ]


def _takes(problem: Gemm) -> bool:
    """Those of `mma_gemm`'s problems in which it is the slower, since dequantizing e2m1 needs all of an SM's warps."""
    if problem.shape[1] > MAX_ROWS or problem.groups or problem.x.format:
        return False
    if not takes(problem) or not scale_words(problem):
        return False
    scales = [problem.access(slot) for w in problem.w for slot in (w.scale, w.global_scale) if slot is not None]
    return _takes_epilogue(problem) and not any(1 < each.blocks[1] < problem.shape[2] for each in scales)


def _takes_epilogue(problem: Gemm) -> bool:
    """A CTA's columns start anywhere and a thread's are not neighbours, so none may share a byte or a block."""
    tensors = map(problem.access, tensors_of(problem.epilogue))
    return not problem.block and not any(t.storage in PACKED or 1 < t.blocks[2] < problem.shape[2] for t in tensors)


# When the kernel is worth taking, and its launch.

# Estimates, in the time that a warp takes for one tile and one span.
SPLIT_K_COST = 1.5  # of each further CTA in a cluster
ROUND, FILLING_X = 0.9, 1.4  # of a step, where the warps across a team share the second


def count_ctas(problem: Gemm, partition: GemvPartition) -> int:
    return cdiv(problem.shape[2], partition.columns) * partition.cluster


def estimate(problem: Gemm, partition: GemvPartition) -> float:
    rounds = cdiv(problem.k // partition.step, partition.teams * partition.cluster)
    each = len(problem.w) * partition.tiles + ROUND + FILLING_X / partition.across
    return SPLIT_K_COST * (partition.cluster - 1) + rounds * each


def choices(problem: Gemm, target: Target) -> list[GemvPartition]:
    """The usable partitions that have an SM for every CTA, the fastest by the estimate first."""
    fitting = (partition for partition in usable(problem, target) if count_ctas(problem, partition) <= target.num_sms)
    return sorted(fitting, key=partial(estimate, problem))


def chosen(problem: Gemm, target: Target) -> GemvPartition | None:
    return next(iter(choices(problem, target)), None)


def plan_gemm(given: Gemm, target: Target, partition: GemvPartition) -> Plan:
    """`partition` must be among the usable ones."""
    problem, x, num_ctas = unaligned(factored(given, given.x.dtype)), given.x.data, count_ctas(given, partition)
    assert x is not None
    arguments, weights = GemmArguments(problem, target), [each.data for each in given.w if each.data is not None]
    config = configure(given, problem, arguments, partition)
    values = arguments.common(1, scratch_layout(0, 1, 0)) | {
        "x": stored_pointer(x, given.access(x)),
        "x_stride": given.access(x).strides[1],
        "weights": tuple(stored_pointer(slot, given.access(slot)) for slot in weights),
        "w_strides": Opaque(given.access(slot).strides[1] for slot in weights),
        "steps": given.k // partition.step,
        "C": config,
    }
    options = evaluator.options(target) | {"num_warps": WARPS.value, "maxnreg": target.registers // (32 * WARPS.value)}
    launch = Launch(gemv_kernel, num_ctas, values, pdl_mode(target), partition.cluster, **options)
    sizes = {"m": MAX_ROWS, "n": partition.columns * len(weights), "k": partition.step, "splits": partition.cluster}
    sizes |= {"stages": STAGES.value * partition.teams, "ctas": num_ctas}
    reason = f"with {MAX_ROWS} rows or fewer, 4-bit weights stream through {num_ctas} SMs in one launch"
    return Plan("hopper", "gemv", sizes, reason, launch, launches=(launch,))
