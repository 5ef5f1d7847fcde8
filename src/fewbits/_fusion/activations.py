"""The activations that `glu` and `fuse` share, and their slopes.

None takes a correctly rounded division, and nothing cancels in the negative tail as it does in `1 + erf` and
`1 + tanh`.
"""

import math
from collections.abc import Callable, Sequence

from fewbits._ir import Node, apply, where

_LINEAR = math.sqrt(8 / math.pi)  # and _CUBIC: the terms of the sigmoid's argument in `gelu_tanh`
_CUBIC = _LINEAR * 0.044715
_SETTLED = 15  # from here on the tail of either GELU is 0
_GELU_TAIL = (-54.7721898, -3.73014928, -4.72043189, -1.22093635, -0.400044096)  # of t^5 down to t, negated
_DENSITY_AT_0 = 0.3989422804014327  # of the standard normal distribution


def sigmoid(x: Node) -> Node:
    return apply("sigmoid", x)


def relu(x: Node) -> Node:
    return apply("max", x, 0)


def silu(x: Node) -> Node:
    return x * _quick("sigmoid", x)


def gelu_tanh(x: Node) -> Node:
    return x * _quick("sigmoid", x * apply("fma", x * x, _CUBIC, _LINEAR))


def gelu(x: Node) -> Node:
    """`relu(x) - |x| * P(Z > |x|)`, where that probability is `exp(-x^2 / 2)` times a polynomial in `t`.

    The constants are a minimax fit on [0, 13.5]. Its relative error is below `3.2e-7 * (1 + x^2 / 2)`, and the
    second term is also how the rounding of `x^2` grows.
    """
    size, t, series, bell = _normal_tail(x)
    return apply("fma", size * t * series, bell, relu(x))


def _normal_tail(x: Node) -> tuple[Node, Node, Node, Node]:
    """|x|, and three factors of `-P(Z > |x|)`, of which the last is `exp(-x^2 / 2)`."""
    size = apply("min", abs(x), _SETTLED)  # infinity times 0 is not 0
    shifted = size + 3.181
    t = _quick("rsqrt", apply("fma", shifted, shifted, 1.309))
    return size, t, polynomial(t, _GELU_TAIL), apply("exp2", size * (size * (-0.5 / math.log(2))))


def polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """The highest power's comes first."""
    total = apply("fma", x, *coefficients[:2])
    for coefficient in coefficients[2:]:
        total = apply("fma", total, x, coefficient)
    return total


def _quick(op: str, x: Node) -> Node:
    return Node(op, "f32", (x,), "quick")


ACTIVATIONS: dict[str, Callable[[Node], Node]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "relu": relu,
    "sigmoid": sigmoid,
}


# The slopes are written out, since differentiating the programs gives the slope of an approximation, cancels in the
# tails, and overflows far out.


def _sigmoid_and_slope(x: Node) -> tuple[Node, Node]:
    small = sigmoid(-abs(x))  # 1 - sigmoid(x) cancels for a large x
    return where(x < 0, small, 1 - small), small * (1 - small)


def _gated(argument: Node, growth: Node) -> Node:
    """The slope of `x * sigmoid(argument)`, where `growth` is x times the slope of the argument."""
    value, slope = _sigmoid_and_slope(argument)
    return apply("fma", growth, slope, value)


def _gelu_tanh_slope(x: Node) -> Node:
    x = x.clamp(-_SETTLED, _SETTLED)  # its cube may overflow
    return _gated(x * apply("fma", x * x, _CUBIC, _LINEAR), x * apply("fma", x * x, 3 * _CUBIC, _LINEAR))


def _gelu_slope(x: Node) -> Node:
    size, t, series, bell = _normal_tail(x)
    at_negative = -apply("fma", t, series, size * _DENSITY_AT_0) * bell
    return where(x < 0, at_negative, 1 - at_negative)


SLOPES: dict[str, Callable[[Node], Node]] = {
    "silu": lambda x: _gated(x, x),
    "gelu": _gelu_slope,
    "gelu_tanh": _gelu_tanh_slope,
    "relu": lambda x: where(x > 0, 1, relu(x)),  # which keeps a NaN
    "sigmoid": lambda x: _sigmoid_and_slope(x)[1],
}
