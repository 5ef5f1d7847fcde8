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
LARGEST_OFFSET = tl.constexpr(2.0**28)  # beyond it, its rounding could make every weight of a row 0
NO_SCORE = tl.constexpr(float("-inf"))
SCALE, SOFTCAP = tl.constexpr(0), tl.constexpr(1)  # among the numbers
RowOwners = namedtuple("RowOwners", "heads queries")
AttentionSizes = namedtuple("AttentionSizes", "kv_heads queries keys window")


class QueryBlock(NamedTuple):
    batch: Any
    kv_head: Any
    first_row: Any  # of the CTA's tile
    num_rows: Any  # of the KV head
    num_keys: Any  # in use
    window: Any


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
def query_block(arguments, head, first_row, sizes, C: tl.constexpr):
    """`head` counts through the batch."""
    heads, queries, keys, window = sizes
    batch = head // heads
    if C.lengths is not None:
        given = tl.load(token_ptrs(arguments, batch, batch * 0, batch * 0, C.lengths))
        keys = tl.minimum(tl.maximum(given, 0), keys).to(tl.int32)
    return QueryBlock(batch, head % heads, first_row, queries * C.group, keys, window)


@triton.jit
def row_owners(block, rows, C: tl.constexpr):
    """The heads and the queries of a tile's rows. Those past the end repeat the last."""
    rows = tl.minimum(block.first_row + rows, block.num_rows - 1)
    return RowOwners(block.kv_head * C.group + rows % C.group, rows // C.group)


@triton.jit
def positions(block, rows, C: tl.constexpr):
    return block.num_keys - block.num_rows // C.group + row_owners(block, rows, C).queries


@triton.jit
def key_tiles(block, shift, C: tl.constexpr):
    """The range of the tiles of keys that any row sees, and within it of those that every row sees whole.

    Tile 0 starts `shift` before the first key.
    """
    lowest, highest = positions(block, 0, C), positions(block, C.rows - 1, C)
    end, whole_end = (highest + 1, lowest + 1) if C.causal else (block.num_keys, block.num_keys)
    window = block.window
    start, whole_start = (lowest + 1 - window, highest + 1 - window) if C.windowed else (shift * 0, shift * 0)
    last = tl.where(end > 0, (end + shift + C.step - 1) // C.step, 0)
    first = tl.minimum((tl.maximum(start, 0) + shift) // C.step, last)
    whole_first = tl.minimum((tl.maximum(whole_start, 0) + shift + C.step - 1) // C.step, last)
    return first, whole_first, tl.maximum((whole_end + shift) // C.step, whole_first), last


@triton.jit
def row_factors(arguments, block, rows, C: tl.constexpr):
    """What multiplies each row's products, but for the keys' own scales."""
    heads, queries = row_owners(block, rows, C)
    factor = run_time_number(arguments.numbers[SCALE]) * (1.0 if C.natural else LOG2_E)
    if C.capped:
        factor /= run_time_number(arguments.numbers[SOFTCAP])
    factors = scales_of(arguments, block.batch, heads, queries, C.q) * factor.to(tl.float32)
    return factors * shared_scale(arguments, block, C.k)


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
def query_tile(arguments, block, rows, columns, C: tl.constexpr):
    """The queries as they are multiplied, and the factor of each row's products.

    The queries take a factor's sign. So a largest product is the largest score, and a masked one stays infinite.
    """
    heads, queries = row_owners(block, rows[:, None], C)
    tile = tl.load(head_ptrs(arguments, block.batch, heads, queries, columns, C.q.data), columns < C.q.size, other=0)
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
    last = positions(block, rows, C) if C.causal else block.num_keys - 1
    first = tl.maximum(last + 1 - block.window, 0) if C.windowed else 0
    return (keys - first).to(tl.uint32) < tl.maximum(last + 1 - first, 0).to(tl.uint32)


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
        sink_ptrs = token_ptrs(arguments, block.batch * 0, row_owners(block, rows, C).heads, rows * 0, C.sinks)
        sinks = widen(tl.load(sink_ptrs))
        total += weight_of((sinks if C.natural else sinks * LOG2_E) - offset, C)
    values = sums * tl.where(total == 0, 0.0, 1.0 / total)[:, None]
    if C.v.scale is not None and not C.v.token_scales:
        values *= shared_scale(arguments, block, C.v)
    heads, queries = row_owners(block, rows[:, None], C)
    ptrs = head_ptrs(arguments, block.batch, heads, queries, columns, C.result)
    inside = (block.first_row + rows[:, None] < block.num_rows) & (columns < C.v.size)
    tl.store(ptrs, narrow(values, ptrs.dtype.element_ty), inside)
