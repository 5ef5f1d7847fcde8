"""The tensors that make up a QTensor, by name: checking, allocating and copying them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fewbits._checks import check_tensor
from fewbits._compat import is_traced_tensor
from fewbits._formats import ELEMENTS, SCALES, Format, axis_blocks, has_global_scale, raw, scale_shape, zero_point_dtype
from fewbits._qtensor.calibrated import fit_parameter


def part_names(format: Format) -> tuple[str, ...]:
    if format.zero_point:
        return "data", "scale", "zero_point"
    return ("data", "scale", "global_scale") if has_global_scale(format) else ("data", "scale")


def changed(parts: dict[str, torch.Tensor], move: Callable[[torch.Tensor], torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: viewed(move(raw(part)), part.dtype) for name, part in parts.items()}


def viewed(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def with_copied_data(parts: dict[str, torch.Tensor], data: torch.Tensor) -> dict[str, torch.Tensor]:
    """A copy shares no scale either, or writing to it would change what the original's data means."""
    return {"data": data, **changed({name: part for name, part in parts.items() if name != "data"}, torch.clone)}


def logical_shape(data: Any, format: Format, odd: bool) -> torch.Size:
    """`data` is a tensor or its layout."""
    if not ELEMENTS[format.element].packed or len(data.shape) == 0:
        return data.shape
    return torch.Size((*data.shape[:-1], 2 * data.shape[-1] - int(odd)))


def is_odd(format: Format, shape: Sequence[int]) -> bool:
    return ELEMENTS[format.element].packed and bool(shape[-1] % 2 == 1)


def check_dtype(name: str, tensor: torch.Tensor, dtype: torch.dtype, format: Format) -> None:
    check_tensor(name, tensor)
    if tensor.dtype != dtype:
        raise TypeError(f"{name} has dtype {tensor.dtype}; {format} needs {dtype}")


def fit_grid(name: str, tensor: Any, format: Format, shape: Sequence[int]) -> torch.Tensor:
    fitted, grid = fit_parameter(name, tensor, format, shape), scale_shape(format, shape)
    if fitted.shape == grid:
        return fitted
    if any(size != 1 for size in grid):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; {format} of shape {tuple(shape)} needs {grid}")
    return fitted.view(grid)


def held_zero_points(given: torch.Tensor, format: Format) -> torch.Tensor:
    """In the format's dtype if they are known to fit it, and otherwise as int32."""
    dtype = zero_point_dtype(format)
    if given.dtype == dtype or dtype == torch.int32:
        return given.to(dtype)
    wide = given.to(torch.int32)
    if torch.compiler.is_compiling() or is_traced_tensor(type(given)):
        return wide
    if given.is_cuda and torch.cuda.is_current_stream_capturing():
        return wide
    narrow = wide.to(dtype)
    return narrow if given.is_meta or torch.equal(narrow.to(torch.int32), wide) else wide


def from_zero_point_bits(bits: torch.Tensor) -> torch.Tensor:
    """The inverse of `as_bits`."""
    return bits.view(torch.int8) if bits.dtype == torch.uint8 else bits


def empty_grid(format: Format, shape: Sequence[int], dtype: torch.dtype, device: Any) -> torch.Tensor:
    """For the scales or the zero points, which lie alike."""
    grid = scale_shape(format, shape)
    if len(grid) < 2 or axis_blocks(format, len(grid))[-2] != 1 or SCALES[format.scale].itemsize == 1:
        # Byte scales stay in the order of their blocks: a tile's share of a column would not fill a sector.
        return torch.empty(grid, dtype=dtype, device=device)
    # A GEMM step reads the scales of one K block for many rows, so those lie side by side.
    return torch.empty_permuted(grid, (len(grid) - 1, *range(len(grid) - 1)), dtype=dtype, device=device)
