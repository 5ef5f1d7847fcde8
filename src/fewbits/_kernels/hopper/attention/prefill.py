"""Flash attention for a prefill, with or without pages. docs/internals/hopper-kernels.md draws its warps.

CTAs are persistent. Two consumer warpgroups, numbered `WG`, take 64 rows each through the keys that `producers` brings.
A consumer starts one tile's scores together with the values of the tile before, and then weighs those scores. The two
play ping-pong, so that one's exponentials hide behind the other's wgmmas.

FP8 has too little range for faint weights, and its wgmma too few bits for long sums. So where the values are multiplied
in FP8, each tile's weights have an offset of their own, and its product is a fresh one that is then added in float32.
"""

from typing import Any, NamedTuple

from fewbits._kernels import gluon
from fewbits._kernels.common.attention import flash, join
from fewbits._kernels.common.tile_eval import KernelArgs
from fewbits._kernels.gluon import gl, jit, warpgroup_mma, warpgroup_mma_wait
from fewbits._kernels.gluon.pipeline import pingpong_pass, pingpong_wait
from fewbits._kernels.hopper.attention import producers
from fewbits._kernels.hopper.attention.producers import KeyVectors, Pipelines, Work, converter, loader
from fewbits._kernels.hopper.attention.tiles import (
    WGMMA_M,
    at_step,
    await_full,
    beside,
    columns_of,
    query_coords,
    release,
    ring_of,
    row_maxima,
    shared_tiles,
    shared_vectors,
    thread_totals,
    wgmma_zeros,
)
from fewbits._kernels.runtime.pdl import pdl_wait

FAINTEST = gl.constexpr(32.0)  # in FP8, how far below a row's highest offset that of a tile may be
RUNS_OF_FOUR = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [8, 0], [0, 16], [0, 32], [0, 64]],
        [[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]],
        [[16, 0], [32, 0]],
        [],
        [64, 128],
    )
)
_TWO_BF16, _TWO_F16 = gl.constexpr("cvt.rn.bf16x2.f32 $0, $2, $1;"), gl.constexpr("cvt.rn.f16x2.f32 $0, $2, $1;")
_FOUR_E4M3 = gl.constexpr("""{ .reg .b16 l, h;
    cvt.rn.satfinite.e4m3x2.f32 l, $2, $1; cvt.rn.satfinite.e4m3x2.f32 h, $4, $3; mov.b32 $0, {l, h}; }""")


class Rows(NamedTuple):
    q: Any  # its tiles, which add up to the queries
    numbers: Any
    factors: Any


class Carried(NamedTuple):
    sums: Any
    words: Any  # of the weights whose values are yet to be added
    offset: Any
    totals: Any
    highest: Any  # in FP8: of the offsets so far
    rescale: Any  # in FP8: what the sums need before those values are added


@jit
def load_queries(work, block, staged, WG: gl.constexpr, P: gl.constexpr, C: gl.constexpr):
    SCORES: gl.constexpr = wgmma_zeros(C.step, C.q.dot).type.layout
    rows, columns = query_coords(WGMMA_M, C.q)
    loaded = flash.load_queries(work.arguments, block, WG * WGMMA_M + rows, columns, C)
    tiles, factors = flash.query_tiles(work.arguments, loaded, C)
    for i in gl.static_range(len(tiles)):
        staged.index(i).store(tiles[len(tiles) - 1 - i])  # the small part is summed first
    gluon.fence_async_shared()
    gluon.barrier()
    IN_REGISTERS: gl.constexpr = C.q.dot.is_fp8() and not C.v.dot.is_fp8() and P.converter_warps < 4
    q = ()
    for i in gl.static_range(len(tiles)):
        q += (staged.index(i).load(gl.DotOperandLayout(0, SCORES, 4)) if IN_REGISTERS else staged.index(i),)
    numbers = WG * WGMMA_M + gl.arange(0, WGMMA_M, gl.SliceLayout(1, SCORES))
    return Rows(q, numbers, gl.convert_layout(factors, gl.SliceLayout(1, SCORES)))


@jit
def start_scores(q, ring, step, C: gl.constexpr):
    k, products = at_step(ring.tiles, step).permute((1, 0)), wgmma_zeros(C.step, C.q.dot)
    for i in gl.static_range(len(q)):
        products = warpgroup_mma(q[i], k, products, use_acc=i > 0, is_async=True)
    return products


@jit
def tile_scores(work, products, vectors, walk, rows, i, step, EDGE: gl.constexpr, P: gl.constexpr, C: gl.constexpr):
    ALONG: gl.constexpr = gl.SliceLayout(0, products.type.layout)
    if C.k.token_scales:
        products *= at_step(vectors.k_scales, step).load(ALONG)[None, :]
    mask = 0 if C.mask is None else at_step(vectors.mask, step).load(ALONG)[None, :]
    scores = flash.scores_of(work.arguments, products, rows.factors[:, None], mask, C)
    if EDGE:
        visible = producers.is_visible(
            walk.block, rows.numbers[:, None], walk.top - i * C.step, columns_of(scores), P, C
        )
        scores = gl.where(visible, scores, flash.NO_SCORE)
    return scores


