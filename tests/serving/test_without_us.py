"""What we write loads in vLLM without the plugin, and then holds the weights of `fb.load`.

Its schemes, parameters and loaders are those of a Hopper. Its kernels need one, so they are not chosen or run.
"""

from unittest import mock

import pytest
import torch
from engines import RoutedExperts, layers_of, loaded, matrices_for, without_plugin, written
from published_cases import E2M1
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a8_fp8 as w4a8_experts,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as wna16,
)
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.model_loader import base_loader
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from written_cases import our_weights

import fewbits as fb
from fewbits._cli.commands import app
from fewbits.nn._recipes import NAMED

WIDE = {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 1}  # as its W4A8 experts need
MODELS = {"llama": {"num_hidden_layers": 1}, "qwen3_moe": WIDE, "deepseek_v3": WIDE, "qwen3_5_text": {}}
# vLLM has no experts in these, and raises.
NO_EXPERTS = {"fp8_weights": "no attribute 'num_bits'", "int4_int8": "Unsupported FusedMoe scheme"}


@pytest.fixture
def alone(monkeypatch):
    monkeypatch.setattr(type(current_platform), "get_device_capability", lambda *_, **__: DeviceCapability(9, 0))
    kernel = mock.Mock(__name__="Any", is_supported=lambda _: (True, None), can_implement=lambda _: (True, None))
    monkeypatch.setitem(kernels._POSSIBLE_KERNELS, current_platform._enum, [kernel])
    monkeypatch.setattr(w4a8_experts, "select_w4a8_moe_backend", lambda *_, **__: (mock.Mock(), kernel))
    monkeypatch.setattr(wna16, "select_wna16_moe_backend", lambda **_: (wna16.WNA16MoEBackend.MARLIN, kernel))
    monkeypatch.setattr(wna16, "check_moe_marlin_supports_config", lambda *_, **__: True)
    unpacked = mock.patch.object(base_loader, "process_weights_after_loading")  # which repacks for a kernel
    with without_plugin(), skip_checkpoint_backend_selection(), unpacked:
        yield


def decoded(layer, stem, shape):
    """A layer's parameters as values. Of several scales for one matrix vLLM takes the largest."""

    def part(*names):
        found = next((getattr(layer, stem + name) for name in names if hasattr(layer, stem + name)), None)
        is_transposed = getattr(found, "is_transposed", False) and found.ndim == 3
        return found.data.mT if is_transposed else getattr(found, "data", None)

    codes, scale = part("weight_packed", "weight"), part("weight_scale", "weight_scale_inv")
    if scale is None:
        return codes.float()
    if codes.dtype in (torch.int32, torch.uint8) and codes.shape[-1] < shape[-1]:
        bits = 8 * codes.itemsize * codes.shape[-1] // shape[-1]
        fields = (codes[..., None].int() >> torch.arange(0, 8 * codes.itemsize, bits) & 2**bits - 1).flatten(-2)
        codes = fields - 2 ** (bits - 1) if codes.dtype == torch.int32 else E2M1[fields]
    scale = (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale.float()
    assert (scale > 0).all()  # some of its kernels read a scale as unsigned
    if scale.ndim < len(shape):
        scale = scale.reshape(*shape[:-2], -1).amax(-1)[..., None, None]
    for axis in (-2, -1):
        is_ragged = shape[axis] % scale.shape[axis] or ((axis, scale.shape[axis]) == (-2, 2) and shape[axis] < 256)
        block = 128 if is_ragged else shape[axis] // scale.shape[axis]
        scale = scale.repeat_interleave(block, axis).narrow(axis, 0, shape[axis])
    if (outer := part("weight_global_scale")) is not None:
        scale = scale / outer.reshape(*shape[:-2], -1).amax(-1)[..., None, None]
    return codes.float() * scale


def by_command(folder, name, recipe, dtype, **changes):
    source = written(folder / "source", name, None, dtype, **changes)
    app(["quantize", str(source), str(folder / "result"), "--recipe", recipe, "--no-portable"], standalone_mode=False)
    return folder / "result"


@pytest.mark.parametrize("write", [written, by_command])
@pytest.mark.parametrize("recipe", NAMED)
@pytest.mark.parametrize("name", MODELS)
def test_it_holds_the_same_weights(tmp_path, reference, alone, name, recipe, write):
    folder = write(tmp_path, name, recipe, torch.bfloat16, **MODELS[name])
    if recipe in NO_EXPERTS and "moe_intermediate_size" in MODELS[name]:
        with pytest.raises((AttributeError, RuntimeError), match=NO_EXPERTS[recipe]):
            loaded(folder)
        return
    weights, layers = our_weights(fb.load(folder)), layers_of(loaded(folder))
    layers = [each for each in layers if each.quant_config is not None]
    assert sum("Unquantized" not in type(each.quant_method).__name__ for each in layers) >= 3
    for layer in layers:
        stems = ("w13_", "w2_") if isinstance(layer, RoutedExperts) else ("",)
        for stem, wanted in zip(stems, matrices_for(layer, weights), strict=True):
            # It keeps some scales in the model's dtype, which rounds them by at most 2^-8.
            torch.testing.assert_close(decoded(layer, stem, wanted.shape), wanted.float(), rtol=2**-8, atol=0)
