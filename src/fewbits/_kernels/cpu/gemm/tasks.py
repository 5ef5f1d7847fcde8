"""Cutting each group's GEMM into tasks, and giving each to the kernel that suits the group's rows.

Tasks are numbered group by group. A thread's claims only ascend, so it finds them all in one walk over the groups.
"""

from typing import Any, NamedTuple

from fewbits._kernels.cpu.gemm import routines
from fewbits._kernels.cpu.jit.compile import deferred
from fewbits._kernels.cpu.jit.launch import JOB_SIZE, Job, count
from fewbits._kernels.cpu.jit.simd import I32, I64, Value, Variable, as_long_as, invoke, loop, provided, read, when

REST_ROWS = 64


class Kernel(NamedTuple):
    """A function of a `Task`, and the tasks that it takes."""

    code: Any
    record: Any  # its own
    rows: int  # at most
    row_unit: int
    columns: int  # at most, and a multiple of the GEMM's `column_unit`
    scratch: int
    spare: int  # bytes of scratch memory for the routines that it runs


class GemmParams(NamedTuple):
    groups: int
    rows: int
    columns: int
    column_unit: int
    busy_groups: int  # a guess at how many have rows
    gemv_rows: int  # a group with no more takes the GEMV
    gemv: Any
    panel: Any
    rest: Any  # or 0
    bounds: int  # the place among the call's arguments of the groups' counts or ends, or -1
    bound_size: int
    bound_stride: int  # in bytes
    masked: int
    spare: int  # where it starts in a thread's scratch memory
    scratch: int


class Task(NamedTuple):
    record: Any
    arguments: Any
    scratch: Any
    spare: Any
    group: Any
    row: Any
    rows: Any
    column: Any
    columns: Any
    fresh: Any  # 0 if this thread's last task had the same rows, so that its scratch memory may still hold them


def schedule_tasks(address: Value) -> None:
    job, worker = read(Job, address), count("joined", address)
    params = read(GemmParams, job.layout)
    arguments, scratch = address + JOB_SIZE, job.scratch + worker * params.scratch
    with provided(worker < job.workers):
        claimed, first, end = Variable(count("claimed", address)), Variable(worker.like(0)), Variable(worker.like(0))
        with loop(0, params.groups + params.rest.min(1)) as group:
            start = (params.masked > 0).select(0, end.value)
            end.value = _bound(params, arguments, group).max(start).min(params.rows)
            rows, group, is_rest = end.value - start, group.min(params.groups - 1), group >= params.groups
            with provided(rows > 0):
                chosen = (rows > params.gemv_rows).select(params.panel, params.gemv)
                kernel = read(Kernel, is_rest.select(params.rest, chosen))
                height, width = _cut(params, kernel, rows, job.workers)
                across = _parts(params.columns, width)
                stop, held = first.value + _parts(rows, height) * across, Variable(worker.like(-1))
                with as_long_as(lambda: claimed.value < stop):
                    number = claimed.value - first.value
                    row, column = number // across * height, number % across * width
                    patch = start + row, height.min(rows - row), column, width.min(params.columns - column)
                    fresh = (row > held.value).cast("zext", I64)
                    memory = scratch, scratch + params.spare
                    invoke(kernel.code, Task(kernel.record, arguments, *memory, group, *patch, fresh))
                    claimed.value, held.value = count("claimed", address), row
                first.value = stop


def _bound(params: Any, arguments: Value, group: Value) -> Value:
    """A group's count or end. A dense GEMM, and the rest, end at the last row."""
    bound = Variable(params.rows)
    with provided((params.bounds >= 0) & (group < params.groups)):
        address = (arguments + params.bounds * 8).load(I64) + group * params.bound_stride
        with when(params.bound_size.equals(4)) as (narrow, wide):
            with narrow:
                bound.value = address.load(I32).cast("sext", I64)
            with wide:
                bound.value = address.load(I64)
    return bound.value


def _cut(params: Any, kernel: Any, rows: Value, workers: Value) -> tuple[Value, Value]:
    """A task's rows and columns. Each dequantizes its x, so they are as wide as gives each thread as many."""
    down, across = _parts(rows, kernel.rows), Variable(_parts(params.columns, kernel.columns))

    def uneven() -> Value:
        tasks = down * across.value
        return (tasks % workers > 0) & (tasks * params.busy_groups < workers * 8)

    with as_long_as(uneven):
        across.value += 1
    height = _parts(rows, down * kernel.row_unit) * kernel.row_unit
    return height, _parts(params.columns, across.value * params.column_unit) * params.column_unit


def _parts(size: Value, part: Value) -> Value:
    return (size - 1) // part + 1


def rest_kernel(routine: routines.Routine, columns: int) -> Kernel:
    return Kernel(deferred(_rest), routine, REST_ROWS, 1, columns, 0, routine.scratch)


def _rest(address: Value) -> None:
    task = read(Task, address)
    routines.run(task.record, task, (task.row, task.rows), (task.column, task.columns))
