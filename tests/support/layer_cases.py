"""Models and comparisons for the tests of layers."""

import pytest
import torch.nn.functional as F
from gemm_check import assert_product
from torch import nn

import fewbits as fb
from fewbits import _reference
from fewbits._formats import as_format
from fewbits._ops.cast.search import is_searched, quantize_searching

RECIPES = {
    "fp8": ("fp8_128x128", "fp8_1x128"),
    "fp8_row": ("fp8_row", "fp8_row"),
    "fp8_tensor": ("fp8_tensor", "fp8_tensor"),
    "mxfp8": ("mxfp8", "mxfp8"),
    "mxfp4": ("mxfp4", "mxfp4"),
    "nvfp4": ("nvfp4", "nvfp4"),
    "int8": ("int8_row", "int8_row"),
    "int4_fp8": ("int4_1x128", "fp8_row"),
    "mxfp4_fp8": ("mxfp4", "fp8_row"),
    "int4_int8": ("int4[1,32]:scale=f16", "int8[1,32]"),
    "fp8_weights": ("fp8_128x128", None),
    "int8_weights": ("int8_row", None),
    "int4_weights": ("int4_1x128", None),
    "mxfp4_weights": ("mxfp4", None),
    "nvfp4_weights": ("nvfp4", None),
}

pytestmark = pytest.mark.filterwarnings("error:some layers stay", "error:the pattern")

AFFINE = fb.Recipe(fb.Format("uint4", (1, 32), zero_point=True), fb.Format("uint8", (1, -1), zero_point=True))


def mlp(device="cpu", inner=144):
    return nn.Sequential(nn.Linear(160, inner), nn.ReLU(), nn.Linear(inner, 48, bias=False)).to(device)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w3, self.w2 = nn.Linear(160, 192), nn.Linear(160, 192), nn.Linear(192, 48)

    def forward(self, x):
        return self.w2(F.gelu(self.w1(x)) * self.w3(x))


def converted_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, fb.nn.Linear)]


def searched(weight, format, **given):
    """The reference's codes under the scales that a layer chooses, which tests/ops/test_search.py checks."""
    if is_searched(format := as_format(format), weight.shape[-1]):
        q = quantize_searching(weight, fb.Calibrated(format, **given))
        given |= {"scale": q.scale, "zero_point": q.zero_point, "global_scale": q.global_scale}
    return _reference.quantize(weight, format, **given)


def assert_layer(layer, x, result):
    operand = x if layer.activation is None else _reference.quantize(x, layer.activation)
    assert_product(result.detach(), operand, layer.weight.qtensor, None if layer.bias is None else layer.bias.detach())


def assert_tracks(result, expected):
    """e4m3 rounding is 2.6% rms for each operand, so 4% for a product, and a few layers stay under 15%.

    A transposed, stale or unscaled weight is off by 100% or more.
    """
    assert 0 < (result - expected).norm() < 0.15 * expected.norm()
