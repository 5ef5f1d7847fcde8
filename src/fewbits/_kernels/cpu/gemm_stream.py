"""The product for a few rows: weights stream from memory and are decoded in registers.

Every thread decodes all of x into its scratch memory, then takes dot products along K, with a lane for each
K modulo the vector's length. The weights must be contiguous along K.
"""

from functools import cache
from typing import Any, NamedTuple

from fewbits._kernels.cpu import operands
from fewbits._kernels.cpu.codecs import CODECS, MAGNITUDE
from fewbits._kernels.cpu.host import LANES
from fewbits._kernels.cpu.launch import JOB_SIZE, claim, join, kernel, read_job
from fewbits._kernels.cpu.operands import (
    RESULT_AT,
    TILES_AT,
    W_AT,
    Side,
    Variant,
    read_matrix,
    read_result,
    read_tensors,
)
from fewbits._kernels.cpu.runs import WIDTH, Step, packed, steps
from fewbits._kernels.cpu.vectors import F32, I32, Value, Variable, emitted, loop, reader

COLUMNS = {1: 4, 2: 4, 3: 2, 4: 2}  # of a tile, by its rows: what sixteen registers hold
TASK_WEIGHTS = 1 << 17


class Tiles(NamedTuple):
    rows: int  # of x, filled up to whole tiles
    columns: int  # of a task
    pitch: int  # bytes between the rows of x in scratch memory; the rows of sums follow them
    scratch: int


def tile_rows(rows: int) -> int:
    """The height of the fewest equal tiles that cover the rows."""
    return -(-rows // -(-rows // max(COLUMNS)))


def tiles_for(rows: int, depth: int) -> Tiles:
    rows += -rows % tile_rows(rows)
    columns = WIDTH * min(max(TASK_WEIGHTS // (WIDTH * max(depth, 1)), 1), 16)
    pitch = 4 * (depth + -depth % WIDTH + WIDTH)
    return Tiles(rows, columns, pitch, rows * (pitch + 4 * columns))


def _dot(
    side: Side, rows: int, w: Any, tensors: Any, column: Value, x: Value, pitch: Value, sums: Value, sums_pitch: Value
) -> None:
    codec, columns = CODECS[side.dtype], COLUMNS[rows]
    starts = [operands.locate(w, tensors.w, tensors.w_scale, column + index) for index in range(columns)]
    totals = [[Variable(x.constant(0, F32, LANES)) for _ in range(rows)] for _ in starts]
    offset = Variable(x.like(0))
    with loop(0, w.depth, w.k_block) as first:
        scales = [(at + offset.value).load(F32) if side.scaled else x.constant(1, F32) for _, at in starts]
        offset.value += w.scale_k
        # Folding the gain into a scale saves a multiplication, and is exact unless it overflows.
        folded = [scale * codec.gain for scale in scales]
        finite = first.equals(first)
        for scale in folded:
            finite &= (scale.view(I32) & MAGNITUDE) < 0x7F800000
        for step in steps(first, w.depth.min(first + w.k_block), finite):
            for (elements, _), scale, fast_scale, column_totals in zip(starts, scales, folded, totals, strict=True):
                weights = packed(elements, codec)
                if step.count is None:
                    (weights.at(step) + w.row_stride * columns).prefetch()
                    values = codec.widen(weights.codes(step)) * fast_scale
                else:
                    # An infinite scale would turn the zeros that fill the last step into NaN.
                    values = step.masked(weights.load(step) * scale)
                for row, total in enumerate(column_totals):
                    inputs = packed(x + pitch * row).load(Step(step.index))
                    for left, right in zip(inputs.split(LANES), values.split(LANES), strict=True):
                        total.value = total.value.plus_product(left, right)
    for index, column_totals in enumerate(totals):
        for row, total in enumerate(column_totals):
            (sums + sums_pitch * row + 4 * index).store(total.value.reduce(Value.__add__))


def _clear_last_step(row: Value, depth: Value) -> None:
    """Makes a row of x safe to read in whole steps."""
    (row + depth * 4).store(row.constant(0, F32, WIDTH))


_read_tiles, _pad = reader(Tiles), emitted(_clear_last_step)


@cache
def build(variant: Variant, rows: int) -> Any:
    decode, finish = emitted(operands.decode, variant.x), emitted(operands.finish, variant)
    dot, columns = emitted(_dot, variant.w, rows), COLUMNS[rows]

    @kernel
    def stream(address: int) -> None:
        job, worker = read_job(address), join(address)
        if worker >= job.workers:
            return
        tensors, x, w = read_tensors(address + JOB_SIZE), read_matrix(job.layout), read_matrix(job.layout + W_AT)
        result, tiles = read_result(job.layout + RESULT_AT), _read_tiles(job.layout + TILES_AT)
        inputs = job.scratch + worker * tiles.scratch
        sums, sums_pitch = inputs + tiles.rows * tiles.pitch, 4 * tiles.columns
        decode(x, tensors.x, tensors.x_scale, 0, tiles.rows, 0, x.depth, inputs, tiles.pitch)
        for row in range(tiles.rows):
            _pad(inputs + row * tiles.pitch, x.depth)
        while True:
            first = claim(address) * tiles.columns
            if first >= w.rows:
                return
            count = min(tiles.columns, w.rows - first)
            for column in range(0, count, columns):
                for row in range(0, tiles.rows, rows):
                    to = sums + row * sums_pitch + 4 * column
                    dot(w, tensors, first + column, inputs + row * tiles.pitch, tiles.pitch, to, sums_pitch)
            for row in range(x.rows):
                finish(tensors, result, sums + row * sums_pitch, row, first, count)

    return stream
