"""The values of an elementwise program, as rows along one axis, for the kernels that reduce them.

A kernel `fetch`es part of some rows and gets the address of each, from which it may read whole steps. That lies in the
tensor itself if there is only one and its rows are contiguous. Otherwise the values are computed into a buffer.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from fewbits._ir import PACKED, Node, Program, flatten, load, rebuild, tensors_of
from fewbits._kernels.cpu.elementwise.memory import Along, row_of
from fewbits._kernels.cpu.elementwise.stages import BUFFERED, Level, Operand
from fewbits._kernels.cpu.elementwise.tiles import Reach, reach
from fewbits._kernels.cpu.jit import arithmetic
from fewbits._kernels.cpu.jit.codecs import STORED
from fewbits._kernels.cpu.jit.compile import deferred
from fewbits._kernels.cpu.jit.launch import size_of
from fewbits._kernels.cpu.jit.memory import WIDTH, Run, Step, packed, steps
from fewbits._kernels.cpu.jit.simd import F64, I8, I64, Value, Variable, as_long_as, invoke, loop, only_if, read, vector
from fewbits._kernels.problems import Access, Map

_NO_END = 1 << 62


class Reader(NamedTuple):
    """What a kernel makes of a row's codes. The program loads only those."""

    storage: str
    program: Program

    @property
    def size(self) -> int:
        return STORED[self.storage].size

    def __call__(self, row: Value, column: Value | int) -> Value:
        values = packed(row, STORED[self.storage]).load(Step(row.like(column)))
        return _evaluate(self.program, {0: values}, row)


class Rows(NamedTuple):
    """A row's number counts along its axes, of which the first moves fastest."""

    fetch: Any
    axes: int
    records: Any  # for each axis its size, and a `Reach` for each tensor
    across: Any  # along the rows, a `Reach` for each tensor
    slot: int = 0  # of a tensor that is used in place
    end: int = 0  # the bytes of that tensor
    length: int = 0  # of the vectors' axis
    pieces: int = 1  # a row is so many runs along that axis, which are counted by the first axes
    nibbles: int = -1  # the axis along which 4-bit data is packed


class Request(NamedTuple):
    source: int  # the address of `Rows`
    arguments: int
    row: int
    rows: int
    start: int  # a multiple of WIDTH
    stop: int
    table: int  # where to write the address of each row's first element
    buffer: int
    pitch: int  # from `buffer_pitch`


def buffer_pitch(reader: Reader, columns: int) -> int:
    """There is room for a step before the row, and for one after it."""
    return (columns + -columns % WIDTH + 2 * WIDTH) * reader.size


def fetch(request: Any) -> None:
    invoke(read(Rows, request.source).fetch, request)


def in_place(tensor: Access, slot: int, shape: Sequence[int], axes: list[int], across: int, reads: bool) -> Rows:
    """The rows of one tensor. Their `axes` are given with the slowest first."""
    records = tuple(field for axis in axes[::-1] for field in (shape[axis], *reach(tensor, axis)))
    end = tensor.layout.span * STORED[tensor.storage].size if reads else _NO_END
    return Rows(deferred(_point), len(axes), records, reach(tensor, across), slot, end)


def source(values: Map, axes: list[int], along: list[int]) -> tuple[Reader, Rows]:
    """Rows that are numbered by `axes`, and run along all of `along` in turn. Each list has its slowest first."""
    *outer, across = along
    shape, program = values.shape, values.program
    tensors: dict[int, Any] = {slot: values.tensors[slot] for slot in tensors_of(program)}
    modes = {slot: _mode(tensor, across, shape) for slot, tensor in tensors.items()}
    if list(modes.values()) == ["contiguous"] and not outer and not values.uses("number"):
        ((slot, tensor),) = tensors.items()
        if all(block == 1 or stride == 0 for block, stride in zip(tensor.blocks, tensor.strides, strict=True)):
            own = rebuild(program, lambda node: Node("load", node.type, (), 0) if node.op == "load" else node)
            return Reader(tensor.storage, flatten(own[-1:])), in_place(tensor, slot, shape, axes, across, True)

    def reaches(axis: int) -> list[int]:
        return [field for tensor in tensors.values() for field in reach(tensor, axis)]

    order, storage = (axes + outer)[::-1], BUFFERED[program[-1].type]
    operands = tuple((slot, tensor.storage, modes[slot]) for slot, tensor in tensors.items())
    rows = Rows(
        fetch=deferred(_compute, program, operands, len(values.tensors)),
        axes=len(order),
        records=tuple(field for axis in order for field in (shape[axis], *reaches(axis))),
        across=tuple(reaches(across)),
        length=shape[across],
        pieces=math.prod(shape[axis] for axis in outer),
        nibbles=order.index(len(shape) - 1) if len(shape) - 1 in order else -1,
    )
    return Reader(storage, flatten([load(0, storage)])), rows


def _mode(tensor: Access, axis: int, shape: Sequence[int]) -> str:
    block, stride = tensor.blocks[axis], tensor.strides[axis]
    if tensor.storage in PACKED:
        return "halves" if axis < len(shape) - 1 else "contiguous nibbles" if stride == 1 else "nibbles"
    if stride == 0:
        return "constant"
    if block > 1:
        return "blocked" if block % WIDTH else "shared"
    return "contiguous" if stride == 1 else "strided"


