"""Models and comparisons for the tests of layers."""

import pytest
import torch
from gemm_check import assert_product
from torch import nn

import fewbits as fb
from fewbits import _reference

RECIPES = {
    "fp8": ("fp8_128x128", "fp8_1x128"),
    "fp8_row": ("fp8_row", "fp8_row"),
    "fp8_tensor": ("fp8_tensor", "fp8_tensor"),
    "fp8_weights": ("fp8_128x128", None),
}

pytestmark = pytest.mark.filterwarnings("error:some layers stay", "error:the pattern")


def mlp(device="cpu"):
    return nn.Sequential(nn.Linear(160, 144), nn.ReLU(), nn.Linear(144, 48, bias=False)).to(device)


def converted_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, fb.nn.Linear)]


def assert_same_bits(a, b):
    assert (a.format, a.data.dtype, a.scale.dtype) == (b.format, b.data.dtype, b.scale.dtype)
    assert torch.equal(a.data.view(torch.uint8).cpu(), b.data.view(torch.uint8).cpu())
    assert torch.equal(a.scale.cpu(), b.scale.cpu())


def assert_layer(layer, x, result):
    operand = x if layer.activation is None else _reference.quantize(x, layer.activation)
    assert_product(result.detach(), operand, layer.weight, None if layer.bias is None else layer.bias.detach())


def assert_tracks(result, expected):
    """e4m3 rounding is 2.6% rms for each operand, so 4% for a product, and a few layers stay under 15%.

    A transposed, stale or unscaled weight is off by 100% or more.
    """
    assert 0 < (result - expected).norm() < 0.15 * expected.norm()
