"""The ring of stages, as the warpgroups that multiply see it.

`ring` is the tiles of x and of w, their staged scales, and the barriers that say that a stage is full and empty.
A `place` in it is a stage and a phase.
"""

from fewbits._kernels.hopper.config import SLAB
from fewbits._kernels.hopper.gluon import gl, jit, mbarrier, warpgroup_mma_wait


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
def await_stage(ring, place):
    mbarrier.wait(ring[4].index(place[0]), place[1])


@jit
def release(ring, stage, ready=True):
    mbarrier.arrive(ring[5].index(stage), pred=ready)


@jit
def idle(ring, steps, place, C: gl.constexpr):
    """What a warpgroup with nothing to multiply still owes the others."""
    for _ in range(steps):
        await_stage(ring, place)
        release(ring, place[0])
        place = advance(place, C)
    return place


@jit
def zeros(COLUMNS: gl.constexpr, C: gl.constexpr):
    return gl.zeros((SLAB, COLUMNS), C.accumulator, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, C.depth]))


@jit
def zero_accumulators(C: gl.constexpr):
    return (zeros(C.x.rows if C.swapped else C.w.rows, C),) * C.w.boxes


@jit
def await_products(pending, LEFT_RUNNING: gl.constexpr):
    awaited = warpgroup_mma_wait(LEFT_RUNNING, deps=pending)
    return (awaited,) if len(pending) == 1 else awaited


@jit
def promote(partial, scale, acc):
    # As plain arithmetic this is moved past the next wgmma and spills. Impure assembly stays where it is.
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [partial, scale, acc], dtype=gl.float32, is_pure=False, pack=1
    )


@jit
def named_barrier(INSTRUCTION: gl.constexpr):
    gl.inline_asm_elementwise(INSTRUCTION, "=r", [], dtype=gl.int32, is_pure=False, pack=1)


@jit
def await_turn(GROUP: gl.constexpr):
    """Warpgroups that start their products by turns do not both scale, or both decode, at the same time.

    Triton numbers its own barriers from 0, one for each partition, so 8 and 9 are free.
    """
    named_barrier("bar.sync 8, 256;" if GROUP == 0 else "bar.sync 9, 256;")


@jit
def pass_turn(GROUP: gl.constexpr):
    named_barrier("bar.arrive 9, 256;" if GROUP == 0 else "bar.arrive 8, 256;")
