"""Which products `mma_gemm` takes, and its machine code, checked without a GPU."""

import itertools
import re
from dataclasses import replace

import pytest
import torch
from mma_cases import AWQ, BF16, F32, INT4, MXFP4, NVFP4, OTHERS, PRESETS, plan_with
from offline import TARGETS, checked_kernels, compile_for, machine_code, main_loops, spills_in_main_loops
from planning import gemm_problem, operand, problem_of, product_problem

import fewbits as fb
from fewbits._kernels.mma_sync import plan as mma_sync
from fewbits._kernels.mma_sync.tiles import DENSE_TILES, GROUPED_TILES, RESERVED, TRITONS, smem_layout
from fewbits._ops.core.backends import plan_on

pytestmark = pytest.mark.triton
SM90, CARDS = TARGETS["sm90"], ["sm80", "sm86", "sm89", "sm120"]


@pytest.mark.parametrize("kinds", PRESETS + OTHERS, ids=str)
def test_every_row_count_has_a_tile_that_fits_each_card(kinds):
    for rows, layout in itertools.product((1, 9, 17, 33, 4096), ("dense", "offs")):
        problem = product_problem(kinds, rows, layout)
        for target in map(TARGETS.get, CARDS):
            tile, stages, resident, _ = mma_sync.chosen(problem, target)
            needed = smem_layout(mma_sync.stage_sizes(problem), tile, stages).total + TRITONS
            assert resident * (needed + RESERVED) <= target.shared_memory + RESERVED and tile.rows >= min(rows, 64)


@pytest.mark.parametrize(
    ("name", "backend", "most"),
    [("sm89", "portable", 4096), ("sm100", "portable", 64), ("sm90", "hopper", 16), ("gfx1201", "portable", 0)],
)
def test_the_rows_that_each_target_gives_it(name, backend, most):
    for rows in (1, 16, 17, 64, 65, 4096):
        plan = plan_on(gemm_problem(rows, 7168, 16384, *INT4), TARGETS[name], backend)
        assert plan.backend == backend and (plan.kernel == "mma_gemm") == (rows <= most)


def test_it_takes_fp8_activations_where_the_gpu_converts_them_and_has_no_wgmma():
    problem, backends = (
        gemm_problem(4, 512, 1024, "fp8_row", "mxfp4"),
        dict.fromkeys(CARDS, "portable") | {"sm90": "hopper"},
    )
    kernels = {name: plan_on(problem, TARGETS[name], backend).kernel for name, backend in backends.items()}
    assert [name for name, kernel in kernels.items() if kernel in ("mma_gemm", "gemv")] == ["sm89", "sm120"]


def test_hopper_passes_it_over_when_sms_are_to_be_left_free():
    plan = plan_on(gemm_problem(4, 7168, 16384, *INT4), SM90.limited_to(100), "hopper")
    assert plan.kernel != "mma_gemm" and plan.tiles["ctas"] <= 100


def test_under_batch_invariance_all_row_counts_sum_in_one_order():
    problems = [product_problem(INT4, rows, layout) for rows in (1, 16, 33, 999) for layout in ("dense", "offs")]
    plans = [plan_on(each, replace(TARGETS["sm86"], batch_invariant=True), "portable") for each in problems]
    assert {(each.kernel, each.tiles["k"], each.tiles["splits"]) for each in plans} == {("mma_gemm", 256, 1)}
    for name, backend in [("sm90", "hopper"), ("sm100", "portable")]:
        assert plan_on(problems[0], replace(TARGETS[name], batch_invariant=True), backend).kernel != "mma_gemm"


def test_other_kernels_have_the_rest():
    x, w = operand((4, 1024), BF16), operand((512, 1024), "int4_1x128")
    assert mma_sync.usable(problem_of(fb.gemm, x, w), SM90)
    problems = [
        *(gemm_problem(4, 512, 1024, *kinds) for kinds in [(BF16, "int8_row"), (F32, "nvfp4"), ("mxfp4", "mxfp4")]),
        *(gemm_problem(4, 512, 1024, BF16, each) for each in ("int4[1,16]", "int4[1,48]", "nf4[1,64]")),
        gemm_problem(4, 512, 1040, *NVFP4),
        gemm_problem(4, 512, 1024, "fp8_1x128", "int4_1x128"),
        *(problem_of(fb.gemm, x, w, to=to) for to in ("mxfp4", fb.Calibrated("int4[tensor]", scale=1.0))),
        *(problem_of(fb.gemm, each, w) for each in (operand((1024, 4), BF16).T, operand((4, 1028), BF16)[:, :1024])),
        problem_of(fb.gemm, operand((4, 1032), BF16)[:, 1:1025], w),
        problem_of(fb.gemm, fb.fuse(torch.relu, x), w),
        product_problem(INT4, 2, "offs", pair=True, to="fp8_1x128"),
    ]
    assert [i for i, problem in enumerate(problems) if mma_sync.usable(problem, SM90)] == []


def built(name, kinds, tile, layout, pair):
    problem, target = product_problem(kinds, tile.rows, layout, pair), TARGETS[name]
    plan = plan_with(problem, target, tile)
    (kernel,) = checked_kernels(target, plan)
    own = plan.launches[0].arguments[-2].smem.value.total
    assert kernel.metadata.shared <= own + TRITONS
    marked = f"\n{kernel.asm['ptx']}".split("mbarrier.init")[0]
    assert re.search(rf"\b{own - 8}\b", marked), "the kernel's own memory must come first, and end with its barrier"
    # With the tallest tiles, the addresses of so many parameters are cheaper to reload than to work out again.
    is_crowded = tile.rows == 64 and mma_sync.stage_sizes(problem).block <= 32
    assert spills_in_main_loops(kernel) <= 32 * is_crowded
    return machine_code(kernel)


def cases():
    """Hopper's are held to their digests. The other cards take turns."""
    for tile, kinds in zip(DENSE_TILES[:4], [INT4, MXFP4, NVFP4, AWQ], strict=True):
        yield "sm90", kinds, tile, "dense", kinds is MXFP4
    tiles = [(tile, "dense") for tile in DENSE_TILES] + [(tile, "offs") for tile in GROUPED_TILES]
    for i, ((tile, layout), kinds) in enumerate(zip(tiles, [*OTHERS, INT4, *PRESETS, INT4], strict=True)):
        yield CARDS[i % len(CARDS)], kinds, tile, layout, i % 3 == 0
    yield "sm89", ("fp8_row", "mxfp4"), DENSE_TILES[2], "dense", False
    yield "sm120", ("fp8_row", "int4_1x128"), GROUPED_TILES[-1], "offs", True


@pytest.mark.parametrize("case", list(cases()), ids=str)
def test_it_compiles(compiler, case):
    code = compiler(built, *case)
    assert not re.search(r"desc\[UR\d*[13579]\]", code), "ptxas has miscompiled a copy"
    # A stage is refilled only after the warps have met, and read only after every thread's copies have ended.
    (loop,) = main_loops(code)
    events = list(dict.fromkeys(re.findall(r"DEPBAR\.LE SB0|BAR\.SYNC|LDGSTS|LDSM", loop)))
    assert events[:2] == ["DEPBAR.LE SB0", "BAR.SYNC"] and len(events) == 4


def distinct_kernels(target):
    plans = [plan_on(gemm_problem(m, 7168, 16384, *INT4), target, "portable") for m in range(1, 600, 3)]
    return len({compile_for(target, plan.launches[0]).hash for plan in plans})


def test_all_row_counts_need_few_kernels(compiler):
    assert compiler(distinct_kernels, TARGETS["sm89"]) <= 5
