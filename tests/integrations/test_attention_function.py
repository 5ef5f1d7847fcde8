"""`attn_implementation="fewbits"` against transformers' `eager`."""

import inspect
import subprocess
import sys
from functools import partial

import pytest
import torch
import transformers
from attending_cases import (
    CAPACITY,
    WINDOW,
    assert_linear,
    assert_same,
    batch,
    build,
    in_steps,
    no_gradients,
    recorded_calls,
    twins,
)
from transformers import AutoModel, AutoModelForSeq2SeqLM, DynamicCache, StaticCache

import fewbits as fb
from fewbits.integrations._attention import batching as _batching
from fewbits.integrations._attention import function as _attention
from fewbits.integrations._attention import masks as _masks
from tests.integrations.test_real_model import model_and_tokens

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # 5.17 has no other name for it
without_gradients, calls = pytest.fixture(no_gradients, autouse=True), pytest.fixture(recorded_calls)


def test_importing_fewbits_does_not_load_transformers():
    subprocess.run([sys.executable, "-c", "import sys, fewbits; assert 'transformers' not in sys.modules"], check=True)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("name", ["qwen3", "mistral", "gemma2", "gpt_oss", "deepseek_v3"])
def test_decoders_match_eager_with_no_full_mask(real_device, calls, name, static, padded):
    ours, eager = twins(name, real_device)
    tokens, mask = batch(real_device)
    mask = mask if padded else None
    cache = StaticCache(ours.config, CAPACITY) if static else DynamicCache(config=ours.config)
    assert_same(in_steps(ours, tokens, mask, cache), in_steps(eager, tokens, mask, None, (20,)))
    assert_linear(calls)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_an_unpadded_prompt_starts_at_the_first_key_of_a_static_cache(real_device, calls, name):
    ours, eager = twins(name, real_device)
    tokens, mask = batch(real_device, padded=False, length=3)
    run = {"attention_mask": mask, "max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    got = ours.generate(tokens, past_key_values=StaticCache(ours.config, CAPACITY), disable_compile=True, **run)
    assert_same(torch.stack(got.logits, 1), eager(got.sequences).logits[:, 2:-1])
    assert [call["lengths"].tolist() for call in calls[-6::2]] == [[3, 3], [4, 4], [5, 5]]


@pytest.mark.parametrize("name", ["llama4_text", "doge", "bloom"])
def test_chunks_and_masks_that_a_model_uses_itself(real_device, name):
    ours, eager = twins(name, real_device)
    tokens, mask = batch(real_device)
    expected = in_steps(eager, tokens, mask, DynamicCache(config=eager.config))
    assert_same(in_steps(ours, tokens, mask, DynamicCache(config=ours.config)), expected)


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize("case", ["packed", "own mask", "not causal"])
def test_other_patterns(real_device, name, case):
    ours, eager = twins(name, real_device)
    tokens, _ = batch(real_device)
    allowed = (torch.rand(2, 1, 20, 20) < 0.5) | torch.eye(20, dtype=torch.bool)
    options = {
        "packed": {"position_ids": torch.arange(20, device=real_device)[None] % 8},
        "own mask": {"attention_mask": torch.where(allowed, 0, -torch.inf).to(real_device)},
        "not causal": {"is_causal": False},
    }[case]
    assert_same(*(model(tokens, use_cache=False, **options).logits for model in (ours, eager)))


@pytest.mark.parametrize("create", ["create_causal_mask", "create_sliding_window_causal_mask"])
@pytest.mark.parametrize(
    "overlay",
    [
        {},
        {"or_mask_function": lambda b, h, q, k: k == 7},
        {"and_mask_function": lambda b, h, q, k: k != 7},
        {"block_sequence_ids": torch.tensor([[-1] * 8 + [0] * 4 + [-1] * 8] * 2)},
    ],
)
def test_a_mask_that_is_edited_is_that_of_eager(create, overlay):
    _, padding = batch("cpu")
    configs = [transformers.MistralConfig(sliding_window=WINDOW, attn_implementation=n) for n in ("fewbits", "eager")]
    make = partial(getattr(transformers.masking_utils, create), **overlay)
    for use in (lambda m: m[..., :9], lambda m: torch.ones(20) + m, lambda m: torch.cat([m, m]), lambda m: m.bool()):
        assert torch.equal(*(use(make(config, torch.empty(2, 20, 0), padding, None)) for config in configs))
    ours, eager = (make(config, torch.empty(2, 20, 0), padding, None) for config in configs)
    assert isinstance(ours.to("meta"), torch.Tensor if overlay else _masks.Mask)
    ours[..., 6] = eager[..., 6] = -torch.inf
    q = torch.randn(2, 2, 20, 16)
    expected = torch.nn.functional.scaled_dot_product_attention(q, q, q, eager).transpose(1, 2)
    assert_same(_attention.attend(torch.nn.Module(), q, q, q, ours)[0][:, 7:], expected[:, 7:])


@pytest.mark.parametrize(("queries", "causal"), [(1, True), (4, True), (7, True), (9, True), (7, False)])
def test_with_no_mask_causality_is_that_of_sdpa(real_device, queries, causal):
    q, k, v = (torch.randn(2, 2, length, 16, device=real_device) for length in (queries, 7, 7))
    module = torch.nn.Module()
    module.is_causal = causal
    sdpa = transformers.AttentionInterface()["sdpa"]
    assert_same(*(attend(module, q, k, v, None)[0] for attend in (_attention.attend, sdpa)))


@pytest.mark.parametrize("padded", [False, True])
def test_an_encoder(real_device, calls, padded):
    tokens, mask = batch(real_device)
    models = twins("bert", real_device, kind=AutoModel)
    assert_same(*(model(tokens, attention_mask=mask if padded else None).last_hidden_state for model in models))
    assert_linear(calls)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["bart", "t5"])
