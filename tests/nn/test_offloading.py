"""accelerate's device maps and offloading move quantized weights, and change no bit of a result."""

import copy

import accelerate
import pytest
import torch
from accelerate.hooks import remove_hook_from_submodules
from written_cases import TOKENS, small_model

import fewbits as fb

LAYER = "model.layers.0"


def offloaded(model, how, device, folder):
    if how == "cpu_offload":
        return accelerate.cpu_offload(model, device)
    if how == "disk_offload":
        return accelerate.disk_offload(model, folder, device)
    main = "cpu" if device.type == "cpu" else device.index
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], main)
    return accelerate.dispatch_model(model, places | {LAYER: how}, offload_dir=folder, force_hooks=True)


def weights(model):
    return [each for each in model.parameters() if isinstance(each, fb.nn.Weight)]


@pytest.mark.parametrize("order", ["convert first", "offload first"])
@pytest.mark.parametrize("how", ["cpu_offload", "disk_offload", "disk", "cpu"])
@pytest.mark.parametrize(("kind", "recipe"), [("llama", "fp8"), ("gpt_oss", "nvfp4"), ("mixtral", "mxfp4")])
@torch.no_grad()
def test_offloaded_weights_are_fetched_for_each_call(real_device, kind, recipe, how, order, tmp_path):
    # accelerate knows a tied weight by an address that it has freed, and may take another tensor for it.
    model, tokens = small_model(kind, tie_word_embeddings=False), TOKENS.to(real_device)
    model.set_experts_implementation("eager")
    whole = fb.convert(copy.deepcopy(model), recipe).to(real_device)
    if order == "convert first":
        offloaded(fb.convert(model, recipe), how, real_device, tmp_path)
    else:
        fb.convert(offloaded(model, how, real_device, tmp_path), recipe)
    for _ in range(2):
        assert torch.equal(model(tokens).logits, whole(tokens).logits)
        assert [each.is_meta for each in weights(model)] == [how != real_device.type] * len(weights(whole))
    if order == "convert first":
        remove_hook_from_submodules(model)
        assert torch.equal(model.to(real_device)(tokens).logits, whole(tokens).logits)
    else:
        assert torch.equal(fb.revert(model)(tokens).logits, fb.revert(whole)(tokens).logits)


@torch.no_grad()
def test_calibrated_scales_stay_with_an_offloaded_layer(tmp_path):
    to, x = fb.Calibrated("fp8_tensor", scale=0.004), torch.randn(3, 32)
    layer = fb.nn.Linear(fb.quantize(torch.randn(8, 32), "fp8_tensor"), activation=to)
    expected = layer(x)
    assert torch.equal(accelerate.disk_offload(layer, tmp_path, offload_buffers=True)(x), expected)
