"""Fused operands and epilogues, in dense and grouped GEMMs."""

import pytest
import torch
import torch.nn.functional as F
from gemm_check import assert_product
from product_cases import BF16, EPILOGUES, Case, Epilogue, Rows, whole_numbers
from tensors import LAYOUTS, assert_same_bits, operand, poisoned, relaid, varied

import fewbits as fb
from fewbits import _reference

ROWS = [Rows("dense", [3]), Rows("dense", [70]), Rows("offs", [3, 0, 66, 2], 5), Rows("counts", [2, 0, 19], 1)]
rows_id = "{0.layout}{0.sizes}".format


@pytest.mark.parametrize("name", EPILOGUES)
@pytest.mark.parametrize("rows", ROWS, ids=rows_id)
def test_every_kind_of_epilogue(device, rows, name):
    case = Case(rows, 160, 160, EPILOGUES[name], device)
    case.check(case.run())


@pytest.mark.parametrize("name", EPILOGUES)
@pytest.mark.parametrize("rows", ROWS[1:], ids=rows_id)
def test_the_reference_backend(rows, name):
    with fb.options(backend="reference"):
        case = Case(rows, 161, 160, EPILOGUES[name], "cpu", BF16)
        case.check(case.run())


@pytest.mark.parametrize("n", [1, 7, 97, 131])
@pytest.mark.parametrize("name", ["quantized tensors", "fp8", "mx"])
def test_odd_widths(device, name, n):
    case = Case(Rows("offs", [2, 1], 1), n, 32, EPILOGUES[name], device)
    case.check(case.run())


@pytest.mark.parametrize(
    "to",
    [
        "fp8_tensor",
        "fp8_128x128",
        "nvfp4",
        "int4_1x128",
        "e4m3[1,48]",
        "uint8[1,64]:zero_point=True",
        fb.Calibrated(fb.Format("uint16", None, zero_point=True), scale=0.01, zero_point=30000),
    ],
    ids=str,
)
@pytest.mark.parametrize("rows", ROWS[2:], ids=rows_id)
def test_any_format(device, rows, to):
    case = Case(rows, 144, 32, Epilogue(to), device)
    case.check(case.run())


@pytest.mark.parametrize("to", ["mxfp8", "fp8_1x128", fb.Calibrated("nvfp4", global_scale=1.0)], ids=str)
def test_a_result_that_is_the_same_all_along_a_row(device, to):
    """ptxas would write half of each word of these. The rows in no group are such rows too."""
    epilogue = Epilogue(to, lambda acc, row: row, lambda shape, groups, device: [varied(shape[0], 1, device=device)])
    case = Case(Rows("offs", [3], 70), 128, 32, epilogue, device, BF16)
    case.check(case.run())
    x, row = varied(73, 128, device=device), case.tensors[0]
    same = fb.fuse(lambda x, row: torch.where(x > 0, row, row), x, row)
    assert_same_bits(fb.quantize(same, to), fb.quantize(row.expand_as(x).contiguous(), to))


def test_results_are_allocated_like_those_of_quantize(device):
    x, w = (whole_numbers(rows, 64, kind=torch.float16, device=device) for rows in (5, 256))
    plain, q = fb.gemm(x, w, epilogue=fb.fuse(lambda acc: (acc, acc)), to=(None, "fp8_1x128"))
    expected = fb.quantize(plain, "fp8_1x128")
    assert plain.dtype == torch.float16 and q.scale.stride() == expected.scale.stride()
    assert_same_bits(q, expected)
    scale = 2.0 ** torch.randint(0, 3, (5, 2), device=device)
    assert_same_bits(
        fb.gemm(x, w, to=fb.Calibrated("fp8_1x128", scale=scale)), fb.quantize(plain, q.format, scale=scale)
    )


@pytest.mark.parametrize("to", ["fp8_1x128", "fp8_tensor"])
def test_a_scale_that_fits_a_tile_needs_no_second_pass(device, to):
    plan = fb.explain(fb.gemm, *(varied(n, 64, device=device) for n in (40, 256)), to=to)
    assert ("pass of its own" in plan.reason) == (to == "fp8_tensor")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_epilogues_tensors_in_any_layout(device, layout):
    x, w = (whole_numbers(rows, 32, kind=torch.bfloat16, device=device) for rows in (80, 144))
    added = varied(80, 144, device=device, dtype=torch.bfloat16)
    result = fb.gemm(x, w, epilogue=fb.fuse(lambda acc, d: acc + d, relaid(added, layout)))
    assert_same_bits(result, (x.float() @ w.float().T + added).bfloat16())


