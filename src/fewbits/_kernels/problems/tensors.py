"""Tensors without their memory, and how a problem reaches into them."""

from typing import NamedTuple

import torch


class Strided(NamedTuple):
    """A tensor without its memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool  # whether it starts on a 16-byte boundary

    @property
    def span(self) -> int:
        """The elements from its first to its last, gaps included."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))


def strided(tensor: torch.Tensor) -> Strided:
    return Strided(tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() % 16 == 0)


class Access(NamedTuple):
    """How a `Map` reaches into a tensor: element (i, j, ...) is at `i // blocks[0] * strides[0] + ...`.

    So a grid of scales has its format's blocks, a broadcast axis is one block, and 4-bit data has blocks of 2
    along the last axis, however long that is. Any other axis that is one block has its size in `blocks`, and
    stride 0.
    """

    layout: Strided  # of the tensor as it is stored
    storage: str  # a key of `VALUE_TYPES`
    blocks: tuple[int, ...]
    strides: tuple[int, ...]
