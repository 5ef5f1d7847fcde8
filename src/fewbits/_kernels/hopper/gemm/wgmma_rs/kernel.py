"""`wgmma_rs`, the GEMM for W4A16, W8A16 and W4A8, dense or grouped. docs/internals/hopper-kernels.md draws its warps.

It has the producers and the pipeline of `wgmma_ss`. Two or three consumer warpgroups, numbered `WG`, share out the rows
of w in strips of 64. They decode those in registers, so w is wgmma's first operand (swap-AB), the only one that can
come from there. Both operands are read in their documented layouts.

TMA sees the groups of an operand as one matrix, and reads zeros past its edges, so any M, N and K work. What a tile
takes from the next group, or finds in rows that TMA did not load, reaches only results that are not stored.
"""

from fewbits._kernels.common.gemm.tile_coords import GroupSizes, TileOrder, WorkTile
from fewbits._kernels.common.tile_eval import KernelArgs, row_ptrs, strides_of
from fewbits._kernels.gluon import gl, jit, pipeline
from fewbits._kernels.gluon.inline_ptx import run_assembly
from fewbits._kernels.gluon.pipeline import PipelineState
from fewbits._kernels.hopper.gemm import producers
from fewbits._kernels.hopper.gemm import stages as smem
from fewbits._kernels.hopper.gemm.cluster_split_k import exchange_partials
from fewbits._kernels.hopper.gemm.config import WGMMA_M
from fewbits._kernels.hopper.gemm.epilogue import LONG, finish, put_tile, result_layout
from fewbits._kernels.hopper.gemm.staging import StagedArgs, await_store_warp, hand_over, staged_part
from fewbits._kernels.hopper.gemm.tile_scheduler import SchedulerParams, open_mailbox, scheduler_warp
from fewbits._kernels.hopper.gemm.wgmma_rs.parameters import scale_producer, source_of
from fewbits._kernels.hopper.gemm.wgmma_rs.stores import put_staged, store_warp
from fewbits._kernels.runtime.pdl import pdl_wait


@jit
def in_box(value, C: gl.constexpr):
    """A block of PTX gives tensors like the first that it takes."""
    ROWS: gl.constexpr = C.smem.box
    return gl.full((ROWS, 16 * gl.num_warps()), value, gl.int32, result_layout(ROWS, True, gl.num_warps()))


@jit
def run_mainloop(arguments, work, state, first, count, WG, C: gl.constexpr):
    inputs = in_box(smem.base(C), C), state.stage, state.phase, count, first, work.row_end - work.row, WG
    for i in gl.static_range(C.skewed_count):
        ptr, down, _along = source_of(arguments, work.group, gl.constexpr(C.skewed[i]))
        inputs += (ptr.to(gl.int64).to(gl.int32), down)
    if C.residuals is not None:
        down = 4 * strides_of(arguments, C.residuals).row
        inputs += (row_ptrs(arguments, work.group, work.row, C.residuals), down.to(gl.int32))
    return run_assembly(C.mainloop, inputs)


@jit
def put_box(sums, arguments, work, box, N, P: gl.constexpr, WG, C: gl.constexpr):
    """`sums` has one for each weight. Boxes go down the rows of x, strip after strip."""
    DOWN: gl.constexpr = C.tile_rows // C.smem.box
    row, column = work.row + box % DOWN * C.smem.box, work.column + box // DOWN * C.smem.warpgroups * WGMMA_M
    if C.smem.warpgroups == 3:
        column += WG * WGMMA_M
    if row < work.row_end:
        floats = ()
        for i in gl.static_range(C.weights):
            floats += (sums[i].to(gl.float32, bitcast=True),)
        own = WorkTile(work.group, row, work.row_end, column)
        if C.smem.staged:
            pitch = gl.to_tensor(C.smem.pitch)
            staging = staged_part(WG, C) - work.row * pitch
            staged = StagedArgs(arguments.pointers, arguments.strides, arguments.numbers, staging, pitch)
            finish(floats, staged, own, N, P, C, put_staged)
        else:
            finish(floats, arguments, own, N, P, C, put_tile)


@jit
def put_results(sums, arguments, work, N, phase, P: gl.constexpr, WG, C: gl.constexpr):
    BOXES: gl.constexpr = C.smem.boxes
    if C.smem.staged:
        await_store_warp(phase, WG, C)
    if BOXES == 1 or P.count < LONG:
        for i in gl.static_range(BOXES):
            put_box(sums[i::BOXES], arguments, work, i, N, P, WG, C)
    else:
        for box in range(BOXES):
            put_box(sums[::BOXES], arguments, work, box, N, P, WG, C)
            sums = sums[1:] + sums[-1:]
    if C.smem.staged:
        hand_over(work, WG, C)


