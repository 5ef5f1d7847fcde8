"""The kernel for any `Reduce`, and for a `Softmax` whose rows no tile holds.

A program takes a range of the kept places, and all the reduced ones or one *split* of them. Each element of its tile
has its own running result, so threads meet only once, after the loop. Where there are splits, each stores its part and
takes a ticket. The last to do so combines the parts in a fixed order, and no program waits for another.

A state is a tuple of tiles: one for a reduction, and for softmax the largest logit m and the sum of exp(x - m).
"""

# mypy: disable-error-code="assignment, misc"
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from fewbits._kernels.common.evaluator import LOG2_E, constant, exp2
from fewbits._kernels.portable.reduce.memory import frame_at, positions, run
from fewbits._kernels.portable.reduce.warp_reduce import fold, fold_in_order, fold_packed, larger_number
from fewbits._kernels.runtime.counters import close_counter, open_counter, take_ticket
from fewbits._kernels.runtime.launch import ConstexprStruct
from fewbits._kernels.runtime.pdl import pdl_wait

LOWEST = tl.constexpr(-(2 - 2.0**-23) * 2.0**127)  # m starts here, since -infinity less -infinity is NaN


@dataclass(frozen=True)
class Method(ConstexprStruct):
    softmax: bool
    dtype: Any
    padding: int  # the bits of a term that changes nothing
    in_order: bool  # whether the order of combining must not follow the layout
    sweeps: bool  # whether `FINISH` runs at every element, or once for each kept place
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
    first = state[0]
    for i in tl.static_range(len(terms)):
        first = larger_number(first, terms[i]) if M.softmax else COMBINE.function(first, terms[i])
    if M.softmax:
        total = state[1] * weight(state[0], first, M)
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
    """The state of each kept place, whose reduced axis has size 1."""
    values, results = state[0], ()
    if M.softmax:
        results += (tl.max(values, AXIS, keep_dims=True),)
        values = state[1] * weight(values, results[0], M)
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
    """Whether this program is the last of its tile, and if so the state of all. Counters come first in `scratch`."""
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
                places, real = parts + index * SIZE, index < splits
                terms += (tl.load(places, real, constant(M.padding, M.dtype), cache_modifier=".cg"),)
                if M.softmax:
                    counts += (tl.load(places + TILE.kept, real, 0, cache_modifier=".cg"),)
                first += TILE.reduced
            state = absorb(state, terms, counts, COMBINE, M, True)
        own = settle(state, TILE.axis, COMBINE, None, None, M)
    return last, own


@triton.jit
def frames_at(kept, step, extents, TILE: tl.constexpr):
    frames = ()
    for i in tl.static_range(TILE.unroll):
        first = (tl.cast(step, TILE.index) * TILE.unroll + i) * TILE.reduced
        frames += (frame_at(kept, first, extents, TILE, TILE.reduced),)
    return frames


@triton.jit
def terms_at(arguments, frames, TERMS: tl.constexpr, M: tl.constexpr):
    terms = ()
    for i in tl.static_range(len(frames)):
        terms += (tl.where(frames[i][4], run((), arguments, frames[i], TERMS), constant(M.padding, M.dtype)),)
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
    arguments, extents = (pointers, strides, numbers, grains), (kept_extent, reduced_extent)
    kept = tile.to(TILE.index) * TILE.kept
    pdl_wait(PDL)
    state = empty_state(TILE, M)
    if steps is None:
        state = absorb(state, terms_at(arguments, frames_at(kept, 0, extents, TILE), TERMS, M), (), COMBINE, M)
        step = 1
    else:
        step = split * steps
        while step < (split + 1) * steps:
            state = absorb(state, terms_at(arguments, frames_at(kept, step, extents, TILE), TERMS, M), (), COMBINE, M)
            step += 1
    state, last = settle(state, TILE.axis, COMBINE, COMBINE_WORDS, PACKING, M), True
    if scratch is not None:
        last, state = join_splits(state, scratch, tile, tiles, split, splits, COMBINE, TILE, M)
    if M.softmax:
        state = state[0], tl.div_rn(1.0, state[1])
    if M.sweeps:
        while step > 0:  # backwards, since what was read last is the likeliest to be in the cache
            step -= 1
            frames = frames_at(kept, step, extents, TILE)
            logits = terms_at(arguments, frames, AGAIN, M)  # all before the first store, which no load may pass
            for i in tl.static_range(TILE.unroll):
                run((weight(logits[i], state[0], M) * state[1],), arguments, frames[i], FINISH)
    elif last:
        run(state, arguments, frame_at(kept, tl.cast(0, TILE.index), extents, TILE, 1), FINISH)
