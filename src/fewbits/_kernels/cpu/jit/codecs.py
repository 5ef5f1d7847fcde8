"""Each type in memory, to and from the type of its values."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from fewbits._formats import ELEMENTS, NF4_BOUNDS
from fewbits._kernels.cpu.jit import host
from fewbits._kernels.cpu.jit.simd import F16, F32, F64, I8, I16, I32, I64, Value

MAGNITUDE = 0x7FFFFFFF
_INFINITY = 0x7F800000
_NAN = 0x7FC00000


class Codec(ABC):
    """Codes are integers of `size` bytes. A 4-bit code has a byte to itself here, and is its low half."""

    size: int
    gain = 1.0  # the power of two by which `widen` falls short of the values

    @property
    def storage(self) -> ir.Type:
        return ir.IntType(8 * self.size)

    @abstractmethod
    def widen(self, codes: Value) -> Value:
        """The values divided by `gain`, exactly, for callers that can fold it into a scale."""

    @abstractmethod
    def to_codes(self, values: Value) -> Value:
        """Rounds to nearest even."""

    def to_values(self, codes: Value) -> Value:
        return self.widen(codes) if self.gain == 1 else self.widen(codes) * self.gain


class _Plain(Codec):
    def __init__(self, element: ir.Type, size: int) -> None:
        self.element, self.size = element, size

    def widen(self, codes: Value) -> Value:
        return codes.view(self.element)

    def to_codes(self, values: Value) -> Value:
        return values.view(self.storage)


class _Integer(Codec):
    def __init__(self, bits: int, signed: bool) -> None:
        self.bits, self.signed, self.size = bits, signed, -(-bits // 8)

    def widen(self, codes: Value) -> Value:
        if self.signed and self.bits == 4:
            codes = (codes ^ 8) - 8
        return codes.cast("sext" if self.signed else "zext", I32)

    def to_codes(self, values: Value) -> Value:
        return (values & (1 << self.bits) - 1).cast("trunc", self.storage)


class _Bool(Codec):
    size = 1

    def widen(self, codes: Value) -> Value:
        return ~codes.equals(0)

    def to_codes(self, values: Value) -> Value:
        return values.cast("zext", I8)


class _BFloat16(Codec):
    size = 2

    def widen(self, codes: Value) -> Value:
        return (codes.cast("zext", I32) << 16).view(F32)

    def to_codes(self, values: Value) -> Value:
        bits = values.view(I32)
        rounded = bits + 0x7FFF + (bits >> 16 & 1)
        return (values.is_nan().select(_NAN, rounded) >> 16).cast("trunc", I16)


class _Float16(Codec):
    size = 2

    def widen(self, codes: Value) -> Value:
        if host.CONVERTS_HALVES:
            return codes.view(F16).cast("fpext", F32)
        bits = codes.cast("zext", I32)
        magnitude = bits & 0x7FFF
        normal = (magnitude << 13) + (127 - 15 << 23)
        subnormal = (magnitude.cast("sitofp", F32) * 2.0**-24).view(I32)
        finite = (magnitude < 0x0400).select(subnormal, normal)
        return ((magnitude >= 0x7C00).select(normal | _INFINITY, finite) | (bits & 0x8000) << 16).view(F32)

    def to_codes(self, values: Value) -> Value:
        if host.CONVERTS_HALVES:
            return values.cast("fptrunc", F16).view(I16)
        # 2**16 has the code of infinity.
        return _narrow(values, 16, mantissa_bits=10, bias=15, limit=2.0**16, nan_code=0x7E00)


@dataclass(frozen=True)
class _Float8(Codec):
    """Saturates. Widens by way of float16, which has the same subnormals and is faster than a table."""

    element: Any
    size = 1

    @property
    def gain(self) -> float:  # type: ignore[override]
        return 2.0 ** (15 - self.element.bias)

    def widen(self, codes: Value) -> Value:
        shift = 10 - self.element.mantissa_bits
        halves = codes.cast("sext", I16) << shift
        if not self.element.has_infinity:
            # e4m3 leaves a copy of its sign in the top bit of the exponent, which must be set for NaN alone.
            # Adding one to the code carries into that bit for NaN alone.
            halves ^= halves + (1 << shift) & 0x4000
        return FLOAT16.widen(halves)

    def to_codes(self, values: Value) -> Value:
        element = self.element
        return _narrow(values, 8, element.mantissa_bits, element.bias, element.max, nan_code=0x7F)


class _Float4(Codec):
    """e2m1. Like FP8, it saturates, and widens by way of float16."""

    size = 1
    gain = 2.0**14

    def widen(self, codes: Value) -> Value:
        return self.widen_top(codes.cast("zext", I16) << 12)

    def widen_top(self, words: Value) -> Value:
        """Of the codes in the top four of 16 bits."""
        return FLOAT16.widen(words.signed_shift(3) & 0x8E00)

    def to_codes(self, values: Value) -> Value:
        return _narrow(values, 4, mantissa_bits=1, bias=1, limit=6.0, nan_code=0)


class _NormalFloat4(Codec):
    """NF4. Each bit of a code chooses between two halves of what is left of the table."""

    size = 1

    def widen(self, codes: Value) -> Value:
        codes = codes if codes.element == I32 else codes.cast("zext", I32)
        table = ELEMENTS["nf4"].table
        if host.PERMUTES and codes.lanes == 16:  # which takes the place of three bits
            values, bits = [_permuted(half, codes) for half in (table[:8], table[8:])], [3]
        else:
            values, bits = [codes.constant(each, F32, codes.lanes) for each in table], [0, 1, 2, 3]
        for bit in bits:
            is_clear = (codes & 1 << bit).equals(0)
            values = [is_clear.select(*pair) for pair in zip(values[::2], values[1::2], strict=True)]
        return values[0]

    def to_codes(self, values: Value) -> Value:
        values = values.is_nan().select(0.0, values)
        first, *others = [(values > bound).cast("zext", I32) for bound in NF4_BOUNDS]
        return sum(others, first).cast("trunc", I8)


def _permuted(table: tuple[float, ...], codes: Value) -> Value:
    """For each of 16 codes, the entry that its three low bits name."""
    entries = ir.VectorType(F32, 8)(list(table))
    low, high = (codes.call("llvm.x86.avx2.permps", entries.type, entries, half.ir) for half in codes.split(8))
    return low.shuffle(range(16), high)


def _narrow(values: Value, width: int, mantissa_bits: int, bias: int, limit: float, nan_code: int) -> Value:
    """The codes of a smaller floating-point type, with magnitudes clamped to `limit`."""
    bits, dropped, least_exponent = values.view(I32), 23 - mantissa_bits, 128 - bias
    magnitude = bits & MAGNITUDE
    clamped = magnitude.min(int(np.float32(limit).view(np.int32)))
    exponent = clamped.max(least_exponent << 23) & _INFINITY
    # Adding a power of two whose last place is the small type's rounds once, subnormals included, and leaves
    # the significand in the low bits. An even number of last places more corrects the exponent's bias for free.
    # Bits above the code's own are lost in the final truncation.
    storage = ir.IntType(max(width, 8))
    rounder = exponent + ((dropped << 23) + -(least_exponent << mantissa_bits) % (1 << storage.width))
    codes = (clamped.view(F32) + rounder.view(F32)).view(I32) + (exponent >> dropped)
    signed = codes | (bits ^ magnitude) >> 32 - width
    return values.is_nan().select(nan_code, signed).cast("trunc", storage)


def is_finite(values: Value) -> Value:
    return (values.view(I32) & MAGNITUDE) < _INFINITY


def require(element: str, known: Collection[str], kernels: str) -> None:
    """Planners call this, so that no kernel takes a new type for one that it knows."""
    if element not in known:
        raise NotImplementedError(f"the CPU's {kernels} cannot convert {element}, but only {', '.join(known)}")


class _Codecs(dict[str, Codec]):
    def __missing__(self, storage: str) -> None:
        require(storage, self, "kernels")


FLOAT32, FLOAT16, FLOAT4, NF4 = _Plain(F32, 4), _Float16(), _Float4(), _NormalFloat4()
STORED = _Codecs(
    {"f64": _Plain(F64, 8), "f32": FLOAT32, "f16": FLOAT16, "bf16": _BFloat16(), "e2m1": FLOAT4, "nf4": NF4}
    | {name: _Float8(ELEMENTS[name]) for name in ("e4m3", "e5m2")}
    | {f"int{bits}": _Integer(bits, signed=True) for bits in (4, 8, 16)}
    | {f"uint{bits}": _Integer(bits, signed=False) for bits in (4, 8, 16)}
    | {"int32": _Plain(I32, 4), "int64": _Plain(I64, 8), "bool": _Bool()}
)
