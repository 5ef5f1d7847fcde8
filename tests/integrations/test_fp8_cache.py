"""`FP8Cache` against a simulation of it.

Run as a script, it prints the divergence that docs/attention.md gives.
"""

import copy
import re
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from attending_cases import (
    CAPACITY,
    assert_linear,
    assert_same,
    batch,
    build,
    in_steps,
    no_gradients,
    recorded_calls,
    twins,
)
from attention_check import assert_attention
from transformers import AutoModelForSeq2SeqLM, DynamicCache, StaticCache

import fewbits as fb
from fewbits import _reference
from fewbits._cli.language_model import Totals
from fewbits.integrations._attention import function as _attention
from fewbits.integrations.transformers import FP8Cache
from tests.integrations.test_real_model import MODEL, model_and_tokens

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # 5.17 has no other name for it
without_gradients, calls = pytest.fixture(no_gradients, autouse=True), pytest.fixture(recorded_calls)


class Rounding(DynamicCache):
    """transformers' cache, holding what FP8 keeps of each token."""

    def update(self, keys, values, *args, **kwargs):
        rounded = (_reference.dequantize(_reference.quantize(each, "fp8_row")) for each in (keys, values))
        return super().update(*rounded, *args, **kwargs)


def one_layer(name, device, **options):
    """In a second layer, rounding errors in the first could tip a key to the next FP8 number."""
    return twins(name, device, num_hidden_layers=1, **options)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("capacity", [None, CAPACITY])
@pytest.mark.parametrize("name", ["qwen3", "mistral", "gemma2", "gpt_oss", "deepseek_v3"])
def test_the_fp8_cache_matches_its_simulation(real_device, calls, name, capacity, padded):
    ours, eager = one_layer(name, real_device)
    tokens, mask = batch(real_device)
    mask, cache = mask if padded else None, FP8Cache(ours.config, capacity)
    for ends in ((9, 10, 11, 18, 19, 20), (2, 3, 5, 8, 9)):
        expected = in_steps(eager, tokens, mask, Rounding(config=eager.config), ends)
        assert_same(in_steps(ours, tokens, mask, cache, ends), expected)
        assert cache.get_seq_length() == ends[-1]
        cache.reset()
    assert_linear(calls)
    if name != "deepseek_v3":  # which projects what it has cached
        assert {call[name].data.dtype for call in calls for name in "kv"} == {torch.float8_e4m3fn}


@pytest.mark.parametrize("capacity", [None, CAPACITY])
@pytest.mark.parametrize(("first", "has_sinks"), [(1, False), (12, False), (12, True)])
def test_a_common_offset_of_the_keys_costs_no_accuracy(real_device, capacity, first, has_sinks):
    """As in Qwen2.5, a few columns have a bias that is a hundred times their spread."""
    q, k, v = (torch.randn(2, heads, 30, 64, device=real_device) for heads in (4, 2, 2))
    offset = torch.zeros(2, 2, 1, 64, device=real_device).index_fill(3, torch.tensor([3, 40], device=real_device), 200)
    offset[1] *= -1
    q[..., 40] = -q[..., 3] + 0.02  # so that the sinks keep some weight
    sinks = torch.randn(4, device=real_device) if has_sinks else None

    def error(keys, cached=True):
        cache = FP8Cache(build("llama", "cpu").config, capacity)
        cache.update(keys.flip(0)[:, :, :first], v.flip(0)[:, :, :first], 0)
        cache.reorder_cache(torch.tensor([1, 0]))
        held = cache.update(keys[:, :, first:], v[:, :, first:], 0) if cached else (fb.quantize(keys, "fp8_row"), v)
        result, _ = _attention.attend(None, q, *held, is_causal=True, s_aux=sinks)
        return (result.transpose(1, 2) - fb.attention(q, keys, v, causal=True, sinks=sinks)).norm()

    assert error(k + offset) < 1.5 * error(k) < error(k + offset, cached=False) / 2


@pytest.mark.parametrize("capacity", [None, CAPACITY])
def test_the_fp8_cache_under_chunked_attention(real_device, capacity):
    ours, eager = one_layer("llama4_text", real_device)
    tokens, mask = batch(real_device)
    expected = in_steps(eager, tokens, mask, Rounding(config=eager.config))
    assert_same(in_steps(ours, tokens, mask, FP8Cache(ours.config, capacity)), expected)


@pytest.mark.parametrize("name", ["bart", "t5"])
def test_the_fp8_cache_in_an_encoder_and_a_decoder(real_device, name):
    layers = {"decoder_layers": 1} if name == "bart" else {"num_decoder_layers": 1}
    ours, eager = twins(name, real_device, kind=AutoModelForSeq2SeqLM, **layers)
    tokens, mask = batch(real_device)
    inputs = {"encoder_outputs": eager.get_encoder()(tokens, mask), "attention_mask": mask, "use_cache": True}
    results = []
    for model, kind in ((ours, FP8Cache), (eager, Rounding)):
        cache = transformers.EncoderDecoderCache(kind(config=model.config), kind(config=model.config))
        steps = (each.contiguous() for each in tokens[:, :4].split(3, 1))
        results.append(
            torch.cat([model(decoder_input_ids=s, past_key_values=cache, **inputs).logits for s in steps], 1)
        )
    assert_same(*results)


