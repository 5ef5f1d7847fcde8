"""`gemv`, for up to 16 rows by MXFP4 or NVFP4, in one launch. docs/internals/hopper-kernels.md draws its warps.

A CTA takes as few columns as fill the GPU. Its warps form teams, each with its own stages, which take the steps of K
in turn (see `GemvPartition`). The CTAs of a cluster split K further, so that each reads only a part of x.

K is whole steps, and N is at least one CTA's columns. The epilogue must need no shared memory and no barrier,
since only the warps that have a tile run it.
"""

from fewbits._kernels.common.tile_eval import KernelArgs, TileCoords, row_ptrs, run, strides_of
from fewbits._kernels.gluon import barrier, gl, jit, keep_alive, mbarrier
from fewbits._kernels.gluon.inline_ptx import prefetch_to_l2, run_assembly
from fewbits._kernels.gluon.pipeline import cluster_arrive, cluster_wait
from fewbits._kernels.hopper.gemm.gemv import ptx
from fewbits._kernels.mma_sync.dequant import apart, dequantize_word, folded_scales, in_units_of_one, lifted
from fewbits._kernels.mma_sync.ptx import (
    await_copies,
    end_copies,
    lane_number,
    load,
    mma,
    shared_start,
    store,
    warp_number,
)
from fewbits._kernels.runtime.pdl import pdl_wait

MAX_ROWS = 16  # of x, which is the first operand of mma
TILE = 8  # the rows of w in its second operand
SPAN = gl.constexpr(128)  # the elements along K that a warp multiplies at once
WARPS = gl.constexpr(16)
STAGES = gl.constexpr(2)  # of each team
SUMS_BYTES = gl.constexpr(4 * MAX_ROWS * TILE)  # of a tile

# Filling a team's stage with a step of the weights and of x, and reading it as mma's operands.
#
# A thread has one row of a tile of w. It takes a quarter of that row's span as it lies, and puts the same quarter of x
# in the order of `dequant`. The tile's rows go 0, 4, 1, 5 and so on, so that neighbours use different banks.
#
# A chunk is 16 bytes. Rows of w lie in slabs of 128 bytes, and those of x in slabs of 256.


