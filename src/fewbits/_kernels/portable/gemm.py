"""The product, dense or grouped, for any operands and strides.

Each step along K lies inside one scale block. Its product starts from zero and is scaled into an fp32
accumulator, because FP8 instructions accumulate more narrowly. A target with no FP8 instruction decodes
its tiles in registers, as does a product with one plain operand. A `fuse` is evaluated there too.

A dense product has a program for each split of each tile. A grouped one has persistent programs.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from fewbits._kernels.shared.codecs import decode_fp8, narrow, widen
from fewbits._kernels.shared.gemm import UNSPECIALIZED
from fewbits._kernels.shared.launch import Constants
from fewbits._kernels.shared.pdl import await_producer
from fewbits._kernels.shared.routines import Reach, Routine, column_offsets, locate, row_places, run
from fewbits._kernels.shared.split_k import join_parts, tile_counter
from fewbits._kernels.shared.tiles import WINDOW, find_job, split_steps, tile_count, tile_position


@dataclass(frozen=True)
class Side(Constants):
    """An operand's part in a tile."""

    rows: int
    data: Reach | None
    routine: Routine | None  # of a `fuse`
    scale: Reach | None  # if it varies along K
    shares_scale: bool


@dataclass(frozen=True)
class Config(Constants):
    """What the kernel is compiled for."""

    x: Side
    w: Side
    second_w: Side | None
    step: int
    stages: int
    dot: Any  # the type that the matrix instruction takes
    promotes: bool  # whether each step's product starts from zero
    native: bool  # see `codecs`
    may_split: bool
    masked: bool
    epilogue: Routine
    rest: Routine | None


@triton.jit
def operand_tile(arguments, frame, SIDE: tl.constexpr, C: tl.constexpr):
    if SIDE.data is None:
        inside = (frame[1] < frame[4]) & (frame[2] < frame[5])
        return narrow(tl.where(inside, run((), arguments, frame, SIDE.routine), 0.0), C.dot)
    else:
        places, mask = locate(arguments, frame, SIDE.data)
        places, mask = tl.broadcast(places, mask & (frame[1] < frame[4]) & (frame[2] >= 0))
        if C.dot.primitive_bitwidth == 8:  # a cast of the loaded tile would take it through registers
            places = places.to(tl.pointer_type(tl.float8e4nv if SIDE.data.storage == "e4m3" else tl.float8e5))
        tile = tl.load(places, mask, other=0.0)
        if tile.dtype == tl.uint8:
            return decode_fp8(tile, SIDE.data.storage, C.native).to(C.dot)
        else:
            return widen(tile) if tl.float32 == C.dot else tile


@triton.jit
def first_scales(arguments, group, first, end, SIDE: tl.constexpr):
    """Rows past the end borrow the last row's scales, and are never stored."""
    if SIDE.scale is None:
        return first
    else:
        rows = first if SIDE.shares_scale else tl.minimum(first + tl.arange(0, SIDE.rows), end - 1)
        return row_places(arguments, group, rows, SIDE.scale)


