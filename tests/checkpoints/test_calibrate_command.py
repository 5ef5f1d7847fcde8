"""`--calibrate` and `--calibration-text`."""

# ruff: noqa: F811

import pytest
import torch
import transformers
from architectures import tiny
from served import assert_served
from written_cases import assert_same_layers, assert_same_weights, described, our_weights, their_weights, with_tokenizer

import fewbits as fb
from fewbits._checkpoints.journal import Journal
from fewbits.nn._calibration import batches
from tests.cli.test_cli import TEXT, fewbits, refusal, report  # noqa: F401

pytestmark = pytest.mark.usefixtures("reference")
INT4 = ("--recipe", "int4_weights", "--device", "cpu")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return with_tokenizer(tmp_path_factory.mktemp("models") / "source", 32)


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT * 3, "utf-8-sig")
    return path


def test_the_command_gives_the_bits_of_convert_and_scores_held_out_text(source, text, report, tmp_path):
    found = report("quantize", source, out := tmp_path / "out", *INT4, "--calibration-text", text)["calibration"]
    tokens = transformers.AutoTokenizer.from_pretrained(source).encode(TEXT * 3, add_special_tokens=False)
    windows = torch.tensor([[0, *tokens[start : start + 31]] for start in range(0, len(tokens) - 30, 31)])
    assert (found["tokens"], found["held_out_tokens"]) == (windows[:-1].numel(), 32)
    original, model = (transformers.AutoModelForCausalLM.from_pretrained(source) for _ in range(2))
    fb.convert(model, fb.Recipe("int4[1,32]"), calibration=windows[:-1].split(1))
    assert_same_layers(model, loaded := fb.load(out, device="cpu"))
    assert_same_weights(their_weights(out), our_weights(loaded))
    with torch.no_grad():
        p, q = (each(windows[-1:]).logits[0, :-1].double().log_softmax(-1) for each in (original, model))
    assert found["calibrated"]["kl_divergence"] == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()))
    assert found["calibrated"]["kl_divergence"] < 0.6 * found["nearest"]["kl_divergence"]
    assert [each.name for each in sorted(tmp_path.iterdir())] == ["out", "text.txt"]


@pytest.mark.parametrize(
    ("name", "options"),
    [("smollm2", ("nvfp4", "--head", "int8_row")), ("mixtral", ("fp8_tensor",)), ("llama", ("nvfp4",))],
)
def test_static_checkpoints_are_complete(name, options, fewbits, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "WINDOW", 16)
    tiny(name, torch.bfloat16).save_pretrained(tmp_path / "source")
    options = ("--recipe", *options, "--calibrate", "--calibration-tokens", 64, "--device", "cpu")
    status, printed, _ = fewbits("quantize", tmp_path / "source", out := tmp_path / "out", *options)
    assert not status and "64 tokens of sampled text" in printed and "rounded to nearest" in printed
    inputs = [each["input_activations"] for each in described(out)["config_groups"].values()]
    assert [each["dynamic"] for each in inputs if each] in (["local"], [False])
    loaded = fb.load(out, device="cpu")
    assert isinstance(loaded.model.layers[0].self_attn.o_proj.activation, fb.Calibrated)
    if "--head" not in options:
        assert_served(out)
    if name == "llama":
        assert_same_weights(their_weights(out), our_weights(loaded))


def test_a_killed_run_resumes_to_the_same_bits_unless_its_options_differ(source, fewbits, report, tmp_path):
    options, write = (*INT4, "--calibrate", "--calibration-tokens", 64), Journal.__setitem__

    def killed(folder):
        def dying(journal, name, layer):
            if len(journal) == 5:  # between the gate and up
                raise KeyboardInterrupt
            write(journal, name, layer)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Journal, "__setitem__", dying)
            assert fewbits("quantize", source, folder, *options)[0] and not folder.exists()
        return folder

    runs = [(tmp_path / "whole", 0), (killed(tmp_path / "resumed"), 0), (killed(tmp_path / "other"), 1)]
    found = [report("quantize", source, folder, *options, "--seed", seed)["calibration"] for folder, seed in runs]
    assert [each["resumed_layers"] for each in found] == [0, 5, 0]
    whole, resumed, other = ((folder / "model.safetensors").read_bytes() for folder, _ in runs)
    assert whole == resumed != other and len(list(tmp_path.iterdir())) == 3


def test_compare_calibrates(source, text, report):
    plain, calibrated = (
        report("compare", source, *INT4, "--text", text, *each) for each in ((), ("--calibration-text", text))
    )
    assert calibrated["calibrated"] and calibrated["kl_divergence"] < 0.6 * plain["kl_divergence"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "is empty"),
        (b"x", "at least 64 tokens"),
        (b"x" * 40, "at least 64 tokens, and it holds 42"),
        (TEXT.encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_text_is_refused_before_any_work(content, message, source, refusal, tmp_path):
    (path := tmp_path / "text.txt").write_bytes(content)
    assert message in refusal("quantize", source, tmp_path / "out", *INT4, "--calibration-text", path)
    assert list(tmp_path.iterdir()) == [path]


def test_what_cannot_sample_is_refused(refusal, tmp_path):
    tiny("bert").save_pretrained(tmp_path / "source")
    assert "no causal language model" in refusal("quantize", tmp_path / "source", tmp_path / "out", "--calibrate")
    assert "need --calibrate" in refusal("quantize", tmp_path / "source", tmp_path / "out", "--seed", 1)
    assert [each.name for each in tmp_path.iterdir()] == ["source"]
