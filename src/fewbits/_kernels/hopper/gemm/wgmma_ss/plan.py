"""Planning `wgmma_ss`: which tiles and splits suit a problem, and what the kernel is compiled for."""

import math
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import NamedTuple

import torch

from fewbits._ir import kept
from fewbits._kernels.common.gemm.arguments import GemmArguments, shares_scale
from fewbits._kernels.common.gemm.scale_placement import factored
from fewbits._kernels.common.tile_eval import TensorView
from fewbits._kernels.gluon.inline_ptx import Assembly
from fewbits._kernels.hopper.gemm import cluster_split_k
from fewbits._kernels.hopper.gemm.config import DRAWS_AHEAD, WgmmaConfig, mixes_columns, shared_fields
from fewbits._kernels.hopper.gemm.epilogue import LONG, LONG_BOX
from fewbits._kernels.hopper.gemm.launch import plan_launch
from fewbits._kernels.hopper.gemm.operands import as_matrix
from fewbits._kernels.hopper.gemm.stages import WGMMA_M
from fewbits._kernels.hopper.gemm.staging import STAGED_RESERVE, staged_result
from fewbits._kernels.hopper.gemm.tile_configs import CLUSTERS, SS_TILES, TileChoice, TileConfig
from fewbits._kernels.hopper.gemm.wgmma_ss.kernel import store_rows_ptx, wgmma_ss_kernel
from fewbits._kernels.hopper.gemm.wgmma_ss.mainloop import lone_mainloop, mainloop_ptx, uses_pingpong
from fewbits._kernels.hopper.gemm.wgmma_ss.scales import scales_ptx
from fewbits._kernels.hopper.gemm.wgmma_ss.smem import OperandTile, SmemLayout
from fewbits._kernels.problems import Gemm, Operand, Plan
from fewbits._kernels.runtime.target import Target

# What a problem asks of a tile whatever its row count, and which tiles and splits can give it.


class Requirements(NamedTuple):
    x_element: str
    w_element: str
    x_unit: int  # as in an `OperandTile`
    w_unit: int
    weights: int
    block: int
    mixes_columns: bool
    staged: int | None  # the slot of the result that store warps could write
    long_epilogue: bool
    shared_memory: int


def _element(operand: Operand) -> str:
    if operand.format:
        return "s8" if operand.format.element == "int8" else operand.format.element
    return "bf16" if operand.dtype == torch.bfloat16 else "f16"


def _w_unit(problem: Gemm) -> int:
    if problem.w[0].scale is None:
        return 0
    return next((rows for rows in (128, 64, 32) if all(shares_scale(problem, w, rows) for w in problem.w)), 1)


def requirements_of(problem: Gemm, target: Target) -> Requirements:
    """Of a problem whose scales are `factored`."""
    return Requirements(
        x_element=_element(problem.x),
        w_element=_element(problem.w[0]),
        x_unit=int(problem.x.scale is not None),
        w_unit=_w_unit(problem),
        weights=len(problem.w),
        block=problem.block,
        mixes_columns=mixes_columns(problem),
        staged=None if problem.groups else staged_result(problem, target),
        long_epilogue=len(problem.epilogue) >= LONG.value,
        shared_memory=target.shared_memory,
    )


def _reserved_bytes(tile: TileConfig, adjacent_columns: bool) -> int:
    """The shared memory for Triton's barriers, and through which each warpgroup's results change their layout."""
    if tile.staged:
        return STAGED_RESERVE
    return 1024 + tile.warpgroups * (tile.rows * WGMMA_M * 4 * adjacent_columns if tile.swap_ab else 12288)


@cache
def smem_layout(needs: Requirements, choice: TileChoice) -> SmemLayout:
    tile, splits = choice
    whole = WGMMA_M if tile.swap_ab else math.gcd(tile.columns, 128)
    widest = 32 if splits > 1 else LONG_BOX.value if needs.long_epilogue else whole
    smem = SmemLayout(
        x=OperandTile(tile.rows, needs.x_element, needs.x_unit),
        w=OperandTile(tile.columns, needs.w_element, whole if needs.w_unit >= whole else min(needs.w_unit, 1)),
        weights=tile.weights,
        steps=tile.steps,
        stages=tile.stages,
        box=whole if tile.swap_ab else min(max(widest, needs.block), whole),
        staged=tile.staged,
    )
    room = needs.shared_memory - _reserved_bytes(tile, needs.mixes_columns)
    while smem.nbytes > room:
        smem = replace(smem, stages=smem.stages - 1)
    return smem


