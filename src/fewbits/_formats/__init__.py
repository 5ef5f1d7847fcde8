"""Formats as values."""

from fewbits._formats.elements import ELEMENTS, Element, as_bits, pack, raw, unpack
from fewbits._formats.format import (
    ARITHMETICS,
    MAX_FLOAT,
    MIN_GLOBAL_SCALE,
    MIN_SCALE,
    NAN_CODE,
    PRESETS,
    SCALES,
    WHOLE,
    Format,
    as_format,
    canonical,
    has_global_scale,
    integer_range,
    symmetric_zero,
    with_blocks,
)
from fewbits._formats.shapes import axis_blocks, block_sizes, data_shape, scale_shape

__all__ = [
    "ARITHMETICS",
    "ELEMENTS",
    "MAX_FLOAT",
    "MIN_GLOBAL_SCALE",
    "MIN_SCALE",
    "NAN_CODE",
    "PRESETS",
    "SCALES",
    "WHOLE",
    "Element",
    "Format",
    "as_bits",
    "as_format",
    "axis_blocks",
    "block_sizes",
    "canonical",
    "data_shape",
    "has_global_scale",
    "integer_range",
    "pack",
    "raw",
    "scale_shape",
    "symmetric_zero",
    "unpack",
    "with_blocks",
]
