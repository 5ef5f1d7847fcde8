"""`fewbits quantize`: what other readers find in its folders, and that nothing is lost on the way."""

# ruff: noqa: F811

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from functools import cache

import pytest
import safetensors.torch
import torch
import transformers
from filelock import FileLock
from written_cases import assert_same_weights, described, our_weights, small_model, their_weights

import fewbits as fb
from fewbits._checkpoints.folder.shards import INDEX, SINGLE, Shards
from fewbits._checkpoints.folder.sources import locate
from fewbits._checkpoints.output import publishing
from fewbits.nn._recipes import NAMED
from tests.cli.test_cli import fewbits, refusal, report  # noqa: F401
from tests.integrations.test_real_model import MIXTURE, MODEL

CPU = ("--device", "cpu")
QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(kind, dtype=torch.bfloat16, **options):
        path = tmp_path_factory.mktemp("source") / f"[red] {kind} é"
        small_model(kind, dtype).save_pretrained(path, **options)
        return path

    return save


@pytest.fixture
def source(saved, tmp_path):
    return shutil.copytree(saved("llama"), tmp_path / "models" / "source")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "models" / "out"


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def edit(folder, change):
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(folder / SINGLE).items()}
    change(tensors)
    safetensors.torch.save_file(tensors, folder / SINGLE)


def assert_read_alike(source, out, result):
    """transformers finds the weights that `load` does, and they are as far from the source as the report says."""
    ours = our_weights(fb.load(out, device="cpu"))
    assert_same_weights(their_weights(out), ours)
    original = dict(transformers.AutoModelForCausalLM.from_pretrained(source).named_parameters())
    for layer in result["layers"]:
        names = [name for name in original if name.rpartition(".")[0] == layer["name"] and not name.endswith("bias")]
        exact = torch.cat([original.pop(name).detach().double().flatten() for name in names])
        error = (torch.cat([ours[name].flatten() for name in names]) - exact).norm() / exact.norm()
        assert layer["relative_error"] == pytest.approx(error.item(), rel=1536 * 2**-24)  # rows sum in float32
        assert error < (0.2 if "4" in result["recipe"] else 2**-4)  # half a step of e4m3, or 1/3 of that of 4 bits
    for name, parameter in original.items():
        assert torch.equal(parameter, ours[name].to(parameter.dtype)), name


@pytest.mark.parametrize(
    ("kind", "recipe", "convention", "layers"),
    [
        *[("llama", name, "fp8" if name == "fp8" else "compressed-tensors", 7) for name in NAMED],
        ("ragged", "fp8", "fp8", 7),
        ("ragged", "int4_weights", "compressed-tensors", 7),
        ("deepseek_v3", "fp8", "fp8", 9),
        ("deepseek_v3", "fp8_tensor", "compressed-tensors", 9),
        ("qwen3_moe", "fp8", "fp8", 5),
        ("qwen3_moe", "int8", "compressed-tensors", 5),
        ("qwen3_moe", "int4_weights", "compressed-tensors", 5),
        ("qwen3_moe", "mxfp4", "compressed-tensors", 5),
        ("qwen3_moe", "int4_fp8", "compressed-tensors", 5),
        ("mixtral", "fp8_row", "compressed-tensors", 5),
        ("gpt_oss", "mxfp4_weights", "mxfp4", 1),
    ],
)
def test_transformers_reads_the_same_weights(report, saved, out, kind, recipe, convention, layers):
    result = report("quantize", saved(kind), out, "--recipe", recipe, *CPU)
    assert (described(out)["quant_method"], len(result["layers"])) == (convention, layers)
    assert result["destination_bytes"] == sum(entry.nbytes for entry in Shards(out).values())
    assert_read_alike(saved(kind), out, result)


