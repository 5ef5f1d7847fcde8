"""What the kernel is compiled for, given a problem whose scales are `factored`, a tile and a split."""

import math
from dataclasses import dataclass, replace

import torch

from fewbits._kernels.hopper.assembly import Assembly
from fewbits._kernels.hopper.config import Tiling, reserved_bytes, tiling
from fewbits._kernels.hopper.stored import joining, loading, loops, memory, writing
from fewbits._kernels.hopper.stored.geometry import SLAB, Geometry, Side
from fewbits._kernels.hopper.tiles import Choice
from fewbits._kernels.problems import Gemm, Operand
from fewbits._kernels.shared.gemm import Arguments, shares_scale
from fewbits._kernels.shared.pdl import pdl_mode
from fewbits._kernels.shared.routines import Reach
from fewbits._kernels.shared.target import Target
from fewbits._program import tensors_of

STAGED_RESERVE = 4096  # the shared memory that Triton may take where no tile changes its layout
EARLY = 1


@dataclass(frozen=True)
class Config(Tiling):
    g: Geometry
    x: Side
    w: Side
    grain: int  # a tile's first column is a multiple of this
    splits: bool
    early: int  # the stages that are loaded before the warps take their roles
    integers: bool
    part_bytes: int
    x_scale: Reach | None
    w_scale: Reach | None
    second_scale: Reach | None
    result: Reach | None  # the one that is staged
    prefetching: Assembly
    initialising: Assembly
    loading: Assembly
    first_loop: Assembly
    second_loop: Assembly | None
    lone_loop: Assembly | None
    writing: Assembly | None
    sending: Assembly | None
    adding: Assembly | None


def staged_result(problem: Gemm, target: Target) -> int | None:
    """What can go out through shared memory: the only tensor whose rows are taken in runs, if it has 16 bits."""
    arguments, stored = Arguments(problem, target), tensors_of(problem.epilogue, ["store"])
    slots = {*tensors_of(problem.epilogue), *stored, *tensors_of(problem.rest)}
    reaches = {slot: arguments.reach(slot, problem.shape, slot in stored) for slot in slots}
    wide = [slot for slot, reach in reaches.items() if reach.wide or reach.packed]
    if problem.block or len(wide) != 1 or wide[0] not in stored:
        return None
    return wide[0] if problem.access(wide[0]).layout.dtype in (torch.bfloat16, torch.float16) else None


def _element(problem: Gemm, operand: Operand) -> str:
    if operand.format:
        return "s8" if operand.format.element == "int8" else operand.format.element
    return "bf16" if operand.dtype == torch.bfloat16 else "f16"


def geometry(problem: Gemm, target: Target, choice: Choice, can_stage: bool) -> Geometry:
    (tile, splits), w = choice, problem.w[0]
    whole = SLAB if tile.swapped else math.gcd(tile.columns, 128)
    unit = whole if all(each.scale is not None and shares_scale(problem, each, whole) for each in problem.w) else 1
    staged = can_stage and splits == 1 and tile.warpgroups == 2
    g = Geometry(
        x=Side(tile.rows, _element(problem, problem.x), int(problem.x.scale is not None)),
        w=Side(tile.columns, _element(problem, w), 0 if w.scale is None else unit),
        weights=tile.weights,
        steps=tile.steps,
        stages=tile.stages,
        box=whole if tile.swapped or splits == 1 else min(max(32, problem.block), whole),
        staged=staged,
    )
    room = target.shared_memory - (STAGED_RESERVE if staged else reserved_bytes(problem, tile))
    while g.nbytes > room:
        g = replace(g, stages=g.stages - 1)
    return g


def configure(problem: Gemm, arguments: Arguments, target: Target, choice: Choice, g: Geometry, step: int) -> Config:
    grouped, splits = problem.groups is not None, choice.splits > 1
    x_scale, w_scale, second_scale, *_ = [
        None if each.scale is None else arguments.reach(each.scale, arguments.shape_of(each))
        for each in (problem.x, *problem.w)
    ] + [None]
    return Config(
        **tiling(problem, arguments, choice.tile, g.box),
        step=step,
        stages=g.stages,
        shifts_back=True,
        overhangs=not splits and problem.shape[2] <= g.w.rows - g.box,
        takes_turns=loops.takes_turns(g),
        scale_warp=bool(g.x.unit or g.w.unit),
        pdl=pdl_mode(target),
        g=g,
        x=g.x,
        w=g.w,
        grain=max(g.box, g.w.unit),
        splits=splits,
        early=0 if grouped else EARLY,
        integers=g.x.element == "s8",
        part_bytes=joining.part_bytes(g),
        x_scale=x_scale,
        w_scale=w_scale,
        second_scale=second_scale,
        result=arguments.reach(staged_result(problem, target), problem.shape, True) if g.staged else None,
        prefetching=loading.prefetching(g),
        initialising=memory.initialising(g),
        loading=loading.loading(g, step, grouped),
        first_loop=loops.main_loop(g, 0),
        second_loop=loops.main_loop(g, 1) if g.warpgroups == 2 else None,
        lone_loop=loops.lone_loop(g) if grouped and loops.takes_turns(g) else None,
        writing=writing.writing(g) if g.staged else None,
        sending=joining.sending(g) if splits else None,
        adding=joining.adding(g) if splits else None,
    )
