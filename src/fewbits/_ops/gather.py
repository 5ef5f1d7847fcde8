"""Putting the columns of a layer's input in the order of its codes. The product that follows must be one of ours."""

from typing import NamedTuple

import torch

from fewbits._kernels.problems import Plan
from fewbits._kernels.problems.gather import LONGEST_ROW, Gather
from fewbits._ops.core.arguments import Arguments
from fewbits._ops.core.backends import has_planner
from fewbits._ops.core.binding import Binding
from fewbits._ops.core.encoding import static
from fewbits._ops.core.operands import Inputs, Stored
from fewbits._ops.core.operation import Allocated, Operation
from fewbits._ops.core.outputs import Output


@static
class GatherCall(NamedTuple):
    x: Stored
    order: Stored
    experts: Stored | None
    result: Output


def gather_columns(x: torch.Tensor, order: torch.Tensor, experts: torch.Tensor | None = None) -> torch.Tensor:
    """`x[..., order]`. With `experts` [rows, choices], a row for each choice, in that expert's order among [E, K]."""
    fits = x.numel() > 0 and x.shape[-1] * x.element_size() <= LONGEST_ROW
    is_plain = not torch.compiler.is_compiling() and not (x.requires_grad and torch.is_grad_enabled())
    if not (fits and is_plain and has_planner(Gather, x.device)):
        if experts is None:
            return x.gather(-1, order.long().expand_as(x))
        columns = order[experts.clamp(0, len(order) - 1)]
        return x[:, None].expand_as(columns).gather(2, columns).flatten(0, 1)
    arguments, k = Arguments(), x.shape[-1]
    inputs = arguments.tensor("input", x.reshape(-1, k)), arguments.tensor("the order", order.view(-1, k))
    chosen = None if experts is None else arguments.tensor("top_k_index", experts)
    (result,) = _gather(GatherCall(*inputs, chosen, arguments.plain_output("result", x.dtype)), arguments)
    return result.view(x.shape) if experts is None else result


def _allocate(call: GatherCall, inputs: Inputs) -> Allocated:
    shape = call.x.shape(inputs)
    shape = shape if call.experts is None else (inputs[call.experts.slot].numel(), shape[1])
    return {call.result: call.result.allocate(shape, inputs)}


def _plan(call: GatherCall, binding: Binding) -> Plan:
    x, order, *experts, result = binding.layouts
    return binding.plan(Gather(x, order, next(iter(experts), None), result))


_gather = Operation("gather_columns", _allocate, _plan)
