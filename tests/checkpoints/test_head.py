"""`head=`, `fb.nn.Embedding` and the groups of int4: in a model, in its folder, and in transformers."""

# ruff: noqa: F811

import copy
import json
import pickle

import pytest
import torch
import transformers
from architectures import run, tiny
from written_cases import assert_refused_by_transformers, assert_same_layers, described, small_model, with_tokenizer

import fewbits as fb
from fewbits.integrations.transformers import FewbitsConfig
from tests.cli.test_cli import fewbits, refusal, report  # noqa: F401

pytestmark = pytest.mark.usefixtures("reference")


def is_tied(model):
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def assert_transformers_agrees(name, ours, folder):
    theirs, loading = type(ours).from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values()), loading
    run(name, theirs)  # which decodes the weights
    for key, weight in ours.named_parameters(remove_duplicate=False):
        if key.endswith(".weight"):
            assert torch.equal(theirs.get_parameter(key), weight.clone()), key


@pytest.mark.parametrize("format", ["int8_row", "int4_1x128", "nvfp4", "fp8_128x128", "fp8_tensor"])
def test_an_embedding_gives_the_rows_of_its_table(format):
    q = fb.quantize(torch.randn(300, 160) * torch.rand(300, 1), format)
    layer, ids = fb.nn.Embedding(q).to(torch.bfloat16), torch.tensor([[299, 0, 129], [7, 7, 128]])
    for each in (ids, ids.int(), ids[0, 0], ids[:0]):
        assert torch.equal(layer(each), fb.dequantize(q, torch.bfloat16)[each])
    for row in (-1, 300):
        with pytest.raises(IndexError):
            layer(torch.tensor([row]))
    with pytest.raises(TypeError, match=r"must have torch\.int64"):
        layer(ids > 0)


def test_an_embedding_compiles_whole():
    layer, ids = fb.nn.Embedding(fb.quantize(torch.randn(9, 256), "int4_1x128")), torch.tensor([[3, 8]])
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(ids), layer(ids))


@pytest.mark.parametrize("name", ["smollm2", "gemma2", "t5"])
def test_a_tied_head_shares_the_table_through_copies_and_revert(name):
    model = fb.convert(tiny(name), "int8_weights", head="int8_row")
    table, result = model.get_input_embeddings(), run(name, model)
    assert isinstance(table, fb.nn.Embedding) and is_tied(model)
    ids = torch.tensor([5, 9])
    assert torch.equal(pickle.loads(pickle.dumps(table))(ids), table(ids))
    plain = fb.revert(copy.deepcopy(model))
    assert type(plain.get_input_embeddings()) is type(tiny(name).get_input_embeddings()) and is_tied(plain)
    assert torch.equal(plain.get_input_embeddings()(ids), table(ids))  # Gemma's is scaled
    assert (run(name, plain) - result).norm() < 2.0**-16 * result.norm()  # float32's sums, in another order
    again = fb.convert(tiny(name), "int8_weights", head="int8_row")
    again.get_input_embeddings().weight.data.zero_()
    again.load_state_dict(model.state_dict())
    assert torch.equal(run(name, again), result)


def test_a_plain_module_and_what_is_refused():
    def module():
        return torch.nn.ModuleDict({"a": torch.nn.Embedding(8, 32), "b": torch.nn.Linear(32, 32)})

    model = module()
    model["head"] = torch.nn.Linear(32, 8)
    fb.convert(model, "fp8_row", head="int8_row")
    assert [str(each.weight.format) for each in model.values()] == ["int8_row", "fp8_row", "int8_row"]
    assert model["head"].activation is None
    fb.convert(model, "fp8_row")
    with pytest.raises(ValueError, match="already has int8_row"):
        fb.convert(model, "fp8_row", head="int4_1x128")
    with pytest.raises(ValueError, match="no embedding and no output head"):
        fb.convert(torch.nn.Linear(32, 32), head="int8_row")
    with pytest.raises(ValueError, match="must be None with trainable=True"):
        fb.convert(module(), trainable=True, head="int8_row")
    assert type(fb.convert(module(), fb.Recipe("fp8_row", skip="a", head="int8_row"))["a"]) is torch.nn.Embedding


