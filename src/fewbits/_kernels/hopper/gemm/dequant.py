"""Words of four 8-bit elements as two words of two 16-bit floats, exactly, and other steps on such pairs."""

from fewbits._kernels.gluon import gl, jit
from fewbits._kernels.mma_sync.dequant import (
    HIGH_BYTES,
    LOW_BYTES,
    bf16_of_f16,
    binary,
    f16_of_e4m3,
    twice,
)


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
def halves_of(words):
    return gl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (gl.uint16, gl.uint16), True, 1)