def _evaluate(program: Program, loaded: dict[int, Value], numbers: Value) -> Value:
    values: list[Value] = []
    for step in program:
        if step.op == "load":
            values.append(loaded[step.constant])
        elif step.op == "constant":
            values.append(arithmetic.constant(step, numbers).broadcast(WIDTH))
        elif step.op == "number":
            values.append((numbers + 8 * step.constant).load(F64).broadcast(WIDTH))
        else:
            values.append(arithmetic.evaluate(program, step, [values[arg] for arg in step.args]))
    return values[-1]


def _locate(rows: Any, number: Value, addresses: list[Value]) -> tuple[list[Value], Value]:
    """Where a run starts in each tensor, and its index along the axis of `nibbles`."""
    rest, totals, nibble = Variable(number), [Variable(each) for each in addresses], Variable(number)
    with loop(0, rows.axes) as axis:
        record = rows.records + axis * (8 + len(addresses) * size_of(Reach))
        index = rest.value % record.load(I64)
        rest.value //= record.load(I64)
        nibble.value = axis.equals(rows.nibbles).select(index, nibble.value)
        for place, total in enumerate(totals):
            block, stride = read(Reach, record + 8 + place * size_of(Reach))
            total.value += index // block * stride
    return [total.value for total in totals], nibble.value


def _point(address: Value) -> None:
    request = read(Request, address)
    rows = read(Rows, request.source)
    base, stride = (request.arguments + rows.slot * 8).load(I64), read(Reach, rows.across).stride
    size, pitch, count = rows.records.load(I64), read(Reach, rows.records + 8).stride, request.stop - request.start
    last = base + rows.end - (count + WIDTH - 1 & -WIDTH) * stride  # from which whole steps stay within the tensor
    done = Variable(address.like(0))
    with as_long_as(lambda: done.value < request.rows):
        first, number = done.value, request.row + done.value
        origin = _locate(rows, number, [base])[0][0] + request.start * stride
        done.value = request.rows.min(first + size - number % size)
        with loop(first, done.value, 4) as row:  # the table has room for three more
            offsets = Value(address.builder, vector(I64, 4)([I64(lane) for lane in range(4)])) * pitch
            (request.table + row * 8).store(offsets + (origin + (row - first) * pitch))
        with only_if(origin + (done.value - 1 - first) * pitch > last), loop(first, done.value) as row:
            at = origin + (row - first) * pitch
            with only_if(at > last):
                spare, byte = request.buffer + row * request.pitch, STORED["uint8"]
                for step in steps(0, count * stride, count > 0):
                    packed(spare, byte).store(Step(step.start), packed(at, byte).load(step))
                (request.table + row * 8).store(spare)


def _compute(program: Program, operands: tuple[tuple[int, str, str], ...], tensors: int, address: Value) -> None:
    request, codec = read(Request, address), STORED[BUFFERED[program[-1].type]]
    rows = read(Rows, request.source)
    bases = [(request.arguments + 8 * slot).load(I64) for slot, _, _ in operands]
    reaches = [read(Reach, rows.across + place * size_of(Reach)) for place in range(len(operands))]
    with loop(0, request.rows) as row:
        origin, position = request.buffer + row * request.pitch + WIDTH * codec.size, Variable(request.start)
        (request.table + row * 8).store(origin)
        with as_long_as(lambda: position.value < request.stop):
            column = position.value % rows.length
            addresses, nibble = _locate(rows, (request.row + row) * rows.pieces + position.value // rows.length, bases)
            # Only the first run may start in the middle of a step. The next overwrites what the last step spills.
            to = packed(origin + (position.value - request.start - column) * codec.size, codec)
            stop = rows.length.min(column + request.stop - position.value)
            position.value += stop - column
            for step in steps(column & -WIDTH, stop, stop > 0):
                loaded = {
                    slot: _load(storage, mode, at, across, nibble, step)
                    for (slot, storage, mode), at, across in zip(operands, addresses, reaches, strict=True)
                }
                to.store(Step(step.start), _evaluate(program, loaded, request.arguments + 8 * tensors))


def _load(storage: str, mode: str, address: Value, across: Any, nibble: Value, step: Step) -> Value:
    codec = STORED[storage]
    if mode in ("constant", "shared"):
        at = address if mode == "constant" else address + step.start // across.block * across.stride
        return codec.decode(at.load(codec.storage).broadcast(WIDTH))
    if step.length is None and mode == "strided":
        return codec.decode(Run(codec, address, across.stride).gathered(step.start))
    if step.length is None and mode == "contiguous":
        (packed(address, codec).at(step) + 2048).prefetch()
    elif step.length is None and mode != "contiguous nibbles":
        step = Step(step.start, address.like(WIDTH))
    if mode == "halves":
        pairs = Run(codec, address, across.stride).codes(step)
        return codec.decode(pairs >> ((nibble & 1) * 4).cast("trunc", I8) & 15)
    operand = Operand(storage, Level.ELEMENT, mode == "blocked")
    return codec.decode(row_of(operand, address, Along(across.block, across.stride, address.like(0))).codes(step))
