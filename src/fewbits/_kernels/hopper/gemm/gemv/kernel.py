"""Up to 16 rows of 16-bit floats times 4-bit weights, in one launch.

A program takes as few columns as fill the GPU, and its warps share out K, as `config` describes. The programs of a
cluster share out K further, so that each reads only a part of x, and the first of them finishes.

K is whole steps, and N is at least one program's columns. The epilogue must need no shared memory and no barrier,
since only the warps that have a tile run it.
"""

from fewbits._kernels.common.tile_eval import run
from fewbits._kernels.gluon import barrier, constexpr_function, gl, jit, mbarrier
from fewbits._kernels.hopper.gemm.dequant import LIFT
from fewbits._kernels.hopper.gemm.gemv import ptx
from fewbits._kernels.hopper.gemm.gemv.config import SUMS_BYTES, WARPS
from fewbits._kernels.hopper.gemm.gemv.mainloop import sum_shares
from fewbits._kernels.hopper.gemm.wgmma_ss.cluster_split_k import leave_cluster, meet_cluster
from fewbits._kernels.runtime.pdl import pdl_wait


@constexpr_function
def threads_layout(warps: int):
    return gl.BlockedLayout([1], [32], [warps], [0])


@jit
def as_tile(sums):
    """The 16 rows by 8 columns of each warp, side by side."""
    threads, each = gl.arange(0, 32 * WARPS, threads_layout(WARPS)), ()
    for i in gl.static_range(4):
        each += (ptx.as_tensor(sums[i], threads),)
    joined = gl.join(gl.join(each[0], each[1]), gl.join(each[2], each[3]))
    return joined.reshape(WARPS, 8, 4, 2, 2).permute(4, 1, 0, 3, 2).reshape(16, 8 * WARPS)


@jit
def added(sums, address):
    words = ptx.load(address, 4, gl.float32)
    return sums[0] + words[0], sums[1] + words[1], sums[2] + words[2], sums[3] + words[3]


@jit
def total(tile, rank, C: gl.constexpr):
    """Adds up a tile in a fixed order. Only the cluster's first program gets the whole sum.

    That one cannot exit before all that the others send has arrived, and nothing is sent to them.
    """
    PART: gl.constexpr = C.weights * C.tiles * C.across * SUMS_BYTES
    place = ptx.shared_start() + tile * SUMS_BYTES + ptx.lane_number() * 16
    signal = ptx.shared_start() + C.memory.barrier
    sums = ptx.load(place, 4, gl.float32)
    for i in gl.static_range(1, C.teams * C.width):
        sums = added(sums, place + (i // C.width * C.memory.team + i % C.width * PART))
    if C.splits:
        if rank > 0:
            ptx.send(place + C.memory.inbox + (rank - 1) * PART, signal, sums)
        else:
            ptx.await_inbox(signal)
            for i in gl.static_range(C.cluster - 1):
                sums = added(sums, place + (C.memory.inbox + i * PART))
    return sums


@jit
def finish(arguments, start, own, rank, M, N, C: gl.constexpr):
    """Each warp takes a tile of each weight at a time. Columns before `own` count as past the end."""
    TILES: gl.constexpr = C.tiles * C.across
    for tile in range(ptx.warp_number().to(gl.int32), TILES, WARPS):
        results = ()
        for i in gl.static_range(C.weights):
            result = as_tile(total(i * TILES + tile, rank, C))
            results += (result * (2.0**126 / LIFT) if C.decoding.lifts_scales else result,)
        if rank == 0:
            LAYOUT: gl.constexpr = results[0].type.layout
            rows = gl.arange(0, 16, gl.SliceLayout(1, LAYOUT))[:, None]
            columns = start + tile // WARPS * (8 * WARPS) + gl.arange(0, 8 * WARPS, gl.SliceLayout(0, LAYOUT))[None, :]
            run(results, arguments, (gl.to_tensor(0), rows, gl.where(columns < own, N, columns), own, M, N), C.epilogue)


@jit(do_not_specialize=["M", "N", "steps", "x_stride"])
def streamed_gemm(
    pointers, strides, numbers, x, x_stride, weights, w_strides, M, N, steps, C: gl.constexpr, PDL: gl.constexpr
):
    memory = gl.allocate_shared_memory(gl.int64, [C.memory.total // 8, 1], mbarrier.MBarrierLayout())
    mbarrier.init(memory.index(C.memory.barrier // 8), count=1)
    arguments, program = (pointers, strides, numbers), gl.program_id(0).to(gl.uint32)
    rank, own = program % C.cluster, (program // C.cluster * C.columns).to(gl.int32)
    start = gl.minimum(own, N - C.columns)  # the last program repeats some columns, and does not store them
    if C.splits:
        ptx.open_inbox(ptx.shared_start() + C.memory.barrier, C.memory.barrier - C.memory.inbox)
    meet_cluster(C)
    firsts, apart = (), ()
    for i in gl.static_range(C.weights):
        firsts += (weights[i] + start * w_strides[i],)
        apart += (w_strides[i].to(gl.uint32),)
    pdl_wait(PDL)
    sum_shares(arguments, (x, x_stride, M, firsts, apart), start, rank, steps, C)
    leave_cluster(C)  # from here the first program's inbox is known to be open
    barrier()
    finish(arguments, start, own, rank, M, N, C)
    memory._keep_alive()
