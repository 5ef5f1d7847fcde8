"""`fused_gemv`: the norm, the quantization, the routing and the products of up to four rows, in one launch.

A CTA takes half of an SM, so that the next one's first weights arrive while it still runs. Every CTA prepares all of x
for itself, in shared memory. Its weights are *strips* of eight rows, whose *steps* of 128 bytes a row are dealt out to
the warps in equal runs. A warp has its own stages, and meets the others only before and after its run.

The two halves of a step are the upper and the lower rows of mma's first operand, and the second has a column for each
half of each row of x. So a thread's first and last results are one row of w times one row of x, half by half.

Where a half has several blocks, it is *split*: ldmatrix gives each thread one word of every 32 elements, so that no mma
spans two blocks. A single row of x is then *spread*: each word of w meets it in another pair of columns, and zeros in
the rest. So each thread has the sums of one word, and needs two scales and not all.
"""

from collections import namedtuple

import triton.language as tl

from fewbits._kernels.common.codecs import narrow, widen
from fewbits._kernels.common.evaluator import larger, run_time_number
from fewbits._kernels.common.tile_eval import KernelArgs, TileCoords, run
from fewbits._kernels.gluon import barrier, gl, jit, mbarrier
from fewbits._kernels.gluon.inline_ptx import SMEM_END, run_assembly
from fewbits._kernels.hopper.fused_gemv import ptx
from fewbits._kernels.hopper.fused_gemv.elements import E2M1_GAIN, as_pairs
from fewbits._kernels.hopper.fused_gemv.parameters import (
    STRIP,
    Grid,
    copy_pieces,
    locate_piece,
    read_scale,
    read_zero_points,
)
from fewbits._kernels.mma_sync.ptx import end_copies, lane_number, load, mma, warp_number
from fewbits._kernels.runtime.pdl import pdl_wait

WARPS = gl.constexpr(16)
LINE = gl.constexpr(128)  # the bytes of a row in one step
BLOCK = gl.constexpr(128)  # the elements of x that share a scale
STAGE = gl.constexpr(8 * 128)  # the bytes of a step

Weights = namedtuple("Weights", "data scales zeros biases strides first_rows")  # a tuple of each
# In bytes, but for the last. `Weights` has all those of the first weight, and then those of the next.
Strides = namedtuple("Strides", "expert scale_expert scale_row scale_block zero_expert zero_block bias_expert")
Share = namedtuple("Share", "first_tile tiles_across first steps")  # of the CTA's steps, which a warp takes
Choice = namedtuple("Choice", "expert weight")  # lane i has the i-th of all the tokens' choices
Cursor = namedtuple("Cursor", "strip left data piece stride")  # of the next copy, with its strip's steps


# Routing, which every warp does for itself.


@jit
def as_key(bits, expert):
    """An integer that orders 16-bit logits, and among equal ones prefers the first expert."""
    return (bits ^ gl.where(bits >= 0x8000, 0xFFFF, 0x8000).to(gl.uint32)) << 16 | 0xFFFF - expert


@jit
def logit_of(key, DTYPE: gl.constexpr):
    bits = key >> 16 ^ gl.where(key >> 31 == 1, 0x8000, 0xFFFF).to(gl.uint32)
    return widen(bits.to(gl.uint16).to(DTYPE, bitcast=True))


