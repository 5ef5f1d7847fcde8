"""Tiles to and from their stored types, with the same bits on every target. Gluon kernels call these too."""

import triton
import triton.language as tl

from fewbits import _formats

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
MIN_SCALE = tl.constexpr(_formats.MIN_SCALE)
NAN_CODE = tl.constexpr(_formats.NAN_CODE)
INFINITY_BITS = tl.constexpr(0x7F800000)
NAN_BITS = tl.constexpr(0x7FC00000)


@triton.jit
def widen(values):
    """A tile of any plain floating type as float32."""
    if INTERPRETED and values.dtype == tl.bfloat16:
        return (values.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        return values.to(tl.float32)


@triton.jit
def narrow(values, DTYPE: tl.constexpr):
    """A float32 tile rounded to nearest even."""
    if INTERPRETED and tl.bfloat16 == DTYPE:  # the interpreter's own cast truncates
        bits = tl.where(values != values, NAN_BITS, values.to(tl.int32, bitcast=True))
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(DTYPE)


@triton.jit
def magnitude_bits(values):
    """The bits of |values|. As integers they order like the numbers, with NaN above infinity."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(amax_bits, ELEMENT: tl.constexpr):
    """The scale of a block from the largest of its `magnitude_bits`: NaN unless that is finite."""
    scale = tl.maximum(tl.div_rn(amax_bits.to(tl.float32, bitcast=True), ELEMENT.max), MIN_SCALE)
    return tl.where(amax_bits < INFINITY_BITS, scale.to(tl.int32, bitcast=True), NAN_BITS).to(tl.float32, bitcast=True)


@triton.jit
def encode(values, ELEMENT: tl.constexpr, NATIVE: tl.constexpr):
    """float32 to FP8 codes in uint8, rounded to nearest even and saturated."""
    if NATIVE:
        return values.to(tl.float8e4nv if ELEMENT.name == "e4m3" else tl.float8e5).to(tl.uint8, bitcast=True)
    else:
        DROPPED: tl.constexpr = 23 - ELEMENT.mantissa_bits
        REBIAS: tl.constexpr = 127 - ELEMENT.bias
        magnitude = magnitude_bits(values)
        bits = tl.minimum(magnitude, (ELEMENT.max_code << DROPPED) + (REBIAS << 23))
        normal = (bits - (REBIAS << 23) + (1 << DROPPED - 1) - 1 + (bits >> DROPPED & 1)) >> DROPPED
        # Adding a number whose last place is the smallest code makes the adder do the rounding.
        ALIGNER: tl.constexpr = 2.0 ** (DROPPED + 1 - ELEMENT.bias)
        aligned = (bits.to(tl.float32, bitcast=True) + ALIGNER).to(tl.int32, bitcast=True)
        codes = tl.where(bits < (REBIAS + 1) << 23, aligned & 0xFF, normal)
        codes |= values.to(tl.int32, bitcast=True) >> 24 & 0x80
        return tl.where(magnitude > INFINITY_BITS, NAN_CODE, codes).to(tl.uint8)


@triton.jit
def decode(codes, ELEMENT: tl.constexpr, NATIVE: tl.constexpr):
    """FP8 codes in uint8 to float16, which holds every one exactly."""
    if ELEMENT.name == "e5m2":
        return (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif NATIVE:
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7).to(tl.uint16, bitcast=True) & 0xBF80
        bits = tl.where(codes & 0x7F == NAN_CODE, 0x7E00, bits).to(tl.uint16)
        return bits.to(tl.float16, bitcast=True) * 256.0
