"""Holding a product to float64, element by element."""

import torch

import fewbits as fb
from fewbits import _reference
from fewbits._formats import axis_blocks
from fewbits._ops.core.backends import backend_for
from fewbits._options import Settings, state


def becomes_fp8_on_hopper(x, w):
    x_block, w_block = (axis_blocks(each, 3)[-1] for each in (x, w))
    x_fits = x.element in ("e4m3", "e5m2") and (x_block < 0 or x_block % 128 == 0)
    if x.element == w.element == "e2m1" and x.scale == w.scale == "e8m0" and x_block == w_block == 32:
        return not Settings.parse(state.text).batch_invariant
    return x_fits and w.element in ("int4", "uint4", "e2m1") and not w.zero_point and (w_block < 0 or w_block % 32 == 0)


def multiplies_in_fp8(x, w):
    """Whether a GPU's FP8 instructions take these operands."""
    if not (isinstance(x, fb.QTensor) and isinstance(w, fb.QTensor) and x.device.type == "cuda"):
        return False
    from fewbits._kernels.portable.gemm import plan as portable
    from fewbits._kernels.runtime.target import target_of

    if backend_for(x.device, Settings.parse(state.text).backend) == "hopper" and becomes_fp8_on_hopper(
        x.format, w.format
    ):
        return True
    return portable.instruction(x.format, w.format, target_of(x.device), x.shape[-1]).name == "FP8"


def assert_product(result, x, w, bias=None, narrow=None):
    """Asserts that every element is within its own error bound, and NaN exactly where it should be.

    The bound is half a unit in the result's last place, plus the error of accumulation, which is
    relative to S = |x| @ |w|.T + |bias|:

    - In float32, K roundings of 2^-24 each that grow as their square root, given a factor of 4 because
      tensor cores truncate, and a few more for the scales.
    - NVIDIA's FP8 instructions align the 32 products of a step to the largest and keep 13 bits of each,
      so within a run of 128 each is off by less than 2^-13 of the largest term or running sum. These errors
      have mixed signs, and 2^-10 of S covers them. One wrong product in 128 is about 2^-7 of S. `narrow` says
      whether those instructions multiplied, where the operands are given decoded or the plan is another target's.
    """
    left, right = _reference.exact(x), _reference.exact(w)
    expected, size = left @ right.mT, left.abs() @ right.abs().mT
    if bias is not None:
        expected, size = expected + bias.double(), size + bias.double().abs()
    narrow = multiplies_in_fp8(x, w) if narrow is None else narrow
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


def assert_grouped(result, rows, x, w, narrow=None):
    """The same for each group of `rows`. The rows that are in none are zero, or with counts were left as NaN."""
    owners, narrow = rows.owners(x.device), multiplies_in_fp8(x, w) if narrow is None else narrow
    left, right = _reference.exact(x), _reference.exact(w)
    for group in range(len(rows.sizes)):
        assert_product(result[owners == group], left[owners == group], right[group], narrow=narrow)
    assert (result[owners < 0] == 0).all() if rows.layout == "offs" else result[owners < 0].isnan().all()
