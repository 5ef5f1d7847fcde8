"""Tiles in registers, and rings of them in shared memory."""

from typing import Any, NamedTuple

from fewbits._kernels.gluon import gl, jit, mbarrier
from fewbits._kernels.gluon.pipeline import barriers

WGMMA_M = gl.constexpr(64)


class Ring(NamedTuple):
    """Stages that are filled and emptied in turn. A `step` counts through all of a CTA's work."""

    tiles: Any
    full: Any
    empty: Any


@jit
def shared_tiles(
    COUNT: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr, TYPE: gl.constexpr, SWIZZLE: gl.constexpr = 128
):
    BITS: gl.constexpr = TYPE.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(min(WIDTH * BITS // 8, SWIZZLE), BITS, 2)
    return gl.allocate_shared_memory(TYPE, [COUNT, ROWS, WIDTH], LAYOUT)


@jit
def shared_vectors(COUNT: gl.constexpr, SIZE: gl.constexpr, TYPE: gl.constexpr = gl.float32):
    return gl.allocate_shared_memory(TYPE, [COUNT, SIZE], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@jit
def ring_of(tiles, FILLERS: gl.constexpr, READERS: gl.constexpr):
    return Ring(tiles, barriers(tiles.shape[0], FILLERS), barriers(tiles.shape[0], READERS))


@jit
def stage_of(stages, step):
    return (step.to(gl.uint32) % stages.shape[0]).to(gl.int32)


@jit
def at_step(stages, step):
    return stages.index(stage_of(stages, step))


@jit
def await_full(ring, step, wanted=True):
    mbarrier.wait(at_step(ring.full, step), (step.to(gl.uint32) // ring.full.shape[0] & 1).to(gl.int32), wanted)


@jit
def await_empty(ring, step):
    mbarrier.wait(at_step(ring.empty, step), (step.to(gl.uint32) // ring.full.shape[0] & 1 ^ 1).to(gl.int32))


@jit
def release(ring, step):
    mbarrier.arrive(at_step(ring.empty, step))


@jit
def wgmma_zeros(COLUMNS: gl.constexpr, TYPE: gl.constexpr):
    MMA_K: gl.constexpr = 256 // TYPE.primitive_bitwidth
    return gl.zeros((WGMMA_M, COLUMNS), gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, MMA_K]))


@jit
def beside(vector, tile):
    return gl.convert_layout(vector, gl.SliceLayout(1, tile.type.layout), True)


@jit
def columns_of(tile):
    return gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]


@jit
def row_maxima(scores):
    """Of a wgmma's result. A thread's share of a row is taken in four chains, since all else waits until they end."""
    return beside(gl.max(gl.max(scores.reshape(WGMMA_M, scores.shape[1] // 16, 16), 1), 1), scores)


@jit
def thread_totals(weights):
    """Sums that need no other thread."""
    return gl.sum(gl.sum(weights.reshape(WGMMA_M, weights.shape[1] // 8, 4, 2), 1), 2)


@jit
def query_coords(ROWS: gl.constexpr, X: gl.constexpr):
    """The rows and the columns in which to load queries. Each row is within a warp."""
    RUN: gl.constexpr = 16 if X.scale is not None else 8
    LANES: gl.constexpr = min((X.tail if X.tail else X.width) // RUN, 8)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, RUN], [32 // LANES, LANES], [gl.num_warps(), 1], [1, 0])
    columns = (gl.arange(0, X.width, gl.SliceLayout(0, LAYOUT))[None, :],)
    if X.tail:
        columns += (X.width + gl.arange(0, X.tail, gl.SliceLayout(0, LAYOUT))[None, :],)
    return gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), columns