@pytest.mark.parametrize("shape", [(2, 3, 5, 48), (2, 1, 1, 48), (5, 48), (3, 1, 1), (2, 1, 5, 1), (48,), ()], ids=str)
def test_an_epilogues_tensors_broadcast_over_batch_axes(device, shape):
    x, w = (whole_numbers(*each, 32, kind=torch.bfloat16, device=device) for each in ((2, 3, 5), (48,)))
    factor = varied(*shape, device=device)
    result = fb.gemm(x, w, epilogue=fb.fuse(lambda acc, d: acc * d, factor), to="e4m3[1,16]")
    assert_same_bits(result, _reference.quantize((x.float() @ w.float().T + 0.0) * factor, result.format))


def test_out_may_be_a_view_of_a_qtensor(device):
    x, w = (whole_numbers(rows, 32, kind=torch.bfloat16, device=device) for rows in (5, 32))
    values = varied(9, 96, device=device)
    whole = fb.quantize(values, "mxfp4")
    fb.gemm(x, w, out=whole[3:8, 32:64])
    values[3:8, 32:64] = x.float() @ w.float().T + 0.0
    assert_same_bits(whole, fb.quantize(values, "mxfp4"))


def test_a_module_is_an_epilogue(device):
    x, w = (whole_numbers(rows, 32, kind=torch.float32, device=device) for rows in (3, 20))
    assert torch.equal(fb.gemm(x, w, epilogue=fb.fuse(torch.nn.ReLU())), (x @ w.T).relu())


def test_the_clamped_swiglu(device):
    def clamped(gate, up):
        gate, up = gate.clamp(max=10), up.clamp(-10, 10)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)

    x, w = torch.ones(1, 20, device=device), torch.ones(1, 20, device=device)
    assert fb.gemm(x, (w, w), epilogue=fb.fuse(clamped)).item() == pytest.approx(110, rel=1e-6)


@pytest.mark.parametrize("gelu", [False, True])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("rows", ROWS[1:3], ids=rows_id)
def test_bf16_times_scaled_int8(device, rows, biased, gelu):
    """The first of Composable Kernel's cases. Its scale multiplies the weight in bfloat16."""
    x = varied(*rows.shape, 160, device=device, dtype=torch.bfloat16)
    codes = torch.randint(-128, 128, (*rows.groups, 96, 160), dtype=torch.int8, device=device)
    scale = varied(*rows.groups, 96, 1, device=device, dtype=torch.bfloat16) / 512
    bias = varied(*rows.groups, 96, device=device, dtype=torch.bfloat16) if biased else None
    w = fb.fuse(lambda codes, scale: codes * scale, codes, scale)
    sums = rows.multiply(x, w, bias=bias, to=torch.float32)
    for group, own in enumerate(sums.split([*rows.sizes, rows.spare])[:-1]):
        at = (group,) if rows.groups else ()
        assert_product(own, x[rows.owners(device) == group], (codes * scale)[at], None if bias is None else bias[at])
    if gelu:
        fast_gelu = torch.nn.GELU("tanh")
        result = rows.multiply(x, w, bias=bias, epilogue=fb.fuse(fast_gelu), out=poisoned(*sums.shape, device=device))
        assert_same_bits(result, fb.dequantize(fb.fuse(fast_gelu, sums), torch.bfloat16))


@pytest.mark.parametrize("rows", ROWS, ids=rows_id)
def test_two_f16_inputs_added_and_scaled(device, rows):
    """The second of Composable Kernel's cases."""
    a, b = (whole_numbers(*rows.shape, 100, kind=torch.float16, device=device) for _ in range(2))
    w = whole_numbers(*rows.groups, 72, 100, kind=torch.float16, device=device)
    result = rows.multiply(fb.fuse(lambda a, b: (a + b) * 0.5, a, relaid(b, "transposed")), w)
    inside = rows.owners(device) >= 0
    assert result.dtype == torch.float16
    assert torch.equal(result[inside], rows.exact((a + b) * 0.5, w).half()[inside])


