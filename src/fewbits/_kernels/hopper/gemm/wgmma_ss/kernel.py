"""The kernel, dense or grouped.

Programs are persistent. Two warps fill a ring of shared-memory stages, and one or two warpgroups multiply, each 64
rows of x. wgmma takes 64 rows of its first operand, and 8 to 256 rows of its second. With few rows of x the
operands swap, so that the tensor cores do not work on padding.

TMA sees the groups of an operand as one matrix, and reads zeros past its edges, so any M, N and K work. What a tile
takes from the next group, or finds in rows that TMA did not load, reaches only results that are not stored.
"""

from fewbits._kernels.gluon import gl, jit
from fewbits._kernels.gluon.inline_ptx import run_assembly
from fewbits._kernels.gluon.pipeline import advance, end_warp, execute, pass_turn
from fewbits._kernels.hopper.gemm.config import SLAB
from fewbits._kernels.hopper.gemm.epilogue import finish, put_tile, result_layout
from fewbits._kernels.hopper.gemm.tile_scheduler import find_jobs, open_mailbox
from fewbits._kernels.hopper.gemm.wgmma_ss.barriers import arrive, empty, full, notes, own_memory, read_job, skip, wait
from fewbits._kernels.hopper.gemm.wgmma_ss.cluster_split_k import cluster_place, leave_cluster, meet_cluster
from fewbits._kernels.hopper.gemm.wgmma_ss.scale_producer import load_scales, prefetch_first_scales
from fewbits._kernels.hopper.gemm.wgmma_ss.store_warp import (
    await_writer,
    hand_over,
    put_staged,
    staged_rows,
    write_tiles,
)
from fewbits._kernels.hopper.gemm.wgmma_ss.tma_producer import load_first_stage, load_tiles, stages_of
from fewbits._kernels.runtime.pdl import pdl_wait

WARP = gl.constexpr("{ .reg .b32 t; mov.u32 t, %tid.x; shr.u32 t, t, 5; shfl.sync.idx.b32 $0, t, 0, 31, -1; }")


@jit
def in_box(value, C: gl.constexpr):
    """A block of PTX gives tensors like the first that it takes."""
    ROWS: gl.constexpr = min(C.tile_rows, SLAB)
    BOX: gl.constexpr = C.g.box
    return gl.full((ROWS, BOX), value, gl.int32, result_layout(ROWS if C.g.swapped else BOX, C.g.swapped))


@jit
def as_floats(sums, C: gl.constexpr):
    floats = ()
    for i in gl.static_range(len(sums)):
        floats += (sums[i].to(gl.float32, bitcast=not C.integers),)
    return floats


@jit
def sums_of(job, place, count, GROUP: gl.constexpr, C: gl.constexpr):
    inputs = (in_box(own_memory(C), C), place[0], place[1], count)
    if GROUP == 1:
        sums = run_assembly(C.second_loop, inputs)
    elif C.lone_loop is None:
        sums = run_assembly(C.first_loop, inputs)
    elif job[1] + SLAB >= job[2]:
        sums = run_assembly(C.lone_loop, inputs)
    else:
        sums = run_assembly(C.first_loop, inputs)
    return sums


@jit
def pass_over(place, count, C: gl.constexpr):
    """What a warpgroup with nothing to multiply still owes the others."""
    for _ in range(count):
        wait(full(place, C), place[1])
        arrive(empty(place, C))
        place = advance(place, C)


@jit
def put_results(sums, arguments, job, N, phase, P: gl.constexpr, GROUP: gl.constexpr, C: gl.constexpr):
    if C.g.staged:
        await_writer(phase, GROUP, C)
        staging = (staged_rows(GROUP, C) - 2 * job[3], gl.to_tensor(C.g.pitch))
        finish(as_floats(sums, C), arguments + staging, job, N, P, C, put_staged)
        hand_over(job, GROUP, C)
    else:
        finish(as_floats(sums, C), arguments, job, N, P, C, put_tile)
    return phase ^ 1


