"""What `wgmma_ss` and `wgmma_rs` are both compiled for: how they find their tiles, and what their epilogues do."""

from dataclasses import dataclass
from typing import Any

from fewbits._ir import PACKED, tensors_of
from fewbits._kernels.common.gemm.arguments import GemmArguments
from fewbits._kernels.common.gemm.tile_coords import tile_order
from fewbits._kernels.common.tile_eval import TileProgram
from fewbits._kernels.gluon import gl
from fewbits._kernels.hopper.gemm.tile_configs import TileConfig
from fewbits._kernels.problems import Gemm, cdiv
from fewbits._kernels.runtime.launch import ConstexprStruct, Opaque

WGMMA_M = gl.constexpr(64)  # the rows of wgmma's first operand
SPAN = gl.constexpr(128)  # the elements along K that are dequantized at once
BANDS = (8, 16)  # for narrow and for wide tiles, so that the tiles of a wave form a square
SHORT_K, SHORT_BAND = 2048, 32  # up to this K, L2 keeps so many rows of x while all of w passes


@dataclass(frozen=True)
class WgmmaConfig(ConstexprStruct):
    tile_rows: int
    tile_columns: int  # of the result
    weights: int
    band: int  # the row tiles that are visited together
    grouped: bool
    masked: bool
    whole_boxes: bool  # whether N is a multiple of the columns that the epilogue takes at once, which are a box
    regroups: bool  # whether the epilogue needs neighbouring columns, which swap-AB leaves in other threads
    epilogue: TileProgram
    rest: TileProgram | None
    step: int  # in elements along K
    stages: int
    shifts_last_tile: bool  # whether the last tile may start at any row
    overhangs: bool  # whether a box can lie wholly past N
    pingpong: bool
    scale_warp: bool  # whether there are scales or zero points for a warp to fetch
    pdl: str


def shared_fields(problem: Gemm, arguments: GemmArguments, tile: TileConfig, box: int) -> dict[str, Any]:
    """The fields that both kernels fill in alike."""
    groups = problem.groups
    return {
        "tile_rows": tile.rows,
        "tile_columns": tile.columns,
        "weights": tile.weights,
        "band": _band(problem, tile),
        "grouped": groups is not None,
        "masked": bool(groups and groups.masked),
        "whole_boxes": problem.shape[2] % box == 0,
        "regroups": tile.swap_ab and mixes_columns(problem),
        "epilogue": arguments.tile_program(problem.epilogue, problem.shape),
        "rest": arguments.tile_program(problem.rest, problem.shape) if problem.rest else None,
    }


def _band(problem: Gemm, tile: TileConfig) -> int:
    return SHORT_BAND if problem.k <= SHORT_K else BANDS[tile.width > 160]


def dense_order(problem: Gemm, tile: TileConfig) -> Opaque:
    _, M, N = problem.shape
    return Opaque(tile_order(cdiv(M, tile.rows), cdiv(N, tile.columns), _band(problem, tile)))


def mixes_columns(problem: Gemm) -> bool:
    """Whether the epilogue needs neighbouring columns together."""
    stored = tensors_of(problem.epilogue, ["store"])
    return bool(problem.block or any(problem.access(slot).storage in PACKED for slot in stored))


def reserved_bytes(tile: TileConfig, adjacent_columns: bool) -> int:
    """The shared memory for Triton's barriers, and through which each warpgroup's results change their layout."""
    size = 4 if adjacent_columns else 2 * (tile.rows >= 64)
    return 1024 + tile.warpgroups * (tile.rows * 64 * size if tile.swap_ab else 12288)
