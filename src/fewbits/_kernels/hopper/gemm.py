"""The product, dense or grouped, on sm90.

Programs are persistent. One warp fills a ring of shared-memory stages with operand tiles by TMA, and another
adds their scales by cp.async, which takes any strides. One or two warpgroups multiply, each its own 64 rows of x
by one or two boxes of w. In FP8 each step along K is a fresh wgmma whose result is scaled into an fp32 accumulator,
because the instruction's own accumulator is narrower than that.

wgmma takes 64 rows of its first operand, and 8 to 256 rows of its second. With few rows of x the operands swap, so
that the tensor cores do not work on padding. They also swap where w is decoded, since only the first operand can
come from registers.

TMA sees the groups of an operand as one matrix, and reads zeros past its edges, so any M, N and K work. What a tile
takes from the next group reaches only results that are not stored.
"""

from fewbits._kernels.hopper.config import SLAB
from fewbits._kernels.hopper.decoded import decoded, prefetch_parameters
from fewbits._kernels.hopper.epilogue import finish
from fewbits._kernels.hopper.gluon import (
    arrive_when_loaded,
    async_load,
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    tma_load,
)
from fewbits._kernels.hopper.jobs import FIELDS, dense_item, draw_job, ready_counter, receive_job
from fewbits._kernels.hopper.loops import alone, by_turns, direct, overlapped
from fewbits._kernels.hopper.ring import advance, barriers, idle, pass_turn, zero_accumulators
from fewbits._kernels.shared.gemm import UNSPECIALIZED
from fewbits._kernels.shared.pdl import await_producer
from fewbits._kernels.shared.routines import column_offsets, row_places
from fewbits._kernels.shared.split_k import join_parts, tile_counter
from fewbits._kernels.shared.tiles import split_steps


@jit
def steps_of(turn, job, work, C: gl.constexpr):
    """The range of a job's steps, which is empty if it has no product."""
    steps = gl.cdiv(work[2], C.step)
    first, last = (0, steps) if C.grouped else split_steps(dense_item(turn), work[3], steps)
    return first, gl.where((job[1] < job[2]) & (job[0] < work[0][2]), last, first)


@jit
def load_tiles(descriptors, group_rows, ring, work, mailbox, C: gl.constexpr):
    x, w, second_w = descriptors
    x_tiles, w_tiles, _, _, full, empty = ring
    turn = gl.to_tensor(0)
    place, cursor, live = (turn, turn + 1), (turn, turn, turn), turn == 0
    await_producer(C.pdl)
    while live:
        job, cursor = draw_job(turn, cursor, work, mailbox, C)
        group, row, end, column = job
        first, last = steps_of(turn, job, work, C)
        x_row, w_row = group * group_rows[0] + row, group * group_rows[1] + column
        second_row = group * group_rows[2] + column + (0 if C.pair else C.w.rows)
        two_x = ((row + C.x.rows < end) | C.swapped) & (C.x.boxes == 2)
        two_w = (column + C.tile_columns - C.w.rows < work[1][1]) & (C.w.boxes == 2)
        for step in range(first, last):
            stage, k, x_k = place[0], step * C.w.step, step * C.step
            mbarrier.wait(empty.index(stage), place[1])
            done = full.index(stage)
            expect_boxes(done, two_x, two_w, C)
            tma_load(w, [w_row, k], done, w_tiles.index(stage * C.w.boxes))
            if C.w.boxes == 2:
                tma_load(second_w if C.pair else w, [second_row, k], done, w_tiles.index(2 * stage + 1), two_w)
            tma_load(x, [x_row, x_k], done, x_tiles.index(stage * C.x.boxes))
            if C.x.boxes == 2:
                second_x = [x_row, x_k + C.x.step] if C.swapped else [x_row + C.x.rows, x_k]
                tma_load(x, second_x, done, x_tiles.index(2 * stage + 1), two_x)
            place = advance(place, C)
        live, turn = row < end, turn + 1


@jit
def expect_boxes(barrier, two_x, two_w, C: gl.constexpr):
    """A box that lies wholly past the end is not loaded. The count of bytes must be a constant."""
    for x in gl.static_range(C.x.boxes):
        for w in gl.static_range(C.w.boxes):
            these = (two_x == (x == 1)) & (two_w == (w == 1))
            mbarrier.expect(barrier, (x + 1) * C.x.nbytes + (w + 1) * C.w.nbytes, these)