@jit
def top_k(logits, lane, C: gl.constexpr):
    DTYPE: gl.constexpr = logits.dtype.element_ty
    none = gl.cast(0, gl.uint32)
    chosen, weight = none, gl.to_tensor(0.0)
    for token in gl.static_range(C.tokens):
        keys = ()
        for first in gl.static_range(0, C.experts, 32):
            at = logits.to(gl.pointer_type(gl.uint16)) + token * C.experts + first + lane
            # Before the wait, L1 might still hold what this memory was before.
            bits = gl.load(at, first + lane < C.experts, 0, cache_modifier=".cg" if C.fills_first else "")
            keys += (gl.where(first + lane < C.experts, as_key(bits.to(gl.uint32), first + lane), none),)
        is_own, left = lane // C.choices == token, keys
        for choice in gl.static_range(C.choices):
            best = none
            for i in gl.static_range(len(keys)):
                best = gl.maximum(best, left[i])
            best = ptx.warp_max(best)
            chosen = gl.where(lane == token * C.choices + choice, best, chosen)
            for _ in gl.static_range(len(keys)):
                left = left[1:] + (gl.where(left[0] == best, none, left[0]),)  # noqa: RUF005
        if C.combines:
            largest = logit_of(ptx.from_lane(chosen, gl.to_tensor(token * C.choices)), DTYPE)
            share = gl.where(is_own, gl.exp(logit_of(chosen, DTYPE) - largest), 0.0)
            total = share if C.normalized else gl.to_tensor(0.0)
            for i in gl.static_range(0 if C.normalized else len(keys)):
                total += gl.where(keys[i] == 0, 0.0, gl.exp(logit_of(keys[i], DTYPE) - largest))
            weight = gl.where(is_own, share / ptx.warp_sum(total, lane), weight)
    return Choice((0xFFFF - (chosen & 0xFFFF)).to(gl.int32), weight)


@jit
def route(index, scores, lane, C: gl.constexpr):
    """An expert that does not exist adds nothing."""
    if C.choices == 0:
        return Choice(gl.to_tensor(0), gl.to_tensor(1.0))
    elif index is None:
        return top_k(scores, lane, C)
    else:
        inside = lane < C.tokens * C.choices
        expert, weight = gl.load(index + lane, inside, 0), widen(gl.load(scores + lane, inside, 0.0))
        exists = (expert >= 0) & (expert < C.experts)
        return Choice(gl.where(exists, expert, 0).to(gl.int32), gl.where(exists, weight, 0.0))


