"""What a call says of a result, from `to=` and `out=`, and the stores that write it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fewbits import _quant
from fewbits._checks import output_dtype
from fewbits._formats import WHOLE, Format, as_format, axis_blocks, has_global_scale
from fewbits._ir import Node, kept, number, store
from fewbits._ops.core.encoding import static
from fewbits._ops.core.operands import EPILOGUE, Computed, Dtypes, Inputs, OperandSpec, Stored, values_of
from fewbits._qtensor import Calibrated, QTensor, assemble, is_odd, part_names

To = torch.dtype | Format | str | Calibrated | None
Resolved = torch.dtype | Format | Calibrated


@static
class GivenNumber(NamedTuple):
    name: str
    slot: int


@static
class Output(NamedTuple):
    """A tensor, or the parts that a format has."""

    name: str  # in errors
    slot: int  # of its first tensor among the outputs
    to: torch.dtype | Format
    given: tuple[Stored | GivenNumber, ...] = ()  # the parameters that are not computed, named as in `_quant.Given`
    noise: tuple[Stored, ...] = ()  # to round at random: an integer for each row, and one for each column

    @property
    def format(self) -> Format | None:
        return self.to if isinstance(self.to, Format) else None

    @property
    def parts(self) -> tuple[Stored, ...]:
        """Its inputs."""
        return (*self.noise, *(each for each in self.given if isinstance(each, Stored)))

    def names(self) -> dict[int, str]:
        return {each.slot: each.name for each in self.parts}

    def output_names(self) -> list[str]:
        return [f"{self.name}.{part}" for part in part_names(self.format)] if self.format else [self.name]

    def computes(self, parameter: str) -> bool:
        return all(each.name != parameter for each in self.given)

    def allocate(self, shape: Sequence[int], inputs: Inputs) -> list[torch.Tensor]:
        if isinstance(self.to, torch.dtype):
            return [torch.empty(shape, dtype=self.to, device=inputs[0].device)]
        empty = QTensor.empty(shape, self.to, device=inputs[0].device)
        tensors = [getattr(empty, part) for part in part_names(self.to)]
        for each in self.parts:
            if each.name == "global_scale" and inputs[each.slot].numel() != 1:
                tensors[-1] = tensors[-1].new_empty(inputs[each.slot].shape)
        return tensors

    def block_in_row(self, shape: Sequence[int]) -> int | None:
        """How many columns of one row its maximum covers: 0 if it takes none, and None if it covers more rows."""
        if self.format and has_global_scale(self.format) and self.computes("global_scale"):
            return None
        if not (self.format and shape and self.computes("scale")):
            return 0
        *leading, columns = axis_blocks(self.format, len(shape))
        return None if set(leading) - {1} else shape[-1] if columns == WHOLE else min(columns, shape[-1])


def resolve(name: str, to: Any, out: Any, default: torch.dtype) -> Resolved:
    """What the argument called `name` and `out` ask for together."""
    if not isinstance(out, QTensor) and (to is None or isinstance(to, torch.dtype)):
        return output_dtype(name, to, out, default)
    if to is None:
        return out.format
    if isinstance(to, torch.dtype):
        raise TypeError(f"out is a QTensor; it must be a tensor, since {name} is {to}")
    format = to.format if isinstance(to, Calibrated) else as_format(to, name)
    if out is not None:
        check_qtensor("out", out)
        if out.format != format:
            raise ValueError(f"out is {out.format}; it must be {format}, the format asked for")
    return to if isinstance(to, Calibrated) else format


def check_qtensor(name: str, value: Any) -> None:
    if not isinstance(value, QTensor):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a QTensor")


def result_of(output: Output, shape: Sequence[int], tensors: Sequence[torch.Tensor]) -> Any:
    """The tensor or QTensor among an operation's outputs."""
    format, slot = output.to, output.slot
    if not isinstance(format, Format):
        return tensors[slot]
    zero_point = tensors[slot + 2] if format.zero_point else None
    global_scale = tensors[slot + 2] if has_global_scale(format) else None
    return assemble(tensors[slot], tensors[slot + 1], format, zero_point, global_scale, is_odd(format, shape))


@kept
def stores_of(output: Output, dtypes: Dtypes, value: Node) -> tuple[Node, ...]:
    """A program numbers the outputs after the inputs."""
    first = len(dtypes) + output.slot
    if output.format is None:
        return (store(first, value),)
    given = {e.name: values_of(e, dtypes)[0] if isinstance(e, Stored) else number(e.slot) for e in output.given}
    noise = _quant.uniform(*(values_of(each, dtypes)[0] for each in output.noise)) if output.noise else None
    parts = _quant.quantized(value, output.format, _quant.Given(**given), noise)
    return tuple(store(slot, part) for slot, part in enumerate((each for each in parts if each is not None), first))


class Members(NamedTuple):
    """What is found among the fields of any call."""

    operands: tuple[OperandSpec, ...]  # in the order of the fields
    outputs: tuple[Output, ...]  # in the order of their slots
    input_names: dict[int, str]  # by slot

    @property
    def are_plain(self) -> bool:
        """An epilogue is, if its tensors are."""
        operands = [part for each in self.operands for part in (each.parts if each.name == EPILOGUE else (each,))]
        return all(not isinstance(each, Computed) and each.format is None for each in (*operands, *self.outputs))


@kept
def members_of(call: Any) -> Members:
    found = _specs(call)
    operands = tuple(each for each in found if not isinstance(each, Output))
    return Members(operands, outputs_in(call), {slot: name for each in found for slot, name in each.names().items()})


def outputs_in(call: Any) -> tuple[Output, ...]:
    """`Members.outputs`, for where Dynamo is watching."""
    by_slot = {each.slot: each for each in _specs(call) if isinstance(each, Output)}
    return tuple([by_slot[slot] for slot in sorted(by_slot)])


def _specs(value: Any) -> list[Any]:
    if isinstance(value, (Stored, Computed, Output)):
        return [value]
    return [spec for item in value for spec in _specs(item)] if isinstance(value, tuple) else []
