"""FP8 and int8 as f16, which holds them exactly. `NATIVE` is as in `codecs`."""

import triton
import triton.language as tl

from fewbits._kernels.common.codecs import decode

# An int8 is shifted by 128, put below the exponent of 1024, and shifted back.
_INT8 = "xor.b32 t, ${}, 0x80808080; prmt.b32 t, t, 0x64, {}; mov.b32 s, 0x64806480; sub.rn.f16x2 ${}, t, s;"
_E4M3 = "prmt.b32 t, $1, 0, 0x3120; mov.b32 {{l, h}}, t; cvt.rn.f16x2.e4m3x2 $0, {};"
_REGISTERS = "{{ .reg .b32 s, t; .reg .b16 l, h; {} }}"
FOUR_INT8 = tl.constexpr(_REGISTERS.format(_INT8.format(2, "0x4140", 0) + _INT8.format(2, "0x4342", 1)))
EVEN_INT8, ODD_INT8 = (tl.constexpr(_REGISTERS.format(_INT8.format(1, each, 0))) for each in ("0x4240", "0x4341"))
EVEN_E4M3, ODD_E4M3 = (tl.constexpr(_REGISTERS.format(_E4M3.format(half))) for half in "lh")


@triton.jit
def as_f16(stored, STORAGE: tl.constexpr, NATIVE: tl.constexpr):
    if NATIVE and STORAGE == "int8":  # a conversion from integers has an eighth of the rate
        return tl.inline_asm_elementwise(FOUR_INT8, "=&r,=r,r", [stored], tl.float16, True, 4)
    elif STORAGE == "e4m3" and not NATIVE:  # the sign, and the code where an f16's bits are
        values = (stored.to(tl.int8, bitcast=True).to(tl.int16) << 7 & -0x4080).to(tl.float16, bitcast=True) * 256.0
        return tl.where(tl.abs(values) > 448.0, float("nan"), values)
    else:
        return decode(stored, STORAGE, NATIVE).to(tl.float32).to(tl.float16)


@triton.jit
def byte_as_f16(pairs, ODD: tl.constexpr, STORAGE: tl.constexpr, NATIVE: tl.constexpr):
    """The even or the odd elements of a tile that was loaded as uint16."""
    if STORAGE == "e5m2":
        return (pairs & 0xFF00 if ODD else pairs << 8).to(tl.float16, bitcast=True)
    elif NATIVE and STORAGE == "int8":
        return tl.inline_asm_elementwise(ODD_INT8 if ODD else EVEN_INT8, "=r,r", [pairs], tl.float16, True, 2)
    elif NATIVE:
        return tl.inline_asm_elementwise(ODD_E4M3 if ODD else EVEN_E4M3, "=r,r", [pairs], tl.float16, True, 2)
    else:
        return as_f16((pairs >> 8 * ODD).to(tl.int8 if STORAGE == "int8" else tl.uint8), STORAGE, False)
