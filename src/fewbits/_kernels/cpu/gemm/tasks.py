"""Cutting each group's product into tasks, and giving each to the kernel that suits the group's rows.

Tasks are numbered group by group. A thread's claims only ascend, so it finds them all in one walk over the groups.
"""

from typing import Any, NamedTuple

from fewbits._kernels.cpu.gemm import routines as gemm_routines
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
    columns: int  # at most, and a multiple of the product's `column_unit`
    scratch: int
    spare: int  # bytes of scratch memory for the routines that it runs


class Product(NamedTuple):
    groups: int
    rows: int
    columns: int
    column_unit: int
    busy_groups: int  # a guess at how many have rows
    few_rows: int  # a group with no more takes the kernel for few
    for_few: Any
    for_many: Any
    for_rest: Any  # or 0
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


def share_out(address: Value) -> None:
    job, worker = read(Job, address), count("joined", address)
    product = read(Product, job.layout)
    arguments, scratch = address + JOB_SIZE, job.scratch + worker * product.scratch
    with provided(worker < job.workers):
        claimed, first, end = Variable(count("claimed", address)), Variable(worker.like(0)), Variable(worker.like(0))
        with loop(0, product.groups + product.for_rest.min(1)) as group:
            start = (product.masked > 0).select(0, end.value)
            end.value = _bound(product, arguments, group).max(start).min(product.rows)
            rows, group, is_rest = end.value - start, group.min(product.groups - 1), group >= product.groups
            with provided(rows > 0):
                chosen = (rows > product.few_rows).select(product.for_many, product.for_few)
                kernel = read(Kernel, is_rest.select(product.for_rest, chosen))
                height, width = _cut(product, kernel, rows, job.workers)
                across = _parts(product.columns, width)
                stop, held = first.value + _parts(rows, height) * across, Variable(worker.like(-1))
                with as_long_as(lambda: claimed.value < stop):
                    number = claimed.value - first.value
                    row, column = number // across * height, number % across * width
                    patch = start + row, height.min(rows - row), column, width.min(product.columns - column)
                    fresh = (row > held.value).cast("zext", I64)
                    memory = scratch, scratch + product.spare
                    invoke(kernel.code, Task(kernel.record, arguments, *memory, group, *patch, fresh))
                    claimed.value, held.value = count("claimed", address), row
                first.value = stop


def _bound(product: Any, arguments: Value, group: Value) -> Value:
    """A group's count or end. A dense product, and the rest, end at the last row."""
    bound = Variable(product.rows)
    with provided((product.bounds >= 0) & (group < product.groups)):
        address = (arguments + product.bounds * 8).load(I64) + group * product.bound_stride
        with when(product.bound_size.equals(4)) as (narrow, wide):
            with narrow:
                bound.value = address.load(I32).cast("sext", I64)
            with wide:
                bound.value = address.load(I64)
    return bound.value


def _cut(product: Any, kernel: Any, rows: Value, workers: Value) -> tuple[Value, Value]:
    """A task's rows and columns. Each decodes its x again, so they are as wide as gives each thread as many."""
    down, across = _parts(rows, kernel.rows), Variable(_parts(product.columns, kernel.columns))

    def uneven() -> Value:
        tasks = down * across.value
        return (tasks % workers > 0) & (tasks * product.busy_groups < workers * 8)

    with as_long_as(uneven):
        across.value += 1
    height = _parts(rows, down * kernel.row_unit) * kernel.row_unit
    return height, _parts(product.columns, across.value * product.column_unit) * product.column_unit


def _parts(size: Value, part: Value) -> Value:
    return (size - 1) // part + 1


def rest_kernel(routine: gemm_routines.Routine, columns: int) -> Kernel:
    return Kernel(deferred(_rest), routine, REST_ROWS, 1, columns, 0, routine.scratch)


def _rest(address: Value) -> None:
    task = read(Task, address)
    gemm_routines.run(task.record, task, (task.row, task.rows), (task.column, task.columns))
