"""The product for a few rows at a time: weights stream from memory, and are decoded in registers where they can be.

A task decodes its rows of x into scratch memory, then takes their dot products with CHUNK rows of w at a time.
Weights that are fused or strided are first decoded into the cache. The order of each sum depends on w alone.
"""

from typing import Any, NamedTuple

from fewbits._kernels.cpu.gemm.microkernels import NIBBLE_STEP, Dot, woven
from fewbits._kernels.cpu.gemm.routines import TILE_COLUMNS, run
from fewbits._kernels.cpu.gemm.tasks import Task
from fewbits._kernels.cpu.jit.codecs import is_finite
from fewbits._kernels.cpu.jit.launch import size_of
from fewbits._kernels.cpu.jit.memory import WIDTH, clear
from fewbits._kernels.cpu.jit.simd import F32, I64, Value, Variable, invoke, loop, only_if, provided, read

CHUNK = WIDTH


class Weight(NamedTuple):
    decode: Any
    scales: Any  # the routine for its scales and zero points, or 0
    shares_scales: int  # whether all the rows of a chunk have the same
    direct: int  # whether dot products read its data where it is
    data: int = 0  # its place among the call's arguments
    group_stride: int = 0  # in bytes
    row_stride: int = 0
    bits: int = 0
    # To prefetch the scales and zero points, which are taken to be laid out alike. It is only a hint.
    scale: int = 0  # its place among the call's arguments
    zero_point: int = 0
    scale_group_stride: int = 0
    scale_row_stride: int = 0
    line_stride: int = 0  # between the cache lines of a chunk's
    last_line: int = 0


class Stream(NamedTuple):
    depth: int
    slice: int  # the part of K for which x is decoded at once
    step: int  # of `dot`
    piece: int  # the elements along K for each column of scales
    period: int  # those in a block of both x and w, for integers
    x: Any
    x_scales: Any
    w: Any  # the fields of each `Weight`
    weights: int
    finish: Any
    dot: Any  # for `direct` weights
    decoded_dot: Any
    buffers: Any


class Buffer(NamedTuple):
    start: Any  # as an offset in scratch memory, or as an address
    pitch: Any
    size: Any


class Buffers(NamedTuple):
    x: Any
    x_scales: Any
    w: Any
    scales: Any
    zero_points: Any
    first_try: Any
    second_try: Any
    sums: Any  # each w has as many rows as x
    carried: Any


