"""What the tests of `generate` share."""

import pytest
import torch
from generation_check import language_model

import fewbits as fb
from fewbits.integrations._generation import decoder

GREEDY = {"max_new_tokens": 10, "do_sample": False}


def converted(name="qwen3", device="cpu", **changes):
    return fb.convert(language_model(name, device=device, **changes), "int8_weights")


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setitem(decoder.LEAST_PROMPT, "cpu", 0)


@pytest.fixture
def model(real_device):
    return converted(device=real_device)


def both(model, inputs, **options):
    """The results of the two paths, from one seed."""
    results = []
    for is_eager in (False, True):
        torch.manual_seed(1)
        results.append(model.generate(**inputs, **GREEDY | options, disable_compile=is_eager))
    return results


def with_activation(forward, **attributes):
    model = converted()
    model.model.layers[0].mlp.act_fn = type("Activation", (torch.nn.Module,), {"forward": forward} | attributes)()
    return model
