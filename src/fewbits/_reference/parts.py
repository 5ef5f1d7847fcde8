"""The steps that the rules share: between values and the storages of `_ir`, and between elements and their blocks."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from fewbits._formats import ELEMENTS, NAN_CODE, NF4_BOUNDS, Format, block_sizes, pack, raw, scale_shape, unpack

_FLOATS = {"f64": torch.float64, "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def to_codes(values: torch.Tensor, storage: str) -> torch.Tensor:
    """Floats round to nearest even, and FP8 and FP4 saturate and have one code for NaN. Integers must be in range."""
    if storage in _FLOATS:
        return values.to(_FLOATS[storage])
    element = ELEMENTS[storage]
    if storage == "e2m1":
        codes = 8 * (values.signbit() & ~values.isnan()).to(torch.uint8)
        for code in range(1, 8):
            tie = (_E2M1[code - 1] + _E2M1[code]) / 2
            codes += values.abs() > tie if code % 2 else values.abs() >= tie
        return pack(codes)
    if storage == "nf4":
        bounds = torch.tensor(NF4_BOUNDS, dtype=values.dtype, device=values.device)
        return pack(torch.bucketize(values.masked_fill(values.isnan(), 0).contiguous(), bounds).to(torch.uint8))
    if element.packed:
        return pack((values.to(torch.int32) & 15).to(torch.uint8))
    if element.is_integer:
        integers = values.to(torch.int32)
        return integers.to(torch.int16).view(element.dtype) if element.bits == 16 else integers.to(element.dtype)
    codes = values.clamp(-element.max, element.max).to(element.dtype).view(torch.uint8)
    return torch.where(values.isnan(), NAN_CODE, codes).view(element.dtype)


def from_codes(stored: torch.Tensor, storage: str, length: int | None = None) -> torch.Tensor:
    """float32 (float64 from "f64") or int32. `length` is that of a row of 4-bit values, if it may be odd."""
    if storage in _FLOATS:
        return stored if storage == "f64" else stored.float()
    element = ELEMENTS[storage]
    if element.packed:
        codes = unpack(stored, 2 * stored.shape[-1] if length is None else length).to(torch.int32)
        if storage == "e2m1":
            return torch.tensor([*_E2M1, *[-value for value in _E2M1]], dtype=torch.float32, device=codes.device)[codes]
        if element.table:
            return torch.tensor(element.table, dtype=torch.float32, device=codes.device)[codes]
        return (codes ^ 8) - 8 if storage == "int4" else codes
    if element.storage == "uint16":
        return stored.view(torch.int16).to(torch.int32) & 0xFFFF
    return stored.to(torch.int32 if element.is_integer else torch.float32)


def block_amax(values: torch.Tensor, format: Format) -> torch.Tensor:
    grid = scale_shape(format, values.shape)
    if values.numel() == 0:
        return values.new_zeros(grid)
    amax = values.abs()
    for axis, block in enumerate(block_sizes(format, values.shape)):
        along = amax.movedim(axis, -1)
        amax = F.pad(along, (0, -along.shape[-1] % block)).unflatten(-1, (-1, block)).amax(-1).movedim(-1, axis)
    return amax.reshape(grid)


def spread(scale: torch.Tensor, format: Format, shape: Sequence[int]) -> torch.Tensor:
    """Every element's scale or zero point, in a shape that broadcasts against the tensor."""
    if scale.ndim:
        for axis, block in enumerate(block_sizes(format, shape)):
            if block > 1 and scale.shape[axis] > 1:
                owners = torch.arange(shape[axis], device=scale.device) // block
                scale = raw(scale).index_select(axis, owners).view(scale.dtype)
    return scale


def divide(dividend: torch.Tensor | float, divisor: torch.Tensor | float) -> torch.Tensor:
    """Correctly rounded. PyTorch may go through a reciprocal if either is a Python number, which rounds twice."""
    if not isinstance(dividend, torch.Tensor):
        assert isinstance(divisor, torch.Tensor)
        return torch.full_like(divisor, dividend) / divisor
    return dividend / (divisor if isinstance(divisor, torch.Tensor) else torch.full_like(dividend, divisor))
