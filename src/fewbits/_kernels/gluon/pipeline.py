"""How warps and CTAs wait for each other: a pipeline's mbarriers, ping-pong, a warp's exit, and a cluster's barrier."""

from collections import namedtuple
from typing import Any, NamedTuple

import triton

from fewbits._kernels.gluon import gl, jit, mbarrier
from fewbits._kernels.gluon.inline_ptx import WARP_NUMBER, assembly, run_assembly

ClusterPosition = namedtuple("ClusterPosition", "cluster rank size")  # `rank` is this CTA's, in its cluster


class PipelineState(NamedTuple):
    stage: Any
    phase: Any  # the parity that its barriers are awaited with


@jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    each = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(each.index(i), count=ARRIVALS)
    return each


@jit
def advance(state, C: gl.constexpr):
    stage, phase = state
    wraps = stage == C.stages - 1
    return PipelineState(gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32))


@jit
def execute(INSTRUCTION: gl.constexpr):
    gl.inline_asm_elementwise(INSTRUCTION, "=r", [], dtype=gl.int32, is_pure=False, pack=1)


@jit
def own_warpgroup():
    """Its number in the first partition, or 0 in a partition of one."""
    if gl.num_warps() == 4:
        return gl.constexpr(0)
    else:
        return gl.inline_asm_elementwise(WARP_NUMBER, "=r", [], gl.int32, True, 1) // 4


@jit
def pingpong_wait(WG: gl.constexpr):
    """Warpgroups that start their wgmmas by turns do not both scale, or both dequantize, at the same time.

    Triton numbers its own barriers from 0, one for each partition, so 8 and 9 are free.
    """
    execute("bar.sync 8, 256;" if WG == 0 else "bar.sync 9, 256;")


@jit
def pingpong_pass(WG: gl.constexpr):
    execute("bar.arrive 9, 256;" if WG == 0 else "bar.arrive 8, 256;")


@jit
def end_warp():
    """After the last store Triton would have all warps meet and trade registers. Either all call this, or none."""
    execute("exit;")


_POSITION = gl.constexpr("mov.u32 $0, %clusterid.x; mov.u32 $1, %cluster_ctarank; mov.u32 $2, %cluster_nctarank;")
_ARRIVE = gl.constexpr(assembly("", ["barrier.cluster.arrive.relaxed.aligned;"]))
_WAIT = gl.constexpr(assembly("", ["barrier.cluster.wait.aligned;"]))


@jit
def cluster_position():
    return ClusterPosition(*gl.inline_asm_elementwise(_POSITION, "=r,=r,=r", [], (gl.int32,) * 3, True, 1))


@jit
def cluster_arrive(C: gl.constexpr):
    """Every warp either calls this, or exits."""
    if C.splits:
        run_assembly(_ARRIVE, ())


@jit(noinline=not triton.__version__.startswith("3.8"))  # 3.8 cannot lower that call in the default partition
def _await_cluster():
    """Where a kernel itself both arrives and waits, the assembler loses track of a warp's lanes being together."""
    run_assembly(_WAIT, ())


@jit
def cluster_wait(C: gl.constexpr, WARPGROUPS: gl.constexpr = 1):
    """After this the other CTAs have their barriers ready, and their pipelines free."""
    if C.splits and WARPGROUPS > 1:
        _await_cluster()
    elif C.splits:
        run_assembly(_WAIT, ())
