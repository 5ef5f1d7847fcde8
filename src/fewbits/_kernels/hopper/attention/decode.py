"""Flash-decoding over pages, for requests with few rows to a KV head. Reading the KV cache bounds it.

All warps load and multiply, by `mma.sync`. They share out a step's keys for the scores, and the columns for the values.
The copies run some steps ahead of the products, from one tile into the next, so memory is busy to the end of the run.

Bytes are dequantized in registers. A warp cannot transpose single bytes, so values are taken as pairs, and the even and
the odd columns have sums of their own. In MLA the values are read from the keys' stage.
"""

from collections import namedtuple

from fewbits._kernels import gluon
from fewbits._kernels.common.attention import flash, join
from fewbits._kernels.common.codecs import byte_as_f16
from fewbits._kernels.common.tile_eval import KernelArgs
from fewbits._kernels.gluon import gl, jit, mma_v2
from fewbits._kernels.gluon.inline_ptx import END_BLOCK
from fewbits._kernels.gluon.pipeline import execute
from fewbits._kernels.hopper.attention import gather, stream
from fewbits._kernels.hopper.attention.tiles import (
    at_step,
    beside,
    columns_of,
    query_coords,
    shared_tiles,
    shared_vectors,
)
from fewbits._kernels.runtime.pdl import pdl_wait

EARLY_WIDTH = gl.constexpr(256)  # up to which the registers have room for the next tile's queries
Buffers = namedtuple("Buffers", "k v k_scales v_scales weights maxima")  # `k` has the stages of each tile of columns
Queries = namedtuple("Queries", "tiles factors v_scale")
Loader = namedtuple("Loader", "cursor lookup")


@jit
def mma_zeros(COLUMNS: gl.constexpr, C: gl.constexpr):
    return gl.zeros((C.rows, COLUMNS), gl.float32, gl.NVMMADistributedLayout([2, 0], [1, gl.num_warps()], [16, 8]))


@jit
def refill(source, loader, buffers, step, G: gl.constexpr, C: gl.constexpr):
    cursor, lookup = loader
    if cursor.left > 0:
        k_starts = gather.token_starts(source, lookup, C.k, G.k_pitch, G, C)
        v_starts = gather.token_starts(source, lookup, C.v, G.v_pitch, G, C)
        if C.k.token_scales:
            gluon.async_load(at_step(buffers.k_scales, step), *gather.scale_ptrs(source, lookup, C.k, C))
        if C.v.token_scales:
            gluon.async_load(at_step(buffers.v_scales, step), *gather.scale_ptrs(source, lookup, C.v, C))
        cursor = stream.advanced(source, cursor, 1, G, C)
        lookup = gather.look_up(source, cursor, G, C)  # after the copies it would come back only after them
        execute(END_BLOCK)
        for i in gl.static_range(len(buffers.k)):
            gather.copy_columns(at_step(buffers.k[i], step), k_starts, i * C.k.width, C.k)
        if not C.latent:
            gather.copy_columns(at_step(buffers.v, step), v_starts, 0, C.v)
    gluon.commit_copies()
    return Loader(cursor, lookup)


@jit
def load_queries(source, cursor, G: gl.constexpr, C: gl.constexpr):
    block = stream.block_at(source, cursor, G, C)
    loaded = flash.load_queries(source.arguments, block, *query_coords(C.rows, C.q), C)
    return loaded, flash.shared_scale(source.arguments, block, C.v)


@jit
def as_operands(arguments, loaded, buffers, free_step, C: gl.constexpr):
    """The queries reach the layout of mma through the stage that is free."""
    SCORES: gl.constexpr = mma_zeros(C.step, C).type.layout
    tiles, factors = flash.query_tiles(arguments, loaded[0], C)
    staged, q = (), ()
    for i in gl.static_range(len(tiles)):
        staged += (recast(at_step(buffers.k[i], free_step), C.q.dot).slice(0, C.rows),)
        staged[i].store(tiles[i])
    for i in gl.static_range(len(tiles)):
        # Loaded in fours, their registers would be put in mma's order at every step. An addition does that once.
        tile = staged[i].load(gl.DotOperandLayout(0, SCORES, 4 if C.k.dequantized else 2))
        q += (tile + 0.0 if C.k.dequantized else tile,)
    return Queries(q, gl.convert_layout(factors, gl.SliceLayout(1, SCORES)), loaded[1])


