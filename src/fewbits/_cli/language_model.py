"""The comparison of a language model with its converted twin. A causal one is judged by its predictions."""

import math
import time
from dataclasses import dataclass
from typing import Any

import torch

from fewbits._cli import encoder, pretrained
from fewbits._cli.arguments import MIN_TOKENS, Failure, Setup, Text
from fewbits._cli.measures import converted_twin, seconds, size
from fewbits._qtensor import format_of
from fewbits.nn import Experts, Linear
from fewbits.nn._calibration.batches import context_of, keyword_batches
from fewbits.nn._convert.convert import formats_held
from fewbits.nn._convert.survey import row_lengths, survey
from fewbits.nn._recipes import describe, fit_groups

_WINDOW = 1024  # tokens scored at once, which bounds the logits however long the text is
_TIMED_PROMPT = 512
_SAMPLE_PROMPT = 16
_SAMPLE = 32
_TIMED_STEPS = {"cpu": _SAMPLE, "cuda": 128}  # enough that the start of a call is a small part of it
_MAX_LOSS = 700  # exp of more overflows a float
_ELEMENTS_PER_STEP = 2**22  # bounds the float64 copies of the logits, whatever the vocabulary


@dataclass
class Totals:
    """How closely one model follows another, summed over predicted tokens. Divergence and losses are in nats."""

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


@torch.no_grad()
def compare(name: str, text: Text, setup: Setup, against: str | None = None, calibration: Any = None) -> dict[str, Any]:
    config, tokenizer = pretrained.load_config_and_tokenizer(name)
    context = min(context_of(config) or _WINDOW, _WINDOW)
    if is_encoder := pretrained.is_encoder(config):
        context = min(context - 2, encoder.WINDOW)  # RoBERTa's first two positions are not for tokens
    windows = [window.to(setup.device) for window in windows_of(text, tokenizer, context, is_encoder)]
    loaded = None if against is None else pretrained.load_copy(against, name, config, setup)
    original = pretrained.load_model(name, config, setup)
    if max(int(window.max()) for window in windows) >= original.get_input_embeddings().weight.shape[0]:
        raise Failure(f"the tokenizer of {name} gives tokens that its model does not have")
    recipe, regrouped = setup.recipe, list[str]()
    if setup.fit and not loaded:
        recipe, regrouped = fit_groups(recipe, *row_lengths(survey(original, recipe)))
    converted, warnings = loaded or converted_twin(original, recipe, _batches(calibration, setup))
    return {
        "model": name,
        "against": against,
        **setup.describe(),
        **({"recipe": describe_formats(converted)} if loaded else {}),
        "converted_layers": sum(isinstance(module, Linear | Experts) for module in converted.modules()),
        "expert_layers": sum(isinstance(module, Experts) for module in converted.modules()),
        "groups": regrouped,
        "calibrated": calibration is not None,
        **(
            encoder.measure(original, converted, windows, setup)
            if is_encoder
            else _measure(original, converted, windows, setup, tokenizer, context)
        ),
        "warnings": warnings,
    }


def _measure(
    original: Any, converted: Any, windows: list[torch.Tensor], setup: Setup, tokenizer: Any, context: int
) -> dict[str, Any]:
    totals = Totals()
    for window in windows:
        totals.add(_logits(original, window)[:-1], _logits(converted, window)[:-1], window[1:])
    sums = {"original": totals.original_loss, "converted": totals.converted_loss}
    losses = {side: total / totals.predictions for side, total in sums.items()}
    for side, loss in losses.items():
        if not (loss < _MAX_LOSS and (side == "original" or math.isfinite(totals.divergence))):
            raise Failure(f"the {side} model's predictions are NaN or infinite in {setup.dtype_name}")

    prompt = windows[0][: min(_SAMPLE_PROMPT, context // 2)]
    timed, steps = (
        windows[0][: min(_TIMED_PROMPT, context - 1)],
        min(_TIMED_STEPS[setup.device.type], context - len(prompt)),
    )

    def measure(model: Any, loss: float) -> dict[str, Any]:
        def generate(ids: torch.Tensor, count: int) -> list[int]:
            output = model.generate(ids[None], attention_mask=torch.ones_like(ids[None]), max_new_tokens=count)
            return output[0, len(ids) :].tolist()

        start, sample = time.perf_counter(), generate(prompt, steps)
        first = time.perf_counter() - start
        return {
            "bytes": size(model),
            "perplexity": math.exp(loss),
            "first_generate_seconds": first,
            "prefill_tokens_per_second": len(timed) / seconds(lambda: generate(timed, 1), setup.device),
            "decode_tokens_per_second": len(sample) / seconds(lambda: generate(prompt, steps), setup.device, warm=True),
            "sample": tokenizer.decode(sample[:_SAMPLE]),
        }

    return {
        "tokens": totals.predictions,
        "kl_divergence": totals.divergence / totals.predictions,
        "top1_agreement": totals.agreements / totals.predictions,
        "prompt": tokenizer.decode(prompt, skip_special_tokens=True),
        "original": measure(original, losses["original"]),
        "converted": measure(converted, losses["converted"]),
    }


def _batches(calibration: Any, setup: Setup) -> Any:
    """What `convert` takes for it."""
    if calibration is None or calibration.windows is None:
        return calibration and "sampled"
    return keyword_batches(calibration.windows[: -(-calibration.tokens // calibration.windows.shape[1])], setup.device)


def describe_formats(model: torch.nn.Module) -> str:
    found = [formats_held(layer) for layer in model.modules() if isinstance(layer, Linear | Experts)]
    return "; ".join(dict.fromkeys(describe(weight, format_of(each)) for weight, each in found))


def windows_of(
    text: Text, tokenizer: Any, context: int, is_encoder: bool, least: int = MIN_TOKENS
) -> list[torch.Tensor]:
    """The text's tokens, in pieces that are scored on their own."""
    tokens = tokenizer.encode(text.content, add_special_tokens=False)[: text.max_tokens]
    if len(tokens) < least:
        raise Failure(f"{text.name} is too short; it must hold at least {least} tokens, and holds {len(tokens)}")
    # A model that expects a first token predicts badly in any window without it.
    empty = tokenizer.encode("")
    lead = empty[:1] if empty[:1] == [tokenizer.bos_token_id] else []
    lead, tail = (empty[:1], empty[1:]) if is_encoder else (lead, [])
    step = context - len(lead) - len(tail)
    pieces = [lead + tokens[start : start + step] + tail for start in range(0, len(tokens), step)]
    return [torch.tensor(piece) for piece in pieces if len(piece) > 1]


def _logits(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens[None], use_cache=False).logits[0]
