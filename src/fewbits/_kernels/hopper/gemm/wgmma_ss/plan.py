"""Planning `wgmma_ss`: which tiles and splits suit a problem, what the kernel is compiled for, and its launch."""

import math
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import NamedTuple

import torch

from fewbits._ir import kept, tensors_of
from fewbits._kernels.common.gemm.arguments import GemmArguments, gemm_plan, most_tiles, shares_scale
from fewbits._kernels.common.gemm.scale_placement import factored
from fewbits._kernels.common.tile_eval import TensorView
from fewbits._kernels.gluon import TensorDescriptor
from fewbits._kernels.gluon.inline_ptx import Assembly
from fewbits._kernels.hopper.gemm.config import WgmmaConfig, dense_order, mixes_columns, reserved_bytes, shared_fields
from fewbits._kernels.hopper.gemm.epilogue import LONG, LONG_BOX
from fewbits._kernels.hopper.gemm.operands import TmaMatrix, as_matrix
from fewbits._kernels.hopper.gemm.tile_configs import CLUSTERS, SS_TILES, TileChoice, TileConfig
from fewbits._kernels.hopper.gemm.tile_scheduler import COUNTER, launch_options
from fewbits._kernels.hopper.gemm.wgmma_ss import cluster_split_k
from fewbits._kernels.hopper.gemm.wgmma_ss.kernel import store_rows_ptx, wgmma_ss_kernel
from fewbits._kernels.hopper.gemm.wgmma_ss.mainloop import lone_mainloop, mainloop_ptx, uses_pingpong
from fewbits._kernels.hopper.gemm.wgmma_ss.producers import prefetch_maps_ptx, scales_ptx, tma_ptx
from fewbits._kernels.hopper.gemm.wgmma_ss.smem import ROW_BYTES, WGMMA_M, OperandTile, SmemLayout, init_barriers_ptx
from fewbits._kernels.problems import Gemm, Operand, Plan, cdiv
from fewbits._kernels.runtime.arguments import Boxed
from fewbits._kernels.runtime.launch import Launch
from fewbits._kernels.runtime.pdl import pdl_mode
from fewbits._kernels.runtime.target import Target

# What a problem asks of a tile whatever its row count, and which tiles and splits can give it.

STAGED_RESERVE = 4096  # the shared memory that Triton may take where no tile changes its layout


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


def _staged_result(problem: Gemm, target: Target) -> int | None:
    """What can go out through shared memory: the only tensor whose rows are taken in runs, if it has 16 bits."""
    arguments, stored = GemmArguments(problem, target), tensors_of(problem.epilogue, ["store"])
    slots = {*tensors_of(problem.epilogue), *stored, *tensors_of(problem.rest)}
    views = {slot: arguments.view(slot, problem.shape, slot in stored) for slot in slots}
    wide = [slot for slot, view in views.items() if _is_taken_in_runs(view)]
    if problem.block or problem.groups or len(wide) != 1 or wide[0] not in stored:
        return None
    return wide[0] if problem.access(wide[0]).layout.dtype in (torch.bfloat16, torch.float16) else None


@kept
def _is_taken_in_runs(view: TensorView) -> bool:
    return bool(view.wide or view.packed)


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
        staged=_staged_result(problem, target),
        long_epilogue=len(problem.epilogue) >= LONG.value,
        shared_memory=target.shared_memory,
    )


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
    room = needs.shared_memory - (STAGED_RESERVE if tile.staged else reserved_bytes(tile, needs.mixes_columns))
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
# The stages that hide the drawing of a grouped GEMM's next tile. With no more, `scheduler_warp` takes tiles in a fixed
# order. On an H100 that saves 4% at K = 768, and would cost 2 to 5% from K = 2048 on.
DRAWS_AHEAD = 8


@dataclass(frozen=True)
class SsConfig(WgmmaConfig):
    smem: SmemLayout
    x: OperandTile
    w: OperandTile
    column_unit: int  # a tile's first column is a multiple of this
    splits: bool  # whether a cluster splits K
    early: int  # the stages that are loaded before the warps take their roles: one, unless the GEMM is grouped
    draws_ahead: int
    integers: bool  # whether the accumulators are int32
    part_bytes: int
    x_scale: TensorView | None
    w_scale: TensorView | None
    second_scale: TensorView | None
    result: TensorView | None  # the one that is staged
    prefetch_maps_ptx: Assembly
    init_barriers_ptx: Assembly
    early_tma_ptx: Assembly
    tma_ptx: Assembly
    scales_ptx: Assembly
    first_mainloop: Assembly
    second_mainloop: Assembly | None
    lone_mainloop: Assembly | None
    store_rows_ptx: Assembly | None
    send_partials_ptx: Assembly | None
    add_partials_ptx: Assembly | None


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


