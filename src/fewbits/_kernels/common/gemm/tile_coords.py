"""Where a GEMM's CTA finds its tile and its steps along K."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fewbits._kernels.problems import K_GROUP_UNIT, cdiv

BAND = tl.constexpr(8)  # row tiles visited together, so that their operands stay in L2
WINDOW = tl.constexpr(128)  # groups searched at once
UNIT = tl.constexpr(K_GROUP_UNIT)
ONE = tl.constexpr(1 << 62)  # in a reciprocal, which is rounded up


class WorkTile(NamedTuple):
    group: Any  # or the count of groups, for rows that are in no group
    row: Any
    row_end: Any  # of the group. Unless `row` is before it, there is no more work
    column: Any


class GroupSizes(NamedTuple):
    sizes: Any  # points to each group's end, or with a masked layout to its count of rows
    stride: Any
    num_groups: Any


class GroupCursor(NamedTuple):
    group: Any  # the first of a window
    row_tiles: Any  # before it
    row: Any  # where it starts


class TileOrder(NamedTuple):
    row_tiles: Any
    column_tiles: Any
    band_reciprocal: Any  # of the tiles in a band
    last_reciprocal: Any  # of the last band's height


@triton.jit
def tile_count(size, TILE: tl.constexpr):
    """Sizes may come within a tile of 2^31, so nothing is added to them."""
    return (size // TILE + (size % TILE > 0)).to(tl.int32)


def tile_order(row_tiles: int, column_tiles: int, band: int) -> TileOrder:
    divisors = band * column_tiles, row_tiles % band or band
    return TileOrder(row_tiles, column_tiles, *(cdiv(ONE.value, each) for each in divisors))


@triton.jit
def quotient(number, reciprocal):
    """Exact for a number and a divisor below 2^31."""
    return tl.umulhi(number.to(tl.uint32).to(tl.uint64) << 2, reciprocal.to(tl.uint64)).to(tl.int32)


@triton.jit
def tile_position(tile, row_tiles, column_tiles, BAND: tl.constexpr = BAND, order=None):
    """The row and column of a tile, counted in tiles.

    The reciprocals of a `TileOrder` spare two divisions, each a chain of 25 instructions before a CTA's first load.
    """
    band = tile // column_tiles // BAND if order is None else quotient(tile, order.band_reciprocal)
    height = tl.maximum(tl.minimum(row_tiles - band * BAND, BAND), 1)
    within = tile - band * BAND * column_tiles
    if order is None:
        column = within // height
    else:
        column = quotient(within, tl.where(height == BAND, ONE // BAND, order.last_reciprocal))
    return band * BAND + within - column * height, column


@triton.jit
def split_steps(item, split_bits, steps):
    """The first step of a work item's share of K, and the first of the next share."""
    split = item & (1 << split_bits) - 1
    return split * steps >> split_bits, (split + 1) * steps >> split_bits


@triton.jit
def greater(a, b):
    return tl.maximum(a, b)


@triton.jit
def clamped_sizes(sizes, stride, groups, count, rows):
    given = tl.load(sizes + groups.to(tl.int64) * stride, (groups >= 0) & (groups < count), other=0)
    return tl.minimum(tl.maximum(given, 0), rows).to(tl.int32)


@triton.jit
def steps_through(group, groups, K, STEP: tl.constexpr):
    """The steps up to the end of a group along K. Group -1 ends at 0."""
    sizes, stride, count = groups
    return clamped_sizes(sizes, stride, group, count, K) // UNIT * (UNIT // STEP)


@triton.jit
def find_work(
    tile, cursor, groups, rows, columns, lanes,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, MASKED: tl.constexpr, BAND: tl.constexpr = BAND,
):  # fmt: skip
    """A grouped GEMM's tile by its number, the cursor for any later one, and the tiles up to the end of its group.

    Tiles are numbered group after group, and then through the rows that are in no group.
    `lanes` is the range of `WINDOW`.
    """
    sizes, stride, count = groups
    first, before, floor = cursor
    column_tiles = tile_count(columns, COLUMNS)
    row_tile = tile // column_tiles
    group, start, end, skipped = count, floor, floor, before
    while (group == count) & (first < count):
        ends = clamped_sizes(sizes, stride, first + lanes, count, rows)
        if MASKED:
            starts = ends * 0
        else:
            earlier = clamped_sizes(sizes, stride, first + lanes - 1, count, rows)
            starts = tl.associative_scan(tl.maximum(earlier, floor), 0, greater)
            ends = tl.maximum(starts, ends)
        tiles = tile_count(ends - starts, ROWS)
        after = before + tl.cumsum(tiles, 0)
        found = (after - tiles <= row_tile) & (row_tile < after)
        group = tl.min(tl.where(found, first + lanes, count), 0)
        if group < count:
            start, end = tl.max(tl.where(found, starts, 0), 0), tl.max(tl.where(found, ends, 0), 0)
            skipped = tl.max(tl.where(found, after - tiles, 0), 0)
        else:
            first, before, floor = first + WINDOW, tl.max(after, 0), tl.max(ends, 0)
    if group == count:
        start, end, skipped = floor, floor if MASKED else rows, before
    row_tiles = tile_count(end - start, ROWS)
    i, j = tile_position(tile - skipped * column_tiles, row_tiles, column_tiles, BAND)
    work = WorkTile(group, tl.where(row_tile - skipped < row_tiles, start + i * ROWS, end), end, j * COLUMNS)
    return work, GroupCursor(first, before, floor), (skipped + row_tiles) * column_tiles
