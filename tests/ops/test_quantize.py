"""Every backend gives the reference's bits."""

import random

import pytest
import torch
from tensors import FLOATS, LAYOUTS, PRESETS, assert_same_bits, assert_same_values, poisoned, relaid, varied

import fewbits as fb
from fewbits import _reference
from fewbits._formats import as_format


def check(x, format, scale=None, layout="contiguous"):
    """Quantizes and dequantizes into poisoned outputs, and holds both to the reference on the CPU."""
    format = as_format(format)
    expected = _reference.quantize(x.cpu(), format, None if scale is None else scale.cpu())
    data = poisoned(*x.shape, device=x.device, dtype=expected.data.dtype)
    scales = torch.full(expected.scale.shape, -1.0, device=x.device)
    q = fb.QTensor(relaid(data, layout), relaid(scales, layout), format)
    assert fb.quantize(x, scale=scale, out=q) is q
    assert_same_bits(q, expected)
    out = relaid(torch.full_like(x, 7), layout)
    assert fb.dequantize(q, out=out) is out
    assert_same_values(out, _reference.dequantize(expected, x.dtype))
    return q


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("format", PRESETS)
def test_presets_match_the_reference(device, format, dtype):
    x = varied(160, 576, device=device, dtype=dtype)
    assert_same_bits(fb.quantize(x, format), check(x, format))


@pytest.mark.parametrize("shape", [(1, 1), (1, 129), (131, 1), (3, 67), (2, 3, 200), (2, 1, 130, 48)], ids=str)
@pytest.mark.parametrize("format", PRESETS)
def test_any_shape(device, format, shape):
    check(varied(*shape, device=device, dtype=torch.bfloat16), format)


@pytest.mark.parametrize("format", ["fp8_tensor", "fp8_row", "fp8_1x128"])
def test_vectors_and_long_rows(device, format):
    check(varied(300, device=device), format)
    check(varied(2, 40_001, device=device), format)


def test_a_number_with_no_axes(device):
    assert fb.dequantize(check(torch.tensor(-3.5, device=device), "fp8_tensor")).item() == -3.5


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("format", PRESETS)
def test_any_layout(device, format, layout):
    x = varied(130, 272, device=device, dtype=torch.bfloat16)
    check(relaid(x, layout), format)
    check(x, format, layout=layout)


def test_broadcast_input(device):
    check(varied(1, 200, device=device).expand(5, 200), "fp8_1x128")
    check(varied(5, 1, device=device).expand(5, 200), "fp8_128x128")


@pytest.mark.parametrize("seed", range(16))
def test_random_blocks_shapes_and_layouts(device, seed):
    choose = random.Random(seed).choice
    shape = [choose([1, 2, 5]) for _ in range(choose([0, 1, 2]))] + [choose([1, 6, 17]), choose([7, 64, 100])]
    block = tuple(choose([1, 1, 2, 3, 16, 32, -1]) for _ in range(choose([1, 2, len(shape)])))
    format = fb.Format(choose(["e4m3", "e5m2"]), block)
    q = check(
        relaid(varied(*shape, device=device, dtype=choose(FLOATS)), choose(LAYOUTS)), format, None, choose(LAYOUTS)
    )
    check(varied(*shape, device=device), format, q.scale)


@pytest.mark.parametrize("element", ["e4m3", "e5m2"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_precision_input(device, dtype, element):
    x = torch.arange(-32768, 32768, dtype=torch.int16, device=device).view(dtype).view(512, 128)
    check(x, fb.Format(element, None), torch.tensor(1.0, device=device))
    check(x, fb.Format(element, (1, 128)))


@pytest.mark.parametrize("element", ["e4m3", "e5m2"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_code_dequantizes(device, dtype, element):
    format = fb.Format(element, (1, -1))
    codes = torch.arange(256, dtype=torch.uint8).repeat(5, 1).view(fb.QTensor.empty((1,), format).data.dtype)
    q = fb.QTensor(codes, torch.tensor([1.0, 0.3, 2.0**-126, 1e36, 777.7]), format)
    assert_same_values(fb.dequantize(q.to(device), dtype), _reference.dequantize(q, dtype))


def test_division_is_correctly_rounded_next_to_ties(device):
    values = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    scale = torch.rand(64, 1) * 2.0 ** torch.randint(-120, 100, (64, 1)) + 2.0**-126
    ties = ((values[1:] + values[:-1]) / 2 * scale).view(torch.int32)
    x = torch.cat([ties + step for step in (-1, 0, 1)], 1).view(torch.float32)
    check(x.to(device), "fp8_row", scale.to(device))


def test_rounds_once(device):
    q = fb.quantize(torch.tensor([1.0625001, 1.0625, 126.24], device=device), "fp8_tensor", scale=1)
    assert fb.dequantize(q).tolist() == [1.125, 1.0, 128.0]


@pytest.mark.parametrize("format", PRESETS)
def test_zero_blocks_have_finite_scales(device, format):
    x = torch.zeros(256, 256, device=device)
    x[3, 5] = 1
    q = check(x, format)
    assert q.scale.isfinite().all() and (q.scale > 0).all()
    assert torch.equal(fb.dequantize(q), x)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("format", PRESETS)
def test_a_block_that_is_not_finite_dequantizes_to_nan_alone(device, format, bad):
    x = torch.ones(130, 256, device=device)
    x[1, 3] = bad
    rows, columns = {"fp8_tensor": (130, 256), "fp8_row": (1, 256), "fp8_1x128": (1, 128)}.get(format, (128, 128))
    expected = torch.ones_like(x)
    expected[1 // rows : 1 // rows + rows, :columns] = torch.nan
    assert_same_values(fb.dequantize(check(x, format)), expected)


def test_a_given_scale_saturates_infinity_and_keeps_nan(device):
    x = torch.tensor([torch.inf, -torch.inf, torch.nan, 1e9, -0.0], device=device)
    q = fb.quantize(x, "fp8_1x128", scale=0.5)
    assert_same_values(fb.dequantize(q), torch.tensor([224, -224, torch.nan, 224, -0.0]))


@pytest.mark.parametrize("size", [1e-45, 1e-39, 1e-36, 3e38])
def test_extreme_magnitudes(device, size):
    check((torch.rand(4, 256, dtype=torch.float64) * size).float().to(device), "fp8_1x128")


def test_a_given_scale_is_copied_and_may_be_1d(device):
    x, scale = varied(3, 40, device=device), torch.tensor([0.5, 1.0, 2.0], device=device)
    q = fb.quantize(x, "fp8_row", scale=scale)
    expected = _reference.quantize(x.cpu(), q.format, scale.cpu()[:, None].clone())
    scale.zero_()
    assert_same_bits(q, expected)
    assert_same_bits(fb.quantize(x, scale=q.scale, out=q), expected)


@pytest.mark.parametrize("shape", [(0, 128), (5, 0), (0, 0), (2, 0, 128)], ids=str)
@pytest.mark.parametrize("format", PRESETS)
def test_empty_tensors(device, format, shape):
    q = check(torch.empty(shape, device=device), format)
    assert fb.dequantize(q).shape == shape
