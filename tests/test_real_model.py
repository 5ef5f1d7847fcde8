"""SmolLM2-135M-Instruct, whose hidden size of 576 ends inside a block and whose activations have outliers.

For a machine with no network, `python tests/test_real_model.py FILE` saves the layers that are tested, and
FEWBITS_TEST_LAYERS=FILE uses them.
"""

import json
import os
import subprocess
import sys
from functools import partial
from importlib import resources

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from conftest import IS_HOPPER
from gemm_check import assert_product

import fewbits as fb
from fewbits import _reference

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROJECTIONS = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
LAYERS = [f"model.layers.{block}.{projection}" for block in (2, 28) for projection in PROJECTIONS]
SAVED_LAYERS = os.environ.get("FEWBITS_TEST_LAYERS")


def model_and_tokens(name=MODEL):
    prose = (resources.files("fewbits._cli") / "prose.txt").read_text(encoding="utf-8").strip()
    tokens = transformers.AutoTokenizer.from_pretrained(name)(prose, return_tensors="pt").input_ids
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), tokens


@torch.no_grad()
def capture_layers():
    model, tokens = model_and_tokens()
    captured = {}
    for name in LAYERS:
        layer = model.get_submodule(name)
        captured[f"{name}.weight"] = layer.weight.bfloat16()
        layer.register_forward_pre_hook(lambda _, x, name=name: captured.update({f"{name}.input": x[0][0].bfloat16()}))
    model(tokens[:, :300])
    return captured


@pytest.fixture(scope="module", params=["saved"] if SAVED_LAYERS else [pytest.param("hub", marks=pytest.mark.hub)])
def layers():
    return safetensors.torch.load_file(SAVED_LAYERS) if SAVED_LAYERS else capture_layers()


@torch.no_grad()
@pytest.mark.parametrize("recipe", ["fp8", "fp8_row", "fp8_tensor", "fp8_weights"])
def test_real_layers_match_the_reference_on_their_real_inputs(layers, real_device, recipe):
    for name in LAYERS:
        weight, inputs = (layers[f"{name}.{part}"].to(real_device) for part in ("weight", "input"))
        layer = torch.nn.Linear(*weight.mT.shape, bias=False, device="meta")
        layer.weight = torch.nn.Parameter(weight)
        fb.convert(layer, recipe)
        w = _reference.quantize(weight, layer.weight.format)
        for x in (inputs[:1], inputs[:16], inputs[:100], inputs):
            operand = x if layer.activation is None else _reference.quantize(x, layer.activation)
            assert_product(layer(x), operand, w)
            if recipe == "fp8" and real_device.type == "cuda" and IS_HOPPER:
                assert fb.explain(fb.gemm, fb.quantize(x, layer.activation), layer.weight).backend == "hopper"


def rounded_to_fp8(matrix, block_rows):
    """The `fp8` recipe's rounding, written without fewbits."""
    rows, columns = matrix.shape
    padded = F.pad(matrix, (0, -columns % 128, 0, -rows % block_rows))
    blocks = padded.view(-1, block_rows, padded.shape[1] // 128, 128)
    scale = (blocks.abs().amax((1, 3), keepdim=True) / 448).clamp(min=2.0**-126)
    values = (blocks / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
    return values.view_as(padded)[:rows, :columns]


def simulated_experts(experts, x, index, weights):
    total, x = torch.zeros_like(x), rounded_to_fp8(x, 1)
    for expert in index.unique():
        token, choice = torch.where(index == expert)
        gate, up = (x[token] @ rounded_to_fp8(half, 128).T for half in experts.gate_up_proj[expert].chunk(2))
        rows = rounded_to_fp8(F.silu(gate) * up, 1) @ rounded_to_fp8(experts.down_proj[expert], 128).T
        total[token] += rows * weights[token, choice, None]
    return total


def compared_and_simulated(name):
    """The command's report, once its figures are found to be those of a simulation."""
    command = [sys.executable, "-m", "fewbits", "compare", name, "--device", "cpu", "--json"]
    report = json.loads(subprocess.check_output(command))

    model, tokens = model_and_tokens(name)

    def predictions():
        return torch.cat([model(window).logits[0, :-1] for window in tokens.split(1024, 1)]).log_softmax(-1)

    p = predictions()
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(rounded_to_fp8(layer.weight, 128))
            layer.register_forward_pre_hook(lambda _, x: rounded_to_fp8(x[0][0], 1)[None])
        elif hasattr(layer, "gate_up_proj"):
            layer.forward = partial(simulated_experts, layer)
    q = predictions()
    simulated = F.kl_div(q, p, reduction="batchmean", log_target=True).item()
    print(f"KL divergence: {report['kl_divergence']:.4f} measured, {simulated:.4f} simulated\n{report}")

    targets = torch.cat([window[0, 1:] for window in tokens.split(1024, 1)])
    assert (report["backend"], report["tokens"]) == ("cpu", len(p))
    assert report["kl_divergence"] == pytest.approx(simulated, rel=0.2)
    assert report["original"]["perplexity"] == pytest.approx(F.nll_loss(p, targets).exp().item(), rel=1e-3)
    return report


@pytest.mark.hub
@pytest.mark.skipif(not os.environ.get("FEWBITS_TEST_MIXTURE"), reason="takes minutes; set FEWBITS_TEST_MIXTURE=1")
@torch.no_grad()
def test_a_mixture_of_experts_agrees_with_a_simulation_in_plain_torch():
    report = compared_and_simulated(MIXTURE)
    assert (report["converted_layers"], report["expert_layers"], report["warnings"]) == (120, 24, [])


@pytest.mark.hub
@torch.no_grad()
def test_compare_agrees_with_a_simulation_in_plain_torch():
    report = compared_and_simulated(MODEL)
    assert report["converted_layers"] == 210

    # The sample is coherent if the untouched model finds it likelier than the prose, and it is no loop.
    model, _ = model_and_tokens()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompt, sample = tokenizer.encode(report["prompt"]), tokenizer.encode(report["converted"]["sample"])
    loss = model(torch.tensor([prompt + sample]), labels=torch.tensor([[-100] * len(prompt) + sample])).loss
    assert loss.exp() < report["original"]["perplexity"]
    assert len(set(sample)) > len(sample) / 3


if __name__ == "__main__":
    safetensors.torch.save_file(capture_layers(), sys.argv[1])
