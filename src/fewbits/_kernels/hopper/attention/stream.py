"""Stream-K for decoding: the steps of all tiles are laid end to end, and each team of CTAs takes an equal run of them.

Every warp finds its run for itself from the lengths, so no launch comes before. A team's CTAs take neighbouring tiles
of rows through the same keys, which L2 then holds for all. A tile that a run cuts leaves a part on either side.

Each tile is followed by a gap of some steps, which stands for the time to store it and to start the next.
"""

from typing import Any, NamedTuple

from fewbits._kernels.common.attention import flash, join
from fewbits._kernels.gluon import gl, jit

LANES = gl.constexpr(32)
KEY_UNIT = gl.constexpr(16)  # a request's steps start at a multiple of it


class Stream(NamedTuple):
    arguments: Any
    own: join.Pass
    sizes: flash.AttentionSizes


class Span(NamedTuple):
    """A request's share of the stream."""

    request: flash.Request
    first_key: Any
    steps: Any  # of each tile, and at least one
    tiles: Any  # a team's, in all heads


class Cursor(NamedTuple):
    index: Any  # of the request
    window: flash.Request  # lane i has the i-th of the 32 around it, since a load would wait behind the pages' copies
    span: Span
    tile: Any
    step: Any
    left: Any  # of the run's steps


@jit
def from_lane(value, lane):
    return gl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,r", [value, lane], gl.int32, False, 1
    )


@jit
def warp_sum(value):
    return gl.inline_asm_elementwise("redux.sync.add.s32 $0, $1, -1;", "=r,r", [value], gl.int32, False, 1)


@jit
def lane_number():
    return gl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], gl.int32, True, 1)


@jit
def quotient(a, b):
    """Of numbers that are not negative, which takes half the instructions."""
    return (a.to(gl.uint32) // gl.cast(b, gl.uint32)).to(gl.int32)


@jit
def window_at(stream, first, C: gl.constexpr):
    return flash.request_at(stream.arguments, first + lane_number(), stream.sizes, C)


@jit
def span_of(stream, request, G: gl.constexpr, C: gl.constexpr):
    zero = request.keys * 0
    first_key = flash.first_seen(flash.request_block(zero, zero, zero, request, stream.sizes, C), C) & -KEY_UNIT
    tiles = quotient(request.queries * C.group + G.team * C.rows - 1, G.team * C.rows) * G.heads
    steps = gl.maximum(quotient(request.keys - first_key + C.step - 1, C.step), 1)
    return Span(request, first_key, steps, gl.where(join.takes(stream.own, request, C), tiles, 0))


@jit
def span_at(stream, window, index, G: gl.constexpr, C: gl.constexpr):
    request = flash.Request(from_lane(window[0], index), from_lane(window[1], index), from_lane(window[2], index))
    return span_of(stream, request, G, C)


@jit
def cost_of(stream, request, G: gl.constexpr, C: gl.constexpr):
    span = span_of(stream, request, G, C)
    return span.tiles * (span.steps + G.gap)


@jit
def first_cursor(stream, G: gl.constexpr, C: gl.constexpr):
    """The start of this CTA's run, and the length of a full run.

    Requests with more queries than there are must overlap. They could overflow the total, so they get no work.
    """
    index, lane = gl.to_tensor(0), lane_number()
    window, later = window_at(stream, index, C), gl.to_tensor(0)
    queries = window.queries
    for first in range(LANES, stream.sizes.batch, 4 * LANES):
        for i in gl.static_range(4):  # so that their loads overlap
            others = window_at(stream, first + i * LANES, C)
            later, queries = (
                later + cost_of(stream, others, G, C),
                gl.minimum(queries + others.queries, stream.sizes.queries + 1),
            )
    cost = cost_of(stream, window, G, C)
    total, steps = gl.where(warp_sum(queries) <= stream.sizes.queries, warp_sum(cost + later), 0), warp_sum(cost)
    share = gl.maximum(quotient(total + G.teams - 1, G.teams), 1)
    within = gl.program_id(0) // G.team * share
    left = gl.minimum(total - within, share)
    while (within >= steps) & (left > 0):
        index, within = index + LANES, within - steps
        window = window_at(stream, index, C)
        cost = cost_of(stream, window, G, C)
        steps = warp_sum(cost)
    end = cost
    for i in gl.static_range(5):
        end += gl.where(lane >= 1 << i, from_lane(end, lane - (1 << i)), 0)
    index, within = index + warp_sum((end <= within).to(gl.int32)), within - warp_sum(gl.where(end <= within, cost, 0))
    span = span_at(stream, window, index, G, C)
    tile = quotient(within, span.steps + G.gap)
    step = within - tile * (span.steps + G.gap)
    cursor = Cursor(index, window, span, tile, step, left)
    if (step >= span.steps) & (left > 0):  # the run starts within a gap
        cursor = advanced(stream, cursor, span.steps - step, G, C)
    return cursor, share


@jit
def advanced(stream, cursor, steps, G: gl.constexpr, C: gl.constexpr):
    """By no more than the rest of its tile. At the end of the run it stays in that tile, which can still be read."""
    index, window, span, tile, step, left = cursor
    step, left = step + steps, left - steps
    left -= gl.where(step == span.steps, G.gap, 0)
    if (step == span.steps) & (left > 0):
        tile, step = tile + 1, step * 0
        while tile >= span.tiles:
            index, tile = index + 1, tile * 0
            if index & LANES - 1 == 0:
                window = window_at(stream, index, C)
            span = span_at(stream, window, index, G, C)
    return Cursor(index, window, span, tile, step, left)


@jit
def block_at(stream, cursor, G: gl.constexpr, C: gl.constexpr):
    place = quotient(cursor.tile, G.heads)
    head, first_row = cursor.tile - place * G.heads, (place * G.team + gl.program_id(0) % G.team) * C.rows
    return flash.request_block(cursor.index, head, first_row, cursor.span.request, stream.sizes, C)


@jit
def key_at(cursor, C: gl.constexpr):
    return cursor.span.first_key + cursor.step * C.step


@jit
def piece_at(cursor):
    """The steps that the run has in this tile, and the number of their part, or -1 if they are the whole."""
    steps = gl.minimum(cursor.span.steps - cursor.step, cursor.left)
    opening = gl.where(steps < cursor.span.steps, gl.num_programs(0) + gl.program_id(0), -1)
    return steps, gl.where(cursor.step > 0, gl.program_id(0), opening)


@jit
def post_record(stream, cursor, share, G: gl.constexpr, C: gl.constexpr):
    """For the run's first piece, which alone can continue a tile."""
    index = gl.where(cursor.left > 0, quotient(cursor.step + share - 1, share), 0)
    count = index + quotient(cursor.span.steps - cursor.step + share - 1, share)
    rest = stream.own.first_part + (gl.program_id(0) - index * G.team) * C.rows
    block, first = block_at(stream, cursor, G, C), rest + gl.num_programs(0) * C.rows
    record = join.record_of(block, first, rest, G.team * C.rows, index, count, C)
    join.store_words(stream.own.records + gl.program_id(0) * join.RECORD, record, True)
