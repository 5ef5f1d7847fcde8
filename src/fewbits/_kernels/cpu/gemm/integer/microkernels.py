"""The integer microkernels: arranging x, dot products along K for a few rows, and a panel of w for many.

Each piece of K is summed exactly, then scaled and added in floating point. With 8-bit weights that is float64, so that
a block of several pieces is still rounded once.
"""

from contextlib import nullcontext
from typing import Any, NamedTuple

from fewbits._kernels.cpu.gemm.integer.instructions import WORDS, Method, Sum, sums_of_32
from fewbits._kernels.cpu.gemm.microkernels import AHEAD, COLUMNS, Dot, spread, tiles
from fewbits._kernels.cpu.gemm.scales import CHUNK, LINE, locate
from fewbits._kernels.cpu.jit.codecs import STORED
from fewbits._kernels.cpu.jit.host import LANES
from fewbits._kernels.cpu.jit.launch import size_of
from fewbits._kernels.cpu.jit.memory import clear
from fewbits._kernels.cpu.jit.simd import (
    F32,
    F64,
    I8,
    I16,
    I32,
    Value,
    Variable,
    joined,
    loop,
    provided,
    read,
    stack,
    when,
)

LONGEST_PIECE = 512
VECTOR = 4 * WORDS  # the bytes of a step of w, and of each part of x that goes with it
_PANEL_BYTES = 1 << 14  # which stay in the L1 cache
_HALF = WORDS // 2
TRANSPOSED_COLUMNS = 1024  # at most, in a call of `gemv_transposed`
# A GEMV's tiles, and the bytes by which it prefetches. With AVX-512 two streams got a sixth more from memory than four.
GEMV_COLUMNS, _AHEAD = (COLUMNS | {1: 2}, 3072) if LANES == 16 else (COLUMNS, AHEAD)


class Inputs(NamedTuple):
    """What goes with x. It follows the `Dot`. The sums of x are negated, and without zero points times the offset."""

    scales: Any  # as `scales.gather` leaves them
    scales_pitch: Any
    sums: Any  # the bytes from a scale to its piece's sum
    by_row: Any  # a vector of sums for each piece or step, whichever is longer; or for `gemv_32` see there
    by_row_pitch: Any
    k_size: Any  # less the padding
    # For `gemv_32`, whose `Dot` has the scales of w row by row:
    zero_points: Any = 0
    zero_points_pitch: Any = 0


def _read(address: Value) -> tuple[Any, Any]:
    return read(Dot, address), read(Inputs, address + size_of(Dot))


def sum_type(method: Method) -> Any:
    return F64 if method.bits == 8 else F32


def panel_rows(method: Method) -> int:
    return 8 if method.lanes == CHUNK else 4


def panel_columns(method: Method) -> int:
    """With AVX-512 VNNI a word of x serves two vectors of w, or loading it would take as long as its products."""
    return 2 * CHUNK if (method.instruction, method.lanes) == ("vpdpbusd", CHUNK) else CHUNK


def arrange(method: Method, shifted: bool, address: Value) -> None:
    """Pads the codes of x with zeros, orders each step's in place, and takes their sums."""
    (dot, inputs), size = _read(address), method.x_size
    span = dot.piece.max(method.step)
    with loop(0, dot.rows) as row:
        start, lanes = dot.x + row * dot.x_pitch, Variable(inputs.by_row + row * inputs.by_row_pitch)
        line = Variable(locate(inputs.scales, inputs.scales_pitch, row) + inputs.sums)
        clear(start + inputs.k_size * size, (dot.k - inputs.k_size) * size)
        with loop(0, dot.k, span) as first:
            total = Variable(address.constant(0, I32, WORDS))
            with loop(start + first * size, start + dot.k.min(first + span) * size, method.step * size) as at:
                partial = Sum(method, total.value)
                for part, words in enumerate(method.arranged(at.load(I8 if size == 1 else I16, method.step))):
                    (at + part * VECTOR).store(words)
                    partial.add(method.ones(words), words)
                total.value = partial.total()
            sums = total.value * (-1 if shifted else -method.offset)
            lanes.value.store(sums)
            lanes.value += VECTOR
            low, high = (half.reduce(Value.__add__) for half in sums.split(_HALF))
            with when(dot.piece >= method.step) as (whole, halves):
                with whole:
                    line.value.store(low + high)
                with halves:
                    line.value.store(low)
                    line.value += LINE
                    line.value.store(high)
            line.value += LINE


