"""MXFP4 by MXFP4 on FP8 tensor cores. A launch before the GEMM rewrites x in e5m2, with one scale for each row.

That is exact for blocks within 2^`MOST_SHIFT` of the row's largest. Any smaller one keeps a *residual* factor, which
the mainloop applies block by block. A row of residuals starts with whether any of them is not 1.

MXFP8 has no such room: shifting e4m3 drops bits, and a partial sum for every 32 costs more than 16-bit instructions.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from fewbits._formats import WHOLE, Format
from fewbits._kernels.common import evaluator
from fewbits._kernels.common.codecs import MAGNITUDE, bits_of, from_bits
from fewbits._kernels.common.gemm.arguments import GemmArguments
from fewbits._kernels.common.tile_eval import KernelArgs, TileCoords, operand_values
from fewbits._kernels.hopper.gemm.launch import scratch_of
from fewbits._kernels.problems import Access, Gemm, Operand, Plan, Strided, cdiv, in_sequence
from fewbits._kernels.runtime.launch import Launch, Pointer
from fewbits._kernels.runtime.pdl import pdl_mode, pdl_wait
from fewbits._kernels.runtime.target import Target

BLOCK, BLOCKS = tl.constexpr(32), tl.constexpr(64)  # the second is how many a CTA takes at once
TOP, MOST_SHIFT = tl.constexpr(15), tl.constexpr(25)  # e5m2's largest exponent, and how far e2m1 can go down from it
LONGEST_STAGE = 512


@triton.jit
def read_blocks(arguments, group, row, first, M, K, X: tl.constexpr):
    """Their values, and the biased exponent of the largest in each, or -1 if all are zero."""
    columns = first + tl.arange(0, BLOCKS * BLOCK)[None, :]
    values = operand_values(arguments, TileCoords(group, row + tl.zeros((1, 1), tl.int32), columns, first, M, K), X)
    values = tl.where(columns < K, values, 0.0).reshape(BLOCKS, BLOCK)
    largest = tl.max(bits_of(values) & MAGNITUDE, 1)
    return values, tl.where(largest == 0, -1, largest >> 23)


@triton.jit
def scaled(values, exponent):
    """By two factors, since the power of 2 may be out of range."""
    half = exponent >> 1
    return values * from_bits(half + 127 << 23) * from_bits(exponent - half + 127 << 23)


@triton.jit(do_not_specialize=["M", "K"])
def shift_x_kernel(
    pointers, strides, numbers, codes, scales, residuals, M, K, width, X: tl.constexpr, PDL: tl.constexpr
):
    """A CTA takes a row."""
    arguments, number = KernelArgs(pointers, strides, numbers), tl.program_id(0)
    group, row, residuals = number // M, number % M, residuals + number.to(tl.int64) * (1 + width // BLOCK)
    pdl_wait(PDL)
    top, least = 0, 255
    for first in range(0, K, BLOCKS * BLOCK):
        _values, exponents = read_blocks(arguments, group, row, first, M, K, X)
        top = tl.maximum(top, tl.max(exponents, 0))
        least = tl.minimum(least, tl.min(tl.where(exponents < 0, 255, exponents), 0))
    tl.store(scales + number, tl.where(top == 255, float("nan"), scaled(1.0, top - 127 - TOP)))
    tl.store(residuals, (top - least > MOST_SHIFT).to(tl.float32))
    for first in range(0, width, BLOCKS * BLOCK):
        values, exponents = read_blocks(arguments, group, row, first, M, K, X)
        left = tl.where(exponents < 0, 0, tl.maximum(top - exponents - MOST_SHIFT, 0))
        blocks = first // BLOCK + tl.arange(0, BLOCKS)
        tl.store(residuals + 1 + blocks, scaled(1.0, -left), blocks * BLOCK < width)
        halves = scaled(values, TOP + 127 - top + left[:, None]).to(tl.float16).to(tl.uint16, bitcast=True)
        columns = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
        tl.store(codes + number.to(tl.int64) * width + columns, (halves >> 8).to(tl.uint8), columns < width)


def applies(problem: Gemm, target: Target) -> bool:
    """A row with residuals changes the order of its neighbours' sums."""

    def is_mxfp4(operand: Operand) -> bool:
        format, block = operand.format, operand.scale is not None and problem.access(operand.scale).blocks[2]
        return bool(format and (format.element, format.scale) == ("e2m1", "e8m0") and block == BLOCK.value < problem.k)

    return is_mxfp4(problem.x) and is_mxfp4(problem.w[0]) and not target.batch_invariant


def plan_gemm(given: Gemm, target: Target, plan_shifted: Callable[[Gemm, int], Plan]) -> Plan:
    """`plan_shifted` takes the problem with x rewritten, and the slot of the residuals."""
    (count, M, _), first, masked = given.shape, len(given.tensors), bool(given.groups and given.groups.masked)
    rows, width = (count if masked else 1) * M, cdiv(given.k, LONGEST_STAGE) * LONGEST_STAGE

    def scratch(columns: int, dtype: torch.dtype, storage: str, block: int) -> Access:
        strides = M * columns * masked, columns, int(columns > 1)
        return Access(
            Strided((rows, columns), (columns, 1), dtype, True), storage, (1 if masked else count, 1, block), strides
        )

    made = [scratch(width, torch.float8_e5m2, "e5m2", 1), scratch(1, torch.float32, "f32", given.k)]
    made.append(scratch(1 + width // BLOCK.value, torch.float32, "f32", BLOCK.value))
    problem = given._replace(tensors=(*given.tensors, *made))
    arguments = GemmArguments(problem, target)
    program = arguments.tile_program(problem.x.value, arguments.shape_of(problem.x))
    values = arguments.common(1, scratch_of(problem)) | {"K": problem.k, "width": width, "X": program}
    values["codes"] = Pointer(first, made[0].layout._replace(dtype=torch.uint8))
    values |= {"scales": Pointer(first + 1, made[1].layout), "residuals": Pointer(first + 2, made[2].layout)}
    shift = Launch(shift_x_kernel, rows, values, pdl_mode(target, True), **evaluator.options(target), num_warps=4)
    x = Operand(problem.x.value, None, Format("e5m2", (1, WHOLE)), first, first + 1)
    multiply = plan_shifted(problem._replace(x=x), first + 2)
    before = Plan(multiply.backend, "shift_x", multiply.tiles, multiply.reason, shift, launches=(shift,))
    return in_sequence([before, multiply], first, [each.layout for each in made])
