"""The slope of each activation.

They are written out, since differentiating their programs gives the slope of an approximation, cancels in the tails,
and overflows far out.
"""

from collections.abc import Callable

from fewbits._fusion.activations import CUBIC, LINEAR, SETTLED, normal_tail, relu, sigmoid
from fewbits._ir import Node, apply, where

_DENSITY_AT_0 = 0.3989422804014327  # of the standard normal distribution


def _sigmoid_and_slope(x: Node) -> tuple[Node, Node]:
    small = sigmoid(-abs(x))  # 1 - sigmoid(x) cancels for a large x
    return where(x < 0, small, 1 - small), small * (1 - small)


def _gated(argument: Node, growth: Node) -> Node:
    """The slope of `x * sigmoid(argument)`, where `growth` is x times the slope of the argument."""
    value, slope = _sigmoid_and_slope(argument)
    return apply("fma", growth, slope, value)


def _gelu_tanh(x: Node) -> Node:
    x = x.clamp(-SETTLED, SETTLED)  # its cube may overflow
    return _gated(x * apply("fma", x * x, CUBIC, LINEAR), x * apply("fma", x * x, 3 * CUBIC, LINEAR))


def _gelu(x: Node) -> Node:
    size, t, polynomial, bell = normal_tail(x)
    at_negative = -apply("fma", t, polynomial, size * _DENSITY_AT_0) * bell
    return where(x < 0, at_negative, 1 - at_negative)


SLOPES: dict[str, Callable[[Node], Node]] = {
    "silu": lambda x: _gated(x, x),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "relu": lambda x: where(x > 0, 1, relu(x)),  # which keeps a NaN
    "sigmoid": lambda x: _sigmoid_and_slope(x)[1],
}
