"""The elementwise operations of a `Program`, on vectors."""

import math
import operator
from collections.abc import Callable

from llvmlite import ir

from fewbits._ir import Instruction, Program
from fewbits._kernels.cpu.jit import functions
from fewbits._kernels.cpu.jit.codecs import STORED
from fewbits._kernels.cpu.jit.simd import F32, F64, I1, I8, I32, I64, Value

TYPES = {"f32": F32, "f64": F64, "i32": I32, "i64": I64, "bool": I1}

_OPERATIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "lt", "le", "xor")},
    **{name: getattr(functions, name) for name in ("exp", "log", "tanh", "erf", "sigmoid", "rsqrt")},
    "exp2": lambda x: functions.exp(x * math.log(2)),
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
        return codec.decode(codec.encode(operands[0]))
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
