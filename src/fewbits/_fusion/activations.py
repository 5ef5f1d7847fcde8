"""The activations that `glu` and `fuse` share.

Each smooth one is `x * sigmoid(...)`. That takes no division, and nothing cancels in the negative tail as it does
in `1 + erf` and `1 + tanh`.
"""

import math
from collections.abc import Callable

from fewbits._program import Node, apply


def sigmoid(x: Node) -> Node:
    return apply("sigmoid", x)


def relu(x: Node) -> Node:
    return apply("max", x, 0)


def silu(x: Node) -> Node:
    return x * sigmoid(x)


def gelu_tanh(x: Node) -> Node:
    slope = math.sqrt(8 / math.pi)
    return x * sigmoid(x * (x * x * (slope * 0.044715) + slope))


def gelu(x: Node) -> Node:
    return x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1)


ACTIVATIONS: dict[str, Callable[[Node], Node]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "relu": relu,
    "sigmoid": sigmoid,
}