def test_a_fused_operand_is_rounded_and_ends_at_k(device):
    x, w = varied(2, 5, 70, device=device, dtype=torch.bfloat16), operand(20, 70, kind="mxfp4", device=device)
    left, right = fb.fuse(lambda x: F.sigmoid(x) + 1, x), fb.fuse(lambda w: w + 1, w)  # neither keeps zeros
    rounded = [fb.dequantize(each, torch.bfloat16) for each in (left, right)]
    assert_product(fb.gemm(left, right, to=torch.float32), *rounded)
    fp8 = operand(20, 70, kind="e4m3[1,32]", device=device)
    assert_product(fb.gemm(left, fp8, to=torch.float32), rounded[0], fp8)


def test_fused_operands_broadcast_and_may_give_integers(device):
    rows = Rows("offs", [2, 0, 3], 1)
    column, row = (torch.randint(-4, 5, shape, dtype=torch.int8, device=device) for shape in ((6, 1), (48,)))
    shared, gain = (whole_numbers(*shape, kind=torch.float32, device=device) for shape in ((20, 48), (3, 1, 1)))
    result = rows.multiply(fb.fuse(lambda a, b: a * b, column, row), fb.fuse(lambda a, b: a * b, shared, gain))
    assert torch.equal(result, F.pad(rows.exact((column * row).float(), shared * gain)[:-1].float(), (0, 0, 0, 1)))


def test_a_pair_of_fused_weights(device):
    x, a, b = (whole_numbers(rows, 48, kind=torch.bfloat16, device=device) for rows in (4, 24, 24))
    pair = fb.fuse(lambda a: 2 * a, a), b
    result = fb.gemm(x, pair, epilogue=fb.fuse(lambda first, second: first - second), to=torch.float32)
    assert torch.equal(result, x.float() @ (2 * a - b).float().T)


def test_an_epilogue_runs_when_k_is_zero(device):
    x, w, added = torch.ones(3, 0, device=device), torch.ones(5, 0, device=device), varied(3, 5, device=device)
    assert torch.equal(fb.gemm(x, w, epilogue=fb.fuse(lambda acc, d: acc + d, added)), added)


X, W = torch.ones(4, 32), torch.ones(8, 32)
ONE, TWO = fb.fuse(lambda a: a), fb.fuse(lambda a, b: a + b)


@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    [
        (TypeError, "epilogue is a function; it must be fuse", {"epilogue": lambda a: a}),
        (TypeError, "leaves 2 of its parameters for accumulators; it must take 1", {"epilogue": TWO}),
        (TypeError, "leaves 0 of its parameters", {"epilogue": fb.fuse(lambda a: a, X)}),
        (TypeError, "w is a pair, and there is no epilogue", {"w": (W, W)}),
        (ValueError, "w has 3 weights", {"w": (W, W, W)}),
        (ValueError, r"w\[1\] has shape \(4, 32\)", {"w": (W, X), "epilogue": TWO}),
        (TypeError, r"w\[1\] is float16; it must be float32", {"w": (W, W.half()), "epilogue": TWO}),
        (TypeError, "for a pair of weights it must be a pair", {"w": (W, W), "epilogue": TWO, "bias": W[:, 0]}),
        (
            ValueError,
            r"tensors\[0\] has shape \(4, 32\); it must broadcast to \(4, 8\)",
            {"epilogue": fb.fuse(lambda a, d: a + d, X)},
        ),
        (ValueError, "returns a tuple of 2; to must be", {"epilogue": fb.fuse(lambda a: (a, a)), "to": (None,)}),
        (ValueError, "returns a tuple of 2; out must be", {"epilogue": fb.fuse(lambda a: (a, a)), "out": X[:, :8]}),
        (TypeError, "to is a tuple", {"epilogue": ONE, "to": ("mxfp8", "mxfp8")}),
        (TypeError, "w is a fuse whose function takes 1 more argument", {"w": ONE}),
    ],
)
def test_bad_arguments(error, message, arguments):
    with pytest.raises(error, match=message):
        fb.gemm(**{"x": X, "w": W} | arguments)


def test_out_must_not_be_an_epilogues_tensor():
    residual = torch.ones(4, 8)
    with pytest.raises(ValueError, match=r"out overlaps epilogue.tensors\[0\]"):
        fb.gemm(X, W, epilogue=fb.fuse(lambda acc, d: acc + d, residual), out=residual)
