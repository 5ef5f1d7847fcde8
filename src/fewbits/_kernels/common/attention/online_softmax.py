"""The steps of flash attention, in Triton or in Gluon.

A tile's rows are the queries of one head of keys: all the heads of its group for one query, then for the next. So a
tile of keys is read once for the group, and dequantizing fills more than one row.

`arguments` are the pointers, their strides and the numbers. A `block` is the batch entry, the head of keys, the
first row, the count of rows, the keys in use, and the window. A row's `state` is the offset of its scores, and the sum
of its weights.
"""

import triton
import triton.language as tl

from fewbits._kernels.common.codecs import (
    INTERPRETED,
    as_f16,
    bits_of,
    from_bits,
    from_storage,
    narrow,
    scale_value,
    widen,
)
from fewbits._kernels.common.evaluator import LOG2_E, exp2, run_time_number, transcendental

LEAST = tl.constexpr(-3.4028234663852886e38)  # the first offset. It is finite, so that a masked row gives no NaN
LIFT = tl.constexpr(12.0)  # the largest weight is 2^12, so that faint ones survive in f16
LARGEST_OFFSET = tl.constexpr(2.0**28)  # beyond it, its rounding could make every weight of a row 0
NO_SCORE = tl.constexpr(float("-inf"))


@triton.jit
def token_ptrs(arguments, batch, heads, tokens, T: tl.constexpr):
    strides = arguments[1][4 * T.index : 4 * T.index + 4]
    ptrs = arguments[0][T.index] + tl.cast(batch // T.batch_block, tl.int64) * (strides[0] * T.run)
    ptrs += tl.cast(heads // T.head_block, tl.int64) * (strides[1] * T.run)
    if T.dense_axis == 2:
        ptrs += tokens
    elif T.token_block > 0:
        ptrs += tl.cast(tokens // T.token_block, tl.int64) * (strides[2] * T.run)
    return ptrs


@triton.jit
def tile_ptrs(arguments, batch, heads, tokens, columns, T: tl.constexpr):
    """`tokens` is a column, and `columns` a row."""
    offsets = columns if T.dense_axis == 3 else columns.to(tl.int64) * arguments[1][4 * T.index + 3]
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
        return scale_value(tl.load(token_ptrs(arguments, batch, heads, tokens, X.scale)), X.scale.storage, False)


@triton.jit
def shared_scale(arguments, block, X: tl.constexpr):
    """The scale of all of a head's keys or values, if they share one."""
    return tl.cast(1.0, tl.float32) if X.token_scales else scales_of(arguments, block[0], block[1], block[1] * 0, X)


@triton.jit
def query_block(arguments, head, first_row, sizes, C: tl.constexpr):
    """`head` counts through the batch."""
    heads, queries, keys, window = sizes
    batch = head // heads
    if C.lengths is not None:
        given = tl.load(token_ptrs(arguments, batch, batch * 0, batch * 0, C.lengths))
        keys = tl.minimum(tl.maximum(given, 0), keys).to(tl.int32)
    return batch, head % heads, first_row, queries * C.group, keys, window


@triton.jit
def heads_and_queries(block, rows, C: tl.constexpr):
    """The heads and the queries of a tile's rows. Those past the end repeat the last."""
    rows = tl.minimum(block[2] + rows, block[3] - 1)
    return block[1] * C.group + rows % C.group, rows // C.group


@triton.jit
def positions(block, rows, C: tl.constexpr):
    return block[4] - block[3] // C.group + heads_and_queries(block, rows, C)[1]


@triton.jit
def key_tiles(block, shift, C: tl.constexpr):
    """The range of the tiles of keys that any row sees, and within it of those that every row sees whole.

    Tile 0 starts `shift` before the first key.
    """
    lowest, highest = positions(block, 0, C), positions(block, C.rows - 1, C)
    end, whole_end = (highest + 1, lowest + 1) if C.causal else (block[4], block[4])
    start, whole_start = (lowest + 1 - block[5], highest + 1 - block[5]) if C.windowed else (shift * 0, shift * 0)
    last = tl.where(end > 0, (end + shift + C.step - 1) // C.step, 0)
    first = tl.minimum((tl.maximum(start, 0) + shift) // C.step, last)
    whole_first = tl.minimum((tl.maximum(whole_start, 0) + shift + C.step - 1) // C.step, last)
    return first, whole_first, tl.maximum((whole_end + shift) // C.step, whole_first), last


@triton.jit
def row_factors(arguments, block, rows, C: tl.constexpr):
    """What multiplies each row's products, but for the keys' own scales."""
    heads, queries = heads_and_queries(block, rows, C)
    factor = run_time_number(arguments[2][0]) * (1.0 if C.natural else LOG2_E)
    if C.capped:
        factor /= run_time_number(arguments[2][1])
    return (
        scales_of(arguments, block[0], heads, queries, C.q)
        * factor.to(tl.float32)
        * shared_scale(arguments, block, C.k)
    )


@triton.jit
def as_operand(stored, X: tl.constexpr, NATIVE: tl.constexpr):
    if not X.dequantized:
        tile = stored
    elif X.dot == tl.float16:
        tile = as_f16(stored, X.data.storage, NATIVE)
    else:
        tile = narrow(from_storage(stored, X.data.storage, NATIVE).to(tl.float32), X.dot)
    return widen(tile) if INTERPRETED and tile.dtype == tl.bfloat16 else tile  # the interpreter cannot multiply those


@triton.jit
def query_tile(arguments, block, rows, columns, C: tl.constexpr):
    """The queries as they are multiplied, and the factor of each row's products.

    The queries take a factor's sign. So a largest product is the largest score, and a masked one stays infinite.
    """
    heads, queries = heads_and_queries(block, rows[:, None], C)
    tile = tl.load(head_ptrs(arguments, block[0], heads, queries, columns, C.q.data), columns < C.q.size, other=0)
    factors = row_factors(arguments, block, rows, C) + (rows * 0).to(tl.float32)
    if C.q.data.storage == "bf16" and C.q.dot == tl.float16:
        # The largest goes to between 2^14 and 2^15. Those within 2^-31 of it stay exact.
        exponents = tl.maximum(bits_of(tl.max(tl.abs(widen(tile)), 1)) >> 23, 15) - 14
        tile = (widen(tile) * from_bits(254 - exponents << 23)[:, None]).to(tl.float16)
        factors *= from_bits(exponents << 23)
    else:
        tile = as_operand(tile, C.q, C.native)
    if C.q.scale is not None or C.k.scale is not None:
        tile = tl.where(factors[:, None] < 0, tile ^ 0x80 if C.q.dot.is_fp8() else -tile, tile)
    tile = tile.to(C.q.dot, bitcast=True) if C.q.dot.is_fp8() else tile
    return tile, tl.where(factors == 0, 2.0**-126, tl.abs(factors))


@triton.jit
def is_visible(block, rows, keys, C: tl.constexpr):
    """Whether a key is in use, and its position allows it. It may be negative."""
    last = positions(block, rows, C) if C.causal else block[4] - 1
    first = tl.maximum(last + 1 - block[5], 0) if C.windowed else 0
    return (keys - first).to(tl.uint32) < tl.maximum(last + 1 - first, 0).to(tl.uint32)


@triton.jit
def scores_of(arguments, products, factors, mask, C: tl.constexpr):
    """Products that have their keys' scales as scores, which still lack `factors` unless they are natural."""
    if C.natural:
        products *= factors
    if C.capped:
        products = transcendental(products, "tanh") * run_time_number(arguments[2][1]).to(tl.float32)
    if C.adds:
        products += mask
    elif C.mask is not None:
        products = tl.where(mask != 0, products, NO_SCORE)
    return products


@triton.jit
def weight_of(difference, C: tl.constexpr):
    return exp2(difference * LOG2_E if C.natural else difference, C.native)


@triton.jit
def raise_offset(offset, largest, factors, C: tl.constexpr):
    """The offset that suits a tile's largest scores too, and what that multiplies earlier weights by."""
    top = largest if C.natural else largest * factors
    if C.v.dot == tl.float16:  # the rounding of a larger offset would use up the room that is left
        top -= tl.where(tl.abs(top) < 2.0**20, LIFT / LOG2_E if C.natural else LIFT, 0.0)
    higher = tl.maximum(offset, top)
    return higher, weight_of(offset - higher, C)


@triton.jit
def weights_of(scores, factors, offset, C: tl.constexpr):
    if C.natural:
        return weight_of(scores - offset[:, None], C)
    else:
        return weight_of(tl.fma(scores, factors[:, None], (offset * -1.0)[:, None]), C)


@triton.jit
def store_result(arguments, block, rows, columns, sums, state, C: tl.constexpr):
    offset, total = state
    if not C.natural:
        total = tl.where((tl.abs(offset) > LARGEST_OFFSET) & (offset != LEAST), float("nan"), total)
    if C.sinks is not None:
        sinks = widen(
            tl.load(token_ptrs(arguments, block[0] * 0, heads_and_queries(block, rows, C)[0], rows * 0, C.sinks))
        )
        total += weight_of((sinks if C.natural else sinks * LOG2_E) - offset, C)
    values = sums * tl.where(total == 0, 0.0, 1.0 / total)[:, None]
    if C.v.scale is not None and not C.v.token_scales:
        values *= shared_scale(arguments, block, C.v)
    heads, queries = heads_and_queries(block, rows[:, None], C)
    ptrs = head_ptrs(arguments, block[0], heads, queries, columns, C.result)
    inside = (block[2] + rows[:, None] < block[3]) & (columns < C.v.size)
    tl.store(ptrs, narrow(values, ptrs.dtype.element_ty), inside)
