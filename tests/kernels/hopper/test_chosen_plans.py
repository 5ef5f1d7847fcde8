"""The benchmarks' shapes get the plans that they were timed with.

Any tile gives the right result, so no other test notices a planner that takes a slow one. After timing a change to the
planner on a GPU, write the file again with `pytest tests/kernels/hopper/test_chosen_plans.py --record-plans`.
"""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from offline import TARGETS
from planning import gemm_problem, operand, problem_of

import fewbits as fb
from benchmarks import dense, formats, grouped, layers
from fewbits._ops.core.backends import plan_on

pytestmark = pytest.mark.triton
PLANS = Path(__file__).with_name("plans.txt")
CARDS = {"H100": TARGETS["sm90"], "H200": replace(TARGETS["sm90"], bytes_per_ns=4814)}
BF16, FP8 = torch.bfloat16, ("fp8_1x128", "fp8_128x128")


def problems():
    shapes = [(m, n, k) for sizes in layers.LAYERS.values() for n, k in sizes for m in layers.ROWS]
    for shape in dict.fromkeys(shapes + dense.SHAPES):
        yield f"{shape} fp8", gemm_problem(*shape)
    for shape in formats.FEW_ROWS:
        for w in formats.WEIGHTS:
            yield f"{shape} bf16 by {w}", gemm_problem(*shape, BF16, w)
    for shape in formats.SHAPES:
        for x, w in formats.PAIRINGS:
            yield f"{shape} {x or 'bf16'} by {w}", gemm_problem(*shape, x or BF16, w)
    for groups, rows, n, k in grouped.SHAPES:
        for name, (x, w) in {"fp8": FP8, "bf16": (BF16, BF16)}.items():
            given = operand((sum(grouped.group_sizes(groups, rows)), k), x), operand((groups, n, k), w)
            yield (
                f"{groups, rows, n, k} grouped {name}",
                problem_of(fb.grouped_gemm, *given, operand((groups,), torch.int32)),
            )


def chosen():
    for name, problem in problems():
        for card, target in CARDS.items():
            plan = plan_on(problem, target, "hopper")
            yield f"{card} {name}: {plan.kernel} " + " ".join(f"{key}={value}" for key, value in plan.tiles.items())


@pytest.mark.always
def test_the_plans_are_those_that_were_timed(request):
    plans = list(chosen())
    if request.config.getoption("record_plans"):
        PLANS.write_text("\n".join(plans) + "\n")
    assert plans == PLANS.read_text().splitlines()
