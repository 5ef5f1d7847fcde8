"""MLA for many heads: 64 rows by keys of 576, whose first 512 columns are the values.

The sums of 64 rows fill the registers of two warpgroups, which take half of the columns each. The first also computes
the scores and their softmax. It hands the weights to the second in the place of the keys' last 64 columns, which have
then been used. A producer warpgroup copies the pages, or takes bytes through its registers to dequantize them.
"""

from collections import namedtuple

from fewbits._kernels import gluon
from fewbits._kernels.common.attention import flash, join
from fewbits._kernels.common.tile_eval import KernelArgs
from fewbits._kernels.gluon import gl, jit, mbarrier, warpgroup_mma, warpgroup_mma_wait
from fewbits._kernels.gluon.pipeline import barriers
from fewbits._kernels.hopper.attention import gather, stream
from fewbits._kernels.hopper.attention.tiles import (
    Ring,
    at_step,
    await_empty,
    await_full,
    beside,
    columns_of,
    query_coords,
    release,
    row_maxima,
    shared_tiles,
    shared_vectors,
    thread_totals,
    wgmma_zeros,
)
from fewbits._kernels.runtime.pdl import pdl_wait

HALF, TAIL = gl.constexpr(256), gl.constexpr(64)
QUERIES_AT_ONCE = gl.constexpr(32)
Handed = namedtuple("Handed", "rescale offset total unit")  # to the second consumer, for each stage and row
Buffers = namedtuple("Buffers", "q q_tail factors keys weights handed k_scales v_scales")


@jit
def producer(source, buffers, G: gl.constexpr, C: gl.constexpr, PDL: gl.constexpr):
    pdl_wait(PDL)
    cursor, share = stream.first_cursor(source, G, C)
    lookup, keys = gather.look_up(source, cursor, G, C), buffers.keys
    stream.post_record(source, cursor, share, G, C)
    step = gl.to_tensor(0)
    while cursor.left > 0:
        starts = gather.token_starts(source, lookup, C.k, G.k_pitch, G, C)
        if C.k.dequantized:
            codes = ()
            for i in gl.static_range(3):
                codes += (gl.load(*gather.column_ptrs(starts, i * HALF, keys.tiles[i].shape[2], C.k), 0),)
            if C.k.token_scales:
                k_scales = gl.load(*gather.scale_ptrs(source, lookup, C.k, C), 0.0)
            if C.v.token_scales:
                v_scales = gl.load(*gather.scale_ptrs(source, lookup, C.v, C), 0.0)
        cursor = stream.advanced(source, cursor, 1, G, C)
        lookup = gather.look_up(source, cursor, G, C)
        await_empty(keys, step)
        if C.k.dequantized:
            for i in gl.static_range(3):
                at_step(keys.tiles[i], step).store(flash.as_operand(codes[i], C.k, True))
            if C.k.token_scales:
                at_step(buffers.k_scales, step).store(k_scales)
            if C.v.token_scales:
                at_step(buffers.v_scales, step).store(v_scales)
            gluon.fence_async_shared()
            gluon.barrier()
            mbarrier.arrive(at_step(keys.full, step))
        else:
            for i in gl.static_range(3):
                gather.copy_columns(at_step(keys.tiles[i], step), starts, i * HALF, C.k)
            gluon.arrive_when_loaded(at_step(keys.full, step), increment_count=False)
        step += 1
    gluon.commit_copies()
    gluon.await_copies(0)


