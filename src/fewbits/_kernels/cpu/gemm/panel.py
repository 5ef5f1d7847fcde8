"""The panel GEMM, for many rows: a microkernel takes outer products of small dequantized panels.

A task is a block of the result. For each slice of K it dequantizes its rows of x into panels of ROWS, transposed,
which stay in the L2 cache. It then dequantizes COLUMNS rows of w at a time into the L1 cache and passes every
panel over them. Lanes run along the rows of x, so the weights, the larger operand, are never transposed.
The order of each sum depends on K alone.
"""

from typing import Any, NamedTuple

from fewbits._ir import as_node
from fewbits._kernels.cpu.gemm.tasks import Kernel, Routine, Task, dequant_routine, epilogue_routine, run
from fewbits._kernels.cpu.jit.codecs import FLOAT32
from fewbits._kernels.cpu.jit.compile import deferred
from fewbits._kernels.cpu.jit.host import LANES
from fewbits._kernels.cpu.jit.memory import SQUARE, clear, transpose
from fewbits._kernels.cpu.jit.simd import F32, I32, I64, Value, Variable, loop, only_if, read
from fewbits._kernels.problems import K_GROUP_UNIT, Gemm

ROWS, COLUMNS = 2 * LANES, 6  # twelve accumulators, two vectors of x and a weight: fifteen registers
SLICE = 512
TASK_ROWS, TASK_COLUMNS = 128, 1024  # at most. A pair of weights share the columns
TRANSPOSED_COLUMNS = 48  # of a transposed w that are dequantized at once: whole squares, and whole tiles
_UNROLL = 4

_LINE = 4 * ROWS  # the bytes of one K of a panel, or of one column of its sums
_PITCH = 4 * max(SLICE, TASK_COLUMNS) + 64  # the extra cache line keeps rows out of each other's cache sets


class PanelParams(NamedTuple):
    """A thread's scratch memory holds dequantized rows, the panels of x, and their sums with each w."""

    k: int
    x: Any
    w: Any
    weights: int
    epilogue: Any
    panels: int  # at most
    panel_size: int  # bytes
    sums_size: int  # bytes, for one w
    gap: int  # bytes between a pair's products in a dequantized row
    chunk: int  # the rows of w that are dequantized at once
    # With groups along K:
    ends: int = 0  # their place among the call's arguments
    ends_stride: int = 0  # in bytes
    for_empty: Any = 0  # in place of `epilogue`


