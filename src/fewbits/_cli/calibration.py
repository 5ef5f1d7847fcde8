"""`--calibrate` and `--calibration-text`."""

import math
from pathlib import Path

import torch

from fewbits._checkpoints.calibrating import HELD_OUT, Text
from fewbits._cli import pretrained
from fewbits._cli.arguments import Failure, Setup, read_text
from fewbits._cli.language_model import Totals, windows_of
from fewbits.nn._calibration.batches import TOKENS, WINDOW, window_of


def requested(model: str, path: Path | None, tokens: int | None, seed: int, setup: Setup) -> Text:
    """The text is read and checked before any weight."""
    tokens = tokens or TOKENS[setup.device.type]
    if path is None:
        return Text(None, tokens, seed, _score)
    text = read_text(path, tokens + (HELD_OUT + 1) * WINDOW)
    config, tokenizer = pretrained.load_config_and_tokenizer(model)
    is_encoder = pretrained.is_encoder(config)
    length = window_of(config) - 2 * is_encoder  # RoBERTa's first two positions are not for tokens
    pieces = windows_of(text, tokenizer, length, is_encoder, least=0)
    if len(whole := [each for each in pieces if len(each) == length]) < 2:
        count = sum(map(len, pieces))
        raise Failure(f"{text.name} is too short; calibration needs at least {2 * length} tokens, and it holds {count}")
    if (windows := torch.stack(whole)).max() >= config.get_text_config().vocab_size:
        raise Failure(f"the tokenizer of {model} gives tokens that its model does not have")
    return Text(windows, tokens, seed, _score)


def _score(original: torch.Tensor, logits: torch.Tensor, tokens: torch.Tensor) -> dict[str, float]:
    totals = Totals()
    for left, right, window in zip(original, logits, tokens, strict=True):
        totals.add(left[:-1], right[:-1], window[1:])
    if not math.isfinite(totals.divergence):
        raise Failure("the predictions on the held-out text are NaN or infinite, so nothing is written")
    count = totals.predictions
    return {"kl_divergence": totals.divergence / count, "top1_agreement": totals.agreements / count}
