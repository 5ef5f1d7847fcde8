"""The portable GEMM, dense or grouped, for any operands and strides.

A target with no instruction for a format dequantizes its tiles in registers. A `fuse` is evaluated there too. Where a
scale is left to multiply partial sums (see `scale_placement`), each step along K lies inside one of its blocks, and
the step's product starts from zero and is scaled into the accumulator. So does that of any FP8 instruction, since those
accumulate more narrowly than fp32.

A dense GEMM has a CTA for each split of each tile. A grouped one has persistent CTAs, unless its groups are along K:
then each tile of each group has a CTA.
"""

from collections import namedtuple
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from fewbits._kernels.common import tile_eval
from fewbits._kernels.common.codecs import INTERPRETED, narrow, scale_value, widen
from fewbits._kernels.common.evaluator import fma_in_place
from fewbits._kernels.common.gemm import tile_coords
from fewbits._kernels.common.gemm.arguments import UNSPECIALIZED
from fewbits._kernels.common.gemm.split_k import join_splits, tile_counter
from fewbits._kernels.common.gemm.tile_coords import GroupCursor, GroupSizes, WorkTile, tile_count
from fewbits._kernels.common.tile_eval import KernelArgs, TensorView, TileCoords, TileProgram
from fewbits._kernels.portable.gemm import words
from fewbits._kernels.runtime.launch import ConstexprStruct
from fewbits._kernels.runtime.pdl import pdl_wait

StepOperand = namedtuple("StepOperand", "tile scales")


@dataclass(frozen=True)
class GemmOperand(ConstexprStruct):
    """An operand's part in one product of tiles."""

    rows: int
    data: TensorView | None  # if the instruction takes it as it is stored
    tile_program: TileProgram | None  # if it does not
    clamps: bool  # whether rows past the end read the last one again, which takes fewer registers than masks
    block: int | None  # if `words` loads it, the part of a step that has one scale and zero point in `tile_program`
    truncates: bool  # whether its values are exact in `dot`, and rounding them would be done in software
    trims: bool  # whether what lies past K has to be cleared, since loading zeros there is not enough
    scale: TensorView | None  # if the instruction applies it, or it multiplies each step's product
    shares_scale: bool


@dataclass(frozen=True)
class GemmConfig(ConstexprStruct):
    x: GemmOperand
    w: GemmOperand
    second_w: GemmOperand | None
    boxes: int  # how many times a tile holds the rows of `x`
    step: int
    stages: int
    dot: Any  # the type that operands are dequantized to, if any is
    sums: Any  # the type of the accumulators
    block_scaled: bool
    promotes: bool  # whether each step's product starts from zero
    swap_ab: bool  # whether w is the instruction's first operand, so that the accumulators are transposed
    native: bool  # see `codecs`
    may_split: bool
    masked: bool
    along_k: bool
    factors: tuple[int, ...]  # of the kernel's strides, where it needs them
    epilogue: TileProgram
    rest: TileProgram | None


@triton.constexpr_function
def element_type(storage: str) -> Any:
    """In which an instruction takes bytes."""
    return {"e4m3": tl.float8e4nv, "e5m2": tl.float8e5, "int8": tl.int8}.get(storage, tl.uint8)


