"""Norms, and runs of elementwise operators."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from fewbits._fusion import Fused, broadcast_shapes
from fewbits._fusion.tracer import Traced, trace
from fewbits._ops.cast.dequantize import dequantize
from fewbits._ops.cast.quantize import quantize
from fewbits._ops.core.outputs import To
from fewbits._ops.norms import layer_norm, rms_norm


class Norm(NamedTuple):
    """Its tensors are nodes while it is in a graph."""

    weight: Any = None
    offset: float = 0.0  # that is added to the weight
    eps: float = 0.0
    centred: bool = False  # whether it is a layer norm
    bias: Any = None


def bound(function: Traced, tensors: Sequence[torch.Tensor] = ()) -> Fused:
    """What `fuse` gives for the function that was traced."""
    shape = broadcast_shapes([each.shape for each in tensors])
    return Fused(function.text, tuple(tensors), function.numbers, shape, *function[2:5])


@cache
def _plus(offset: float) -> Traced:
    return trace(lambda weight: weight + offset, [(torch.float32, False)], 0)


def normalize(x: torch.Tensor, norm: Norm, to: To, residual: torch.Tensor | None = None) -> Any:
    """With a residual, the result and the sum."""
    weight = bound(_plus(norm.offset), [norm.weight]) if norm.offset else norm.weight
    if norm.centred:
        return layer_norm(x, weight, norm.bias, eps=norm.eps, residual=residual, to=to)
    return rms_norm(x, weight, eps=norm.eps, residual=residual, to=to)


def elementwise(function: Traced, tensors: Sequence[torch.Tensor], to: To) -> Any:
    values = bound(function, tensors)
    return dequantize(values, to) if isinstance(to, torch.dtype) else quantize(values, to)
