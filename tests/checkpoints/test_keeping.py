"""All that is not quantized survives the command, and loading and saving: tensors, files and permissions."""

# ruff: noqa: F811

import json
import os
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from loaded_cases import block_fp8, edit, in_blocks, load, tensors_of, write
from written_cases import assert_same_layers, described, small_model

import fewbits as fb
from tests.cli.test_cli import fewbits, report  # noqa: F401

CPU = ("--device", "cpu")
FURTHER = {"model.layers.1.eh_proj.weight": torch.ones(4, 8), "mtp.norm.weight": torch.arange(4.0)}
CODE = {"AutoModelForCausalLM": "own.Model"}
KEPT = ["own.py", "tokenizer.json", "modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors", "head.pt"]
KEPT += ["2_Dense/pytorch_model.bin", "a/b/c.txt", "model_head.safetensors", "model_heads/a.safetensors"]
LEFT = ["pytorch_model.bin", "model.fp16.safetensors", "consolidated.00.pth", "model.gguf", "onnx/model.onnx"]
LEFT += ["original/params.json", "checkpoint-5/model.safetensors", "optimizer.pt", ".git/config", "a/.secret"]


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    small_model("llama").save_pretrained(folder)
    write(folder, tensors_of(folder) | FURTHER, num_nextn_predict_layers=1, auto_map=CODE)
    for name in (*KEPT, *LEFT):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"raise SystemExit({name!r})")
    return folder


def names_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


def assert_kept(folder, others=()):
    assert names_in(folder) == {
        *KEPT,
        *others,
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "model.safetensors.index.json",
    }
    assert all((folder / name).read_text() == f"raise SystemExit({name!r})" for name in KEPT)
    assert all(torch.equal(tensors_of(folder)[key], tensor) for key, tensor in FURTHER.items())
    assert "model.layers.1.eh_proj" in described(folder)["modules_to_not_convert"]
    assert load(folder).config.auto_map == CODE


def test_the_command_and_then_loading_and_saving(report, source, tmp_path):
    edit(source, {"value_head.weight": torch.ones(1, 4)})
    result = report("quantize", source, out := tmp_path / "out", *CPU)
    assert result["unused"].keys() == {*FURTHER, "value_head.weight"} and "onnx" in result["dropped"]
    model = load(out)
    for folder in (out, tmp_path / "new", out, out / "inner"):
        model.save_pretrained(folder)
        assert_kept(folder)
        assert "value_head.weight" in tensors_of(folder)
    shutil.rmtree(out)
    model.save_pretrained(tmp_path / "orphan")
    assert FURTHER.keys() <= tensors_of(tmp_path / "orphan").keys()


def test_checkpoints_within_the_source_do_not_copy_each_other(source):
    model = fb.convert(transformers.AutoModelForCausalLM.from_pretrained(source))
    for name in ("run/checkpoint-1", "run/checkpoint-2", "run/final", "final"):
        model.save_pretrained(source / name)
        assert not [each for each in names_in(source / name) if "checkpoint" in each]
    assert_kept(source / "run/final")
    assert_kept(source / "final")


def test_a_model_that_transformers_read(source, tmp_path):
    model = fb.convert(transformers.AutoModelForCausalLM.from_pretrained(source))
    model.save_pretrained(tmp_path / "new")
    assert_kept(tmp_path / "new")
    for _ in range(2):
        model.save_pretrained(source)
        assert_kept(source, LEFT)


def test_a_layer_that_was_taken_off_does_not_pass_for_one_that_predicts(tmp_path):
    small_model("llama", num_hidden_layers=2, num_nextn_predict_layers=1).save_pretrained(tmp_path / "source")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "source", num_hidden_layers=1)
    fb.convert(model).save_pretrained(tmp_path / "new")
    assert not [key for key in tensors_of(tmp_path / "new") if "layers.1" in key]


