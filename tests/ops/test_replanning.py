"""What is kept from one row count or length to the next, and that it changes no kernel."""

import functools
import gc
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from offline import TARGETS, AbsentDriver
from planning import afresh, operand, planned_for
from triton.runtime import JITFunction, driver

import fewbits as fb
from fewbits import _ir
from fewbits._kernels.cpu.elementwise.tiling import choose
from fewbits._kernels.problems import NOTHING_TO_DO
from fewbits._kernels.problems.passes import collapsed
from fewbits._kernels.runtime.launch import ConstexprStruct
from fewbits._ops.core import backends, operation
from fewbits._ops.core.explain import plan_of
from fewbits._ops.core.operation import PlanCache, Prepared

BF16 = torch.bfloat16
GATED = fb.fuse(lambda gate, up: F.silu(gate) * up)


def shifted(shape, shift):
    """Off its alignment by `shift` elements, and with rows that much further apart."""
    return operand((*shape[:-1], shape[-1] + shift), BF16)[..., shift:]


def attention(queries, keys, shift, kind=None):
    k = operand((2, 2, keys, 128), kind) if kind else shifted((2, 2, keys, 128), shift)
    return plan_of(fb.attention, shifted((2, 8, queries, 128), shift), k, k, causal=True, window=300)


def gemm(x, w, pair=False, **kwargs):
    def plan(rows, shift):
        weight, bias = operand((2048, 1024), w), shifted((2048,), shift)
        inputs = shifted((rows, 1024), shift) if x is BF16 else operand((rows, 1024), x)
        if pair:
            return plan_of(fb.gemm, inputs, (weight, weight), epilogue=GATED, **kwargs)
        return plan_of(fb.gemm, inputs, weight, bias=bias, **kwargs)

    return plan


def grouped(rows, shift):
    x, w = operand((rows, 1024), "fp8_1x128"), operand((4, 512, 1024), "fp8_128x128")
    return plan_of(fb.grouped_gemm, x, w, operand((4,), torch.int32), bias=shifted((4, 512), shift))


def rms_norm(rows, shift):
    x = shifted((rows, 1024), shift)
    return plan_of(fb.rms_norm, x, operand((1024,), BF16), residual=x, to="fp8_1x128")


CALLS = {
    "w8a8": gemm("fp8_1x128", "fp8_128x128"),
    "w8a8 by row, gated": gemm("fp8_row", "fp8_row", pair=True, to="fp8_1x128"),
    "bf16": gemm(BF16, BF16),
    "w4a16": gemm(BF16, "int4_1x128"),
    "nvfp4": gemm(BF16, "nvfp4"),
    "grouped": grouped,
    "quantize": lambda rows, shift: plan_of(fb.quantize, shifted((rows, 1024), shift), "mxfp4"),
    "rms_norm": rms_norm,
    "decode": lambda keys, shift: attention(1, keys, shift),
    "decode from fp8": lambda keys, shift: attention(1, keys, shift, "fp8_row"),
    "prefill": lambda length, shift: attention(length, length, shift),
}


def kernels_of(plan):
    """The key under which Triton looks for each kernel, with all else that decides its launch."""
    keys = []
    with mock.patch.object(JITFunction, "_do_compile", lambda _, key, *rest: keys.append(key)):
        for launch in plan.launches:
            with mock.patch.object(launch, "pdl", "off"):  # since there is no PTX to check
                launch.compile()
    assert len(keys) == len(plan.launches) > 0
    launches = [(each.num_ctas, each.cluster, each.own_memory, repr(each.arguments)) for each in plan.launches]
    return plan.kernel, plan.tiles, plan.workspace, keys, launches


def differing_cases(name, target):
    """The sizes and shifts at which a plan made after many others is not one made from nothing."""
    target, call = TARGETS[target], CALLS[name]
    driver.set_active(AbsentDriver(target))
    sizes = [1, 2, 15, 16, 17, 64, 65, 127, 128, 129, 256, 300, 301, 513, 4096, 4100, 1 << 21]
    cases = [(size, shift) for size in sizes for shift in (0, 1, 8)]
    random.Random(0).shuffle(cases)
    with planned_for(target):
        with afresh():
            plans = [call(*case) for case in cases]
        kernels = {launch.kernel for plan in plans for launch in plan.launches}
        for kernel in kernels:  # of what other tests have compiled
            kernel.device_caches.clear()
        warm = [kernels_of(plan) for plan in plans]
        caches = [each for each in gc.get_objects() if type(each) is functools._lru_cache_wrapper and _is_ours(each)]
        assert len(caches) > 10
        differing = []
        for case, expected in zip(cases, warm, strict=True):
            for cache in caches:
                cache.cache_clear()
            for kernel in kernels:
                kernel.device_caches.clear()
            with afresh():
                differing += [case] * (kernels_of(call(*case)) != expected)
    return differing


