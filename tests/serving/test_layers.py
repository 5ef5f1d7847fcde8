"""vLLM's own loader gives our layers the very weights of `fb.load`, and they give its layers' results."""

import json

import pytest
import torch
from engines import RoutedExperts, joined_names, layers_of, loaded, matrices_for, model_of, written
from loaded_cases import block_fp8, compressed, edit
from published_cases import AWQ, GPTQ, awq, compressed_config, fp8, gptq, nvfp4, packed, publish
from written_cases import our_weights

import fewbits as fb
from fewbits.integrations._vllm.experts import ExpertsMethod
from fewbits.nn._recipes import NAMED

pytestmark = pytest.mark.usefixtures("reference")
MIXTURE = {"num_hidden_layers": 1}
# A scale over a whole input would mix requests, so these are served with one for each row, or unquantized.
SERVED_AS = {"fp8_tensor": fb.Recipe("fp8_tensor", "fp8_row"), "nvfp4": "nvfp4_weights"}
ATTENTION = "model.layers.0.self_attn"


@torch.no_grad()
def assert_same_layers(served, model):
    weights, ours = our_weights(model), [each for each in layers_of(served) if hasattr(each.quant_method, "source")]
    assert len(ours) >= 3
    for layer in ours:
        method, x = layer.quant_method, torch.randn(5, 256, generator=torch.Generator().manual_seed(0))
        if isinstance(layer, RoutedExperts):
            (gate, up), down = method.mixture.gate_up, method.mixture.down
            held = [torch.cat([fb.dequantize(gate), fb.dequantize(up)], 1), fb.dequantize(down)]
            x, index, scores = x[:, : layer.hidden_size], torch.tensor([[0, 2], [1, 0]] * 2 + [[2, 1]]), x[:, :2].abs()
            found, wanted = (
                method.apply(layer, x, scores, index),
                model.get_submodule(layer.layer_name)(x, index, scores),
            )
        else:
            held, x = [fb.dequantize(method.matrix.weight)], x[:, : layer.input_size]
            found = method.apply(layer, x)
            wanted = torch.cat([model.get_submodule(name)(x) for name in joined_names(layer)], 1)
        for own, due in zip(held, matrices_for(layer, weights), strict=True):
            assert torch.equal(own, due)
        torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("recipe", NAMED)
def test_each_recipe_from_a_checkpoint(tmp_path, recipe):
    served = loaded(written(tmp_path, "qwen3_moe", recipe, torch.bfloat16, **MIXTURE))
    model = fb.convert(model_of("qwen3_moe", torch.bfloat16, **MIXTURE), SERVED_AS.get(recipe, recipe))
    assert [type(each.quant_method) for each in layers_of(served)].count(ExpertsMethod) == 1
    assert_same_layers(served, model if recipe in SERVED_AS else fb.load(tmp_path))


@pytest.mark.parametrize("recipe", ["fp8_row", "int4_fp8", "mxfp4", "nvfp4_weights"])
def test_a_recipe_while_loading(tmp_path, recipe):
    served = loaded(written(tmp_path, "qwen3_moe", **MIXTURE), quantization=f"fewbits_{recipe}", dtype="float32")
    assert not any(each.numel() for layer in layers_of(served)[:2] for each in layer.parameters())
    assert_same_layers(served, fb.convert(model_of("qwen3_moe", **MIXTURE), recipe))


