"""Quantize and dequantize, for any rank, strides and block shape.

The tensor is cut into tiles of rows and columns. A tile's rows share their scales, and its columns are whole
blocks or a piece of one. Where tiles hold whole blocks, each is measured and encoded while it is in the cache.
Otherwise the pieces first gather each block's largest magnitude in the scale tensor, a phase at a time.
"""

import math
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from fewbits._formats import ELEMENTS, Element, Format
from fewbits._kernels.axes import Axis, blocked_axes
from fewbits._kernels.cpu.codecs import CODECS, MAGNITUDE, Codec, scale_for
from fewbits._kernels.cpu.launch import JOB_SIZE, Launch, claim, join, kernel, read_job, size_of
from fewbits._kernels.cpu.runs import WIDTH, Run, packed, steps
from fewbits._kernels.cpu.vectors import F32, I32, Value, Variable, emitted, loop, reader, stack
from fewbits._kernels.problems import Dequantize, Plan, Quantize, Strided

TILE_ELEMENTS = 1 << 17  # at most, so that the second pass reads from the L2 cache
TILE_COLUMNS = 4096
LEAST_COLUMNS = 256  # taller blocks are cut into pieces instead
STRIDED_COLUMNS = 128  # each has a cache line of its own, which must last until the next row
TILE_SCALES = 1024
TASK_ELEMENTS = 1 << 15

# FUSED does the work of the other four, which otherwise run in this order. Given scales need CONVERT alone.
FUSED, CLEAR, MEASURE, FINISH, CONVERT = range(5)


class Tensors(NamedTuple):
    plain: int
    data: int
    scale: int


class Walk(NamedTuple):
    """A `Cut` for each axis follows it, in the order in which tiles are counted."""

    axes: int
    row_axis: int
    column_axis: int
    tiles: int
    tiles_per_task: int


class Cut(NamedTuple):
    """An axis as periods, each a tile of whole blocks or a block of several tiles. Strides are in bytes."""

    size: int
    block: int
    tile: int
    tiles: int
    period: int
    pieces: int  # tiles in a period
    plain: int
    data: int
    scale: int
    period_scale: int


class Tile(NamedTuple):
    plain: Any
    data: Any
    rows: Any
    columns: Any
    scales: Any  # the address of a contiguous copy, on the stack


def _measure(codec: Codec, per_column: bool, tile: Tile, rows: Any, columns: Any) -> None:
    """Raises `tile.scales` to the blocks' largest magnitudes. As integers, NaN is above infinity."""
    with loop(0, tile.rows) as row:
        plain = Run(codec, tile.plain + row * rows.plain, columns.plain)
        if per_column:
            amax = packed(tile.scales)
            for step in steps(0, tile.columns, plain.contiguous):
                amax.store(step, amax.codes(step).max(plain.load(step).view(I32) & MAGNITUDE).view(F32))
        else:
            slot = Variable(tile.scales)
            with loop(0, tile.columns, columns.block) as first:
                largest = Variable(row.constant(0, codec.storage, WIDTH))
                for step in steps(first, tile.columns.min(first + columns.block), plain.contiguous):
                    largest.value = largest.value.max(plain.codes(step) & (1 << 8 * codec.size - 1) - 1)
                slot.value.store(slot.value.load(I32).max(codec.decode(largest.value.reduce(Value.max)).view(I32)))
                slot.value += 4


def _convert(codecs: tuple[Codec, Codec], encodes: bool, per_column: bool, tile: Tile, rows: Any, columns: Any) -> None:
    with loop(0, tile.rows) as row:
        plain = Run(codecs[0], tile.plain + row * rows.plain, columns.plain)
        data = Run(codecs[1], tile.data + row * rows.data, columns.data)
        source, target = (plain, data) if encodes else (data, plain)
        block, slot = tile.columns if per_column else columns.block, Variable(tile.scales)
        with loop(0, tile.columns, block) as first:
            shared = slot.value.load(F32)
            slot.value += 4
            for step in steps(first, tile.columns.min(first + block), plain.contiguous & data.contiguous):
                (source.at(step) + tile.columns * source.stride).prefetch()
                values, scale = source.load(step), packed(tile.scales).load(step) if per_column else shared
                target.store(step, values / scale if encodes else values * scale)


def _finish(element: Element, scales: Value, count: Value) -> None:
    with loop(0, count * 4, 4) as offset:
        (scales + offset).store(scale_for(element, (scales + offset).load(I32)))


def _each_scale(action: Any, source: Value, source_stride: Value, to: Value, stride: Value, count: Value) -> None:
    with loop(0, count) as index:
        action(to + index * stride, (source + index * source_stride).load(I32))


_read_tensors, _read_walk, _read_cut = reader(Tensors), reader(Walk), reader(Cut)
_WALK_SIZE, _CUT_SIZE = size_of(Walk), size_of(Cut)
_stacked_scales = emitted(lambda beside: stack(beside, 4 * TILE_SCALES))
_copy = emitted(_each_scale, Value.store)
_clear = emitted(_each_scale, lambda to, value: to.store(value.like(0)))
_raise = emitted(_each_scale, lambda to, value: to.atomic("max", value))


