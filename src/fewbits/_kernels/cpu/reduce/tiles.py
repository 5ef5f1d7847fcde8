"""How `reduce` and `softmax` are cut into tiles, and how a tile gets the values of an elementwise program, as rows.

Vectors run along the last axis, which is the nearest to contiguous, unless it is very short. If that axis is kept, a
kernel goes down the columns. No result depends on how many rows or columns share a tile.

A kernel fetches part of some rows and gets the address of each, from which it may read whole steps. That lies in the
tensor itself if there is only one and its rows are contiguous. Otherwise the values are computed into a buffer.
"""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from fewbits._ir import PACKED, Node, Program, flatten, load, rebuild, tensors_of
from fewbits._kernels.cpu.elementwise.memory import Along, row_of
from fewbits._kernels.cpu.elementwise.tiling import BUFFERED, AxisStride, Level, TensorKind, axis_stride
from fewbits._kernels.cpu.jit import arithmetic
from fewbits._kernels.cpu.jit.codecs import STORED
from fewbits._kernels.cpu.jit.compile import deferred
from fewbits._kernels.cpu.jit.launch import JOB_SIZE, Job, claims, count, size_of
from fewbits._kernels.cpu.jit.memory import SQUARE, WIDTH, Run, Step, packed, steps
from fewbits._kernels.cpu.jit.simd import I8, I64, Value, Variable, as_long_as, invoke, loop, only_if, read, vector
from fewbits._kernels.problems import Access, Map

TILE_ELEMENTS, TILE_ROWS = 4096, 256
LEAST_COLUMNS, MOST_COLUMNS = 256, 2048
TASK_ELEMENTS = 1 << 15
FEW = 16  # rows. So many are always fetched at once
_TABLE = 8 * TILE_ROWS + 64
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
    records: Any  # for each axis its size, and an `AxisStride` for each tensor
    across: Any  # along the rows, an `AxisStride` for each tensor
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
    pitch: int  # from `_buffer_pitch`


class Sweep(NamedTuple):
    """Each of `lines` is `depth` rows of `length`. Where vectors run along the reduced axis the depth is 1."""

    lines: int
    depth: int
    length: int
    tile_rows: int  # that are fetched at once
    tile_columns: int
    tiles: int = 0
    tiles_per_task: int = 1
    chunk: int = 0  # the most of the reduced axes that one tile covers
    chunks: int = 1
    chunk_stride: int = 0  # the bytes between the results of chunks
    source: Any = 0
    target: Any = 0
    pitch: int = 0
    scratch: int = 0  # two tables, the source's buffer, and the kernel's own memory


class Axes(NamedTuple):
    values: Map
    kept: list[int]  # without that of the vectors
    reduced: list[int]
    across: int

    @property
    def is_along(self) -> bool:
        return self.across in self.reduced

    def count(self, axes: list[int]) -> int:
        return math.prod(self.values.shape[axis] for axis in axes)

    def target(self, slot: int, axes: list[int]) -> Rows:
        tensor: Any = self.values.tensors[slot]
        return _in_place(tensor, slot, self.values.shape, axes or self.reduced, self.across, False)


def find_axes(values: Map, reduced: tuple[bool, ...], ordered: bool) -> Axes:
    """If `ordered`, vectors run along the reduced axes whatever the layout, so that sums have one order."""
    axes = range(len(reduced))
    gone = [axis for axis in axes if reduced[axis]]
    across, shape = gone[-1] if ordered else axes[-1], values.shape
    longest = max((axis for axis in axes if not reduced[axis]), key=shape.__getitem__)
    line = math.prod(shape[axis] for axis in {*gone, across})
    if not ordered and shape[across] < WIDTH and line <= 2 * FEW < shape[longest]:
        across = longest  # gathering whole steps costs less than starting on so many short rows
    return Axes(values, [axis for axis in axes if not reduced[axis] and axis != across], gone, across)


