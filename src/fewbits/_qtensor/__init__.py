"""Quantized tensors, and formats with given parameters."""

from fewbits._qtensor.calibrated import Calibrated, check_given, fit_parameter
from fewbits._qtensor.parts import is_odd, logical_shape, part_names
from fewbits._qtensor.qtensor import QTensor, assemble, check_overwritable, check_parts

__all__ = [
    "Calibrated",
    "QTensor",
    "assemble",
    "check_given",
    "check_overwritable",
    "check_parts",
    "fit_parameter",
    "is_odd",
    "logical_shape",
    "part_names",
]