@jit
def multiply_part(arguments, work, GROUP: gl.constexpr, C: gl.constexpr):
    """A program's share of the one tile of its cluster."""
    place, memory = (gl.to_tensor(0), gl.to_tensor(0)), own_memory(C)
    wait(full(place, C), place[1])
    job = read_job(notes(place, C))
    first, last = stages_of(job, work, C)
    sums = sums_of(job, place, last - first, GROUP, C)
    meet_cluster(C)
    leave_cluster(C, C.g.warpgroups)
    room, joined = memory + GROUP * (C.g.staging // C.g.warpgroups), memory + C.g.joined + 8 * GROUP
    run_assembly(C.sending, sums + (room, joined))  # noqa: RUF005
    wait(joined, place[1])
    _, rank, size = cluster_place()
    for box in range(rank, gl.minimum(gl.cdiv(work[1][1] - job[3], C.g.box), C.g.boxes), size):
        totals = run_assembly(C.adding, (in_box(room + (box - rank) * C.part_bytes, C),))
        own = (job[0], job[1] + GROUP * SLAB, job[2], job[3] + box * C.g.box)
        finish(as_floats(totals, C), arguments, own, work[1][1], C.epilogue, C, put_tile)


@jit
def multiply_tiles(arguments, work, GROUP: gl.constexpr, C: gl.constexpr):
    groups, N, stages = work[0][2], work[1][1], work[2]
    phase = gl.to_tensor(0)
    place = (phase, phase)
    wait(full(place, C), place[1])
    job = read_job(notes(place, C))
    while job[1] < job[2]:
        group, row, end, column = job
        row += GROUP * SLAB
        count = gl.where(group < groups, stages, 1) if C.rest is not None else stages
        if C.grouped and GROUP == 1 and row >= end:
            pass_over(place, count, C)
        elif C.rest is not None and group == groups:
            pass_over(place, count, C)
            zeros = (in_box(0, C),) * C.first_loop.results
            phase = put_results(zeros, arguments, (groups - 1, row, end, column), N, phase, C.rest, GROUP, C)
        else:
            sums = sums_of(job, place, count, GROUP, C)
            phase = put_results(sums, arguments, (group, row, end, column), N, phase, C.epilogue, GROUP, C)
        place = skip(place, count, C)
        wait(full(place, C), place[1])
        job = read_job(notes(place, C))
    if C.g.staged:
        await_writer(phase, GROUP, C)
        hand_over(job, GROUP, C)


@jit
def multiply(arguments, work, GROUP: gl.constexpr, C: gl.constexpr):
    pdl_wait(C.pdl)
    if C.pingpong and GROUP == 1:
        pass_turn(GROUP)
    elif GROUP == 1:
        # This tells the assembler that a warp's lanes are together, so it keeps descriptors in uniform registers.
        execute("bar.sync 10, 128;")
    if C.splits:
        multiply_part(arguments, work, GROUP, C)
    else:
        multiply_tiles(arguments, work, GROUP, C)
    end_warp()


@jit
def write_or_schedule(arguments, work, mailbox, C: gl.constexpr):
    """A grouped product is never staged."""
    if C.grouped:
        pdl_wait(C.pdl)
        find_jobs(work, mailbox, C)
        end_warp()
    else:
        write_tiles(arguments, work[1][1], 1, C)


# The sizes must never cause a compilation.
SIZES = "x_group w_group second_group nbytes sizes_stride count M N steps stages share tiles"


@jit(do_not_specialize=[*SIZES.split(), "policy"])
def stored_gemm(
    x, w, second_w, M, N, stages, share, tiles, nbytes, policy, x_group, w_group, second_group, steps,
    order, count, sizes, sizes_stride, scratch, pointers, strides, numbers, C: gl.constexpr,
):  # fmt: skip
    arguments = (pointers, strides, numbers)
    work = ((sizes if C.grouped else count, sizes_stride, count), (M, N), stages, share, tiles, scratch, order)
    source = ((x_group, w_group, second_group), nbytes, policy)
    warp = gl.inline_asm_elementwise(WARP, "=r", [], gl.int32, False, 1)
    if warp == 0:
        run_assembly(C.prefetching, ())
    run_assembly(C.initialising, (own_memory(C), warp))
    if C.early and warp == 0:
        load_first_stage(source, work, C)
    if C.early and C.scale_warp and C.g.warpgroups == 2 and warp == 1:
        prefetch_first_scales(arguments, work, steps, C)
    mailbox = open_mailbox(1 + C.scale_warp) if C.grouped else ()
    # Idle helpers make up a whole warpgroup, since a warp that Triton adds would never exit, and hold up its cluster.
    if C.g.warpgroups == 1:
        gl.warp_specialize(
            [
                (multiply, (arguments, work, 0, C)),
                (load_tiles, (source, work, mailbox, C)),
                (load_scales, (arguments, work, steps, mailbox, C)),
                (write_tiles, (arguments, N, 0, C)),
                (write_or_schedule, (arguments, work, mailbox, C)),
            ],
            [1, 1, 1, 1],
            [40, 40, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (multiply, (arguments, work, 0, C)),
                (multiply, (arguments, work, 1, C)),
                (load_tiles, (source, work, mailbox, C)),
                (load_scales, (arguments, work, steps, mailbox, C)),
                (write_tiles, (arguments, N, 0, C)),
                (write_or_schedule, (arguments, work, mailbox, C)),
            ],
            [4, 1, 1, 1, 1],
            [232, 40, 40, 40, 40],
        )
