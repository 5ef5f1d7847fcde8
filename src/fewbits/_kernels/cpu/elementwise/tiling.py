"""The stages in which a tile evaluates a program, how a `Map` is cut into tiles, and the records that say so.

A tile is some rows and columns, where the columns are the axis along which vectors run. With a `block_max` it
holds whole blocks, and with a `row_sum` whole rows, so no result depends on which thread took it.
"""

import math
from enum import Enum
from functools import cache, reduce
from typing import Any, NamedTuple

from fewbits._ir import PACKED, Program
from fewbits._kernels.cpu.jit.codecs import STORED
from fewbits._kernels.cpu.jit.memory import SQUARE, WIDTH
from fewbits._kernels.problems import Access, Map

MAXIMA = ("block_max", "store_max")
REDUCTIONS = (*MAXIMA, "row_sum")
BUFFERED = {"f32": "f32", "f64": "f64", "i32": "int32", "i64": "int64", "bool": "bool"}  # a kept value's storage
TILE_ELEMENTS = 4096  # so that each sweep after the first reads from the L1 cache
TALL_ELEMENTS = 1 << 16  # or, where a block has several rows, from the L2 cache
MOST_ELEMENTS = 1 << 17  # larger blocks take a pass of their own
LEAST_COLUMNS = 256
STRIDED_ROWS, STRIDED_COLUMNS = 256, 128  # whole cache lines, whichever way a tensor is contiguous
SHARING_ROWS = 64  # enough to repay computing a value for each column
TASK_ELEMENTS = 1 << 15
SHORT_BLOCKS = range(2, WIDTH)  # a step takes as many whole ones as fit, and computes their values for each element
TAILED_SEGMENTS = range(WIDTH, 6 * WIDTH)  # in which a last step that is not whole would take most of the time


class Level(Enum):
    """What a value is computed once for. The segments, or else the columns, of a tile are its cells."""

    CALL = 0
    SEGMENT = 1  # a stretch of one row that crosses no block's edge
    COLUMN = 2  # of a tile
    ELEMENT = 3

    def join(self, other: "Level") -> "Level":
        return other if self is Level.CALL else self if other in (self, Level.CALL) else Level.ELEMENT


CELLS = (Level.SEGMENT, Level.COLUMN)


class TensorKind(NamedTuple):
    """What a kernel must know of a tensor at compile time."""

    storage: str
    level: Level
    blocked: bool  # whether elements of one row share a place, as in a grid of scales
    share: int = 1  # or how many do, where that is one of SHORT_BLOCKS and it is not `blocked`

    @property
    def dense(self) -> bool:
        return self.level is Level.ELEMENT and not self.blocked


UNUSED = TensorKind("uint8", Level.CALL, False)


class Variant(NamedTuple):
    program: Program
    tensors: tuple[TensorKind, ...]  # those that the program does not use are `UNUSED`
    maxima: Level  # COLUMN where blocks are one column wide, and otherwise SEGMENT
    short: int = 0  # the columns of a block whose maximum is found within a step, with no stage of its own
    span: int = WIDTH  # the columns of a step
    tail: int = 0  # and those that whole steps leave of a segment, where they have code of their own

    def dense(self, op: str) -> list[int]:
        """The tensors that the program loads, or stores, which have a place for each column."""
        return [step.constant for step in self.program if step.op == op and self.tensors[step.constant].dense]


class Stage(NamedTuple):
    """One loop over a tile."""

    level: Level
    places: tuple[int, ...]  # of the instructions that it runs
    inputs: tuple[int, ...]  # of the values that earlier stages left for it


class Schedule(NamedTuple):
    levels: tuple[Level, ...]  # of each instruction
    once: tuple[int, ...]
    stages: tuple[Stage, ...]
    buffers: tuple[int, ...]  # the instructions whose values are kept in scratch memory
    sums: tuple[int, ...]  # each `row_sum` also has a buffer for one row of its terms


@cache
def schedule(variant: Variant) -> Schedule:
    """Each reduction ends a phase. A phase computes its cells' values, and then sweeps the elements."""
    program, ends_phase = variant.program, ("row_sum",) if variant.short else REDUCTIONS
    levels: list[Level] = []
    phases: list[int] = []
    for step in program:
        level = reduce(Level.join, [levels[arg] for arg in step.args], Level.CALL)
        if step.op in REDUCTIONS:
            level = Level.SEGMENT if step.op not in MAXIMA else Level.ELEMENT if variant.short else variant.maxima
        elif step.op in ("load", "store"):
            level = level.join(variant.tensors[step.constant].level)
        levels.append(level)
        phases.append(max([phases[arg] + (program[arg].op in ends_phase) for arg in step.args], default=0))

    def at(level: Level, phase: int) -> list[int]:
        return [i for i in everything if levels[i] is level and phases[i] == phase and i not in reductions]

    everything, stages, swept = range(len(program)), [], set[int]()
    reductions = [i for i in everything if program[i].op in ends_phase]
    for phase in range(max(phases) + 1):
        # Elements are computed when first needed, and then kept, except that loading again is as cheap.
        needed = {i for i in at(Level.ELEMENT, phase) if program[i].op == "store"}
        needed |= {i for i in reductions if phases[i] == phase}
        for i in reversed(everything):
            if i in needed:
                needed |= {arg for arg in program[i].args if levels[arg] is Level.ELEMENT and arg not in swept}
        swept |= {i for i in needed if program[i].op != "load"}
        cells = [(level, at(level, phase)) for level in CELLS]
        for level, places in [*cells, (Level.ELEMENT, sorted(needed))]:
            used = {arg for i in places for arg in program[i].args if levels[arg] is not Level.CALL}
            if places:
                stages.append(Stage(level, tuple(places), tuple(sorted(used - set(places)))))

    buffers = {i for stage in stages for i in stage.inputs} | set(reductions)
    buffers |= {i for i in everything if program[i].op in ("load", "store") and levels[i] in CELLS}
    sums = tuple(i for i in reductions if program[i].op == "row_sum")
    return Schedule(tuple(levels), tuple(at(Level.CALL, 0)), tuple(stages), tuple(sorted(buffers)), sums)


