"""The comparison of a text encoder with its converted twin, by the distance of their last hidden states."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from fewbits._cli.arguments import Failure, Setup
from fewbits._cli.measures import relative_error, seconds, size

WINDOW = 128  # tokens, about a passage of those that encoders are given


def measure(original: Any, converted: Any, windows: list[torch.Tensor], setup: Setup) -> dict[str, Any]:
    """An embedding is the mean of a window's states, as most sentence models pool them."""
    original, converted = original.base_model, converted.base_model
    theirs, ours = ([_states(model, window).double() for window in windows] for model in (original, converted))
    error = relative_error(torch.cat(ours), torch.cat(theirs))
    if not math.isfinite(error):
        side = "converted" if torch.cat(theirs).isfinite().all() else "original"
        raise Failure(f"the {side} model's outputs are NaN, infinite or all zero in {setup.dtype_name}")
    embeddings = [torch.stack([states.mean(0) for states in side]) for side in (theirs, ours)]

    def described(model: Any) -> dict[str, Any]:
        time = seconds(lambda: _states(model, windows[0]), setup.device)
        return {"bytes": size(model), "tokens_per_second": len(windows[0]) / time}

    return {
        "tokens": sum(map(len, windows)),
        "relative_error": error,
        "token_cosine": F.cosine_similarity(torch.cat(theirs), torch.cat(ours)).mean().item(),
        "embedding_cosine": F.cosine_similarity(embeddings[0], embeddings[1]).min().item(),
        "original": described(original),
        "converted": described(converted),
    }


def _states(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    return model(input_ids=tokens[None], attention_mask=torch.ones_like(tokens)[None])[0][0]
