"""Layers that hold quantized weights."""

from fewbits.nn._experts import Experts
from fewbits.nn._linear import Linear
from fewbits.nn._trainable_experts import TrainableExperts
from fewbits.nn._trainable_linear import TrainableLinear
from fewbits.nn._weight import Weight

__all__ = ["Experts", "Linear", "TrainableExperts", "TrainableLinear", "Weight"]
