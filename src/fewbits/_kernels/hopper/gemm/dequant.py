"""Dequantizing in registers: 32-bit words of narrow elements as words of two 16-bit floats, exactly.

A word of 8-bit elements gives its first two and then its last two. One of 4-bit elements gives elements 0 and 4, then
1 and 5 and so on, which one mask picks out together. `operands.DEQUANTIZED_ELEMENTS` lists the elements.
"""

from dataclasses import dataclass
from typing import Any

import torch

from fewbits._kernels.common.codecs import scale_value
from fewbits._kernels.common.gemm.arguments import GemmArguments
from fewbits._kernels.common.gemm.scale_placement import scale_folds, scaled_along_k
from fewbits._kernels.common.tile_eval import TensorView
from fewbits._kernels.gluon import gl, jit
from fewbits._kernels.hopper.gemm.operands import element_bits
from fewbits._kernels.problems import Gemm
from fewbits._kernels.runtime.launch import ConstexprStruct

LIFT = gl.constexpr(2.0**118)  # the most that bf16 can hold times an e4m3 scale
OR, XOR = gl.constexpr("lop3.b32 $0, $1, $2, $3, 0xEA;"), gl.constexpr("lop3.b32 $0, $1, $2, $3, 0x6A;")
# Two bytes of the first word, each below the first byte of the second.
LOW_BYTES, HIGH_BYTES = gl.constexpr("prmt.b32 $0, $1, $2, 0x4140;"), gl.constexpr("prmt.b32 $0, $1, $2, 0x4342;")
_BF16_OF_F16 = gl.constexpr("""{ .reg .b16 l, h; .reg .b32 a, b;
    mov.b32 {l, h}, $1; cvt.f32.f16 a, l; cvt.f32.f16 b, h; prmt.b32 $0, a, b, 0x7632; }""")
_F16_OF_E4M3 = gl.constexpr(
    "{ .reg .b16 l, h; mov.b32 {l, h}, $2; cvt.rn.f16x2.e4m3x2 $0, l; cvt.rn.f16x2.e4m3x2 $1, h; }"
)


@dataclass(frozen=True)
class WeightParameters(ConstexprStruct):
    """Those of one weight that are needed along K."""

    scale: TensorView | None
    zero_point: TensorView | None


@dataclass(frozen=True)
class DequantConfig(ConstexprStruct):
    """How weights become 16-bit floats in registers."""

    element: str
    bits: int
    dtype: Any
    scale_storage: str
    folds_scale: bool  # whether a scale multiplies the elements, and not the product
    lifts_scales: bool  # whether it also brings e2m1 most of the way up from bf16's subnormals
    promotes: bool
    pieces: int  # of a span, each of which lies in one block
    weights: tuple[WeightParameters, ...]


def dequant_config(problem: Gemm, arguments: GemmArguments, dtype: torch.dtype) -> DequantConfig:
    """Takes the problem before it was factored."""
    w, shape = problem.w[0], (problem.shape[0], problem.shape[2], problem.k)
    assert w.format
    along_k, scale = scaled_along_k(problem, w), problem.access(w.scale)
    folds_scale = along_k and scale_folds(w.format, dtype)
    return DequantConfig(
        element=w.format.element,
        bits=element_bits(problem, w),
        dtype=gl.bfloat16 if dtype == torch.bfloat16 else gl.float16,
        scale_storage=scale.storage,
        folds_scale=folds_scale,
        lifts_scales=folds_scale and scale.storage == "e4m3" and dtype == torch.bfloat16,
        promotes=along_k and not folds_scale,
        pieces=8 if folds_scale and scale.blocks[2] % 32 else 4,
        weights=tuple(
            WeightParameters(
                arguments.view(each.scale, shape) if along_k else None,
                None if each.zero_point is None else arguments.view(each.zero_point, shape),
            )
            for each in problem.w
        ),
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


# The GEMV dequantizes one word at a time, with scales that its team converted beforehand.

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
def dequantize_word(word, scale, zero, D: gl.constexpr):
    """Its four pairs. `scale` is two copies of one of `folded_scales`."""
    if D.element == "e2m1" and D.dtype == gl.bfloat16:
        pairs = ()
        for i in gl.static_range(4):
            pairs += (bf16_of_e2m1(word, i, D),)
    else:
        pairs = from_nibbles(word, zero, D)
    if D.folds_scale:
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
def folded_scales(word, D: gl.constexpr):
    """A word of four codes as two words of two scales."""
    if D.scale_storage == "uint8":
        return e8m0_scales(word)
    else:
        gl.static_assert(D.scale_storage == "e4m3")
        low, high = f16_of_e4m3(word)
        return e4m3_scales(low, D), e4m3_scales(high, D)
