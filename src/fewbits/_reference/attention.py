"""The twin of `attention`, in float64. It holds every score at once."""

import torch

from fewbits._qtensor import QTensor
from fewbits._reference.operations import exact

Tensor = torch.Tensor


def attention(
    q: Tensor | QTensor,
    k: Tensor | QTensor,
    v: Tensor | QTensor,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    lengths: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    (batch, heads, queries, size), count = q.shape, k.shape[2]
    keys, values = (exact(each).repeat_interleave(heads // each.shape[1], 1) for each in (k, v))
    scores = exact(q) @ keys.mT * (size**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    columns = torch.arange(count, device=q.device)
    used = count if lengths is None else lengths.clamp(0, count).view(batch, 1, 1, 1)
    behind = used - queries + torch.arange(queries, device=q.device)[:, None] - columns
    allowed = (columns < used) & ((behind >= 0) | (not causal)) & (behind < (window or torch.inf))
    if mask is not None and mask.dtype == torch.bool:
        allowed = allowed & mask
    elif mask is not None:
        scores = scores + mask
    sink = scores.new_full((heads,), -torch.inf) if sinks is None else sinks.double()
    scores = torch.cat([scores.where(allowed, -torch.inf), sink.view(heads, 1, 1).expand(batch, -1, queries, 1)], -1)
    weights = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
    return weights[..., :-1] @ values.where(columns[:, None] < used, 0)
