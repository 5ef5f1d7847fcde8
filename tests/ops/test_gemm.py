"""Every backend's GEMM is within its error bound of float64, in every element."""

import random

import pytest
import torch
from gemm_check import assert_product
from tensors import FLOATS, LAYOUTS, PRESETS, assert_same_bits, in_layout, operand, poisoned, relaid, varied

import fewbits as fb


def operands(m, n, k, device, x="fp8_1x128", w="fp8_128x128"):
    return operand(m, k, kind=x, device=device), operand(n, k, kind=w, device=device)


def check(x, w, bias=None, dtype=torch.float32, layout="contiguous"):
    out = relaid(poisoned(*x.shape[:-1], w.shape[0], device=x.device, dtype=dtype), layout)
    assert fb.gemm(x, w, bias=bias, out=out) is out
    assert_product(out, x, w, bias)
    return out


@pytest.mark.parametrize("m", [1, 2, 16, 17, 33, 64, 65, 129, 300])
def test_any_number_of_rows(device, m):
    check(*operands(m, 192, 576, device), varied(192, device=device), torch.bfloat16)


@pytest.mark.parametrize("k", [64, 192, 320, 576, 2112])
@pytest.mark.parametrize("n", [64, 192, 320, 576, 2112])
def test_off_the_block_grid(device, n, k):
    x, w = operands(1, n, k, device)
    if n * k > 2**20 and fb.explain(fb.gemm, x, w).backend == "portable" and device.type == "cpu":
        w = w[:320]  # the interpreter takes seconds for each hundred tiles
    check(x, w)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 7), (19, 131, 129), (70, 1, 300), (5, 130, 2051)], ids=str)
def test_odd_sizes(device, shape):
    check(*operands(*shape, device), varied(shape[1], device=device))


@pytest.mark.parametrize("m", [5, 140])
@pytest.mark.parametrize("w", PRESETS)
@pytest.mark.parametrize("x", PRESETS)
def test_every_pair_of_presets(device, x, w, m):
    check(*operands(m, 144, 272, device, x, w))


@pytest.mark.parametrize(
    ("x", "w"),
    [
        ("e5m2[1,128]", "e4m3[128,128]"),
        ("e4m3[1,128]", "e5m2[1,-1]"),
        ("e4m3[1,32]", "e4m3[16,64]"),
        ("e4m3[3,96]", "e4m3[100,192]"),
        ("e4m3[-1,256]", "e4m3[48,128]"),
    ],
)
def test_other_formats(device, x, w):
    check(*operands(21, 208, 528, device, x, w))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_plain_operands_are_not_quantized(device, dtype):
    for x, w in [(dtype, "fp8_128x128"), ("fp8_row", dtype), (dtype, dtype)]:
        check(*operands(20, 144, 272, device, x, w))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_result_dtypes(device, dtype):
    x, w = operands(150, 144, 256, device)
    bias = varied(144, device=device, dtype=dtype)
    assert_same_bits(fb.gemm(x, w, bias=bias, to=dtype), check(x, w, bias, dtype))
    assert fb.gemm(x, w).dtype == torch.bfloat16
    assert fb.gemm(varied(3, 256, device=device, dtype=dtype), w).dtype == dtype


@pytest.mark.parametrize("m", [3, 130])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_any_argument(device, layout, m):
    x, w = operands(m, 144, 272, device)
    bias = varied(144, device=device)
    check(in_layout(x, data=layout), w)
    check(x, in_layout(w, data=layout))
    check(in_layout(x, scale=layout), in_layout(w, scale=layout), relaid(bias, layout), layout=layout)


def test_broadcast_operands(device):
    x, w = operands(1, 144, 256, device)
    rows = fb.QTensor(x.data.expand(40, -1), x.scale.expand(40, -1), x.format)
    check(rows, w, varied(1, device=device).expand(144))
    check(x, fb.QTensor(w.data, w.scale[:1, :1].expand(2, 2), w.format))


def test_a_misaligned_view_after_an_aligned_call(device):
    x, w = operands(8, 64, 256, device)
    check(x, w)
    check(in_layout(x, "misaligned", "misaligned"), in_layout(w, "misaligned", "misaligned"), layout="misaligned")


