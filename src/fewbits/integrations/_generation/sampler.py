"""transformers' common logits processors and its choice of the next token, in two or three kernels on a GPU."""

import math

import torch
import transformers
from torch import Tensor
from transformers import LogitsProcessorList

from fewbits._compat import assert_async
from fewbits._kernels.problems import Strided, strided
from fewbits._ops.core.backends import BACKENDS, ExecContext, configured
from fewbits._options import Settings, state
from fewbits.integrations._generation.host_sampler import HostSampler
from fewbits.integrations._generation.sampling_rules import FILTERS, NO_DISTRIBUTION, Rules

# In the order in which `generate` lists them, and the kernels apply them.
KNOWN = {
    transformers.RepetitionPenaltyLogitsProcessor: "penalty",
    transformers.MinLengthLogitsProcessor: "min_length",
    transformers.MinNewTokensLengthLogitsProcessor: "min_new_tokens",
    transformers.SuppressTokensLogitsProcessor: "suppress_tokens",
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}


def fused_sampler(
    processors: LogitsProcessorList,
    do_sample: bool,
    end_tokens: Tensor | None,
    pad_token: Tensor | None,
    device: torch.device,
) -> "Sampler | HostSampler | None":
    """None if the kernels do not compute just these processors in this order, or do not run on the device."""
    settings = Settings.parse(state.text)
    has_kernels = BACKENDS["portable"].serves(device) and settings.backend != "cpu"
    if settings.backend == "reference" or not (has_kernels or device.type == "cpu"):
        return None
    kinds = [type(each) for each in processors]
    if kinds != [kind for kind in KNOWN if kind in kinds]:
        return None
    named = {KNOWN[type(each)]: each for each in processors}
    for each in (named[name] for name in FILTERS if name in named):
        if not do_sample or each.min_tokens_to_keep != 1 or each.filter_value != -math.inf:
            return None
    if isinstance(getattr(named.get("penalty"), "prompt_ignore_length", None), Tensor):
        return None
    rules = Rules.of(named, do_sample, end_tokens, pad_token)
    return Sampler(rules, settings) if has_kernels else HostSampler(rules)


class Sampler:
    """Chooses the tokens of one `generate` call. It never waits for the device.

    A draw takes the noise that `torch.multinomial` would. Like that, it fails an assertion on the device if a row has
    no distribution.
    """

    def __init__(self, rules: Rules, settings: Settings) -> None:
        self._named, self._draws, self._end_tokens, self._pad, self._bans, self._first_penalized = rules
        self._settings = settings
        self._layout: Strided | None = None

    def __call__(self, logits: Tensor, text: Tensor, length: int, unfinished: Tensor, tokens: Tensor) -> None:
        """Writes each row's next token to `text[:, length]` and to `tokens`. `length` rises by one at each call.

        With end tokens, a row that is not `unfinished` gets the padding, and one that chooses an end token is finished.
        """
        if logits.stride(1) != 1:
            logits = logits.contiguous()
        if (layout := strided(logits)) != self._layout:
            self._plan(layout, logits.device, text[:, :length])
        rows = layout.shape[0]
        if text.shape[0] != rows or text.shape[1] <= length or text.stride(1) != 1:
            raise ValueError(f"text is {tuple(text.shape)}; it must have {rows} dense rows of more than {length}")
        if not all(each.shape == (rows,) and each.is_contiguous() for each in (unfinished, tokens)):
            raise ValueError(f"unfinished and tokens must be contiguous, with an element for each of {rows} rows")
        if self._draws:
            self._scratch.noise.exponential_()
        bans = sum(bit for bit, until in self._ban_bits if length < until)
        changing = bans, length >= self._first_penalized, text.stride(0), length
        given = logits, text, unfinished, tokens, *self._lasting, *changing
        for launch in self._launches:
            launch(*given)
        if self._draws:
            assert_async(self._scratch.valid, NO_DISTRIBUTION)

    def _plan(self, layout: Strided, device: torch.device, prompt: Tensor) -> None:
        """The prompt's logits may lie otherwise than those of later steps."""
        from fewbits._kernels.portable.sample.plan import Scratch, plan_sample

        if self._layout is not None and layout.shape != self._layout.shape:
            raise ValueError(f"the logits are {tuple(layout.shape)}, after {tuple(self._layout.shape)}")
        target = configured(ExecContext(device, self._settings))
        self._launches, scratch = plan_sample(layout, "top_k" in self._named, target, device)
        if self._layout is None:
            self._scratch = Scratch(*[torch.empty(each.shape, dtype=each.dtype, device=device) for each in scratch])
            self._scratch.valid.fill_(1)
            self._mark(layout.shape[1], prompt)
            pad = next((each for each in (self._pad, self._end_tokens) if each is not None), self._scratch.tops)
            self._lasting = pad.to(device, torch.int64), *self._scratch, *self._numbers(layout.shape[1])
        self._layout = layout

    def _mark(self, vocabulary: int, prompt: Tensor) -> None:
        from fewbits._kernels.portable.sample.plan import ENDS, FIRST_BAN, SEEN

        marks = self._scratch.marks.zero_()

        def add(bit: int, tokens: Tensor) -> None:
            """To [1 or rows, any] tokens. Those outside the vocabulary go to a spare column at either end."""
            columns = tokens.to(marks.device, torch.int64, non_blocking=tokens.is_cpu).clamp(-1, vocabulary) + 1
            marks[:, :vocabulary] |= marks.new_zeros(len(tokens), vocabulary + 2).scatter_(1, columns, bit)[:, 1:-1]

        self._ban_bits = [(FIRST_BAN << i, until) for i, (_, until) in enumerate(self._bans)]
        for (bit, _), (tokens, _) in zip(self._ban_bits, self._bans, strict=True):
            add(bit, tokens.reshape(1, -1))
        if self._end_tokens is not None:
            add(ENDS, self._end_tokens.reshape(1, -1))
        if self._first_penalized < prompt.shape[1]:
            add(SEEN, prompt[:, int(self._first_penalized) :])

    def _numbers(self, vocabulary: int) -> tuple[float, ...]:
        """The plan's `Numbers` that do not change."""

        def value(name: str, default: float) -> float:
            return getattr(self._named.get(name), name, default)

        top_k, penalty = min(value("top_k", 0), vocabulary), value("penalty", 1.0)
        filters, pads = any(name in self._named for name in FILTERS), self._end_tokens is not None
        factors = penalty, 1 / penalty, 1 / value("temperature", 1.0)  # as PyTorch divides by a number on a GPU
        limits = top_k, value("top_p", 1.0), value("min_p", 0.0)
        return self._draws, filters, self._draws and not top_k, pads, *factors, *limits
