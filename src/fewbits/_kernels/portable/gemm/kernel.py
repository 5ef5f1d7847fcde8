"""The product, dense or grouped, for any operands and strides.

A target with no instruction for a format decodes its tiles in registers. A `fuse` is evaluated there too. Where a
scale is left to multiply partial sums (see `factors`), each step along K lies inside one of its blocks, and the step's
product starts from zero and is scaled into the accumulator. So does that of any FP8 instruction, since those
accumulate more narrowly than fp32.

A dense product has a program for each split of each tile. A grouped one has persistent programs, unless its
groups are along K: then each tile of each group has a program.
"""

import triton
import triton.language as tl

from fewbits._kernels.common.gemm.arguments import UNSPECIALIZED
from fewbits._kernels.common.gemm.split_k import join_parts, tile_counter
from fewbits._kernels.common.gemm.tile_coords import (
    WINDOW,
    find_job,
    split_steps,
    steps_through,
    tile_count,
    tile_position,
)
from fewbits._kernels.common.tile_eval import run
from fewbits._kernels.portable.gemm.operands import block_scales, operand_tile, step_scale
from fewbits._kernels.runtime.pdl import pdl_wait


@triton.jit
def promote(partial, scale, acc, C: tl.constexpr):
    if C.native and C.boxes > 1:  # plain arithmetic is moved past the next box's product, and spills
        return tl.inline_asm_elementwise(
            "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [partial, scale, acc], tl.float32, False, 1
        )
    else:
        return tl.fma(partial, scale, acc)


@triton.jit
def accumulate(acc, first, second, FIRST: tl.constexpr, SECOND: tl.constexpr, C: tl.constexpr):
    """Adds one step. Each operand is what `load_step` gives."""
    a, a_scales = first
    b, b_scales = second
    if C.block_scaled:
        return tl.dot_scaled(a, a_scales, FIRST.data.storage, b.T, b_scales, SECOND.data.storage, acc)
    elif not C.promotes:
        return tl.dot(a, b.T, acc, input_precision="ieee", out_dtype=C.sums)
    elif C.sums != tl.float32:
        return acc + tl.dot(a, b.T).to(C.sums)
    else:  # as `acc + dot`, this would be rewritten to accumulate inside the instruction
        return promote(tl.dot(a, b.T, input_precision="ieee").to(tl.float32), a_scales * b_scales, acc, C)


@triton.jit
def load_step(
    arguments, group, first, end, k, K, AXIS: tl.constexpr, SIDE: tl.constexpr, C: tl.constexpr, USE: tl.constexpr = 0
):
    """An operand's tile and its scales."""
    frame = (group, first + tl.arange(0, SIDE.rows)[:, None], k + tl.arange(0, C.step)[None, :], k, end, K)
    tile = operand_tile(arguments, frame, first, SIDE, C)
    if C.block_scaled:
        return tile, block_scales(arguments, frame, USE, SIDE)
    else:
        return tile, step_scale(arguments, frame, first, AXIS, SIDE)


@triton.jit
def multiply(arguments, job, first, last, N, K, C: tl.constexpr):
    """A tile's accumulators: for each box of rows, one for each w."""
    WEIGHTS: tl.constexpr = 1 if C.second_w is None else 2
    X_AXIS: tl.constexpr = 0 if C.swapped else 1
    group, row, end, column = job[0], job[1].to(tl.int64), job[2], job[3].to(tl.int64)
    zeros = tl.zeros((C.w.rows, C.x.rows) if C.swapped else (C.x.rows, C.w.rows), C.sums)
    accumulators = ()
    for _ in tl.static_range(C.boxes * WEIGHTS):
        accumulators += (zeros,)
    # num_stages on the loop, not on the launch, also pipelines the loads of the scales.
    for step in tl.range(first, last, num_stages=C.stages):
        k, sums = tl.cast(step, K.dtype) * C.step, ()
        weights = (load_step(arguments, group, column, N, k, K, 1 - X_AXIS, C.w, C),)
        if C.second_w is not None:
            weights += (load_step(arguments, group, column, N, k, K, 1 - X_AXIS, C.second_w, C),)
        for box in tl.static_range(C.boxes):
            x = load_step(arguments, group, row + box * C.x.rows, end, k, K, X_AXIS, C.x, C)
            for i in tl.static_range(WEIGHTS):
                if C.block_scaled and i > 0:
                    x = x[0], load_step(arguments, group, row + box * C.x.rows, end, k, K, X_AXIS, C.x, C, i)[1]
                if C.swapped:
                    sums += (accumulate(accumulators[box * WEIGHTS + i], weights[i], x, C.w, C.x, C),)
                else:
                    sums += (accumulate(accumulators[box * WEIGHTS + i], x, weights[i], C.x, C.w, C),)
        accumulators = sums
    return accumulators


