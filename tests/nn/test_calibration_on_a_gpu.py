"""Calibration with a GPU's own kernels."""

import pytest
import torch
from architectures import inputs_of, run, tiny
from written_cases import assert_same_layers

import fewbits as fb
from fewbits.nn._calibration import batches

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:calibration")]


@pytest.mark.parametrize(("name", "recipe"), [("llama", "nvfp4_weights"), ("qwen3_moe", "int4_weights")])
def test_a_model_on_the_cpu_is_calibrated_there_alike_each_time(name, recipe):
    options = {"calibration": [inputs_of(name, torch.bfloat16)] * 2, "device": "cuda"}
    first, second = (fb.convert(tiny(name, torch.bfloat16), recipe, **options) for _ in range(2))
    assert_same_layers(first, second)
    assert {each.device.type for each in first.state_dict().values()} == {"cpu"}
    with fb.options(backend="reference"):
        plain = fb.convert(tiny(name, torch.bfloat16), recipe)
        errors = [(run(name, each) - run(name, tiny(name, torch.bfloat16))).norm() for each in (first, plain)]
    assert errors[0] < 0.8 * errors[1]


def test_a_model_there_samples_the_same_text_each_time(monkeypatch):
    monkeypatch.setitem(batches.TOKENS, "cuda", 128)
    monkeypatch.setattr(batches, "WINDOW", 16)
    models = [fb.convert(tiny("llama", torch.bfloat16).cuda(), "int4_weights", calibration="sampled") for _ in range(2)]
    assert_same_layers(*models)
