"""An element type that the CPU's kernels were not written for is refused, and never taken for another."""

from dataclasses import replace

import pytest
import torch

import fewbits as fb
from fewbits._formats import ELEMENTS
from fewbits._ir import VALUE_TYPES
from fewbits._kernels.cpu.gemm import microkernels
from fewbits._kernels.cpu.jit.codecs import STORED


def new_type(monkeypatch, name, storage):
    """Zeros of a new 4-bit type. Each test has its own name for it, since plans are remembered."""
    monkeypatch.setitem(ELEMENTS, name, replace(ELEMENTS["e2m1"], name=name, storage=storage))
    monkeypatch.setitem(VALUE_TYPES, storage, "f32")
    return fb.QTensor(torch.zeros(32, 32, dtype=torch.uint8), torch.ones(32, 2), fb.Format(name, (1, 32)))


@pytest.mark.parametrize(
    "call",
    [
        fb.dequantize,
        lambda q: fb.quantize(torch.ones(32, 64), q.format),
        lambda q: fb.reduce(q, "sum", 1),
        lambda q: fb.softmax(q, 0),
        lambda q: fb.gemm(torch.ones(1, 64), q),
        lambda q: fb.gemm(q, torch.ones(20, 64)),
        lambda q: fb.gemm(torch.ones(1, 64), fb.fuse(lambda w: w.float(), q)),
    ],
)
def test_a_storage_without_a_codec_is_refused(call, monkeypatch):
    with pytest.raises(NotImplementedError, match=r"CPU's .* cannot convert lf4, but only .*e2m1"):
        call(new_type(monkeypatch, "lf4", "lf4"))


@pytest.mark.parametrize("rows", [1, 20])
def test_a_codec_alone_does_not_admit_a_type_to_the_microkernels(rows, monkeypatch):
    monkeypatch.setitem(STORED, "af4", STORED["e2m1"])
    for name, storage in (("af4", "af4"), ("sf4", "e2m1")):
        with pytest.raises(NotImplementedError, match=f"GEMMs cannot convert {name}"):
            fb.gemm(torch.ones(rows, 64), new_type(monkeypatch, name, storage))


def test_every_present_type_is_listed():
    assert {element.storage for element in ELEMENTS.values()} <= set(STORED) == set(VALUE_TYPES)
    assert {name for name, element in ELEMENTS.items() if element.bits <= 8} == set(microkernels.ELEMENTS)
