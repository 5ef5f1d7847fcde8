"""dgrad, `gradient @ weight`: the GEMM that takes a gradient back through a frozen weight.

It sums over the weight's rows, across its blocks of scales and its 4-bit pairs, which no kernel does. So the weight is
dequantized and transposed a few columns at a time. Each slab has all the rows, and every sum is finished in float32.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewbits._formats import ELEMENTS, axis_blocks
from fewbits._ops.cast.dequantize import dequantize
from fewbits._ops.core.arguments import Arguments
from fewbits._ops.core.encoding import static
from fewbits._ops.core.library import Operator
from fewbits._ops.core.operands import Inputs, Numbers, Stored
from fewbits._ops.gemm.api import gemm, grouped_gemm
from fewbits._options import restored, state
from fewbits._qtensor import QTensor

SCRATCH = 1 << 26  # bytes, unless one `_TILE` of columns takes more
_TILE = 128


@static
class DgradCall(NamedTuple):
    gradient: Stored
    offs: Stored | None
    weight: Stored
    to: torch.dtype


def dgrad(gradient: Tensor, weight: QTensor, offs: Any = None, to: Any = None, settings: str | None = None) -> Tensor:
    """[..., N] by [N, K], or with `offs` each group of rows by its matrix of [E, N, K].

    The weight's values are rounded to the dtype of `gradient`. It is one operator, so that a compiler can neither keep
    the slabs nor make them all at once. `settings` are the forward pass's options, if not in force.
    """
    arguments = Arguments()
    tensors = arguments.tensor("gradient", gradient), None if offs is None else arguments.tensor("offs", offs)
    call = DgradCall(*tensors, arguments.quantized("weight", weight), gradient.dtype if to is None else to)
    return (_dense if offs is None else _grouped)(call, arguments, state.text if settings is None else settings)[0]


def slabs(weight: QTensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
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


def _allocate(call: DgradCall, inputs: Inputs, *_: Any) -> list[Tensor]:
    gradient = inputs[call.gradient.slot]
    return [gradient.new_empty((*gradient.shape[:-1], call.weight.shape(inputs)[-1]), dtype=call.to)]


def _run(call: DgradCall, inputs: Inputs, numbers: Numbers, settings: str) -> list[Tensor]:
    gradient, (result,) = inputs[call.gradient.slot], _allocate(call, inputs)
    gradient = gradient if call.offs else gradient.contiguous()
    with restored(settings), torch.no_grad():
        for run, slab in slabs(call.weight.qtensor(inputs), gradient.dtype):
            if call.offs:
                grouped_gemm(gradient, slab, inputs[call.offs.slot], out=result[:, run])
            else:
                gemm(gradient, slab, out=result[..., run])
    return [result]


_dense, _grouped = Operator("linear_backward", _run, _allocate), Operator("experts_backward", _run, _allocate)
