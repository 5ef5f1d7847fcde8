"""`wgmma_rs`, the GEMM for W4A16 and W8A16, dense or grouped. docs/internals/hopper-kernels.md draws its warps.

CTAs are persistent. A producer warp fills a pipeline of shared-memory stages by TMA, and another warp brings the
weights' scales and zero points to L2. One or two consumer warpgroups, numbered `WG`, each dequantize and multiply 64
rows of w, which is wgmma's first operand (swap-AB) because only that can come from registers.

wgmma gives each of four threads two of every eight elements along K. Gathering those would cost more than dequantizing
them. So a thread takes a quarter of a span as it lies, and `permute_activations_kernel` puts x in the matching order.
Scales and zero points come straight from global memory, a step ahead, so they may have any strides.

TMA sees the groups of an operand as one matrix, and reads zeros past its edges, so any M, N and K work. What a tile
takes from the next group reaches only results that are not stored.
"""

from collections import namedtuple

import triton
import triton.language as tl

from fewbits._kernels import gluon
from fewbits._kernels.common.codecs import narrow, scale_value
from fewbits._kernels.common.evaluator import fma_in_place
from fewbits._kernels.common.gemm.arguments import UNSPECIALIZED
from fewbits._kernels.common.gemm.split_k import join_splits, tile_counter
from fewbits._kernels.common.gemm.tile_coords import GroupCursor, GroupSizes, TileOrder, WorkTile, split_steps
from fewbits._kernels.common.tile_eval import KernelArgs, TileCoords, column_offsets, operand_values, row_ptrs
from fewbits._kernels.gluon import constexpr_function, gl, jit, mbarrier, warpgroup_mma, warpgroup_mma_wait
from fewbits._kernels.gluon.inline_ptx import prefetch_to_l2
from fewbits._kernels.gluon.pipeline import PipelineState, advance, barriers, pingpong_pass, pingpong_wait
from fewbits._kernels.hopper.gemm import tile_scheduler
from fewbits._kernels.hopper.gemm.config import SPAN, WGMMA_M
from fewbits._kernels.hopper.gemm.dequant import LIFT, dequantize_words
from fewbits._kernels.hopper.gemm.epilogue import finish, put_tile, result_layout
from fewbits._kernels.hopper.gemm.tile_scheduler import SchedulerParams
from fewbits._kernels.runtime.pdl import pdl_wait

RsPipeline = namedtuple("RsPipeline", "x_tiles w_tiles full empty")
KSplit = namedtuple("KSplit", "K split_bits")  # the second is log2 of the CTAs that share K
ROWS, COLUMNS = tl.constexpr(8), tl.constexpr(512)  # the tile of `permute_activations_kernel`


@constexpr_function
def words_layout(words: int):
    """For the words of one span: the rows are those of wgmma's operand, and a thread has a quarter of each."""
    quarter = words // 4
    registers = [[0, 1 << bit] for bit in range(quarter.bit_length() - 1)] + [[8, 0]]
    lanes = [[0, quarter], [0, 2 * quarter], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, words])


