"""Where a GPU GEMM applies each scale.

A quantized operand's elements, less their zero point, are exact in 16 bits, but for NF4's, which are rounded. A scale
is folded into them only if the product is exact too. Any other multiplies the partial sum of a step along K, or, if it
is the same all along K, the finished sum.
"""

import functools
import itertools
import operator
from typing import Any

import torch

from fewbits import _quant
from fewbits._formats import Format
from fewbits._ir import Node, Program, flatten, kept, load, rewritten
from fewbits._kernels.problems import Access, Gemm, Operand


def scaled_along_k(problem: Gemm, operand: Operand) -> bool:
    return operand.scale is not None and problem.access(operand.scale).blocks[2] < problem.k


def scale_folds(format: Format, dtype: torch.dtype | None) -> bool:
    """Whether `dtype` holds every element times every scale. f16 lacks the range of e8m0."""
    exact = {"e8m0": (torch.bfloat16, torch.float32), "e4m3": (torch.bfloat16, torch.float16, torch.float32)}
    return dtype in exact.get(format.scale, ())


def factored(problem: Gemm, dtype: torch.dtype | None, keeps_x_scale: bool = False) -> Gemm:
    """The same problem, for a matrix instruction that takes `dtype`, or with None the elements as they are stored.

    A quantized operand's `value` becomes what the instruction is to take, and it keeps its `scale` only if that is
    to multiply each step. The epilogue applies the rest, but for a scale of x that the mainloop asks to keep.
    """
    operands, tensors = (problem.x, *problem.w), list(problem.tensors)
    along_k = tuple([scaled_along_k(problem, each) or (keeps_x_scale and each is problem.x) for each in operands])
    storages = tuple([each and each.storage for each in tensors])
    changed, epilogue, moved = _factored_programs(operands, problem.epilogue, storages, along_k, dtype)
    x, *w = [new if old.format else old for old, new in zip(operands, changed, strict=True)]
    for slot, is_x in moved:
        access = problem.access(slot)
        (groups, rows, _), (group_stride, stride, _) = access.blocks, access.strides
        if is_x:
            tensors[slot] = access._replace(blocks=(groups, rows, problem.shape[2]))
        else:
            flat = access.layout._replace(shape=(access.layout.span,), strides=(1,))  # like a bias, it has no rows
            tensors[slot] = Access(flat, access.storage, (groups, problem.shape[1], rows), (group_stride, 0, stride))
    return problem._replace(x=x, w=tuple(w), tensors=tuple(tensors), epilogue=epilogue)


@kept
def _factored_programs(
    operands: tuple[Operand, ...],
    epilogue: Program,
    storages: tuple[Any, ...],
    along_k: tuple[bool, ...],
    dtype: torch.dtype | None,
) -> tuple[tuple[Operand, ...], Program, tuple[tuple[int, bool], ...]]:
    """The operands, x first, and the epilogue. Last, the tensors that have moved to it, and whether each is x's."""
    moved: list[tuple[int, bool]] = []

    def loaded(slot: int) -> Node:
        return load(slot, storages[slot])

    def in_epilogue(slot: int, place: int) -> Node:
        moved.append((slot, place == 0))
        return loaded(slot)

    def split(place: int, operand: Operand) -> tuple[Operand, list[Node]]:
        format, zero_point = operand.format, None if operand.zero_point is None else loaded(operand.zero_point)
        if format is None or operand.data is None or operand.scale is None:
            return operand, []
        value, scale, outer = _quant.steps(loaded(operand.data), zero_point), None, []
        if not along_k[place]:
            outer.append(_quant.block_factor(in_epilogue(operand.scale, place), format))
        elif scale_folds(format, dtype):
            value *= _quant.block_factor(loaded(operand.scale), format)
        else:
            scale = operand.scale
        if operand.global_scale is not None:
            outer.append(_quant.global_factor(in_epilogue(operand.global_scale, place), format))
        return operand._replace(value=flatten([value]), scale=scale, global_scale=None), outer

    factored_operands, (x_outer, *w_outer) = zip(*itertools.starmap(split, enumerate(operands)), strict=True)

    def scaled(node: Node) -> Node:
        if node.op != "accumulator" or not (factors := x_outer + w_outer[node.constant]):
            return node
        return node * functools.reduce(operator.mul, factors)  # as one factor, since a huge scale may meet a tiny one

    return factored_operands, rewritten(epilogue, scaled), tuple(moved)
