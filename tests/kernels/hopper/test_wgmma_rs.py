"""`wgmma_rs` on a GPU: every tile, every way to decode an element, and every layout of scales and zero points."""

import pytest
import torch
from gemm_check import assert_grouped, assert_product
from planning import afresh, planned_by
from product_cases import Rows
from tensors import assert_same_bits, assert_same_values, operand, poisoned, relaid, varied
from torch.utils._pytree import tree_map

import fewbits as fb
from fewbits._formats import ELEMENTS, as_format, pack, raw, scale_shape
from fewbits._kernels.hopper.gemm import plan as hopper
from fewbits._kernels.hopper.gemm.tile_configs import RS_TILES, TileChoice
from fewbits._kernels.problems import Gemm
from fewbits._kernels.runtime.target import target_of

pytestmark = [pytest.mark.triton, pytest.mark.hopper]
BF16, F16 = torch.bfloat16, torch.float16
GROUPS = Rows("offs", [3, 0, 64, 65, 129, 20, 300, 90, 200], 70)
# Between them they have each kind of mainloop: a sum in the instruction, one or several in a step, and shifted blocks.
PAIRINGS = (
    [(BF16, "int4_1x128"), (BF16, "mxfp4"), (F16, "uint4[1,32]:scale=f16:zero_point=True"), (BF16, "fp8_128x128")],
    [("fp8_row", "int4_1x128"), ("fp8_row", "mxfp4"), ("fp8_1x128", "int4[1,64]")],
)


def quantized(*shape, kind):
    values = varied(*shape, device="cuda")
    return values.to(kind) if isinstance(kind, torch.dtype) else fb.quantize(values, kind)


def with_choice(choice, num_sms=None):
    def plan(problem, context):
        target = target_of(context.device).limited_to(num_sms)
        usable = hopper.wgmma_rs.usable(problem, target)
        return hopper.plan_gemm(problem, target, choice if choice in usable else None)

    return planned_by(Gemm, plan)


def tile_cases():
    for tiles, pairings in zip(RS_TILES, PAIRINGS, strict=True):
        for i, tile in enumerate(tiles):
            for j, layout in enumerate(
                ["dense", "split", "grouped"][: 2 + (tile.warpgroups == 2 and tile.rows not in hopper.DENSE_ROWS)]
            ):
                yield pytest.param(tile, layout, pairings[(i + j) % len(pairings)], id=f"{tile[:3]} {layout} {i}")


@pytest.mark.parametrize(("tile", "layout", "kinds"), list(tile_cases()))
def test_every_tile(tile, layout, kinds):
    rows = GROUPS if layout == "grouped" else Rows("dense", [2 * tile.rows + 3])
    x, w = quantized(*rows.shape, 2880, kind=kinds[0]), quantized(*rows.groups, 336, 2880, kind=kinds[1])
    zeros = tree_map(lambda part: torch.zeros_like(raw(part)).view(part.dtype), w)
    other = {
        "w": (zeros, w) if layout == "split" else (w, zeros),
        "epilogue": fb.fuse(lambda first, second: first + second),
    }
    arguments = other if tile.weights == 2 else {"w": w}
    with with_choice(TileChoice(tile, 1 + (layout == "split")), None if layout == "split" else 3), afresh():
        out = rows.multiply(x, **arguments, out=poisoned(*rows.shape, 336, device="cuda"))
    assert_grouped(out, rows, x, w if rows.groups else w[None])


def every_code(format, rows):
    """Each code at each place in 32 elements, beside scales of 1."""
    format = as_format(format)
    element, scale = ELEMENTS[format.element], torch.ones(scale_shape(format, (rows, 128)), device="cuda")
    codes = (torch.arange(rows, device="cuda")[:, None] + torch.arange(128, device="cuda") * 7).to(torch.uint8)
    if element.dtype.is_floating_point:  # a row with NaN or infinity would show nothing else
        codes = torch.where(codes.view(element.dtype).float().isfinite(), codes, 0)
    data = pack(codes & 15) if element.packed else codes.view(element.dtype)
    ends = (-128, 128) if element.packed else (int(element.min), int(element.max) + 1)
    zeros = torch.randint_like(scale, *ends).int() if format.zero_point else None
    return fb.QTensor(data, scale, format, zero_point=zeros)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("element", ["e4m3", "e5m2", "e2m1", "nf4", "int4", "uint4", "int8", "uint8"])
def test_every_code_is_decoded_exactly(element, dtype):
    has_zero_point = ELEMENTS[element].is_integer and (dtype == BF16) == element.startswith("int")
    for zero_point in {False, has_zero_point}:
        w, x = (
            every_code(fb.Format(element, (1, 64), zero_point=zero_point), 256),
            torch.eye(128, device="cuda").to(dtype),
        )
        assert fb.explain(fb.gemm, x, w).kernel == "wgmma_rs"
        assert_same_values(fb.gemm(x, w), fb.dequantize(w).to(dtype).T + 0.0)


@pytest.mark.parametrize("element", ["e2m1", "int4", "uint4"])
def test_every_code_is_exact_in_fp8(element):
    w, eye = every_code(fb.Format(element, (1, 32)), 256), torch.eye(128, device="cuda")
    x = fb.quantize(eye, "e5m2[tensor]", scale=1.0)
    assert "dequantized to float8" in fb.explain(fb.gemm, x, w).reason
    assert_same_values(fb.gemm(x, w, to=torch.float32), fb.dequantize(w).T + 0.0)


