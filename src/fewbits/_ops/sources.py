"""An elementwise operand (a tensor, a QTensor or a `fuse`) on its way through an operator.

It is flattened into tensors, numbers and one word, from which its shape and its part of a program are read back.
The word is `function|count of numbers|part|part...`, and a part is "plain" or a format.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fewbits import _rules
from fewbits._checks import FLOATS, check_floats
from fewbits._formats import ELEMENTS, Format, as_format, block_sizes, canonical
from fewbits._fusion import Fused, check_operand, inline
from fewbits._kernels.problems import Access, Strided
from fewbits._program import PACKED, STORAGES, Node, load, number
from fewbits._qtensor import QTensor, check_parts, is_odd, logical_shape

Source = torch.Tensor | QTensor | Fused
ABSENT, PLAIN, ODD = "-", "plain", "/odd"
PARTS = ("data", "scale", "zero_point", "global_scale")


def flatten_source(name: str, source: Any, tensors: list[Any], numbers: list[float]) -> str:
    """Appends an operand's tensors and numbers, and returns its word."""
    if isinstance(source, torch.Tensor):
        check_floats(name, source)
        tensors.append(source)
        return "|0|plain"
    if isinstance(source, QTensor):
        return "|0|" + _flatten_part(source, tensors)
    if not isinstance(source, Fused):
        raise TypeError(f"{name} is a {type(source).__name__}; it must be a tensor, a QTensor or a fuse")
    check_operand(name, source)
    numbers.extend(source.numbers)
    return "|".join([source.text, str(len(source.numbers)), *[_flatten_part(t, tensors) for t in source.tensors]])


def _flatten_part(part: torch.Tensor | QTensor, tensors: list[Any]) -> str:
    if isinstance(part, torch.Tensor):
        tensors.append(part)
        return PLAIN
    tensors.extend([part.data, part.scale, part.zero_point, part.global_scale])
    return canonical(part.format) + ODD if is_odd(part.format, part.shape) else canonical(part.format)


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
    return tuple(torch.broadcast_shapes(*(_take_part(part, tensors)[1] for part in word.split("|")[2:])))


def _take_part(part: str, tensors: Iterator[Any]) -> tuple[Format | None, tuple[int, ...], list[Any]]:
    if part == PLAIN:
        tensor = next(tensors)
        return None, tuple(tensor.shape), [tensor]
    format, taken = as_format(part.removesuffix(ODD)), [next(tensors) for _ in PARTS]
    shape = tuple(logical_shape(taken[0], format, part.endswith(ODD)))
    if isinstance(taken[0], torch.Tensor):
        check_parts(format, shape, *taken)
    return format, shape, taken


class Wiring:
    """Gives a call's tensors and numbers their places in a `Map`, in the order in which they were flattened."""

    def __init__(self, shape: Sequence[int], layouts: Sequence[Strided | None]) -> None:
        self.shape = tuple(max(size, 1) for size in shape) or (1,)
        self.accesses: list[Access | None] = []
        self.numbers = 0
        self.blocks = (1,) * len(self.shape)  # of the last grid of scales
        self._layouts = layouts

    def number(self) -> Node:
        self.numbers += 1
        return number(self.numbers - 1)

    def tensor(self, blocks: Sequence[int] = (), storage: str | None = None) -> Node | None:
        """The load of the next tensor, if there is one. Axes of size 1 and missing axes broadcast."""
        layout = self._layouts[len(self.accesses)]
        self.accesses.append(layout and self._access(layout, blocks, storage or STORAGES[layout.dtype]))
        return (access := self.accesses[-1]) and load(len(self.accesses) - 1, access.storage)

    def quantized(self, format: Format, shape: Sequence[int]) -> list[Any]:
        """The loads of the next four tensors, which are a QTensor's."""
        data = self.tensor(storage=ELEMENTS[format.element].storage)
        blocks = block_sizes(format, shape)
        self.blocks = self._along_axes(blocks) if len(shape) and tuple(shape) == self.shape else self.blocks
        return [data, *(self.tensor(blocks) for _ in PARTS[1:])]

    def source(self, name: str, word: str) -> Node:
        """The value of the next operand, as f32."""
        function, count, *parts = word.split("|")
        values: list[Any] = []
        for part in parts:
            format, shape, _ = _take_part(part, iter(self._layouts[len(self.accesses) :]))
            if format is None:
                values.append(self.tensor())
            elif ELEMENTS[format.element].packed and shape[-1] == 1 < self.shape[-1]:
                raise ValueError(
                    f"{name} broadcasts {format} along its last axis, where 4-bit data is packed; dequantize it first"
                )
            else:
                values.append(_rules.dequantized(_rules.Parts(*self.quantized(format, shape)), format))
        return (inline(function, values, [self.number() for _ in range(int(count))]) if function else values)[0]

    def _along_axes(self, blocks: Sequence[int]) -> tuple[int, ...]:
        return (1,) * (len(self.shape) - len(blocks)) + tuple(blocks)

    def _access(self, layout: Strided, blocks: Sequence[int], storage: str) -> Access:
        missing = len(self.shape) - len(layout.shape)
        counts, strides = (1,) * missing + tuple(layout.shape), (0,) * missing + tuple(layout.strides)
        axes = [
            (size, 0) if count <= 1 else (block, stride)
            for size, count, block, stride in zip(self.shape, counts, self._along_axes(blocks), strides, strict=True)
        ]
        if storage in PACKED:
            axes[-1] = (2, strides[-1])
        return Access(layout, storage, tuple(block for block, _ in axes), tuple(stride for _, stride in axes))
