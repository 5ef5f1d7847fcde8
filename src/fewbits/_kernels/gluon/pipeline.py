"""A ring of stages, in which a `place` is a stage and a phase, the turns of two warpgroups, and a warp's end."""

from fewbits._kernels.gluon import gl, jit, mbarrier


@jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    each = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(each.index(i), count=ARRIVALS)
    return each


@jit
def advance(place, C: gl.constexpr):
    stage, phase = place
    wraps = stage == C.stages - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@jit
def execute(INSTRUCTION: gl.constexpr):
    gl.inline_asm_elementwise(INSTRUCTION, "=r", [], dtype=gl.int32, is_pure=False, pack=1)


@jit
def await_turn(GROUP: gl.constexpr):
    """Warpgroups that start their products by turns do not both scale, or both decode, at the same time.

    Triton numbers its own barriers from 0, one for each partition, so 8 and 9 are free.
    """
    execute("bar.sync 8, 256;" if GROUP == 0 else "bar.sync 9, 256;")


@jit
def pass_turn(GROUP: gl.constexpr):
    execute("bar.arrive 9, 256;" if GROUP == 0 else "bar.arrive 8, 256;")


@jit
def end_warp():
    """After the last store Triton would have all warps meet and trade registers. Either all call this, or none."""
    execute("exit;")
