"""Layers that hold quantized weights."""

from fewbits.nn._embedding import Embedding
from fewbits.nn._experts.layer import Experts
from fewbits.nn._linear import Linear
from fewbits.nn._training.experts import TrainableExperts
from fewbits.nn._training.linear import TrainableLinear
from fewbits.nn._weight.tensor import Weight

__all__ = ["Embedding", "Experts", "Linear", "TrainableExperts", "TrainableLinear", "Weight"]
