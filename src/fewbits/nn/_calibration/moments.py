"""What a layer's inputs say of how to round its weight."""

from collections.abc import Sequence

import torch

from fewbits._ops.cast.search import column_importance
from fewbits._qtensor import QTensor
from fewbits.nn._calibration.coupling import Coupling
from fewbits.nn._calibration.products import add_product, product
from fewbits.nn._calibration.rounding import factored, round_with_feedback

# How much is damped: a constant, and a multiple of the columns for each token. With few tokens the Hessian thus counts
# for little, and with none the columns count as they do with no data.
_ROUNDING, _CORRECTION = (0.015, 0.6), (0.04, 1.0)
_NOISE = 2.0**-14  # a share of each diagonal element, well above what float32 sums lose
_PANELS = 4


class Moments:
    """Sums over tokens, for one weight [N, K] that the quantized model and the original give different inputs."""

    def __init__(self, weight: torch.Tensor) -> None:
        self.weight = weight.float()
        self._upper = self.weight.new_zeros(weight.shape[1], weight.shape[1])
        self._drift: dict[bool, torch.Tensor] = {}  # by whether it is that of the results, or else of the inputs
        self._sums = self.weight.new_zeros(2)  # of the tokens' importance, and of its square

    def add(
        self, x: torch.Tensor, original: torch.Tensor, importance: torch.Tensor, owed: torch.Tensor | None = None
    ) -> None:
        """Takes the two inputs [tokens, K], and what the results [tokens, N] should make up for besides."""
        x, self._sums = x.float(), self._sums + torch.stack([importance.sum(), importance.square().sum()])
        weighted, gap = x * importance[:, None], original - x
        width = -(-x.shape[1] // _PANELS)
        for start in range(0, x.shape[1], width):  # it is symmetric
            panel = slice(start, start + width)
            add_product(self._upper[panel, start:], x[:, panel].mT, weighted[:, start:].mT)
        gap = gap if owed is None else add_product(owed.clone(), gap, self.weight)
        if (owed is not None) in self._drift:
            add_product(self._drift[owed is not None], gap.mT, weighted.mT)
        else:
            self._drift[owed is not None] = product(gap.mT, weighted.mT)

    def finish(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The weight to aim at, by ridge regression on the original's results; the Hessian; and its damping."""
        hessian = self._upper.triu_().add_(self._upper.triu(1).mT)
        tokens = (self._sums[0].square() / self._sums[1]).nan_to_num(0.0).clamp(min=1.0)
        shares = (least + more * len(hessian) / tokens for least, more in (_ROUNDING, _CORRECTION))
        prior = column_importance(self.weight)
        rounding, correction = (_damping(hessian.diagonal(), share, prior) for share in shares)
        aim = self.weight
        if self._drift:
            root = factored(hessian[None], correction[None])[0]
            for of_results in list(self._drift):
                shift = torch.cholesky_solve(self._drift.pop(of_results).mT, root).mT
                aim = aim + shift if of_results else torch.addmm(aim, self.weight, shift)
        return aim, hessian, rounding


def _damping(diagonal: torch.Tensor, share: torch.Tensor, prior: torch.Tensor) -> torch.Tensor:
    """What is added to the diagonal. It is clipped first, or a few huge inputs would swamp all the others."""
    usual = diagonal.where(diagonal > torch.finfo(torch.float32).tiny, torch.nan).nanmedian()
    mean = diagonal.clamp(max=16 * usual).mean().nan_to_num(1.0)
    seen = (diagonal.clamp(max=4 * usual).nan_to_num(1.0) + mean) / 2
    return share * seen.lerp(mean * prior / prior.mean(), share / (1 + share)) + _NOISE * diagonal


def rounded(
    moments: Sequence[Moments], like: Sequence[QTensor], dtype: torch.dtype, couplings: Sequence[Coupling] = ()
) -> list[QTensor]:
    """The pieces of one matrix, or of one for each expert."""
    found = zip(*(each.finish() for each in moments), strict=True)
    aim, hessian, damping = (torch.stack(each) if each[1:] else each[0][None] for each in found)
    return round_with_feedback(aim, hessian, damping, like, dtype, couplings)
