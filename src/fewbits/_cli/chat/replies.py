"""One reply: a plain call of `generate`, streamed and timed."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fewbits._cli.arguments import Failure, failing_as
from fewbits._cli.pretrained import import_transformers

LONGEST_REPLY, LONGEST_CONTINUATION = 4096, 256  # a model without a template seldom stops by itself
_COLDEST = 1e-5  # dividing by a lower temperature could overflow, so that is greedy
# A checkpoint may ask for what cannot be streamed, or for a cache that takes minutes to compile.
_PLAIN = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True, "cache_implementation": None}


class Sampling(NamedTuple):
    """What the user asks for, under transformers' names. None leaves it to the model's generation config."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    max_new_tokens: int | None = None

    def check(self) -> None:
        rules: dict[str, tuple[Callable[[float], bool], str]] = {
            "temperature": (lambda x: 0 <= x < math.inf, "a number, at least 0"),
            "top_k": (lambda x: x >= 0, "at least 1, or 0 for all tokens"),
            "top_p": (lambda x: 0 < x <= 1, "above 0, and at most 1"),
            "min_p": (lambda x: 0 <= x <= 1, "from 0 to 1"),
            "repetition_penalty": (lambda x: 0 < x < math.inf, "a number above 0"),
            "max_new_tokens": (lambda x: x >= 1, "at least 1"),
        }
        for name, value in self._given().items():
            holds, wanted = rules[name]
            if not holds(value):
                raise Failure(f"--{name.replace('_', '-')} is {value}; it must be {wanted}")

    def configure(self, config: Any, tokenizer: Any) -> None:
        """Changes a model's generation config in place."""
        given = self._given()
        if given.keys() & {"temperature", "top_k", "top_p", "min_p"}:
            config.do_sample = True
        vars(config).update(_PLAIN | given)
        if config.temperature is not None and config.temperature < _COLDEST:
            config.do_sample, config.temperature = False, None
        config.max_new_tokens = config.max_new_tokens or (
            LONGEST_REPLY if tokenizer.chat_template else LONGEST_CONTINUATION
        )
        # The end of a turn may be named by the tokenizer alone.
        ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        config.eos_token_id = sorted({*ends, tokenizer.eos_token_id} - {None}) or None

    def _given(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}


def describe_sampling(config: Any) -> str:
    values = {name: getattr(config, name) for name in Sampling._fields[:4]} if config.do_sample else {}
    values["repetition_penalty"] = config.repetition_penalty
    parts = [f"{name.replace('_', '-')} {value}" for name, value in values.items() if value is not None]
    return ", ".join(["sampling" if config.do_sample else "greedy", *parts])


class Reply:
    """A streamer for `generate`, which hands each piece of text to `write`. An interrupted one keeps what it had."""

    def __init__(self, tokenizer: Any, write: Callable[[str], None]) -> None:
        self.tokens: list[int] = []
        self._tokenizer, self._pieces = tokenizer, list[str]()
        self._arrivals: list[tuple[float, int]] = []  # when, and how many tokens there then were. First is the prompt

        def emit(text: str, stream_end: bool = False) -> None:
            if text:
                self._pieces.append(text)
                write(text)

        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        self._decoder = import_transformers().TextStreamer(tokenizer, **options)
        self._decoder.on_finalized_text = emit

    def generate(self, model: Any, prompt: list[int], max_new_tokens: int) -> None:
        if max(prompt) >= model.get_input_embeddings().weight.shape[0]:
            raise Failure("the tokenizer gives tokens that its model does not have")
        ids, self._start = torch.tensor([prompt], device=model.device), time.perf_counter()
        options = {"tokenizer": self._tokenizer} if model.generation_config.stop_strings else {}
        try:
            with failing_as("the model cannot generate: ", RuntimeError, TypeError, ValueError):
                mask = torch.ones_like(ids)
                model.generate(ids, attention_mask=mask, max_new_tokens=max_new_tokens, streamer=self, **options)
        finally:
            self.end()

    def put(self, tokens: torch.Tensor) -> None:
        is_prompt = not self._arrivals
        self.tokens += [] if is_prompt else tokens.flatten().tolist()
        self._arrivals.append((time.perf_counter(), len(self.tokens)))
        if not is_prompt:
            self._decoder.put(tokens.flatten())

    def end(self) -> None:
        self._decoder.end()

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def speed(self) -> str:
        """The rate counts from the second token, so it leaves out the prefill, and on a CPU the trace that follows."""
        parts = [f"{len(self.tokens)} token{'s' * (len(self.tokens) != 1)}"]
        if self.tokens:
            (start, early), (last, count) = self._arrivals[:3][-1], self._arrivals[-1]
            parts += [f"{(count - early) / (last - start):.1f} tokens/s"] if last > start else []
            parts.append(f"first in {self._arrivals[1][0] - self._start:.2f} s")
        return ", ".join(parts)
