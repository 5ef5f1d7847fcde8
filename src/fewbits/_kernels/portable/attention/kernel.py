"""Flash attention on any GPU, and flash-decoding.

A CTA takes a tile of rows through its share of the KV cache. In flash-decoding several share the keys. Without pages
each stores its part and takes a ticket, and the last joins the parts in a fixed order.

Quantized tiles are dequantized exactly. A key's scale then multiplies its score, and a value's scale its weight.
"""

import triton
import triton.language as tl

from fewbits._kernels.common.attention import flash, join, schedule
from fewbits._kernels.common.codecs import byte_as_f16, narrow, widen
from fewbits._kernels.common.tile_eval import KernelArgs
from fewbits._kernels.runtime.counters import close_counter, open_counter, take_ticket
from fewbits._kernels.runtime.pdl import pdl_wait

PARTS_AT_ONCE = tl.constexpr(4)  # so that their loads overlap


@triton.jit
def columns_of(X: tl.constexpr):
    columns = (tl.arange(0, X.width)[None, :],)
    if X.tail:
        columns += (X.width + tl.arange(0, X.tail)[None, :],)
    return columns


@triton.jit
def load_kv_tile(arguments, block, places, columns, X: tl.constexpr, MASKED: tl.constexpr, PAIRS: tl.constexpr = False):
    """Of the KV cache, as it is stored. With `PAIRS` two neighbouring bytes are one uint16."""
    pages, tokens = places.pages[:, None] if len(places.pages.shape) else places.pages, places.tokens[:, None]
    if PAIRS:
        starts, end = flash.token_ptrs(arguments, pages, block.kv_head, tokens, X.data), X.size // 2
        ptrs = tl.multiple_of(starts.to(tl.pointer_type(tl.uint16)) + columns, [1, 16])
    else:
        ptrs, end = flash.head_ptrs(arguments, pages, block.kv_head, tokens, columns, X.data), X.size
    if X.dot.is_fp8():  # a cast of the loaded tile would take it through registers
        ptrs = ptrs.to(tl.pointer_type(X.dot))
    ptrs = tl.broadcast_to(ptrs, tokens.shape[0], columns.shape[1])
    return tl.load(ptrs, (columns < end) & places.live[:, None] if MASKED else columns < end, other=0.0)


@triton.jit
def mask_tile(arguments, block, rows, keys, C: tl.constexpr):
    if C.mask is None:
        return 0
    else:
        heads, queries = flash.row_owners(block, rows, C)
        ptrs = flash.tile_ptrs(arguments, block.batch, heads, queries, keys, C.mask)
        ptrs, inside = tl.broadcast(ptrs, keys < block.num_keys)
        stored = tl.load(ptrs, inside, other=0)
        return widen(stored) if C.adds else stored


