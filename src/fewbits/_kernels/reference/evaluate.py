"""Running a `Map` with plain PyTorch: the meaning of each operation of a program."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from fewbits import _reference
from fewbits._formats import as_bits
from fewbits._ir import PACKED, TORCH_TYPES, VALUE_TYPES
from fewbits._kernels.problems import Access, Map

Window = Sequence[range]  # the places along each axis; the last axis is whole
_RENAMED: dict[str, Callable[..., torch.Tensor]] = {
    "fma": lambda a, b, c: a * b + c,
    "div_by_scale": torch.div,
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "rint": torch.round,
}


def evaluate(
    problem: Map, arguments: Sequence[Any], window: Window | None = None, accumulators: Sequence[torch.Tensor] = ()
) -> torch.Tensor:
    """Runs a program on the elements in a window, which must hold whole blocks, and returns its last value."""
    device = next(argument.device for argument in arguments if argument is not None)
    window = window or [range(size) for size in problem.shape]
    shape = tuple(map(len, window))
    tensors: Sequence[Any] = problem.tensors
    values: list[Any] = []
    for step in problem.program:
        args, dtype, value = [values[arg] for arg in step.args], TORCH_TYPES[step.type], None
        if step.op == "load":
            value = _load(arguments[step.constant], tensors[step.constant], problem.shape, window)
        elif step.op == "store":
            _store(arguments[step.constant], tensors[step.constant], problem.shape, window, args[0].expand(shape))
        elif step.op == "store_max":
            place = arguments[step.constant], tensors[step.constant], problem.shape, window
            _store(*place, torch.maximum(_load(*place), _largest(args[0].expand(shape), problem.blocks)).expand(shape))
        elif step.op == "accumulator":
            value = accumulators[step.constant]
        elif step.op in ("number", "constant"):
            scalar = step.value if step.op == "constant" else arguments[len(tensors) + step.constant]
            # With all the axes, since PyTorch divides by a lone number through its reciprocal.
            value = torch.full((1,) * len(shape), scalar, dtype=dtype, device=device)
        elif step.op in ("block_max", "tensor_max"):
            value = _largest(args[0].expand(shape), problem.blocks if step.op == "block_max" else shape)
        elif step.op in ("row_sum", "row_max"):
            value = (torch.sum if step.op == "row_sum" else torch.amax)(args[0].expand(shape), -1, keepdim=True)
        elif step.op == "convert":
            value = args[0].to(dtype)
        elif step.op == "bitcast":
            value = args[0].view(dtype)
        elif step.op == "round_to":
            value = _reference.from_codes(_reference.to_codes(args[0], step.constant), step.constant, 0)
        else:
            value = (_RENAMED.get(step.op) or getattr(torch, step.op))(*args)
        values.append(value)
    return values[-1]


def grid_of(tensor: torch.Tensor, access: Access, shape: Sequence[int]) -> torch.Tensor:
    """A view with one element for each of an access's blocks."""
    sizes = [-(-size // block) for size, block in zip(shape, access.blocks, strict=True)]
    return tensor.detach().as_strided(sizes, access.strides)


def spread(grid: torch.Tensor, blocks: Sequence[int], window: Window) -> torch.Tensor:
    """A grid's element for each place in a window. An axis of one block stays, to broadcast."""
    for axis, (places, block) in enumerate(zip(window, blocks, strict=True)):
        if grid.shape[axis] > 1 and block == 1:
            grid = grid.narrow(axis, places.start, len(places))
        elif grid.shape[axis] > 1:
            owners = torch.arange(places.start, places.stop, device=grid.device) // block
            grid = as_bits(grid).index_select(axis, owners).view(grid.dtype)
    return grid


def collect(grid: torch.Tensor, blocks: Sequence[int], window: Window, values: torch.Tensor) -> None:
    """The inverse of `spread`: writes the first of each block's values."""
    for axis, (places, block) in enumerate(zip(window, blocks, strict=True)):
        first, end = places.start // block, (places.stop - 1) // block + 1
        grid = grid.narrow(axis, first, end - first)
        if block > 1:
            starts = torch.arange(first, end, device=grid.device) * block - places.start
            values = values.index_select(axis, starts.clamp(min=0))
    grid.copy_(values)


def _load(tensor: torch.Tensor, access: Access, shape: tuple[int, ...], window: Window) -> torch.Tensor:
    storage, blocks = access.storage, (*access.blocks[:-1], 1) if access.storage in PACKED else access.blocks
    grid = grid_of(tensor, access, shape)
    if storage in PACKED:
        grid = _reference.from_codes(spread(grid, blocks[:-1], window[:-1]), storage, shape[-1])
    else:
        grid = spread(grid.view(getattr(torch, storage)) if storage in ("uint8", "uint16") else grid, blocks, window)
    return grid.to(TORCH_TYPES[VALUE_TYPES[storage]])


def _store(tensor: torch.Tensor, access: Access, shape: tuple[int, ...], window: Window, values: torch.Tensor) -> None:
    grid, storage, blocks = as_bits(grid_of(tensor, access, shape)), access.storage, access.blocks
    if storage in PACKED or (VALUE_TYPES[storage] == "f32" and storage != "f32"):
        values = _reference.to_codes(values, storage)
    if storage in PACKED:
        blocks, window = (*blocks[:-1], 1), [*window[:-1], range(values.shape[-1])]
    collect(grid, blocks, window, as_bits(values) if values.is_floating_point() else values)


def _largest(values: torch.Tensor, blocks: Sequence[int]) -> torch.Tensor:
    bits = values.view(torch.int32) & 0x7FFFFFFF
    for axis, block in enumerate(blocks):
        along = bits.movedim(axis, -1)
        bits = F.pad(along, (0, -along.shape[-1] % block)).unflatten(-1, (-1, block)).amax(-1).movedim(-1, axis)
    return spread(bits.view(torch.float32), blocks, [range(size) for size in values.shape])
