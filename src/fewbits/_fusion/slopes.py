"""The derivative of a program's value, as more of the program.

An activation in it is recognised, and takes its slope from `derivatives`. At any other corner the derivative is that
from the left, except at a lower bound, where PyTorch's `clamp` passes the gradient. So does a cast to a float.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import replace

import torch

from fewbits._fusion.activations import ACTIVATIONS
from fewbits._fusion.derivatives import SLOPES
from fewbits._fusion.fused import Fused
from fewbits._fusion.text import _read, as_text
from fewbits._program import Node, constant, flatten, load, rebuild, where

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
        if activation := _as_activation(node):
            name, argument = activation
            return None if (inner := of(argument)) is None else inner * SLOPES[name](argument)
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


def _as_activation(node: Node) -> tuple[str, Node] | None:
    """The activation that a node is the result of, and its argument. `gelu` ends by adding to the `relu` of that."""
    program = flatten([node])
    for argument in (*node.args[:1], *(each for arg in node.args[2:] for each in arg.args[:1])):
        for name, activation in ACTIVATIONS.items():
            if argument.type == "f32" and flatten([activation(argument)]) == program:
                return name, argument
    return None


def _or_zero(slope: Node | None, like: Node) -> Node:
    return constant(0, like.type) if slope is None else slope


def _takes_first(node: Node) -> Node:
    a, b = node.args[:2]
    if node.op == "where":
        return a
    return a <= b if node.op == "min" else a >= b


def through(gradient: Fused, function: Fused) -> Fused:
    """`gradient` times the derivative of `function` by its first tensor."""
    text = _chained(gradient.text, len(gradient.tensors), len(gradient.numbers), function.text, len(function.tensors))
    tensors, numbers = gradient.tensors + function.tensors, gradient.numbers + function.numbers
    return Fused(text, tensors, numbers, gradient.shape, (torch.float32,), False, 0)


def _chained(gradient: str, tensors: int, numbers: int, function: str, more: int) -> str:
    return _chain_rule(gradient, tensors, numbers, function, more)


# Dynamo cannot follow the building of a program. This is `assume_constant_result`, which would import Dynamo.
_chained._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.lru_cache(1024)
def _chain_rule(gradient: str, tensors: int, numbers: int, function: str, more: int) -> str:
    variable, shifts = load(tensors, "f32"), {"load": tensors, "number": numbers}

    def shifted(node: Node) -> Node:
        if node.op not in shifts:
            return node
        return (
            variable
            if (node.op, node.constant) == ("load", 0)
            else replace(node, constant=node.constant + shifts[node.op])
        )

    return as_text(tensors + more, [_result(gradient, lambda node: node) * slope(_result(function, shifted), variable)])


def _result(text: str, change: Callable[[Node], Node]) -> Node:
    return rebuild(tuple(map(_read, text.split(";")[1:])), change)[-1].args[0]
