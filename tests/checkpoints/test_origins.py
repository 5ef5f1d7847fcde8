"""A saved model keeps what its own source held, and is the same model in each class that opens it."""

# ruff: noqa: F811

import json
import shutil

import pytest
import torch
import transformers
from loaded_cases import load, tensors_of, write
from written_cases import small_model, with_tokenizer

import fewbits as fb
from tests.cli.test_cli import fewbits, report  # noqa: F401

LM = transformers.AutoModelForCausalLM
KEY = "mtp.norm.weight"


@torch.no_grad()
def source(folder, value, tuning=0.0):
    model = small_model("llama")
    model.model.layers[0].mlp.up_proj.weight.add_(tuning)
    model.save_pretrained(folder)
    write(folder, tensors_of(folder) | {KEY: torch.full((4,), value)})
    return folder


def spare(folder):
    return tensors_of(folder)[KEY][0].item()


@pytest.mark.parametrize(("subfolder", "value"), [("", 1.0), ("chat", 2.0)])
def test_the_subfolder_is_told_by_its_weights(tmp_path, subfolder, value):
    source(source(tmp_path / "repo", 1.0) / "chat", 2.0, 0.002)
    fb.convert(LM.from_pretrained(tmp_path / "repo", subfolder=subfolder)).save_pretrained(tmp_path / "new")
    assert spare(tmp_path / "new") == value and not (tmp_path / "new/chat").exists()


def test_saving_in_place_does_not_change_the_source(tmp_path):
    source(source(tmp_path, 1.0) / "chat", 2.0, 0.002)
    model = fb.convert(LM.from_pretrained(tmp_path))
    for _ in range(2):
        model.save_pretrained(tmp_path)
        assert spare(tmp_path) == 1


def test_the_revision_is_told_by_its_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    source(tmp_path / "models--me--m/snapshots/a", 1.0)
    model = LM.from_pretrained(source(tmp_path / "models--me--m/snapshots/b", 2.0, 0.002))
    model.name_or_path = "me/m"
    fb.convert(model).save_pretrained(tmp_path / "new")
    assert spare(tmp_path / "new") == 2


def test_sources_that_cannot_be_told_apart_are_refused(tmp_path):
    source(source(tmp_path / "repo", 1.0) / "chat", 2.0)
    model = fb.convert(LM.from_pretrained(tmp_path / "repo"))
    with pytest.raises(ValueError, match="name_or_path"):
        model.save_pretrained(tmp_path / "new")
    model.name_or_path = tmp_path / "repo/config.json"
    model.save_pretrained(tmp_path / "new")
    assert spare(tmp_path / "new") == 1


def test_the_working_folder_may_change(tmp_path, monkeypatch):
    source(tmp_path / "source", 1.0)
    monkeypatch.chdir(tmp_path)
    model = fb.convert(LM.from_pretrained("source"))
    monkeypatch.chdir("source")
    model.save_pretrained("../new")
    assert spare(tmp_path / "new") == 1


@pytest.mark.parametrize("same", [True, False])
def test_a_destination_keeps_its_spare_tensors_if_it_holds_the_model(tmp_path, same):
    torch.manual_seed(1)
    model = small_model("llama") if same else LM.from_config(small_model("llama").config)
    fb.convert(model).save_pretrained(source(tmp_path, 1.0))
    assert (KEY in tensors_of(tmp_path)) == same


def test_a_reverted_model_keeps_its_spare_tensors(tmp_path):
    fb.convert(LM.from_pretrained(source(tmp_path, 1.0))).save_pretrained(tmp_path)
    model = fb.revert(load(tmp_path))
    for _ in range(2):
        model.save_pretrained(tmp_path)
        assert spare(tmp_path) == 1


def test_so_does_one_that_was_converted_and_reverted(tmp_path):
    model = fb.revert(fb.convert(LM.from_pretrained(source(tmp_path / "source", 1.0))))
    for folder in ("new", "source", "source"):
        model.save_pretrained(tmp_path / folder)
        assert spare(tmp_path / folder) == 1


def test_a_model_that_the_modules_name_is_kept(tmp_path):
    shutil.copytree(source(tmp_path / "source", 1.0), tmp_path / "source/1_Second")
    (tmp_path / "source/modules.json").write_text('[{"path": "1_Second"}]')
    fb.convert(LM.from_pretrained(tmp_path / "source")).save_pretrained(tmp_path / "new")
    assert spare(tmp_path / "new/1_Second") == 1


@pytest.mark.parametrize("order", ["m", "mt", "tm"])
def test_the_tokenizer_is_the_one_that_was_saved(tmp_path, order):
    with_tokenizer(folder := tmp_path / "source", 48)
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "a"}, "pad_token": "a"}))
    (folder / "chat_template.jinja").write_text("old")
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(folder),
        fb.convert(LM.from_pretrained(folder), "int8"),
    )
    tokenizer.eos_token, tokenizer.chat_template = "b", None
    for each in order:
        (model if each == "m" else tokenizer).save_pretrained(tmp_path / "new")
    found = transformers.AutoTokenizer.from_pretrained(tmp_path / "new")
    assert (found.eos_token, found.chat_template) == (("a", "old") if order == "m" else ("b", None))
    assert found.pad_token == "a"


def test_generation_settings_are_saved_as_they_were_read(tmp_path):
    fb.convert(small_model("llama")).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.6}')
    load(tmp_path).save_pretrained(tmp_path)
    assert load(tmp_path).generation_config.temperature == 0.6


def test_the_command_quantizes_weights_in_the_dtype_of_the_config(report, tmp_path):
    small_model("llama", torch.float32).save_pretrained(folder := tmp_path / "source")
    write(folder, tensors_of(folder), dtype="bfloat16")
    report("quantize", folder, tmp_path / "out", "--device", "cpu")
    fb.convert(LM.from_pretrained(folder)).save_pretrained(tmp_path / "new")
    key = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(*(tensors_of(tmp_path / each)[key].float() for each in ("out", "new")))


@pytest.mark.parametrize("headless", [False, True])
@pytest.mark.parametrize("second", [None, "fp8_tensor"])
def test_another_class_reads_the_same_layers(tmp_path, headless, second):
    pytest.importorskip("compressed_tensors")
    model, tokens = small_model("llama", torch.float32), torch.arange(3, 11)[None]
    wanted = model.model(tokens)[0]
    saved = model.model if headless else model
    fb.convert(saved, fb.Recipe("fp8_row", "fp8_row", skip=[*fb.Recipe.skip, "down_proj"]))
    if second:
        fb.convert(saved, fb.Recipe(second, second, skip=[*fb.Recipe.skip, "self_attn", "gate_proj", "up_proj"]))
    saved.save_pretrained(tmp_path)
    other, info = (LM if headless else transformers.AutoModel).from_pretrained(tmp_path, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    found = other(tokens, output_hidden_states=True).hidden_states[-1]
    assert (found - wanted).norm() < 0.2 * wanted.norm()  # a layer that is misread is off by its whole size
