"""`gemv`, for W4A16 with up to 16 rows, in one launch. docs/internals/hopper-kernels.md draws its warps.

A CTA takes as few columns as fill the GPU. Its warps form teams, each with its own stages, which take the steps of K
in turn (see `GemvPartition`). The CTAs of a cluster split K further, so that each reads only a part of x.

K is whole steps, and N is at least one CTA's columns. The epilogue must need no shared memory and no barrier,
since only the warps that have a tile run it.
"""

from fewbits._kernels.common.codecs import scale_value
from fewbits._kernels.common.tile_eval import KernelArgs, TileCoords, column_offsets, row_ptrs, run, strides_of
from fewbits._kernels.gluon import barrier, gl, jit, keep_alive, mbarrier
from fewbits._kernels.gluon.inline_ptx import END_BLOCK, prefetch_to_l2, run_assembly
from fewbits._kernels.gluon.pipeline import cluster_arrive, cluster_wait
from fewbits._kernels.hopper.gemm.config import SPAN
from fewbits._kernels.hopper.gemm.dequant import LIFT, binary, dequantize_word, folded_scales, lifted
from fewbits._kernels.hopper.gemm.gemv import ptx
from fewbits._kernels.runtime.pdl import pdl_wait

MAX_ROWS = 16  # of x, which is the first operand of mma
TILE = 8  # the rows of w in its second operand
WARPS = gl.constexpr(16)
STAGES = gl.constexpr(2)  # of each team
SUMS_BYTES = gl.constexpr(4 * MAX_ROWS * TILE)  # of a tile

# Filling a team's stage with a step of the weights and of x, and reading it as mma's operands.
#
# A thread has one row of a tile of w. It takes a quarter of that row's span as it lies, and puts the same quarter of x
# in the order of `dequant`. The tile's rows go 0, 4, 1, 5 and so on, so that neighbours use different banks.
#
# A chunk is 16 bytes. Rows of w lie in slabs of 128 bytes, and those of x in slabs of 256.

LOW_HALVES, HIGH_HALVES = gl.constexpr("prmt.b32 $0, $1, $2, 0x5410;"), gl.constexpr("prmt.b32 $0, $1, $2, 0x7632;")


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
    ptx.end_copies()


