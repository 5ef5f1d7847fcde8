"""`save_pretrained` of a model with quantized layers."""

import copy
import os
import pickle
import sys

import pytest
import torch
import transformers
from served import assert_not_misread, failures
from written_cases import (
    assert_refused_by_transformers,
    assert_same_layers,
    assert_same_weights,
    described,
    our_weights,
    small_model,
    their_weights,
    widened,
)

import fewbits as fb
from fewbits._checkpoints import saving
from fewbits._checkpoints.folder.shards import SINGLE, Shards
from fewbits.integrations.transformers import FewbitsConfig
from fewbits.nn._recipes import NAMED

pytestmark = pytest.mark.filterwarnings("error:fewbits.load reads")

DIVIDING = fb.Format("e2m1", (1, 16), scale="e4m3", divide_global=True)


def but(recipe, *skip):
    return fb.Recipe(*NAMED[recipe], skip=[*fb.Recipe.skip, *skip])


def assert_round_trip(model, folder, **options):
    loaded = fb.load(folder, device="cpu")
    assert_same_layers(model, loaded)
    loaded.save_pretrained(folder.with_name("again"), **options)
    first, second = Shards(folder), Shards(folder.with_name("again"))
    assert first.keys() == second.keys()
    # transformers widens some routers' buffers as it loads them.
    assert all(torch.equal(first.read(key).double(), second.read(key).double()) for key in first)
    assert widened(str(described(folder.with_name("again")))) == widened(str(described(folder)))


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        *[("llama", name) for name in NAMED],
        *[("ragged", name) for name in ("fp8", "fp8_weights", "int4_weights")],
        ("ragged", fb.Recipe(fb.Format("int4", (1, 128), zero_point=True))),
        ("qwen3_moe", "int8"),
        ("llama", fb.Recipe(DIVIDING, DIVIDING)),
        ("llama", fb.Recipe(fb.Format("int4", (1, 64), zero_point=True))),
        ("llama", fb.Recipe(fb.Format("int8", (1, -1), zero_point=True), "int8_row")),
        ("llama", fb.Recipe(fb.Format("int4", None, zero_point=True))),
        ("deepseek_v3", "fp8"),
        ("qwen3_moe", "fp8_tensor"),
        ("qwen3_moe", but("int4_weights", "experts")),
        ("mixtral", "mxfp4"),
        ("qwen3_moe", "int4_fp8"),
        ("mixtral", "mxfp4_fp8"),
        ("ragged", fb.Recipe("int4[1,128]:scale=bf16")),
        ("llama", fb.Recipe("int4[1,64]:scale=f16:zero_point=True")),
        ("gpt_oss", but("mxfp4_weights", "self_attn")),
        ("granitemoe", but("fp8", "experts")),
    ],
    ids=lambda each: each if isinstance(each, str) else str(each.weight),
)
def test_load_reads_the_same_bits_and_transformers_the_same_weights(tmp_path, kind, recipe):
    model = fb.convert(small_model(kind), recipe)
    model.save_pretrained(tmp_path / "saved")
    assert_round_trip(model, tmp_path / "saved")
    # compressed-tensors rounds scales to the model's dtype.
    wide = any(
        key.endswith("weight_scale") and each.dtype in (torch.float32, torch.float16)
        for key, each in Shards(tmp_path / "saved").items()
    )
    assert_same_weights(their_weights(tmp_path / "saved"), our_weights(model), roundings=wide)


