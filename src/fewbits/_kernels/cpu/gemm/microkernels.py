"""The GEMV's microkernels: dot products along K of a few rows of x with rows of w, dequantized in registers.

Each adds its results to float32 sums. The order of a sum does not depend on the tile that it is in.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from fewbits._kernels.cpu.jit.codecs import FLOAT4, NF4, STORED
from fewbits._kernels.cpu.jit.host import LANES
from fewbits._kernels.cpu.jit.memory import WIDTH, Step, packed
from fewbits._kernels.cpu.jit.simd import F32, F64, I8, I16, I32, Value, Variable, loop, provided, read

ELEMENTS = ("e4m3", "e5m2", "e2m1", "nf4", "int8", "uint8", "int4", "uint4")  # each is (code - zero point) * scale
COLUMNS = {1: 4, 2: 2, 3: 2, 4: 2}  # of a tile, by its rows: what sixteen registers hold
_NIBBLES = 4  # in a 16-bit word
NIBBLE_STEP = _NIBBLES * WIDTH
_CELLS = WIDTH // 2  # the most results of a tile, and the lanes of an integer accumulator


class Dot(NamedTuple):
    """Each matrix is an address and the bytes between its rows. Sums need room for whole tiles of columns."""

    rows: Any
    columns: Any
    k: Any  # whole steps
    x: Any
    x_pitch: Any
    w: Any
    w_pitch: Any
    sums: Any
    sums_pitch: Any
    piece: Any  # the elements along K for each column of the scales: whole steps
    scales: Any = 0
    scales_pitch: Any = 0
    zero_points: Any = 0  # in float32, laid out like the scales
    # Of `dot_4bit` alone, cache lines to fetch for the next call: the first of each kind, their stride and the last.
    next_scales: Any = 0
    next_zero_points: Any = 0
    next_stride: Any = 0
    next_last: Any = 0
    # Of `dot_int8` alone:
    x_scales: Any = 0
    x_scales_pitch: Any = 0
    carried: Any = 0  # the sums so far of a block that spans several calls, in twice the room of `sums`
    closes: Any = 0  # whether the block ends in this call


def dot_float(storage: str, scaled: bool, shifted: bool, address: Value) -> None:
    """Of float32 x. It scales each piece's sum, not each weight, and so may overflow where the product would not."""
    dot, codec = read(Dot, address), STORED[storage]
    for _, _, rows, columns in _tiles(dot):
        inputs, starts = [dot.x + row * dot.x_pitch for row in rows], [dot.w + each * dot.w_pitch for each in columns]
        totals, offset = _accumulators(rows, columns, F32, LANES), Variable(address.like(0))
        with loop(0, dot.k, dot.piece) as first:
            places = [column * dot.scales_pitch + offset.value for column in columns]
            partials = _accumulators(rows, columns, F32, LANES) if scaled else totals
            with loop(first, dot.k.min(first + dot.piece), WIDTH) as k:
                _prefetch(dot, starts, k, WIDTH, 8 * codec.size)
                for start, place, sums in zip(starts, places, partials, strict=True):
                    weights = codec.widen(packed(start, codec).codes(Step(k)))
                    weights = weights if weights.floating else weights.cast("sitofp", F32)
                    weights = weights - (dot.zero_points + place).load(F32) if shifted else weights
                    for total, row in zip(sums, inputs, strict=True):
                        _add_products(total, packed(row).load(Step(k)), weights)
            for place, sums, parts in zip(places, totals, partials, strict=True) if scaled else ():
                for total, part in zip(sums, parts, strict=True):
                    total.value = total.value.plus_product(part.value, (dot.scales + place).load(F32))
            offset.value += 4
        _add(dot, rows, columns[0], [total.value.reduce(Value.__add__) for sums in totals for total in sums])


