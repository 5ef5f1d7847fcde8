"""`load` and the command read the model that transformers reads from the same folder."""

# ruff: noqa: F811

import json
import shutil
import socket
import time

import huggingface_hub
import pytest
import torch
import transformers
from architectures import tiny
from loaded_cases import load, tensors_of, write
from written_cases import TOKENS, small_model, with_tokenizer

import fewbits as fb
from tests.cli.test_cli import fewbits, refusal, report  # noqa: F401

INT8 = ("--recipe", "int8_weights", "--device", "cpu")


@torch.no_grad()
def assert_near(model, expected):
    """Rows of int8 are within 1%, and the wrong model would be off by tens of percent."""
    ours, theirs = model(TOKENS).logits, expected(TOKENS).logits
    assert (ours - theirs).norm() < 0.04 * theirs.norm()


def theirs(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def another(kind="llama"):
    model = small_model(kind, torch.float32)
    model.model.norm.weight.data.neg_()
    return model


def named_weights(folder, save):
    save(another(), folder / "other", max_shard_size="100KB")
    for path in (folder / "other").glob("model*"):
        path.rename(folder / path.name.replace("model.safetensors", "chosen.safetensors"))
    shutil.rmtree(folder / "other")
    write(folder, transformers_weights="chosen.safetensors.index.json")


def versioned_config(folder, save):
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.4.0.0.json").write_text(json.dumps(settings | {"hidden_act": "tanh"}))
    write(folder, configuration_files=["config.4.0.0.json", "config.99.0.0.json"])


def old_dtype_key(folder, save):
    write(folder, dtype=None, torch_dtype="float32")


def no_dtype_or_class(folder, save):
    write(folder, dtype=None, architectures=None)


def settings_of_old(folder, save):
    (folder / "generation_config.json").unlink()
    write(folder, attn_implementation="eager", num_beams=3, _own={"auto_map": 1, "_attn_implementation": 2})


@pytest.mark.parametrize("change", [named_weights, versioned_config, old_dtype_key, no_dtype_or_class, settings_of_old])
def test_what_a_config_decides(report, tmp_path, change):
    def quantized(model, folder, **options):
        fb.convert(model, "int8_weights").save_pretrained(folder, **options)

    for name, save in (("source", transformers.PreTrainedModel.save_pretrained), ("saved", quantized)):
        save(small_model("llama", torch.float32), tmp_path / name)
        change(tmp_path / name, save)
    expected = theirs(tmp_path / "source")
    report("quantize", tmp_path / "source", tmp_path / "out", *INT8)
    load(tmp_path / "saved").save_pretrained(tmp_path / "again")
    models = [load(tmp_path / "saved")]
    models[0].save_pretrained(tmp_path / "saved")
    models += [read(tmp_path / name) for name in ("out", "again", "saved") for read in (load, theirs)]
    for model in models:
        assert_near(model, expected)
        assert (type(model), model.dtype) == (type(expected), expected.dtype)
        assert model.config._attn_implementation == expected.config._attn_implementation
        assert model.generation_config.num_beams == expected.generation_config.num_beams
        assert getattr(model.config, "_own", None) == getattr(expected.config, "_own", None)
    assert all(len(list((tmp_path / name).glob("*.safetensors*"))) <= 2 for name in ("out", "again"))


def test_labels_of_any_spelling_and_a_class_that_is_not_named(report, tmp_path):
    labels = {"__label__neg": 0, "auto_map": 1, "attn_implementation": 2, "quantization_config": 3}
    config = tiny("bert").config
    config.label2id, config.id2label = labels, dict(enumerate(labels))
    transformers.BertModel(config).save_pretrained(tmp_path / "source")
    write(tmp_path / "source", architectures=None)
    report("quantize", tmp_path / "source", tmp_path / "out", *INT8)
    model = load(tmp_path / "out")
    assert type(model) is transformers.BertModel and model.config.label2id == labels


def test_mistral_with_layer_types_is_ministral(report, tmp_path):
    tiny("mistral").save_pretrained(tmp_path / "source")
    write(tmp_path / "source", layer_types=["full_attention"], sliding_window=2)
    report("quantize", tmp_path / "source", tmp_path / "out", *INT8)
    assert_near(load(tmp_path / "out"), theirs(tmp_path / "source"))


def test_kernels_that_a_nested_config_names_are_not_fetched(tmp_path):
    fb.convert(tiny("llava")).save_pretrained(tmp_path)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    code = {"auto_map": {"AutoModel": "own.Model"}, "attn_implementation": "someone/kernel"}
    write(tmp_path, text_config=text | code, attn_implementation={"text_config": "someone/kernel"})
    config = load(tmp_path).config.text_config
    assert config._attn_implementation == "sdpa" and config.auto_map == code["auto_map"]


def adapt(model, folder, **options):
    peft = pytest.importorskip("peft")
    settings = {"r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "o_proj"], "init_lora_weights": False} | options
    adapted = peft.get_peft_model(model, peft.LoraConfig(**settings))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data.mul_(torch.rand_like(parameter) + 0.5)
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "place", "options"),
    [
        ("llama", "base", {}),
        ("llama", "adapter", {"use_dora": True, "modules_to_save": ["norm"]}),
        ("llama", "adapter", {"target_modules": ["lm_head", "v_proj"]}),
        ("qwen3_moe", "base", {"target_parameters": ["mlp.experts.down_proj"]}),
    ],
)
def test_the_command_merges_an_adapter(report, tmp_path, kind, place, options):
    small_model(kind, torch.float32, num_experts_per_tok=12).save_pretrained(tmp_path / "base")
    adapted = adapt(theirs(tmp_path / "base"), tmp_path / place, **options)
    assert report("quantize", tmp_path / place, tmp_path / "out", *INT8)["adapter"] == str(tmp_path / place)
    assert not list((tmp_path / "out").glob("adapter*"))
    for read in (load, theirs):
        assert_near(read(tmp_path / "out"), adapted)


