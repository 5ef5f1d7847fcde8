"""Quantized tensors, and formats with given parameters."""

from fewbits._qtensor.calibrated import Calibrated, as_input, check_given, fit_parameter, format_of
from fewbits._qtensor.parts import from_zero_point_bits, held_zero_points, is_odd, logical_shape, part_names
from fewbits._qtensor.qtensor import (
    ODD,
    QTensor,
    assemble,
    check_overwritable,
    check_parts,
    read_description,
    rescaled,
    saved_format,
)
from fewbits._qtensor.wrapper import Arrangement, Wrapper, pieces_of, unwrapped

__all__ = [
    "ODD", "Arrangement", "Calibrated", "QTensor", "Wrapper", "as_input", "assemble", "check_given",
    "check_overwritable", "check_parts", "fit_parameter", "format_of", "from_zero_point_bits", "held_zero_points",
    "is_odd", "logical_shape", "part_names", "pieces_of", "read_description", "rescaled", "saved_format",
    "unwrapped",
]  # fmt: skip
