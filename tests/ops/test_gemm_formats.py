"""Every family of formats, on every backend and by the plan of every target."""

import contextlib
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from conftest import HAS_GPU
from gemm_check import assert_grouped, assert_product
from offline import TARGETS
from planning import afresh, planned_by
from product_cases import FAMILIES, Rows
from tensors import in_layout, operand, poisoned, varied

import fewbits as fb
from fewbits import _reference
from fewbits._kernels.portable.gemm import plan as portable
from fewbits._kernels.problems import Gemm

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
OTHERS = [
    ("e4m3[128,128]", "e4m3[128,128]"),
    ("e4m3[1,128]", "e4m3[1,128]"),
    ("e5m2[1,64]", "e4m3[1,32]"),
    ("e4m3[1,16]", "e5m2[32,16]"),
    ("e4m3[1,128]:scale=pow2", "e4m3[128,128]:scale=e8m0"),
    ("e5m2[1,32]:scale=e8m0", "e4m3[32,32]:scale=e8m0"),
    ("mxfp4", "nvfp4"),
    ("nvfp4", "mxfp8"),
    ("fp8_1x128", "mxfp4"),
    ("e2m1[1,16]:scale=e4m3:divide_global=True", "e2m1[16,16]:scale=e4m3:arithmetic=transformer_engine"),
    ("int8[1,64]", "int8[1,128]"),
    ("int8[1,16]", "int8[tensor]"),
    ("int8_row", "int4_1x128"),
    ("uint8[tensor]:zero_point=True", "uint4[1,32]:zero_point=True"),
    ("int8[1,-1]:scale=f64:arithmetic=executorch", "int8[1,32]:scale=f64:arithmetic=executorch"),
    ("fp8_row", "int8_row"),
    ("nvfp4", BF16),
    (BF16, "mxfp8"),
    (BF16, "e4m3[-1,32]:scale=e8m0"),
    (BF16, "e2m1[1,48]:scale=e8m0"),
    (BF16, "uint8[1,-1]:zero_point=True"),
    (F16, "mxfp4"),
    (F16, "e5m2[1,-1]"),
    (F16, "int4[1,16]:zero_point=True"),
    (F16, "int4[1,128]:scale=f16:zero_point=True"),
    (BF16, "int4[1,32]:scale=bf16"),
    (F32, "nvfp4"),
    (F32, "int4[1,-1]"),
]
families = pytest.mark.parametrize("kinds", FAMILIES.values(), ids=FAMILIES)


def operands(m, n, k, kinds, device):
    return operand(m, k, kind=kinds[0], device=device), operand(n, k, kind=kinds[1], device=device)


def check(x, w, narrow=None):
    out = fb.gemm(x, w, out=poisoned(x.shape[0], w.shape[0], device=x.device, dtype=F32))
    assert_product(out, x, w, narrow=narrow)
    return out


def ones(k, device):
    return torch.ones(1, k, device=device)


@families
@pytest.mark.parametrize("shape", [(1, 80, 512), (13, 48, 160), (200, 48, 256)], ids=str)
def test_each_family(device, kinds, shape):
    check(*operands(*shape, kinds, device))


@pytest.mark.parametrize("kinds", OTHERS, ids=str)
def test_other_pairings(device, kinds):
    check(*operands(19, 40, 224, kinds, device))


@families
@pytest.mark.parametrize("layout", ["offs", "counts"])
def test_each_family_in_groups(device, kinds, layout):
    rows, k = Rows(layout, [5, 0, 18], 2), 256 if layout == "offs" else 96
    x, w = operand(*rows.shape, k, kind=kinds[0], device=device), operand(3, 48, k, kind=kinds[1], device=device)
    assert_grouped(rows.multiply(x, w, out=poisoned(*rows.shape, 48, device=device, dtype=F32)), rows, x, w)


