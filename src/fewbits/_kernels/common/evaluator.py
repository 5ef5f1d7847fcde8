"""The elementwise operations of a program (see `_ir`), on tiles of any shape.

A kernel that calls these must be compiled with `options`, or the compiler would change their bits.
"""

import math
import operator
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

from fewbits._ir import PACKED, Instruction, Program, kept
from fewbits._kernels.common.codecs import INTERPRETED, bits_of, from_bits, round_to
from fewbits._kernels.problems import Access
from fewbits._kernels.runtime.launch import ConstexprStruct
from fewbits._kernels.runtime.target import Target

LOG2_E = tl.constexpr(math.log2(math.e))
TYPES = {"f32": tl.float32, "f64": tl.float64, "i32": tl.int32, "i64": tl.int64, "bool": tl.int1}
_REDUCTIONS = ("block_max", "tensor_max", "row_sum", "row_max")
_CANCELLING = ("sub", "xor", "lt", "le", "eq", "ne")  # of a value with itself


@dataclass(frozen=True)
class IrStep(ConstexprStruct):
    """An instruction in the form that a kernel can read."""

    op: str
    dtype: Any
    a: int
    b: int
    c: int
    detail: Any  # a constant's bits, the index of a number, a storage, or what the kernel knows of a tensor

    @property
    def literal(self) -> float:
        """What the bits of an f32 constant stand for."""
        return struct.unpack("f", struct.pack("i", operator.index(self.detail)))[0]


def step(instruction: Instruction, detail: Any = None) -> IrStep:
    """Operands count from 1. A kernel keeps a stand-in at 0, for the operands that an operation does not have."""
    if instruction.op == "constant" and instruction.type[0] == "f":
        real, integer = ("f", "i") if instruction.type == "f32" else ("d", "q")
        detail = struct.unpack(integer, struct.pack(real, instruction.value))[0]
    a, b, c, *_ = [position + 1 for position in instruction.args] + [0, 0, 0]
    return IrStep(instruction.op, TYPES[instruction.type], a, b, c, instruction.constant if detail is None else detail)


def options(target: Target) -> dict[str, bool]:
    """No contraction of a product and a sum, and no flushing of subnormals in the maths library."""
    return {"enable_fp_fusion": False} | ({"enable_reflect_ftz": False} if target.vendor == "cuda" else {})


def is_native(program: Program, tensors: Sequence[Access | None], target: Target) -> bool:
    """Whether a program may use a target's own FP8 casts, and the other steps that `codecs` writes in PTX.

    ptxas 12.8 and 12.9 leave half of a word unwritten when its two pairs of FP8 codes come from one conversion. That
    takes neighbours which the compiler knows to be equal, so a program that may store such values uses integers.
    """
    used = [(slot, access) for slot, access in enumerate(tensors) if access]
    whole = frozenset([slot for slot, each in used if each.blocks[-2:] == (1, 2 if each.storage in PACKED else 1)])
    fp8 = frozenset([slot for slot, each in used if each.storage in ("e4m3", "e5m2")])
    return target.converts_fp8 and not _may_repeat_fp8(program, whole, fp8)


@kept
def _may_repeat_fp8(program: Program, whole: frozenset[int], fp8: frozenset[int]) -> bool:
    """`whole` are the tensors with a place for every element."""
    varies: list[bool] = []
    for step in program:
        if step.op == "load":
            varies.append(step.constant in whole)
        elif step.op in _REDUCTIONS or (step.op in _CANCELLING and len(set(step.args)) == 1):
            varies.append(False)
        else:
            sources = step.args[1:] if step.op == "where" else step.args
            varies.append(step.op == "accumulator" or any(varies[arg] for arg in sources))
    stores = {step.constant: varying for step, varying in zip(program, varies, strict=True) if step.op == "store"}
    return not fp8.isdisjoint(stores) and any(slot in whole and not varying for slot, varying in stores.items())


@triton.jit
def constant(BITS: tl.constexpr, DTYPE: tl.constexpr):
    if DTYPE.is_floating():
        return tl.cast(BITS, tl.int32 if tl.float32 == DTYPE else tl.int64).to(DTYPE, bitcast=True)
    else:  # Gluon lacks Triton's `full`, and the interpreter cannot broadcast a bool that a cast has made
        return tl.full((), BITS, DTYPE) if INTERPRETED else tl.cast(BITS, DTYPE)


@triton.jit
def run_time_number(bits):
    return tl.cast(bits, tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def larger(a, b):
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def fma_in_place(a, b, c):
    """As plain arithmetic, promoting a partial sum is moved past the next wgmma and spills. Impure PTX stays put."""
    return tl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [a, b, c], tl.float32, False, 1)


@triton.jit
def negate(x):
    """Some versions of Triton subtract from zero, which loses the sign of a zero."""
    if x.dtype == tl.float32:
        return from_bits(bits_of(x) ^ -0x80000000)
    elif x.dtype == tl.float64:
        return x * -1.0
    else:
        return -x


@triton.jit
def rint(x, NATIVE: tl.constexpr):
    if NATIVE:
        return libdevice.rint(x)
    else:  # neither the interpreter nor AMD's library in Triton 3.6 has it
        LARGE: tl.constexpr = 2.0**23 if x.dtype == tl.float32 else 2.0**52  # from here on every value is an integer
        rounded = tl.abs(x) + LARGE - LARGE
        return tl.where((tl.abs(x) < LARGE) & (x != 0), tl.where(x < 0, negate(rounded), rounded), x)


