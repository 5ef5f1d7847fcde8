"""What plans promise, checked without running them; and every Hopper plan, run."""

import itertools
import random
from dataclasses import replace
from functools import cache, partial

import planning
import pytest
import torch
from gemm_check import assert_grouped, assert_product
from offline import TARGETS
from planning import afresh, gemm_problem, plan_of, planned_by
from product_cases import BF16, EPILOGUES, FAMILIES, FP8, Case, Rows
from tensors import PRESETS, assert_same_bits, assert_same_values, operand, poisoned, varied

import fewbits as fb
from fewbits import _reference
from fewbits._kernels.common.gemm.tile_coords import tile_order
from fewbits._kernels.hopper.gemm import plan as hopper
from fewbits._kernels.hopper.gemm.plan import choices
from fewbits._kernels.portable.gemm import plan as portable
from fewbits._kernels.problems import Gemm
from fewbits._kernels.runtime.target import target_of
from fewbits._ops.core.backends import plan_on

pytestmark = pytest.mark.triton


def for_every_plan(plans_for, run):
    """Calls `run` once for each plan of the product that it computes, with that plan in place of the chosen one."""
    plans, done = [], 0

    def plan(problem, site):
        plans[:] = plans or plans_for(problem)
        return plans[done]

    while done < max(len(plans), 1):
        with planned_by(Gemm, plan), afresh():
            run()
        done += 1


def in_turn(offered):
    """`wgmma_rs` offers every tile for any rows, so each problem takes a part of them."""
    return random.sample(offered, min(len(offered), 2)) if offered[0].tile.dequantizes else offered


@cache
def hopper_plans(problem):
    card = target_of(torch.device("cuda", 0))
    assert hopper.unsupported_reason(problem, card) is None
    # With three SMs each CTA takes many tiles.
    return [
        hopper.plan_gemm(problem, t, choice)
        for t in (card, card.limited_to(3))
        for choice in in_turn(choices(problem, t))
    ]


def run_and_check(plans_for, x, w, dtype=torch.bfloat16):
    bias, out = varied(len(w), device=x.device), poisoned(len(x), len(w), device=x.device, dtype=dtype)
    for_every_plan(plans_for, lambda: assert_product(fb.gemm(x, w, bias=bias, out=out.fill_(torch.nan)), x, w, bias))


@pytest.mark.parametrize(("x", "w"), list(itertools.product(PRESETS, PRESETS)))
def test_multiples_of_16_stay_on_the_tuned_path(x, w):
    for m, n, k in itertools.product([1, 17, 4097], [16, 576], [16, 576, 2112]):
        assert plan_on(gemm_problem(m, n, k, x, w), TARGETS["sm90"], "hopper").backend == "hopper"


def test_an_awkward_problem_says_why_it_is_slower():
    plan = plan_on(gemm_problem(8, 64, 100), TARGETS["sm90"], "hopper")
    assert plan.backend == "portable" and "aligned to 16 bytes" in plan.reason


def test_scales_too_far_apart_for_the_hopper_kernel_take_the_portable_one():
    x, w = planning.operand((8, 256), "fp8_1x128"), planning.operand((128, 256), "fp8_128x128")
    for stride, backend in [((1 << 30) - 4, "hopper"), (1 << 30, "portable")]:
        scale = planning.operand((2, stride), torch.float32)[:, :8].T
        problem = planning.problem_of(fb.gemm, fb.QTensor(x.data, scale, "fp8_1x128"), w)
        assert plan_on(problem, TARGETS["sm90"], "hopper").backend == backend


@pytest.mark.parametrize(("backend", "target"), [("hopper", "sm90"), ("portable", "sm120")])
def test_the_workspace_is_small_at_any_size(backend, target):
    for shape in itertools.product([1, 64, 128, 500, 1 << 20], [16, 1024, 1 << 18], [128, 7168, 1 << 22]):
        assert plan_on(gemm_problem(*shape), TARGETS[target], backend).workspace <= 16 << 20