@triton.jit
def attend(arguments, block, queries, tile, carried, EDGE: tl.constexpr, C: tl.constexpr):
    """`sums` has one accumulator, or those of the even and the odd columns: a warp cannot transpose single bytes."""
    q, factors = queries
    sums, state, unit = carried
    rows, keys = tl.arange(0, C.rows)[:, None], tile * C.step + tl.arange(0, C.step)
    MASKED: tl.constexpr = EDGE or C.page > 0
    places, columns, scores = flash.key_places(arguments, block, keys, C), columns_of(C.k), None
    k = ()
    for i in tl.static_range(len(q)):
        k += (flash.as_operand(load_kv_tile(arguments, block, places, columns[i], C.k, MASKED), C.k, C.native),)
        scores = tl.dot(q[i], k[i].T, scores, "ieee", max_num_imprecise_acc=128 if k[i].shape[1] > 128 else None)
    if C.k.token_scales:
        scores *= flash.key_scales(arguments, block, places, C.k, MASKED)[None, :]
    row_factors, mask = factors[:, None], mask_tile(arguments, block, rows, keys[None, :], C)
    scores = flash.scores_of(arguments, scores, row_factors, mask, C)
    if EDGE:
        scores = tl.where(flash.is_visible(block, rows, keys[None, :], C), scores, flash.NO_SCORE)
    offset, rescale = flash.raise_offset(state.offset, tl.max(scores, 1), factors, C)
    weights = flash.weights_of(scores, factors, offset, C)
    state = flash.SoftmaxState(offset, tl.fma(state.total, rescale, tl.sum(weights, 1)))
    if C.v.token_scales:
        weights *= flash.key_scales(arguments, block, places, C.v, MASKED)[None, :]
        unit, gain, rescale = flash.raise_unit(unit, rescale, tl.max(tl.abs(weights), 1))
        weights *= gain[:, None]
    PAIRS: tl.constexpr = len(sums) == 2
    weights, added = narrow(weights, C.v.dot), ()
    if not C.latent:
        stored = load_kv_tile(
            arguments, block, places, tl.arange(0, C.v.width // len(sums))[None, :], C.v, MASKED, PAIRS
        )
    for i in tl.static_range(len(sums)):
        if C.latent:
            v = k[0]
        else:
            v = byte_as_f16(stored, i, C.v.data.storage, C.native) if PAIRS else flash.as_operand(stored, C.v, C.native)
        added += (tl.dot(widen(weights) if v.dtype == tl.float32 else weights, v, sums[i] * rescale[:, None], "ieee"),)
    return added, state, unit


@triton.jit
def join_splits(sums, state, parts, counter, split, splits, count, C: tl.constexpr):
    """Whether this CTA is the last of its tile, and if so the tile's sums and state. `count` rows are in use."""
    SIZE: tl.constexpr = C.rows * (C.v.width + 2)
    rows = tl.arange(0, C.rows)
    sum_ptrs = parts + rows[:, None] * C.v.width + tl.arange(0, C.v.width)
    state_ptrs = parts + C.rows * C.v.width + rows
    tl.store(sum_ptrs + split * SIZE, sums, rows[:, None] < count)
    tl.store(state_ptrs + split * SIZE, state.offset)
    tl.store(state_ptrs + split * SIZE + C.rows, state.total)
    tl.debug_barrier()  # one thread takes the ticket, and releases the stores of all
    last = take_ticket(counter, "acq_rel") == splits - 1
    offset, total = state
    if last:
        close_counter(counter)
        sums, offset, total = tl.zeros_like(sums), tl.full(offset.shape, flash.LEAST, tl.float32), tl.zeros_like(total)
        for first in range(0, splits, PARTS_AT_ONCE):
            for i in tl.static_range(PARTS_AT_ONCE):
                at, live = (first + i) * SIZE, rows < tl.where(first + i < splits, count, 0)
                own = tl.load(state_ptrs + at, live, flash.LEAST, cache_modifier=".cg")
                higher = tl.maximum(offset, own)
                rescale, share = flash.weight_of(offset - higher, C), flash.weight_of(own - higher, C)
                total = total * rescale + tl.load(state_ptrs + at + C.rows, live, 0.0, cache_modifier=".cg") * share
                part = tl.load(sum_ptrs + at, live[:, None], 0.0, cache_modifier=".cg")
                sums, offset = sums * rescale[:, None] + part * share[:, None], higher
    return last, sums, flash.SoftmaxState(offset, total)


@triton.jit
def walk(arguments, block, tiles, TWO_LOOPS: tl.constexpr, SUMS: tl.constexpr, C: tl.constexpr):
    """The sums and the state of a block. With `TWO_LOOPS` the tiles that need no masking have a loop of their own."""
    first, whole_first, whole_last, last = tiles
    q = flash.query_tiles(arguments, flash.load_queries(arguments, block, tl.arange(0, C.rows), columns_of(C.q), C), C)
    state = flash.SoftmaxState(tl.full((C.rows,), flash.LEAST, tl.float32), tl.zeros((C.rows,), tl.float32))
    carried = ((tl.zeros((C.rows, C.v.width // SUMS), tl.float32),) * SUMS, state, state.total)
    if TWO_LOOPS:
        for tile in range(whole_first, whole_last):
            carried = attend(arguments, block, q, tile, carried, False, C)
        wholes = whole_last - whole_first
        for i in tl.range(first, last - wholes, num_stages=1):
            carried = attend(arguments, block, q, tl.where(i < whole_first, i, i + wholes), carried, True, C)
    else:
        for tile in range(first, last):
            carried = attend(arguments, block, q, tile, carried, True, C)
    accumulators, state, unit = carried
    sums = tl.interleave(accumulators[0], accumulators[1]) if SUMS == 2 else accumulators[0]
    sums *= unit[:, None] if C.v.token_scales else flash.shared_scale(arguments, block, C.v)
    return sums, flash.final_state(state.offset, state.total, q[1], C)


@triton.jit(do_not_specialize=["splits"])
def attention_kernel(
    pointers, strides, numbers, extents, scratch, splits,
    TWO_LOOPS: tl.constexpr, MAY_SPLIT: tl.constexpr, SUMS: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    pdl_wait(C.pdl)
    arguments, sizes = KernelArgs(pointers, strides, numbers), flash.sizes_of(extents)
    down = tl.cdiv(sizes.queries * C.group, C.rows)
    item = tl.program_id(0) // splits if MAY_SPLIT else tl.program_id(0)
    # Later rows see more keys, so they start first.
    block = flash.query_block(arguments, item // down, (down - 1 - item % down) * C.rows, sizes, C)
    tiles = flash.key_tiles(block, item * 0, C)
    if MAY_SPLIT:
        SIZE: tl.constexpr = C.rows * (C.v.width + 2)
        split = tl.program_id(0) % splits
        tiles = flash.share_of(tiles, split, splits)
        counter = (scratch + tl.num_programs(0) * SIZE).to(tl.pointer_type(tl.int64)) + item
        if splits > 1:
            open_counter(counter, splits)
    sums, state = walk(arguments, block, tiles, TWO_LOOPS, SUMS, C)
    finished = splits == 1
    if MAY_SPLIT and not finished:
        parts, count = scratch + item * splits * SIZE, block.stored_rows - block.first_row
        finished, sums, state = join_splits(sums, state, parts, counter, split, splits, count, C)
    if finished:
        flash.store_result(arguments, block, tl.arange(0, C.rows), tl.arange(0, C.v.width)[None, :], sums, state, C)


@triton.jit
def paged_attention_kernel(
    pointers, strides, numbers, extents, scratch, bounds, TWO_LOOPS: tl.constexpr, SUMS: tl.constexpr, C: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A CTA takes one item of the schedule, if there are so many."""
    pdl_wait(PDL)
    arguments, own = KernelArgs(pointers, strides, numbers), join.pass_of(scratch, bounds)
    if tl.program_id(0) < schedule.count_items(own):
        item = schedule.item_at(own, tl.program_id(0), flash.sizes_of(extents), C)
        sums, state = walk(arguments, item.block, item.tiles, TWO_LOOPS, SUMS, C)
        rows, columns = tl.arange(0, C.rows), tl.arange(0, C.v.width)[None, :]
        join.finish(arguments, own, item.block, item.part, rows, columns, sums, state, C)
