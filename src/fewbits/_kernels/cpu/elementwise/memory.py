"""Finding a tile, and its elements in each tensor."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from fewbits._ir import PACKED
from fewbits._kernels.cpu.elementwise.tiling import AxisStride, Cut, TensorKind
from fewbits._kernels.cpu.jit.codecs import STORED, Codec
from fewbits._kernels.cpu.jit.launch import size_of
from fewbits._kernels.cpu.jit.memory import WIDTH, Run, Step, lane_numbers
from fewbits._kernels.cpu.jit.simd import I8, I16, I32, Value, Variable, loop, read, stack, vector


class Along(NamedTuple):
    """Where a tile starts on one axis of a tensor."""

    block: Value
    stride: Value
    position: Value  # within a block


class Corner(NamedTuple):
    """Where a tile starts in a tensor."""

    address: Value
    across: Along
    down: Along


class Tile(NamedTuple):
    columns: Value
    rows: Value
    spans_rows: Value  # whether the next tile is below it, and not beside it
    corners: dict[int, Corner]

    def following(self, slot: int) -> Value:
        """Where the next tile most likely starts in a tensor."""
        address, across, down = self.corners[slot]
        return address + self.spans_rows.select(self.rows * down.stride, self.columns // across.block * across.stride)


def find_tile(number: Value, axes: Value, records: Value, tensors: int, addresses: dict[int, Value]) -> Tile:
    rest, totals = Variable(number), {slot: Variable(address) for slot, address in addresses.items()}
    pitch = size_of(Cut) + tensors * size_of(AxisStride)

    def enter(record: Value) -> tuple[Value, dict[int, Along]]:
        cut, alongs = read(Cut, record), {}
        index = rest.value % cut.tiles
        rest.value //= cut.tiles
        within = index % cut.pieces * cut.tile
        start = index // cut.pieces * cut.period + within
        for slot, total in totals.items():
            block, stride = read(AxisStride, record + size_of(Cut) + slot * size_of(AxisStride))
            total.value += start // block * stride
            alongs[slot] = Along(block, stride, start % block)
        return cut.tile.min(cut.period - within).min(cut.size - start), alongs

    (columns, across), (rows, down) = enter(records), enter(records + pitch)
    with loop(2, axes) as axis:
        enter(records + axis * pitch)
    corners = {slot: Corner(total.value, across[slot], down[slot]) for slot, total in totals.items()}
    return Tile(columns, rows, read(Cut, records).tiles.equals(1), corners)


class Cursor:
    """Follows an axis without dividing. No move may jump over a block's edge."""

    def __init__(self, address: Value, along: Along) -> None:
        self._address, self._left, self._along = Variable(address), Variable(along.block - along.position), along

    @property
    def address(self) -> Value:
        return self._address.value

    def advance(self, distance: Value | int) -> None:
        left = self._left.value - distance
        self._address.value += (left > 0).select(0, self._along.stride)
        self._left.value = (left > 0).select(left, self._along.block)


def packed_corner(tile: Tile, slot: int, size: int, buffer: Value, wanted: Value) -> Corner:
    """The corner of a contiguous copy of a tensor's tile if that is wanted, and otherwise the tensor's own."""
    address, across, down = tile.corners[slot]
    pitch = (tile.columns + WIDTH) * size  # more than enough where columns share a place
    return Corner(
        wanted.select(buffer, address),
        across._replace(stride=wanted.select(size, across.stride)),
        Along(wanted.select(1, down.block), wanted.select(pitch, down.stride), wanted.select(0, down.position)),
    )


class Cells(NamedTuple):
    """A tile's segments or its columns, numbered row by row."""

    rows: Value
    per_row: Value
    width: Value

    @contextmanager
    def each(self, corner: Corner) -> Iterator[tuple[Value, Value]]:
        """A loop over each cell's number and its address in a tensor."""
        down = Cursor(corner.address, corner.down)
        with loop(0, self.rows * self.per_row, self.per_row) as first:
            across = Cursor(down.address, corner.across)
            with loop(first, first + self.per_row) as cell:
                yield cell, across.address
                across.advance(self.width)
            down.advance(1)