@pytest.mark.parametrize(
    ("name", "recipe", "head"),
    [
        ("smollm2", "int4_weights", "int8_row"),
        ("gemma2", "int4_weights", "int4_1x128"),
        ("qwen3_moe", "int4_weights", "int8_row"),
        ("gpt_neox", "fp8_row", "int4_1x128"),
    ],
)
def test_a_head_is_saved_and_loaded(name, recipe, head, tmp_path):
    model = fb.convert(tiny(name), recipe, head=head)
    model.save_pretrained(tmp_path)
    loaded = fb.load(tmp_path, device="cpu")
    assert_same_layers(model, loaded)
    assert is_tied(loaded) == is_tied(model) == loaded.config.tie_word_embeddings
    groups = described(tmp_path)["config_groups"].values()
    table = next(each for each in groups if "Embedding" in each["targets"])
    assert "lm_head" in table["targets"] or "embed_out" in table["targets"]
    assert table["format"] == ("pack-quantized" if len(groups) == 1 else "naive-quantized")
    if name != "qwen3_moe":
        assert_transformers_agrees(name, model, tmp_path)
    else:
        theirs = type(model).from_pretrained(tmp_path)
        assert (run(name, theirs) - run(name, model)).norm() < 2.0**-16 * run(name, model).norm()


def test_an_embedding_beside_another_scheme_is_packed_for_servers(tmp_path):
    model = fb.convert(tiny("llama"), "int4_weights", head="int8_row")
    model.save_pretrained(tmp_path, portable=False)
    assert {each["format"] for each in described(tmp_path)["config_groups"].values()} == {"pack-quantized"}
    assert_same_layers(model, fb.load(tmp_path, device="cpu"))
    assert_refused_by_transformers(type(model), tmp_path)


@pytest.mark.parametrize("name", ["smollm2", "t5"])
def test_a_tied_table_is_written_once_for_load_alone(name, tmp_path):
    model = fb.convert(tiny(name), "int8_weights", head="int8_row")
    model.save_pretrained(tmp_path, portable=False)
    assert b"lm_head" not in (tmp_path / "model.safetensors").read_bytes()
    loaded = fb.load(tmp_path, device="cpu")
    assert is_tied(loaded)
    assert_same_layers(model, loaded)
    assert_refused_by_transformers(type(model), tmp_path)


@pytest.mark.parametrize("name", ["smollm2", "llama"])
def test_the_command_and_the_config_give_the_head_of_convert(name, report, tmp_path):
    (model := tiny(name)).save_pretrained(source := tmp_path / "source")
    fb.convert(model, "int8_weights", head="int8_row")
    config = FewbitsConfig.from_dict(FewbitsConfig("int8_weights", head="int8_row").to_dict())
    assert_same_layers(model, transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=config))
    for flag in ("--portable", "--no-portable"):
        options = ("--recipe", "int8_weights", "--head", "int8_row", "--device", "cpu", flag)
        found = report("quantize", source, tmp_path / flag, *options)
        assert found["head"] == "int8_row" and bool(found["refused_by"]) == (is_tied(model) and "no" in flag)
        assert_same_layers(model, loaded := fb.load(tmp_path / flag, device="cpu"))
        assert is_tied(loaded) == is_tied(model)
    assert_transformers_agrees(name, model, tmp_path / "--portable")
    assert not json.loads((tmp_path / "--portable" / "config.json").read_text())["tie_word_embeddings"]


@pytest.mark.parametrize(
    ("options", "size", "said"), [((), 64, 1), (("--zero-point",), 64, 1), (("--group-size", "32"), 32, 0)]
)
def test_the_groups_divide_the_rows(options, size, said, report, tmp_path):
    tiny("smollm2").save_pretrained(source := tmp_path / "source")
    options = ("--recipe", "int4_weights", "--device", "cpu", *options)
    found = report("quantize", source, out := tmp_path / "out", *options)
    assert found["groups"] == ["the groups are of 64, since 128 does not divide rows of 192"][:said]
    weights = described(out)["config_groups"]["group_0"]["weights"]
    assert (weights["group_size"], weights["symmetric"]) == (size, "--zero-point" not in options)
    loaded = fb.load(out, device="cpu")
    assert loaded.model.layers[0].mlp.up_proj.weight.format.block == (1, size)
    assert_transformers_agrees("smollm2", loaded, out)


def test_compare_takes_the_same_options(report, tmp_path):
    options = ("--recipe", "int4_weights", "--head", "int8_row", "--tokens", "32", "--device", "cpu")
    found = report("compare", with_tokenizer(tmp_path, 64), *options)
    assert found["converted_layers"] == 8 and "the groups are of 32" in found["groups"][0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--zero-point",), "--zero-point needs --recipe int4_weights"),
        (("--group-size", "64"), "--group-size needs --recipe int4_weights"),
        (("--recipe", "int4_weights", "--group-size", "0"), "must be a multiple of 16"),
        (("--head", "int3"), "--head is 'int3'"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message, refusal, tmp_path):
    small_model("llama").save_pretrained(tmp_path / "source")
    assert message in refusal("quantize", tmp_path / "source", tmp_path / "out", *options)
    assert not (tmp_path / "out").exists()
