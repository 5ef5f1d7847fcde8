"""Affine integers."""

import math

import torch

from fewbits._formats import ELEMENTS, HALF_SCALES, MIN_SCALE, SCALES, Format, integer_range, symmetric_zero
from fewbits._ir import Node, apply, constant, where
from fewbits._quant.parts import Given, Parts, at_least, block_max, is_number, nan_unless, reciprocal, settled
from fewbits._quant.stochastic import to_integer

# Adding this to a float below 2^22 rounds it to an integer, ties to even, which the sum's low bits then hold.
# On a GPU that has four times the rate of a conversion.
_MAGIC, _MAGIC_BITS = 1.5 * 2**23, 0x4B400000
_BELOW_HALF = 0.5 - 2.0**-25  # adding a whole half would carry the float before 0.5 up to 1
_EPSILON = 2.0**-23
_CPP_MIN_SCALE = 6.0999998822808266e-05  # the float32 nearest to 6.1e-5
_CPP = ("executorch_portable", "cadence", "hifi")


def quantized(x: Node, format: Format, given: Given, noise: Node | None) -> Parts:
    zero = constant(symmetric_zero(format), "i32")
    if given.scale is None:
        scale, zero = _affine(x, format) if format.zero_point is True else (_symmetric(x, format), zero)
        source = scale
    else:
        given = _as_held(given, format)
        assert given.scale is not None
        source = given.scale
        scale = source if format.scale in HALF_SCALES else settled(source, format.scale)
        zero = zero if given.zero_point is None else given.zero_point.to("i32")
    if format.arithmetic == "executorch_portable" or _is_nnlib(format):
        product = x * (1.0 / source.to("f32"))
    else:
        type = source.type if given.reciprocal is None else format.scale
        type = type if _promotes(format) else "f32"
        product = x.to(type) * reciprocal(given, source).to(type)
    # A computed scale is not finite wherever a product is NaN, so one test serves the whole block.
    usable = scale < math.inf if format.scale in HALF_SCALES else is_number(scale)
    product = where(usable if given.scale is None else is_number(product), product, 0.0)
    product = product if noise is None else to_integer(product, noise)
    if product.type == "f64" or ELEMENTS[format.element].bits > 16:
        data = _wide_codes(product, zero, format)
    else:
        low, high = integer_range(format)
        fits = given.scale is None and format.arithmetic == "fewbits" and not format.zero_point and low <= -high
        data = _narrow_codes(product, zero, format, fits and noise is None)  # the amax may round up
    return Parts(data, scale, zero if format.zero_point else None)


def _as_held(given: Given, format: Format) -> Given:
    """A zero point that its byte cannot hold makes the block NaN, and a scale is rounded to its 16 bits before use."""
    scale, inverse, zero, _ = given
    assert scale is not None
    if zero is not None and zero.type != "f64" and ELEMENTS[format.element].packed:  # a number has been checked
        fits = (zero >= -128) & (zero <= 127)
        scale, zero = nan_unless(fits, scale), where(fits, zero, 0)
        inverse = None if inverse is None else nan_unless(fits, inverse)
    if format.scale not in HALF_SCALES:
        return Given(scale, inverse, zero)
    size = rounded_up(abs(scale := scale.to("f32")), format)
    return Given(where(scale < 0.0, -size, size), None, zero)


def rounded_up(size: Node, format: Format) -> Node:
    """The least scale of the format at or above an f32 that is not negative.

    Where 16 bits have none it is infinite, since a NaN that is narrowed has other bits on each backend.
    """
    if format.scale not in HALF_SCALES:
        return size
    limits = torch.finfo(SCALES[format.scale])
    dropped = int(limits.eps * 2**23) - 1
    above = ((size.bitcast() + dropped) & ~dropped).bitcast()
    if format.scale == "f16":  # its subnormals are multiples of 2^-24
        above = where(size < limits.tiny, abs(apply("floor", size * -(2.0**24))) * 2.0**-24, above)
    return where(size <= limits.max, above, math.inf)


def dequantized(parts: Parts, format: Format) -> Node:
    data, scale, zero, _ = parts
    if scale.type == "f64" and _promotes(format):
        return ((data.to("f64") if zero is None else data.to("f64") - zero.to("f64")) * scale).to("f32")
    if ELEMENTS[format.element].bits <= 16:
        return steps(data, zero) * scale.to("f32")
    if zero is None:
        wide = data.to("f32")
    elif format.arithmetic == "hifi" or (format.arithmetic == "executorch" and format.block is None):
        wide = data.to("f32") - zero.to("f32")
    else:
        wide = (data.to("f64") - zero.to("f64")).to("f32")
    return wide * scale.to("f32")


def steps(data: Node, zero: Node | None) -> Node:
    """An element of 16 bits or fewer, less its zero point, as f32. A floating one is that already."""
    if data.type == "f32":
        return data
    return (data + _MAGIC_BITS).bitcast() - (_MAGIC if zero is None else zero.to("f32") + _MAGIC)


