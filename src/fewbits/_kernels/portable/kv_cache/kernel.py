"""`cache_write` and `decode_attention`, which normalise and rotate the heads of new tokens and write them to the cache.

`decode_attention` also attends. Its CTAs split the earlier keys of a KV head, and the last has the new one from its
own registers, so nothing that it writes is read. It loads its first keys and values before the wait. Each CTA stores
its part and takes a ticket, and the last joins the parts in a fixed order.
"""

from collections import namedtuple

import triton
import triton.language as tl

from fewbits._kernels.common.attention.flash import LEAST, NO_SCORE
from fewbits._kernels.common.codecs import INTERPRETED, narrow, widen
from fewbits._kernels.common.evaluator import LOG2_E, exp2, run_time_number, transcendental
from fewbits._kernels.common.tile_eval import KernelArgs, TileCoords, run
from fewbits._kernels.runtime.pdl import pdl_wait

Pairs = namedtuple("Pairs", "own partner")  # each column's value, and that of the column which it is rotated with
Angles = namedtuple("Angles", "cos sin")
KeyTile = namedtuple("KeyTile", "k v visible")
Softmax = namedtuple("Softmax", "sums largest total")  # scores are in powers of two
Q, K, V = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def load_pairs(ptrs, live, H: tl.constexpr):
    columns = tl.arange(0, H.width)[None, :]
    own = widen(tl.load(ptrs + columns, live & (columns < H.size), 0.0))
    if H.rotated == 0:
        return Pairs(own, own)
    else:
        partners = columns ^ 1 if H.interleaved else (columns + H.rotated // 2) % H.rotated
        return Pairs(own, widen(tl.load(ptrs + partners, live & (columns < H.rotated), 0.0)))


@triton.jit
def load_either(q_ptrs, k_ptrs, is_query, is_key, H: tl.constexpr):
    """Triton 3.6 cannot choose between two pointers on AMD."""
    q, k = load_pairs(q_ptrs, is_query, H), load_pairs(k_ptrs, is_key, H)
    return Pairs(tl.where(is_key, k.own, q.own), tl.where(is_key, k.partner, q.partner))


@triton.jit
def load_gains(gains, is_key, H: tl.constexpr):
    """`is_key` is a column, which says whose norm each row has."""
    if len(gains) == 0:
        return Pairs(1.0, 1.0)
    else:
        pairs = load_either(gains[Q], gains[K], ~is_key, is_key, H)
        return Pairs(pairs.own + H.norm_offset, pairs.partner + H.norm_offset)


@triton.jit
def load_angles(tables, strides, batch, token, ROWS: tl.constexpr, H: tl.constexpr):
    """The sine has the sign with which the partner is added. Columns that are not rotated have an angle of 0."""
    if H.rotated == 0:
        return Angles(1.0, 0.0)
    else:
        columns = tl.broadcast_to(tl.arange(0, H.width)[None, :], (ROWS, H.width))
        at = batch.to(tl.int64) * strides[0] + token * strides[1] + columns % H.angles
        cos, sin = tl.load(tables[0] + at, columns < H.rotated, 1.0), tl.load(tables[1] + at, columns < H.rotated, 0.0)
        is_first = columns % 2 == 0 if H.interleaved else columns < H.rotated // 2
        return Angles(widen(cos), widen(sin) * tl.where(is_first, -1.0, 1.0))


@triton.jit
def head_ptrs(projections, strides, WHICH: tl.constexpr, row, heads, H: tl.constexpr):
    return projections[WHICH] + row.to(tl.int64) * strides[WHICH] + heads * H.size


@triton.jit
def prepared(x, gains, angles, eps, is_key, H: tl.constexpr):
    """Normalised and rotated in f32, and rounded once."""
    y = x.own * gains.own * angles.cos
    if H.rotated > 0:
        y += x.partner * gains.partner * angles.sin
    if len(eps) > 0:
        squares = tl.sum(x.own * x.own, 1, keep_dims=True)
        y *= tl.rsqrt(squares * (1 / H.size) + run_time_number(tl.where(is_key, eps[K], eps[Q])).to(tl.float32))
    return narrow(y, H.dtype)


@triton.jit(do_not_specialize=["tokens", "capacity"])
def cache_write_kernel(
    projections, row_strides, gains, eps, tables, table_strides, keys, values, position, result, tokens, capacity,
    H: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A CTA takes one token."""
    pdl_wait(PDL)
    row, columns = tl.program_id(0), tl.arange(0, H.width)[None, :]
    batch, token = row // tokens, row % tokens
    heads = tl.arange(0, H.padded_heads)[:, None]
    q = load_pairs(head_ptrs(projections, row_strides, Q, row, heads, H), heads < H.heads, H)
    angles = load_angles(tables, table_strides, batch, token, H.padded_heads, H)
    q = prepared(q, load_gains(gains, heads < 0, H), angles, eps, heads < 0, H)
    tl.store(
        result + (row.to(tl.int64) * H.heads + heads) * H.size + columns, q, (heads < H.heads) & (columns < H.size)
    )
    kv_heads, place = tl.arange(0, H.padded_kv_heads)[:, None], tl.load(position) + token
    live = (kv_heads < H.kv_heads) & (place >= 0) & (place < capacity)
    k = load_pairs(head_ptrs(projections, row_strides, K, row, kv_heads, H), live, H)
    v = tl.load(head_ptrs(projections, row_strides, V, row, kv_heads, H) + columns, live & (columns < H.size))
    at = ((batch * H.kv_heads + kv_heads).to(tl.int64) * capacity + place) * H.size + columns
    angles = load_angles(tables, table_strides, batch, token, H.padded_kv_heads, H)
    k = prepared(k, load_gains(gains, kv_heads >= 0, H), angles, eps, kv_heads >= 0, H)
    tl.store(keys + at, k, live & (columns < H.size))
    tl.store(values + at, v, live & (columns < H.size))


@triton.jit
def load_key_tile(keys, values, mask, first, last, H: tl.constexpr, C: tl.constexpr):
    tokens, columns = first + tl.arange(0, C.step), tl.arange(0, H.width)[None, :]
    at, inside = tokens[:, None] * H.size + columns, (tokens[:, None] < last) & (columns < H.size)
    visible = tokens < last if mask is None else tl.load(mask + tokens, tokens < last, 0) != 0
    return KeyTile(tl.load(keys + at, inside, 0.0), tl.load(values + at, inside, 0.0), visible)


@triton.jit
def as_scores(products, score_numbers, C: tl.constexpr):
    factor, cap = run_time_number(score_numbers[0]).to(tl.float32), run_time_number(score_numbers[1]).to(tl.float32)
    if C.capped:
        return transcendental(products * (factor / cap), "tanh") * (cap * LOG2_E)
    else:
        return products * (factor * LOG2_E)


@triton.jit
def dot(a, b, sums):
    if INTERPRETED:  # it cannot multiply bfloat16
        return tl.dot(widen(a), widen(b), sums, "ieee")
    else:
        return tl.dot(a, b, sums, "ieee")


@triton.jit
def attend(state, q, tile, score_numbers, C: tl.constexpr):
    scores = tl.where(tile.visible[None, :], as_scores(dot(q, tile.k.T, None), score_numbers, C), NO_SCORE)
    largest = tl.maximum(state.largest, tl.max(scores, 1))
    weights, rescale = exp2(scores - largest[:, None], C.native), exp2(state.largest - largest, C.native)
    sums = dot(narrow(weights, q.dtype), tile.v, state.sums * rescale[:, None])
    return Softmax(sums, largest, state.total * rescale + tl.sum(weights, 1))


@triton.jit
def join_parts(parts, used, H: tl.constexpr, C: tl.constexpr):
    """All the loads of a round are in flight at once."""
    SIZE: tl.constexpr = C.padded_group * (H.width + 4)
    rows = tl.arange(0, C.padded_group)[:, None]
    sum_ptrs = parts + rows * H.width + tl.arange(0, H.width)[None, :]
    state_ptrs = parts + C.padded_group * H.width + rows
    sums = tl.zeros((C.padded_group, H.width), tl.float32)
    largest, total = tl.full((C.padded_group, 1), LEAST, tl.float32), tl.zeros((C.padded_group, 1), tl.float32)
    for first in range(0, used, C.parts_at_once):
        loaded, higher = (), largest
        for i in tl.static_range(C.parts_at_once):
            at, live = (first + i) * SIZE, first + i < used
            own = tl.load(state_ptrs + at, live, LEAST, cache_modifier=".cg")
            own_total = tl.load(state_ptrs + at + C.padded_group, live, 0.0, cache_modifier=".cg")
            loaded += (tl.load(sum_ptrs + at, live, 0.0, cache_modifier=".cg"), own, own_total)
            higher = tl.maximum(higher, own)
        rescale = exp2(largest - higher, C.native)
        sums, largest, total = sums * rescale, higher, total * rescale
        for i in tl.static_range(C.parts_at_once):
            share = exp2(loaded[3 * i + 1] - higher, C.native)
            sums, total = sums + loaded[3 * i] * share, total + loaded[3 * i + 2] * share
    return Softmax(sums, largest, total)


@triton.jit
def store_result(arguments, state, sinks, batch, kv_head, H: tl.constexpr, C: tl.constexpr):
    """The state's rows are columns."""
    heads, end = kv_head * C.group + tl.arange(0, state.sums.shape[0])[:, None], (kv_head + 1) * C.group
    total = state.total
    if sinks is not None:
        total += exp2(widen(tl.load(sinks + heads, heads < end, 0.0)) * LOG2_E - state.largest, C.native)
    coords = TileCoords(batch, heads, tl.arange(0, H.width)[None, :], batch * 0, end, batch * 0 + H.size)
    run((state.sums * tl.where(total == 0, 0.0, 1.0 / total),), arguments, coords, C.epilogue)


@triton.jit(do_not_specialize=["capacity", "window", "splits"])
def decode_attention_kernel(
    pointers, strides, numbers, projections, row_strides, gains, eps, tables, table_strides, keys, values, position,
    mask, sinks, score_numbers, tickets, scratch, capacity, window, splits,
    H: tl.constexpr, C: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    if not C.reads_early:
        pdl_wait(PDL)
    arguments, item, split = (
        KernelArgs(pointers, strides, numbers),
        tl.program_id(0) // splits,
        tl.program_id(0) % splits,
    )
    batch, kv_head = item // H.kv_heads, item % H.kv_heads
    # Its low word, since the PDL check takes a wider value from memory for a pointer.
    end = tl.minimum(tl.maximum(tl.load(position.to(tl.pointer_type(tl.int32))), 0), capacity - 1)
    start = tl.maximum(end + 1 - window, 0)
    share = tl.maximum(tl.cdiv(end - start, splits * C.step), 1) * C.step
    used, first = tl.minimum(tl.cdiv(end - start, share) + 1, splits), start + split * share
    last = tl.minimum(first + share, end)
    keys, values = keys + item.to(tl.int64) * capacity * H.size, values + item.to(tl.int64) * capacity * H.size
    if mask is not None:
        mask += batch.to(tl.int64) * capacity
    tile = load_key_tile(keys, values, mask, first, last, H, C)
    # The queries and the new key are the rows of one tile. Tiles of one shape are loaded together, in one layout.
    rows, columns = tl.arange(0, C.rows)[:, None], tl.arange(0, H.width)[None, :]
    is_key, factors = rows == C.group, load_gains(gains, rows == C.group, H)
    is_visible = tl.arange(0, C.rows) == C.group
    if mask is not None:
        is_visible &= tl.load(mask + end) != 0
    if C.reads_early:
        pdl_wait(PDL)
    if split < used:
        q_ptrs = head_ptrs(projections, row_strides, Q, batch, kv_head * C.group + rows, H)
        k_ptrs = head_ptrs(projections, row_strides, K, batch, kv_head + rows * 0, H)
        v_ptrs = head_ptrs(projections, row_strides, V, batch, kv_head + rows * 0, H)
        x = load_either(q_ptrs, k_ptrs, rows < C.group, is_key, H)
        v = tl.load(v_ptrs + columns, is_key & (columns < H.size), 0.0)
        q = prepared(x, factors, load_angles(tables, table_strides, batch, 0, C.rows, H), eps, is_key, H)
        zeros = tl.zeros((C.rows,), tl.float32)
        state = Softmax(tl.zeros((C.rows, H.width), tl.float32), zeros + LEAST, zeros)
        if split == used - 1:
            at = end * H.size + rows * 0 + columns
            tl.store(keys + at, q, is_key & (columns < H.size))
            tl.store(values + at, v, is_key & (columns < H.size))
            state = attend(state, q, KeyTile(q, v, is_visible), score_numbers, C)
        if first < last:
            state = attend(state, q, tile, score_numbers, C)
        for key in range(first + C.step, last, C.step):
            state = attend(state, q, load_key_tile(keys, values, mask, key, last, H, C), score_numbers, C)
        state = Softmax(state.sums, state.largest[:, None], state.total[:, None])
        if used == 1:
            store_result(arguments, state, sinks, batch, kv_head, H, C)
        else:
            SIZE: tl.constexpr = C.padded_group * (H.width + 4)
            parts = scratch + item * splits * SIZE
            own, inside = parts + split * SIZE, rows < C.padded_group
            tl.store(own + rows * H.width + columns, state.sums, inside)
            tl.store(own + C.padded_group * H.width + rows, state.largest, inside)
            tl.store(own + C.padded_group * (H.width + 1) + rows, state.total, inside)
            tl.debug_barrier()  # one thread takes the ticket, and releases the stores of all
            if tl.atomic_add(tickets + item, 1, sem="acq_rel") == used - 1:
                tl.store(tickets + item, 0)
                store_result(arguments, join_parts(parts, used, H, C), sinks, batch, kv_head, H, C)
