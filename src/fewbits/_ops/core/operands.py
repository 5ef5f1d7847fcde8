"""What a call says of an operand (a tensor, a QTensor or a `fuse`), and the operand's value in a program.

A *slot* is the position of a tensor among a call's inputs, or of a run-time number among its numbers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fewbits import _quant
from fewbits._checks import FLOATS
from fewbits._formats import ELEMENTS, Format
from fewbits._fusion import Fused, broadcast_shapes, inline
from fewbits._ir import STORAGES, Node, kept, load, number
from fewbits._ops.core.encoding import static
from fewbits._qtensor import QTensor, assemble, logical_shape

Source = torch.Tensor | QTensor | Fused
Inputs = Sequence[Any]  # tensors or their layouts, and None for absent ones
Numbers = Sequence[float]
Shape = tuple[int, ...]
Dtypes = tuple[Any, ...]  # of each input, or None for an absent one
PARTS = ("data", "scale", "zero_point", "global_scale")
EPILOGUE = "epilogue"  # the name of a `Computed` that takes accumulators


@static
class Stored(NamedTuple):
    """A tensor, or with a format the `PARTS` of a QTensor."""

    name: str  # in errors
    slot: int
    format: Format | None = None
    odd: bool = False  # whether the last byte of a row of 4-bit data holds one element

    @property
    def parts(self) -> tuple["Stored", ...]:
        return (self,)

    @property
    def slots(self) -> range:
        return range(self.slot, self.slot + (1 if self.format is None else len(PARTS)))

    def names(self) -> dict[int, str]:
        suffixes = [""] if self.format is None else [f".{part}" for part in PARTS]
        return {slot: self.name + suffix for slot, suffix in zip(self.slots, suffixes, strict=True)}

    def shape(self, inputs: Inputs) -> Shape:
        data = inputs[self.slot]
        return tuple(data.shape if self.format is None else logical_shape(data, self.format, self.odd))

    def qtensor(self, inputs: Inputs) -> QTensor:
        assert self.format
        data, scale, zero_point, global_scale = [inputs[slot] for slot in self.slots]
        return assemble(data, scale, self.format, zero_point, global_scale, self.odd)


@static
class Computed(NamedTuple):
    """A `fuse`."""

    name: str
    function: str  # its `text`
    parts: tuple[Stored, ...]
    numbers: tuple[int, ...]
    dtype: torch.dtype  # its `natural_dtype`

    @property
    def format(self) -> None:
        return None

    def names(self) -> dict[int, str]:
        named = [part._replace(name=f"{self.name}.tensors[{i}]") for i, part in enumerate(self.parts)]
        return {slot: name for part in named for slot, name in part.names().items()}

    def shape(self, inputs: Inputs) -> Shape:
        return tuple(broadcast_shapes([part.shape(inputs) for part in self.parts]))


OperandSpec = Stored | Computed


def natural_dtype(source: Source) -> torch.dtype:
    """What `to=None` means for an operand."""
    if isinstance(source, QTensor):
        return torch.bfloat16
    return dtype if (dtype := getattr(source, "dtype", torch.float32)) in FLOATS else torch.float32


@kept
def values_of(operand: OperandSpec, dtypes: Dtypes, accumulators: tuple[Node, ...] = ()) -> tuple[Node, ...]:
    """Its value, or an epilogue's results."""
    if isinstance(operand, Computed):
        inputs = [*accumulators, *(values_of(part, dtypes)[0] for part in operand.parts)]
        return tuple(inline(operand.function, inputs, [number(slot) for slot in operand.numbers]))
    if operand.format is None:
        return (load(operand.slot, STORAGES[dtypes[operand.slot]]),)
    parameters: list[Any] = [dtypes[slot] and load(slot, STORAGES[dtypes[slot]]) for slot in operand.slots[1:]]
    data = load(operand.slot, ELEMENTS[operand.format.element].storage)
    return (_quant.dequantized(_quant.Parts(data, *parameters), operand.format),)
