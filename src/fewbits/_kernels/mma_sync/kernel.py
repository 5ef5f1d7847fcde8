"""`mma_gemm`, for W4A16 with any number of rows, dense or grouped. docs/internals/mma-sync.md draws it.

w is mma's first operand, so 8 rows of x cost half of what 16 do. All four warps copy and multiply. A warp has all the
tile's rows of x, and its own 32 rows of w and span of each step, so a CTA dequantizes no element twice. The two weights
of a pair are stacked. The sums then pass through shared memory, to be added up and laid out for the epilogue.

A quad is 32 elements along K. Of each, a thread has one word of each of its rows of w, and eight elements of each tile
of x. FP8 activations become 16-bit floats in registers too.
"""

from collections import namedtuple

from fewbits._kernels.common.gemm import tile_coords
from fewbits._kernels.common.gemm.arguments import UNSPECIALIZED
from fewbits._kernels.common.gemm.split_k import join_splits, tile_counter
from fewbits._kernels.common.gemm.tile_coords import GroupCursor, GroupSizes, WorkTile, tile_count
from fewbits._kernels.common.tile_eval import KernelArgs, TileCoords, fetch, put, run_with
from fewbits._kernels.gluon import barrier, constexpr_function, gl, jit, keep_alive, mbarrier
from fewbits._kernels.mma_sync import dequant, ptx
from fewbits._kernels.mma_sync.stages import OWN_ROWS, WARPS, convert_tables, fill, walk_of, x_swizzle
from fewbits._kernels.runtime.pdl import pdl_wait

Thread = namedtuple("Thread", "number lane first_row span")  # its first row of w, and its warp's span of a step
# What a thread has of a step: its words of w, and of scales if those are words, and where it reads the rest.
Step = namedtuple("Step", "words codes stage x entries")
LARGE = gl.constexpr(0x80808080)  # the bits of four e8m0 codes that make a scale 2 or more


