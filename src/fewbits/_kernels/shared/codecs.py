"""Tiles to and from their stored types, with the same bits on every target. Gluon kernels call these too.

`STORAGE` is a name from `_program.VALUE_TYPES`. FP8 and 4-bit elements are loaded and stored as uint8.
`NATIVE` says that the target's own FP8 casts can be trusted.
"""

import triton
import triton.language as tl

from fewbits import _formats

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
NAN_CODE = tl.constexpr(_formats.NAN_CODE)
INFINITY_BITS = tl.constexpr(0x7F800000)
NAN_BITS = tl.constexpr(0x7FC00000)
MAGNITUDE = tl.constexpr(0x7FFFFFFF)


@triton.jit
def bits_of(values):
    return values.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def widen(values):
    """A tile of any plain floating type as float32."""
    if INTERPRETED and values.dtype == tl.bfloat16:
        return from_bits(values.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    else:
        return values.to(tl.float32)


@triton.jit
def narrow(values, DTYPE: tl.constexpr):
    """A float32 tile rounded to nearest even."""
    if INTERPRETED and tl.bfloat16 == DTYPE:  # the interpreter's own cast truncates
        bits = tl.where(values != values, NAN_BITS, bits_of(values))
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(DTYPE)


@triton.jit
def encode_fp8(values, STORAGE: tl.constexpr, NATIVE: tl.constexpr):
    """float32 to codes, rounded to nearest even and saturated."""
    if NATIVE:
        return values.to(tl.float8e4nv if STORAGE == "e4m3" else tl.float8e5).to(tl.uint8, bitcast=True)
    else:
        DROPPED: tl.constexpr = 20 if STORAGE == "e4m3" else 21  # bits of the mantissa
        REBIAS: tl.constexpr = 127 - (7 if STORAGE == "e4m3" else 15)
        MAX_CODE: tl.constexpr = 0x7E if STORAGE == "e4m3" else 0x7B
        magnitude = bits_of(values) & MAGNITUDE
        bits = tl.minimum(magnitude, (MAX_CODE << DROPPED) + (REBIAS << 23))
        normal = (bits - (REBIAS << 23) + (1 << DROPPED - 1) - 1 + (bits >> DROPPED & 1)) >> DROPPED
        # Adding a number whose last place is the smallest code makes the adder do the rounding.
        subnormal = bits_of(from_bits(bits) + 2.0 ** (DROPPED + REBIAS - 126)) & 0xFF
        codes = tl.where(bits < (REBIAS + 1) << 23, subnormal, normal) | bits_of(values) >> 24 & 0x80
        return tl.where(magnitude > INFINITY_BITS, NAN_CODE, codes).to(tl.uint8)


@triton.jit
def decode_fp8(codes, STORAGE: tl.constexpr, NATIVE: tl.constexpr):
    """Codes to float16, which holds every one exactly."""
    if STORAGE == "e5m2":
        return (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif NATIVE:
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7).to(tl.uint16, bitcast=True) & 0xBF80
        bits = tl.where(codes & 0x7F == NAN_CODE, 0x7E00, bits).to(tl.uint16)
        return bits.to(tl.float16, bitcast=True) * 256.0


@triton.jit
def encode_e2m1(values):
    """float32 to codes in the low nibble of an int32, rounded to nearest even and saturated. NaN becomes 0.

    The code as a function of the magnitude is the least of three lines and 7. Adding 2^23 rounds each line, once.
    """
    m = tl.abs(values)
    lines = tl.minimum(bits_of(tl.fma(m, 2.0, 8388608.0)), bits_of(m + 8388610.0))
    lines = tl.minimum(lines, tl.minimum(bits_of(tl.fma(m, 0.5, 8388612.0)), 0x4B000007))
    return tl.where(values != values, 0, lines | bits_of(values) >> 28 & 8)


@triton.jit
def decode_nibble(nibbles, STORAGE: tl.constexpr):
    """The values of the 4-bit codes in the top bits of an int32."""
    if STORAGE == "e2m1":
        return from_bits(nibbles >> 6 & -0x7E400000) * 2.0**126  # the sign, and the code where a float32's bits are
    elif STORAGE == "int4":
        return nibbles >> 28
    else:
        return nibbles >> 28 & 0xF


@triton.jit
def decode(stored, STORAGE: tl.constexpr, NATIVE: tl.constexpr):
    """The values of a loaded tile of any storage that is not packed."""
    if STORAGE == "e4m3" or STORAGE == "e5m2":
        return decode_fp8(stored, STORAGE, NATIVE).to(tl.float32)
    elif STORAGE == "f16" or STORAGE == "bf16":
        return widen(stored)
    elif STORAGE == "bool":
        return stored != 0
    elif stored.dtype.is_int() and STORAGE != "int64":
        return stored.to(tl.int32)
    else:
        return stored


@triton.jit
def encode(values, STORAGE: tl.constexpr, DTYPE: tl.constexpr, NATIVE: tl.constexpr):
    """The tile to store through pointers to `DTYPE`, for any storage that is not packed."""
    if STORAGE == "e4m3" or STORAGE == "e5m2":
        return encode_fp8(values, STORAGE, NATIVE)
    else:
        return narrow(values, DTYPE)


@triton.jit
def round_to(values, STORAGE: tl.constexpr, NATIVE: tl.constexpr):
    return decode(encode(values, STORAGE, tl.float16 if STORAGE == "f16" else tl.bfloat16, NATIVE), STORAGE, NATIVE)
