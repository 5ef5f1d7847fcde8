"""Layers that hold quantized weights."""

from fewbits.nn._experts import Experts
from fewbits.nn._linear import Linear

__all__ = ["Experts", "Linear"]
