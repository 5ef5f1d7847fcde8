"""The elementwise operations of a `Program`, on vectors. Transcendentals are within a few units in the last place."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from llvmlite import ir

from fewbits._ir import Instruction, Program
from fewbits._kernels.cpu.jit.codecs import MAGNITUDE, STORED
from fewbits._kernels.cpu.jit.simd import F32, F64, I1, I8, I32, I64, Value

LEAST = float(np.finfo(np.float32).min)  # as a largest score so far, it gives -infinity a weight of 0 and not NaN

_LN2_HIGH = round(math.log(2) * 2**12) / 2**12  # short, so that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, and leaves that in the low bits
_ONE, _ROOT_HALF = 0x3F800000, 0x3F3504F3
TYPES = {"f32": F32, "f64": F64, "i32": I32, "i64": I64, "bool": I1}


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = x.like(coefficient).plus_product(total, x)
    return total


@cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """The coefficients of the polynomial that meets the function at the Chebyshev points of an interval."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, domain=(low, high))
    return [float(coefficient) for coefficient in series.convert(kind=np.polynomial.Polynomial).coef]


def _with_sign(magnitude: Value, source: Value) -> Value:
    return (magnitude.view(I32) | source.view(I32) & ~MAGNITUDE).view(F32)


def _power_of_two(exponent: Value) -> Value:
    return ((exponent << 23) + _ONE).view(F32)


def _reduced(x: Value) -> tuple[Value, Value]:
    """The integer n and the small p for which exp(x) is 2^n (1 + p)."""
    shifted = x.like(_ROUNDER).plus_product(x, 1 / math.log(2))
    n = shifted - _ROUNDER
    r = x.plus_product(n, -_LN2_HIGH).plus_product(n, -_LN2_LOW)
    series = _polynomial(r, [1 / math.factorial(power) for power in range(2, 8)])
    return shifted.view(I32) - x.like(_ROUNDER).view(I32), r.plus_product(r * r, series)


def exp(x: Value) -> Value:
    n, p = _reduced(x.max(-104.0).min(89.0))
    half = n.signed_shift(1)  # 2^n itself may be out of range where the result is not
    factor = _power_of_two(half)
    return factor.plus_product(factor, p) * _power_of_two(n - half)


def _exp2_slope(x: float) -> float:
    return math.expm1(x * math.log(2)) / x


def decay(x: Value) -> Value:
    """`exp` of x <= 0, in half the time. It is as far off as from rounding x once more, and 0 below 2^-126.5."""
    x = x.max(-88.0)
    shifted = x.like(_ROUNDER + 127).plus_product(x, 1 / math.log(2))
    fraction = (x.like(_ROUNDER + 127) - shifted).plus_product(x, 1 / math.log(2))
    return _polynomial(fraction, [1.0, *_fit(_exp2_slope, -0.5, 0.5, 5)]) * (shifted.view(I32) << 23).view(F32)


def sigmoid(x: Value) -> Value:
    small = exp(-abs(x))
    return (x > 0).select(1.0, small) / (small + 1.0)


def tanh(x: Value) -> Value:
    n, p = _reduced(abs(x).min(10.0) * 2.0)
    factor = _power_of_two(n)
    less_one = (factor - 1.0).plus_product(factor, p)
    return _with_sign(less_one / (less_one + 2.0), x)


def log(x: Value) -> Value:
    subnormal = x < 2.0**-126
    bits = subnormal.select(x * 2.0**23, x).view(I32)
    exponent = (bits - _ROOT_HALF).signed_shift(23)
    f = (bits - (exponent << 23)).view(F32) - 1.0
    n = subnormal.select(exponent - 23, exponent).cast("sitofp", F32)
    # log(1 + f) is 2 atanh(s), and 2s is f - fs, which keeps the division's error out of the leading term.
    s = f / (f + 2.0)
    rest = (-f).plus_product(s * s, _polynomial(s * s, [2 / power for power in (3, 5, 7, 9)]))
    result = f.plus_product(s, rest).plus_product(n, _LN2_LOW).plus_product(n, _LN2_HIGH)
    result = (x > 0).select(result, x.equals(0).select(-math.inf, x.like(math.nan)))
    return x.equals(math.inf).select(x, result)


def _erf_over_x(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _erfc_around_middle(offset: float) -> float:
    return math.erfc(2.5 + offset)


def erf(x: Value) -> Value:
    size = abs(x)
    near = size * _polynomial(x * x, _fit(_erf_over_x, 0.0, 1.0, 6))
    far = x.like(1.0) - _polynomial(size - 2.5, _fit(_erfc_around_middle, -1.5, 1.5, 14))
    return _with_sign((size > 3.92).select(1.0, (size < 1.0).select(near, far)), x)


def rsqrt(x: Value) -> Value:
    return x.like(1.0) / x.intrinsic("sqrt")


_OPERATIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "lt", "le", "xor")},
    **{function.__name__: function for function in (exp, log, tanh, erf, sigmoid, rsqrt)},
    "exp2": lambda x: exp(x * math.log(2)),
    "fma": lambda a, b, c: c.plus_product(a, b),
    "div": operator.truediv,
    "div_by_scale": operator.truediv,
    "eq": Value.equals,
    "ne": lambda left, right: ~left.equals(right),
    "and": operator.and_,
    "or": operator.or_,
    "shl": operator.lshift,
    "shr": Value.signed_shift,
    "where": Value.select,
    "rint": lambda x: x.intrinsic("rint"),
    "floor": lambda x: x.intrinsic("floor"),
    "sqrt": lambda x: x.intrinsic("sqrt"),
}


def constant(step: Instruction, beside: Value) -> Value:
    # LLVM does the rounding: this thread's own might flush a subnormal to zero.
    if step.type == "f32":
        return beside.constant(step.value, F64).cast("fptrunc", F32)
    return beside.constant(step.value, TYPES[step.type])


def convert(x: Value, to: ir.Type) -> Value:
    if to == x.element:
        return x
    if to == I1:
        return ~x.equals(0)
    if not isinstance(to, ir.IntType):
        widths = "fpext" if to == F64 else "fptrunc"
        return x.cast(widths if x.floating else "uitofp" if x.element == I1 else "sitofp", to)
    if x.floating:
        return x.cast("fptosi", to)
    return x.cast("zext" if x.element == I1 else "sext" if to.width > x.element.width else "trunc", to)


def evaluate(program: Program, step: Instruction, operands: list[Value]) -> Value:
    if step.op == "convert":
        return convert(operands[0], TYPES[step.type])
    if step.op == "bitcast":
        return operands[0].view(TYPES[step.type])
    if step.op == "round_to":
        codec = STORED[step.constant]
        return codec.to_values(codec.to_codes(operands[0]))
    if step.op in ("lt", "le", "min", "max") and operands[0].element == I1:
        operands = [convert(operand, I8) for operand in operands]  # as a signed bit, true would be the lesser
    if step.op in ("min", "max"):
        return convert(_extreme(program, step, operands), TYPES[step.type])
    return _OPERATIONS[step.op](*operands)


def _extreme(program: Program, step: Instruction, operands: list[Value]) -> Value:
    """`Value.min` and `max` are one instruction, which keeps a NaN on its left alone."""
    numbers = [program[arg].op == "constant" and program[arg].value == program[arg].value for arg in step.args]
    left, right = operands[::-1] if numbers[0] else operands
    result = left.min(right) if step.op == "min" else left.max(right)
    return right.is_nan().select(right, result) if result.floating and not any(numbers) else result
