"""Greedy and sampled decoding, as transformers' `_sample` does them.

The next step starts before the host learns of the last token, so the device does not wait for it. Logits processors,
stopping criteria and streamers get the same calls as ever.
"""

from contextlib import nullcontext
from typing import Any

import torch
from transformers import EosTokenCriteria, MaxLengthCriteria
from transformers.generation.utils import GenerateDecoderOnlyOutput

from fewbits.integrations._generation.decoder import Decoder
from fewbits.integrations._generation.sampler import fused_sampler
from fewbits.integrations._generation.steps import GENERATOR
from fewbits.integrations._generation.tracing import CACHE_NAMES
from fewbits.integrations._generation.user_code import calls_user_code

Tensor = torch.Tensor
SPARE_COLUMNS = 1024


class Chooser:
    """Chooses the tokens and tells which sequences have ended, on the device of the prompt.

    Attributes:
        sampler: The fused one, or None where transformers' own processors must run.
    """

    def __init__(self, processors: Any, criteria: Any, config: Any, prompt: Tensor, device: torch.device) -> None:
        self._processors, self._draws = processors, config.do_sample
        self.calls_user_code = any(map(calls_user_code, (*processors, *criteria)))
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        self.unfinished = torch.ones(len(prompt), dtype=torch.bool, device=prompt.device)
        self._criteria = [each for each in criteria if type(each) is not MaxLengthCriteria]
        ends = [each for each in criteria if hasattr(each, "eos_token_id")]
        self._pad, self.sampler = config._pad_token_tensor.to(prompt.device) if ends else None, None
        if self.scores is self.logits is None and prompt.device == device and {*map(type, ends)} <= {EosTokenCriteria}:
            tokens = torch.cat([each.eos_token_id.flatten() for each in ends]) if ends else None
            self.sampler = fused_sampler(processors, config.do_sample, tokens, self._pad, device)
        if self.sampler is not None:
            self._criteria = [each for each in self._criteria if each not in ends]

    def __call__(self, logits: Tensor, text: Tensor, length: int, tokens: Tensor) -> None:
        """Writes column `length` of the text, and `tokens`."""
        if self.sampler is not None:
            with GENERATOR:
                self.sampler(logits, text, length, self.unfinished, tokens)
        else:
            tokens.copy_(text[:, length].copy_(self._choose(logits, text[:, :length].clone())))
        so_far = text[:, : length + 1].clone() if self._criteria else None
        for criterion in self._criteria:
            self.unfinished &= ~torch.as_tensor(criterion(so_far, self.scores), device=text.device)

    def _choose(self, logits: Tensor, text: Tensor) -> Tensor:
        logits = logits.to(text.device, torch.float32, copy=True)
        scores = self._processors(text, logits)
        self.scores = None if self.scores is None else (*self.scores, scores)
        self.logits = None if self.logits is None else (*self.logits, logits)
        with GENERATOR:
            chosen = torch.multinomial(scores.softmax(-1), 1)[:, 0] if self._draws else scores.argmax(-1)
        return chosen if self._pad is None else chosen.where(self.unfinished, self._pad)


def decode(
    decoder: Decoder, chooser: Chooser, prompt: Tensor, limit: int, criteria: Any, config: Any, streamer: Any
) -> Any:
    """`limit` is the most columns of the result."""
    text, length, logits = prompt.long(), prompt.shape[1], decoder.prefill()
    is_users_streamer = streamer is not None and calls_user_code(streamer)
    if chooser.calls_user_code or is_users_streamer:
        decoder.watch()
    while True:
        if length == text.shape[1]:
            text = torch.cat([text, text.new_empty(len(text), max(min(limit - length, length + SPARE_COLUMNS), 1))], 1)
        chooser(logits, text, length, decoder.tokens)
        if chooser.calls_user_code:
            decoder.notice_changes()
        unfinished = chooser.unfinished.to("cpu", non_blocking=True)
        tokens = None if streamer is None else text[:, length].to("cpu", non_blocking=True, copy=True)
        length += 1
        arrived = torch.cuda.current_stream(text.device).record_event() if text.is_cuda else None
        if is_ahead := length < limit and decoder.may_run_ahead:
            logits = decoder.decode(text, length)
        if arrived is not None:
            arrived.synchronize()
        if streamer is not None:
            with decoder.noticing_changes(is_ahead) if is_users_streamer else nullcontext():
                streamer.put(tokens)
            is_ahead &= decoder.step is not None
        if length >= limit or not unfinished.any():
            break
        if not is_ahead:
            logits = decoder.decode(text, length)
    if streamer is not None:
        streamer.end()
    text = text[:, :length].clone(memory_format=torch.contiguous_format)
    for criterion in criteria:
        if type(criterion) is MaxLengthCriteria:  # which warns of a text that is too long for the model
            criterion(text, None)
    if decoder.is_cache_seen:
        decoder.store_cache(is_ahead)
    if not config.return_dict_in_generate:
        return text
    name = next(name for name in CACHE_NAMES if name in GenerateDecoderOnlyOutput.__dataclass_fields__)
    return GenerateDecoderOnlyOutput(text, chooser.scores, chooser.logits, **{name: decoder.cache})