@cache
def _kernel(dtype: torch.dtype, element: Element, encodes: bool, per_column: bool) -> Any:
    measure = emitted(_measure, CODECS[dtype], per_column)
    convert = emitted(_convert, (CODECS[dtype], CODECS[element.dtype]), encodes, per_column)
    finish = emitted(_finish, element)

    @kernel
    def blocks(address: int) -> None:
        job = read_job(address)
        if join(address) >= job.workers:
            return
        tensors, walk, cuts = _read_tensors(address + JOB_SIZE), _read_walk(job.layout), job.layout + _WALK_SIZE
        rows, columns = _read_cut(cuts + walk.row_axis * _CUT_SIZE), _read_cut(cuts + walk.column_axis * _CUT_SIZE)
        scales, phase = _stacked_scales(address), job.phase
        while True:
            first = claim(address) * walk.tiles_per_task
            if first >= walk.tiles:
                return
            for number in range(first, min(first + walk.tiles_per_task, walk.tiles)):
                plain, data, scale = tensors
                rest, height, width, earlier_pieces = number, 0, 0, 0
                for axis in range(walk.axes):
                    cut = _read_cut(cuts + axis * _CUT_SIZE)
                    rest, index = divmod(rest, cut.tiles)
                    period, piece = divmod(index, cut.pieces)
                    start = period * cut.period + piece * cut.tile
                    extent = min(cut.tile, cut.period - piece * cut.tile, cut.size - start)
                    plain += start * cut.plain
                    data += start * cut.data
                    scale += period * cut.period_scale
                    earlier_pieces += piece
                    height = extent if axis == walk.row_axis else height
                    width = extent if axis == walk.column_axis else width
                tile, count = Tile(plain, data, height, width, scales), (width - 1) // columns.block + 1

                if phase in (FINISH, CONVERT):
                    _copy(scale, columns.scale, scales, 4, count)
                if encodes:
                    if phase in (FUSED, MEASURE):
                        _clear(scales, 4, scales, 4, count)
                        measure(tile, rows, columns)
                    if phase == CLEAR:
                        _clear(scales, 4, scale, columns.scale, count)
                    elif phase == MEASURE:
                        _raise(scales, 4, scale, columns.scale, count)
                    elif phase != CONVERT and earlier_pieces == 0:
                        finish(scales, count)
                        _copy(scales, 4, scale, columns.scale, count)
                if phase in (FUSED, CONVERT):
                    convert(tile, rows, columns)

    return blocks


def _cut(axis: Axis, tile: int, plain_size: int) -> Cut:
    period = max(axis.block, tile)
    pieces, (periods, rest) = -(-period // tile), divmod(axis.size, period)
    tiles = periods * pieces + -(-rest // tile)
    strides = axis.plain * plain_size, axis.data, axis.scale * 4, axis.scale * 4 * (period // axis.block)
    return Cut(axis.size, axis.block, tile, tiles, period, pieces, *strides)


def _tiling(
    plain: Strided, data: Strided, scale: Strided, format: Format, encodes: bool, measures: bool
) -> tuple[Launch, dict[str, int], bool]:
    """A launch, its tiles, and whether they hold whole blocks."""
    axes = blocked_axes(plain, data, scale, format)
    columns, *outer = sorted(axes, key=lambda axis: (axis.size == 1, axis.plain + axis.data))
    rows, *others = sorted(outer, key=lambda axis: -axis.block)
    contiguous = columns.plain == columns.data == 1

    if columns.block > TILE_ELEMENTS:
        width = TILE_ELEMENTS
    else:
        fitting = max(TILE_ELEMENTS // rows.block, LEAST_COLUMNS) if measures else TILE_COLUMNS
        wanted = min(fitting, TILE_COLUMNS) if contiguous else STRIDED_COLUMNS
        width = columns.block * min(max(wanted // columns.block, 1), TILE_SCALES, -(-columns.size // columns.block))
    height = min(rows.block, TILE_ELEMENTS // width)

    # Strided columns share their cache lines with the next rows, so those tiles come next.
    order = [(columns, width), (rows, height)] if contiguous else [(rows, height), (columns, width)]
    cuts = [_cut(axis, tile, plain.dtype.itemsize) for axis, tile in order + [(axis, 1) for axis in others]]
    tiles, per_task = math.prod(cut.tiles for cut in cuts), max(TASK_ELEMENTS // (width * height), 1)
    walk = Walk(len(cuts), int(contiguous), int(not contiguous), tiles, per_task)
    build = partial(_kernel, plain.dtype, ELEMENTS[format.element], encodes, columns.block == 1)
    launch = Launch(build, [walk, *cuts], useful_workers=tiles // per_task)
    return launch, {"rows": height, "columns": width}, all(cut.pieces == 1 for cut in cuts)


def plan_quantize(problem: Quantize) -> Plan:
    x, data, scale, format, given = problem
    launch, tiles, whole = _tiling(x, data, scale, format, encodes=True, measures=not given)
    if given:
        return Plan("cpu", "quantize", tiles, "the scales are given", partial(launch, phase=CONVERT))
    if whole:
        return Plan("cpu", "quantize", tiles, "a tile holds whole blocks", partial(launch, phase=FUSED))

    def run(*tensors: torch.Tensor) -> None:
        for phase in (CLEAR, MEASURE, FINISH, CONVERT):
            launch(*tensors, phase=phase)

    return Plan("cpu", "quantize_two_pass", tiles, "a block spans several tiles, so x is read twice", run)


def plan_dequantize(problem: Dequantize) -> Plan:
    launch, tiles, _ = _tiling(problem.out, problem.data, problem.scale, problem.format, encodes=False, measures=False)

    def run(data: torch.Tensor, scale: torch.Tensor, out: torch.Tensor) -> None:
        launch(out, data, scale, phase=CONVERT)

    return Plan("cpu", "dequantize", tiles, "one kernel serves every layout", run)