@pytest.mark.parametrize("kind", [DynamicCache, StaticCache, FP8Cache, partial(FP8Cache, max_cache_len=300)])
def test_each_call_in_bfloat16_is_within_its_bound(real_device, monkeypatch, kind):
    """These are the layouts that the caches give to the kernels for 16 bits."""
    checked = []

    def check(q, k, v, **options):
        checked.append(fb.attention(q, k, v, **options))
        result, lse = checked[-1] if options.pop("return_lse", False) else (checked[-1], None)
        options.pop("to", None)
        assert_attention(result, q, k, v, lse, **options)
        return checked[-1]

    monkeypatch.setattr(_attention, "attention", check)
    model = build("gpt_oss", real_device, head_dim=64, sliding_window=100).bfloat16()
    cache = StaticCache(model.config, 300) if kind is StaticCache else kind(config=model.config)
    in_steps(model, *batch(real_device, length=280), cache, (141, 142, 279, 280))
    assert len(checked) == 8


@pytest.mark.parametrize("capacity", [None, CAPACITY])
def test_grad_mode_changes_nothing_until_a_gradient_is_asked_for(capacity):
    model, (tokens, mask) = build("gemma2", "cpu"), batch("cpu")
    expected = in_steps(model, tokens, mask, FP8Cache(model.config, capacity))
    with torch.enable_grad():
        got = in_steps(model, tokens, mask, FP8Cache(model.config, capacity))
        assert torch.equal(got, expected)
        with pytest.raises(NotImplementedError, match="has no backward pass"):
            got.sum().backward()


@pytest.mark.parametrize("value_size", [16, 32])
@pytest.mark.parametrize(("name", "capacity"), [("llama", None), ("llama", 600), ("mistral", None)])
def test_a_cache_holds_the_bits_of_quantize_and_seldom_moves(real_device, name, capacity, value_size):
    cache = FP8Cache(build(name, "cpu").config, capacity)
    states = [torch.randn(2, 2, 600, size, device=real_device).bfloat16() for size in (16, value_size)]
    expected, start, stores = [fb.quantize(each, "fp8_row") for each in states], 0, []
    for end in (300, *range(301, 306), *range(310, 601, 10)):
        count, first = cache.get_mask_sizes(end - start, 0)
        for got, whole in zip(cache.update(*(each[:, :, start:end] for each in states), 0), expected, strict=True):
            assert got.shape[2] == count
            got, wanted = got[:, :, : end - first], whole[:, :, first:end]
            assert torch.equal(got.data.view(torch.uint8), wanted.data.view(torch.uint8))
            assert torch.equal(got.scale, wanted.scale)
        start = end
        stores.append(cache.layers[0].parts[0])
    assert len({store.data_ptr() for store in stores}) <= (1 if capacity else 3)
    assert max(store.shape[3] for store in stores) <= (128 if name == "mistral" else 768)


@pytest.mark.parametrize("capacity", [None, CAPACITY])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_rows_are_reordered_selected_and_repeated(real_device, name, capacity):
    ours, eager = one_layer(name, real_device)
    tokens, _ = batch(real_device)
    results = []
    for model, cache in ((ours, FP8Cache(ours.config, capacity)), (eager, Rounding(config=eager.config))):
        model(tokens[:, :9], past_key_values=cache)
        cache.batch_repeat_interleave(2)
        cache.reorder_cache(torch.tensor([2, 0, 0, 3], device=real_device))
        cache.batch_select_indices(torch.tensor([0, 2], device=real_device))
        results.append(in_steps(model, tokens, None, copy.deepcopy(cache), (10, 12), start=9))
    assert_same(*results)


@pytest.mark.parametrize(("name", "capacity"), [("llama", None), ("llama", CAPACITY), ("mistral", None)])
def test_cropping_goes_back(real_device, name, capacity):
    ours, eager = one_layer(name, real_device)
    tokens, _ = batch(real_device)
    cache, simulated = FP8Cache(ours.config, capacity), Rounding(config=eager.config)
    cache.activate_past_recording()
    ours(tokens[:, :9], past_key_values=cache)
    ours(batch(real_device, length=20 if capacity else 200)[0], past_key_values=cache)
    cache.crop(-20 if capacity else -200)
    eager(tokens[:, :9], past_key_values=simulated)
    assert_same(*(in_steps(m, tokens, None, c, (10, 12), start=9) for m, c in ((ours, cache), (eager, simulated))))


