"""How the reducing kernel reaches into tensors of any rank and strides.

The kept axes are counted as one, and so are the reduced axes. A tile is a range of each, and its last axis is the one
along which memory runs. `arguments` are the kernel's pointers, their strides, its numbers, and each tensor's extent in
grains. The *extent* of some axes is their count of elements and then the size of each but the outermost. `extents` has
those of the kept and of the reduced axes.
"""

# mypy: disable-error-code="assignment, misc"
from dataclasses import dataclass

import triton
import triton.language as tl

from fewbits._kernels.common.tile_eval import as_it_is, run_with
from fewbits._kernels.runtime.launch import ConstexprStruct


@dataclass(frozen=True)
class Grain(ConstexprStruct):
    """Neighbours along a tile's last axis that share a place in a tensor, and so one load."""

    size: int
    count: int  # in a tile
    reduced: bool  # whether that axis is
    unit: int  # that its extent in grains is counted in


@dataclass(frozen=True)
class Reach(ConstexprStruct):
    """How the kernel reaches into one tensor. Axes are numbered from the innermost, the kept ones first."""

    place: int  # among the pointers and the strides
    storage: str
    packed: bool
    blocks: tuple[int, ...]  # the elements that share a place along each axis, or 0 for all of them
    varies: tuple[bool, bool]  # along any kept axis, and along any reduced one
    dense_axis: int  # one whose stride is 1, or -1
    unit: int  # that the other strides are counted in. Triton itself sees no factor but 16
    grain: Grain | None  # with one, the block along its axis is in grains
    column_block: int  # 2 tells a routine that 4-bit data comes as one byte for each pair
    eviction: str = ""


@dataclass(frozen=True)
class Tile(ConstexprStruct):
    kept: int
    reduced: int
    axis: int  # which of the tile's two axes is the reduced one
    unroll: int  # the tiles in one step of the loop
    units: tuple[int, int]  # that each of the `extents` is counted in
    last_axis: int  # the one along which 4-bit data is packed
    index: tl.dtype  # holds the number of any element among the kept or the reduced ones


@triton.jit
def positions(first, SIZE: tl.constexpr, AXIS: tl.constexpr):
    return first + tl.expand_dims(tl.arange(0, SIZE), 1 - AXIS)


@triton.jit
def coordinates(index, extent, UNIT: tl.constexpr):
    """The position along each axis, and which elements exist."""
    real, found = index < tl.cast(extent[0], index.dtype) * UNIT, ()
    for axis in tl.static_range(1, len(extent)):
        size = tl.cast(extent[axis], index.dtype) * (UNIT if axis == 1 else 1)
        found += (index % size,)
        index //= size
    found += (index,)
    return found, real


@triton.jit
def frame_at(kept, reduced, extents, TILE: tl.constexpr, LENGTH: tl.constexpr):
    """For the tile that starts at these places. Item 2 tells a routine which half of a byte an element is in."""
    along_kept, kept_real = coordinates(positions(kept, TILE.kept, 1 - TILE.axis), extents[0], TILE.units[0])
    along_reduced, reduced_real = coordinates(positions(reduced, LENGTH, TILE.axis), extents[1], TILE.units[1])
    along = along_kept + along_reduced
    return reduced if TILE.axis == 1 else kept, along, along[TILE.last_axis], kept_real, reduced_real


@triton.jit
def in_grains(arguments, frame, T: tl.constexpr):
    """The same frame with one column for each grain."""
    G: tl.constexpr = T.grain
    own, real = coordinates(positions(frame[0] // G.size, G.count, 1), arguments[3][T.place], G.unit)
    if G.reduced:
        return frame[0], frame[1][: len(frame[1]) - len(own)] + own, frame[2], frame[3], real
    else:
        return frame[0], own + frame[1][len(own) :], frame[2], real, frame[4]


@triton.jit
def locate(arguments, frame, T: tl.constexpr):
    places, strides, along = arguments[0][T.place] + tl.zeros((1, 1), tl.int32), arguments[1][T.place], frame[1]
    for axis in tl.static_range(len(along)):
        if T.blocks[axis] > 0:
            index = (along[axis] if T.blocks[axis] == 1 else along[axis] // T.blocks[axis]).to(tl.int64)
            places += index if axis == T.dense_axis else index * strides[axis] * T.unit
    return places


@triton.jit
def fetch(arguments, frame, T: tl.constexpr):
    """A routine takes 4-bit data as bytes, one for each grain or for each element."""
    own, mask = frame if T.grain is None else in_grains(arguments, frame, T), tl.full((1, 1), True, tl.int1)
    for i in tl.static_range(2):
        if T.varies[i]:
            mask &= own[3 + i]
    stored = tl.load(locate(arguments, own, T), mask, eviction_policy=T.eviction)
    if T.grain is None or T.packed:
        return stored
    else:
        repeated = tl.broadcast_to(stored[:, :, None], stored.shape[0], T.grain.count, T.grain.size)
        return repeated.reshape(stored.shape[0], T.grain.count * T.grain.size)


@triton.jit
def put(stored, arguments, frame, T: tl.constexpr):
    places, mask = tl.broadcast(locate(arguments, frame, T), frame[3] & frame[4])
    tl.store(places, stored, mask, eviction_policy=T.eviction)


@triton.jit
def run(accumulators, arguments, frame, P: tl.constexpr):
    return run_with(accumulators, arguments, frame, P, fetch, as_it_is, put)
