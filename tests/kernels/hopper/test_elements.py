"""An element type that a GPU backend was not written for is passed on or refused, and never taken for another."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from offline import TARGETS
from planning import afresh, gemm_problem, operand
from tensors import assert_same_bits

import fewbits as fb
from fewbits._formats import ELEMENTS
from fewbits._ir import VALUE_TYPES
from fewbits._kernels.common import codecs
from fewbits._kernels.hopper.gemm import operands
from fewbits._kernels.hopper.gemm import plan as hopper
from fewbits._ops.core import backends

pytestmark = pytest.mark.triton
SM90, BF16 = TARGETS["sm90"], torch.bfloat16


@contextmanager
def new_type(name, storage, like="e2m1"):
    """A format of it."""
    element = replace(ELEMENTS[like], name=name, storage=storage)
    with mock.patch.dict(ELEMENTS, {name: element}), mock.patch.dict(VALUE_TYPES, {storage: "f32"}):
        yield fb.Format(name, (1, 128))


def explained(backend, call, *args, **kwargs):
    with mock.patch.multiple(backends, backend_for=lambda *_: backend, configured=lambda _: SM90), afresh():
        return fb.explain(call, *args, **kwargs)


def test_every_present_type_is_listed():
    assert {element.storage for element in ELEMENTS.values()} <= set(codecs.STORAGES) == set(VALUE_TYPES)
    assert {name for name, element in ELEMENTS.items() if element.bits <= 8} == set(operands.DEQUANTIZED_ELEMENTS)


@pytest.mark.parametrize(("rows", "kernel"), [(1, "mma_gemm"), (200, "wgmma_rs")])
def test_hopper_passes_a_clone_of_e2m1_to_the_portable_backend(rows, kernel):
    x = operand((rows, 1024), BF16)
    assert explained("hopper", fb.gemm, x, operand((512, 1024), "e2m1[1,128]")).kernel == kernel
    with new_type("twin", "e2m1") as format:
        plan = explained("hopper", fb.gemm, x, operand((512, 1024), format))
    assert plan.backend == "portable" and "do not dequantize twin, the element of w" in plan.reason


def test_the_clone_then_gives_the_bits_of_e2m1():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, w = (
        torch.randn(5, 256, device=device),  # in float32, so that both take one kernel
        fb.quantize(torch.randn(48, 256, device=device), "e2m1[1,128]"),
    )
    with new_type("twin", "e2m1") as format, fb.options(backend="portable"):
        assert_same_bits(fb.gemm(x, fb.QTensor(w.data, w.scale, format)), fb.gemm(x, w))


CALLS = {
    "dequantize": lambda explain, q: explain(fb.dequantize, q),
    "quantize": lambda explain, q: explain(fb.quantize, operand(q.shape, BF16), q.format),
    "reduce": lambda explain, q: explain(fb.reduce, q, "sum", 1),
    "gemv": lambda explain, q: explain(fb.gemm, operand((1, 1024), BF16), q),
    "gemm": lambda explain, q: explain(fb.gemm, operand((200, 1024), BF16), q),
    "activations": lambda explain, q: explain(fb.gemm, q, operand((512, 1024), "int4_1x128")),
    "result": lambda explain, q: explain(fb.gemm, operand(q.shape, BF16), operand(q.shape, BF16), to=q.format),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("backend", ["hopper", "portable"])
def test_a_type_without_a_codec_is_refused(backend, call):
    with new_type("lf4", "lf4") as format, pytest.raises(NotImplementedError, match=r"no codec for lf4; .* e2m1"):
        CALLS[call](partial(explained, backend), operand((512, 1024), format))


@pytest.mark.parametrize(("like", "rows"), [("e2m1", 1), ("e2m1", 200), ("e4m3", 200)])
def test_listing_a_type_does_not_make_hopper_take_it_for_an_integer(like, rows):
    listed = mock.patch.object(operands, "DEQUANTIZED_ELEMENTS", ["twin"])
    with new_type("twin", like, like) as format, listed, pytest.raises(KeyError, match="twin"):
        hopper.plan_gemm(gemm_problem(rows, 512, 1024, BF16, format), SM90)