def dot_4bit(storage: str, span: int, shifted: bool, address: Value) -> None:
    """As `dot_float`, for 4-bit w. A lane takes the four codes of a word in turn, so x must be `interleaved` to match.

    `span` is the piece if that is less than NIBBLE_STEP, and otherwise NIBBLE_STEP, which must divide the piece.
    """
    dot, pieces = read(Dot, address), NIBBLE_STEP // span
    fetched = Variable(address.like(0))

    def parameter(at: Value) -> Value:
        return at.load(F32, pieces).shuffle([lane * _NIBBLES // span for lane in range(WIDTH)])

    for _, _, rows, columns in _tiles(dot):
        inputs, starts = [dot.x + row * dot.x_pitch for row in rows], [dot.w + each * dot.w_pitch for each in columns]
        totals, offset = _accumulators(rows, columns, F32, LANES), Variable(address.like(0))
        left = Variable(dot.piece)
        with loop(0, dot.k, NIBBLE_STEP) as k:
            _prefetch(dot, starts, k, NIBBLE_STEP, 4)
            for line in (dot.next_scales, dot.next_zero_points)[: 1 + shifted]:
                (line + fetched.value).prefetch()
            fetched.value = dot.next_last.min(fetched.value + dot.next_stride)
            for start, column, sums in zip(starts, columns, totals, strict=True):
                place = column * dot.scales_pitch + offset.value
                zero_points = parameter(dot.zero_points + place) if shifted else None
                weights = _widen_words(storage, (start + (k >> 1)).load(I16, WIDTH), zero_points)
                for total, row in zip(sums, inputs, strict=True):
                    x = [packed(row).load(Step(k + i * WIDTH)) for i in range(_NIBBLES)]
                    part = x[0] * weights[0]
                    for i in range(1, _NIBBLES):
                        part = part.plus_product(x[i], weights[i])
                    _add_products(total, part, parameter(dot.scales + place))
            if pieces > 1:
                offset.value += 4 * pieces
            else:
                ends = left.value.equals(NIBBLE_STEP)
                offset.value += ends.select(4, k.like(0))
                left.value = ends.select(dot.piece, left.value - NIBBLE_STEP)
        _add(dot, rows, columns[0], [total.value.reduce(Value.__add__) for sums in totals for total in sums])


def interleaved(values: Value) -> Value:
    """A step of NIBBLE_STEP values, in the order in which `dot_4bit` takes them."""
    return values.shuffle([word * _NIBBLES + i for i in range(_NIBBLES) for word in range(WIDTH)])


def _widen_words(storage: str, words: Value, zero_points: Value | None) -> list[Value]:
    """For each place in a word, what `Codec.widen` gives for its code, less the zero point."""
    if storage == "e2m1":
        return [FLOAT4.widen_top(words << 12 - 4 * i) for i in range(_NIBBLES)]
    if storage == "nf4":
        return [NF4.widen(words.cast("zext", I32) >> 4 * i) for i in range(_NIBBLES)]
    # A code stays where it is, as a digit of a float whose exponent makes that the units. One mask picks out both.
    signed = {"int4": True, "uint4": False}[storage]
    bits = words.cast("zext", I32) ^ (0x7F808888 if signed else 0x7F800000)
    weights = []
    for i in range(_NIBBLES):
        power = 23 - 4 * i
        digits = (bits & (127 + power << 23 | 15 << 4 * i)).view(F32)
        zero = 2.0**power + 8 * signed
        weights.append(digits - (zero if zero_points is None else zero_points + zero))
    return weights


def dot_int8(address: Value) -> None:
    """Of int16 x and int8 w, both in the range of int8. A piece must be shorter than 2^17, or it could overflow."""
    dot = read(Dot, address)
    for top, left, rows, columns in _tiles(dot):
        inputs, starts = [dot.x + row * dot.x_pitch for row in rows], [dot.w + each * dot.w_pitch for each in columns]
        slot = dot.carried + top * dot.sums_pitch * 2 + left * 32
        carried, offset = Variable(slot.load(F64, _CELLS)), Variable(address.like(0))
        totals = Variable(address.constant(0, F64, _CELLS))
        with loop(0, dot.k, dot.piece) as first:
            partials = _accumulators(rows, columns, I32, _CELLS)
            with loop(first, dot.k.min(first + dot.piece), WIDTH) as k:
                _prefetch(dot, starts, k, WIDTH, 8)
                for start, sums in zip(starts, partials, strict=True):
                    weights = (start + k).load(I8, WIDTH).cast("sext", I32)
                    for total, row in zip(sums, inputs, strict=True):
                        products = (row + k * 2).load(I16, WIDTH).cast("sext", I32) * weights
                        total.value += products.shuffle(range(0, WIDTH, 2)) + products.shuffle(range(1, WIDTH, 2))
            exact = carried.value + _sum_each([total.value for sums in partials for total in sums]).cast("sitofp", F64)
            down = _gather([dot.x_scales + row * dot.x_scales_pitch + offset.value for row in rows])
            across = _gather([dot.scales + column * dot.scales_pitch + offset.value for column in columns])
            down = down.shuffle([cell % len(rows) for cell in range(_CELLS)])
            across = across.shuffle([cell // len(rows) % len(columns) for cell in range(_CELLS)])
            totals.value += exact * (down.cast("fpext", F64) * across.cast("fpext", F64))
            carried.value = (dot.closes > 0).select(0.0, exact)
            offset.value += 4
        slot.store(carried.value)
        with provided(dot.closes > 0):
            results = totals.value.cast("fptrunc", F32)
            _add(dot, rows, left, [results.lane(cell) for cell in range(len(rows) * len(columns))])


def _tiles(dot: Any) -> Iterator[tuple[Value, Value, list[Value], list[Value]]]:
    """Emits the body of the `for` that it drives once for each height of tile, as a loop over the tiles.

    It gives the first row and column, and then all of each. Columns past the last repeat it.
    """
    tallest = max(COLUMNS)
    with loop(0, dot.rows, tallest) as top:
        for height, width in COLUMNS.items():
            with provided((dot.rows - top).min(tallest).equals(height)), loop(0, dot.columns, width) as left:
                columns = [left, *[(left + i).min(dot.columns - 1) for i in range(1, width)]]
                yield top, left, [top + i for i in range(height)], columns


def _accumulators(rows: list[Value], columns: list[Value], element: ir.Type, lanes: int) -> list[list[Variable]]:
    return [[Variable(row.constant(0, element, lanes)) for row in rows] for _ in columns]


def _add_products(total: Variable, left: Value, right: Value) -> None:
    for pair in zip(left.split(LANES), right.split(LANES), strict=True):
        total.value = total.value.plus_product(*pair)


def _prefetch(dot: Any, starts: list[Value], k: Value, step: int, bits: int) -> None:
    """One sweep over the next tile's rows: a prefetch for each row would crowd one set of the cache."""
    size = len(starts) * bits // 8
    for line in range(0, step * size, 64):
        (starts[-1] + dot.w_pitch + k * size + line).prefetch()


def _add(dot: Any, rows: list[Value], left: Value, results: list[Value]) -> None:
    """The results are in order of their columns."""
    for cell, result in enumerate(results):
        at = dot.sums + rows[cell % len(rows)] * dot.sums_pitch + (left + cell // len(rows)) * 4
        at.store(at.load(F32) + result)


def _gather(addresses: list[Value]) -> Value:
    values = addresses[0].constant(0, F32, len(addresses))
    for lane, address in enumerate(addresses):
        values = values.emit("insert_element", address.load(F32).ir, I32(lane))
    return values


def _sum_each(vectors: list[Value]) -> Value:
    """A vector whose lane i is the sum of the lanes of vector i."""
    for bit in (1, 2, 4):
        vectors = vectors + vectors[-1:] * (len(vectors) % 2)
        kept = [lane + _CELLS if lane & bit else lane for lane in range(_CELLS)]
        moved = [(lane ^ bit) + (_CELLS if lane & bit else 0) for lane in range(_CELLS)]
        vectors = [a.shuffle(kept, b) + a.shuffle(moved, b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]