@jit
def load_queries(arguments, block, buffers, C: gl.constexpr):
    rows, columns = query_coords(QUERIES_AT_ONCE, C.q)
    loaded = ()
    for first in gl.static_range(0, C.rows, QUERIES_AT_ONCE):
        loaded += (flash.load_queries(arguments, block, first + rows, columns, C),)
    for first in gl.static_range(0, C.rows, QUERIES_AT_ONCE):
        tiles, factors = flash.query_tiles(arguments, loaded[first // QUERIES_AT_ONCE], C)
        buffers.q.slice(first, QUERIES_AT_ONCE).store(tiles[0])
        buffers.q_tail.slice(first, QUERIES_AT_ONCE).store(tiles[1])
        buffers.factors.slice(first, QUERIES_AT_ONCE).store(factors)
    gluon.fence_async_shared()
    gluon.barrier()


@jit
def products_of(buffers, step, C: gl.constexpr):
    products = wgmma_zeros(C.step, C.q.dot)
    for i in gl.static_range(3):
        q = buffers.q_tail if i == 2 else buffers.q.slice(i * HALF, HALF, 1)
        k = at_step(buffers.keys.tiles[i], step).permute((1, 0))
        products = warpgroup_mma(q, k, products, use_acc=i > 0, is_async=True)
    return warpgroup_mma_wait(0, deps=[products])


@jit
def finish(source, block, part, sums, last, FIRST: gl.constexpr, C: gl.constexpr):
    sums *= beside(last.unit, sums)[:, None] if C.v.token_scales else flash.shared_scale(source.arguments, block, C.v)
    rows = gl.arange(0, C.rows, gl.SliceLayout(1, sums.type.layout))
    state = flash.SoftmaxState(beside(last.offset, sums), beside(last.total, sums))
    join.finish(source.arguments, source.own, block, part, rows, FIRST + columns_of(sums), sums, state, C)


@jit
def first_consumer(source, buffers, G: gl.constexpr, C: gl.constexpr, PDL: gl.constexpr):
    pdl_wait(PDL)
    SCORES: gl.constexpr = wgmma_zeros(C.step, C.q.dot).type.layout
    DOWN: gl.constexpr = gl.SliceLayout(1, SCORES)
    ALONG: gl.constexpr = gl.SliceLayout(0, SCORES)
    cursor, first_step, arguments = stream.first_cursor(source, G, C)[0], gl.to_tensor(0), source.arguments
    while cursor.left > 0:
        block = stream.block_at(source, cursor, G, C)
        steps, part = stream.piece_at(cursor)
        load_queries(arguments, block, buffers, C)
        factors, rows, sums = buffers.factors.load(DOWN), gl.arange(0, C.rows, DOWN), wgmma_zeros(HALF, C.v.dot)
        total, unit = gl.zeros_like(factors), gl.zeros_like(factors)
        offset, first_key = total + flash.LEAST, stream.key_at(cursor, C)
        whole_end = flash.positions(block, 0, C) + 1 if C.causal else block.num_keys
        for i in range(steps):
            step, key = first_step + i, first_key + i * C.step
            await_full(buffers.keys, step)
            gluon.fence_async_shared()
            products = products_of(buffers, step, C)
            if C.k.token_scales:
                products *= at_step(buffers.k_scales, step).load(ALONG)[None, :]
            scores = flash.scores_of(arguments, products, factors[:, None], 0, C)
            if (key + C.step > whole_end) | C.windowed:
                visible = flash.is_visible(block, rows[:, None], key + columns_of(scores), C)
                scores = gl.where(visible, scores, flash.NO_SCORE)
            offset, rescale = flash.raise_offset(offset, row_maxima(scores), factors, C)
            weights = flash.weights_of(scores, factors, offset, C)
            total = gl.fma(total, rescale, beside(gl.sum(thread_totals(weights), 1), scores))
            if C.v.token_scales:
                weights *= at_step(buffers.v_scales, step).load(ALONG)[None, :]
                unit, gain, rescale = flash.raise_unit(unit, rescale, row_maxima(gl.abs(weights)))
                weights *= gain[:, None]
            narrowed = weights.to(C.v.dot)
            gluon.barrier()  # every warp's wgmma has read the columns that the weights replace
            at_step(buffers.weights.tiles, step).store(narrowed)
            at_step(buffers.handed.rescale, step).store(rescale)
            if i == steps - 1:
                at_step(buffers.handed.offset, step).store(flash.final_state(offset, total, factors, C).offset)
                at_step(buffers.handed.total, step).store(total)
                if C.v.token_scales:
                    at_step(buffers.handed.unit, step).store(unit)
            gluon.fence_async_shared()
            gluon.barrier()
            mbarrier.arrive(at_step(buffers.weights.full, step))
            operand = gl.convert_layout(narrowed, gl.DotOperandLayout(0, sums.type.layout, 2), True)
            sums = warpgroup_mma(operand, at_step(buffers.keys.tiles[0], step), sums * beside(rescale, sums)[:, None])
            gluon.barrier()
            release(buffers.keys, step)
        finish(source, block, part, sums, Handed(unit, *flash.final_state(offset, total, factors, C), unit), 0, C)
        cursor, first_step = stream.advanced(source, cursor, steps, G, C), first_step + steps


@jit
def second_consumer(source, buffers, G: gl.constexpr, C: gl.constexpr, PDL: gl.constexpr):
    pdl_wait(PDL)
    DOWN: gl.constexpr = gl.SliceLayout(1, wgmma_zeros(HALF, C.v.dot).type.layout)
    cursor, first_step = stream.first_cursor(source, G, C)[0], gl.to_tensor(0)
    while cursor.left > 0:
        steps, part = stream.piece_at(cursor)
        sums, total = wgmma_zeros(HALF, C.v.dot), gl.zeros((C.rows,), gl.float32, DOWN)
        offset, unit = gl.zeros_like(total), gl.zeros_like(total)
        for step in range(first_step, first_step + steps):
            await_full(buffers.weights, step)
            sums *= at_step(buffers.handed.rescale, step).load(DOWN)[:, None]
            sums = warpgroup_mma(at_step(buffers.weights.tiles, step), at_step(buffers.keys.tiles[1], step), sums)
            if step == first_step + steps - 1:
                offset = at_step(buffers.handed.offset, step).load(DOWN)
                total = at_step(buffers.handed.total, step).load(DOWN)
                if C.v.token_scales:
                    unit = at_step(buffers.handed.unit, step).load(DOWN)
            gluon.barrier()
            release(buffers.keys, step)
        finish(source, stream.block_at(source, cursor, G, C), part, sums, Handed(unit, offset, total, unit), HALF, C)
        cursor, first_step = stream.advanced(source, cursor, steps, G, C), first_step + steps


@jit
def latent_attention_kernel(
    pointers, strides, numbers, extents, scratch, bounds, G: gl.constexpr, C: gl.constexpr, PDL: gl.constexpr
):
    arguments = KernelArgs(pointers, strides, numbers)
    source = stream.Stream(arguments, join.pass_of(scratch, bounds), flash.sizes_of(extents))
    q, q_tail = shared_tiles(1, C.rows, 2 * HALF, C.q.dot).index(0), shared_tiles(1, C.rows, TAIL, C.q.dot).index(0)
    tiles, vectors = (), ()
    for i in gl.static_range(3):
        tiles += (shared_tiles(G.stages, C.step, TAIL if i == 2 else HALF, C.k.dot),)
    for _ in gl.static_range(4):
        vectors += (shared_vectors(G.stages, C.rows),)
    keys = Ring(tiles, barriers(G.stages, 1 if C.k.dequantized else 128), barriers(G.stages, 2))
    weights, factors = Ring(tiles[2], barriers(G.stages, 1), keys.empty), shared_vectors(1, C.rows).index(0)
    k_scales, v_scales = shared_vectors(G.stages, C.step), shared_vectors(G.stages, C.step)
    buffers = Buffers(q, q_tail, factors, keys, weights, Handed(*vectors), k_scales, v_scales)
    gl.warp_specialize(
        [
            (first_consumer, (source, buffers, G, C, PDL)),
            (second_consumer, (source, buffers, G, C, PDL)),
            (producer, (source, buffers, G, C, PDL)),
        ],
        [4, 4],
        [168, 120 if C.k.dequantized else 96],
    )
