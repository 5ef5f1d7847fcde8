"""Where a GPU GEMM applies each scale.

A quantized operand is never rounded. Its elements, less their zero point, are exact in 16 bits. A scale is folded
into them only if the product is exact too. Any other multiplies the partial sum of a step along K, or, if it is the
same all along K, the finished sum.
"""

import functools
import operator

import torch

from fewbits import _quant
from fewbits._formats import Format
from fewbits._ir import Node, flatten, load, rebuild
from fewbits._kernels.problems import Access, Gemm, Operand


def scaled_along_k(problem: Gemm, operand: Operand) -> bool:
    return operand.scale is not None and problem.access(operand.scale).blocks[2] < problem.depth


def scale_folds(format: Format, dtype: torch.dtype | None) -> bool:
    """Whether `dtype` holds every element times every scale. f16 lacks the range of e8m0."""
    exact = {"e8m0": (torch.bfloat16, torch.float32), "e4m3": (torch.bfloat16, torch.float16, torch.float32)}
    return dtype in exact.get(format.scale, ())


def factored(problem: Gemm, dtype: torch.dtype | None) -> Gemm:
    """The same problem, for a matrix instruction that takes `dtype`, or with None the elements as they are stored.

    A quantized operand's `value` becomes what the instruction is to take, and it keeps its `scale` only if that is
    to multiply each step. The epilogue applies the rest.
    """
    tensors = list(problem.tensors)

    def loaded(slot: int | None) -> Node | None:
        return None if slot is None else load(slot, problem.access(slot).storage)

    def in_epilogue(slot: int, operand: Operand) -> Node:
        access = problem.access(slot)
        (groups, rows, _), (group_stride, stride, _) = access.blocks, access.strides
        if operand is problem.x:
            tensors[slot] = access._replace(blocks=(groups, rows, problem.shape[2]))
        else:
            flat = access.layout._replace(shape=(access.layout.span,), strides=(1,))  # like a bias, it has no rows
            tensors[slot] = Access(flat, access.storage, (groups, problem.shape[1], rows), (group_stride, 0, stride))
        return load(slot, access.storage)

    def split(operand: Operand) -> tuple[Operand, list[Node]]:
        format, data = operand.format, loaded(operand.data)
        if format is None or data is None or operand.scale is None:
            return operand, []
        value, scale, outer = _quant.steps(data, loaded(operand.zero_point)), None, []
        if not scaled_along_k(problem, operand):
            outer.append(_quant.block_factor(in_epilogue(operand.scale, operand), format))
        elif scale_folds(format, dtype):
            value *= _quant.block_factor(load(operand.scale, problem.access(operand.scale).storage), format)
        else:
            scale = operand.scale
        if operand.global_scale is not None:
            outer.append(_quant.global_factor(in_epilogue(operand.global_scale, operand), format))
        return operand._replace(value=flatten([value]), scale=scale, global_scale=None), outer

    (x, x_outer), *w = map(split, (problem.x, *problem.w))

    def scaled(node: Node) -> Node:
        if node.op != "accumulator" or not (factors := x_outer + w[node.constant][1]):
            return node
        return node * functools.reduce(operator.mul, factors)  # as one factor, since a huge scale may meet a tiny one

    epilogue = flatten(node for node in rebuild(problem.epilogue, scaled) if node.op == "store")
    return problem._replace(x=x, w=tuple(each for each, _ in w), tensors=tuple(tensors), epilogue=epilogue)