@triton.jit
def step_scale(arguments, places, k, AXIS: tl.constexpr, SIDE: tl.constexpr):
    if SIDE.scale is None:
        return tl.full((), 1.0, tl.float32)
    else:
        scale = tl.load(places + column_offsets(arguments, k // SIDE.scale.column_block, SIDE.scale))
        return scale if len(scale.shape) == 0 else tl.expand_dims(scale, AXIS)


@triton.jit
def accumulate(acc, x_tile, x_scale, arguments, frame, w_scales, W: tl.constexpr, C: tl.constexpr):
    w_tile = operand_tile(arguments, frame, W, C).T
    if C.promotes:  # as `acc + dot`, this would be rewritten to accumulate inside the instruction
        scale = x_scale * step_scale(arguments, w_scales, frame[3], 0, W)
        return tl.fma(tl.dot(x_tile, w_tile, input_precision="ieee"), scale, acc)
    else:
        return tl.dot(x_tile, w_tile, acc, input_precision="ieee")


@triton.jit
def frame_of(job, N, C: tl.constexpr):
    group, row, end, column = job
    rows, columns = row.to(tl.int64) + tl.arange(0, C.x.rows), column.to(tl.int64) + tl.arange(0, C.w.rows)
    return group, rows[:, None], columns[None, :], column, end, N


@triton.jit
def multiply(arguments, job, first, last, N, K, C: tl.constexpr):
    """A tile's accumulators."""
    group, row, end, column = job
    m = row.to(tl.int64) + tl.arange(0, C.x.rows)[:, None]
    n = column.to(tl.int64) + tl.arange(0, C.w.rows)[:, None]
    x_scales = first_scales(arguments, group, row.to(tl.int64), end, C.x)
    w_scales = first_scales(arguments, group, column.to(tl.int64), N, C.w)
    acc = tl.zeros((C.x.rows, C.w.rows), tl.float32)
    if C.second_w is not None:
        second, second_scales = acc, first_scales(arguments, group, column.to(tl.int64), N, C.second_w)
    # num_stages on the loop, not on the launch, also pipelines the loads of the scales.
    for step in tl.range(first, last, num_stages=C.stages):
        k = tl.cast(step, K.dtype) * C.step
        depths = k + tl.arange(0, C.step)[None, :]
        x_tile = operand_tile(arguments, (group, m, depths, k, end, K), C.x, C)
        x_scale, frame = step_scale(arguments, x_scales, k, 1, C.x), (group, n, depths, k, N, K)
        acc = accumulate(acc, x_tile, x_scale, arguments, frame, w_scales, C.w, C)
        if C.second_w is not None:
            second = accumulate(second, x_tile, x_scale, arguments, frame, second_scales, C.second_w, C)
    return (acc,) if C.second_w is None else (acc, second)


@triton.jit
def dense(arguments, scratch, M, N, K, split_bits, C: tl.constexpr):
    PART_SIZE: tl.constexpr = C.x.rows * C.w.rows * (1 if C.second_w is None else 2)
    item = tl.program_id(0)
    tile = item >> split_bits
    i, j = tile_position(tile, tile_count(M, C.x.rows), tile_count(N, C.w.rows))
    job = (tile * 0, i.to(tl.int64) * C.x.rows, M, j.to(tl.int64) * C.w.rows)
    first, last = split_steps(item, split_bits, tile_count(K, C.step))
    if C.may_split:
        counter = tile_counter(scratch, tile, tl.num_programs(0), split_bits, PART_SIZE)
    accumulators, finished = multiply(arguments, job, first, last, N, K, C), tile >= 0
    if C.may_split and split_bits > 0:
        within = tl.arange(0, C.x.rows)[:, None] * C.w.rows + tl.arange(0, C.w.rows)[None, :]
        parts = scratch + (tile << split_bits) * PART_SIZE + within
        finished, accumulators = join_parts(accumulators, parts, counter, item, split_bits, PART_SIZE)
    if finished:
        run(accumulators, arguments, frame_of(job, N, C), C.epilogue)


@triton.jit
def grouped(arguments, groups, M, N, K, C: tl.constexpr):
    tile = tl.program_id(0)
    cursor, live = (tile * 0, tile * 0, tile * 0), tile >= 0
    while live:
        job, cursor, _ = find_job(tile, cursor, groups, (M, N), tl.arange(0, WINDOW), C.x.rows, C.w.rows, C.masked)
        live = job[1] < job[2]
        if job[0] < groups[2]:
            accumulators = multiply(arguments, job, 0, tile_count(K, C.step), N, K, C)
            run(accumulators, arguments, frame_of(job, N, C), C.epilogue)
        elif C.rest is not None and live:
            run((), arguments, frame_of((groups[2] - 1, job[1], job[2], job[3]), N, C), C.rest)
        tile += tl.num_programs(0)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "N", "K"])
def gemm_kernel(
    pointers, strides, numbers, scratch, sizes, sizes_stride, count, M, N, K, split_bits,
    C: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_producer(PDL)
    if sizes is None:
        dense((pointers, strides, numbers), scratch, M, N, K, split_bits, C)
    else:
        grouped((pointers, strides, numbers), (sizes, sizes_stride, count), M, N, K, C)
