"""The GEMV, for a few rows of x at a time: weights are read once, and dequantized in registers where they can be.

A task dequantizes its rows of x into scratch memory, then takes their dot products with CHUNK rows of w at a time.
Weights that are fused or strided are first dequantized into the cache. The order of each sum depends on w alone.
"""

import math
from typing import Any, NamedTuple

from fewbits._ir import PACKED, Node, as_node, constant, load, rebuild
from fewbits._kernels.cpu.elementwise.tiling import axis_stride
from fewbits._kernels.cpu.gemm import microkernels, tasks
from fewbits._kernels.cpu.gemm.microkernels import NIBBLE_STEP, Dot, interleaved
from fewbits._kernels.cpu.gemm.tasks import TILE_COLUMNS, Kernel, Routine, Task, dequant_routine, run
from fewbits._kernels.cpu.jit.codecs import STORED, is_finite
from fewbits._kernels.cpu.jit.compile import deferred
from fewbits._kernels.cpu.jit.launch import size_of
from fewbits._kernels.cpu.jit.memory import WIDTH, clear
from fewbits._kernels.cpu.jit.simd import F32, I64, Value, Variable, invoke, loop, only_if, provided, read
from fewbits._kernels.problems import Access, Gemm, Operand

SLICE = 1 << 15  # the most of K that is dequantized at once. Sums of so many int8 products fit int32
TASK_ROWS, TASK_COLUMNS = 32, 256  # at most
TASK_WEIGHTS = 1 << 17
INPUT_BYTES = 1 << 18  # of dequantized x, which should stay in the L2 cache
CHUNK = WIDTH


class Weight(NamedTuple):
    dequantize: Any
    scales: Any  # the routine for its scales and zero points, or 0
    shares_scales: int  # whether all the rows of a chunk have the same
    direct: int  # whether the microkernel reads its data where it is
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


class GemvParams(NamedTuple):
    k: int
    slice: int  # the part of K for which x is dequantized at once
    step: int  # of the microkernel
    piece: int  # the elements along K for each column of scales
    period: int  # those in a block of both x and w, for integers
    x: Any
    x_scales: Any
    w: Any  # the fields of each `Weight`
    weights: int
    epilogue: Any
    microkernel: Any  # for `direct` weights
    fallback: Any  # the microkernel for weights that are dequantized into the cache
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


class _Summation(NamedTuple):
    """How the sums are taken. The row count has no part in it, so a row's bits do not depend on the others."""

    exact: bool
    step: int
    piece: int
    period: int
    slice: int


def is_exact(problem: Gemm) -> bool:
    """Whether the GEMM is of symmetric int8 on both sides."""
    operands = problem.x, *problem.w
    return all(each.format and each.format.element == "int8" and each.zero_point is None for each in operands)