@pytest.mark.parametrize("place", ["base", "adapter"])
def test_load_applies_an_adapter(tmp_path, place):
    fb.convert(small_model("llama", torch.float32), "int8_weights").save_pretrained(tmp_path / "base")
    adapt(plain := small_model("llama", torch.float32), tmp_path / place)
    path = tmp_path / place / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": str(tmp_path / "base")}))
    assert_near(model := load(tmp_path / place), plain)
    model.save_pretrained(tmp_path / "again")
    if place == "adapter":
        assert_near(load(tmp_path / "again"), plain)
    with pytest.raises(ValueError, match="holds an adapter"):
        fb.convert(another()).save_pretrained(tmp_path / place)
    (tmp_path / place / "adapter_model.safetensors").rename(tmp_path / place / "adapter_model.bin")
    with pytest.raises(ValueError, match=r"adapter_model\.safetensors is missing"):
        load(tmp_path / place)


def test_compare_measures_the_model_with_its_adapter(report, tmp_path):
    adapt(theirs(with_tokenizer(tmp_path / "base", 48)), tmp_path / "adapter")
    write(tmp_path / "base", attn_implementation="someone/kernel")
    report("quantize", tmp_path / "adapter", tmp_path / "out", *INT8)
    options = ("--against", tmp_path / "out", "--tokens", 32, "--device", "cpu")
    near, far = (report("compare", tmp_path / name, *options)["kl_divergence"] for name in ("adapter", "base"))
    assert near < far / 100


@pytest.mark.parametrize("hub", ["offline", "unreachable"])
def test_a_cached_model_needs_no_hub(report, refusal, tmp_path, monkeypatch, hub):
    """The cache lists files that transformers had no need to fetch."""
    from huggingface_hub._snapshot_download import TreeCacheEntry, write_tree_cache

    model, commit = small_model("llama", torch.float32), "0" * 40
    for name, each in (("plain", model), ("int8", fb.convert(small_model("llama", torch.float32), "int8_weights"))):
        repository = tmp_path / "cache" / f"models--someone--{name}"
        each.save_pretrained(repository / "snapshots" / commit, max_shard_size="200KB")
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(commit)
        files = [*(path.name for path in (repository / "snapshots" / commit).iterdir()), "README.md", "config.1.json"]
        write_tree_cache(str(repository), commit, {file: TreeCacheEntry(size=1, blob_id=commit) for file in files})
    with socket.socket() as closed:  # bound and not listening, so it refuses
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", hub == "offline")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(time, "sleep", lambda _: None)  # between the client's attempts
        assert_near(loaded := load("someone/int8"), model)
        loaded.save_pretrained(tmp_path / "saved")
        report("quantize", "someone/plain", tmp_path / "out", *INT8)
        assert "cannot be fetched from the hub" in refusal("quantize", "someone/absent", tmp_path / "none")
    assert_near(load(tmp_path / "out"), model)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    root = tmp_path_factory.mktemp("sizes")
    for name in ("qwen3_moe", "llava", "t5", "qwen3_vl"):
        tiny(name).save_pretrained(root / name / "source")
        fb.convert(tiny(name), "int8_weights").save_pretrained(root / name / "saved")
    return root


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        *[("qwen3_moe", "num_hidden_layers", each) for each in (2, 60, 10**6, 10**18)],
        *[("qwen3_moe", "num_local_experts", each) for each in (4, 10**9)],
        *[("qwen3_moe", "vocab_size", each) for each in (65, 10**12, 10**30)],
        *[("qwen3_moe", "hidden_size", each) for each in (256, 2**40)],
        ("qwen3_moe", "moe_intermediate_size", 10**9),
        ("qwen3_moe", "num_attention_heads", 10**6),
        ("qwen3_moe", "head_dim", 2**30),
        ("llava", "text_config.num_hidden_layers", 10**6),
        ("llava", "vision_config.num_hidden_layers", 3),
        ("llava", "text_config.intermediate_size", 512),
        ("qwen3_vl", "vision_config.depth", 10**6),
        ("t5", "num_decoder_layers", 10**6),
        ("t5", "d_ff", 10**6),
    ],
)
def test_sizes_that_the_tensors_cannot_match_are_refused_at_once(refusal, pairs, tmp_path, name, key, value):
    shutil.copytree(pairs / name, tmp_path, dirs_exist_ok=True)
    for folder in (tmp_path / "source", tmp_path / "saved"):
        settings, (outer, _, inner) = json.loads((folder / "config.json").read_text()), key.rpartition(".")
        assert inner in (settings[outer] if outer else settings)
        write(folder, **({outer: settings[outer] | {inner: value}} if outer else {inner: value}))
    start = time.process_time()
    with pytest.raises(ValueError, match=f"{key} = {value}"):
        load(tmp_path / "saved")
    middle = time.process_time()
    assert f"{key} = {value}" in refusal("quantize", tmp_path / "source", tmp_path / "out")
    assert max(middle - start, time.process_time() - middle) < 1


def test_layers_that_share_their_weights_may_outnumber_the_tensors(report, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "embedding_size": 32}
    config = transformers.AlbertConfig(vocab_size=16, num_hidden_layers=24, **sizes)
    transformers.AlbertModel(config).save_pretrained(tmp_path / "source")
    report("quantize", tmp_path / "source", tmp_path / "out", *INT8)
    assert load(tmp_path / "out").config.num_hidden_layers == 24 > len(tensors_of(tmp_path / "source")) - 2
