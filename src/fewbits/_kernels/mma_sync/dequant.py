"""4-bit weights as pairs of 16-bit floats, exactly, and the steps that Hopper's kernels share.

A word has eight elements, which become four pairs of neighbours. e2m1 takes four instructions fewer for pairs that lie
`apart`: elements 0 and 4, then 1 and 5 and so on, which one mask picks out together.
"""

from dataclasses import dataclass
from typing import Any

import torch

from fewbits._kernels.common.gemm.arguments import GemmArguments
from fewbits._kernels.common.gemm.scale_placement import scale_folds, scaled_along_k
from fewbits._kernels.common.tile_eval import TensorView
from fewbits._kernels.gluon import constexpr_function, gl, jit
from fewbits._kernels.mma_sync.ptx import in_register
from fewbits._kernels.problems import Gemm
from fewbits._kernels.runtime.launch import ConstexprStruct

LIFT = gl.constexpr(2.0**118)  # the most that bf16 can hold times an e4m3 scale
OR, XOR = gl.constexpr("lop3.b32 $0, $1, $2, $3, 0xEA;"), gl.constexpr("lop3.b32 $0, $1, $2, $3, 0x6A;")
# Two bytes of the first word, each below the first byte of the second.
LOW_BYTES, HIGH_BYTES = gl.constexpr("prmt.b32 $0, $1, $2, 0x4140;"), gl.constexpr("prmt.b32 $0, $1, $2, 0x4342;")
# Before sm90 there is no `mul` for bf16, so this adds -0.
_BF16_PRODUCT = gl.constexpr("{ .reg .b32 z; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z; }")
_LOW_HALVES, _HIGH_HALVES = gl.constexpr("prmt.b32 $0, $1, $2, 0x5410;"), gl.constexpr("prmt.b32 $0, $1, $2, 0x7632;")
_EACH_TWICE = gl.constexpr("{ .reg .b16 l, h; mov.b32 {l, h}, $2; mov.b32 $0, {l, l}; mov.b32 $1, {h, h}; }")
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
    dtype: Any
    scale_storage: str
    folds_scale: bool  # whether a scale multiplies the elements, and not the product
    lifts_scales: bool  # whether it also brings e2m1 most of the way up from bf16's subnormals
    promotes: bool
    weights: tuple[WeightParameters, ...]


