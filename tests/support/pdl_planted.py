"""Small kernels for the check of dependent launch. `# fault:` marks each line that must be reported, and its rule."""

import triton
import triton.language as tl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fewbits._kernels.gluon import async_load, gl, jit, mbarrier, tma_load

tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
LANES = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
GUARDED_WAIT = tl.constexpr("{ .reg .pred p; setp.gt.s32 p, $1, 0; @p griddepcontrol.wait; }")
NON_COHERENT = tl.constexpr("ld.global.nc.f32 $0, [$1];")
GENERIC = tl.constexpr("ld.f32 $0, [$1];")


@triton.jit
def correct(x, y, n):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    gdc_wait()
    gdc_launch_dependents()
    if n == 3:
        return
    for step in range(n):
        tl.atomic_add(y + i, tl.load(x + i + step))


@triton.jit
def waits_on_both_sides(x, y, n):
    if n > 3:
        gdc_wait()
        tl.store(y, 1.0)
    else:
        gdc_wait()
    tl.store(y + 1, tl.load(x))


@triton.jit(debug=True)
def asserts_first(x, y, n):
    tl.device_assert(n > 3, "n is too small")
    gdc_wait()
    tl.store(y, tl.load(x))


@triton.jit
def early_accesses(x, y, n):
    i = tl.arange(0, 128)
    values = tl.load(x + i)  # fault: load
    tl.store(y + i, values)  # fault: store
    tl.atomic_add(x + i, values, sem="relaxed")  # fault: atomic
    values += tl.inline_asm_elementwise(GENERIC, "=f,l", [y + i], tl.float32, False, 1)  # fault: load
    gdc_launch_dependents()  # fault: release
    gdc_wait()
    tl.store(x + i, values)


@triton.jit
def early_return(x, y, n):
    if tl.program_id(0) >= n:  # fault: exit
        return
    gdc_wait()
    tl.store(y, tl.load(x))


@triton.jit
def waits_on_one_side(x, y, n):
    if n > 3:
        gdc_wait()
    tl.store(y, 1.0)  # fault: store
    gdc_wait()


@triton.jit
def waits_in_a_loop(x, y, n):
    for i in range(n):  # fault: exit
        gdc_wait()
        tl.store(y + i, tl.load(x + i))


@triton.jit
def guarded_wait(x, y, n):
    tl.inline_asm_elementwise(GUARDED_WAIT, "=r,r", [n], tl.int32, False, 1)
    tl.store(y, 1.0)  # fault: store
    gdc_wait()


@triton.jit
def non_coherent(x, y, n):
    gdc_wait()
    value = tl.inline_asm_elementwise(NON_COHERENT, "=f,l", [x], tl.float32, True, 1)  # fault: non-coherent
    tl.store(y, value)


@triton.jit
def makes_a_descriptor(x, y, n):
    rows = tl.make_tensor_descriptor(x, [n, 64], [64, 1], [8, 64])  # fault: tensormap
    gdc_wait()
    rows.store([8, 0], rows.load([0, 0]))


@triton.jit
def inlined_helper(x):
    return tl.load(x)  # fault: load


@triton.jit(noinline=True)
def called_helper(y):
    tl.store(y, 1.0)  # fault: store


@triton.jit(noinline=True)
def waiting_helper(y):
    gdc_wait()
    tl.store(y, 2.0)


@triton.jit
def faulty_helpers(x, y, n):
    value = inlined_helper(x)
    called_helper(y)
    gdc_wait()
    tl.store(y + 1, value)


@triton.jit
def waits_in_a_call(x, y, n):
    waiting_helper(y)
    tl.store(y + 1, tl.load(x))


@triton.jit
def optional_wait(x, y, WAIT: tl.constexpr):
    if WAIT:
        gdc_wait()
    tl.store(y, 1.0)  # fault: store
    gdc_wait()


@jit
def early_copies(x, tiles, n):
    staged = gl.allocate_shared_memory(gl.float32, [32], FLAT)
    tile = gl.allocate_shared_memory(gl.float32, [8, 32], tiles.layout)
    barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(barrier, count=1)
    mbarrier.expect(barrier, 1024)
    async_load(staged, x + gl.arange(0, 32, gl.BlockedLayout([1], [32], [4], [0])))  # fault: copy
    tma_load(tiles, [0, 0], barrier, tile)  # fault: copy
    mbarrier.wait(barrier, 0)
    tma_store(tiles, [8, 0], tile)  # fault: copy
    gdc_wait()


@jit
def waiting_partition(y, barrier):
    mbarrier.wait(barrier, 0)
    mbarrier.wait(barrier, 1)
    gdc_wait()
    gl.store(y, 1.0)


@jit
def idle_partition(barrier):
    mbarrier.arrive(barrier)


@jit
def hasty_partition(y):
    gl.store(y + gl.arange(0, 32, LANES), 2.0)  # fault: store


@jit
def leaving_partition(y, n):
    if n > 3:  # fault: exit
        gdc_wait()
        gl.store(y, 3.0)


@jit
def new_barrier():
    barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(barrier, count=1)
    return barrier


@jit
def worker_exits_freely(x, y, n):
    barrier = new_barrier()
    gl.warp_specialize(
        [(waiting_partition, (x, barrier)), (waiting_partition, (y, barrier)), (idle_partition, (barrier,))],
        [1, 1],
        [40, 40],
    )


@jit
def worker_does_not_wait(x, y, n):
    gdc_wait()  # only the default partition runs this
    gl.warp_specialize([(idle_partition, (new_barrier(),)), (hasty_partition, (y,))], [1], [40])


@jit
def default_partition_leaves(x, y, n):
    gl.warp_specialize([(leaving_partition, (x, n)), (waiting_partition, (y, new_barrier()))], [1], [40])


@triton.jit
def portable(x, y, n):
    tl.store(y, tl.load(x))
