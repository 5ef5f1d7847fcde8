"""The product for a few rows at a time: weights stream from memory, and are decoded in registers where they can be.

A task decodes its rows of x into scratch memory, then takes their dot products with CHUNK rows of w at a time.
Weights that are fused or strided are first decoded into the cache. The order of each sum depends on w alone.
"""

import math
from typing import Any, NamedTuple

from fewbits._kernels.cpu import gemm_dots
from fewbits._kernels.cpu.codecs import STORED, is_finite
from fewbits._kernels.cpu.gemm_dots import Dot
from fewbits._kernels.cpu.gemm_routines import TILE_COLUMNS, Routine, column_unit, decoding, element, run
from fewbits._kernels.cpu.gemm_tasks import Kernel, Task
from fewbits._kernels.cpu.launch import size_of
from fewbits._kernels.cpu.map_tiles import reach
from fewbits._kernels.cpu.native import deferred
from fewbits._kernels.cpu.runs import WIDTH, clear
from fewbits._kernels.cpu.vectors import F32, I8, I64, Value, Variable, invoke, loop, only_if, provided, read
from fewbits._kernels.problems import Gemm, Operand
from fewbits._program import PACKED, Node, constant, load, rebuild

CHUNK = WIDTH
SLICE = 1 << 15  # the most of K that is decoded at once. Sums of that many int8 products fit int32
TASK_ROWS, TASK_COLUMNS = 32, 256  # at most
TASK_WEIGHTS = 1 << 17
INPUT_BYTES = 1 << 18  # of decoded x, which should stay in the L2 cache


class Weight(NamedTuple):
    decode: Any
    scales: Any  # the routine for its scales and zero points, or 0
    shares_scales: int  # whether all the rows of a chunk have the same
    direct: int  # whether dot products read its data where it is
    data: int = 0  # its place among the call's arguments
    group_stride: int = 0  # in bytes
    row_stride: int = 0
    bits: int = 0


class Stream(NamedTuple):
    depth: int
    slice: int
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


def is_exact(problem: Gemm) -> bool:
    """Whether the product is of symmetric int8 on both sides."""
    return all(
        each.format is not None and each.format.element == "int8" and each.zero_point is None
        for each in (problem.x, *problem.w)
    ) and not _period(problem, problem.x, *problem.w) % WIDTH  # fmt: skip


