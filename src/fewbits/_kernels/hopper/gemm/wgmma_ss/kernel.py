"""`wgmma_ss`, the GEMM for W8A8 and 16-bit floats, dense or grouped. docs/internals/hopper-kernels.md draws its warps.

CTAs are persistent. Two producer warps fill a pipeline of shared-memory stages, and one or two consumer warpgroups,
numbered `WG`, multiply 64 rows of x each. wgmma takes 64 rows of its first operand, and 8 to 256 rows of its second.
So few rows of x take the second (swap-AB), and the tensor cores do not work on padding.

TMA sees the groups of an operand as one matrix, and reads zeros past its edges, so any M, N and K work. What a tile
takes from the next group, or finds in rows that TMA did not load, reaches only results that are not stored.

Each consumer has its own copy of the code: sharing one, as `wgmma_rs` does, costs 1 to 6%.
"""

from functools import cache

from fewbits._kernels.common.gemm.tile_coords import GroupSizes, TileOrder, WorkTile
from fewbits._kernels.common.tile_eval import KernelArgs, row_ptrs, strides_of
from fewbits._kernels.gluon import gl, jit, pipeline
from fewbits._kernels.gluon.inline_ptx import Assembly, assembly, in_one_lane, operands, run_assembly, vector
from fewbits._kernels.gluon.pipeline import PipelineState
from fewbits._kernels.hopper.gemm import producers
from fewbits._kernels.hopper.gemm import stages as smem
from fewbits._kernels.hopper.gemm.cluster_split_k import exchange_partials
from fewbits._kernels.hopper.gemm.config import WGMMA_M
from fewbits._kernels.hopper.gemm.epilogue import finish, put_tile, result_layout
from fewbits._kernels.hopper.gemm.staging import (
    StagedArgs,
    await_store_warp,
    hand_back,
    hand_over,
    staged_part,
    take_over,
)
from fewbits._kernels.hopper.gemm.tile_scheduler import SchedulerParams, open_mailbox, scheduler_warp
from fewbits._kernels.hopper.gemm.wgmma_ss import scales
from fewbits._kernels.hopper.gemm.wgmma_ss.smem import SmemLayout
from fewbits._kernels.runtime.pdl import pdl_wait

# A store warp has TMA copy the staged rows out one by one, which needs no tensor map and can stop at any row.

BATCH = 16  # rows
_COPY = "cp.async.bulk.global.shared::cta.bulk_group"
# For 16 columns of a warpgroup's rows. Each lane names a row of one of stmatrix's four squares.
_STMATRIX = [
    ".reg .b32 t, row; mov.u32 t, %tid.x; and.b32 row, t, 96; shr.u32 row, row, 1;",
    "lop3.b32 row, t, 15, row, 0xEA; and.b32 t, t, 16; mad.lo.u32 t, row, pitch, t; add.u32 to, to, t;",
    f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [to], {vector(operands(8, 4))};",
]
_STAGE = gl.constexpr(assembly("to pitch", _STMATRIX, pack=8, tensors=1, narrow=True))
_SHOW_TO_TMA = gl.constexpr(assembly("", ["fence.proxy.async.shared::cta;"]))


@cache
def store_rows_ptx(layout: SmemLayout) -> Assembly:
    """A warpgroup's rows. It ends once they have been read."""
    lines = [".reg .pred p;"]
    for count in (BATCH, 1):
        lines += [f"ROWS{count}:", f"setp.lt.s32 p, rows, {count}; @p bra END{count};"]
        for i in range(count):
            lines.append(f"{_COPY} [to], [from+{i * layout.pitch}], nbytes; add.u64 to, to, stride;")
        lines.append(f"add.u32 from, from, {count * layout.pitch}; sub.s32 rows, rows, {count};")
        lines += [f"bra ROWS{count};", f"END{count}:"]
    lines.append("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;")
    return assembly("from to:64 stride:64 rows nbytes", in_one_lane(lines))


