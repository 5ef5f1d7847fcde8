"""Flash attention for a prefill, on sm90. docs/internals/hopper-kernels.md draws its warps.

A producer reads the KV cache by TMA into two pipelines, of keys and of values. Two consumer warpgroups, numbered `WG`,
take 64 rows each through them. A consumer starts one tile's scores together with the values of the tile before, and
then weighs those scores. The two play ping-pong, so that one's exponentials hide behind the other's wgmmas.

Tiles of keys are counted back from the last key in use. TMA reads zeros before the first, so what lies past the last
is never read, and causal rows meet their diagonal in as few tiles as they can.

The producer is a warpgroup, which dequantizes keys exactly, and values with their scales. What belongs to each key,
its scale and its mask, travels with the keys' stage.
"""

from collections import namedtuple
from typing import Any, NamedTuple

from fewbits._kernels import gluon
from fewbits._kernels.common.attention import flash
from fewbits._kernels.common.attention.arguments import UNSPECIALIZED
from fewbits._kernels.common.codecs import as_f16
from fewbits._kernels.common.tile_eval import KernelArgs
from fewbits._kernels.gluon import gl, jit, mbarrier, warpgroup_mma, warpgroup_mma_wait
from fewbits._kernels.gluon.pipeline import barriers, pingpong_pass, pingpong_wait
from fewbits._kernels.hopper.gemm.config import WGMMA_M
from fewbits._kernels.hopper.gemm.dequant import halves_of
from fewbits._kernels.runtime.pdl import pdl_wait

STAGES = gl.constexpr(2)  # a third gains nothing
SLICE = gl.constexpr(32)  # the keys that are dequantized at once, to spare the producer's registers
KeyVectors = namedtuple("KeyVectors", "k_scales mask v_scales")


class KvPipeline(NamedTuple):
    tiles: Any  # as they are multiplied
    full: Any
    raw: Any  # as they are stored, where they are dequantized
    arrived: Any  # the barriers of those


class KvPipelines(NamedTuple):
    k: KvPipeline
    v: KvPipeline
    empty: Any  # step i has finished with its keys, and with the values of the step before


class KeyWalk(NamedTuple):
    block: flash.QueryBlock
    rows: Any
    top: Any  # the first key of the last tile, which is taken first
    num_tiles: Any