@jit
def read_w(stage, thread, C: gl.constexpr):
    """A thread's words of its warp's span, by quad and then by row."""
    lane, words = thread.lane, ()
    row = thread.first_row // 32 * 32 + lane % 8 * OWN_ROWS + lane // 8 % 2
    offset = row * (C.step // 2) + (thread.span * (C.span // 32) + lane // 16) * 16 ^ lane % 8 * 16
    for quad in gl.static_range(0, C.span // 32, 2):
        address = stage + (offset ^ quad * 16) + C.smem.w
        first, second = ptx.load_matrices(address), ptx.load_matrices(address + C.step)
        words += first[:2] + second[:2] + first[2:] + second[2:]
    return words


@jit
def read_codes(entries, lane, C: gl.constexpr):
    """For each four quads, a word for each of a thread's rows, with the codes of the scales of its words of w."""
    codes = ()
    for i in gl.static_range(C.span // 128 if C.scale_words > 0 else 0):
        address = entries + (C.smem.scales + i * C.scale_words * C.smem.block)
        words = ptx.load(address, OWN_ROWS, gl.uint32)
        if C.scale_words == 2:
            later = ptx.load(address + C.smem.block, OWN_ROWS, gl.uint32)
            for row in gl.static_range(OWN_ROWS):
                codes += (dequant.every_other_byte(words[row], later[row], lane // 2 % 2),)
        else:
            codes += words
    return codes


@jit
def read_step(stage, thread, C: gl.constexpr):
    lane = thread.lane
    x = lane // 4 * C.x_pitch + (thread.span * C.span + lane % 4 * 8) * C.x_bytes ^ x_swizzle(lane // 4, C)
    entries = stage + (thread.first_row * 4 + (thread.span * C.span + lane % 4 * 8) // C.block * C.smem.block)
    return Step(read_w(stage, thread, C), read_codes(entries, lane, C), stage, x, entries)


@jit
def read_x(step, QUAD: gl.constexpr, ROW: gl.constexpr, C: gl.constexpr):
    """A thread's four pairs of the tile that starts at that row."""
    address = step.stage + (step.x ^ x_swizzle(QUAD, C)) + (QUAD * C.x_bytes // 4 * 128 + ROW * C.x_pitch)
    words = ptx.load(address, 2 * C.x_bytes, gl.uint32)
    pairs = words if C.x_bytes == 2 else dequant.from_e4m3(words[0], C.dequant) + dequant.from_e4m3(words[1], C.dequant)
    return pairs if C.neighbours else dequant.apart(pairs)


@jit
def scales_of(codes, QUICK: gl.constexpr, C: gl.constexpr):
    """For each word of codes, its four scales."""
    scales = ()
    for i in gl.static_range(len(codes)):
        low, high = dequant.folded_scales(codes[i], C.converts_e4m3, C.dequant)
        if QUICK:
            low, high = dequant.lifted(low), dequant.lifted(high)
        scales += (dequant.each_twice(low) + dequant.each_twice(high),)
    return scales


@jit
def multiply_quad(parts, w, x, C: gl.constexpr):
    """`w` has four pairs for each of a thread's rows, and `x` has four for each tile."""
    for half in gl.static_range(0, 4, 2):
        results = ()
        for i in gl.static_range(len(x)):
            for j in gl.static_range(0, OWN_ROWS, 2):
                first = w[j][half], w[j + 1][half], w[j][half + 1], w[j + 1][half + 1]
                results += ptx.mma(first, x[i][half : half + 2], parts[len(results) : len(results) + 4], C.mma)
        parts = results
    return parts


@jit
def multiply(sums, step, ROWS: gl.constexpr, QUICK: gl.constexpr, C: gl.constexpr):
    """Adds a warp's span of a step, for the first `ROWS` of x. With `QUICK` the scales lift the elements too."""
    D: gl.constexpr = C.quick if QUICK else C.dequant
    offsets, scales, totals = (dequant.offset_of(0, D),) * OWN_ROWS, (0,) * OWN_ROWS, sums[:ROWS]
    parts, by_quad = totals, scales_of(step.codes, QUICK, C)
    for quad in gl.static_range(C.span // 32):
        if C.scale_words == 0 and quad * 32 % C.block == 0:
            entries = step.entries + quad * 32 // C.block * C.smem.block
            if D.weights[0].zero_point is not None:
                offsets = ptx.load(entries + C.smem.zero_points, OWN_ROWS, gl.uint32)
            if D.weights[0].scale is not None:
                scales = ptx.load(entries + C.smem.scales, OWN_ROWS, gl.float32 if D.promotes else gl.uint32)
            if D.promotes:
                parts = (gl.to_tensor(0.0),) * ROWS
        x, w = (), ()
        for row in gl.static_range(0, ROWS, 8):
            x += (read_x(step, quad, row, C),)
        for i in gl.static_range(OWN_ROWS):
            scale = by_quad[quad // 4 * OWN_ROWS + i][quad % 4] if C.scale_words > 0 else scales[i]
            w += (dequant.dequantize_word(step.words[quad * OWN_ROWS + i], scale, offsets[i], C.neighbours, D),)
        parts = multiply_quad(parts, w, x, C)
        if not D.promotes:
            totals = parts
        elif (quad + 1) * 32 % C.block == 0:
            for i in gl.static_range(ROWS):
                totals = totals[1:] + (gl.fma(parts[i], scales[i // 2 % OWN_ROWS], totals[0]),)  # noqa: RUF005
    return totals + sums[ROWS:]


@jit
def has_large_scales(codes):
    """Whether any of a warp's threads has."""
    bits = codes[0]
    for i in gl.static_range(1, len(codes)):
        bits |= codes[i]
    return ptx.warp_any(bits & LARGE)


@jit
def multiply_rows(sums, step, ROWS: gl.constexpr, C: gl.constexpr):
    if C.quick is None:  # noqa: SIM114
        sums = multiply(sums, step, ROWS, False, C)
    elif has_large_scales(step.codes):
        sums = multiply(sums, step, ROWS, False, C)
    else:
        sums = multiply(sums, step, ROWS, True, C)
    return sums


@jit
def mainloop(arguments, work, first, last, N, K, thread, C: gl.constexpr):
    """A thread's sums over the steps from `first` to `last`: by tile of x, then by its row of w, then by two of x."""
    start, end = ptx.shared_start(), gl.minimum(last * C.step, K)
    walk, sums = walk_of(arguments, work, N, end, thread.number, C), (gl.to_tensor(0.0),) * C.rows
    for i in range(C.stages - 1):
        fill(start + i * C.smem.stage, (first + i) * C.step, walk, C)
    stage, spare = start, start + (C.stages - 1) * C.smem.stage
    for k in range(first * C.step, end, C.step):
        ptx.await_copies(C.stages - 2)
        convert_tables(stage, k, walk, C)
        barrier()  # all have filled this stage, and have left the spare one
        step = read_step(stage, thread, C)
        fill(spare, k + (C.stages - 1) * C.step, walk, C)
        if C.short_rows == 0:  # noqa: SIM114
            sums = multiply_rows(sums, step, C.rows, C)
        elif work.row_end - work.row > C.short_rows:
            sums = multiply_rows(sums, step, C.rows, C)
        else:
            sums = multiply_rows(sums, step, C.short_rows, C)
        stage, spare = gl.where(stage == start + (C.stages - 1) * C.smem.stage, start, stage + C.smem.stage), stage
    return sums


# The epilogue and the kernel.


@constexpr_function
def result_layout(columns: int):
    """A warp has whole blocks of the result."""
    return gl.BlockedLayout([1, 4], [128 // columns, columns // 4], [WARPS.value, 1], [1, 0])


@jit
def result_indices(C: gl.constexpr):
    LAYOUT: gl.constexpr = result_layout(C.columns)
    rows, columns = gl.arange(0, C.rows, gl.SliceLayout(1, LAYOUT)), gl.arange(0, C.columns, gl.SliceLayout(0, LAYOUT))
    return rows[:, None], columns[None, :]


@jit
def gather(sums, thread, C: gl.constexpr):
    """Each weight's results, with the spans added up in their order. The mainloop leaves no copy running."""
    start = ptx.shared_start()
    at = start + (thread.span * C.rows + thread.lane % 4 * 2) * C.smem.sums_row + thread.first_row * 4
    barrier()
    for tile in gl.static_range(0, C.rows, 8):
        for i in gl.static_range(2):
            ptx.store(at + (tile + i) * C.smem.sums_row, sums[tile + i : tile + 8 : 2])
    barrier()
    rows, columns = result_indices(C)
    results = ()
    for i in gl.static_range(C.weights):
        places = start + (rows * C.smem.sums_row + columns * 4) + i * C.columns * 4
        total = ptx.load_runs(places)
        for span in gl.static_range(1, C.step // C.span):
            total += ptx.load_runs(places + span * C.rows * C.smem.sums_row)
        results += (dequant.in_units_of_one(total, C.dequant),)
    return results


@jit
def arrange(tile, coords):
    return gl.convert_layout(tile, coords.rows.type.layout) if len(tile.shape) > 0 else tile


@jit
def finish(results, arguments, work, N, P: gl.constexpr, C: gl.constexpr):
    rows, columns = result_indices(C)
    coords = TileCoords(work.group, work.row + rows, work.column + columns, work.column, work.row_end, N)
    run_with(results, arguments, coords, P, fetch, arrange, put)


@jit
def dense(arguments, scratch, M, N, K, split_bits, thread, C: gl.constexpr):
    PART_SIZE: gl.constexpr = C.rows * C.columns * C.weights
    item = gl.program_id(0)
    tile = item >> split_bits
    if C.has_all_rows:
        work = WorkTile(tile * 0, tile * 0, M, tile * C.columns)
    else:
        i, j = tile_coords.tile_position(tile, tile_count(M, C.rows), tile_count(N, C.columns))
        work = WorkTile(tile * 0, i * C.rows, M, j * C.columns)
    first, last = tile_coords.split_steps(item, split_bits, tile_count(K, C.step))
    counter = tile_counter(scratch, tile, gl.num_programs(0), split_bits, PART_SIZE)
    results, finished = gather(mainloop(arguments, work, first, last, N, K, thread, C), thread, C), tile >= 0
    if split_bits > 0:
        rows, columns = result_indices(C)
        parts = scratch + (tile << split_bits) * PART_SIZE + (rows * C.columns + columns)
        finished, results = join_splits(results, parts, counter, item, split_bits, PART_SIZE)
    if finished:
        finish(results, arguments, work, N, C.epilogue, C)


@jit
def grouped(arguments, groups, M, N, K, thread, C: gl.constexpr):
    EACH_WARP: gl.constexpr = gl.BlockedLayout([tile_coords.WINDOW // 32], [32], [WARPS], [0])  # has all of a window
    tile, lanes = gl.program_id(0), gl.arange(0, tile_coords.WINDOW, EACH_WARP)
    cursor, live = GroupCursor(tile * 0, tile * 0, tile * 0), tile >= 0
    while live:
        work, cursor, _ = tile_coords.find_work(tile, cursor, groups, M, N, lanes, C.rows, C.columns, C.masked)
        live = work.row < work.row_end
        if work.group < groups.num_groups:
            results = gather(mainloop(arguments, work, 0, tile_count(K, C.step), N, K, thread, C), thread, C)
            barrier()  # the next tile's stages lie where the sums did
            finish(results, arguments, work, N, C.epilogue, C)
        elif C.rest is not None and live:
            finish((), arguments, WorkTile(groups.num_groups - 1, work.row, work.row_end, work.column), N, C.rest, C)
        tile += gl.num_programs(0)


@jit(do_not_specialize=[*UNSPECIALIZED, "N", "K"])
def mma_gemm_kernel(
    pointers, strides, numbers, scratch, sizes, sizes_stride, count, M, N, K, split_bits,
    C: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    # Triton puts its largest buffer first, which is this one. It declares shared memory only if it uses some itself.
    smem = gl.allocate_shared_memory(gl.int64, [C.smem.total // 8, 1], mbarrier.MBarrierLayout())
    mbarrier.init(smem.index(C.smem.total // 8 - 1), count=1)
    warp, lane = ptx.warp_number(), ptx.lane_number()
    thread = Thread(warp * 32 + lane, lane, warp % C.across * 32 + lane // 4 * OWN_ROWS, warp // C.across)
    pdl_wait(PDL)
    if sizes is None:
        dense(KernelArgs(pointers, strides, numbers), scratch, M, N, K, split_bits, thread, C)
    else:
        grouped(KernelArgs(pointers, strides, numbers), GroupSizes(sizes, sizes_stride, count), M, N, K, thread, C)
    keep_alive(smem)