@triton.jit
def finish(accumulators, arguments, job, N, P: tl.constexpr, C: tl.constexpr):
    """Runs a routine on each box of a tile."""
    group, row, end, column = job
    results = ()
    for i in tl.static_range(len(accumulators)):
        results += ((accumulators[i].T if C.swapped else accumulators[i]).to(tl.float32),)
    columns = column.to(tl.int64) + tl.arange(0, C.w.rows)
    for box in tl.static_range(C.boxes):
        rows = row.to(tl.int64) + box * C.x.rows + tl.arange(0, C.x.rows)
        frame = (group, rows[:, None], columns[None, :], column, end, N)
        run(results[box * len(results) // C.boxes :], arguments, frame, P)


@triton.jit
def dense(arguments, scratch, M, N, K, split_bits, C: tl.constexpr):
    ROWS: tl.constexpr = C.boxes * C.x.rows
    PART_SIZE: tl.constexpr = ROWS * C.w.rows * (1 if C.second_w is None else 2)
    item = tl.program_id(0)
    tile = item >> split_bits
    i, j = tile_position(tile, tile_count(M, ROWS), tile_count(N, C.w.rows))
    job = (tile * 0, i.to(tl.int64) * ROWS, M, j.to(tl.int64) * C.w.rows)
    first, last = split_steps(item, split_bits, tile_count(K, C.step))
    if C.may_split:
        counter = tile_counter(scratch, tile, tl.num_programs(0), split_bits, PART_SIZE)
    accumulators, finished = multiply(arguments, job, first, last, N, K, C), tile >= 0
    if C.may_split and split_bits > 0:
        SHAPE: tl.constexpr = accumulators[0].shape
        within = tl.arange(0, SHAPE[0])[:, None] * SHAPE[1] + tl.arange(0, SHAPE[1])[None, :]
        parts = scratch + (tile << split_bits) * PART_SIZE + within
        finished, accumulators = join_parts(accumulators, parts, counter, item, split_bits, PART_SIZE)
    if finished:
        finish(accumulators, arguments, job, N, C.epilogue, C)


@triton.jit
def grouped(arguments, groups, M, N, K, C: tl.constexpr):
    ROWS: tl.constexpr = C.boxes * C.x.rows
    tile = tl.program_id(0)
    cursor, live = (tile * 0, tile * 0, tile * 0), tile >= 0
    while live:
        job, cursor, _ = find_job(tile, cursor, groups, (M, N), tl.arange(0, WINDOW), ROWS, C.w.rows, C.masked)
        live = job[1] < job[2]
        if job[0] < groups[2]:
            finish(multiply(arguments, job, 0, tile_count(K, C.step), N, K, C), arguments, job, N, C.epilogue, C)
        elif C.rest is not None and live:
            finish((), arguments, (groups[2] - 1, job[1], job[2], job[3]), N, C.rest, C)
        tile += tl.num_programs(0)


@triton.jit
def along_k(arguments, groups, M, N, K, C: tl.constexpr):
    ROWS: tl.constexpr = C.boxes * C.x.rows
    row_tiles, column_tiles = tile_count(M, ROWS), tile_count(N, C.w.rows)
    group = tl.program_id(0) // (row_tiles * column_tiles)
    i, j = tile_position(tl.program_id(0) - group * (row_tiles * column_tiles), row_tiles, column_tiles)
    job = (group, i.to(tl.int64) * ROWS, M, j.to(tl.int64) * C.w.rows)
    first, last = steps_through(group - 1, groups, K, C.step), steps_through(group, groups, K, C.step)
    if first < last:
        finish(multiply(arguments, job, first, last, N, K, C), arguments, job, N, C.epilogue, C)
    else:
        finish((), arguments, job, N, C.rest, C)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "N", "K"])
def gemm_kernel(
    pointers, strides, numbers, scratch, sizes, sizes_stride, count, M, N, K, split_bits,
    C: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    if sizes is None:
        dense((pointers, strides, numbers), scratch, M, N, K, split_bits, C)
    elif C.along_k:
        along_k((pointers, strides, numbers), (sizes, sizes_stride, count), M, N, K, C)
    else:
        grouped((pointers, strides, numbers), (sizes, sizes_stride, count), M, N, K, C)
