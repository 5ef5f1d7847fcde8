"""A mixture of experts, and the way of tokens to the experts and back."""

from typing import Any

import torch
from torch import Tensor

from fewbits._formats import Format
from fewbits._qtensor import QTensor
from fewbits._reference.operations import exact, glu, quantize


def moe(
    x: Tensor | QTensor,
    gate_up: Tensor | QTensor,
    down: Tensor | QTensor,
    index: Tensor,
    weights: Tensor,
    *,
    input_format: Format | str | None = None,
    hidden_format: Format | str | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    **glu_options: Any,
) -> Tensor:
    """In float64, but for the hidden values, which are rounded to float32 and then to their format."""

    def project(rows: Tensor | QTensor, w: Tensor | QTensor, bias: Tensor | None) -> Tensor:
        values = exact(rows)
        result = values.new_empty(len(values), w.shape[1])
        for each in expert.unique().tolist():
            result[expert == each] = values[expert == each] @ exact(w[each]).T
        return result if bias is None else result + bias[expert]

    token, choice = torch.where((index >= 0) & (index < len(down)))
    expert = index[token, choice]
    x = x if input_format is None else quantize(exact(x).float(), input_format)
    hidden = glu(*project(x[token], gate_up, gate_up_bias).chunk(2, -1), **glu_options)
    rows = project(hidden if hidden_format is None else quantize(hidden, hidden_format), down, down_bias)
    return rows.new_zeros(x.shape).index_add_(0, token, rows * weights[token, choice, None])


def sort_pairs(index: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Each choice's row in a stable sort by expert, and the experts' `offs`. An unknown expert gets the row count."""
    known = (index >= 0) & (index < experts)
    ordered, order = torch.where(known, index, experts).flatten().long().sort(stable=True)
    places = torch.where(known, order.argsort().view(index.shape), index.numel())
    return places.int(), torch.searchsorted(ordered, torch.arange(experts, device=index.device), right=True).int()


def scatter_rows(rows: Tensor, places: Tensor) -> Tensor:
    """Each token's row at each of its places, and zeros elsewhere."""
    pairs = places.numel()
    return rows.new_zeros(pairs + 1, rows.shape[1]).index_put_((places,), rows[:, None])[:pairs]


def combine_rows(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """Each token's weighted sum, in float32 and in the order of its choices."""
    total = rows.new_zeros(len(places), rows.shape[1], dtype=torch.float32)
    for place, weight in zip(places.T, weights.T.float(), strict=True):
        term = weight[:, None] * rows[place.clamp(max=len(rows) - 1)].float()
        total += torch.where(place[:, None] < len(rows), term, 0)
    return total
