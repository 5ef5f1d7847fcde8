"""The steps of a mixture's backward pass, on rows that are sorted by expert and padded.

Each expert's rows are followed by zeros up to a multiple of `K_GROUP_UNIT`. They are then whole steps of the
wgrad, and no usual block of scales or Hadamard group holds the tokens of two experts.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fewbits._fusion import Fused, fuse, inline
from fewbits._fusion.autodiff import differentiated
from fewbits._ir import number, where
from fewbits._kernels.problems import K_GROUP_UNIT
from fewbits._ops.cast.dequantize import dequantize
from fewbits._ops.core.arguments import Arguments
from fewbits._ops.core.encoding import static
from fewbits._ops.core.operands import OperandSpec, natural_dtype
from fewbits._ops.core.operation import ElementwiseOp, Results, Values
from fewbits._ops.core.outputs import Output, resolve, result_of
from fewbits._ops.gemm.backward import grouped_wgrad
from fewbits._ops.moe.by_expert import experts_of_rows
from fewbits._ops.moe.routing import combine
from fewbits._ops.reduce.api import reduce


@static
class ActivationCall(NamedTuple):
    operands: tuple[OperandSpec, ...]  # the gate and up, or up alone
    kept: OperandSpec
    gradient: OperandSpec | None
    function: str  # a `fuse`'s text
    numbers: tuple[int, ...]
    variable: int | None  # the operand whose gradient is wanted, or None for the function's value
    result: Output


class Route(NamedTuple):
    """A pair is one choice of one token."""

    offs: torch.Tensor  # [E] int32
    places: torch.Tensor  # [T, k] int32: each pair's row, or the count of rows if it has no expert
    pairs: torch.Tensor  # [rows]: each row's pair, or T * k if it is padding

    def gather(self, x: torch.Tensor) -> torch.Tensor:
        """The rows of [T, H]."""
        return F.pad(x, (0, 0, 0, 1)).index_select(0, self.pairs // self.places.shape[1])

    def column(self, values: torch.Tensor) -> torch.Tensor:
        """[rows, 1] from a value for each pair."""
        return F.pad(values.flatten(), (0, 1)).index_select(0, self.pairs)[:, None]

    def kept(self) -> torch.Tensor:
        """[rows, 1]: 0 for padding, and otherwise 1."""
        return (self.pairs < self.places.numel()).float()[:, None]

    def owners(self) -> torch.Tensor:
        return experts_of_rows(self.offs, self.pairs.shape[0])

    def sum_by_token(self, rows: torch.Tensor, to: torch.dtype) -> torch.Tensor:
        """The gradient of `gather`."""
        return combine(rows.contiguous(), self.places, rows.new_ones(self.places.shape), to)

    def weighted(self, rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return dequantize(fuse(_times, rows, self.column(weights)), rows.dtype)

    def dots(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """[T, k] in float32: the dot product of each pair's two rows."""
        sums = F.pad(reduce(fuse(_times, a, b), "sum", -1, to=torch.float32), (0, 1))
        return sums.index_select(0, self.places.flatten()).view(self.places.shape)


def route_of(index: torch.Tensor, experts: int) -> Route:
    """A stable sort. The count of rows depends on the shapes alone, and is never 0."""
    count, device = index.numel(), index.device
    rows = (count + (K_GROUP_UNIT - 1) * experts + 1) // K_GROUP_UNIT * K_GROUP_UNIT
    owners, order = torch.where((index >= 0) & (index < experts), index, experts).flatten().int().sort(stable=True)
    starts = torch.searchsorted(owners, torch.arange(experts + 1, dtype=torch.int32, device=device))
    sizes = (starts.diff() + (K_GROUP_UNIT - 1)) // K_GROUP_UNIT * K_GROUP_UNIT
    padded_starts = F.pad(sizes.cumsum(0), (1, 0))
    moved = torch.arange(count, device=device) + (padded_starts - starts).index_select(0, owners)
    moved = torch.where(owners < experts, moved, rows)
    places = torch.zeros_like(order).scatter(0, order, moved)
    return Route(padded_starts[1:].int(), places.int().view(index.shape), pairs_of_rows(moved, order, rows))


def pairs_of_rows(places: torch.Tensor, pairs: torch.Tensor, rows: int) -> torch.Tensor:
    """`Route.pairs`, from each of `pairs`' places."""
    return pairs.new_full((rows + 1,), pairs.numel()).scatter(0, places, pairs)[:rows]  # only the last is written twice


def sum_by_expert(rows: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    """[E, N] in float32: the gradient of a bias."""
    return grouped_wgrad(rows.new_ones(1, rows.shape[0]), rows.mT, offs, torch.float32).flatten(1)


def activate(function: Fused, arguments: Sequence[torch.Tensor], kept: torch.Tensor, to: Any) -> Any:
    """The function of the gate and up, or of up alone, with zeros where `kept` is 0."""
    return _apply(function, None, arguments, kept, None, to, None)


def activation_gradient(
    function: Fused,
    arguments: Sequence[torch.Tensor],
    kept: torch.Tensor,
    gradient: torch.Tensor,
    halves: Sequence[slice],
) -> torch.Tensor:
    """One matrix, with the gradient of each argument of `activate` in its own `halves` of the columns."""
    result = gradient.new_empty(gradient.shape[0], gradient.shape[1] * len(halves))
    for i, half in enumerate(halves):
        _apply(function, i, arguments, kept, gradient, None, result[:, half])
    return result


def _apply(function: Fused, variable: int | None, operands: Any, kept: Any, gradient: Any, to: Any, out: Any) -> Any:
    arguments, shape = Arguments(), operands[0].shape
    call = ActivationCall(
        tuple([arguments.operand(name, each) for name, each in zip(("gate", "up"), operands, strict=False)]),
        arguments.operand("kept", kept),
        None if gradient is None else arguments.operand("gradient", gradient),
        function.text,
        tuple([arguments.number(each) for each in function.numbers]),
        variable,
        arguments.output("out", resolve("to", to, out, natural_dtype(operands[0])), shape, out),
    )
    return result_of(call.result, shape, _activation(call, arguments))


def _formula(call: ActivationCall, value: Values) -> Results:
    text = call.function if call.variable is None else differentiated(call.function, call.variable)
    (result,) = inline(text, [value(each) for each in call.operands], [number(slot) for slot in call.numbers])
    return {call.result: where(value(call.kept) > 0, value(call.gradient) * result if call.gradient else result, 0)}


def _times(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a * b


_activation = ElementwiseOp("moe_activation", _formula)
