"""Scales for floating elements. Each function gives the values to round, and then the scales."""

import math

import torch

from fewbits._formats import ELEMENTS, MAX_FLOAT, MIN_GLOBAL_SCALE, MIN_SCALE, Format
from fewbits._reference.parts import block_amax, divide, spread, to_codes

Tensor = torch.Tensor


def one_level(x: Tensor, format: Format, given: Tensor | None) -> tuple[Tensor, Tensor]:
    largest, engine = ELEMENTS[format.element].max, format.arithmetic == "transformer_engine"
    amax = block_amax(x.masked_fill(x.isnan(), 0) if engine else x, format).clamp(min=format.amax_floor or 0)
    if given is not None and format.scale == "f32":
        scale = given.float()
        if engine:
            return x * spread(divide(1, given).float(), format, x.shape), scale
    elif given is not None:
        given = given.float()
        scale = _power(given, format.scale_rounding).where((given > 0) & given.isfinite(), torch.nan)
    elif engine and format.scale == "e8m0":
        scale = _power(amax * (1 / largest), "up")
    elif engine:
        factor = divide(largest, amax).clamp(max=MAX_FLOAT).where((amax > 0) & amax.isfinite(), 1)
        factor = _power(factor, "down") if format.scale == "pow2" else factor
        return x * spread(factor, format, x.shape), divide(1, factor)
    else:
        if format.scale == "f32":
            scale = divide(amax, largest).clamp(min=format.min_scale or MIN_SCALE)
        else:
            top = largest if format.scale_rounding == "up" else 2 ** math.floor(math.log2(largest))
            scale = _power(divide(amax.double(), top), format.scale_rounding)
            scale = scale.clamp(min=MIN_SCALE) if format.scale == "pow2" else scale
        scale = scale.where(amax.isfinite(), torch.nan)
    return x / spread(scale, format, x.shape), scale


def two_levels(x: Tensor, format: Format, given: Tensor | None, outer: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    amax, overall = block_amax(x, format), block_amax(x.where(x.isfinite(), 0), Format("e4m3", None))

    def scale_from(computed: Tensor) -> Tensor:
        return _in_e4m3(computed.where(amax.isfinite(), torch.nan) if given is None else given.float())

    if format.divide_global:
        outer = (divide(1, overall) * 2688).nan_to_num(posinf=1) if outer is None else outer.float()
        computed = outer * divide(amax, 6)
        scale = scale_from(computed.masked_fill(_in_e4m3(computed) == 0, 0.125))
        return x / spread(scale / outer, format, x.shape), scale, outer
    if format.arithmetic == "transformer_engine":
        outer = overall if outer is None else outer.float()
        factor = divide(2688, outer).clamp(max=MAX_FLOAT)
        factor = factor.masked_fill((outer == 0) | (factor == 0), 1)
        scale = scale_from(amax * (factor * (1 / 6)))
        return x * spread(divide(1, scale * divide(1, factor)).clamp(max=MAX_FLOAT), format, x.shape), scale, outer
    outer = divide(overall, 2688).clamp(min=MIN_GLOBAL_SCALE) if outer is None else outer.float()
    scale = scale_from((divide(amax, 6) / outer).clamp(min=2**-6))
    return x * spread(divide(1, outer) / scale, format, x.shape), scale, outer


def _in_e4m3(scale: Tensor) -> Tensor:
    return to_codes(scale, "e4m3").float()


def _power(x: Tensor, direction: str) -> Tensor:
    """A float32 power of two from 2^-127 to 2^127."""
    mantissa, exponent = torch.frexp(x.double().clamp(2.0**-127, 2.0**127))
    exponent = exponent.long() - ((mantissa == 0.5) | (direction == "down")).long()
    return ((exponent + 1023) << 52).view(torch.float64).float()
