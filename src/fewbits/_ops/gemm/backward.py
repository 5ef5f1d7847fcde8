"""The GEMMs of a backward pass that `gemm` cannot do: dgrad through a frozen weight, and the experts' wgrad.

dgrad sums over the weight's rows, across its blocks of scales and its 4-bit pairs, which no kernel does. So the weight
is dequantized and transposed a few columns at a time. Each slab has all the rows, and every sum is finished in float32.
The grouped wgrad is a GEMM whose groups are ranges of K.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewbits._formats import ELEMENTS, axis_blocks
from fewbits._kernels.problems import NOTHING_TO_DO, Access, Gemm, Groups, Plan
from fewbits._ops.cast.dequantize import dequantize
from fewbits._ops.core.arguments import Arguments
from fewbits._ops.core.binding import ACCUMULATOR, ZERO, Binding, program_of
from fewbits._ops.core.encoding import static
from fewbits._ops.core.library import Operator
from fewbits._ops.core.operands import Inputs, Numbers, OperandSpec, Source, Stored
from fewbits._ops.core.operation import Allocated, Operation
from fewbits._ops.core.outputs import Output
from fewbits._ops.gemm.api import gemm, grouped_gemm, take_operand
from fewbits._ops.gemm.lowering import bind_operand, plain_dtype
from fewbits._ops.gemm.pairing import check_pairing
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


def _allocate_dgrad(call: DgradCall, inputs: Inputs, *_: Any) -> list[Tensor]:
    gradient = inputs[call.gradient.slot]
    return [gradient.new_empty((*gradient.shape[:-1], call.weight.shape(inputs)[-1]), dtype=call.to)]


def _run_dgrad(call: DgradCall, inputs: Inputs, numbers: Numbers, settings: str) -> list[Tensor]:
    gradient, (result,) = inputs[call.gradient.slot], _allocate_dgrad(call, inputs)
    gradient = gradient if call.offs else gradient.contiguous()
    with restored(settings), torch.no_grad():
        for run, slab in slabs(call.weight.qtensor(inputs), gradient.dtype):
            if call.offs:
                grouped_gemm(gradient, slab, inputs[call.offs.slot], out=result[:, run])
            else:
                gemm(gradient, slab, out=result[..., run])
    return [result]


_dense = Operator("linear_backward", _run_dgrad, _allocate_dgrad)
_grouped = Operator("experts_backward", _run_dgrad, _allocate_dgrad)


@static
class WgradCall(NamedTuple):
    x: OperandSpec
    w: OperandSpec
    offs: Stored
    result: Output


def grouped_wgrad(x: Source, w: Source, offs: Tensor, to: torch.dtype) -> Tensor:
    """[E, M, N]: for each group, `x[:, group] @ w[:, group].mT`. That of an empty group is 0, whatever the scales.

    Args:
        x: [M, K], as in `gemm`.
        w: [N, K], likewise.
        offs: [E] int32: where each group ends. Each is clamped to K, and rounded down to a multiple of `K_GROUP_UNIT`.
        to: The result's dtype.
    """
    arguments = Arguments()
    operands = take_operand(arguments, "x", x), take_operand(arguments, "w", w)
    call = WgradCall(*operands, arguments.tensor("offs", offs), arguments.plain_output("out", to))
    return _wgrad(call, arguments)[call.result.slot]


def _allocate_wgrad(call: WgradCall, inputs: Inputs) -> Allocated:
    x, w, offs = call.x.shape(inputs), call.w.shape(inputs), inputs[call.offs.slot]
    if len(x) != 2 or len(w) != 2 or x[1] != w[1]:
        raise ValueError(f"x has shape {x} and w has {w}; they must be [M, K] and [N, K]")
    if offs.ndim != 1 or offs.dtype != torch.int32:
        raise TypeError(f"offs is {tuple(offs.shape)} of {offs.dtype}; it must be [E] of torch.int32")
    x_dtype, w_dtype = plain_dtype(call.x, inputs), plain_dtype(call.w, inputs)
    if x_dtype and w_dtype and x_dtype != w_dtype:
        raise TypeError(f"w has dtype {w_dtype}; it must have {x_dtype}, like x")
    check_pairing(call.x.format, call.w.format, x[1])
    return {call.result: call.result.allocate((offs.shape[0], x[0], w[0]), inputs)}


def _plan_wgrad(call: WgradCall, binding: Binding) -> Plan:
    offs, k = binding.layouts[call.offs.slot], call.x.shape(binding.layouts)[1]
    shape = count, rows, columns = tuple(binding.layouts[binding.slot_of(call.result)].shape)
    if 0 in shape:
        return NOTHING_TO_DO
    x = bind_operand(binding.over((count, rows, k)), call.x, k)
    w = bind_operand(binding.over((count, columns, k)), call.w, k)
    epilogue, zeros = (program_of(*binding.over(shape).write(call.result, value)) for value in (ACCUMULATOR, ZERO))
    binding.accesses[call.offs.slot] = Access(offs, "int32", (1, rows, columns), (offs.strides[0], 0, 0))
    groups, tensors = Groups(call.offs.slot, True, rows, along_k=True), tuple(binding.accesses)
    return binding.plan(Gemm(shape, max(k, 1), x, (w,), groups, tensors, binding.numbers, epilogue, 0, zeros))


_wgrad = Operation("grouped_wgrad", _allocate_wgrad, _plan_wgrad)