@jit
def x_address(stage, row, chunk, C: gl.constexpr):
    """The chunks that eight neighbouring threads read lie in different banks."""
    line = C.weights * C.smem.weight + chunk // 16 * 4096 + row * 256
    return stage + (line + (chunk % 16 ^ chunk // 8 % 2 ^ row % 2 * 2) * 16)


@jit
def w_address(stage, row, chunk, C: gl.constexpr):
    """ptxas 12.8 miscompiles a copy with a cache policy whose address ends with adding the stage, hence the xor."""
    line = chunk // 8 * (128 * C.columns) + row * 128
    if C.scale_words == 2:  # with so many scales, the rest of the swizzle cannot have a register to itself
        return stage + (line + (chunk % 8 ^ row % 8 ^ 1) * 16) ^ 16
    else:
        return stage + (line + chunk % 8 * 16) ^ row % 8 * 16


@jit
def fill(stage, sources, thread, step, steps, C: gl.constexpr):
    """Starts a team's copies for one step. Rows of x past the last stay as they are: no result depends on them."""
    x, x_stride, M, weights, w_strides = sources
    if step < steps:
        row, chunk = thread // (4 * C.width), thread % (4 * C.width)
        for i in gl.static_range(C.weights):
            source = weights[i] + row.to(gl.int64) * w_strides[i] + chunk * 16 + step * (C.width * SPAN // 2)
            run_assembly(C.copy_w, (w_address(stage, row, chunk, C) + i * C.smem.weight, source, w_strides[i]))
        row, chunk = thread // (16 * C.width), thread % (16 * C.width)
        source = x + row.to(gl.int64) * x_stride + chunk * 8 + step * (C.width * SPAN)
        run_assembly(C.copy_x, (x_address(stage, row, chunk, C), source, 2 * x_stride, M - row))
    end_copies()


@jit
def read_x(stage, span, lane, C: gl.constexpr):
    """mma's first operand for each half of each of a thread's four words of w."""
    operands = ()
    for word in gl.static_range(4):
        address = x_address(stage, lane // 4, span * 16 + lane % 4 * 4, C) ^ word * 16
        upper, lower = apart(load(address, 4, gl.uint32)), apart(load(address + 8 * 256, 4, gl.uint32))
        operands += ((upper[0], lower[0], upper[1], lower[1]), (upper[2], lower[2], upper[3], lower[3]))
    return operands


@jit
def w_addresses(stage, first, span, lane, C: gl.constexpr):
    """Of a thread's four words in each tile of each weight. Its warp's rows start at `first`."""
    address, addresses = w_address(stage, first + lane // 8 + lane // 4 % 2 * 4, span * 4 + lane % 4, C), ()
    for i in gl.static_range(C.weights * C.tiles):
        addresses += (address + i // C.tiles * C.smem.weight + i % C.tiles * (8 * 128),)
    return addresses


# A step's scales, which a team loads a step ahead, converts once, and shares through a table.
#
# They come straight from global memory, as words of four. A table has an entry for each row and span, with a tile's
# rows in the order above.

LINE = gl.constexpr(128)  # the bytes of one prefetch


@jit
def word_of(thread, C: gl.constexpr):
    """The row, span and word of a thread's first scales. Neighbours in memory go to neighbouring threads."""
    return thread // (C.width * C.scale_words), thread // C.scale_words % C.width, thread % C.scale_words


@jit
def load_words(arguments, start, thread, step, T: gl.constexpr, C: gl.constexpr):
    row, span, word = word_of(thread, C)
    ptr, loaded = row_ptrs(arguments, 0, start + row, T) + ((step * C.width + span) * C.scale_words + word) * 4, ()
    for first in gl.static_range(0, C.columns, C.table_rows):
        loaded += (gl.load(ptr.to(gl.pointer_type(gl.uint32)), first + row % C.table_rows < C.columns, 0),)
        ptr += C.table_rows * strides_of(arguments, T).row
    return loaded


@jit
def load_scales(arguments, start, thread, step, C: gl.constexpr):
    """A thread's share of a step's, for each weight."""
    loaded = ()
    for i in gl.static_range(C.weights):
        loaded += (load_words(arguments, start, thread, step, C.dequant.weights[i].scale, C),)
    return loaded


@jit
def prefetch_scales(arguments, start, thread, steps, C: gl.constexpr):
    """A cluster's threads bring all its scales to L2 in whole lines, since a step takes only a few bytes of each row.

    That saves NVFP4 4 to 5%. Blocks of 32 have half as many scales and gain nothing, and the weights would lose 10%.
    """
    if C.scale_words == 2:
        lines = gl.cdiv(steps * (C.width * C.scale_words * 4), LINE)
        for line in range(thread.to(gl.int32), lines * C.columns, 32 * WARPS * C.cluster):
            for i in gl.static_range(C.weights):
                row = row_ptrs(arguments, 0, start + line // lines, C.dequant.weights[i].scale)
                prefetch_to_l2(row + line % lines * LINE, True)


@jit
def write_table(table, loaded, thread, C: gl.constexpr):
    """Returns the union of the scales' bits."""
    row, span, word = word_of(thread, C)
    table += span * C.smem.span + (row // 8 * 8 + row % 4 * 2 + row // 4 % 2) * C.smem.entry + word * 8
    bits = gl.cast(0, gl.uint32)
    for weight in gl.static_range(C.weights):
        for i in gl.static_range(len(loaded[weight])):
            address = table + (weight * C.smem.scales + i * C.table_rows * C.smem.entry)
            ptx.store_two(address, folded_scales(loaded[weight][i], True, C.dequant))
            bits |= loaded[weight][i]
    return bits


@jit
def read_scales(entries, lane, C: gl.constexpr):
    """Those of a thread's first two words of w, and of its last two. `entries` is the address of a tile's."""
    if C.scale_words == 2:
        return ptx.load_each_twice(entries + lane * 4)
    else:
        scale = ptx.load_twice(entries + lane * 2)
        return scale, scale


# The mainloop, in which a team multiplies one of its stages while it fills the other.

LARGE = gl.constexpr(0x80808080)  # the bits of four e8m0 codes that make a scale 2 or more


@jit
def multiply_tile(sums, x, words, entries, lane, QUICK: gl.constexpr, C: gl.constexpr):
    D: gl.constexpr = C.quick if QUICK else C.dequant
    scales = read_scales(entries, lane, C)
    if QUICK:
        scales = lifted(scales[0]), lifted(scales[1])
    for i in gl.static_range(4):
        pairs = dequantize_word(words[i], scales[i // 2], 0, False, D)
        sums = mma(x[2 * i + 1], pairs[2:], mma(x[2 * i], pairs[:2], sums, C.mma), C.mma)
    return sums


@jit
def multiply(sums, x, w, entries, lane, QUICK: gl.constexpr, C: gl.constexpr):
    """`w` is from `w_addresses`, and `entries` is the address of the first tile's in the table."""
    results = ()
    for i in gl.static_range(C.weights * C.tiles):
        own = entries + (i // C.tiles * C.smem.scales + i % C.tiles * 8 * C.smem.entry)
        words = load(w[i], 4, gl.uint32)
        results += multiply_tile(sums[4 * i : 4 * i + 4], x, words, own, lane, QUICK, C)
    return results


@jit
def mainloop(arguments, sources, start, rank, steps, C: gl.constexpr):
    """Leaves each warp's sums in its team's first stage: by span, then by weight, then by tile.

    A team may have no steps, and then its sums are zero.
    """
    MEMBERS: gl.constexpr = C.across * C.width
    ROUND: gl.constexpr = C.cluster * C.teams
    warp, lane = warp_number(), lane_number()
    team, thread = warp // MEMBERS, warp % MEMBERS * 32 + lane
    first, span = warp % C.across * (8 * C.tiles), warp // C.across % C.width
    team_base, own = shared_start() + team * C.smem.team, (rank * C.teams + team).to(gl.int32)
    fill(team_base, sources, thread, own, steps, C)
    scales = load_scales(arguments, start, thread, gl.minimum(own, steps - 1), C)
    prefetch_scales(arguments, start, (rank * WARPS + warp) * 32 + lane, steps, C)
    sums = (gl.to_tensor(0.0),) * (4 * C.weights * C.tiles)
    for round_number in range(gl.cdiv(steps - own, ROUND)):
        count = gl.cast(round_number, gl.uint32)
        step, stage = own + round_number * ROUND, team_base + count % STAGES * C.smem.stage
        # Until they meet, slower warps may still read the other table and the other stage.
        table = team_base + STAGES * C.smem.stage + count % STAGES * C.smem.table
        bits = write_table(table, scales, thread, C)
        scales = load_scales(arguments, start, thread, gl.minimum(step + ROUND, steps - 1), C)
        await_copies(0)
        if C.quick is None:
            ptx.team_sync(team, 32 * MEMBERS)
        else:
            large = ptx.team_sync_any(team, 32 * MEMBERS, bits & LARGE)
        fill(team_base + (count + 1) % STAGES * C.smem.stage, sources, thread, step + ROUND, steps, C)
        x, w = read_x(stage, span, lane, C), w_addresses(stage, first, span, lane, C)
        entries = table + span * C.smem.span + first * C.smem.entry
        if C.quick is None:  # noqa: SIM114
            sums = multiply(sums, x, w, entries, lane, False, C)
        elif large:
            sums = multiply(sums, x, w, entries, lane, False, C)
        else:
            sums = multiply(sums, x, w, entries, lane, True, C)
    ptx.team_sync(team, 32 * MEMBERS)  # no copy is running, since the last round started none
    for i in gl.static_range(C.weights * C.tiles):
        tile = (span * C.weights + i // C.tiles) * (C.tiles * C.across) + first // 8 + i % C.tiles
        store(team_base + tile * SUMS_BYTES + lane * 16, sums[4 * i : 4 * i + 4])


# Split-K, the epilogue and the kernel.


@jit
def as_tile(sums):
    """The 16 rows by 8 columns of each warp, side by side."""
    threads, each = gl.arange(0, 32 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0])), ()
    for i in gl.static_range(4):
        each += (ptx.as_tensor(sums[i], threads),)
    joined = gl.join(gl.join(each[0], each[1]), gl.join(each[2], each[3]))
    return joined.reshape(WARPS, 8, 4, 2, 2).permute(4, 1, 0, 3, 2).reshape(16, 8 * WARPS)


@jit
def added(sums, address):
    words = load(address, 4, gl.float32)
    return sums[0] + words[0], sums[1] + words[1], sums[2] + words[2], sums[3] + words[3]


@jit
def cluster_split_k(tile, rank, C: gl.constexpr):
    """Adds up a tile in a fixed order. Only the cluster's first CTA gets the whole sum.

    That one cannot exit before all that the others send has arrived, and nothing is sent to them.
    """
    PART: gl.constexpr = C.weights * C.tiles * C.across * SUMS_BYTES
    address = shared_start() + tile * SUMS_BYTES + lane_number() * 16
    signal = shared_start() + C.smem.barrier
    sums = load(address, 4, gl.float32)
    for i in gl.static_range(1, C.teams * C.width):
        sums = added(sums, address + (i // C.width * C.smem.team + i % C.width * PART))
    if C.splits:
        if rank > 0:
            ptx.send(address + C.smem.inbox + (rank - 1) * PART, signal, sums)
        else:
            ptx.await_inbox(signal)
            for i in gl.static_range(C.cluster - 1):
                sums = added(sums, address + (C.smem.inbox + i * PART))
    return sums


@jit
def finish(arguments, start, own, rank, M, N, C: gl.constexpr):
    """Each warp takes a tile of each weight at a time. Columns before `own` count as past the end."""
    TILES: gl.constexpr = C.tiles * C.across
    for tile in range(warp_number().to(gl.int32), TILES, WARPS):
        results = ()
        for i in gl.static_range(C.weights):
            results += (in_units_of_one(as_tile(cluster_split_k(i * TILES + tile, rank, C)), C.dequant),)
        if rank == 0:
            LAYOUT: gl.constexpr = results[0].type.layout
            rows = gl.arange(0, 16, gl.SliceLayout(1, LAYOUT))[:, None]
            columns = start + tile // WARPS * (8 * WARPS) + gl.arange(0, 8 * WARPS, gl.SliceLayout(0, LAYOUT))[None, :]
            coords = TileCoords(gl.to_tensor(0), rows, gl.where(columns < own, N, columns), own, M, N)
            run(results, arguments, coords, C.epilogue)


@jit(do_not_specialize=["M", "N", "steps", "x_stride"])
def gemv_kernel(
    pointers, strides, numbers, x, x_stride, weights, w_strides, M, N, steps, C: gl.constexpr, PDL: gl.constexpr
):
    smem = gl.allocate_shared_memory(gl.int64, [C.smem.total // 8, 1], mbarrier.MBarrierLayout())
    mbarrier.init(smem.index(C.smem.barrier // 8), count=1)
    arguments, cta = KernelArgs(pointers, strides, numbers), gl.program_id(0).to(gl.uint32)
    rank, own = cta % C.cluster, (cta // C.cluster * C.columns).to(gl.int32)
    start = gl.minimum(own, N - C.columns)  # the last CTA repeats some columns, and does not store them
    if C.splits:
        ptx.open_inbox(shared_start() + C.smem.barrier, C.smem.barrier - C.smem.inbox)
    cluster_arrive(C)
    firsts, row_bytes = (), ()
    for i in gl.static_range(C.weights):
        firsts += (weights[i] + start * w_strides[i],)
        row_bytes += (w_strides[i].to(gl.uint32),)
    pdl_wait(PDL)
    mainloop(arguments, (x, x_stride, M, firsts, row_bytes), start, rank, steps, C)
    cluster_wait(C)  # from here the first CTA's inbox is known to be open
    barrier()
    finish(arguments, start, own, rank, M, N, C)
    keep_alive(smem)
