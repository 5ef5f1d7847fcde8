"""What the GEMV and the panel GEMM are given: tasks, and routines that dequantize an operand or run the epilogue.

Each group's GEMM is cut into tasks for the kernel that suits its rows. They are numbered group by group. A thread's
claims only ascend, so it finds them all in one walk over the groups.

A routine runs a program over a patch of one group's matrix, as a tile of a `Map` would, between the call's tensors
and buffers in scratch memory. The mainloops call it through a pointer, and so are compiled only once.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fewbits._ir import PACKED, Instruction, Node, Program, flatten
from fewbits._kernels.cpu.elementwise.copying import copiers
from fewbits._kernels.cpu.elementwise.kernel import evaluate_once, evaluate_tile, find_buffers
from fewbits._kernels.cpu.elementwise.memory import Along, Corner, Tile
from fewbits._kernels.cpu.elementwise.tiling import AxisStride, Level, TensorKind, Variant, axis_stride, place_buffers
from fewbits._kernels.cpu.jit.codecs import STORED
from fewbits._kernels.cpu.jit.compile import deferred
from fewbits._kernels.cpu.jit.launch import JOB_SIZE, Job, count, size_of
from fewbits._kernels.cpu.jit.memory import WIDTH
from fewbits._kernels.cpu.jit.simd import I32, I64, Value, Variable, as_long_as, invoke, loop, provided, read, when
from fewbits._kernels.problems import Access, Gemm

REST_ROWS = 64
TILE_ROWS, TILE_COLUMNS = 16, 512
STRIDED_ROWS, STRIDED_COLUMNS = 64, 128  # so that a transposed tensor is read in whole cache lines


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


class Routine(NamedTuple):
    code: Any
    rows: int  # of a tile
    columns: int
    segment: int
    block_segments: int
    block_rows: int
    whole_steps: int
    copiers: Any
    numbers: int  # the place of its first among the call's arguments
    offsets: Any  # from `place_buffers`
    tensors: Any  # for each, its place among the call's arguments and an `AxisStride` for each axis
    scratch: int


class Patch(NamedTuple):
    routine: Any
    arguments: Any
    scratch: Any
    group: Any
    row: Any
    rows: Any
    column: Any
    columns: Any
    buffer: Any  # where the first holds the patch's first element
    pitch: Any  # bytes from one row of a buffer to the next
    gap: Any  # and from one buffer to the next


class Buffer(NamedTuple):
    start: Any  # as an offset in scratch memory, or as an address
    pitch: Any
    size: Any


def lay_out(shapes: Iterable[tuple[int, int]]) -> tuple[tuple[int, ...], int]:
    """From each buffer's rows and pitch, the fields of each `Buffer`, and the bytes of them all."""
    fields, scratch = [], 0
    for rows, pitch in shapes:
        fields += [scratch, pitch, rows * pitch]
        scratch += rows * pitch + -rows * pitch % 64
    return tuple(fields), scratch


def read_buffers(record: Any, fields: Value, scratch: Value) -> Any:
    """The named tuple of `Buffer`s that `lay_out` described."""
    offsets = [read(Buffer, fields + i * size_of(Buffer)) for i in range(len(record._fields))]
    return record(*[each._replace(start=scratch + each.start) for each in offsets])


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


def rest_kernel(routine: Routine, columns: int) -> Kernel:
    return Kernel(deferred(_rest), routine, REST_ROWS, 1, columns, 0, routine.scratch)


def _rest(address: Value) -> None:
    task = read(Task, address)
    run(task.record, task, (task.row, task.rows), (task.column, task.columns))


def run(routine: Value, task: Any, rows: tuple[Any, Any], columns: tuple[Any, Any], *buffers: Value | int) -> None:
    """Rows and columns are each a first and a count, and `buffers` are the last fields of a `Patch`."""
    buffer, pitch, gap = (*buffers, 0, 0, 0)[:3]
    patch = Patch(routine, task.arguments, task.spare, task.group, *rows, *columns, buffer, pitch, gap)
    invoke(read(Routine, routine).code, patch)


def epilogue_routine(problem: Gemm, program: Program) -> Routine:
    """Runs an epilogue on a buffer of float32 for each product. Patches start at multiples of `column_unit`."""
    products = 1 + max((step.constant for step in program if step.op == "accumulator"), default=-1)
    loads = [i._replace(op="load", constant=~i.constant) if i.op == "accumulator" else i for i in program]
    return _routine(problem, problem.tensors, tuple(loads), ["f32"] * products, problem.shape[2], column_unit(problem))


def column_unit(problem: Gemm) -> int:
    return max(problem.block, WIDTH)


def dequant_routine(problem: Gemm, value: Node, storage: str, unit: int) -> Routine:
    """Writes an operand's values to a buffer. Patches start at multiples of `unit` columns."""
    program = flatten([Node("store", value.type, (value,), ~0)])
    return _routine(problem, problem.tensors, program, [storage], problem.k, unit)


