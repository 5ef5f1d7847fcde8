"""What the rules take and give, and the steps that they share."""

import math
from typing import NamedTuple

from fewbits._ir import Node, apply, where


class Parts(NamedTuple):
    """The tensors of a QTensor. An e8m0 scale is its byte, as i32."""

    data: Node
    scale: Node
    zero_point: Node | None = None
    global_scale: Node | None = None


class Given(NamedTuple):
    """Parameters not to compute. A tensor is its load, and a Python number is f64."""

    scale: Node | None = None
    reciprocal: Node | None = None  # of a scale that is a number, taken on the host
    zero_point: Node | None = None
    global_scale: Node | None = None


def block_max(x: Node) -> Node:
    return Node("block_max", "f32", (x,))


def at_least(x: Node, floor: float | None) -> Node:
    return x if floor is None else apply("max", x, floor)


def is_number(x: Node) -> Node:
    return apply("eq", x, x)


def nan_unless(condition: Node, x: Node) -> Node:
    """The bits of a NaN that arithmetic makes differ by backend, so one that is stored is always this constant."""
    return where(condition, x, math.nan)


def settled(parameter: Node, type: str) -> Node:
    """A given parameter as it is stored."""
    return nan_unless(is_number(parameter), parameter.to(type))


def reciprocal(given: Given, scale: Node) -> Node:
    """1 / scale in the type that the scale came in."""
    return 1.0 / scale if given.reciprocal is None else given.reciprocal
