"""How a `Map` is cut into tiles, and the records that tell its kernel so.

A tile is some rows and columns, where the columns are the axis along which vectors run. With a `block_max` it
holds whole blocks, and with a `row_sum` whole rows, so no result depends on which thread took it.
"""

import math
from typing import NamedTuple

from fewbits._ir import PACKED
from fewbits._kernels.cpu.elementwise.stages import BUFFERED, UNUSED, Level, Operand, Variant, schedule
from fewbits._kernels.cpu.jit.codecs import STORED
from fewbits._kernels.cpu.jit.memory import WIDTH
from fewbits._kernels.problems import Access, Map

TILE_ELEMENTS = 4096  # so that each sweep after the first reads from the L1 cache
TALL_ELEMENTS = 1 << 16  # or, where a block has several rows, from the L2 cache
MOST_ELEMENTS = 1 << 17  # larger blocks take a pass of their own
LEAST_COLUMNS = 256
STRIDED_ROWS, STRIDED_COLUMNS = 256, 128  # whole cache lines, whichever way a tensor is contiguous
SHARING_ROWS = 64  # enough to repay computing a value for each column
TASK_ELEMENTS = 1 << 15


class Walk(NamedTuple):
    """The offsets from `place_buffers` follow it. Then come the axes, columns first and rows next."""

    axes: int
    tiles: int
    tiles_per_task: int
    segment: int  # its columns
    block_segments: int
    block_rows: int
    whole_steps: int  # 0 if a segment may start in the middle of a byte, or 4-bit data is strided
    scratch: int  # bytes for each worker


class Cut(NamedTuple):
    """An axis as periods, each one tile or several pieces. A `Reach` for each tensor follows it."""

    size: int
    tile: int
    tiles: int
    period: int
    pieces: int


class Reach(NamedTuple):
    block: int
    stride: int  # in bytes


class Tiling(NamedTuple):
    variant: Variant
    walk: Walk
    records: list[tuple[int, ...]]
    rows: int
    columns: int


def holds_blocks(problem: Map) -> bool:
    columns, rows, *others = _axes(problem)
    size, height = problem.shape[columns], problem.blocks[rows]
    if problem.uses("row_sum"):
        fits = height == 1 or height * size <= MOST_ELEMENTS
    else:
        fits = height * max(problem.blocks[columns], min(size, LEAST_COLUMNS)) <= MOST_ELEMENTS
    return fits and all(problem.blocks[axis] == 1 for axis in others)


