"""A blocked tensor of any rank and strides, as the fewest axes that a kernel must loop over."""

from typing import NamedTuple

from fewbits._formats import Format, block_sizes
from fewbits._kernels.problems import Strided


class Axis(NamedTuple):
    """Index i lies at `i * plain` and `i * data`, and its scale at `i // block * scale`."""

    size: int
    block: int  # from 1 to size
    plain: int
    data: int
    scale: int  # 0 where the axis is one block

    @property
    def whole(self) -> bool:
        return self.block == self.size


def blocked_axes(plain: Strided, data: Strided, scale: Strided, format: Format) -> list[Axis]:
    """Two or more axes, outermost first, for a tensor that is not empty and its quantized twin."""
    scale_strides = scale.strides or (0,) * len(plain.shape)
    blocks = block_sizes(format, plain.shape)
    axes: list[Axis] = []
    for axis in map(Axis._make, zip(plain.shape, blocks, plain.strides, data.strides, scale_strides, strict=True)):
        if axis.size > 1:
            axis = axis._replace(scale=0) if axis.whole else axis
            if axes and (merged := _merged(axes[-1], axis)):
                axes[-1] = merged
            else:
                axes.append(axis)
    return [Axis(1, 1, 0, 0, 0)] * (2 - len(axes)) + axes


def _merged(outer: Axis, inner: Axis) -> Axis | None:
    if outer.plain != inner.plain * inner.size or outer.data != inner.data * inner.size:
        return None
    size = outer.size * inner.size
    if outer.whole and inner.whole:
        return inner._replace(size=size, block=size)
    if outer.block == inner.block == 1 and outer.scale == inner.scale * inner.size:
        return inner._replace(size=size)
    return None


class Matrix(NamedTuple):
    """A GEMM operand. Element (i, k) has its scale at `i // row_block * scale_row + k // k_block * scale_k`."""

    rows: int
    depth: int
    row_stride: int
    k_stride: int
    row_block: int
    k_block: int
    scale_row: int  # 0 where one block spans the rows
    scale_k: int  # 0 where one block spans K

    @property
    def scaled_along_k(self) -> bool:
        return self.k_block < self.depth


def matrix(data: Strided, scale: Strided | None, format: Format | None) -> Matrix:
    rows, depth = data.shape
    if scale is None or format is None or format.block is None:
        return Matrix(rows, depth, data.strides[0], data.strides[1], max(rows, 1), max(depth, 1), 0, 0)
    row_block, k_block = block_sizes(format, data.shape)
    scale_row = scale.strides[0] if row_block < rows else 0
    scale_k = scale.strides[1] if k_block < depth else 0
    return Matrix(rows, depth, data.strides[0], data.strides[1], row_block, k_block, scale_row, scale_k)
