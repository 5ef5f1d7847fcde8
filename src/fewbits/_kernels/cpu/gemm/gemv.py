"""The GEMV in float32, for a few rows of x: weights are read once, and dequantized in registers where they can be.

A task dequantizes its rows of x into scratch memory, then takes their dot products with its rows of w. Weights that are
fused, or dense along neither axis, are first dequantized into the cache, a few rows at a time. The order of each
sum depends on w alone.
"""

import math
from typing import Any, NamedTuple

from fewbits._ir import PACKED, as_node
from fewbits._kernels.cpu.elementwise.tiling import axis_stride
from fewbits._kernels.cpu.gemm import microkernels, scales, tasks
from fewbits._kernels.cpu.gemm.microkernels import NIBBLE_STEP, Dot, interleaved
from fewbits._kernels.cpu.gemm.scales import CHUNK
from fewbits._kernels.cpu.gemm.tasks import (
    STRIDED_ROWS,
    TILE_COLUMNS,
    Buffer,
    Kernel,
    Routine,
    Task,
    dequant_routine,
    run,
)
from fewbits._kernels.cpu.jit.codecs import is_finite
from fewbits._kernels.cpu.jit.compile import deferred
from fewbits._kernels.cpu.jit.launch import size_of
from fewbits._kernels.cpu.jit.memory import WIDTH, clear
from fewbits._kernels.cpu.jit.simd import F32, I64, Value, Variable, invoke, loop, only_if, provided, read
from fewbits._kernels.problems import Gemm, Operand

SLICE = 1 << 15  # the most of K that is dequantized at once
TASK_ROWS, TASK_COLUMNS = 32, 1024  # at most
TASK_WEIGHTS = 1 << 21  # with one tile of rows. With more they are read again, and so must stay in the L2 cache
CACHED_WEIGHTS = 1 << 17
INPUT_BYTES = 1 << 18  # of dequantized x, likewise


class Weight(NamedTuple):
    stage: Any  # the routine that writes it to scratch memory
    scales: Any  # its `Gatherer`, or 0
    direct: int  # whether the microkernel reads its data where it is
    data: int = 0  # its place among the call's arguments
    group_stride: int = 0  # in bytes
    row_stride: int = 0
    stride: int = 0  # along K
    shift: int = 0  # 1 where a byte has two elements


def in_place(problem: Gemm, w: Operand, stage: Any, gatherer: Any) -> Weight:
    assert w.data is not None
    data = problem.access(w.data)
    groups, rows, along = (axis_stride(data, axis).stride for axis in range(3))
    return Weight(stage, gatherer, True, w.data, groups, rows, along, data.storage in PACKED)


def is_transposed(problem: Gemm) -> bool:
    """Whether the weights are dense along the columns of the result, and those are whole chunks."""
    data = [None if each.data is None else problem.access(each.data) for each in problem.w]
    return problem.shape[2] % CHUNK == 0 and all(each and each.strides[1] == 1 != each.strides[2] for each in data)


def address_of(w: Any, task: Any, row: Value, k: Value) -> Value:
    """Of a `direct` weight's element."""
    data = (task.arguments + w.data * 8).load(I64)
    return data + task.group * w.group_stride + row * w.row_stride + (k >> w.shift) * w.stride