@jit
def find_block(arguments, sizes, section, C: gl.constexpr):
    """The block, its tiles and their shift. In a section of heads, whose keys stay cached, later rows start first."""
    down = gl.cdiv(sizes.queries * C.group, C.rows)
    first, item = gl.program_id(0) // (section * down) * section, gl.program_id(0) % (section * down)
    heads = gl.minimum(section, gl.num_programs(0) // down - first)
    block = flash.query_block(arguments, first + item % heads, (down - 1 - item // heads) * C.rows, sizes, C)
    shift = -block.num_keys & C.step - 1
    return block, flash.key_tiles(block, shift, C), shift


@jit
def start_load(descriptor, block, key, done, tile, wanted=True):
    mbarrier.expect(done, descriptor.block_type.nbytes, wanted)
    target = gluon.reinterpret(tile, descriptor.dtype, descriptor.block_shape, descriptor.layout)
    gluon.tma_load(descriptor, [block.batch, block.kv_head, key, 0], done, target, wanted)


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
                wide = values.to(gl.float32)
                values = (wide * scales.slice(first, SLICE).load(gl.SliceLayout(1, LAYOUT))[:, None]).to(X.dot)
            if first + SLICE < C.step:
                codes = raw.index(stage).slice(first + SLICE, SLICE).load(LAYOUT)
            tiles.index(stage).slice(first, SLICE).store(values)
        gluon.fence_async_shared()  # before wgmma reads what was written, and before TMA overwrites what was read
        gluon.barrier()
        mbarrier.arrive(full.index(stage))
        start_load(descriptor, block, key - STAGES * C.step, arrived.index(stage), raw.index(stage), i + STAGES < count)
    else:
        start_load(descriptor, block, key, full.index(stage), tiles.index(stage))


@jit
def key_vectors(arguments, block, key, C: gl.constexpr):
    """Keys before the first borrow the first one's."""
    keys = gl.maximum(key + gl.arange(0, C.step, gl.BlockedLayout([1], [32], [4], [0])), 0)
    k, mask, v = keys, keys, keys
    if C.k.token_scales:
        k = flash.scales_of(arguments, block.batch, block.kv_head, keys, C.k)
    if C.mask is not None:
        mask = gl.load(flash.tile_ptrs(arguments, block.batch, block.kv_head * 0, block.kv_head * 0, keys, C.mask))
    if C.v.token_scales:
        v = flash.scales_of(arguments, block.batch, block.kv_head, keys, C.v)
    return KeyVectors(k, mask, v)


@jit
def kv_producer(arguments, k, v, pipes, vectors, sizes, section, C: gl.constexpr):
    pdl_wait(C.pdl)
    block, tiles, shift = find_block(arguments, sizes, section, C)
    first, _, _, last = tiles
    count, top = last - first, (last - 1) * C.step - shift
    if count > 0:
        for i in gl.static_range(STAGES):
            for is_v in gl.static_range(2):
                if C.v.dequantized if is_v else C.k.dequantized:
                    descriptor, pipe = (v, pipes.v) if is_v else (k, pipes.k)
                    start_load(descriptor, block, top - i * C.step, pipe.arrived.index(i), pipe.raw.index(i), i < count)
        ahead = key_vectors(arguments, block, top, C)
        for i in range(count + 1):
            stage, key = i % STAGES, top - i * C.step
            mbarrier.wait(pipes.empty.index(stage), i // STAGES & 1 ^ 1)
            if i < count:
                if C.k.token_scales:
                    vectors.k_scales.index(stage).store(ahead.k_scales)
                if C.mask is not None:
                    vectors.mask.index(stage).store(ahead.mask.to(gl.float32))
                if C.v.token_scales:
                    vectors.v_scales.index(stage).store(ahead.v_scales)
                gluon.barrier()
                ahead = key_vectors(arguments, block, key - C.step, C)
                produce_tile(k, pipes.k, block, key, i, count, None, C.k, False, C)
            if i > 0:
                scales = vectors.v_scales.index(stage ^ 1)
                produce_tile(v, pipes.v, block, key + C.step, i - 1, count, scales, C.v, C.v.token_scales, C)


@jit
def zeros(COLUMNS: gl.constexpr, TYPE: gl.constexpr):
    MMA_K: gl.constexpr = 256 // TYPE.primitive_bitwidth
    return gl.zeros((WGMMA_M, COLUMNS), gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, MMA_K]))


@jit
def start_scores(q, pipe, i, C: gl.constexpr):
    k = pipe.tiles.index(i % STAGES).permute((1, 0))
    return warpgroup_mma(q, k, zeros(C.step, C.q.dot), use_acc=False, is_async=True)


@jit
def await_tile(pipe, i, wanted=True):
    mbarrier.wait(pipe.full.index(i % STAGES), i // STAGES & 1, wanted)


@jit
def beside(vector, tile):
    return gl.convert_layout(vector, gl.SliceLayout(1, tile.type.layout), True)


@jit
def tile_scores(arguments, products, vectors, walk, i, factors, offset, EDGE: gl.constexpr, C: gl.constexpr):
    """The scores, and what `raise_offset` gives for them."""
    block, rows, top, _ = walk
    ALONG: gl.constexpr = gl.SliceLayout(0, products.type.layout)
    if C.k.token_scales:
        products *= vectors.k_scales.index(i % STAGES).load(ALONG)[None, :]
    mask = 0 if C.mask is None else vectors.mask.index(i % STAGES).load(ALONG)[None, :]
    scores = flash.scores_of(arguments, products, factors[:, None], mask, C)
    if EDGE:
        keys = top - i * C.step + gl.arange(0, C.step, ALONG)
        scores = gl.where(flash.is_visible(block, rows[:, None], keys[None, :], C), scores, flash.NO_SCORE)
    # A thread's share of a row is taken in four chains at once, since nothing else can start until they end.
    largest = gl.max(gl.max(scores.reshape(WGMMA_M, C.step // 16, 16), 1), 1)
    offset, rescale = flash.raise_offset(offset, beside(largest, scores), factors, C)
    return scores, offset, rescale


@jit
def thread_totals(weights, C: gl.constexpr):
    """Sums that need no other thread."""
    return gl.sum(weights.reshape(WGMMA_M, C.step // 8, 8), 1)


@jit
def paired(weights, C: gl.constexpr):
    """Words of two weights. Carried round a loop as 16-bit floats, they would be taken apart and put together again."""
    PACK: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if C.v.dot == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    pairs = gl.split(weights.reshape(WGMMA_M, C.step // 2, 2))
    return gl.inline_asm_elementwise(PACK, "=r,f,f", pairs, gl.uint32, True, 1)


@jit
def as_first_operand(words, sums, C: gl.constexpr):
    low, high = halves_of(words)
    weights = gl.join(low, high).to(C.v.dot, bitcast=True).reshape(WGMMA_M, C.step)
    return gl.convert_layout(weights, gl.DotOperandLayout(0, sums.type.layout, 2), True)


@jit
def mainloop(
    arguments, q, pipes, vectors, walk, start, end, factors, carried,
    EDGE: gl.constexpr, WG: gl.constexpr, C: gl.constexpr,
):  # fmt: skip
    sums, words, offset, totals = carried
    for i in range(start, end):
        earlier = as_first_operand(words, sums, C)
        pingpong_wait(WG)
        products = start_scores(q, pipes.k, i, C)
        await_tile(pipes.v, i - 1)
        pending = warpgroup_mma(earlier, pipes.v.tiles.index((i - 1) % STAGES), sums, is_async=True)
        pingpong_pass(WG)
        products = warpgroup_mma_wait(1, deps=[products])
        scores, offset, rescale = tile_scores(arguments, products, vectors, walk, i, factors, offset, EDGE, C)
        # A branch here keeps ptxas from waiting for the values any sooner. With 16-bit scores that gains 2%, and
        # with FP8 it loses 5%.
        if not C.q.dot.is_fp8():
            await_tile(pipes.k, i + 1, i + 1 < walk.num_tiles)
        sums = warpgroup_mma_wait(0, deps=[pending])
        mbarrier.arrive(pipes.empty.index(i % STAGES))
        weights = flash.weights_of(scores, factors, offset, C)
        sums *= beside(rescale, sums)[:, None]
        totals = gl.fma(totals, beside(rescale, totals)[:, None], thread_totals(weights, C))
        words = paired(weights, C)
        if C.q.dot.is_fp8():
            await_tile(pipes.k, i + 1, i + 1 < walk.num_tiles)
    return sums, words, offset, totals


@jit
def consumer(arguments, queries, pipes, vectors, sizes, section, WG: gl.constexpr, C: gl.constexpr):
    pdl_wait(C.pdl)
    block, tiles, shift = find_block(arguments, sizes, section, C)
    first, whole_first, whole_last, last = tiles
    RUN: gl.constexpr = 16 if C.q.scale is not None else 8
    LOADED: gl.constexpr = gl.BlockedLayout([1, RUN], [32 * RUN // C.q.width, C.q.width // RUN], [4, 1], [1, 0])
    SCORES: gl.constexpr = zeros(C.step, C.q.dot).type.layout
    DOWN: gl.constexpr = gl.SliceLayout(1, SCORES)
    columns = gl.arange(0, C.q.width, gl.SliceLayout(0, LOADED))[None, :]
    loaded_rows = WG * WGMMA_M + gl.arange(0, WGMMA_M, gl.SliceLayout(1, LOADED))
    tile, factors = flash.query_tile(arguments, block, loaded_rows, columns, C)
    queries.index(WG).store(tile)
    gluon.fence_async_shared()
    gluon.barrier()
    q = queries.index(WG).load(gl.DotOperandLayout(0, SCORES, 4)) if C.q.dot.is_fp8() else queries.index(WG)
    rows, factors = WG * WGMMA_M + gl.arange(0, WGMMA_M, DOWN), gl.convert_layout(factors, DOWN)
    sums, offset = zeros(C.v.width, C.v.dot), gl.full((WGMMA_M,), flash.LEAST, gl.float32, DOWN)
    total, count = gl.zeros_like(offset), last - first
    if count > 0:
        walk = KeyWalk(block, rows, (last - 1) * C.step - shift, count)
        if WG == 1:
            pingpong_pass(WG)
        await_tile(pipes.k, 0)
        products = warpgroup_mma_wait(0, deps=[start_scores(q, pipes.k, 0, C)])
        scores, offset, _ = tile_scores(arguments, products, vectors, walk, 0, factors, offset, True, C)
        mbarrier.arrive(pipes.empty.index(0))
        weights = flash.weights_of(scores, factors, offset, C)
        carried = (sums, paired(weights, C), offset, thread_totals(weights, C))
        await_tile(pipes.k, 1, count > 1)
        start, end = gl.maximum(last - whole_last, 1), gl.maximum(last - whole_first, 1)
        if C.causal:
            carried = mainloop(arguments, q, pipes, vectors, walk, 1, start, factors, carried, True, WG, C)
        carried = mainloop(arguments, q, pipes, vectors, walk, start, end, factors, carried, False, WG, C)
        carried = mainloop(arguments, q, pipes, vectors, walk, end, count, factors, carried, True, WG, C)
        sums, words, offset, totals = carried
        await_tile(pipes.v, count - 1)
        sums = warpgroup_mma(as_first_operand(words, sums, C), pipes.v.tiles.index((count - 1) % STAGES), sums)
        total = gl.convert_layout(gl.sum(totals, 1), DOWN, True)
    columns = gl.arange(0, C.v.width, gl.SliceLayout(0, sums.type.layout))[None, :]
    result_rows, state = beside(rows, sums), flash.SoftmaxState(beside(offset, sums), beside(total, sums))
    flash.store_result(arguments, block, result_rows, columns, sums, state, C)


@jit
def tiles_of(COUNT: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr, TYPE: gl.constexpr):
    BITS: gl.constexpr = TYPE.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(min(WIDTH * BITS // 8, 128), BITS, 2)
    return gl.allocate_shared_memory(TYPE, [COUNT, ROWS, WIDTH], LAYOUT)


@jit
def staged_vector(C: gl.constexpr):
    return gl.allocate_shared_memory(gl.float32, [STAGES, C.step], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@jit
def kv_pipeline(descriptor, X: gl.constexpr, C: gl.constexpr):
    tiles, full = tiles_of(STAGES, C.step, X.width, X.dot), barriers(STAGES, 1)
    if X.dequantized:
        return KvPipeline(tiles, full, tiles_of(STAGES, C.step, X.width, descriptor.dtype), barriers(STAGES, 1))
    else:
        return KvPipeline(tiles, full, tiles, full)


@jit(do_not_specialize=[*UNSPECIALIZED, "section"])
def prefill_attention_kernel(k, v, pointers, strides, numbers, heads, queries, keys, window, section, C: gl.constexpr):
    arguments, sizes = KernelArgs(pointers, strides, numbers), flash.AttentionSizes(heads, queries, keys, window)
    q = tiles_of(2, WGMMA_M, C.q.width, C.q.dot)
    pipes = KvPipelines(kv_pipeline(k, C.k, C), kv_pipeline(v, C.v, C), barriers(STAGES, 2))
    vectors = KeyVectors(staged_vector(C), staged_vector(C), staged_vector(C))
    gluon.fence_async_shared()  # TMA must see the barriers initialised
    gl.warp_specialize(
        [
            (consumer, (arguments, q, pipes, vectors, sizes, section, 0, C)),
            (consumer, (arguments, q, pipes, vectors, sizes, section, 1, C)),
            (kv_producer, (arguments, k, v, pipes, vectors, sizes, section, C)),
        ],
        [4, 4],
        [232, 40],
    )
