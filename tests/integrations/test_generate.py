"""The traced path of `generate` gives what the model's own Python gives."""

# ruff: noqa: F811

import copy
import gc
import threading
import weakref

import pytest
import torch
import transformers
from architectures import inputs_of
from generating_cases import GREEDY, as_on_a_gpu, both, converted, model  # noqa: F401
from generation_check import check_rounding, check_steps, errors, explained, language_model, logits_of, prompts

import fewbits as fb
from fewbits.integrations._generation import decoder, steps

FUSED = [
    *("llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3_text", "phi3", "olmo2", "gpt_neox", "opt", "gpt2"),
    *("cohere", "glm4", "mixtral", "qwen2_moe", "qwen3_moe", "granitemoe", "gpt_oss", "deepseek_v3", "gemma3"),
]
WITH_THEIR_OWN_PROMPT = ["qwen3_5_text", "qwen3_next", "lfm2", "llama4_text", "mamba"]


@pytest.fixture(scope="module")
def shared():
    return converted()


@pytest.fixture
def small_caches(monkeypatch):
    """So that a short text is cut into chunks, outgrows its cache, and fills the layers with a window."""
    monkeypatch.setattr(decoder, "CHUNK_ROWS", {"cpu": 16, "cuda": 16})
    monkeypatch.setattr(decoder, "LEAST_CAPACITY", 8)
    monkeypatch.setattr(decoder, "RESERVE", 8)


@pytest.mark.parametrize("name", FUSED + WITH_THEIR_OWN_PROMPT)
def test_every_step_of_a_padded_batch_matches(name):
    model, inputs = converted(name), prompts(5, 11, padded=True)
    explanation = explained(model, inputs)
    assert explanation.kernel == "step" and ("the prompt is fused" in explanation.reason) == (name in FUSED)
    check_steps(model, inputs, 6)


@pytest.mark.parametrize(("name", "reason"), [("bloom", "reads its cache"), ("qwen4_text", "its cache has a")])
def test_what_cannot_be_traced_runs_as_it_is(name, reason):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a newer transformers")
    model, inputs = converted(name), prompts(2, 5)
    explanation = explained(model, inputs)
    assert explanation.kernel == "eager" and reason in explanation.reason
    assert torch.equal(*both(model, inputs))


@pytest.mark.parametrize(
    ("name", "recipe", "rows"),
    [
        ("qwen3", "fp8", 1),
        ("qwen3", "fp8", 7),
        ("qwen2", "int4_weights", 3),
        ("qwen3_moe", "fp8", 2),
        ("qwen3_moe", "fp8_row", 5),
        ("gpt_oss", "mxfp4_weights", 2),
        ("gpt_oss", "mxfp4_fp8", 1),
        ("llama", fb.Recipe("uint4[1,64]:scale=f16:zero_point=True", "fp8_row"), 1),
        ("gemma3_text", "int8", 4),
        ("deepseek_v3", "fp8", 2),
        ("qwen3_5_text", "nvfp4", 2),
    ],
)
def test_in_16_bits_it_matches_within_rounding(real_device, name, recipe, rows):
    model, inputs = (
        fb.convert(language_model(name, torch.bfloat16, real_device), recipe),
        prompts(rows, 19, True, real_device),
    )
    for _ in range(1 + 2 * (real_device.type == "cuda")):  # the prompt is captured in the second call
        check_rounding(model, inputs, 12)
    assert ("one CUDA graph" in explained(model, inputs).reason) == (real_device.type == "cuda")


@pytest.mark.parametrize(("name", "sizes"), [("qwen3", {}), ("llama", {}), ("qwen3_moe", {"num_experts": 8})])
def test_a_layer_is_five_calls(name, sizes):
    """Each is one kernel on a Hopper, but for the experts, which are two."""
    models = [fb.convert(language_model(name, torch.bfloat16, num_hidden_layers=n, **sizes), "fp8") for n in (1, 3)]
    fewer, more = (sum(explained(each, prompts(1, 4)).tiles.values()) for each in models)
    assert more - fewer == 2 * 5


@pytest.mark.parametrize(("name", "padded"), [("qwen3", True), ("gemma2", False), ("gemma2", True), ("lfm2", False)])
def test_the_cache_grows_and_windows_move_on(real_device, small_caches, name, padded):
    check_steps(converted(name, real_device), prompts(3, 37, padded, real_device), 40)


@pytest.mark.parametrize(("name", "changes"), [("gemma2", {}), ("llama4_text", {"attention_chunk_size": 24})])
def test_on_a_cpu_the_first_token_of_a_short_prompt_needs_no_trace(small_caches, monkeypatch, name, changes):
    model, inputs, shapes, trace = converted(name, **changes), prompts(2, 5, padded=True), [], steps.trace_step
    monkeypatch.setitem(decoder.LEAST_PROMPT, "cpu", 11)
    monkeypatch.setattr(steps, "trace_step", lambda *args: shapes.append(args[2].tokens) or trace(*args))
    check_steps(model, inputs, 1)
    assert not shapes
    check_steps(model, inputs, 26)
    assert set(shapes) == {1} and explained(model, inputs).kernel == "step"


