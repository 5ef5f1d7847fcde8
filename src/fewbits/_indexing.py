"""Indexing a tensor and its grid of scales together, exactly."""

import operator
from typing import Any

import torch

from fewbits._formats import WHOLE


def index_blocks(
    data: torch.Tensor, grid: torch.Tensor, blocks: tuple[int, ...], index: Any
) -> tuple[torch.Tensor, torch.Tensor, tuple[int, ...]]:
    """`data[index]`, with the scales and block sizes that describe it. `grid` has all of data's axes."""
    axis, kept = 0, list(blocks)
    for item in _one_per_axis(index, data.ndim):
        before: tuple[Any, ...] = (slice(None),) * axis
        if item is None:
            data, grid = data.unsqueeze(axis), grid.unsqueeze(axis)
            kept.insert(axis, 1)
        elif isinstance(item, slice):
            grid = grid[(*before, _scale_slice(item, data.shape[axis], kept[axis], axis))]
            data = data[(*before, item)]
        elif isinstance(item, torch.Tensor):
            if kept[axis] != WHOLE:
                # Gathered elements no longer lie in blocks, so each takes a copy of its scale.
                owners = torch.arange(data.shape[axis], device=data.device)[item] // kept[axis]
                grid, kept[axis] = grid[(*before, owners)], 1
            data = data.view(torch.uint8)[(*before, item)].view(data.dtype)
        else:
            size, block = data.shape[axis], kept.pop(axis)
            data = data.select(axis, item)
            grid = grid.select(axis, 0 if block == WHOLE else item % size // block)
            continue
        axis += 1
    return data, grid, tuple(kept)


def _one_per_axis(index: Any, ndim: int) -> list[Any]:
    items = [_checked(item) for item in (index if isinstance(index, tuple) else (index,))]
    used = sum(item is not None and item is not Ellipsis for item in items)
    if used > ndim or sum(item is Ellipsis for item in items) > 1:
        raise IndexError(f"the index has too many entries for a QTensor with {ndim} axes")
    if sum(isinstance(item, torch.Tensor) for item in items) > 1:
        raise IndexError("a QTensor takes one list or tensor in an index; index one axis at a time")
    return [part for item in items for part in ([slice(None)] * (ndim - used) if item is Ellipsis else [item])]


def _checked(item: Any) -> Any:
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if isinstance(item, list):
        item = torch.tensor(item, dtype=None if item else torch.int64)
    if isinstance(item, torch.Tensor):
        if item.ndim == 1:
            return item
        if item.ndim == 0 and item.dtype != torch.bool:
            return operator.index(item)
    elif hasattr(item, "__index__") and not isinstance(item, bool):
        return operator.index(item)
    raise TypeError(f"the index holds {item!r}; it may hold integers, slices, None, ... and one 1-D list or tensor")


def _scale_slice(item: slice, size: int, block: int, axis: int) -> slice:
    if block == WHOLE:
        return slice(None)
    if block == 1:
        return item
    taken = range(size)[item]
    if not taken:
        return slice(0, 0)
    first, last = taken[0] // block, taken[-1] // block
    if first != last and (taken.step != 1 or taken.start % block):
        raise ValueError(
            f"the slice {taken.start}:{taken.stop}:{taken.step} cuts across the blocks of {block} along axis "
            f"{axis}; it must have step 1 and start at a multiple of {block}, such as {first * block} or "
            f"{(first + 1) * block}"
        )
    return slice(first, last + 1)