@jit
def in_pieces(words, D: gl.constexpr):
    return words.reshape(WGMMA_M, D.pieces, words.shape[1] // D.pieces)


@jit
def parameter_ptrs(arguments, where, k, T: gl.constexpr):
    """Rows and blocks past the end borrow the last one's parameters."""
    group, rows, K = where
    ptrs = row_ptrs(arguments, group, rows, T) + rows * 0
    if T.column_block > 0:
        ptrs += column_offsets(arguments, gl.minimum(gl.cast(k, gl.uint32), K - 1) // T.column_block, T)
    return ptrs


@jit
def load_parameter(arguments, where, k, T: gl.constexpr):
    if T is None:
        return gl.to_tensor(0)
    else:
        return gl.load(parameter_ptrs(arguments, where, k, T))


@jit
def prefetch_parameter(arguments, where, step, fresh, T: gl.constexpr, C: gl.constexpr):
    if T is not None:
        for span in gl.static_range(C.spans):
            k = step * C.step + span * SPAN
            ptrs, earlier = parameter_ptrs(arguments, where, k, T), parameter_ptrs(arguments, where, k - SPAN, T)
            wanted = fresh | (ptrs.to(gl.int64) >> 5 != earlier.to(gl.int64) >> 5)
            prefetch_to_l2(ptrs, wanted)


@jit
def prefetch_parameters(arguments, work, sched, step, fresh, C: gl.constexpr):
    """A warp brings each new sector of these to L2, as the weights are loaded."""
    rows = work.column + gl.arange(0, C.tile_columns, gl.BlockedLayout([1], [32], [1], [0]))
    where = (work.group, gl.minimum(rows, sched.N - 1), sched.along_k.K)
    for box in gl.static_range(C.weights):
        prefetch_parameter(arguments, where, step, fresh, C.dequant.weights[box].scale, C)
        prefetch_parameter(arguments, where, step, fresh, C.dequant.weights[box].zero_point, C)


@jit
def load_parameters(arguments, work, sched, step, MMA: gl.constexpr, C: gl.constexpr):
    """A step's scale and zero point for each span and weight."""
    D: gl.constexpr = C.dequant
    WORDS: gl.constexpr = SPAN * D.bits // 32
    PIECES: gl.constexpr = in_pieces(gl.zeros((WGMMA_M, WORDS), gl.uint32, words_layout(WORDS)), D).type.layout
    group, column, N, K = work.group, work.column, sched.N, sched.along_k.K
    rows = gl.arange(0, WGMMA_M, gl.SliceLayout(1, gl.SliceLayout(2, PIECES)))[:, None][:, :, None]
    piece = gl.arange(0, D.pieces, gl.SliceLayout(0, gl.SliceLayout(2, PIECES)))[None, :][:, :, None]
    by_piece = (group, gl.minimum(column + rows, N - 1), K)
    by_row = (group, gl.minimum(column + gl.arange(0, WGMMA_M, gl.SliceLayout(1, MMA)), N - 1), K)
    loaded = ()
    for i in gl.static_range(C.spans * C.weights):
        k = step * C.step + i // C.weights * SPAN
        if D.folds_scale:
            scale = load_parameter(arguments, by_piece, k + piece * (SPAN // D.pieces), D.weights[i % C.weights].scale)
        else:
            scale = load_parameter(arguments, by_row, k, D.weights[i % C.weights].scale)
        loaded += ((scale, load_parameter(arguments, by_piece, k, D.weights[i % C.weights].zero_point)),)
    return loaded


@jit
def dequantize_span(
    pipe, index, parameters, SPAN_NUMBER: gl.constexpr, WG: gl.constexpr, MMA: gl.constexpr, C: gl.constexpr
):
    D: gl.constexpr = C.dequant
    WORDS: gl.constexpr = SPAN * D.bits // 32
    SHARED: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=C.row_bytes, element_bitwidth=32, rank=2)
    scale, zero_point = parameters
    tiles = pipe.w_tiles
    slabs = gluon.reinterpret(tiles, gl.uint32, [tiles.shape[0] * C.warpgroups, WGMMA_M, C.row_bytes // 4], SHARED)
    words = slabs.index(index * C.warpgroups + WG).slice(SPAN_NUMBER * WORDS, WORDS, 1).load(words_layout(WORDS))
    floats = dequantize_words(in_pieces(words, D), scale, zero_point, D.scale_storage, D)
    arranged = floats.reshape(WGMMA_M, 4, SPAN // 8, 2).permute(0, 2, 1, 3).reshape(WGMMA_M, SPAN)
    return gl.convert_layout(arranged, gl.DotOperandLayout(0, MMA, 2), True)


@jit
def zero_accumulators(C: gl.constexpr):
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, C.tile_rows, 16])
    return (gl.zeros((WGMMA_M, C.tile_rows), gl.float32, MMA),) * C.weights


@jit
def await_products(pending):
    awaited = warpgroup_mma_wait(0, deps=pending)
    return (awaited,) if len(pending) == 1 else awaited


@jit
def mainloop(arguments, pipe, work, sched, steps, state, WG: gl.constexpr, C: gl.constexpr):
    first, last = steps
    WEIGHTS: gl.constexpr = C.weights
    accumulators = zero_accumulators(C)
    MMA: gl.constexpr = accumulators[0].type.layout
    following = load_parameters(arguments, work, sched, first, MMA, C)
    for step in range(first, last):
        parameters, following = following, load_parameters(arguments, work, sched, step + 1, MMA, C)
        mbarrier.wait(pipe.full.index(state.stage), state.phase)
        started = ()
        for i in gl.static_range(C.spans * WEIGHTS):
            w = dequantize_span(pipe, state.stage * WEIGHTS + i % WEIGHTS, parameters[i], i // WEIGHTS, WG, MMA, C)
            x = pipe.x_tiles.index(state.stage * C.spans + i // WEIGHTS).permute((1, 0))
            if C.pingpong and i == 0:
                pingpong_wait(WG)
            if C.dequant.promotes:
                product = warpgroup_mma(w, x, gl.zeros_like(accumulators[0]), use_acc=False, is_async=True)
            else:
                product = warpgroup_mma(w, x, accumulators[i] if i < WEIGHTS else started[i - WEIGHTS], is_async=True)
            started += (product,)
        if C.pingpong:
            pingpong_pass(WG)
        finished = await_products(started if C.dequant.promotes else started[len(started) - WEIGHTS :])
        mbarrier.arrive(pipe.empty.index(state.stage))
        if C.dequant.promotes:
            for i in gl.static_range(len(finished)):
                stored, _zero_point = parameters[i]
                scale = scale_value(stored, C.dequant.scale_storage, True)[:, None]
                accumulators += (fma_in_place(finished[i], scale, accumulators[i]),)
            finished = accumulators[len(finished) :]
        accumulators, state = finished, advance(state, C)
    if C.dequant.lifts_scales:
        for _ in gl.static_range(WEIGHTS):
            accumulators = accumulators[1:] + (accumulators[0] * (2.0**126 / LIFT),)  # noqa: RUF005
    return accumulators, state


# The warps, and the kernel.


@jit
def own_item(wave):
    """In a dense GEMM. Its low bits number its split."""
    return gl.program_id(0) + wave * gl.num_programs(0)


@jit
def next_work(wave, sched, mailbox, C: gl.constexpr):
    if C.grouped:
        return tile_scheduler.receive_work(wave, mailbox)
    else:
        tile = own_item(wave) >> sched.along_k.split_bits
        return tile_scheduler.dense_work(tile, own_item(wave) < sched.num_items, sched.M, sched.order, C)


@jit
def step_range(wave, work, sched, C: gl.constexpr):
    """The range of a work tile's steps, which is empty if it has nothing to multiply."""
    steps = gl.cdiv(sched.along_k.K, C.step)
    first, last = (0, steps) if C.grouped else split_steps(own_item(wave), sched.along_k.split_bits, steps)
    return first, gl.where((work.row < work.row_end) & (work.group < sched.groups.num_groups), last, first)


@jit
def tma_producer(x, weights, x_group_rows, w_group_rows, pipe, sched, mailbox, C: gl.constexpr):
    x_tiles, w_tiles, full, empty = pipe
    wave = gl.to_tensor(0)
    state, cursor, ticket, live = PipelineState(wave, wave + 1), GroupCursor(wave, wave, wave), wave, wave == 0
    pdl_wait(C.pdl)
    while live:
        if C.grouped:
            work, cursor = tile_scheduler.post_drawn_work(wave, ticket, cursor, sched, mailbox, C)
        else:
            work = next_work(wave, sched, mailbox, C)
        group, row, end, column = work
        first, last = step_range(wave, work, sched, C)
        for step in range(first, last):
            mbarrier.wait(empty.index(state.stage), state.phase)
            done = full.index(state.stage)
            mbarrier.expect(done, C.stage_bytes)
            for i in gl.static_range(C.weights):
                corner = [group * w_group_rows[i] + column, step * C.row_bytes]
                gluon.tma_load(weights[i], corner, done, w_tiles.index(state.stage * C.weights + i))
            for i in gl.static_range(C.spans):
                corner = [group * x_group_rows + row, step * C.step + i * SPAN]
                gluon.tma_load(x, corner, done, x_tiles.index(state.stage * C.spans + i))
            state = advance(state, C)
        if C.grouped:
            ticket = tile_scheduler.draw_ticket(wave, work, sched)
        live, wave = row < end, wave + 1


@jit
def prefetch_warp(arguments, pipe, sched, mailbox, C: gl.constexpr):
    if C.scale_warp:
        wave = gl.to_tensor(0)
        state, live = PipelineState(wave, wave + 1), wave == 0
        pdl_wait(C.pdl)
        while live:
            work = next_work(wave, sched, mailbox, C)
            first, last = step_range(wave, work, sched, C)
            for step in range(first, last):
                mbarrier.wait(pipe.empty.index(state.stage), state.phase)
                prefetch_parameters(arguments, work, sched, step, step == first, C)
                mbarrier.arrive(pipe.full.index(state.stage))
                state = advance(state, C)
            live, wave = work.row < work.row_end, wave + 1


@jit
def put_results(accumulators, arguments, work, N, P: gl.constexpr, C: gl.constexpr):
    results = ()
    for i in gl.static_range(C.weights):
        results += (gl.convert_layout(accumulators[i].T, result_layout(C.tile_rows, True), True),)
    finish(results, arguments, work, N, P, C, put_tile)


@jit
def split_tile(arguments, pipe, steps, state, wave, work, sched, WG: gl.constexpr, C: gl.constexpr):
    """A warpgroup's share of a tile whose K may be split among CTAs."""
    PART_SIZE: gl.constexpr = WGMMA_M * C.tile_rows * C.weights
    split_bits, items, scratch = sched.along_k.split_bits, sched.num_items, sched.scratch
    slab = (own_item(wave) >> split_bits) * C.warpgroups + WG
    counter = tile_counter(scratch, slab, items * C.warpgroups, split_bits, PART_SIZE)
    accumulators, state = mainloop(arguments, pipe, work, sched, steps, state, WG, C)
    finished = split_bits == 0
    if not finished:
        # Parts are laid out as the registers are, so that each warp's accesses are contiguous.
        MMA: gl.constexpr = accumulators[0].type.layout
        i = gl.arange(0, WGMMA_M, gl.SliceLayout(1, MMA))[:, None]
        j = gl.arange(0, C.tile_rows, gl.SliceLayout(0, MMA))[None, :]
        parts = scratch + (slab << split_bits) * PART_SIZE + (j // 8 * 8 * WGMMA_M + j % 8 + i * 8)
        parts = gl.multiple_of(parts, [8, 8])
        finished, accumulators = join_splits(accumulators, parts, counter, own_item(wave), split_bits, PART_SIZE)
    if finished:
        put_results(accumulators, arguments, work, sched.N, C.epilogue, C)
    return state


@jit
def consumer(arguments, pipe, sched, mailbox, WG: gl.constexpr, C: gl.constexpr):
    count, N = sched.groups.num_groups, sched.N
    wave = gl.to_tensor(0)
    state, live = PipelineState(wave, wave), wave == 0
    pdl_wait(C.pdl)
    if C.pingpong and WG == 1:
        pingpong_pass(WG)
    while live:
        group, row, end, column = next_work(wave, sched, mailbox, C)
        work = WorkTile(group, row, end, column + WG * WGMMA_M)
        live, steps = row < end, step_range(wave, work, sched, C)
        if live:
            if not C.grouped:
                state = split_tile(arguments, pipe, steps, state, wave, work, sched, WG, C)
            elif C.rest is not None and group == count:
                put_results(zero_accumulators(C), arguments, WorkTile(count - 1, row, end, work.column), N, C.rest, C)
            else:
                accumulators, state = mainloop(arguments, pipe, work, sched, steps, state, WG, C)
                put_results(accumulators, arguments, work, N, C.epilogue, C)
        wave += 1


@jit(do_not_specialize=[*UNSPECIALIZED, "N", "K", "items", "x_group", "w_group", "second_group"])
def wgmma_rs_kernel(
    x, w, second_w, x_group, w_group, second_group, pointers, strides, numbers, scratch, sizes, sizes_stride,
    count, M, N, K, items, split_bits, order, C: gl.constexpr,
):  # fmt: skip
    PREFETCHES: gl.constexpr = 1 if C.scale_warp else 0
    pipe = RsPipeline(
        gl.allocate_shared_memory(x.dtype, [C.stages * C.spans, C.tile_rows, SPAN], x.layout),
        gl.allocate_shared_memory(w.dtype, [C.stages * C.weights, C.tile_columns, C.row_bytes], w.layout),
        barriers(C.stages, 1 + PREFETCHES),
        barriers(C.stages, C.warpgroups),
    )
    mailbox = tile_scheduler.open_mailbox(C.warpgroups + PREFETCHES) if C.grouped else ()
    gluon.fence_async_shared()  # TMA must see the barriers initialised

    arguments = KernelArgs(pointers, strides, numbers)
    groups = GroupSizes(sizes if C.grouped else count, sizes_stride, count)
    sched = SchedulerParams(groups, M, N, KSplit(K, split_bits), items, scratch, TileOrder(*order))
    weights, w_groups = (w, second_w if C.weights == 2 else w), (w_group, second_group)
    if C.warpgroups == 1:
        gl.warp_specialize(
            [
                (consumer, (arguments, pipe, sched, mailbox, 0, C)),
                (tma_producer, (x, weights, x_group, w_groups, pipe, sched, mailbox, C)),
                (prefetch_warp, (arguments, pipe, sched, mailbox, C)),
            ],
            [1, 1],
            [40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (consumer, (arguments, pipe, sched, mailbox, 0, C)),
                (consumer, (arguments, pipe, sched, mailbox, 1, C)),
                (tma_producer, (x, weights, x_group, w_groups, pipe, sched, mailbox, C)),
                (prefetch_warp, (arguments, pipe, sched, mailbox, C)),
            ],
            [4, 1, 1],
            [232, 40, 40],
        )


@triton.jit(do_not_specialize=["M", "K"])
def permute_activations_kernel(
    pointers, strides, numbers, permuted, M, K, width, X: tl.constexpr, BITS: tl.constexpr, PDL: tl.constexpr
):
    """Writes x as the 16-bit floats that are multiplied: each span in the order of `dequant`, and zeros past K."""
    across, down = tl.cdiv(width, COLUMNS), tl.cdiv(M, ROWS)
    first, tile = tl.program_id(0) % across * COLUMNS, tl.program_id(0) // across
    group, rows = tile // down, tile % down * ROWS + tl.arange(0, ROWS)[:, None]
    columns = first + tl.arange(0, COLUMNS)[None, :]
    pdl_wait(PDL)
    values = operand_values(KernelArgs(pointers, strides, numbers), TileCoords(group, rows, columns, first, M, K), X)
    values = narrow(tl.where((rows < M) & (columns < K), values, 0.0), permuted.dtype.element_ty)
    SPANS: tl.constexpr = ROWS * COLUMNS // SPAN
    if BITS == 4:  # [thread, word, half, pair] to [word, pair, thread, half]
        values = values.reshape(SPANS, 4, 4, 2, 4).permute(0, 2, 4, 1, 3)
    else:
        values = values.reshape(SPANS, 4, 16, 2).permute(0, 2, 1, 3)
    ptrs = permuted + (group.to(tl.int64) * M + rows) * width + columns
    tl.store(ptrs, values.reshape(ROWS, COLUMNS), (rows < M) & (columns < width))