@jit
def next_offset(scores, factors, offset, highest, C: gl.constexpr):
    """This tile's, the highest so far, and what earlier weights are to be multiplied by."""
    own = flash.offset_for(row_maxima(scores), factors, C)
    highest = gl.maximum(highest, own)
    own = gl.maximum(own, highest - (FAINTEST / 2 if C.natural else FAINTEST)) if C.v.dot.is_fp8() else highest
    return own, highest, flash.weight_of(offset - own, C)


@jit
def packed(weights, C: gl.constexpr):
    """Words of weights. Carried round a loop as narrow floats, they would be taken apart and put together again."""
    if C.v.dot.is_fp8():  # in the order of `producers.transpose`
        even, odd = gl.split(weights.reshape(WGMMA_M, C.step // 16, 2, 4, 2).permute(0, 1, 3, 2, 4))
        first, third = gl.split(even)
        second, fourth = gl.split(odd)
        return gl.inline_asm_elementwise(_FOUR_E4M3, "=r,f,f,f,f", [first, second, third, fourth], gl.uint32, True, 1)
    else:
        PACK: gl.constexpr = _TWO_BF16 if C.v.dot == gl.bfloat16 else _TWO_F16
        pairs = gl.split(weights.reshape(WGMMA_M, C.step // 2, 2))
        return gl.inline_asm_elementwise(PACK, "=r,f,f", pairs, gl.uint32, True, 1)


@jit
def as_first_operand(words, sums, C: gl.constexpr):
    halves = gl.join(words.to(gl.uint16), (words >> 16).to(gl.uint16))
    if C.v.dot.is_fp8():
        weights = gl.join(halves.to(gl.uint8), (halves >> 8).to(gl.uint8)).to(gl.float8e4nv, bitcast=True)
    else:
        weights = halves.to(C.v.dot, bitcast=True)
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, sums.type.layout, 32 // C.v.dot.primitive_bitwidth)
    return gl.convert_layout(weights.reshape(WGMMA_M, C.step), OPERAND, True)


@jit
def start_values(weights, ring, step, sums, C: gl.constexpr):
    await_full(ring, step)
    if C.v.dot.is_fp8():
        v = at_step(ring.tiles, step).permute((1, 0))
        return warpgroup_mma(weights, v, gl.zeros_like(sums), use_acc=False, is_async=True)
    else:
        return warpgroup_mma(weights, at_step(ring.tiles, step), sums, is_async=True)


@jit
def await_values(pending, sums, rescale, C: gl.constexpr):
    product = warpgroup_mma_wait(0, deps=[pending])
    return gl.fma(sums, beside(rescale, sums)[:, None], product) if C.v.dot.is_fp8() else product


@jit
def mainloop(
    work, pipes, walk, rows, first_step, start, end, carried,
    EDGE: gl.constexpr, WG: gl.constexpr, P: gl.constexpr, C: gl.constexpr,
):  # fmt: skip
    sums, words, offset, totals, highest, rescale = carried
    for i in range(start, end):
        step, earlier = first_step + i, as_first_operand(words, sums, C)
        pingpong_wait(WG)
        products = start_scores(rows.q, pipes.k, step, C)
        pending = start_values(earlier, pipes.v, step - 1, sums, C)
        pingpong_pass(WG)
        products = warpgroup_mma_wait(1, deps=[products])
        scores = tile_scores(work, products, pipes.vectors, walk, rows, i, step, EDGE, P, C)
        offset, highest, shrink = next_offset(scores, rows.factors, offset, highest, C)
        # A branch here keeps ptxas from waiting for the values any sooner. Exponentials before that wait lose 8%.
        await_full(pipes.k, step + 1, i + 1 < walk.steps)
        sums, rescale = await_values(pending, sums, rescale, C), shrink
        release(pipes.k, step)
        release(pipes.v, step - 1)
        weights = flash.weights_of(scores, rows.factors, offset, C)
        totals = gl.fma(totals, beside(rescale, totals)[:, None], thread_totals(weights))
        if not C.v.dot.is_fp8():
            sums *= beside(rescale, sums)[:, None]
        words = packed(weights, C)
    return Carried(sums, words, offset, totals, highest, rescale)


@jit
def take_item(work, staged, pipes, walk, step, WG: gl.constexpr, P: gl.constexpr, C: gl.constexpr):
    rows, count = load_queries(work, walk.block, staged, WG, P, C), walk.steps
    sums, total = wgmma_zeros(C.v.width, C.v.dot), gl.zeros_like(rows.factors)
    highest, v_scale = total + flash.LEAST, flash.shared_scale(work.arguments, walk.block, C.v)
    if count > 0:
        await_full(pipes.k, step)
        products = warpgroup_mma_wait(0, deps=[start_scores(rows.q, pipes.k, step, C)])
        scores = tile_scores(work, products, pipes.vectors, walk, rows, 0, step, True, P, C)
        offset, highest, rescale = next_offset(scores, rows.factors, highest, highest, C)
        release(pipes.k, step)
        weights = flash.weights_of(scores, rows.factors, offset, C)
        carried = Carried(sums, packed(weights, C), offset, thread_totals(weights), highest, rescale)
        await_full(pipes.k, step + 1, count > 1)
        start, end = gl.maximum(walk.whole_start, 1), gl.maximum(walk.whole_end, 1)
        if C.causal:
            carried = mainloop(work, pipes, walk, rows, step, 1, start, carried, True, WG, P, C)
        carried = mainloop(work, pipes, walk, rows, step, start, end, carried, False, WG, P, C)
        if C.windowed or not C.page:
            carried = mainloop(work, pipes, walk, rows, step, end, count, carried, True, WG, P, C)
        sums, words, offset, totals, highest, rescale = carried
        pending = start_values(as_first_operand(words, sums, C), pipes.v, step + count - 1, sums, C)
        total = gl.convert_layout(gl.sum(totals, 1), total.type.layout, True)
        sums = await_values(pending, sums, rescale, C)
        release(pipes.v, step + count - 1)
        if C.v.dot.is_fp8():
            rescale = flash.weight_of(offset - highest, C)
            sums, total = sums * beside(rescale, sums)[:, None], total * rescale
    if C.v.scale is not None:
        sums *= v_scale
    if C.v.dot.is_fp8():  # the columns go back to their order, in which a thread has runs of four
        result = sums.reshape(WGMMA_M, 2, 64).permute(0, 2, 1).reshape(WGMMA_M, 128)
        result = gl.convert_layout(result, RUNS_OF_FOUR, True)
    else:
        result = sums
    last = flash.final_state(highest, total, rows.factors, C)
    numbers = beside(rows.numbers, result)
    state = flash.SoftmaxState(beside(last.offset, result), beside(last.total, result))
    if C.page:
        join.finish(work.arguments, work.own, walk.block, walk.part, numbers, columns_of(result), result, state, C)
    else:
        flash.store_result(work.arguments, walk.block, numbers, columns_of(result), result, state, C)


@jit
def consumer(work, staged, pipes, WG: gl.constexpr, P: gl.constexpr, C: gl.constexpr):
    pdl_wait(P.pdl)
    count, wave, step = producers.count_items(work, C), gl.to_tensor(0), gl.to_tensor(0)
    if WG == 1:
        pingpong_pass(WG)
    index = producers.receive_item(pipes.mailbox, wave)
    while index < count:
        walk = producers.walk_of(work, index, C)
        take_item(work, staged, pipes, walk, step, WG, P, C)
        wave, step = wave + 1, step + walk.steps
        index = producers.receive_item(pipes.mailbox, wave)


@jit
def pipelines(k, v, P: gl.constexpr, C: gl.constexpr):
    K_FILLERS: gl.constexpr = 2 if (C.k.token_scales or C.mask is not None) and not C.k.dequantized else 1
    keys = ring_of(shared_tiles(P.stages, C.step, C.k.width, C.k.dot), K_FILLERS, 2)
    if C.v.dot.is_fp8():
        values = ring_of(shared_tiles(P.stages, C.v.width, C.step, C.v.dot, producers.SLICE), 1, 2)
    else:
        values = ring_of(shared_tiles(P.stages, C.step, C.v.width, C.v.dot), 1, 2)
    stored_k = ring_of(shared_tiles(2, C.step, C.k.width, k.dtype), 1, 1) if C.k.dequantized else keys
    stored_v = ring_of(shared_tiles(2, C.step, C.v.width, v.dtype), 1, 1) if P.converts_v else values
    vectors = KeyVectors(shared_vectors(P.stages, C.step), shared_vectors(P.stages, C.step), shared_vectors(1, C.step))
    mailbox = ring_of(shared_vectors(2, 1, gl.int32), 1, 3 if P.converter_warps else 2)
    return Pipelines(keys, values, stored_k, stored_v, vectors, mailbox)


@jit(do_not_specialize=["section"])
def prefill_attention_kernel(
    k, v, pointers, strides, numbers, extents, scratch, bounds, section, P: gl.constexpr, C: gl.constexpr
):
    work = Work(KernelArgs(pointers, strides, numbers), join.pass_of(scratch, bounds), flash.sizes_of(extents), section)
    PARTS: gl.constexpr = 2 if C.q.dot.is_fp8() and C.q.scale is None else 1
    upper, lower = shared_tiles(PARTS, WGMMA_M, C.q.width, C.q.dot), shared_tiles(PARTS, WGMMA_M, C.q.width, C.q.dot)
    pipes = pipelines(k, v, P, C)
    gluon.fence_async_shared()  # TMA must see the barriers initialised
    if P.converter_warps == 0:
        gl.warp_specialize(
            [
                (consumer, (work, upper, pipes, 0, P, C)),
                (consumer, (work, lower, pipes, 1, P, C)),
                (loader, (work, k, v, pipes, P, C)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (consumer, (work, upper, pipes, 0, P, C)),
                (consumer, (work, lower, pipes, 1, P, C)),
                (converter, (work, pipes, P, C)),
                (loader, (work, k, v, pipes, P, C)),
            ],
            [4, P.converter_warps, 1],
            [232, 40, 40] if P.converter_warps == 2 else [224, 40, 24],
        )
