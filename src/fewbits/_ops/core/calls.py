"""Finding the operands and the outputs among the fields of any call."""

from typing import Any, NamedTuple

from fewbits._ir import kept
from fewbits._ops.core.operands import Computed, OperandSpec, Stored
from fewbits._ops.core.outputs import Output


class Members(NamedTuple):
    operands: tuple[OperandSpec, ...]  # in the order of the fields
    outputs: tuple[Output, ...]  # in the order of their slots
    input_names: dict[int, str]  # by slot

    @property
    def are_plain(self) -> bool:
        return all(not isinstance(each, Computed) and each.format is None for each in (*self.operands, *self.outputs))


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