@jit
def first_scales(arguments, group, row, end, BOX: gl.constexpr, SHIFT: gl.constexpr, SIDE: gl.constexpr):
    """Where a box's scales start. Rows past the end borrow the last row's, and are never stored."""
    if SIDE.scales == 0:
        return row
    else:
        rows = gl.minimum(row + SHIFT + gl.arange(0, SIDE.scales, gl.BlockedLayout([1], [32], [1], [0])), end - 1)
        return row_places(arguments, group, rows, SIDE.second_scale if BOX else SIDE.scale) + rows * 0


@jit
def stage_scales(staged, stage, arguments, places, k, SIDE: gl.constexpr):
    if SIDE.scales > 0:
        block = k // SIDE.scale.column_block
        async_load(staged.index(stage * SIDE.boxes), places[0] + column_offsets(arguments, block, SIDE.scale))
        if SIDE.boxes == 2:
            async_load(staged.index(2 * stage + 1), places[1] + column_offsets(arguments, block, SIDE.second_scale))


@jit
def load_scales(arguments, ring, work, mailbox, C: gl.constexpr):
    if C.scale_warp:
        _, _, x_staged, w_staged, full, empty = ring
        turn = gl.to_tensor(0)
        place, live = (turn, turn + 1), turn == 0
        await_producer(C.pdl)
        while live:
            job = receive_job(turn, work, mailbox, C)
            group, row, end, column = job
            first, last = steps_of(turn, job, work, C)
            x, w = (), ()
            for box in gl.static_range(2):
                x += (first_scales(arguments, group, row, end, box, box * C.x.rows, C.x),)
                w += (first_scales(arguments, group, column, work[1][1], box, box * (C.tile_columns - C.w.rows), C.w),)
            for step in range(first, last):
                mbarrier.wait(empty.index(place[0]), place[1])
                stage_scales(x_staged, place[0], arguments, x, step * C.step, C.x)
                stage_scales(w_staged, place[0], arguments, w, step * C.step, C.w)
                if C.decoding is not None:
                    prefetch_parameters(arguments, group, column, (work[1][1], work[2]), step, step == first, C)
                arrive_when_loaded(full.index(place[0]), increment_count=False)
                place = advance(place, C)
            live, turn = row < end, turn + 1


@jit
def main_loop(arguments, ring, steps, place, job, work, GROUP: gl.constexpr, C: gl.constexpr):
    first, last = steps
    if C.loop == "decoded":
        accumulators, place = decoded(arguments, ring, job, (work[1][1], work[2]), first, last, place, GROUP, C)
    elif C.loop == "direct":
        accumulators, place = direct(ring, last - first, place, GROUP, C)
    elif C.loop == "overlapped":
        accumulators, place = overlapped(ring, last - first, place, GROUP, C)
    elif GROUP == 0 and job[1] + SLAB >= job[2]:
        accumulators, place = alone(ring, last - first, place, C)
    else:
        accumulators, place = by_turns(ring, last - first, place, GROUP, C)
    return accumulators, place


