"""The forward passes of one `generate` call: traced steps wherever they can serve, and otherwise the model itself."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

from fewbits._graph import Untraceable
from fewbits._graph.writes import Writes
from fewbits._kernels.problems import cdiv, next_power_of_2
from fewbits.integrations._generation.cache import CacheShape, Memory, fill_rows, windows_of
from fewbits.integrations._generation.snapshot import Snapshot, Watch
from fewbits.integrations._generation.steps import Step, Steps
from fewbits.integrations._generation.tracing import (
    CHANGES_ITSELF,
    LAST,
    POSITION_IDS,
    TOKENS,
    StepShape,
    by_token,
    cache_name,
    described,
    unusual,
)

Tensor = torch.Tensor
LEAST_CHUNK, LEAST_CAPACITY = 16, 256  # tokens
CHUNK_ROWS = {"cuda": 4096, "cpu": 128}  # of all the sequences. On a CPU the padding costs more than a further chunk
# The model takes a prompt with fewer rows itself. On a CPU that is sooner done than traced, and needs no padding.
LEAST_PROMPT = {"cuda": 0, "cpu": 128}
RESERVE = 1024  # the tokens, of all the sequences, that a new cache has room for beyond the prompt's


def bucket(size: int, per_octave: int = 2) -> int:
    """The next of few sizes, so that many share a step."""
    unit = max(next_power_of_2(size) // (2 * per_octave), 1)
    return cdiv(size, unit) * unit


def _chunk(tokens: int) -> int:
    return bucket(max(tokens, LEAST_CHUNK), 1 if tokens <= 256 else 2 if tokens <= 512 else 4)


def _chunks(length: int, longest: int, device: torch.device) -> list[int]:
    """Their sizes. On a CPU padding costs as much as tokens do, so a chunk is halved where a quarter would be."""
    sizes = []
    while length > 0:
        size = _chunk(min(length, longest))
        sizes.append(size // 2 if device.type == "cpu" and size > 2 * LEAST_CHUNK and 4 * length <= 3 * size else size)
        length -= sizes[-1]
    return sizes


def _check_inputs(prompt: Tensor, mask: Tensor | None, positions: Tensor | None) -> None:
    """Copying them into a step would cast or broadcast what the model refuses."""
    is_text = prompt.ndim == 2 and len(prompt) > 0 and prompt.dtype in (torch.int64, torch.int32)
    has_rows = positions is None or positions.shape[-2:-1] in ((1,), prompt.shape[:1])
    if not (is_text and has_rows and (mask is None or mask.shape[:-1] == prompt.shape[:1])):
        raise Untraceable("its tokens, mask or positions have an unusual shape or dtype")


class Decoder:
    """Raises `Untraceable` if it is known at once that no step can be traced.

    Args:
        arguments: The model's, as `generate` has prepared them.
        new_tokens: The most that there can be.

    Attributes:
        tokens: Where the caller puts each sequence's next token.
        reasons: Why the "prompt" or the "decoding" is left to the model.
    """

    def __init__(self, model: Any, steps: Steps, prompt: Tensor, config: Any, arguments: Any, new_tokens: int) -> None:
        self._model, self._steps, self._prompt, self._config = model, steps, prompt, config
        self._tensors, self._device = steps.begin(model), model.device
        self._arguments, self._new_tokens, self._rows = dict(arguments), new_tokens, len(prompt)
        self.cache, self.reasons = arguments.get(cache_name(arguments)), dict[str, str]()
        self._windows = windows_of(self.cache) or (0,) * model.config.get_text_config(decoder=True).num_hidden_layers
        mask = arguments.get("attention_mask")
        _check_inputs(prompt, mask, arguments.get(POSITION_IDS))
        self._is_masked = mask is not None and not bool(mask.all())
        # A user's code may look across the rows or the tokens, so it is given no padding and no chunks.
        self._batch = self._rows if steps.has_user_code else bucket(self._rows)
        self._is_watched = self._is_due = False
        self._longest = max(1 << (CHUNK_ROWS[self._device.type] // self._batch or 1).bit_length() - 1, LEAST_CHUNK)
        self._memory: Any = None
        self._counted = 0  # the tokens after the prompt that the arguments have columns for
        self.step: Step | None = None
        self.chunks: list[Step] = []
        self.tokens = torch.empty(self._rows, dtype=torch.int64, device=self._device)
        if reason := self._why_not_chunks():
            self.reasons["prompt"] = reason
            return
        length = prompt.shape[1]
        sizes = _chunks(length, self._longest, self._device)
        try:
            self.step = self._get(self._cache_shape(length, sum(sizes)), 1)
            self.chunks = [self._get(self.step.shape.cache, size) for size in sizes]
        except Untraceable as refusal:
            if self.step is None and str(refusal) != CHANGES_ITSELF:  # which it may do only once
                raise
            self.reasons["prompt"] = str(refusal)

    def _why_not_chunks(self) -> str | None:
        arguments, length = self._arguments, self._prompt.shape[1]
        if self._prompt.numel() < (least := LEAST_PROMPT[self._device.type]):
            return f"on a CPU a trace does not pay for fewer than {least} tokens"
        if others := unusual(arguments):
            return f"it comes with {', '.join(others)}"
        if self._steps.has_user_code:
            return "some of its code is a user's own"
        if None in self._windows:
            return "the model has recurrent layers"
        if self.cache.get_seq_length() or self._config.prefill_chunk_size:
            return "the cache is not empty, or prefill_chunk_size is given"
        given = [arguments.get(name) for name in (POSITION_IDS, "attention_mask")]
        if LAST not in arguments or given[0] is None or any(e is not None and e.shape[-1] != length for e in given):
            return "the model does not take a position for each token and logits_to_keep"
        return None if length else "it is empty"

    def _cache_shape(self, length: int, least: int = 0) -> CacheShape:
        """For a text that has `length` tokens so far."""
        room = min(self._new_tokens - self._decoded(), max(RESERVE // self._batch, LEAST_CAPACITY, length // 4))
        wanted = max(length + room, least, LEAST_CAPACITY)
        capacity, window = (
            bucket(wanted, 1 if wanted * self._batch <= 2 * RESERVE else 2),
            max(e or 0 for e in self._windows),
        )
        # A mask of padding is counted from the first token, so with one no layer may drop tokens.
        short = bucket(window + self._longest) if window and not self._is_masked else capacity
        return CacheShape(self._batch, capacity, min(short, capacity), self._windows, self._is_masked)

    def _decoded(self) -> int:
        return 0 if self._memory is None else self._memory.length - self._first

    def _get(self, cache: CacheShape, tokens: int) -> Step:
        shape = StepShape(cache, tokens, described(self._arguments))
        return self._steps.get(self._model, self._tensors, shape, self._arguments)

    def _run(self, step: Step) -> Tensor:
        self._memory.make_room(step.shape.tokens)
        return self._steps.run(step, self._memory.address, partial(self._bound, step))[: self._rows]

    def _allocate(self, step: Step) -> None:
        memory = self._memory = Memory(step.shape.cache, step.runner.inputs, self._device)
        tensors = self._tensors
        self._bound = cache(lambda each: each.bound(tensors, memory))
        self.step, self._spare = step, step.own[TOKENS][self._rows :, 0]
        self.tokens = step.own[TOKENS][: self._rows, 0].copy_(self.tokens)
        if self._is_masked:
            memory.set_mask(self._arguments["attention_mask"])

    def _fill(self, step: Step, columns: dict[str, Tensor]) -> None:
        """A chunk's last column is repeated to its end."""
        for name, given in columns.items():
            if (own := step.own.get(name)) is not None:
                count, own, given = given.shape[-1], own.movedim(-2, 0), torch.atleast_2d(given).movedim(-2, 0)
                fill_rows(own[..., :count], given)
                if count < own.shape[-1]:
                    own[..., count:] = own[..., count - 1 : count]

    def prefill(self, is_explained: bool = False) -> Tensor:
        """The logits of the first new token."""
        if not self.chunks:
            self._steps.verify()
            logits = self._took(self._model._prefill(self._prompt, self._config, self._arguments, True))
            self._is_due = self._device.type == "cpu" and not is_explained  # the first token need not wait for a trace
            if not self._is_due:
                self._take_over()
            return logits
        assert self.step is not None
        self._allocate(self.step)
        positions, length, end = self._arguments[POSITION_IDS], self._prompt.shape[1], 0
        for chunk in self.chunks:
            start, end = end, min(end + chunk.shape.tokens, length)
            self._fill(chunk, {TOKENS: self._prompt[:, start:end], POSITION_IDS: positions[..., start:end]})
            chunk.own[LAST].fill_(end - start - 1)
            logits = self._run(chunk)
            self._memory.advance(end - start, on_device=True)
        self._first = length
        self._fill(self.step, {POSITION_IDS: positions[..., -1:] + 1})
        self._steps.verify()
        return logits

    def _take_over(self) -> None:
        """From the model, which has filled its own cache."""
        self.step, self._is_due = None, False
        try:
            self._tensors = self._steps.renew(self._model)  # which the prompt may have changed
            self._windows = windows_of(self.cache)
            layers = [
                layer for layer, window in zip(self.cache.layers, self._windows, strict=True) if window is not None
            ]
            self._first = max([layer.get_seq_length() for layer in layers], default=self._prompt.shape[1])
            if self._is_masked and layers and self._arguments["attention_mask"].shape[1] != self._first + 1:
                raise Untraceable("its attention mask is not as long as its cache")
            self._is_masked &= bool(layers)
            step = self._get(self._cache_shape(self._first), 1)
        except Untraceable as refusal:
            self.reasons["decoding"] = str(refusal)
            return
        self._allocate(step)
        self._memory.load(self.cache, self._first)
        self._fill(step, {name: each[..., -1:] for name, each in by_token(self._arguments).items()})
        if not self.is_cache_seen:
            for layer in layers:
                layer.keys = layer.values = None

    @property
    def is_cache_seen(self) -> bool:
        return bool(self._config.return_dict_in_generate or getattr(self.cache, "_is_user_defined", False))

    @property
    def may_run_ahead(self) -> bool:
        """Whether a step may start before it is known to be needed. A recurrent state cannot be taken back."""
        if self.step is None or not self.tokens.is_cuda or self._memory.length == self._memory.shape.capacity:
            return False
        last_position = getattr(self._model.config, "max_position_embeddings", None)
        is_inside = last_position is None or self._memory.length < last_position
        return is_inside and not (None in self._windows and (self.is_cache_seen or self._is_watched))

    def watch(self) -> None:
        """Notes the model as it is, before a user's code first runs between two steps."""
        self._is_watched = True
        if self.step is not None:
            self._watch, self._writes = Watch(Snapshot(self._model)), Writes(self._tensors)

    def notice_changes(self, ahead: int = 0) -> None:
        """Hands the decoding back to a model that has changed, less the steps that ran ahead of the change."""
        if self.step is not None and (self._writes.has_seen_any or self._watch.tensors() is None):
            self._memory.advance(-ahead, on_device=False)
            self._hand_back("it was changed during the call")

    @contextmanager
    def noticing_changes(self, ahead: int) -> Iterator[None]:
        """A change in place matters only to a step that has started before it."""
        with self._writes if ahead else nullcontext():
            yield
        self.notice_changes(ahead)

    def decode(self, text: Tensor, length: int) -> Tensor:
        """The logits that follow `tokens`, which are the last of the text's first `length` columns."""
        if self._is_due:
            self._take_over()
            if self._is_watched:
                self.watch()
        if self.step is not None and self._memory.length == self._memory.shape.capacity:
            self._grow(self.step)
        if self.step is None:
            model, text = self._model, text[:, :length]
            inputs = model.prepare_inputs_for_generation(text, next_sequence_length=1, **self._arguments)
            return self._took(model(**inputs, return_dict=True))
        if len(self._spare):
            self._spare.copy_(self.tokens[:1])
        logits = self._run(self.step)
        self._memory.advance(1, on_device=False)
        return logits

    def _took(self, outputs: Any) -> Tensor:
        self._arguments, self._counted = (
            self._model._update_model_kwargs_for_generation(outputs, self._arguments),
            self._counted + 1,
        )
        self.cache = self._arguments.get(cache_name(self._arguments))
        return outputs.logits[:, -1]

    def _grow(self, before: Step) -> None:
        smaller = self._memory
        try:
            step = self._get(self._cache_shape(smaller.length), 1)
        except Untraceable as refusal:
            self._hand_back(str(refusal))
            return
        self._allocate(step)
        self._memory.take(smaller)
        self._fill(step, {name: before.own[name] for name in by_token(self._arguments) if name in before.own})

    def _hand_back(self, reason: str) -> None:
        self.reasons["decoding"] = reason
        for _ in range(self._decoded() + 1 - self._counted):
            self._arguments = self._model._update_model_kwargs_for_generation({}, self._arguments)
        self.store_cache()

    def store_cache(self, unneeded: int = 0) -> None:
        """Hands the cache back to the model, less the steps that ran ahead."""
        if self.step is not None:
            self._memory.advance(-unneeded, on_device=False)
            self.cache.layers += [DynamicLayer() for _ in self._windows[len(self.cache.layers) :]]
            self._memory.store(self.cache, self._rows)
        self.step = self._memory = self._bound = None  # type: ignore[assignment]
