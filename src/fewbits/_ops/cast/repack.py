"""Moving the codes of a checkpoint into a QTensor's layout. In a word, the first code has the least significant bits.

A GPU is quick enough at this with PyTorch's operators. A CPU is not, and has kernels.
"""

import math
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F

from fewbits._ops.core.backends import backend_for
from fewbits._options import Settings, state


def turned(
    words: torch.Tensor,
    bits: int,
    shape: Sequence[int],
    order: torch.Tensor | None = None,
    nibbles: Sequence[int] | None = None,
) -> torch.Tensor:
    """The bytes of a matrix [N, K], in memory of their own, with its columns in `order`.

    `words` are int32. They are [K, N] packed along K or, where `nibbles` says which of eight neighbours each holds,
    along N.
    """
    rows, columns = shape
    if kernels := _kernels(words):
        return as_bytes(kernels.turned(words, bits, shape, order, nibbles))[:rows, : math.ceil(columns * bits / 8)]
    if nibbles is not None:
        squares = _transpose_nibbles(F.pad(words, (0, 0, 0, -columns % 8)).view(-1, 8, words.shape[1]))
        words = squares[:, [nibbles.index(each) for each in range(8)]].mT.flatten(1)
    data = as_bytes(words.mT.clone(memory_format=torch.contiguous_format))[:rows, : math.ceil(columns * bits / 8)]
    return data if order is None else reordered(data, bits, order)


def reordered(data: torch.Tensor, bits: int, order: torch.Tensor) -> torch.Tensor:
    """The bytes of matrices, with their columns in `order`."""
    half = data.shape[-1]
    if _kernels(data) and data.ndim == 2 and half % 4 == 0:
        words = data.contiguous().view(torch.int32)
        words = turned(words, bits, (words.shape[1], len(words) * 32 // bits)).contiguous().view(torch.int32)
        return turned(words, bits, (len(data), len(order)), order)
    if bits == 8:
        return data.index_select(-1, order)
    # Its places among all low nibbles and then all high ones, for the even columns and then the odd.
    order = F.pad(order, (0, len(order) % 2), value=len(order))
    order = (order // 2 + order % 2 * half).view(-1, 2).mT.flatten()
    codes = torch.cat([data & 15, data >> 4], -1).index_select(-1, order)
    return codes[..., :half] | codes[..., half:].bitwise_left_shift_(4)


def swap_nibbles(data: torch.Tensor) -> None:
    """Of contiguous bytes, in place."""
    if kernels := _kernels(data):
        kernels.swap_nibbles(data)
    else:
        torch.bitwise_or(data << 4, data >> 4, out=data)


def as_bytes(words: torch.Tensor) -> torch.Tensor:
    return words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)


def _kernels(tensor: torch.Tensor) -> Any:
    is_served = tensor.is_cpu and backend_for(tensor.device, Settings.parse(state.text).backend) == "cpu"
    return import_module("fewbits._kernels.cpu.repack") if is_served else None


def _transpose_nibbles(squares: torch.Tensor) -> torch.Tensor:
    """In place, of the eight words along the second axis: their off-diagonal blocks of 4, 2 and 1 change places."""
    for size, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        upper, lower = squares.unflatten(1, (-1, 2, size)).unbind(2)
        difference = (upper >> 4 * size).bitwise_xor_(lower).bitwise_and_(mask)
        lower.bitwise_xor_(difference)
        upper.bitwise_xor_(difference.bitwise_left_shift_(4 * size))
    return squares
