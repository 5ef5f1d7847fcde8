"""Every tile of the Hopper GEMMs compiles with each family of formats, fits, and has the main loop that it should."""

import re
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from offline import TARGETS, checked_kernels, machine_code, main_loops, spills
from planning import operand, problem_of, product_problem
from product_cases import BF16, FAMILIES, FP8

import fewbits as fb
from fewbits._kernels.hopper.gemm import plan as hopper
from fewbits._kernels.hopper.gemm.tile_configs import RS_TILES, SS_TILES, TileChoice

pytestmark = pytest.mark.triton
NATIVE = {"QGMMA": [FP8, FAMILIES["fp8 rows"]], "HGMMA": [BF16], "IGMMA": [FAMILIES["int8"]]}
# The weights decide the kernel, and each list is dequantized in much the same way, so its pairings take turns.
DEQUANTIZED = [
    ["fp8 weights", "int8 weights", "mxfp8"],
    ["int4 weights"],
    ["mxfp4", "nvfp4 weights", "mxfp4 weights", "nvfp4"],
]
WIDEST, WIDEST_PAIR = SS_TILES[-2:]


def dense_cases():
    for i, tile in enumerate(SS_TILES):
        for j, (name, kin) in enumerate(NATIVE.items()):
            splits = 1 + ((i + j) % 3 == 0 and not tile.staged)
            yield TileChoice(tile, splits), kin[i % len(kin)], name, "dense", torch.bfloat16
    for i, tile in enumerate(RS_TILES):
        yield from (
            (TileChoice(tile, 1), FAMILIES[kin[i % len(kin)]], "HGMMA", "dense", torch.bfloat16) for kin in DEQUANTIZED
        )


CASES = [
    *dense_cases(),
    (TileChoice(WIDEST, 1), FP8, "QGMMA", "offs", torch.bfloat16),
    (TileChoice(WIDEST_PAIR, 1), FP8, "QGMMA", "offs", "fp8_1x128"),
    (TileChoice(WIDEST, 1), BF16, "HGMMA", "counts", "mxfp4"),
    (TileChoice(RS_TILES[-2], 1), FAMILIES["mxfp4"], "HGMMA", "offs", "mxfp4"),
]


def built(choice, kinds, layout, to):
    problem = product_problem(kinds, choice.tile.rows, layout, choice.tile.weights == 2, to)
    assert hopper.unsupported_reason(problem, TARGETS["sm90"]) is None
    plan = hopper.plan_gemm(problem, TARGETS["sm90"], choice)
    return machine_code(checked_kernels(TARGETS["sm90"], plan)[-1])


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0].tile[:3]}/{case[0].splits}{case[1]}{case[3:]}")
def test_hopper_gemm(compiler, case):
    choice, kinds, instruction, layout, to = case
    code = compiler(built, choice, kinds, layout, to)
    assert instruction in code and "UTMALDG" in code and "USETMAXREG" in code
    assert main_loops(code) and not any(spills(loop) for loop in main_loops(code))
    # Where the assembler cannot keep products in flight, it waits after each instruction.
    assert all(4 * loop.count("WARPGROUP.DEPBAR") <= loop.count(instruction) for loop in main_loops(code))
    if not choice.tile.dequantizes:
        # Descriptors that are not in uniform registers are moved there before each instruction.
        assert all(loop.count("R2UR") < 4 for loop in main_loops(code))
    if choice.tile.dequantizes:
        # One thread releases a stage for its whole warpgroup, so they must all have met since their wgmma ended.
        events = re.findall(r"WARPGROUP\.DEPBAR|BAR\.SYNC|SYNCS\.ARRIVE\.TRANS64\.A1T0", code)
        after_products = [later for event, later in pairwise(events) if event.startswith("WARPGROUP")]
        assert "BAR.SYNC" in after_products and not any(event.startswith("SYNCS") for event in after_products)


def built_with_residual():
    x, w = operand((4096, 7168), FP8[0]), operand((4096, 7168), FP8[1])
    bias, residual = operand((4096,), torch.bfloat16), operand((4096, 4096), torch.bfloat16)
    problem = problem_of(fb.gemm, x, w, bias=bias, epilogue=fb.fuse(lambda acc, r: F.gelu(acc) + r, residual))
    return machine_code(checked_kernels(TARGETS["sm90"], hopper.plan_gemm(problem, TARGETS["sm90"]))[-1])


def test_a_long_epilogue_hardly_spills(compiler):
    assert spills(compiler(built_with_residual)) < 40
