"""Experts whose groups are scattered over their rows, each in an order of its own."""

from typing import Any

import torch

from fewbits._checks import check_shape
from fewbits._ops.gather import gather_columns
from fewbits.nn._experts.layer import Experts, by_token

_STORED = "stored_"


class ScatteredExperts(Experts):
    """Its matrices are held with their columns sorted, so under other names than the float module's.

    Each token is put in the order of each expert that it chose. The rows of the gate and up are in the order of down's
    columns, so nothing is moved between the two products.
    """

    order: torch.Tensor  # [E, H]: the input's column for each of the gate's and up's
    hidden_order: torch.Tensor  # [E, I]: likewise for down's

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        x, index, weights = by_token(hidden_states, top_k_index, top_k_weights)
        check_shape("hidden_states", x.shape, (len(index), self.hidden_size))
        rows = gather_columns(x, self.order, index)
        results = super().forward(rows, index.reshape(-1, 1), weights.reshape(-1, 1))
        return results.view(*index.shape, self.hidden_size).sum(1, dtype=results.dtype).view(hidden_states.shape)

    def _decoded(self, dtype: torch.dtype | None = None) -> dict[str, torch.nn.Parameter]:
        found = super()._decoded(dtype)
        first, down = found[self._first].data, found[self._second].data
        for expert, (columns, inner) in enumerate(zip(self.order.argsort(), self.hidden_order.argsort(), strict=True)):
            first[expert] = first[expert].unflatten(0, (-1, len(inner)))[:, inner][..., columns].flatten(0, 1)
            down[expert] = down[expert][:, inner]
        return {name.removeprefix(_STORED): each for name, each in found.items()}

    def _to_float(self, weights: dict[str, torch.nn.Parameter]) -> None:
        _rename(self, self._first.removeprefix(_STORED), "down_proj")
        super()._to_float(weights)


def scatter(layer: Any, order: torch.Tensor, hidden_order: torch.Tensor) -> None:
    """For `Experts` with no biases, whose parameters are [E, N, K] with the gate first."""
    _rename(layer, _STORED + layer._first, _STORED + layer._second)
    layer.__class__ = ScatteredExperts
    layer.register_buffer("order", order)
    layer.register_buffer("hidden_order", hidden_order)


def _rename(layer: Any, first: str, second: str) -> None:
    names = {layer._first: first, layer._second: second}
    layer._parameters = {names.get(name, name): each for name, each in layer._parameters.items()}
    layer._first, layer._second = first, second
