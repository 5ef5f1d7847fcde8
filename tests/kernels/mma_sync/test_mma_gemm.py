"""The kernel for 16-bit floats by 4-bit weights that every NVIDIA GPU from sm80 on has."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from gemm_check import assert_grouped
from mma_cases import AWQ, BF16, F16, F32, INT4, MXFP4, NVFP4, OTHERS, PRESETS, check, forced, operands
from product_cases import EPILOGUES, Case, Rows
from tensors import assert_same_bits, in_layout, operand, poisoned, relaid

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


def test_a_row_has_the_same_bits_in_every_invariant_tile():
    x, w = operands(70, 192, 1152, MXFP4)
    with fb.options(backend="portable", batch_invariant=True):
        results = {m: fb.gemm(x[:m], w, to=F32) for m in (2, 9, 17, 70)}
        assert [fb.explain(fb.gemm, x[:m], w).tiles["m"] for m in results] == [8, 16, 32, 64]
    for m, result in results.items():
        assert_same_bits(result, results[70][:m])
