"""Running a `Map` with plain PyTorch: the meaning of each operation of a program."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from fewbits import _reference
from fewbits._kernels.problems import Access, Map
from fewbits._program import PACKED, VALUE_TYPES

_TYPES = {"f32": torch.float32, "f64": torch.float64, "i32": torch.int32, "i64": torch.int64, "bool": torch.bool}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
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


def evaluate(problem: Map, arguments: Sequence[Any]) -> None:
    device = next(argument.device for argument in arguments if argument is not None)
    tensors: Sequence[Any] = problem.tensors
    values: list[Any] = []
    for step in problem.program:
        args, dtype, value = [values[arg] for arg in step.args], _TYPES[step.type], None
        if step.op == "load":
            value = _load(arguments[step.constant], tensors[step.constant], problem.shape)
        elif step.op == "store":
            _store(arguments[step.constant], tensors[step.constant], args[0].expand(problem.shape))
        elif step.op in ("number", "constant"):
            scalar = step.value if step.op == "constant" else arguments[len(tensors) + step.constant]
            # With all the axes, since PyTorch divides by a lone number through its reciprocal.
            value = torch.full((1,) * len(problem.shape), scalar, dtype=dtype, device=device)
        elif step.op in ("block_max", "tensor_max"):
            value = _largest(args[0].expand(problem.shape), problem.blocks if step.op == "block_max" else problem.shape)
        elif step.op == "row_sum":
            value = args[0].expand(problem.shape).sum(-1, keepdim=True)
        elif step.op == "convert":
            value = args[0].to(dtype)
        elif step.op == "bitcast":
            value = args[0].view(dtype)
        elif step.op == "round_to":
            value = _reference.decode(_reference.encode(args[0], step.constant), step.constant, 0)
        else:
            value = (_RENAMED.get(step.op) or getattr(torch, step.op))(*args)
        values.append(value)


def _grid(tensor: torch.Tensor, access: Access, shape: tuple[int, ...]) -> torch.Tensor:
    sizes = [-(-size // block) for size, block in zip(shape, access.blocks, strict=True)]
    return tensor.detach().as_strided(sizes, access.strides)


def _spread(grid: torch.Tensor, blocks: Sequence[int], shape: Sequence[int]) -> torch.Tensor:
    for axis, (size, block) in enumerate(zip(shape, blocks, strict=True)):
        if 1 < block < size:
            grid = grid.index_select(axis, torch.arange(size, device=grid.device) // block)
    return grid


def _load(tensor: torch.Tensor, access: Access, shape: tuple[int, ...]) -> torch.Tensor:
    grid, blocks, storage = _grid(tensor, access, shape), access.blocks, access.storage
    if storage in PACKED:
        grid, blocks = _reference.decode(grid, storage, shape[-1]), (*blocks[:-1], 1)
    elif storage in ("uint8", "uint16"):
        grid = grid.view(getattr(torch, storage))
    return _spread(grid.to(_TYPES[VALUE_TYPES[storage]]), blocks, shape)


def _store(tensor: torch.Tensor, access: Access, values: torch.Tensor) -> None:
    grid, storage = _grid(tensor, access, values.shape), access.storage
    blocks = (*access.blocks[:-1], 1) if storage in PACKED else access.blocks
    values = values[tuple(slice(None, None, block) for block in blocks)]
    bits = grid.view(_BITS[grid.itemsize])
    if storage in PACKED or (VALUE_TYPES[storage] == "f32" and storage != "f32"):
        values = _reference.encode(values, storage)
    bits.copy_(values.view(bits.dtype) if values.is_floating_point() else values)


def _largest(values: torch.Tensor, blocks: Sequence[int]) -> torch.Tensor:
    bits = values.view(torch.int32) & 0x7FFFFFFF
    for axis, block in enumerate(blocks):
        along = bits.movedim(axis, -1)
        bits = F.pad(along, (0, -along.shape[-1] % block)).unflatten(-1, (-1, block)).amax(-1).movedim(-1, axis)
    return _spread(bits.view(torch.float32), blocks, values.shape)
