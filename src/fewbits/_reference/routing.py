"""Tokens on their way to the experts and back."""

import torch
from torch import Tensor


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