@pytest.mark.parametrize(
    ("kind", "recipe", "words", "is_served"),
    [
        ("qwen3_moe", "nvfp4_weights", "does not read experts.*The nearest recipe that works is mxfp4_weights", True),
        ("qwen3_moe", "mxfp8", r"skip=\[\*Recipe.skip, 'experts'\]", True),
        ("granitemoe", "fp8_row", "stores in one tensor", True),
        ("gpt_oss", "mxfp4_weights", r"skip=\[\*Recipe.skip, 'q_proj', 'k_proj', 'v_proj', 'o_proj'\]", False),
        ("llama", fb.Recipe(fb.Format("e5m2", (1, -1))), "e5m2.*The nearest recipe that works is fp8_weights", False),
        ("llama", fb.Recipe("mxfp4", fb.Format("e2m1", (1, 32), scale="e8m0", scale_rounding="down")), "down", False),
        ("llama", fb.Recipe(fb.Format("uint8", (16, 16), zero_point=True)), "uint8", False),
    ],
)
def test_what_transformers_cannot_read_is_saved_on_request_and_makes_it_raise(tmp_path, kind, recipe, words, is_served):
    model = fb.convert(small_model(kind), recipe)
    with pytest.raises(ValueError, match=f"{words}.*portable=False.*fewbits.revert"):
        model.save_pretrained(tmp_path / "saved", portable=kind == "granitemoe" or None)
    assert not os.listdir(tmp_path)
    model.save_pretrained(tmp_path / "saved", portable=False)
    assert_round_trip(model, tmp_path / "saved", portable=False)
    assert_refused_by_transformers(type(model), tmp_path / "saved")
    assert_not_misread(tmp_path / "saved")
    assert list(failures(tmp_path / "saved")) == ([] if is_served else ["the config is rejected"])


def test_experts_of_two_recipes_are_not_left_for_transformers_to_decode_alike(tmp_path):
    model = fb.convert(small_model("qwen3_moe", num_hidden_layers=2, num_experts=2), but("int8_weights", "layers.1"))
    with pytest.raises(ValueError, match="by the scheme of the first"):
        fb.convert(model, but("int4_weights", "layers.0")).save_pretrained(tmp_path)


