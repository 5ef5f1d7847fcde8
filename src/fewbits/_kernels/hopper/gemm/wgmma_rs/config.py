"""What the kernel is compiled for, given a tile."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fewbits._ir import tensors_of
from fewbits._kernels.common.gemm.arguments import Arguments
from fewbits._kernels.common.gemm.scale_placement import joins_elements, scaled_along_k
from fewbits._kernels.common.tile_eval import Reach
from fewbits._kernels.gluon import gl
from fewbits._kernels.hopper.gemm.config import Tiling, tiling
from fewbits._kernels.hopper.gemm.operands import element_bits
from fewbits._kernels.hopper.gemm.tile_configs import STEP, Tile
from fewbits._kernels.problems import Gemm
from fewbits._kernels.runtime.launch import ConstexprStruct

TURN_ROWS = 64  # from which a product takes long enough for the other warpgroup to decode meanwhile


class Stage(NamedTuple):
    """It holds a box of x for each span, and one of each weight."""

    spans: int
    row_bytes: int  # of a weight
    nbytes: int


@dataclass(frozen=True)
class Parameters(ConstexprStruct):
    """Those of one weight that are needed along K."""

    scale: Reach | None
    zero_point: Reach | None


@dataclass(frozen=True)
class Decoding(ConstexprStruct):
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
class Config(Tiling):
    spans: int
    row_bytes: int
    stage_bytes: int
    warpgroups: int
    decoding: Decoding


def stage_of(problem: Gemm, tile: Tile) -> Stage:
    """With few rows it is two spans of 4-bit weights, so that its barriers and its wait cost half as much.

    A pair with zero points has no registers for that.
    """
    bits = element_bits(problem, problem.w[0])
    crowded = tile.rows * tile.weights > 32 or (tile.weights == 2 and problem.w[0].zero_point is not None)
    spans = 2 if bits == 4 and not crowded else 1
    row_bytes = spans * STEP * bits // 8
    return Stage(spans, row_bytes, spans * tile.rows * STEP * 2 + tile.width * row_bytes)


def decoding(problem: Gemm, arguments: Arguments, dtype: torch.dtype) -> Decoding:
    """Takes the problem before it was factored."""
    w, shape = problem.w[0], (problem.shape[0], problem.shape[2], problem.depth)
    assert w.format
    along_k, scale = scaled_along_k(problem, w), problem.access(w.scale)
    joins = along_k and joins_elements(w.format, dtype)
    return Decoding(
        element=w.format.element,
        bits=element_bits(problem, w),
        dtype=gl.bfloat16 if dtype == torch.bfloat16 else gl.float16,
        scale_storage=scale.storage,
        joins=joins,
        lifts_scales=joins and scale.storage == "e4m3" and dtype == torch.bfloat16,
        promotes=along_k and not joins,
        pieces=8 if joins and scale.blocks[2] % 32 else 4,
        weights=tuple(
            Parameters(
                arguments.reach(each.scale, shape) if along_k else None,
                None if each.zero_point is None else arguments.reach(each.zero_point, shape),
            )
            for each in problem.w
        ),
    )


def configure(problem: Gemm, arguments: Arguments, tile: Tile, stages: int, decodes: Decoding, pdl: str) -> Config:
    """Takes the problem once it is factored."""
    stage = stage_of(problem, tile)
    return Config(
        **tiling(problem, arguments, tile, 64),
        step=stage.spans * STEP,
        stages=stages,
        shifts_back=False,
        overhangs=True,
        pingpong=tile.warpgroups == 2 and tile.rows >= TURN_ROWS,
        scale_warp=problem.w[0].scale is not None or len(tensors_of(problem.w[0].value)) > 1,
        pdl=pdl,
        spans=stage.spans,
        row_bytes=stage.row_bytes,
        stage_bytes=stage.nbytes,
        warpgroups=tile.warpgroups,
        decoding=decodes,
    )
