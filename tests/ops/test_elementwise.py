"""`glu` and the norms: their values against float64, and their quantized results against quantizing those values."""

import random

import pytest
import torch
import torch.nn.functional as F
from elementwise_check import assert_near, assert_normalized
from tensors import OperatorCalls, assert_same_bits, assert_same_values, operand, poisoned, relaid, varied

import fewbits as fb
from fewbits import _reference
from fewbits._formats import as_format

UINT16 = fb.Format("uint16", (1, -1), zero_point=True)
SINKS = ["fp8_1x128", "fp8_row", "fp8_128x128", "fp8_tensor", "mxfp4", "nvfp4", UINT16]
ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_glu(device, activation):
    gate, up = varied(2, 5, 2 * 200, device=device, dtype=torch.bfloat16).chunk(2, -1)
    out = fb.glu(gate, up, activation=activation, out=poisoned(2, 5, 200, device=device, dtype=torch.float32))
    size = (gate.double().abs() + (activation == "sigmoid")) * up.double().abs()
    assert_near(out, ACTIVATIONS[activation](gate.double()) * up.double(), size)


def test_clamped_swiglu(device):
    x = torch.full((2, 128), 20.0, device=device)
    assert fb.glu(x, x, limit=10).flatten().tolist() == pytest.approx([99.99546] * 256, abs=1e-4)
    assert fb.glu(x, x, limit=10, alpha=1.702, up_offset=1).flatten().tolist() == pytest.approx([110] * 256, abs=1e-4)
    assert fb.glu(-x, -x, limit=10)[0, 0].item() == pytest.approx(200 * 2.0611536e-9)  # the gate has no lower limit
    assert fb.dequantize(fb.glu(x, x, limit=10, to="fp8_1x128"))[0, 0].item() == pytest.approx(99.99546, abs=1e-4)


@pytest.mark.parametrize("shape", [(1,), (3, 1), (37, 64), (2, 3, 576), (3, 5001), (2, 65536)], ids=str)
def test_norms(device, shape):
    x, weight, bias = varied(*shape, device=device), varied(shape[-1], device=device), varied(shape[-1], device=device)
    assert_normalized(fb.rms_norm(x, weight, out=torch.full_like(x, torch.nan)), x, weight)
    assert_normalized(fb.layer_norm(x, weight, bias, eps=0.01), x, weight, bias, 0.01, centred=True)


def test_the_variance_does_not_cancel(device):
    x = 4096 + torch.tensor([[-1.0, 1.0] * 32], device=device)
    assert fb.layer_norm(x, None, eps=0).flatten().tolist() == pytest.approx([-1, 1] * 32, abs=1e-6)


@pytest.mark.parametrize(("norm", "centred"), [(fb.rms_norm, False), (fb.layer_norm, True)])
def test_a_residual_is_added_first_and_returned(device, norm, centred):
    x, weight = varied(7, 200, device=device, dtype=torch.bfloat16), varied(200, device=device, dtype=torch.float16)
    residual = relaid(varied(7, 200, device=device), "transposed")
    result, total = norm(x, weight, residual=residual, eps=1e-6)
    assert_same_bits(total, (x + residual).contiguous())
    assert result.dtype == x.dtype
    assert_normalized(result, total, weight, centred=centred)
    out = poisoned(7, 200, device=device), poisoned(7, 200, device=device, dtype=torch.float32)
    assert all(a is b for a, b in zip(norm(x, weight, residual=residual, eps=1e-6, out=out), out, strict=True))
    assert_same_bits(out[0], result)
    assert_same_bits(out[1], total)


@pytest.mark.parametrize("to", SINKS, ids=str)
def test_glu_quantizes_its_unrounded_result(device, to):
    gate, up = varied(130, 2 * 144, device=device, dtype=torch.bfloat16).chunk(2, -1)
    values = fb.glu(gate, up, to=torch.float32)
    assert_same_bits(fb.glu(gate, up, to=to), _reference.quantize(values.cpu(), as_format(to)))


