"""A task of an integer GEMM, which is the same for a few rows and for many but for its microkernel.

It copies its rows of x into scratch memory and arranges them there. Weights are read where they are. Those that are
strided, or whose rows are not whole steps, are first copied as bytes, CHUNK rows at a time.
"""

import math
from typing import Any, NamedTuple

from fewbits._ir import load
from fewbits._kernels.cpu.gemm import gemv, scales, tasks
from fewbits._kernels.cpu.gemm.gemv import Weight
from fewbits._kernels.cpu.gemm.integer import microkernels
from fewbits._kernels.cpu.gemm.integer.instructions import Method
from fewbits._kernels.cpu.gemm.integer.microkernels import LONGEST_PIECE, VECTOR, Inputs
from fewbits._kernels.cpu.gemm.microkernels import COLUMNS, Dot
from fewbits._kernels.cpu.gemm.scales import CHUNK
from fewbits._kernels.cpu.gemm.tasks import TILE_COLUMNS, Kernel, Routine, Task, dequant_routine, run
from fewbits._kernels.cpu.jit import host
from fewbits._kernels.cpu.jit.compile import deferred
from fewbits._kernels.cpu.jit.launch import size_of
from fewbits._kernels.cpu.jit.memory import WIDTH, clear
from fewbits._kernels.cpu.jit.simd import F32, F64, Value, invoke, loop, only_if, provided, read
from fewbits._kernels.problems import Gemm, Operand

GEMV_ROWS = 4
PANEL_ROWS, PANEL_COLUMNS = 128, 128  # of a task, at most
PANEL_INPUT_BYTES = 1 << 20
_MOST_UNROLLED = 4  # steps
_WEIGHTS = ("int8", "uint8", "int4", "uint4")


class IntegerParams(NamedTuple):
    k: int
    slice: int  # the part of K for which x is held at once
    step: int
    piece: int
    chunk: int  # the columns of a call of the microkernel
    x: Any
    x_scales: Any
    w: Any  # the fields of each `Weight`
    weights: int
    epilogue: Any
    arrange: Any
    microkernel: Any
    buffers: Any


class Buffers(NamedTuple):
    x: Any
    x_scales: Any  # with the sums of x in the place of zero points
    lane_sums: Any
    w: Any
    scales: Any
    sums: Any  # each w has as many rows as x


def _method(problem: Gemm) -> Method:
    return Method(*host.INTEGER_DOT, problem.access(problem.w[0].data).storage)


def suits(problem: Gemm) -> bool:
    x, w = problem.x, problem.w[0]
    if not (x.format and w.format and x.format.element == "int8" and x.zero_point is None):
        return False
    return w.format.element in _WEIGHTS and scales.period(problem, (x, *problem.w)) % (_method(problem).step // 2) == 0


def kernel(problem: Gemm, epilogue: Routine, gemv_rows: int = 0) -> Kernel:
    """A GEMV for so many rows, or else the panel GEMM."""
    method, shifted, weights = _method(problem), problem.w[0].zero_point is not None, len(problem.w)
    direct = problem.k % method.step == 0 and all(problem.access(each.data).strides[2] == 1 for each in problem.w)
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
    if gemv_rows:
        unit, (rows, columns) = max(COLUMNS), gemv.task_size(problem, gemv_rows, k_size, method.x_size)
        unrolled = piece if piece < step or (piece <= _MOST_UNROLLED * step and problem.k % piece == 0) else 0
        microkernel = deferred(microkernels.gemv, method, shifted, unrolled)
    else:
        unit, microkernel = microkernels.panel_rows(method), deferred(microkernels.panel, method, shifted)
        rows = min(problem.shape[1], PANEL_ROWS, max(PANEL_INPUT_BYTES // (k_size * method.x_size), CHUNK))
        rows, columns = rows + -rows % unit, PANEL_COLUMNS
    chunk = columns if gemv_rows and direct else CHUNK

    shapes = Buffers(
        x=(rows, k_size * method.x_size + 64),  # the extra cache line keeps rows out of each other's cache sets
        x_scales=scales.shape(rows, k_size, piece, step),
        lane_sums=(rows if gemv_rows else 1, VECTOR * -(-k_size // max(piece, step))),
        w=(0 if direct else CHUNK, k_size + 64),
        scales=scales.shape(chunk, k_size, piece, step),
        sums=(weights * rows, sum_size * columns + 64),
    )
    buffers, scratch = tasks.lay_out(shapes)
    params = IntegerParams(
        *(problem.k, slice, step, piece, chunk),
        x=x,
        x_scales=scales.gatherer(problem, problem.x, piece),
        w=tuple(field for each in w for field in each),
        weights=weights,
        epilogue=epilogue,
        arrange=deferred(microkernels.arrange, method, shifted),
        microkernel=microkernel,
        buffers=buffers,
    )
    spare = max(routine.scratch for routine in (x, epilogue, *stages))
    return Kernel(deferred(_task, sum_size), params, rows, unit, columns, scratch, spare)


def _task(sum_size: int, address: Value) -> None:
    task = read(Task, address)
    params, rows = read(IntegerParams, task.record), (task.row, task.rows)
    x, x_scales, lane_sums, staged, gathered, sums = tasks.read_buffers(Buffers, params.buffers, task.scratch)
    gap = sums.size // params.weights
    with loop(0, params.weights) as weight:
        clear(sums.start + weight * gap, task.rows * sums.pitch)
    with loop(0, params.k, params.slice) as k:
        k_size = (params.k - k).min(params.slice)
        whole = k_size + params.step - 1 & -params.step
        lanes = lane_sums.start, (lane_sums.size > lane_sums.pitch).select(lane_sums.pitch, k.like(0))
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
            with only_if(~direct):
                run(w.stage, task, columns, (k, k_size), staged.start, staged.pitch)
            scales.gather(w.scales, task, columns, (k, k_size), params.piece, gathered)
            _pad(gathered, columns[1], k_size, whole, params.piece)
            dot = dot._replace(
                columns=columns[1],
                w=direct.select(gemv.address_of(w, task, columns[0], k), staged.start),
                w_pitch=direct.select(w.row_stride, staged.pitch),
                sums=sums.start + weight * gap + column * sum_size,
                scales=gathered.start,
                scales_pitch=gathered.pitch,
                zero_points=gathered.size >> 1,
            )
            invoke(params.microkernel, (*dot, *inputs))
    if sum_size == 8:
        with loop(0, params.weights) as weight, loop(0, task.rows) as row, loop(0, task.columns, WIDTH) as column:
            start = sums.start + weight * gap + row * sums.pitch
            (start + column * 4).store((start + column * 8).load(F64, WIDTH).cast("fptrunc", F32))
    run(params.epilogue, task, rows, (task.column, task.columns), sums.start, sums.pitch, gap)


def _pad(gathered: Any, rows: Value, k_size: Value, whole: Value, piece: Value) -> None:
    """The last step may have a piece that is all padding. Its sum is 0, but a stale scale could be NaN."""
    with only_if((piece < whole) & (k_size + piece <= whole)), loop(0, rows, CHUNK) as row:
        last = scales.locate(gathered.start, gathered.pitch, row) + (whole // piece - 1) * scales.LINE
        last.store(last.constant(0, F32, CHUNK))
