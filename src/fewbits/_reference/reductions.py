"""The twins of `reduce` and `softmax`."""

from collections.abc import Sequence

import torch

_BITWISE = {"and": torch.bitwise_and, "or": torch.bitwise_or, "xor": torch.bitwise_xor}


def reduce(x: torch.Tensor, kind: str, dims: Sequence[int]) -> torch.Tensor:
    """In float64 or int64, without the reduced axes, which must not be empty."""
    x = x.double() if x.is_floating_point() else x.long()
    x = x.movedim(tuple(dims), tuple(range(-len(dims), 0))).flatten(-len(dims))
    if kind in _BITWISE:
        while (half := x.shape[-1] // 2) > 0:
            x = torch.cat([_BITWISE[kind](x[..., :half], x[..., half : 2 * half]), x[..., 2 * half :]], -1)
        return x[..., 0]
    if kind.startswith("nan") and x.is_floating_point():
        best = reduce(x.masked_fill(x.isnan(), torch.inf if kind == "nanmin" else -torch.inf), kind[3:], [-1])
        return best.masked_fill(x.isnan().all(-1), torch.nan)
    if kind.endswith(("min", "max")):
        return getattr(x.abs() if kind == "absmax" else x, "a" + kind[-3:])(-1)
    return getattr(x, kind)(-1)


def softmax(x: torch.Tensor, dim: int) -> torch.Tensor:
    """In float64."""
    return x.double().softmax(dim)
