"""Folding the batch axes of a product into its rows, so that backends see matrices alone."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace

import torch

from fewbits import _reference
from fewbits._formats import WHOLE, axis_blocks
from fewbits._kernels.problems import Gemm, Operand, Plan, Strided


def plan_as_matrices(problem: Gemm, plan: Callable[[Gemm], Plan]) -> Plan:
    """Plans the flat problem. Whichever of x, its scales and out has no flat view goes through a copy."""
    (x, scale, format), out = problem.x, problem.out
    if len(x.shape) == 2:
        return plan(problem)
    flat_x, flat_out, flat_scale, flat_format = _folded(x), _folded(out), scale, format
    row_scales: Strided | None = None
    if scale is not None and format is not None and format.block is not None:
        *leading, k_block = axis_blocks(format, len(x.shape))
        flat_format = replace(format, block=(1, k_block))
        flat_scale = _folded(scale) if set(leading) <= {1} else None
        if flat_scale is None:
            # Blocks that span rows do not survive folding, so every row gets its own copy of its scales.
            flat_scale = row_scales = _packed(scale._replace(shape=(*x.shape[:-1], scale.shape[-1])))
            across_rows = replace(format, block=(*leading, WHOLE if k_block == WHOLE else 1))
    inner = plan(
        Gemm(
            Operand(flat_x or _packed(x), flat_scale, flat_format),
            problem.w,
            problem.bias,
            flat_out or _packed(out),
        )
    )
    if flat_x and flat_out and not row_scales:
        return inner

    def run(
        x: torch.Tensor,
        x_scale: torch.Tensor,
        w: torch.Tensor,
        w_scale: torch.Tensor | None,
        bias: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        if row_scales:
            shape = torch.Size((*x.shape[:-1], x_scale.shape[-1]))
            x_scale = _copy(_reference.spread(x_scale, across_rows, shape).expand(shape))
        result = out if flat_out else out.new_empty(out.shape)
        inner.run(x if flat_x else _copy(x), x_scale, w, w_scale, bias, result)
        if result is not out:
            out.copy_(result)

    copies = [row_scales, None if flat_x else x, None if flat_out else out]
    copied = sum(math.prod(copy.shape) * copy.dtype.itemsize for copy in copies if copy)
    return replace(inner, run=run, workspace=inner.workspace + copied).because("the batch axes need a copy")


def _folded(tensor: Strided) -> Strided | None:
    """The same memory as [rows, last axis], if one stride steps through all the rows."""
    leading = [axis for axis in zip(tensor.shape[:-1], tensor.strides[:-1], strict=True) if axis[0] != 1]
    if any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(leading)):
        return None
    row_stride = leading[-1][1] if leading else tensor.shape[-1] * tensor.strides[-1]
    return _packed(tensor)._replace(strides=(row_stride, tensor.strides[-1]), aligned=tensor.aligned)


def _packed(tensor: Strided) -> Strided:
    return Strided((math.prod(tensor.shape[:-1]), tensor.shape[-1]), (tensor.shape[-1], 1), tensor.dtype, True)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