def round_of(method: Method) -> int:
    """The elements along K in four vectors of 4-bit w, whose sums `gemv_32` scales at once."""
    return 32 * method.widest


def arrange_32(method: Method, shifted: bool, address: Value) -> None:
    """`arrange` for `gemv_32`. A row of `by_row` has a vector of sums and one of scales for each round."""
    (dot, inputs), size, lanes, span = _read(address), method.x_size, method.widest, round_of(method)
    with loop(0, dot.rows) as row:
        start, to = dot.x + row * dot.x_pitch, inputs.by_row + row * inputs.by_row_pitch
        scales = locate(inputs.scales, inputs.scales_pitch, row)
        clear(start + dot.k * size, (-dot.k & span - 1) * size)
        with loop(0, (dot.k - 1) // span + 1) as number:
            vectors = []
            for at in (start + (number * span + first) * size for first in range(0, span, span // 4)):
                parts = method.arranged(at.load(I8 if size == 1 else I16, span // 4))
                at.store(joined(parts))
                vectors.append([(method.ones(each), each) for each in parts])
            sums = sums_of_32(method, vectors, row.constant(0, I32, lanes)) * (-1 if shifted else -method.offset)
            (to + number * (8 * lanes)).store(joined([sums, sums.like(0)]))
        with loop(0, dot.k // dot.piece) as piece:
            (to + (piece // lanes * lanes + lanes + piece) * 4).store((scales + piece * LINE).load(F32))


def _padded(address: Value, element: Any, count: int, lanes: int) -> Value:
    """Reads no more than `count` elements. Zeros follow them."""
    values = address.load(element, count := min(count, lanes))
    return values.shuffle([min(i, count) for i in range(lanes)], values.like(0))


def gemv_32(method: Method, scale_storage: str, zero_storage: str | None, rest: int, address: Value) -> None:
    """For 4-bit w in pieces of 32, a round at a time. The last round may have only `rest` pieces.

    Scales and zero points are read along their rows, in these storages.
    """
    (dot, inputs), lanes, span = _read(address), method.widest, round_of(method)

    def parameters(storage: str, start: Value, number: Value, pieces: int) -> Value:
        codec = STORED[storage]
        at = start + number * (lanes * codec.size)
        (at + _AHEAD // 16 * codec.size).prefetch()
        return codec.to_values(_padded(at, codec.storage, pieces, lanes))

    for tile in tiles(dot, GEMV_COLUMNS):
        totals = tile.accumulators(F32, lanes)

        def add_round(number: Value, pieces: int, tile: Any = tile, totals: Any = totals) -> None:
            for weights, column, sums in zip(tile.weights, tile.real, totals, strict=True):
                at, words = weights + number * (span // 2), 4 * pieces
                for line in range(0, 4 * words, 64):
                    (at + (line + _AHEAD)).prefetch()
                parts = [method.split(_padded(at + 4 * i, I32, words - i, lanes)) for i in range(0, words, lanes)]
                scales = parameters(scale_storage, dot.scales + column * dot.scales_pitch, number, pieces)
                for total, row, x in zip(sums, tile.rows, tile.inputs, strict=True):
                    x, own = x + number * (span * method.x_size), inputs.by_row + row * inputs.by_row_pitch
                    pairs = [
                        [(part, (x + (i * len(each) + j) * 4 * lanes).load(I32, lanes)) for j, part in enumerate(each)]
                        for i, each in enumerate(parts)
                    ]
                    initial, x_scales = (own + number * (8 * lanes)).load(I32, 2 * lanes).split(lanes)
                    if zero_storage:
                        zero_points = inputs.zero_points + column * inputs.zero_points_pitch
                        initial *= parameters(zero_storage, zero_points, number, pieces) + method.offset
                    exact = sums_of_32(method, pairs, initial.like(0)) + initial
                    total.value = _scaled(total.value, exact, scales, x_scales.view(F32))

        with loop(0, dot.k // span) as number:
            add_round(number, lanes)
        if rest:
            with provided(dot.k % span > 0):
                add_round(dot.k // span, rest)
        tile.add_to_sums(dot, totals)


def _scaled(total: Value, exact: Value, w_scale: Value, x_scale: Value) -> Value:
    if total.element == F64:
        w_scale, x_scale = w_scale.cast("fpext", F64), x_scale.cast("fpext", F64)
    return total.plus_product(exact.cast("sitofp", total.element) * w_scale, x_scale)


def gemv(method: Method, shifted: bool, unrolled: int, address: Value) -> None:
    """Lanes run along K. `unrolled` is the piece, where that is short and none is ragged, and otherwise 0."""
    (dot, inputs), step = _read(address), method.step
    pieces = 2 if 0 < unrolled < step else 1
    span = max(unrolled, step) if unrolled else dot.piece

    def scale_at(at: Value) -> Value:
        return spread(at, F32, pieces, WORDS) if pieces > 1 else at.load(F32)

    for tile in tiles(dot, GEMV_COLUMNS):
        totals, number = tile.accumulators(sum_type(method), WORDS), Variable(address.like(0))
        x_scales = [locate(inputs.scales, inputs.scales_pitch, row) for row in tile.rows]
        lane_sums = [inputs.by_row + row * inputs.by_row_pitch for row in tile.rows]

        def initial(scale: Value) -> list[Value]:
            sums = [(each + number.value * VECTOR).load(I32, WORDS) for each in lane_sums]  # noqa: B023
            if not shifted:
                return sums
            return [each * (spread(scale + dot.zero_points, I32, pieces, WORDS) + method.offset) for each in sums]

        def added(weights: Value, k: Value, steps: int, before: list[Value]) -> list[Value]:
            sums, at = [Sum(method, each) for each in before], weights + k // (8 // method.bits)
            for i in range(steps):
                if i % 2 == 0:
                    (at + (i * VECTOR + _AHEAD)).prefetch()
                for part, words in enumerate(method.split((at + i * VECTOR).load(I32, WORDS))):
                    for total, row in zip(sums, tile.inputs, strict=True):  # noqa: B023
                        x = row + k * method.x_size + (i * method.parts + part) * VECTOR
                        total.add(words, x.load(I32, WORDS))
            return [total.total() for total in sums]

        with loop(0, dot.k, span) as first:
            line = number.value * (LINE * pieces)
            if not unrolled:
                partials = [[*map(Variable, initial(scale + line))] for scale in tile.scales]
                with loop(first, dot.k.min(first + span), step) as k:
                    for weights, column in zip(tile.weights, partials, strict=True):
                        for each, value in zip(column, added(weights, k, 1, [e.value for e in column]), strict=True):
                            each.value = value
            for i, (weights, scale) in enumerate(zip(tile.weights, tile.scales, strict=True)):
                if unrolled:
                    exact = added(weights, first, span // step, initial(scale + line))
                else:
                    exact = [each.value for each in partials[i]]
                for total, value, x_scale in zip(totals[i], exact, x_scales, strict=True):
                    total.value = _scaled(total.value, value, scale_at(scale + line), scale_at(x_scale + line))
            number.value += 1
        tile.add_to_sums(dot, totals)


def _words_across(line: Value, pitch: Value) -> Value:
    """Of transposed w, a word for each column of a chunk, from four lines of a byte each."""
    a, b, c, d = ((line + pitch * i).load(I8, CHUNK).cast("zext", I32) << 8 * i for i in range(4))
    return a | b | (c | d)


def _initial(method: Method, x_sum: Value, zero_points: list[Value], lanes: int) -> Value:
    """What a piece's sums start from, where lanes are columns. It takes the addresses of each chunk's zero points."""
    sums = x_sum.load(I32).broadcast(lanes)
    return sums * (joined([each.load(I32, CHUNK) for each in zero_points]) + method.offset) if zero_points else sums


def gemv_transposed(method: Method, shifted: bool, address: Value) -> None:
    """For w that is dense along its columns, which are the lanes. They must be whole chunks.

    The pitch of w is from one line of bytes to the next. Eight lines are read side by side, while the exact sums of a
    piece wait in memory.
    """
    (dot, inputs), tallest, per_word = _read(address), max(COLUMNS), 32 // method.bits
    exact, sum_size = stack(address, 4 * tallest * TRANSPOSED_COLUMNS), 8 if sum_type(method) == F64 else 4

    def exact_at(row: Value, column: Value) -> Value:
        return exact + (row * TRANSPOSED_COLUMNS + column) * 4

    with loop(0, dot.rows, tallest) as top, loop(0, dot.k, dot.piece) as first:
        rows, line = (dot.rows - top).min(tallest), first // dot.piece * LINE
        x_scales = locate(inputs.scales, inputs.scales_pitch, top) + line
        with loop(0, rows) as row, loop(0, dot.columns, CHUNK) as column:
            zero_points = [locate(dot.scales, dot.scales_pitch, column) + line + dot.zero_points] * shifted
            exact_at(row, column).store(_initial(method, x_scales + row * 4 + inputs.sums, zero_points, CHUNK))
        with loop(first, dot.k.min(first + dot.piece), 2 * per_word) as k:
            start = dot.w + k // per_word * 4 * dot.w_pitch
            x = dot.x + top * dot.x_pitch + (k & -method.step) * method.x_size + k % method.step // per_word * 4
            with loop(0, dot.columns, CHUNK) as column:
                for i in range(2):  # so that four chunks fetch a cache line of each of eight later lines
                    (start + (column // CHUNK % 4 * 2 + (8 + i)) * dot.w_pitch + column).prefetch()
                words = [method.split(_words_across(start + column + dot.w_pitch * i, dot.w_pitch)) for i in (0, 4)]
                with loop(0, rows) as row:
                    total, own = Sum(method, exact_at(row, column).load(I32, CHUNK)), x + row * dot.x_pitch
                    for word, parts in enumerate(words):
                        for part, values in enumerate(parts):
                            total.add(values, (own + (part * VECTOR + 4 * word)).load(I32).broadcast(CHUNK))
                    exact_at(row, column).store(total.total())
        with loop(0, rows) as row, loop(0, dot.columns, CHUNK) as column:
            at = dot.sums + (top + row) * dot.sums_pitch + column * sum_size
            scales = (locate(dot.scales, dot.scales_pitch, column) + line).load(F32, CHUNK)
            sums = at.load(sum_type(method), CHUNK), exact_at(row, column).load(I32, CHUNK)
            at.store(_scaled(*sums, scales, (x_scales + row * 4).load(F32)))


def _transposed(rows: list[Value]) -> list[Value]:
    """From the address of four words in each row, a vector across the rows for each word."""
    a, b, c, d = (joined([row.load(I32, _HALF) for row in rows[i::_HALF]]) for i in range(_HALF))

    def merged(left: Value, right: Value, order: tuple[int, ...]) -> Value:
        count = left.lanes
        return left.shuffle([at + i % 4 + i // 4 * count for at in range(0, count, 4) for i in order], right)

    pairs = [(merged(a, b, order), merged(c, d, order)) for order in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [merged(*pair, order) for pair in pairs for order in ((0, 1, 4, 5), (2, 3, 6, 7))]


def panel(method: Method, shifted: bool, is_short: bool, address: Value) -> None:
    """Of `panel_columns` or fewer, which are the lanes. Their parts go to a panel, and each tile of x passes over it.

    x and the sums need room for whole tiles. A piece `is_short` if it is half a step.
    """
    (dot, inputs), staged = _read(address), stack(address, _PANEL_BYTES)
    half, lanes, width = method.step // 2, method.widest, panel_columns(method)
    chunks = [locate(dot.scales, dot.scales_pitch, (dot.columns - 1).min(i) & -CHUNK) for i in range(0, width, CHUNK)]
    group = _HALF * method.parts * 4 * width  # the bytes in the panel of half a step
    span = dot.piece.max(method.step)
    depth = address.like(_PANEL_BYTES // group * half) // span * span
    # The next call's weights are fetched a little at a time, while this one multiplies.
    fetched, last = Variable(dot.w + dot.w_pitch * width), dot.w + dot.w_pitch * (2 * width)
    with loop(0, dot.k, depth) as first:
        stop = dot.k.min(first + depth)
        for left in range(0, width, lanes):
            rows = [dot.w + (dot.columns - 1).min(left + i) * dot.w_pitch for i in range(lanes)]
            with loop(first, stop, half) as k:
                to = staged + (k - first) * (group // half) + 4 * left
                for word, words in enumerate(_transposed([row + k // (8 // method.bits) for row in rows])):
                    for part, values in enumerate(method.split(words)):
                        (to + (word * method.parts + part) * 4 * width).store(values)
        end, piece_size = staged + (stop - first) * (group // half), dot.piece * (group // half)
        with loop(0, dot.rows, panel_rows(method)) as top:
            x_scales, line = locate(inputs.scales, inputs.scales_pitch, top), Variable(first // dot.piece * LINE)
            # The second half of a step lies a little after its first.
            x, hop = Variable(dot.x + top * dot.x_pitch + first * method.x_size), Variable(top.like(4 * _HALF))
            row_sums = [dot.sums + (top + i) * dot.sums_pitch for i in range(panel_rows(method))]
            with loop(staged, end, piece_size) as start:
                own = [x_scales + line.value + 4 * i for i in range(panel_rows(method))]
                zero_points = [each + line.value + dot.zero_points for each in chunks if shifted]
                exact = [Variable(_initial(method, each + inputs.sums, zero_points, width)) for each in own]
                with nullcontext(start) if is_short else loop(start, end.min(start + piece_size), group) as at:
                    for ahead in range(0, 4 * width, 64):
                        (fetched.value + ahead).prefetch()
                    fetched.value = last.min(fetched.value + 4 * width)
                    _multiply(method, exact, at, x.value, dot.x_pitch)
                    x.value, hop.value = x.value + hop.value, hop.value.like(method.step * method.x_size) - hop.value
                scales = joined([(each + line.value).load(F32, CHUNK) for each in chunks])
                for at, value, x_scale in zip(row_sums, exact, own, strict=True):
                    at.store(_scaled(at.load(sum_type(method), width), value.value, scales, x_scale.load(F32)))
                line.value += LINE


def _multiply(method: Method, exact: list[Variable], panel: Value, x: Value, pitch: Value) -> None:
    """Half a step."""
    sums, rows = [Sum(method, each.value) for each in exact], [x + pitch * i for i in range(len(exact))]
    width = panel_columns(method)
    for row in rows:
        (row + pitch * len(rows)).prefetch()
    for word in range(_HALF):
        for part in range(method.parts):
            weights = (panel + (word * method.parts + part) * 4 * width).load(I32, width)
            for total, row in zip(sums, rows, strict=True):
                total.add(weights, (row + (part * VECTOR + 4 * word)).load(I32).broadcast(width))
    for each, total in zip(exact, sums, strict=True):
        each.value = total.total()
