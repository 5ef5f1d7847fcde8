"""What plans promise, checked without running them; and every Hopper plan, run."""

import itertools
from dataclasses import replace

import pytest
import torch
from conftest import IS_HOPPER
from gemm_check import assert_product
from offline import TARGETS, gemm_problem, plan_of
from tensors import PRESETS, assert_same_bits, assert_same_values, operand, poisoned, varied

import fewbits as fb
from fewbits import _reference
from fewbits._kernels import hopper, portable
from fewbits._kernels.hopper.plan import choices
from fewbits._kernels.problems import Gemm, Operand, strided
from fewbits._kernels.shared.target import target_of
from fewbits._ops.backends import plan_gemm_for

pytestmark = pytest.mark.triton
on_hopper = pytest.mark.skipif(not IS_HOPPER, reason="needs a Hopper GPU")


def problem_of(x, w, bias, out):
    return Gemm(*(Operand(strided(q.data), strided(q.scale), q.format) for q in (x, w)), strided(bias), strided(out))


def run_and_check(plan_for, x, w, dtype=torch.bfloat16):
    bias, out = varied(len(w), device=x.device), poisoned(len(x), len(w), device=x.device, dtype=dtype)
    for plan in plan_for(problem_of(x, w, bias, out)):
        plan.run(x.data, x.scale, w.data, w.scale, bias, out.fill_(torch.nan))
        assert_product(out, x, w, bias)


@pytest.mark.parametrize(("x", "w"), list(itertools.product(PRESETS, PRESETS)))
def test_multiples_of_16_stay_on_the_tuned_path(x, w):
    for m, n, k in itertools.product([1, 17, 4097], [16, 576], [16, 576, 2112]):
        assert plan_gemm_for(gemm_problem(m, n, k, x, w), TARGETS["sm90"], "hopper").backend == "hopper"


def test_an_awkward_problem_says_why_it_is_slower():
    plan = plan_gemm_for(gemm_problem(8, 64, 100), TARGETS["sm90"], "hopper")
    assert plan.backend == "portable" and "aligned to 16 bytes" in plan.reason


@pytest.mark.parametrize(("backend", "target"), [("hopper", "sm90"), ("portable", "sm120")])
def test_the_workspace_is_small_at_any_size(backend, target):
    for shape in itertools.product([1, 64, 128, 500, 1 << 20], [16, 1024, 1 << 18], [128, 7168, 1 << 22]):
        assert plan_gemm_for(gemm_problem(*shape), TARGETS[target], backend).workspace <= 16 << 20


def test_processors_limits_the_programs():
    plan = hopper.plan_gemm(gemm_problem(4096, 4096, 4096), TARGETS["sm90"].limited_to(100))
    assert plan.tiles["programs"] == 100


@on_hopper
@pytest.mark.parametrize(
    ("x", "w", "dtype"),
    [
        ("fp8_1x128", "fp8_128x128", torch.bfloat16),
        ("fp8_row", "fp8_row", torch.float32),
        ("fp8_128x128", "fp8_1x128", torch.float16),
    ],
)
@pytest.mark.parametrize("shape", [(3, 96, 160), (30, 160, 2192), (300, 272, 2064), (701, 1001, 400)], ids=str)
def test_every_hopper_plan(shape, x, w, dtype):
    m, n, k = shape
    x, w = operand(m, k, kind=x, device="cuda"), operand(n, k, kind=w, device="cuda")
    card = target_of(x.device)
    for target in (card, card.limited_to(3)):  # with three processors each program takes many tiles
        run_and_check(lambda p, t=target: [hopper.plan_gemm(p, t, choice) for choice in choices(p, t)], x, w, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sm80", "sm120", "gfx1201"])
def test_the_plans_of_other_targets_on_this_card(name):
    target, card = replace(TARGETS[name], vendor="cuda"), target_of(torch.device("cuda", 0))
    if card.shared_memory < target.shared_memory or not card.converts_fp8:
        pytest.skip("this card has less than that target")
    w = operand(272, 2192, kind="fp8_128x128", device="cuda")
    for m in (5, 100, 300):
        run_and_check(lambda p: [portable.plan_gemm(p, target)], operand(m, 2192, kind="fp8_1x128", device="cuda"), w)
    x = torch.arange(-32768, 32768, dtype=torch.int16, device="cuda").view(torch.bfloat16).view(512, 128)
    for format in ("fp8_1x128", "mxfp4"):
        q, out = fb.QTensor.empty(x.shape, format, device="cuda"), torch.empty_like(x)
        plan_of(target, fb.quantize, x, out=q).run(x, q.data, q.scale)
        assert_same_bits(q, _reference.quantize(x.cpu(), q.format))
        plan_of(target, fb.dequantize, q, out=out).run(q.data, q.scale, None, None, out)
        assert_same_values(out, _reference.dequantize(q.to("cpu"), out.dtype))
