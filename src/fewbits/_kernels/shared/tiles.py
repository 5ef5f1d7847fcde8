"""Where a GEMM program finds its tile, its steps along K and its scales."""

import triton
import triton.language as tl

BAND = tl.constexpr(8)  # row tiles visited together, so that their operands stay in L2


@triton.jit
def tile_position(tile, row_tiles, column_tiles):
    """The row and column of a tile, counted in tiles."""
    band = tile // column_tiles // BAND
    height = tl.minimum(row_tiles - band * BAND, BAND)
    within = tile - band * BAND * column_tiles
    return band * BAND + within % height, within // height


@triton.jit
def split_steps(item, split_bits, steps):
    """The first step of a work item's share of K, and the first of the next share."""
    split = item & (1 << split_bits) - 1
    return split * steps >> split_bits, (split + 1) * steps >> split_bits


@triton.jit
def scale_pointers(scale, rows, row_count, row_stride, ROWS_PER_SCALE: tl.constexpr):
    """Where the rows' first scales are. Rows past the end borrow the last row's, and are never stored."""
    return scale + (tl.minimum(rows, row_count - 1) // ROWS_PER_SCALE).to(tl.int64) * row_stride