def tiling(problem: Map) -> Tiling:
    columns, rows, *others = axes = _axes(problem)
    assert not problem.uses("block_max") or all(problem.blocks[axis] == 1 for axis in others), "a tile has two axes"
    variant, segment = _variant(problem, columns, rows)
    size = problem.shape[columns]
    dense = {slot: tensor for slot, tensor in enumerate(problem.tensors) if tensor and variant.tensors[slot].dense}
    strided = [slot for slot, tensor in dense.items() if tensor.strides[columns] != 1 and size >= WIDTH]
    nibbles = [slot for slot, tensor in dense.items() if tensor.storage in PACKED]
    whole_steps = not any(slot in strided or (segment % 2 == 1 and segment < size) for slot in nibbles)

    across, down = _cuts(problem, columns, rows, variant.maxima, segment, not strided)
    cuts = [across, down, *[_cut(problem.shape[axis], 1, 1) for axis in others]]
    offsets, scratch = place_buffers(variant, down.tile, across.tile, segment, strided)

    walk = Walk(
        axes=len(cuts),
        tiles=math.prod(cut.tiles for cut in cuts),
        tiles_per_task=max(TASK_ELEMENTS // (across.tile * down.tile), 1),
        segment=segment,
        block_segments=-(-problem.blocks[columns] // segment),
        block_rows=problem.blocks[rows],
        whole_steps=whole_steps,
        scratch=scratch,
    )
    records = [walk, offsets]
    for axis, cut in zip(axes, cuts, strict=True):
        records += [cut, *[reach(tensor, axis) for tensor in problem.tensors]]
    return Tiling(variant, walk, records, down.tile, across.tile)


def place_buffers(
    variant: Variant, rows: int, columns: int, segment: int, strided: list[int]
) -> tuple[tuple[int, ...], int]:
    """The offset of each buffer that a tile needs, then of each tensor's packed tile or -1; and the bytes of all."""
    plan = schedule(variant)
    counts = {
        Level.SEGMENT: rows * -(-columns // segment),
        Level.COLUMN: columns,
        Level.ELEMENT: rows * (columns + WIDTH),
    }
    sizes = [counts[plan.levels[i]] * STORED[BUFFERED[variant.program[i].type]].size for i in plan.buffers]
    sizes += [4 * columns] * len(plan.sums)
    sizes += [
        counts[Level.ELEMENT] * STORED[storage].size if slot in strided and storage not in PACKED else 0
        for slot, (storage, _, _) in enumerate(variant.tensors)
    ]
    offsets, scratch = [], 0
    for each in sizes:
        offsets.append(scratch if each else -1)
        scratch += each and each + -each % 64 + 8 * WIDTH  # a last step is written whole
    return tuple(offsets), scratch


def _axes(problem: Map) -> list[int]:
    """The columns, the rows, and the rest."""
    shape, used = problem.shape, [tensor for tensor in problem.tensors if tensor is not None]
    dense = [tensor for tensor in used if max(tensor.blocks) == 1 or tensor.storage in PACKED]
    axes = list(range(len(shape)))[::-1]
    if not problem.uses("row_sum") and not any(tensor.storage in PACKED for tensor in used):
        short = WIDTH // 2 if math.prod(shape) > TILE_ELEMENTS else 2
        axes.sort(key=lambda axis: (shape[axis] < short, sum(tensor.strides[axis] for tensor in dense)))
    return axes[:1] + sorted(axes[1:], key=lambda axis: (-problem.blocks[axis], shape[axis] == 1))


def _variant(problem: Map, columns: int, rows: int) -> tuple[Variant, int]:
    """Also gives the length of a segment, which divides the blocks of every tensor that is read by segment."""
    size, width, height = problem.shape[columns], problem.blocks[columns], problem.blocks[rows]
    by_column = width == 1 and (height > 1 or problem.uses("block_max") or problem.uses("store_max"))
    segment = width if 1 < width < size else 0
    operands = []
    for tensor in problem.tensors:
        if tensor is None:
            operands.append(UNUSED)
            continue
        if tensor.storage in PACKED:
            operands.append(Operand(tensor.storage, Level.ELEMENT, False))
            continue
        block, tall, level = tensor.blocks[columns], tensor.blocks[rows], Level.ELEMENT
        blocked = block > 1
        if tensor.layout.shape in ((), (1,)):
            level, blocked = Level.CALL, True
        elif by_column and tall > 1 and (tall % height == 0 or tall >= problem.shape[rows]):
            level = Level.COLUMN
        elif blocked and block >= size:
            level = Level.SEGMENT
        elif blocked and ((common := math.gcd(segment, block)) == segment or common % 8 == 0):
            level, segment = Level.SEGMENT, common
        operands.append(Operand(tensor.storage, level, blocked or level is Level.COLUMN))
    return Variant(problem.program, tuple(operands), Level.COLUMN if by_column else Level.SEGMENT), segment or size


def _cuts(problem: Map, columns: int, rows: int, maxima: Level, segment: int, contiguous: bool) -> tuple[Cut, Cut]:
    size, holds = problem.shape[columns], problem.uses("block_max")
    banded = maxima is Level.COLUMN or (holds and problem.blocks[rows] > 1)  # a tile stays within one block's rows
    band = problem.blocks[rows] if banded else 1
    height = band if holds else min(band, SHARING_ROWS)

    wanted = min(max(TALL_ELEMENTS // height, LEAST_COLUMNS), TILE_ELEMENTS)
    if not contiguous:
        wanted = min(wanted, max(TILE_ELEMENTS // problem.shape[rows], STRIDED_COLUMNS))
    wanted -= wanted % WIDTH
    unit = problem.blocks[columns] if holds and maxima is Level.SEGMENT else segment
    if problem.uses("row_sum"):
        width = size
    elif unit <= wanted or (holds and maxima is Level.SEGMENT):
        width = min(unit * max(wanted // unit, 1), size)
    else:
        width = wanted

    if not banded:
        height = max(TILE_ELEMENTS // width, 1 if contiguous else min(STRIDED_ROWS, TALL_ELEMENTS // width), 1)
    elif not holds:
        height = min(height, max(TALL_ELEMENTS // width, 1))
    return _cut(size, width, unit), _cut(problem.shape[rows], min(height, problem.shape[rows]), band)


def _cut(size: int, tile: int, unit: int) -> Cut:
    """Tiles that are whole units, or else do not cross from one to the next."""
    period = max(unit, tile)
    pieces, (periods, rest) = -(-period // tile), divmod(size, period)
    return Cut(size, tile, periods * pieces + -(-rest // tile), period, pieces)


def reach(tensor: Access | None, axis: int) -> Reach:
    if tensor is None:
        return Reach(1, 0)
    return Reach(tensor.blocks[axis], tensor.strides[axis] * STORED[tensor.storage].size)
