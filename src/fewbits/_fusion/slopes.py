"""The derivative of a program's value, as more of the program.

At a corner it is the derivative from the left, so that the corners of `gelu` cancel. The exception is a lower bound
that is not the literal 0 of `relu`, where PyTorch's `clamp` passes the gradient. So does a cast to a float.
"""

import functools
import math
import operator
from collections.abc import Callable

from fewbits._program import Node, constant, where

# Each takes a node and its arguments, and gives the derivative by each argument. None is 1.
_PARTIALS: dict[str, Callable[..., tuple[Node | float | None, ...]]] = {
    "add": lambda y, a, b: (None, None),
    "sub": lambda y, a, b: (None, -1),
    "mul": lambda y, a, b: (b, a),
    "fma": lambda y, a, b, c: (b, a, None),
    "div": lambda y, a, b: (1 / b, -y / b),
    "neg": lambda y, a: (-1,),
    "abs": lambda y, a: (where(a > 0, 1, constant(-1, a.type)),),
    "round_to": lambda y, a: (None,),
    "sqrt": lambda y, a: (0.5 / y,),
    "rsqrt": lambda y, a: (y * y * y * -0.5,),
    "exp": lambda y, a: (y,),
    "exp2": lambda y, a: (y * math.log(2),),
    "log": lambda y, a: (1 / a,),
    "tanh": lambda y, a: (1 - y * y,),
    "sigmoid": lambda y, a: (y * (1 - y),),
    "erf": lambda y, a: (Node("exp", a.type, (-(a * a),)) * (2 / math.sqrt(math.pi)),),
}
_STEPWISE = ("rint", "floor", "bitcast")


def slope(value: Node, variable: Node) -> Node:
    """The derivative of an f32 value by one of the nodes that it is made from."""

    @functools.cache
    def of(node: Node) -> Node | None:
        """None is 0."""
        if node is variable:
            return constant(1, "f32")
        if node.type[0] != "f" or node.op in _STEPWISE:
            return None
        slopes = [of(arg) for arg in node.args]
        if all(each is None for each in slopes):
            return None
        if node.op == "convert":
            return _or_zero(slopes[0], node).to(node.type)
        if node.op in ("where", "min", "max"):
            return where(_takes_first(node), *[_or_zero(each, node) for each in slopes[-2:]])
        pairs = zip(slopes, _PARTIALS[node.op](node, *node.args), strict=True)
        terms = [each if by is None else each * by for each, by in pairs if each is not None]
        return functools.reduce(operator.add, terms)

    return _or_zero(of(value), value)


def _or_zero(slope: Node | None, like: Node) -> Node:
    return constant(0, like.type) if slope is None else slope


def _takes_first(node: Node) -> Node:
    a, b = node.args[:2]
    if node.op == "where":
        return a
    return a <= b if node.op == "min" else a > b if b.op == "constant" and b.constant == (0.0).hex() else a >= b
