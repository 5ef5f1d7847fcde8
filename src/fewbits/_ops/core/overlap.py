"""Refusing an `out` that shares memory with itself, an input or another output."""

from collections.abc import Sequence
from typing import Any

from fewbits._kernels.problems import Strided


class Overlaps:
    """The checks for one set of layouts, of which only the addresses are left to each call."""

    def __init__(self, names: Sequence[str], inputs: Sequence[Strided | None], outputs: Sequence[Strided]) -> None:
        for name, layout in zip(names[len(inputs) :], outputs, strict=True):
            _check_distinct_elements(name, layout)
        self._names = names
        extents = [(i, t.span * t.dtype.itemsize) for i, t in enumerate([*inputs, *outputs]) if t and t.span]
        self._outputs = [(*extents[n], extents[:n]) for n in range(len(extents)) if extents[n][0] >= len(inputs)]

    def check(self, tensors: Sequence[Any]) -> None:
        for i, size, earlier in self._outputs:
            start = tensors[i].data_ptr()
            for j, other_size in earlier:
                if -size < start - tensors[j].data_ptr() < other_size:
                    name, other = self._names[i], self._names[j]
                    raise ValueError(f"{name} overlaps {other}; it must lie outside the memory that {other} spans")


def _check_distinct_elements(name: str, layout: Strided) -> None:
    reach = 1
    for stride, size in sorted(zip(layout.strides, layout.shape, strict=True)):
        if size > 1 and stride < reach and layout.span:
            raise ValueError(
                f"{name} has strides {layout.strides}, so it overlaps itself; each element needs its own memory"
            )
        reach += (size - 1) * stride
