"""`glu`."""

import itertools
from typing import Any, NamedTuple

import torch

from fewbits._checks import check_choice, check_number, check_shape
from fewbits._fusion import Fused
from fewbits._fusion.activations import ACTIVATIONS, SLOPES
from fewbits._fusion.autodiff import is_clamped
from fewbits._fusion.text import as_text
from fewbits._fusion.tracer import Traced
from fewbits._ir import Node, apply, load, number, where
from fewbits._ops.core.arguments import Arguments
from fewbits._ops.core.encoding import static
from fewbits._ops.core.explain import explainable
from fewbits._ops.core.operands import Inputs, Numbers, OperandSpec, Source, Stored, natural_dtype
from fewbits._ops.core.operation import ElementwiseOp, Results, Values
from fewbits._ops.core.outputs import Output, To, resolve, result_of
from fewbits._qtensor import QTensor


@static
class Gating(NamedTuple):
    activation: str
    # The slots of those numbers that are not at their defaults.
    limit: int | None
    alpha: int | None
    up_offset: int | None


@static
class GluCall(NamedTuple):
    gate: OperandSpec
    up: OperandSpec
    gating: Gating
    result: Output


@static
class GluBackwardCall(NamedTuple):
    gate: Stored
    up: Stored
    gradient: Stored
    gating: Gating
    of_gate: Output | None
    of_up: Output | None


def glu(
    gate: Source,
    up: Source,
    *,
    activation: str = "silu",
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    to: To = None,
    out: torch.Tensor | QTensor | None = None,
) -> Any:
    """`activation(gate) * (up + up_offset)`, computed in float32 and written by the same kernel.

    Args:
        gate: A tensor, a `QTensor` or a `fuse`.
        up: Likewise, of the same shape.
        activation: "silu", "gelu", "gelu_tanh", "relu" or "sigmoid".
        limit: If given, `gate` is first clamped to at most this, and `up` to plus or minus this.
        alpha: For "silu" alone, which becomes `gate * sigmoid(alpha * gate)`.
        up_offset: Added to `up` after the clamp.
        to: A dtype, a format or a `Calibrated`. By default it is the dtype of `gate`, and bfloat16 for a `QTensor`.
        out: Where to write the result. It implies `to` and keeps its strides.
    """
    if up is None:
        raise TypeError("up is None; it must be a tensor, a QTensor or a fuse")
    arguments = Arguments()
    operands = arguments.operand("gate", gate), arguments.operand("up", up)
    gating, shape = _gating(arguments, activation, limit, alpha, up_offset), gate.shape
    result = arguments.output("out", resolve("to", to, out, natural_dtype(gate)), shape, out)
    outputs = _glu(GluCall(*operands, gating, result), arguments)
    return result_of(result, shape, outputs) if out is None else out


def glu_epilogue(activation: str, limit: float | None, alpha: float, up_offset: float) -> Fused:
    """`glu` of the two accumulators of a GEMM."""
    arguments = Arguments()
    text = _TEXTS[tuple(_gating(arguments, activation, limit, alpha, up_offset))]
    return Fused(text, (), tuple(arguments.numbers), torch.Size(), (torch.float32,), False, 2)


def swiglu_function() -> Traced:
    """The plain `glu_epilogue`, as the fused calls take it."""
    return Traced(_TEXTS["silu", None, None, None], (), (torch.float32,), False, 2, ())


def _gating(arguments: Arguments, activation: str, limit: float | None, alpha: float, up_offset: float) -> Gating:
    check_choice("activation", activation, ACTIVATIONS)
    limit_slot = None if limit is None else arguments.number(check_number("limit", limit, least=0))
    if alpha != 1 and activation != "silu":
        raise ValueError(f"alpha is {alpha}; it must be 1 for {activation}, since only silu has an alpha")
    alpha_slot = arguments.number(check_number("alpha", alpha)) if alpha != 1 else None
    offset_slot = arguments.number(check_number("up_offset", up_offset)) if up_offset != 0 else None
    return Gating(activation, limit_slot, alpha_slot, offset_slot)


def _numbers(gating: Gating) -> list[Node | None]:
    return [None if slot is None else number(slot).to("f32") for slot in (gating.limit, gating.alpha, gating.up_offset)]


def _factors(gate: Node, up: Node, gating: Gating) -> tuple[Node, Node, Node]:
    """The clamped gate, and the two factors of the result."""
    limit, alpha, up_offset = _numbers(gating)
    if limit is not None:
        gate, up = apply("min", gate, limit), up.clamp(-limit, limit)
    activated = ACTIVATIONS[gating.activation](gate) if alpha is None else gate * apply("sigmoid", alpha * gate)
    return gate, activated, up if up_offset is None else up + up_offset


def _gated(gate: Node, up: Node, gating: Gating) -> Node:
    _, activated, factor = _factors(gate, up, gating)
    return activated * factor


def _formula(call: GluCall, value: Values) -> Results:
    return {call.result: _gated(value(call.gate), value(call.up), call.gating)}


def _check(call: GluCall, inputs: Inputs) -> None:
    check_shape("up", call.up.shape(inputs), call.gate.shape(inputs))


def _backward_formula(call: GluBackwardCall, value: Values) -> Results:
    gate, up, gradient = value(call.gate), value(call.up), value(call.gradient)
    (clamped, activated, factor), (limit, alpha, _) = _factors(gate, up, call.gating), _numbers(call.gating)
    # The slope of x * sigmoid(alpha * x) is that of silu at alpha * x.
    slope = SLOPES[call.gating.activation](clamped if alpha is None else alpha * clamped)
    of_gate, of_up = gradient * factor * slope, gradient * activated
    if limit is not None:
        of_gate, of_up = where(is_clamped(gate, limit), 0, of_gate), where(is_clamped(abs(up), limit), 0, of_up)
    return {call.of_gate: of_gate, call.of_up: of_up}


def _gradients(call: Any, inputs: Inputs, numbers: Numbers, gradients: Inputs, dtypes: list[Any]) -> dict[int, Any]:
    arguments, sides = Arguments(numbers), (call.gate, call.up)
    gate, up = [arguments.tensor(each.name, inputs[each.slot]) for each in sides]
    gradient = arguments.tensor("the gradient", gradients[call.result.slot])
    wanted = [dtypes[each.slot] and arguments.plain_output("out", dtypes[each.slot]) for each in sides]
    outputs = _backward(GluBackwardCall(gate, up, gradient, call.gating, *wanted), arguments)
    return {each.slot: output and outputs[output.slot] for each, output in zip(sides, wanted, strict=True)}


# Made ahead, since Dynamo cannot follow the building of a program.
_GATINGS = [
    _gating(Arguments(), activation, limit, alpha, up_offset)
    for activation, limit, alpha, up_offset in itertools.product(ACTIVATIONS, (None, 1), (1, 2), (0, 1))
    if alpha == 1 or activation == "silu"
]
_TEXTS = {tuple(gating): as_text(2, [_gated(load(0, "f32"), load(1, "f32"), gating)]) for gating in _GATINGS}
_glu = ElementwiseOp("glu", _formula, _check, _gradients)
_backward = ElementwiseOp("glu_backward", _backward_formula)
explainable(glu)
