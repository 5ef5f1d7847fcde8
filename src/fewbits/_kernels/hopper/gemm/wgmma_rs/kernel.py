"""The kernel, dense or grouped.

Programs are persistent. One warp fills a ring of shared-memory stages with tiles by TMA, and another brings the
weights' scales and zero points to L2. One or two warpgroups multiply, each its own 64 rows of w, which is wgmma's first
operand because only that can come from registers.

TMA sees the groups of an operand as one matrix, and reads zeros past its edges, so any M, N and K work. What a tile
takes from the next group reaches only results that are not stored.
"""

from fewbits._kernels.common.gemm.arguments import UNSPECIALIZED
from fewbits._kernels.common.gemm.split_k import join_parts, tile_counter
from fewbits._kernels.common.gemm.tile_coords import split_steps
from fewbits._kernels.gluon import fence_async_shared, gl, jit, mbarrier, tma_load
from fewbits._kernels.gluon.pipeline import advance, barriers, pass_turn
from fewbits._kernels.hopper.gemm.config import SLAB, SPAN
from fewbits._kernels.hopper.gemm.epilogue import finish, put_tile, result_layout
from fewbits._kernels.hopper.gemm.tile_scheduler import dense_job, draw_ticket, drawn_job, open_mailbox, receive_job
from fewbits._kernels.hopper.gemm.wgmma_rs.mainloop import decoded, prefetch_parameters, zero_accumulators
from fewbits._kernels.runtime.pdl import pdl_wait


@jit
def own_item(turn):
    """In a dense product. Its low bits number its split."""
    return gl.program_id(0) + turn * gl.num_programs(0)


@jit
def own_job(turn, work, mailbox, C: gl.constexpr):
    if C.grouped:
        return receive_job(turn, mailbox)
    else:
        return dense_job(own_item(turn) >> work[3], own_item(turn) < work[4], work[1][0], work[6], C)


@jit
def steps_of(turn, job, work, C: gl.constexpr):
    """The range of a job's steps, which is empty if it has no product."""
    steps = gl.cdiv(work[2], C.step)
    first, last = (0, steps) if C.grouped else split_steps(own_item(turn), work[3], steps)
    return first, gl.where((job[1] < job[2]) & (job[0] < work[0][2]), last, first)


@jit
def load_tiles(descriptors, group_rows, ring, work, mailbox, C: gl.constexpr):
    x_tiles, w_tiles, full, empty = ring
    turn = gl.to_tensor(0)
    place, cursor, ticket, live = (turn, turn + 1), (turn, turn, turn), turn, turn == 0
    pdl_wait(C.pdl)
    while live:
        if C.grouped:
            job, cursor = drawn_job(turn, ticket, cursor, work, mailbox, C)
        else:
            job = own_job(turn, work, mailbox, C)
        group, row, end, column = job
        first, last = steps_of(turn, job, work, C)
        for step in range(first, last):
            mbarrier.wait(empty.index(place[0]), place[1])
            done = full.index(place[0])
            mbarrier.expect(done, C.stage_bytes)
            for i in gl.static_range(C.weights):
                corner = [group * group_rows[1 + i] + column, step * C.row_bytes]
                tma_load(descriptors[1 + i], corner, done, w_tiles.index(place[0] * C.weights + i))
            for i in gl.static_range(C.spans):
                corner = [group * group_rows[0] + row, step * C.step + i * SPAN]
                tma_load(descriptors[0], corner, done, x_tiles.index(place[0] * C.spans + i))
            place = advance(place, C)
        if C.grouped:
            ticket = draw_ticket(turn, job, work)
        live, turn = row < end, turn + 1


@jit
def prefetch(arguments, ring, work, mailbox, C: gl.constexpr):
    if C.scale_warp:
        turn = gl.to_tensor(0)
        place, live = (turn, turn + 1), turn == 0
        pdl_wait(C.pdl)
        while live:
            job = own_job(turn, work, mailbox, C)
            first, last = steps_of(turn, job, work, C)
            for step in range(first, last):
                mbarrier.wait(ring[3].index(place[0]), place[1])
                prefetch_parameters(arguments, job[0], job[3], (work[1][1], work[2]), step, step == first, C)
                mbarrier.arrive(ring[2].index(place[0]))
                place = advance(place, C)
            live, turn = job[1] < job[2], turn + 1


@jit
def put_results(accumulators, arguments, job, N, P: gl.constexpr, C: gl.constexpr):
    results = ()
    for i in gl.static_range(C.weights):
        results += (gl.convert_layout(accumulators[i].T, result_layout(C.tile_rows, True), True),)
    finish(results, arguments, job, N, P, C, put_tile)


