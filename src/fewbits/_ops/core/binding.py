"""Binding a call to its tensors' layouts, on the way to a problem.

Only the `Access`es depend on sizes. The programs are `kept`, so a new row count builds none.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fewbits._formats import ELEMENTS, block_sizes
from fewbits._ir import PACKED, STORAGES, Node, Program, accumulator, constant, flatten, kept, load
from fewbits._kernels.problems import NOTHING_TO_DO, Access, Map, Plan, Strided, in_sequence, strided
from fewbits._ops.core import backends
from fewbits._ops.core.backends import ExecContext
from fewbits._ops.core.operands import Dtypes, OperandSpec, values_of
from fewbits._ops.core.outputs import Output, stores_of

ZERO, ACCUMULATOR = constant(0, "f32"), accumulator(0)
loaded = kept(load)


@kept
def program_of(*roots: Node) -> Program:
    return flatten(roots)


class Binding:
    """A plan runs on the inputs, the outputs, any scratch tensors, and then the numbers."""

    def __init__(
        self, context: ExecContext, inputs: Sequence[Strided | None], outputs: Sequence[Strided], numbers: int
    ) -> None:
        self.context, self.numbers = context, numbers
        self.layouts: list[Any] = [*inputs, *outputs]
        self.accesses: list[Access | None] = [None] * len(self.layouts)
        self.dtypes: Dtypes = tuple([each and each.dtype for each in inputs])
        self.first_scratch = len(self.layouts)

    def slot_of(self, output: Output) -> int:
        return len(self.dtypes) + output.slot

    def over(self, shape: Sequence[int]) -> "Binding":
        """Sets the shape against which the next tensors broadcast."""
        self._sizes = tuple(shape)
        self.shape = tuple([size or 1 for size in shape]) or (1,)
        self.blocks = (1,) * len(self.shape)  # of the last grid of scales
        return self

    def place(self, slot: int, blocks: Sequence[int] = (), storage: str | None = None) -> Any:
        """The `Access` of a tensor, or None if it is absent. Axes of size 1 and missing axes broadcast."""
        if (layout := self.layouts[slot]) is None:
            return None
        missing, storage = len(self.shape) - len(layout.shape), storage or STORAGES[layout.dtype]
        sizes, strides = list(self._along_axes(blocks)), [0] * missing + list(layout.strides)
        for axis, count in enumerate((1,) * missing + tuple(layout.shape)):
            if count <= 1:
                sizes[axis], strides[axis] = self.shape[axis], 0
        if storage in PACKED:
            sizes[-1], strides[-1] = 2, layout.strides[-1]
        assert missing >= 0 and len(sizes) == len(strides)
        self.accesses[slot] = Access(layout, storage, tuple(sizes), tuple(strides))
        return self.accesses[slot]

    def load(self, slot: int, blocks: Sequence[int] = (), storage: str | None = None) -> Node:
        return loaded(slot, self.place(slot, blocks, storage).storage)

    def scratch(self) -> int:
        """The slot of a further tensor: contiguous f32, in the present shape."""
        self.layouts.append(strided(torch.empty(self.shape, dtype=torch.float32, device="meta")))
        self.accesses.append(None)
        self.place(len(self.layouts) - 1)
        return len(self.layouts) - 1

    def read(self, operand: OperandSpec, accumulators: tuple[Node, ...] = ()) -> tuple[Node, ...]:
        """The value of an operand, or the results of an epilogue."""
        for part in operand.parts:
            if part.format is None:
                self.place(part.slot)
                continue
            element, shape = ELEMENTS[part.format.element], part.shape(self.layouts)
            if element.packed and shape[-1] == 1 < self.shape[-1]:
                raise ValueError(
                    f"{operand.name} broadcasts {part.format} along its last axis, where 4-bit data is packed; "
                    "dequantize it first"
                )
            blocks = block_sizes(part.format, shape)
            self.blocks = self._along_axes(blocks) if shape == self.shape else self.blocks
            self.place(part.slot, storage=element.storage)
            for slot in part.slots[1:]:
                self.place(slot, blocks)
        return values_of(operand, self.dtypes, accumulators)

    def write(self, output: Output, value: Node, has_rows: bool = True) -> tuple[Node, ...]:
        """The stores of a result. Unless it `has_rows` of the batch, `batch_invariant` asks nothing of it."""
        if has_rows and self.context.settings.batch_invariant and output.block_in_row(self._sizes) is None:
            raise ValueError(
                f"{output.format} computes a scale from several rows; with batch_invariant=True the format "
                "must have scales for each row, or a Calibrated must give those that span rows"
            )
        # A block that spans an empty axis still has a scale: that of zeros.
        stores = stores_of(output, self.dtypes, ZERO if 0 in self._sizes else value)
        if output.format is None:
            self.place(self.slot_of(output))
            return stores
        blocks = block_sizes(output.format, self._sizes)
        self.blocks = blocks or (1,)
        for part in output.parts:
            self.place(part.slot, () if part in output.noise else blocks)
        data, *parameters = stores
        self.place(data.constant, storage=ELEMENTS[output.format.element].storage)
        for parameter in parameters:
            self.place(parameter.constant, blocks)
        return stores

    def map(self, stores: Iterable[Node]) -> Map:
        """The problem that makes these stores, less those to empty tensors."""
        program = program_of(*[each for each in stores if 0 not in self.layouts[each.constant].shape])
        return Map(self.shape, self.blocks, tuple(self.accesses), self.numbers, program).without_unused()

    def plan(self, problem: Any) -> Plan:
        is_empty = isinstance(problem, Map) and not problem.program
        return NOTHING_TO_DO if is_empty else backends.plan(problem, self.context)

    def in_sequence(self, plans: Sequence[Plan], zeroed: Sequence[int] = ()) -> Plan:
        """All the plans, with their scratch tensors. A second one quantizes what the first could not."""
        whole = in_sequence(plans, self.first_scratch, self.layouts[self.first_scratch :], zeroed)
        cause = "a scale covers more than a tile, so the result is quantized by a pass of its own"
        return whole.because(cause) if len(self.layouts) > self.first_scratch else whole

    def _along_axes(self, blocks: Sequence[int]) -> tuple[int, ...]:
        return (1,) * (len(self.shape) - len(blocks)) + tuple(blocks)
