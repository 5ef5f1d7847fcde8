"""Words of narrow elements as words of two 16-bit floats, exactly.

A word of 8-bit elements gives its first two and then its last two. One of 4-bit elements gives elements 0 and 4, then
1 and 5 and so on, which one mask picks out together.
"""

from fewbits._kernels.common.codecs import decode_scale
from fewbits._kernels.gluon import gl, jit

LIFT = gl.constexpr(2.0**118)  # the most that bf16 can hold times an e4m3 scale
OR, XOR = gl.constexpr("lop3.b32 $0, $1, $2, $3, 0xEA;"), gl.constexpr("lop3.b32 $0, $1, $2, $3, 0x6A;")
# Two bytes of the first word, each below the first byte of the second.
LOW_BYTES, HIGH_BYTES = gl.constexpr("prmt.b32 $0, $1, $2, 0x4140;"), gl.constexpr("prmt.b32 $0, $1, $2, 0x4342;")
_BF16_OF_F16 = gl.constexpr("""{ .reg .b16 l, h; .reg .b32 a, b;
    mov.b32 {l, h}, $1; cvt.f32.f16 a, l; cvt.f32.f16 b, h; prmt.b32 $0, a, b, 0x7632; }""")
_F16_OF_E4M3 = gl.constexpr(
    "{ .reg .b16 l, h; mov.b32 {l, h}, $2; cvt.rn.f16x2.e4m3x2 $0, l; cvt.rn.f16x2.e4m3x2 $1, h; }"
)


@jit
def twice(values, DTYPE: gl.constexpr):
    """Words that hold a value in both halves."""
    return gl.cast(values, gl.float32).to(DTYPE).to(gl.uint16, bitcast=True).to(gl.uint32) * 0x10001


@jit
def binary(INSTRUCTION: gl.constexpr, a, b):
    return gl.inline_asm_elementwise(INSTRUCTION, "=r,r,r", [a, b], gl.uint32, True, 1)


@jit
def times(a, b, DTYPE: gl.constexpr):
    return binary("mul.rn.bf16x2 $0, $1, $2;" if gl.bfloat16 == DTYPE else "mul.rn.f16x2 $0, $1, $2;", a, b)


@jit
def minus(a, b, DTYPE: gl.constexpr):
    return binary("sub.rn.bf16x2 $0, $1, $2;" if gl.bfloat16 == DTYPE else "sub.rn.f16x2 $0, $1, $2;", a, b)


@jit
def masked(words, MASK: gl.constexpr, other, OPERATION: gl.constexpr):
    """`words & MASK`, combined with `other` in the same instruction, which the compiler does not do for constants."""
    mask = gl.cast(MASK, gl.uint32)
    return gl.inline_asm_elementwise(OPERATION, "=r,r,r,r", [words, mask, other], gl.uint32, True, 1)


@jit
def from_e2m1(words, NIBBLE: gl.constexpr, D: gl.constexpr):
    """The sign goes to the top, and the code to where the float's exponent meets its mantissa."""
    if D.dtype == gl.bfloat16:  # one product makes both copies
        SHIFT: gl.constexpr = NIBBLE % 2 * 4
        bits = (words >> NIBBLE // 2 * 8 & 0xF000F << SHIFT) * (0x1040 >> SHIFT) & 0x81C081C0
        return bits if D.lifts_scales else times(bits, twice(2.0**126, D.dtype), D.dtype)
    else:
        top = words << 12 - 4 * NIBBLE
        return times(masked(top >> 3, 0x0E000E00, top & 0x80008000, OR), twice(2.0**14, D.dtype), D.dtype)


@jit
def from_nibbles(words, zero, D: gl.constexpr):
    """An integer joins a number whose last place is 1."""
    BASE: gl.constexpr = (128.0 if D.dtype == gl.bfloat16 else 1024.0) + (8 if D.element == "int4" else 0)
    pairs = ()
    for i in gl.static_range(4):
        if D.element == "e2m1":
            pair = from_e2m1(words, i, D)
        else:
            pair = minus(
                masked(words >> 4 * i, 0xF000F, twice(BASE, D.dtype), XOR), twice(zero + BASE, D.dtype), D.dtype
            )
        pairs += (pair,)
    return pairs


@jit
def bf16_of_int8(spread):
    """128 plus the low seven bits, less 128, or 256 if the top bit is set."""
    base = twice(128.0, gl.bfloat16)
    return minus(masked(spread, 0x7F007F, base, OR), masked(spread, 0x800080, base, OR), gl.bfloat16)


@jit
def f16_of_e4m3(words):
    return gl.inline_asm_elementwise(_F16_OF_E4M3, "=r,=r,r", [words], (gl.uint32, gl.uint32), True, 1)


@jit
def bf16_of_f16(words):
    return gl.inline_asm_elementwise(_BF16_OF_F16, "=r,r", [words], gl.uint32, True, 1)


@jit
def from_bytes(words, zero, D: gl.constexpr):
    """Through f16, which keeps NaN and holds every difference of two bytes."""
    if D.element == "e4m3":
        low, high = f16_of_e4m3(words)
    elif D.element == "e5m2":
        none = gl.cast(0, gl.uint32)
        low, high = (
            binary("prmt.b32 $0, $1, $2, 0x1404;", words, none),
            binary("prmt.b32 $0, $1, $2, 0x3424;", words, none),
        )
    else:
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
def decode_words(words, scale, zero, STORAGE: gl.constexpr, D: gl.constexpr):
    """The floats of each word, along two or three new last axes. `scale` is as it is stored."""
    if D.bits == 4:
        pairs = from_nibbles(words, zero, D)
    elif D.element == "int8" and D.dtype == gl.bfloat16 and D.weights[0].zero_point is None:
        pairs = (bf16_of_int8(binary(LOW_BYTES, words, words)), bf16_of_int8(binary(HIGH_BYTES, words, words)))
    else:
        pairs = from_bytes(words, zero, D)
    if D.joins:
        scale = twice(decode_scale(scale, STORAGE, True) * (LIFT if D.lifts_scales else 1.0), D.dtype)
    halves = ()
    for i in gl.static_range(len(pairs)):
        pair = times(pairs[i], scale, D.dtype) if D.joins else pairs[i]
        halves += (halves_of(pair),)
    return gl.join(joined(halves, 0), joined(halves, 1)).to(D.dtype, bitcast=True)


@jit
def joined(halves, HALF: gl.constexpr):
    if len(halves) == 2:
        return gl.join(halves[0][HALF], halves[1][HALF])
    else:
        return gl.join(gl.join(halves[0][HALF], halves[2][HALF]), gl.join(halves[1][HALF], halves[3][HALF]))
