"""The search for the scales of 4-bit weights."""

import pytest
import torch
from tensors import assert_same_bits

import fewbits as fb
from fewbits._formats import SCALES, as_format, block_sizes
from fewbits._ops.cast.search import column_importance, is_searched, quantize_searching, trials

AFFINE = "uint4[1,64]:zero_point=True"
FORMATS = ["int4_1x128", "int4[1,48]", AFFINE, "nvfp4", "mxfp4", "uint4[1,64]:scale=f16:zero_point=True"]


def weights(dtype=torch.float32, rows=9):
    """With a ragged last group, and rows that are zero, of one sign, tiny and huge."""
    w = torch.randn(rows, 200) * torch.rand(rows, 1)
    w[0], w[1], w[2], w[3] = 0, w[1].abs(), w[2] * 1e-6, w[3] * 100
    return w.to(dtype)


def squared_errors(q, w):
    size = block_sizes(q.format, w.shape)[1]
    error = (fb.dequantize(q).double() - w.double()).square() * column_importance(w)
    return torch.nn.functional.pad(error, (0, -w.shape[1] % size)).unflatten(1, (-1, size)).sum(2)


@pytest.mark.parametrize("format", FORMATS)
def test_every_backend_chooses_the_bits_of_the_reference(device, format):
    w, format = weights(torch.bfloat16), as_format(format)
    found = quantize_searching(w.to(device), format)
    with fb.options(backend="reference"):
        assert_same_bits(found.to("cpu"), quantize_searching(w, format))


@pytest.mark.parametrize("format", FORMATS)
def test_each_group_has_the_best_of_its_trials_and_beats_rounding_to_nearest(reference, format):
    w, format = weights(rows=64)[:, :192], as_format(format)
    q, plain, size = quantize_searching(w, format), fb.quantize(w, format), format.block[1]
    groups = torch.nn.functional.pad(w, (0, -192 % size)).reshape(-1, size)
    scales, zeros, _ = trials(groups, format, w.dtype, q.global_scale)
    errors = [squared_errors(plain, w)]
    for number, scale in enumerate(scales):
        given = {"scale": scale.view(64, -1), "zero_point": None if zeros is None else zeros[number].view(64, -1)}
        errors.append(squared_errors(fb.quantize(w, format, **given, global_scale=q.global_scale), w))
    # Each of a group's squares is rounded by half a unit of amax^2 * size / 2^23, in both of two sums.
    slack = groups.abs().amax(1).view(64, -1).double().square() * size**2 / 2**23
    assert (squared_errors(q, w) <= torch.stack(errors).amin(0) + slack).all()
    assert (squared_errors(q, w) / errors[0])[4:].mean() < (1 if str(format) == "mxfp4" else 0.95)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_int4_uses_all_codes_with_positive_scales_that_the_models_dtype_holds(reference, dtype):
    q = quantize_searching(torch.randn(64, 256).to(dtype), as_format("int4_1x128"))
    assert len((q.data & 15).unique()) == 16 and (q.scale > 0).all()
    assert torch.equal(q.scale.to(dtype).float(), q.scale)


@pytest.mark.parametrize("scale", ["f16", "bf16"])
def test_16_bit_scales_lose_nothing_in_a_model_of_their_dtype(reference, scale):
    w = torch.randn(16, 256).to(SCALES[scale])
    narrow, wide = (quantize_searching(w, fb.Format("int4", (1, 128), scale=each)) for each in (scale, "f32"))
    assert torch.equal(narrow.data, wide.data) and torch.equal(narrow.scale.float(), wide.scale)


@pytest.mark.parametrize("calibration", [None, [torch.ones(2, 32)]])
def test_a_layer_too_large_for_f16_scales_is_refused_before_any_is_changed(reference, calibration):
    model, recipe = (
        torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 2)),
        fb.Recipe("int4[1,32]:scale=f16"),
    )
    model[1].weight.data[0, 0] = 1e6
    with pytest.raises(ValueError, match=r"'1' cannot be quantized.*scales end at 65504"):
        fb.convert(model, recipe, calibration=calibration)
    assert [type(each) for each in model] == [torch.nn.Linear] * 2 and model[1].weight[0, 0] == 1e6
    model[1].weight.data[0, 0] = 7 * 2**15  # whose scale fits
    assert fb.convert(model, recipe, calibration=calibration)[1].weight[0, 0] == pytest.approx(7 * 2**15, rel=0.1)


def test_columns_of_an_unusual_size_count_for_more_in_their_own_matrix(real_device):
    w = torch.randn(2, 5000, 96).bfloat16()
    w[0, :, 3], w[1, :, 5], w[1, :, 7], w[0, 9] = w[0, :, 3] / 2, w[1, :, 5] * 2, 0, 0
    found = column_importance(w)
    assert (found > 1.5).nonzero().tolist() == [[0, 3], [1, 5], [1, 7]] and found.min() >= 1 and found.max() == 64
    assert torch.equal(torch.stack([column_importance(each.to(real_device)) for each in w]).cpu(), found)


@pytest.mark.parametrize("rows", [1, 20, 200])
def test_a_product_takes_negative_scales(device, rows):
    data = torch.randint(256, (128, 128), dtype=torch.uint8, device=device)
    scale = torch.tensor([-2.0, -0.5, 0.5, 1.0], device=device)[torch.randint(4, (128, 2))]
    q, x = fb.QTensor(data, scale, "int4_1x128"), torch.randint(-4, 5, (rows, 256), device=device).bfloat16()
    assert torch.equal(fb.gemm(x, q, to=torch.float32).double(), x.double() @ fb.dequantize(q).double().T)


def test_a_format_with_a_rule_of_its_own_is_not_searched():
    own = ["int8_row", "int4[tensor]", "int4[16,16]", "int4[1,64]:range=-7,7", "uint4[1,64]:zero_point=midpoint"]
    own += ["e2m1[1,32]:scale=e8m0:scale_rounding=down", "int4[1,64]:arithmetic=executorch", "uint4[1,64]"]
    assert not any(is_searched(as_format(each), 256) for each in own)
    assert all(is_searched(as_format(each), 256) for each in FORMATS)
