"""`gradient @ weight`, the product that takes a gradient back through a frozen weight.

It sums over the weight's rows, across its blocks of scales and its 4-bit pairs, which no kernel does. So the weight is
decoded and transposed a few columns at a time. Each slab has all the rows, and every sum is finished in float32.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch

from fewbits._checks import FLOATS
from fewbits._formats import ELEMENTS, axis_blocks
from fewbits._ops.cast.quantize import dequantize
from fewbits._ops.core import library
from fewbits._ops.core.library import Numbers, StaticArgs
from fewbits._ops.core.operands import flatten_quantized, unflatten_quantized
from fewbits._ops.gemm.api import gemm
from fewbits._options import restored
from fewbits._qtensor import QTensor

SCRATCH = 1 << 26  # bytes, unless one `_TILE` of columns takes more
_TILE = 128


def times_weight(gradient: torch.Tensor, weight: QTensor, to: torch.dtype, settings: str) -> torch.Tensor:
    """[..., N] by [N, K], whose values are rounded to the dtype of `gradient`.

    It is one operator, so that a compiler can neither keep the slabs nor make them all at once. `settings` are the
    options of the forward pass, which a backward pass is outside of.
    """
    tensors: list[Any] = [gradient]
    constants = flatten_quantized(weight, tensors, ""), FLOATS[to]
    return _operator(*library.packed(tensors, constants), [], settings)[0]


def slabs(weight: QTensor, dtype: torch.dtype) -> Iterator[tuple[slice, torch.Tensor]]:
    """Runs of the columns of a [..., N, K] weight, each as [..., columns, N]. Each overwrites the one before."""
    *groups, rows, columns = weight.shape
    unit = math.lcm(_TILE, axis_blocks(weight.format, weight.ndim)[-1])
    width = max(SCRATCH // max(math.prod(groups) * rows * dtype.itemsize * unit, 1), 1) * unit
    scratch = torch.empty((*groups, min(width, columns), rows), dtype=dtype, device=weight.device)
    for start in range(0, columns, width):
        run, slab = slice(start, min(start + width, columns)), scratch[..., : columns - start, :]
        part = weight if width >= columns else weight[..., run]
        # A GPU's tile is square, as transposing needs, only if the first tensor of whole elements is column-major.
        if ELEMENTS[weight.format.element].packed:
            dequantize(part, out=slab.mT)
        else:
            dequantize(part.mT, out=slab)
        yield run, slab


def _allocate(inputs: Any, constants: StaticArgs, *_: Any) -> list[torch.Tensor]:
    shape = (*inputs[0].shape[:-1], unflatten_quantized(constants[0], inputs[1:]).shape[-1])
    return [inputs[0].new_empty(shape, dtype=getattr(torch, constants[1]))]


def _run(inputs: Any, constants: StaticArgs, numbers: Numbers, settings: str) -> list[torch.Tensor]:
    gradient, (result,) = inputs[0].contiguous(), _allocate(inputs, constants)
    with restored(settings), torch.no_grad():
        for run, slab in slabs(unflatten_quantized(constants[0], inputs[1:]), gradient.dtype):
            gemm(gradient, slab, out=result[..., run])
    return [result]


_operator = library.register("linear_backward", _run, _allocate)
