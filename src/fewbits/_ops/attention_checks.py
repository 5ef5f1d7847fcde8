"""What attention and its pages accept."""

from collections.abc import Sequence
from typing import Any

import torch

from fewbits._checks import FLOATS, broadcasts, check_floats, check_shape
from fewbits._formats import Format
from fewbits._kernels.problems.attention import (
    LARGEST_KEY,
    LARGEST_VALUE,
    LONGEST,
    AttentionInputs,
)
from fewbits._qtensor import QTensor, check_parts

Tensor = torch.Tensor
DENSE, PACKED = ("batch", "heads", "length", "size"), ("tokens", "heads", "size")
PAGES = ("pages", "heads", "page size", "size")
_ELEMENTS = ("e4m3", "e5m2", "int8")


def parts_of(name: str, operand: Any, axes: Sequence[str]) -> tuple[Tensor, Tensor | None, Format | None]:
    if isinstance(operand, Tensor):
        check_floats(name, operand)
        data, scale, format = operand, None, None
    elif isinstance(operand, QTensor):
        data, scale, format = operand.data, operand.scale, operand.format
        if format.element not in _ELEMENTS or format.zero_point or format.scale in ("f64", "f16", "bf16"):
            raise ValueError(f"{name} is {format}; it must be FP8 or int8, with f32 or e8m0 scales and no zero point")
    else:
        raise TypeError(f"{name} is a {type(operand).__name__}; it must be a tensor or a QTensor")
    if data.ndim != len(axes):
        raise ValueError(f"{name} has shape {tuple(data.shape)}; it must be [{', '.join(axes)}]")
    return data, scale, format


def check_operands(given: AttentionInputs, sides: Sequence[tuple[Any, Any, Format | None]]) -> None:
    q, k, v, is_paged = given.q, given.k, given.v, given.table is not None
    names = ("q", "k_pages", "v_pages") if is_paged else "qkv"
    check_shape(names[1], k.shape, ((k if is_paged else q).shape[0], k.shape[1], k.shape[2], q.shape[-1]))
    check_shape(names[2], v.shape, (*k.shape[:3], v.shape[3]))
    if q.shape[1] and (not k.shape[1] or q.shape[1] % k.shape[1]):
        raise ValueError(f"q has {q.shape[1]} heads; it must have a multiple of the {k.shape[1]} heads of {names[1]}")
    plain, limits = None, (LARGEST_KEY, LARGEST_KEY, LARGEST_VALUE)
    for name, (data, scale, format), largest in zip(names, sides, limits, strict=True):
        if not 0 < data.shape[-1] <= largest:
            raise ValueError(f"{name} has heads of size {data.shape[-1]}; they must have from 1 to {largest}")
        if (tokens := data.shape[2 if data.ndim == 4 else 0]) > LONGEST:
            raise ValueError(f"{name} has {tokens} tokens; it must have at most {LONGEST}")
        if format is None:
            plain = plain or (name, data.dtype)
            if data.dtype != plain[1]:
                raise TypeError(f"{name} has dtype {data.dtype}; it must have {plain[1]}, like {plain[0]}")
        else:
            check_scales(name, data, scale, format)


def check_scales(name: str, data: Tensor, scale: Tensor, format: Format) -> None:
    check_parts(format, data.shape, data, scale, None, None)
    if scale.ndim and scale.shape[-1] != 1:
        raise ValueError(f"{name} is {format}; one scale must cover all {data.shape[-1]} elements of a head's token")


def check_table(given: AttentionInputs) -> None:
    for name, tensor in (("table", given.table), ("starts", given.starts), ("lengths", given.lengths)):
        if tensor.dtype != torch.int32:
            raise TypeError(f"{name} has dtype {tensor.dtype}; it must have torch.int32")
    if given.table.ndim != 2:
        raise ValueError(f"table has shape {tuple(given.table.shape)}; it must be [requests, pages of the longest]")
    check_shape("starts", given.starts.shape, (given.table.shape[0] + 1,))
    if not given.k.shape[2]:
        raise ValueError(f"k_pages has shape {tuple(given.k.shape)}; a page must hold at least one token")
    if (tokens := given.table.shape[1] * given.k.shape[2]) > LONGEST:
        raise ValueError(f"table has room for {tokens} tokens in a request; it must have room for at most {LONGEST}")


def check_requests(given: AttentionInputs, window: int) -> None:
    """Of the values, which only a CPU can read without waiting."""
    (pages, _, page, _), table, starts, lengths = given.k.shape, given.table, given.starts, given.lengths
    edges = [0, *starts.tolist(), len(given.q)]
    if wrong := [i for i in range(len(starts) + 1) if edges[i] > edges[i + 1]]:
        i = min(wrong[0], len(starts) - 1)
        raise ValueError(f"starts[{i}] is {edges[i + 1]}; starts must not fall, and must be from 0 to {edges[-1]}")
    room = table.shape[1] * page
    if wrong := [i for i, each in enumerate(lengths.tolist()) if not 0 <= each <= room]:
        raise ValueError(
            f"lengths[{wrong[0]}] is {int(lengths[wrong[0]])}; it must be from 0 to the table's {room} tokens"
        )
    queries, firsts = starts.diff()[:, None], torch.arange(0, room, page, device=table.device)
    used = (firsts < lengths[:, None]) & (queries > 0)
    if window:
        used &= firsts + page > lengths[:, None] - queries + 1 - window
    for request, place in (used & ((table < 0) | (table >= pages))).nonzero()[:1].tolist():
        number = int(table[request, place])
        raise ValueError(f"table[{request}, {place}] is {number}; a page in use must be from 0 to {pages - 1}")


def check_mask(mask: Tensor, shape: tuple[int, ...]) -> None:
    if mask.dtype != torch.bool and mask.dtype not in FLOATS:
        raise TypeError(f"mask has dtype {mask.dtype}; it must be bool, or float32, float16 or bfloat16 to be added")
    if not broadcasts(tuple(mask.shape), shape):
        raise ValueError(f"mask has shape {tuple(mask.shape)}; it must broadcast to {shape}")
