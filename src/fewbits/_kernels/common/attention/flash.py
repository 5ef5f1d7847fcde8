"""The steps of flash attention and its online softmax, in Triton or in Gluon.

A tile's rows are the queries of one KV head: all the heads of its GQA group for one query, then for the next. So a tile
of the KV cache is read once for the group, and a decode step fills more than one row.
"""

from collections import namedtuple
from typing import Any, NamedTuple

import triton
import triton.language as tl

from fewbits._kernels.common import codecs
from fewbits._kernels.common.codecs import INTERPRETED, bits_of, from_bits, narrow, widen
from fewbits._kernels.common.evaluator import LOG2_E, exp2, run_time_number, transcendental

LEAST = tl.constexpr(-3.4028234663852886e38)  # the first offset. It is finite, so that a masked row gives no NaN
LIFT = tl.constexpr(12.0)  # the largest weight is 2^12, so that faint ones survive in f16
FP8_LIFT = tl.constexpr(8.0)  # and 2^8 in e4m3
HUGE = tl.constexpr(2.0**24)  # from here on the rounding of an offset could make a row's largest weight 0 or infinite
NO_SCORE = tl.constexpr(float("-inf"))
SCALE, SOFTCAP = tl.constexpr(0), tl.constexpr(1)  # among the numbers
RowOwners = namedtuple("RowOwners", "heads queries")
AttentionSizes = namedtuple("AttentionSizes", "batch kv_heads queries keys window pages")
Request = namedtuple("Request", "first_query queries keys")
LoadedQueries = namedtuple("LoadedQueries", "tiles scales key_scale")
KeyPlaces = namedtuple("KeyPlaces", "pages tokens live")  # along the first and the third axis of k and v


class QueryBlock(NamedTuple):
    batch: Any
    kv_head: Any
    first_row: Any  # of the CTA's tile
    num_rows: Any  # of the KV head, in use
    num_keys: Any  # in use
    first_query: Any  # along the third axis of q
    stored_rows: Any  # with those that are not in use
    sizes: AttentionSizes


class SoftmaxState(NamedTuple):
    offset: Any  # of each row's scores
    total: Any  # of its weights


