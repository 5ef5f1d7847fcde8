"""Models whose published checkpoints have names, classes or layouts of their own."""

# ruff: noqa: F811

import copy
import re
import zlib

import pytest
import torch
import transformers
from loaded_cases import EXPERTS, FP8, edit, load, quantized_layers, tensors_of, write
from published_cases import (
    AWQ,
    GPTQ,
    assert_loads_as,
    assert_same_logits,
    awq,
    blocks,
    compressed_config,
    either,
    fp8,
    gptq,
    model_of,
    mx,
    nvfp4,
    one_by_one,
    packed,
    publish,
    turned,
    unquantized,
    words,
)
from served import assert_served
from written_cases import COMMON, assert_refused_by_transformers, assert_same_layers, small_model

import fewbits as fb
from tests.cli.test_cli import fewbits, report  # noqa: F401

FUSED = r"experts\.(gate_up|down)_proj$"
BY_ROW = compressed_config(type="float", num_bits=8, strategy="channel", group_size=None)
WEIGHTS_IN_NVFP4 = {"quant_algo": "W4A16_NVFP4"}
ROUTED = COMMON | {"num_experts": 2, "moe_intermediate_size": 128}
SIGHT = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "deepstack_visual_indexes": []}


def family(name):
    """Qwen3-VL's gate and up together are square, so their shape cannot say which way round they are."""
    if name == "qwen3_vl_moe":
        return model_of(name, transformers.AutoModelForImageTextToText, text_config=ROUTED, vision_config=SIGHT)
    if name == "gemma4_text":
        sizes = {"top_k_experts": 2, "enable_moe_block": True, "hidden_size_per_layer_input": 0, "global_head_dim": 64}
        return model_of(name, **ROUTED, **sizes)
    return small_model(name, torch.float32)


@pytest.mark.parametrize(
    ("name", "config", "encode"),
    [
        ("llama4_text", BY_ROW, one_by_one(fp8(True), True)),
        ("llama4_text", WEIGHTS_IN_NVFP4, turned(nvfp4, True)),
        ("llama4_text", {"quant_method": "fbgemm_fp8"}, turned(fp8(True), True, "weight_")),
        ("gpt_oss", WEIGHTS_IN_NVFP4, turned(nvfp4, True)),
        ("qwen3_vl_moe", FP8, turned(blocks(), False, "weight_")),
        ("qwen3_vl_moe", WEIGHTS_IN_NVFP4, one_by_one(nvfp4, name="{module}.{part}_proj.{expert}")),
        ("gemma4_text", AWQ, one_by_one(awq())),
    ],
)
def test_the_layouts_of_experts(tmp_path, name, config, encode):
    assert_loads_as(tmp_path, publish(tmp_path, family(name), config, encode, FUSED))


def test_unquantized_experts_that_are_stored_one_by_one(tmp_path):
    encode = either("experts", one_by_one(unquantized, True), fp8(True))
    assert_loads_as(tmp_path, publish(tmp_path, "llama4_text", BY_ROW, encode, f"{FUSED}|q_proj"))


