"""The PyTorch calls that can be fused, and what each computes.

A rule takes a `Call` and then the call's own arguments, under PyTorch's names but with the first by position.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import torch

from fewbits._compat import CLAMP_PASSES_AT_BOUNDS
from fewbits._fusion import arithmetic, trigonometry
from fewbits._fusion.activations import ACTIVATIONS
from fewbits._fusion.arithmetic import clamp, converted, invert, isinf, isnan
from fewbits._fusion.text import sloped
from fewbits._ir import Node, apply, constant, where


class Call(NamedTuple):
    dtype: torch.dtype  # of PyTorch's result
    samples: tuple[Any, ...]  # the arguments, with a small real tensor for each traced one
    read: Callable[[Any, torch.dtype | None], Node]  # a tensor or a number, promoted to a dtype if one is given

    def operand(self, value: Any, dtype: torch.dtype | None = None) -> Any:
        """An argument ready for arithmetic, which bool has only as an integer. Options pass through."""
        if not isinstance(value, torch.Tensor | Real):
            return value
        node = self.read(value, dtype or self.dtype)
        return converted(node, torch.int32) if node.type == "bool" else node


Rule = Callable[..., Node]


def _promoted(function: Rule) -> Rule:
    """The rule of a call whose operands all take the dtype of its result."""

    def rule(call: Call, *args: Any, **kwargs: Any) -> Node:
        return function(*map(call.operand, args), **{name: call.operand(value) for name, value in kwargs.items()})

    return rule


def _comparison(op: str, reflected: bool = False) -> Rule:
    def rule(call: Call, x: Any, other: Any) -> Node:
        dtype = torch.result_type(*call.samples)
        left, right = call.operand(x, dtype), call.operand(other, dtype)
        return apply(op, right, left) if reflected else apply(op, left, right)

    return rule


def _logical(op: str) -> Rule:
    return lambda call, x, other: apply(op, call.read(x, torch.bool), call.read(other, torch.bool))


def _bitwise(op: str) -> Rule:
    return lambda call, x, other: apply(op, call.read(x, call.dtype), call.read(other, call.dtype))


def _extreme(op: str) -> Rule:
    def rule(call: Call, x: Any, other: Any = None) -> Node:
        if not isinstance(other, torch.Tensor):
            raise ValueError("it is elementwise only between two tensors")
        return arithmetic.extreme(op, call.operand(x), call.operand(other))

    return rule


def _clamp(call: Call, x: Any, min: Any = None, max: Any = None) -> Node:
    value = call.operand(x)
    if CLAMP_PASSES_AT_BOUNDS or not any(isinstance(bound, torch.Tensor) for bound in (min, max)):
        return clamp(value, call.operand(min), call.operand(max))
    for op, bound in (("max", min), ("min", max)):
        value = value if bound is None else arithmetic.extreme(op, value, call.operand(bound))
    return value


def _add(x: Node, other: Node, *, alpha: Node | None = None) -> Node:
    return x + (other if alpha is None else other * alpha)


def _sub(x: Node, other: Node, *, alpha: Node | None = None) -> Node:
    return x - (other if alpha is None else other * alpha)


def _div(x: Node, other: Node, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode is not None:
        raise ValueError(f"rounding_mode is {rounding_mode!r}; it must be None")
    return x / other


def _pow(call: Call, base: Any, exponent: Any) -> Node:
    x, fixed = call.operand(base), not isinstance(exponent, torch.Tensor)
    if x.type != "f32":
        if not fixed or exponent < 0:
            raise ValueError("the exponent of an integer must be a Python number that is not negative")
        return arithmetic.whole_power(x, int(exponent))
    if fixed and abs(exponent) == 0.5:
        return apply("sqrt" if exponent > 0 else "rsqrt", x)
    if fixed and abs(exponent) <= arithmetic.LARGEST_MULTIPLIED_POWER and exponent == int(exponent):
        return arithmetic.whole_power(x, int(exponent))
    return arithmetic.power(x, call.operand(exponent))


def _where(call: Call, condition: Any, input: Any, other: Any) -> Node:
    return where(call.read(condition, torch.bool), call.operand(input), call.operand(other))


def _filled(call: Call, value: Any) -> Node:
    """A value that PyTorch casts, where others are promoted."""
    if not call.dtype.is_floating_point and isinstance(value, float):
        value = value != 0 if call.dtype == torch.bool else int(value)
    return call.operand(value)


def _nan_to_num(call: Call, x: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Node:
    if not call.dtype.is_floating_point:
        return call.operand(x)
    largest = min(torch.finfo(call.dtype).max, torch.finfo(torch.float32).max)
    pairs = ((nan, 0.0), (posinf, largest), (neginf, -largest))
    values = [default if value is None else call.operand(value) for value, default in pairs]
    return arithmetic.nan_to_num(call.operand(x), *values)


def _cast(call: Call, x: Any, *args: Any, **kwargs: Any) -> Node:
    return arithmetic.cast(call.read(x, None), call.dtype)


def _same(call: Call, x: Any, *, memory_format: Any = None) -> Node:
    return call.read(x, None)


def _dropout(call: Call, x: Any, p: float, training: bool) -> Node:
    if training and p:
        raise ValueError("it is random while training")
    return call.read(x, None)


_PROMOTED: dict[str, Rule] = {
    "add __add__ __radd__ __iadd__": _add,
    "sub subtract __sub__ __isub__": _sub,
    "rsub __rsub__": lambda x, other, *, alpha=None: _sub(other, x, alpha=alpha),
    "mul multiply __mul__ __rmul__ __imul__": lambda x, other: x * other,
    "div divide true_divide __truediv__ __itruediv__ __idiv__": _div,
    "__rtruediv__ __rdiv__": lambda x, other: other / x,
    "neg negative __neg__": operator.neg,
    "abs absolute __abs__": operator.abs,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "sign sgn": arithmetic.sign,
    "floor": arithmetic.floor,
    "ceil": arithmetic.ceil,
    "trunc fix": arithmetic.trunc,
    "round": lambda x: apply("rint", x) if x.type == "f32" else x,
    **{op: partial(apply, op) for op in ("sqrt", "rsqrt", "exp", "log", "tanh", "erf")},
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "exp2": arithmetic.exp2,
    "log2": lambda x: apply("log", x) * (1 / math.log(2)),
    "log10": lambda x: apply("log", x) * (1 / math.log(10)),
    "log1p": arithmetic.log1p,
    "expm1": arithmetic.expm1,
    "sigmoid expit": ACTIVATIONS["sigmoid"],
    "relu": ACTIVATIONS["relu"],
    "silu": ACTIVATIONS["silu"],
    "gelu": lambda x, approximate="none": ACTIVATIONS["gelu_tanh" if approximate == "tanh" else "gelu"](x),
    "leaky_relu": lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope),
    "elu": lambda x, alpha=1.0: where(x > 0, x, arithmetic.expm1(x) * alpha),
    "relu6": lambda x: arithmetic.hardtanh(x, 0, 6),
    "hardtanh": arithmetic.hardtanh,
    "hardsigmoid": arithmetic.hardsigmoid,
    "hardswish": lambda x: x * arithmetic.hardsigmoid(x),
    "softplus": arithmetic.softplus,
    "logsigmoid": arithmetic.logsigmoid,
    "mish": arithmetic.mish,
}
_OTHERS: dict[str, Rule] = {
    "pow __pow__ __ipow__": _pow,
    "__rpow__": lambda call, x, other: _pow(call, other, x),
    "max maximum": _extreme("max"),
    "min minimum": _extreme("min"),
    "clamp clip clamp_min": _clamp,
    "clamp_max": lambda call, x, max: _clamp(call, x, None, max),
    "lt less __lt__": _comparison("lt"),
    "le less_equal __le__": _comparison("le"),
    "gt greater __gt__": _comparison("lt", reflected=True),
    "ge greater_equal __ge__": _comparison("le", reflected=True),
    "eq __eq__": _comparison("eq"),
    "ne not_equal __ne__": _comparison("ne"),
    "isnan": lambda call, x: isnan(call.read(x, torch.float32)),
    "isinf": lambda call, x: isinf(call.read(x, torch.float32)),
    "isfinite": lambda call, x: abs(call.read(x, torch.float32)) < math.inf,
    "nan_to_num": _nan_to_num,
    **{f"logical_{op}": _logical(op) for op in ("and", "or", "xor")},
    **{f"bitwise_{op} __{op}__ __r{op}__ __i{op}__": _bitwise(op) for op in ("and", "or", "xor")},
    "logical_not": lambda call, x: invert(call.read(x, torch.bool)),
    "bitwise_not __invert__": lambda call, x: invert(call.read(x, None)),
    "where": _where,
    "masked_fill": lambda call, x, mask, value: where(call.read(mask, None), _filled(call, value), call.operand(x)),
    "zeros_like": lambda call, x, *, dtype=None: constant(0, arithmetic.value_type(call.dtype)),
    "ones_like": lambda call, x, *, dtype=None: constant(1, arithmetic.value_type(call.dtype)),
    "full_like": lambda call, x, fill_value, *, dtype=None: _filled(call, fill_value),
    "to type type_as double float half bfloat16 long int short char byte bool": _cast,
    "clone contiguous positive __pos__": _same,
    "detach": lambda call, x: sloped(call.read(x, None)),
    "dropout": _dropout,
}


def _by_function() -> dict[Any, Rule]:
    """By identity, since another library's operator may have the name of one of PyTorch's."""
    rules = {names: _promoted(function) for names, function in _PROMOTED.items()} | _OTHERS
    found = {
        function: rule
        for names, rule in rules.items()
        for name in names.split()
        for space in (torch, torch.Tensor, torch.nn.functional, torch.special)
        for spelling in (name, name + "_")
        if callable(function := getattr(space, spelling, None))
    }
    return found | {torch.Tensor.where: lambda call, x, condition, other: _where(call, condition, x, other)}


RULES = _by_function()