def _is_ours(cache):
    """Those without a limit hold PTX and such, which is slow to write again."""
    return (
        cache.__module__.startswith("fewbits") and cache.cache_parameters()["maxsize"] and cache.__name__ != "shortlist"
    )


@pytest.mark.triton
@pytest.mark.parametrize("target", ["sm90", "gfx950"])
@pytest.mark.parametrize("name", CALLS)
def test_what_is_kept_changes_no_kernel_and_no_argument(compiler, name, target):
    assert compiler(differing_cases, name, target) == []


@pytest.mark.triton
@pytest.mark.parametrize("name", CALLS)
def test_a_new_size_builds_no_program_and_no_config(name):
    with planned_for(TARGETS["sm90"]), afresh():
        first = CALLS[name](1001, 0)
        with (
            mock.patch.object(_ir.Node, "__init__", side_effect=AssertionError),
            mock.patch.object(ConstexprStruct, "__post_init__", side_effect=AssertionError),
        ):
            second = CALLS[name](1003, 0)
    assert second is not first and second.kernel == first.kernel


def norm_plans(norm, width):
    """Of the forward pass and of the backward one, without the sum of the weight's terms."""
    x, plans, sound = torch.ones(3, width, requires_grad=True), [], backends.plan

    def plan(problem, context):
        plans.append((problem, sound(problem, context)))
        return NOTHING_TO_DO

    with afresh(), mock.patch.object(backends, "plan", plan):
        torch.autograd.grad(norm(x, torch.ones(width)), x, torch.ones(3, width))
    assert len(plans) == 2
    return plans


@pytest.mark.parametrize("norm", [fb.rms_norm, fb.layer_norm])
def test_every_width_shares_a_norms_cpu_kernels(norm):
    problems = [problem for width in (7, 100, 101, 4096) for problem, _ in norm_plans(norm, width)]
    assert len({choose(collapsed(problem)).variant for problem in problems}) == 2


def count_norm_kernels(norm):
    driver.set_active(AbsentDriver(TARGETS["sm90"]))
    with planned_for(TARGETS["sm90"]):
        plans = [plan for width in range(2064, 4096, 112) for _, plan in norm_plans(norm, width)]
    for plan in plans:
        plan.launches[0].kernel.device_caches.clear()
    return len({key for plan in plans for key in kernels_of(plan)[3]})


@pytest.mark.triton
@pytest.mark.parametrize("norm", [fb.rms_norm, fb.layer_norm])
def test_widths_that_share_a_tile_share_a_norms_gpu_kernels(compiler, norm):
    assert compiler(count_norm_kernels, norm) == 2


def test_a_row_lengths_reciprocal_is_the_same_in_float32_as_rounded_from_float64():
    lengths = torch.arange(1, 65537, dtype=torch.float64)
    assert torch.equal(torch.ones(65536) / lengths.float(), (1 / lengths).float())


def prepared():
    return Prepared(NOTHING_TO_DO, torch.device("cpu"), [], None)


def test_a_full_cache_forgets_one_plan_and_not_one_in_use(monkeypatch):
    monkeypatch.setattr(operation, "CALLS_KEPT", 4)
    x = torch.ones(40, 8)
    with afresh():
        plans = [plan_of(fb.dequantize, fb.fuse(torch.neg, x[:rows])) for rows in range(1, 5)]
        for rows in range(5, 40):
            assert plan_of(fb.dequantize, fb.fuse(torch.neg, x[:1])) is plans[0]
            plans.append(plan_of(fb.dequantize, fb.fuse(torch.neg, x[:rows])))
        for rows in (37, 38, 39):
            assert plan_of(fb.dequantize, fb.fuse(torch.neg, x[:rows])) is plans[rows - 1]
        assert plan_of(fb.dequantize, fb.fuse(torch.neg, x[:2])) is not plans[1]


def test_threads_share_a_cache_that_is_always_full(monkeypatch):
    monkeypatch.setattr(operation, "CALLS_KEPT", 8)
    cache = PlanCache()

    def use(seed):
        keys = random.Random(seed)
        for _ in range(1500):
            if found := cache.find(key := (keys.randrange(12), fb.Format("e4m3", (1, 32)))):
                found.is_used = True
            else:
                cache.add(key, prepared())

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(use, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert sum(cache.find((key, fb.Format("e4m3", (1, 32)))) is not None for key in range(12)) == 8
