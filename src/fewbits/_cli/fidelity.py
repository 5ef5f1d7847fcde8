"""How closely one language model's predictions follow another's."""

from dataclasses import dataclass

import torch

_ELEMENTS_PER_STEP = 2**22  # bounds the float64 copies of the logits, whatever the vocabulary


@dataclass
class Totals:
    """Sums over predicted tokens. Divergence and losses are in nats."""

    predictions: int = 0
    agreements: int = 0
    divergence: float = 0.0
    original_loss: float = 0.0
    converted_loss: float = 0.0

    def add(self, original: torch.Tensor, converted: torch.Tensor, targets: torch.Tensor) -> None:
        """Takes both models' logits, [tokens, vocabulary], and the tokens that really came next."""
        rows = max(_ELEMENTS_PER_STEP // original.shape[1], 1)
        for left, right, target in zip(original.split(rows), converted.split(rows), targets.split(rows), strict=True):
            p, q = left.double().log_softmax(-1), right.double().log_softmax(-1)
            self.predictions += len(target)
            self.agreements += int((left.argmax(-1) == right.argmax(-1)).sum())
            self.divergence += torch.where(p.isneginf(), 0, p.exp() * (p - q)).sum().item()
            self.original_loss -= p.gather(1, target[:, None]).sum().item()
            self.converted_loss -= q.gather(1, target[:, None]).sum().item()