@jit
def put_staged(stored, arguments, coords, T: gl.constexpr):
    if T.wide:
        whole = gl.broadcast(gl.broadcast(stored, coords.rows)[0], coords.columns)[0]
        to = arguments.staging + 2 * coords.first_column + 2 * (coords.columns - coords.first_column & -16)
        run_assembly(_STAGE, (whole.to(gl.int16, bitcast=True), to, arguments.pitch))
    else:
        put_tile(stored, arguments, coords, T)


@jit
def store_warp(arguments, N, WG: gl.constexpr, C: gl.constexpr):
    if C.smem.staged:
        phase, stride = gl.to_tensor(0), 2 * strides_of(arguments, C.result).row
        pdl_wait(C.pdl)
        group, row, end, column = take_over(phase, WG, C)
        while row < end:
            corner = row_ptrs(arguments, group, row, C.result) + column
            rows, nbytes = gl.minimum(end - row, WGMMA_M), 2 * gl.minimum(N - column, C.tile_columns)
            run_assembly(C.store_rows_ptx, (staged_part(WG, C), corner, stride, rows, nbytes))
            hand_back(WG, C)
            phase ^= 1
            group, row, end, column = take_over(phase, WG, C)
    pipeline.end_warp()


# The consumers, and the kernel.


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
def run_mainloop(work, state, count, WG: gl.constexpr, C: gl.constexpr):
    inputs = (in_box(smem.base(C), C), state.stage, state.phase, count)
    if WG == 1:
        sums = run_assembly(C.second_mainloop, inputs)
    elif C.lone_mainloop is None:
        sums = run_assembly(C.first_mainloop, inputs)
    elif work.row + WGMMA_M >= work.row_end:
        sums = run_assembly(C.lone_mainloop, inputs)
    else:
        sums = run_assembly(C.first_mainloop, inputs)
    return sums


@jit
def put_results(sums, arguments, work, N, phase, P: gl.constexpr, WG: gl.constexpr, C: gl.constexpr):
    if C.smem.staged:
        await_store_warp(phase, WG, C)
        staging, pitch = staged_part(WG, C) - 2 * work.column, gl.to_tensor(C.smem.pitch)
        staged = StagedArgs(arguments.pointers, arguments.strides, arguments.numbers, staging, pitch)
        finish(as_floats(sums, C), staged, work, N, P, C, put_staged)
        run_assembly(_SHOW_TO_TMA, ())
        hand_over(work, WG, C)
    else:
        finish(as_floats(sums, C), arguments, work, N, P, C, put_tile)
    return phase ^ 1


@jit
def consume_split(arguments, sched, WG: gl.constexpr, C: gl.constexpr):
    """Split-K: a CTA's share of the one tile of its cluster, and then the sum and the epilogue of its own boxes."""
    state = PipelineState(gl.to_tensor(0), gl.to_tensor(0))
    smem.wait(smem.full(state, C), state.phase)
    work = smem.read_work(smem.header(state, C))
    first, last = producers.stage_range(work, sched, C)
    room = exchange_partials(run_mainloop(work, state, last - first, WG, C), WG, C)
    _, rank, size = pipeline.cluster_position()
    for box in range(rank, gl.minimum(gl.cdiv(sched.N - work.column, C.smem.box), C.smem.boxes), size):
        totals = run_assembly(C.add_partials_ptx, (in_box(room + (box - rank) * C.part_bytes, C),))
        own = WorkTile(work.group, work.row + WG * WGMMA_M, work.row_end, work.column + box * C.smem.box)
        finish(as_floats(totals, C), arguments, own, sched.N, C.epilogue, C, put_tile)


