"""Our bytes against those of independent implementations."""

import numpy
import pytest
import torch
import torch.ao.quantization.fx._decomposed  # registers torch.ops.quantized_decomposed
from format_cases import assert_equal, assert_identical_values
from tensors import varied

import fewbits as fb
from fewbits import _reference
from fewbits._formats import ELEMENTS

F = fb.Format
DECOMPOSED = torch.ops.quantized_decomposed
FLOATING = ["e4m3", "e5m2", "e2m1"]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32"]


@pytest.fixture
def rules():
    with fb.options(backend="reference"):
        yield


def cast_inputs(element):
    """Every bfloat16 and float16, and each tie between two elements with the float32 on either side."""
    patterns = torch.arange(-(2**15), 2**15).short()
    codes = torch.arange(ELEMENTS[element].max_code + 1).to(torch.uint8).view(ELEMENTS[element].dtype)
    grid = _reference.from_codes(codes, element).unique()
    ties = (grid[1:] + grid[:-1]) / 2
    ties = torch.cat([ties, ties.nextafter(grid[1:]), ties.nextafter(grid[:-1])])
    return [patterns.view(torch.bfloat16), patterns.view(torch.float16), torch.cat([ties, -ties])]


def check_casts(element, oracle, device):
    for x in cast_inputs(element):
        values = fb.dequantize(fb.quantize(x.to(device), F(element, None), scale=1.0))
        expected = torch.from_numpy(oracle(x.float().nan_to_num(0.0).numpy())).float()
        assert_identical_values(values, expected.masked_fill(x.isnan(), 0 if element == "e2m1" else torch.nan))


@pytest.mark.parametrize("element", FLOATING)
def test_casts_agree_with_gfloat(rules, element):
    gfloat, formats = pytest.importorskip("gfloat"), pytest.importorskip("gfloat.formats")
    info = getattr(formats, f"format_info_ocp_{element}")
    check_casts(element, lambda x: gfloat.round_ndarray(info, x.astype(numpy.float64), sat=True), "cpu")


@pytest.mark.parametrize("element", FLOATING)
def test_casts_agree_with_ml_dtypes(device, element):
    types, limit = pytest.importorskip("ml_dtypes"), ELEMENTS[element].max
    dtype = {"e4m3": types.float8_e4m3fn, "e5m2": types.float8_e5m2, "e2m1": types.float4_e2m1fn}[element]
    check_casts(element, lambda x: x.clip(-limit, limit).astype(dtype).astype(numpy.float32), device)


@pytest.mark.parametrize("element", FLOATING)
def test_hardware_casts_agree_with_the_reference(real_device, element):
    """A GPU converts with instructions of its own, and its machine may have no oracle installed."""
    check_casts(
        element,
        lambda x: _reference.from_codes(_reference.to_codes(torch.from_numpy(x), element), element).numpy(),
        real_device,
    )


def spanning(dtype, reach=30):
    """Blocks of many magnitudes, and one row of zeros."""
    x = varied(256, 256, device="cpu") * 2 ** (reach * (2 * torch.rand(256, 1) - 1))
    x[5] = 0
    return x.to(dtype)


def assert_same_bytes(actual, expected):
    assert_equal(actual.view(torch.uint8), expected.view(torch.uint8).reshape(actual.shape))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rounding", "mode"), [("up", "RCEIL"), ("down", "FLOOR")])
@pytest.mark.parametrize("element", FLOATING)
def test_mx_agrees_with_torchao(rules, element, rounding, mode, dtype):
    mx, x = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor"), spanning(dtype)
    stored = torch.float4_e2m1fn_x2 if element == "e2m1" else ELEMENTS[element].dtype
    theirs = mx.MXTensor.to_mx(x, stored, 32, getattr(mx.ScaleCalculationMode, mode))
    formats = [F(element, (32,), scale="e8m0", scale_rounding=rounding)]
    if rounding == "up" and element != "e2m1":
        formats.append(F(element, (32,), scale="e8m0", arithmetic="transformer_engine"))
    for format in formats:
        q = fb.quantize(x, format)
        assert_same_bytes(q.scale, theirs.scale)
        assert_same_bytes(q.data, theirs.qdata)
        assert_identical_values(fb.dequantize(q), theirs.dequantize(torch.float32))


