"""SmolLM2-135M-Instruct, whose hidden size of 576 ends inside a block and whose activations have outliers.

For a machine with no network, `python tests/integrations/test_real_model.py FILE` saves the layers that are tested, and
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
from generation_check import check_rounding, explained
from layer_cases import RECIPES, searched
from simulation import ROUNDED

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
@pytest.mark.parametrize("recipe", RECIPES)
def test_real_layers_match_the_reference_on_their_real_inputs(layers, real_device, recipe):
    for name in LAYERS if recipe == "fp8" else LAYERS[-2:]:
        weight, inputs = (layers[f"{name}.{part}"].to(real_device) for part in ("weight", "input"))
        layer = torch.nn.Linear(*weight.mT.shape, bias=False, device="meta")
        layer.weight = torch.nn.Parameter(weight)
        fb.convert(layer, recipe)
        w = searched(weight, layer.weight.format)
        if w.global_scale is not None:  # which `convert` rounds up to a power of two
            w = searched(weight, w.format, global_scale=w.global_scale.log2().ceil().exp2())
        for x in (inputs[:1], inputs[:16], inputs[:100], inputs) if recipe == "fp8" else (inputs[:1], inputs):
            operand = x if layer.activation is None else _reference.quantize(x, layer.activation)
            assert_product(layer(x), operand, w)
            if recipe == "fp8" and real_device.type == "cuda" and IS_HOPPER:
                assert fb.explain(fb.gemm, fb.quantize(x, layer.activation), layer.weight).backend == "hopper"


@pytest.mark.hub
@torch.no_grad()
def test_generate_matches_the_eager_path_within_rounding(real_device):
    tokens = model_and_tokens()[1][:, :80].view(2, -1).to(real_device)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, num_hidden_layers=4)
    model.generation_config.eos_token_id = None
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    check_rounding(fb.convert(model.to(real_device), "fp8"), inputs, 12)
    assert explained(model, inputs).kernel == "step"


def simulated_experts(experts, weight, activation, x, index, weights):
    total, x = torch.zeros_like(x), activation(x)
    for expert in index.unique():
        token, choice = torch.where(index == expert)
        gate, up = (x[token] @ weight(half).T for half in experts.gate_up_proj[expert].chunk(2))
        rows = activation(F.silu(gate) * up) @ weight(experts.down_proj[expert]).T
        total[token] += rows * weights[token, choice, None]
    return total


def simulate(model, recipe):
    weight, activation = (ROUNDED[format] for format in RECIPES[recipe])
    if "4" in recipe:  # the scales of these weights are searched, and the command takes groups that divide 576
        format = RECIPES[recipe][0].replace("int4_1x128", "int4[1,64]")
        weight = lambda matrix: fb.dequantize(searched(matrix, format))  # noqa: E731
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(weight(layer.weight))
            layer.register_forward_pre_hook(lambda _, x: activation(x[0][0])[None])
        elif hasattr(layer, "gate_up_proj"):
            layer.forward = partial(simulated_experts, layer, weight, activation)
    return model


def predictions(model, tokens):
    return torch.cat([model(window).logits[0, :-1] for window in tokens.split(1024, 1)]).log_softmax(-1)


def compared_and_simulated(name, recipe="fp8"):
    """The command's report, once its figures are found to be those of a simulation."""
    command = [sys.executable, "-m", "fewbits", "compare", name, "--recipe", recipe, "--device", "cpu", "--json"]
    report = json.loads(subprocess.check_output(command))

    model, tokens = model_and_tokens(name)
    p = predictions(model, tokens)
    q = predictions(simulate(model, recipe), tokens)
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
@pytest.mark.skipif(not os.environ.get("FEWBITS_TEST_RECIPES"), reason="takes minutes; set FEWBITS_TEST_RECIPES=1")
@pytest.mark.parametrize("recipe", [recipe for recipe in RECIPES if recipe != "fp8"])
@torch.no_grad()
def test_every_other_recipe_agrees_with_a_simulation_in_plain_torch(recipe):
    assert compared_and_simulated(MODEL, recipe)["converted_layers"] == 210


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