def _promotes(format: Format) -> bool:
    """Whether f64 scales draw the elements into f64. PyTorch's per-tensor operators make theirs a Python number."""
    return format.arithmetic == "executorch_token" or (format.arithmetic == "executorch" and format.block is not None)


def _is_nnlib(format: Format) -> bool:
    """HiFi leaves int8 to Cadence's NNLib, which inverts the scale in float32 and adds the zero point last."""
    return format.arithmetic == "hifi" and format.element == "int8"


def _narrow_codes(product: Node, zero: Node, format: Format, fits: bool) -> Node:
    """For 16 bits or fewer, where f32 holds every code. The bounds are integers, so clamping may come first."""
    low, high = integer_range(format)
    if not format.zero_point:
        value, offset = product if fits else product.clamp(low, high), None
    elif format.arithmetic in ("executorch_token", "hifi") and not _is_nnlib(format):
        value, offset = (product + zero.to("f32")).clamp(low, high), None
    else:
        value, offset = product.clamp(low - zero.to("f32"), high - zero.to("f32")), zero
    if format.arithmetic == "hifi":
        return _pushed_outwards(value).to("i32") if offset is None else _pushed_outwards(value).to("i32") + offset
    return (value + _MAGIC).bitcast() - (_MAGIC_BITS if offset is None else _MAGIC_BITS - offset)


def _wide_codes(product: Node, zero: Node, format: Format) -> Node:
    """Clamps in f64, because f32 cannot hold int32's upper end."""
    if format.arithmetic == "hifi":
        value = _pushed_outwards(product + zero.to("f32"))
    elif format.arithmetic == "executorch_token":
        value = apply("rint", product + zero.to(product.type))
    else:
        type = "f64" if format.arithmetic in ("fewbits", "executorch_portable") else product.type
        value = apply("rint", product).to(type) + zero.to(type)
    return value.to("f64").clamp(*integer_range(format)).to("i32")


def _pushed_outwards(value: Node) -> Node:
    """Truncating this rounds `value` to the nearest integer, ties away from zero."""
    return value + where(value < 0.0, constant(-_BELOW_HALF, "f32"), _BELOW_HALF)


def _min_scale(format: Format) -> float:
    return format.min_scale or (MIN_SCALE if format.arithmetic == "fewbits" else _EPSILON)


def _symmetric(x: Node, format: Format) -> Node:
    (low, high), amax = integer_range(format), at_least(block_max(x), format.amax_floor)
    if format.arithmetic == "executorch_token":
        scale = at_least(amax, 1e-5) / (high - symmetric_zero(format))
    else:
        steps = high - symmetric_zero(format) if format.arithmetic == "fewbits" else (high - low) / 2
        scale = at_least(amax / steps, _min_scale(format))
    if format.scale in HALF_SCALES:
        return rounded_up(scale, format)
    return nan_unless(scale < math.inf, scale.to(format.scale))


def _affine(x: Node, format: Format) -> tuple[Node, Node]:
    """The scale and the zero point, from how far the block reaches below zero and above it."""
    below, above = block_max(apply("min", x, 0.0)), block_max(apply("max", x, 0.0))
    low, high = integer_range(format)
    if format.arithmetic in _CPP:
        scale, zero = _affine_as_cpp(below, above, low, high)
    else:
        span = above + below
        halved = (above * 0.5 + below * 0.5) / ((high - low) / 2)
        scale = at_least(where(span < math.inf, span / (high - low), halved), _min_scale(format))
        scale = rounded_up(scale, format)
        under, over = below / scale, above / scale
        if format.arithmetic == "executorch_token":
            zero = where((low - under) + (high + over) > 0.0, low + under, high - over)
        else:
            zero = apply("rint", under).to("f64" if ELEMENTS[format.element].bits > 16 else "f32") + low
    scale = scale.to("f64" if format.scale == "f64" else "f32")
    finite = scale < math.inf
    zero = where(finite, zero, 0.0).to("f64" if ELEMENTS[format.element].bits > 16 else zero.type)
    scale = scale if format.scale in HALF_SCALES else nan_unless(finite, scale)
    return scale, apply("rint", zero.clamp(low, high)).to("i32")


def _affine_as_cpp(below: Node, above: Node, low: int, high: int) -> tuple[Node, Node]:
    scale = (above.to("f64") + below.to("f64")) / (high - low)
    scale = where(apply("eq", 1.0 / scale.to("f32"), math.inf), 0.1, scale)
    small, gain = scale < _CPP_MIN_SCALE, _CPP_MIN_SCALE / scale.to("f32")
    reach = constant(_CPP_MIN_SCALE, "f32") * (high - low)
    under = where(small, where(apply("eq", above, 0.0), reach, below * gain), below)
    over = where(small, where(apply("eq", below, 0.0), reach, above * gain), above)
    scale = at_least(scale, _CPP_MIN_SCALE)
    under, over = under.to("f64") / scale, over.to("f64") / scale
    return scale, where(abs(low) - under < abs(high) - over, low + under, high - over)
