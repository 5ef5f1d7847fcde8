"""The fused sampler chooses the tokens that transformers' own processors and `torch.multinomial` choose."""

import math
from functools import partial

import pytest
import torch
from transformers import (
    LogitsProcessorList,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    MinPLogitsWarper,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    SuppressTokensLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

import fewbits as fb
from fewbits.integrations._generation import sampler as module
from fewbits.integrations._generation.sampler import fused_sampler

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")
KERNELS = pytest.param(None, marks=[pytest.mark.triton] + [pytest.mark.gpu] * GPU, id="kernels")
ROWS, VOCABULARY, STEPS = (16, 151_936, 8) if GPU else (2, 501, 1)


@pytest.fixture(autouse=True, params=[KERNELS] + ["cpu"] * (not GPU))
def backend(request):
    """Without a GPU the kernels run in Triton's interpreter, unless the CPU's own sampler is asked for."""
    with fb.options(backend=request.param):
        yield request.param


@pytest.fixture(autouse=True)
def stable_sort(monkeypatch):
    """Which of equal scores top-p keeps is up to the sort. That of a GPU is stable for long rows, a CPU's is not."""
    monkeypatch.setattr(torch, "sort", partial(torch.sort, stable=True))


def listed(penalty=None, ignored=None, temperature=None, top_k=None, top_p=None, min_p=None):
    kinds = TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper
    values = zip(kinds, (temperature, top_k, top_p, min_p), strict=True)
    first = [RepetitionPenaltyLogitsProcessor(penalty, ignored)] if penalty else []
    return LogitsProcessorList(first + [kind(value) for kind, value in values if value is not None])


def fused(processors, draws, steps, prompt, ends=None, pad=None):
    """The text and which rows are unfinished. The text moves to a longer tensor at each step."""
    sampler = fused_sampler(processors, draws, ends, pad, DEVICE)
    text, unfinished = prompt, torch.ones(len(prompt), dtype=torch.bool, device=DEVICE)
    for logits in steps:
        length, tokens = text.shape[1], torch.full_like(unfinished, -7, dtype=torch.int64)
        text = torch.nn.functional.pad(text, (0, 2), value=-7)
        sampler(logits, text, length, unfinished, tokens)
        assert torch.equal(text[:, length], tokens) and (text[:, -1] == -7).all()
        text = text[:, :-1]
    return text, unfinished


def theirs(processors, draws, steps, prompt, ends=None, pad=None):
    text, unfinished = prompt, torch.ones(len(prompt), dtype=torch.bool, device=DEVICE)
    for logits in steps:
        scores = processors(text, logits.to(torch.float32, copy=True))
        tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if draws else scores.argmax(-1)
        if ends is not None:
            tokens = torch.where(unfinished, tokens, pad)
            unfinished = unfinished & ~torch.isin(tokens, ends)
        text = torch.cat([text, tokens[:, None]], 1)
    return text, unfinished


def same_text(processors, draws, steps, prompt=None, *ending):
    prompt = torch.zeros(len(steps[0]), 0, dtype=torch.int64, device=DEVICE) if prompt is None else prompt
    results, before, seed = [], [logits.clone() for logits in steps], int(torch.randint(1 << 30, ()))
    for generate in (fused, theirs):
        torch.manual_seed(seed)
        results.append([each.tolist() for each in generate(processors, draws, steps, prompt, *ending)])
    assert results[0] == results[1]
    torch.testing.assert_close(steps, before, rtol=0, atol=0, equal_nan=True)
    return results[0][0]


def random_logits(spread=3.0, dtype=torch.bfloat16, rows=ROWS, vocabulary=VOCABULARY):
    return (spread * torch.randn(rows, vocabulary, device=DEVICE)).to(dtype)


SETTINGS = [
    {},
    {"temperature": 0.7},
    {"top_k": 1},
    {"top_k": 50},
    {"top_k": VOCABULARY // 3, "top_p": 0.5},  # more than there are groups
    {"top_k": 2 * VOCABULARY},
    {"top_p": 0.9},
    {"top_p": 0.05},
    {"top_p": 0.0},
    {"min_p": 0.3},
    {"min_p": 1.0},
    {"top_p": 0.8, "min_p": 0.2},
    {"penalty": 1.3, "temperature": 0.6, "top_k": 20, "top_p": 0.7, "min_p": 0.05},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda each: " ".join(f"{k}={v}" for k, v in each.items()))
def test_a_seed_gives_the_same_tokens(settings):
    """From flat rows to peaked ones. Rounding to halves makes many ties."""
    steps = [random_logits(0.5 + step) for step in range(STEPS)]
    same_text(listed(**settings), True, [*steps, (random_logits(2.0) - 20).round() / 2])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_greedy_takes_the_first_of_equal_maxima(dtype):
    zeros = torch.zeros(ROWS, VOCABULARY, dtype=dtype, device=DEVICE)
    zeros[:, :300], zeros[:, 300] = -1.0, -0.0
    text = same_text(listed(), False, [random_logits(dtype=dtype), random_logits(dtype=dtype).clamp(max=6), zeros])
    assert text[0][-1] == 300


def test_an_empty_list_of_suppressed_tokens(backend):
    if backend != "cpu":
        pytest.skip("only NumPy minds that its tensor is of floats")
    same_text(LogitsProcessorList([SuppressTokensLogitsProcessor([], DEVICE)]), False, [random_logits()])


def test_rows_may_lie_anywhere():
    wide = random_logits(vocabulary=2 * VOCABULARY + 3)
    steps = [wide[:, 1 : VOCABULARY + 1], wide[:, : 2 * VOCABULARY : 2], wide[:1, :VOCABULARY].expand(ROWS, -1)]
    same_text(listed(penalty=2.0), False, steps)


@pytest.mark.parametrize("vocabulary", [1, 7, 50_257 if GPU else 256])
def test_other_vocabularies(vocabulary):
    same_text(listed(top_k=5, top_p=0.9), True, [random_logits(vocabulary=vocabulary)])


@pytest.mark.parametrize(("penalty", "ignored", "shift"), [(1.5, None, 0), (1.1, 2, -30), (2.0, 5, 0), (0.5, None, 0)])
def test_repetition_penalty(penalty, ignored, shift):
    logits = random_logits() + shift
    same_text(listed(penalty, ignored), False, [logits] * (STEPS + 3), logits.topk(4).indices[:, [0, 1, 1, 3]])


def test_a_prompt_token_outside_the_vocabulary_is_not_penalized():
    logits = random_logits()
    logits[:, 0], logits[:, -1] = 50, 60
    prompt = torch.tensor([[-1, VOCABULARY, VOCABULARY + 9]], device=DEVICE).expand(ROWS, -1)
    text, _ = fused(listed(penalty=100.0), False, [logits] * 2, prompt)
    assert text[:, 3:].tolist() == [[VOCABULARY - 1, 0]] * ROWS


@pytest.mark.parametrize(("min_length", "min_new_tokens", "draws"), [(3, 2, False), (4, 1, True)])
def test_rows_end_when_they_may_and_are_padded(min_length, min_new_tokens, draws):
    ends, pad = torch.tensor([5, 400, VOCABULARY + 1], device=DEVICE), torch.tensor(VOCABULARY + 5, device=DEVICE)
    logits = random_logits()
    logits[0, 400], logits[:, 9], logits[1:, ends[:2]] = 70, 90, -70
    processors = [
        MinLengthLogitsProcessor(min_length, ends),
        MinNewTokensLengthLogitsProcessor(2, min_new_tokens, ends),
        SuppressTokensLogitsProcessor([9], DEVICE),
    ]
    prompt = torch.ones(ROWS, 2, dtype=torch.int64, device=DEVICE)
    text = same_text(LogitsProcessorList(processors), draws, [logits] * 4, prompt, ends, pad)
    assert text[0][4:] == [400, VOCABULARY + 5]


@pytest.mark.parametrize("settings", [{}, {"top_k": 10}, {"top_p": 0.9}], ids=str)
def test_few_tokens_may_be_left(settings):
    logits = torch.full((ROWS, VOCABULARY), -math.inf, device=DEVICE, dtype=torch.bfloat16)
    logits[:, [3, 4, VOCABULARY - 1]] = random_logits(1.0, vocabulary=3)
    same_text(listed(**settings), True, [logits] * 2)


def test_a_tiny_temperature_leaves_ties_to_chance():
    same_text(listed(temperature=1e-7), True, [random_logits().clamp(max=5)] * 2)


def faulty_logits():
    logits = random_logits(rows=4)
    logits[0, [300, 450]], logits[1], logits[2, 77], logits[3] = math.nan, -math.inf, math.inf, math.nan
    return logits


def test_greedy_takes_nan_for_the_largest():
    assert same_text(listed(), False, [faulty_logits()]) == [[300], [0], [77], [0]]


@pytest.mark.parametrize("settings", [{}, {"top_k": 5, "top_p": 0.5}], ids=str)
def test_a_row_without_a_distribution_fails_the_assertion(monkeypatch, backend, settings):
    """The assertion itself would end a GPU's context."""
    verdicts, prompt = [], torch.zeros(1, 0, dtype=torch.int64, device=DEVICE)
    for logits in () if GPU else faulty_logits()[: 4 if backend == "cpu" else 1]:
        with pytest.raises(RuntimeError, match="cannot sample from a row"):
            fused(listed(**settings), True, [logits[None]], prompt)
    if backend == "cpu":
        return
    monkeypatch.setattr(module, "assert_async", lambda valid, _: verdicts.append(bool(valid)))
    for logits in faulty_logits():
        assert 0 <= fused(listed(**settings), True, [logits[None]], prompt)[0].item() < VOCABULARY
    assert verdicts == [False] * 4


def test_draws_have_the_right_distribution():
    rows, processors = (8192, listed(None, None, 0.8, 12, 0.9)) if GPU else (100, listed(temperature=0.8, top_p=0.8))
    logits = random_logits(1.0, rows=1, vocabulary=5000) if GPU else torch.linspace(0, 2, 8)[None]
    prompt = torch.zeros(rows, 0, dtype=torch.int64, device=DEVICE)
    expected = rows * processors(prompt[:1], logits.float()).softmax(-1)[0].double()
    counts = fused(processors, True, [logits.expand(rows, -1)], prompt)[0][:, 0].bincount(minlength=len(expected))
    kept = expected > 0
    assert not counts[~kept].any()
    chi_squared = ((counts - expected)[kept] ** 2 / expected[kept]).sum()
    assert torch.special.gammaincc((kept.sum() - 1).double() / 2, chi_squared / 2) > 1e-5


class Subclass(TopKLogitsWarper):
    pass


@pytest.mark.parametrize(
    "processors",
    [
        [Subclass(5)],
        [NoRepeatNGramLogitsProcessor(2)],
        [TopPLogitsWarper(0.5), TopKLogitsWarper(5)],
        [TopKLogitsWarper(5), TopKLogitsWarper(4)],
        [TopKLogitsWarper(5, filter_value=-10.0)],
        [TopPLogitsWarper(0.5, min_tokens_to_keep=2)],
    ],
)
def test_other_processors_are_left_to_transformers(processors):
    assert fused_sampler(LogitsProcessorList(processors), True, None, None, DEVICE) is None


def test_so_are_the_reference_and_devices_without_kernels():
    with fb.options(backend="reference"):
        assert fused_sampler(listed(), False, None, None, DEVICE) is None
    assert fused_sampler(listed(), False, None, None, torch.device("meta")) is None


@pytest.mark.gpu
def test_no_call_waits_for_the_device():
    ends, text = torch.tensor([5], device=DEVICE), torch.ones(ROWS, 9, dtype=torch.int64, device=DEVICE)
    logits, unfinished, tokens = random_logits(), text[:, 0].bool(), text[:, 0].clone()
    sampler = fused_sampler(listed(**SETTINGS[-1]), True, ends, ends[0], DEVICE)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for length in range(4, 9):
            sampler(logits, text, length, unfinished, tokens)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(tokens, text[:, 8])
