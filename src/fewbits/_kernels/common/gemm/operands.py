"""An operand's values in one step along K, in Triton.

Frames are those of `routines`, with K for the columns. Every place in memory is loaded once, and is 0 outside its
tensor.
"""

import triton
import triton.language as tl

from fewbits._kernels.common.evaluator import constant
from fewbits._kernels.common.tile_eval import as_it_is, column_offsets, in_bytes, locate, row_places, run_with


@triton.jit
def repeated(tile, WIDTH: tl.constexpr):
    """Each column several times over. A single one is left to broadcast."""
    if tile.shape[1] == 1 or tile.shape[1] == WIDTH:
        return tile
    else:
        copies = tl.broadcast_to(tile[:, :, None], (tile.shape[0], tile.shape[1], WIDTH // tile.shape[1]))
        return copies.reshape(tile.shape[0], WIDTH)


@triton.jit
def fetch_blocks(arguments, frame, T: tl.constexpr, OUTSIDE: tl.constexpr = 0):
    """A column for each of the blocks that a step holds."""
    group, rows, columns, first, row_end, end = frame
    COUNT: tl.constexpr = columns.shape[1] // T.column_block
    places, mask = row_places(arguments, group, rows, T), rows < row_end if T.row_block != 0 else constant(1, tl.int1)
    if T.in_words:  # a load of less than four bytes cannot be asynchronous
        words = first // (4 * T.column_block) + tl.arange(0, (COUNT + 3) // 4)[None, :]
        places = places.to(tl.pointer_type(tl.int32)) + words
        stored = tl.load(places, mask & (words * (4 * T.column_block) < end), other=OUTSIDE)
        if COUNT == 2:
            stored >>= first // T.column_block % 4 * 8
            codes = tl.join(stored, stored >> 8)
        else:
            codes = tl.join(tl.join(stored, stored >> 16), tl.join(stored >> 8, stored >> 24))
        return codes.reshape(stored.shape[0], COUNT).to(tl.uint8)
    else:
        blocks = first // T.column_block + tl.arange(0, COUNT)[None, :]
        places += column_offsets(arguments, blocks, T)
        return tl.load(places, mask & (blocks * T.column_block < end), other=OUTSIDE)


@triton.jit
def fetch_step(arguments, frame, T: tl.constexpr):
    """A tile as it is stored, which for 4-bit data is half as wide."""
    WIDTH: tl.constexpr = frame[2].shape[1]
    if T.packed and T.column_block == 2:
        places, mask = locate(arguments, in_bytes(frame, WIDTH // 2), T, True)
        return tl.load(places, mask, other=0)
    elif not T.packed and T.column_block > 1 and T.column_block < WIDTH and WIDTH % T.column_block == 0:
        return repeated(fetch_blocks(arguments, frame, T), WIDTH)
    else:
        places, mask = locate(arguments, frame, T)
        return tl.load(places, mask, other=0)


@triton.jit
def operand_values(arguments, frame, P: tl.constexpr):
    return run_with((), arguments, frame, P, fetch_step, as_it_is, None)
