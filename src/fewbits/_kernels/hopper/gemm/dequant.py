"""Dequantizing in registers: 32-bit words of narrow elements as words of two 16-bit floats, exactly.

A word of 8-bit elements gives its first two and then its last two. One of 4-bit elements gives elements 0 and 4, then
1 and 5 and so on, which one mask picks out together. `operands.DEQUANTIZED_ELEMENTS` lists the elements.
"""

from fewbits._kernels.common.codecs import scale_value
from fewbits._kernels.gluon import gl, jit
from fewbits._kernels.mma_sync.dequant import (
    HIGH_BYTES,
    LIFT,
    LOW_BYTES,
    OR,
    XOR,
    DequantConfig,
    bf16_of_f16,
    binary,
    dequant_config,
    f16_of_e4m3,
    from_e2m1,
    masked,
    times,
    twice,
)

__all__ = ["LIFT", "DequantConfig", "dequant_config", "dequantize_words", "from_bytes", "halves_of", "minus"]


@jit
def minus(a, b, DTYPE: gl.constexpr):
    return binary("sub.rn.bf16x2 $0, $1, $2;" if gl.bfloat16 == DTYPE else "sub.rn.f16x2 $0, $1, $2;", a, b)


@jit
def from_nibbles(words, zero, D: gl.constexpr):
    """int4, uint4 and e2m1. An integer is put in the low bits of a float whose last bit is worth 1."""
    BASE: gl.constexpr = (128.0 if D.dtype == gl.bfloat16 else 1024.0) + (8 if D.element == "int4" else 0)
    pairs = ()
    for i in gl.static_range(4):
        if D.element == "e2m1":
            pair = from_e2m1(words, i, D)
        else:
            gl.static_assert(D.element == "int4" or D.element == "uint4", "Hopper cannot dequantize this element")
            shifted = masked(words >> 4 * i, 0xF000F, twice(BASE, D.dtype), XOR)
            pair = minus(shifted, twice(zero + BASE, D.dtype), D.dtype)
        pairs += (pair,)
    return pairs


@jit
def bf16_of_int8(spread):
    """128 plus the low seven bits, less 128, or 256 if the top bit is set."""
    base = twice(128.0, gl.bfloat16)
    return minus(masked(spread, 0x7F007F, base, OR), masked(spread, 0x800080, base, OR), gl.bfloat16)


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
def halves_of(words):
    return gl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (gl.uint16, gl.uint16), True, 1)


@jit
def dequantize_words(words, scale, zero, STORAGE: gl.constexpr, D: gl.constexpr):
    """The floats of each word, along two or three new last axes. `scale` is as it is stored."""
    if D.bits == 4:
        pairs = from_nibbles(words, zero, D)
    elif D.element == "int8" and D.dtype == gl.bfloat16 and D.weights[0].zero_point is None:
        pairs = (bf16_of_int8(binary(LOW_BYTES, words, words)), bf16_of_int8(binary(HIGH_BYTES, words, words)))
    else:
        pairs = from_bytes(words, zero, D)
    if D.folds_scale:
        scale = twice(scale_value(scale, STORAGE, True) * (LIFT if D.lifts_scales else 1.0), D.dtype)
    halves = ()
    for i in gl.static_range(len(pairs)):
        pair = times(pairs[i], scale, D.dtype) if D.folds_scale else pairs[i]
        halves += (halves_of(pair),)
    return gl.join(joined(halves, 0), joined(halves, 1)).to(D.dtype, bitcast=True)


@jit
def joined(halves, HALF: gl.constexpr):
    if len(halves) == 2:
        return gl.join(halves[0][HALF], halves[1][HALF])
    else:
        return gl.join(gl.join(halves[0][HALF], halves[2][HALF]), gl.join(halves[1][HALF], halves[3][HALF]))
