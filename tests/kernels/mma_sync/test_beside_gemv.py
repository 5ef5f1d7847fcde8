"""What `mma_gemm` and Hopper's GEMV must both do, since they dequantize alike."""

from functools import partial

import gemv_cases
import mma_cases
import pytest
import torch
import torch.nn.functional as F
from gemm_check import assert_product
from mma_cases import AWQ, BF16, F32, INT4, MXFP4, NVFP4, check, operands, product
from tensors import assert_same_bits, in_layout, poisoned, varied

import fewbits as fb
from fewbits import _reference
from fewbits._kernels.mma_sync.tiles import DENSE_TILES

pytestmark = [pytest.mark.triton, pytest.mark.gpu, pytest.mark.skipif(bool(torch.version.hip), reason="needs mma.sync")]
FLOATS = [MXFP4, NVFP4]


def gemv(*more, partition=gemv_cases.USUAL):
    return pytest.param(partial(gemv_cases.forced, partition), *more, marks=pytest.mark.hopper, id=f"gemv {more}")


def mma(*more, tile=3, splits=1):
    return pytest.param(partial(mma_cases.forced, DENSE_TILES[tile], splits), *more, id=f"mma_gemm {more}")


@pytest.mark.parametrize(
    ("forced", "kinds"),
    [
        *[gemv(kinds, partition=gemv_cases.FOR_A_PAIR) for kinds in FLOATS],
        *[mma(kinds, tile=tile, splits=2) for tile, kinds in [(2, MXFP4), (3, NVFP4), (7, AWQ)]],
    ],
)
def test_a_pair_whose_weights_lie_differently(forced, kinds):
    (x, gate), (_, up) = (operands(13, 203, 2816, kinds) for _ in range(2))
    x, up = in_layout(x, "padded"), in_layout(up, "padded", "padded")
    if kinds is MXFP4:
        up.scale.view(torch.uint8)[5, 70] = 130  # too large to lift the elements, in the second weight alone
    out = tuple(poisoned(13, 203, device="cuda", dtype=F32) for _ in range(2))
    with forced():
        fb.gemm(x, (gate, up), epilogue=fb.fuse(lambda gate, up: (gate, -up)), to=F32, out=out)
    assert_product(out[0], x, gate)
    assert_product(-out[1], x, up)


@pytest.mark.parametrize(("forced", "k"), [gemv(512), mma(512), mma(544)])  # the last has no whole words of scales
@pytest.mark.parametrize("kinds", FLOATS, ids=str)
def test_every_scale_meets_every_element_exactly(forced, k, kinds):
    """The codes of the scales count up by rows, so that a warp's or a CTA's e8m0 stay below 2 or just reach it.

    Above 252, an e8m0 scale takes some elements past the range of float32.
    """
    w, x = fb.QTensor.empty((256, k), kinds[1], device="cuda"), F.pad(torch.eye(16), (0, k - 16)).to("cuda", BF16)
    w.data.copy_(torch.arange(k // 2) % 8 * 0x22 + 0x10)
    if w.global_scale is not None:
        w.global_scale.fill_(1)
    for least in (0, 16, 17, 32, 33):
        w.scale.view(torch.uint8).copy_((torch.arange(256)[:, None] + least).clamp(max=252 if kinds is MXFP4 else 255))
        w.scale.view(torch.uint8)[255, 9] = 255
        expected = _reference.exact(x) @ _reference.exact(w).T
        assert expected[:, 255].isnan().all() and len(expected[:, 80].unique()) == 15
        with forced():
            out = product(x, w, torch.zeros(256, device="cuda"))
        torch.testing.assert_close(out.double(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("forced", [gemv(), mma()])
def test_a_few_large_scales_among_small_ones(forced):
    x, w = operands(16, 337, 4608, MXFP4)
    w.scale.view(torch.uint8).clamp_(max=127)
    for row, block, code in [(0, 0, 128), (111, 35, 129), (170, 70, 140), (336, 143, 135)]:
        w.scale.view(torch.uint8)[row, block] = code
    with forced():
        check(x, w)


@pytest.mark.parametrize(("forced", "kinds"), [*map(gemv, FLOATS), *map(mma, [INT4, *FLOATS])])
def test_nan_and_infinity_stay_in_their_row_or_column_and_their_call(forced, kinds):
    x, w = operands(16, 131, 2304, kinds)
    x[9, 17] = torch.nan
    if kinds is INT4:
        w.scale[120, -1] = torch.nan
    else:
        w.scale.view(torch.uint8)[120, -1] = 255
    with forced():
        assert check(x, w).isnan().sum() == 16 + 131 - 1
        assert check(x[:2], w).isnan().sum() == 2
        x[1, 2000] = torch.inf
        out = product(x[:2], w, torch.zeros(131, device="cuda"))
    assert_product(out[:1], x[:1], w)
    expected = (_reference.exact(x[1]) * _reference.exact(w)).sum(1)
    assert expected.isinf().any()
    torch.testing.assert_close(out[1].double(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("forced", [gemv(), mma(splits=4)])
@pytest.mark.parametrize("mode", ["off", "safe", "eager"])
def test_a_chain_gives_the_same_bits_each_time(forced, mode):
    """Each product reads all that the one before it wrote, and overwrites what that one read."""
    n = 2304
    start, w = varied(2, 16, n, device="cuda", dtype=BF16), torch.randn(n, n, device="cuda") / n**0.5
    w, expected, rows = _reference.quantize(w, MXFP4[1]), start.clone(), start.clone()
    graph = torch.cuda.CUDAGraph()
    with forced(), fb.options(pdl=mode):
        for i in range(8):
            assert_product(fb.gemm(expected[i % 2], w, out=expected[1 - i % 2]), expected[i % 2], w)
        with torch.cuda.graph(graph):
            for i in range(8):
                fb.gemm(rows[i % 2], w, out=rows[1 - i % 2])
    for _ in range(50):
        rows.copy_(start)
        graph.replay()
        assert_same_bits(rows, expected)
