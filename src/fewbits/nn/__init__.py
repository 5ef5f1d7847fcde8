"""Layers that hold quantized weights."""

from fewbits.nn._linear import Linear

__all__ = ["Linear"]
