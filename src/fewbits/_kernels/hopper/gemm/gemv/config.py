"""What the kernel is compiled for, and where things lie in its shared memory.

A warp multiplies `tiles` tiles of each weight by one span of K at a time. A team of warps shares a stage: `across` of
them cover the program's columns, for each of `width` spans. The teams of a cluster's programs take steps in turn.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from triton import cdiv

from fewbits._kernels.common.gemm.arguments import Arguments
from fewbits._kernels.common.gemm.scale_placement import factored, joins_elements, scaled_along_k
from fewbits._kernels.common.tile_eval import Routine
from fewbits._kernels.gluon import gl
from fewbits._kernels.gluon.inline_ptx import Assembly
from fewbits._kernels.hopper.gemm.config import SPAN
from fewbits._kernels.hopper.gemm.gemv import ptx
from fewbits._kernels.hopper.gemm.wgmma_rs.config import Decoding, decoding
from fewbits._kernels.problems import Gemm
from fewbits._kernels.runtime.launch import ConstexprStruct

ROWS = 16  # of x, which is the first operand of mma
TILE = 8  # the rows of w in its second operand
WARPS = gl.constexpr(16)
STAGES = gl.constexpr(2)  # of each team
SUMS_BYTES = gl.constexpr(4 * ROWS * TILE)  # of a tile


class Shares(NamedTuple):
    """How a product is shared out."""

    tiles: int
    across: int
    width: int
    cluster: int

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
class Memory:
    """In bytes. Each team has its stages and then a table for each. After them all come an inbox and its barrier."""

    weight: int  # a stage holds each weight, and then x
    stage: int
    entry: int  # of a table: the scales of one row in one span
    span: int
    zero_points: int  # from the scales
    parameters: int  # of one weight
    table: int
    team: int
    inbox: int
    barrier: int
    total: int


@dataclass(frozen=True)
class Config(ConstexprStruct):
    tiles: int
    across: int
    width: int
    teams: int
    cluster: int
    splits: bool  # whether the cluster has several programs
    columns: int
    weights: int
    memory: Memory
    decoding: Decoding
    quick: Decoding | None  # for steps in which every e8m0 scale is below 2, so that it can lift the elements too
    scale_words: int
    table_rows: int  # whose entries a team's threads take at once
    copy_w: Assembly
    copy_x: Assembly
    mma: Assembly
    epilogue: Routine


def joins(problem: Gemm) -> bool:
    """Whether the scales multiply the elements."""
    w = problem.w[0]
    return bool(w.format and scaled_along_k(problem, w) and joins_elements(w.format, problem.x.dtype))


def scale_words(problem: Gemm) -> int:
    """The words of four scales that a row has in a span, where they join the elements."""
    return SPAN.value // problem.access(problem.w[0].scale).blocks[2] // 4 if joins(problem) else 0


def memory(problem: Gemm, shares: Shares) -> Memory:
    (tiles, across, width, cluster), weights = shares, len(problem.w)
    weight = shares.columns * shares.step // 2
    stage = weights * weight + ROWS * shares.step * 2
    entry = 8 * scale_words(problem) or 4
    # Every thread writes its entries, even past the last row. The excess puts the spans in different banks.
    span = 32 * across * cdiv(tiles, 4) * entry + 128 // width
    parameters = width * span * (1 if problem.w[0].zero_point is None else 2)
    table = weights * parameters
    team = cdiv(STAGES.value * (stage + table), 1024) * 1024
    inbox = shares.teams * team
    barrier = inbox + (cluster - 1) * weights * tiles * across * SUMS_BYTES.value
    return Memory(weight, stage, entry, span, width * span, parameters, table, team, inbox, barrier, barrier + 8)


def for_scattered_columns(problem: Gemm) -> Gemm:
    """The factored problem. A thread's columns are not neighbours, so no tensor may be read or written in runs."""
    problem = factored(problem, problem.x.dtype)
    tensors = (each and each._replace(layout=each.layout._replace(aligned=False)) for each in problem.tensors)
    return problem._replace(tensors=tuple(tensors))


def configure(given: Gemm, problem: Gemm, arguments: Arguments, shares: Shares) -> Config:
    """Takes the problem before and after `for_scattered_columns`."""
    (tiles, across, width, cluster), dtype = shares, given.x.dtype
    assert dtype
    decodes, words = decoding(given, arguments, dtype), scale_words(given)
    is_mx = words == 1 and given.access(given.w[0].scale).storage == "uint8"
    return Config(
        tiles=tiles,
        across=across,
        width=width,
        teams=shares.teams,
        cluster=cluster,
        splits=cluster > 1,
        columns=shares.columns,
        weights=len(given.w),
        memory=memory(given, shares),
        decoding=decodes,
        quick=replace(decodes, lifts_scales=True) if is_mx else None,
        scale_words=words,
        table_rows=32 * across // max(words, 1),
        copy_w=ptx.copying_w(tiles, TILE * across),
        copy_x=ptx.copying_x(ROWS // (2 * across), 2 * across),
        mma=ptx.multiplying(dtype),
        epilogue=arguments.routine(problem.epilogue, problem.shape),
    )
