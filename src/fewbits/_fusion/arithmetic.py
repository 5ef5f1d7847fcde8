"""PyTorch's casts and mathematical functions, in the operations that a program has."""

import math

import torch

from fewbits._fusion.activations import sigmoid
from fewbits._fusion.text import sloped
from fewbits._ir import STORAGES, VALUE_TYPES, Node, Scalar, apply, constant, where

# Tensors of the two dtypes left out are loaded as bits, which are not their values.
DTYPES = tuple(dtype for dtype in STORAGES if dtype not in (torch.bits16, torch.float8_e8m0fnu))
LARGEST_MULTIPLIED_POWER = 16


def value_type(dtype: torch.dtype) -> str:
    if dtype not in DTYPES:
        raise ValueError(f"it has no arithmetic in {dtype}")
    return "f32" if dtype.is_floating_point else VALUE_TYPES[STORAGES[dtype]]


def converted(x: Node, dtype: torch.dtype) -> Node:
    """`x` as PyTorch promotes it to `dtype`, except that every float is f32."""
    type = value_type(dtype)
    if x.type == "bool":
        return x if type == "bool" else where(x, constant(1, type), 0)
    if type == "bool":
        return apply("ne", x, 0)
    if type == "f32":
        return x.to(type)
    if x.type == "f32":
        # PyTorch leaves a value out of range undefined. A program may not convert one at all.
        end = 2.0 ** (63 if type == "i64" else 31)
        x = where(isnan(x), 0, x.clamp(-end, end * (1 - 2**-24)))
    x, spare = x.to(type), 32 - 8 * dtype.itemsize
    if spare <= 0:
        return x
    return (x << spare) >> spare if dtype.is_signed else x & torch.iinfo(dtype).max


def cast(x: Node, dtype: torch.dtype) -> Node:
    """`x.to(dtype)`, the one place where a float is rounded."""
    if dtype == torch.float8_e5m2:
        raise ValueError(f"it cannot round to {dtype}; quantize the result instead")
    x = converted(x, dtype)
    return x.round_to(STORAGES[dtype]) if dtype.is_floating_point and dtype.itemsize < 4 else x


def isnan(x: Node) -> Node:
    return apply("ne", x, x)


def isinf(x: Node) -> Node:
    return apply("eq", abs(x), math.inf)


def invert(x: Node) -> Node:
    return x ^ (True if x.type == "bool" else -1)


def clamp(x: Node, min: Node | Scalar | None = None, max: Node | Scalar | None = None) -> Node:
    x = x if min is None else apply("max", x, min)
    return x if max is None else apply("min", x, max)


def extreme(op: str, x: Node, other: Node | Scalar, share: float = 0.5) -> Node:
    """The "min" or "max", where at a tie `x` gets this share of the gradient, and `other` the rest."""
    value = apply(op, x, other)
    if value.type != "f32":
        return value
    x, other = value.args
    tied = where(apply("eq", x, other), x * share + other * (1 - share), value)
    return sloped(value, (tied, constant(1, "f32")))


def hardtanh(x: Node, min_val: Node | Scalar = -1, max_val: Node | Scalar = 1) -> Node:
    return extreme("min", extreme("max", x, min_val, 0), max_val, 0)


def floor(x: Node) -> Node:
    return apply("floor", x) if x.type == "f32" else x


def ceil(x: Node) -> Node:
    return -floor(-x)


def trunc(x: Node) -> Node:
    return where(x < 0, ceil(x), floor(x))


def sign(x: Node) -> Node:
    return where(x > 0, 1, where(x < 0, constant(-1, x.type), 0))


def exp2(x: Node) -> Node:
    """The operation of that name is accurate only near 0, so it takes the fraction alone."""
    bounded = x.clamp(-152, 129)
    whole = apply("rint", bounded)
    half = floor(whole * 0.5)  # 2^whole itself may be out of range where the result is not
    value = apply("exp2", bounded - whole) * _power_of_two(half) * _power_of_two(whole - half)
    return sloped(value, (x, value * math.log(2)))


def _power_of_two(whole: Node) -> Node:
    """The sum has the biased exponent in its low bits."""
    return ((whole + (2**23 + 127)).bitcast() << 23).bitcast()


def expm1(x: Node) -> Node:
    return apply("tanh", x * 0.5) * (apply("exp", x) + 1)


def log1p(x: Node) -> Node:
    near = x + 1  # x / (near - 1) makes up for what this sum lost
    corrected = apply("log", near) * (x / (near - 1))
    return where(apply("eq", near, 1) | apply("eq", x, math.inf), x, corrected)


def softplus(x: Node, beta: Node | Scalar = 1, threshold: Node | Scalar = 20) -> Node:
    return where(x * beta > threshold, x, log1p(apply("exp", x * beta)) / beta)


def logsigmoid(x: Node) -> Node:
    return sloped(clamp(x, None, 0) - log1p(apply("exp", -abs(x))), (x, sigmoid(-x)))


def mish(x: Node) -> Node:
    # tanh(softplus(x)) is (1 - q^2) / (1 + q^2) where q = 1 - sigmoid(x).
    q = sigmoid(-x)
    return x * (sigmoid(x) * (q + 1) / (q * q + 1))


def hardsigmoid(x: Node) -> Node:
    return hardtanh(x + 3, 0, 6) / 6


def nan_to_num(x: Node, nan: Node | Scalar, posinf: Node | Scalar, neginf: Node | Scalar) -> Node:
    finite = where(apply("eq", x, math.inf), posinf, where(apply("eq", x, -math.inf), neginf, x))
    return where(isnan(x), nan, finite)


def whole_power(x: Node, exponent: int) -> Node:
    if exponent < 0:
        return whole_power(1 / x, -exponent)
    if exponent < 2:
        return x if exponent else constant(1, x.type)
    half = whole_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def power(x: Node, y: Node) -> Node:
    """With PyTorch's derivatives. Those of its steps would be 0 at the special cases, such as x = 1."""
    value = _power(x, y)
    by_x = where(apply("eq", y, 0), 0, y * _power(x, y - 1))
    return sloped(value, (x, by_x), (y, where(apply("eq", x, 0) & (y >= 0), 0, value * apply("log", x))))


def _power(x: Node, y: Node) -> Node:
    """C's `pow`, with its special cases. The relative error grows with the logarithm of the result."""
    size = apply("exp", y * apply("log", abs(x)))
    whole = apply("eq", floor(y), y)
    odd = whole & apply("ne", floor(y * 0.5), y * 0.5)
    signed = where(odd & (x.bitcast() < 0), -size, size)
    real = where(whole | (x >= 0) | isinf(x), signed, math.nan)
    return where(apply("eq", y, 0) | apply("eq", x, 1) | (apply("eq", x, -1) & isinf(y)), 1, real)