def _routine(
    problem: Gemm, accesses: Sequence[Any], program: Program, buffers: list[str], size: int, unit: int
) -> Routine:
    """In the program, buffer i is tensor ~i."""
    # Tensors and numbers are numbered afresh, so that a routine is compiled once wherever they stand in a call.
    used = [step.constant for step in program if step.op in ("load", "store") and step.constant >= 0]
    places = list(dict.fromkeys(used))
    slots = {place: slot for slot, place in enumerate([~i for i in range(len(buffers))] + places)}
    first_number = min((step.constant for step in program if step.op == "number"), default=0)

    def renumbered(step: Instruction) -> Instruction:
        if step.op == "number":
            return step._replace(constant=step.constant - first_number)
        return step._replace(constant=slots[step.constant]) if step.op in ("load", "store") else step

    program = tuple(map(renumbered, program))
    tensors: dict[int, Access] = {slots[place]: accesses[place] for place in places}
    kinds = [TensorKind(storage, Level.ELEMENT, False) for storage in buffers]
    kinds += [_kind(tensor, size, unit) for tensor in tensors.values()]
    variant = Variant(program, tuple(kinds), Level.SEGMENT)

    block = problem.block if any(step.op == "block_max" for step in program) else 0
    edges = [tensor.blocks[2] for slot, tensor in tensors.items() if kinds[slot].level is Level.SEGMENT]
    edges = [edge for edge in (*edges, block) if 0 < edge < size]
    strided = [slot for slot, tensor in tensors.items() if kinds[slot].dense and tensor.strides[2] != 1]
    strided = strided if size >= WIDTH else []  # short rows are read one element at a time anyway
    is_transposed = any(tensors[slot].strides[1] == 1 for slot in strided)
    rows, columns = (STRIDED_ROWS, STRIDED_COLUMNS) if is_transposed else (TILE_ROWS, TILE_COLUMNS)
    segment, columns = math.gcd(columns, unit, *edges) if edges else columns, min(size, columns)
    offsets, scratch = place_buffers(variant, rows, columns, segment, strided)
    axis_strides = [(place, *[n for axis in range(3) for n in axis_stride(accesses[place], axis)]) for place in places]
    return Routine(
        code=deferred(_run_routine, variant, len(buffers)),
        rows=rows,
        columns=columns,
        segment=segment,
        block_segments=-(-block // segment),
        block_rows=1,
        whole_steps=True,
        copiers=copiers(variant, offsets),
        numbers=len(problem.tensors) + first_number,
        offsets=offsets,
        tensors=tuple(field for record in axis_strides for field in record),
        scratch=scratch,
    )


def _kind(tensor: Access, size: int, unit: int) -> TensorKind:
    """Only the columns decide it, so neither a new row count nor a new stride compiles anything."""
    block = tensor.blocks[2]
    if block == 1 or tensor.storage in PACKED:
        return TensorKind(tensor.storage, Level.ELEMENT, False)
    by_segment = block >= size or math.gcd(block, unit) % WIDTH == 0
    return TensorKind(tensor.storage, Level.SEGMENT if by_segment else Level.ELEMENT, True)


def _run_routine(variant: Variant, buffers: int, address: Value) -> None:
    patch = read(Patch, address)
    routine, zero, one = read(Routine, patch.routine), address.like(0), address.like(1)
    once = evaluate_once(variant, {}, patch.arguments + routine.numbers * 8)
    kept = find_buffers(variant, patch.scratch, routine.offsets)
    with loop(0, patch.rows, routine.rows) as row, loop(0, patch.columns, routine.columns) as column:
        corners = {}
        for slot, kind in enumerate(variant.tensors):
            if slot < buffers:
                size = address.like(STORED[kind.storage].size)
                start = patch.buffer + patch.gap * slot + row * patch.pitch + column * size
                corners[slot] = Corner(start, Along(one, size, zero), Along(one, patch.pitch, zero))
            else:
                record = routine.tensors + (slot - buffers) * (8 + 3 * size_of(AxisStride))
                corners[slot] = _corner(patch.arguments, record, patch.group, patch.row + row, patch.column + column)
        tile = Tile(
            (patch.columns - column).min(routine.columns), (patch.rows - row).min(routine.rows), one > 0, corners
        )
        evaluate_tile(variant, routine, tile, kept, patch.scratch, once)


def _corner(arguments: Value, record: Value, *indices: Value) -> Corner:
    address, alongs = (arguments + record.load(I64) * 8).load(I64), []
    for axis, index in enumerate(indices):
        block, stride = read(AxisStride, record + 8 + axis * size_of(AxisStride))
        address += index // block * stride
        alongs.append(Along(block, stride, index % block))
    return Corner(address, alongs[2], alongs[1])
