"""The product for a few rows: weights stream from memory and are decoded in registers.

Every thread decodes all of x into its scratch memory, then takes dot products along K, with a lane for each
K modulo the vector's length. The weights must be contiguous along K.
"""

from functools import cache
from typing import Any, NamedTuple

from fewbits._kernels.cpu import operands
from fewbits._kernels.cpu.codecs import CODECS, is_finite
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
from fewbits._kernels.cpu.runs import WIDTH, Step, end_of_whole_steps, packed, partial_steps
from fewbits._kernels.cpu.vectors import F32, Value, Variable, emitted, loop, reader

COLUMNS = {1: 4, 2: 2, 3: 2, 4: 2}  # of a tile, by its rows: what sixteen registers hold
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


def _sums(side: Side, w: Any, tensors: Any, column: Value, inputs: list[Value], fast: Value) -> list[list[Value]]:
    """A tile's dot products. The fast way scales each block's sum, not each weight, and so may overflow."""
    codec = CODECS[side.dtype]
    starts = [operands.locate(w, tensors.w, tensors.w_scale, column + index) for index in range(COLUMNS[len(inputs)])]

    def accumulators() -> list[list[Variable]]:
        return [[Variable(column.constant(0, F32, LANES)) for _ in inputs] for _ in starts]

    def add(sums: list[Variable], weights: Value, k: Value) -> None:
        for total, row in zip(sums, inputs, strict=True):
            for left, right in zip(packed(row).load(Step(k)).split(LANES), weights.split(LANES), strict=True):
                total.value = total.value.plus_product(left, right)

    def scale(address: Value) -> Value:
        return address.load(F32) if side.scaled else column.constant(1, F32)

    totals, offset = accumulators(), Variable(column.like(0))
    middle = end_of_whole_steps(column.like(0), w.depth, fast)  # a step never spans two blocks
    with loop(0, middle, w.k_block) as first:
        partials = accumulators()
        with loop(first, middle.min(first + w.k_block), WIDTH) as k:
            # One sweep over the next tile's rows: a prefetch for each row would crowd one set of the cache.
            for line in range(0, WIDTH * len(starts) * codec.size, 64):
                (starts[-1][0] + w.row_stride + k * (len(starts) * codec.size) + line).prefetch()
            for (elements, _), sums in zip(starts, partials, strict=True):
                add(sums, codec.widen(packed(elements, codec).codes(Step(k))), k)
        for (_, scales), sums, parts in zip(starts, totals, partials, strict=True):
            for total, part in zip(sums, parts, strict=True):
                total.value = total.value.plus_product(part.value, scale(scales + offset.value) * codec.gain)
        offset.value += w.scale_k
    for step in partial_steps(middle, w.depth):
        for (elements, scales), sums in zip(starts, totals, strict=True):
            weights = packed(elements, codec).load(step) * scale(scales + step.start // w.k_block * w.scale_k)
            add(sums, step.masked(weights), step.start)  # an infinite scale turns the filling into NaN
    return [[total.value.reduce(Value.__add__) for total in sums] for sums in totals]


def _dot(
    side: Side, rows: int, w: Any, tensors: Any, column: Value, x: Value, pitch: Value, to: Value, to_pitch: Value
) -> None:
    """Writes a tile's sums. Those that the fast way leaves infinite or NaN are taken again the slow way."""
    attempts = Variable(x.like(2))
    with loop(0, attempts) as attempt:
        fast, settled = attempt.equals(0), attempt.equals(attempt)
        for index, sums in enumerate(_sums(side, w, tensors, column, [x + pitch * row for row in range(rows)], fast)):
            for row, total in enumerate(sums):
                at = to + to_pitch * row + 4 * index
                kept = fast.select(total, at.load(F32))
                at.store(is_finite(kept).select(kept, total))
                settled &= is_finite(kept)
        attempts.value = settled.select(1, attempts.value)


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