def test_an_encoder_and_a_decoder(real_device, name, cache):
    ours, eager = twins(name, real_device, kind=AutoModelForSeq2SeqLM)
    tokens, mask = batch(real_device)
    run = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    got = ours.generate(tokens, attention_mask=mask, cache_implementation=cache, **run)
    inputs = {"input_ids": tokens, "attention_mask": mask, "decoder_input_ids": got.sequences[:, :-1].contiguous()}
    assert_same(torch.stack(got.logits, 1), eager(**inputs).logits)
    assert_same(ours(**inputs).logits, eager(**inputs).logits)


def test_autocast_decides_the_dtype(real_device, calls):
    with torch.autocast(real_device.type, torch.bfloat16):
        assert build("llama", real_device)(batch(real_device)[0]).logits.isfinite().all()
    assert {call[name].dtype for call in calls for name in "kv"} == {torch.bfloat16}


def test_what_attention_lacks_is_an_error():
    model, (tokens, _) = build("llama", "cpu", attention_dropout=0.1), batch("cpu")
    for name, value in (("output_attentions", True), ("head_mask", torch.ones(2)), ("indices", tokens)):
        with pytest.raises(ValueError, match=f'{name} is .* must then be "eager"'):
            model(tokens, **{name: value})
    with torch.enable_grad(), pytest.raises(NotImplementedError, match="attention has no backward pass"):
        model(tokens, labels=tokens).loss.backward()
    with pytest.raises(ValueError, match=r"dropout is 0\.1 in training"):
        model.train()(tokens)


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss", "gemma2", "deepseek_v3"])
def test_continuous_batching_runs_on_pages(real_device, monkeypatch, name):
    if name == "deepseek_v3" and "cache" not in inspect.signature(transformers.LlamaModel.forward).parameters:
        pytest.skip("this transformers has no pages for latent vectors")
    (ours, eager), tables = twins(name, real_device), set()

    def record(q, k, *args, **options):
        tables.add(k.shape[2])
        return fb.paged_attention(q, k, *args, **options)

    monkeypatch.setattr(_batching, "paged_attention", record)
    prompts = [torch.randint(3, 64, (length,)).tolist() for length in (3, 41, 20)]
    config = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1, pad_token_id=0)
    fields = transformers.ContinuousBatchingConfig.__dataclass_fields__
    sizes = {"page_size" if "page_size" in fields else "block_size": 32, "num_blocks": 32, "max_batch_tokens": 24}
    if name == "gpt_oss":  # transformers' experts in float32 wait for the device
        sizes["use_cuda_graph"] = False
    results = ours.generate_batch(prompts, config, transformers.ContinuousBatchingConfig(**sizes), progress_bar=False)
    for prompt, result in zip(prompts, results.values(), strict=True):
        tokens = torch.tensor([prompt + result.generated_tokens], device=real_device)
        logits = eager(tokens).logits[0, len(prompt) - 1 : -1]
        assert len(logits) == 5
        assert_same(logits.gather(1, tokens[0, len(prompt) :, None])[:, 0], logits.amax(1))
    assert tables == ({_batching.RUN, 32} if name == "qwen3" else {_batching.RUN})
    assert ours.config._attn_implementation == "fewbits"


@pytest.mark.hub
def test_a_real_model(real_device):
    model, tokens = (each.to(real_device) for each in model_and_tokens())
    mask = (torch.arange(40) >= torch.tensor([[0], [13], [39]])).long().to(real_device)
    inputs = {"input_ids": tokens[0, :120].view(3, 40) * mask, "attention_mask": mask}
    expected = model(**inputs).logits[mask.bool()]
    model.set_attn_implementation("fewbits")
    assert_same(model(**inputs).logits[mask.bool()], expected)
