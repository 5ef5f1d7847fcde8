"""The derivative of a program's value, as more of the program.

An activation in it is recognised, and takes its slope from `SLOPES`. As in PyTorch, `abs` has none at 0,
and the gradient passes a cast to a float. A bare `min` or `max` is a `clamp` by a number.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from fewbits._compat import CLAMP_PASSES_AT_BOUNDS, mark_constant_result
from fewbits._fusion.activations import ACTIVATIONS, SLOPES
from fewbits._fusion.arithmetic import invert, sign
from fewbits._fusion.fused import Fused
from fewbits._fusion.text import UNKNOWN_SLOPE, as_text, read_text
from fewbits._ir import Node, Program, apply, constant, flatten, load, rebuild, where

# Each takes a node and its arguments, and gives the derivative by each argument. None is 1.
_PARTIALS: dict[str, Callable[..., tuple[Node | float | None, ...]]] = {
    "add": lambda y, a, b: (None, None),
    "sub": lambda y, a, b: (None, -1),
    "mul": lambda y, a, b: (b, a),
    "fma": lambda y, a, b, c: (b, a, None),
    "div": lambda y, a, b: (1 / b, -y / b),
    "neg": lambda y, a: (-1,),
    "abs": lambda y, a: (sign(a),),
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
_STEEP = ("sqrt", "sloped")  # whose slope may be infinite at 0, where a `relu` before them has none


def differentiated(function: str, place: int) -> str:
    """The text of a function's derivative by one of its inputs, which is f32."""
    count, results, (variable,) = _with_variables(function, (place,))
    return as_text(count, [_or_zero(_slope(results[0], variable), results[0])])


@functools.lru_cache(1024)
def pulled_back(function: str, places: tuple[int, ...]) -> str:
    """The text of a function that also takes each result's gradient, and gives the gradients of some f32 inputs."""
    count, results, variables = _with_variables(function, places)

    def gradient(variable: Node) -> Node:
        slopes = [(load(count + i, "f32"), _slope(result, variable)) for i, result in enumerate(results)]
        terms = [given * slope for given, slope in slopes if slope is not None]
        return functools.reduce(operator.add, terms) if terms else constant(0, "f32")

    return as_text(count + len(results), [gradient(each) for each in variables])


def inputs_read(function: str) -> set[Any]:
    return {step.constant for step in read_text(function)[1] if step.op == "load"}


def _with_variables(function: str, places: Sequence[int]) -> tuple[int, list[Node], list[Node]]:
    """A function's count of inputs, its results, and the one node that each of `places` is in them."""
    (count, program), variables = read_text(function), {place: load(place, "f32") for place in places}
    nodes = rebuild(program, lambda node: variables.get(node.constant, node) if node.op == "load" else node)
    return count, [node.args[0] for node in nodes if node.op == "store"], list(variables.values())


def _slope(value: Node, variable: Node) -> Node | None:
    """The derivative of an f32 value by a node. None is 0."""

    @functools.cache
    def of(node: Node) -> Node | None:
        if node is variable:
            return constant(1, "f32")
        if node.type[0] != "f" or node.op in _STEPWISE:
            return None
        if activation := _as_activation(node):
            name, argument = activation
            return None if (inner := of(argument)) is None else inner * SLOPES[name](argument)
        if node.op == "sloped":
            return total(node, node.args[1::2], node.args[2::2])
        slopes = [of(arg) for arg in node.args]
        if all(each is None for each in slopes):
            return None
        if node.op == "convert":
            return _or_zero(slopes[0], node).to(node.type)
        if node.op in ("where", "min", "max"):
            return where(_takes_first(node), *[_or_zero(each, node) for each in slopes[-2:]])
        return total(node, node.args, _PARTIALS[node.op](node, *node.args))

    def total(node: Node, args: Sequence[Node], partials: Sequence[Node | float | None]) -> Node | None:
        terms = []
        for inner, by in zip(map(of, args), partials, strict=True):
            if inner is not None and isinstance(by, Node) and by.constant == UNKNOWN_SLOPE.constant:
                raise ValueError(
                    "the function calls an autograd.Function, whose backward fuse cannot trace; "
                    "write it in PyTorch's own operations, with detach where its gradient differs"
                )
            if inner is not None:
                term = inner if by is None else inner * by
                terms.append(where(apply("eq", inner, 0), 0, term) if node.op in _STEEP else term)
        return functools.reduce(operator.add, terms) if terms else None

    return of(value)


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
    return invert(is_clamped(b, a) if node.op == "max" else is_clamped(a, b))


def is_clamped(x: Node, limit: Node) -> Node:
    """Where `x.clamp(max=limit)` has no gradient."""
    return x > limit if CLAMP_PASSES_AT_BOUNDS else x >= limit


def through(gradient: Fused, function: Fused) -> Fused:
    """`gradient` times the derivative of `function` by its first tensor."""
    text = _chained(gradient.text, len(gradient.numbers), function.text)
    tensors, numbers = gradient.tensors + function.tensors, gradient.numbers + function.numbers
    return Fused(text, tensors, numbers, gradient.shape, (torch.float32,), False, 0)


def _chained(gradient: str, numbers: int, function: str) -> str:
    return _chain_rule(gradient, numbers, function)


mark_constant_result(_chained)  # Dynamo cannot follow the building of a program


@functools.lru_cache(1024)
def _chain_rule(gradient: str, numbers: int, function: str) -> str:
    (tensors, first), (more, second) = read_text(gradient), read_text(differentiated(function, 0))
    factors = _shifted(first, {}), _shifted(second, {"load": tensors, "number": numbers})
    return as_text(tensors + more, [factors[0] * factors[1]])


def _shifted(program: Program, shifts: dict[str, int]) -> Node:
    """A program's result, with its leaves numbered from further on."""

    def moved(node: Node) -> Node:
        return replace(node, constant=node.constant + shifts[node.op]) if node.op in shifts else node

    return rebuild(program, moved)[-1].args[0]
