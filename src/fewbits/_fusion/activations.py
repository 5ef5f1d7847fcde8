"""The activations that `glu` and `fuse` share.

None takes a correctly rounded division, and nothing cancels in the negative tail as it does in `1 + erf` and
`1 + tanh`.
"""

import math
from collections.abc import Callable

from fewbits._ir import Node, apply

LINEAR = math.sqrt(8 / math.pi)  # and CUBIC: the terms of the sigmoid's argument in `gelu_tanh`
CUBIC = LINEAR * 0.044715
SETTLED = 15  # from here on the tail of either GELU is 0
_GELU_TAIL = (-54.7721898, -3.73014928, -4.72043189, -1.22093635, -0.400044096)  # of t^5 down to t, negated


def sigmoid(x: Node) -> Node:
    return apply("sigmoid", x)


def relu(x: Node) -> Node:
    return apply("max", x, 0)


def silu(x: Node) -> Node:
    return x * _quick("sigmoid", x)


def gelu_tanh(x: Node) -> Node:
    return x * _quick("sigmoid", x * apply("fma", x * x, CUBIC, LINEAR))


def gelu(x: Node) -> Node:
    """`relu(x) - |x| * P(Z > |x|)`, where that probability is `exp(-x^2 / 2)` times a polynomial in `t`.

    The constants are a minimax fit on [0, 13.5]. Its relative error is below `3.2e-7 * (1 + x^2 / 2)`, and the
    second term is also how the rounding of `x^2` grows.
    """
    size, t, polynomial, bell = normal_tail(x)
    return apply("fma", size * t * polynomial, bell, relu(x))


def normal_tail(x: Node) -> tuple[Node, Node, Node, Node]:
    """|x|, and three factors of `-P(Z > |x|)`, of which the last is `exp(-x^2 / 2)`."""
    size = apply("min", abs(x), SETTLED)  # infinity times 0 is not 0
    shifted = size + 3.181
    t = _quick("rsqrt", apply("fma", shifted, shifted, 1.309))
    polynomial = apply("fma", t, *_GELU_TAIL[:2])
    for coefficient in _GELU_TAIL[2:]:
        polynomial = apply("fma", polynomial, t, coefficient)
    return size, t, polynomial, apply("exp2", size * (size * (-0.5 / math.log(2))))


def _quick(op: str, x: Node) -> Node:
    return Node(op, "f32", (x,), "quick")


ACTIVATIONS: dict[str, Callable[[Node], Node]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "relu": relu,
    "sigmoid": sigmoid,
}