@pytest.mark.parametrize(
    ("capacity", "search"),
    [(None, {"num_beams": 2}), (CAPACITY, {"num_beams": 2}), (None, {"prompt_lookup_num_tokens": 3})],
)
def test_beam_search_and_speculation(capacity, search):
    ours, eager = one_layer("mistral", "cpu")
    tokens = batch("cpu", length=4)[0][:1].repeat(1, 3)
    run = {"attention_mask": torch.ones_like(tokens), "max_new_tokens": 8}
    got = ours.generate(tokens, past_key_values=FP8Cache(ours.config, capacity), **run, **search)
    beams = search.get("num_beams", 1)
    assert torch.equal(
        got, eager.generate(tokens, past_key_values=Rounding(config=eager.config), num_beams=beams, **run)
    )


@pytest.mark.parametrize(("name", "kind"), [("llama", StaticCache), ("gemma2", FP8Cache)])
def test_generation_compiles_to_one_graph(real_device, name, kind):
    """On a GPU it is also a CUDA graph, in which nothing can wait for the host."""
    if real_device.type == "cpu" and kind is StaticCache:
        pytest.skip("slow to trace, and its masks are those of the other case")
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    model, (tokens, mask) = build(name, real_device), batch(real_device, length=8)
    settings = transformers.CompileConfig(fullgraph=True)
    if real_device.type == "cpu":
        settings = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
        settings._compile_all_devices = True
    run = {"attention_mask": mask, "max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    got = model.generate(tokens, past_key_values=kind(model.config, CAPACITY), compile_config=settings, **run)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    mask, cache = torch.nn.functional.pad(mask, (0, 8), value=1), kind(model.config, CAPACITY)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    for logits, a, b in zip(got.logits, (0, *range(8, 15)), range(8, 16), strict=True):
        step = model(got.sequences[:, a:b], mask[:, :b], positions[:, a:b], past_key_values=cache)
        # Inductor rounds otherwise, which may tip an element to the next FP8 number: 2^-3 of one term in 16.
        assert_same(logits, step.logits[:, -1], 2**-6 if logits.is_cuda and kind is FP8Cache else 2**-13)


def test_masks_and_the_cache_are_built_inside_a_graph(real_device):
    torch.compiler.reset()
    model, (tokens, mask) = build("gemma2", real_device), batch(real_device)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_same(*(in_steps(m, tokens, mask, FP8Cache(model.config, CAPACITY), (9,)) for m in (compiled, model)))


def test_a_cache_that_cannot_work_is_an_error():
    model, (tokens, _) = build("mistral", "cpu"), batch("cpu", length=200)
    growing, static = FP8Cache(model.config), FP8Cache(model.config, 200)
    for cache in (growing, static):
        model(tokens, past_key_values=cache)
        with pytest.raises(ValueError, match=r"tokens_to_remove is -3, .* sliding window"):
            cache.crop(-3)
        with pytest.raises(ValueError, match="tokens_to_remove is 3; it must be minus"):
            cache.crop(3)
        with pytest.raises(ValueError, match=r"key_states has shape \(1, 1, 1, 16\); it must have \(2, 1, 1, 16\)"):
            model(tokens[:1, :1], past_key_values=cache)
    with pytest.raises(ValueError, match="max_cache_len is 8; it must be at least the 200 tokens"):
        model(tokens, past_key_values=FP8Cache(model.config, 8))
    with pytest.raises(ValueError, match="max_cache_len is 0"):
        FP8Cache(model.config, 0)
    with pytest.raises(TypeError, match="config is a MistralForCausalLM"):
        FP8Cache(model)
    model.set_attn_implementation("sdpa")
    for use in (lambda: FP8Cache(model.config), lambda: model(tokens, past_key_values=growing)):
        with pytest.raises(ValueError, match="attn_implementation is 'sdpa'; it must be 'fewbits'"):
            use()


@torch.no_grad()
def fp8_cache_fidelity(model, tokens):
    model.set_attn_implementation("sdpa")
    original, totals = model(tokens).logits[0, :-1], Totals()
    model.set_attn_implementation("fewbits")
    totals.add(original, model(tokens, past_key_values=FP8Cache(model.config)).logits[0, :-1], tokens[0, 1:])
    return totals


@pytest.mark.hub
def test_the_fp8_cache_in_a_real_model(real_device):
    model, tokens = (each.to(real_device) for each in model_and_tokens())
    totals = fp8_cache_fidelity(model, tokens[:, :128])
    assert 0 < totals.divergence / totals.predictions < 0.016  # what FP8 weights and activations cost


@pytest.mark.hub
def test_the_manuals_example():
    page, names = (Path(__file__).parents[2] / "docs/attention.md").read_text(), {}
    exec(next(each for each in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "generate" in each), names)
    assert "Paris" in transformers.AutoTokenizer.from_pretrained(MODEL).decode(names["tokens"][0])


if __name__ == "__main__":
    totals = fp8_cache_fidelity(*model_and_tokens())
    count = totals.predictions
    print(f"{MODEL}, {count} tokens: KL {totals.divergence / count:.4f}, top-1 {totals.agreements / count:.1%}")
    print("perplexity", *(f"{torch.e ** (loss / count):.2f}" for loss in (totals.original_loss, totals.converted_loss)))