@triton.jit
def stored_tile(arguments, coords, first, X: tl.constexpr):
    T: tl.constexpr = X.data
    inner = tile_eval.in_bytes(coords, coords.columns.shape[1] // 2) if T.packed else coords
    if X.clamps and T.wide:
        top = tl.minimum(first, coords.row_end - 1)
        below = tl.minimum(tl.arange(0, X.rows)[:, None], tl.minimum(coords.row_end - 1 - top, X.rows).to(tl.int32))
        offsets = below * tl.cast(tile_eval.strides_of(arguments, T).row, tl.int32) + tl.arange(
            0, inner.columns.shape[1]
        )
        ptrs = tile_eval.row_ptrs(arguments, coords.group, top, T) + inner.first_column + offsets.to(tl.uint32)
        ptrs, mask = tl.multiple_of(ptrs, [1, 16]), inner.columns < inner.column_end // T.run * T.run
    else:
        ptrs, mask = tile_eval.locate(arguments, inner, T, T.packed)
        mask &= (coords.rows < coords.row_end) & (inner.columns >= 0)
    ptrs, mask = tl.broadcast(ptrs, mask)
    if T.storage == "e4m3" or T.storage == "e5m2":  # a cast of the loaded tile would take it through registers
        ptrs = ptrs.to(tl.pointer_type(element_type(T.storage)))
    tile = tl.load(ptrs, mask, other=0.0)
    if X.trims:
        tile = tl.where(inner.columns < coords.column_end // 2, tile, tile & 0xF)
    return tile


@triton.jit
def operand_tile(arguments, coords, first, X: tl.constexpr, C: tl.constexpr):
    """A step's rows from `first` on, as the instruction takes them."""
    if X.data is None:
        if X.block is not None:
            values = words.values_by_block(arguments, coords, X)
        else:
            values = tile_eval.operand_values(arguments, coords, X.tile_program)
        inside = (coords.rows < coords.row_end) & (coords.columns < coords.column_end)
        values = tl.where(inside, values, 0.0) if X.trims else tl.broadcast(values, inside)[0]
        tile = words.truncated(values, C.dot) if X.truncates else narrow(values, C.dot)
    elif X.block is not None:
        tile = words.load_bytes(arguments, coords, X.data)
        tile = tile.to(element_type(X.data.storage), bitcast=True)
    else:
        tile = stored_tile(arguments, coords, first, X)
    return widen(tile) if INTERPRETED and tile.dtype == tl.bfloat16 else tile  # the interpreter cannot multiply those


@triton.jit
def block_scales(arguments, coords, USE: tl.constexpr, X: tl.constexpr):
    """What a block-scaled instruction takes.

    Triton 3.6 cannot give one tile of scales to two instructions of sm100. Each `USE` therefore has a load of its own,
    told apart by the tiny scale that it gives to the zeros outside the tensor.
    """
    scales = tile_eval.fetch_blocks(arguments, coords, X.scale, USE)
    scales = tl.broadcast_to(scales, (X.rows, scales.shape[1]))
    return scales.to(tl.float8e4nv, bitcast=True) if X.scale.storage == "e4m3" else scales


@triton.jit
def step_scale(arguments, coords, first, AXIS: tl.constexpr, X: tl.constexpr):
    """What multiplies the step's product, with `AXIS` added. Rows past the end borrow the last row's."""
    if X.scale is None:
        return tl.full((), 1.0, tl.float32)
    else:
        rows = tl.minimum(first if X.shares_scale else first + tl.arange(0, X.rows), coords.row_end - 1)
        ptrs = tile_eval.row_ptrs(arguments, coords.group, rows, X.scale)
        scale = tl.load(
            ptrs + tile_eval.column_offsets(arguments, coords.first_column // X.scale.column_block, X.scale)
        )
        scale = scale_value(scale, X.scale.storage, False)
        return scale if len(scale.shape) == 0 else tl.expand_dims(scale, AXIS)


@triton.jit
def promote(partial, scale, acc, C: tl.constexpr):
    return fma_in_place(partial, scale, acc) if C.native and C.boxes > 1 else tl.fma(partial, scale, acc)


@triton.jit
def accumulate(acc, first, second, FIRST: tl.constexpr, SECOND: tl.constexpr, C: tl.constexpr):
    """Adds one step, of two `StepOperand`s."""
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
    arguments, group, first, end, k, K, AXIS: tl.constexpr, X: tl.constexpr, C: tl.constexpr, USE: tl.constexpr = 0
):
    coords = TileCoords(group, first + tl.arange(0, X.rows)[:, None], k + tl.arange(0, C.step)[None, :], k, end, K)
    tile = operand_tile(arguments, coords, first, X, C)
    if C.block_scaled:
        return StepOperand(tile, block_scales(arguments, coords, USE, X))
    else:
        return StepOperand(tile, step_scale(arguments, coords, first, AXIS, X))


@triton.jit
def mainloop(arguments, work, first, last, N, K, C: tl.constexpr):
    """A tile's accumulators: for each box of rows, one for each w."""
    WEIGHTS: tl.constexpr = 1 if C.second_w is None else 2
    X_AXIS: tl.constexpr = 0 if C.swap_ab else 1
    group, row, end, column = work.group, work.row.to(tl.int64), work.row_end, work.column.to(tl.int64)
    zeros = tl.zeros((C.w.rows, C.x.rows) if C.swap_ab else (C.x.rows, C.w.rows), C.sums)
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
                    again = load_step(arguments, group, row + box * C.x.rows, end, k, K, X_AXIS, C.x, C, i)
                    x = StepOperand(x.tile, again.scales)
                if C.swap_ab:
                    sums += (accumulate(accumulators[box * WEIGHTS + i], weights[i], x, C.w, C.x, C),)
                else:
                    sums += (accumulate(accumulators[box * WEIGHTS + i], x, weights[i], C.x, C.w, C),)
        accumulators = sums
    return accumulators


@triton.jit
def finish(accumulators, arguments, work, N, P: tl.constexpr, C: tl.constexpr):
    """Runs a program on each box of a tile."""
    group, row, end, column = work
    results = ()
    for i in tl.static_range(len(accumulators)):
        results += ((accumulators[i].T if C.swap_ab else accumulators[i]).to(tl.float32),)
    columns = column.to(tl.int64) + tl.arange(0, C.w.rows)
    for box in tl.static_range(C.boxes):
        rows = row.to(tl.int64) + box * C.x.rows + tl.arange(0, C.x.rows)
        coords = TileCoords(group, rows[:, None], columns[None, :], column, end, N)
        tile_eval.run(results[box * len(results) // C.boxes :], arguments, coords, P)


@triton.jit
def dense(arguments, scratch, M, N, K, split_bits, C: tl.constexpr):
    ROWS: tl.constexpr = C.boxes * C.x.rows
    PART_SIZE: tl.constexpr = ROWS * C.w.rows * (1 if C.second_w is None else 2)
    item = tl.program_id(0)
    tile = item >> split_bits
    i, j = tile_coords.tile_position(tile, tile_count(M, ROWS), tile_count(N, C.w.rows))
    work = WorkTile(tile * 0, i.to(tl.int64) * ROWS, M, j.to(tl.int64) * C.w.rows)
    first, last = tile_coords.split_steps(item, split_bits, tile_count(K, C.step))
    if C.may_split:
        counter = tile_counter(scratch, tile, tl.num_programs(0), split_bits, PART_SIZE)
    accumulators, finished = mainloop(arguments, work, first, last, N, K, C), tile >= 0
    if C.may_split and split_bits > 0:
        SHAPE: tl.constexpr = accumulators[0].shape
        within = tl.arange(0, SHAPE[0])[:, None] * SHAPE[1] + tl.arange(0, SHAPE[1])[None, :]
        parts = scratch + (tile << split_bits) * PART_SIZE + within
        finished, accumulators = join_splits(accumulators, parts, counter, item, split_bits, PART_SIZE)
    if finished:
        finish(accumulators, arguments, work, N, C.epilogue, C)


@triton.jit
def grouped(arguments, groups, M, N, K, C: tl.constexpr):
    ROWS: tl.constexpr = C.boxes * C.x.rows
    tile = tl.program_id(0)
    cursor, live = GroupCursor(tile * 0, tile * 0, tile * 0), tile >= 0
    while live:
        work, cursor, _ = tile_coords.find_work(
            tile, cursor, groups, M, N, tl.arange(0, tile_coords.WINDOW), ROWS, C.w.rows, C.masked
        )
        live = work.row < work.row_end
        if work.group < groups.num_groups:
            finish(mainloop(arguments, work, 0, tile_count(K, C.step), N, K, C), arguments, work, N, C.epilogue, C)
        elif C.rest is not None and live:
            finish((), arguments, WorkTile(groups.num_groups - 1, work.row, work.row_end, work.column), N, C.rest, C)
        tile += tl.num_programs(0)


@triton.jit
def along_k(arguments, groups, M, N, K, C: tl.constexpr):
    ROWS: tl.constexpr = C.boxes * C.x.rows
    row_tiles, column_tiles = tile_count(M, ROWS), tile_count(N, C.w.rows)
    group = tl.program_id(0) // (row_tiles * column_tiles)
    i, j = tile_coords.tile_position(tl.program_id(0) - group * (row_tiles * column_tiles), row_tiles, column_tiles)
    work = WorkTile(group, i.to(tl.int64) * ROWS, M, j.to(tl.int64) * C.w.rows)
    first, last = (
        tile_coords.steps_through(group - 1, groups, K, C.step),
        tile_coords.steps_through(group, groups, K, C.step),
    )
    if first < last:
        finish(mainloop(arguments, work, first, last, N, K, C), arguments, work, N, C.epilogue, C)
    else:
        finish((), arguments, work, N, C.rest, C)


@triton.jit
def with_known_factors(strides, FACTORS: tl.constexpr):
    """For AMD, Triton rebuilds each pointer without its hint of alignment, and would load one element at a time."""
    known = ()
    for i in tl.static_range(len(FACTORS)):
        known += (strides[i] // FACTORS[i] * FACTORS[i],)
    return known + strides[len(FACTORS) :]


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "N", "K"])
def gemm_kernel(
    pointers, strides, numbers, scratch, sizes, sizes_stride, count, M, N, K, split_bits,
    C: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    arguments = KernelArgs(pointers, with_known_factors(strides, C.factors), numbers)
    if sizes is None:
        dense(arguments, scratch, M, N, K, split_bits, C)
    elif C.along_k:
        along_k(arguments, GroupSizes(sizes, sizes_stride, count), M, N, K, C)
    else:
        grouped(arguments, GroupSizes(sizes, sizes_stride, count), M, N, K, C)
