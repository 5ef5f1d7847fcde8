"""The kernel for 16-bit floats by 4-bit weights that every NVIDIA GPU from sm80 on has."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from gemm_check import assert_grouped, assert_product
from mma_cases import AWQ, BF16, F16, F32, INT4, MXFP4, NVFP4, OTHERS, PRESETS, forced
from product_cases import EPILOGUES, Case, Rows
from tensors import assert_same_bits, in_layout, operand, poisoned, relaid, varied

import fewbits as fb
from fewbits import _reference
from fewbits._kernels.mma_sync.tiles import DENSE_TILES, GROUPED_TILES
from fewbits._kernels.runtime.target import target_of

pytestmark = [pytest.mark.triton, pytest.mark.gpu]
NARROW, USUAL, TALL = DENSE_TILES[2], DENSE_TILES[3], DENSE_TILES[7]


@pytest.fixture(autouse=True)
def on_nvidia():
    if not target_of(torch.device("cuda", 0)).has_mma_sync:
        pytest.skip("needs mma.sync")


def operands(m, n, k, kinds):
    return operand(m, k, kind=kinds[0], device="cuda"), operand(n, k, kind=kinds[1], device="cuda")


def product(x, w, bias):
    """The result lies among NaN, which must stay so."""
    m, n = x.shape[0], w.shape[0]
    around = poisoned(m + 65, n + 16, device="cuda", dtype=F32)
    out = fb.gemm(x, w, bias=bias, out=around[1 : m + 1, 7 : n + 7]).clone()
    around[1 : m + 1, 7 : n + 7] = torch.nan
    assert around.isnan().all()
    return out


def check(x, w):
    bias = varied(w.shape[0], device="cuda")
    out = product(x, w, bias)
    assert_product(out, x, w, bias)
    return out


@pytest.mark.parametrize(("tile", "kinds"), list(zip(DENSE_TILES, itertools.cycle([*PRESETS, AWQ, INT4]))), ids=str)
def test_any_size(tile, kinds):
    """From splits with no step to stages that are used again, and a last CTA with one column."""
    rows = tile.rows if tile.rows < 64 else 131
    for m, n, k, splits in [(1, 3, 384, 4), (rows - 1, tile.w_rows + 1, 1664, 2), (rows, 3 * tile.w_rows - 1, 4224, 1)]:
        with forced(tile, splits):
            check(*operands(m, n, k, kinds))


@pytest.mark.parametrize("kinds", [MXFP4, NVFP4, *OTHERS], ids=str)
def test_other_formats_and_a_last_block_that_is_cut_short(kinds):
    """Rows of 2912 have no whole words of scales. What follows x and the scales is NaN."""
    x, w = operands(11, 251, 2912, kinds)
    with forced(USUAL, 2):
        check(in_layout(x, "padded"), in_layout(w, "padded", "padded"))


@pytest.mark.parametrize(
    ("tile", "kinds"), list(zip(GROUPED_TILES, [MXFP4, INT4, INT4, AWQ, NVFP4], strict=True)), ids=str
)
@pytest.mark.parametrize("layout", ["offs", "counts"])
def test_groups(tile, kinds, layout):
    """With one SM each CTA takes many tiles."""
    rows = Rows(layout, [3, 0, tile.rows + 1, 2 * tile.rows - 3, 0, 17], 70)
    x = operand(*rows.shape, 896, kind=kinds[0], device="cuda")
    w = operand(*rows.groups, 264, 896, kind=kinds[1], device="cuda")
    for num_sms in (1, None):
        with forced(tile, num_sms=num_sms):
            out = rows.multiply(x, w, out=poisoned(*rows.shape, 264, device="cuda", dtype=F32))
        assert_grouped(out, rows, x, w)


@pytest.mark.parametrize(
    ("tile", "w", "rows"),
    [
        (NARROW, "mxfp4", Rows("dense", [13])),
        (GROUPED_TILES[0], "int4_1x128", Rows("counts", [9, 0, 3], 2)),
        (GROUPED_TILES[-1], "int4_1x128", Rows("offs", [70, 0, 33], 2)),
    ],
    ids=["narrow", "low", "tall"],
)
def test_fp8_activations(tile, w, rows):
    if not target_of(torch.device("cuda", 0)).multiplies_fp8:
        pytest.skip("needs the conversion from FP8")
    x = operand(*rows.shape, 1664, kind="fp8_row", device="cuda")
    w = operand(*rows.groups, 136, 1664, kind=w, device="cuda")
    x.data.view(torch.uint8)[..., 1, 77] = 0x7F  # NaN
    with forced(tile):
        out = rows.multiply(x, w, out=poisoned(*rows.shape, 136, device="cuda", dtype=F32))
    assert_grouped(out, rows, x, w if rows.groups else w[None], narrow=False)


@pytest.mark.parametrize(("tile", "kinds"), [(NARROW, MXFP4), (USUAL, NVFP4), (TALL, AWQ)], ids=str)
def test_a_pair_whose_weights_lie_differently(tile, kinds):
    (x, gate), (_, up) = (operands(13, 203, 2816, kinds) for _ in range(2))
    x, up = in_layout(x, "padded"), in_layout(up, "padded", "padded")
    if kinds is MXFP4:
        up.scale.view(torch.uint8)[5, 70] = 130  # too large to lift the elements, in the second weight alone
    out = tuple(poisoned(13, 203, device="cuda", dtype=F32) for _ in range(2))
    with forced(tile, 2):
        fb.gemm(x, (gate, up), epilogue=fb.fuse(lambda gate, up: (gate, -up)), to=F32, out=out)
    assert_product(out[0], x, gate)
    assert_product(-out[1], x, up)


@pytest.mark.parametrize("layout", ["contiguous", "misaligned", "stepped"])
def test_narrow_parameters_in_any_layout(layout):
    x, w = operands(3, 251, 2336, AWQ)
    w.scale[::3] *= -1
    zero_point = relaid(w.zero_point, layout)
    with forced(USUAL):
        check(x, fb.QTensor(w.data, relaid(w.scale, layout), w.format, zero_point=zero_point))


@pytest.mark.parametrize(
    ("name", "rows", "tile"),
    [
        ("gelu and residual", Rows("dense", [13]), NARROW),
        ("broadcasts", Rows("offs", [5, 0, 20], 3), GROUPED_TILES[1]),
        ("quantized tensors", Rows("dense", [13]), USUAL),
        ("fp8", Rows("offs", [70, 2], 3), GROUPED_TILES[-1]),
        ("pair", Rows("counts", [9, 1], 3), GROUPED_TILES[0]),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_epilogues(name, rows, tile):
    case = Case(rows, 352, 1024, EPILOGUES[name], "cuda", (BF16, "e2m1[1,128]"))
    with forced(tile):
        results = case.run()
    case.check(results)


def test_a_result_with_several_blocks_in_a_tile():
    case = Case(Rows("dense", [13]), 352, 1024, EPILOGUES["fp8"]._replace(to="mxfp8"), "cuda", (BF16, "e2m1[1,128]"))
    with forced(USUAL, 2):
        results = case.run()
    case.check(results)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("element", ["int4", "uint4"])
def test_every_zero_point_meets_every_element_exactly(element, dtype):
    w = fb.QTensor.empty((16, 256), f"{element}[1,128]:zero_point=True", device="cuda")
    x = F.pad(torch.eye(16), (0, 240)).to("cuda", dtype)
    w.data.copy_(torch.arange(128) % 8 * 0x22 + 0x10)
    w.scale.fill_(3)
    w.zero_point.copy_(torch.arange(16)[:, None] - 8 * (element == "int4"))
    with forced(USUAL):
        out = fb.gemm(x, w, to=F32)
    assert len(out.unique()) == 31 and torch.equal(out.double(), _reference.exact(x) @ _reference.exact(w).T)


@pytest.mark.parametrize("k", [512, 544], ids=["words", "bytes"])
@pytest.mark.parametrize("kinds", [MXFP4, NVFP4], ids=str)
def test_every_scale_meets_every_element_exactly(kinds, k):
    """The codes of the scales count up by rows, so that a warp's e8m0 stay below 2 or just reach it.

    Above 252, an e8m0 scale takes some elements past the range of float32.
    """
    w, x = fb.QTensor.empty((256, k), kinds[1], device="cuda"), F.pad(torch.eye(16), (0, k - 16)).to("cuda", BF16)
    w.data.copy_(torch.arange(k // 2) % 8 * 0x22 + 0x10)
    if w.global_scale is not None:
        w.global_scale.fill_(1)
    for least in (0, 32, 33):
        w.scale.view(torch.uint8).copy_((torch.arange(256)[:, None] + least).clamp(max=252 if kinds is MXFP4 else 255))
        w.scale.view(torch.uint8)[255, 9] = 255
        expected = _reference.exact(x) @ _reference.exact(w).T
        assert expected[:, 255].isnan().all() and len(expected[:, 80].unique()) == 15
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
    x, w = operands(16, 131, 2176, kinds)
    x[9, 17] = torch.nan
    if kinds is INT4:
        w.scale[120, -1] = torch.nan
    else:
        w.scale.view(torch.uint8)[120, -1] = 255
    with forced(USUAL):
        assert check(x, w).isnan().sum() == 16 + 131 - 1
        assert check(x[:2], w).isnan().sum() == 2
        x[1, 2000] = torch.inf
        out = product(x[:2], w, torch.zeros(131, device="cuda"))
    assert_product(out[:1], x[:1], w)
    expected = (_reference.exact(x[1]) * _reference.exact(w)).sum(1)
    assert expected.isinf().any()
    torch.testing.assert_close(out[1].double(), expected, rtol=0, atol=0, equal_nan=True)


def test_a_row_has_the_same_bits_in_every_invariant_tile():
    x, w = operands(70, 192, 1152, MXFP4)
    with fb.options(backend="portable", batch_invariant=True):
        results = {m: fb.gemm(x[:m], w, to=F32) for m in (2, 9, 17, 70)}
        assert [fb.explain(fb.gemm, x[:m], w).tiles["m"] for m in results] == [8, 16, 32, 64]
    for m, result in results.items():
        assert_same_bits(result, results[70][:m])


@pytest.mark.parametrize("mode", ["off", "safe", "eager"])
def test_a_chain_gives_the_same_bits_each_time(mode):
    """Each product reads all that the one before it wrote, and overwrites what that one read."""
    n = 2304
    start, w = varied(2, 16, n, device="cuda", dtype=BF16), torch.randn(n, n, device="cuda") / n**0.5
    w, expected, rows = _reference.quantize(w, MXFP4[1]), start.clone(), start.clone()
    graph = torch.cuda.CUDAGraph()
    with forced(USUAL, 4), fb.options(pdl=mode):
        for i in range(8):
            assert_product(fb.gemm(expected[i % 2], w, out=expected[1 - i % 2]), expected[i % 2], w)
        with torch.cuda.graph(graph):
            for i in range(8):
                fb.gemm(rows[i % 2], w, out=rows[1 - i % 2])
    for _ in range(50):
        rows.copy_(start)
        graph.replay()
        assert_same_bits(rows, expected)
