"""The grouped wgrad: a GEMM whose groups are ranges of K, which gives the gradient of the experts' weights."""

from typing import NamedTuple

import torch

from fewbits._kernels.problems import NOTHING_TO_DO, Access, Gemm, Groups, Plan
from fewbits._ops.core.arguments import Arguments
from fewbits._ops.core.binding import ACCUMULATOR, ZERO, Binding, program_of
from fewbits._ops.core.encoding import static
from fewbits._ops.core.operands import Inputs, OperandSpec, Source, Stored
from fewbits._ops.core.operation import Allocated, Operation
from fewbits._ops.core.outputs import Output
from fewbits._ops.gemm.api import take_operand
from fewbits._ops.gemm.lowering import bind_operand, plain_dtype
from fewbits._ops.gemm.pairing import check_pairing


@static
class WgradCall(NamedTuple):
    x: OperandSpec
    w: OperandSpec
    offs: Stored
    result: Output


def grouped_wgrad(x: Source, w: Source, offs: torch.Tensor, to: torch.dtype) -> torch.Tensor:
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
    return _operation(call, arguments)[call.result.slot]


def _allocate(call: WgradCall, inputs: Inputs) -> Allocated:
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


def _plan(call: WgradCall, binding: Binding) -> Plan:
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


_operation = Operation("grouped_wgrad", _allocate, _plan)
