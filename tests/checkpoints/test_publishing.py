"""After any sequence of kills and full disks, a folder holds the old model or the new one, whole."""

import errno
import io
import json
import os
import random
import shutil
from contextlib import suppress
from functools import cache

import pytest
import safetensors.torch
import torch
import transformers
from written_cases import small_model

import fewbits as fb
from fewbits._checkpoints.folder.sources import Source
from fewbits._checkpoints.output import publishing
from fewbits._checkpoints.quantizing import quantize_checkpoint

OPERATIONS = [
    *((os, name) for name in ("rename", "replace", "link", "unlink", "rmdir", "mkdir", "fsync")),
    *((io, "open"), (shutil, "copyfile"), (safetensors.torch, "save_file"), (publishing, "_exchanged")),
]
SMALL = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "vocab_size": 16}
RECIPES = ("fp8", "int8_weights", "fp8_row")


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def put(folder, files):
    shutil.rmtree(folder, ignore_errors=True)
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def watched(write, root, full_from=None):
    """What a kill before each file operation would leave, and what the end does. The disk may fill at one of them."""
    states, depth = [], 0

    def wrap(name, operation):
        def call(*args, **kwargs):
            nonlocal depth
            if depth or (name == "open" and "w" not in (args[1:2] or [kwargs.get("mode", "r")])[0]):
                return operation(*args, **kwargs)
            depth += 1
            try:
                states.append(files_in(root))
                if full_from is not None and len(states) > full_from and name not in ("unlink", "rmdir"):
                    raise OSError(errno.ENOSPC, "No space left on device")
                return operation(*args, **kwargs)
            finally:
                depth -= 1

        return call

    with pytest.MonkeyPatch.context() as patch, suppress(*[OSError] * (full_from is not None)):
        for module, name in OPERATIONS:
            patch.setattr(module, name, wrap(name, getattr(module, name)))
        write()
    return [*states, files_in(root)]


def distinct(states):
    return list({tuple(sorted(state.items())): state for state in states}.values())


def identity(folder):
    """The config and the tensors that a reader finds."""
    source = Source.of(folder)
    described = {k: v for k, v in source.settings["quantization_config"].items() if k not in publishing._UNFINISHED}
    shards = source.shards()
    tensors = tuple((key, shards.read(key).flatten().view(torch.uint8).numpy().tobytes()) for key in sorted(shards))
    return json.dumps(described), tensors


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Three models that differ in their config and their files: one file, then shards, then fewer shards."""
    root, models = tmp_path_factory.mktemp("checkpoints"), []
    for number, (recipe, size) in enumerate(zip(RECIPES, ("1MB", "4KB", "6KB"), strict=True)):
        model = small_model("llama", **SMALL)
        model.model.norm.weight.data.fill_(number)
        model.save_pretrained(root / f"float{number}")
        fb.convert(model, recipe).save_pretrained(root / str(number), max_shard_size=size)
        models.append((model, size))
    return root, models


@pytest.fixture(params=["update", "update without links", "replace", "replace without exchange"])
def publish(request, monkeypatch, checkpoints):
    def no_link(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    def write(number, folder):
        with publishing.updating(folder) if "update" in request.param else publishing.replacing(folder, True) as new:
            for path in (checkpoints[0] / str(number)).iterdir():
                shutil.copyfile(path, new / path.name)

    if "links" in request.param:
        monkeypatch.setattr(os, "link", no_link)
    if "exchange" in request.param:
        monkeypatch.setattr(publishing, "_exchanged", lambda *_: False)
    return write


def test_every_sequence_of_two_failures_leaves_a_whole_model(tmp_path, checkpoints, publish):
    root, folder, scratch = tmp_path / "root", tmp_path / "root" / "model", tmp_path / "scratch"
    whole = [identity(checkpoints[0] / str(number)) for number in range(3)]

    def visible(state):
        return tuple(sorted((name, data) for name, data in state.items() if "partial" not in str(name)))

    @cache
    def model_in(files):
        put(scratch, dict(files))
        return whole.index(identity(scratch / "model"))

    def attempt(start, number, full_from=None):
        put(root, start)
        states = watched(lambda: publish(number, folder), root, full_from)
        assert {model_in(visible(each)) for each in states} <= {model_in(visible(start)), number}
        return states

    shutil.copytree(checkpoints[0] / "0", folder)
    first = attempt(start := files_in(root), 1)
    filled = [attempt(start, 1, step)[-1] for step in range(len(first))]
    for state in {visible(each): each for each in (*filled, *first)}.values():
        second = attempt(state, 2)
        assert {str(name) for name in second[-1]} == {f"model/{name}" for name in os.listdir(checkpoints[0] / "2")}
        assert model_in(visible(second[-1])) == 2
        attempt(state, 2, random.randrange(len(second)))


@pytest.mark.parametrize("writer", ["save_pretrained", "command"])
def test_both_readers_load_what_a_kill_at_any_point_leaves(tmp_path, monkeypatch, checkpoints, writer):
    sources, models = checkpoints
    root, folder = tmp_path / "root", tmp_path / "root" / "model"
    monkeypatch.setattr(publishing, "_exchanged", lambda *_: False)

    def write():
        if writer == "save_pretrained":
            return models[1][0].save_pretrained(folder, max_shard_size="6KB")
        options = {"skip": (), "device": torch.device("cpu"), "shard_size": 6000, "progress": lambda *_: None}
        return quantize_checkpoint(
            str(sources / "float1"), folder, RECIPES[1], overwrite=True, portable=True, **options
        )

    shutil.copytree(sources / "0", folder)
    states = [{k: v for k, v in each.items() if "partial" not in str(k)} for each in watched(write, root)]
    seen = []
    for state in distinct(states):
        put(root, state)
        ours = fb.load(folder, device="cpu")
        theirs, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        seen.append(number := int(ours.model.norm.weight[0]))
        assert not any(loading.values()) and theirs.model.norm.weight[0] == number
        assert (
            ours.model.layers[0].mlp.up_proj.weight.format
            == models[number][0].model.layers[0].mlp.up_proj.weight.format
        )
        # vLLM reads the files of the usual names, so it must be stopped while those are another model's.
        settings = json.loads((folder / "config.json").read_text())
        assert ("transformers_weights" in settings) == ("producer" in settings["quantization_config"])
    assert seen == sorted(seen) and set(seen) == {0, 1}


def test_a_new_folder_appears_whole_and_nobody_else_sees_it_before(tmp_path, checkpoints):
    with publishing.updating(tmp_path / "new") as new:
        assert not (tmp_path / "new").exists() and not new.parent.stat().st_mode & 0o077
        shutil.copytree(checkpoints[0] / "1", new, dirs_exist_ok=True)
    assert os.listdir(tmp_path) == ["new"] and identity(tmp_path / "new") == identity(checkpoints[0] / "1")
