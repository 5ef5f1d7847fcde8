"""Which products the GEMV takes, and its machine code, checked without a GPU."""

import re
from dataclasses import replace

import pytest
import torch
from gemv_cases import BF16, F32, FOR_A_PAIR, MXFP4, OTHERS, PRESETS, UNUSUAL, USUAL
from offline import TARGETS, checked_kernels, compile_for, machine_code, main_loops, spills_in_main_loops
from planning import gemm_problem, operand, problem_of, product_problem

import fewbits as fb
from fewbits._kernels.hopper.gemm.gemv import plan as gemv
from fewbits._kernels.hopper.gemm.gemv.plan import most_tiles
from fewbits._ops.core.backends import plan_on

pytestmark = pytest.mark.triton
SM90, DEQUANTIZED = TARGETS["sm90"], "wgmma_rs"


def plan_for(m, n, k, kinds=MXFP4, target=SM90):
    return plan_on(gemm_problem(m, n, k, *kinds), target, "hopper")


@pytest.mark.parametrize("kinds", PRESETS + OTHERS, ids=str)
def test_it_takes_up_to_16_rows(kinds):
    one, most, more = (gemv.chosen(gemm_problem(m, 7168, 16384, *kinds), SM90) for m in (1, 16, 17))
    assert one == most and one in (USUAL, USUAL._replace(width=4)) and more is None
    assert [plan_for(m, 7168, 16384, kinds).kernel for m in (16, 17)] == ["gemv", DEQUANTIZED]


def test_it_leaves_weights_that_need_more_than_one_wave():
    assert [plan_for(16, n, 4096).kernel for n in (1024, 24576, 1 << 17)] == ["gemv", "gemv", "mma_gemm"]


def test_batch_invariance_keeps_it_out():
    plan = plan_for(16, 7168, 16384, target=replace(SM90, batch_invariant=True))
    assert (plan.kernel, plan.tiles["splits"]) == (DEQUANTIZED, 1)


def test_processors_limits_the_ctas():
    plans = {count: plan_for(16, 7168, 16384, target=SM90.limited_to(count)) for count in range(1, 133)}
    assert all(plan.tiles["ctas"] <= count for count, plan in plans.items())
    assert plans[64].kernel == "gemv"


def test_other_kernels_have_the_rest():
    x, w = operand((4, 1024), BF16), operand((512, 1024), "mxfp4")
    assert gemv.usable(problem_of(fb.gemm, x, w), SM90)
    residual, nv = operand((4, 512), "fp8_1x128"), operand((512, 1024), "nvfp4")
    loose_scales = fb.QTensor(w.data, operand((512, 33), w.scale.dtype)[:, :32], "mxfp4")
    two_global_scales = fb.QTensor(nv.data, nv.scale[:2], "e2m1[256,16]:scale=e4m3", global_scale=operand((2, 1), F32))
    problems = [
        *(gemm_problem(4, 512, 1024, *kinds) for kinds in [(BF16, "int8_row"), (F32, "nvfp4"), ("mxfp4", "mxfp4")]),
        *(gemm_problem(4, 512, 1024, BF16, each) for each in ("int4_1x128", "e2m1[1,128]", "e2m1[1,64]:scale=e8m0")),
        *(gemm_problem(4, n, k, *MXFP4) for n, k in [(15, 1024), (512, 1152)]),
        *(problem_of(fb.gemm, x, w, to=to) for to in ("mxfp8", fb.Calibrated("int4[tensor]", scale=1.0))),
        *(problem_of(fb.gemm, each, w) for each in (operand((1024, 4), BF16).T, operand((4, 1028), BF16)[:, :1024])),
        *(problem_of(fb.gemm, x, each) for each in (loose_scales, two_global_scales)),
        problem_of(fb.gemm, operand((4, 1032), BF16)[:, 1:1025], w),
        problem_of(fb.gemm, fb.fuse(torch.relu, x), w),
        problem_of(fb.gemm, x, w, epilogue=fb.fuse(lambda acc, other: acc + other, residual)),
        product_problem(MXFP4, 2, "offs"),
    ]
    assert [i for i, problem in enumerate(problems) if gemv.usable(problem, SM90)] == []


def built(kinds, partition, pdl="safe"):
    problem, target = product_problem(kinds, 16, pair=partition == FOR_A_PAIR), replace(SM90, pdl=pdl)
    assert partition in gemv.usable(problem, target)
    plan = gemv.plan_gemm(problem, target, partition)
    (kernel,) = checked_kernels(target, plan)
    own = plan.launches[0].arguments[-2].smem.value.total
    assert kernel.metadata.shared == own, "the kernel takes all of the shared memory for its own"
    meetings = re.findall(r"\bbar(?:rier)?(?:\.cta)?\.sync(?:\.aligned)?\s+0\b", kernel.asm["ptx"])
    assert len(meetings) == 1, "the epilogue must not wait for warps that have no tile"
    return machine_code(kernel), spills_in_main_loops(kernel)


@pytest.mark.parametrize(
    "case",
    [
        *((kinds, partition) for kinds in PRESETS for partition in (USUAL, FOR_A_PAIR)),
        *zip(OTHERS, [USUAL, *UNUSUAL], strict=True),
        (MXFP4, USUAL._replace(tiles=most_tiles(1, "eager"), cluster=1), "eager"),
    ],
    ids=str,
)
def test_it_compiles(compiler, case):
    code, spills = compiler(built, *case)
    assert not spills
    assert not re.search(r"desc\[UR\d*[13579]\]", code), "ptxas has miscompiled a copy"
    # A stage is refilled only after the team has met, and read only after every thread's copies have ended.
    (loop,) = main_loops(code)
    events = re.findall(r"DEPBAR\.LE SB0|BAR\.(?=SYNC|RED)|LDGSTS|LDS\.128", loop)
    assert list(dict.fromkeys(events)) == ["DEPBAR.LE SB0", "BAR.", "LDGSTS", "LDS.128"]


def distinct_kernels(kinds):
    plans = [plan_on(gemm_problem(m, 7168, 16384, *kinds, bias=True), SM90, "hopper") for m in range(1, 17)]
    assert {plan.kernel for plan in plans} == {"gemv"}
    return len({compile_for(SM90, plan.launches[0]).hash for plan in plans})


@pytest.mark.parametrize("kinds", PRESETS, ids=str)
def test_all_row_counts_share_one_kernel(compiler, kinds):
    assert compiler(distinct_kernels, kinds) == 1
