"""Operands for attention, and holding its result to float64, element by element."""

import torch
from tensors import operand, poisoned

import fewbits as fb
from fewbits._reference import exact
from fewbits._reference.operations import attention as reference


def operands(device, kinds, batch=2, heads=(4, 2), lengths=(5, 70), size=32, v_size=None):
    """q, k and v. `kinds` is a dtype, or a dtype or a format for each."""
    kinds = (kinds,) * 3 if isinstance(kinds, torch.dtype) else kinds
    shapes = [(heads[0], lengths[0], size), (heads[1], lengths[1], size), (heads[1], lengths[1], v_size or size)]
    return [operand(batch, *shape, kind=kind, device=device) for shape, kind in zip(shapes, kinds, strict=True)]


def attend(q, k, v, dtype=torch.float32, **options):
    """Checks one call, which writes over NaN."""
    out = poisoned(*q.shape[:3], v.shape[3], device=q.device, dtype=dtype)
    assert fb.attention(q, k, v, out=out, **options) is out
    assert_attention(out, q, k, v, **options)
    return out


def assert_attention(result, q, k, v, **options):
    """Asserts that every element is within its own error bound, and NaN exactly where it should be.

    The bound is half a unit in the result's last place, plus a share of S = weights @ |v|:

    - A weight is rounded to the 16-bit type of the second product, and a value that is decoded may be too.
    - A score is off by a share of scale * |q| @ |k|.T, which `gemm_check` derives. It changes a weight, and the sum
      of the weights, by as much.
    - Exponentials and sums in float32 add 64 units of 2^-24 for arguments up to 32, and more as the square root
      of the keys.
    """
    expected, size = reference(q, k, v, **options), reference(q, k, exact(v).abs(), **options)
    plain = [each.dtype for each in (v, q, k) if isinstance(each, torch.Tensor)]
    if plain[:1] == [torch.float32]:
        rounding = 0
    else:
        rounding = torch.finfo(v.dtype).eps / 2 if isinstance(v, torch.Tensor) else 2 * 2.0**-8
    in_fp8 = result.is_cuda and all(isinstance(x, fb.QTensor) and x.format.element != "int8" for x in (q, k))
    share = 2.0**-10 if in_fp8 else (4 * q.shape[3] ** 0.5 + 8) * 2.0**-24
    keys = exact(k).abs().nan_to_num(0, 0).repeat_interleave(q.shape[1] // k.shape[1], 1)
    largest = (exact(q).abs() @ keys.mT).amax(-1, keepdim=True) * options.get("scale", q.shape[3] ** -0.5)
    error = (rounding + 2 * share * largest + (4 * k.shape[2] ** 0.5 + 64) * 2.0**-24) * size
    info = torch.finfo(result.dtype)
    bound = error + (expected.abs() + error + info.smallest_normal) * info.eps / 2
    assert result.shape == expected.shape
    assert torch.equal(result.isnan(), expected.isnan()), "NaN in the wrong places"
    excess = ((result.double() - expected).abs() / bound).masked_fill(expected.isnan(), 0)
    place = tuple(int(i) for i in torch.unravel_index(excess.argmax(), excess.shape))
    assert (excess <= 1).all(), (
        f"{int((excess > 1).sum())} of {excess.numel()} elements are out of bounds; at {place} the result is "
        f"{result[place].item()} for {expected[place].item()}, {excess.max().item():.3g} times the bound"
    )
