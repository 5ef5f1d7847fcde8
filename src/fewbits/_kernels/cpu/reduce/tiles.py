"""How `reduce` and `softmax` are cut into tiles.

Vectors run along the last axis, which is the nearest to contiguous, unless it is very short. If that axis is kept, a
kernel goes down the columns. No result depends on how many rows or columns share a tile.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from fewbits._kernels.cpu.jit.launch import JOB_SIZE, Job, claims, count
from fewbits._kernels.cpu.jit.memory import SQUARE, WIDTH
from fewbits._kernels.cpu.jit.simd import I64, Value, loop, read
from fewbits._kernels.cpu.reduce import rows
from fewbits._kernels.cpu.reduce.rows import Reader, Request, Rows, fetch
from fewbits._kernels.problems import Map

TILE_ELEMENTS, TILE_ROWS = 4096, 256
LEAST_COLUMNS, MOST_COLUMNS = 256, 2048
TASK_ELEMENTS = 1 << 15
FEW = 16  # rows. So many are always fetched at once
_TABLE = 8 * TILE_ROWS + 64


class Sweep(NamedTuple):
    """Each of `lines` is `depth` rows of `length`. Where vectors run along the reduced axis the depth is 1."""

    lines: int
    depth: int
    length: int
    tile_rows: int  # that are fetched at once
    tile_columns: int
    tiles: int = 0
    tiles_per_task: int = 1
    chunk: int = 0  # the most of the reduced axes that one tile covers
    chunks: int = 1
    chunk_stride: int = 0  # the bytes between the results of chunks
    source: Any = 0
    target: Any = 0
    pitch: int = 0
    scratch: int = 0  # two tables, the source's buffer, and the kernel's own memory


class Axes(NamedTuple):
    values: Map
    kept: list[int]  # without that of the vectors
    reduced: list[int]
    across: int

    @property
    def is_along(self) -> bool:
        return self.across in self.reduced

    def count(self, axes: list[int]) -> int:
        return math.prod(self.values.shape[axis] for axis in axes)

    def target(self, slot: int, axes: list[int]) -> Rows:
        tensor: Any = self.values.tensors[slot]
        return rows.in_place(tensor, slot, self.values.shape, axes or self.reduced, self.across, False)


def find_axes(values: Map, reduced: tuple[bool, ...], ordered: bool) -> Axes:
    """If `ordered`, vectors run along the reduced axes whatever the layout, so that sums have one order."""
    axes = range(len(reduced))
    gone = [axis for axis in axes if reduced[axis]]
    across, shape = gone[-1] if ordered else axes[-1], values.shape
    longest = max((axis for axis in axes if not reduced[axis]), key=shape.__getitem__)
    line = math.prod(shape[axis] for axis in {*gone, across})
    if not ordered and shape[across] < WIDTH and line <= 2 * FEW < shape[longest]:
        across = longest  # gathering whole steps costs less than starting on so many short rows
    return Axes(values, [axis for axis in axes if not reduced[axis] and axis != across], gone, across)


def cut(axes: Axes, chunk: int, splits: bool) -> tuple[Reader, Sweep]:
    """A tile takes a `chunk` of the reduced axes at a time. If it `splits` them it takes only one."""
    lines, size = axes.count(axes.kept), axes.count(axes.reduced)
    chunks = -(-size // chunk) if splits else 1
    if axes.is_along:
        reader, source = rows.source(axes.values, axes.kept, axes.reduced)
        depth, length, columns = 1, size, min(size, chunk)
        height = min(max(TILE_ELEMENTS // columns, 1), TILE_ROWS, lines)
        tiles = -(-lines // height) * chunks
    else:
        reader, source = rows.source(axes.values, axes.kept + axes.reduced, [axes.across])
        depth, length = size, axes.values.shape[axes.across]
        wanted = min(-(-(os.cpu_count() or 1) // (lines * chunks)), length // LEAST_COLUMNS)
        columns = -(-length // max(wanted, -(-length // MOST_COLUMNS)))
        columns += -columns % WIDTH
        height = min(max(TILE_ELEMENTS // columns & -SQUARE, SQUARE), TILE_ROWS)
        height = depth if depth <= FEW else height
        tiles = lines * -(-length // columns) * chunks
    per_task, pitch = max(TASK_ELEMENTS * tiles // (lines * depth * length), 1), rows.buffer_pitch(reader, columns)
    sweep = Sweep(lines, depth, length, height, columns, tiles, per_task, chunk, chunks, source=source, pitch=pitch)
    return reader, sweep


def scratch_for(sweep: Sweep, own: int) -> int:
    size = 2 * _TABLE + sweep.tile_rows * sweep.pitch + 64 + own
    return size + -size % 64


class Worker:
    """A thread's view of a sweep."""

    def __init__(self, job: Value) -> None:
        self._job, self._number = job, count("joined", job)
        self.sweep = sweep = read(Sweep, read(Job, job).layout)
        self._sources = read(Job, job).scratch + self._number * sweep.scratch
        self._targets, self._buffer = self._sources + _TABLE, self._sources + 2 * _TABLE
        self.memory = self._buffer + sweep.tile_rows * sweep.pitch + 63 & -64

    @contextmanager
    def tiles_along(self) -> Iterator[tuple[Value, Value, Value]]:
        """A loop over tiles, with each one's chunk, its first row and how many it has."""
        sweep = self.sweep
        with claims(self._job, self._number, sweep.tiles, sweep.tiles_per_task) as number:
            first = number // sweep.chunks * sweep.tile_rows
            yield number % sweep.chunks, first, (sweep.lines - first).min(sweep.tile_rows)

    @contextmanager
    def tiles_down(self) -> Iterator[tuple[Value, Value, Value, Value]]:
        """A loop over tiles, with each one's chunk, its line, its first column and how many it has."""
        sweep = self.sweep
        with claims(self._job, self._number, sweep.tiles, sweep.tiles_per_task) as number:
            first, rest = number // sweep.lines // sweep.chunks * sweep.tile_columns, number // sweep.lines
            yield rest % sweep.chunks, number % sweep.lines, first, (sweep.length - first).min(sweep.tile_columns)

    def bands(
        self, rows: Value, columns: Value, size: int, heights: tuple[int, ...]
    ) -> Iterator[tuple[list[Value], Value]]:
        """Loops over steps of several fetched rows. It emits the body of the `for` that it drives for each height."""
        done = rows.like(0)
        for height in heights:
            with loop(done, rows & -height, height) as row:
                sources = [self.source(row + line) for line in range(height)]
                ahead = (sources[1 % height] - sources[0]) * (2 * SQUARE)
                with loop(0, columns, WIDTH) as column:
                    for source in sources if height == SQUARE else ():
                        (source + column * size + ahead).prefetch()
                    yield sources, column
            done = rows & -height

    def fetch_sources(self, row: Value, count: Value | int, start: Value | int, columns: Value) -> None:
        self._fetch(self.sweep.source, self._sources, row, count, start, columns)

    def fetch_targets(self, row: Value, count: Value | int, start: Value | int) -> None:
        self._fetch(self.sweep.target, self._targets, row, count, start, row.like(0))

    def source(self, row: Value | int) -> Value:
        return (self._sources + row * 8).load(I64)

    def target(self, row: Value | int) -> Value:
        return (self._targets + row * 8).load(I64)

    @property
    def target_stride(self) -> Value:
        return (read(Rows, self.sweep.target).across + 8).load(I64)

    def _fetch(self, source: Any, table: Any, row: Any, count: Any, start: Any, columns: Any) -> None:
        arguments: Any = self._job + JOB_SIZE, row, count, start, columns + start, table, self._buffer
        fetch(Request._make([source, *arguments, self.sweep.pitch]))
