"""The fused sampler's work on a CPU. It is in NumPy, since each of PyTorch's operators waits for all its threads."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewbits.integrations._generation.sampling_rules import NO_DISTRIBUTION, Rules


class HostSampler:
    """It is called as `Sampler` is. Only the tokens that top-k leaves are sorted."""

    def __init__(self, rules: Rules) -> None:
        self._rules, self._bans = rules, [(tokens.long().numpy().ravel(), until) for tokens, until in rules.bans]
        self._ends = set() if rules.end_tokens is None else set(rules.end_tokens.tolist())

    def __call__(self, logits: Tensor, text: Tensor, length: int, unfinished: Tensor, tokens: Tensor) -> None:
        rules, columns, going = self._rules, text.numpy(), unfinished.numpy()
        noise = torch.empty(logits.shape, dtype=torch.float32, device="cpu").exponential_() if rules.draws else None
        for row, scores in enumerate(_as_floats(logits)):
            self._process(scores, columns[row, :length])
            token = int(scores.argmax() if noise is None else self._draw(scores, noise.numpy()[row]))
            if self._ends and not going[row]:
                token = int(rules.pad)  # type: ignore[arg-type]
            going[row] &= token not in self._ends
            columns[row, length] = tokens.numpy()[row] = token

    def _process(self, scores: Any, so_far: Any) -> None:
        def known(tokens: Any) -> Any:
            return tokens[(tokens >= 0) & (tokens < len(scores))]

        if (first := self._rules.first_penalized) < len(so_far):
            seen, penalty = known(so_far[int(first) :]), np.float32(self._rules.named["penalty"].penalty)
            scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
        for tokens, until in self._bans:
            if len(so_far) < until:
                scores[known(tokens)] = -np.inf

    def _draw(self, scores: Any, noise: Any) -> Any:
        named = self._rules.named
        if "temperature" in named:
            with np.errstate(over="ignore"):
                scores /= np.float32(named["temperature"].temperature)
        if not np.isfinite(largest := scores.max()):
            raise RuntimeError(NO_DISTRIBUTION)
        dropped = len(scores) - named["top_k"].top_k if "top_k" in named else 0
        left = np.flatnonzero(scores >= np.partition(scores, dropped)[dropped] if dropped > 0 else scores > -np.inf)
        scores = scores[left]
        shares = np.exp(scores - largest)
        if "top_p" in named:
            ascending = np.sort(scores)
            totals = np.exp(ascending - largest).cumsum(dtype=np.float64)
            dropped = min(totals.searchsorted((1 - named["top_p"].top_p) * totals[-1], "right"), len(left) - 1)
            least = ascending[dropped]
            shares[scores < least] = 0
            shares[np.flatnonzero(scores == least)[: dropped - ascending.searchsorted(least)]] = 0
        if "min_p" in named:
            shares[shares < np.float32(named["min_p"].min_p)] = 0
        return left[(shares / noise[left]).argmax()]


def _as_floats(logits: Tensor) -> Any:
    """A copy."""
    if logits.dtype == torch.bfloat16:
        return (logits.view(torch.uint16).numpy().astype(np.uint32) << 16).view(np.float32)
    return logits.numpy().astype(np.float32)