@pytest.mark.parametrize("name", TARGETS)
def test_batch_invariant_plans_sum_in_one_order(name):
    target = replace(TARGETS[name], batch_invariant=True)
    for kinds in (BF16, *FAMILIES.values()):
        plans = [portable.plan_gemm(gemm_problem(m, 256, 7168, *kinds), target) for m in (1, 17, 257)]
        orders = {
            (each.tiles["splits"], each.tiles["k"], bool(each.launches[0].arguments[-2].swap_ab)) for each in plans
        }
        assert len(orders) == 1 and orders.pop()[0] == 1 and min(each.tiles["m"] for each in plans) >= 64


def test_clusters_fit_an_h100_in_one_wave():
    """The figures are the driver's, from `cuOccupancyMaxActiveClusters`."""
    room, sizes = {2: 132, 3: 117, 4: 120, 6: 102, 8: 120}, set()
    for m, n in itertools.product([1, 64, 128, 512], [512, 1024, 1280, 2112, 2816]):
        problem = gemm_problem(m, n, 7168)
        for choice in choices(problem, TARGETS["sm90"]):
            if choice.splits > 1:
                sizes.add(choice.splits)
                assert hopper.plan_gemm(problem, TARGETS["sm90"], choice).tiles["ctas"] <= room[choice.splits]
    assert sizes == set(room)


def test_the_reciprocals_of_a_tile_order_divide_exactly():
    for _ in range(2000):
        rows, columns = random.randrange(1, 100), random.randrange(1, 2 << random.randrange(25))
        for divisor, reciprocal in zip((32 * columns, rows % 32 or 32), tile_order(rows, columns, 32)[2:], strict=True):
            last = (2**31 - 1) // divisor * divisor
            assert reciprocal < 2**63
            assert all(4 * n * reciprocal >> 64 == n // divisor for n in (0, divisor - 1, divisor, last - 1, last))


def test_processors_limits_the_ctas():
    plan = hopper.plan_gemm(gemm_problem(4096, 4096, 4096), TARGETS["sm90"].limited_to(100))
    assert 80 < plan.tiles["ctas"] <= 100


@pytest.mark.hopper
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
    run_and_check(hopper_plans, x, w, dtype)


SIZES = [3, 2, 0, 64, 65, 129, 300]
LOOPS = [FP8, BF16, (torch.bfloat16, "e2m1[1,128]")]


def layout_for(epilogue, turn):
    """The layouts differ only in how a tile is found, so they take turns."""
    return ("offs", "counts")[(list(EPILOGUES).index(epilogue) + turn) % 2]


@pytest.mark.hopper
@pytest.mark.parametrize("name", EPILOGUES)
@pytest.mark.parametrize("kinds", LOOPS, ids=["fp8", "bf16", "dequantized"])
@pytest.mark.parametrize("grouped", [False, True], ids=["dense", "grouped"])
def test_every_hopper_plan_with_every_epilogue(grouped, kinds, name):
    in_groups = Rows(layout_for(name, LOOPS.index(kinds)), SIZES, 70)
    for rows in [in_groups] if grouped else [Rows("dense", [3]), Rows("dense", [203])]:
        case = Case(rows, 352, 416, EPILOGUES[name], "cuda", kinds)
        for_every_plan(hopper_plans, lambda case=case: case.check(case.run()))


@pytest.mark.hopper
@pytest.mark.parametrize("kinds", [FP8, BF16, FAMILIES["int8"], FAMILIES["mxfp4 weights"]], ids=str)
def test_a_long_gemm_goes_round_the_pipeline_many_times(kinds):
    rows = Rows("offs", [random.randrange(400) for _ in range(40)], 3)
    x, w = (
        operand(*rows.shape, 2208, kind=kinds[0], device="cuda"),
        operand(40, 1024, 2208, kind=kinds[1], device="cuda"),
    )
    assert_grouped(rows.multiply(x, w, out=poisoned(*rows.shape, 1024, device="cuda")), rows, x, w)


@pytest.mark.hopper
@pytest.mark.parametrize("n", [96, 128, 160])
def test_every_hopper_plan_where_a_tile_runs_over_n_and_k(n):
    case = Case(Rows("offs", [3, 2]), n, 160, EPILOGUES["none"]._replace(out_layout="padded"), "cuda")
    for_every_plan(hopper_plans, lambda: case.check(case.run()))


@pytest.mark.hopper
@pytest.mark.parametrize("n", [192, 320])
@pytest.mark.parametrize("rows", [Rows("offs", [3, 130], 70), Rows("dense", [203])], ids=["grouped", "dense"])
def test_no_hopper_plan_writes_past_n_where_a_block_of_scales_does(rows, n):
    x, w = (
        operand(*rows.shape, 256, kind=FP8[0], device="cuda"),
        operand(*rows.groups, n, 256, kind=FP8[1], device="cuda"),
    )
    wider, gelu = poisoned(*rows.shape, n + 128, device="cuda"), fb.fuse(lambda acc: torch.nn.functional.gelu(acc))

    def run():
        rows.multiply(x, w, epilogue=gelu, out=wider.fill_(torch.nan)[:, :n])
        assert wider[:, n:].isnan().all() and not wider[:, :n].isnan().any()

    for_every_plan(hopper_plans, run)


@pytest.mark.gpu
@pytest.mark.parametrize("name", EPILOGUES)
@pytest.mark.parametrize("expected", [16, 64, 300])
@pytest.mark.parametrize("grouped", [False, True], ids=["dense", "grouped"])
def test_every_portable_plan_with_every_epilogue(grouped, expected, name):
    layout = layout_for(name, expected == 64) if grouped else "dense"
    rows = Rows(layout, [expected - 3] if layout == "dense" else [expected - 3, 0, 1], 2)
    rows.multiply = partial(rows.multiply, **{} if layout == "dense" else {"expected_rows": expected})
    with fb.options(backend="portable", processors=2 if rows.groups else None):
        case = Case(rows, 352, 2192, EPILOGUES[name], "cuda")
        case.check(case.run())


def on_this_card(name):
    target, card = replace(TARGETS[name], vendor="cuda"), target_of(torch.device("cuda", 0))
    if card.shared_memory < target.shared_memory or not card.converts_fp8:
        pytest.skip("this card has less than that target")
    return target


def other_plans():
    """Each family on each target, and so each tile with a third of the families. The first has all of them."""
    for (i, name), (j, family) in itertools.product(enumerate(("sm80", "sm120", "gfx1201")), enumerate(FAMILIES)):
        for turn in range(3 if j == 0 else 1):
            yield name, family, (5, 100, 300)[(i + j + turn) % 3], "offs" if (i + j) % 4 == 3 else "dense"
    yield from [("sm120", "mxfp4", 300, "dense"), ("sm100", "mxfp8 by mxfp4", 5, "dense")]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "family", "m", "layout"), list(other_plans()))
