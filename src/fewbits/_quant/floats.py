"""Floating elements under one level of scales. The store rounds and saturates them."""

import math
import struct

from fewbits._formats import ELEMENTS, MAX_FLOAT, MIN_SCALE, Format
from fewbits._ir import Node, apply, constant, where
from fewbits._quant.parts import Given, Parts, at_least, block_max, is_number, nan_unless, reciprocal, settled

_MANTISSA = 0x7FFFFF
_LEAST_POWER = 0x400000  # the bits of 2^-127, which is subnormal
_NAN_EXPONENT = 255


def quantized(x: Node, format: Format, given: Given) -> Parts:
    engine = format.arithmetic == "transformer_engine"
    if given.scale is not None:
        if format.scale != "f32":
            return _by_power(x, format, _given_exponent(given.scale, format))
        scale = settled(given.scale, "f32")
        return Parts(x * reciprocal(given, given.scale).to("f32") if engine else x / scale, scale)
    if engine:
        return _as_transformer_engine(x, format)
    element, amax = ELEMENTS[format.element], at_least(block_max(x), format.amax_floor)
    if format.scale != "f32":
        return _by_power(x, format, _computed_exponent(amax, format))
    scale = nan_unless(amax < math.inf, at_least(amax / element.max, format.min_scale or MIN_SCALE))
    # FP4's scales reach past 2^124, which is more than `div_by_scale` allows.
    return Parts(apply("div" if element.packed else "div_by_scale", x, scale), scale)


def dequantized(parts: Parts, format: Format) -> Node:
    return parts.data * block_factor(parts.scale, format)


def block_factor(scale: Node, format: Format) -> Node:
    """What a loaded scale stands for, in any format."""
    return _power(scale) if format.scale == "e8m0" else scale.to("f32")


def fp8_quotient(x: Node, scale: Node) -> Node:
    """What FP8 stores as it does `x / scale`, for any scale at all. Both are first brought within `div_by_scale`."""
    size = abs(scale)
    gain = where(size < 2.0**-60, 2.0**64, where(size > 2.0**60, constant(2.0**-64, "f32"), 1.0))
    is_zero, is_infinite = apply("eq", size, 0.0), apply("eq", size, math.inf)
    divisor = where(is_zero | is_infinite, 1.0, size * gain)
    gain = where(is_zero, math.inf, where(is_infinite, 0.0, gain))
    limit = divisor * 2.0**16
    return apply("div_by_scale", (x * where(scale.bitcast() < 0, -gain, gain)).clamp(-limit, limit), divisor)


def _as_transformer_engine(x: Node, format: Format) -> Parts:
    largest = ELEMENTS[format.element].max
    amax = at_least(block_max(where(is_number(x), x, 0.0)), format.amax_floor)
    if format.scale == "e8m0":
        return _by_power(x, format, _exponent_above(amax * (1 / largest)))
    factor = where((amax > 0.0) & (amax < math.inf), apply("min", largest / amax, MAX_FLOAT), 1.0)
    if format.scale == "pow2":
        factor = (factor.bitcast() & ~_MANTISSA).bitcast()
    return Parts(x * factor, 1.0 / factor)


def _by_power(x: Node, format: Format, exponent: Node) -> Parts:
    """Multiplying by a power's reciprocal is dividing by it. `exponent` is biased, as e8m0 holds it."""
    factor = nan_unless(exponent < _NAN_EXPONENT, _finite_power(254 - exponent))
    return Parts(x * factor, exponent if format.scale == "e8m0" else _power(exponent))


def _computed_exponent(amax: Node, format: Format) -> Node:
    """Subtracting the bits of two floats subtracts their exponents, and borrows if the first mantissa is less."""
    (largest,) = struct.unpack("i", struct.pack("f", ELEMENTS[format.element].max))
    subtrahend = largest - _MANTISSA if format.scale_rounding == "up" else largest & ~_MANTISSA
    exponent = (amax.bitcast() - (subtrahend - (127 << 23))) >> 23
    return where(amax < math.inf, apply("max", exponent, 0 if format.scale == "e8m0" else 1), _NAN_EXPONENT)


def _given_exponent(scale: Node, format: Format) -> Node:
    """A float is rounded to a power of two before it is used, so that the data fit the scale that is stored."""
    if scale.type == "i32":
        return scale
    scale = scale.to("f32")
    exponent = _exponent_above(scale) if format.scale_rounding == "up" else scale.bitcast() >> 23
    return where((scale > 0.0) & (scale < math.inf), exponent, _NAN_EXPONENT)


def _exponent_above(x: Node) -> Node:
    return where(x <= 2.0**-127, 0, apply("min", (x.bitcast() + _MANTISSA) >> 23, 254))


def _finite_power(exponent: Node) -> Node:
    return apply("max", exponent << 23, _LEAST_POWER).bitcast()


def _power(exponent: Node) -> Node:
    return nan_unless(exponent < _NAN_EXPONENT, _finite_power(exponent))