def usable(problem: Gemm, target: Target) -> frozenset[TileChoice]:
    return _usable(_examined(problem, target)[1])


@lru_cache(1)  # a problem is examined to choose its tile, and then again to plan with it
def _examined(given: Gemm, target: Target) -> tuple[Gemm, Requirements]:
    problem = factored(given, None)
    return problem, requirements_of(problem, target)


@cache
def _usable(needs: Requirements) -> frozenset[TileChoice]:
    tiles = [tile for tile in SS_TILES if tile.weights == needs.weights]
    choices = [TileChoice(tile, splits) for tile in tiles for splits in (1, *CLUSTERS)]
    return frozenset(each for each in choices if _suits(needs, smem_layout(needs, each), each.splits))


def _suits(needs: Requirements, smem: SmemLayout, splits: int) -> bool:
    if needs.block > smem.box or (splits > 1 and not cluster_split_k.has_room(smem, splits)):
        return False
    if smem.staged and (needs.staged is None or splits > 1):
        return False
    # Staging, and widths of many small boxes, gain too little to be worth a slow epilogue.
    if needs.long_epilogue and (smem.staged or smem.w.rows % 64):
        return False
    # A warpgroup on its own has fewer registers, which have room for a scale in every column only in a narrow tile.
    is_narrow = smem.weights * smem.w.rows <= max(128, smem.weights * needs.block)
    return smem.w.unit != 1 or smem.warpgroups == 2 or is_narrow


# What the kernel is compiled for, given a problem whose scales are `factored`, a tile and a split.

USUAL_BLOCK = 128


@dataclass(frozen=True)
class SsConfig(WgmmaConfig):
    smem: SmemLayout
    x: OperandTile
    w: OperandTile
    step: int  # in elements along K
    integers: bool  # whether the accumulators are int32
    x_scale: TensorView | None
    w_scale: TensorView | None
    second_scale: TensorView | None
    scales_ptx: Assembly
    first_mainloop: Assembly
    second_mainloop: Assembly | None
    lone_mainloop: Assembly | None


def _scale(problem: Gemm, arguments: GemmArguments, operand: Operand) -> TensorView | None:
    """The usual block of rows is compiled in, since a division would hold up the first wgmma."""
    if operand.scale is None:
        return None
    view = arguments.view(operand.scale, arguments.shape_of(operand))
    is_usual = view.row_block != 0 and problem.access(operand.scale).blocks[1] == USUAL_BLOCK
    return _with_usual_block(view) if is_usual else view


@kept
def _with_usual_block(view: TensorView) -> TensorView:
    return replace(view, row_block=USUAL_BLOCK)


def plan_gemm(problem: Gemm, target: Target, choice: TileChoice, reason: str) -> Plan:
    problem, needs = _examined(problem, target)
    arguments, smem, operands = GemmArguments(problem, target), smem_layout(needs, choice), (problem.x, *problem.w)
    x_scale, w_scale, second_scale, *_ = [_scale(problem, arguments, each) for each in operands] + [None]
    blocks = [0 if each.scale is None else problem.access(each.scale).blocks[2] // smem.step for each in operands]
    unit, integers = max(smem.box, smem.w.unit), smem.x.element == "s8"
    config = SsConfig(
        **shared_fields(wgmma_ss_kernel, problem, target, arguments, choice, smem, smem.box, unit, any(blocks)),
        pingpong=uses_pingpong(smem),
        rows_are_independent=True,
        draws_ahead=DRAWS_AHEAD,
        first_mainloop=mainloop_ptx(smem, 0),
        second_mainloop=mainloop_ptx(smem, 1) if smem.warpgroups == 2 else None,
        add_partials_ptx=cluster_split_k.add_partials_ptx(smem, integers) if choice.splits > 1 else None,
        x=smem.x,
        w=smem.w,
        step=smem.step,
        integers=integers,
        x_scale=x_scale,
        w_scale=w_scale,
        second_scale=second_scale,
        result=arguments.view(needs.staged, problem.shape, True) if smem.staged else None,
        scales_ptx=scales_ptx(smem, tuple(blocks)),
        lone_mainloop=lone_mainloop(smem) if problem.groups and uses_pingpong(smem) else None,
        store_rows_ptx=store_rows_ptx(smem) if smem.staged else None,
    )
    x = as_matrix(problem, problem.x)
    return plan_launch(wgmma_ss_kernel, problem, target, choice, smem, x, arguments, config, reason)
