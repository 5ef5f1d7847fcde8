"""A call is the same after it has crossed `torch.library` as text."""

from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from planning import afresh

import fewbits as fb
from fewbits._kernels.problems import NOTHING_TO_DO
from fewbits._ops.core import backends, encoding
from fewbits._ops.core.operation import Operation
from fewbits._ops.gemm.backward import DgradCall, grouped_wgrad


def calls():
    x, index = torch.ones(4, 32, requires_grad=True), torch.zeros(4, 2, dtype=torch.int64)
    plain, odd = x.detach(), fb.QTensor.empty((4, 31), "int4[1,16]")
    given = fb.Calibrated("uint8[1,-1]:zero_point=True", scale=0.5, zero_point=torch.zeros(4, 1, dtype=torch.int32))
    fb.quantize(fb.fuse(lambda a, b: a * b + 2.5, odd, plain[:, :31]), given, generator=torch.Generator())
    fb.quantize(plain, ("nvfp4", "mxfp8"), sums=True)
    for y in (fb.glu(x, x, limit=7.0, alpha=1.7), fb.layer_norm(x, x[0], residual=x)[0], fb.softmax(x, 0)):
        torch.autograd.grad(y, x, plain)
    fb.reduce(index.int(), "sum", None, init=-3)
    fb.attention(*[plain[None, None]] * 3, causal=True, window=2, to="fp8_row")
    gate_up, down = torch.ones(2, 64, 32), torch.ones(2, 32, 32)
    fb.moe(fb.QTensor.empty((4, 32), "fp8_row"), gate_up, down.bfloat16(), index, index.float())
    fb.gemm(plain, (plain, plain), bias=(None, plain[:, 0]), epilogue=fb.fuse(lambda a, b: (F.silu(a), b)))
    grouped_wgrad(plain, plain, torch.zeros(2, dtype=torch.int32), torch.float16)


def test_calls_come_back_from_text_with_their_types():
    seen, run = [], Operation.__call__
    with (
        afresh(),
        mock.patch.object(backends, "plan", lambda *_: NOTHING_TO_DO),
        mock.patch.object(backends, "runs_on_host", lambda _: False),
        mock.patch.object(Operation, "__call__", lambda self, call, given: seen.append(call) or run(self, call, given)),
    ):
        calls()
    assert len({type(call) for call in seen}) == 14
    for call in seen:
        assert repr(encoding.from_text(encoding.to_text(call))) == repr(call)


def test_two_parts_cannot_share_a_name():
    with pytest.raises(TypeError, match="another part of a call is named DgradCall"):
        encoding.static(NamedTuple(DgradCall.__name__, []))