def test_mx_scales_round_up_even_one_ulp_past_a_boundary(rules):
    """torchao takes ceil(log2(...)) in float32, which can lose that ulp and clip."""
    edge = 448 * 2.0 ** torch.arange(-120, 119)
    q = fb.quantize(torch.stack([edge, edge.nextafter(2 * edge)])[..., None], "mxfp8")
    assert torch.equal(q.scale.float()[..., 0], torch.stack([edge, 2 * edge]) / 448)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nvfp4_agrees_with_torchao(rules, dtype):
    nv, x = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor"), spanning(dtype, 10)
    outer = nv.per_tensor_amax_to_scale(x.abs().max())
    for given in (None, outer * 0.37):
        theirs = nv.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=outer if given is None else given)
        q = fb.quantize(x, "nvfp4", global_scale=given)
        assert q.global_scale == theirs.per_tensor_scale
        assert_same_bytes(q.scale, theirs.scale)
        assert_same_bytes(q.data, theirs.qdata)
        assert_identical_values(fb.dequantize(q), theirs.dequantize(torch.float32))


def test_dividing_by_the_global_scale_agrees_with_compressed_tensors(rules):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    args = quantization.preset_name_to_scheme("NVFP4", ["Linear"]).weights
    for _ in range(4):
        x = spanning(torch.float32, 10)
        q, blocks = fb.quantize(x, F("e2m1", (16,), scale="e4m3", divide_global=True)), x.unflatten(-1, (-1, 16))
        outer = quantization.utils.generate_gparam(x.min(), x.max())
        scale, zero = quantization.utils.calculate_qparams(blocks.amin(-1), blocks.amax(-1), args, outer)
        assert q.global_scale == outer
        assert_equal(q.scale.float(), scale.float())
        assert_equal(fb.dequantize(q), quantization.fake_quantize(x, scale, zero, args, global_scale=outer))


