"""Evenly spaced elements in memory, read and written a vector at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from fewbits._kernels.cpu.jit.codecs import FLOAT32, Codec
from fewbits._kernels.cpu.jit.simd import I32, Value, Variable, loop, only_if, provided, stack, vector, when

WIDTH = 16  # elements in a step
SQUARE = 8  # the side of what `transpose` moves at once


class Step(NamedTuple):
    """Up to WIDTH elements, from `start` on. Without a length they are `span`, and contiguous in every run."""

    start: Value
    length: Value | None = None
    span: int = WIDTH

    def load(self, address: Value, element: Any, share: int = 1) -> Value:
        """Of a step without a length, in which `share` lanes have each element. Lanes past the span repeat the last."""
        values = address.load(element, self.span // share)
        return values.shuffle([min(lane, self.span - 1) // share for lane in range(WIDTH)])

    def masked(self, values: Value, filling: Value | float = 0) -> Value:
        """With `filling` in the lanes past the length."""
        if self.length is None and self.span == WIDTH:
            return values
        length = self.span if self.length is None else self.length.cast("trunc", I32)
        return (lane_numbers(values) >= length).select(filling, values)


def lane_numbers(beside: Value) -> Value:
    return Value(beside.builder, vector(I32, WIDTH)([I32(lane) for lane in range(WIDTH)]))


class Run(NamedTuple):
    """No byte beyond its elements is touched, so a run may end where its page does."""

    codec: Codec
    address: Value
    stride: Value  # in bytes

    @property
    def contiguous(self) -> Value:
        return self.stride.equals(self.codec.size)

    def at(self, step: Step) -> Value:
        return self.address + step.start * (self.codec.size if step.length is None else self.stride)

    def codes(self, step: Step) -> Value:
        """Lanes past the step's length, if it has one, are zero."""
        storage, address = self.codec.storage, self.at(step)
        if step.length is None:
            return step.load(address, storage)
        codes = Variable(address.constant(0, storage, WIDTH))
        with when(self.contiguous & step.length.equals(WIDTH)) as (whole, scattered):
            with whole:
                codes.value = address.load(storage, WIDTH)
            with scattered:
                staged = stack(address, WIDTH * self.codec.size)
                staged.store(codes.value)
                self._replace(address=address).copy_to(packed(staged, self.codec), step.length)
                codes.value = staged.load(storage, WIDTH)
        return codes.value

    def gathered(self, start: Value) -> Value:
        """The codes of a whole step, whatever the stride."""
        codes, address = start.constant(0, self.codec.storage, WIDTH), self.address + start * self.stride
        for lane in range(WIDTH):
            codes = codes.emit("insert_element", address.load(self.codec.storage).ir, I32(lane))
            address += self.stride
        return codes

    def load(self, step: Step) -> Value:
        return self.codec.to_values(self.codes(step))

    def store(self, step: Step, values: Value) -> None:
        codes, address = self.codec.to_codes(values), self.at(step)
        if step.length is None:
            address.store(codes.shuffle(range(step.span)))
            return
        with when(self.contiguous & step.length.equals(WIDTH)) as (whole, scattered):
            with whole:
                address.store(codes)
            with scattered:
                staged = stack(address, WIDTH * self.codec.size)
                staged.store(codes)
                packed(staged, self.codec).copy_to(self._replace(address=address), step.length)

    def copy_to(self, to: "Run", count: Value) -> None:
        with loop(0, count) as index:
            (to.address + index * to.stride).store((self.address + index * self.stride).load(self.codec.storage))


def packed(address: Value, codec: Codec = FLOAT32) -> Run:
    return Run(codec, address, address.like(codec.size))


def _exchanged(lines: list[Value], line: int, bit: int) -> Value:
    """A line of a square, once one bit of the lines' numbers is exchanged with the same bit of the lanes'."""
    low = [lane + SQUARE - bit if lane & bit else lane for lane in range(SQUARE)]
    return lines[line & ~bit].shuffle([lane + (line & bit) for lane in low], lines[line | bit])


def pairwise(values: list[Value], combine: Callable[[Value, Value], Value]) -> Value:
    half = len(values) // 2
    return combine(pairwise(values[:half], combine), pairwise(values[half:], combine)) if half else values[0]


def totals_of(vectors: list[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """SQUARE lanes, of which each of the first is what `reduce` makes of one of the vectors."""
    lines = [each if each.lanes == SQUARE else combine(*each.split(SQUARE)) for each in vectors]
    lines += lines[-1:] * (SQUARE - len(lines))
    for bit in (4, 2, 1):
        lines = [combine(_exchanged(lines, line, bit), _exchanged(lines, line | bit, bit)) for line in range(bit)]
    return lines[0]


def transpose(codec: Codec, source: tuple[Value, Any], to: tuple[Value, Any], rows: Value, columns: Value) -> None:
    """Each side is an address and the bytes between its rows. The rows and columns are rounded up to whole squares."""
    with loop(0, rows, SQUARE) as row, loop(0, columns, SQUARE) as column:
        start, target = source[0] + row * source[1] + column * codec.size, to[0] + column * to[1] + row * codec.size
        transpose_square(codec, (start, source[1]), (target, to[1]), SQUARE)


def square_side(size: int) -> int:
    """That which is transposed fastest, for elements of this size."""
    return max(SQUARE, 16 // size)


def transpose_square(codec: Codec, source: Sequence[Any], to: Sequence[Any], side: int) -> None:
    lines = [(source[0] + source[1] * line).load(codec.storage, side) for line in range(side)]
    if side * codec.size > 16:
        for bit in (4, 2, 1):
            lines = [_exchanged(lines, line, bit) for line in range(side)]
    else:  # interleaving is one instruction within 16 bytes
        halves = [[first + lane // 2 + lane % 2 * side for lane in range(side)] for first in (0, side // 2)]
        for _ in range(side.bit_length() - 1):
            lines = [lines[i].shuffle(half, lines[i + side // 2]) for i in range(side // 2) for half in halves]
    for line, values in enumerate(lines):
        (to[0] + to[1] * line).store(values)


def clear(address: Value, size: Value) -> None:
    """Zeroes `size` bytes of scratch memory, rounded up to a step of float32."""
    with loop(0, size, 4 * WIDTH) as offset:
        (address + offset).store(address.constant(0, I32, WIDTH))


def partial_steps(start: Value, stop: Value, span: int = WIDTH) -> Iterator[Step]:
    """Emits the body of the `for` that it drives as a loop over steps that suit any run."""
    with loop(start, stop, span) as index:
        yield Step(index, (stop - index).min(span))


def steps(start: Value | int, stop: Value, fast: Value, span: int = WIDTH, tail: int = 0) -> Iterator[Step]:
    """Emits the body of the `for` that it drives twice: for whole steps if `fast` holds, and for the rest.

    `fast` must imply that every run which the body touches is contiguous. A rest of `tail` is emitted apart, and fast.
    """
    middle = fast.select((stop - start) // span * span + start, stop.like(start))
    with loop(start, middle, span) as index:
        yield Step(index, span=span)
    if tail:
        with provided(is_tail := fast & (stop - middle).equals(tail)):
            yield Step(middle, span=tail)
        middle = is_tail.select(stop, middle)
    with only_if(middle < stop):  # being rare, it leaves the registers to the first loop
        yield from partial_steps(middle, stop, span)
