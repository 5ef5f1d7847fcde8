"""Tiles to and from their stored types, with the same bits on every target. Gluon kernels call these too.

`STORAGE` is a name from `_ir.VALUE_TYPES`. FP8 and 4-bit elements are loaded and stored as uint8.
`NATIVE` means sm90 or later, whose FP8 casts can be trusted and for which some steps are written in PTX.
"""

import triton
import triton.language as tl

from fewbits import _formats

_INTEGERS = ("int4", "uint4", "int8", "uint8", "int16", "uint16", "int32", "int64")
STORAGES = ("f64", "f32", "f16", "bf16", "e4m3", "e5m2", "e2m1", "nf4", *_INTEGERS, "bool")  # those that have a codec
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
NAN_CODE = tl.constexpr(_formats.NAN_CODE)
NF4, NF4_BOUNDS = tl.constexpr(_formats.ELEMENTS["nf4"].table), tl.constexpr(_formats.NF4_BOUNDS)
INFINITY_BITS = tl.constexpr(0x7F800000)
NAN_BITS = tl.constexpr(0x7FC00000)
MAGNITUDE = tl.constexpr(0x7FFFFFFF)
WIDEN_BF16 = tl.constexpr("{ .reg .b32 w; mov.b32 w, $2; shl.b32 $0, w, 16; and.b32 $1, w, 0xFFFF0000; }")

# The bytes of four pairs. A code is the sum of three ramps, from 0 to 2, 2 to 4 and 4 to 6, each rounded as it
# joins a number whose last bit is worth one code. Saturation clamps them, and turns NaN into 0. All that runs on the
# floating-point units, which have twice the rate of the others. `prmt` then gathers the codes and the signs.
_RAMPS = """
    abs.f32 m, ${0}; mul.rn.sat.f32 r, m, 0.5; fma.rn.f32 t{1}, r, {2}.0, {5};
    fma.rn.sat.f32 r, m, 0.5, -1.0; fma.rn.f32 t{1}, r, {3}.0, t{1};
    fma.rn.sat.f32 r, m, 0.5, -2.0; fma.rn.f32 t{1}, r, {4}.0, t{1};"""
_PAIRS = "".join(
    _RAMPS.format(5 + i, i, 64, 32, 16, "134217728.0")
    + f" sub.rn.f32 t{i}, t{i}, 125829120.0;"  # from 2^27 to 2^23
    + _RAMPS.format(1 + i, i, 4, 2, 1, f"t{i}")
    for i in range(4)
)
E2M1_PAIRS = tl.constexpr(f"""{{ .reg .f32 m, r; .reg .b32 t<4>, a, b, s; {_PAIRS}
    prmt.b32 a, t0, t1, 0x40; prmt.b32 b, t2, t3, 0x40; prmt.b32 t0, a, b, 0x5410;
    prmt.b32 a, $1, $2, 0xFB; prmt.b32 b, $3, $4, 0xFB; prmt.b32 s, a, b, 0x5410;
    lop3.b32 t0, t0, s, 0x08080808, 0xF8;
    prmt.b32 a, $5, $6, 0xFB; prmt.b32 b, $7, $8, 0xFB; prmt.b32 s, a, b, 0x5410;
    lop3.b32 $0, t0, s, 0x80808080, 0xF8; }}""")


@triton.constexpr_function
def has_codec(storage: str) -> bool:
    return storage in STORAGES


def check_storage(storage: str) -> None:
    """Every plan calls this for each tensor that its kernel converts."""
    if storage not in STORAGES:
        raise NotImplementedError(f"the GPU kernels have no codec for {storage}; they have {', '.join(STORAGES)}")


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
def to_fp8(values, STORAGE: tl.constexpr, NATIVE: tl.constexpr):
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
        # Adding a number whose last bit is worth the smallest code makes the adder do the rounding.
        subnormal = bits_of(from_bits(bits) + 2.0 ** (DROPPED + REBIAS - 126)) & 0xFF
        codes = tl.where(bits < (REBIAS + 1) << 23, subnormal, normal) | bits_of(values) >> 24 & 0x80
        return tl.where(magnitude > INFINITY_BITS, NAN_CODE, codes).to(tl.uint8)


