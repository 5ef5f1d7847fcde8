"""`save_pretrained` of a model with quantized layers."""

import copy
import os
import pickle
import sys

import pytest
import torch
import transformers
from written_cases import assert_same_layers, assert_same_weights, described, our_weights, small_model, their_weights

import fewbits as fb
from fewbits._checkpoints import saving
from fewbits._checkpoints.shards import SINGLE, Shards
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
    assert described(folder.with_name("again")) == described(folder)


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        *[("llama", name) for name in NAMED if "nvfp4" not in name],
        ("llama", fb.Recipe(DIVIDING, DIVIDING)),
        ("llama", fb.Recipe(fb.Format("int4", (1, 64), zero_point=True))),
        ("llama", fb.Recipe(fb.Format("int8", (1, -1), zero_point=True), "int8_row")),
        ("llama", fb.Recipe(fb.Format("int4", None, zero_point=True))),
        ("deepseek_v3", "fp8"),
        ("qwen3_moe", "fp8_tensor"),
        ("qwen3_moe", but("int4_weights", "experts")),
        ("mixtral", "mxfp4"),
        ("gpt_oss", but("mxfp4_weights", "self_attn")),
        ("granitemoe", but("fp8", "experts")),
    ],
    ids=lambda each: each if isinstance(each, str) else str(each.weight),
)
def test_load_reads_the_same_bits_and_transformers_the_same_weights(tmp_path, kind, recipe):
    model = fb.convert(small_model(kind), recipe)
    model.save_pretrained(tmp_path / "saved")
    assert_round_trip(model, tmp_path / "saved")
    # compressed-tensors rounds float32 scales to the model's dtype.
    wide = any(
        key.endswith("weight_scale") and each.dtype == torch.float32 for key, each in Shards(tmp_path / "saved").items()
    )
    assert_same_weights(their_weights(tmp_path / "saved"), our_weights(model), roundings=wide)


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        ("llama", "nvfp4"),
        ("qwen3_moe", "nvfp4_weights"),
        ("qwen3_moe", "mxfp8"),
        ("qwen3_moe", "int4_weights"),
        ("ragged", "fp8"),
    ],
)
def test_what_transformers_fails_on_is_saved_with_a_warning(tmp_path, kind, recipe):
    model = fb.convert(small_model(kind), recipe)
    with pytest.warns(UserWarning, match="transformers may raise"):
        model.save_pretrained(tmp_path / "saved")
        assert_round_trip(model, tmp_path / "saved")
    with pytest.raises(RuntimeError):
        their_weights(tmp_path / "saved")


@pytest.mark.parametrize(
    ("kind", "recipe"), [("granitemoe", "fp8"), ("granitemoe", "int8"), ("qwen3_moe", fb.Recipe(DIVIDING))]
)
def test_what_transformers_would_misread_is_saved_only_on_request(tmp_path, kind, recipe):
    model = fb.convert(small_model(kind), recipe)
    with pytest.raises(ValueError, match=r"experts \(transformers .*portable=False"):
        model.save_pretrained(tmp_path / "saved")
    assert not os.listdir(tmp_path)
    model.save_pretrained(tmp_path / "saved", portable=False)
    assert_round_trip(model, tmp_path / "saved", portable=False)


@pytest.mark.parametrize(
    ("kind", "recipe", "words"),
    [
        ("ragged", "int4_weights", "groups of 128.*The nearest recipe that works is nvfp4_weights"),
        ("llama", fb.Recipe(fb.Format("e5m2", (1, -1))), "holds e5m2.*The nearest recipe that works is fp8_weights"),
        ("gpt_oss", "mxfp4_weights", "q_proj.*A recipe that skips those layers can be saved"),
    ],
)
def test_what_no_convention_holds_is_refused(tmp_path, kind, recipe, words):
    with pytest.raises(ValueError, match=words):
        fb.convert(small_model(kind), recipe).save_pretrained(tmp_path / "saved", portable=False)
    assert not os.listdir(tmp_path)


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
    with pytest.raises(ValueError, match=r"give fewbits\.convert the whole model"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))
    fb.convert(model).save_pretrained(tmp_path)
    assert_same_weights(their_weights(tmp_path), our_weights(model))


def test_a_model_that_no_longer_fits_its_config_is_refused(tmp_path):
    model = fb.convert(small_model("llama"))
    with pytest.raises(ValueError, match="state_dict is given"):
        model.save_pretrained(tmp_path, state_dict=model.state_dict())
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