@pytest.mark.parametrize("scattered", ["_proj", "down_proj", "(gate|up)_proj"])
def test_scattered_experts(tmp_path, real_device, scattered):
    def encode(name, weight):
        """A gate and up have one input, and so one order."""
        parts, values = gptq(symmetric=False)(name, weight)
        if re.search(scattered, name):
            seed = zlib.crc32(name.replace("gate", "up").encode())
            columns = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(seed))
            codes = (parts["qweight"].T[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1)
            parts |= {"qweight": words(codes[:, columns]).T, "g_idx": parts["g_idx"][columns]}
            values = values[:, columns]
        return parts, values

    expected = publish(tmp_path, small_model("qwen3_moe", torch.float32, num_experts=3), GPTQ | {"sym": False}, encode)
    assert_loads_as(tmp_path, expected, device=real_device)
    model, other = load(tmp_path), load(tmp_path)
    other.get_submodule(EXPERTS).order.zero_()
    other.load_state_dict(model.state_dict())
    assert_same_logits(other, expected)
    assert not hasattr(model.get_submodule(EXPERTS), "down_proj")
    with pytest.raises(ValueError, match=r"no place for .*lora_A.*fewbits\.revert"):
        other.load_state_dict({f"{EXPERTS}.lora_A.default.weight": torch.ones(1)}, strict=False)
    with pytest.raises(ValueError, match=r"scattered groups.* fewbits\.revert"):
        model.save_pretrained(tmp_path / "new")
    edit(tmp_path, {f"{EXPERTS}.0.up_proj.g_idx": lambda groups: groups.roll(1)})
    with pytest.raises(ValueError, match="one order for its gate and up"):
        load(tmp_path)


@pytest.mark.parametrize(("scattered", "adapted"), [(True, False), (False, True), (True, True)])
def test_a_state_with_a_key_too_many_loads_unless_it_is_strict(tmp_path, scattered, adapted):
    publish(tmp_path, "llama", GPTQ, gptq(scattered=scattered))
    model = load(tmp_path)
    if adapted:
        model.add_adapter(pytest.importorskip("peft").LoraConfig(target_modules=["q_proj"]))
    state = {"model.norm.weight": torch.randn(256), "value_head.weight": torch.ones(1, 256)}
    assert model.load_state_dict(state, strict=False).unexpected_keys == ["value_head.weight"]
    assert torch.equal(model.model.norm.weight, state["model.norm.weight"])
    with pytest.raises(RuntimeError, match=r"Unexpected key.*value_head"):
        model.load_state_dict(model.state_dict() | state)


def test_deepseek_v4(tmp_path):
    sizes = {"n_routed_experts": 2, "head_dim": 128, "q_lora_rank": 128, "o_groups": 2, "o_lora_rank": 128}
    model = model_of("deepseek_v4", **COMMON | sizes, moe_intermediate_size=128, compress_ratios=[0], num_hash_layers=0)
    scales = torch.float8_e8m0fnu
    encode = either(r"\.experts\.", mx(4, "scale", (torch.int8, scales)), blocks("scale", scales))
    pattern, config = r"attn\.w(q_a|q_b|kv|o_a|o_b)\.weight|experts\.", FP8 | {"scale_fmt": "ue8m0"}
    expected = publish(tmp_path, model, config, encode, pattern, expert_dtype="fp4")
    write(tmp_path, {key.removeprefix("model."): each for key, each in tensors_of(tmp_path).items()})
    assert_loads_as(tmp_path, expected)
    assert str(load(tmp_path).get_submodule(EXPERTS).input_format) == "e4m3[1,128]:scale=pow2"


def test_kimi_k2_is_deepseek_v3(tmp_path):
    expected = publish(tmp_path, "deepseek_v3", compressed_config(), packed(), r"\.experts\.", model_type="kimi_k2")
    assert_loads_as(tmp_path, expected)


def test_a_quantized_router_and_embedding(tmp_path):
    config = compressed_config(["Linear", "Embedding"])
    model = small_model("qwen3_moe", torch.float32, num_experts=2)
    assert_loads_as(tmp_path, publish(tmp_path, model, config, packed(), r"(_proj|\.gate|embed_tokens)\.weight"))
    assert isinstance(load(tmp_path).get_input_embeddings(), fb.nn.Embedding)


def test_a_quantized_head_beside_its_unquantized_embedding(tmp_path):
    model = small_model("llama", torch.float32, tie_word_embeddings=False)
    assert_loads_as(tmp_path, publish(tmp_path, model, GPTQ, gptq(), "lm_head|q_proj.weight", tie_word_embeddings=True))


@pytest.mark.parametrize("scattered", [False, True])
def test_gpt2_in_gptq(tmp_path, scattered):
    def encode(name, weight):
        parts, values = gptq(scattered=scattered)(name, weight.T)
        return parts, values.T

    model = model_of("gpt2", vocab_size=64, n_embd=128, n_layer=1, n_head=2)
    assert_loads_as(tmp_path, publish(tmp_path, model, GPTQ, encode, r"\.c_\w+\.weight"))


@pytest.mark.parametrize(("kind", "pattern"), [("starcoder2", "mlp.c_proj"), ("falcon", "mlp.dense_4h_to_h")])
def test_the_activation_that_awq_scales(tmp_path, kind, pattern):
    model = model_of(
        kind, vocab_size=64, hidden_size=128, intermediate_size=512, num_hidden_layers=1, num_attention_heads=2
    )
    expected = publish(tmp_path, model, AWQ, awq(), r"(mlp|attn|attention)\.\w+\.weight")
    (name,) = [name for name, _ in model.named_modules() if name.endswith(pattern)]
    edit(tmp_path, {f"{name.rpartition('.')[0]}.act.scales": (scales := (0.5 + torch.rand(512)).half())})
    expected.get_submodule(name).weight.data /= scales
    assert_loads_as(tmp_path, expected)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [("llama4_text", "fp8"), ("qwen3_vl_moe", "fp8"), ("gemma4_text", "int4_weights"), ("granitemoe", "int4_weights")],
)
def test_experts_are_converted_and_written(report, reference, tmp_path, name, recipe):
    model = family(name)
    model.save_pretrained(source := tmp_path / "source")
    if name == "qwen3_vl_moe":  # as it is published
        edit(source, {key: lambda each: each.mT for key in tensors_of(source) if key.endswith("experts.down_proj")})
    result = report("quantize", source, tmp_path / "out", "--recipe", recipe, "--device", "cpu")
    assert not result["unquantized"] and result["refused_by"] == ["transformers"] * (name != "llama4_text")
    assert_served(tmp_path / "out")
    assert any(isinstance(each, fb.nn.Experts) for each in quantized_layers(fb.convert(model, recipe)).values())
    if name == "llama4_text":
        model.save_pretrained(tmp_path / "saved", portable=True)
    else:
        assert_refused_by_transformers(type(model), tmp_path / "out")
        with pytest.raises(ValueError, match="stores in one tensor"):
            model.save_pretrained(tmp_path / "saved", portable=True)
        with pytest.warns(UserWarning, match="stores in one tensor"):
            model.save_pretrained(tmp_path / "saved")
    fb.revert(model)
    assert_loads_as(tmp_path / "saved", model)
    assert_loads_as(tmp_path / "out", model)


def test_llama_4_multiplies_only_by_the_experts_that_are_chosen(monkeypatch):
    model = fb.convert(
        small_model("llama4_text", torch.float32, num_local_experts=4, num_experts_per_tok=1), "int8_weights"
    )
    seen, forward = [], fb.nn.Experts.forward
    monkeypatch.setattr(fb.nn.Experts, "forward", lambda *args: seen.append(args[2]) or forward(*args))
    twin = fb.revert(copy.deepcopy(model))
    assert_same_logits(model, twin)
    assert (seen[0] >= 0).sum() == len(seen[0]) // 4
    x = torch.randn(1, 8, 256, requires_grad=True)
    ours, theirs = (torch.autograd.grad(each(inputs_embeds=x).logits.square().sum(), x)[0] for each in (model, twin))
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


def test_a_state_with_llama_4s_experts_unquantized_loads():
    saved = fb.convert(family("llama4_text"), fb.Recipe("int8_row", skip=[*fb.Recipe.skip, "experts"]))
    (model := fb.convert(family("llama4_text"), "int8_weights")).load_state_dict(saved.state_dict())
    assert_same_layers(model, saved)