@pytest.mark.parametrize(
    ("kind", "saving", "options"),
    [
        ("llama", {"dtype": torch.float16}, ["--recipe", "fp8_row"]),
        ("llama", {"dtype": torch.float32}, ["--recipe", "INT8"]),
        ("qwen3_moe", {"max_shard_size": "200KB"}, ["--shard-size", "100KB"]),
        ("qwen3_moe", {"save_original_format": False}, []),
        ("qwen3_moe", {}, ["--recipe", "int4_weights", "--skip", "experts", "--skip", "o_proj"]),
        ("mixtral", {}, ["--recipe", "fp8_row", "--skip", "experts"]),
    ],
)
def test_variations(report, saved, out, kind, saving, options):
    result = report("quantize", saved(kind, **saving), out, *options, *CPU)
    assert len(result["layers"]) == {"llama": 7}.get(kind, 5) - options.count("--skip")
    assert_read_alike(saved(kind, **saving), out, result)
    if "--shard-size" in options:
        assert max(path.stat().st_size for path in out.glob("model-*-of-*.safetensors")) < 101_000


@pytest.mark.parametrize("recipe", ["fp8", "int4_weights", "nvfp4"])
def test_every_device_writes_the_same_bytes(report, saved, tmp_path, real_device, recipe):
    arguments = ("quantize", saved("qwen3_moe"), "--recipe", recipe, "--no-portable")
    report(*arguments, tmp_path / "first", "--device", real_device)
    with fb.options(backend="reference"):
        report(*arguments, tmp_path / "second", *CPU)
    assert contents(tmp_path / "first") == contents(tmp_path / "second")


@pytest.mark.parametrize(("kind", "recipe"), [("granitemoe", "mxfp4"), ("qwen3_moe", "mxfp8")])
def test_experts_that_transformers_cannot_read_are_written_on_request(report, saved, out, kind, recipe):
    result = report("quantize", saved(kind), out, "--recipe", recipe, "--no-portable", *CPU)
    assert not result["unquantized"] and [name.rpartition(".")[2] for name in result["unportable"]] == ["experts"]
    assert_same_weights(our_weights(fb.load(out, device="cpu")), our_weights(fb.convert(small_model(kind), recipe)))


@pytest.mark.parametrize(
    ("kind", "recipe", "reason", "nearest"),
    [
        ("qwen3_moe", "nvfp4", "transformers does not read experts", "mxfp4"),
        ("qwen3_moe", "mxfp8", "--no-portable", "fp8"),
        ("gpt_oss", "fp8", "experts with biases", "mxfp4_weights"),
    ],
)
def test_a_recipe_that_cannot_be_written_is_refused(refusal, saved, out, kind, recipe, reason, nearest):
    message = refusal("quantize", saved(kind), out, "--recipe", recipe)
    assert reason in message and f"The nearest recipe that works is {nearest}." in message
    assert not out.parent.exists()


def test_unquantized_experts_of_llama_4_are_not_left_for_transformers_to_lose(refusal, saved, out):
    message = refusal("quantize", saved("llama4_text"), out, "--recipe", "fp8_row", "--skip", "experts")
    assert "transformers loses other weights" in message and "The nearest recipe that works is fp8." in message


def test_names_that_transformers_changes_are_kept(report, tmp_path, out):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    text, vision = {"model_type": "llama", "vocab_size": 64}, {"image_size": 28, "patch_size": 14}
    config = transformers.LlavaConfig(text_config=sizes | text, vision_config=sizes | vision)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path / "llava")
    report("quantize", tmp_path / "llava", out, "--skip", "vision_tower", *CPU)
    assert f"language_model.{QUERY}_scale_inv" in Shards(out)
    options = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
    theirs = transformers.LlavaForConditionalGeneration.from_pretrained(out, **options)
    assert_same_weights(dict(theirs.named_parameters()), our_weights(fb.load(out, device="cpu")))


def test_conv1d_is_refused(refusal, tmp_path, out):
    transformers.GPT2Model(transformers.GPT2Config(n_embd=32, n_layer=1, n_head=1)).save_pretrained(tmp_path / "gpt2")
    assert "no public convention has GPT-2's Conv1D" in refusal("quantize", tmp_path / "gpt2", out)


def test_the_table_lists_what_is_left_and_stays_plain_text(fewbits, saved, tmp_path):
    source = shutil.copytree(saved("granitemoe"), tmp_path / "[red] granitemoe é")
    edit(source, lambda tensors: tensors.update({"[/]\x1b[2J:smile:": torch.ones(1)}))
    status, text, _ = fewbits("quantize", source, tmp_path / "out", "--portable", *CPU)
    assert not status and "\x1b" not in text
    for words in ("[red] granitemoe é", r"[/]\x1b[2J:smile:", "block_sparse_moe.experts (", "--no-portable", "worst"):
        assert words in text


