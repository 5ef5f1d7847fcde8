"""What is asked of the hub, which a folder stands in for, and where it is kept."""

# ruff: noqa: F811

import json
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub.utils import filter_repo_objects
from loaded_cases import load, quantized_layers, tensors_of, write
from published_cases import AWQ, GPTQ, NF4, assert_loads_as, awq, gptq, nf4, publish
from written_cases import small_model

import fewbits as fb
from tests.cli.test_cli import fewbits, report  # noqa: F401

NAME, COMMIT, KEY = "someone/model", "0" * 40, "mtp.norm.weight"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = SimpleNamespace(remote=tmp_path / "remote", usual=tmp_path / "usual", tokens=set())
    hub.files = lambda *_, **__: [path.name for path in hub.remote.iterdir()]

    def download(name, revision=None, allow_patterns=None, ignore_patterns=None, cache_dir=None, token=None):
        hub.tokens.add(token)
        repository = Path(cache_dir or hub.usual, f"models--{name.replace('/', '--')}")
        for folder in (snapshot := repository / "snapshots" / COMMIT, repository / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        (repository / "refs/main").write_text(COMMIT)
        for file in filter_repo_objects(hub.files(), allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
            if not (snapshot / file).exists():
                shutil.copy(hub.remote / file, snapshot)
        return str(snapshot)

    remote = SimpleNamespace(open=lambda place, mode, **_: (hub.remote / place.rpartition("/")[2]).open(mode))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", hub.files)
    monkeypatch.setattr(huggingface_hub, "HfFileSystem", lambda token: remote)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(hub.usual))
    hub.download, hub.weights = download, lambda: [path.name for path in hub.usual.rglob("*.safetensors")]
    return hub


def test_the_cache_and_the_token_are_the_callers(hub, tmp_path):
    expected = publish(hub.remote, "llama", AWQ, awq())
    (hub.remote / "LICENSE").write_text("free")
    assert_loads_as(NAME, expected, cache_dir=tmp_path / "own", token="secret")
    (model := load(NAME, cache_dir=tmp_path / "own", token="secret")).save_pretrained(tmp_path / "new")
    assert hub.tokens == {"secret"} and not hub.usual.exists() and (tmp_path / "new/LICENSE").exists()
    assert b"secret" not in pickle.dumps(model) and "secret" not in repr(vars(model))


def test_what_is_refused_is_not_downloaded(hub):
    publish(hub.remote, "llama", AWQ | {"version": "gemv"}, awq())
    with pytest.raises(ValueError, match="gemv"):
        load(NAME)
    assert not hub.weights()
    (hub.remote / "config.json").rename(hub.remote / "model.gguf")
    with pytest.raises(ValueError, match="GGUF"):
        load("someone/other")


def test_info_reads_no_weight(hub, report, fewbits):
    publish(hub.remote, "llama", NF4, nf4())
    found = report("info", NAME, "--device", "cpu")
    assert not hub.weights()
    (kind,), model = found["layers"], load(NAME)
    assert (found["convention"], kind["weight"], kind["count"]) == ("bitsandbytes", "nf4[1,64]", 7)
    assert kind["kernels"] == {"1": ["cpu gemv"], "512": ["cpu gemm_panel"]} and len(quantized_layers(model)) == 7
    assert found["memory_bytes"] == sum(each.nbytes for each in model.parameters())
    assert "nf4[1,64]" in fewbits("info", NAME, "--device", "cpu")[1]
    write(hub.remote, quantization_config=AWQ | {"bits": 3})
    status, out, _ = fewbits("info", hub.remote, "--json")
    assert status == 1 and "bits is 3" in json.loads(out)["refusal"]


def test_info_makes_no_request_for_each_expert(hub, report, monkeypatch):
    publish(hub.remote, "mixtral", GPTQ, gptq())
    opened, real = [], (remote := huggingface_hub.HfFileSystem(None)).open
    monkeypatch.setattr(remote, "open", lambda place, mode, **_: opened.append(place) or real(place, mode))
    assert {each["kind"] for each in report("info", NAME, "--device", "cpu")["layers"]} == {"linear", "experts"}
    assert len(opened) == 1


@pytest.mark.parametrize("how", ["converted", "reverted", "other weights", "noted"])
def test_a_model_from_a_cache_of_its_own_keeps_what_its_source_holds(hub, tmp_path, monkeypatch, how):
    small_model("llama", num_nextn_predict_layers=1).save_pretrained(hub.remote)
    write(hub.remote, tensors_of(hub.remote) | {KEY: torch.ones(4)})
    (hub.remote / "LICENSE").write_text("free")
    snapshot = hub.download(NAME, cache_dir=tmp_path / "own")
    if how == "noted":  # which needs no hub
        pytest.importorskip("fewbits.integrations.transformers")
        model = transformers.LlamaForCausalLM.from_pretrained(NAME, cache_dir=tmp_path / "own", local_files_only=True)
        shutil.rmtree(hub.remote)
    else:
        (model := transformers.AutoModelForCausalLM.from_pretrained(snapshot)).name_or_path = NAME
    fb.convert(model, "int8_weights")
    if how == "other weights":
        write(hub.remote, {key: -each for key, each in tensors_of(hub.remote).items()})
        with pytest.warns(UserWarning, match="further tokens are not saved"):
            model.save_pretrained(tmp_path / "new")
        assert KEY not in tensors_of(tmp_path / "new") and not hub.weights()
        return
    (fb.revert(model) if how == "reverted" else model).save_pretrained(tmp_path / "new")
    assert KEY in tensors_of(tmp_path / "new") and (how == "reverted" or (tmp_path / "new/LICENSE").exists())
