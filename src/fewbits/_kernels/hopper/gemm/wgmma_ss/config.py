"""What the kernel is compiled for, given a problem whose scales are `factored`, a tile and a split."""

from dataclasses import dataclass, replace

from fewbits._kernels.common.gemm.arguments import Arguments
from fewbits._kernels.common.tile_eval import Reach
from fewbits._kernels.gluon.inline_ptx import Assembly
from fewbits._kernels.hopper.gemm.config import Tiling, tiling
from fewbits._kernels.hopper.gemm.tile_configs import Choice
from fewbits._kernels.hopper.gemm.wgmma_ss import barriers as memory
from fewbits._kernels.hopper.gemm.wgmma_ss import cluster_split_k as joining
from fewbits._kernels.hopper.gemm.wgmma_ss import mainloop as loops
from fewbits._kernels.hopper.gemm.wgmma_ss import scale_producer as scales
from fewbits._kernels.hopper.gemm.wgmma_ss import store_warp as writing
from fewbits._kernels.hopper.gemm.wgmma_ss import tma_producer as loading
from fewbits._kernels.hopper.gemm.wgmma_ss.constraints import Needs, geometry
from fewbits._kernels.hopper.gemm.wgmma_ss.smem_layout import Geometry, Side
from fewbits._kernels.problems import Gemm, Operand
from fewbits._kernels.runtime.pdl import pdl_mode
from fewbits._kernels.runtime.target import Target

USUAL_BLOCK = 128
DRAWS_AHEAD = 8  # the stages that hide the drawing and finding of a grouped product's next job. See `find_jobs`.


@dataclass(frozen=True)
class Config(Tiling):
    g: Geometry
    x: Side
    w: Side
    grain: int  # a tile's first column is a multiple of this
    splits: bool
    early: int  # the stages that are loaded before the warps take their roles: one, unless the product is grouped
    draws_ahead: int
    integers: bool
    part_bytes: int
    x_scale: Reach | None
    w_scale: Reach | None
    second_scale: Reach | None
    result: Reach | None  # the one that is staged
    prefetching: Assembly
    initialising: Assembly
    early_loading: Assembly
    loading: Assembly
    scaling: Assembly
    first_loop: Assembly
    second_loop: Assembly | None
    lone_loop: Assembly | None
    writing: Assembly | None
    sending: Assembly | None
    adding: Assembly | None


def _scale(problem: Gemm, arguments: Arguments, operand: Operand) -> Reach | None:
    """The usual block of rows is compiled in, since a division would hold up the first product."""
    if operand.scale is None:
        return None
    reach = arguments.reach(operand.scale, arguments.shape_of(operand))
    is_usual = reach.row_block != 0 and problem.access(operand.scale).blocks[1] == USUAL_BLOCK
    return replace(reach, row_block=USUAL_BLOCK) if is_usual else reach


def configure(problem: Gemm, arguments: Arguments, target: Target, choice: Choice, needs: Needs, step: int) -> Config:
    g = geometry(needs, choice)
    grouped, splits = problem.groups is not None, choice.splits > 1
    early, grain, N = 0 if grouped else 1, max(g.box, g.w.unit), problem.shape[2]
    operands = problem.x, *problem.w
    x_scale, w_scale, second_scale, *_ = [_scale(problem, arguments, each) for each in operands] + [None]
    blocks = [0 if each.scale is None else problem.access(each.scale).blocks[2] // step for each in operands]
    return Config(
        **tiling(problem, arguments, choice.tile, g.box),
        step=step,
        stages=g.stages,
        shifts_back=True,
        overhangs=not splits and max(g.w.rows - N, -N % grain) >= g.box,
        pingpong=loops.pingpong(g),
        scale_warp=bool(g.x.unit or g.w.unit),
        pdl=pdl_mode(target),
        g=g,
        x=g.x,
        w=g.w,
        grain=grain,
        splits=splits,
        early=early,
        draws_ahead=DRAWS_AHEAD,
        integers=g.x.element == "s8",
        part_bytes=joining.part_bytes(g),
        x_scale=x_scale,
        w_scale=w_scale,
        second_scale=second_scale,
        result=arguments.reach(needs.staged, problem.shape, True) if g.staged else None,
        prefetching=loading.prefetching(g),
        initialising=memory.initialising(g, early),
        early_loading=loading.loading(g, step, grouped, waits=False),
        loading=loading.loading(g, step, grouped, waits=True),
        scaling=scales.scaling(g, tuple(blocks)),
        first_loop=loops.main_loop(g, 0),
        second_loop=loops.main_loop(g, 1) if g.warpgroups == 2 else None,
        lone_loop=loops.lone_loop(g) if grouped and loops.pingpong(g) else None,
        writing=writing.writing(g) if g.staged else None,
        sending=joining.sending(g) if splits else None,
        adding=joining.adding(g) if splits else None,
    )
