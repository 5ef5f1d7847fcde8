"""Flash attention on any GPU, and flash-decoding.

A CTA takes a tile of rows through its share of the KV cache. In flash-decoding several share the keys: each stores its
part and takes a ticket, and the last joins the parts in a fixed order.

Quantized tiles are dequantized exactly. A key's scale then multiplies its score, and a value's scale its weight.
"""

import triton
import triton.language as tl

from fewbits._kernels.common.attention import flash
from fewbits._kernels.common.attention.arguments import UNSPECIALIZED
from fewbits._kernels.common.codecs import byte_as_f16, narrow, scale_value, widen
from fewbits._kernels.common.tile_eval import KernelArgs
from fewbits._kernels.runtime.counters import close_counter, open_counter, take_ticket
from fewbits._kernels.runtime.pdl import pdl_wait

PARTS_AT_ONCE = tl.constexpr(4)  # so that their loads overlap


@triton.jit
def load_kv_tile(arguments, block, keys, X: tl.constexpr, EDGE: tl.constexpr, PAIRS: tl.constexpr = False):
    """Of the KV cache, as it is stored. With `PAIRS` two neighbouring bytes are one uint16."""
    if PAIRS:
        columns, end = tl.arange(0, X.width // 2)[None, :], X.size // 2
        starts = flash.token_ptrs(arguments, block.batch, block.kv_head, keys[:, None], X.data)
        ptrs = tl.multiple_of(starts.to(tl.pointer_type(tl.uint16)) + columns, [1, 16])
    else:
        columns, end = tl.arange(0, X.width)[None, :], X.size
        ptrs = flash.head_ptrs(arguments, block.batch, block.kv_head, keys[:, None], columns, X.data)
    if X.dot.is_fp8():  # a cast of the loaded tile would take it through registers
        ptrs = ptrs.to(tl.pointer_type(X.dot))
    return tl.load(ptrs, (columns < end) & (keys[:, None] < block.num_keys) if EDGE else columns < end, other=0.0)


@triton.jit
def key_scales(arguments, block, keys, X: tl.constexpr, EDGE: tl.constexpr):
    ptrs = flash.token_ptrs(arguments, block.batch, block.kv_head, keys, X.scale)
    stored = tl.load(ptrs, keys < block.num_keys, other=0) if EDGE else tl.load(ptrs)
    return scale_value(stored, X.scale.storage, False)[None, :]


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
    k = flash.as_operand(load_kv_tile(arguments, block, keys, C.k, EDGE), C.k, C.native)
    scores = tl.dot(q, k.T, input_precision="ieee", max_num_imprecise_acc=128 if C.k.width > 128 else None)
    if C.k.token_scales:
        scores *= key_scales(arguments, block, keys, C.k, EDGE)
    row_factors, mask = factors[:, None], mask_tile(arguments, block, rows, keys[None, :], C)
    scores = flash.scores_of(arguments, scores, row_factors, mask, C)
    if EDGE:
        scores = tl.where(flash.is_visible(block, rows, keys[None, :], C), scores, flash.NO_SCORE)
    offset, rescale = flash.raise_offset(state.offset, tl.max(scores, 1), factors, C)
    weights = flash.weights_of(scores, factors, offset, C)
    state = flash.SoftmaxState(offset, tl.fma(state.total, rescale, tl.sum(weights, 1)))
    if C.v.token_scales:  # a row's sums are counted in a unit that keeps its scaled weights within f16
        weights *= key_scales(arguments, block, keys, C.v, EDGE)
        earlier, unit = unit * rescale, tl.maximum(tl.max(tl.abs(weights), 1) * 2.0**-15, 2.0**-126)
        unit = tl.maximum(unit, earlier)
        # Division is approximate, and a tile that a row does not see must leave its bits alone.
        weights, rescale = weights * (1.0 / unit)[:, None], tl.where(earlier == unit, 1.0, earlier / unit)
    PAIRS: tl.constexpr = len(sums) == 2
    weights, stored, added = narrow(weights, C.v.dot), load_kv_tile(arguments, block, keys, C.v, EDGE, PAIRS), ()
    for i in tl.static_range(len(sums)):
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


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "splits"])
def attention_kernel(
    pointers, strides, numbers, scratch, heads, queries, keys, window, splits,
    TWO_LOOPS: tl.constexpr, MAY_SPLIT: tl.constexpr, SUMS: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """With `TWO_LOOPS` the tiles that need no masking have a loop of their own."""
    pdl_wait(C.pdl)
    arguments, down = KernelArgs(pointers, strides, numbers), tl.cdiv(queries * C.group, C.rows)
    item = tl.program_id(0) // splits if MAY_SPLIT else tl.program_id(0)
    sizes = flash.AttentionSizes(heads, queries, keys, window)
    # Later rows see more keys, so they start first.
    block = flash.query_block(arguments, item // down, (down - 1 - item % down) * C.rows, sizes, C)
    first, whole_first, whole_last, last = flash.key_tiles(block, item * 0, C)
    if MAY_SPLIT:
        SIZE: tl.constexpr = C.rows * (C.v.width + 2)
        split, share = tl.program_id(0) % splits, tl.cdiv(last - first, splits)
        first, last = tl.minimum(first + split * share, last), tl.minimum(first + split * share + share, last)
        whole_first = tl.minimum(tl.maximum(whole_first, first), last)
        whole_last = tl.minimum(tl.maximum(whole_last, first), last)
        counter = (scratch + tl.num_programs(0) * SIZE).to(tl.pointer_type(tl.int64)) + item
        if splits > 1:
            open_counter(counter, splits)
    rows, columns = tl.arange(0, C.rows), tl.arange(0, C.v.width)[None, :]
    q = flash.query_tile(arguments, block, rows, tl.arange(0, C.q.width)[None, :], C)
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
    if C.v.token_scales:
        sums *= unit[:, None]
    finished = splits == 1
    if MAY_SPLIT and not finished:
        parts, count = scratch + item * splits * SIZE, block.num_rows - block.first_row
        finished, sums, state = join_splits(sums, state, parts, counter, split, splits, count, C)
    if finished:
        flash.store_result(arguments, block, rows, columns, sums, state, C)
