"""What the two GEMM kernels share: their arguments, decoding an operand's rows, and writing a row of the result.

Both multiply what `dequantize` would give in float32, so NaN reaches exactly the sums that it belongs to.
"""

from typing import Any, NamedTuple

import torch

from fewbits._kernels.axes import Matrix, matrix
from fewbits._kernels.cpu.codecs import CODECS, is_finite
from fewbits._kernels.cpu.launch import size_of
from fewbits._kernels.cpu.runs import Run, packed, steps
from fewbits._kernels.cpu.vectors import F32, Value, Variable, loop, reader
from fewbits._kernels.problems import Gemm, Operand


class Tensors(NamedTuple):
    x: int
    x_scale: int
    w: int
    w_scale: int
    bias: int
    out: int


class Result(NamedTuple):
    """Strides in bytes."""

    row: int
    column: int
    bias: int


class Side(NamedTuple):
    """What a kernel must know of an operand at compile time."""

    dtype: torch.dtype
    scaled: bool


class Variant(NamedTuple):
    x: Side
    w: Side
    bias: torch.dtype | None
    out: torch.dtype


read_tensors, read_matrix, read_result = reader(Tensors), reader(Matrix), reader(Result)
W_AT, RESULT_AT = size_of(Matrix), 2 * size_of(Matrix)
TILES_AT = RESULT_AT + size_of(Result)


def describe(problem: Gemm) -> tuple[Variant, tuple[Matrix, Matrix, Result]]:
    """A problem's variant, and its records. A kernel's own record follows them, at TILES_AT."""
    x, w, bias, out = problem
    sides = [Side(operand.data.dtype, operand.scale is not None) for operand in (x, w)]
    row, column = (stride * out.dtype.itemsize for stride in out.strides)
    result = Result(row, column, 0 if bias is None else bias.strides[0] * bias.dtype.itemsize)
    variant = Variant(sides[0], sides[1], None if bias is None else bias.dtype, out.dtype)
    return variant, (_in_bytes(x), _in_bytes(w), result)


def _in_bytes(operand: Operand) -> Matrix:
    layout, size = matrix(*operand), operand.data.dtype.itemsize
    return layout._replace(
        row_stride=layout.row_stride * size,
        k_stride=layout.k_stride * size,
        scale_row=layout.scale_row * 4,
        scale_k=layout.scale_k * 4,
    )


def locate(layout: Any, data: Value, scale: Value, row: Value) -> tuple[Value, Value]:
    """Where a row's elements and scales start. Rows past the last repeat it, to fill a tile safely."""
    row = row.min(layout.rows - 1)
    return data + row * layout.row_stride, scale + row // layout.row_block * layout.scale_row


def decode(
    side: Side,
    layout: Any,
    data: Value,
    scale: Value,
    first_row: Value,
    rows: Value,
    first_k: Value,
    depth: Value,
    to: Value,
    pitch: Value,
) -> None:
    """Writes `depth` float32 values of each of `rows` rows, `pitch` bytes apart, and prefetches the next rows."""
    codec, first_block = CODECS[side.dtype], first_k // layout.k_block
    with loop(0, rows) as row:
        elements, scales = locate(layout, data, scale, first_row + row)
        source = Run(codec, elements + first_k * layout.k_stride, layout.k_stride)
        target = packed(to + row * pitch)
        slot = Variable(scales + first_block * layout.scale_k)
        with loop(first_block * layout.k_block - first_k, depth, layout.k_block) as start:
            factor = slot.value.load(F32) if side.scaled else row.constant(1, F32)
            slot.value += layout.scale_k
            folded = factor * codec.gain  # saves a multiplication, and is exact unless it overflows
            for step in steps(start.max(0), depth.min(start + layout.k_block), source.contiguous & is_finite(folded)):
                (source.at(step) + rows * layout.row_stride).prefetch()
                codes = source.codes(step)
                target.store(step, codec.widen(codes) * folded if step.length is None else codec.decode(codes) * factor)


def finish(variant: Variant, tensors: Any, result: Any, sums: Value, row: Value, first: Value, count: Value) -> None:
    """Adds the bias to `count` contiguous sums, rounds them, and writes them from column `first` on."""
    out = Run(CODECS[variant.out], tensors.out + row * result.row + first * result.column, result.column)
    bias = None if variant.bias is None else Run(CODECS[variant.bias], tensors.bias + first * result.bias, result.bias)
    for step in steps(0, count, out.contiguous if bias is None else out.contiguous & bias.contiguous):
        values = packed(sums).load(step)
        out.store(step, values if bias is None else values + bias.load(step))
