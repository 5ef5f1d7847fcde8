"""A rotary embedding of all of a head's columns, or of the first."""

from typing import Any, NamedTuple

import torch

from fewbits._ops.rope import rope


class Rotation(NamedTuple):
    """Its tensors are nodes while it is in a graph."""

    cos: Any  # with a column for each that is rotated, or for each pair
    sin: Any
    width: int
    interleaved: bool


def rotate(x: torch.Tensor, rotation: Rotation) -> torch.Tensor:
    cos, sin, width, interleaved = rotation
    result = torch.empty_like(x) if width == x.shape[-1] else x.clone()
    rope(x[..., :width], cos, sin, interleaved=interleaved, out=result[..., :width])
    return result
