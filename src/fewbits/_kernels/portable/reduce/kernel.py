"""The kernel for any `Reduce`, and for a `Softmax` whose rows no tile holds, over tensors of any rank and strides.

The kept axes are counted as one, and so are the reduced axes. The *extent* of either is its count of elements and then
the size of each axis but the outermost. A tile is a range of each, and memory runs along its last axis.

A CTA takes a range of the results, and all their terms or one *split* of them. Each element of its tile has its own
running result, so threads meet only once, after the loop. Where there are splits, each stores its part and takes a
ticket. The last to do so combines the parts in a fixed order, and no CTA waits for another.

A state is a tuple of tiles: one for a reduction, and for softmax the largest logit m and the sum of exp(x - m).
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from fewbits._kernels.common.evaluator import LOG2_E, constant, exp2
from fewbits._kernels.common.tile_eval import as_it_is, run_with
from fewbits._kernels.portable.reduce.warp_reduce import fold, fold_in_order, fold_packed, larger_number
from fewbits._kernels.runtime.counters import close_counter, open_counter, take_ticket
from fewbits._kernels.runtime.launch import ConstexprStruct
from fewbits._kernels.runtime.pdl import pdl_wait

LOWEST = tl.constexpr(-(2 - 2.0**-23) * 2.0**127)  # m starts here, since -infinity less -infinity is NaN
KEPT, REDUCED = tl.constexpr(0), tl.constexpr(1)  # in a pair such as `extents`
RUNNING, EXP_SUM = tl.constexpr(0), tl.constexpr(1)  # in a state
COUNT = tl.constexpr(0)  # in an extent


@dataclass(frozen=True)
class Grain(ConstexprStruct):
    """Neighbours along a tile's last axis that share an address in a tensor, and so one load."""

    size: int
    count: int  # in a tile
    reduced: bool  # whether that axis is
    unit: int  # that its extent in grains is counted in


@dataclass(frozen=True)
class ReduceView(ConstexprStruct):
    """How the kernel reaches into one tensor. Axes are numbered from the innermost, the kept ones first."""

    index: int  # among the pointers and the strides
    storage: str
    packed: bool
    blocks: tuple[int, ...]  # the elements that share an address along each axis, or 0 for all of them
    varies: tuple[bool, bool]  # along any kept axis, and along any reduced one
    dense_axis: int  # one whose stride is 1, or -1
    unit: int  # that the other strides are counted in. Triton itself sees no factor but 16
    grain: Grain | None  # with one, the block along its axis is in grains
    column_block: int  # 2 tells a program that 4-bit data comes as one byte for each pair
    eviction: str = ""


@dataclass(frozen=True)
class ReduceTile(ConstexprStruct):
    kept: int
    reduced: int
    axis: int  # which of the tile's two axes is the reduced one
    unroll: int  # the tiles in one step of the loop
    units: tuple[int, int]  # that each of the `extents` is counted in
    last_axis: int  # the one along which 4-bit data is packed
    index: tl.dtype  # holds the number of any element among the kept or the reduced ones


class ReduceArgs(NamedTuple):
    pointers: Any
    strides: Any
    numbers: Any
    grains: Any  # each tensor's extent in them


class ReduceCoords(NamedTuple):
    first: Any  # along the tile's last axis
    along: Any  # the position along each axis, the kept ones first
    columns: Any  # that along which 4-bit data is packed
    kept_real: Any  # which elements exist
    reduced_real: Any


@triton.jit
def positions(first, SIZE: tl.constexpr, AXIS: tl.constexpr):
    return first + tl.expand_dims(tl.arange(0, SIZE), 1 - AXIS)


@triton.jit
def coordinates(index, extent, UNIT: tl.constexpr):
    """The position along each axis, and which elements exist."""
    real, found = index < tl.cast(extent[COUNT], index.dtype) * UNIT, ()
    for axis in tl.static_range(1, len(extent)):
        size = tl.cast(extent[axis], index.dtype) * (UNIT if axis == 1 else 1)
        found += (index % size,)
        index //= size
    found += (index,)
    return found, real


@triton.jit
def coords_at(kept, reduced, extents, TILE: tl.constexpr, LENGTH: tl.constexpr):
    along_kept, kept_real = coordinates(positions(kept, TILE.kept, 1 - TILE.axis), extents[KEPT], TILE.units[KEPT])
    terms = positions(reduced, LENGTH, TILE.axis)
    along_reduced, reduced_real = coordinates(terms, extents[REDUCED], TILE.units[REDUCED])
    along = along_kept + along_reduced
    return ReduceCoords(reduced if TILE.axis == 1 else kept, along, along[TILE.last_axis], kept_real, reduced_real)


