"""The kernel, dense or grouped.

Programs are persistent. Two warps fill a ring of shared-memory stages, and one or two warpgroups multiply, each 64
rows of x. wgmma takes 64 rows of its first operand, and 8 to 256 rows of its second. With few rows of x the
operands swap, so that the tensor cores do not work on padding.

TMA sees the groups of an operand as one matrix, and reads zeros past its edges, so any M, N and K work. What a tile
takes from the next group, or finds in rows that TMA did not load, reaches only results that are not stored.
"""

from fewbits._kernels.gluon import gl, jit
from fewbits._kernels.gluon.inline_ptx import run_assembly
from fewbits._kernels.gluon.pipeline import (
    advance,
    cluster_arrive,
    cluster_position,
    cluster_wait,
    end_warp,
    execute,
    pingpong_pass,
)
from fewbits._kernels.hopper.gemm.config import WGMMA_M
from fewbits._kernels.hopper.gemm.epilogue import finish, put_tile, result_layout
from fewbits._kernels.hopper.gemm.tile_scheduler import open_mailbox, scheduler_warp
from fewbits._kernels.hopper.gemm.wgmma_ss.producers import (
    load_first_stage,
    prefetch_first_scales,
    scale_producer,
    stage_range,
    tma_producer,
)
from fewbits._kernels.hopper.gemm.wgmma_ss.smem import arrive, empty, full, header, read_work, skip, smem_base, wait
from fewbits._kernels.hopper.gemm.wgmma_ss.store_warp import (
    await_store_warp,
    hand_over,
    put_staged,
    staged_rows,
    store_warp,
)
from fewbits._kernels.runtime.pdl import pdl_wait

WARP = gl.constexpr("{ .reg .b32 t; mov.u32 t, %tid.x; shr.u32 t, t, 5; shfl.sync.idx.b32 $0, t, 0, 31, -1; }")


@jit
def in_box(value, C: gl.constexpr):
    """A block of PTX gives tensors like the first that it takes."""
    ROWS: gl.constexpr = min(C.tile_rows, WGMMA_M)
    BOX: gl.constexpr = C.smem.box
    return gl.full((ROWS, BOX), value, gl.int32, result_layout(ROWS if C.smem.swap_ab else BOX, C.smem.swap_ab))


@jit
def as_floats(sums, C: gl.constexpr):
    floats = ()
    for i in gl.static_range(len(sums)):
        floats += (sums[i].to(gl.float32, bitcast=not C.integers),)
    return floats


@jit
def run_mainloop(work, state, count, GROUP: gl.constexpr, C: gl.constexpr):
    inputs = (in_box(smem_base(C), C), state[0], state[1], count)
    if GROUP == 1:
        sums = run_assembly(C.second_mainloop, inputs)
    elif C.lone_mainloop is None:
        sums = run_assembly(C.first_mainloop, inputs)
    elif work[1] + WGMMA_M >= work[2]:
        sums = run_assembly(C.lone_mainloop, inputs)
    else:
        sums = run_assembly(C.first_mainloop, inputs)
    return sums


@jit
def release_stages(state, count, C: gl.constexpr):
    """What a warpgroup with nothing to multiply still owes the others."""
    for _ in range(count):
        wait(full(state, C), state[1])
        arrive(empty(state, C))
        state = advance(state, C)


@jit
def put_results(sums, arguments, work, N, phase, P: gl.constexpr, GROUP: gl.constexpr, C: gl.constexpr):
    if C.smem.staged:
        await_store_warp(phase, GROUP, C)
        staging = (staged_rows(GROUP, C) - 2 * work[3], gl.to_tensor(C.smem.pitch))
        finish(as_floats(sums, C), arguments + staging, work, N, P, C, put_staged)
        hand_over(work, GROUP, C)
    else:
        finish(as_floats(sums, C), arguments, work, N, P, C, put_tile)
    return phase ^ 1


