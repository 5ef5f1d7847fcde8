"""The Hopper kernel for a few rows of 16-bit floats by MXFP4 or NVFP4 weights."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from gemm_check import assert_product
from gemv_cases import BF16, F32, FOR_A_PAIR, MXFP4, OTHERS, PRESETS, UNUSUAL, USUAL
from planning import afresh, planned_by
from product_cases import EPILOGUES, Case, Rows
from tensors import assert_same_bits, in_layout, operand, poisoned, varied

import fewbits as fb
from fewbits import _reference
from fewbits._kernels.hopper.gemm.gemv import plan as gemv
from fewbits._kernels.problems import Gemm
from fewbits._ops.core import backends

pytestmark = [pytest.mark.triton, pytest.mark.hopper]


@contextmanager
def forced(partition):
    """Makes every product take the GEMV with these shares."""
    planned = []

    def plan(problem, site):
        target = backends.configured(site)
        assert partition in gemv.usable(problem, target)
        planned.append(problem)
        return gemv.plan_gemm(problem, target, partition)

    with planned_by(Gemm, plan), afresh():
        yield
    assert planned


def operands(m, n, k, kinds):
    return operand(m, k, kind=kinds[0], device="cuda"), operand(n, k, kind=kinds[1], device="cuda")


def product(x, w, bias):
    """The result lies among NaN, which must stay so."""
    m, n = x.shape[0], w.shape[0]
    around = poisoned(m + 17, n + 16, device="cuda", dtype=F32)
    out = fb.gemm(x, w, bias=bias, out=around[1 : m + 1, 8 : n + 8]).clone()
    around[1 : m + 1, 8 : n + 8] = torch.nan
    assert around.isnan().all()
    return out


def check(x, w):
    bias = varied(w.shape[0], device="cuda")
    out = product(x, w, bias)
    assert_product(out, x, w, bias)
    return out


@pytest.mark.parametrize("partition", [USUAL, *UNUSUAL], ids=str)
@pytest.mark.parametrize("kinds", PRESETS, ids=str)
def test_any_size(kinds, partition):
    """From teams with no step to teams that reuse their stages, and a last CTA with one column of its own."""
    columns = partition.columns
    sizes = [(1, columns, 512), (7, columns + 1, 1536), (9, 3 * columns - 1, 2048), (16, 2 * columns + 24, 8704)]
    with forced(partition):
        for m, n, k in sizes:
            check(*operands(m, n, k, kinds))


@pytest.mark.parametrize("kinds", PRESETS, ids=str)
def test_it_is_chosen_where_it_fills_the_sms(kinds):
    x, w = operands(16, 224, 16384, kinds)
    with fb.options(processors=4):
        plan = fb.explain(fb.gemm, x, w)
        assert (plan.kernel, plan.tiles["ctas"]) == ("gemv", 4)
        check(x, w)


@pytest.mark.parametrize("kinds", OTHERS, ids=str)
def test_other_formats(kinds):
    with forced(USUAL):
        check(*operands(11, 250, 4864, kinds))


@pytest.mark.parametrize("kinds", PRESETS, ids=str)
def test_a_pair_whose_weights_lie_differently(kinds):
    (x, gate), (_, up) = (operands(13, 203, 2816, kinds) for _ in range(2))
    x, up = in_layout(x, "padded"), in_layout(up, "padded", "padded")
    if kinds is MXFP4:
        up.scale.view(torch.uint8)[5, 70] = 130  # too large to lift the elements, in the second weight alone
    out = tuple(poisoned(13, 203, device="cuda", dtype=F32) for _ in range(2))
    with forced(FOR_A_PAIR):
        fb.gemm(x, (gate, up), epilogue=fb.fuse(lambda gate, up: (gate, -up)), to=F32, out=out)
    assert_product(out[0], x, gate)
    assert_product(-out[1], x, up)


@pytest.mark.parametrize(
    ("epilogue", "partition"),
    [
        (EPILOGUES["gelu and residual"], UNUSUAL[0]),
        (EPILOGUES["broadcasts"], USUAL),
        (EPILOGUES["pair"], FOR_A_PAIR._replace(cluster=1)),
        (EPILOGUES["none"]._replace(to=fb.Calibrated("fp8_tensor", scale=0.75)), USUAL),
    ],
    ids=["residual", "broadcasts", "pair", "one scale"],
)
def test_epilogues(epilogue, partition):
    case = Case(Rows("dense", [13]), 347, 1024, epilogue, "cuda", MXFP4)
    with forced(partition):
        results = case.run()
    case.check(results)


@pytest.mark.parametrize("kinds", PRESETS, ids=str)
def test_every_scale_meets_every_element_exactly(kinds):
    """The codes of the scales count up by rows, so that the first CTA's e8m0 stay below 2 or just reach it.

    Above 252, an e8m0 scale takes some elements past the range of float32.
    """
    w, x = fb.QTensor.empty((256, 512), kinds[1], device="cuda"), F.pad(torch.eye(16), (0, 496)).to("cuda", BF16)
    w.data.copy_(torch.arange(256) % 8 * 0x22 + 0x10)
    if w.global_scale is not None:
        w.global_scale.fill_(1)
    for least in (0, 16, 17):
        w.scale.view(torch.uint8).copy_((torch.arange(256)[:, None] + least).clamp(max=252 if kinds is MXFP4 else 255))
        w.scale.view(torch.uint8)[255, 9] = 255
        expected = _reference.exact(x) @ _reference.exact(w).T
        assert expected[:, 255].isnan().all() and len(expected[:, 100].unique()) == 15
        with forced(USUAL):
            out = product(x, w, torch.zeros(256, device="cuda"))
        torch.testing.assert_close(out.double(), expected, rtol=0, atol=0, equal_nan=True)


def test_a_few_large_scales_among_small_ones():
    x, w = operands(16, 337, 4608, MXFP4)
    w.scale.view(torch.uint8).clamp_(max=127)
    for row, block, code in [(0, 0, 128), (111, 35, 129), (170, 70, 140), (336, 143, 135)]:
        w.scale.view(torch.uint8)[row, block] = code
    with forced(USUAL):
        check(x, w)


@pytest.mark.parametrize("kinds", PRESETS, ids=str)
def test_nan_and_infinity_stay_in_their_row_or_column_and_their_call(kinds):
    x, w = operands(16, 130, 2304, kinds)
    x[9, 17] = torch.nan
    w.scale.view(torch.uint8)[120, -1] = 255
    with forced(USUAL):
        assert check(x, w).isnan().sum() == 16 + 130 - 1
        assert check(x[:2], w).isnan().sum() == 2
        x[1, 2000] = torch.inf
        out = product(x[:2], w, torch.zeros(130, device="cuda"))
    assert_product(out[:1], x[:1], w)
    expected = (_reference.exact(x[1]) * _reference.exact(w)).sum(1)
    assert expected.isinf().any()
    torch.testing.assert_close(out[1].double(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("mode", ["off", "safe", "eager"])
def test_a_chain_gives_the_same_bits_each_time(mode):
    """Each product reads all that the one before it wrote, and overwrites what that one read."""
    n = 2304
    start, w = varied(2, 16, n, device="cuda", dtype=BF16), torch.randn(n, n, device="cuda") / n**0.5
    w, expected, rows = _reference.quantize(w, MXFP4[1]), start.clone(), start.clone()
    graph = torch.cuda.CUDAGraph()
    with forced(USUAL), fb.options(pdl=mode):
        for i in range(8):
            assert_product(fb.gemm(expected[i % 2], w, out=expected[1 - i % 2]), expected[i % 2], w)
        with torch.cuda.graph(graph):
            for i in range(8):
                fb.gemm(rows[i % 2], w, out=rows[1 - i % 2])
    for _ in range(50):
        rows.copy_(start)
        graph.replay()
        assert_same_bits(rows, expected)
