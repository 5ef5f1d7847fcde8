"""The Hopper kernel for a few rows of 16-bit floats by MXFP4 or NVFP4 weights."""

import pytest
from gemv_cases import FOR_A_PAIR, MXFP4, OTHERS, PRESETS, UNUSUAL, USUAL, forced
from mma_cases import check, operands
from product_cases import EPILOGUES, Case, Rows

import fewbits as fb

pytestmark = [pytest.mark.triton, pytest.mark.hopper]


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