@jit
def choice_of(strip, share, C: gl.constexpr):
    """Which of all the tokens' choices a strip belongs to."""
    group = (share.first_tile + strip // C.strips) // share.tiles_across
    return group * C.choices + strip % C.strips if C.combines else group


# Filling the stages. Eight lanes copy a row, whose runs of 16 bytes are swizzled, to be read from other banks.


@jit
def picked(values, which):
    value = values[0]
    for i in gl.static_range(1, len(values)):
        value = gl.where(which == i, values[i], value)
    return value


@jit
def swizzle(row, C: gl.constexpr):
    """What the address of a row's 16 bytes is XORed with."""
    return row % 2 * 64 + row // 2 * 16 if C.splits else row % 2 * 64


@jit
def origin(weights, share, strip, C: gl.constexpr):
    """Which weight a strip is of, that one's strides, and the strip's first row."""
    row, which = (share.first_tile + strip // C.strips) % share.tiles_across * STRIP, strip % C.strips
    if not C.is_pair:
        which = gl.to_tensor(0)
        for i in gl.static_range(1, len(weights.data)):
            which += (row >= weights.first_rows[i]).to(gl.int32)
        row -= picked(weights.first_rows, which).to(gl.int32)
    each = ()
    for i in gl.static_range(7):
        each += (picked(weights.strides[i::7], which),)
    strides = Strides(
        each[0], each[1], each[2].to(gl.int32), each[3].to(gl.int32), each[4], each[5].to(gl.int32), each[6]
    )
    return which, strides, row


@jit
def locate(weights, choice, share, strip, step, lane, C: gl.constexpr):
    which, strides, row = origin(weights, share, strip, C)
    data, scales = picked(weights.data, which).to(gl.int64), picked(weights.scales, which).to(gl.int64)
    zeros = picked(weights.zeros, which).to(gl.int64) if len(weights.zeros) > 0 else scales
    if C.choices > 0:
        expert = ptx.from_lane(choice.expert, choice_of(strip, share, C))
        data, scales = data + expert * strides.expert, scales + expert * strides.scale_expert
        zeros += expert * strides.zero_expert
    data += (row + lane // 8).to(gl.int64) * C.row_bytes + (step * LINE + lane % 8 * 16)
    scales, zeros = Grid(scales, strides.scale_row, strides.scale_block), Grid(zeros, 1, strides.zero_block)
    piece, stride = locate_piece(scales, zeros, row, step, lane, C.parameters)
    return Cursor(strip, C.steps - step, data, piece, stride)


@jit
def in_a_strip(cursor, weights, choice, share, lane, C: gl.constexpr):
    """At the start of the next, if its own has ended."""
    if cursor.left == 0:
        cursor = locate(weights, choice, share, cursor.strip + 1, gl.to_tensor(0), lane, C)
    return cursor


@jit
def fill(cursor, stage, wanted, smem, lane, C: gl.constexpr):
    """Starts the copies of the cursor's step, and moves it on. `stage` counts through all the warps.

    ptxas 12.8 miscompiles a copy with a cache policy whose address ends with adding the stage, so the swizzle is last.
    Past the end of a row the stage keeps old bytes, which as 4-bit elements are finite, and meet zeros of x.
    """
    at, is_last, inside = smem + stage * STAGE + lane * 16, cursor.left == 1, wanted
    if C.row_bytes % LINE > 0:
        inside &= ~is_last | (lane % 8 * 16 < C.row_bytes % LINE)
    ptx.copy_rows((at ^ swizzle(lane // 8, C), at ^ swizzle(lane // 8 + 4, C)), cursor.data, inside, C.copy)
    at = smem + C.smem.parameters + stage * C.parameters.nbytes
    copy_pieces(at, cursor.piece, wanted, is_last, lane, C.parameters)
    end_copies()
    return Cursor(cursor.strip, cursor.left - 1, cursor.data + LINE, cursor.piece + cursor.stride, cursor.stride)


@jit
def fill_all(weights, choice, share, smem, warp, lane, C: gl.constexpr):
    cursor = locate(weights, choice, share, share.first // C.steps, share.first % C.steps, lane, C)
    for i in range(C.stages):
        cursor = fill(cursor, warp * C.stages + i, i < share.steps, smem, lane, C)
        cursor = in_a_strip(cursor, weights, choice, share, lane, C)
    return cursor


# The prologue. A tile of x is rows by blocks by the elements of a block, and a thread has eight neighbours.


@jit
def x_coords(tile: gl.constexpr, C: gl.constexpr):
    DOWN: gl.constexpr = C.x_tile[0] if C.x_tile[0] < WARPS else WARPS
    TILE: gl.constexpr = gl.BlockedLayout([1, 1, 8], [1, 2, 16], [DOWN, WARPS // DOWN, 1], [2, 1, 0])
    rows = gl.arange(0, C.x_tile[0], gl.SliceLayout(1, gl.SliceLayout(2, TILE)))[:, None][:, :, None]
    blocks = gl.arange(0, C.x_tile[1], gl.SliceLayout(0, gl.SliceLayout(2, TILE)))[None, :][:, :, None]
    within = gl.arange(0, BLOCK, gl.SliceLayout(0, gl.SliceLayout(1, TILE)))[None, :][:, None, :]
    return rows, (tile * C.x_tile[1] + blocks) * BLOCK + within


@jit
def load_tiles(ptr, HAS_ROWS: gl.constexpr, C: gl.constexpr):
    tiles = ()
    for i in gl.static_range(0 if ptr is None else C.x_tiles):
        rows, k = x_coords(i, C)
        if HAS_ROWS:
            tiles += (gl.load(ptr + rows * C.k + k, (rows < C.x_rows) & (k < C.k), 0.0),)
        else:
            tiles += (gl.load(ptr + k, k < C.k, 0.0),)
    return tiles


@jit
def largest_in_block(values):
    return tl.reduce(gl.abs(values), 2, larger, keep_dims=True)


@jit
def prepare_x(tiles, gains, eps, arguments, smem, C: gl.constexpr):
    """Leaves x as mma's operands, each block with a scale. Lane i reads the i-th 16 bytes of each 128."""
    values = ()
    for i in gl.static_range(C.x_tiles):
        values += (widen(tiles[i]),)
    if len(gains) > 0:
        squares = values[0] * values[0]
        for i in gl.static_range(1, C.x_tiles):
            squares = gl.fma(values[i], values[i], squares)
        total = gl.sum(gl.sum(squares, 2, keep_dims=True), 1, keep_dims=True)
        factor = gl.rsqrt(total * (1 / C.k) + run_time_number(eps[0]).to(gl.float32))
        for i in gl.static_range(C.x_tiles):
            values = values[1:] + (values[0] * factor * (widen(gains[i]) + C.norm_offset),)  # noqa: RUF005
    if C.scales_rows:
        largest = gl.abs(values[0])
        for i in gl.static_range(1, C.x_tiles):
            largest = larger(largest, gl.abs(values[i]))
        largest = tl.reduce(largest_in_block(largest), 1, larger, keep_dims=True)
    PIECES: gl.constexpr = 16 // C.bits  # the loads of x that go with 16 bytes of w
    for i in gl.static_range(C.x_tiles):
        rows, k = x_coords(i, C)
        given = values[i], largest if C.scales_rows else largest_in_block(values[i])
        coords = TileCoords(0, rows, k, 0, C.x_rows, C.k)
        codes, scale = run(given, arguments, coords, C.x_codes), run(given, arguments, coords, C.x_scale)
        eights = k // 8
        if C.splits:
            piece, place = eights // 4 % 4, eights // 16 % 2 * 4 + eights % 4
        else:
            piece, place = eights % PIECES, eights // PIECES % 8
        at = smem + C.smem.x + rows * (2 * C.padded_k) + (eights // (8 * PIECES) * PIECES + piece) * 128 + place * 16
        scale_at = smem + C.smem.x_scales + (rows * C.padded_k + k) // BLOCK * 4
        inside = ((rows < C.x_rows) & (k < C.padded_k)).to(gl.int32)
        run_assembly(C.store_x, (narrow(codes, C.dtype), at, scale_at, scale.to(gl.int32, bitcast=True), inside))


# The mainloop.


@jit
def x_row_of(strip, choice, share, C: gl.constexpr):
    """The first row of x that a strip multiplies, and the weight of its products."""
    if C.combines:
        row = choice_of(strip, share, C)
        return row, ptx.from_lane(choice.weight, row)
    else:
        return choice_of(strip, share, C) // C.choices if C.choices > 0 else gl.to_tensor(0), gl.to_tensor(1.0)


@jit
def sum_address(smem, number, warp, row, column, C: gl.constexpr):
    """A warp's part of a sum. No two meet, since later warps have the same sums or later ones."""
    return smem + C.smem.sums + (((number + warp) * C.rows + row) * STRIP + column) * 4


@jit
def read_halves(stage, lane, C: gl.constexpr):
    """A thread's four words of each."""
    if C.splits:
        at = stage + lane % 8 * LINE + (lane // 8 * 16 ^ swizzle(lane % 8, C))
        return ptx.load_across(at), ptx.load_across(at ^ 64)
    else:
        at = stage + lane // 4 * LINE + (lane % 4 * 16 ^ swizzle(lane // 4, C))
        return load(at, 4, gl.uint32), load(at ^ 64, 4, gl.uint32)


@jit
def read_scales(stage, lane, C: gl.constexpr):
    """Those of a thread's sums, the upper half's first."""
    P: gl.constexpr = C.parameters
    scales = ()
    if C.spreads:
        for i in gl.static_range(2):
            scales += (read_scale(stage, lane // 4, (lane % 4 * P.blocks // 8) + i * P.blocks // 2, P),)
    elif C.bits < 16:
        for i in gl.static_range(P.blocks):
            scales += (read_scale(stage, lane // 4, i, P),)
    return scales


@jit
def multiply(upper, lower, x, C: gl.constexpr):
    """The sums of the pairs of each half."""
    sums = (gl.to_tensor(0.0),) * 4
    for i in gl.static_range(0, len(upper), 2):
        sums = mma((upper[i], lower[i], upper[i + 1], lower[i + 1]), x[i : i + 2], sums, C.mma)
    return sums[0], sums[3]


@jit
def add_step(total, words, zeros, scales, x, x_scales, C: gl.constexpr):
    upper, lower = as_pairs(words[0], zeros[: len(zeros) // 2], C), as_pairs(words[1], zeros[len(zeros) // 2 :], C)
    if C.bits > 4:
        first, second = multiply(upper, lower, x, C)
        return gl.fma((first + second) * (scales[0] if C.bits == 8 else 1.0), x_scales[0], total)
    else:
        SUMS: gl.constexpr = len(scales) // 2
        EACH: gl.constexpr = len(upper) // SUMS
        first, second = multiply(upper[:EACH], lower[:EACH], x[:EACH], C)
        first, second = first * scales[0], second * scales[SUMS]
        for i in gl.static_range(EACH, len(upper), EACH):
            more = multiply(upper[i : i + EACH], lower[i : i + EACH], x[i : i + EACH], C)
            first, second = gl.fma(more[0], scales[i // EACH], first), gl.fma(more[1], scales[SUMS + i // EACH], second)
        return gl.fma(first, x_scales[0], gl.fma(second, x_scales[1], total))


@jit
def expert_bias(weights, choice, share, strip, step, lane, C: gl.constexpr):
    """It goes to the warp with the strip's first step, and arrives while that multiplies."""
    which, strides, row = origin(weights, share, strip, C)
    expert = ptx.from_lane(choice.expert, choice_of(strip, share, C))
    return gl.load(picked(weights.biases, which) + expert * strides.bias_expert + row + lane // 4, step == 0, 0.0)


@jit
def mainloop(cursor, weights, choice, share, smem, warp, lane, C: gl.constexpr):
    """`left` counts the warp's steps down, and the outer loop takes those of one strip."""
    X_STEP: gl.constexpr = 128 * 16 // C.bits
    IS_BIASED: gl.constexpr = C.choices > 0 and len(weights.biases) > 0
    place, kept = gl.to_tensor(0), (gl.to_tensor(0),) * (16 if C.spreads else 0)
    strip, step, left, total = share.first // C.steps, share.first % C.steps, share.steps, gl.to_tensor(0.0)
    while left > 0:
        x_row, weight = x_row_of(strip, choice, share, C)
        x_at = smem + C.smem.x + (x_row + (0 if C.spreads else lane // 8)) * (2 * C.padded_k) + lane % 8 * 16
        x_scales_at = smem + C.smem.x_scales + (x_row + gl.minimum(lane % 4, C.rows - 1)) * (C.padded_k // BLOCK * 4)
        bias = expert_bias(weights, choice, share, strip, step, lane, C) if IS_BIASED else 0.0
        zero_row = (share.first_tile + strip // C.strips) % 2 * STRIP + lane // 4
        own, end = gl.to_tensor(0.0), gl.minimum(step + left, C.steps)
        for at in range(step, end):
            stage, left = warp * C.stages + place, left - 1
            if C.splits:  # these have no registers to spare further on
                cursor = in_a_strip(cursor, weights, choice, share, lane, C)
            if C.spreads:
                kept = ptx.load_x(kept, x_at + at * X_STEP, lane // 8, C.load_x)
                x = kept
            else:
                x = ptx.load_x((), x_at + at * X_STEP, lane // 8 < C.rows, C.load_x)
            x_scales = load(x_scales_at + at * X_STEP // (2 * BLOCK) * 4, 2 if C.bits == 4 else 1, gl.float32)
            run_assembly(C.await_stage, ())
            words = read_halves(smem + stage * STAGE, lane, C)
            parameters = smem + C.smem.parameters + stage * C.parameters.nbytes
            zeros, scales = read_zero_points(parameters, zero_row, C.parameters), read_scales(parameters, lane, C)
            ptx.warp_sync()
            if not C.splits:
                cursor = in_a_strip(cursor, weights, choice, share, lane, C)
            cursor = fill(cursor, stage, left >= C.stages, smem, lane, C)
            own = add_step(own, words, zeros, scales, x, x_scales, C)
            place = gl.where(place == C.stages - 1, 0, place + 1)
        for i in gl.static_range(2 if C.spreads else 0):
            own += ptx.from_lane(own, lane ^ 1 << i)
        own = own * E2M1_GAIN if C.element == "e2m1" else own
        own = own + widen(bias) if IS_BIASED else own
        total = gl.fma(own, weight, gl.where(strip % C.summed == 0, 0.0, total)) if C.combines else own
        ptx.store_if(sum_address(smem, strip // C.summed, warp, lane % 4, lane // 4, C), lane % 4 < C.rows, total)
        strip, step = strip + 1, gl.to_tensor(0)


# The epilogue and the kernel.


@jit
def bias_of(biases, first_rows, columns, inside, which: gl.constexpr, C: gl.constexpr):
    ptrs = biases[which] + columns
    for i in gl.static_range(1, 1 if C.is_pair else len(biases)):
        ptrs = gl.where(columns >= first_rows[i], biases[i] + (columns - first_rows[i]), ptrs)
    return widen(gl.load(ptrs, inside, 0.0))


@jit
def finish(arguments, biases, first_rows, first_tile, tiles, each, smem, C: gl.constexpr):
    """Adds up the warps' parts in a fixed order. Each warp had `each` steps."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [4, WARPS // 4], [1, 0])
    PRODUCTS: gl.constexpr = C.strips // C.summed
    LENGTH: gl.constexpr = C.summed * C.steps
    rows, start = gl.arange(0, 4, gl.SliceLayout(1, LAYOUT))[:, None], first_tile * STRIP
    for first in range(0, tiles * STRIP, 8 * WARPS):
        own, results = first + gl.arange(0, 8 * WARPS, gl.SliceLayout(0, LAYOUT))[None, :], ()
        for i in gl.static_range(PRODUCTS):
            number, total = own // STRIP * PRODUCTS + i, gl.zeros((4, 8 * WARPS), gl.float32, LAYOUT)
            inside = (own < tiles * STRIP) & (rows < C.rows)
            for warp in gl.static_range(WARPS):
                has_part = (warp * each < (number + 1) * LENGTH) & ((warp + 1) * each > number * LENGTH)
                total += ptx.load_or_zero(sum_address(smem, number, warp, rows, own % STRIP, C), inside & has_part)
            if len(biases) > 0 and C.choices == 0:
                total += bias_of(biases, first_rows, start + own, own < tiles * STRIP, i, C)
            results += (total,)
        coords = TileCoords(
            gl.to_tensor(0), rows, start + own, start + first, gl.to_tensor(C.rows), start + tiles * STRIP
        )
        run(results, arguments, coords, C.epilogue)


@jit(do_not_specialize=["tiles", "tiles_across", "own_memory", "delay"])
def fused_gemv_kernel(
    pointers, strides, numbers, x, gain, eps, index, scores, data, scales, zeros, w_strides, first_rows, biases,
    tiles, tiles_across, own_memory, delay, C: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """A tile is eight columns of the result, and `tiles_across` are those of one matrix, or of all that are joined."""
    # Triton declares shared memory only for a kernel that uses some of its own.
    mbarrier.init(gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout()), count=1)
    smem = gl.inline_asm_elementwise(SMEM_END, "=r", [], gl.int32, True, 1) - own_memory
    arguments, warp, lane = KernelArgs(pointers, strides, numbers), warp_number().to(gl.int32), lane_number()
    cta, num_ctas = gl.program_id(0), gl.num_programs(0)
    first_tile = cta * tiles // num_ctas
    own_tiles = (cta + 1) * tiles // num_ctas - first_tile
    steps = own_tiles * (C.strips * C.steps)
    each = gl.cdiv(steps, WARPS)
    share = Share(first_tile, tiles_across, warp * each, gl.minimum(each, steps - warp * each))
    weights = Weights(data, scales, zeros, biases, w_strides, first_rows)
    if not C.reads_early:
        pdl_wait(PDL)
    gains = load_tiles(gain, False, C)
    if C.fills_first:
        ptx.pause(delay)
        choice = route(index, scores, lane, C)
        cursor = fill_all(weights, choice, share, smem, warp, lane, C)
    if C.reads_early:
        pdl_wait(PDL)
    inputs = load_tiles(x, True, C)
    if not C.fills_first:
        choice = route(index, scores, lane, C)
        cursor = fill_all(weights, choice, share, smem, warp, lane, C)
    prepare_x(inputs, gains, eps, arguments, smem, C)
    barrier()
    mainloop(cursor, weights, choice, share, smem, warp, lane, C)
    barrier()
    finish(arguments, biases, first_rows, first_tile, own_tiles, each, smem, C)
