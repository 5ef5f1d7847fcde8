"""With `batch_invariant=True` a row has the same bits alone as among others."""

import numpy
import pytest
import tensors
import torch
from product_cases import BF16, FAMILIES, FP8, Rows
from tensors import assert_same_bits, varied

import fewbits as fb

F32 = torch.float32
KINDS = {"bf16": BF16} | {name: FAMILIES[name] for name in ("fp8", "nvfp4", "int4 weights")}
kinds = pytest.mark.parametrize("kinds", KINDS.values(), ids=KINDS)


@pytest.fixture(autouse=True)
def invariant(monkeypatch):
    """The interpreter multiplies through BLAS, where a row's order of summation depends on its place in the tile."""
    matmul = numpy.matmul
    monkeypatch.setattr(numpy, "matmul", lambda a, b, dtype=None: matmul(a, b, dtype=numpy.float64).astype(dtype))
    with fb.options(batch_invariant=True):
        yield


def operand(*shape, kind, device):
    with fb.options(batch_invariant=False):  # the scales of a weight may span its rows
        return tensors.operand(*shape, kind=kind, device=device)


def depth(device):
    """On a GPU, long enough to be split. The interpreter would take too long."""
    return 4096 if device.type == "cuda" else 256


def assert_rows_stand_alone(function, *batches, parts=(slice(256, 257), slice(100, 117))):
    whole = function(*batches)
    for part in parts:
        assert_same_bits(function(*(each[part] for each in batches)), whole[part])


@kinds
def test_gemm(device, kinds):
    x, w = (operand(rows, depth(device), kind=kind, device=device) for rows, kind in zip((257, 48), kinds, strict=True))
    assert_rows_stand_alone(lambda x: fb.gemm(x, w, to=F32), x)


@kinds
def test_grouped_gemm_equals_the_dense_gemm_whatever_the_groups(device, kinds):
    x = operand(70, depth(device), kind=kinds[0], device=device)
    w = operand(2, 48, depth(device), kind=kinds[1], device=device)
    alone = fb.gemm(x[69:], w[1], to=F32)
    for sizes, expected_rows in (([69, 1], 1), ([0, 70], 300)):
        assert_same_bits(Rows("offs", sizes).multiply(x, w, to=F32, expected_rows=expected_rows)[69:], alone)


@pytest.mark.parametrize(("format", "kind"), [FP8, (None, "mxfp4")], ids=str)
def test_moe(device, format, kind):
    tokens = 257 if device.type == "cuda" else 20
    gate_up, down = operand(2, 256, 256, kind=kind, device=device), operand(2, 256, 128, kind=kind, device=device)
    x, index = varied(tokens, 256, device=device, dtype=torch.bfloat16), torch.randint(2, (tokens, 2), device=device)

    def layer(x, index, weights):
        return fb.moe(x, gate_up, down, index, weights, input_format=format, hidden_format=format, to=F32)

    assert_rows_stand_alone(layer, x, index, torch.rand(tokens, 2, device=device), parts=[slice(7, 8)])


ELEMENTWISE = {
    "rms_norm": lambda x, weight: fb.rms_norm(x, weight, to=F32),
    "layer_norm": lambda x, weight: fb.layer_norm(x, weight, weight, to=F32),
    "glu": lambda x, weight: fb.glu(x, x, to="fp8_row"),
    "quantize": lambda x, weight: fb.quantize(x, "nvfp4", global_scale=0.01),
}


@pytest.mark.parametrize(
    ("name", "columns"), [("rms_norm", 576), ("rms_norm", 330), ("layer_norm", 330), ("glu", 330), ("quantize", 80)]
)
def test_elementwise_operations(device, name, columns):
    x, weight = varied(33, columns, device=device, dtype=torch.bfloat16), varied(columns, device=device)
    assert_rows_stand_alone(lambda x: ELEMENTWISE[name](x, weight), x, parts=[slice(32, 33), slice(5, 22)])


def test_a_norm_is_still_right(device):
    x, weight = varied(5, 330, device=device), varied(330, device=device)
    expected = torch.nn.functional.rms_norm(x.double(), (330,), weight.double(), 1e-6)
    # A tree of nine levels, a root and three products round fewer than 16 times.
    torch.testing.assert_close(fb.rms_norm(x, weight).double(), expected, rtol=16 * 2.0**-24, atol=0)


@pytest.mark.parametrize("to", ["fp8_tensor", "fp8_128x128", "nvfp4"])
def test_a_computed_scale_that_spans_rows_is_refused(device, to):
    x, index = varied(4, 128, device=device), torch.zeros(4, 1, dtype=torch.int32, device=device)
    w = operand(1, 256, 128, kind="fp8_row", device=device)
    for call in (
        lambda: fb.quantize(x, to),
        lambda: fb.glu(x, x, to=to),
        lambda: fb.rms_norm(x, x[0], to=to),
        lambda: fb.gemm(x, w[0], to=to),
        lambda: fb.grouped_gemm(x, w, index[0], to=to),
        lambda: fb.moe(x, w, w[:, :128], index, x[:, :1], input_format=to),
        lambda: fb.moe(x, w, w[:, :128], index, x[:, :1], hidden_format=to),
    ):
        with pytest.raises(ValueError, match="computes a scale from several rows"):
            call()


@pytest.mark.hopper
@pytest.mark.parametrize("kinds", [FP8, BF16], ids=["fp8", "bf16"])
def test_the_two_kernels_of_hopper_agree(kinds):
    x, w = (operand(rows, 4096, kind=kind, device="cuda") for rows, kind in zip((257, 48), kinds, strict=True))
    for rows in (x, x[256:]):
        with fb.options(backend="portable"):
            expected = fb.gemm(rows, w, to=F32)
        assert_same_bits(fb.gemm(rows, w, to=F32), expected)