def test_scales_that_float16_would_round_away_are_not_left_to_it(tmp_path):
    model = small_model("llama", torch.float16)
    model.model.layers[0].mlp.up_proj.weight.data.mul_(2.0**-10)
    with pytest.raises(ValueError, match=r"up_proj \(transformers rounds scales"):
        fb.convert(model, "fp8_row").save_pretrained(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_transformers_runs_in_bfloat16_the_formats_that_it_decodes_to_it(tmp_path, dtype):
    model = fb.convert(small_model("llama", dtype), "mxfp4_weights")
    model.save_pretrained(tmp_path / "saved")
    assert_round_trip(model, tmp_path / "saved")
    assert fb.load(tmp_path / "saved", device="cpu").dtype == dtype
    assert_same_weights(their_weights(tmp_path / "saved"), our_weights(model))


def test_a_model_that_load_would_refuse_replaces_nothing(tmp_path):
    model = fb.convert(small_model("llama"), "fp8_row")
    model.save_pretrained(tmp_path)
    before, state = {path: path.read_bytes() for path in tmp_path.iterdir()}, model.state_dict()
    up = "model.layers.0.mlp.up_proj.weight"
    for key, value in [("model.norm.weight", torch.nan), (f"{up}.scale", torch.inf), (f"{up}.data", torch.nan)]:
        bad = state[key].clone()
        bad.view(torch.uint8).fill_(0xFF) if bad.itemsize == 1 else bad.fill_(value)
        with pytest.raises(ValueError, match=r"could not be loaded again.*holds NaN"):
            model.save_pretrained(tmp_path, state_dict=state | {key: bad})
    model.config.hidden_act = "unheard_of"
    with pytest.raises(ValueError, match="unheard_of"):
        model.save_pretrained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_class_from_outside_transformers_is_saved_but_over_no_other(tmp_path):
    class WithValue(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.value_head = torch.nn.Linear(4, 1)

    model = fb.convert(WithValue(small_model("llama").config))
    for _ in range(2):
        model.save_pretrained(tmp_path / "own")
    assert torch.equal(Shards(tmp_path / "own").read("value_head.weight"), model.value_head.weight)
    fb.convert(small_model("llama")).save_pretrained(tmp_path / "other")
    with pytest.raises(ValueError, match=r"could not be loaded again.*value_head"):
        model.save_pretrained(tmp_path / "other")


def test_unsigned_codes_come_back_signed_with_the_same_values(tmp_path):
    model = fb.convert(small_model("llama", torch.float32), fb.Recipe(fb.Format("uint4", (1, 64), zero_point=True)))
    model.save_pretrained(tmp_path)
    assert_same_weights(our_weights(fb.load(tmp_path, device="cpu")), our_weights(model))
    assert_same_weights(their_weights(tmp_path), our_weights(model))


def test_blocks_that_span_the_gate_and_up_stay_in_one_tensor(tmp_path):
    model = small_model("qwen3_moe", moe_intermediate_size=192)
    mlp, inputs = model.model.layers[0].mlp, dict.fromkeys(("input_format", "hidden_format"), "fp8_1x128")
    weights = [fb.quantize(each.detach(), "fp8_128x128") for each in (mlp.experts.gate_up_proj, mlp.experts.down_proj)]
    mlp.experts = fb.nn.Experts(*weights, **inputs)
    fb.convert(model).save_pretrained(tmp_path / "saved", portable=False)
    assert_round_trip(model, tmp_path / "saved", portable=False)


def test_layers_may_differ_in_their_recipes(tmp_path):
    model = fb.convert(small_model("llama", torch.float32), but("fp8_row", "mlp"))
    fb.convert(model, but("int4_weights", "self_attn")).save_pretrained(tmp_path / "saved")
    assert described(tmp_path / "saved")["format"] == "mixed-precision"
    assert_round_trip(model, tmp_path / "saved")
    assert_same_weights(their_weights(tmp_path / "saved"), our_weights(model))


@pytest.mark.parametrize(
    ("weight", "given", "key"),
    [
        ("fp8_128x128", lambda n: fb.Calibrated("fp8_tensor", scale=n / 100), "activation_scale"),
        ("fp8_row", lambda n: fb.Calibrated("fp8_tensor", scale=n / 100), "input_scale"),
        (DIVIDING, lambda n: fb.Calibrated(DIVIDING, global_scale=n * 10.0), "input_global_scale"),
        ("nvfp4", lambda n: fb.Calibrated("nvfp4", global_scale=n / 1000), "input_scale"),
        ("nvfp4", lambda n: fb.Calibrated("nvfp4", global_scale=2.0**-10), "input_global_scale"),
    ],
)
def test_calibrated_scales_are_saved(tmp_path, weight, given, key):
    model = fb.convert(small_model("qwen3_moe"), fb.Recipe(weight))
    attention, mlp = model.model.layers[0].self_attn, model.model.layers[0].mlp
    for number, name in enumerate("qkvo", 1):
        layer = fb.nn.Linear(getattr(attention, f"{name}_proj").weight, activation=given(number))
        setattr(attention, f"{name}_proj", layer)
    each = torch.arange(1.0, 13).view(-1, 1, 1)
    mlp.experts = fb.nn.Experts(mlp.experts.gate_up, mlp.experts.down, input_format=given(each), hidden_format=given(5))
    model.eval().save_pretrained(tmp_path / "saved", portable=False)
    assert f"model.layers.0.mlp.experts.11.up_proj.{key}" in Shards(tmp_path / "saved")
    assert_round_trip(model, tmp_path / "saved", portable=False)


def test_a_model_that_was_quantized_while_loading_is_saved(tmp_path):
    small_model("mixtral").save_pretrained(tmp_path / "source")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "source", quantization_config=FewbitsConfig())
    model.save_pretrained(tmp_path / "saved")
    assert_round_trip(model, tmp_path / "saved")
    assert_same_weights(their_weights(tmp_path / "saved"), our_weights(model))


def test_a_folder_keeps_its_other_files_and_survives_a_failure(tmp_path, monkeypatch):
    small_model("llama").save_pretrained(tmp_path, max_shard_size="100KB")
    (tmp_path / "tokenizer.json").write_text("{}")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    model = fb.convert(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))

    def fail(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(saving, "write_json", fail)
        model.save_pretrained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    model.save_pretrained(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["config.json", "generation_config.json", SINGLE, "tokenizer.json"]
    assert_same_layers(model, fb.load(tmp_path, device="cpu"))
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_saves_itself(tmp_path, copied):
    model = fb.convert(small_model("llama"))
    twin = copied(model)
    twin.model.norm.weight.data.fill_(3)
    twin.save_pretrained(tmp_path, max_shard_size="100KB")
    assert Shards(tmp_path).read("model.norm.weight").eq(3).all() and len(Shards(tmp_path).files) > 1


def test_a_model_that_was_converted_in_part_is_never_saved_as_random_weights(tmp_path):
    model = small_model("llama")
    fb.convert(model.model)
    with pytest.raises(ValueError, match="given the whole of it"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))
    fb.convert(model).save_pretrained(tmp_path)
    assert_same_weights(their_weights(tmp_path), our_weights(model))


def test_a_model_that_no_longer_fits_its_config_is_refused(tmp_path):
    model = fb.convert(small_model("llama"))
    model.value_head = torch.nn.Linear(4, 1)
    with pytest.raises(ValueError, match=r"has value_head\.weight, which its config does not give"):
        model.save_pretrained(tmp_path)
    del model.value_head
    model.config.intermediate_size = 64
    with pytest.raises(ValueError, match=r"gate_proj' has shape \(128, 256\)"):
        model.save_pretrained(tmp_path)
    model.config.num_hidden_layers = 2
    with pytest.raises(ValueError, match=r"has no model\.layers\.1"):
        model.save_pretrained(tmp_path)
    assert not os.listdir(tmp_path)


def test_converting_any_other_model_does_not_import_transformers(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "transformers"]:
        monkeypatch.delitem(sys.modules, name)
    fb.convert(torch.nn.Linear(8, 8, device="meta"))
    assert "transformers" not in sys.modules


def test_16_bit_scales_are_loaded_so_and_take_the_states_of_wide_ones(tmp_path):
    """0.1.0 widened them, so its states of a loaded model have the converted model's format."""
    model = fb.convert(small_model("qwen3_moe"), "int4_weights")
    model.save_pretrained(tmp_path)
    loaded = fb.load(tmp_path, device="cpu")
    weights = [each for each in loaded.parameters() if isinstance(each, fb.nn.Weight)]
    assert {(q.scale.dtype, q.scale.stride(-2)) for each in weights for q in each._pieces} == {(torch.bfloat16, 1)}
    other = fb.convert(small_model("qwen3_moe", initializer_range=0.1), "int4_weights")
    for target, source in ((loaded, other), (model, loaded)):
        target.load_state_dict(source.state_dict())
        assert_same_layers(target, other)
    state, key = other.state_dict(), "model.layers.0.self_attn.q_proj.weight.scale"
    state[key] = state[key] * (1 + 2.0**-12)
    with pytest.raises(RuntimeError, match="bf16 cannot hold; with assign=True"):
        loaded.load_state_dict(state)
    loaded.load_state_dict(state, assign=True)
    assert torch.equal(loaded.state_dict()[key], state[key])
    assert loaded.model.layers[0].self_attn.k_proj.weight.scale.stride(-2) == 1


def test_scales_of_several_dtypes_are_all_widened(tmp_path):
    model = fb.convert(small_model("llama"), "int4_weights")
    model.model.layers[0].self_attn.q_proj.weight.scale.mul_(1 + 2.0**-12)
    model.save_pretrained(tmp_path)
    loaded = fb.load(tmp_path, device="cpu")
    assert {str(each.format) for each in loaded.parameters() if isinstance(each, fb.nn.Weight)} == {"int4_1x128"}
    assert_same_layers(model, loaded)