class _Slice:
    """Emits a task's work on one slice of K."""

    def __init__(self, task: Any, stream: Any, buffers: Buffers, k: Value) -> None:
        self.task, self.stream, self.buffers, self.k = task, stream, buffers, k
        self.depth = (stream.depth - k).min(stream.slice)
        self.pieces = k // stream.piece, (self.depth - 1) // stream.piece + 1

    def decode_x(self, exact: bool) -> None:
        task, (x, x_scales, *_) = self.task, self.buffers
        run(self.stream.x, task, (task.row, task.rows), (self.k, self.depth), x.start, x.pitch)
        self._arrange(x, task.rows, self.depth, 2 if exact else 4)
        if exact:
            run(self.stream.x_scales, task, (task.row, task.rows), self.pieces, x_scales.start, x_scales.pitch)

    def dot(self, w: Any, column: Value, count: Value, sums: Value, pitch: Value) -> Dot:
        """Decodes a chunk's scales, and describes its product with the data where it is."""
        task, buffers, scales = self.task, self.buffers, self.buffers.scales
        shared = w.shares_scales > 0
        with provided(w.scales > 0):
            gap = buffers.zero_points.start - scales.start
            run(w.scales, task, (column, shared.select(1, count)), self.pieces, scales.start, scales.pitch, gap)
        data = self._tensor(w.data) + task.group * w.group_stride + column * w.row_stride
        matrices = buffers.x.start, buffers.x.pitch, data + (self.k * w.bits >> 3), w.row_stride, sums, pitch
        parameters = scales.start, shared.select(0, scales.pitch), buffers.zero_points.start
        ahead = task.group * w.scale_group_stride + (column + CHUNK) * w.scale_row_stride
        lines = self._tensor(w.scale) + ahead, self._tensor(w.zero_point) + ahead, w.line_stride, w.last_line
        return Dot(task.rows, count, self.depth & -self.stream.step, *matrices, self.stream.piece, *parameters, *lines)

    def _tensor(self, place: Value) -> Value:
        return (self.task.arguments + place * 8).load(I64)

    def add_integers(self, w: Any, column: Value, count: Value, sums: Value, carried: Value) -> None:
        stream, buffers, direct = self.stream, self.buffers, w.direct > 0
        with only_if(~direct):
            run(w.decode, self.task, (column, count), (self.k, self.depth), buffers.w.start, buffers.w.pitch)
        dot, end = self.dot(w, column, count, sums, buffers.sums.pitch), self.k + self.depth
        dot = dot._replace(
            depth=self._whole(self.depth),
            w=direct.select(dot.w, buffers.w.start),
            w_pitch=direct.select(dot.w_pitch, buffers.w.pitch),
            x_scales=buffers.x_scales.start,
            x_scales_pitch=buffers.x_scales.pitch,
            carried=carried,
            closes=(end.equals(stream.depth) | (end % stream.period).equals(0)).cast("zext", I64),
        )
        invoke(stream.dot, dot)

    def add_floats(self, w: Any, column: Value, count: Value, sums: Value) -> None:
        """Sums that the direct way leaves infinite or NaN are taken again, from weights that are already scaled."""
        rows, first, second = self.task.rows, self.buffers.first_try, self.buffers.second_try
        done = (w.direct > 0).select(self.depth & -self.stream.step, self.depth.like(0))
        clear(first.start, rows * first.pitch)
        with provided(done > 0):
            invoke(self.stream.dot, self.dot(w, column, count, first.start, first.pitch))
        self._add_decoded(w, column, count, done, first)
        finite = Variable(is_finite(rows.constant(0, F32, CHUNK)))
        with loop(0, rows) as row:
            finite.value &= is_finite((first.start + row * first.pitch).load(F32, CHUNK))
        with only_if((done > 0) & ~finite.value.reduce(Value.__and__)):
            clear(second.start, rows * second.pitch)
            self._add_decoded(w, column, count, done.like(0), second)
            with loop(0, rows * first.pitch, first.pitch) as offset:
                tried, again = ((each.start + offset).load(F32, CHUNK) for each in (first, second))
                (first.start + offset).store(is_finite(tried).select(tried, again))
        with loop(0, rows) as row:
            at = sums + row * self.buffers.sums.pitch
            at.store(at.load(F32, CHUNK) + (first.start + row * first.pitch).load(F32, CHUNK))

    def _add_decoded(self, w: Any, column: Value, count: Value, start: Value, sums: Buffer) -> None:
        x, decoded = self.buffers.x, self.buffers.w
        with loop(start, self.depth, TILE_COLUMNS) as k:
            depth = (self.depth - k).min(TILE_COLUMNS)
            run(w.decode, self.task, (column, count), (self.k + k, depth), decoded.start, decoded.pitch)
            self._arrange(decoded, count, depth, 4)
            matrices = x.start + k * 4, x.pitch, decoded.start, decoded.pitch, sums.start, sums.pitch
            whole = self._whole(depth)
            invoke(self.stream.decoded_dot, Dot(self.task.rows, count, whole, *matrices, whole))

    def _whole(self, depth: Value) -> Value:
        return depth + self.stream.step - 1 & -self.stream.step

    def _arrange(self, buffer: Buffer, rows: Value, depth: Value, size: int) -> None:
        """Fills decoded rows up to whole steps with zeros, and puts them in the order in which 4-bit data is read."""
        with loop(0, rows) as row:
            start = buffer.start + row * buffer.pitch
            clear(start + depth * size, (self._whole(depth) - depth) * size)
            with provided(self.stream.step.equals(NIBBLE_STEP)), loop(start, start + depth * 4, 4 * NIBBLE_STEP) as at:
                at.store(woven(at.load(F32, NIBBLE_STEP)))


def multiply(exact: bool, address: Value) -> None:
    task = read(Task, address)
    stream = read(Stream, task.record)
    offsets = [read(Buffer, stream.buffers + i * size_of(Buffer)) for i in range(len(Buffers._fields))]
    buffers = Buffers(*[each._replace(start=task.scratch + each.start) for each in offsets])
    sums, carried, gap = buffers.sums, buffers.carried, buffers.sums.size // stream.weights
    clear(sums.start, sums.size + carried.size)
    with loop(0, stream.depth, stream.slice) as k:
        part = _Slice(task, stream, buffers, k)
        with provided((task.fresh > 0) | (stream.slice < stream.depth)):
            part.decode_x(exact)
        with loop(0, stream.weights) as weight, loop(0, task.columns, CHUNK) as column:
            chunk = read(Weight, stream.w + weight * size_of(Weight)), task.column + column
            count, to = (task.columns - column).min(CHUNK), sums.start + weight * gap + column * 4
            if exact:
                part.add_integers(*chunk, count, to, carried.start + weight * gap * 2 + column * 32)
            else:
                part.add_floats(*chunk, count, to)
    run(stream.finish, task, (task.row, task.rows), (task.column, task.columns), sums.start, sums.pitch, gap)
