"""Flash attention for many queries, on sm90.

A feeder fills two rings of shared memory, of keys and of values, by TMA. Two warpgroups take 64 rows each through
them. A warpgroup starts one tile's scores together with the values of the tile before, and then weighs those
scores. The two start by turns, so that one's exponentials hide behind the other's products.

Tiles of keys are counted back from the last key in use. TMA reads zeros before the first, so what lies past the last
is never read, and causal rows meet their diagonal in as few tiles as they can.

Where an operand is dequantized the feeder is a warpgroup. It converts keys exactly, and values with their scales. What
belongs to each key, its scale and its mask, travels with the keys' stage.
"""

from fewbits._kernels.common.attention.arguments import UNSPECIALIZED
from fewbits._kernels.common.attention.online_softmax import (
    LEAST,
    NO_SCORE,
    is_visible,
    key_tiles,
    query_block,
    query_tile,
    raise_offset,
    scales_of,
    scores_of,
    store_result,
    tile_ptrs,
    weights_of,
)
from fewbits._kernels.common.codecs import as_f16
from fewbits._kernels.gluon import (
    barrier,
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    reinterpret,
    tma_load,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from fewbits._kernels.gluon.pipeline import barriers, pingpong_pass, pingpong_wait
from fewbits._kernels.hopper.gemm.config import WGMMA_M
from fewbits._kernels.hopper.gemm.dequant import halves_of
from fewbits._kernels.runtime.pdl import pdl_wait

STAGES = gl.constexpr(2)
SLICE = gl.constexpr(32)  # the keys that are dequantized at once, to spare the feeder's registers


@jit
def find_block(arguments, sizes, section, C: gl.constexpr):
    """The job, its tiles, and its shift. Within a section of heads, whose keys stay cached, later rows start first."""
    down = gl.cdiv(sizes[1] * C.group, C.rows)
    first, item = gl.program_id(0) // (section * down) * section, gl.program_id(0) % (section * down)
    heads = gl.minimum(section, gl.num_programs(0) // down - first)
    block = query_block(arguments, first + item % heads, (down - 1 - item // heads) * C.rows, sizes, C)
    shift = -block[4] & C.step - 1
    return block, key_tiles(block, shift, C), shift


@jit
def start_load(descriptor, block, key, done, tile, wanted=True):
    mbarrier.expect(done, descriptor.block_type.nbytes, wanted)
    target = reinterpret(tile, descriptor.dtype, descriptor.block_shape, descriptor.layout)
    tma_load(descriptor, [block[0], block[1], key, 0], done, target, wanted)


@jit
def produce_tile(
    descriptor, pipe, block, key, i, count, scales, X: gl.constexpr, SCALED: gl.constexpr, C: gl.constexpr
):
    """Tile `i` of k or v, whose stage is empty."""
    tiles, full, raw, arrived = pipe
    stage = i % STAGES
    if X.dequantized:
        ALONG: gl.constexpr = X.width // 8
        LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [32 // ALONG, ALONG], [4, 1], [1, 0])
        mbarrier.wait(arrived.index(stage), i // STAGES & 1)
        codes = raw.index(stage).slice(0, SLICE).load(LAYOUT)
        for first in gl.static_range(0, C.step, SLICE):
            values = as_f16(codes, X.data.storage, True)
            if SCALED:
                values = (
                    values.to(gl.float32) * scales.slice(first, SLICE).load(gl.SliceLayout(1, LAYOUT))[:, None]
                ).to(X.dot)
            if first + SLICE < C.step:
                codes = raw.index(stage).slice(first + SLICE, SLICE).load(LAYOUT)
            tiles.index(stage).slice(first, SLICE).store(values)
        fence_async_shared()  # before wgmma reads what was written, and before TMA overwrites what was read
        barrier()
        mbarrier.arrive(full.index(stage))
        start_load(descriptor, block, key - STAGES * C.step, arrived.index(stage), raw.index(stage), i + STAGES < count)
    else:
        start_load(descriptor, block, key, full.index(stage), tiles.index(stage))


@jit
def key_vectors(arguments, block, key, C: gl.constexpr):
    """A tile's scales of k, its mask and its scales of v. Keys before the first borrow the first one's."""
    keys = gl.maximum(key + gl.arange(0, C.step, gl.BlockedLayout([1], [32], [4], [0])), 0)
    k, mask, v = keys, keys, keys
    if C.k.token_scales:
        k = scales_of(arguments, block[0], block[1], keys, C.k)
    if C.mask is not None:
        mask = gl.load(tile_ptrs(arguments, block[0], block[1] * 0, block[1] * 0, keys, C.mask))
    if C.v.token_scales:
        v = scales_of(arguments, block[0], block[1], keys, C.v)
    return k, mask, v


@jit
def kv_producer(arguments, descriptors, pipes, vectors, sizes, section, C: gl.constexpr):
    pdl_wait(C.pdl)
    block, tiles, shift = find_block(arguments, sizes, section, C)
    count, top = tiles[3] - tiles[0], (tiles[3] - 1) * C.step - shift
    if count > 0:
        for i in gl.static_range(STAGES):
            for x in gl.static_range(2):
                if C.v.dequantized if x else C.k.dequantized:
                    raw, arrived = pipes[x][2:]
                    start_load(descriptors[x], block, top - i * C.step, arrived.index(i), raw.index(i), i < count)
        ahead = key_vectors(arguments, block, top, C)
        for i in range(count + 1):
            stage, key = i % STAGES, top - i * C.step
            mbarrier.wait(pipes[2].index(stage), i // STAGES & 1 ^ 1)
            if i < count:
                if C.k.token_scales:
                    vectors[0].index(stage).store(ahead[0])
                if C.mask is not None:
                    vectors[1].index(stage).store(ahead[1].to(gl.float32))
                if C.v.token_scales:
                    vectors[2].index(stage).store(ahead[2])
                barrier()
                ahead = key_vectors(arguments, block, key - C.step, C)
                produce_tile(descriptors[0], pipes[0], block, key, i, count, None, C.k, False, C)
            if i > 0:
                scales = vectors[2].index(stage ^ 1)
                produce_tile(
                    descriptors[1], pipes[1], block, key + C.step, i - 1, count, scales, C.v, C.v.token_scales, C
                )


@jit
def zeros(COLUMNS: gl.constexpr, TYPE: gl.constexpr):
    DEPTH: gl.constexpr = 256 // TYPE.primitive_bitwidth
    return gl.zeros((WGMMA_M, COLUMNS), gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, DEPTH]))


@jit
def start_scores(q, pipe, i, C: gl.constexpr):
    k = pipe[0].index(i % STAGES).permute((1, 0))
    return warpgroup_mma(q, k, zeros(C.step, C.q.dot), use_acc=False, is_async=True)


@jit
def await_tile(pipe, i, wanted=True):
    mbarrier.wait(pipe[1].index(i % STAGES), i // STAGES & 1, wanted)


@jit
def beside(vector, tile):
    return gl.convert_layout(vector, gl.SliceLayout(1, tile.type.layout), True)


@jit
def tile_scores(arguments, products, vectors, where, i, factors, offset, EDGE: gl.constexpr, C: gl.constexpr):
    """The scores, and what `raise_offset` gives for them."""
    block, rows, top, _ = where
    ALONG: gl.constexpr = gl.SliceLayout(0, products.type.layout)
    if C.k.token_scales:
        products *= vectors[0].index(i % STAGES).load(ALONG)[None, :]
    mask = 0 if C.mask is None else vectors[1].index(i % STAGES).load(ALONG)[None, :]
    scores = scores_of(arguments, products, factors[:, None], mask, C)
    if EDGE:
        keys = top - i * C.step + gl.arange(0, C.step, ALONG)
        scores = gl.where(is_visible(block, rows[:, None], keys[None, :], C), scores, NO_SCORE)
    # A thread's share of a row is taken in four chains at once, since nothing else can start until they end.
    largest = gl.max(gl.max(scores.reshape(WGMMA_M, C.step // 16, 16), 1), 1)
    offset, rescale = raise_offset(offset, beside(largest, scores), factors, C)
    return scores, offset, rescale


@jit
def thread_totals(weights, C: gl.constexpr):
    """Sums that need no other thread."""
    return gl.sum(weights.reshape(WGMMA_M, C.step // 8, 8), 1)


@jit
def paired(weights, C: gl.constexpr):
    """Words of two weights. Carried round a loop as 16-bit floats, they would be taken apart and put together again."""
    PACK: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if C.v.dot == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(
        PACK, "=r,f,f", gl.split(weights.reshape(WGMMA_M, C.step // 2, 2)), gl.uint32, True, 1
    )


@jit
def as_first_operand(words, sums, C: gl.constexpr):
    low, high = halves_of(words)
    weights = gl.join(low, high).to(C.v.dot, bitcast=True).reshape(WGMMA_M, C.step)
    return gl.convert_layout(weights, gl.DotOperandLayout(0, sums.type.layout, 2), True)


@jit
def mainloop(
    arguments,
    q,
    pipes,
    vectors,
    where,
    span,
    factors,
    carried,
    EDGE: gl.constexpr,
    GROUP: gl.constexpr,
    C: gl.constexpr,
):
    sums, words, offset, totals = carried
    for i in range(span[0], span[1]):
        earlier = as_first_operand(words, sums, C)
        pingpong_wait(GROUP)
        products = start_scores(q, pipes[0], i, C)
        await_tile(pipes[1], i - 1)
        pending = warpgroup_mma(earlier, pipes[1][0].index((i - 1) % STAGES), sums, is_async=True)
        pingpong_pass(GROUP)
        products = warpgroup_mma_wait(1, deps=[products])
        scores, offset, rescale = tile_scores(arguments, products, vectors, where, i, factors, offset, EDGE, C)
        # A branch here keeps ptxas from waiting for the values any sooner. With 16-bit scores that gains 2%, and
        # with FP8 it loses 5%.
        if not C.q.dot.is_fp8():
            await_tile(pipes[0], i + 1, i + 1 < where[3])
        sums = warpgroup_mma_wait(0, deps=[pending])
        mbarrier.arrive(pipes[2].index(i % STAGES))
        weights = weights_of(scores, factors, offset, C)
        sums *= beside(rescale, sums)[:, None]
        totals = gl.fma(totals, beside(rescale, totals)[:, None], thread_totals(weights, C))
        words = paired(weights, C)
        if C.q.dot.is_fp8():
            await_tile(pipes[0], i + 1, i + 1 < where[3])
    return sums, words, offset, totals


@jit
def consumer(arguments, queries, pipes, vectors, sizes, section, GROUP: gl.constexpr, C: gl.constexpr):
    pdl_wait(C.pdl)
    block, tiles, shift = find_block(arguments, sizes, section, C)
    first, whole_first, whole_last, last = tiles
    RUN: gl.constexpr = 16 if C.q.scale is not None else 8
    LOADED: gl.constexpr = gl.BlockedLayout([1, RUN], [32 * RUN // C.q.width, C.q.width // RUN], [4, 1], [1, 0])
    SCORES: gl.constexpr = zeros(C.step, C.q.dot).type.layout
    DOWN: gl.constexpr = gl.SliceLayout(1, SCORES)
    columns = gl.arange(0, C.q.width, gl.SliceLayout(0, LOADED))[None, :]
    tile, factors = query_tile(
        arguments, block, GROUP * WGMMA_M + gl.arange(0, WGMMA_M, gl.SliceLayout(1, LOADED)), columns, C
    )
    queries.index(GROUP).store(tile)
    fence_async_shared()
    barrier()
    q = queries.index(GROUP).load(gl.DotOperandLayout(0, SCORES, 4)) if C.q.dot.is_fp8() else queries.index(GROUP)
    rows, factors = GROUP * WGMMA_M + gl.arange(0, WGMMA_M, DOWN), gl.convert_layout(factors, DOWN)
    sums, offset = zeros(C.v.width, C.v.dot), gl.full((WGMMA_M,), LEAST, gl.float32, DOWN)
    total, count = gl.zeros_like(offset), last - first
    if count > 0:
        where = (block, rows, (last - 1) * C.step - shift, count)
        if GROUP == 1:
            pingpong_pass(GROUP)
        await_tile(pipes[0], 0)
        products = warpgroup_mma_wait(0, deps=[start_scores(q, pipes[0], 0, C)])
        scores, offset, _ = tile_scores(arguments, products, vectors, where, 0, factors, offset, True, C)
        mbarrier.arrive(pipes[2].index(0))
        weights = weights_of(scores, factors, offset, C)
        carried = (sums, paired(weights, C), offset, thread_totals(weights, C))
        await_tile(pipes[0], 1, count > 1)
        start, end = gl.maximum(last - whole_last, 1), gl.maximum(last - whole_first, 1)
        if C.causal:
            carried = mainloop(arguments, q, pipes, vectors, where, (1, start), factors, carried, True, GROUP, C)
        carried = mainloop(arguments, q, pipes, vectors, where, (start, end), factors, carried, False, GROUP, C)
        carried = mainloop(arguments, q, pipes, vectors, where, (end, count), factors, carried, True, GROUP, C)
        sums, words, offset, totals = carried
        await_tile(pipes[1], count - 1)
        sums = warpgroup_mma(as_first_operand(words, sums, C), pipes[1][0].index((count - 1) % STAGES), sums)
        total = gl.convert_layout(gl.sum(totals, 1), DOWN, True)
    columns = gl.arange(0, C.v.width, gl.SliceLayout(0, sums.type.layout))[None, :]
    store_result(arguments, block, beside(rows, sums), columns, sums, (beside(offset, sums), beside(total, sums)), C)


@jit
def tiles_of(COUNT: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr, TYPE: gl.constexpr):
    BITS: gl.constexpr = TYPE.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(min(WIDTH * BITS // 8, 128), BITS, 2)
    return gl.allocate_shared_memory(TYPE, [COUNT, ROWS, WIDTH], LAYOUT)


@jit
def kv_pipeline(descriptor, X: gl.constexpr, C: gl.constexpr):
    """The tiles as they are multiplied and as they are stored, each with the barriers that say that one is there."""
    pipe = (tiles_of(STAGES, C.step, X.width, X.dot), barriers(STAGES, 1))
    return pipe + (
        (tiles_of(STAGES, C.step, X.width, descriptor.dtype), barriers(STAGES, 1)) if X.dequantized else pipe
    )


@jit(do_not_specialize=[*UNSPECIALIZED, "section"])
def prefill_attention_kernel(k, v, pointers, strides, numbers, heads, queries, keys, window, section, C: gl.constexpr):
    arguments, sizes = (pointers, strides, numbers), (heads, queries, keys, window)
    q, vectors = tiles_of(2, WGMMA_M, C.q.width, C.q.dot), ()
    # The last says that step i has finished with its keys, and with the values of the step before.
    pipes = (kv_pipeline(k, C.k, C), kv_pipeline(v, C.v, C), barriers(STAGES, 2))
    for _ in gl.static_range(3):
        vectors += (gl.allocate_shared_memory(gl.float32, [STAGES, C.step], gl.SwizzledSharedLayout(1, 1, 1, [0])),)
    fence_async_shared()  # TMA must see the barriers initialised
    gl.warp_specialize(
        [
            (consumer, (arguments, q, pipes, vectors, sizes, section, 0, C)),
            (consumer, (arguments, q, pipes, vectors, sizes, section, 1, C)),
            (kv_producer, (arguments, (k, v), pipes, vectors, sizes, section, C)),
        ],
        [4, 4],
        [232, 40],
    )
