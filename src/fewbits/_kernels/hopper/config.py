"""What the Hopper GEMM is compiled for."""

from dataclasses import dataclass
from typing import Any

from fewbits._kernels.hopper.gluon import gl
from fewbits._kernels.shared.launch import Constants
from fewbits._kernels.shared.routines import Reach, Routine

SLAB = gl.constexpr(64)  # the rows of wgmma's first operand
SPAN = gl.constexpr(128)  # the elements along K that a decoded product takes at once


@dataclass(frozen=True)
class Side(Constants):
    """An operand's part in a stage, which is one or two boxes."""

    rows: int  # of a box
    step: int  # its stored elements along K
    nbytes: int
    boxes: int
    scales: int  # how many a stage holds for a box: one a row, one for all rows, or none
    scale: Reach | None
    second_scale: Reach | None  # of the second box


@dataclass(frozen=True)
class Parameters(Constants):
    """Those of one weight that are needed along K."""

    scale: Reach | None
    zero_point: Reach | None


@dataclass(frozen=True)
class Decoding(Constants):
    """How weights become 16-bit floats in registers."""

    element: str
    bits: int
    dtype: Any
    scale_storage: str
    joins: bool  # whether a scale multiplies the elements, and not the product
    lifts_scales: bool  # whether it also brings e2m1 most of the way up from bf16's subnormals
    promotes: bool
    pieces: int  # of a span, each of which lies in one block
    weights: tuple[Parameters, ...]


@dataclass(frozen=True)
class Config(Constants):
    x: Side  # a box for each warpgroup that multiplies or, where w is decoded, for each span
    w: Side  # a box for each of a warpgroup's accumulators
    warpgroups: int
    tile_rows: int
    tile_columns: int  # of the result
    pair: bool  # whether the boxes of w are the same rows of two weights
    swapped: bool  # whether w is wgmma's first operand, so that the warpgroups share x and not w
    step: int  # the elements along K in a stage
    stages: int
    loop: str  # which of `loops` runs
    decoding: Decoding | None
    accumulator: Any
    depth: int  # of one instruction
    overlap: int  # the steps that the loop "overlapped" has in flight
    takes_turns: bool
    scale_warp: bool  # whether it has anything to do
    may_split: bool
    grouped: bool
    masked: bool
    shifts_back: bool  # whether the last tile may start at any row
    whole_boxes: bool  # whether N is a multiple of an accumulator's columns
    regroups: bool  # whether the epilogue needs neighbouring columns, which swapped operands leave in other threads
    epilogue: Routine
    rest: Routine | None
    pdl: str