def test_transposed_weights(device):
    x, w = operand(9, 192, kind="fp8_1x128", device=device), operand(192, 320, kind="fp8_128x128", device=device)
    check(x, w.mT)


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "padded"])
@pytest.mark.parametrize("kind", [*PRESETS, torch.bfloat16], ids=str)
def test_batch_axes(device, kind, layout):
    x, w = operand(2, 3, 5, 256, kind=kind, device=device), operand(48, 256, kind="fp8_128x128", device=device)
    check(in_layout(x, layout, layout), w, layout=layout)
    check(x[1, 2, 3], w)
    check(x[:, :, -1:], w)


@pytest.mark.parametrize("shape", [(0, 64, 128), (4, 0, 128), (4, 64, 0), (0, 0, 0)], ids=str)
@pytest.mark.parametrize("format", PRESETS)
def test_empty_gemms(device, format, shape):
    x, w = operands(*shape, device, format, format)
    bias = varied(shape[1], device=device)
    assert torch.equal(check(x, w, bias), bias.expand(shape[:2]))


def test_a_tile_wider_than_a_scale_block(device):
    ones = torch.ones(1, 64, device=device).to(torch.float8_e4m3fn)
    x, w = (fb.QTensor(ones, torch.tensor([[1.0, s]], device=device), fb.Format("e4m3", (1, 32))) for s in (2, 4))
    assert fb.gemm(x, w).item() == 288


@pytest.mark.parametrize("m", [1, 5, 200])
@pytest.mark.parametrize(("n", "k"), [(96, 160), (128, 80), (160, 160)])
def test_nothing_outside_the_tensors_is_used_or_written(device, m, n, k):
    x, w = (in_layout(q, "padded", "padded") for q in operands(m, n, k, device))
    frame = torch.full((m + 2, n + 32), 7.0, device=device, dtype=torch.bfloat16)
    out = frame[1:-1, 16:-16]
    assert_product(fb.gemm(x, w, out=out), x, w)
    out.fill_(7)
    assert (frame == 7).all()


@pytest.mark.parametrize("m", [4, 140])
def test_nan_reaches_its_own_outputs_alone(device, m):
    x, w = operands(m, 272, 384, device)
    x.data.view(torch.uint8)[1, 200] = 0x7F
    x.scale[m - 1, 2] = torch.nan
    w.data.view(torch.uint8)[3, 5] = 0xFF
    w.scale[2, 0] = torch.nan
    assert check(x, w).isnan().sum() == 2 * 272 + (m - 2) * (1 + 16)


@pytest.mark.parametrize("format", PRESETS)
def test_long_sums_accumulate_in_float32(device, format):
    # An accumulator of 14 bits would stop growing after the first term.
    x = torch.ones(2, 4096, device=device)
    x[:, 0], x[:, 1:128] = 448, 0
    q = fb.quantize(x, format, scale=1)
    assert (fb.gemm(q, q, to=torch.float32) == 448 * 448 + 4096 - 128).all()


@pytest.mark.parametrize("m", [3, 40])
def test_small_integers_are_exact_and_repeatable(device, m):
    x, w = (torch.randint(-4, 5, (rows, 4224)).float().to(device) for rows in (m, 80))
    qx = fb.quantize(x, "fp8_1x128", scale=2.0 ** torch.randint(-1, 2, (m, 33), device=device))
    qw = fb.quantize(w, "fp8_128x128", scale=2.0 ** torch.randint(-1, 2, (1, 33), device=device))
    for _ in range(3):
        assert torch.equal(fb.gemm(qx, qw, to=torch.float32), (x.double() @ w.double().T).float())


@pytest.mark.parametrize("seed", range(12))
def test_random_problems(device, seed):
    choose = random.Random(seed).choice
    m, n, k = choose([1, 7, 31, 100, 260]), choose([8, 48, 129, 272]), choose([16, 100, 384, 1040])
    x, w = operands(m, n, k, device, choose([*PRESETS, *FLOATS]), choose(PRESETS))
    layouts = [choose(["contiguous", choose(LAYOUTS)]) for _ in range(5)]
    bias = choose([None, varied(n, device=device, dtype=choose(FLOATS))])
    check(in_layout(x, *layouts[:2]), in_layout(w, *layouts[2:4]), bias, choose(FLOATS), layouts[4])


@pytest.mark.parametrize("format", PRESETS)
def test_a_huge_scale_may_meet_a_tiny_one(device, format):
    x, w = torch.full((3, 256), 1e35, device=device), torch.full((16, 256), 1e-30, device=device)
    check(fb.quantize(x, format), fb.quantize(w, format))
    check(fb.quantize(w, format), fb.quantize(x, format))
