"""The tile of the portable GEMM, from a target's limits. Problems here are `factored`."""

import math
from typing import NamedTuple

import torch
import triton.language as tl

from fewbits._ir import tensors_of
from fewbits._kernels.common.gemm.arguments import shares_scale
from fewbits._kernels.portable.gemm.instructions import BLOCK_SCALED, FP8, MatrixInstruction, is_symmetric_int8
from fewbits._kernels.problems import INT32_DEPTH, Gemm, Operand
from fewbits._kernels.runtime.target import Target

FEW_ROWS, SOME_ROWS = 16, 256  # the most that the two smaller tiles are chosen for
LONGEST_STEP = 128
LARGE_TILE_REGISTERS = 1 << 16
RESIDENT_THREADS = 512  # as many as have 128 registers each


class Tile(NamedTuple):
    """What one program multiplies, and with what."""

    x_rows: int
    w_rows: int  # of each w
    warps: int
    stages: int  # the most
    boxes: int = 1  # the rows of x are multiplied in this many parts, whose products share their registers
    resident: int = 1  # the programs that must fit on a processor at once


def is_stored(operand: Operand, chosen: MatrixInstruction) -> bool:
    """Whether the instruction takes an operand as it lies in memory."""
    return operand.data is not None and operand.dtype == chosen.dtype


def sums_of(problem: Gemm) -> tl.dtype:
    """The type of the accumulators. Without an instruction for int8, the product of one step is exact in fp32."""
    if not all(is_symmetric_int8(each.format) and each.scale is None for each in (problem.x, *problem.w)):
        return tl.float32
    return tl.int32 if problem.depth < INT32_DEPTH else tl.int64


def choose_tile(problem: Gemm, target: Target, chosen: MatrixInstruction, rows: int) -> Tile:
    """With `batch_invariant` no tile is so small that it changes the instruction, its operands' order or the step."""
    least, w = _least_rows(target, chosen), problem.w[0]
    columns, stages = max(64, problem.block, least), 4 if target.copies_asynchronously else 2
    if rows <= FEW_ROWS and not target.batch_invariant:
        return Tile(FEW_ROWS, columns, 4, 6 if target.copies_asynchronously else 2)
    wide = chosen.dtype == torch.float32 or sums_of(problem) == tl.int64
    small = rows <= SOME_ROWS or wide or target.registers < LARGE_TILE_REGISTERS
    if len(problem.w) > 1 and columns > 64 and _is_cramped(target):
        return Tile(64, columns, 16, stages)
    if small and not (target.batch_invariant and least > 64):
        return Tile(64, columns, columns // 16, stages)
    warps = 16 if chosen.name == FP8 and _is_cramped(target) else 8  # a step's product doubles the accumulators
    if len(problem.w) > 1:
        return Tile(max(8192 // columns, least), columns, warps, stages)
    # A warpgroup's FP8 instruction is awaited at every step, so it takes a second program to keep it busy. On an H100
    # that is 1.2 to 1.3 times as fast. Two boxes leave no registers for a scale in every column.
    awaited = chosen.name == FP8 and least > FEW_ROWS and not target.has_tensor_memory
    if awaited and (w.scale is None or shares_scale(problem, w, 128)):
        return Tile(128, 128, 4, 3, boxes=2, resident=2)
    return Tile(128, 128, warps, stages)


def swaps(problem: Gemm, target: Target, chosen: MatrixInstruction, rows: int) -> bool:
    """Whether w is to be the instruction's first operand, beside a box of `rows` of x.

    A decoded tile stays in registers only as the first. The second goes through shared memory, which suits it better
    where several warps would each have to decode it: with many rows, and an instruction of one warp.
    """
    once = rows <= FEW_ROWS or (target.instruction_rows > FEW_ROWS and is_stored(problem.x, chosen))
    return rows < _least_rows(target, chosen) or (once and not is_stored(problem.w[0], chosen))


def step_of(problem: Gemm, target: Target, chosen: MatrixInstruction, tile: Tile) -> int:
    """128 bytes of the instruction's type, or more for few rows, whose time goes on reading a narrower w."""
    if chosen.name == BLOCK_SCALED:
        return LONGEST_STEP
    step = LONGEST_STEP // (chosen.dtype or torch.int8).itemsize
    if chosen.dtype and tile.x_rows <= FEW_ROWS and problem.w[0].format:
        step *= 2
    if _is_cramped(target) and tile.x_rows > FEW_ROWS:
        step //= 2
    scales = [each.scale for each in (problem.x, *problem.w) if each.scale is not None]
    return math.gcd(step, *(problem.access(each).blocks[2] for each in scales))


def occupancy(problem: Gemm, target: Target, chosen: MatrixInstruction, tile: Tile, step: int) -> tuple[int, int]:
    """The stages that shared memory holds, and how many programs then fit on a processor."""
    stage, decoded = 1, 0  # an operand may have no tensors
    for i, operand in enumerate((problem.x, *problem.w)):
        rows = tile.w_rows if i else tile.x_rows
        for slot in tensors_of(operand.value) + ([] if operand.scale is None else [operand.scale]):
            access = problem.access(slot)
            block = access.blocks[2]
            if slot != operand.data and (block >= problem.depth or block % step == 0):
                places = 1
            else:  # each element loads its own copy of a block that straddles steps
                places = step // block if step % block == 0 else step
            stage += rows * max(places * access.layout.dtype.itemsize, 4)
        if chosen.dtype and not is_stored(operand, chosen):  # it may change its layout through shared memory
            decoded += rows * step * chosen.dtype.itemsize
    stages = max(min((target.shared_memory // tile.resident - decoded) // stage, tile.stages), 1)
    threads = tile.warps * target.warp_size
    return stages, max(min(target.shared_memory // (stages * stage + decoded), RESIDENT_THREADS // threads), 1)


def _is_cramped(target: Target) -> bool:
    """Whether the next step waits in registers, and warps are narrow, so that each thread has more of it."""
    return not target.copies_asynchronously and target.warp_size == 32


def _least_rows(target: Target, chosen: MatrixInstruction) -> int:
    """Of the instruction's first operand."""
    return 128 if chosen.name == BLOCK_SCALED and target.has_tensor_memory else target.instruction_rows