@triton.jit
def divide_by_scale(x, scale, QUICK: tl.constexpr):
    """The correctly rounded quotient, in four instructions an element instead of about twelve.

    A product with the correctly rounded reciprocal, corrected once by its exact residual, is correctly rounded
    (Markstein). Tiny scales are first lifted, with x, so that the residual does not underflow. The signs are
    arranged so that -0 stays -0.
    """
    lift = tl.where(scale < 2.0**-60, 2.0**60, 1.0)
    divisor = scale * lift
    if QUICK:  # the steps of `rcp.rn`, without its branch for the ends of the range
        guess = special("rcp.approx.ftz.f32 $0, $1;", divisor * -1.0)
        minus_reciprocal = tl.fma(tl.fma(guess, divisor, 1.0), guess, guess)
    else:
        minus_reciprocal = tl.div_rn(-1.0, divisor)
    minus_x = x * -lift  # after the division's branch, across which a second tile would otherwise be held
    quotient = minus_x * minus_reciprocal
    return tl.fma(tl.fma(quotient, divisor, minus_x), minus_reciprocal, quotient)


@triton.jit
def special(INSTRUCTION: tl.constexpr, x):
    """NVIDIA's special function unit alone, without three to six instructions around it. It has no subnormals."""
    return tl.inline_asm_elementwise(INSTRUCTION, "=f,f", [x], tl.float32, True, 1)


@triton.jit
def exp2(x, NATIVE: tl.constexpr):
    return special("ex2.approx.ftz.f32 $0, $1;", x) if NATIVE else tl.exp2(x)


@triton.jit
def sigmoid(x, QUICK: tl.constexpr, NATIVE: tl.constexpr):
    divisor = 1.0 + (exp2(x * -LOG2_E, NATIVE) if QUICK else transcendental(x * -1.0, "exp"))
    return special("rcp.approx.ftz.f32 $0, $1;", divisor) if NATIVE else 1.0 / divisor


@triton.jit
def transcendental(x, OP: tl.constexpr):
    if OP == "rsqrt":
        return tl.rsqrt(x) if INTERPRETED else libdevice.rsqrt(x)
    elif OP == "exp":
        return tl.exp(x) if INTERPRETED else libdevice.exp(x)  # tl.exp loses a bit each time that x doubles
    elif OP == "log":
        return tl.log(x)
    elif OP == "erf":
        return tl.erf(x)
    elif INTERPRETED:  # it has no tanh
        wide = 1.0 - 2.0 / (tl.exp(2.0 * x.to(tl.float64)) + 1.0)
        return tl.where(tl.abs(x) < 1e-4, x, wide.to(tl.float32))
    else:
        tl.static_assert(OP == "tanh")
        return libdevice.tanh(x)


@triton.jit
def extreme(a, b, OP: tl.constexpr):
    if a.dtype == tl.float32:
        return tl.minimum(a, b, tl.PropagateNan.ALL) if OP == "min" else tl.maximum(a, b, tl.PropagateNan.ALL)
    else:
        return tl.where((a < b if OP == "min" else a > b) | (a != a), a, b)


@triton.jit
def elementwise(a, b, c, S: tl.constexpr, NATIVE: tl.constexpr):
    if S.op == "constant":
        return constant(S.detail, S.dtype)
    elif S.op == "add":
        return a + b
    elif S.op == "sub":
        return a - b
    elif S.op == "mul":
        return a * b
    elif S.op == "fma":
        return tl.fma(a, b, c)
    elif S.op == "div_by_scale" and not INTERPRETED:  # the interpreter's fma rounds twice
        return divide_by_scale(a, b, NATIVE and S.detail == "quick")
    elif S.op == "div" or S.op == "div_by_scale":
        return tl.div_rn(a, b) if S.dtype == tl.float32 else a / b
    elif S.op == "sqrt":
        return tl.sqrt_rn(a) if S.dtype == tl.float32 else tl.sqrt(a)
    elif S.op == "neg":
        return negate(a)
    elif S.op == "abs":
        return tl.abs(a)
    elif S.op == "min" or S.op == "max":
        return extreme(a, b, S.op)
    elif S.op == "lt":
        return a < b
    elif S.op == "le":
        return a <= b
    elif S.op == "eq":
        return a == b
    elif S.op == "ne":
        return a != b
    elif S.op == "and":
        return a & b
    elif S.op == "or":
        return a | b
    elif S.op == "xor":
        return a ^ b
    elif S.op == "shl":
        return a << b
    elif S.op == "shr":
        return a >> b
    elif S.op == "where":
        return tl.where(a, b, c)
    elif S.op == "rint":
        return rint(a, NATIVE)
    elif S.op == "floor":
        return tl.floor(a)
    elif S.op == "convert":
        return a != 0 if S.dtype == tl.int1 else a.to(S.dtype)
    elif S.op == "bitcast":
        return a.to(S.dtype, bitcast=True)
    elif S.op == "round_to":
        return round_to(a, S.detail, NATIVE)
    elif S.op == "sigmoid":
        return sigmoid(a, S.detail == "quick", NATIVE)
    elif S.op == "exp2":
        return exp2(a, NATIVE)
    elif S.op == "rsqrt" and S.detail == "quick" and NATIVE:
        return special("rsqrt.approx.ftz.f32 $0, $1;", a)
    else:
        return transcendental(a, S.op)