class Walk(NamedTuple):
    """The offsets from `place_buffers` follow it. Then come the axes, columns first and rows next."""

    axes: int
    tiles: int
    tiles_per_task: int
    segment: int  # its columns
    block_segments: int
    block_rows: int
    whole_steps: int  # 0 if a segment may start in the middle of a byte
    scratch: int  # bytes for each worker
    copiers: Any = 0


class Cut(NamedTuple):
    """An axis as periods, each one tile or several pieces. An `AxisStride` for each tensor follows it."""

    size: int
    tile: int
    tiles: int
    period: int
    pieces: int


class AxisStride(NamedTuple):
    block: int
    stride: int  # in bytes


class Tiling(NamedTuple):
    variant: Variant
    walk: Walk
    records: list[tuple[int, ...]]  # that follow the walk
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


def choose(problem: Map) -> Tiling:
    columns, rows, *others = axes = _axes(problem)
    assert not problem.uses("block_max") or all(problem.blocks[axis] == 1 for axis in others), "a tile has two axes"
    variant, segment = _variant(problem, columns, rows)
    size = problem.shape[columns]
    dense = {slot: tensor for slot, tensor in enumerate(problem.tensors) if tensor and variant.tensors[slot].dense}
    strided = [slot for slot, tensor in dense.items() if tensor.strides[columns] != 1 and size >= WIDTH]
    whole_steps = segment % 2 == 0 or segment == size or not any(each.storage in PACKED for each in dense.values())

    across, down = _cuts(problem, columns, rows, variant, segment, not strided)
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
    records = [offsets]
    for axis, cut in zip(axes, cuts, strict=True):
        records += [cut, *[axis_stride(tensor, axis) for tensor in problem.tensors]]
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
        counts[Level.ELEMENT] * STORED[storage].size if slot in strided else 0
        for slot, (storage, *_) in enumerate(variant.tensors)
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
    has_maxima = problem.uses("block_max") or problem.uses("store_max")
    by_column = width == 1 and (height > 1 or has_maxima)
    is_short = (
        width in SHORT_BLOCKS and size >= WIDTH and not problem.uses("store_max") and (height == 1 or not has_maxima)
    )
    if any(tensor and tensor.storage in PACKED for tensor in problem.tensors):  # whose steps must be whole bytes
        is_short = is_short and WIDTH // width * width % 2 == 0
    span, segment = (WIDTH // width * width, 0) if is_short else (WIDTH, width if 1 < width < size else 0)
    kinds = []
    for tensor in problem.tensors:
        if tensor is None:
            kinds.append(UNUSED)
            continue
        if tensor.storage in PACKED:
            kinds.append(TensorKind(tensor.storage, Level.ELEMENT, False))
            continue
        block, tall, level = tensor.blocks[columns], tensor.blocks[rows], Level.ELEMENT
        blocked = block > 1
        if tensor.layout.shape in ((), (1,)):
            level, blocked = Level.CALL, True
        elif by_column and tall > 1 and (tall % height == 0 or tall >= problem.shape[rows]):
            level = Level.COLUMN
        elif blocked and block >= size:
            level = Level.SEGMENT
        elif is_short and block in SHORT_BLOCKS and span % block == 0:
            kinds.append(TensorKind(tensor.storage, level, False, block))
            continue
        elif blocked and ((common := math.gcd(segment, block)) == segment or common % (span if is_short else 8) == 0):
            level, segment = Level.SEGMENT, common
        kinds.append(TensorKind(tensor.storage, level, blocked or level is Level.COLUMN))
    maxima = Level.COLUMN if by_column else Level.SEGMENT
    tail = segment % span if segment in TAILED_SEGMENTS else 0
    variant = Variant(problem.program, tuple(kinds), maxima, width * (is_short and has_maxima), span, tail)
    return variant, segment or size


def _cuts(problem: Map, columns: int, rows: int, variant: Variant, segment: int, contiguous: bool) -> tuple[Cut, Cut]:
    size, maxima, holds = problem.shape[columns], variant.maxima, problem.uses("block_max") and not variant.short
    banded = maxima is Level.COLUMN or (holds and problem.blocks[rows] > 1)  # a tile stays within one block's rows
    band = problem.blocks[rows] if banded else 1
    height = band if holds else min(band, SHARING_ROWS)

    wanted = min(max(TALL_ELEMENTS // height, LEAST_COLUMNS), TILE_ELEMENTS)
    if not contiguous:
        wanted = min(wanted, max(TILE_ELEMENTS // problem.shape[rows], STRIDED_COLUMNS))
    wanted -= wanted % (WIDTH if variant.span == WIDTH else SQUARE * variant.span)  # so that grids are whole squares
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


def axis_stride(tensor: Access | None, axis: int) -> AxisStride:
    if tensor is None:
        return AxisStride(1, 0)
    return AxisStride(tensor.blocks[axis], tensor.strides[axis] * STORED[tensor.storage].size)
