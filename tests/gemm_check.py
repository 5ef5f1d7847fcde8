"""Holding a product to float64, element by element."""

import torch

import fewbits as fb
from fewbits import _reference


def assert_product(result, x, w, bias=None, narrow=None):
    """Asserts that every element is within its own error bound, and NaN exactly where it should be.

    The bound is half a unit in the result's last place, plus the error of accumulation, which is
    relative to S = |x| @ |w|.T + |bias|:

    - In float32, K roundings of 2^-24 each that grow as their square root, given a factor of 4 because
      tensor cores truncate, and a few more for the scales.
    - NVIDIA's FP8 instructions align the 32 products of a step to the largest and keep 13 bits of each,
      so within a run of 128 each is off by less than 2^-13 of the largest term or running sum. These errors
      have mixed signs, and 2^-10 of S covers them. One wrong product in 128 is about 2^-7 of S. `narrow` says
      that the operands are FP8, where they are given decoded.
    """
    left, right = _reference.exact(x), _reference.exact(w)
    expected, size = left @ right.mT, left.abs() @ right.abs().mT
    if bias is not None:
        expected, size = expected + bias.double(), size + bias.double().abs()
    narrow = isinstance(x, fb.QTensor) and isinstance(w, fb.QTensor) if narrow is None else narrow
    accumulation = 2.0**-10 if narrow and result.is_cuda else (4 * left.shape[-1] ** 0.5 + 4) * 2.0**-24
    info = torch.finfo(result.dtype)
    bound = accumulation * size + (expected.abs() + accumulation * size + info.smallest_normal) * info.eps / 2
    assert result.shape == expected.shape
    assert torch.equal(result.isnan(), expected.isnan()), "NaN in the wrong places"
    excess = ((result.double() - expected).abs() / bound).masked_fill(expected.isnan(), 0)
    if not (excess <= 1).all():
        place = tuple(int(i) for i in torch.unravel_index(excess.argmax(), excess.shape))
        raise AssertionError(
            f"{int((excess > 1).sum())} of {excess.numel()} elements are out of bounds; at {place} the result is "
            f"{result[place].item()} for {expected[place].item()}, {excess.max().item():.3g} times the bound"
        )
