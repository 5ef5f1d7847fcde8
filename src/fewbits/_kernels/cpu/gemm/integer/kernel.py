"""A task of an integer GEMM, which is the same for a few rows and for many but for its microkernel.

It copies its rows of x into scratch memory and arranges them there. Weights are read where they are, by the GEMV even
if transposed. Other strided ones, and those whose rows are not whole steps, are first copied as bytes, a few at a time.
"""

import math
from typing import Any, NamedTuple

from fewbits._ir import load
from fewbits._kernels.cpu.elementwise.tiling import axis_stride
from fewbits._kernels.cpu.gemm import gemv, scales, tasks
from fewbits._kernels.cpu.gemm.gemv import Weight
from fewbits._kernels.cpu.gemm.integer import microkernels
from fewbits._kernels.cpu.gemm.integer.instructions import Method
from fewbits._kernels.cpu.gemm.integer.microkernels import LONGEST_PIECE, VECTOR, Inputs, round_of
from fewbits._kernels.cpu.gemm.microkernels import COLUMNS, Dot
from fewbits._kernels.cpu.gemm.scales import CHUNK
from fewbits._kernels.cpu.gemm.tasks import STRIDED_ROWS, TILE_COLUMNS, Kernel, Routine, Task, dequant_routine, run
from fewbits._kernels.cpu.jit import host
from fewbits._kernels.cpu.jit.codecs import FLOAT32, STORED
from fewbits._kernels.cpu.jit.compile import deferred
from fewbits._kernels.cpu.jit.launch import size_of
from fewbits._kernels.cpu.jit.memory import WIDTH, clear, transpose
from fewbits._kernels.cpu.jit.simd import F32, F64, I64, Value, Variable, invoke, loop, only_if, provided, read
from fewbits._kernels.problems import Gemm, Operand

GEMV_ROWS = 4
PANEL_ROWS, PANEL_COLUMNS = 128, 128  # of a task, at most
PANEL_INPUT_BYTES = 1 << 20
_MOST_UNROLLED = 4  # steps
_IN_PLACE = ("f32", "f16", "bf16", "int8")
_WEIGHTS = ("int8", "uint8", "int4", "uint4")


class IntegerParams(NamedTuple):
    k: int
    slice: int  # the part of K for which x is held at once
    step: int
    piece: int
    shifted: int  # whether w has zero points
    transposed: int
    chunk: int  # the columns of a call of the microkernel
    x: Any
    x_scales: Any
    w: Any  # the fields of each `Weight`
    grids: Any  # for `gemv_32`, those of each one's `Grid` of scales and of zero points. Otherwise 0
    weights: int
    epilogue: Any
    arrange: Any
    microkernel: Any
    buffers: Any


class Grid(NamedTuple):
    """Scales or zero points that `gemv_32` reads where they are."""

    place: int = -1  # among the call's arguments. Without one they are gathered, and then transposed
    group_stride: int = 0  # in bytes
    row_stride: int = 0
    size: int = 0


class Buffers(NamedTuple):
    x: Any
    x_scales: Any  # with the sums of x in the place of zero points
    by_row: Any
    w: Any
    scales: Any
    transposed: Any
    sums: Any  # each w has as many rows as x


def _method(problem: Gemm) -> Method:
    return Method(*host.INTEGER_DOT, problem.access(problem.w[0].data).storage)


