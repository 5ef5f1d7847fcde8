"""`softmax`."""

from typing import Any, NamedTuple

import torch

from fewbits._checks import check_axis
from fewbits._fusion import Fused
from fewbits._fusion.text import as_text
from fewbits._ir import load
from fewbits._kernels.problems import Plan
from fewbits._kernels.problems.reduce import Softmax
from fewbits._ops.core.arguments import Arguments
from fewbits._ops.core.binding import ACCUMULATOR, Binding, program_of
from fewbits._ops.core.encoding import static
from fewbits._ops.core.explain import explainable
from fewbits._ops.core.operands import Inputs, Numbers, OperandSpec, Source, Stored, natural_dtype
from fewbits._ops.core.operation import Allocated, ElementwiseOp, Operation, Results, Values
from fewbits._ops.core.outputs import Output, To, resolve, result_of
from fewbits._ops.reduce.api import reduce
from fewbits._ops.reduce.steps import plan_softmax
from fewbits._qtensor import QTensor


@static
class SoftmaxCall(NamedTuple):
    x: OperandSpec
    axis: int
    result: Output


@static
class SoftmaxBackwardCall(NamedTuple):
    y: Stored
    gradient: Stored
    mean: Stored  # of the gradient, weighted by y
    result: Output


def softmax(x: Source, dim: int = -1, *, to: To = None, out: torch.Tensor | QTensor | None = None) -> Any:
    """`exp(x) / sum(exp(x))` along one axis of any length, computed in float32.

    As in PyTorch, a row that holds NaN or +infinity, or nothing but -infinity, gives NaN.

    Args:
        x: A tensor, a `QTensor` or a `fuse`, which is the way to scale or mask the logits.
        dim: The axis.
        to: A dtype, a format or a `Calibrated`. By default it is the dtype of `x`, and bfloat16 for a `QTensor`.
        out: Where to write the result. It implies `to` and keeps its strides.
    """
    arguments = Arguments()
    source, shape = arguments.operand("x", x), x.shape
    axis = check_axis("dim", dim, len(shape))
    result = arguments.output("out", resolve("to", to, out, natural_dtype(x)), shape, out)
    outputs = _operation(SoftmaxCall(source, axis, result), arguments)
    return result_of(result, shape, outputs) if out is None else out


def _allocate(call: SoftmaxCall, inputs: Inputs) -> Allocated:
    return {call.result: call.result.allocate(call.x.shape(inputs), inputs)}


def _plan(call: SoftmaxCall, binding: Binding) -> Plan:
    shape = call.x.shape(binding.layouts)
    logits = program_of(*binding.over(shape).read(call.x))
    finish = binding.map(binding.write(call.result, ACCUMULATOR))
    if 0 in shape:
        return binding.plan(finish)
    both = finish._replace(tensors=tuple(binding.accesses), program=logits + finish.program).without_unused()
    return plan_softmax(Softmax(both._replace(program=logits), call.axis, finish.program), binding.context)


def _gradients(call: Any, inputs: Inputs, numbers: Numbers, gradients: Inputs, dtypes: list[Any]) -> dict[int, Any]:
    """The probabilities are computed again, since the result may have been rounded."""
    y, gradient = softmax(inputs[call.x.slot], call.axis, to=torch.float32), gradients[call.result.slot]
    terms, arguments = Fused(_PRODUCT, (y, gradient), (), y.shape, (torch.float32,), False, 0), Arguments()
    backward = SoftmaxBackwardCall(
        arguments.tensor("y", y),
        arguments.tensor("the gradient", gradient),
        arguments.tensor("its mean", reduce(terms, "sum", call.axis, keepdim=True)),
        arguments.plain_output("out", dtypes[call.x.slot]),
    )
    return {call.x.slot: _backward(backward, arguments)[backward.result.slot]}


def _backward_formula(call: SoftmaxBackwardCall, value: Values) -> Results:
    return {call.result: value(call.y) * (value(call.gradient) - value(call.mean))}


_PRODUCT = as_text(2, [load(0, "f32") * load(1, "f32")])  # made ahead, since a compiler would record a trace's tensors
_operation = Operation("softmax", _allocate, _plan, _gradients)
_backward = ElementwiseOp("softmax_backward", _backward_formula)
explainable(softmax)
