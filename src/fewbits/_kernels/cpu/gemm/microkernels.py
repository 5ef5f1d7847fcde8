"""The GEMV's microkernels: dot products along K of a few rows of x with rows of w, dequantized in registers.

Each adds its results to float32 sums. The order of a sum does not depend on the tile that it is in.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from fewbits._ir import PACKED
from fewbits._kernels.cpu.gemm.scales import LINE, locate
from fewbits._kernels.cpu.jit.arithmetic import convert
from fewbits._kernels.cpu.jit.codecs import FLOAT4, NF4, STORED
from fewbits._kernels.cpu.jit.host import LANES
from fewbits._kernels.cpu.jit.memory import WIDTH, Step, packed
from fewbits._kernels.cpu.jit.simd import F32, I16, I32, Value, Variable, joined, loop, provided, read

ELEMENTS = ("e4m3", "e5m2", "e2m1", "nf4", "int8", "uint8", "int4", "uint4")  # each is (code - zero point) * scale
COLUMNS = {1: 4, 2: 2, 3: 2, 4: 2}  # of a tile, by its rows: what sixteen registers hold
_NIBBLES = 4  # in a 16-bit word
NIBBLE_STEP = _NIBBLES * WIDTH
_UNROLL = 8
AHEAD = 2048 if LANES == 16 else 512  # the bytes by which a row of w is prefetched, as measured with each width


class Dot(NamedTuple):
    """Each matrix is an address and the bytes between its rows. Sums need room for whole tiles."""

    rows: Any
    columns: Any
    k: Any  # whole steps
    x: Any
    x_pitch: Any
    w: Any
    w_pitch: Any
    sums: Any
    sums_pitch: Any
    piece: Any  # the elements along K for each scale
    scales: Any = 0  # as `scales.gather` leaves them
    scales_pitch: Any = 0
    zero_points: Any = 0  # the bytes from a scale to its zero point


class Tile(NamedTuple):
    rows: list[Value]
    columns: list[Value]  # where their sums go, which may be past the last
    real: list[Value]  # the rows of w that they read
    inputs: list[Value]  # the address of each row of x
    weights: list[Value]  # and of w
    scales: list[Value]  # and of its first scale

    def accumulators(self, element: Any, lanes: int) -> list[list[Variable]]:
        return [[Variable(row.constant(0, element, lanes)) for row in self.rows] for _ in self.columns]

    def add_to_sums(self, dot: Any, totals: list[list[Variable]]) -> None:
        for column, sums in zip(self.columns, totals, strict=True):
            for row, lanes in zip(self.rows, sums, strict=True):
                total = lanes.value.reduce(Value.__add__)
                at = dot.sums + row * dot.sums_pitch + column * (4 if total.element == F32 else 8)
                at.store(at.load(total.element) + total)


def tiles(dot: Any, widths: dict[int, int] = COLUMNS) -> Iterator[Tile]:
    """Emits the body of the `for` that it drives once for each height of tile, as a loop over the tiles.

    A tile's columns are far apart, so that each reads on through memory from one tile to the next. With AVX2, four such
    streams get half as much again from memory as four neighbouring rows do.
    """
    tallest = max(widths)
    with loop(0, dot.rows, tallest) as top:
        for height, width in widths.items():
            apart, rows = (dot.columns - 1) // width + 1, [top + i for i in range(height)]
            with provided((dot.rows - top).min(tallest).equals(height)), loop(0, apart) as left:
                columns = [left + apart * i for i in range(width)]
                real = [column.min(dot.columns - 1) for column in columns]
                inputs, weights = [dot.x + i * dot.x_pitch for i in rows], [dot.w + i * dot.w_pitch for i in real]
                yield Tile(
                    rows, columns, real, inputs, weights, [locate(dot.scales, dot.scales_pitch, i) for i in real]
                )


def spread(scale: Value, element: Any, pieces: int, lanes: int) -> Value:
    """A scale or a zero point and those of the next pieces, each in its share of the lanes."""
    return joined([(scale + piece * LINE).load(element).broadcast(lanes // pieces) for piece in range(pieces)])


def dot_float(storage: str, scaled: bool, shifted: bool, address: Value) -> None:
    """Of float32 x. It scales each piece's sum, not each weight, and so may overflow where the product would not."""
    dot, codec = read(Dot, address), STORED[storage]
    for tile in tiles(dot):
        totals, offset = tile.accumulators(F32, LANES), Variable(address.like(0))
        with loop(0, dot.k, dot.piece) as first:
            scales = [each + offset.value for each in tile.scales]
            partials = tile.accumulators(F32, LANES) if scaled else totals
            with loop(first, dot.k.min(first + dot.piece), WIDTH) as k:
                for start, scale, sums in zip(tile.weights, scales, partials, strict=True):
                    (start + k * codec.size + AHEAD).prefetch()
                    weights = convert(codec.widen(packed(start, codec).codes(Step(k))), F32)
                    weights = weights - (scale + dot.zero_points).load(F32) if shifted else weights
                    for total, row in zip(sums, tile.inputs, strict=True):
                        _add_products(total, packed(row).load(Step(k)), weights)
            for scale, sums, parts in zip(scales, totals, partials, strict=True) if scaled else ():
                for total, part in zip(sums, parts, strict=True):
                    total.value = total.value.plus_product(part.value, scale.load(F32))
            offset.value += LINE
        tile.add_to_sums(dot, totals)