def test_the_plans_of_other_targets_on_this_card(name, family, m, layout):
    """Where the card has no block-scaled instruction, Triton emulates it for MX."""
    target, kinds, card = on_this_card(name), FAMILIES[family], target_of(torch.device("cuda", 0))
    instruction = portable.instruction(*kinds, target).name
    if instruction == "block-scaled" and family == "nvfp4" and "e4m3" not in card.block_scales:
        pytest.skip("Triton 3.6 cannot emulate NVFP4")
    rows, k = Rows(layout, [m] if layout == "dense" else [2 * m - 1, 1]), 2304 if m == 5 else 2208
    x, w = (
        operand(*rows.shape, k, kind=kinds[0], device="cuda"),
        operand(*rows.groups, 272, k, kind=kinds[1], device="cuda"),
    )

    def run():
        out = rows.multiply(x, w, out=poisoned(*rows.shape, 272, device="cuda", dtype=torch.float32))
        assert_grouped(out, rows, x, w if rows.groups else w[None], narrow=instruction == "FP8")

    for_every_plan(lambda problem: [portable.plan_gemm(problem, target)], run)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sm80", "sm120", "gfx1201"])
def test_the_casts_of_other_targets_on_this_card(name):
    target = on_this_card(name)
    x = torch.arange(-32768, 32768, dtype=torch.int16, device="cuda").view(torch.bfloat16).view(512, 128)
    for format in ("fp8_1x128", "mxfp4"):
        q, out = fb.QTensor.empty(x.shape, format, device="cuda"), torch.empty_like(x)
        plan_of(target, fb.quantize, x, out=q).run(x, q.data, q.scale)
        assert_same_bits(q, _reference.quantize(x.cpu(), q.format))
        plan_of(target, fb.dequantize, q, out=out).run(q.data, q.scale, None, None, out)
        assert_same_values(out, _reference.dequantize(q.to("cpu"), out.dtype))