def suits(problem: Gemm) -> bool:
    x, w = problem.x, problem.w[0]
    if not (x.format and w.format and x.format.element == "int8" and x.zero_point is None):
        return False
    return w.format.element in _WEIGHTS and scales.period(problem, (x, *problem.w)) % (_method(problem).step // 2) == 0


def _grids(problem: Gemm, w: Operand) -> list[Grid] | None:
    """If each row has one for every 32 of K, side by side."""
    grids = []
    for place in (w.scale, w.zero_point)[: 1 + (w.zero_point is not None)]:
        access = problem.access(place)
        groups, rows, along = (axis_stride(access, axis) for axis in range(3))
        size = STORED[access.storage].size
        if place is None or access.storage not in _IN_PLACE or along != (32, size):
            return None
        if any(each.block > 1 and each.stride for each in (groups, rows)):
            return None
        grids.append(Grid(place, groups.stride, rows.stride, size))
    return [*grids, grids[0]][:2]


def _gemv_32(problem: Gemm, method: Method) -> tuple[Any, list[Grid]]:
    """The microkernel, and two grids for each w. A pair's are read where they are only if both can be, alike."""
    found = [_grids(problem, each) or [] for each in problem.w]
    storages = [[problem.access(each.place).storage for each in pair] for pair in found]
    if not all(found) or storages[0] != storages[-1]:
        found, storages = [[Grid()] * 2] * len(found), [["f32", "int32"]]
    (scale, zero_point), shifted = storages[0], problem.w[0].zero_point is not None
    rest = problem.k % round_of(method) // 32
    microkernel = deferred(microkernels.gemv_32, method, scale, zero_point if shifted else None, rest)
    return microkernel, [each for pair in found for each in pair]


def kernel(problem: Gemm, epilogue: Routine, gemv_rows: int = 0) -> Kernel:
    """A GEMV for so many rows, or else the panel GEMM."""
    method, shifted, weights = _method(problem), problem.w[0].zero_point is not None, len(problem.w)
    whole, dense = problem.k % method.step == 0, all(problem.access(each.data).strides[2] == 1 for each in problem.w)
    transposed = whole and gemv_rows > 0 and gemv.is_transposed(problem)
    direct = transposed or (whole and dense)
    method = method if direct else method._replace(storage=method.storage.replace("4", "8"))
    step = method.step
    piece = scales.piece_of(scales.period(problem, (problem.x, *problem.w)), step, LONGEST_PIECE)
    slice = gemv.SLICE - gemv.SLICE % piece
    k_size, sum_size = min(slice, problem.k + -problem.k % step), 8 if microkernels.sum_type(method) == F64 else 4

    def codes(operand: Operand, storage: str) -> Routine:
        assert operand.data is not None
        value = load(operand.data, problem.access(operand.data).storage)
        return dequant_routine(problem, value, storage, math.gcd(slice, TILE_COLUMNS))

    x = codes(problem.x, f"int{8 * method.x_size}")
    stages = [] if direct else [codes(each, method.storage) for each in problem.w]
    gatherers = [scales.gatherer(problem, each, piece, "i32") for each in problem.w]
    if direct:
        w = [gemv.in_place(problem, each, 0, gatherer) for each, gatherer in zip(problem.w, gatherers, strict=True)]
    else:
        w = [Weight(*each, direct=False) for each in zip(stages, gatherers, strict=True)]
    arrange, grids = deferred(microkernels.arrange, method, shifted), list[Grid]()
    if gemv_rows:
        unit, (rows, columns) = max(COLUMNS), gemv.task_size(problem, gemv_rows, k_size, method.x_size)
        chunk = columns if direct else CHUNK
        if transposed:  # a task reads as many bytes in a run as it has columns
            chunk = min(problem.shape[2], microkernels.TRANSPOSED_COLUMNS)
            columns = chunk + -chunk % tasks.column_unit(problem)
            microkernel = deferred(microkernels.gemv_transposed, method, shifted)
        elif method.bits == 4 and piece == 32:
            arrange, (microkernel, grids) = (
                deferred(microkernels.arrange_32, method, shifted),
                _gemv_32(problem, method),
            )
        else:
            unrolled = piece < step or (piece <= _MOST_UNROLLED * step and problem.k % piece == 0)
            microkernel = deferred(microkernels.gemv, method, shifted, piece if unrolled else 0)
    else:
        unit, chunk = microkernels.panel_rows(method), microkernels.panel_columns(method)
        microkernel = deferred(microkernels.panel, method, shifted, piece < step)
        rows = min(problem.shape[1], PANEL_ROWS, max(PANEL_INPUT_BYTES // (k_size * method.x_size), CHUNK))
        rows, columns = rows + -rows % unit, PANEL_COLUMNS
    transposes, in_rounds = Grid() in grids, k_size + -k_size % round_of(method)

    shapes = Buffers(
        x=(rows, in_rounds * method.x_size + 64),  # which keeps rows in other cache sets
        x_scales=scales.shape(rows, k_size, piece, step),
        by_row=(rows if gemv_rows else 1, VECTOR * (k_size // max(piece, step) + 4)),
        w=(0 if direct else STRIDED_ROWS, k_size + 64),
        scales=scales.shape(0 if grids and not transposes else chunk, in_rounds, piece, step),
        transposed=(2 * chunk * transposes, in_rounds // 8),
        sums=(weights * rows, sum_size * columns + 64),
    )
    buffers, scratch = tasks.lay_out(shapes)
    params = IntegerParams(
        *(problem.k, slice, step, piece, shifted, transposed, chunk),
        x=x,
        x_scales=scales.gatherer(problem, problem.x, piece),
        w=tuple(field for each in w for field in each),
        grids=tuple(field for each in grids for field in each) or 0,
        weights=weights,
        epilogue=epilogue,
        arrange=arrange,
        microkernel=microkernel,
        buffers=buffers,
    )
    spare = max(routine.scratch for routine in (x, epilogue, *stages))
    return Kernel(deferred(_task, sum_size), params, rows, unit, columns, scratch, spare)


def _task(sum_size: int, address: Value) -> None:
    task = read(Task, address)
    params, rows = read(IntegerParams, task.record), (task.row, task.rows)
    buffers = tasks.read_buffers(Buffers, params.buffers, task.scratch)
    x, x_scales, by_row, staged, gathered, _, sums = buffers
    gap = sums.size // params.weights
    with loop(0, params.weights) as weight:
        clear(sums.start + weight * gap, task.rows * sums.pitch)
    with loop(0, params.k, params.slice) as k:
        k_size = (params.k - k).min(params.slice)
        whole = k_size + params.step - 1 & -params.step
        lanes = by_row.start, (by_row.size > by_row.pitch).select(by_row.pitch, k.like(0))
        inputs = Inputs(x_scales.start, x_scales.pitch, x_scales.size >> 1, *lanes, k_size)
        dot = Dot(task.rows, 0, whole, x.start, x.pitch, 0, 0, 0, sums.pitch, params.piece)
        with provided((task.fresh > 0) | (params.slice < params.k)):
            run(params.x, task, rows, (k, k_size), x.start, x.pitch)
            scales.gather(params.x_scales, task, rows, (k, k_size), params.piece, x_scales)
            _pad(x_scales, task.rows, k_size, whole, params.piece)
            invoke(params.arrange, (*dot, *inputs))
        with loop(0, params.weights) as weight, loop(0, task.columns, params.chunk) as column:
            w = read(Weight, params.w + weight * size_of(Weight))
            columns, direct = (task.column + column, (task.columns - column).min(params.chunk)), w.direct > 0
            with only_if(~direct & (column % STRIDED_ROWS).equals(0)):
                ahead = columns[0], (task.columns - column).min(STRIDED_ROWS)
                run(w.stage, task, ahead, (k, k_size), staged.start, staged.pitch)
            with provided(gathered.size > 0):
                scales.gather(w.scales, task, columns, (k, k_size), params.piece, gathered)
                _pad(gathered, columns[1], k_size, whole, params.piece)
            found = [Variable(each) for each in (gathered.start, gathered.pitch, k, k)]
            with provided(params.grids > 0):
                grids = params.grids + weight * (2 * size_of(Grid))
                for variable, value in zip(found, _by_rows(grids, task, buffers, columns, k, k_size), strict=True):
                    variable.value = value
            copy = staged.start + column % STRIDED_ROWS * staged.pitch
            dot = dot._replace(
                columns=columns[1],
                w=direct.select(gemv.address_of(w, task, columns[0], k), copy),
                w_pitch=direct.select((params.transposed > 0).select(w.stride, w.row_stride), staged.pitch),
                sums=sums.start + weight * gap + column * sum_size,
                scales=found[0].value,
                scales_pitch=found[1].value,
                zero_points=gathered.size >> 1,
            )
            invoke(params.microkernel, (*dot, *inputs[:-2], found[2].value, found[3].value))
    if sum_size == 8:
        with loop(0, params.weights) as weight, loop(0, task.rows) as row, loop(0, task.columns, WIDTH) as column:
            start = sums.start + weight * gap + row * sums.pitch
            (start + column * 4).store((start + column * 8).load(F64, WIDTH).cast("fptrunc", F32))
    run(params.epilogue, task, rows, (task.column, task.columns), sums.start, sums.pitch, gap)


def _by_rows(grids: Value, task: Any, buffers: Buffers, columns: Any, k: Value, k_size: Value) -> list[Value]:
    """The address and the pitch of the scales, and of the zero points, as `gemv_32` reads them."""
    gathered, to, found = buffers.scales, buffers.transposed, []
    halves = read(IntegerParams, task.record).shifted + 1
    with loop(0, halves * (to.size >> 1), to.size >> 1) as half, loop(0, columns[1], CHUNK) as row:
        source = scales.locate(gathered.start + (half > 0).select(gathered.size >> 1, half), gathered.pitch, row)
        target = to.start + half + row * to.pitch, to.pitch
        transpose(FLOAT32, (source, scales.LINE), target, k_size // 32, k.like(CHUNK))
    for i in range(2):
        grid = read(Grid, grids + i * size_of(Grid))
        own = (task.arguments + grid.place.max(0) * 8).load(I64) + task.group * grid.group_stride
        own += columns[0] * grid.row_stride + k // 32 * grid.size
        is_held = grid.place >= 0
        found += [is_held.select(own, to.start + (to.size >> 1) * i), is_held.select(grid.row_stride, to.pitch)]
    return found


def _pad(gathered: Any, rows: Value, k_size: Value, whole: Value, piece: Value) -> None:
    """The last step may have a piece that is all padding. Its sum is 0, but a stale scale could be NaN."""
    with only_if((piece < whole) & (k_size + piece <= whole)), loop(0, rows, CHUNK) as row:
        last = scales.locate(gathered.start, gathered.pitch, row) + (whole // piece - 1) * scales.LINE
        last.store(last.constant(0, F32, CHUNK))