@jit
def consume_split(arguments, sched, GROUP: gl.constexpr, C: gl.constexpr):
    """A program's share of the one tile of its cluster."""
    state, base = (gl.to_tensor(0), gl.to_tensor(0)), smem_base(C)
    wait(full(state, C), state[1])
    work = read_work(header(state, C))
    first, last = stage_range(work, sched, C)
    sums = run_mainloop(work, state, last - first, GROUP, C)
    cluster_arrive(C)
    cluster_wait(C, C.smem.warpgroups)
    room, partials_full = base + GROUP * (C.smem.staging // C.smem.warpgroups), base + C.smem.partials_full + 8 * GROUP
    run_assembly(C.send_partials_ptx, sums + (room, partials_full))  # noqa: RUF005
    wait(partials_full, state[1])
    _, rank, size = cluster_position()
    for box in range(rank, gl.minimum(gl.cdiv(sched[1][1] - work[3], C.smem.box), C.smem.boxes), size):
        totals = run_assembly(C.add_partials_ptx, (in_box(room + (box - rank) * C.part_bytes, C),))
        own = (work[0], work[1] + GROUP * WGMMA_M, work[2], work[3] + box * C.smem.box)
        finish(as_floats(totals, C), arguments, own, sched[1][1], C.epilogue, C, put_tile)


@jit
def consume_tiles(arguments, sched, GROUP: gl.constexpr, C: gl.constexpr):
    groups, N, stages = sched[0][2], sched[1][1], sched[2]
    phase = gl.to_tensor(0)
    state = (phase, phase)
    wait(full(state, C), state[1])
    work = read_work(header(state, C))
    while work[1] < work[2]:
        group, row, end, column = work
        row += GROUP * WGMMA_M
        count = gl.where(group < groups, stages, 1) if C.rest is not None else stages
        if C.grouped and GROUP == 1 and row >= end:
            release_stages(state, count, C)
        elif C.rest is not None and group == groups:
            release_stages(state, count, C)
            zeros = (in_box(0, C),) * C.first_mainloop.results
            phase = put_results(zeros, arguments, (groups - 1, row, end, column), N, phase, C.rest, GROUP, C)
        else:
            sums = run_mainloop(work, state, count, GROUP, C)
            phase = put_results(sums, arguments, (group, row, end, column), N, phase, C.epilogue, GROUP, C)
        state = skip(state, count, C)
        wait(full(state, C), state[1])
        work = read_work(header(state, C))
    if C.smem.staged:
        await_store_warp(phase, GROUP, C)
        hand_over(work, GROUP, C)


@jit
def consumer(arguments, sched, GROUP: gl.constexpr, C: gl.constexpr):
    pdl_wait(C.pdl)
    if C.pingpong and GROUP == 1:
        pingpong_pass(GROUP)
    elif GROUP == 1:
        # This tells the assembler that a warp's lanes are together, so it keeps descriptors in uniform registers.
        execute("bar.sync 10, 128;")
    if C.splits:
        consume_split(arguments, sched, GROUP, C)
    else:
        consume_tiles(arguments, sched, GROUP, C)
    end_warp()


@jit
def store_or_scheduler_warp(arguments, sched, mailbox, C: gl.constexpr):
    """A grouped GEMM is never staged."""
    if C.grouped:
        pdl_wait(C.pdl)
        scheduler_warp(sched, mailbox, C)
        end_warp()
    else:
        store_warp(arguments, sched[1][1], 1, C)


# The sizes must never cause a compilation.
SIZES = "x_group w_group second_group nbytes sizes_stride count M N steps stages split_stages tiles"


@jit(do_not_specialize=[*SIZES.split(), "policy"])
def wgmma_ss_kernel(
    x, w, second_w, M, N, stages, split_stages, tiles, nbytes, policy, x_group, w_group, second_group, steps,
    order, count, sizes, sizes_stride, scratch, pointers, strides, numbers, C: gl.constexpr,
):  # fmt: skip
    arguments = (pointers, strides, numbers)
    sched = ((sizes if C.grouped else count, sizes_stride, count), (M, N), stages, split_stages, tiles, scratch, order)
    source = ((x_group, w_group, second_group), nbytes, policy)
    warp = gl.inline_asm_elementwise(WARP, "=r", [], gl.int32, False, 1)
    if warp == 0:
        run_assembly(C.prefetch_maps_ptx, ())
    run_assembly(C.init_barriers_ptx, (smem_base(C), warp))
    if C.early and warp == 0:
        load_first_stage(source, sched, C)
    if C.early and C.scale_warp and C.smem.warpgroups == 2 and warp == 1:
        prefetch_first_scales(arguments, sched, steps, C)
    mailbox = open_mailbox(1 + C.scale_warp) if C.grouped else ()
    # Idle helpers make up a whole warpgroup, since a warp that Triton adds would never exit, and hold up its cluster.
    if C.smem.warpgroups == 1:
        gl.warp_specialize(
            [
                (consumer, (arguments, sched, 0, C)),
                (tma_producer, (source, sched, mailbox, C)),
                (scale_producer, (arguments, sched, steps, mailbox, C)),
                (store_warp, (arguments, N, 0, C)),
                (store_or_scheduler_warp, (arguments, sched, mailbox, C)),
            ],
            [1, 1, 1, 1],
            [40, 40, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (consumer, (arguments, sched, 0, C)),
                (consumer, (arguments, sched, 1, C)),
                (tma_producer, (source, sched, mailbox, C)),
                (scale_producer, (arguments, sched, steps, mailbox, C)),
                (store_warp, (arguments, N, 0, C)),
                (store_or_scheduler_warp, (arguments, sched, mailbox, C)),
            ],
            [4, 1, 1, 1, 1],
            [232, 40, 40, 40, 40],
        )
