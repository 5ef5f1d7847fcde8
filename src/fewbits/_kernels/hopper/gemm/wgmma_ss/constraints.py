"""What a problem asks of a tile whatever its row count, and which tiles and splits can give it."""

import math
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch

from fewbits._ir import tensors_of
from fewbits._kernels.common.gemm.arguments import Arguments, shares_scale
from fewbits._kernels.common.gemm.scale_placement import factored
from fewbits._kernels.hopper.gemm.config import joins_columns, reserved_bytes
from fewbits._kernels.hopper.gemm.epilogue import LONG, LONG_BOX
from fewbits._kernels.hopper.gemm.tile_configs import CLUSTERS, STORED_TILES, Choice
from fewbits._kernels.hopper.gemm.wgmma_ss.cluster_split_k import has_room
from fewbits._kernels.hopper.gemm.wgmma_ss.smem_layout import SLAB, Geometry, Side
from fewbits._kernels.problems import Gemm, Operand
from fewbits._kernels.runtime.target import Target

STAGED_RESERVE = 4096  # the shared memory that Triton may take where no tile changes its layout


class Needs(NamedTuple):
    x_element: str
    w_element: str
    x_unit: int  # as in a `Side`
    w_unit: int
    weights: int
    block: int
    joins_columns: bool
    staged: int | None  # the slot of the result that can be
    long_epilogue: bool
    shared_memory: int


def _staged_result(problem: Gemm, target: Target) -> int | None:
    """What can go out through shared memory: the only tensor whose rows are taken in runs, if it has 16 bits."""
    arguments, stored = Arguments(problem, target), tensors_of(problem.epilogue, ["store"])
    slots = {*tensors_of(problem.epilogue), *stored, *tensors_of(problem.rest)}
    reaches = {slot: arguments.reach(slot, problem.shape, slot in stored) for slot in slots}
    wide = [slot for slot, reach in reaches.items() if reach.wide or reach.packed]
    if problem.block or problem.groups or len(wide) != 1 or wide[0] not in stored:
        return None
    return wide[0] if problem.access(wide[0]).layout.dtype in (torch.bfloat16, torch.float16) else None


def _element(operand: Operand) -> str:
    if operand.format:
        return "s8" if operand.format.element == "int8" else operand.format.element
    return "bf16" if operand.dtype == torch.bfloat16 else "f16"


def _w_unit(problem: Gemm) -> int:
    if problem.w[0].scale is None:
        return 0
    return next((rows for rows in (128, 64, 32) if all(shares_scale(problem, w, rows) for w in problem.w)), 1)


def needs_of(problem: Gemm, target: Target) -> Needs:
    """Of a problem whose scales are `factored`."""
    return Needs(
        x_element=_element(problem.x),
        w_element=_element(problem.w[0]),
        x_unit=int(problem.x.scale is not None),
        w_unit=_w_unit(problem),
        weights=len(problem.w),
        block=problem.block,
        joins_columns=joins_columns(problem),
        staged=_staged_result(problem, target),
        long_epilogue=len(problem.epilogue) >= LONG.value,
        shared_memory=target.shared_memory,
    )


@cache
def geometry(needs: Needs, choice: Choice) -> Geometry:
    tile, splits = choice
    whole = SLAB if tile.swapped else math.gcd(tile.columns, 128)
    widest = 32 if splits > 1 else LONG_BOX.value if needs.long_epilogue else whole
    g = Geometry(
        x=Side(tile.rows, needs.x_element, needs.x_unit),
        w=Side(tile.columns, needs.w_element, whole if needs.w_unit >= whole else min(needs.w_unit, 1)),
        weights=tile.weights,
        steps=tile.steps,
        stages=tile.stages,
        box=whole if tile.swapped else min(max(widest, needs.block), whole),
        staged=tile.staged,
    )
    room = needs.shared_memory - (STAGED_RESERVE if tile.staged else reserved_bytes(tile, needs.joins_columns))
    while g.nbytes > room:
        g = replace(g, stages=g.stages - 1)
    return g


def usable(problem: Gemm, target: Target) -> frozenset[Choice]:
    return _usable(needs_of(factored(problem, None), target))


@cache
def _usable(needs: Needs) -> frozenset[Choice]:
    tiles = [tile for tile in STORED_TILES if tile.weights == needs.weights]
    choices = [Choice(tile, splits) for tile in tiles for splits in (1, *CLUSTERS)]
    return frozenset(each for each in choices if _suits(needs, geometry(needs, each), each.splits))


def _suits(needs: Needs, g: Geometry, splits: int) -> bool:
    if needs.block > g.box or (splits > 1 and not has_room(g, splits)):
        return False
    if g.staged and (needs.staged is None or splits > 1):
        return False
    # Staging, and widths of many small boxes, gain too little to be worth a slow epilogue.
    if needs.long_epilogue and (g.staged or g.w.rows % 64):
        return False
    # A warpgroup on its own has fewer registers, which have room for a scale in every column only in a narrow tile.
    return g.w.unit != 1 or g.warpgroups == 2 or g.weights * g.w.rows <= max(128, g.weights * needs.block)