@pytest.mark.parametrize("x_kind", [BF16, F16, "fp8_row"], ids=str)
def test_mxfp4_is_exact_however_far_apart_its_scales_are(x_kind):
    """Each row of x reads one element, so no large block hides a small one."""
    w = fb.quantize(torch.randn(256, 256, device="cuda"), "mxfp4")
    w.scale.view(torch.uint8)[128:] = torch.randint(0, 250, (128, 8), dtype=torch.uint8)
    w.scale.view(torch.uint8)[:64] = torch.randint(100, 127, (64, 8), dtype=torch.uint8)
    w.scale.view(torch.uint8)[70, 5] = 255
    eye = torch.eye(256, device="cuda")
    x = (
        eye.to(x_kind)
        if isinstance(x_kind, torch.dtype)
        else fb.quantize(eye, x_kind, scale=torch.ones(256, device="cuda"))
    )
    assert_product(fb.gemm(x, w, to=torch.float32), x, w)


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "padded", "misaligned"])
@pytest.mark.parametrize("format", ["int4[1,32]", "uint4[1,128]:scale=bf16:zero_point=True", "nvfp4"])
def test_any_layout_of_negative_scales_and_zero_points(format, layout):
    x, w = operand(40, 1184, kind=BF16, device="cuda"), operand(272, 1184, kind=format, device="cuda")
    if format != "nvfp4":
        w.scale[::2, 1::3] *= -1
    scale, zero_point = (
        part if part is None else relaid(raw(part), layout).view(part.dtype) for part in (w.scale, w.zero_point)
    )
    w = fb.QTensor(w.data, scale, format, zero_point=zero_point, global_scale=w.global_scale)
    assert fb.explain(fb.gemm, x, w).kernel == "wgmma_rs"
    assert_product(fb.gemm(x, w), x, w)


@pytest.mark.parametrize(
    ("format", "rows"),
    [
        ("uint4[1,128]:scale=f16:zero_point=True", Rows("dense", [40])),
        ("uint4[1,32]:zero_point=True", Rows("offs", [3, 130], 7)),
        ("uint4[tensor]:zero_point=True", Rows("dense", [200])),
        ("int4[16,64]:zero_point=True", Rows("dense", [40])),
    ],
    ids=str,
)
def test_narrow_parameters_of_any_number_of_rows(format, rows):
    x, w = quantized(*rows.shape, 1280, kind=BF16), quantized(*rows.groups, 333, 1280, kind=format)
    assert fb.explain(fb.gemm, x, w[0] if rows.groups else w).kernel == "wgmma_rs"
    out = rows.multiply(x, w, out=poisoned(*rows.shape, 333, device="cuda"))
    assert_grouped(out, rows, x, w if rows.groups else w[None])


@pytest.mark.parametrize("kinds", [PAIRINGS[0][0], *PAIRINGS[1][:2]], ids=str)
def test_tiles_give_a_row_the_same_bits(kinds):
    x, w = operand(300, 2880, kind=kinds[0], device="cuda"), operand(336, 2880, kind=kinds[1], device="cuda")
    with fb.options(batch_invariant=True):
        whole = fb.gemm(x, w)
        for rows in (5, 40):
            assert_same_bits(fb.gemm(x[:rows], w), whole[:rows])


@pytest.mark.parametrize("rows", [Rows("dense", [300]), Rows("offs", [3, 130], 7), Rows("counts", [9, 2], 1)], ids=str)
def test_mxfp4_by_mxfp4_is_exact_in_fp8_however_far_apart_the_scales_of_x_are(rows):
    """Each row of w reads one element."""
    x = fb.quantize(torch.randn(*rows.shape, 640, device="cuda"), "mxfp4")
    codes = x.scale.view(torch.uint8)
    codes[..., 1:3, :], codes[..., 5, 3] = torch.randint(60, 190, (2, 20), dtype=torch.uint8), 255
    w = fb.quantize((torch.eye(640, device="cuda") + 0.0).expand(*rows.groups, 640, 640), "mxfp4")
    out = poisoned(*rows.shape, 640, device="cuda", dtype=torch.float32)
    assert fb.explain(fb.gemm, x, w[0] if rows.groups else w).kernel == "shift_x + wgmma_rs"
    assert_grouped(rows.multiply(x, w, out=out), rows, x, w if rows.groups else w[None], narrow=False)


def test_mxfp4_by_mxfp4_gives_the_rows_of_whole_tiles_their_own_bits():
    """Were the last tile to move back, its row with far-apart scales would change how the shared rows are summed."""
    x, w = quantized(600, 1280, kind="mxfp4"), quantized(256, 1280, kind="mxfp4")
    with fb.options(processors=1):
        before = fb.gemm(x, w, to=torch.float32)
        x.scale.view(torch.uint8)[-1, 0] = 60
        tile_rows = fb.explain(fb.gemm, x, w, to=torch.float32).tiles["m"]
        whole = 599 // tile_rows * tile_rows
        assert_same_bits(fb.gemm(x, w, to=torch.float32)[:whole], before[:whole])
