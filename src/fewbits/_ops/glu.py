"""`glu`."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from fewbits._checks import check_choice, check_number, check_shape
from fewbits._fusion import Fused
from fewbits._fusion.activation_grads import SLOPES
from fewbits._fusion.activations import ACTIVATIONS
from fewbits._fusion.autodiff import is_clamped
from fewbits._fusion.text import as_text
from fewbits._ir import Node, apply, load, number, where
from fewbits._ops.core.elementwise_backward import Backward, are_plain
from fewbits._ops.core.elementwise_op import Producer
from fewbits._ops.core.explain import explainable
from fewbits._ops.core.library import DERIVATIVES, Derivative, Numbers, StaticArgs
from fewbits._ops.core.operands import Source
from fewbits._ops.core.outputs import To
from fewbits._qtensor import QTensor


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
    variant, numbers = _variant(activation, limit, alpha, up_offset)
    return _glu((gate, up), to, out, variant=variant, numbers=numbers)[0]


def glu_epilogue(activation: str, limit: float | None, alpha: float, up_offset: float) -> Fused:
    """`glu` of the two accumulators of a product."""
    variant, numbers = _variant(activation, limit, alpha, up_offset)
    return Fused(_TEXTS[variant], (), tuple(numbers), torch.Size(), (torch.float32,), False, 2)


def _variant(activation: str, limit: float | None, alpha: float, up_offset: float) -> tuple[str, list[float]]:
    check_choice("activation", activation, ACTIVATIONS)
    variant, numbers = activation, []
    if limit is not None:
        variant += ",limit"
        numbers.append(check_number("limit", limit, least=0))
    if alpha != 1:
        if activation != "silu":
            raise ValueError(f"alpha is {alpha}; it must be 1 for {activation}, since only silu has an alpha")
        variant += ",alpha"
        numbers.append(check_number("alpha", alpha))
    if up_offset != 0:
        variant += ",up_offset"
        numbers.append(check_number("up_offset", up_offset))
    return variant, numbers


def _formula(values: list[Node], number: Callable[[], Node], length: int, variant: str) -> list[Node]:
    _, activated, up = _factors(values, *_read(variant, number))
    return [activated * up]


def _read(variant: str, number: Callable[[], Node]) -> tuple[str, dict[str, Node]]:
    activation, *names = variant.split(",")
    return activation, {name: number().to("f32") for name in names}


def _factors(values: list[Node], activation: str, given: dict[str, Node]) -> tuple[Node, Node, Node]:
    """The clamped gate, and the two factors of the result."""
    gate, up = values
    if "limit" in given:
        gate, up = apply("min", gate, given["limit"]), up.clamp(-given["limit"], given["limit"])
    activated = gate * apply("sigmoid", given["alpha"] * gate) if "alpha" in given else ACTIVATIONS[activation](gate)
    return gate, activated, up + given["up_offset"] if "up_offset" in given else up


def _backward_formula(values: list[Node], number: Callable[[], Node], length: int, variant: str) -> list[Node]:
    (gate, up, gradient), (activation, given) = values, _read(variant, number)
    clamped, activated, factor = _factors([gate, up], activation, given)
    # The slope of x * sigmoid(alpha * x) is that of silu at alpha * x.
    slope = SLOPES[activation](given["alpha"] * clamped if "alpha" in given else clamped)
    of_gate, of_up = gradient * factor * slope, gradient * activated
    if (limit := given.get("limit")) is not None:
        return [where(is_clamped(gate, limit), 0, of_gate), where(is_clamped(abs(up), limit), 0, of_up)]
    return [of_gate, of_up]


def _gradients(
    inputs: list[Any], constants: StaticArgs, numbers: Numbers, gradients: list[torch.Tensor], dtypes: list[Any]
) -> list[Any]:
    return _backward([*inputs, *gradients], dtypes, constants[3], numbers)


def _text(variant: str) -> str:
    numbers = map(number, itertools.count())
    return as_text(2, _formula([load(0, "f32"), load(1, "f32")], numbers.__next__, 0, variant))


# Made ahead, since Dynamo cannot follow the building of a program.
_VARIANTS = itertools.product(ACTIVATIONS, ("", ",limit"), ("", ",alpha"), ("", ",up_offset"))
_TEXTS = {variant: _text(variant) for variant in map("".join, _VARIANTS) if "alpha" not in variant or "silu" in variant}
_glu = Producer("glu", ("gate", "up"), _formula, lambda gate, up: check_shape("up", up, gate))
_backward = Backward("glu", ("gate", "up", "the gradient"), _backward_formula)
DERIVATIVES["glu"] = Derivative(lambda constants: are_plain(constants, 2), _gradients)
explainable(glu)