def dot_4bit(storage: str, span: int, shifted: bool, address: Value) -> None:
    """As `dot_float`, for 4-bit w. A lane takes the four codes of a word in turn, so x must be `interleaved` to match.

    `span` is the piece if that is less than NIBBLE_STEP, and otherwise NIBBLE_STEP, which must divide the piece.
    """
    dot, pieces = read(Dot, address), NIBBLE_STEP // span
    for tile in tiles(dot):
        totals, offset, left = tile.accumulators(F32, LANES), Variable(address.like(0)), Variable(dot.piece)
        with loop(0, dot.k, NIBBLE_STEP) as k:
            for start, first, sums in zip(tile.weights, tile.scales, totals, strict=True):
                (start + (k >> 1) + AHEAD).prefetch()
                scale = first + offset.value
                zero_points = spread(scale + dot.zero_points, F32, pieces, WIDTH) if shifted else None
                weights = _widen_words(storage, (start + (k >> 1)).load(I16, WIDTH), zero_points)
                for total, row in zip(sums, tile.inputs, strict=True):
                    x = [packed(row).load(Step(k + i * WIDTH)) for i in range(_NIBBLES)]
                    part = x[0] * weights[0]
                    for i in range(1, _NIBBLES):
                        part = part.plus_product(x[i], weights[i])
                    _add_products(total, part, spread(scale, F32, pieces, WIDTH))
            if pieces > 1:
                offset.value += LINE * pieces
            else:
                ends = left.value.equals(NIBBLE_STEP)
                offset.value += ends.select(LINE, k.like(0))
                left.value = ends.select(dot.piece, left.value - NIBBLE_STEP)
        tile.add_to_sums(dot, totals)


def dot_transposed(storage: str, scaled: bool, shifted: bool, address: Value) -> None:
    """As `dot_float`, for w that is dense along its columns, which are the lanes. They must be whole chunks.

    The pitch of w is from one K to the next, or for 4-bit codes from one pair to the next.
    """
    dot, codec, codes_in_byte = read(Dot, address), STORED[storage], 1 + (storage in PACKED)
    tallest, next_step = max(COLUMNS), dot.w_pitch * (WIDTH // codes_in_byte)
    with loop(0, dot.k, WIDTH) as first, loop(0, dot.rows, tallest) as top:
        start, line = dot.w + first // codes_in_byte * dot.w_pitch, first // dot.piece * LINE
        for height in COLUMNS:
            with provided((dot.rows - top).min(tallest).equals(height)), loop(0, dot.columns, WIDTH) as column:
                scale, at = locate(dot.scales, dot.scales_pitch, column) + line, Variable(start + column * codec.size)
                totals = [Variable(top.constant(0, F32, WIDTH)) for _ in range(height)]
                with loop(first, first + WIDTH, _UNROLL) as k:
                    for i in range(0, _UNROLL, codes_in_byte):
                        (at.value + next_step).prefetch()
                        codes = at.value.load(codec.storage, WIDTH)
                        for j, each in enumerate((codes & 15, codes >> 4) if storage in PACKED else (codes,)):
                            weights = convert(codec.widen(each), F32)
                            weights = weights - (scale + dot.zero_points).load(F32, WIDTH) if shifted else weights
                            for row, total in enumerate(totals):
                                x = (dot.x + (top + row) * dot.x_pitch + (k + (i + j)) * 4).load(F32)
                                total.value = total.value.plus_product(weights, x)
                        at.value += dot.w_pitch
                for row, total in enumerate(totals):
                    sums = dot.sums + (top + row) * dot.sums_pitch + column * 4
                    sums.store(
                        sums.load(F32, WIDTH).plus_product(total.value, scale.load(F32, WIDTH) if scaled else 1.0)
                    )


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


def _add_products(total: Variable, left: Value, right: Value) -> None:
    for pair in zip(left.split(LANES), right.split(LANES), strict=True):
        total.value = total.value.plus_product(*pair)
