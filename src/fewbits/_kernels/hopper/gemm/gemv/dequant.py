"""The decoders of `hopper/decoders.py`, for one word at a time and for scales that were decoded beforehand."""

from fewbits._kernels.gluon import gl, jit
from fewbits._kernels.hopper.gemm.dequant import (
    HIGH_BYTES,
    LIFT,
    LOW_BYTES,
    bf16_of_f16,
    binary,
    f16_of_e4m3,
    from_nibbles,
    times,
    twice,
)

SELECT = gl.constexpr("lop3.b32 $0, $1, $2, 0x88008800, 0xD8;")  # the second word where the mask is set
LARGER, PLUS_PRODUCT = gl.constexpr("max.u16x2 $0, $1, $2;"), gl.constexpr("fma.rn.bf16x2 $0, $1, $2, $1;")


@jit
def lifted(pair):
    """Brings e2m1 up from bf16's subnormals, or makes a scale below 4 do so."""
    return times(pair, twice(2.0**126, gl.bfloat16), gl.bfloat16)


@jit
def bf16_of_e2m1(word, NIBBLE: gl.constexpr, D: gl.constexpr):
    """The same bits as `from_e2m1` in fewer instructions: two neighbours' signs move away from their codes at once."""
    codes, signs = (word << 2, word << 8) if NIBBLE < 2 else (word >> 6, word)
    both = gl.inline_asm_elementwise(SELECT, "=r,r,r", [codes, signs], gl.uint32, True, 1)
    bits = both << (4 - NIBBLE % 2 * 4) & 0x81C081C0
    return bits if D.lifts_scales else lifted(bits)


@jit
def decode_word(word, scale, zero, D: gl.constexpr):
    """Its four pairs. `scale` is two copies of one of `joining_scales`."""
    if D.element == "e2m1" and D.dtype == gl.bfloat16:
        pairs = ()
        for i in gl.static_range(4):
            pairs += (bf16_of_e2m1(word, i, D),)
    else:
        pairs = from_nibbles(word, zero, D)
    if D.joins:
        for _ in gl.static_range(4):
            pairs = pairs[1:] + (times(pairs[0], scale, D.dtype),)  # noqa: RUF005
    return pairs


@jit
def e8m0_scales(word):
    """A code is bf16's exponent, but for 0, which is a subnormal, and 255, which the product with 0 turns to NaN."""
    none, least = gl.cast(0, gl.uint32), gl.cast(0x400040, gl.uint32)
    low = binary(LARGER, binary(LOW_BYTES, word, none) << 7, least)
    high = binary(LARGER, binary(HIGH_BYTES, word, none) << 7, least)
    return binary(PLUS_PRODUCT, low, none), binary(PLUS_PRODUCT, high, none)


@jit
def e4m3_scales(halves, D: gl.constexpr):
    return times(bf16_of_f16(halves), twice(LIFT, D.dtype), D.dtype) if D.lifts_scales else halves


@jit
def joining_scales(word, D: gl.constexpr):
    """A word of four codes as two words of two scales."""
    if D.scale_storage == "uint8":
        return e8m0_scales(word)
    else:
        low, high = f16_of_e4m3(word)
        return e4m3_scales(low, D), e4m3_scales(high, D)