def test_the_model_takes_over_where_a_longer_text_cannot_be_traced(small_caches):
    model, inputs = converted("llama4_text", attention_chunk_size=24), prompts(2, 9, padded=True)
    assert explained(model, inputs, max_new_tokens=30).kernel == "step"
    check_steps(model, inputs, 30)


@pytest.mark.parametrize("name", ["llava", "gemma3", "qwen3_vl"])
def test_a_prompt_with_an_image(name):
    model, inputs = converted(name), inputs_of(name, torch.float32)
    assert explained(model, inputs).kernel == "step"
    check_steps(model, inputs, 5)


@pytest.mark.parametrize(
    "change",
    [
        {"input_ids": torch.full((2, 5), 3.5)},
        {"input_ids": torch.ones(0, 5).long(), "attention_mask": None},
        {"attention_mask": torch.tensor([[0, 1, 1, 1, 1]])},
        {"position_ids": torch.arange(5)},
    ],
)
def test_bad_input_gets_the_models_own_error(shared, change):
    messages = []
    for is_eager in (False, True):
        with pytest.raises((RuntimeError, IndexError)) as caught:
            shared.generate(**prompts(2, 5) | change, **GREEDY, disable_compile=is_eager)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_embeddings_and_masks_with_holes(shared):
    inputs = prompts(2, 9)
    inputs["attention_mask"][0, 3:5] = inputs["attention_mask"][1, -2:] = 0
    check_steps(shared, inputs, 5)
    check_steps(shared, {"inputs_embeds": shared.model.embed_tokens(inputs.pop("input_ids")).detach()} | inputs, 5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "temperature": 0.7, "top_k": 9, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.3},
        {"do_sample": True, "num_return_sequences": 2, "typical_p": 0.8},
        {"eos_token_id": list(range(3, 20)), "min_new_tokens": 2},
        {"num_beams": 3},
        {"no_repeat_ngram_size": 1},
        {"prompt_lookup_num_tokens": 2},
        {"use_cache": False},
    ],
    ids=str,
)
def test_the_same_tokens_come_out(model, real_device, options):
    rows = 1 if "prompt_lookup_num_tokens" in options else 3
    assert torch.equal(*both(model, prompts(rows, 7, True, real_device), **options))


def test_sampling_has_the_distribution_of_the_logits(model, real_device):
    """The second token's, over the texts whose first is the likeliest. 26.1 is chi-squared's 0.999 for 8 degrees."""
    first = model.generate(prompts(1, 4, device=real_device)["input_ids"], max_new_tokens=1, do_sample=False)
    expected, tokens = (model(first).logits[0, -1] / 1.5).topk(9)
    only_first = {"do_sample": True, "temperature": 1.5, "top_k": 9, "max_new_tokens": 2}
    bias = {tuple(first[0, -2:].tolist()): 1e4}
    drawn = model.generate(first[:, :-1], num_return_sequences=768, sequence_bias=bias, **only_first)[:, -1]
    counts, expected = (drawn[:, None] == tokens).sum(0), 768 * expected.softmax(0)
    assert counts.sum() == 768 and ((counts - expected).square() / expected).sum() < 26.1


class Recorder(transformers.StoppingCriteria):
    """A streamer, a stopping criterion and a logits processor, which notes what it is given."""

    def __init__(self, last):
        self.calls, self.last = [], last

    def put(self, tokens):
        self.calls.append(tokens.tolist())

    def end(self):
        self.calls.append("end")

    def __call__(self, text, scores, **_):
        return torch.full((len(text),), text.shape[1] >= self.last, device=text.device)

    def process(self, text, scores):
        self.calls.append(text.tolist())
        return scores.roll(1, -1)


def test_callers_own_objects_see_no_step_too_many(model, real_device):
    inputs, own = prompts(2, 5, device=real_device), Recorder(9)
    text = model.generate(**inputs, **GREEDY, streamer=own, stopping_criteria=[own], logits_processor=[own.process])
    calls = [each for n in range(5, 9) for each in (text[:, :n].tolist(), text[:, n].tolist())]
    assert own.calls == [inputs["input_ids"].tolist(), *calls, "end"]
    assert torch.equal(text, both(model, inputs, logits_processor=[own.process])[1][:, :9])


@pytest.mark.parametrize("name", ["gemma2", "qwen3_5_text"])
def test_a_cache_and_scores_are_returned_and_taken_again(real_device, name):
    model, inputs = converted(name, real_device), prompts(2, 11, True, real_device)
    named = {"return_dict_in_generate": True, "output_scores": True, "stopping_criteria": [Recorder(16)]}
    results, continued = both(model, inputs, **named), []
    torch.testing.assert_close(*[torch.stack(each.scores) for each in results], atol=1e-4, rtol=0)
    for result, is_eager in zip(results, (False, True), strict=True):
        key, cache = list(result.items())[-1]
        text = torch.cat([result.sequences, inputs["input_ids"][:, -3:]], 1)
        more = {
            "input_ids": text,
            "attention_mask": (torch.arange(19) >= torch.tensor([[0], [2]])).long().to(real_device),
        }
        continued.append(logits_of(model, more | {key: cache}, 4, disable_compile=is_eager)[1])
        assert cache.get_seq_length() == 22
    assert errors(*continued).max() < 3e-5