@triton.jit
def token_ptrs(arguments, batch, heads, tokens, T: tl.constexpr):
    batch_stride, head_stride, token_stride, _ = arguments.strides[4 * T.index : 4 * T.index + 4]
    ptrs = arguments.pointers[T.index] + tl.cast(batch // T.batch_block, tl.int64) * (batch_stride * T.run)
    ptrs += tl.cast(heads // T.head_block, tl.int64) * (head_stride * T.run)
    if T.dense_axis == 2:
        ptrs += tokens
    elif T.token_block > 0:
        ptrs += tl.cast(tokens // T.token_block, tl.int64) * (token_stride * T.run)
    return ptrs


@triton.jit
def tile_ptrs(arguments, batch, heads, tokens, columns, T: tl.constexpr):
    """`tokens` is a column, and `columns` a row."""
    _, _, _, column_stride = arguments.strides[4 * T.index : 4 * T.index + 4]
    offsets = columns if T.dense_axis == 3 else columns.to(tl.int64) * column_stride
    return token_ptrs(arguments, batch, heads, tokens, T) + offsets


@triton.jit
def head_ptrs(arguments, batch, heads, tokens, columns, T: tl.constexpr):
    """`tile_ptrs` for all the columns of heads. A worker partition knows nothing of its pointers' alignment."""
    ptrs = tile_ptrs(arguments, batch, heads, tokens, columns, T)
    return tl.multiple_of(ptrs, [1, 16]) if T.run > 1 else ptrs


@triton.jit
def scales_of(arguments, batch, heads, tokens, X: tl.constexpr):
    if X.scale is None:
        return tl.cast(1.0, tl.float32)
    else:
        return codecs.scale_value(tl.load(token_ptrs(arguments, batch, heads, tokens, X.scale)), X.scale.storage, False)


@triton.jit
def shared_scale(arguments, block, X: tl.constexpr):
    """The scale of all of a head's keys or values, if they share one."""
    head = block.kv_head
    return tl.cast(1.0, tl.float32) if X.token_scales else scales_of(arguments, block.batch, head, head * 0, X)


@triton.jit
def sizes_of(extents):
    """They come as int64, so that no length causes a compilation."""
    sizes = ()
    for i in tl.static_range(len(extents)):
        sizes += (tl.cast(extents[i], tl.int32),)
    return AttentionSizes(*sizes)


@triton.jit
def count_at(arguments, index, most, T: tl.constexpr):
    given = tl.load(token_ptrs(arguments, index, index * 0, index * 0, T))
    return tl.minimum(tl.maximum(given, 0), most).to(tl.int32)


@triton.jit
def query_block(arguments, head, first_row, sizes, C: tl.constexpr):
    """Without pages. `head` counts through the batch."""
    batch, queries, keys = head // sizes.kv_heads, sizes.queries, sizes.keys
    if C.lengths is not None:
        keys = count_at(arguments, batch, keys, C.lengths)
    if C.query_lengths is not None:
        queries = count_at(arguments, batch, queries, C.query_lengths)
    rows = queries * C.group
    return QueryBlock(batch, head % sizes.kv_heads, first_row, rows, keys, head * 0, sizes.queries * C.group, sizes)


@triton.jit
def request_at(arguments, index, sizes, C: tl.constexpr):
    """One past the last has no queries."""
    own = tl.minimum(index, sizes.batch - 1)
    start, end = (
        count_at(arguments, own, sizes.queries, C.starts),
        count_at(arguments, own + 1, sizes.queries, C.starts),
    )
    queries = tl.where(index == own, tl.maximum(end - start, 0), 0)
    return Request(start, queries, count_at(arguments, own, sizes.keys, C.lengths))


@triton.jit
def request_block(index, kv_head, first_row, request, sizes, C: tl.constexpr):
    rows = request.queries * C.group
    return QueryBlock(index, kv_head, first_row, rows, request.keys, request.first_query, rows, sizes)


@triton.jit
def first_seen(block, C: tl.constexpr):
    """The first key that any of a request's queries sees."""
    first = block.num_keys - block.num_rows // C.group + 1 - block.sizes.window
    return tl.maximum(first, 0) if C.windowed else first * 0


@triton.jit
def page_of(arguments, block, keys, live, C: tl.constexpr):
    """-1 where they are not live."""
    index = (keys.to(tl.uint32) // C.page).to(tl.int32)
    return tl.load(token_ptrs(arguments, block.batch, index, block.batch * 0, C.table), live, -1)


@triton.jit
def key_places(arguments, block, keys, C: tl.constexpr):
    """Only what is live may be read."""
    if C.page:
        pages = page_of(arguments, block, keys, (keys >= first_seen(block, C)) & (keys < block.num_keys), C)
        return KeyPlaces(pages, (keys.to(tl.uint32) % C.page).to(tl.int32), (pages >= 0) & (pages < block.sizes.pages))
    else:
        return KeyPlaces(block.batch, keys, keys < block.num_keys)


@triton.jit
def key_scales(arguments, block, places, X: tl.constexpr, MASKED: tl.constexpr = True):
    ptrs = token_ptrs(arguments, places.pages, block.kv_head, places.tokens, X.scale)
    ptrs, live = tl.broadcast(ptrs, places.live)
    return codecs.scale_value(tl.load(ptrs, live, other=0) if MASKED else tl.load(ptrs), X.scale.storage, False)


@triton.jit
def row_owners(block, rows, C: tl.constexpr):
    """The heads and the queries of a tile's rows. Those past the end repeat the last."""
    rows = tl.minimum(block.first_row + rows, block.stored_rows - 1)
    return RowOwners(block.kv_head * C.group + rows % C.group, block.first_query + rows // C.group)


@triton.jit
def positions(block, rows, C: tl.constexpr):
    queries = tl.minimum(block.first_row + rows, block.num_rows - 1) // C.group
    return block.num_keys - block.num_rows // C.group + queries


@triton.jit
def key_tiles(block, shift, C: tl.constexpr):
    """The range of the tiles of keys that any row sees, and within it of those that every row sees whole.

    Tile 0 starts `shift` before the first key.
    """
    lowest, highest = positions(block, 0, C), positions(block, C.rows - 1, C)
    end, whole_end = (highest + 1, lowest + 1) if C.causal else (block.num_keys, block.num_keys)
    window = block.sizes.window
    start, whole_start = (lowest + 1 - window, highest + 1 - window) if C.windowed else (shift * 0, shift * 0)
    if C.query_lengths is not None:
        end = tl.where(block.first_row < block.num_rows, end, 0)
    last = tl.where(end > 0, (end + shift + C.step - 1) // C.step, 0)
    first = tl.minimum((tl.maximum(start, 0) + shift) // C.step, last)
    whole_first = tl.minimum((tl.maximum(whole_start, 0) + shift + C.step - 1) // C.step, last)
    return first, whole_first, tl.maximum((whole_end + shift) // C.step, whole_first), last


@triton.jit
def share_of(tiles, split, splits):
    """The part of `key_tiles` that falls to one of several CTAs."""
    first, whole_first, whole_last, last = tiles
    share = tl.cdiv(last - first, splits)
    first, last = tl.minimum(first + split * share, last), tl.minimum(first + split * share + share, last)
    whole_first = tl.minimum(tl.maximum(whole_first, first), last)
    return first, whole_first, tl.minimum(tl.maximum(whole_last, first), last), last


@triton.jit
def as_operand(stored, X: tl.constexpr, NATIVE: tl.constexpr):
    if not X.dequantized:
        tile = stored
    elif X.dot == tl.float16:
        tile = codecs.as_f16(stored, X.data.storage, NATIVE)
    else:
        tile = narrow(codecs.from_storage(stored, X.data.storage, NATIVE).to(tl.float32), X.dot)
    return widen(tile) if INTERPRETED and tile.dtype == tl.bfloat16 else tile  # the interpreter cannot multiply those


@triton.jit
def load_queries(arguments, block, rows, columns, C: tl.constexpr):
    """A tile for each row in `columns`. Nothing here waits for the loads."""
    heads, queries = row_owners(block, rows[:, None], C)
    tiles = ()
    for i in tl.static_range(len(columns)):
        ptrs = head_ptrs(arguments, block.batch, heads, queries, columns[i], C.q.data)
        tiles += (tl.load(ptrs, columns[i] < C.q.size, other=0),)
    heads, queries = row_owners(block, rows, C)
    scales = (
        (rows * 0 + 1).to(tl.float32) if C.q.scale is None else scales_of(arguments, block.batch, heads, queries, C.q)
    )
    return LoadedQueries(tiles, scales, shared_scale(arguments, block, C.k))


@triton.jit
def query_tiles(arguments, given, C: tl.constexpr):
    """The queries as they are multiplied, and what multiplies each row's products, but for the keys' own scales.

    The queries take a factor's sign. So a largest product is the largest score, and a masked one stays infinite.
    Where bf16 is multiplied in FP8 there are two tiles, of its upper and its lower four bits.
    """
    factor = run_time_number(arguments.numbers[SCALE]) * (1.0 if C.natural else LOG2_E)
    if C.capped:
        factor /= run_time_number(arguments.numbers[SOFTCAP])
    loaded, scales, key_scale = given
    factors = scales * factor.to(tl.float32) * key_scale
    tiles, is_negative = (), factors[:, None] < 0
    RESCALED: tl.constexpr = C.q.data.storage == "bf16" and (C.q.dot == tl.float16 or C.q.dot.is_fp8())
    if RESCALED:
        # The largest goes to between 2^TOP and twice that. In f16, those within 2^-31 of it stay exact.
        TOP: tl.constexpr = 7 if C.q.dot.is_fp8() else 14
        largest = tl.max(tl.abs(widen(loaded[0])), 1)
        if len(loaded) > 1:
            largest = tl.maximum(largest, tl.max(tl.abs(widen(loaded[1])), 1))
        exponents = tl.maximum(bits_of(largest) >> 23, TOP + 1) - TOP
        gains = from_bits(254 - exponents << 23)[:, None]
        factors *= from_bits(exponents << 23)
    for i in tl.static_range(len(loaded)):
        if RESCALED:
            exact = widen(loaded[i]) * tl.where(is_negative, -gains, gains)
            if C.q.dot.is_fp8():
                upper = from_bits(bits_of(exact) & -0x100000)
                tiles += (upper.to(C.q.dot), (exact - upper).to(C.q.dot))
            else:
                tiles += (exact.to(C.q.dot),)
        else:
            tile = as_operand(loaded[i], C.q, C.native)
            if C.q.scale is not None or C.k.scale is not None:
                tile = tl.where(is_negative, tile ^ 0x80 if C.q.dot.is_fp8() else -tile, tile)
            tiles += (tile.to(C.q.dot, bitcast=True) if C.q.dot.is_fp8() else tile,)
    return tiles, tl.where(factors == 0, 2.0**-126, tl.abs(factors))


@triton.jit
def seen_keys(block, rows, C: tl.constexpr):
    """The first and the last that are in use, and that their positions allow."""
    last = positions(block, rows, C) if C.causal else block.num_keys - 1
    return tl.maximum(last + 1 - block.sizes.window, 0) if C.windowed else last * 0, last


@triton.jit
def is_visible(block, rows, keys, C: tl.constexpr):
    first, last = seen_keys(block, rows, C)
    return (keys >= first) & (keys <= last) if C.windowed else keys <= last


@triton.jit
def scores_of(arguments, products, factors, mask, C: tl.constexpr):
    """Products that have their keys' scales as scores, which still lack `factors` unless they are natural."""
    if C.natural:
        products *= factors
    if C.capped:
        products = transcendental(products, "tanh") * run_time_number(arguments.numbers[SOFTCAP]).to(tl.float32)
    if C.adds:
        products += mask
    elif C.mask is not None:
        products = tl.where(mask != 0, products, NO_SCORE)
    return products


@triton.jit
def weight_of(difference, C: tl.constexpr):
    return exp2(difference * LOG2_E if C.natural else difference, C.native)


@triton.jit
def factors_at(size, factors):
    """Those with which scores of this size are weighed.

    For huge ones it is the next power of two, whose products are exact. That stretches differences between scores by
    less than their own rounding moves them, and costs the usual score nothing.
    """
    return tl.where(tl.abs(size) < HUGE, factors, from_bits(bits_of(factors) + 0x7FFFFF & 0x7F800000) + factors * 0.0)


@triton.jit
def offset_for(largest, factors, C: tl.constexpr):
    """The least that suits a tile with these largest scores."""
    top = largest if C.natural else largest * factors_at(largest * factors, factors)
    if C.v.dot == tl.float16 or C.v.dot.is_fp8():  # the rounding of a larger offset would use up the room that is left
        ROOM: tl.constexpr = FP8_LIFT if C.v.dot.is_fp8() else LIFT
        top -= tl.where(tl.abs(top) < 2.0**20, ROOM / LOG2_E if C.natural else ROOM, 0.0)
    return top


@triton.jit
def raise_offset(offset, largest, factors, C: tl.constexpr):
    """The offset that suits a tile's largest scores too, and what that multiplies earlier weights by."""
    higher = tl.maximum(offset, offset_for(largest, factors, C))
    return higher, weight_of(offset - higher, C)


@triton.jit
def weights_of(scores, factors, offset, C: tl.constexpr):
    if C.natural:
        return weight_of(scores - offset[:, None], C)
    else:
        return weight_of(tl.fma(scores, factors_at(offset, factors)[:, None], (offset * -1.0)[:, None]), C)


@triton.jit
def raise_unit(unit, rescale, largest):
    """With scales for each value, a row's sums are counted in a unit that keeps its scaled weights within f16.

    Gives the new unit, and the factors of this tile's scaled weights and of the earlier sums.
    """
    earlier = unit * rescale
    unit = tl.maximum(tl.maximum(largest * 2.0**-15, 2.0**-126), earlier)
    # Division is approximate, and a tile that a row does not see must leave its bits alone.
    return unit, 1.0 / unit, tl.where(earlier == unit, 1.0, earlier / unit)


@triton.jit
def final_state(offset, total, factors, C: tl.constexpr):
    """After the last tile, an offset loses what `factors_at` has added to it."""
    if not C.natural:
        is_stretched = (tl.abs(offset) >= HUGE) & (offset != LEAST)
        offset = tl.where(is_stretched, offset / factors_at(offset, factors) * factors, offset)
    return SoftmaxState(offset, total)


@triton.jit
def store_result(arguments, block, rows, columns, sums, state, C: tl.constexpr):
    """The sums have the values' scales."""
    offset, total = state
    if C.query_lengths is not None:
        used = block.first_row + rows < block.num_rows
        offset, total, sums = (
            tl.where(used, offset, LEAST),
            tl.where(used, total, 0.0),
            tl.where(used[:, None], sums, 0.0),
        )
    owners, share = row_owners(block, rows, C), 1.0
    if C.sinks is not None:
        sinks = widen(tl.load(token_ptrs(arguments, block.batch * 0, owners.heads, rows * 0, C.sinks)))
        sinks = sinks if C.natural else sinks * LOG2_E
        higher = tl.maximum(offset, sinks)
        share = weight_of(offset - higher, C)
        offset, total = higher, total * share + weight_of(sinks - higher, C)
    if C.lse is not None:
        lse = offset + tl.log(total) if C.natural else (offset + tl.log2(total)) * (1.0 / LOG2_E)
        lse_ptrs = token_ptrs(arguments, block.batch, owners.heads, owners.queries, C.lse)
        tl.store(lse_ptrs, lse, block.first_row + rows < block.stored_rows)
    values = sums * tl.where(total == 0, 0.0, share / total)[:, None]
    heads, queries = row_owners(block, rows[:, None], C)
    ptrs = head_ptrs(arguments, block.batch, heads, queries, columns, C.result)
    inside = (block.first_row + rows[:, None] < block.stored_rows) & (columns < C.v.size)
    tl.store(ptrs, narrow(values, ptrs.dtype.element_ty), inside)