def integer_case(element, grid, dtype):
    """Values on and beside the ties and past both ends, with their parameters and the operators' last arguments."""
    info = ELEMENTS[element]
    # PyTorch wraps at the top of int32, where we saturate.
    low, high = (-(2**30), 2**30) if element == "int32" else (info.min, info.max)
    scale = (torch.rand(grid, dtype=torch.float64) + 0.01).to(dtype)
    zero_point = torch.randint(low // 2, high // 2, grid)
    steps = (torch.randn(16, 512).double() * (high - low) * 2 ** (-8 * torch.rand(16, 512))).round() + 0.5
    x = (steps.view(*grid, -1) * scale[..., None]).view(16, 512).float()
    return x, scale, zero_point, (low, high), (low, high, info.dtype)


def check_integers(q, data, dequantize):
    assert_equal(q.data.long(), data.long())
    # PyTorch will not promote uint16, so its operators get the same integers in a wider type.
    assert_identical_values(fb.dequantize(q), dequantize(data.int() if data.dtype == torch.uint16 else data))


@pytest.mark.parametrize("element", INTEGERS)
def test_per_tensor_agrees_with_pytorch(rules, element):
    for _ in range(8):
        x, scale, zero, ends, rest = integer_case(element, (), torch.float64)
        data = DECOMPOSED.quantize_per_tensor(x, scale.item(), zero.item(), *rest)
        expected = DECOMPOSED.dequantize_per_tensor(data, scale.item(), zero.item(), *rest)
        for arithmetic in ["executorch"] if element == "int32" else ["executorch", "fewbits"]:
            format = F(element, None, zero_point=True, range=ends, arithmetic=arithmetic)
            for given in ({"scale": scale, "zero_point": zero}, {"scale": scale.item(), "zero_point": zero.item()}):
                q = fb.quantize(x, format, **given)
                assert_equal(q.data.long(), data.long())
                assert_identical_values(fb.dequantize(q), expected)


@pytest.mark.parametrize(("type", "dtype"), [("f32", torch.float32), ("f64", torch.float64)])
@pytest.mark.parametrize("element", INTEGERS)
class TestScalesInTensors:
    def test_per_channel_agrees_with_pytorch(self, rules, element, type, dtype):
        x, scale, zero, ends, rest = integer_case(element, (16,), dtype)
        x = x.view(16, 4, 128).movedim(0, 1)
        format = F(element, (-1, 1, -1), scale=type, zero_point=True, range=ends, arithmetic="executorch")
        check_integers(
            fb.quantize(x, format, scale=scale, zero_point=zero),
            DECOMPOSED.quantize_per_channel(x, scale, zero, 1, *rest),
            lambda data: DECOMPOSED.dequantize_per_channel(data, scale, zero, 1, *ends, data.dtype),
        )

    def test_per_token_agrees_with_pytorch(self, rules, element, type, dtype):
        x, scale, zero, ends, rest = integer_case(element, (16, 1), dtype)
        format = F(element, (-1,), scale=type, zero_point=True, range=ends, arithmetic="executorch_token")
        check_integers(
            fb.quantize(x, format, scale=scale, zero_point=zero),
            DECOMPOSED.quantize_per_token(x, scale, zero, *rest),
            lambda data: DECOMPOSED.dequantize_per_token(data, scale, zero, *ends, data.dtype, torch.float32),
        )

    def test_per_group_agrees_with_pytorch(self, rules, element, type, dtype):
        x, scale, zero, ends, rest = integer_case(element, (16, 16), dtype)
        format = F(element, (32,), scale=type, zero_point=True, range=ends, arithmetic="executorch_token")
        check_integers(
            fb.quantize(x, format, scale=scale, zero_point=zero),
            DECOMPOSED.quantize_per_channel_group(x, scale, zero, *rest, 32),
            lambda data: DECOMPOSED.dequantize_per_channel_group(data, scale, zero, *ends, data.dtype, 32, torch.float),
        )


def rows_to_choose_for():
    x = spanning(torch.float32, 20)[:60, :20]
    return torch.cat([x, x[:8].abs(), -x[:8].abs()])


@pytest.mark.parametrize("element", INTEGERS[:4])
@pytest.mark.parametrize("narrowed", [0, 1])
def test_chosen_parameters_agree_with_pytorch(rules, element, narrowed):
    x, info, eps = rows_to_choose_for(), ELEMENTS[element], 2.0**-12
    ends = (info.min, info.max - narrowed)
    for operator, zero_point, arithmetic in [
        (DECOMPOSED.choose_qparams.tensor, True, "fewbits"),
        (DECOMPOSED.choose_qparams.tensor, True, "executorch"),
        (DECOMPOSED.choose_qparams_symmetric.tensor, "midpoint", "executorch"),
    ]:
        q = fb.quantize(x, F(element, (-1,), zero_point=zero_point, range=ends, arithmetic=arithmetic, min_scale=eps))
        scales, zeros = zip(*[operator(row, *ends, eps, info.dtype) for row in x], strict=True)
        assert_equal(q.scale.double(), torch.stack(scales))
        # For a symmetric uint16 PyTorch chooses 0, which clips every negative value.
        shift = 32768 if (element, zero_point) == ("uint16", "midpoint") else 0
        assert_equal(q.zero_point.long(), torch.stack(zeros) + shift)


def test_parameters_chosen_per_token_agree_with_pytorch(rules):
    x = rows_to_choose_for()
    q = fb.quantize(x, F("int8", (-1,), arithmetic="executorch_token"))
    scale, zero = DECOMPOSED.choose_qparams_per_token(x, torch.int8)
    assert_equal(q.scale, scale)
    assert_equal(q.data, DECOMPOSED.quantize_per_token(x, scale, zero, -128, 127, torch.int8))
    q = fb.quantize(x, F("int8", (-1,), scale="f64", zero_point=True, arithmetic="executorch_token"))
    scale, zero = DECOMPOSED.choose_qparams_per_token_asymmetric(x, torch.int8)
    assert_equal(q.scale, scale)
    assert_equal(q.zero_point.long(), zero)
    assert_equal(q.data, DECOMPOSED.quantize_per_token(x, scale, zero, -128, 127, torch.int8))
