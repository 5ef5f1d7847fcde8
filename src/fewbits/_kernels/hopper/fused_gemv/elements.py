"""Words of w as mma's operands, exactly. A word of 4-bit elements gives elements 0 and 4, then 1 and 5 and so on."""

from fewbits._kernels.gluon import gl, jit
from fewbits._kernels.mma_sync.dequant import (
    HIGH_BYTES,
    LOW_BYTES,
    XOR,
    bf16_of_f16,
    binary,
    f16_of_e4m3,
    masked,
    twice,
)

E2M1_GAIN = gl.constexpr(2.0**14)  # by which `f16_of_e2m1` falls short
_WITH_SIGNS = gl.constexpr("lop3.b32 $0, $1, $2, 0x80808080, 0xD8;")  # the second word where the mask is set


@jit
def minus(a, b, DTYPE: gl.constexpr):
    return binary("sub.rn.bf16x2 $0, $1, $2;" if gl.bfloat16 == DTYPE else "sub.rn.f16x2 $0, $1, $2;", a, b)


@jit
def from_bytes(words, zero, D: gl.constexpr):
    """Through f16, which keeps NaN and holds every difference of two bytes."""
    if D.element == "e4m3":
        low, high = f16_of_e4m3(words)
    elif D.element == "e5m2":
        none = gl.cast(0, gl.uint32)
        low = binary("prmt.b32 $0, $1, $2, 0x1404;", words, none)
        high = binary("prmt.b32 $0, $1, $2, 0x3424;", words, none)
    else:
        gl.static_assert(D.element == "int8" or D.element == "uint8", "Hopper cannot dequantize this element")
        SIGNED: gl.constexpr = D.element == "int8"
        codes, exponent = words ^ 0x80808080 if SIGNED else words, gl.cast(0x64, gl.uint32)
        base = twice(zero + (1152.0 if SIGNED else 1024.0), gl.float16)
        low = minus(binary(LOW_BYTES, codes, exponent), base, gl.float16)
        high = minus(binary(HIGH_BYTES, codes, exponent), base, gl.float16)
    if D.dtype == gl.bfloat16:
        low, high = bf16_of_f16(low), bf16_of_f16(high)
    return low, high


@jit
def f16_of_int4(word, zero, SIGNED: gl.constexpr):
    """Each nibble stays where it is, below an exponent that makes its last bit 1. Any int8 may be the zero point."""
    low, high = twice(1536.0 + 8 * SIGNED, gl.float16), twice(64.0 + 8 * SIGNED, gl.float16)
    low_zero, high_zero = low, high
    if zero is not None:
        low_zero = low + zero.to(gl.uint32) * 0x10001
        high_zero = minus(low_zero, twice(1536.0 - 64.0, gl.float16), gl.float16)
    pairs = ()
    for i in gl.static_range(2):
        first, second = masked(word >> 8 * i, 0x000F000F, low, XOR), masked(word >> 8 * i, 0x00F000F0, high, XOR)
        pairs += (minus(first, low_zero, gl.float16), minus(second, high_zero, gl.float16))
    return pairs


@jit
def f16_of_e2m1(word):
    """In each byte the sign goes to the top, and the code to where the exponent meets the mantissa."""
    low = gl.inline_asm_elementwise(_WITH_SIGNS, "=r,r,r", [word << 1, word << 4], gl.uint32, True, 1)
    high = gl.inline_asm_elementwise(_WITH_SIGNS, "=r,r,r", [word >> 3, word], gl.uint32, True, 1)
    return low << 8 & 0x8E008E00, high << 8 & 0x8E008E00, low & 0x8E008E00, high & 0x8E008E00


@jit
def as_pairs(words, zeros, C: gl.constexpr):
    """`zeros` are those of the blocks of the four words, or none."""
    pairs = ()
    for i in gl.static_range(4):
        if C.bits == 16:
            pairs += (words[i],)
        elif C.bits == 8:
            pairs += from_bytes(words[i], 0, C.dequant)
        elif C.element == "e2m1":
            pairs += f16_of_e2m1(words[i])
        else:
            pairs += f16_of_int4(words[i], zeros[i * len(zeros) // 4] if len(zeros) > 0 else None, C.element == "int4")
    return pairs