@jit
def split_tile(arguments, ring, steps, place, turn, job, work, GROUP: gl.constexpr, C: gl.constexpr):
    """A warpgroup's share of a tile whose K may be split among programs."""
    PART_SIZE: gl.constexpr = SLAB * C.tile_rows * C.weights
    split_bits, items, scratch = work[3:6]
    slab = (own_item(turn) >> split_bits) * C.warpgroups + GROUP
    counter = tile_counter(scratch, slab, items * C.warpgroups, split_bits, PART_SIZE)
    accumulators, place = decoded(arguments, ring, job, (work[1][1], work[2]), steps, place, GROUP, C)
    finished = split_bits == 0
    if not finished:
        # Parts are laid out as the registers are, so that each warp's accesses are contiguous.
        MMA: gl.constexpr = accumulators[0].type.layout
        i = gl.arange(0, SLAB, gl.SliceLayout(1, MMA))[:, None]
        j = gl.arange(0, C.tile_rows, gl.SliceLayout(0, MMA))[None, :]
        parts = gl.multiple_of(scratch + (slab << split_bits) * PART_SIZE + (j // 8 * 8 * SLAB + j % 8 + i * 8), [8, 8])
        finished, accumulators = join_parts(accumulators, parts, counter, own_item(turn), split_bits, PART_SIZE)
    if finished:
        put_results(accumulators, arguments, job, work[1][1], C.epilogue, C)
    return place


@jit
def multiply(arguments, ring, work, mailbox, GROUP: gl.constexpr, C: gl.constexpr):
    count, N = work[0][2], work[1][1]
    turn = gl.to_tensor(0)
    place, live = (turn, turn), turn == 0
    pdl_wait(C.pdl)
    if C.pingpong and GROUP == 1:
        pass_turn(GROUP)
    while live:
        group, row, end, column = own_job(turn, work, mailbox, C)
        job = (group, row, end, column + GROUP * SLAB)
        live, steps = row < end, steps_of(turn, job, work, C)
        if live:
            if not C.grouped:
                place = split_tile(arguments, ring, steps, place, turn, job, work, GROUP, C)
            elif C.rest is not None and group == count:
                put_results(zero_accumulators(C), arguments, (count - 1, row, end, job[3]), N, C.rest, C)
            else:
                accumulators, place = decoded(arguments, ring, job, (N, work[2]), steps, place, GROUP, C)
                put_results(accumulators, arguments, job, N, C.epilogue, C)
        turn += 1


@jit(do_not_specialize=[*UNSPECIALIZED, "N", "K", "items", "x_group", "w_group", "second_group"])
def decoded_gemm(
    x, w, second_w, x_group, w_group, second_group, pointers, strides, numbers, scratch, sizes, sizes_stride,
    count, M, N, K, items, split_bits, order, C: gl.constexpr,
):  # fmt: skip
    PREFETCHES: gl.constexpr = 1 if C.scale_warp else 0
    ring = (
        gl.allocate_shared_memory(x.dtype, [C.stages * C.spans, C.tile_rows, SPAN], x.layout),
        gl.allocate_shared_memory(w.dtype, [C.stages * C.weights, C.tile_columns, C.row_bytes], w.layout),
        barriers(C.stages, 1 + PREFETCHES),
        barriers(C.stages, C.warpgroups),
    )
    mailbox = open_mailbox(C.warpgroups + PREFETCHES) if C.grouped else ()
    fence_async_shared()  # TMA must see the barriers initialised

    arguments = (pointers, strides, numbers)
    work = ((sizes if C.grouped else count, sizes_stride, count), (M, N), K, split_bits, items, scratch, order)
    tiles = ((x, w, second_w if C.weights == 2 else w), (x_group, w_group, second_group))
    if C.warpgroups == 1:
        gl.warp_specialize(
            [
                (multiply, (arguments, ring, work, mailbox, 0, C)),
                (load_tiles, (tiles[0], tiles[1], ring, work, mailbox, C)),
                (prefetch, (arguments, ring, work, mailbox, C)),
            ],
            [1, 1],
            [40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (multiply, (arguments, ring, work, mailbox, 0, C)),
                (multiply, (arguments, ring, work, mailbox, 1, C)),
                (load_tiles, (tiles[0], tiles[1], ring, work, mailbox, C)),
                (prefetch, (arguments, ring, work, mailbox, C)),
            ],
            [4, 1, 1],
            [232, 40, 40],
        )
