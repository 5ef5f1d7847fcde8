"""Affine integers: choosing the parameters, rounding to codes, and reading them back."""

import torch

from fewbits._formats import HALF_SCALES, MIN_SCALE, SCALES, Format, integer_range, symmetric_zero
from fewbits._reference.parts import block_amax, divide

Tensor = torch.Tensor


def choose(x: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """Each block's scale and zero point."""
    (low, high), arithmetic = integer_range(format), format.arithmetic
    least = format.min_scale or (MIN_SCALE if arithmetic == "fewbits" else 2**-23)
    lo, hi = -block_amax(x.clamp(max=0), format), block_amax(x.clamp(min=0), format)
    if format.zero_point is not True:
        amax, middle = block_amax(x, format).clamp(min=format.amax_floor or 0), symmetric_zero(format)
        if arithmetic == "executorch_token":
            scale = divide(amax.clamp(min=1e-5), high - middle)
        else:
            scale = divide(amax, high - middle if arithmetic == "fewbits" else (high - low) / 2).clamp(min=least)
        return rounded(scale.where(scale.isfinite(), torch.nan), format), torch.full_like(amax.int(), middle)
    if arithmetic in ("executorch_portable", "cadence", "hifi"):
        scale, zero = _choose_as_cpp(lo, hi, low, high)
    else:
        overflowing = divide(hi / 2 - lo / 2, (high - low) / 2)
        scale = divide(hi - lo, high - low).where((hi - lo).isfinite(), overflowing).clamp(min=least)
        scale = rounded(scale, format) if format.scale in HALF_SCALES else scale
        if arithmetic == "executorch_token":
            zero = torch.where((low + lo / scale) + (high + hi / scale) > 0, low - lo / scale, high - hi / scale)
        else:
            zero = low - (lo / scale).round().double()
    scale = rounded(scale, format)
    finite = scale.isfinite()
    zero = zero.double().where(finite, 0).clamp(low, high).round().int()
    return rounded(scale.where(finite, torch.nan), format), zero


def rounded(scale: Tensor, format: Format) -> Tensor:
    """To what the format holds. 16 bits round away from zero and have infinity for NaN, and come back as float32."""
    if format.scale not in HALF_SCALES:
        return scale.to(SCALES[format.scale])
    size = scale.float().abs().masked_fill(scale.isnan(), torch.inf)
    near = size.to(SCALES[format.scale])
    above = near.where(near.float() >= size, near.nextafter(torch.full_like(near, torch.inf))).float()
    return (-above).where(scale.float() < 0, above)


def _choose_as_cpp(lo: Tensor, hi: Tensor, low: int, high: int) -> tuple[Tensor, Tensor]:
    scale, least = divide(hi.double() - lo.double(), high - low), torch.full_like(lo, 6.1e-5)
    scale = scale.masked_fill(divide(1, scale.float()).isinf(), 0.1)
    small, gain, reach = scale < least.double(), least / scale.float(), least * (high - low)
    lo, hi = (-reach).where(hi == 0, lo * gain).where(small, lo), reach.where(lo == 0, hi * gain).where(small, hi)
    scale = scale.maximum(least.double())
    lo, hi = lo.double() / scale, hi.double() / scale
    return scale, torch.where(abs(low) - lo.abs() < abs(high) - hi.abs(), low - lo, high - hi)


def promotes(format: Format) -> bool:
    """Whether PyTorch's operator holds the scales in a tensor, so that float64 ones make it compute in float64."""
    return format.arithmetic == "executorch_token" or (format.arithmetic == "executorch" and format.block is not None)


def codes(x: Tensor, format: Format, scale: Tensor, zero: Tensor, dtype: torch.dtype) -> Tensor:
    """The integers, in float64. The products are taken in `dtype`."""
    in_nnlib = (format.arithmetic, format.element) == ("hifi", "int8")
    inverse = divide(1, scale.float() if format.arithmetic == "executorch_portable" or in_nnlib else scale)
    product = x.to(dtype) * inverse.to(dtype)
    product = product.masked_fill(product.isnan(), 0)
    if format.arithmetic in ("fewbits", "executorch_portable"):
        rounded = product.round().double() + zero
    elif format.arithmetic == "executorch_token":
        rounded = (product + zero.to(dtype)).round()
    elif in_nnlib:
        rounded = (product.double().abs() + 0.5).floor().copysign(product) + zero
    elif format.arithmetic == "hifi":
        value = (product + zero.to(dtype)).double()
        rounded = (value.abs() + 0.5).floor().copysign(value)
    else:
        rounded = product.round() + zero.to(dtype)
    return rounded.double().clamp(*integer_range(format))


def values(data: Tensor, format: Format, scale: Tensor, zero: Tensor) -> Tensor:
    if format.arithmetic == "hifi" or (format.arithmetic == "executorch" and format.block is None):
        return (data.float() - zero.float()) * scale.float()
    dtype = scale.dtype if promotes(format) else torch.float32
    return ((data.long() - zero).to(dtype) * scale.to(dtype)).float()
