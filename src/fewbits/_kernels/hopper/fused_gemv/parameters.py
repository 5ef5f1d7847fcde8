"""How the scales and the zero points of a step reach its stage, and are read from it. Each lane copies one *piece*.

| They lie | A piece is | A stage holds |
|---|---|---|
| Side by side down the rows | 16 bytes, so of zero points those of two strips | Each block's scales, then zero points |
| Anyhow, as float32 | One scale | The same |
| Along K, as e8m0 | A word, in which a row's may start anywhere | The words that cover each row's |

Past the end of K the copies write zeros, since a stale scale could be NaN.
"""

from collections import namedtuple
from dataclasses import dataclass

from fewbits._kernels.common.codecs import scale_value
from fewbits._kernels.gluon import gl, jit
from fewbits._kernels.gluon.inline_ptx import Assembly, run_assembly
from fewbits._kernels.hopper.fused_gemv import ptx
from fewbits._kernels.problems import Access, cdiv
from fewbits._kernels.runtime.launch import ConstexprStruct

STRIP = gl.constexpr(8)  # rows of w
Grid = namedtuple("Grid", "start row block")  # the address of a matrix's first, and the strides in bytes


@dataclass(frozen=True)
class StepParameters(ConstexprStruct):
    storage: str  # of a scale
    size: int  # and its bytes
    blocks: int  # of a row, in one step
    last_blocks: int  # and in the last
    scale_rows: int  # that share a scale
    row_scales: int  # of a whole row, where they lie along K, and otherwise 0
    piece: int  # bytes
    run: int  # the pieces of a block's scales, or along K of a row's
    scale_pieces: int
    pieces: int  # with those of the zero points
    nbytes: int  # of a stage
    copy: Assembly
    load: Assembly


def step_parameters(
    scale: Access | None, scale_rows: int, shifted: bool, k: int, block: int, step: int
) -> StepParameters:
    """`block` and `step` count elements."""
    blocks, last_blocks = max(step // block, 1), cdiv((k - 1) % step + 1, block)
    storage, size = (scale.storage, scale.layout.dtype.itemsize) if scale else ("f32", 4)
    row_scales = k // block if size == 1 else 0
    if row_scales:
        piece, run = 4, blocks // 4 + bool(row_scales % 4)
    else:
        piece = 16 if size == 2 or shifted or blocks > 2 else 4
        run = STRIP.value * size // piece
    scale_pieces = run * (STRIP.value if row_scales else blocks) if scale else 0
    pieces = scale_pieces + shifted * blocks
    sizes = row_scales, piece, run, scale_pieces, pieces, piece * pieces
    copy, load = ptx.copying_piece(piece, last_blocks < blocks), ptx.loading_unsigned(size)
    return StepParameters(storage, size, blocks, last_blocks, scale_rows, *sizes, copy, load)


@jit
def locate_piece(scales, zeros, row, step, lane, P: gl.constexpr):
    """The address of the lane's, and the bytes to that of the next step."""
    if P.row_scales > 0:
        first = (row + lane // P.run).to(gl.int64) * P.row_scales & -4
        return scales.start + first + (step * P.blocks + lane % P.run * 4), gl.cast(P.blocks, gl.uint32)
    else:
        own, block = (row + lane % P.run * (P.piece // P.size)) // P.scale_rows, step * P.blocks + lane // P.run
        at, stride = scales.start + (own * scales.row + block * scales.block), scales.block
        if P.pieces > P.scale_pieces:
            is_scale, block = lane < P.scale_pieces, step * P.blocks + lane - P.scale_pieces
            at = gl.where(is_scale, at, zeros.start + ((row & -16) + block * zeros.block))
            stride = gl.where(is_scale, stride, zeros.block)
        return at, (P.blocks * stride).to(gl.uint32)


@jit
def bytes_in_last_step(lane, P: gl.constexpr):
    if P.row_scales > 0:
        left = (lane // P.run * P.row_scales % 4 + P.last_blocks - lane % P.run * 4).to(gl.int32)
        return gl.minimum(gl.maximum(left, 0), 4)
    else:
        block = gl.where(lane < P.scale_pieces, lane // P.run, lane - P.scale_pieces)
        return gl.where(block < P.last_blocks, P.piece, 0)


@jit
def copy_pieces(stage, source, wanted, is_last, lane, P: gl.constexpr):
    """Starts the copy to the address `stage`."""
    if P.pieces > 0:
        size = gl.where(is_last, bytes_in_last_step(lane, P), P.piece)
        ptx.copy_piece(stage + lane * P.piece, source, wanted & (lane < P.pieces), size, P.copy)


@jit
def read_scale(stage, row, block, P: gl.constexpr):
    if P.row_scales > 0:
        at = stage + row * (4 * P.run) + row * P.row_scales % 4 + block
    else:
        at = stage + row * P.size + block * (STRIP * P.size)
    bits = run_assembly(P.load, (at,))[0]
    if P.size == 2:
        bits = bits.to(gl.int16).to(gl.float16 if P.storage == "f16" else gl.bfloat16, bitcast=True)
    elif P.size == 4:
        bits = bits.to(gl.float32, bitcast=True)
    return scale_value(bits, P.storage, False)


@jit
def read_zero_points(stage, row, P: gl.constexpr):
    """Those of all the blocks of one of 16 rows, or none."""
    zeros = ()
    for piece in gl.static_range(P.scale_pieces, P.pieces):
        zeros += (ptx.load_signed_byte(stage + row + piece * P.piece),)
    return zeros