MODELOPT = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4", "group_size": 16, "ignore": ["lm_head", "*.gate"]}
STATIC = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["model.layers.0.mlp.gate"]}
PUBLISHED = {
    "awq": (AWQ, awq()),
    "gptq": (GPTQ, gptq()),
    "gptq with negative scales": (GPTQ, gptq(signs=True)),
    "zero points": (
        compressed_config(symmetric=False) | {"format": "pack-quantized", "ignore": ["lm_head", "re:.*gate$"]},
        packed(symmetric=False),
    ),
    "a static scale for each matrix": (STATIC, fp8(False, input_scale=torch.tensor(0.01))),
    "modelopt": (MODELOPT, nvfp4),
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_conventions_of_others(tmp_path, name):
    publish(tmp_path, model_of("qwen3_moe", **MIXTURE), *PUBLISHED[name])
    assert_same_layers(loaded(tmp_path, dtype="float16"), fb.load(tmp_path))


@pytest.mark.parametrize("name", ["gptq", "zero points"])
def test_groups_that_are_scattered_over_a_row_are_refused(tmp_path, name):
    config, encode = (
        (GPTQ | {"desc_act": True}, gptq(scattered=True))
        if name == "gptq"
        else (PUBLISHED[name][0], packed(True, False))
    )
    publish(tmp_path, model_of("qwen3"), config, encode)
    with pytest.raises(ValueError, match=r"desc_act=True|weight_g_idx"):
        loaded(tmp_path, dtype="float16")


@pytest.mark.parametrize("scheme", ["NVFP4", "FP8"])
def test_calibrated_inputs_and_global_scales_that_differ_within_a_layer(tmp_path, scheme):
    compressed(tmp_path, "qwen3_moe", {scheme: ["re:.*_proj$"]})
    assert_same_layers(loaded(tmp_path), fb.load(tmp_path))


def test_layers_that_are_joined_inside_a_block(tmp_path):
    """vLLM alone refuses these."""
    block_fp8(tmp_path, "ragged")
    assert_same_layers(loaded(tmp_path, dtype="bfloat16"), fb.load(tmp_path))


def test_scales_are_as_narrow_as_their_values_allow(tmp_path):
    for dtype, scale in ((torch.bfloat16, "bf16"), (torch.float32, "f32")):
        layer = layers_of(loaded(written(tmp_path / scale, "qwen3", "int4_weights", dtype)))[0]
        assert layer.quant_method.matrix.weight.format.scale == scale


def test_a_missing_tensor_is_named(tmp_path):
    edit(written(tmp_path, "qwen3", "fp8_row"), {f"{ATTENTION}.k_proj.weight_scale": None})
    with pytest.raises(ValueError, match=f"no scale for some or all of {ATTENTION}.qkv_proj"):
        loaded(tmp_path)


def test_weights_are_not_reloaded(tmp_path):
    model = loaded(written(tmp_path, "qwen3"), quantization="fewbits_fp8")
    with pytest.raises(RuntimeError, match="cannot reload"):
        model.load_weights([(f"{ATTENTION}.o_proj.weight", torch.zeros(128, 128))])


def test_random_weights_need_no_checkpoint(tmp_path):
    (written(tmp_path, "qwen3_moe", "int4_weights", **MIXTURE) / "model.safetensors").unlink()
    layer = layers_of(loaded(tmp_path, load_format="dummy"))[0]
    assert layer.quant_method.apply(layer, torch.ones(1, 128)).std() > 0


@pytest.mark.parametrize(
    ("name", "expected"), [("k_proj", "has rows of 64"), ("experts.1.up_proj", "has 64 rows"), ("o_proj", "NaN")]
)
def test_a_wrong_tensor_is_named(tmp_path, name, expected):
    changes = {"k_proj": lambda w: w[:, :64], "experts.1.up_proj": lambda w: w[:64], "o_proj": lambda w: w / 0}
    parent = "model.layers.0.mlp" if "experts" in name else ATTENTION
    edit(written(tmp_path, "qwen3_moe", **MIXTURE), {f"{parent}.{name}.weight": changes[name]})
    with pytest.raises(ValueError, match=expected):
        loaded(tmp_path, quantization="fewbits_int8")


def test_the_config_of_modelopt_may_lie_in_its_own_file(tmp_path):
    publish(tmp_path, model_of("qwen3"), None, fp8(False, input_scale=torch.tensor(0.01)))
    settings = {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    own = {"producer": {"name": "modelopt"}, "quantization": settings | {"kv_cache_quant_algo": None}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(own))
    assert_same_layers(loaded(tmp_path, dtype="float16"), fb.load(tmp_path))


@pytest.mark.parametrize("quantized", ["before", "while loading"])
@pytest.mark.parametrize("name", ["phi3", "qwen2_moe", "deepseek_v3", "qwen3_5_text"])
def test_other_layouts(tmp_path, name, quantized):
    """Phi's projections are joined in the checkpoint, and the last has recurrent layers."""
    is_before = quantized == "before"
    written(tmp_path, name, "int8_weights" if is_before else None)
    served = loaded(tmp_path, dtype="float32", quantization=None if is_before else "fewbits_int8_weights")
    assert_same_layers(served, fb.convert(model_of(name), "int8_weights"))
