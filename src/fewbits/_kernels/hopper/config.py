"""What the Hopper GEMM is compiled for."""

from dataclasses import dataclass

from fewbits._kernels.hopper.gluon import gl
from fewbits._kernels.shared.launch import Constants
from fewbits._kernels.shared.routines import Reach, Routine

SLAB = gl.constexpr(64)  # the rows of wgmma's first operand


@dataclass(frozen=True)
class Side(Constants):
    """An operand's part in a tile, which is one or two boxes of rows."""

    rows: int  # of a box
    boxes: int
    scales: int  # how many a stage holds for a box: one a row, one for all rows, or none if they do not vary along K
    scale: Reach | None
    second_scale: Reach | None  # of the second box


@dataclass(frozen=True)
class Config(Constants):
    x: Side  # a box for each warpgroup that multiplies
    w: Side  # a box for each of a warpgroup's accumulators
    tile_rows: int
    tile_columns: int  # of the result
    pair: bool  # whether the boxes of w are the same rows of two weights
    swapped: bool  # whether w is wgmma's first operand, and all of x is one box
    step: int  # the elements along K in a stage: 128 bytes
    stages: int
    loop: str  # which of `loops` runs
    overlap: int  # the steps that the loop "overlapped" has in flight
    may_split: bool
    grouped: bool
    masked: bool
    shifts_back: bool  # whether the last tile may start at any row
    epilogue: Routine
    rest: Routine | None
    pdl: str