@jit
def split_tile(arguments, ring, steps, place, turn, job, work, GROUP: gl.constexpr, C: gl.constexpr):
    """A warpgroup's share of a tile whose K may be split among programs."""
    COLUMNS: gl.constexpr = C.x.rows if C.swapped else C.w.rows
    PART_SIZE: gl.constexpr = SLAB * COLUMNS * C.w.boxes
    split_bits, items, scratch = work[3:]
    slab = (dense_item(turn) >> split_bits) * C.warpgroups + GROUP
    counter = tile_counter(scratch, slab, items * C.warpgroups, split_bits, PART_SIZE)
    accumulators, place = main_loop(arguments, ring, steps, place, job, work, GROUP, C)
    finished = split_bits == 0
    if not finished:
        # Parts are laid out as the registers are, so that each warp's accesses are contiguous.
        MMA: gl.constexpr = accumulators[0].type.layout
        i = gl.arange(0, SLAB, gl.SliceLayout(1, MMA))[:, None]
        j = gl.arange(0, COLUMNS, gl.SliceLayout(0, MMA))[None, :]
        parts = gl.multiple_of(scratch + (slab << split_bits) * PART_SIZE + (j // 8 * 8 * SLAB + j % 8 + i * 8), [8, 8])
        finished, accumulators = join_parts(accumulators, parts, counter, dense_item(turn), split_bits, PART_SIZE)
    if finished:
        finish(accumulators, arguments, job, work[1][1], C.epilogue, C)
    return place


@jit
def multiply(arguments, ring, work, mailbox, GROUP: gl.constexpr, C: gl.constexpr):
    count, N = work[0][2], work[1][1]
    turn = gl.to_tensor(0)
    place, live = (turn, turn), turn == 0
    await_producer(C.pdl)
    if C.takes_turns and GROUP == 1:
        pass_turn(GROUP)
    while live:
        job = receive_job(turn, work, mailbox, C)
        steps = steps_of(turn, job, work, C)
        group, row, end, column = job
        live = row < end
        row, column = (row, column + GROUP * SLAB) if C.swapped else (row + GROUP * SLAB, column)
        if row >= end:
            if GROUP == 1:
                place = idle(ring, steps[1] - steps[0], place, C)
        elif C.rest is not None and group == count:
            finish(zero_accumulators(C), arguments, (count - 1, row, end, column), N, C.rest, C)
        elif C.may_split:
            place = split_tile(arguments, ring, steps, place, turn, (group, row, end, column), work, GROUP, C)
        else:
            accumulators, place = main_loop(arguments, ring, steps, place, (group, row, end, column), work, GROUP, C)
            finish(accumulators, arguments, (group, row, end, column), N, C.epilogue, C)
        turn += 1


@jit(do_not_specialize=[*UNSPECIALIZED, "N", "K", "items", "x_group", "w_group", "second_group"])
def gemm_kernel(
    x, w, second_w, x_group, w_group, second_group, pointers, strides, numbers, scratch, sizes, sizes_stride,
    count, M, N, K, items, split_bits, C: gl.constexpr,
):  # fmt: skip
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    SCALED: gl.constexpr = 1 if C.scale_warp else 0
    ring = (
        gl.allocate_shared_memory(x.dtype, [C.stages * C.x.boxes, C.x.rows, C.x.step], x.layout),
        gl.allocate_shared_memory(w.dtype, [C.stages * C.w.boxes, C.w.rows, C.w.step], w.layout),
        gl.allocate_shared_memory(gl.float32, [C.stages * C.x.boxes, max(C.x.scales, 1)], FLAT),
        gl.allocate_shared_memory(gl.float32, [C.stages * C.w.boxes, max(C.w.scales, 1)], FLAT),
        barriers(C.stages, 1 + 32 * SCALED),  # the TMA thread, and every lane that loads scales
        barriers(C.stages, C.warpgroups),
    )
    if C.grouped:
        letter = gl.allocate_shared_memory(gl.int32, [FIELDS], FLAT)
        mailbox = (letter, barriers(1, 1).index(0), barriers(1, C.warpgroups + SCALED + 1).index(0))
    else:
        mailbox = ()
    fence_async_shared()  # TMA must see the barriers initialised

    arguments = (pointers, strides, numbers)
    work = ((sizes if C.grouped else count, sizes_stride, count), (M, N), K, split_bits, items, scratch)
    tiles = ((x, w, second_w if C.pair else w), (x_group, w_group, second_group))
    if C.warpgroups == 1:
        gl.warp_specialize(
            [
                (multiply, (arguments, ring, work, mailbox, 0, C)),
                (load_tiles, (tiles[0], tiles[1], ring, work, mailbox, C)),
                (load_scales, (arguments, ring, work, mailbox, C)),
                (ready_counter, (work, mailbox, C)),
            ],
            [1, 1, 1],
            [40, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (multiply, (arguments, ring, work, mailbox, 0, C)),
                (multiply, (arguments, ring, work, mailbox, 1, C)),
                (load_tiles, (tiles[0], tiles[1], ring, work, mailbox, C)),
                (load_scales, (arguments, ring, work, mailbox, C)),
                (ready_counter, (work, mailbox, C)),
            ],
            [4, 1, 1, 1],
            [232, 40, 40, 40],
        )
