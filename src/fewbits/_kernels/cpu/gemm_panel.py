"""The product for many rows, or for weights of any strides: outer products of small decoded panels.

A task is a block of the result. For each slice of K it decodes its rows of x into strips of ROWS, transposed,
which stay in the L2 cache. It then decodes COLUMNS rows of w at a time into the L1 cache and passes every
strip over them. Lanes run along the rows of x, so the weights, the larger operand, are never transposed.
The order of each sum depends on K alone.
"""

from functools import cache
from typing import Any, NamedTuple

from fewbits._kernels.cpu import operands
from fewbits._kernels.cpu.host import LANES
from fewbits._kernels.cpu.launch import JOB_SIZE, claim, join, kernel, read_job
from fewbits._kernels.cpu.operands import RESULT_AT, TILES_AT, W_AT, Variant, read_matrix, read_result, read_tensors
from fewbits._kernels.cpu.vectors import F32, Value, Variable, emitted, loop, reader

ROWS, COLUMNS = 2 * LANES, 6  # twelve accumulators, two vectors of x and a weight: fifteen registers
DEPTH = 512
TASK_ROWS, TASK_COLUMNS = 128, 1008  # at most
_UNROLL, _SQUARE = 4, 8

_LINE = 4 * ROWS  # the bytes of one K of a strip, or of one column of its sums
_PITCH = 4 * max(DEPTH, TASK_COLUMNS) + 64  # the extra cache line keeps rows out of each other's cache sets


class Tiles(NamedTuple):
    """A thread's scratch memory holds ROWS decoded rows, then the strips of x, then their sums."""

    rows: int  # of a task
    strip: int  # bytes
    strip_sums: int  # bytes
    scratch: int


def tiles_for(rows: int, columns: int, depth: int) -> Tiles:
    strips = -(-rows // (-(-rows // TASK_ROWS) * ROWS))
    strip = (min(depth, DEPTH) + _SQUARE) * _LINE
    strip_sums = (min(columns, TASK_COLUMNS) + _SQUARE + 1) * _LINE
    return Tiles(strips * ROWS, strip, strip_sums, ROWS * _PITCH + strips * (strip + strip_sums))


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


def _transpose(source_pitch: int, pitch: int, source: Value, rows: Value, columns: Value, to: Value) -> None:
    """Moves whole squares, so both buffers need room past the last row and column."""
    with loop(0, rows, _SQUARE) as row, loop(0, columns, _SQUARE) as column:
        lines = [(source + (row + line) * source_pitch + column * 4).load(F32, _SQUARE) for line in range(_SQUARE)]
        for bit in (4, 2, 1):
            # Exchanges one bit of the line's number with the same bit of the lane's.
            low = [lane + _SQUARE - bit if lane & bit else lane for lane in range(_SQUARE)]
            lines = [
                lines[line & ~bit].shuffle([lane + (line & bit) for lane in low], lines[line | bit])
                for line in range(_SQUARE)
            ]
        for line, values in enumerate(lines):
            (to + (column + line) * pitch + row * 4).store(values)


def _zero(address: Value, size: Value) -> None:
    with loop(0, size, _LINE) as offset:
        (address + offset).store(address.constant(0, F32, ROWS))


_read_tiles, _accumulate, _clear = reader(Tiles), emitted(_multiply), emitted(_zero)
_to_strip, _from_strip = emitted(_transpose, _PITCH, _LINE), emitted(_transpose, _LINE, _PITCH)


@cache
def build(variant: Variant) -> Any:
    decode_x, decode_w = emitted(operands.decode, variant.x), emitted(operands.decode, variant.w)
    finish = emitted(operands.finish, variant)

    @kernel
    def panel(address: int) -> None:
        job, worker = read_job(address), join(address)
        if worker >= job.workers:
            return
        tensors, x, w = read_tensors(address + JOB_SIZE), read_matrix(job.layout), read_matrix(job.layout + W_AT)
        result, tiles = read_result(job.layout + RESULT_AT), _read_tiles(job.layout + TILES_AT)
        decoded = job.scratch + worker * tiles.scratch
        inputs = decoded + ROWS * _PITCH
        sums = inputs + tiles.rows // ROWS * tiles.strip

        # Every task decodes its x again, so tasks are as wide as gives each thread the same number.
        down, across = (x.rows - 1) // tiles.rows + 1, (w.rows - 1) // TASK_COLUMNS + 1
        while down * across % job.workers and down * across < 8 * job.workers:
            across += 1
        width = ((w.rows - 1) // (across * COLUMNS) + 1) * COLUMNS

        while True:
            task = claim(address)
            first_row, first_column = task % down * tiles.rows, task // down * width
            if first_column >= w.rows:
                return
            rows, columns = min(tiles.rows, x.rows - first_row), min(width, w.rows - first_column)
            strips = (rows - 1) // ROWS + 1
            for strip in range(strips):
                _clear(sums + strip * tiles.strip_sums, (columns + COLUMNS) * _LINE)
            for k in range(0, x.depth, DEPTH):
                depth = min(DEPTH, x.depth - k)
                for strip in range(strips):
                    decode_x(x, tensors.x, tensors.x_scale, first_row + strip * ROWS, ROWS, k, depth, decoded, _PITCH)
                    _to_strip(decoded, ROWS, depth, inputs + strip * tiles.strip)
                for column in range(0, columns, COLUMNS):
                    decode_w(w, tensors.w, tensors.w_scale, first_column + column, COLUMNS, k, depth, decoded, _PITCH)
                    for strip in range(strips):
                        to = sums + strip * tiles.strip_sums + column * _LINE
                        _accumulate(inputs + strip * tiles.strip, decoded, depth, to)
            for row in range(rows):
                if row % ROWS == 0:
                    _from_strip(sums + row // ROWS * tiles.strip_sums, columns, ROWS, decoded)
                finish(tensors, result, decoded + row % ROWS * _PITCH, first_row + row, first_column, columns)

    return panel