@pytest.mark.parametrize("to", [*SINKS, fb.Format("int8", (1, 96))], ids=str)
def test_a_norm_quantizes_its_unrounded_result(device, to):
    # The sums of small integers are exact, so the values do not depend on how the kernel is tiled.
    x, residual = (torch.randint(-9, 10, (131, 208)).float().to(device) for _ in range(2))
    weight = varied(208, device=device)
    q, total = fb.rms_norm(x, weight, residual=residual, to=to)
    values, _ = fb.rms_norm(x, weight, residual=residual)
    assert_same_bits(q, _reference.quantize(values.cpu(), as_format(to)))
    assert_same_bits(total, x + residual)


def test_calibrated_outputs_take_one_kernel(device):
    x, scale = varied(9, 160, device=device), torch.tensor(0.01, device=device)
    values = fb.glu(x, x).cpu()
    for to, given in [
        ("fp8_tensor", {"scale": scale}),
        ("nvfp4", {"global_scale": 0.02}),
        (UINT16, {"scale": 0.001, "zero_point": 30000}),
    ]:
        on_cpu = {name: value.cpu() if isinstance(value, torch.Tensor) else value for name, value in given.items()}
        assert_same_bits(
            fb.glu(x, x, to=fb.Calibrated(to, **given)), _reference.quantize(values, as_format(to), **on_cpu)
        )
        assert fb.explain(fb.glu, x, x, to=fb.Calibrated(to, **given)).workspace == 0


@pytest.mark.parametrize("to", ["fp8_1x128", "fp8_row", "mxfp8", "mxfp4", "int8_row", "int4_1x128"])
def test_block_and_row_scales_take_one_kernel(device, to):
    x = torch.empty(512, 7168, device=device)
    for call in [(fb.glu, x, x), (fb.rms_norm, x, x[0]), (fb.layer_norm, x, x[0], x[0])]:
        assert "+" not in fb.explain(*call, to=to).kernel


def test_operands_may_be_quantized_or_fused(device):
    q, x = operand(5, 256, kind="mxfp4", device=device), varied(5, 256, device=device)
    weight = varied(256, device=device)
    assert_same_bits(fb.glu(q, fb.fuse(lambda x: x * 2, x)), fb.glu(fb.dequantize(q), x * 2, to=torch.bfloat16))
    assert_normalized(fb.rms_norm(q, fb.fuse(lambda w: 1 + w, weight), to=torch.float32), fb.dequantize(q), 1 + weight)


@pytest.mark.parametrize("seed", range(6))
def test_requantizing_equals_dequantizing_and_quantizing(device, seed):
    choose = random.Random(seed).choice
    source = ["nvfp4", "int4_1x128", "fp8_128x128", "mxfp8", UINT16, "mxfp4"][seed]
    to = [
        fb.Format("int8", (2, 3)),
        "mxfp4",
        "fp8_row",
        fb.Format("uint4", (-1, 1), zero_point=True),
        "nvfp4",
        "fp8_1x128",
    ][seed]
    q = operand(2, choose([3, 131]), choose([75, 160]), kind=source, device=device)
    assert_same_bits(fb.quantize(q, to), _reference.quantize(_reference.dequantize(q.to("cpu")), as_format(to)))


def test_zeros_and_nan_stay_in_their_rows(device):
    x = torch.ones(3, 256, device=device)
    x[0], x[1, 5] = 0, torch.nan
    values = fb.dequantize(fb.rms_norm(x, None, eps=2.0**-30, to="fp8_1x128"))
    assert (values[0] == 0).all() and values[1].isnan().all() and ((values[2] - 1).abs() < 1e-6).all()
    assert_same_values(fb.dequantize(fb.glu(x, x, to="mxfp8"))[1, :33].isnan().float(), (torch.arange(33) < 32).float())


