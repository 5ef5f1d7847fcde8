"""The batches to calibrate on: the user's, or text that the model samples."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from fewbits.nn._calibration.staging import Batch, Stage

WINDOW = 512
TOKENS = {"cpu": 2**14, "cuda": 2**17}  # by default
_WINDOWS_IN_A_BATCH = {"cpu": 1, "cuda": 4}
_SAMPLED_AT_ONCE = 32
_COMMON = range(256, 8192)  # most vocabularies start with bytes and special tokens, and go on by frequency


def as_batches(model: torch.nn.Module, calibration: Any) -> list[Batch]:
    if isinstance(calibration, str | bytes | Mapping | torch.Tensor) or not isinstance(calibration, Iterable):
        raise TypeError(
            f"calibration is a {type(calibration).__name__}; it must be 'sampled', or an iterable of batches, "
            "such as [batch] or tokens.split(4)"
        )
    uncached = {"use_cache": False} if _takes_use_cache(model) else {}  # a block that runs again would add to one
    batches: list[Batch] = []
    for number, batch in enumerate(calibration):
        if not isinstance(batch, torch.Tensor | Mapping):
            raise TypeError(
                f"calibration batch {number} is a {type(batch).__name__}; "
                "it must be a tensor, or a dict of the model's keyword arguments"
            )
        batches.append(((batch,), uncached) if isinstance(batch, torch.Tensor) else ((), {**batch, **uncached}))
    if not batches:
        raise ValueError("calibration is empty; it must have at least one batch")
    return batches


def _takes_use_cache(model: torch.nn.Module) -> bool:
    """By name, or among the keywords that it passes on to a module within it."""
    own = inspect.signature(type(model).forward).parameters.values()
    passes_on = any(each.kind is each.VAR_KEYWORD for each in own)
    kinds = {type(each) for each in (model.modules() if passes_on else [model])}
    return any("use_cache" in inspect.signature(each.forward).parameters for each in kinds)


def context_of(config: Any) -> int | None:
    """In tokens. Some models have no limit, and may say -1."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    return positions if positions > 0 else None


def window_of(config: Any) -> int:
    return min(context_of(config) or WINDOW, WINDOW)


def keyword_batches(windows: torch.Tensor, device: torch.device) -> list[dict[str, torch.Tensor]]:
    return [{"input_ids": each} for each in windows.split(_WINDOWS_IN_A_BATCH[device.type])]


def check_causal(model: Any, remedy: str) -> None:
    if not (hasattr(model, "can_generate") and model.can_generate()) or model.config.is_encoder_decoder:
        raise ValueError(f"a {type(model).__name__} is no causal language model; {remedy}")


def sample(stage: Stage, tokens: int, seed: int, advance: Any) -> torch.Tensor:
    """[windows, length] at temperature 1, each from a random token."""
    from transformers import GenerationConfig

    model: Any = stage.model
    length, text = window_of(model.config), model.config.get_text_config()
    common = _COMMON if text.vocab_size > _COMMON.stop else range(text.vocab_size)
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(common.start, common.stop, (-(-tokens // length), 1), generator=generator)
    if isinstance(first := getattr(text, "bos_token_id", None), int) and 0 <= first < text.vocab_size:
        starts = torch.cat([torch.full_like(starts, first), starts], 1)

    def draw(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """The greedy choice among these scores is a sample, from our own generator."""
        if scores.isnan().any() or scores.isposinf().any():
            raise ValueError("the model's logits hold NaN or infinity, so it cannot sample its own text")
        sums = scores.softmax(1, dtype=torch.float32).cumsum(1, dtype=torch.float64)
        points = torch.rand(len(sums), 1, generator=generator, dtype=torch.float64).to(sums.device) * sums[:, -1:]
        advance(len(sums))
        return torch.zeros_like(scores).scatter_(1, (sums < points).sum(1, keepdim=True), 1.0)

    # The model's own settings would narrow the text, or end it early.
    settings, model.generation_config = model.generation_config, GenerationConfig(max_length=length, pad_token_id=0)
    try:
        prompts = starts.to(stage.device).split(-(-len(starts) // max(round(len(starts) / _SAMPLED_AT_ONCE), 1)))
        windows = [
            type(model).generate(model, each, attention_mask=torch.ones_like(each), logits_processor=[draw])
            for each in prompts
        ]
    finally:
        model.generation_config = settings
    return torch.cat(windows).cpu()
