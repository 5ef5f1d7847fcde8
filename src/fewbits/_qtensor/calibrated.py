"""Scales and zero points that are given instead of computed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fewbits._checks import check_tensor
from fewbits._formats import (
    HALF_SCALES,
    MAX_FLOAT,
    MIN_SCALE,
    SCALES,
    Format,
    as_format,
    has_global_scale,
    integer_range,
    scale_shape,
)

Parameter = torch.Tensor | float | None

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_INTEGERS = (torch.int32, torch.int64, torch.int8, torch.uint8, torch.int16, torch.uint16)


@dataclass(frozen=True, eq=False, init=False)
class Calibrated:
    """A format with given parameters, for use wherever a format is taken.

    Each is a number, or a tensor that broadcasts against the block grid and is read on the device at every
    call. A tensor's values cannot be checked. Per-channel parameters may be 1-D.

    Args:
        format: A `Format` or a preset's name.
        scale: What an element is multiplied by to give its value.
        zero_point: The integer that stands for zero. It comes with `scale`.
        global_scale: NVFP4's second level. It may come alone, and then the blocks' scales are computed.
    """

    __module__ = "fewbits"  # pickles name the public path

    format: Format
    scale: Parameter
    zero_point: Parameter
    global_scale: Parameter

    def __init__(
        self,
        format: Format | str,
        *,
        scale: Parameter = None,
        zero_point: Parameter = None,
        global_scale: Parameter = None,
    ) -> None:
        format = as_format(format)
        for name, value in (("scale", scale), ("zero_point", zero_point), ("global_scale", global_scale)):
            if isinstance(value, torch.Tensor):
                _check_dtype(name, value, format)
            elif value is not None:
                _check_number(name, value, format)
            object.__setattr__(self, name, value)
        check_given(format, scale, zero_point, global_scale)
        object.__setattr__(self, "format", format)


def as_input(to: Any, name: str) -> Format | Calibrated | None:
    """What an argument says that an input is to be quantized to."""
    return to if to is None or isinstance(to, Calibrated) else as_format(to, name)


def format_of(to: Format | Calibrated | None) -> Format | None:
    return to.format if isinstance(to, Calibrated) else to


def check_given(format: Format, scale: object, zero_point: object, global_scale: object) -> None:
    """Refuses parameters that the format lacks, and those that mean nothing without another."""
    if zero_point is not None and not format.zero_point:
        raise ValueError(f"zero_point is given, but {format} has none; use an integer Format with zero_point=True")
    if global_scale is not None and not has_global_scale(format):
        raise ValueError(f"global_scale is given, but {format} has none; it needs a format like nvfp4")
    if scale is None:
        if zero_point is not None:
            raise ValueError("zero_point is given without scale; they are chosen together, so give both or neither")
    elif zero_point is None and format.zero_point is True:
        raise ValueError(f"scale is given without zero_point; {format} needs both or neither")
    elif global_scale is None and has_global_scale(format):
        raise ValueError(f"scale is given without global_scale; the scales of {format} are relative to it")


def fit_parameter(name: str, tensor: torch.Tensor, format: Format, shape: Sequence[int]) -> torch.Tensor:
    """A checked view that is 0-d, or has the block grid's rank with each axis 1 or full."""
    _check_dtype(name, tensor, format)
    grid = scale_shape(format, shape)
    if tensor.shape == grid:
        return tensor
    if tensor.numel() == 1:
        return tensor.view(())
    if tensor.ndim == 1:
        # With several axes of blocks, the one that is meant could only be guessed.
        if [size for size in grid if size != 1] == [tensor.shape[0]]:
            return tensor.view(grid)
    elif tensor.ndim <= len(grid):
        sizes = (1,) * (len(grid) - tensor.ndim) + tuple(tensor.shape)
        if all(size == 1 or size == full for size, full in zip(sizes, grid, strict=True)):
            return tensor.view(sizes)
    raise ValueError(
        f"{name} has shape {tuple(tensor.shape)}; {format} of shape {tuple(shape)} needs {grid}, "
        "or that with some sizes 1"
    )


def _check_dtype(name: str, tensor: torch.Tensor, format: Format) -> None:
    check_tensor(name, tensor)
    part = name.rpartition(".")[2]  # the name may say whose it is
    if part == "zero_point":
        if tensor.dtype not in _INTEGERS:
            raise TypeError(f"{name} has dtype {tensor.dtype}; it must have an integer dtype such as torch.int32")
    elif tensor.dtype not in _FLOATS and not (part == "scale" and tensor.dtype == SCALES[format.scale]):
        own = f", or {SCALES[format.scale]}" if part == "scale" and SCALES[format.scale] not in _FLOATS else ""
        raise TypeError(f"{name} has dtype {tensor.dtype}; it must be float32, float64, float16 or bfloat16{own}")


def _check_number(name: str, value: Any, format: Format) -> None:
    if isinstance(value, bool) or not isinstance(value, int if name == "zero_point" else int | float):
        kind = "an integer" if name == "zero_point" else "a number"
        raise TypeError(f"{name} is a {type(value).__name__}; it must be {kind} or a tensor")
    if name == "zero_point":
        low, high = integer_range(format)
        if format.zero_point and not low <= value <= high:
            raise ValueError(f"zero_point is {value}; it must lie in the range of {format}, {low} to {high}")
    elif name == "scale" and format.scale in ("pow2", "e8m0"):
        if not 2.0**-127 <= value <= 2.0**127 or math.frexp(value)[0] != 0.5:
            raise ValueError(f"scale is {value}; for {format} it must be a power of two from 2**-127 to 2**127")
    elif name == "scale" and format.scale == "e4m3":
        if not 0 < value <= 448 or value * 512 % 1 or math.frexp(value)[0] * 16 % 1:
            raise ValueError(f"scale is {value}; for {format} it must be a positive number that e4m3 holds exactly")
    elif name == "scale" and format.scale in HALF_SCALES:
        limits = torch.finfo(SCALES[format.scale])
        is_held = MIN_SCALE <= value <= limits.max and not value / limits.tiny / limits.eps % 1
        if not is_held or math.frexp(value)[0] * 2 / limits.eps % 1:
            raise ValueError(
                f"scale is {value}; for {format} it must be a positive number that {format.scale} holds exactly. "
                "A tensor is rounded"
            )
    elif not MIN_SCALE <= value <= MAX_FLOAT:
        raise ValueError(f"{name} is {value}; it must be positive and a normal float32")


torch.serialization.add_safe_globals([Calibrated])