@families
def test_each_family_with_a_pair_and_an_epilogue(device, kinds):
    (x, gate), (_, up) = (operands(7, 48, 256, kinds, device) for _ in range(2))
    bias = varied(48, device=device)
    first, second = fb.gemm(x, (gate, up), bias=(bias, bias), epilogue=fb.fuse(lambda g, u: (g, -u)), to=(F32, F32))
    assert_product(first, x, gate, bias)
    assert_product(-second, x, up, bias)


def test_each_expert_has_its_own_global_scale(device):
    rows, scales = Rows("offs", [3, 4]), torch.tensor([0.5, 3.0], device=device).view(2, 1, 1)
    x = operand(7, 64, kind="nvfp4", device=device)
    w = _reference.quantize(varied(2, 32, 64, device=device), "nvfp4", None, None, scales)
    assert_grouped(rows.multiply(x, w, to=F32), rows, x, w)


def spoiled(q):
    """Every byte around the tensors is a NaN where it can be, and so large as it can be in an unused half."""
    if isinstance(q, torch.Tensor):
        return in_layout(q, "padded")
    q = in_layout(q, "padded", "padded")
    for part in (q.data, q.scale):
        kept = part.clone()
        torch.empty(0, dtype=torch.uint8, device=q.device).set_(part.untyped_storage()).fill_(0xFF)
        part.view(torch.uint8).copy_(kept.view(torch.uint8).view_as(part.view(torch.uint8)))
    if q.data.shape[-1] < q.shape[-1] and q.shape[-1] % 2:
        q.data[..., -1] |= 0x70
    return q


@pytest.mark.parametrize("kinds", [*FAMILIES.values(), ("uint4[1,32]:zero_point=True",) * 2], ids=[*FAMILIES, "zeros"])
@pytest.mark.parametrize("k", [80, 101])
def test_padding_never_reaches_a_result(device, kinds, k):
    check(*map(spoiled, operands(1, 24, k, kinds, device)))


@pytest.mark.parametrize("layout", ["transposed", "misaligned", "stepped"])
@pytest.mark.parametrize("kinds", [(BF16, "mxfp4"), ("nvfp4", "nvfp4"), ("int8_row", "int8[1,32]")], ids=str)
def test_any_layout(device, kinds, layout):
    check(*(in_layout(each, layout, layout) for each in operands(5, 32, 128, kinds, device)))


@pytest.mark.parametrize("other", [BF16, F16, F32, "mxfp8", "mxfp4"], ids=str)
def test_the_end_codes_of_e8m0(device, other):
    data = F.pad(torch.full((2, 1), 256.0), (0, 127)).to(device, torch.float8_e4m3fn)
    codes = torch.tensor([[0, 127, 127, 127], [255, 127, 127, 127]], dtype=torch.uint8, device=device)
    w, x = fb.QTensor(data, codes.view(torch.float8_e8m0fnu), "mxfp8"), ones(128, device)
    least, nan = fb.gemm(x.to(other) if isinstance(other, torch.dtype) else fb.quantize(x, other), w, to=F32)[0]
    assert least == 2.0**-119 and nan.isnan()


@pytest.mark.parametrize(
    "kinds", [(BF16, "fp8_row"), (F16, "nvfp4"), ("mxfp8", "mxfp4"), (BF16, "int4_1x128")], ids=str
)
def test_nan_reaches_its_own_column_alone(device, kinds):
    values = varied(16, 256, device=device)
    values[3, 200] = torch.nan
    x, w = operand(2, 256, kind=kinds[0], device=device), _reference.quantize(values, kinds[1])
    assert check(x, w).isnan().sum() == 2