@pytest.mark.parametrize(("rows", "activations"), [(256, True), (256, False), (200, True)])
def test_quantized_layers_that_predict_follow_the_convention(tmp_path, rows, activations):
    block_fp8(tmp_path, "llama", head_dim=128)
    key, (codes, scale, values) = "model.layers.1.eh_proj.weight", in_blocks(torch.randn(rows, 256))
    write(tmp_path, tensors_of(tmp_path) | {key: codes, f"{key}_scale_inv": scale}, num_nextn_predict_layers=1)
    (model := load(tmp_path, activations=activations)).save_pretrained(tmp_path)
    assert_same_layers(load(tmp_path), model)
    tensors = tensors_of(tmp_path)
    if rows == 256:
        assert torch.equal(tensors[key].float(), codes.float())
        assert torch.equal(tensors[f"{key}_scale_inv" if activations else f"{key}_scale"], scale)
    else:  # which the convention cannot hold
        assert torch.equal(tensors[key], values) and key[:-7] in described(tmp_path)["modules_to_not_convert"]


def test_links_are_followed_but_not_in_circles(report, source, tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared" / "file").write_text("shared")
    for name, target in {"a/out": "../../shared", "a/up": "..", "a/all": "../..", "a/gone": "nothing"}.items():
        (source / name).symlink_to(target)
    os.mkfifo(source / "a" / "pipe")
    safetensors.torch.save_file(tensors_of(source), source / "backup.safetensors")
    result = report("quantize", source, tmp_path / "out", *CPU)
    assert_kept(tmp_path / "out", ["a/out/file"])
    assert {"a/up", "a/all", "a/gone", "a/pipe", "backup.safetensors"} <= result["dropped"].keys()
    assert not any(path.is_symlink() for path in (tmp_path / "out").rglob("*"))


def test_saving_keeps_what_the_destination_has_of_its_own(report, source, tmp_path):
    report("quantize", source, tmp_path / "out", *CPU)
    (tmp_path / "new").mkdir()
    (tmp_path / "new" / "tokenizer.json").write_text("newer")
    load(tmp_path / "out").save_pretrained(tmp_path / "new")
    assert (tmp_path / "new" / "tokenizer.json").read_text() == "newer" and (tmp_path / "new" / "own.py").exists()


def mode(path):
    return path.stat().st_mode & 0o777


@pytest.fixture
def umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def test_what_is_replaced_keeps_its_permissions(umask, report, source, tmp_path):
    (out := tmp_path / "out").mkdir(0o750)
    report("quantize", source, out, "--overwrite", *CPU)
    modes = {"": 0o750, "config.json": 0o664, "model.safetensors": 0o640, "a": 0o700, "a/b/c.txt": 0o600}
    for name, each in modes.items():
        (out / name).chmod(each)
    report("quantize", source, out, "--overwrite", *CPU)
    assert {name: mode(out / name) for name in modes} == modes
    fb.convert(small_model("llama")).save_pretrained(out, max_shard_size="100KB")
    assert {mode(path) for path in out.glob("model-*")} == {0o640} and mode(out / "config.json") == 0o664


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_what_is_replaced_keeps_its_owner(tmp_path):
    model = fb.convert(small_model("llama"))
    model.save_pretrained(tmp_path)
    os.chown(tmp_path / "model.safetensors", 1234, 5678)
    model.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").stat()[4:6] == (1234, 5678)


@pytest.mark.parametrize("private", ["", "model.safetensors", "own.py", "1_Pooling"])
def test_a_private_source_is_opened_to_nobody(umask, report, source, tmp_path, private):
    (source / "model.safetensors").chmod(0o644)
    (source / private).chmod(mode(source / private) & 0o700)
    report("quantize", source, tmp_path / "out", *CPU)
    load(tmp_path / "out").save_pretrained(tmp_path / "new")
    for folder in (tmp_path / "out", tmp_path / "new"):
        assert not mode(folder / private) & 0o077
        assert mode(folder / "tokenizer.json") == (0o644 if private else 0o600)
    assert json.loads((tmp_path / "new" / "config.json").read_text())["auto_map"] == CODE
