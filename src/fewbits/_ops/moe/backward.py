"""The steps of a mixture's backward pass, on rows that are sorted by expert and padded.

Each expert's rows are followed by zeros up to a multiple of `K_GROUP_UNIT`. They are then whole steps of the weight
gradient, and no usual block of scales or Hadamard group holds the tokens of two experts.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fewbits._fusion import Fused, fuse, inline
from fewbits._fusion.autodiff import differentiated
from fewbits._ir import Node, where
from fewbits._kernels.problems import K_GROUP_UNIT
from fewbits._ops.cast.quantize import dequantize
from fewbits._ops.core import library
from fewbits._ops.core.elementwise_op import Producer
from fewbits._ops.core.library import Numbers, StaticArgs
from fewbits._ops.core.operands import flatten_quantized, unflatten_quantized
from fewbits._ops.gemm.api import grouped_gemm
from fewbits._ops.gemm.dgrad import slabs
from fewbits._ops.gemm.wgrad import gemm_along_k
from fewbits._ops.moe.by_expert import experts_of_rows
from fewbits._ops.moe.routing import combine
from fewbits._ops.reduce.api import reduce
from fewbits._options import restored, state
from fewbits._qtensor import QTensor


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
    pairs = order.new_full((rows + 1,), count).scatter(0, moved, order)[:rows]  # only the last is written twice
    return Route(padded_starts[1:].int(), places.int().view(index.shape), pairs)


def sum_by_expert(rows: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    """[E, N] in float32: the gradient of a bias."""
    return gemm_along_k(rows.new_ones(1, rows.shape[0]), rows.mT, offs, torch.float32).flatten(1)


def activate(function: Fused, arguments: Sequence[torch.Tensor], kept: torch.Tensor, to: Any) -> Any:
    """The function of the gate and up, or of up alone, with zeros where `kept` is 0."""
    return _apply(function, "value", arguments, kept, None, to, None)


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
        _apply(function, f"{i}", arguments, kept, gradient, None, result[:, half])
    return result


def _apply(function: Fused, wanted: str, arguments: Any, kept: Any, gradient: Any, to: Any, out: Any) -> Any:
    operands = (arguments[0], arguments[1] if len(arguments) > 1 else None, kept, gradient)
    variant = f"{wanted}|{len(function.numbers)}|{function.text}"
    return _activation(operands, to, out, variant=variant, numbers=function.numbers)[0]


def _formula(values: list[Any], number: Callable[[], Node], length: int, variant: str) -> list[Node]:
    (*given, kept, gradient), (wanted, numbers, text) = values, variant.split("|")
    text = text if wanted == "value" else differentiated(text, int(wanted))
    (value,) = inline(text, [each for each in given if each is not None], [number() for _ in range(int(numbers))])
    return [where(kept > 0, value if wanted == "value" else gradient * value, 0)]


def _times(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a * b


def times_experts(gradient: torch.Tensor, weight: QTensor, offs: torch.Tensor) -> torch.Tensor:
    """`times_weight` for each group of rows and its matrix of [E, N, K]."""
    tensors: list[Any] = [gradient, offs]
    constants = (flatten_quantized(weight, tensors, ""),)
    return _times_experts(*library.packed(tensors, constants), [], state.text)[0]


def _allocate(inputs: Any, constants: StaticArgs, *_: Any) -> list[torch.Tensor]:
    return [inputs[0].new_empty(inputs[0].shape[0], unflatten_quantized(constants[0], inputs[2:]).shape[-1])]


def _run(inputs: Any, constants: StaticArgs, numbers: Numbers, settings: str) -> list[torch.Tensor]:
    (gradient, offs), (result,) = inputs[:2], _allocate(inputs, constants)
    with restored(settings), torch.no_grad():
        for run, slab in slabs(unflatten_quantized(constants[0], inputs[2:]), gradient.dtype):
            grouped_gemm(gradient, slab, offs, out=result[:, run])
    return [result]


_activation = Producer("moe_activation", ("gate", "up", "kept", "gradient"), _formula, lambda *shapes: None)
_times_experts = library.register("experts_backward", _run, _allocate)
