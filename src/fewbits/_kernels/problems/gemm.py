"""What a backend is asked by a dense GEMM, a grouped one, or the grouped wgrad."""

from typing import NamedTuple

import torch

from fewbits._formats import Format
from fewbits._ir import Program
from fewbits._kernels.problems.core import Access

K_GROUP_UNIT = 128  # every kernel's step along K divides it
INT32_K = 1 << 17  # from this K on, a sum of products of int8 can overflow int32


class Operand(NamedTuple):
    """One side of a GEMM: a plain tensor, a QTensor, or a `fuse`, which has no `data`.

    `value` says what any of them means. A backend may use the parts instead, and apply scales to partial sums.
    """

    value: Program  # its last instruction is an element in f32. That of a `fuse` is already rounded to `dtype`
    dtype: torch.dtype | None  # None for a QTensor
    format: Format | None = None
    # The numbers of its tensors.
    data: int | None = None
    scale: int | None = None
    zero_point: int | None = None
    global_scale: int | None = None


class Groups(NamedTuple):
    """Which rows each matrix of w multiplies. On a GPU the tensor may hold any values, and they are clamped.

    With `along_k`, as in wgrad, each group has all of its own rows, and the tensor holds the int32 ends of their ranges
    of K instead. They are clamped, and rounded down to multiples of `K_GROUP_UNIT`. For an empty range, `rest` runs.
    """

    tensor: int  # its number. It is int32 or int64, and varies along the axis of groups alone
    masked: bool  # whether it counts each group's own rows, or holds the ends of groups that share one set of rows
    expected_rows: int  # of one group
    along_k: bool = False  # which implies `masked`


class Gemm(NamedTuple):
    """The products of x with one w or a pair, and a program to run at every element of them.

    The plan runs on the tensors and then the numbers. Every `Access` has three axes: (group, row, k) in an
    operand, and (group, row, column) in the epilogue. No size is 0, and a dense GEMM is one group. Where groups
    share their rows, a row is numbered among all of them.

    The operands of a pair have the same format and dtype. Where neither x nor w is a QTensor they have one dtype.
    """

    shape: tuple[int, int, int]  # groups, rows, and the columns of the result
    k: int
    x: Operand
    w: tuple[Operand, ...]
    groups: Groups | None
    tensors: tuple[Access | None, ...]
    numbers: int
    epilogue: Program  # it reads each product as an `accumulator`. Its only reduction is `block_max`
    block: int  # the columns of one row that `block_max` covers: 16, 32, 64 or 128, or 0 if there is none
    rest: Program = ()  # to run, as if in the last group, at the shared rows that are in no group

    def access(self, tensor: int | None) -> Access:
        access = None if tensor is None else self.tensors[tensor]
        assert access is not None
        return access
