"""Offsets past 2^31, and more rows than a grid's second axis can count."""

import pytest
import torch
from gemm_check import assert_grouped, assert_product
from product_cases import BF16, FP8, Rows, whole_numbers
from tensors import PRESETS, assert_same_bits, operand, poisoned, varied

import fewbits as fb


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "portable"))])
def compiled_device(request):
    """Every backend, but never in the interpreter."""
    with fb.options(backend="portable" if request.param == "portable" else None):
        yield torch.device("cpu") if request.param == "cpu" else torch.device("cuda", 0)


def far_apart(tensor):
    """The same rows 2^30 elements apart. On the CPU the pages between them are never touched."""
    view = torch.empty_strided(tensor.shape, (1 << 30, 1), dtype=tensor.dtype, device=tensor.device)
    return view.copy_(tensor)


@pytest.mark.parametrize("format", PRESETS)
def test_casts_of_rows_far_apart(real_device, format):
    x = varied(3, 256, device=real_device, dtype=torch.bfloat16)
    expected = fb.quantize(x, format)
    q = fb.QTensor(far_apart(torch.zeros_like(expected.data)), torch.zeros_like(expected.scale), format)
    assert_same_bits(fb.quantize(far_apart(x), out=q), expected)
    assert_same_bits(fb.dequantize(q, out=far_apart(x)), fb.dequantize(expected, torch.bfloat16))


def with_data(x, change):
    return change(x) if isinstance(x, torch.Tensor) else fb.QTensor(change(x.data), x.scale, x.format)


@pytest.mark.parametrize("kinds", [FP8, (torch.bfloat16, "mxfp4")], ids=str)
def test_gemm_of_rows_far_apart(compiled_device, kinds):
    x, w = (operand(3, 256, kind=kind, device=compiled_device) for kind in kinds)
    out = far_apart(poisoned(3, 3, device=compiled_device))
    assert_product(fb.gemm(with_data(x, far_apart), with_data(w, far_apart), out=out), x, w)


def test_groups_and_an_epilogue_of_rows_far_apart(compiled_device):
    rows = Rows("offs", [2, 1])
    x = whole_numbers(3, 128, kind=FP8[0], device=compiled_device)
    w = whole_numbers(2, 32, 128, kind=FP8[1], device=compiled_device)
    added = varied(3, 32, device=compiled_device, dtype=torch.bfloat16)
    out, epilogue = far_apart(poisoned(3, 32, device=compiled_device)), fb.fuse(lambda a, d: a + d, far_apart(added))
    rows.multiply(with_data(x, far_apart), w, epilogue=epilogue, out=out)
    assert_same_bits(out, (rows.exact(x, w).float() + added).bfloat16())


@pytest.mark.parametrize(
    ("layout", "size", "kinds"), [("offs", 20, FP8), ("counts", 2, FP8), ("offs", 2, BF16)], ids=str
)
def test_the_last_of_many_large_experts(compiled_device, layout, size, kinds):
    """The other experts have no rows, so on the CPU their pages are never touched."""
    rows, depth = Rows(layout, [0] * 37 + [size]), 4096
    x = operand(*rows.shape, depth, kind=kinds[0], device=compiled_device)
    piece = operand(128, depth, kind=kinds[1], device=compiled_device)
    if isinstance(piece, torch.Tensor):
        w = piece.new_empty(38, 14336, depth)
        w[37].view(112, 128, depth).copy_(piece)
    else:
        w = fb.QTensor.empty((38, 14336, depth), piece.format, device=compiled_device)
        w.data[37].view(112, 128, depth).copy_(piece.data)
        w.scale[37] = piece.scale
    result = rows.multiply(x, w, out=poisoned(*rows.shape, 14336, device=compiled_device))
    if layout == "counts":
        result, x = result[37], x[37]
    for columns in result.split(128, -1):
        assert_product(columns, x, piece)


@pytest.mark.parametrize("rows", [65_536, 262_141])
def test_the_last_of_many_rows(compiled_device, rows):
    x, w = varied(rows, 16, device=compiled_device), operand(16, 16, kind="fp8_128x128", device=compiled_device)
    for format in ("fp8_row", "fp8_1x128"):
        q = fb.quantize(x, format)
        assert_same_bits(q[-5:], fb.quantize(x[-5:], format))
        assert_same_bits(fb.dequantize(q)[-5:], fb.dequantize(q[-5:]))
        assert_product(fb.gemm(q, w), q, w)


@pytest.mark.parametrize(
    "rows", [Rows("offs", [65_536, 196_605]), Rows("offs", [1, 0], 262_140), Rows("counts", [1, 131_071])], ids=str
)
def test_the_last_of_many_rows_in_groups(compiled_device, rows):
    x = operand(*rows.shape, 16, kind=FP8[0], device=compiled_device)
    w = operand(2, 16, 16, kind=FP8[1], device=compiled_device)
    out = poisoned(*rows.shape, 16, device=compiled_device)
    assert_grouped(rows.multiply(x, w, expected_rows=1, out=out), rows, x, w)  # the hint asks for the smallest tile


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "portable"])
def test_more_than_2_to_the_31_elements(backend):
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of GPU memory")
    x = torch.randn((1 << 21) + 256, 1024, device="cuda", dtype=torch.bfloat16)
    x[-1, -1] = 100
    small = operand(1024, 1024, kind="fp8_128x128", device="cuda")
    with fb.options(backend=backend):
        for format in PRESETS:
            q = fb.quantize(x, format)
            assert_same_bits(q[-256:], fb.quantize(x[-256:], format))
            assert_same_bits(fb.dequantize(q, torch.bfloat16)[-256:], fb.dequantize(q[-256:], torch.bfloat16))
        assert_product(fb.gemm(q, small)[-256:], q[-256:], small)
        assert_product(fb.gemm(small[:8], q)[:, -256:], small[:8], q[-256:])
    del x, q
    torch.cuda.empty_cache()
