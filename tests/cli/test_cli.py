"""The command line, on the built-in block and on a tiny model."""

import getpass
import json
import os
import shutil
import subprocess
import sys
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import planning
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from written_cases import with_tokenizer

import fewbits as fb
from fewbits._cli import checks, language_model, main
from fewbits._cli.checks import CHECKS
from fewbits._kernels.problems import Gemm, Map
from fewbits._kernels.problems.attention import Attention
from fewbits._kernels.problems.reduce import Reduce, Softmax
from fewbits._ops.core import backends
from fewbits._ops.core.explain import _operations

TEXT = "[bold red]Café[/]\x1b[2J :smile:\nThe ferry crossed the river twice a day,\nand nobody was ever in a hurry."
CONTEXT = 48


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return with_tokenizer(tmp_path_factory.mktemp("models") / "[red] tiny é", CONTEXT)


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes(TEXT.encode())
    return path


@pytest.fixture
def fewbits(monkeypatch, capsys):
    """Runs a command in this process, and gives its exit status or message, its stdout and its stderr."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fewbits", *map(str, arguments)])
        monkeypatch.setenv("COLUMNS", "200")
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def report(fewbits):
    def run(*arguments):
        status, out, _ = fewbits(*arguments, "--json")
        assert not status
        return json.loads(out)

    return run


@pytest.fixture
def refusal(fewbits):
    def run(*arguments):
        message, out, err = fewbits(*arguments)
        assert (out, err) == ("", "")
        assert message.startswith("Error: ") and message.isprintable()
        return message

    return run


def test_a_checkpoint_is_measured_as_the_same_conversion_is(fewbits, report, refusal, folder, text, tmp_path):
    original = transformers.AutoModelForCausalLM.from_pretrained(folder)
    options = ("--text", text, "--device", "cpu")
    assert not fewbits("quantize", folder, tmp_path / "[b]q", "--recipe", "mxfp4", "--device", "cpu")[0]
    measured = report("compare", folder, "--against", tmp_path / "[b]q", *options)
    converted = report("compare", folder, "--recipe", "mxfp4", *options)
    assert measured["recipe"] == "mxfp4 weights, mxfp4 activations"
    assert measured["kl_divergence"] == converted["kl_divergence"] > 0
    assert measured["converted"]["bytes"] == converted["converted"]["bytes"]
    assert "[b]q" in fewbits("compare", folder, "--against", tmp_path / "[b]q", *options)[1]

    assert "--against needs a MODEL" in refusal("compare", "--against", folder)
    assert "--recipe cannot go with" in refusal("compare", folder, "--against", folder, "--recipe", "fp8")
    assert "there is no folder" in refusal("compare", folder, "--against", tmp_path / "absent")
    original.config.num_hidden_layers = 2
    fb.convert(transformers.LlamaForCausalLM(original.config), "fp8_row").save_pretrained(tmp_path / "other")
    assert "its num_hidden_layers is 2, and must be 1" in refusal("compare", folder, "--against", tmp_path / "other")


def test_info_names_the_versions_and_the_backend(fewbits, report, real_device):
    info = report("info", "--device", real_device)
    x = torch.ones(64, 128, device=real_device)
    q = fb.quantize(x, "fp8_1x128")
    assert info["backend"] == fb.explain(fb.gemm, q, fb.quantize(x, "fp8_128x128")).backend
    assert (info["versions"]["fewbits"], info["versions"]["torch"]) == (fb.__version__, torch.__version__)
    assert info["versions"]["transformers"] == transformers.__version__
    assert info["versions"]["llvmlite"] and "numba" in info["versions"]
    status, out, _ = fewbits("info")
    assert not status and torch.__version__ in out
    assert ("cuda:0" in out) == torch.cuda.is_available()


def test_every_operation_passes_its_check(fewbits, real_device):
    state = torch.get_rng_state()
    status, out, err = fewbits("info", "--check", "--device", real_device)
    assert not status and out.endswith(f"All {len(CHECKS)} checks passed\n"), out
    assert out.isascii() and torch.__version__ in out and "architecture" in out and "reference" not in out
    assert err.splitlines()[-1] == f"[{len(CHECKS)}/{len(CHECKS)}] {list(CHECKS)[-1]}"
    assert ("mma" in out or "mfma" in out) == (real_device.type == "cuda")
    assert torch.equal(torch.get_rng_state(), state)
    assert {check.call(*check.operands()).func for check in CHECKS.values()} == set(_operations)


PROBLEMS = {"gemm": Gemm, "moe": Gemm, "attention": Attention, "reduce": Reduce, "softmax": Softmax}


@pytest.fixture
def planted(monkeypatch):
    """Keeps two checks, and has a fault called in place of each CPU kernel of the first."""

    def plant(name, fault):
        kind, sound = next((found for word, found in PROBLEMS.items() if word in name), Map), backends.plan

        def plan(problem, *rest):
            found = sound(problem, *rest)
            is_planted = type(problem) is kind and found.backend == "cpu"
            return replace(found, run=partial(fault, found.run)) if is_planted else found

        other = "glu" if kind is Gemm else "gemm, int8"
        monkeypatch.setattr(checks, "CHECKS", {each: CHECKS[each] for each in (name, other)})
        monkeypatch.setattr(backends, "plan", plan)

    with planning.afresh():
        yield plant


def one_wrong_element(run, *arguments):
    """The greatest element of the first output moves: by one code, or by a tenth."""
    before = [each.clone() if isinstance(each, torch.Tensor) else None for each in arguments]
    run(*arguments)
    pairs = [(a, b) for a, b in zip(arguments, before, strict=True) if b is not None]
    output = next(a for a, b in pairs if not torch.equal(*(t.flatten().view(torch.uint8) for t in (a, b))))
    if output.itemsize == 1:
        output.view(torch.uint8)[3, 5] ^= 1
    else:
        output[torch.unravel_index(output.nan_to_num().argmax(), output.shape)] *= 1.1


@pytest.mark.parametrize("name", [name for name in CHECKS if name not in ("quantize to nvfp4", "moe, fp8")])
def test_a_check_notices_one_wrong_element(fewbits, planted, name):
    planted(name, one_wrong_element)
    status, out, _ = fewbits("info", "--check", "--device", "cpu", "--json")
    first, second = json.loads(out)["checks"]
    assert (status, first["passed"], second["passed"]) == (1, False, True)
    assert "1 of " in first["outcome"] and first["kernel"].startswith("cpu ")


@pytest.mark.parametrize("name", ["quantize to nvfp4", "moe, fp8", "grouped_gemm with offs, bf16"])
def test_a_check_notices_a_kernel_that_writes_nothing(fewbits, planted, name):
    planted(name, lambda run, *arguments: None)
    status, out, _ = fewbits("info", "--check", "--device", "cpu")
    assert status == 1 and f"FAIL  {name}" in out and out.endswith("1 of 2 checks FAILED\n")


def test_a_check_that_raises_stops_no_other_and_names_no_path_or_user(fewbits, planted, monkeypatch):
    def crash(run, *arguments):
        warnings.warn("slow in /home/Ada Byron/x.py", RuntimeWarning, stacklevel=1)
        raise OSError(f"ada cannot open '/opt/work/a.so' or C:\\work\\b.dll\n\x1b[2J{'x ' * 900}the cause is 1/2")

    monkeypatch.setenv("HOME", "/home/Ada Byron")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    planted("glu", crash)
    status, out, _ = fewbits("info", "--check", "--device", "cpu")
    assert status == 1 and "pass  gemm, int8" in out and len(out) < 1500
    assert r"OSError: <user> cannot open '<path>' or <path> \x1b[2J" in out
    assert "the cause is 1/2\n        cpu map(" in out and "slow in <path>\n" in out


def test_the_offline_comparison_runs_without_transformers(real_device):
    code = "import runpy, sys; sys.modules['transformers'] = None; runpy.run_module('fewbits', run_name='__main__')"
    command = [sys.executable, "-c", code, "compare", "--json", "--device", str(real_device)]
    result = json.loads(subprocess.check_output(command))
    itemsize = getattr(torch, result["dtype"]).itemsize
    elements = 3 * result["hidden"] * result["intermediate"]
    assert result["original"]["bytes"] == elements * itemsize
    assert result["converted"]["bytes"] == elements + 4 * elements // 128**2
    layer = result["expert_layer"]
    elements = 3 * layer["experts"] * layer["hidden"] * layer["intermediate"]
    assert layer["original"]["bytes"] == elements * itemsize
    assert layer["converted"]["bytes"] == elements + 4 * elements // 128**2
    assert len(result["runs"]) == len(layer["runs"]) == 3
    for run in result["runs"] + layer["runs"]:
        # Six operands are rounded to e4m3, each by 2.6% rms, and independent errors add as squares: 6.4%.
        assert 0.05 < run["relative_error"] < 0.08
        assert run["kernel"]["backend"] == result["backend"]
        assert run["original_seconds"] > 0 and run["converted_seconds"] > 0


def test_the_offline_table_shows_kernel_error_size_and_speed(fewbits):
    status, out, _ = fewbits("compare", "--recipe", "nvfp4", "--device", "cpu")
    assert not status
    assert all(part in out for part in ("kernel", "relative error", "50.3 MB to 7.1 MB", "speed", "nvfp4"))
    assert all(part in out for part in ("16 experts, top 4", "dispatch", "combine"))


@torch.no_grad()
@pytest.mark.parametrize("recipe", ["fp8", "nvfp4", "int4_weights"])
def test_the_figures_are_those_of_the_two_models(report, folder, text, real_device, recipe):
    result = report("compare", folder, "--text", text, "--recipe", recipe, "--device", real_device)
    dtype = torch.float32 if real_device.type == "cpu" else torch.bfloat16
    original, converted = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(real_device) for _ in range(2)
    )
    fb.convert(converted, fb.Recipe("int4[1,32]") if recipe == "int4_weights" else recipe)  # for rows of 160
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = torch.tensor(tokenizer.encode(TEXT, add_special_tokens=False), device=real_device)
    windows = [F.pad(piece, (1, 0))[None] for piece in tokens.split(CONTEXT - 1)]
    p, q = (
        torch.cat([model(window, use_cache=False).logits[0, :-1] for window in windows]).double().log_softmax(-1)
        for model in (original, converted)
    )
    assert (len(windows), result["tokens"], result["converted_layers"]) == (3, len(TEXT.encode()), 7)
    assert result["kl_divergence"] == pytest.approx(F.kl_div(q, p, reduction="batchmean", log_target=True).item())
    assert result["top1_agreement"] == pytest.approx((p.argmax(-1) == q.argmax(-1)).double().mean().item())
    for side, model, predictions in [("original", original, p), ("converted", converted, q)]:
        assert result[side]["perplexity"] == pytest.approx(F.nll_loss(predictions, tokens).exp().item())
        assert result[side]["bytes"] == sum(tensor.nbytes for tensor in [*model.parameters(), *model.buffers()])
        assert result[side]["prefill_tokens_per_second"] > 0 and result[side]["decode_tokens_per_second"] > 0
        greedy = model.generate(windows[0][:, :16], max_new_tokens=32, eos_token_id=None)
        assert result[side]["sample"] == tokenizer.decode(greedy[0, 16:])


def test_a_large_vocabulary_is_scored_in_steps_and_masked_tokens_add_nothing():
    original, converted = torch.full((2, 5, 2**21), -torch.inf)
    original[:, :2], converted[:, :2] = torch.tensor([[0.75, 0.25], [0.25, 0.75]]).log()
    totals = language_model.Totals()
    totals.add(original, converted, torch.zeros(5, dtype=torch.int64))
    assert (totals.predictions, totals.agreements) == (5, 0)
    assert totals.divergence == pytest.approx(5 * 0.5 * torch.tensor(3.0).log().item())


def test_the_table_keeps_names_and_text_plain(fewbits, folder, text, monkeypatch):
    monkeypatch.chdir(folder.parent)
    text.write_text("[red]\x1b[2J:cat: is where this text begins")
    status, out, _ = fewbits("compare", folder.name, "--text", text)
    assert not status and "\x1b" not in out
    assert "[red] tiny é" in out and r"[red]\x1b[2J:cat:" in out
    assert all(row in out for row in ("size", "KL divergence", "top-1", "perplexity", "tokens/s", "sample"))


def test_a_bom_and_crlf_change_nothing(report, folder, text):
    clean = report("compare", folder, "--text", text)
    text.write_text(TEXT + "\n", encoding="utf-8-sig", newline="\r\n")
    saved = report("compare", folder, "--text", text)
    assert (saved["tokens"], saved["kl_divergence"]) == (clean["tokens"], clean["kl_divergence"])


def test_only_the_start_of_a_long_text_is_read(report, folder, text):
    text.write_bytes(b"word " * 100_000 + b"\xff")
    assert report("compare", folder, "--text", text, "--tokens", 100)["tokens"] == 100


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compare", "--recipe", "fp9"], "recipe is 'fp9'; it must be one of fp8, "),
        (["compare", "--dtype", "float64"], "dtype is 'float64'"),
        (["compare", "--device", "gpu"], "device is 'gpu'"),
        (["info", "--device", "cuda:99"], "device is 'cuda:99'"),
        (["compare", "--text", "a.txt"], "need a MODEL"),
        (["compare", "./no\x1b[2Jwhere"], r"there is no folder ./no\x1b[2Jwhere"),
        (["compare", "not a name"], "cannot load not a name"),
        (["compare", __file__], "is a file"),
        (["compare", Path(__file__).parent], "has no config.json"),
    ],
)
def test_a_wrong_argument_gets_one_line(refusal, arguments, message):
    assert message in refusal(*arguments)


def test_a_model_that_cannot_be_found_gets_one_line_and_no_traceback():
    command = [sys.executable, "-m", "fewbits", "compare", "nobody/no-such-model", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("Error: cannot load nobody/no-such-model") and result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"Hello", "too short"),
        (bytes(range(256)), "not UTF-8"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        (b"z\0e\0r\0o\0" * 9, "not UTF-8"),
    ],
)
def test_a_wrong_text_gets_one_line(refusal, folder, tmp_path, content, message):
    path = tmp_path / "wrong.txt"
    if content is not None:
        path.write_bytes(content)
    line = refusal("compare", folder, "--text", path)
    assert message in line and str(path) in line


def with_config(**changes):
    def edit(path):
        config = path / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))

    return edit


def with_nan(key):
    def edit(path):
        state = safetensors.torch.load((path / "model.safetensors").read_bytes())
        state[key] = state[key] * torch.nan
        safetensors.torch.save_file(state, path / "model.safetensors")

    return edit


def with_small_vocabulary(path):
    transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(path, vocab_size=9)).save_pretrained(path)


def with_own_code(path):
    (path / "own.py").write_text("raise SystemExit('the code ran')")
    with_config(model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})(path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (with_config(quantization_config={"quant_method": "fp8"}), "already quantized"),
        (with_config(num_hidden_layers=2), "model.layers.1.input_layernorm.weight is missing"),
        (with_config(intermediate_size=96), "down_proj.weight is missing or has another shape"),
        (transformers.ViTConfig().save_pretrained, "must be a causal language model or a text encoder"),
        (transformers.T5Config().save_pretrained, "must be a causal language model"),
        (with_own_code, "custom code"),
        (with_small_vocabulary, "tokens that its model does not have"),
        (with_nan("model.layers.0.mlp.up_proj.weight"), "'model.layers.0.mlp.up_proj' holds NaN"),
        (with_nan("model.norm.weight"), "original model's predictions are NaN"),
        (lambda path: (path / "config.json").write_text("{"), "cannot load"),
        (lambda path: os.truncate(path / "model.safetensors", 9999), "cannot load the weights"),
        (lambda path: (path / "model.safetensors").unlink(), "cannot load the weights"),
        (lambda path: [file.unlink() for file in path.glob("tokenizer*")], "cannot load the tokenizer"),
    ],
)
def test_a_wrong_model_gets_one_line(refusal, folder, text, tmp_path, spoil, message):
    path = shutil.copytree(folder, tmp_path / "model")
    spoil(path)
    assert message in refusal("compare", path, "--text", text)


def test_a_missing_extra_says_what_to_install(refusal, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install 'fewbits[models]'" in refusal("compare", folder)