@pytest.mark.parametrize("element", ["e4m3", "e5m2", "e2m1", "int8", "uint8", "int4", "uint4"])
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_no_element_is_rounded(device, dtype, element):
    w = fb.QTensor.empty((256, 32), fb.Format(element, (1, 16)), device=device)
    w.data.view(torch.uint8).zero_()[:, 0] = torch.arange(256, device=device)
    w.scale.fill_(1 + 2.0**-12)
    x = F.pad(torch.tensor([[1.0, 16.0]]), (0, 30)).to(device, dtype)
    expected = (_reference.exact(x) @ _reference.exact(w).mT).float()
    torch.testing.assert_close(fb.gemm(x, w, to=F32), expected, rtol=0, atol=0, equal_nan=True)


def integers(values):
    return fb.QTensor(values.to(torch.int8), torch.ones(len(values), 1, device=values.device), "int8_row")


@pytest.mark.parametrize(("m", "k"), [(2, 8192), (70, 4096), (1, (1 << 17) + 128)])
def test_integer_sums_are_exact(device, m, k):
    # The sums climb far past 2^24 and come back, which rounding on the way would not survive.
    x, w = (torch.randint(100, 128, (rows, k), device=device) for rows in (m, 8))
    w[1:, k // 2 :] *= -1
    x[0], w[0] = -128, -128
    assert torch.equal(fb.gemm(integers(x), integers(w), to=F32), (x.double() @ w.double().T).float())


@contextlib.contextmanager
def planned_for(target):
    """Runs the plans of another target in Triton's interpreter."""
    target = replace(target, vendor="interpreter", num_sms=4)
    with planned_by(Gemm, lambda problem, _: portable.plan_gemm(problem, target)), afresh():
        yield target


def interprets(instruction, kinds):
    """The interpreter has block-scaled products only in later versions, and reads every scale as e8m0."""
    from triton.runtime.interpreter import InterpreterBuilder

    return instruction.name != "block-scaled" or (
        hasattr(InterpreterBuilder, "create_dot_scaled") and "nvfp4" not in kinds
    )


@pytest.mark.triton
@pytest.mark.skipif(HAS_GPU, reason="needs Triton's interpreter")
@families
@pytest.mark.parametrize(
    ("name", "shape"), [("sm100", (3, 40, 512)), ("sm90", (260, 40, 128)), ("sm120", (20, 40, 101))]
)
def test_the_plans_of_other_targets_in_the_interpreter(name, shape, kinds):
    with planned_for(TARGETS[name]) as target:
        if not interprets(portable.instruction(*kinds, target), kinds):
            pytest.skip("the interpreter lacks this instruction")
        check(*map(spoiled if name == "sm120" else in_layout, operands(*shape, kinds, "cpu")))


@pytest.mark.triton
@pytest.mark.skipif(HAS_GPU, reason="needs Triton's interpreter")
def test_integer_sums_are_exact_without_an_integer_instruction():
    with planned_for(replace(TARGETS["sm80"], arch=75)):
        test_integer_sums_are_exact("cpu", 2, 4096)


@pytest.mark.parametrize(
    ("x", "w", "message"),
    [
        ("e4m3[1,96]", "fp8_128x128", r"e4m3\[1,96\] and w is fp8_128x128.* do not nest.* fp8_1x128 with fp8_128x128"),
        (BF16, "int4[1,24]", r"unquantized and w is int4\[1,24\].* multiple of 16.* with int4\[1,16\]"),
        ("int16[1,-1]", "int8_row", r"8 bits or fewer.* int8_row with int8_row"),
    ],
)
def test_a_pairing_that_cannot_work_names_the_nearest_that_can(x, w, message):
    with pytest.raises(ValueError, match=message):
        fb.gemm(*operands(2, 128, 384, (x, w), "cpu"))


@pytest.mark.parametrize("kinds", [(BF16, "int4[1,16]"), ("mxfp4", "e4m3[1,16]"), (F16, "int4[1,48]")], ids=str)
@pytest.mark.parametrize("m", [2, 70])
def test_a_step_of_half_a_run_reaches_the_end_of_k(device, kinds, m):
    check(*operands(m, 32, 96, kinds, device))
