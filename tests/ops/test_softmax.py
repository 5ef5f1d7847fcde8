"""`softmax` on every backend, against float64."""

import pytest
import torch
from reduction_check import assert_softmax
from tensors import FLOATS, LAYOUTS, assert_same_bits, operand, poisoned, relaid, varied

import fewbits as fb
from fewbits import _reference
from tests.ops.test_reduce import BACKENDS, BF16, F16, F32, HAS_GPU, device  # noqa: F401

# ruff: noqa: F811

# One for each of a GPU's plans: held rows, two sweeps, and two kernels along rows and along columns.
PLANS = [((5, 100), 1), ((20, 24), 0), ((2, 33001), 1), ((2500, 16), 0)]


def check(x, dim, logits=None, dtype=F32):
    logits = x if logits is None else logits
    out = poisoned(*logits.shape, device=logits.device, dtype=dtype)
    assert fb.softmax(x, dim, out=out) is out
    assert_softmax(out, logits, dim)


@pytest.mark.parametrize("device", BACKENDS[1:2], indirect=True)
def test_those_are_the_plans(device):
    kernels = [fb.explain(fb.softmax, torch.empty(shape, device=device), dim).kernel for shape, dim in PLANS]
    assert kernels == ["map", "softmax", "softmax + map", "softmax + map"]


@pytest.mark.parametrize(("shape", "dim"), PLANS, ids=str)
@pytest.mark.parametrize("dtype", FLOATS if HAS_GPU else [BF16], ids=str)
def test_every_plan(device, shape, dim, dtype):
    x = 3 * varied(*shape, device=device, dtype=dtype)
    check(x, dim)
    result = fb.softmax(x, dim)
    assert result.dtype == dtype
    assert_softmax(result, x, dim)


@pytest.mark.parametrize("dim", [0, 1, 2, -1])
def test_any_axis(device, dim):
    check(varied(3, 1, 7, 18, device=device), dim)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(device, layout):
    x = varied(19, 40, device=device, dtype=F16)
    for dim in (0, 1):
        check(x, dim)  # an aligned call comes first
        assert_softmax(fb.softmax(relaid(x, layout), dim, out=relaid(x * torch.nan, layout)), x, dim)


@pytest.mark.parametrize(("length", "dim"), [(100, 1), (20, 0), (2500, 0), (33001, 1)][: 4 if HAS_GPU else 3])
@pytest.mark.filterwarnings("ignore:All-NaN slice")  # from the interpreter
def test_extreme_logits(device, length, dim):
    x = varied(8, length, device=device)
    x[0, : length - 2], x[1, 1:], x[2], x[3, 7], x[4, -1] = -torch.inf, -torch.inf, -torch.inf, torch.nan, torch.inf
    x[5], x[6], x[7, 3], x[7, 4] = torch.finfo(F32).min, x[6] * 30 + 1e4, 3e38, -3e38
    x = x if dim else x.T.contiguous()
    result = fb.softmax(x, dim)
    assert_softmax(result, x, dim)
    assert (result[(x == -torch.inf) & ~result.isnan()] == 0).all()


@pytest.mark.parametrize(("shape", "dim"), PLANS[:2] + PLANS[3:], ids=str)
def test_fused_and_quantized_logits(device, shape, dim):
    x, scale = varied(*shape, device=device, dtype=F16), 0.125
    mask = torch.rand(shape, device=device) < 0.7
    masked = fb.fuse(lambda x, mask: torch.where(mask, x * scale, -torch.inf), x, mask)
    check(masked, dim, torch.where(mask, x.float() * scale, -torch.inf))
    q = operand(*shape, kind="mxfp4", device=device)
    check(q, dim, _reference.dequantize(q))


@pytest.mark.parametrize(
    ("shape", "dim", "to"),
    [((5, 200), 1, "fp8_1x128"), ((5, 33), 1, "nvfp4"), ((20, 64), 0, "mxfp8"), ((1, 33000), 1, "fp8_row")],
    ids=str,
)
def test_a_quantized_result(device, shape, dim, to):
    """Logits of 0 and -infinity give probabilities that no order of the sum changes."""
    x = torch.where(torch.rand(shape, device=device) < 0.7, 0, -torch.inf)
    assert_same_bits(fb.softmax(x, dim, to=to), _reference.quantize(x.exp() / x.exp().sum(dim, keepdim=True), to))


def test_no_rows_and_no_axes(device):
    for dim in (0, 1):
        assert fb.softmax(torch.empty(0, 128, device=device), dim).shape == (0, 128)
    assert fb.softmax(torch.empty(0, 128, device=device), to="fp8_tensor").scale.isfinite()
    assert fb.softmax(torch.tensor(-5.0, device=device)).item() == 1


@pytest.mark.parametrize(("length", "dim"), [(100, 1), (300, 0), (33000, 1)][: 3 if HAS_GPU else 2])
def test_batch_invariance(device, length, dim):
    x = varied(257 if HAS_GPU else 33, length, device=device)
    x = x if dim else x.T.contiguous()
    with fb.options(batch_invariant=True):
        whole = fb.softmax(x, dim)
        assert_softmax(whole, x, dim)
        assert_same_bits(fb.softmax(relaid(x.narrow(1 - dim, 2, 1), "misaligned"), dim), whole.narrow(1 - dim, 2, 1))
        with pytest.raises(ValueError, match="scale from several rows"):
            fb.softmax(x, dim, to="fp8_tensor")


def test_rows_far_apart(real_device):
    x = varied(3, 256, device=real_device, dtype=BF16)
    view, out = (torch.empty_strided(x.shape, (1 << 30, 1), dtype=BF16, device=real_device) for _ in range(2))
    for dim in (0, 1):
        assert_softmax(fb.softmax(view.copy_(x), dim, out=out.fill_(torch.nan)), x, dim)


@pytest.mark.parametrize("rows", [65536, 262141])
def test_many_rows(real_device, rows):
    check(varied(rows, 4, device=real_device, dtype=F16), 1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(1031, 7168), (70, 32768), (3, 32768), (130, 131072), (300, 50257), (2, 3_000_001)], ids=str
)
def test_large_shapes(shape):
    x = (3 * torch.randn(shape, device="cuda")).half()
    for dim in (0, 1):
        check(x, dim)
        check(x, dim, dtype=F16)


def test_compiles_whole_with_dynamic_rows(real_device):
    def run(x):
        return fb.softmax(fb.fuse(lambda v: v * 0.5, x), to="fp8_1x128"), fb.softmax(x, 0)

    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="inductor" if HAS_GPU else "aot_eager")
    for rows in (3, 17):
        x = varied(rows, 256, device=real_device)
        actual, expected = compiled(x), run(x)
        assert actual[0].scale.stride() == expected[0].scale.stride()
        for pair in zip(actual, expected, strict=True):
            assert_same_bits(*pair)


def test_errors():
    x = torch.ones(3, 4)
    with pytest.raises(ValueError, match="dim is -3; it must be from -2 to 1"):
        fb.softmax(x, -3)
    with pytest.raises(TypeError, match="dim is a tuple"):
        fb.softmax(x, (0, 1))
    with pytest.raises(TypeError, match=r"the dtype of x is torch\.int32"):
        fb.softmax(x.int())
    with pytest.raises(ValueError, match="out overlaps x"):
        fb.softmax(x, out=x)