def kernel(problem: Gemm, epilogue: Routine) -> Kernel:
    (_, rows, columns), weights = problem.shape, len(problem.w)
    groups = problem.groups if problem.groups and problem.groups.along_k else None
    unit = K_GROUP_UNIT if groups else SLICE
    x, *w = (dequant_routine(problem, as_node(operand.value), "f32", unit) for operand in (problem.x, *problem.w))
    panels, width = -(-min(rows, TASK_ROWS) // ROWS), TASK_COLUMNS // weights
    panel_size, sums_size = (min(problem.k, SLICE) + SQUARE) * _LINE, (min(columns, width) + SQUARE + 1) * _LINE
    chunk = TRANSPOSED_COLUMNS if any(any(each.copiers) for each in w) else COLUMNS
    params = PanelParams(problem.k, x, tuple(w), weights, epilogue, panels, panel_size, sums_size, 4 * width, chunk)
    scratch = max(ROWS, chunk) * _PITCH + panels * (panel_size + weights * sums_size)
    spare = max(routine.scratch for routine in (x, *w, epilogue))
    if groups:
        stride, for_empty = 4 * problem.access(groups.tensor).strides[0], epilogue_routine(problem, problem.rest)
        params = params._replace(ends=groups.tensor, ends_stride=stride, for_empty=for_empty)
        spare = max(spare, for_empty.scratch)
    return Kernel(deferred(_task, groups is not None), params, TASK_ROWS, ROWS, width, scratch, spare)


def _range_of_k(task: Any, params: Any) -> tuple[Value, Value]:
    ends = (task.arguments + params.ends * 8).load(I64)
    first, end = [
        (ends + group * params.ends_stride).load(I32).cast("sext", I64).max(0).min(params.k) & -K_GROUP_UNIT
        for group in ((task.group - 1).max(0), task.group)
    ]
    return task.group.equals(0).select(0, first), end


def _task(along_k: bool, address: Value) -> None:
    task = read(Task, address)
    params, staged = read(PanelParams, task.record), task.scratch
    inputs, panels = staged + params.chunk.max(ROWS) * _PITCH, (task.rows - 1) // ROWS + 1

    def sums(weight: Value, panel: Value) -> Value:
        return inputs + params.panels * params.panel_size + (weight * params.panels + panel) * params.sums_size

    def rows_of(panel: Value) -> tuple[Value, Value]:
        return task.row + panel * ROWS, (task.rows - panel * ROWS).min(ROWS)

    with loop(0, params.weights) as weight, loop(0, panels) as panel:
        clear(sums(weight, panel), (task.columns + COLUMNS) * _LINE)
    start, end = _range_of_k(task, params) if along_k else (0, params.k)
    epilogue = (end > start).select(params.epilogue, params.for_empty) if along_k else params.epilogue
    with loop(start, end, SLICE) as k:
        k_size = (end - k).min(SLICE)

        def dequantize(routine: Value, first: Value, count: Value, wanted: Value | int) -> None:
            run(routine, task, (first, count), (k, k_size), staged, _PITCH)
            # The sums of the other rows are dropped, but stale subnormals would slow some processors.
            with only_if(count < wanted), loop(count, count.like(wanted)) as row:
                clear(staged + row * _PITCH, k_size * 4)

        with loop(0, panels) as panel:
            dequantize(params.x, *rows_of(panel), ROWS)
            transpose(FLOAT32, (staged, _PITCH), (inputs + panel * params.panel_size, _LINE), k.like(ROWS), k_size)
        with loop(0, params.weights) as weight, loop(0, task.columns, params.chunk) as first:
            count = (task.columns - first).min(params.chunk)
            wanted = (count + COLUMNS - 1) // COLUMNS * COLUMNS
            dequantize((params.w + weight * 8).load(I64), task.column + first, count, wanted)
            with loop(0, count, COLUMNS) as column, loop(0, panels) as panel:
                totals = sums(weight, panel) + (first + column) * _LINE
                _microkernel(inputs + panel * params.panel_size, staged + column * _PITCH, k_size, totals)
    with loop(0, panels) as panel:
        with loop(0, params.weights) as weight:
            to = staged + weight * params.gap, _PITCH
            transpose(FLOAT32, (sums(weight, panel), _LINE), to, task.columns, panel.like(ROWS))
        run(epilogue, task, rows_of(panel), (task.column, task.columns), staged, _PITCH, params.gap)


def _microkernel(panel: Value, weights: Value, k_size: Value, sums: Value) -> None:
    totals = [[Variable(sums.constant(0, F32, LANES)) for _ in range(0, ROWS, LANES)] for _ in range(COLUMNS)]
    for column in range(COLUMNS):
        (sums + column * _LINE).prefetch()

    def add(k: Value) -> None:
        inputs = (panel + k * _LINE).load(F32, ROWS).split(LANES)
        for column, column_totals in enumerate(totals):
            weight = (weights + k * 4 + column * _PITCH).load(F32)
            for total, lanes in zip(column_totals, inputs, strict=True):
                total.value = total.value.plus_product(lanes, weight)

    with loop(0, k_size & -_UNROLL, _UNROLL) as k:
        for ahead in range(_UNROLL):
            add(k + ahead)
    with loop(k_size & -_UNROLL, k_size) as k:
        add(k)
    for column, column_totals in enumerate(totals):
        for part, total in enumerate(column_totals):
            at = sums + (column * _LINE + part * 4 * LANES)
            at.store(at.load(F32, LANES) + total.value)