def dequant_config(problem: Gemm, arguments: GemmArguments, dtype: torch.dtype) -> DequantConfig:
    """Takes the problem before it was factored."""
    w, shape = problem.w[0], (problem.shape[0], problem.shape[2], problem.k)
    assert w.format
    along_k, scale = scaled_along_k(problem, w), problem.access(w.scale)
    folds_scale = along_k and scale_folds(w.format, dtype)
    return DequantConfig(
        element=w.format.element,
        dtype=gl.bfloat16 if dtype == torch.bfloat16 else gl.float16,
        scale_storage=scale.storage,
        folds_scale=folds_scale,
        lifts_scales=folds_scale and scale.storage == "e4m3" and dtype == torch.bfloat16,
        promotes=along_k and not folds_scale,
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
def ternary(INSTRUCTION: gl.constexpr, a, b, c):
    return gl.inline_asm_elementwise(INSTRUCTION, "=r,r,r,r", [a, b, c], gl.uint32, True, 1)


@jit
def times_plus(a, b, c, DTYPE: gl.constexpr):
    return ternary("fma.rn.bf16x2 $0, $1, $2, $3;" if gl.bfloat16 == DTYPE else "fma.rn.f16x2 $0, $1, $2, $3;", a, b, c)


@jit
def times(a, b, DTYPE: gl.constexpr):
    return binary(_BF16_PRODUCT if gl.bfloat16 == DTYPE else "mul.rn.f16x2 $0, $1, $2;", a, b)


@jit
def masked(words, MASK: gl.constexpr, other, OPERATION: gl.constexpr):
    """`words & MASK`, combined with `other` in the same instruction, which the compiler does not do for constants."""
    return ternary(OPERATION, words, gl.cast(MASK, gl.uint32), other)


@jit
def f16_of_e2m1(word, NIBBLE: gl.constexpr):
    """The sign goes to the top, and the code to where the float's exponent meets its mantissa."""
    top = word << 12 - 4 * NIBBLE
    return times(masked(top >> 3, 0x0E000E00, top & 0x80008000, OR), twice(2.0**14, gl.float16), gl.float16)


@jit
def f16_of_e4m3(words):
    return gl.inline_asm_elementwise(_F16_OF_E4M3, "=r,=r,r", [words], (gl.uint32, gl.uint32), True, 1)


@jit
def every_other_byte(first, second, start):
    return ternary("prmt.b32 $0, $1, $2, $3;", first, second, start * 0x1111 + 0x6420)


@jit
def each_twice(word):
    """Two words with two copies of a half each. The assembler keeps them in one register."""
    return gl.inline_asm_elementwise(_EACH_TWICE, "=r,=r,r", [word], (gl.uint32, gl.uint32), True, 1)


@jit
def bf16_of_f16(words):
    return gl.inline_asm_elementwise(_BF16_OF_F16, "=r,r", [words], gl.uint32, True, 1)


@jit
def from_e4m3(word, D: gl.constexpr):
    """Its two pairs, from sm89 on."""
    low, high = f16_of_e4m3(word)
    return (bf16_of_f16(low), bf16_of_f16(high)) if D.dtype == gl.bfloat16 else (low, high)


# Integers. A 16-bit float whose high byte is 0 is its low byte times the least subnormal. So one fma turns two codes
# into their elements less the zero point, though only in a `unit` below 1, by which the finished sum is divided.


@constexpr_function
def unit(D: Any) -> float:
    """What 1 is in the elements that the matrix instruction gets, if their scales do not lift them."""
    return 1.0 if D.element == "e2m1" else 2.0**-6 if D.dtype == gl.bfloat16 else 2.0**-9


@constexpr_function
def _from_bytes(byte: int) -> str:
    """That byte of each of two words, each below copies of the first one's sign, which is 0."""
    return f"prmt.b32 $0, $1, $2, 0x8{4 + byte}8{byte};"


@jit
def offset_of(zero_point, D: gl.constexpr):
    """The pair that takes a zero point off. The codes of int4 are raised by 8 first."""
    return twice((gl.cast(zero_point, gl.float32) + (8 if D.element == "int4" else 0)) * -unit(D), D.dtype)


@jit
def from_integers(word, offset, D: gl.constexpr):
    """The multipliers are the largest power of two for a low nibble, and a sixteenth of it for a high one."""
    gl.static_assert(D.element == "int4" or D.element == "uint4", "mma.sync cannot dequantize this element")
    SIGNS: gl.constexpr = 0x08080808 if D.element == "int4" else 0
    low = masked(word, 0x0F0F0F0F, gl.cast(SIGNS, gl.uint32), XOR)
    high = masked(word, 0xF0F0F0F0, gl.cast(SIGNS << 4, gl.uint32), XOR)
    multipliers, pairs = in_register(0x7D007F00 if D.dtype == gl.bfloat16 else 0x68007800), ()
    for i in gl.static_range(4):
        pairs += (times_plus(binary(_from_bytes(i), low, high), multipliers, offset, D.dtype),)
    return pairs


# A word at a time, with parameters that were converted beforehand.

SELECT = gl.constexpr("lop3.b32 $0, $1, $2, 0x88008800, 0xD8;")  # the second word where the mask is set
LARGER = gl.constexpr("max.bf16x2 $0, $1, $2;")
_DIFFERENCE = gl.constexpr("lop3.b32 $0, $1, $2, $3, 0x28;")  # of the first two words, where the third is set


@jit
def lifted(pair):
    """Brings e2m1 up from bf16's subnormals, or makes a scale below 4 do so."""
    return times(pair, twice(2.0**126, gl.bfloat16), gl.bfloat16)


@jit
def bf16_of_e2m1(word, NIBBLE: gl.constexpr, D: gl.constexpr):
    """As for f16, but two neighbours' signs move away from their codes at once."""
    codes, signs = (word << 2, word << 8) if NIBBLE < 2 else (word >> 6, word)
    bits = binary(SELECT, codes, signs) << (4 - NIBBLE % 2 * 4) & 0x81C081C0
    return bits if D.lifts_scales else lifted(bits)


@jit
def apart(words):
    """Eight 16-bit elements of x, in the order of the pairs that are not neighbours."""
    pairs = ()
    for i in gl.static_range(2):
        pairs += (binary(_LOW_HALVES, words[i], words[i + 2]), binary(_HIGH_HALVES, words[i], words[i + 2]))
    return pairs


@jit
def dequantize_word(word, scale, offset, NEIGHBOURS: gl.constexpr, D: gl.constexpr):
    """Its four pairs. `scale` is two copies of a scale that is folded, and `offset` is from `offset_of`."""
    if D.element != "e2m1":
        gl.static_assert(NEIGHBOURS)
        return from_integers(word, offset, D)
    else:
        if NEIGHBOURS:  # elements 1 and 3 change places with 4 and 6
            changes = ternary(_DIFFERENCE, word, word >> 12, gl.cast(0xF0F0, gl.uint32))
            word ^= changes * 0x1001
        pairs = ()
        for i in gl.static_range(4):
            pair = bf16_of_e2m1(word, i, D) if D.dtype == gl.bfloat16 else f16_of_e2m1(word, i)
            pairs += (times(pair, scale, D.dtype) if D.folds_scale else pair,)
        return (pairs[0], pairs[2], pairs[1], pairs[3]) if NEIGHBOURS else pairs


@jit
def in_units_of_one(sums, D: gl.constexpr):
    """Finished sums of the products of those pairs."""
    FACTOR: gl.constexpr = 2.0**126 / LIFT if D.lifts_scales else 1 / unit(D)
    return sums if FACTOR == 1 else sums * FACTOR


@jit
def e8m0_scales(codes):
    """A code is bf16's exponent, but for 0, which is a subnormal, and 255, which the product with 0 turns to NaN."""
    scales = binary(LARGER, codes << 7, gl.cast(0x400040, gl.uint32))
    return times_plus(scales, gl.cast(0, gl.uint32), scales, gl.bfloat16)


@jit
def f16_of_e4m3_codes(codes):
    """Without sm89's conversion. The code of NaN comes out as 480, the only one that overflows when times 140."""
    bits = masked(codes << 7, 0x3F803F80, codes << 8 & 0x80008000, OR)
    halves = times(bits, twice(256.0, gl.float16), gl.float16)
    return times_plus(times(halves, twice(140.0, gl.float16), gl.float16), gl.cast(0, gl.uint32), halves, gl.float16)


@jit
def e4m3_scales(halves, D: gl.constexpr):
    return times(bf16_of_f16(halves), twice(LIFT, D.dtype), D.dtype) if D.lifts_scales else halves


@jit
def folded_pair(codes, D: gl.constexpr):
    """The scales of the codes in the first and the third byte of a word whose others are 0."""
    gl.static_assert(D.scale_storage == "uint8" or D.scale_storage == "e4m3")
    return e8m0_scales(codes) if D.scale_storage == "uint8" else e4m3_scales(f16_of_e4m3_codes(codes), D)


@jit
def folded_scales(word, CONVERTS_E4M3: gl.constexpr, D: gl.constexpr):
    """A word of four codes as two words of two scales."""
    if D.scale_storage == "e4m3" and CONVERTS_E4M3:
        low, high = f16_of_e4m3(word)
        return e4m3_scales(low, D), e4m3_scales(high, D)
    else:
        none = gl.cast(0, gl.uint32)
        return folded_pair(binary(LOW_BYTES, word, none), D), folded_pair(binary(HIGH_BYTES, word, none), D)