@jit
def consume_tiles(arguments, sched, WG: gl.constexpr, C: gl.constexpr):
    groups, N, stages = sched.groups.num_groups, sched.N, sched.along_k.total
    phase = gl.to_tensor(0)
    state = PipelineState(phase, phase)
    smem.wait(smem.full(state, C), state.phase)
    work = smem.read_work(smem.header(state, C))
    while work.row < work.row_end:
        group, row, end, column = work
        row += WG * WGMMA_M
        count = gl.where(group < groups, stages, 1) if C.rest is not None else stages
        if C.grouped and WG == 1 and row >= end:
            smem.release(state, count, C)
        elif C.rest is not None and group == groups:
            smem.release(state, count, C)
            zeros = (in_box(0, C),) * C.first_mainloop.results
            phase = put_results(zeros, arguments, WorkTile(groups - 1, row, end, column), N, phase, C.rest, WG, C)
        else:
            sums = run_mainloop(work, state, count, WG, C)
            phase = put_results(sums, arguments, WorkTile(group, row, end, column), N, phase, C.epilogue, WG, C)
        state = smem.skip(state, count, C)
        smem.wait(smem.full(state, C), state.phase)
        work = smem.read_work(smem.header(state, C))
    if C.smem.staged:
        await_store_warp(phase, WG, C)
        hand_over(work, WG, C)


@jit
def consumer(arguments, sched, WG: gl.constexpr, C: gl.constexpr):
    pdl_wait(C.pdl)
    if C.pingpong and WG == 1:
        pipeline.pingpong_pass(WG)
    elif WG == 1:
        # This tells the assembler that a warp's lanes are together, so it keeps descriptors in uniform registers.
        pipeline.execute("bar.sync 10, 128;")
    if C.splits:
        consume_split(arguments, sched, WG, C)
    else:
        consume_tiles(arguments, sched, WG, C)
    pipeline.end_warp()


@jit
def store_or_scheduler_warp(arguments, sched, mailbox, C: gl.constexpr):
    """A grouped GEMM gains nothing by staged stores, so it has a warp to spare."""
    if C.grouped:
        pdl_wait(C.pdl)
        scheduler_warp(sched, mailbox, C)
        pipeline.end_warp()
    else:
        store_warp(arguments, sched.N, 1, C)


@jit(do_not_specialize=producers.UNSPECIALIZED)
def wgmma_ss_kernel(
    x, w, second_w, M, N, stages, split_stages, tiles, nbytes, policy, x_group, w_group, second_group, K,
    order, count, sizes, sizes_stride, scratch, pointers, strides, numbers, C: gl.constexpr,
):  # fmt: skip
    arguments = KernelArgs(pointers, strides, numbers)
    groups = GroupSizes(sizes if C.grouped else count, sizes_stride, count)
    sched = SchedulerParams(groups, M, N, producers.KStages(stages, split_stages), tiles, scratch, TileOrder(*order))
    source = producers.TmaParams(x_group, w_group, second_group, nbytes, policy)
    warp = producers.start_pipeline(source, sched, C)
    if C.early and C.scale_warp and C.smem.warpgroups == 2 and warp == 1:
        scales.prefetch_first_scales(arguments, sched, K, C)
    mailbox = open_mailbox(1 + C.scale_warp) if C.grouped else ()
    # Idle warps make up a whole warpgroup, since a warp that Triton adds would never exit, and hold up its cluster.
    if C.smem.warpgroups == 1:
        gl.warp_specialize(
            [
                (consumer, (arguments, sched, 0, C)),
                (producers.tma_producer, (source, sched, mailbox, C)),
                (scales.scale_producer, (arguments, sched, K, mailbox, C)),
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
                (producers.tma_producer, (source, sched, mailbox, C)),
                (scales.scale_producer, (arguments, sched, K, mailbox, C)),
                (store_warp, (arguments, N, 0, C)),
                (store_or_scheduler_warp, (arguments, sched, mailbox, C)),
            ],
            [4, 1, 1, 1, 1],
            [232, 40, 40, 40, 40],
        )