def test_a_cache_of_links_keeps_its_other_files_and_spare_layers(report, source, tmp_path, out):
    edit(source, lambda tensors: tensors.update({"model.layers.1.proj.weight": torch.ones(4, 4)}))
    configured(num_nextn_predict_layers=1)(source)
    (source / "additional_chat_templates").mkdir()
    kept = ["tokenizer.model", "chat_template.jinja", "additional_chat_templates/tools.jinja", "LICENSE"]
    for name in (*kept, "pytorch_model.bin", "consolidated.safetensors"):
        (source / name).write_text(name)
    links = shutil.copytree(source, tmp_path / "links", copy_function=os.symlink)
    before = contents(source)
    report("quantize", links, out, *CPU)
    assert contents(source) == before and not any(path.is_symlink() for path in out.rglob("*"))
    written = contents(out)
    assert written.keys() == {*kept, "additional_chat_templates", "config.json", "generation_config.json", SINGLE}
    assert all(written[name] == before[name] for name in (*kept, "generation_config.json"))
    config = json.loads(written["config.json"])
    assert config.pop("quantization_config")["modules_to_not_convert"] == [
        "lm_head",
        "model.layers.1.proj",
        "layers.1.proj",
    ]
    assert config == json.loads(before["config.json"])
    assert Shards(out).read("model.layers.1.proj.weight").eq(1).all()


def truncate(folder):
    os.truncate(folder / SINGLE, (folder / SINGLE).stat().st_size - 1)


def escape(folder):
    (folder / SINGLE).rename(folder.parent / SINGLE)
    (folder / INDEX).write_text(json.dumps({"weight_map": {QUERY: f"../{SINGLE}"}}))


def configured(**changes):
    def change(folder):
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))

    return change


def edited(change):
    return lambda folder: edit(folder, change)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (truncate, f"{SINGLE} is truncated"),
        (escape, f"names the shard '../{SINGLE}'"),
        (lambda folder: (folder / "config.json").unlink(), "config.json is missing"),
        (configured(quantization_config={"quant_method": "fp8"}), "config.json is that of a quantized model"),
        (configured(model_type="unheard_of"), "unheard_of"),
        (edited(lambda tensors: tensors[QUERY][3, 5].fill_(torch.nan)), f"{QUERY!r} in"),
        (edited(lambda tensors: tensors[QUERY][3, 5].fill_(-torch.inf)), "holds NaN or infinity"),
        (edited(lambda tensors: tensors["model.norm.weight"][3].fill_(torch.nan)), "'model.norm.weight' in"),
        (edited(lambda tensors: tensors.pop(QUERY)), f"{QUERY!r}, which the config calls for, is missing"),
        (edited(lambda tensors: tensors.update({QUERY: tensors[QUERY][1:]})), f"{QUERY!r} has shape (127, 256)"),
        (edited(lambda tensors: tensors.update({QUERY: tensors[QUERY].to(torch.float8_e4m3fn)})), "be unquantized"),
    ],
)
def test_a_bad_source_gets_one_message_and_the_destination_stays(refusal, source, out, damage, words):
    shutil.copytree(source, out)
    damage(source)
    before = contents(source.parent)
    assert words in refusal("quantize", source, out, "--overwrite", *CPU)
    assert contents(source.parent) == before


def test_a_missing_expert_is_refused(refusal, saved, tmp_path, out):
    source = shutil.copytree(saved("qwen3_moe"), tmp_path / "source")
    edit(source, lambda tensors: tensors.pop("model.layers.0.mlp.experts.3.up_proj.weight"))
    assert "up_proj.weight'; there must be 12" in refusal("quantize", source, out)


