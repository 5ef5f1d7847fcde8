"""What vLLM makes of our checkpoints, by the rules of `served`."""

# ruff: noqa: F811

import pytest
import torch
from architectures import ARCHITECTURES, tiny
from loaded_cases import compressed, edit, load, tensors_of, write
from served import assert_served, failures, misreadings
from written_cases import assert_same_layers, assert_same_weights, described, our_weights, small_model

import fewbits as fb
from tests.cli.test_cli import fewbits, report  # noqa: F401

pytestmark = pytest.mark.usefixtures("reference")
ATTENTION = "model.layers.0.self_attn"


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        *[(name, "nvfp4") for name in ("llama", "bert", "lfm2", "qwen3_5_text")],
        *[(name, "fp8") for name in ("smollm2", "deepseek_v3", "qwen3_5_text")],
        *[("smollm2", recipe) for recipe in ("fp8_weights", "int4_weights")],
        *[("mixtral", recipe) for recipe in ("int8", "int8_weights", "nvfp4", "fp8_tensor")],
    ],
)
def test_both_writers_agree_and_are_served(report, tmp_path, name, recipe):
    tiny(name, torch.bfloat16).save_pretrained(tmp_path / "source")
    options = ("--recipe", recipe, "--no-portable", *(("--group-size", 128) if recipe == "int4_weights" else ()))
    report("quantize", tmp_path / "source", tmp_path / "out", *options, "--device", "cpu")
    fb.convert(tiny(name, torch.bfloat16), recipe).save_pretrained(tmp_path / "saved", portable=False)
    assert described(tmp_path / "out") == described(tmp_path / "saved")
    assert_served(tmp_path / "out"), assert_served(tmp_path / "saved")
    if recipe in ("nvfp4", "fp8"):
        assert_same_layers(load(tmp_path / "out"), load(tmp_path / "saved"))


def test_the_command_leaves_a_small_group_whole_to_keep_the_blocks_of_128(report, tmp_path, monkeypatch):
    kind, settings = ARCHITECTURES["deepseek_v3"]
    monkeypatch.setitem(ARCHITECTURES, "deepseek_v3", (kind, settings | {"n_routed_experts": 24}))
    tiny("deepseek_v3").save_pretrained(tmp_path / "source")
    result = report("quantize", tmp_path / "source", tmp_path / "out", "--device", "cpu")
    assert result["unquantized"].keys() == {f"{ATTENTION}.q_a_proj", f"{ATTENTION}.kv_a_proj_with_mqa"}
    assert described(tmp_path / "out")["weight_block_size"] == [128, 128]
    assert_served(tmp_path / "out")


def test_static_fp8_is_saved_as_compressed_tensors(tmp_path):
    compressed(tmp_path, "llama", {"FP8": ["Linear"]})
    (model := load(tmp_path)).save_pretrained(tmp_path)
    assert {f"{ATTENTION}.q_proj.weight_scale", f"{ATTENTION}.q_proj.input_scale"} <= tensors_of(tmp_path).keys()
    assert_served(tmp_path)
    assert_same_layers(load(tmp_path), model)


def with_query(factor):
    """A model whose query has a global scale of its own."""
    model = fb.convert(small_model("llama"), "nvfp4_weights")
    query = model.get_submodule(ATTENTION).q_proj
    q = fb.quantize(fb.dequantize(query.weight), "nvfp4", global_scale=query.weight.global_scale * factor)
    model.get_submodule(ATTENTION).q_proj = fb.nn.Linear(q, query.bias)
    return model


def test_global_scales_that_came_apart_are_brought_together_exactly(tmp_path):
    (model := with_query(4)).save_pretrained(tmp_path)
    assert_served(tmp_path)
    assert_same_weights(our_weights(load(tmp_path)), our_weights(model))


def test_global_scales_that_cannot_be_shared_are_kept_from_servers(tmp_path):
    with pytest.raises(ValueError, match=r"q_proj.*portable=False"):
        (model := with_query(3)).save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, portable=False)
    assert list(failures(tmp_path)) == ["the config is rejected"]
    assert_same_layers(load(tmp_path), model)


def test_the_rules_find_the_faults(tmp_path):
    compressed(tmp_path, "llama", {"NVFP4": ["Linear"]})
    edit(tmp_path, {f"{ATTENTION}.o_proj.input_global_scale": None})
    found = " ".join(misreadings(tmp_path))
    assert "largest weight_global_scale" in found and "o_proj: the input's scale stays uninitialised" in found
    fb.convert(small_model("ragged")).save_pretrained(tmp_path)
    write(tmp_path, quantization_config=described(tmp_path) | {"weight_block_size": [128, 128]})
    edit(tmp_path, {"model.layers.0.mlp.up_proj.weight_scale_inv": None})
    found = " ".join(failures(tmp_path))
    assert "q_proj: the group is off the grid" in found and "gate_proj: only a part" in found