def cut(axes: Axes, chunk: int, splits: bool) -> tuple[Reader, Sweep]:
    """A tile takes a `chunk` of the reduced axes at a time. If it `splits` them it takes only one."""
    lines, size = axes.count(axes.kept), axes.count(axes.reduced)
    chunks = -(-size // chunk) if splits else 1
    if axes.is_along:
        reader, source = _source(axes.values, axes.kept, axes.reduced)
        depth, length, columns = 1, size, min(size, chunk)
        height = min(max(TILE_ELEMENTS // columns, 1), TILE_ROWS, lines)
        tiles = -(-lines // height) * chunks
    else:
        reader, source = _source(axes.values, axes.kept + axes.reduced, [axes.across])
        depth, length = size, axes.values.shape[axes.across]
        wanted = min(-(-(os.cpu_count() or 1) // (lines * chunks)), length // LEAST_COLUMNS)
        columns = -(-length // max(wanted, -(-length // MOST_COLUMNS)))
        columns += -columns % WIDTH
        height = min(max(TILE_ELEMENTS // columns & -SQUARE, SQUARE), TILE_ROWS)
        height = depth if depth <= FEW else height
        tiles = lines * -(-length // columns) * chunks
    per_task, pitch = max(TASK_ELEMENTS * tiles // (lines * depth * length), 1), _buffer_pitch(reader, columns)
    sweep = Sweep(lines, depth, length, height, columns, tiles, per_task, chunk, chunks, source=source, pitch=pitch)
    return reader, sweep


def scratch_for(sweep: Sweep, own: int) -> int:
    size = 2 * _TABLE + sweep.tile_rows * sweep.pitch + 64 + own
    return size + -size % 64


class Worker:
    """A thread's view of a sweep."""

    def __init__(self, job: Value) -> None:
        self._job, self._number = job, count("joined", job)
        self.sweep = sweep = read(Sweep, read(Job, job).layout)
        self._sources = read(Job, job).scratch + self._number * sweep.scratch
        self._targets, self._buffer = self._sources + _TABLE, self._sources + 2 * _TABLE
        self.memory = self._buffer + sweep.tile_rows * sweep.pitch + 63 & -64

    @contextmanager
    def tiles_along(self) -> Iterator[tuple[Value, Value, Value]]:
        """A loop over tiles, with each one's chunk, its first row and how many it has."""
        sweep = self.sweep
        with claims(self._job, self._number, sweep.tiles, sweep.tiles_per_task) as number:
            first = number // sweep.chunks * sweep.tile_rows
            yield number % sweep.chunks, first, (sweep.lines - first).min(sweep.tile_rows)

    @contextmanager
    def tiles_down(self) -> Iterator[tuple[Value, Value, Value, Value]]:
        """A loop over tiles, with each one's chunk, its line, its first column and how many it has."""
        sweep = self.sweep
        with claims(self._job, self._number, sweep.tiles, sweep.tiles_per_task) as number:
            first, rest = number // sweep.lines // sweep.chunks * sweep.tile_columns, number // sweep.lines
            yield rest % sweep.chunks, number % sweep.lines, first, (sweep.length - first).min(sweep.tile_columns)

    def bands(
        self, rows: Value, columns: Value, size: int, heights: tuple[int, ...]
    ) -> Iterator[tuple[list[Value], Value]]:
        """Loops over steps of several fetched rows. It emits the body of the `for` that it drives for each height."""
        done = rows.like(0)
        for height in heights:
            with loop(done, rows & -height, height) as row:
                sources = [self.source(row + line) for line in range(height)]
                ahead = (sources[1 % height] - sources[0]) * (2 * SQUARE)
                with loop(0, columns, WIDTH) as column:
                    for source in sources if height == SQUARE else ():
                        (source + column * size + ahead).prefetch()
                    yield sources, column
            done = rows & -height

    def fetch_sources(self, row: Value, count: Value | int, start: Value | int, columns: Value) -> None:
        self._fetch(self.sweep.source, self._sources, row, count, start, columns)

    def fetch_targets(self, row: Value, count: Value | int, start: Value | int) -> None:
        self._fetch(self.sweep.target, self._targets, row, count, start, row.like(0))

    def source(self, row: Value | int) -> Value:
        return (self._sources + row * 8).load(I64)

    def target(self, row: Value | int) -> Value:
        return (self._targets + row * 8).load(I64)

    @property
    def target_stride(self) -> Value:
        return (read(Rows, self.sweep.target).across + 8).load(I64)

    def _fetch(self, source: Any, table: Any, row: Any, count: Any, start: Any, columns: Any) -> None:
        arguments: Any = self._job + JOB_SIZE, row, count, start, columns + start, table, self._buffer
        invoke(read(Rows, source).fetch, Request._make([source, *arguments, self.sweep.pitch]))


def _buffer_pitch(reader: Reader, columns: int) -> int:
    """There is room for a step before the row, and for one after it."""
    return (columns + -columns % WIDTH + 2 * WIDTH) * reader.size


def _in_place(tensor: Access, slot: int, shape: Sequence[int], axes: list[int], across: int, reads: bool) -> Rows:
    """The rows of one tensor. Their `axes` are given with the slowest first."""
    records = tuple(field for axis in axes[::-1] for field in (shape[axis], *axis_stride(tensor, axis)))
    end = tensor.layout.span * STORED[tensor.storage].size if reads else _NO_END
    return Rows(deferred(_point), len(axes), records, axis_stride(tensor, across), slot, end)


def _source(values: Map, axes: list[int], along: list[int]) -> tuple[Reader, Rows]:
    """Rows that are numbered by `axes`, and run along all of `along` in turn. Each list has its slowest first."""
    *outer, across = along
    shape, program = values.shape, values.program
    tensors: dict[int, Any] = {slot: values.tensors[slot] for slot in tensors_of(program)}
    modes = {slot: _mode(tensor, across, shape) for slot, tensor in tensors.items()}
    if list(modes.values()) == ["contiguous"] and not outer and not values.uses("number"):
        ((slot, tensor),) = tensors.items()
        if all(block == 1 or stride == 0 for block, stride in zip(tensor.blocks, tensor.strides, strict=True)):
            own = rebuild(program, lambda node: Node("load", node.type, (), 0) if node.op == "load" else node)
            return Reader(tensor.storage, flatten(own[-1:])), _in_place(tensor, slot, shape, axes, across, True)

    def axis_strides(axis: int) -> list[int]:
        return [field for tensor in tensors.values() for field in axis_stride(tensor, axis)]

    order, storage = (axes + outer)[::-1], BUFFERED[program[-1].type]
    operands = tuple((slot, tensor.storage, modes[slot]) for slot, tensor in tensors.items())
    rows = Rows(
        fetch=deferred(_compute, program, operands, len(values.tensors)),
        axes=len(order),
        records=tuple(field for axis in order for field in (shape[axis], *axis_strides(axis))),
        across=tuple(axis_strides(across)),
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
            values.append((numbers + 8 * step.constant).load_number().broadcast(WIDTH))
        else:
            values.append(arithmetic.evaluate(program, step, [values[arg] for arg in step.args]))
    return values[-1]


def _locate(rows: Any, number: Value, addresses: list[Value]) -> tuple[list[Value], Value]:
    """Where a run starts in each tensor, and its index along the axis of `nibbles`."""
    rest, totals, nibble = Variable(number), [Variable(each) for each in addresses], Variable(number)
    with loop(0, rows.axes) as axis:
        record = rows.records + axis * (8 + len(addresses) * size_of(AxisStride))
        index = rest.value % record.load(I64)
        rest.value //= record.load(I64)
        nibble.value = axis.equals(rows.nibbles).select(index, nibble.value)
        for place, total in enumerate(totals):
            block, stride = read(AxisStride, record + 8 + place * size_of(AxisStride))
            total.value += index // block * stride
    return [total.value for total in totals], nibble.value


def _point(address: Value) -> None:
    request = read(Request, address)
    rows = read(Rows, request.source)
    base, stride = (request.arguments + rows.slot * 8).load(I64), read(AxisStride, rows.across).stride
    size, pitch, count = rows.records.load(I64), read(AxisStride, rows.records + 8).stride, request.stop - request.start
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
    axis_strides = [read(AxisStride, rows.across + place * size_of(AxisStride)) for place in range(len(operands))]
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
                    for (slot, storage, mode), at, across in zip(operands, addresses, axis_strides, strict=True)
                }
                to.store(Step(step.start), _evaluate(program, loaded, request.arguments + 8 * tensors))


def _load(storage: str, mode: str, address: Value, across: Any, nibble: Value, step: Step) -> Value:
    codec = STORED[storage]
    if mode in ("constant", "shared"):
        at = address if mode == "constant" else address + step.start // across.block * across.stride
        return codec.to_values(at.load(codec.storage).broadcast(WIDTH))
    if step.length is None and mode == "strided":
        return codec.to_values(Run(codec, address, across.stride).gathered(step.start))
    if step.length is None and mode == "contiguous":
        (packed(address, codec).at(step) + 2048).prefetch()
    elif step.length is None and mode != "contiguous nibbles":
        step = Step(step.start, address.like(WIDTH))
    if mode == "halves":
        pairs = Run(codec, address, across.stride).codes(step)
        return codec.to_values(pairs >> ((nibble & 1) * 4).cast("trunc", I8) & 15)
    kind = TensorKind(storage, Level.ELEMENT, mode == "blocked")
    return codec.to_values(row_of(kind, address, Along(across.block, across.stride, address.like(0))).codes(step))
