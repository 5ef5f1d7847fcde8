"""An elementwise operand (a tensor, a QTensor or a `fuse`) on its way through an operator.

It is flattened into tensors, numbers and one word, from which its shape and its part of a program are read back.
The word is `function|count of numbers|part|part...`, and a part is "plain" or a format.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fewbits._checks import FLOATS, check_floats
from fewbits._formats import Format, canonical
from fewbits._fusion import Fused, broadcast_shapes, check_operand
from fewbits._qtensor import ODD, QTensor, assemble, check_parts, logical_shape, read_description

Source = torch.Tensor | QTensor | Fused
ABSENT, PLAIN = "-", "plain"
LONE = "|0|"  # how the word of a tensor or a QTensor starts
TENSOR_WORD = LONE + PLAIN
PARTS = ("data", "scale", "zero_point", "global_scale")


def flatten_source(name: str, source: Any, tensors: list[Any], numbers: list[float]) -> str:
    """Appends an operand's tensors and numbers, and returns its word."""
    if isinstance(source, torch.Tensor):
        check_floats(name, source)
        tensors.append(source)
        return TENSOR_WORD
    if isinstance(source, QTensor):
        return flatten_quantized(source, tensors, LONE)
    if not isinstance(source, Fused):
        raise TypeError(f"{name} is a {type(source).__name__}; it must be a tensor, a QTensor or a fuse")
    check_operand(name, source)
    return flatten_fused(source, tensors, numbers)


def flatten_fused(fused: Fused, tensors: list[Any], numbers: list[float]) -> str:
    numbers.extend(fused.numbers)
    return "|".join([fused.text, str(len(fused.numbers)), *[_flatten_part(t, tensors) for t in fused.tensors]])


def _flatten_part(part: torch.Tensor | QTensor, tensors: list[Any]) -> str:
    if isinstance(part, torch.Tensor):
        tensors.append(part)
        return PLAIN
    return flatten_quantized(part, tensors, "")


def flatten_quantized(q: QTensor, tensors: list[Any], start: str) -> str:
    tensors.extend((q.data, q.scale, q.zero_point, q.global_scale))
    return start + canonical(q.format) + ODD if q._odd else start + canonical(q.format)


def unflatten_quantized(word: str, parts: Sequence[Any]) -> QTensor:
    """The inverse of `flatten_quantized` with an empty start."""
    (format, odd), (data, scale, zero_point, global_scale) = read_description(word), parts
    return assemble(data, scale, format, zero_point, global_scale, odd)


def natural_dtype(source: Source) -> torch.dtype:
    """What `to=None` means for an operand."""
    if isinstance(source, QTensor):
        return torch.bfloat16
    return dtype if (dtype := getattr(source, "dtype", torch.float32)) in FLOATS else torch.float32


def tensor_names(name: str, word: str) -> list[str]:
    if word == ABSENT:
        return []
    function, _, *parts = word.split("|")
    labels = [f"{name}.tensors[{i}]" if function else name for i in range(len(parts))]
    suffixes = [[""] if part == PLAIN else [f".{field}" for field in PARTS] for part in parts]
    return [label + suffix for label, each in zip(labels, suffixes, strict=True) for suffix in each]


def source_shape(word: str, tensors: Iterator[Any]) -> tuple[int, ...]:
    """Takes an operand's tensors, or their layouts, and gives its shape."""
    return tuple(broadcast_shapes(part_shapes(word, tensors)))


def part_shapes(word: str, tensors: Iterator[Any]) -> list[tuple[int, ...]]:
    return [take_part(part, tensors)[1] for part in word.split("|")[2:]]


def lone_format(word: str) -> Format | None:
    """The format of an operand that is a QTensor and nothing more."""
    function, _, *parts = word.split("|")
    return None if function or parts[0] == PLAIN else read_description(parts[0])[0]


def take_part(part: str, tensors: Iterator[Any]) -> tuple[Format | None, tuple[int, ...], list[Any]]:
    if part == PLAIN:
        tensor = next(tensors)
        return None, tuple(tensor.shape), [tensor]
    (format, odd), taken = read_description(part), [next(tensors) for _ in PARTS]
    shape = tuple(logical_shape(taken[0], format, odd))
    if isinstance(taken[0], torch.Tensor):
        check_parts(format, shape, *taken)
    return format, shape, taken
