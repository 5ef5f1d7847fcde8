"""What `wgmma_ss` and `wgmma_rs` are both compiled for: how they find their tiles, and what their epilogues do."""

from dataclasses import dataclass
from typing import Any

from fewbits._ir import PACKED, tensors_of
from fewbits._kernels.common.gemm.arguments import GemmArguments
from fewbits._kernels.common.gemm.tile_coords import tile_order
from fewbits._kernels.common.tile_eval import TensorView, TileProgram
from fewbits._kernels.gluon import gl
from fewbits._kernels.gluon.inline_ptx import Assembly
from fewbits._kernels.hopper.gemm import cluster_split_k
from fewbits._kernels.hopper.gemm.producers import prefetch_maps_ptx, tma_ptx
from fewbits._kernels.hopper.gemm.stages import Stages, init_barriers_ptx
from fewbits._kernels.hopper.gemm.tile_configs import TileChoice, TileConfig
from fewbits._kernels.problems import Gemm, cdiv
from fewbits._kernels.runtime.launch import ConstexprStruct, Opaque
from fewbits._kernels.runtime.pdl import pdl_mode
from fewbits._kernels.runtime.target import Target

WGMMA_M = gl.constexpr(64)  # the rows of wgmma's first operand
BANDS = (8, 16)  # for narrow and for wide tiles, so that the tiles of a wave form a square
SHORT_K, SHORT_BAND = 2048, 32  # up to this K, L2 keeps so many rows of x while all of w passes
# The steps that hide the drawing of a grouped GEMM's next tile. With no more, `scheduler_warp` takes tiles in a fixed
# order. On an H100 that saves 4% at K = 768, and would cost 2 to 5% from K = 2048 on.
DRAWS_AHEAD = 8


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
    stages: int
    column_unit: int  # a tile's first column is a multiple of this
    overhangs: bool  # whether a box can lie wholly past N
    splits: bool  # whether a cluster splits K
    early: int  # the stages that are loaded before the warps take their roles: one, unless the GEMM is grouped
    draws_ahead: int  # in stages
    pingpong: bool
    rows_are_independent: bool  # whether a row has the same bits whatever else is in its tile
    scale_warp: bool  # whether there are scales or zero points for a warp to fetch
    pdl: str
    result: TensorView | None  # the one that is staged
    store_rows_ptx: Assembly | None
    part_bytes: int
    prefetch_maps_ptx: Assembly
    init_barriers_ptx: Assembly
    early_tma_ptx: Assembly
    tma_ptx: Assembly
    send_partials_ptx: Assembly | None
    add_partials_ptx: Assembly | None


def shared_fields(
    kernel: Any,
    problem: Gemm,
    target: Target,
    arguments: GemmArguments,
    choice: TileChoice,
    smem: Stages,
    box: int,
    column_unit: int,
    scale_warp: bool,
) -> dict[str, Any]:
    """The fields that both kernels fill in alike. `box` is in columns."""
    tile, splits, groups, N, name = choice.tile, choice.splits > 1, problem.groups, problem.shape[2], kernel.__name__
    early, x_box = int(groups is None), smem.x_box(groups is not None)
    return {
        "tile_rows": tile.rows,
        "tile_columns": tile.columns,
        "weights": tile.weights,
        "band": _band(problem, tile),
        "grouped": groups is not None,
        "masked": bool(groups and groups.masked),
        "whole_boxes": N % box == 0,
        "regroups": tile.swap_ab and mixes_columns(problem),
        "epilogue": arguments.tile_program(problem.epilogue, problem.shape),
        "rest": arguments.tile_program(problem.rest, problem.shape) if problem.rest else None,
        "stages": smem.stages,
        "column_unit": column_unit,
        "overhangs": (tile.dequantizes or not splits) and max(tile.columns - N, -N % column_unit) >= box,
        "splits": splits,
        "early": early,
        "scale_warp": scale_warp,
        "pdl": pdl_mode(target),
        "smem": smem,
        "part_bytes": cluster_split_k.part_bytes(smem),
        "prefetch_maps_ptx": prefetch_maps_ptx(name, smem),
        "init_barriers_ptx": init_barriers_ptx(smem, early, scale_warp),
        "early_tma_ptx": tma_ptx(name, smem, x_box, waits=False),
        "tma_ptx": tma_ptx(name, smem, x_box, waits=True),
        "send_partials_ptx": cluster_split_k.send_partials_ptx(smem) if splits else None,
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
