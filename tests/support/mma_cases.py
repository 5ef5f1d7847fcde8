"""Formats that `mma_gemm` takes, a way to choose its tile, and checked products on a GPU."""

from contextlib import contextmanager

import torch
from gemm_check import assert_product
from planning import afresh, planned_by
from tensors import operand, poisoned, varied

import fewbits as fb
from fewbits._kernels.mma_sync import plan as mma_sync
from fewbits._kernels.problems import Gemm
from fewbits._ops.core import backends

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
INT4, MXFP4, NVFP4 = PRESETS = [(BF16, "int4_1x128"), (BF16, "mxfp4"), (BF16, "nvfp4")]
AWQ = (F16, "uint4[1,32]:scale=f16:zero_point=True")
OTHERS = [
    AWQ,
    (BF16, "int4[1,64]:scale=bf16:zero_point=True"),
    (F16, "nvfp4"),
    (BF16, "uint4[1,-1]:zero_point=True"),
    (F16, "int4[128,96]"),
    (BF16, "e2m1[1,256]"),
    (F16, "mxfp4"),
    (BF16, "e2m1[1,64]:scale=e8m0"),
]


def plan_with(problem, target, tile, splits=1):
    (choice,) = (each for each in mma_sync.usable(problem, target) if each.tile == tile)
    return mma_sync.plan_gemm(problem, target, choice._replace(splits=splits), "portable")


@contextmanager
def forced(tile, splits=1, num_sms=None):
    """Makes every product take that tile."""
    planned = []

    def plan(problem, site):
        planned.append(problem)
        return plan_with(problem, backends.configured(site).limited_to(num_sms), tile, splits)

    with planned_by(Gemm, plan), afresh():
        yield
    assert planned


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
