"""Giving a call's tensors and numbers their places in programs, in the order in which they were flattened."""

from collections.abc import Iterable, Sequence
from typing import Any

from fewbits import _quant as _rules
from fewbits._formats import ELEMENTS, Format, block_sizes
from fewbits._fusion import inline
from fewbits._ir import PACKED, STORAGES, Node, flatten, load, number, store
from fewbits._kernels.problems import Access, Map, Strided
from fewbits._ops.core.operands import PARTS, take_part


class Wiring:
    """Hands out the inputs, the outputs and the numbers one after another."""

    def __init__(self, inputs: Sequence[Strided | None], outputs: Sequence[Strided]) -> None:
        self.layouts = [*inputs, *outputs]
        self.accesses: list[Access | None] = [None] * len(self.layouts)
        self.next_input, self._next_output, self.numbers = 0, len(inputs), 0
        self.over(())

    def over(self, shape: Sequence[int]) -> "Wiring":
        """Sets the shape against which the next tensors broadcast."""
        self.shape = tuple(max(size, 1) for size in shape) or (1,)
        self.blocks = (1,) * len(self.shape)  # of the last grid of scales
        return self

    def number(self) -> Node:
        self.numbers += 1
        return number(self.numbers - 1)

    def tensor(self, blocks: Sequence[int] = (), storage: str | None = None) -> Node | None:
        """The load of the next input, if there is one. Axes of size 1 and missing axes broadcast."""
        self.next_input += 1
        access = self._place(self.next_input - 1, blocks, storage)
        return access and load(self.next_input - 1, access.storage)

    def store(self, value: Node, blocks: Sequence[int] = (), storage: str | None = None) -> Node:
        """The store to the next output."""
        self._next_output += 1
        self._place(self._next_output - 1, blocks, storage)
        return store(self._next_output - 1, value)

    def scratch(self, layout: Strided) -> int:
        """The number of a further tensor, which the plan must supply after the outputs."""
        self.layouts.append(layout)
        self.accesses.append(None)
        self._place(len(self.layouts) - 1, (), None)
        return len(self.layouts) - 1

    def quantized(self, format: Format, shape: Sequence[int]) -> list[Any]:
        """The loads of the next four tensors, which are a QTensor's."""
        data = self.tensor(storage=ELEMENTS[format.element].storage)
        blocks = block_sizes(format, shape)
        self.blocks = self._along_axes(blocks) if len(shape) and tuple(shape) == self.shape else self.blocks
        return [data, *(self.tensor(blocks) for _ in PARTS[1:])]

    def source(self, name: str, word: str, accumulators: Sequence[Node] = ()) -> list[Node]:
        """The results of the next operand or epilogue, as f32."""
        function, count, *parts = word.split("|")
        values: list[Any] = list(accumulators)
        for part in parts:
            format, shape, _ = take_part(part, iter(self.layouts[self.next_input :]))
            if format is None:
                values.append(self.tensor())
            elif ELEMENTS[format.element].packed and shape[-1] == 1 < self.shape[-1]:
                raise ValueError(
                    f"{name} broadcasts {format} along its last axis, where 4-bit data is packed; dequantize it first"
                )
            else:
                values.append(_rules.dequantized(_rules.Parts(*self.quantized(format, shape)), format))
        return inline(function, values, [self.number() for _ in range(int(count))]) if function else values

    def map(self, stores: Iterable[Node]) -> Map:
        """The problem that makes these stores, less those to empty tensors."""
        program = flatten(each for each in stores if (layout := self.layouts[each.constant]) and layout.span)
        return Map(self.shape, self.blocks, tuple(self.accesses), self.numbers, program).without_unused()

    def _along_axes(self, blocks: Sequence[int]) -> tuple[int, ...]:
        return (1,) * (len(self.shape) - len(blocks)) + tuple(blocks)

    def _place(self, tensor: int, blocks: Sequence[int], storage: str | None) -> Access | None:
        if (layout := self.layouts[tensor]) is None:
            return None
        missing, storage = len(self.shape) - len(layout.shape), storage or STORAGES[layout.dtype]
        counts, strides = (1,) * missing + tuple(layout.shape), (0,) * missing + tuple(layout.strides)
        axes = [
            (size, 0) if count <= 1 else (block, stride)
            for size, count, block, stride in zip(self.shape, counts, self._along_axes(blocks), strides, strict=True)
        ]
        if storage in PACKED:
            axes[-1] = (2, strides[-1])
        self.accesses[tensor] = Access(layout, storage, *map(tuple, zip(*axes, strict=True)))
        return self.accesses[tensor]