class _Blocked(NamedTuple):
    """A row in which neighbours may share a place. It is reached one element at a time."""

    codec: Codec
    address: Value
    along: Along

    def codes(self, step: Step) -> Value:
        storage, staged = self.codec.storage, stack(self.address, WIDTH * self.codec.size)
        staged.store(staged.constant(0, storage, WIDTH))
        with self._each(step) as (lane, address):
            (staged + lane * self.codec.size).store(address.load(storage))
        return staged.load(storage, WIDTH)

    def store(self, step: Step, values: Value) -> None:
        staged = stack(self.address, WIDTH * self.codec.size)
        staged.store(self.codec.to_codes(values))
        with self._each(step) as (lane, address):
            address.store((staged + lane * self.codec.size).load(self.codec.storage))

    @contextmanager
    def _each(self, step: Step) -> Iterator[tuple[Value, Value]]:
        block, stride, position = self.along
        first = position + step.start
        cursor = Cursor(self.address + first // block * stride, Along(block, stride, first % block))
        with loop(0, first.like(step.span) if step.length is None else step.length) as lane:
            yield lane, cursor.address
            cursor.advance(1)


class _Shared(NamedTuple):
    """A dense row in which a few neighbours share each place, as do the elements of a short block."""

    row: _Blocked
    share: int

    def at(self, step: Step) -> Value:
        return self.row.address + step.start // self.share * self.row.codec.size

    def codes(self, step: Step) -> Value:
        if step.length is not None:
            return self.row.codes(step)
        return step.load(self.at(step), self.row.codec.storage, self.share)

    def store(self, step: Step, values: Value) -> None:
        if step.length is None:
            self.at(step).store(self.row.codec.to_codes(values).shuffle(range(0, step.span, self.share)))
        else:
            self.row.store(step, values)


class _Nibbles(NamedTuple):
    """A row of 4-bit codes. Only a partial step that loads may start in the middle of a byte."""

    codec: Codec
    address: Value
    along: Along

    def at(self, step: Step) -> Value:
        return self.address + (step.start >> 1) * (1 if step.length is None else self.along.stride)

    def codes(self, step: Step) -> Value:
        if step.length is None:
            pairs = self.at(step).load(I8, count := step.span // 2)
            order = [min(lane // 2, count - 1) + lane % 2 * count for lane in range(WIDTH)]
            return (pairs & 15).shuffle(order, pairs >> 4)
        pairs = _Blocked(*self).codes(step)
        odd = lane_numbers(pairs) + (self.along.position + step.start).cast("trunc", I32) & 1
        return odd.equals(0).select(pairs & 15, pairs >> 4)

    def store(self, step: Step, values: Value) -> None:
        wide = step.masked(self.codec.to_codes(values)).emit("bitcast", vector(I16, WIDTH // 2))
        pairs = (wide | wide >> 4).cast("trunc", I8)
        if step.length is None:
            self.at(step).store(pairs.shuffle(range(step.span // 2)))
            return
        staged = stack(self.address, WIDTH // 2)
        staged.store(pairs)
        with loop(0, step.length + 1 >> 1) as index:
            (self.at(step) + index * self.along.stride).store((staged + index).load(I8))


def row_of(kind: TensorKind, address: Value, across: Along) -> Any:
    """A tensor's part of one row of a tile, with `codes` and `store` as a `Run` has them."""
    codec = STORED[kind.storage]
    if kind.storage in PACKED:
        return _Nibbles(codec, address, across)
    if kind.share > 1:
        return _Shared(_Blocked(codec, address, across), kind.share)
    return _Blocked(codec, address, across) if kind.blocked else Run(codec, address, across.stride)