def kernel(problem: Gemm, epilogue: Routine, rows: int) -> Kernel:
    how, weights, tallest = _summation(problem), len(problem.w), max(microkernels.COLUMNS)
    x, w = _dequantizer(problem, how, problem.x, "int16"), [_weight(problem, how, each) for each in problem.w]
    x_scales = _scales(problem, problem.x, how.piece) if how.exact else 0
    fallback = deferred(microkernels.dot_int8) if how.exact else deferred(microkernels.dot_float, "f32", False, False)
    direct = [operand for operand, each in zip(problem.w, w, strict=True) if each.direct]
    microkernel = _direct_microkernel(problem, how, direct[0]) if direct and not how.exact else fallback

    k_size = min(how.slice, problem.k + -problem.k % how.step)
    size = 2 if how.exact else 4
    rows = min(rows + -rows % tallest, TASK_ROWS, max(INPUT_BYTES // (size * k_size * tallest), 2) * tallest)
    columns = TASK_COLUMNS if k_size < problem.k else min(max(TASK_WEIGHTS // (weights * k_size), 1), TASK_COLUMNS)
    columns += -columns % tasks.column_unit(problem)
    buffers, scratch = _buffers(how, rows, columns, k_size, weights)

    sizes = problem.k, how.slice, how.step, how.piece, how.period or problem.k
    fields = tuple(field for each in w for field in each)
    params = GemvParams(*sizes, x, x_scales, fields, weights, epilogue, microkernel, fallback, buffers)
    routines = [x, x_scales, epilogue, *[routine for each in w for routine in (each.dequantize, each.scales)]]
    spare = max(routine.scratch for routine in routines if isinstance(routine, Routine))
    return Kernel(deferred(_task, how.exact), params, rows, tallest, columns, scratch, spare)


def _summation(problem: Gemm) -> _Summation:
    exact, w = is_exact(problem), problem.w[0]
    scaled = [access for each in (*problem.w, *[problem.x] * exact) for access in _parameters(problem, each)]
    period = math.gcd(*[access.blocks[2] for access in scaled if access.blocks[2] < problem.k])  # 0 for whole rows
    assert period % WIDTH == 0, "a step must not span two blocks"
    step = NIBBLE_STEP if w.data is not None and problem.access(w.data).storage in PACKED else WIDTH
    piece = math.gcd(period, step) if period % step else period if 0 < period <= SLICE else math.gcd(period, SLICE)
    # An exact sum is carried from one slice to the next only where a slice is a single piece.
    return _Summation(exact, step, piece, period, piece if exact and period > SLICE else SLICE - SLICE % piece)


def _parameters(problem: Gemm, operand: Operand) -> list[Access]:
    places = operand.scale, operand.zero_point, operand.global_scale
    return [problem.access(place) for place in places if place is not None]


def _dequantizer(problem: Gemm, how: _Summation, operand: Operand, integer: str) -> Routine:
    """To float32, or for exact sums, the codes to the storage `integer`."""
    unit = math.gcd(how.slice, TILE_COLUMNS)
    if how.exact and operand.data is not None:
        return dequant_routine(problem, [load(operand.data, "int8")], integer, unit)
    return dequant_routine(problem, [as_node(operand.value)], "f32", unit)


def _weight(problem: Gemm, how: _Summation, w: Operand) -> Weight:
    dequantize = _dequantizer(problem, how, w, "int8")
    scales = _scales(problem, w, how.piece) if w.format else 0
    rows = [access.blocks[1] for access in _parameters(problem, w)]
    shares = all(block % CHUNK == 0 or block >= problem.shape[2] for block in rows)
    if w.data is None or (data := problem.access(w.data)).strides[2] != 1 or (how.exact and problem.k % WIDTH):
        return Weight(dequantize, scales if how.exact else 0, shares, direct=False)
    bits = 4 if data.storage in PACKED else 8 * STORED[data.storage].size
    strides = axis_stride(data, 0).stride, axis_stride(data, 1).stride
    return Weight(dequantize, scales, shares, True, w.data, *strides, bits, *_scale_lines(problem, w))


def _scale_lines(problem: Gemm, w: Operand) -> tuple[int, ...]:
    """The last fields of a `Weight`. Small blocks with zero points would otherwise wait for memory."""
    if w.scale is None or (scale := problem.access(w.scale)).blocks[1] > 1:
        return ()
    group, row, along = (axis_stride(scale, axis).stride for axis in range(3))
    stride, last = (along, along * ((problem.k - 1) // scale.blocks[2])) if row < along else (64, CHUNK * row)
    return w.scale, w.scale if w.zero_point is None else w.zero_point, group, row, stride, last


def _scales(problem: Gemm, operand: Operand, piece: int) -> Routine:
    """What a widened code of 1 stands for where the zero point is 0, and then any zero point."""
    known = {operand.data: 1, operand.zero_point: 0}

    def change(node: Node) -> Node:
        return constant(known[node.constant], node.type) if node.op == "load" and node.constant in known else node

    values = [rebuild(operand.value, change)[-1] * STORED[problem.access(operand.data).storage].gain]
    if operand.zero_point is not None:
        values.append(load(operand.zero_point, problem.access(operand.zero_point).storage).to("f32"))
    return dequant_routine(problem, values, "f32", 1, piece)


def _direct_microkernel(problem: Gemm, how: _Summation, w: Operand) -> Any:
    storage, shifted = problem.access(w.data).storage, w.zero_point is not None
    if storage in PACKED:
        return deferred(microkernels.dot_4bit, storage, min(how.piece, NIBBLE_STEP), shifted)
    return deferred(microkernels.dot_float, storage, w.format is not None, shifted)


def _buffers(how: _Summation, rows: int, columns: int, k_size: int, weights: int) -> tuple[tuple[int, ...], int]:
    """The fields of each `Buffer`, and the bytes of them all."""
    pieces, padding = -(-k_size // how.piece), how.step + WIDTH  # which also keeps rows out of each other's cache sets
    shapes = Buffers(
        x=(rows, (2 if how.exact else 4) * (k_size + padding)),
        x_scales=(rows * how.exact, 4 * pieces),
        w=(CHUNK, k_size + 64 if how.exact else 4 * (min(k_size, TILE_COLUMNS) + padding)),
        scales=(CHUNK, 4 * pieces),
        zero_points=(CHUNK, 4 * pieces),
        first_try=(rows, 4 * CHUNK),
        second_try=(rows, 4 * CHUNK),
        sums=(weights * rows, 4 * columns),
        carried=(weights * rows * how.exact, 8 * columns),
    )
    fields, scratch = [], 0
    for count, pitch in shapes:
        fields += [scratch, pitch, count * pitch]
        scratch += count * pitch + -count * pitch % 64
    return tuple(fields), scratch


class _Slice:
    """Emits a task's work on one slice of K."""

    def __init__(self, task: Any, params: Any, buffers: Buffers, k: Value) -> None:
        self.task, self.params, self.buffers, self.k = task, params, buffers, k
        self.k_size = (params.k - k).min(params.slice)
        self.pieces = k // params.piece, (self.k_size - 1) // params.piece + 1

    def dequantize_x(self, exact: bool) -> None:
        task, (x, x_scales, *_) = self.task, self.buffers
        run(self.params.x, task, (task.row, task.rows), (self.k, self.k_size), x.start, x.pitch)
        self._arrange(x, task.rows, self.k_size, 2 if exact else 4)
        if exact:
            run(self.params.x_scales, task, (task.row, task.rows), self.pieces, x_scales.start, x_scales.pitch)

    def describe(self, w: Any, column: Value, count: Value, sums: Value, pitch: Value) -> Dot:
        """Dequantizes a chunk's scales, and describes its product with the data where it is."""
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
        return Dot(task.rows, count, self.k_size & -self.params.step, *matrices, self.params.piece, *parameters, *lines)

    def _tensor(self, place: Value) -> Value:
        return (self.task.arguments + place * 8).load(I64)

    def add_integers(self, w: Any, column: Value, count: Value, sums: Value, carried: Value) -> None:
        params, buffers, direct = self.params, self.buffers, w.direct > 0
        with only_if(~direct):
            run(w.dequantize, self.task, (column, count), (self.k, self.k_size), buffers.w.start, buffers.w.pitch)
        dot, end = self.describe(w, column, count, sums, buffers.sums.pitch), self.k + self.k_size
        dot = dot._replace(
            k=self._whole(self.k_size),
            w=direct.select(dot.w, buffers.w.start),
            w_pitch=direct.select(dot.w_pitch, buffers.w.pitch),
            x_scales=buffers.x_scales.start,
            x_scales_pitch=buffers.x_scales.pitch,
            carried=carried,
            closes=(end.equals(params.k) | (end % params.period).equals(0)).cast("zext", I64),
        )
        invoke(params.microkernel, dot)

    def add_floats(self, w: Any, column: Value, count: Value, sums: Value) -> None:
        """Sums that the direct path leaves infinite or NaN are taken again, from weights that are already scaled."""
        rows, first, second = self.task.rows, self.buffers.first_try, self.buffers.second_try
        done = (w.direct > 0).select(self.k_size & -self.params.step, self.k_size.like(0))
        clear(first.start, rows * first.pitch)
        with provided(done > 0):
            invoke(self.params.microkernel, self.describe(w, column, count, first.start, first.pitch))
        self._add_dequantized(w, column, count, done, first)
        finite = Variable(is_finite(rows.constant(0, F32, CHUNK)))
        with loop(0, rows) as row:
            finite.value &= is_finite((first.start + row * first.pitch).load(F32, CHUNK))
        with only_if((done > 0) & ~finite.value.reduce(Value.__and__)):
            clear(second.start, rows * second.pitch)
            self._add_dequantized(w, column, count, done.like(0), second)
            with loop(0, rows * first.pitch, first.pitch) as offset:
                tried, again = ((each.start + offset).load(F32, CHUNK) for each in (first, second))
                (first.start + offset).store(is_finite(tried).select(tried, again))
        with loop(0, rows) as row:
            at = sums + row * self.buffers.sums.pitch
            at.store(at.load(F32, CHUNK) + (first.start + row * first.pitch).load(F32, CHUNK))

    def _add_dequantized(self, w: Any, column: Value, count: Value, start: Value, sums: Buffer) -> None:
        x, staged = self.buffers.x, self.buffers.w
        with loop(start, self.k_size, TILE_COLUMNS) as k:
            k_size = (self.k_size - k).min(TILE_COLUMNS)
            run(w.dequantize, self.task, (column, count), (self.k + k, k_size), staged.start, staged.pitch)
            self._arrange(staged, count, k_size, 4)
            matrices = x.start + k * 4, x.pitch, staged.start, staged.pitch, sums.start, sums.pitch
            whole = self._whole(k_size)
            invoke(self.params.fallback, Dot(self.task.rows, count, whole, *matrices, whole))

    def _whole(self, k_size: Value) -> Value:
        return k_size + self.params.step - 1 & -self.params.step

    def _arrange(self, buffer: Buffer, rows: Value, k_size: Value, size: int) -> None:
        """Pads dequantized rows to whole steps with zeros, and puts them in the order in which 4-bit data is read."""
        with loop(0, rows) as row:
            start = buffer.start + row * buffer.pitch
            clear(start + k_size * size, (self._whole(k_size) - k_size) * size)
            with provided(self.params.step.equals(NIBBLE_STEP)), loop(start, start + k_size * 4, 4 * NIBBLE_STEP) as at:
                at.store(interleaved(at.load(F32, NIBBLE_STEP)))


def _task(exact: bool, address: Value) -> None:
    task = read(Task, address)
    params = read(GemvParams, task.record)
    offsets = [read(Buffer, params.buffers + i * size_of(Buffer)) for i in range(len(Buffers._fields))]
    buffers = Buffers(*[each._replace(start=task.scratch + each.start) for each in offsets])
    sums, carried, gap = buffers.sums, buffers.carried, buffers.sums.size // params.weights
    clear(sums.start, sums.size + carried.size)
    with loop(0, params.k, params.slice) as k:
        part = _Slice(task, params, buffers, k)
        with provided((task.fresh > 0) | (params.slice < params.k)):
            part.dequantize_x(exact)
        with loop(0, params.weights) as weight, loop(0, task.columns, CHUNK) as column:
            chunk = read(Weight, params.w + weight * size_of(Weight)), task.column + column
            count, to = (task.columns - column).min(CHUNK), sums.start + weight * gap + column * 4
            if exact:
                part.add_integers(*chunk, count, to, carried.start + weight * gap * 2 + column * 32)
            else:
                part.add_floats(*chunk, count, to)
    run(params.epilogue, task, (task.row, task.rows), (task.column, task.columns), sums.start, sums.pitch, gap)
