"""Quantizing while transformers loads gives what `convert` gives, and both are saved and loaded back."""

import copy
import math
import weakref

import pytest
import torch
import transformers
from layer_cases import RECIPES, assert_tracks
from loaded_cases import EXPERTS, Q, block_fp8, edit, load, quantized_layers, saved, write
from written_cases import TOKENS, assert_same_layers

import fewbits as fb
from fewbits.integrations.transformers import FewbitsConfig, _quantizer

pytestmark = pytest.mark.filterwarnings("error:some layers stay")


def opened(folder, recipe=None, **options):
    config = {} if recipe is None else {"quantization_config": FewbitsConfig(recipe)}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **config, **options)


def assert_same_state(first, second):
    ours, theirs = first.state_dict(), second.state_dict()
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert tensor.dtype == theirs[name].dtype
        assert torch.equal(tensor.flatten().view(torch.uint8), theirs[name].flatten().view(torch.uint8)), name


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        *(
            ("mixtral", recipe)
            for recipe in (RECIPES if torch.cuda.is_available() else ("fp8_tensor", "mxfp4_weights"))
        ),
        ("llama", "fp8"),
        ("ragged", "fp8"),
        ("deepseek_v3", "fp8"),
        ("qwen3_moe", "nvfp4"),
        ("granitemoe", "fp8"),
        ("granitemoe", "int4_weights"),
        ("gpt_oss", fb.Recipe("mxfp4", skip=[*fb.Recipe.skip, "self_attn"])),
    ],
    ids=lambda value: value if isinstance(value, str) else "experts",
)
def test_it_gives_the_bits_of_convert_and_they_load_back(tmp_path, kind, recipe):
    saved(tmp_path / "source", kind, torch.bfloat16)
    model, converted = opened(tmp_path / "source", recipe), fb.convert(opened(tmp_path / "source"), recipe)
    assert_same_state(model, converted)
    assert_same_layers(model, converted)
    model.save_pretrained(tmp_path / "saved", portable=False)
    loaded = load(tmp_path / "saved")
    if recipe not in ("int4_weights", "int4_fp8"):  # whose scales come back in 16 bits
        assert_same_state(loaded, converted)
    assert_same_layers(loaded, converted)


def test_one_weight_is_in_memory_at_a_time(tmp_path, real_device, monkeypatch):
    saved(tmp_path, "qwen3_moe", torch.bfloat16)
    seen, check = [], _quantizer.check_quantizable

    def watching(name, weight):
        assert weight.device == real_device and all(earlier() is None for earlier in seen)
        seen.append(weakref.ref(weight))
        check(name, weight)

    monkeypatch.setattr(_quantizer, "check_quantizable", watching)
    model = opened(tmp_path, "fp8", device_map=real_device)
    assert len(seen) == 6
    assert_same_state(model, fb.convert(opened(tmp_path, device_map=real_device), "fp8"))
    assert model.generate(TOKENS.to(real_device), max_new_tokens=2, min_new_tokens=2).shape == (1, 10)


def test_it_is_then_a_converted_model_like_any_other(tmp_path):
    config = transformers.GPT2Config(vocab_size=64, n_embd=64, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    model = opened(tmp_path, "int8")
    assert_same_state(copy.deepcopy(model).half(), fb.convert(opened(tmp_path), "int8").half())
    assert len(quantized_layers(model)) == 4 and not hasattr(model.config, "quantization_config")


def test_layers_that_accelerate_has_wrapped_are_quantized_too(tmp_path, monkeypatch):
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    saved(tmp_path, "qwen3_moe")
    finish = _quantizer.Quantizer.postprocess_model

    def as_with_several_devices(self, model):
        for name in (Q, EXPERTS):
            add_hook_to_module(model.get_submodule(name), AlignDevicesHook("cpu"))
        return finish(self, model)

    monkeypatch.setattr(_quantizer.Quantizer, "postprocess_model", as_with_several_devices)
    assert_same_layers(opened(tmp_path, "fp8"), fb.convert(opened(tmp_path), "fp8"))


@pytest.mark.parametrize("recipe", ["fp8", "nvfp4"])
@pytest.mark.parametrize("place", ["disk", "cpu"])
@pytest.mark.parametrize("part", ["model.layers.0", "model.layers.0.self_attn.k_proj"])
@torch.no_grad()
def test_a_device_map_may_offload(tmp_path, real_device, recipe, place, part):
    saved(tmp_path, "qwen3_moe")
    whole, tokens = opened(tmp_path, recipe, device_map=real_device), TOKENS.to(real_device)
    places = {
        name: real_device.index if real_device.index is not None else "cpu" for name, _ in whole.named_parameters()
    }
    places = {name.rpartition(".")[0]: each for name, each in places.items() if not name.startswith(part)}
    places |= {part: place, "model.rotary_emb": places["lm_head"]}
    model = opened(tmp_path, recipe, device_map=places, offload_folder=tmp_path / "offloaded")
    weight = model.model.layers[0].self_attn.k_proj.weight
    assert isinstance(weight, fb.nn.Weight) and weight.is_meta == (place != real_device.type)
    assert torch.equal(model(tokens).logits, whole(tokens).logits)


def test_a_projection_that_the_checkpoint_lacks_leaves_the_others_whole(tmp_path):
    saved(tmp_path, "llama")
    expected = opened(tmp_path).get_submodule(Q).weight
    edit(tmp_path, {Q.replace("q_proj", "v_proj.weight"): None})
    assert_tracks(opened(tmp_path, "nvfp4").get_submodule(Q).weight, expected)


def test_bad_input(tmp_path):
    with pytest.raises(ValueError, match="recipe is 'fp7'"):
        FewbitsConfig("fp7")
    saved(tmp_path, "llama")
    edit(tmp_path, {f"{Q}.weight": lambda weight: weight * math.nan})
    with pytest.raises(ValueError, match=f"{Q}.weight' holds NaN"):
        opened(tmp_path, "fp8")
    edit(tmp_path, {f"{Q}.weight": torch.ones(3, 256)})
    with pytest.raises(ValueError, match=rf"{Q}.weight' has shape \(3, 256\)"):
        opened(tmp_path, "fp8")
    block_fp8(tmp_path, "llama")
    with pytest.raises(ValueError, match="is quantized with"):
        opened(tmp_path, "fp8")
    write(tmp_path, quantization_config={"quant_method": "one that transformers passes over"})
    with pytest.raises(ValueError, match=r"_proj.weight' in .* is already quantized"):
        opened(tmp_path, "fp8")


def test_the_config_survives_json():
    config = FewbitsConfig(fb.Recipe(fb.Format("uint4", (1, 32), zero_point=True), skip="mlp"))
    assert FewbitsConfig.from_dict(config.to_dict()).recipe == config.recipe and "uint4" in repr(config)