def kernel(problem: Gemm, finish: Routine, rows: int) -> Kernel:
    exact, weights = is_exact(problem), len(problem.w)
    period = _period(problem, *problem.w, *([problem.x] if exact else []))
    steps = period % WIDTH == 0
    piece = SLICE if not steps else period if 0 < period <= SLICE else math.gcd(period, SLICE)
    length = piece if exact and period > SLICE else SLICE - SLICE % piece
    depth, unit = min(length, problem.depth + -problem.depth % WIDTH), math.gcd(length, TILE_COLUMNS)

    def decode(operand: Operand, storage: str) -> Routine:
        value = load(operand.data or 0, "int8") if exact else element(operand.value)
        return decoding(problem, [value], storage, unit)

    def weight(w: Operand) -> Weight:
        decoded = decode(w, "int8" if exact else "f32")
        direct = steps and w.data is not None and problem.access(w.data).strides[2] == 1
        direct = direct and not (exact and problem.depth % WIDTH)
        scales = _scales(problem, w, piece) if w.format and (direct or exact) else 0
        blocks = [access.blocks[1] for access in _parameters(problem, w)]
        shares = all(block % CHUNK == 0 or block >= problem.shape[2] for block in blocks)
        if not direct:
            return Weight(decoded, scales, shares, False)
        data = problem.access(w.data)
        bits = 4 if data.storage in PACKED else 8 * STORED[data.storage].size
        return Weight(decoded, scales, shares, True, w.data or 0, reach(data, 0).stride, reach(data, 1).stride, bits)

    x, w = decode(problem.x, "int16" if exact else "f32"), [weight(each) for each in problem.w]
    x_scales = _scales(problem, problem.x, piece) if exact else 0
    dot = decoded_dot = deferred(gemm_dots.integers) if exact else deferred(gemm_dots.floats, "f32", False, False)
    if not exact and any(each.direct for each in w):
        first = problem.w[0]
        storage = problem.access(first.data).storage
        dot = deferred(gemm_dots.floats, storage, first.format is not None, first.zero_point is not None)

    size, tallest = 2 if exact else 4, max(gemm_dots.COLUMNS)
    rows = min(rows + -rows % tallest, TASK_ROWS, max(INPUT_BYTES // (size * depth * tallest), 2) * tallest)
    columns = TASK_COLUMNS if depth < problem.depth else min(max(TASK_WEIGHTS // (weights * depth), 1), TASK_COLUMNS)
    columns += -columns % column_unit(problem)
    pieces = -(-depth // piece)
    shapes = Buffers(
        x=(rows, size * (depth + WIDTH)),
        x_scales=(rows * exact, 4 * pieces),
        w=(CHUNK, 4 * (min(depth, TILE_COLUMNS) + WIDTH)) if not exact else (CHUNK, depth + 64),
        scales=(CHUNK, 4 * pieces),
        zero_points=(CHUNK, 4 * pieces),
        first_try=(rows, 4 * CHUNK),
        second_try=(rows, 4 * CHUNK),
        sums=(weights * rows, 4 * columns),
        carried=(weights * rows * exact, 8 * columns),
    )
    buffers, scratch = [], 0
    for count, pitch in shapes:
        buffers += [scratch, pitch, count * pitch]
        scratch += count * pitch + -count * pitch % 64
    fields = tuple(field for each in w for field in each)
    sizes = problem.depth, length, piece, period or problem.depth
    stream = Stream(*sizes, x, x_scales, fields, weights, finish, dot, decoded_dot, tuple(buffers))
    routines = [x, x_scales, finish, *[routine for each in w for routine in (each.decode, each.scales)]]
    spare = max(routine.scratch for routine in routines if isinstance(routine, Routine))
    return Kernel(deferred(_task, exact), stream, rows, tallest, columns, scratch, spare)


def _parameters(problem: Gemm, operand: Operand) -> list[Any]:
    places = operand.scale, operand.zero_point, operand.global_scale
    return [problem.access(place) for place in places if place is not None]


def _period(problem: Gemm, *operands: Operand) -> int:
    """The greatest length along K that divides every block, or 0 if all are whole rows."""
    blocks = [access.blocks[2] for operand in operands for access in _parameters(problem, operand)]
    return math.gcd(*[block for block in blocks if block < problem.depth])


def _scales(problem: Gemm, operand: Operand, piece: int) -> Routine:
    """What a widened code of 1 stands for where the zero point is 0, and then any zero point."""
    known = {operand.data: 1, operand.zero_point: 0}

    def change(node: Node) -> Node:
        return constant(known[node.constant], node.type) if node.op == "load" and node.constant in known else node

    values = [rebuild(operand.value, change)[-1] * STORED[problem.access(operand.data).storage].gain]
    if operand.zero_point is not None:
        values.append(load(operand.zero_point, problem.access(operand.zero_point).storage).to("f32"))
    return decoding(problem, values, "f32", 1, piece)


class _Slice:
    """Emits a task's work on one slice of K."""

    def __init__(self, task: Any, stream: Any, buffers: Buffers, k: Value) -> None:
        self.task, self.stream, self.buffers, self.k = task, stream, buffers, k
        self.depth = (stream.depth - k).min(stream.slice)
        self.pieces = k // stream.piece, (self.depth - 1) // stream.piece + 1

    def decode_x(self, exact: bool) -> None:
        task, (x, x_scales, *_) = self.task, self.buffers
        run(self.stream.x, task, (task.row, task.rows), (self.k, self.depth), x.start, x.pitch)
        _pad(x, task.rows, self.depth, 2 if exact else 4)
        if exact:
            run(self.stream.x_scales, task, (task.row, task.rows), self.pieces, x_scales.start, x_scales.pitch)

    def dot(self, w: Any, column: Value, count: Value, sums: Value, pitch: Value) -> Dot:
        """Decodes a chunk's scales, and describes its product with the data where it is."""
        task, buffers, scales = self.task, self.buffers, self.buffers.scales
        shared = w.shares_scales > 0
        with provided(w.scales > 0):
            gap = buffers.zero_points.start - scales.start
            run(w.scales, task, (column, shared.select(1, count)), self.pieces, scales.start, scales.pitch, gap)
        data = (task.arguments + w.data * 8).load(I64) + task.group * w.group_stride + column * w.row_stride
        matrices = buffers.x.start, buffers.x.pitch, data + (self.k * w.bits >> 3), w.row_stride, sums, pitch
        parameters = scales.start, shared.select(0, scales.pitch), buffers.zero_points.start
        return Dot(task.rows, count, self.depth & -WIDTH, *matrices, self.stream.piece, *parameters)

    def add_integers(self, w: Any, column: Value, count: Value, sums: Value, carried: Value) -> None:
        stream, buffers, direct = self.stream, self.buffers, w.direct > 0
        with only_if(~direct):
            run(w.decode, self.task, (column, count), (self.k, self.depth), buffers.w.start, buffers.w.pitch)
        dot, end = self.dot(w, column, count, sums, buffers.sums.pitch), self.k + self.depth
        dot = dot._replace(
            depth=self.depth + (WIDTH - 1) & -WIDTH,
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
        done = (w.direct > 0).select(self.depth & -WIDTH, self.depth.like(0))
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
            _pad(decoded, count, depth, 4)
            matrices = x.start + k * 4, x.pitch, decoded.start, decoded.pitch, sums.start, sums.pitch
            whole = depth + (WIDTH - 1) & -WIDTH
            invoke(self.stream.decoded_dot, Dot(self.task.rows, count, whole, *matrices, whole))


def _pad(buffer: Buffer, rows: Value, depth: Value, size: int) -> None:
    """Makes the rows safe to read in whole steps."""
    with only_if(depth % WIDTH > 0), loop(0, rows) as row:
        (buffer.start + row * buffer.pitch + depth * size).store(row.constant(0, I8, WIDTH * size))


def _task(exact: bool, address: Value) -> None:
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
