"""The product for many rows: outer products of small decoded panels.

A task is a block of the result. For each slice of K it decodes its rows of x into strips of ROWS, transposed,
which stay in the L2 cache. It then decodes COLUMNS rows of w at a time into the L1 cache and passes every
strip over them. Lanes run along the rows of x, so the weights, the larger operand, are never transposed.
The order of each sum depends on K alone.
"""

from typing import Any, NamedTuple

from fewbits._kernels.cpu.gemm.routines import Routine, decoding, element, finishing, run
from fewbits._kernels.cpu.gemm.tasks import Kernel, Task
from fewbits._kernels.cpu.jit.codecs import FLOAT32
from fewbits._kernels.cpu.jit.compile import deferred
from fewbits._kernels.cpu.jit.host import LANES
from fewbits._kernels.cpu.jit.memory import SQUARE, clear, transpose
from fewbits._kernels.cpu.jit.simd import F32, I32, I64, Value, Variable, loop, only_if, read
from fewbits._kernels.problems import K_GROUP_UNIT, Gemm

ROWS, COLUMNS = 2 * LANES, 6  # twelve accumulators, two vectors of x and a weight: fifteen registers
DEPTH = 512
TASK_ROWS, TASK_COLUMNS = 128, 1024  # at most. A pair of weights share the columns
_UNROLL = 4

_LINE = 4 * ROWS  # the bytes of one K of a strip, or of one column of its sums
_PITCH = 4 * max(DEPTH, TASK_COLUMNS) + 64  # the extra cache line keeps rows out of each other's cache sets


class Panel(NamedTuple):
    """A thread's scratch memory holds ROWS decoded rows, then the strips of x, then their sums with each w."""

    depth: int
    x: Any
    w: Any
    weights: int
    finish: Any
    strips: int  # at most
    strip: int  # bytes
    strip_sums: int  # bytes, for one w
    gap: int  # bytes between a pair's products in a decoded row
    # With groups along K:
    ends: int = 0  # their place among the call's arguments
    ends_stride: int = 0  # in bytes
    for_empty: Any = 0  # in place of `finish`


def kernel(problem: Gemm, finish: Routine) -> Kernel:
    (_, rows, columns), weights = problem.shape, len(problem.w)
    groups = problem.groups if problem.groups and problem.groups.along_k else None
    unit = K_GROUP_UNIT if groups else DEPTH
    x, *w = (decoding(problem, [element(operand.value)], "f32", unit) for operand in (problem.x, *problem.w))
    strips, width = -(-min(rows, TASK_ROWS) // ROWS), TASK_COLUMNS // weights
    strip, strip_sums = (min(problem.depth, DEPTH) + SQUARE) * _LINE, (min(columns, width) + SQUARE + 1) * _LINE
    panel = Panel(problem.depth, x, tuple(w), weights, finish, strips, strip, strip_sums, 4 * width)
    scratch = ROWS * _PITCH + strips * (strip + weights * strip_sums)
    spare = max(routine.scratch for routine in (x, *w, finish))
    if groups:
        stride, for_empty = 4 * problem.access(groups.tensor).strides[0], finishing(problem, problem.rest)
        panel = panel._replace(ends=groups.tensor, ends_stride=stride, for_empty=for_empty)
        spare = max(spare, for_empty.scratch)
    return Kernel(deferred(_task, groups is not None), panel, TASK_ROWS, ROWS, width, scratch, spare)


def _range_of_k(task: Any, panel: Any) -> tuple[Value, Value]:
    ends = (task.arguments + panel.ends * 8).load(I64)
    first, end = [
        (ends + group * panel.ends_stride).load(I32).cast("sext", I64).max(0).min(panel.depth) & -K_GROUP_UNIT
        for group in ((task.group - 1).max(0), task.group)
    ]
    return task.group.equals(0).select(0, first), end


def _task(along_k: bool, address: Value) -> None:
    task = read(Task, address)
    panel, decoded = read(Panel, task.record), task.scratch
    inputs, strips = decoded + ROWS * _PITCH, (task.rows - 1) // ROWS + 1

    def sums(weight: Value, strip: Value) -> Value:
        return inputs + panel.strips * panel.strip + (weight * panel.strips + strip) * panel.strip_sums

    def rows_of(strip: Value) -> tuple[Value, Value]:
        return task.row + strip * ROWS, (task.rows - strip * ROWS).min(ROWS)

    with loop(0, panel.weights) as weight, loop(0, strips) as strip:
        clear(sums(weight, strip), (task.columns + COLUMNS) * _LINE)
    start, end = _range_of_k(task, panel) if along_k else (0, panel.depth)
    finish = (end > start).select(panel.finish, panel.for_empty) if along_k else panel.finish
    with loop(start, end, DEPTH) as k:
        depth = (end - k).min(DEPTH)

        def decode(routine: Value, first: Value, count: Value, wanted: int) -> None:
            run(routine, task, (first, count), (k, depth), decoded, _PITCH)
            # The sums of the other rows are dropped, but stale subnormals would slow some processors.
            with only_if(count < wanted), loop(count, count.like(wanted)) as row:
                clear(decoded + row * _PITCH, depth * 4)

        with loop(0, strips) as strip:
            decode(panel.x, *rows_of(strip), ROWS)
            transpose(FLOAT32, (decoded, _PITCH), (inputs + strip * panel.strip, _LINE), k.like(ROWS), depth)
        with loop(0, panel.weights) as weight, loop(0, task.columns, COLUMNS) as column:
            count = (task.columns - column).min(COLUMNS)
            decode((panel.w + weight * 8).load(I64), task.column + column, count, COLUMNS)
            with loop(0, strips) as strip:
                _multiply(inputs + strip * panel.strip, decoded, depth, sums(weight, strip) + column * _LINE)
    with loop(0, strips) as strip:
        with loop(0, panel.weights) as weight:
            to = decoded + weight * panel.gap, _PITCH
            transpose(FLOAT32, (sums(weight, strip), _LINE), to, task.columns, strip.like(ROWS))
        run(finish, task, rows_of(strip), (task.column, task.columns), decoded, _PITCH, panel.gap)


def _multiply(strip: Value, weights: Value, depth: Value, sums: Value) -> None:
    totals = [[Variable(sums.constant(0, F32, LANES)) for _ in range(0, ROWS, LANES)] for _ in range(COLUMNS)]
    for column in range(COLUMNS):
        (sums + column * _LINE).prefetch()

    def add(k: Value) -> None:
        inputs = (strip + k * _LINE).load(F32, ROWS).split(LANES)
        for column, column_totals in enumerate(totals):
            weight = (weights + k * 4 + column * _PITCH).load(F32)
            for total, lanes in zip(column_totals, inputs, strict=True):
                total.value = total.value.plus_product(lanes, weight)

    with loop(0, depth & -_UNROLL, _UNROLL) as k:
        for ahead in range(_UNROLL):
            add(k + ahead)
    with loop(depth & -_UNROLL, depth) as k:
        add(k)
    for column, column_totals in enumerate(totals):
        for part, total in enumerate(column_totals):
            at = sums + (column * _LINE + part * 4 * LANES)
            at.store(at.load(F32, LANES) + total.value)
