"""Indexing a tensor and its grids of scales together, exactly."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from fewbits._formats import WHOLE, pack, raw, unpack
from fewbits._qtensor.parts import viewed


def index_grid(
    grid: torch.Tensor, shape: Sequence[int], blocks: tuple[int, ...], items: list[Any]
) -> tuple[torch.Tensor, tuple[int, ...]]:
    """What describes the indexed tensor, and its blocks. `grid` has an entry for each block of `shape`."""
    axis, kept, sizes = 0, list(blocks), list(shape)
    for item in items:
        before: tuple[Any, ...] = (slice(None),) * axis
        if item is None:
            grid = grid.unsqueeze(axis)
            kept.insert(axis, 1)
        elif isinstance(item, slice):
            grid = grid[(*before, _scale_slice(item, sizes.pop(0), kept[axis], axis))]
        elif isinstance(item, torch.Tensor):
            size = sizes.pop(0)
            if kept[axis] != WHOLE:
                # Gathered elements no longer lie in blocks, so each takes a copy of its scale.
                owners = item if kept[axis] == 1 else torch.arange(size, device=grid.device)[item] // kept[axis]
                grid, kept[axis] = viewed(raw(grid)[(*before, owners)], grid.dtype), 1
        else:
            size, block = sizes.pop(0), kept.pop(axis)
            if not -size <= item < size:
                raise IndexError(f"index {item} is out of range for an axis of size {size}")
            grid = grid.select(axis, 0 if block == WHOLE else item % size // block)
            continue
        axis += 1
    return grid, tuple(kept)


def cuts_blocks(shape: Sequence[int], blocks: tuple[int, ...], items: list[Any]) -> bool:
    """Whether an index of integers and slices takes some elements of a block and leaves others."""
    for item, size, block in zip([item for item in items if item is not None], shape, blocks, strict=True):
        if block != 1 and not (isinstance(item, slice) and item == slice(None)):
            taken = range(size)[item] if isinstance(item, slice) else range(item % size, item % size + 1)
            unit = size if block == WHOLE else block
            if len(taken) and len(taken) != min((taken[-1] // unit + 1) * unit, size) - taken[0] // unit * unit:
                return True
    return False


def index_elements(data: torch.Tensor, items: list[Any]) -> torch.Tensor:
    return index_grid(data, data.shape, (1,) * data.ndim, items)[0]


def index_packed(data: torch.Tensor, length: int, items: list[Any]) -> tuple[torch.Tensor, int]:
    """4-bit data and the new length of its rows. It is repacked unless the index ends in a slice."""
    if not isinstance(items[-1], slice):
        nibbles = index_elements(unpack(data, length), items)
        if nibbles.ndim == 0:
            raise IndexError("the index leaves no axis; a 4-bit QTensor must keep one, so index with a slice")
        return pack(nibbles), nibbles.shape[-1]
    taken = range(length)[items[-1]]
    start, stop, step = taken.start, taken.stop, taken.step
    if step == 1 and start >= stop:
        start = stop = 0
    # A view that ended inside a byte would, as `out`, overwrite its neighbour.
    if step != 1 or start % 2 or (stop % 2 and stop != length):
        raise ValueError(
            f"the slice {start}:{stop}:{step} cuts across the bytes of 4-bit data; it must have step 1, start at a "
            f"multiple of 2 and stop at one or at the end, such as {start // 2 * 2}:{min(stop + stop % 2, length)}"
        )
    return index_elements(data, [*items[:-1], slice(start // 2, (stop + 1) // 2)]), stop - start


def index_items(index: Any, ndim: int) -> list[Any]:
    """A checked index, with an entry for every axis and None for each new one."""
    items = [_checked(item) for item in (index if isinstance(index, tuple) else (index,))]
    used = sum(item is not None and item is not Ellipsis for item in items)
    if used > ndim or sum(item is Ellipsis for item in items) > 1:
        raise IndexError(f"the index has too many entries for a QTensor with {ndim} axes")
    if sum(isinstance(item, torch.Tensor) for item in items) > 1:
        raise IndexError("a QTensor takes one list or tensor in an index; index one axis at a time")
    if not any(item is Ellipsis for item in items):
        items.append(Ellipsis)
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
