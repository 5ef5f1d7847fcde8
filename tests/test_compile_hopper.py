"""Every tile of the Hopper GEMM compiles with each family of formats, fits, and has the main loop that it should."""

import re
from itertools import pairwise

import pytest
import torch
from offline import TARGETS, checked_kernels, machine_code, main_loops, product_problem, spills
from product_cases import BF16, FAMILIES, FP8

from fewbits._kernels import hopper
from fewbits._kernels.hopper.cost import DECODING_TILES, TILES, Choice

pytestmark = pytest.mark.triton
NATIVE = {"QGMMA": [FP8, FAMILIES["fp8 rows"]], "HGMMA": [BF16], "IGMMA": [FAMILIES["int8"]]}
# The weights decide the kernel, and each list is decoded in much the same way, so its pairings take turns.
DECODED = [
    ["fp8 weights", "int8 weights", "mxfp8"],
    ["int4 weights"],
    ["mxfp4", "nvfp4 weights", "mxfp4 weights", "nvfp4"],
]


def dense_cases():
    for i, tile in enumerate(TILES):
        yield from ((tile, kin[i % len(kin)], name, "dense", torch.bfloat16) for name, kin in NATIVE.items())
    for i, tile in enumerate(DECODING_TILES):
        yield from ((tile, FAMILIES[kin[i % len(kin)]], "HGMMA", "dense", torch.bfloat16) for kin in DECODED)


CASES = [
    *dense_cases(),
    (TILES[-1], FP8, "QGMMA", "offs", torch.bfloat16),
    (TILES[-1], FP8, "QGMMA", "offs", "fp8_1x128"),
    (TILES[-2], BF16, "HGMMA", "counts", "mxfp4"),
    (DECODING_TILES[-2], FAMILIES["mxfp4"], "HGMMA", "offs", "mxfp4"),
]


def built(tile, kinds, layout, to):
    pair = tile.w_boxes == 2 and (not tile.largest or isinstance(to, str))
    problem = product_problem(kinds, tile.x_rows, layout, pair, to)
    assert hopper.obstacle(problem) is None
    plan = hopper.plan_gemm(problem, TARGETS["sm90"], Choice(tile, 1))
    return machine_code(checked_kernels(TARGETS["sm90"], plan)[-1])


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0][:3]}{case[1]}{case[3:]}")
def test_hopper_gemm(compiler, case):
    tile, kinds, instruction, layout, to = case
    code = compiler(built, tile, kinds, layout, to)
    assert instruction in code and "UTMALDG" in code and "USETMAXREG" in code
    assert main_loops(code) and not any(spills(loop) for loop in main_loops(code))
    # One thread releases a stage for its whole warpgroup, so they must all have met since their wgmma ended.
    events = re.findall(r"WARPGROUP\.DEPBAR|BAR\.SYNC|SYNCS\.ARRIVE\.TRANS64\.A1T0", code)
    after_products = [later for event, later in pairwise(events) if event.startswith("WARPGROUP")]
    assert "BAR.SYNC" in after_products and not any(event.startswith("SYNCS") for event in after_products)
