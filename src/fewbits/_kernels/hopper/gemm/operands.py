"""Which operands the Hopper GEMMs take, and how TMA sees them."""

import math
from functools import cache
from typing import NamedTuple

import torch

from fewbits._formats import ELEMENTS
from fewbits._kernels.common.gemm.scale_placement import scale_folds, scaled_along_k
from fewbits._kernels.gluon import TensorDescriptor, gl
from fewbits._kernels.problems import INT32_K, Gemm, Operand, Strided, cdiv
from fewbits._kernels.runtime.launch import Pointer

MAX_SIZE = 1 << 30  # TMA's coordinates are 32-bit
STEP_BYTES = 128
# What `wgmma_rs` decodes. A format with any other element takes the portable backend.
DEQUANTIZED_ELEMENTS = ("e4m3", "e5m2", "e2m1", "nf4", "int4", "uint4", "int8", "uint8")
HALVES = (torch.bfloat16, torch.float16)


class TmaMatrix(NamedTuple):
    """All of an operand's groups as one matrix, in stored elements."""

    slot: int
    layout: Strided
    rows: int
    k: int
    stride: int
    group_rows: int  # from one group to the next

    def descriptor(self, box_rows: int, step: int, base: Pointer | None = None) -> TensorDescriptor:
        base, layout = base or Pointer(self.slot, self.layout), _swizzled(step, self.layout.dtype.itemsize)
        return TensorDescriptor(base, [self.rows, self.k], [self.stride, 1], [box_rows, step], layout)


@cache
def _swizzled(step: int, itemsize: int) -> gl.NVMMASharedLayout:
    width = min(step * itemsize, STEP_BYTES)
    return gl.NVMMASharedLayout(swizzle_byte_width=width, element_bitwidth=8 * itemsize, rank=2)


def as_matrix(problem: Gemm, operand: Operand) -> TmaMatrix:
    assert operand.data is not None
    access, rows = problem.access(operand.data), problem.shape[1 if operand is problem.x else 2]
    group_stride, stride, _ = access.strides
    k = cdiv(problem.k, 2) if element_bits(problem, operand) == 4 else problem.k
    if rows == 1:  # a single row may have any stride, so it is given one that TMA accepts
        stride = group_stride or cdiv(k, 16) * 16
    apart = group_stride // max(stride, 1)
    return TmaMatrix(operand.data, access.layout, (problem.shape[0] - 1) * apart + rows, k, stride, apart)


def element_bits(problem: Gemm, operand: Operand) -> int:
    if operand.format:
        return ELEMENTS[operand.format.element].bits
    return 8 * problem.access(operand.data).layout.dtype.itemsize


def dequant_dtype(problem: Gemm) -> torch.dtype | None:
    """The type that the weights are dequantized to, or None where wgmma takes both operands as they are stored."""
    x, w = problem.x, problem.w[0]
    if w.format is None or (_is_fp8(problem, x) and _is_fp8(problem, w)):
        return None
    if _is_int8(problem, x) and _is_int8(problem, w):
        return None
    if x.format and _is_fp8(problem, x) and _fits_fp8(problem, w) and _k_unit(problem, x) == STEP_BYTES:
        return torch.bfloat16 if _unsupported_by_tma(problem, "x", x) else ELEMENTS[x.format.element].dtype
    return x.dtype or torch.bfloat16


def _k_unit(problem: Gemm, operand: Operand) -> int:
    """The most of a step that shares a scale."""
    return math.gcd(problem.access(operand.scale).blocks[2] if scaled_along_k(problem, operand) else 0, STEP_BYTES)


def _fits_fp8(problem: Gemm, w: Operand) -> bool:
    """Whether FP8 holds the elements, and an instruction's 32 share a scale."""
    format = w.format
    is_plain = format is not None and format.element in ("int4", "uint4", "e2m1") and not format.zero_point
    return is_plain and _k_unit(problem, w) >= 32


def reads_x_as_stored(problem: Gemm) -> bool:
    """Where w is dequantized. Otherwise x is first written out in 16 bits."""
    x, dtype = problem.x, dequant_dtype(problem)
    return dtype not in HALVES or (x.data is not None and x.dtype == dtype and not _unsupported_by_tma(problem, "x", x))


def _is_fp8(problem: Gemm, operand: Operand) -> bool:
    format = operand.format
    if format is None or format.element not in ("e4m3", "e5m2"):
        return False
    return format.scale != "e8m0" or not scaled_along_k(problem, operand)


def _is_int8(problem: Gemm, operand: Operand) -> bool:
    format = operand.format
    return bool(format and format.element == "int8" and not format.zero_point and not scaled_along_k(problem, operand))


def unsupported_operand(problem: Gemm) -> str | None:
    dtype, weights = dequant_dtype(problem), [("w", each) for each in problem.w]
    x = problem.x
    for name, operand in [("x", x), *weights]:
        if operand.format and operand.format.element not in DEQUANTIZED_ELEMENTS:
            return f"the Hopper kernels do not dequantize {operand.format.element}, the element of {name}"
    if dtype is not None:
        if dtype.itemsize > 2 or max(problem.shape[0] * problem.shape[1], problem.k) > MAX_SIZE:
            return "x cannot be written out in 16 bits"
        if dtype in HALVES and x.format and scaled_along_k(problem, x) and not scale_folds(x.format, dtype):
            return "the scales of x cannot be folded into its elements"
    elif x.format and x.format.element == "int8" and problem.k >= INT32_K:
        return "K is too long for sums in int32"
    for name, operand in weights if dtype else [("x", x), *weights]:
        if operand.data is None:
            return f"{name} is computed in registers"
        if dtype is None and (x.dtype, operand.dtype) not in [(None, None), *zip(HALVES, HALVES, strict=True)]:
            return f"wgmma cannot take {name} as it is stored"
        if reason := _unsupported_by_tma(problem, name, operand):
            return reason
        if scaled_along_k(problem, operand) and problem.access(operand.scale).strides[2] >= MAX_SIZE:
            return f"the scales of {name} are too far apart along K"
        if dtype is None and _k_unit(problem, operand) < STEP_BYTES:
            return f"the blocks of {name} along K are not a multiple of {STEP_BYTES}"
    return None


def _unsupported_by_tma(problem: Gemm, name: str, operand: Operand) -> str | None:
    matrix, strides = as_matrix(problem, operand), problem.access(operand.data).strides
    if max(matrix.rows, problem.k) > MAX_SIZE:
        return f"an axis of {name} is too long for TMA"
    aligned = matrix.layout.aligned and matrix.stride * matrix.layout.dtype.itemsize % 16 == 0
    if strides[2] != 1 or not aligned or matrix.stride < matrix.k:
        return f"TMA needs the rows of {name} contiguous and aligned to 16 bytes"
    if strides[0] % matrix.stride:
        return f"TMA needs the groups of {name} a whole number of rows apart"
    return None
