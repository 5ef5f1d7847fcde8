"""Argument checks that every layer words the same way."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

FLOATS = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(choices)}")


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; it must be True or False")


def check_tensor(name: str, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a tensor")
    # Dynamo takes no sparse tensor, and forbids asking for a layout in a backward pass.
    if value.is_nested or not (is_dynamo_compiling() or value.layout is torch.strided):
        raise TypeError(f"{name} is a sparse or nested tensor; it must be a dense one")


def check_module(name: str, value: Any) -> None:
    if not isinstance(value, torch.nn.Module):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a torch.nn.Module")


def check_float_dtype(name: str, dtype: Any) -> None:
    if not isinstance(dtype, torch.dtype) or dtype not in FLOATS:
        raise TypeError(f"{name} is {dtype!r}; it must be torch.float32, torch.float16 or torch.bfloat16")


def check_floats(name: str, value: Any) -> None:
    check_tensor(name, value)
    if value.dtype not in FLOATS:
        check_float_dtype(f"the dtype of {name}", value.dtype)


def check_device(name: str, device: torch.device, other_name: str, other: torch.device) -> None:
    if device != other:
        raise ValueError(f"{name} is on {device}; it must be on {other}, like {other_name}")


def check_shape(name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if tuple(shape) != tuple(expected):
        raise ValueError(f"{name} has shape {tuple(shape)}; it must have shape {tuple(expected)}")


def broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(a == 1 or a == b for a, b in zip(shape[::-1], to[::-1], strict=False))


def output_dtype(name: str, asked: Any, out: Any, default: torch.dtype) -> torch.dtype:
    """The dtype of a result, from the argument called `name` and from `out`, which must agree."""
    if asked is not None:
        check_float_dtype(name, asked)
    if out is None:
        return default if asked is None else asked
    check_floats("out", out)
    if asked is not None and asked != out.dtype:
        raise ValueError(f"out has dtype {out.dtype}; it must have {asked}, which {name} asks for")
    return out.dtype


def check_number(name: str, value: Any, least: float = -math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a number")
    if not value >= least:
        raise ValueError(
            f"{name} is {value}; it must be a number" + ("" if least == -math.inf else f", at least {least}")
        )
    return float(value)


def check_axis(name: str, value: Any, rank: int) -> int:
    """The axis, counted from the first. As in PyTorch, a tensor without axes is taken to have one."""
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be an integer")
    count = max(rank, 1)
    if not -count <= value < count:
        raise ValueError(f"{name} is {value}; it must be from {-count} to {count - 1}, since x has {rank} axes")
    return list(range(count))[value]  # which makes a symbolic integer a constant
