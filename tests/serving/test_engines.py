"""Whole engines give the log-probabilities of `fb.load`, with chunked prefill, shared prefixes and decoding.

In float32 the two differ only in the order of their sums. That now and then moves a quantized activation by one step.
A scale or a row in the wrong place gives errors as large as the spread of the log-probabilities, which is the unit.
"""

import pytest
import torch
from engines import RoundingCache, answers, counted, engine, errors, logged, model_of, written

import fewbits as fb

SUMS, STEPS = 1e-4, 0.03  # the largest error without quantized activations, and the mean one with them
FUSED = "fewbits has fused SwiGLUs: 2, residual sums: 4, norms: 4, RoPEs: 2."


@pytest.mark.parametrize(("name", "changes"), [("llama", {"mlp_bias": True}), ("qwen3", {"attention_bias": True})])
def test_a_compiled_dense_model_is_fused(tmp_path, name, changes):
    """vLLM runs the first with transformers' modules, and the second with its own."""
    written(tmp_path, name, "int4_weights", num_key_value_heads=1, **changes)
    with logged() as lines, engine(tmp_path, "eager") as llm, counted() as calls:
        found = answers(llm)
    assert errors(found, fb.load(tmp_path)).max() < SUMS
    assert "8 linear layers (int4" in lines[0] and "2 attention layers (paged, auto cache)" in lines[0]
    assert lines[1] == (FUSED if name == "qwen3" else FUSED.replace(", RoPEs: 2", ""))
    assert calls["products"] and calls["paged_attention"] and calls["write_pages"]


def test_a_mixture_is_quantized_as_it_loads(tmp_path):
    changes = {"num_experts": 4, "num_experts_per_tok": 2, "norm_topk_prob": True, "mlp_only_layers": [1]}
    written(tmp_path, "qwen3_moe", **changes)
    with logged() as lines, engine(tmp_path, "eager", quantization="fewbits_fp8") as llm, counted() as calls:
        found = answers(llm)
    assert errors(found, fb.convert(model_of("qwen3_moe", **changes), "fp8")).mean() < STEPS
    assert "1 expert layer (fp8_128x128 weights, fp8_1x128 activations)" in lines[0]
    assert lines[0].endswith("vLLM keeps 1 linear layer (skipped by the recipe).")
    assert lines[1] == FUSED.replace("SwiGLUs: 2", "SwiGLUs: 1")
    assert calls["experts"] and calls["products"] and calls["write_cache"]


def assert_matches(found, model, cache):
    """An FP8 cache is far closer to the model with such a cache than to the model without."""
    if cache == "auto":
        assert errors(found, model).max() < SUMS
    else:
        assert errors(found, model, RoundingCache).mean() < errors(found, model).mean() / 10


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_latent_attention(tmp_path, cache):
    written(tmp_path, "deepseek_v3", "int8_weights", first_k_dense_replace=1, n_routed_experts=4, num_experts_per_tok=4)
    with logged() as lines, engine(tmp_path, kv_cache_dtype=cache) as llm, counted() as calls:
        found = answers(llm)
    assert_matches(found, fb.load(tmp_path), cache)
    assert f"2 attention layers (MLA, {cache} cache)" in lines[0]
    assert calls["paged_attention"] and calls["experts"]


def test_a_window_and_a_cap_over_an_fp8_cache(tmp_path):
    written(tmp_path, "gemma2", "int8_weights", sliding_window=16, attn_logit_softcapping=0.5)
    with engine(tmp_path, kv_cache_dtype="fp8") as llm, counted() as calls:
        found = answers(llm)
    model = fb.load(tmp_path)
    model.set_attn_implementation("eager")
    assert_matches(found, model, "fp8")
    assert calls["paged_attention"]


@pytest.mark.parametrize("holds_graphs", ["0", "1"])
def test_inductor_in_bfloat16_and_a_second_start_from_its_cache(tmp_path, monkeypatch, holds_graphs):
    monkeypatch.delenv("VLLM_DISABLE_COMPILE_CACHE")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setenv("VLLM_USE_MEGA_AOT_ARTIFACT", holds_graphs)
    folder, starts = written(tmp_path / "model", "qwen3", "int4_weights", torch.bfloat16), []
    with logged() as lines:
        for _ in range(2):
            with engine(folder, "inductor", dtype="bfloat16") as llm:
                starts.append(answers(llm))
    assert lines.count(FUSED) == 1
    assert all(torch.equal(first[1], second[1]) for first, second in zip(*starts, strict=True))
    assert errors(starts[1], fb.load(folder)).mean() < STEPS