@triton.jit
def from_fp8(codes, STORAGE: tl.constexpr, NATIVE: tl.constexpr):
    """Codes to float32."""
    if STORAGE == "e5m2":
        return (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    elif NATIVE:
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:  # the sign, and the code where a float32's bits are
        values = from_bits(codes.to(tl.int8, bitcast=True).to(tl.int32) << 20 & -0x78100000) * 2.0**120
        return tl.where(tl.abs(values) > 448.0, float("nan"), values)


@triton.jit
def to_e2m1(values):
    """float32 to codes in the low nibble of an int32, rounded to nearest even and saturated. NaN becomes 0.

    The code as a function of the magnitude is the least of three lines and 7. Adding 2^23 rounds each line, once.
    """
    m = tl.abs(values)
    lines = tl.minimum(bits_of(tl.fma(m, 2.0, 8388608.0)), bits_of(m + 8388610.0))
    lines = tl.minimum(lines, tl.minimum(bits_of(tl.fma(m, 0.5, 8388612.0)), 0x4B000007))
    return tl.where(values != values, 0, lines | bits_of(values) >> 28 & 8)


@triton.constexpr_function
def padding(storage: str) -> int:
    """The value whose 4-bit code is 0, as the unused half of a row's last byte is."""
    return -1 if storage == "nf4" else 0


@triton.constexpr_function
def nth(table: tuple[float, ...], place: int) -> float:
    return table[place]


@triton.jit
def to_nf4(values):
    """float32 to codes. A NaN is neither above zero's bounds nor below them."""
    codes = 7 + (values > nth(NF4_BOUNDS, 7)).to(tl.int32)
    for i in tl.static_range(7):
        codes = tl.where(values <= nth(NF4_BOUNDS, 6 - i), 6 - i, codes)
        codes = tl.where(values > nth(NF4_BOUNDS, 8 + i), 9 + i, codes)
    return codes


@triton.jit
def from_nf4(nibbles, FIRST: tl.constexpr, COUNT: tl.constexpr):
    """Each bit of the code, which is at the top of an int32, halves the `COUNT` values that it may stand for."""
    if COUNT == 2:
        return tl.where(nibbles & 1 << 28 != 0, nth(NF4, FIRST + 1), nth(NF4, FIRST))
    else:
        is_upper = nibbles < 0 if COUNT == 16 else nibbles & COUNT << 27 != 0
        return tl.where(
            is_upper, from_nf4(nibbles, FIRST + COUNT // 2, COUNT // 2), from_nf4(nibbles, FIRST, COUNT // 2)
        )


@triton.jit
def pack_pairs(even, odd, STORAGE: tl.constexpr, NATIVE: tl.constexpr):
    """The bytes of 4-bit data. With `NATIVE` a NaN must be positive, as every one that NVIDIA's arithmetic gives is."""
    if STORAGE == "nf4":
        return (to_nf4(even) | to_nf4(odd) << 4).to(tl.uint8)
    elif STORAGE != "e2m1":
        tl.static_assert(STORAGE == "int4" or STORAGE == "uint4", "no codec for this element")
        return (even & 0xF | odd << 4).to(tl.uint8)
    elif NATIVE:
        bits = (bits_of(even), bits_of(odd))
        return tl.inline_asm_elementwise(E2M1_PAIRS, "=r,r,r,r,r,r,r,r,r", bits, tl.uint8, True, 4)
    else:
        return (to_e2m1(even) & 0xF | to_e2m1(odd) << 4).to(tl.uint8)


@triton.jit
def from_nibble(nibbles, STORAGE: tl.constexpr):
    """The values of the 4-bit codes in the top bits of an int32."""
    if STORAGE == "e2m1":
        return from_bits(nibbles >> 6 & -0x7E400000) * 2.0**126  # the sign, and the code where a float32's bits are
    elif STORAGE == "nf4":
        return from_nf4(nibbles, 0, 16)
    elif STORAGE == "int4":
        return nibbles >> 28
    else:
        tl.static_assert(STORAGE == "uint4", "no codec for this element")
        return nibbles >> 28 & 0xF


@triton.jit
def unpack_pairs(stored, STORAGE: tl.constexpr):
    """The even and the odd values in bytes of 4-bit data, or in 32-bit words of 16-bit floats."""
    if STORAGE == "bf16":
        return from_bits(stored << 16), from_bits(stored & -0x10000)
    elif STORAGE == "f16":
        even, odd = stored.to(tl.int16), (stored >> 16).to(tl.int16)
        return widen(even.to(tl.float16, bitcast=True)), widen(odd.to(tl.float16, bitcast=True))
    else:
        return from_nibble(stored.to(tl.int32) << 28, STORAGE), from_nibble(stored.to(tl.int32) << 24, STORAGE)


@triton.jit
def from_storage(stored, STORAGE: tl.constexpr, NATIVE: tl.constexpr):
    """The values of a loaded tile of any storage that is not packed."""
    if STORAGE == "e4m3" or STORAGE == "e5m2":
        return from_fp8(stored, STORAGE, NATIVE)
    elif STORAGE == "bf16" and NATIVE:  # two instructions for a pair, where Triton takes three
        return tl.inline_asm_elementwise(WIDEN_BF16, "=r,=r,r", [stored], tl.float32, True, 2)
    elif STORAGE == "f16" or STORAGE == "bf16":
        return widen(stored)
    elif STORAGE == "bool":
        return stored != 0
    elif stored.dtype.is_int() and STORAGE != "int64":
        tl.static_assert(has_codec(STORAGE), "no codec for this element")
        return stored.to(tl.int32)
    else:
        return stored


@triton.jit
def scale_value(stored, STORAGE: tl.constexpr, NATIVE: tl.constexpr):
    """What loaded scales multiply by. Those stored as uint8 are e8m0."""
    if STORAGE == "uint8":
        return from_bits(tl.where(stored == 255, NAN_BITS, tl.maximum(stored.to(tl.int32) << 23, 1 << 22)))
    else:
        return from_storage(stored, STORAGE, NATIVE).to(tl.float32)


@triton.jit
def to_storage(values, STORAGE: tl.constexpr, DTYPE: tl.constexpr, NATIVE: tl.constexpr):
    """The tile to store through pointers to `DTYPE`, for any storage that is not packed."""
    if STORAGE == "e4m3" or STORAGE == "e5m2":
        return to_fp8(values, STORAGE, NATIVE)
    else:
        tl.static_assert(has_codec(STORAGE), "no codec for this element")
        return narrow(values, DTYPE)


@triton.jit
def round_to(values, STORAGE: tl.constexpr, NATIVE: tl.constexpr):
    if STORAGE == "e4m3":
        return from_storage(to_fp8(values, STORAGE, NATIVE), STORAGE, NATIVE)
    else:
        return widen(narrow(values, tl.float16 if STORAGE == "f16" else tl.bfloat16))


# FP8 and int8 as f16, which holds them exactly.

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
        return from_storage(stored, STORAGE, NATIVE).to(tl.float32).to(tl.float16)


@triton.jit
def byte_as_f16(pairs, ODD: tl.constexpr, STORAGE: tl.constexpr, NATIVE: tl.constexpr):
    """The even or the odd elements of a tile that was loaded as uint16."""
    tl.static_assert(STORAGE == "e5m2" or STORAGE == "e4m3" or STORAGE == "int8", "no codec for this element")
    if STORAGE == "e5m2":
        return (pairs & 0xFF00 if ODD else pairs << 8).to(tl.float16, bitcast=True)
    elif NATIVE and STORAGE == "int8":
        return tl.inline_asm_elementwise(ODD_INT8 if ODD else EVEN_INT8, "=r,r", [pairs], tl.float16, True, 2)
    elif NATIVE:
        return tl.inline_asm_elementwise(ODD_E4M3 if ODD else EVEN_E4M3, "=r,r", [pairs], tl.float16, True, 2)
    else:
        return as_f16((pairs >> 8 * ODD).to(tl.int8 if STORAGE == "int8" else tl.uint8), STORAGE, False)