def task_size(problem: Gemm, rows: int, k_size: int, x_size: int) -> tuple[int, int]:
    """The most rows and columns, for elements of x that take `x_size` bytes in scratch memory."""
    tallest = max(microkernels.COLUMNS)
    rows = min(rows + -rows % tallest, TASK_ROWS, max(INPUT_BYTES // (x_size * k_size * tallest), 2) * tallest)
    weights = TASK_WEIGHTS if rows == tallest or k_size < problem.k else CACHED_WEIGHTS
    columns = min(max(weights // (len(problem.w) * k_size), 1), TASK_COLUMNS, problem.shape[2])
    return rows, columns + -columns % tasks.column_unit(problem)


class GemvParams(NamedTuple):
    k: int
    slice: int  # the part of K for which x is dequantized at once
    step: int  # of the microkernel
    piece: int
    transposed: int
    x: Any
    w: Any  # the fields of each `Weight`
    weights: int
    epilogue: Any
    microkernel: Any  # for `direct` weights
    fallback: Any  # the microkernel for weights that are dequantized into the cache
    buffers: Any


class Buffers(NamedTuple):
    x: Any
    w: Any
    scales: Any
    first_try: Any
    second_try: Any
    sums: Any  # each w has as many rows as x


def kernel(problem: Gemm, epilogue: Routine, rows: int) -> Kernel:
    """The row count has no part in how the sums are taken, so a row's bits do not depend on the others."""
    data, weights = [None if each.data is None else problem.access(each.data) for each in problem.w], len(problem.w)
    transposed = is_transposed(problem)
    step = NIBBLE_STEP if data[0] and data[0].storage in PACKED and not transposed else WIDTH
    piece = scales.piece_of(scales.period(problem, problem.w), step, SLICE)
    slice = SLICE - SLICE % piece
    unit, k_size = math.gcd(slice, TILE_COLUMNS), min(slice, problem.k + -problem.k % step)
    x, *stages = (dequant_routine(problem, as_node(each.value), "f32", unit) for each in (problem.x, *problem.w))
    w, fallback = [], deferred(microkernels.dot_float, "f32", False, False)
    microkernel = fallback
    for operand, own, stage in zip(problem.w, data, stages, strict=True):
        if own is None or not (transposed or own.strides[2] == 1):
            w.append(Weight(stage, 0, direct=False))
        else:
            w.append(
                in_place(problem, operand, stage, scales.gatherer(problem, operand, piece) if operand.format else 0)
            )
            microkernel = _direct_microkernel(problem, operand, piece, transposed)

    (rows, columns), padding = task_size(problem, rows, k_size, 4), step + WIDTH  # which keeps rows in other cache sets
    shapes = Buffers(
        x=(rows, 4 * (k_size + padding)),
        w=(STRIDED_ROWS, 4 * (min(k_size, TILE_COLUMNS) + padding)),
        scales=scales.shape(columns, k_size, piece, step),
        first_try=(rows, 4 * columns),
        second_try=(rows, 4 * CHUNK),
        sums=(weights * rows, 4 * columns),
    )
    buffers, scratch = tasks.lay_out(shapes)
    fields = tuple(field for each in w for field in each)
    params = GemvParams(
        problem.k, slice, step, piece, transposed, x, fields, weights, epilogue, microkernel, fallback, buffers
    )
    spare = max(routine.scratch for routine in (x, epilogue, *stages))
    return Kernel(deferred(_task), params, rows, max(microkernels.COLUMNS), columns, scratch, spare)


def _direct_microkernel(problem: Gemm, w: Operand, piece: int, transposed: bool) -> Any:
    storage, shifted = problem.access(w.data).storage, w.zero_point is not None
    if transposed:
        return deferred(microkernels.dot_transposed, storage, w.format is not None, shifted)
    if storage in PACKED:
        return deferred(microkernels.dot_4bit, storage, min(piece, NIBBLE_STEP), shifted)
    return deferred(microkernels.dot_float, storage, w.format is not None, shifted)


class _Slice:
    """Emits a task's work on one slice of K."""

    def __init__(self, task: Any, params: Any, buffers: Buffers, k: Value) -> None:
        self.task, self.params, self.buffers, self.k = task, params, buffers, k
        self.k_size = (params.k - k).min(params.slice)

    def dequantize_x(self) -> None:
        task, x = self.task, self.buffers.x
        run(self.params.x, task, (task.row, task.rows), (self.k, self.k_size), x.start, x.pitch)
        self._arrange(x, task.rows, self.k_size)

    def add_products(self, w: Any, sums: Value) -> None:
        task, params, (x, _, gathered, first, *_) = self.task, self.params, self.buffers
        done = (w.direct > 0).select(self.k_size & -params.step, self.k_size.like(0))
        clear(first.start, task.rows * first.pitch)
        with provided(done > 0):
            with provided(w.scales > 0):
                scales.gather(w.scales, task, (task.column, task.columns), (self.k, done), params.piece, gathered)
            data = address_of(w, task, task.column, self.k), (params.transposed > 0).select(w.stride, w.row_stride)
            matrices = x.start, x.pitch, *data, first.start, first.pitch
            parameters = params.piece, gathered.start, gathered.pitch, gathered.size >> 1
            invoke(params.microkernel, Dot(task.rows, task.columns, done, *matrices, *parameters))
        with loop(0, task.columns, STRIDED_ROWS) as column:
            chunk = w, task.column + column, (task.columns - column).min(STRIDED_ROWS)
            self._add_dequantized(*chunk, done, first._replace(start=first.start + column * 4))
        with loop(0, task.columns, CHUNK) as column:
            chunk = w, task.column + column, (task.columns - column).min(CHUNK)
            self._finish(*chunk, done, first._replace(start=first.start + column * 4), sums + column * 4)

    def _finish(self, w: Any, column: Value, count: Value, done: Value, first: Buffer, sums: Value) -> None:
        """Sums that are infinite or NaN are taken again, from weights that are already scaled."""
        rows, second = self.task.rows, self.buffers.second_try
        finite = Variable(is_finite(rows.constant(0, F32, CHUNK)))
        with loop(0, rows) as row:
            finite.value &= is_finite((first.start + row * first.pitch).load(F32, CHUNK))
        with only_if((done > 0) & ~finite.value.reduce(Value.__and__)):
            clear(second.start, rows * second.pitch)
            self._add_dequantized(w, column, count, done.like(0), second)
            with loop(0, rows) as row:
                tried, again = ((each.start + row * each.pitch).load(F32, CHUNK) for each in (first, second))
                (first.start + row * first.pitch).store(is_finite(tried).select(tried, again))
        with loop(0, rows) as row:
            at = sums + row * self.buffers.sums.pitch
            at.store(at.load(F32, CHUNK) + (first.start + row * first.pitch).load(F32, CHUNK))

    def _add_dequantized(self, w: Any, column: Value, count: Value, start: Value, sums: Buffer) -> None:
        x, staged = self.buffers.x, self.buffers.w
        with loop(start, self.k_size, TILE_COLUMNS) as k:
            k_size = (self.k_size - k).min(TILE_COLUMNS)
            run(w.stage, self.task, (column, count), (self.k + k, k_size), staged.start, staged.pitch)
            self._arrange(staged, count, k_size)
            matrices = x.start + k * 4, x.pitch, staged.start, staged.pitch, sums.start, sums.pitch
            whole = self._whole(k_size)
            invoke(self.params.fallback, Dot(self.task.rows, count, whole, *matrices, whole))

    def _whole(self, k_size: Value) -> Value:
        return k_size + self.params.step - 1 & -self.params.step

    def _arrange(self, buffer: Buffer, rows: Value, k_size: Value) -> None:
        """Pads dequantized rows to whole steps with zeros, and puts them in the order in which 4-bit data is read."""
        with loop(0, rows) as row:
            start = buffer.start + row * buffer.pitch
            clear(start + k_size * 4, (self._whole(k_size) - k_size) * 4)
            with provided(self.params.step.equals(NIBBLE_STEP)), loop(start, start + k_size * 4, 4 * NIBBLE_STEP) as at:
                at.store(interleaved(at.load(F32, NIBBLE_STEP)))


def _task(address: Value) -> None:
    task = read(Task, address)
    params = read(GemvParams, task.record)
    buffers = tasks.read_buffers(Buffers, params.buffers, task.scratch)
    sums, gap = buffers.sums, buffers.sums.size // params.weights
    with loop(0, params.weights) as weight:
        clear(sums.start + weight * gap, task.rows * sums.pitch)
    with loop(0, params.k, params.slice) as k:
        part = _Slice(task, params, buffers, k)
        with provided((task.fresh > 0) | (params.slice < params.k)):
            part.dequantize_x()
        with loop(0, params.weights) as weight:
            part.add_products(read(Weight, params.w + weight * size_of(Weight)), sums.start + weight * gap)
    run(params.epilogue, task, (task.row, task.rows), (task.column, task.columns), sums.start, sums.pitch, gap)