@jit
def read_x(stage, span, lane, C: gl.constexpr):
    """mma's first operand for each half of each of a thread's four words of w."""
    operands = ()
    for word in gl.static_range(4):
        address = x_address(stage, lane // 4, span * 16 + lane % 4 * 4, C) ^ word * 16
        upper, lower = ptx.load(address, 4, gl.uint32), ptx.load(address + 8 * 256, 4, gl.uint32)
        for i in gl.static_range(2):
            low = binary(LOW_HALVES, upper[i], upper[i + 2]), binary(LOW_HALVES, lower[i], lower[i + 2])
            high = binary(HIGH_HALVES, upper[i], upper[i + 2]), binary(HIGH_HALVES, lower[i], lower[i + 2])
            operands += (low + high,)
    return operands


@jit
def w_addresses(stage, first, span, lane, C: gl.constexpr):
    """Of a thread's four words in each tile of each weight. Its warp's rows start at `first`."""
    address, addresses = w_address(stage, first + lane // 8 + lane // 4 % 2 * 4, span * 4 + lane % 4, C), ()
    for i in gl.static_range(C.weights * C.tiles):
        addresses += (address + i // C.tiles * C.smem.weight + i % C.tiles * (8 * 128),)
    return addresses


# A step's scales and zero points, which a team loads a step ahead, converts once, and shares through a table.
#
# They come straight from global memory. Scales that are folded into the elements come as words of four, and others
# may have any strides. A table has an entry for each row and span, with a tile's rows in the order above.

LINE = gl.constexpr(128)  # the bytes of one prefetch


@jit
def parameter_of(thread, C: gl.constexpr):
    """The row, span and word of a thread's first parameter. Neighbours in the usual layouts go to neighbours."""
    if C.scale_words > 0:
        return thread // (C.width * C.scale_words), thread // C.scale_words % C.width, thread % C.scale_words
    else:
        return thread % C.table_rows, thread // C.table_rows, 0


@jit
def load_parameter(arguments, start, thread, step, T: gl.constexpr, C: gl.constexpr):
    loaded = ()
    if T is not None:
        row, span, word = parameter_of(thread, C)
        ptr, span = row_ptrs(arguments, 0, start + row, T), step * C.width + span
        if C.scale_words > 0:
            ptr += (span * C.scale_words + word) * 4
        elif T.column_block > 0:
            ptr += column_offsets(arguments, span // (T.column_block // SPAN), T)
        for first in gl.static_range(0, C.columns, C.table_rows):
            inside = first + row % C.table_rows < C.columns
            loaded += (gl.load(ptr.to(gl.pointer_type(gl.uint32)) if C.scale_words > 0 else ptr, inside, 0),)
            ptr += C.table_rows * strides_of(arguments, T).row
    return loaded


@jit
def load_parameters(arguments, start, thread, step, C: gl.constexpr):
    """A thread's share of a step's scales and then of its zero points, for each weight."""
    loaded = ()
    for i in gl.static_range(C.weights):
        scales = load_parameter(arguments, start, thread, step, C.dequant.weights[i].scale, C)
        loaded += (scales, load_parameter(arguments, start, thread, step, C.dequant.weights[i].zero_point, C))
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
    """Returns the union of the bits of the scales that are folded into the elements."""
    row, span, word = parameter_of(thread, C)
    table += span * C.smem.span + (row // 8 * 8 + row % 4 * 2 + row // 4 % 2) * C.smem.entry + word * 8
    bits = gl.cast(0, gl.uint32)
    for kind in gl.static_range(len(loaded)):
        for i in gl.static_range(len(loaded[kind])):
            address = table + (kind // 2 * C.smem.parameters + i * C.table_rows * C.smem.entry)
            if kind % 2 == 1:
                ptx.store(address + C.smem.zero_points, (loaded[kind][i].to(gl.int32),))
            elif C.dequant.folds_scale:
                ptx.store(address, folded_scales(loaded[kind][i], C.dequant))
                bits |= loaded[kind][i]
            else:
                ptx.store(address, (scale_value(loaded[kind][i], C.dequant.scale_storage, True),))
    return bits


@jit
def read_zero_point(entries, lane, C: gl.constexpr):
    """That of a thread's row of w. `entries` is the address of those of a tile."""
    if C.dequant.weights[0].zero_point is None:
        return 0
    else:
        return ptx.load(entries + C.smem.zero_points + lane // 4 * 4, 1, gl.int32)[0]


@jit
def read_folded_scales(entries, lane, C: gl.constexpr):
    """Those of a thread's first two words of w, and of its last two."""
    if C.scale_words == 2:
        return ptx.load_each_twice(entries + lane * 4)
    elif C.scale_words == 1:
        scale = ptx.load_twice(entries + lane * 2)
        return scale, scale
    else:
        return 0, 0


@jit
def read_factors(entries, lane):
    """The scales of a thread's two columns of a tile's product."""
    return ptx.load(entries + lane % 4 * 8, 2, gl.float32)


# The mainloop, in which a team multiplies one of its stages while it fills the other.

LARGE = gl.constexpr(0x80808080)  # the bits of four e8m0 codes that make a scale 2 or more


@jit
def multiply_tile(sums, x, words, entries, lane, QUICK: gl.constexpr, C: gl.constexpr):
    D: gl.constexpr = C.quick if QUICK else C.dequant
    zero, scales = read_zero_point(entries, lane, C), read_folded_scales(entries, lane, C)
    if QUICK:
        scales = lifted(scales[0]), lifted(scales[1])
    product = (gl.to_tensor(0.0),) * 4 if D.promotes else sums
    for i in gl.static_range(4):
        pairs = dequantize_word(words[i], scales[i // 2], zero, D)
        product = ptx.mma(x[2 * i], pairs[:2], product, C.mma)
        product = ptx.mma(x[2 * i + 1], pairs[2:], product, C.mma)
    if D.promotes:
        factors = read_factors(entries, lane)
        for i in gl.static_range(4):
            product += (gl.fma(product[i], factors[i % 2], sums[i]),)
    return product[len(product) - 4 :]


@jit
def multiply(sums, x, w, entries, lane, QUICK: gl.constexpr, C: gl.constexpr):
    """`w` is from `w_addresses`, and `entries` is the address of the first tile's in the table."""
    # Within one block, Triton 3.9's assembler starts so many of these tiles at once that it spills addresses.
    MORE: gl.constexpr = C.weights == 2 or C.dequant.weights[0].zero_point is not None
    CROWDED: gl.constexpr = MORE and C.scale_words == 0 and C.weights * C.tiles < 8
    results = ()
    for i in gl.static_range(C.weights * C.tiles):
        if CROWDED and i % 2 == 0 and i > 0:
            gl.inline_asm_elementwise(END_BLOCK, "=r", [], gl.int32, False, 1)
        own = entries + (i // C.tiles * C.smem.parameters + i % C.tiles * 8 * C.smem.entry)
        words = ptx.load(w[i], 4, gl.uint32)
        results += multiply_tile(sums[4 * i : 4 * i + 4], x, words, own, lane, QUICK, C)
    return results


@jit
def mainloop(arguments, sources, start, rank, steps, C: gl.constexpr):
    """Leaves each warp's sums in its team's first stage: by span, then by weight, then by tile.

    A team may have no steps, and then its sums are zero.
    """
    MEMBERS: gl.constexpr = C.across * C.width
    ROUND: gl.constexpr = C.cluster * C.teams
    warp, lane = ptx.warp_number(), ptx.lane_number()
    team, thread = warp // MEMBERS, warp % MEMBERS * 32 + lane
    first, span = warp % C.across * (8 * C.tiles), warp // C.across % C.width
    team_base, own = ptx.shared_start() + team * C.smem.team, (rank * C.teams + team).to(gl.int32)
    fill(team_base, sources, thread, own, steps, C)
    parameters = load_parameters(arguments, start, thread, gl.minimum(own, steps - 1), C)
    prefetch_scales(arguments, start, (rank * WARPS + warp) * 32 + lane, steps, C)
    sums = (gl.to_tensor(0.0),) * (4 * C.weights * C.tiles)
    for round_number in range(gl.cdiv(steps - own, ROUND)):
        count = gl.cast(round_number, gl.uint32)
        step, stage = own + round_number * ROUND, team_base + count % STAGES * C.smem.stage
        # Until they meet, slower warps may still read the other table and the other stage.
        table = team_base + STAGES * C.smem.stage + count % STAGES * C.smem.table
        bits = write_table(table, parameters, thread, C)
        parameters = load_parameters(arguments, start, thread, gl.minimum(step + ROUND, steps - 1), C)
        ptx.await_copies()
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
        ptx.store(team_base + tile * SUMS_BYTES + lane * 16, sums[4 * i : 4 * i + 4])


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
    words = ptx.load(address, 4, gl.float32)
    return sums[0] + words[0], sums[1] + words[1], sums[2] + words[2], sums[3] + words[3]


@jit
def cluster_split_k(tile, rank, C: gl.constexpr):
    """Adds up a tile in a fixed order. Only the cluster's first CTA gets the whole sum.

    That one cannot exit before all that the others send has arrived, and nothing is sent to them.
    """
    PART: gl.constexpr = C.weights * C.tiles * C.across * SUMS_BYTES
    address = ptx.shared_start() + tile * SUMS_BYTES + ptx.lane_number() * 16
    signal = ptx.shared_start() + C.smem.barrier
    sums = ptx.load(address, 4, gl.float32)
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
    for tile in range(ptx.warp_number().to(gl.int32), TILES, WARPS):
        results = ()
        for i in gl.static_range(C.weights):
            result = as_tile(cluster_split_k(i * TILES + tile, rank, C))
            results += (result * (2.0**126 / LIFT) if C.dequant.lifts_scales else result,)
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
        ptx.open_inbox(ptx.shared_start() + C.smem.barrier, C.smem.barrier - C.smem.inbox)
    cluster_arrive(C)
    firsts, apart = (), ()
    for i in gl.static_range(C.weights):
        firsts += (weights[i] + start * w_strides[i],)
        apart += (w_strides[i].to(gl.uint32),)
    pdl_wait(PDL)
    mainloop(arguments, (x, x_stride, M, firsts, apart), start, rank, steps, C)
    cluster_wait(C)  # from here the first CTA's inbox is known to be open
    barrier()
    finish(arguments, start, own, rank, M, N, C)
    keep_alive(smem)
