"""Offsets past 2^31, and more rows than a grid's second axis can count."""

import pytest
import torch
from gemm_check import assert_product
from tensors import PRESETS, assert_same_bits, operand, varied

import fewbits as fb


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


@pytest.mark.parametrize("backend", [None, pytest.param("portable", marks=pytest.mark.gpu)])
def test_gemm_of_rows_far_apart(real_device, backend):
    x, w = (operand(3, 256, kind=kind, device=real_device) for kind in ("fp8_1x128", "fp8_128x128"))
    out = far_apart(torch.zeros(3, 3, dtype=torch.bfloat16, device=real_device))
    with fb.options(backend=backend if real_device.type == "cuda" else None):
        fb.gemm(
            fb.QTensor(far_apart(x.data), x.scale, x.format), fb.QTensor(far_apart(w.data), w.scale, w.format), out=out
        )
    assert_product(out, x, w)


@pytest.mark.parametrize("rows", [65_536, 262_141])
def test_the_last_of_many_rows(real_device, rows):
    x, w = varied(rows, 16, device=real_device), operand(16, 16, kind="fp8_128x128", device=real_device)
    for format in ("fp8_row", "fp8_1x128"):
        q = fb.quantize(x, format)
        assert_same_bits(q[-5:], fb.quantize(x[-5:], format))
        assert_same_bits(fb.dequantize(q)[-5:], fb.dequantize(q[-5:]))
        assert_product(fb.gemm(q, w), q, w)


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
