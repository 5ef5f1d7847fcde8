"""Between a tensor's elements and its grid of blocks."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from fewbits._formats import Format, block_sizes, raw, scale_shape


def block_amax(values: torch.Tensor, format: Format) -> torch.Tensor:
    grid = scale_shape(format, values.shape)
    if values.numel() == 0:
        return values.new_zeros(grid)
    amax = values.abs()
    for axis, block in enumerate(block_sizes(format, values.shape)):
        along = amax.movedim(axis, -1)
        amax = F.pad(along, (0, -along.shape[-1] % block)).unflatten(-1, (-1, block)).amax(-1).movedim(-1, axis)
    return amax.reshape(grid)


def spread(scale: torch.Tensor, format: Format, shape: Sequence[int]) -> torch.Tensor:
    """Every element's scale or zero point, in a shape that broadcasts against the tensor."""
    if scale.ndim:
        for axis, block in enumerate(block_sizes(format, shape)):
            if block > 1 and scale.shape[axis] > 1:
                owners = torch.arange(shape[axis], device=scale.device) // block
                scale = raw(scale).index_select(axis, owners).view(scale.dtype)
    return scale


def divide(dividend: torch.Tensor | float, divisor: torch.Tensor | float) -> torch.Tensor:
    """Correctly rounded. PyTorch may go through a reciprocal if either is a Python number, which rounds twice."""
    if not isinstance(dividend, torch.Tensor):
        assert isinstance(divisor, torch.Tensor)
        return torch.full_like(divisor, dividend) / divisor
    return dividend / (divisor if isinstance(divisor, torch.Tensor) else torch.full_like(dividend, divisor))
