"""What transformers' common logits processors ask of a sampler."""

import math
from typing import Any, NamedTuple

from torch import Tensor

FILTERS = ("top_k", "top_p", "min_p")
NO_DISTRIBUTION = "cannot sample from a row of logits that holds NaN or infinity, or in which every token is ruled out"


class Rules(NamedTuple):
    named: dict[str, Any]  # the processors
    draws: bool
    end_tokens: Tensor | None
    pad: Tensor | None
    bans: list[tuple[Tensor, float]]  # tokens, and the length from which they are allowed
    first_penalized: float  # the column of the text from which a token counts as repeated

    @staticmethod
    def of(named: dict[str, Any], draws: bool, end_tokens: Tensor | None, pad: Tensor | None) -> "Rules":
        bans = []
        if each := named.get("min_length"):
            bans.append((each.eos_token_id, each.min_length))
        if each := named.get("min_new_tokens"):
            bans.append((each.eos_token_id, each.prompt_length_to_skip + each.min_new_tokens))
        if each := named.get("suppress_tokens"):
            bans.append((each.suppress_tokens, math.inf))
        first_penalized = (named["penalty"].prompt_ignore_length or 0) if "penalty" in named else math.inf
        return Rules(named, draws, end_tokens, pad, bans, first_penalized)