def test_attention_that_is_not_causal_sees_no_unused_slot():
    check_steps(converted("llama", is_causal=False), prompts(2, 5, padded=True), 3)


def test_longrope_turns_a_whole_prompt_alike(small_caches):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 24, "factor": 4.0}
    model = converted("llama", rope_parameters=rope | {"short_factor": [1.0] * 32, "long_factor": [4.0] * 32})
    assert explained(model, prompts(1, 30)).kernel == "step"
    for length in (30, 22):
        check_steps(model, prompts(1, length), 4)


@torch.no_grad()
def test_adapters_stay_on_the_fast_path(model, real_device):
    peft = pytest.importorskip("peft")
    inputs, config = prompts(2, 7, True, real_device), peft.LoraConfig("CAUSAL_LM", target_modules="all-linear")
    text, plain = logits_of(model, inputs, 4)
    adapted = peft.get_peft_model(model, config).eval()
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.normal_(std=0.3)
    assert explained(adapted, inputs).kernel == "step"
    check_steps(adapted, inputs, 4)
    assert errors(logits_of(adapted, inputs, 4, text)[1], plain).min() > 1e-2
    with adapted.disable_adapter():
        assert errors(logits_of(adapted, inputs, 4, text)[1], plain).max() < 3e-5


@torch.library.custom_op("tests::waiting", mutates_args=())
def waiting(x: torch.Tensor) -> torch.Tensor:
    return x * (x.abs().sum().item() > 0)


waiting.register_fake(lambda x: torch.empty_like(x))


def _solving(self, x):
    return x * torch.linalg.eigvalsh(x.new_ones(2, 2) + 0 * x.flatten()[0])[1]


@pytest.mark.parametrize("forward", [_solving, lambda self, x: waiting(x)], ids=["solver", "unknown"])
def test_a_step_that_cannot_be_captured_spoils_nothing_else(model, real_device, forward):
    model.model.layers[0].mlp.act_fn = type("Activation", (torch.nn.Module,), {"forward": forward})()
    for rows in (2, 1):
        check_steps(model, prompts(rows, 7, device=real_device), 6)
        torch.cuda.empty_cache()
    inputs, is_gpu = prompts(1, 7, device=real_device), real_device.type == "cuda"
    assert ("could not be captured" in explained(model, inputs).reason) == (is_gpu or forward is _solving)
    other = converted(device=real_device)
    check_steps(other, inputs, 6)
    assert ("one CUDA graph" in explained(other, inputs).reason) == is_gpu


def test_threads_generate_at_once(model, real_device):
    texts = [prompts(1 + i, 5 + i, True, real_device) for i in range(2)]
    results, meeting = [None, None], threading.Barrier(2, timeout=120)

    def meet(text, scores):
        meeting.wait()
        return scores

    def work(i):
        results[i] = model.generate(**texts[i], max_new_tokens=10, do_sample=True, top_k=1, logits_processor=[meet])

    threads = [threading.Thread(target=work, args=(i,)) for i in range(2)]
    for method in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            method(thread)
    assert all(torch.equal(result, both(model, text)[1]) for result, text in zip(results, texts, strict=True))


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("call", [1, 3, 5])
def test_an_interrupted_call_leaves_the_model_usable(model, real_device, monkeypatch, error, call):
    """On a GPU the calls are in the prompt, in the first step, and in its capture."""
    from fewbits._ops.fused import products

    if call == 5 and real_device.type == "cpu":
        pytest.skip("a CPU replays what its first step recorded")
    inputs, gemm, calls = prompts(2, 5, device=real_device), products.gemm, []

    def failing(x, w, **named):
        calls.extend([w] * (named.get("epilogue") is not None and named["epilogue"].returns_tuple))
        if len(calls) == call and not fb._ops.core.explain.recorder.plans:
            raise error
        return gemm(x, w, **named)

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(fb._graph.Runner, "_compile", lambda *_: None)
        patch.setattr(products, "gemm", failing)
        model.generate(**inputs, **GREEDY)
    assert torch.equal(*both(model, inputs, do_sample=True))


def test_no_weight_and_no_cache_is_kept_alive(real_device):
    model, inputs = converted(device=real_device), prompts(1, 5, device=real_device)
    with torch.inference_mode():
        model.generate(**inputs, **GREEDY)
    model.generate(**inputs, **GREEDY)
    data = weakref.ref(model.model.layers[0].mlp.up_proj.weight.qtensor.data)
    fb.revert(model.model.layers[0])
    gc.collect()
    assert data() is None and torch.equal(*both(copy.deepcopy(model), inputs))
    model = weakref.ref(model)
    gc.collect()
    assert model() is None