def configure(
    problem: Gemm, arguments: GemmArguments, target: Target, choice: TileChoice, needs: Requirements, step: int
) -> SsConfig:
    smem = smem_layout(needs, choice)
    grouped, splits = problem.groups is not None, choice.splits > 1
    early, column_unit, N = 0 if grouped else 1, max(smem.box, smem.w.unit), problem.shape[2]
    operands = problem.x, *problem.w
    x_scale, w_scale, second_scale, *_ = [_scale(problem, arguments, each) for each in operands] + [None]
    blocks = [0 if each.scale is None else problem.access(each.scale).blocks[2] // step for each in operands]
    return SsConfig(
        **shared_fields(problem, arguments, choice.tile, smem.box),
        step=step,
        stages=smem.stages,
        shifts_last_tile=True,
        overhangs=not splits and max(smem.w.rows - N, -N % column_unit) >= smem.box,
        pingpong=uses_pingpong(smem),
        scale_warp=bool(smem.x.unit or smem.w.unit),
        pdl=pdl_mode(target),
        smem=smem,
        x=smem.x,
        w=smem.w,
        column_unit=column_unit,
        splits=splits,
        early=early,
        draws_ahead=DRAWS_AHEAD,
        integers=smem.x.element == "s8",
        part_bytes=cluster_split_k.part_bytes(smem),
        x_scale=x_scale,
        w_scale=w_scale,
        second_scale=second_scale,
        result=arguments.view(needs.staged, problem.shape, True) if smem.staged else None,
        prefetch_maps_ptx=prefetch_maps_ptx(smem),
        init_barriers_ptx=init_barriers_ptx(smem, early),
        early_tma_ptx=tma_ptx(smem, step, grouped, waits=False),
        tma_ptx=tma_ptx(smem, step, grouped, waits=True),
        scales_ptx=scales_ptx(smem, tuple(blocks)),
        first_mainloop=mainloop_ptx(smem, 0),
        second_mainloop=mainloop_ptx(smem, 1) if smem.warpgroups == 2 else None,
        lone_mainloop=lone_mainloop(smem) if grouped and uses_pingpong(smem) else None,
        store_rows_ptx=store_rows_ptx(smem) if smem.staged else None,
        send_partials_ptx=cluster_split_k.send_partials_ptx(smem) if splits else None,
        add_partials_ptx=cluster_split_k.add_partials_ptx(smem) if splits else None,
    )


# The launch.

# L2's policies, as `createpolicy` makes them.
EVICT_NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000
FETCHED = 256  # the bytes that L2 fetches at once
MOST_KEPT = 2_500_000  # bytes of x and the result. With more, dropping the weights first is slower.
_NO_SCRATCH = COUNTER._replace(shape=(0,))


def _descriptor(matrix: TmaMatrix, rows: int) -> TensorDescriptor:
    step = ROW_BYTES // matrix.layout.dtype.itemsize
    return matrix.descriptor(WGMMA_M, step, Boxed(matrix.slot, matrix.layout, rows, FETCHED))


def _l2_policy(problem: Gemm, tile: TileConfig, steps: int) -> int:
    """Of the weights."""
    if problem.groups:
        return EVICT_FIRST if 2 * problem.groups.expected_rows <= tile.rows else EVICT_NORMAL
    _, M, N = problem.shape
    return EVICT_FIRST if tile.rows >= M and M * (steps * ROW_BYTES + 2 * N) <= MOST_KEPT else EVICT_NORMAL


def plan_gemm(problem: Gemm, target: Target, choice: TileChoice, reason: str) -> Plan:
    (tile, splits), groups, (problem, needs) = choice, problem.groups, _examined(problem, target)
    arguments, (x, *w) = GemmArguments(problem, target), [as_matrix(problem, each) for each in (problem.x, *problem.w)]
    smem = smem_layout(needs, choice)
    step = ROW_BYTES // x.layout.dtype.itemsize
    config = configure(problem, arguments, target, choice, needs, step)
    # TMA is slow to fill rows past the end, and no result needs them.
    x_rows = min(WGMMA_M if groups else tile.rows, x.rows)
    w_rows = min(tile.columns, *(each.rows for each in w))
    tiles, steps = most_tiles(problem, tile.rows, tile.columns), cdiv(problem.k, step)
    stages, scratch = cdiv(steps, smem.steps), COUNTER if groups else _NO_SCRATCH
    values = arguments.common(1, scratch) | {
        "x": _descriptor(x, x_rows),
        "w": _descriptor(w[0], w_rows),
        "second_w": _descriptor(w[1], w_rows) if w[1:] else None,
        "x_group": x.group_rows,
        "w_group": w[0].group_rows,
        "second_group": w[-1].group_rows,
        "steps": steps,
        "stages": stages,
        "split_stages": cdiv(stages, splits),
        "tiles": tiles,
        "order": dense_order(problem, tile),
        "nbytes": smem.steps * (x_rows + len(w) * w_rows) * ROW_BYTES,
        "policy": _l2_policy(problem, tile, steps),
        "C": config,
    }
    # As few CTAs as take the same number of waves leave each more of L2's bandwidth.
    most = min(tiles, target.num_sms)
    num_ctas = tiles * splits if splits > 1 else most if groups else cdiv(tiles, cdiv(tiles, most))
    options = launch_options(target, smem.warpgroups)
    launch = Launch(wgmma_ss_kernel, num_ctas, values, pdl_mode(target), splits, smem.nbytes, **options)
    sizes = {"m": tile.rows, "n": tile.width, "k": step * smem.steps, "splits": splits, "stages": smem.stages}
    return gemm_plan("hopper", "wgmma_ss", sizes | {"ctas": num_ctas}, reason, launch, scratch)