@pytest.mark.parametrize("shape", [(0, 128), (4, 0)], ids=str)
@pytest.mark.parametrize("to", [torch.float16, "fp8_row", "nvfp4"], ids=str)
def test_empty_operands(device, shape, to):
    x = torch.empty(shape, device=device)
    expected = x.to(to) if isinstance(to, torch.dtype) else _reference.quantize(x.cpu(), as_format(to))
    assert_same_bits(fb.glu(x, x, to=to), expected)
    assert_same_bits(fb.rms_norm(x, None, residual=x, to=to)[0], expected)


def block(x, residual, weight, scale):
    q, total = fb.rms_norm(x, weight, residual=residual, to="fp8_1x128")
    static = fb.Calibrated(UINT16, scale=scale, zero_point=7)
    return q, total, fb.glu(q, total, limit=3.0, to="nvfp4"), fb.layer_norm(total, weight, weight, to=static)


def block_arguments(rows, device):
    x, residual = varied(2, rows, 512, device=device)
    return x.clone(), residual.clone(), varied(512, device=device), torch.full((rows,), 0.01, device=device)


def test_opcheck(real_device):
    with OperatorCalls() as calls:
        block(*block_arguments(5, real_device))
    assert len(calls) == 3
    for operator, arguments in calls:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_compiles_whole(real_device):
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for rows in (3, 17):
        arguments = block_arguments(rows, real_device)
        for result, expected in zip(compiled(*arguments), block(*arguments), strict=True):
            assert_same_bits(result, expected)


def test_a_gradient_raises_through_an_integer_format():
    leaf = torch.ones(2, 8, requires_grad=True)
    for to in ("int8_row", "mxfp4", fb.Calibrated(UINT16, scale=0.1, zero_point=0)):
        with pytest.raises(NotImplementedError, match="has no backward pass"):
            (fb.dequantize(fb.glu(leaf, leaf, to=to)) + leaf).sum().backward()


X = torch.ones(4, 8)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, r"up has shape \(4, 4\)", lambda: fb.glu(X, X[:, :4])),
        (TypeError, "up is None", lambda: fb.glu(X, None)),
        (TypeError, "gate is a list", lambda: fb.glu([1.0], X)),
        (ValueError, "activation is 'swish'", lambda: fb.glu(X, X, activation="swish")),
        (ValueError, "only silu has an alpha", lambda: fb.glu(X, X, activation="gelu", alpha=2)),
        (ValueError, "limit is -1", lambda: fb.glu(X, X, limit=-1)),
        (ValueError, "to is 'fp8'", lambda: fb.glu(X, X, to="fp8")),
        (TypeError, "out is a Tensor; it must be a QTensor", lambda: fb.glu(X, X, to="fp8_row", out=X.clone())),
        (ValueError, "out overlaps gate", lambda: fb.glu(X, X.clone(), out=X)),
        (ValueError, r"weight has shape \(4,\)", lambda: fb.rms_norm(X, X[:, 0])),
        (ValueError, r"residual has shape \(8,\)", lambda: fb.rms_norm(X, None, residual=X[0])),
        (ValueError, "bias is on meta", lambda: fb.layer_norm(X, None, X[0].to("meta"))),
        (ValueError, "eps is nan", lambda: fb.rms_norm(X, None, eps=float("nan"))),
        (ValueError, "at most 65536", lambda: fb.rms_norm(torch.ones(65537), None)),
        (TypeError, "it must be the pair", lambda: fb.rms_norm(X, None, residual=X, out=X.clone())),
        (ValueError, "must not be given again", lambda: fb.quantize(X, fb.Calibrated("fp8_row", scale=1), scale=2)),
    ],
)
def test_bad_arguments(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_a_tall_block_of_one_column(device):
    x = torch.rand(2049, 1, device=device)
    x[-1] = 100
    format = fb.Format("int4", None)
    assert_same_bits(fb.quantize(x, format), _reference.quantize(x.cpu(), format))
    values = fb.rms_norm(x, None, eps=1e4).cpu()
    assert_same_bits(
        fb.rms_norm(x, None, eps=1e4, to="fp8_tensor"), _reference.quantize(values, as_format("fp8_tensor"))
    )
