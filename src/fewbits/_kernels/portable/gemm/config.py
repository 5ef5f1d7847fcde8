"""What the portable GEMM is compiled for."""

from dataclasses import dataclass
from typing import Any

from fewbits._kernels.common.tile_eval import Reach, Routine
from fewbits._kernels.runtime.launch import ConstexprStruct


@dataclass(frozen=True)
class Side(ConstexprStruct):
    """An operand's part in one product of tiles."""

    rows: int
    data: Reach | None  # if the instruction takes it as it is stored
    routine: Routine | None  # if it does not
    clamps: bool  # whether rows past the end read the last one again, which takes fewer registers than masks
    trims: bool  # whether what lies past K has to be cleared, since loading zeros there is not enough
    scale: Reach | None  # if the instruction applies it, or it multiplies each step's product
    shares_scale: bool


@dataclass(frozen=True)
class Config(ConstexprStruct):
    x: Side
    w: Side
    second_w: Side | None
    boxes: int  # how many times a tile holds the rows of `x`
    step: int
    stages: int
    dot: Any  # the type that operands are decoded to, if any is
    sums: Any  # the type of the accumulators
    block_scaled: bool
    promotes: bool  # whether each step's product starts from zero
    swapped: bool  # whether w is the instruction's first operand, so that the accumulators are transposed
    native: bool  # see `codecs`
    may_split: bool
    masked: bool
    along_k: bool
    epilogue: Routine
    rest: Routine | None