@jit
def recast(tile, TYPE: gl.constexpr):
    """The same memory as rows of as many 16-bit elements."""
    WIDTH: gl.constexpr = tile.shape[1]
    ROWS: gl.constexpr = tile.shape[0] * tile.dtype.primitive_bitwidth // 16
    return gluon.reinterpret(tile, TYPE, [ROWS, WIDTH], gl.NVMMASharedLayout(min(2 * WIDTH, 128), 16, 2))


@jit
def row_maxima(scores, maxima):
    """Through shared memory, where Triton's own would take twice the barriers."""
    ROWS: gl.constexpr = scores.shape[0]
    WARPS: gl.constexpr = gl.num_warps()
    maxima.store(gl.max(gl.max(scores.reshape(ROWS, scores.shape[1] // (8 * WARPS), WARPS, 8), 1), 2))
    return beside(gl.max(maxima.load(gl.BlockedLayout([1, WARPS], [8, 4], [1, WARPS], [1, 0])), 1), scores)


@jit
def products_of(q, buffers, step, C: gl.constexpr):
    products = mma_zeros(C.step, C)
    for i in gl.static_range(len(q)):
        stored = at_step(buffers.k[i], step).permute((1, 0))
        k = stored.load(gl.DotOperandLayout(1, products.type.layout, 4 if C.k.dequantized else 2))
        products = mma_v2(q[i], flash.as_operand(k, C.k, True), products)
    return products


@jit
def add_values(sums, rescale, buffers, step, C: gl.constexpr):
    LAYOUT: gl.constexpr = sums[0].type.layout
    weights, tile = buffers.weights.load(gl.DotOperandLayout(0, LAYOUT, 2)), at_step(buffers.v, step)
    if C.v.dequantized:
        PAIRS: gl.constexpr = gl.NVMMASharedLayout(min(C.v.width, 128), 16, 2)
        as_pairs = gluon.reinterpret(tile, gl.uint16, [C.step, C.v.width // 2], PAIRS)
        pairs = as_pairs.load(gl.DotOperandLayout(1, LAYOUT, 2))
        values = byte_as_f16(pairs, 0, C.v.data.storage, True), byte_as_f16(pairs, 1, C.v.data.storage, True)
    else:
        values = (tile.load(gl.DotOperandLayout(1, LAYOUT, 2)),)
    added = ()
    for i in gl.static_range(len(sums)):
        added += (mma_v2(weights, values[i], sums[i] * rescale[:, None]),)
    return added


@jit
def take_piece(source, cursor, queries, loader, buffers, first_step, G: gl.constexpr, C: gl.constexpr):
    arguments, block = source.arguments, stream.block_at(source, cursor, G, C)
    steps, part = stream.piece_at(cursor)
    q, factors, v_scale = queries
    SUMS: gl.constexpr = 2 if C.v.dequantized else 1
    sums, totals = (mma_zeros(C.v.width // SUMS, C),) * SUMS, mma_zeros(C.step, C)
    ALONG: gl.constexpr = gl.SliceLayout(0, totals.type.layout)
    rows, unit = gl.arange(0, C.rows, factors.type.layout), gl.zeros_like(factors)
    offset, keys = unit + flash.LEAST, stream.key_at(cursor, C) + columns_of(totals)
    for i in range(steps):
        step = first_step + i
        gluon.await_copies(G.stages - 2)
        gluon.barrier()
        products = products_of(q, buffers, step, C)
        if C.k.token_scales:
            products *= at_step(buffers.k_scales, step).load(ALONG)[None, :]
        if C.v.token_scales:
            v_scales = at_step(buffers.v_scales, step).load(ALONG)[None, :]
        scores = flash.scores_of(arguments, products, factors[:, None], 0, C)
        scores = gl.where(flash.is_visible(block, rows[:, None], keys + i * C.step, C), scores, flash.NO_SCORE)
        offset, rescale = flash.raise_offset(offset, row_maxima(scores, buffers.maxima[0]), factors, C)
        loader = refill(source, loader, buffers, step + G.stages - 1, G, C)  # here it needs no barrier of its own
        weights = flash.weights_of(scores, factors, offset, C)
        totals = gl.fma(totals, rescale[:, None], weights)
        if C.v.token_scales:
            weights *= v_scales
            unit, gain, rescale = flash.raise_unit(unit, rescale, row_maxima(gl.abs(weights), buffers.maxima[1]))
            weights *= gain[:, None]
        buffers.weights.store(weights.to(C.v.dot))
        sums = add_values(sums, rescale, buffers, step, C)
    result = gl.join(sums[0], sums[1]).reshape(C.rows, C.v.width) if SUMS == 2 else sums[0]
    result *= beside(unit, result)[:, None] if C.v.token_scales else v_scale
    offset, total = flash.final_state(offset, gl.sum(totals, 1), factors, C)
    state = flash.SoftmaxState(beside(offset, result), beside(total, result))
    join.finish(arguments, source.own, block, part, beside(rows, result), columns_of(result), result, state, C)
    return loader


@jit
def shared_maxima(C: gl.constexpr):
    return gl.allocate_shared_memory(gl.float32, [C.rows, gl.num_warps()], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


@jit
def paged_decode_kernel(
    pointers, strides, numbers, extents, scratch, bounds, G: gl.constexpr, C: gl.constexpr, PDL: gl.constexpr
):
    arguments = KernelArgs(pointers, strides, numbers)
    source = stream.Stream(arguments, join.pass_of(scratch, bounds), flash.sizes_of(extents))
    STORED: gl.constexpr = pointers[C.k.data.index].dtype.element_ty
    k = (shared_tiles(G.stages, C.step, C.k.width, STORED),)
    if C.k.tail:
        k += (shared_tiles(G.stages, C.step, C.k.tail, STORED),)
    v = k[0] if C.latent else shared_tiles(G.stages, C.step, C.v.width, pointers[C.v.data.index].dtype.element_ty)
    weights, maxima = shared_tiles(1, C.rows, C.step, C.v.dot).index(0), (shared_maxima(C), shared_maxima(C))
    buffers = Buffers(k, v, shared_vectors(G.stages, C.step), shared_vectors(G.stages, C.step), weights, maxima)
    pdl_wait(PDL)
    cursor, share = stream.first_cursor(source, G, C)
    if cursor.left > 0:
        loader, step = Loader(cursor, gather.look_up(source, cursor, G, C)), gl.to_tensor(0)
        loaded = load_queries(source, cursor, G, C)
        for i in range(G.stages - 1):
            loader = refill(source, loader, buffers, i, G, C)
        stream.post_record(source, cursor, share, G, C)
        queries = as_operands(source.arguments, loaded, buffers, step + G.stages - 1, C)
        while cursor.left > 0:
            steps = stream.piece_at(cursor)[0]
            after = stream.advanced(source, cursor, steps, G, C)
            if C.q.width <= EARLY_WIDTH:
                ahead = load_queries(source, after, G, C)
            loader = take_piece(source, cursor, queries, loader, buffers, step, G, C)
            cursor, step = after, step + steps
            if cursor.left > 0:
                if C.q.width > EARLY_WIDTH:
                    ahead = load_queries(source, cursor, G, C)
                queries = as_operands(source.arguments, ahead, buffers, step + G.stages - 1, C)
    else:
        stream.post_record(source, cursor, share, G, C)
