"""One step of an operand and its scales, as the matrix instruction takes them. Frames are those of `operands`."""

import triton
import triton.language as tl

from fewbits._kernels.common.codecs import INTERPRETED, decode_scale, narrow, widen
from fewbits._kernels.common.gemm.operands import fetch_blocks, operand_values
from fewbits._kernels.common.tile_eval import (
    STRIDES,
    column_offsets,
    in_bytes,
    locate,
    row_places,
)


@triton.jit
def stored_tile(arguments, frame, first, SIDE: tl.constexpr):
    T: tl.constexpr = SIDE.data
    inner = in_bytes(frame, frame[2].shape[1] // 2) if T.packed else frame
    if SIDE.clamps and T.wide:
        top = tl.minimum(first, frame[4] - 1)
        below = tl.minimum(tl.arange(0, SIDE.rows)[:, None], tl.minimum(frame[4] - 1 - top, SIDE.rows).to(tl.int32))
        offsets = below * tl.cast(arguments[1][STRIDES * T.place + 1], tl.int32) + tl.arange(0, inner[2].shape[1])
        places = row_places(arguments, frame[0], top, T) + inner[3] + offsets.to(tl.uint32)
        places, mask = tl.multiple_of(places, [1, 16]), inner[2] < inner[5] // T.run * T.run
    else:
        places, mask = locate(arguments, inner, T, T.packed)
        mask &= (frame[1] < frame[4]) & (inner[2] >= 0)
    places, mask = tl.broadcast(places, mask)
    if T.storage == "e4m3" or T.storage == "e5m2":  # a cast of the loaded tile would take it through registers
        places = places.to(tl.pointer_type(tl.float8e4nv if T.storage == "e4m3" else tl.float8e5))
    tile = tl.load(places, mask, other=0.0)
    if SIDE.trims:
        tile = tl.where(inner[2] < frame[5] // 2, tile, tile & 0xF)
    return tile


@triton.jit
def operand_tile(arguments, frame, first, SIDE: tl.constexpr, C: tl.constexpr):
    """A step's rows from `first` on, as the instruction takes them."""
    if SIDE.data is None:
        values = operand_values(arguments, frame, SIDE.routine)
        inside = (frame[1] < frame[4]) & (frame[2] < frame[5])
        tile = narrow(tl.where(inside, values, 0.0) if SIDE.trims else tl.broadcast(values, inside)[0], C.dot)
    else:
        tile = stored_tile(arguments, frame, first, SIDE)
    return widen(tile) if INTERPRETED and tile.dtype == tl.bfloat16 else tile  # the interpreter cannot multiply those


@triton.jit
def block_scales(arguments, frame, USE: tl.constexpr, SIDE: tl.constexpr):
    """What a block-scaled instruction takes.

    Triton 3.6 cannot give one tile of scales to two instructions of sm100. Each `USE` therefore has a load of its own,
    told apart by the tiny scale that it gives to the zeros outside the tensor.
    """
    scales = fetch_blocks(arguments, frame, SIDE.scale, USE)
    scales = tl.broadcast_to(scales, (SIDE.rows, scales.shape[1]))
    return scales.to(tl.float8e4nv, bitcast=True) if SIDE.scale.storage == "e4m3" else scales


@triton.jit
def step_scale(arguments, frame, first, AXIS: tl.constexpr, SIDE: tl.constexpr):
    """What multiplies the step's product, with `AXIS` added. Rows past the end borrow the last row's."""
    if SIDE.scale is None:
        return tl.full((), 1.0, tl.float32)
    else:
        rows = tl.minimum(first if SIDE.shares_scale else first + tl.arange(0, SIDE.rows), frame[4] - 1)
        places = row_places(arguments, frame[0], rows, SIDE.scale)
        scale = tl.load(places + column_offsets(arguments, frame[3] // SIDE.scale.column_block, SIDE.scale))
        scale = decode_scale(scale, SIDE.scale.storage, False)
        return scale if len(scale.shape) == 0 else tl.expand_dims(scale, AXIS)
