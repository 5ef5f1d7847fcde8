"""Engines on a Hopper, with and without the plugin, beside `fb.load`'s model on the CPU in float32.

Errors are means, as shares of the spread of the log-probabilities. A misread scale gives about 1.
"""

import pytest
import torch
from engines import answers, answers_of, counted, engine, errors, free_memory, logged, without_plugin, written

import fewbits as fb

pytestmark = pytest.mark.hopper
BFLOAT16 = 0.03  # what its roundings give in two layers
WIDE = {"hidden_size": 512, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
DENSE = WIDE | {"head_dim": 128}
ROUTED = {"moe_intermediate_size": 256, "num_experts_per_tok": 4}
LATENT = {"num_attention_heads": 16, "num_key_value_heads": 16, "kv_lora_rank": 512, "qk_nope_head_dim": 128}
MODELS = {
    "qwen3": DENSE,
    "qwen3_moe": DENSE | ROUTED | {"num_experts": 4, "norm_topk_prob": True},
    "deepseek_v3": WIDE | ROUTED | LATENT | {"v_head_dim": 128, "n_routed_experts": 4, "first_k_dense_replace": 1},
}
ON_GPU = {"dtype": "bfloat16", "kv_cache_memory_bytes": 1 << 25, "gpu_memory_utilization": 0.01}
COMPILED = {"compiled": "inductor"}


@pytest.fixture(autouse=True)
def with_free_memory():
    free_memory()


def assert_within_rounding(found, folder, more=0.0):
    """Two engines round each activation apart, so they differ by up to 1.5 times what that rounding does to one."""
    with fb.options(backend="reference"):
        model, plain = (fb.load(folder, device="cpu", dtype=torch.float32, activations=each) for each in (True, False))
        error, rounding = errors(found, plain).mean(), errors(answers_of(model, found), plain).mean()
    print(f"error {error:.4f}, of which the format may give {rounding:.4f}")
    assert error < BFLOAT16 + 1.5 * rounding + more


@pytest.mark.parametrize(
    ("name", "recipe", "options"),
    [
        ("qwen3", "fp8", COMPILED),
        ("qwen3", "int4_weights", COMPILED | {"kv_cache_dtype": "fp8"}),
        ("qwen3_moe", "fp8", COMPILED),
        ("qwen3_moe", "int4_weights", COMPILED),
        ("deepseek_v3", "fp8", COMPILED),
        ("deepseek_v3", "int8_weights", {"kv_cache_dtype": "fp8"}),
        *[("qwen3_moe", recipe, {}) for recipe in ("fp8_row", "int8", "int4_fp8", "mxfp4_weights", "nvfp4_weights")],
    ],
)
def test_with_the_plugin(tmp_path, name, recipe, options):
    with fb.options(backend="reference"):
        written(tmp_path, name, recipe, torch.bfloat16, **MODELS[name])
    with logged() as lines, counted() as calls, engine(tmp_path, **ON_GPU, **options) as llm:
        found = answers(llm)
    assert calls["products"] and calls["paged_attention"] and len(lines) == 1 + ("compiled" in options)
    assert_within_rounding(found, tmp_path, 2**-4 * ("kv_cache_dtype" in options))


def test_a_recipe_while_loading(tmp_path):
    with fb.options(backend="reference"):
        for recipe in (None, "int4_weights"):
            written(tmp_path / str(recipe), "qwen3_moe", recipe, torch.bfloat16, **MODELS["qwen3_moe"])
    with engine(tmp_path / "None", **ON_GPU, quantization="fewbits_int4_weights") as llm:
        assert_within_rounding(answers(llm), tmp_path / "int4_weights")


def test_the_memory_of_the_graphs_is_measured(tmp_path, monkeypatch):
    """As by default, vLLM first captures them over a cache that it then drops."""
    measured = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.06, "num_gpu_blocks_override": 64}
    for name, value in measured.items():
        monkeypatch.setitem(ON_GPU, name, value)
    test_with_the_plugin(tmp_path, "qwen3_moe", "fp8", COMPILED)


@pytest.mark.parametrize(
    ("name", "recipe", "options"),
    [
        *[(name, recipe, {}) for name in MODELS for recipe in ("fp8_row", "int8")],
        *[(name, recipe, {}) for name in ("qwen3", "qwen3_moe") for recipe in ("fp8", "int4_fp8")],
        *[("qwen3", recipe, {}) for recipe in ("fp8_tensor", "mxfp8", "int8_weights", "int4_weights")],
        ("qwen3_moe", "int4_weights", {"moe_backend": "triton"}),
        ("deepseek_v3", "fp8", {"linear_backend": "triton"}),
    ],
)
def test_without_the_plugin(tmp_path, name, recipe, options):
    """Those that need none of Marlin, Humming and DeepGEMM."""
    with fb.options(backend="reference"):
        written(tmp_path, name, recipe, torch.bfloat16, **MODELS[name])
    with without_plugin(), counted() as calls, engine(tmp_path, **ON_GPU, **options) as llm:
        found = answers(llm)
    assert not calls
    assert_within_rounding(found, tmp_path)