@jit
def consume_split(arguments, sched, WG, C: gl.constexpr):
    """Split-K: a CTA's share of the one tile of its cluster, and then the sum and the epilogue of its own boxes."""
    state = PipelineState(gl.to_tensor(0), gl.to_tensor(0))
    smem.wait(smem.full(state, C), state.phase)
    work = smem.read_work(smem.header(state, C))
    first, last = producers.stage_range(work, sched, C)
    room = exchange_partials(run_mainloop(arguments, work, state, first, last - first, WG, C), WG, C)
    _, rank, size = pipeline.cluster_position()
    for box in range(rank, C.smem.boxes, size):
        totals = run_assembly(C.add_partials_ptx, (in_box(room + (box - rank) * C.part_bytes, C),))
        put_box(totals, arguments, work, box, sched.N, C.epilogue, WG, C)


@jit
def consume_tiles(arguments, sched, WG, C: gl.constexpr):
    groups, N, stages = sched.groups.num_groups, sched.N, sched.along_k.total
    phase = gl.to_tensor(0)  # of the staged stores
    state = PipelineState(phase, phase)
    smem.wait(smem.full(state, C), state.phase)
    work = smem.read_work(smem.header(state, C))
    while work.row < work.row_end:
        count = gl.where(work.group < groups, stages, 1) if C.rest is not None else stages
        if C.rest is not None and work.group == groups:
            smem.release(state, count, C)
            rest = WorkTile(groups - 1, work.row, work.row_end, work.column)
            put_results((in_box(0, C),) * C.mainloop.results, arguments, rest, N, phase, C.rest, WG, C)
        else:
            sums = run_mainloop(arguments, work, state, gl.to_tensor(0), count, WG, C)
            put_results(sums, arguments, work, N, phase, C.epilogue, WG, C)
        state, phase = smem.skip(state, count, C), phase ^ 1
        smem.wait(smem.full(state, C), state.phase)
        work = smem.read_work(smem.header(state, C))
    if C.smem.staged:
        await_store_warp(phase, WG, C)
        hand_over(work, WG, C)


@jit
def consumer(arguments, sched, PARTITION: gl.constexpr, C: gl.constexpr):
    pdl_wait(C.pdl)
    if PARTITION > 0:
        # This tells the assembler that a warp's lanes are together, so it keeps descriptors in uniform registers.
        pipeline.execute("bar.sync 12, 128;" if PARTITION == 1 else "bar.sync 13, 128;")
    WG = PARTITION + pipeline.own_warpgroup()
    if C.pingpong and C.smem.warpgroups - 1 == WG:
        pipeline.execute("bar.arrive 8, 256;")
    if C.splits:
        consume_split(arguments, sched, WG, C)
    else:
        consume_tiles(arguments, sched, WG, C)
    pipeline.end_warp()


@jit
def scheduler_or_idle_warp(sched, mailbox, C: gl.constexpr):
    if C.grouped:
        pdl_wait(C.pdl)
        scheduler_warp(sched, mailbox, C)
    pipeline.end_warp()


@jit(do_not_specialize=producers.UNSPECIALIZED)
def wgmma_rs_kernel(
    x, w, second_w, M, N, stages, split_stages, tiles, nbytes, policy, x_group, w_group, second_group, K,
    order, count, sizes, sizes_stride, scratch, pointers, strides, numbers, C: gl.constexpr,
):  # fmt: skip
    arguments = KernelArgs(pointers, strides, numbers)
    groups = GroupSizes(sizes if C.grouped else count, sizes_stride, count)
    sched = SchedulerParams(groups, M, N, producers.KStages(stages, split_stages), tiles, scratch, TileOrder(*order))
    source = producers.TmaParams(x_group, w_group, second_group, nbytes, policy)
    producers.start_pipeline(source, sched, C)
    mailbox = open_mailbox(1 + C.scale_warp) if C.grouped else ()
    if C.smem.warpgroups == 2:
        gl.warp_specialize(
            [
                (consumer, (arguments, sched, 0, C)),
                (producers.tma_producer, (source, sched, mailbox, C)),
                (scale_producer, (arguments, sched, K, mailbox, C)),
                (store_warp, (arguments, N, C)),
                (scheduler_or_idle_warp, (sched, mailbox, C)),
            ],
            [1, 1, 1, 1],
            [40, 40, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (consumer, (arguments, sched, 0, C)),
                (consumer, (arguments, sched, 1, C)),
                (consumer, (arguments, sched, 2, C)),
                (producers.tma_producer, (source, sched, mailbox, C)),
                (scale_producer, (arguments, sched, K, mailbox, C)),
                (store_warp, (arguments, N, C)),
                (scheduler_or_idle_warp, (sched, mailbox, C)),
            ],
            [4, 4, 1, 1, 1, 1],
            [160, 160, 40, 40, 40, 40],
        )