def test_bad_options(refusal, source, out):
    assert "the pattern 'qproj' matches no module" in refusal("quantize", source, out, "--skip", "qproj")
    assert "every layer is skipped" in refusal("quantize", source, out, "--skip", "layers")
    assert "--shard-size is '0'" in refusal("quantize", source, out, "--shard-size", "0")
    assert "recipe is 'fp7'" in refusal("quantize", source, out, "--recipe", "fp7")


def test_the_source_is_never_the_destination(refusal, source, tmp_path):
    (tmp_path / "link").symlink_to(source)
    links = shutil.copytree(source, tmp_path / "links", copy_function=os.symlink)
    before = contents(tmp_path)
    for destination in (source, source / "a" / "b", source.parent, tmp_path / "link", source / "a" / ".."):
        assert "so that the source is kept" in refusal("quantize", source, destination, "--overwrite")
    assert "so that the source is kept" in refusal("quantize", links, source, "--overwrite")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("exchanges", [True, False])
def test_overwriting(report, refusal, source, out, monkeypatch, exchanges):
    if not exchanges:
        monkeypatch.setattr(publishing, "_exchanged", lambda *_: False)
    report("quantize", source, out, "--shard-size", "100KB", *CPU)
    assert "pass --overwrite" in refusal("quantize", source, out)
    report("quantize", source, out, "--overwrite", *CPU)
    assert sorted(contents(out)) == ["config.json", "generation_config.json", SINGLE]
    assert sorted(os.listdir(out.parent)) == ["out", "source"]


def test_only_a_model_is_overwritten(refusal, source, out):
    (out / "photos").mkdir(parents=True)
    (out / "file").touch()
    assert "it is no model" in refusal("quantize", source, out, "--overwrite")
    assert "is a file" in refusal("quantize", source, out / "file", "--overwrite")
    assert "cannot write" in refusal("quantize", source, out / "file" / "below")
    for name in ("holiday.jpg", "config.json"):
        (out / "photos" / name).write_text("{}")
        assert "it is no model" in refusal("quantize", source, out / "photos", "--overwrite")


def test_a_full_disk_leaves_the_old_destination(report, refusal, source, out):
    report("quantize", source, out, *CPU)
    before, limits = contents(out.parent), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        message = refusal("quantize", source, out, "--overwrite", *CPU)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"cannot write {out}" in message and contents(out.parent) == before


KILLED = """
import os, signal, sys
from pathlib import Path
from fewbits._checkpoints.output.publishing import replacing
with replacing(Path(sys.argv[1]), overwrite=True) as new:
    (new / "model.safetensors").write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_kill_leaves_the_old_destination_and_the_next_run_clears_up(report, refusal, source, out):
    report("quantize", source, out, "--recipe", "int8", *CPU)
    before = contents(out)
    run = subprocess.run([sys.executable, "-c", KILLED, out])
    assert run.returncode == -signal.SIGKILL and contents(out) == before
    work = publishing.workplace(out)
    with FileLock(work / "lock"):
        assert "another process is writing" in refusal("quantize", source, out, "--overwrite")
        assert (work / "new" / SINGLE).exists()
    report("quantize", source, out, "--recipe", "int8", "--overwrite", *CPU)
    assert contents(out) == before and not work.exists()


@pytest.mark.hub
@pytest.mark.parametrize("name", [MODEL, MIXTURE])
def test_real_models(report, out, name):
    if name == MIXTURE and not os.environ.get("FEWBITS_TEST_MIXTURE"):
        pytest.skip("set FEWBITS_TEST_MIXTURE=1")
    result = report("quantize", name, out, *CPU)
    assert_read_alike(locate(name).folder, out, result)
    tokenizers = [transformers.AutoTokenizer.from_pretrained(each) for each in (name, out)]
    chats = [each.apply_chat_template([{"role": "user", "content": "Héllo"}]) for each in tokenizers]
    assert chats[0] == chats[1]


@pytest.mark.parametrize(
    ("options", "is_served"), [((), True), (("--group-size", 64), False), (("--zero-point",), False)]
)
def test_w4a8_that_vllm_would_refuse_is_named(report, saved, out, options, is_served):
    result = report("quantize", saved("llama"), out, "--recipe", "int4_fp8", *options, *CPU)
    assert ("vLLM takes int4 by FP8 only" not in str(result)) == is_served