@triton.jit
def in_grains(arguments, coords, T: tl.constexpr):
    """The same coordinates with one column for each grain."""
    G: tl.constexpr = T.grain
    own, real = coordinates(positions(coords.first // G.size, G.count, 1), arguments.grains[T.index], G.unit)
    first, along, columns, kept_real, reduced_real = coords
    if G.reduced:
        return ReduceCoords(first, along[: len(along) - len(own)] + own, columns, kept_real, real)
    else:
        return ReduceCoords(first, own + along[len(own) :], columns, real, reduced_real)


@triton.jit
def locate(arguments, coords, T: tl.constexpr):
    ptrs = arguments.pointers[T.index] + tl.zeros((1, 1), tl.int32)
    strides, along = arguments.strides[T.index], coords.along
    for axis in tl.static_range(len(along)):
        if T.blocks[axis] > 0:
            index = (along[axis] if T.blocks[axis] == 1 else along[axis] // T.blocks[axis]).to(tl.int64)
            ptrs += index if axis == T.dense_axis else index * strides[axis] * T.unit
    return ptrs


@triton.jit
def fetch(arguments, coords, T: tl.constexpr):
    """A program takes 4-bit data as bytes, one for each grain or for each element."""
    own, mask = coords if T.grain is None else in_grains(arguments, coords, T), tl.full((1, 1), True, tl.int1)
    if T.varies[KEPT]:
        mask &= own.kept_real
    if T.varies[REDUCED]:
        mask &= own.reduced_real
    stored = tl.load(locate(arguments, own, T), mask, eviction_policy=T.eviction)
    if T.grain is None or T.packed:
        return stored
    else:
        repeated = tl.broadcast_to(stored[:, :, None], stored.shape[0], T.grain.count, T.grain.size)
        return repeated.reshape(stored.shape[0], T.grain.count * T.grain.size)


@triton.jit
def put(stored, arguments, coords, T: tl.constexpr):
    ptrs, mask = tl.broadcast(locate(arguments, coords, T), coords.kept_real & coords.reduced_real)
    tl.store(ptrs, stored, mask, eviction_policy=T.eviction)


@triton.jit
def run(accumulators, arguments, coords, P: tl.constexpr):
    return run_with(accumulators, arguments, coords, P, fetch, as_it_is, put)


@dataclass(frozen=True)
class ReduceMethod(ConstexprStruct):
    softmax: bool
    dtype: Any
    padding: int  # the bits of a term that changes nothing
    in_order: bool  # whether the order of combining must not follow the layout
    sweeps: bool  # whether `FINISH` runs at every element, or once for each result
    native: bool


@triton.jit
def empty_state(TILE: tl.constexpr, M: tl.constexpr):
    if TILE.axis == 0:
        everywhere = tl.full((TILE.reduced, TILE.kept), True, tl.int1)
    else:
        everywhere = tl.full((TILE.kept, TILE.reduced), True, tl.int1)
    if M.softmax:
        return tl.full(everywhere.shape, LOWEST, tl.float32), tl.zeros(everywhere.shape, tl.float32)
    else:
        return (tl.broadcast(constant(M.padding, M.dtype), everywhere)[0],)


@triton.jit
def weight(x, largest, M: tl.constexpr):
    return exp2((x - largest) * LOG2_E, M.native)


@triton.jit
def absorb(state, terms, counts, COMBINE: tl.constexpr, M: tl.constexpr, OF_PARTS: tl.constexpr = False):
    """The state after some tiles of terms. In a softmax, a part's term counts for that part's sum instead of 1.

    Without `OF_PARTS`, Triton 3.6 would take calls whose tuples only group the same tiles differently for one another.
    """
    first = state[RUNNING]
    for i in tl.static_range(len(terms)):
        first = larger_number(first, terms[i]) if M.softmax else COMBINE.function(first, terms[i])
    if M.softmax:
        total = state[EXP_SUM] * weight(state[RUNNING], first, M)
        for i in tl.static_range(len(terms)):
            total += weight(terms[i], first, M) * (counts[i] if OF_PARTS else 1.0)
        return first, total
    else:
        return (first,)


@triton.jit
def settle(
    state, AXIS: tl.constexpr, COMBINE: tl.constexpr, COMBINE_WORDS: tl.constexpr, PACKING: tl.constexpr,
    M: tl.constexpr,
):  # fmt: skip
    """The state of each result, whose reduced axis has size 1."""
    values, results = state[RUNNING], ()
    if M.softmax:
        results += (tl.max(values, AXIS, keep_dims=True),)
        values = state[EXP_SUM] * weight(values, results[RUNNING], M)
    if M.in_order:
        total = fold_in_order(values if AXIS == 1 else values.permute(1, 0), COMBINE)
    elif PACKING is not None:
        total = fold_packed(values, AXIS, COMBINE, COMBINE_WORDS, PACKING)
    else:
        total = fold(values, AXIS, COMBINE)
    results += (tl.expand_dims(total, AXIS),)
    return results


@triton.jit
def join_splits(own, scratch, tile, tiles, split, splits, COMBINE: tl.constexpr, TILE: tl.constexpr, M: tl.constexpr):
    """Whether this CTA is the last of its tile, and if so the state of all. Counters come first in `scratch`."""
    SIZE: tl.constexpr = len(own) * TILE.kept
    counter = scratch + tile
    parts = (scratch + (tiles + 1) // 2 * 2).to(tl.pointer_type(M.dtype)) + tile.to(tl.int64) * splits * SIZE
    parts += positions(0, TILE.kept, 1 - TILE.axis)
    for i in tl.static_range(len(own)):
        tl.store(parts + split * SIZE + i * TILE.kept, own[i])
    open_counter(counter, splits)
    tl.debug_barrier()  # one thread takes the ticket, and releases the stores of all
    last = take_ticket(counter, "acq_rel") == splits - 1
    if last:
        close_counter(counter)
        state, first = empty_state(TILE, M), 0
        while first < splits:
            terms, counts = (), ()
            for _ in tl.static_range((TILE.unroll + 1) // 2):
                index = positions(first, TILE.reduced, TILE.axis)
                ptrs, real = parts + index * SIZE, index < splits
                terms += (tl.load(ptrs, real, constant(M.padding, M.dtype), cache_modifier=".cg"),)
                if M.softmax:
                    counts += (tl.load(ptrs + TILE.kept, real, 0, cache_modifier=".cg"),)
                first += TILE.reduced
            state = absorb(state, terms, counts, COMBINE, M, True)
        own = settle(state, TILE.axis, COMBINE, None, None, M)
    return last, own


@triton.jit
def step_coords(kept, step, extents, TILE: tl.constexpr):
    """Joining tuples drops the names of those within, so a reader makes each a `ReduceCoords` again."""
    unrolled = ()
    for i in tl.static_range(TILE.unroll):
        first = (tl.cast(step, TILE.index) * TILE.unroll + i) * TILE.reduced
        unrolled += (coords_at(kept, first, extents, TILE, TILE.reduced),)
    return unrolled


@triton.jit
def terms_at(arguments, unrolled, TERMS: tl.constexpr, M: tl.constexpr):
    terms = ()
    for i in tl.static_range(len(unrolled)):
        coords = ReduceCoords(*unrolled[i])
        terms += (tl.where(coords.reduced_real, run((), arguments, coords, TERMS), constant(M.padding, M.dtype)),)
    return terms


@triton.jit(do_not_specialize=["tiles", "splits", "steps"])
def reduce_kernel(
    pointers, strides, numbers, grains, kept_extent, reduced_extent, scratch, tiles, splits, steps,
    TERMS: tl.constexpr, AGAIN: tl.constexpr, FINISH: tl.constexpr, COMBINE: tl.constexpr, COMBINE_WORDS: tl.constexpr,
    PACKING: tl.constexpr, TILE: tl.constexpr, M: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each split takes `steps` steps, which is None where one is all. `AGAIN` is `TERMS` for a second sweep."""
    tile, split = tl.program_id(0), 0
    if scratch is not None:
        tile, split = tile % tiles, tile // tiles
    arguments, extents = ReduceArgs(pointers, strides, numbers, grains), (kept_extent, reduced_extent)
    kept = tile.to(TILE.index) * TILE.kept
    pdl_wait(PDL)
    state = empty_state(TILE, M)
    if steps is None:
        state = absorb(state, terms_at(arguments, step_coords(kept, 0, extents, TILE), TERMS, M), (), COMBINE, M)
        step = 1
    else:
        step = split * steps
        while step < (split + 1) * steps:
            state = absorb(state, terms_at(arguments, step_coords(kept, step, extents, TILE), TERMS, M), (), COMBINE, M)
            step += 1
    state, last = settle(state, TILE.axis, COMBINE, COMBINE_WORDS, PACKING, M), True
    if scratch is not None:
        last, state = join_splits(state, scratch, tile, tiles, split, splits, COMBINE, TILE, M)
    if M.softmax:
        state = state[RUNNING], tl.div_rn(1.0, state[EXP_SUM])
    if M.sweeps:
        while step > 0:  # backwards, since what was read last is the likeliest to be in the cache
            step -= 1
            unrolled = step_coords(kept, step, extents, TILE)
            logits = terms_at(arguments, unrolled, AGAIN, M)  # all before the first store, which no load may pass
            for i in tl.static_range(TILE.unroll):
                run(
                    (weight(logits[i], state[RUNNING], M) * state[EXP_SUM],),
                    arguments,
                    ReduceCoords(*unrolled[i]),
                    FINISH,
                )
    elif last:
        run(state, arguments, coords_at(kept, tl.cast(0, TILE.index), extents, TILE, 1), FINISH)
