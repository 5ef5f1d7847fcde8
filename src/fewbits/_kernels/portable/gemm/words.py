"""Quantized tiles for GPUs whose loads pass through registers, as AMD's do.

There LLVM gives each loaded byte a register of its own, and rounds to bfloat16 in software. So bytes are loaded as
words, a block's parameters are decoded once, and values that are known to be exact are truncated.
"""

from collections import namedtuple

import triton
import triton.language as tl

from fewbits._kernels.common import tile_eval
from fewbits._kernels.common.codecs import bits_of

# A program's coordinates where each block of a step is a row. `step` holds the `TileCoords`.
BlockCoords = namedtuple("BlockCoords", "columns step")


@triton.jit
def load_bytes(arguments, coords, T: tl.constexpr):
    """A step of rows that are aligned runs. K is whole steps, and rows past the end read the last one again."""
    WIDTH: tl.constexpr = coords.columns.shape[1] // (2 if T.packed else 1)
    base, strides = arguments.pointers[T.index], tile_eval.strides_of(arguments, T)
    ptrs = base.to(tl.pointer_type(tl.int32))
    if T.group_block > 0:
        ptrs += coords.group.to(tl.int64) * (strides.group // 16 * 4)
    words = coords.first_column // coords.columns.shape[1] * (WIDTH // 4) + tl.arange(0, WIDTH // 4)[None, :]
    ptrs += tl.minimum(coords.rows, coords.row_end - 1) * (strides.row // 16 * 4) + words
    stored = tl.load(ptrs)
    each = tl.join(tl.join(stored, stored >> 16), tl.join(stored >> 8, stored >> 24))
    return each.reshape(coords.rows.shape[0], WIDTH).to(base.dtype.element_ty)


@triton.jit
def fetch_by_block(arguments, coords, T: tl.constexpr):
    step = tile_eval.TileCoords(*coords.step)
    BLOCKS: tl.constexpr = step.columns.shape[1] // coords.columns.shape[1]
    if T.packed or T.column_block == 1:
        tile = load_bytes(arguments, step, T)
    elif BLOCKS == 1:
        tile = tile_eval.fetch_step(arguments, step, T)
    else:
        tile = tl.broadcast_to(tile_eval.fetch_blocks(arguments, step, T), (step.rows.shape[0], BLOCKS))
    return tile if BLOCKS == 1 else tile.reshape(tile.shape[0] * BLOCKS, tile.shape[1] // BLOCKS)


@triton.jit
def values_by_block(arguments, coords, X: tl.constexpr):
    blocks = BlockCoords(tl.arange(0, X.block)[None, :], coords)
    values = tile_eval.run_with((), arguments, blocks, X.tile_program, fetch_by_block, tile_eval.as_it_is, None)
    return values.reshape(X.rows, coords.columns.shape[1])


@triton.jit
def truncated(values, DTYPE: tl.constexpr):
    if tl.bfloat16 == DTYPE:
        return (bits_of(values) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(DTYPE, fp_downcast_rounding="rtz")
