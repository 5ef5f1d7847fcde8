"""Every tile of the Hopper GEMMs compiles with each family of formats, fits, and has the main loop that it should."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from offline import MORE_SPILLS, TARGETS, checked_kernels, machine_code, main_loops, spills
from planning import operand, problem_of, product_problem
from product_cases import BF16, FAMILIES, FP8

import fewbits as fb
from fewbits._kernels.hopper.gemm import plan as hopper
from fewbits._kernels.hopper.gemm.tile_configs import RS_TILES, SS_TILES, TileChoice

pytestmark = pytest.mark.triton
NATIVE = {"QGMMA": [FP8, FAMILIES["fp8 rows"]], "HGMMA": [BF16], "IGMMA": [FAMILIES["int8"]]}
# For each instruction. The pairings of a list take turns.
DEQUANTIZED = {
    "HGMMA": [
        [
            (torch.bfloat16, "int4_1x128"),
            FAMILIES["int4 weights"],
            (torch.bfloat16, "uint4[1,64]:scale=bf16:zero_point=True"),
        ],
        [
            *map(FAMILIES.get, ["mxfp4 weights", "fp8 weights", "nvfp4", "int8 weights", "mxfp8"]),
            (torch.bfloat16, "nf4[1,64]"),
        ],
    ],
    "QGMMA": [[("fp8_row", "int4_1x128"), ("fp8_row", "mxfp4"), ("fp8_1x128", "int4[1,64]")]],
}
WIDEST, WIDEST_PAIR = SS_TILES[-2:]


def dense_cases():
    for i, tile in enumerate(SS_TILES):
        for j, (name, kin) in enumerate(NATIVE.items()):
            splits = 1 + ((i + j) % 3 == 0 and not tile.staged)
            yield TileChoice(tile, splits), kin[i % len(kin)], name, "dense", torch.bfloat16
    for tiles, (name, lists) in zip(RS_TILES, DEQUANTIZED.items(), strict=True):
        for (i, tile), kin in product(enumerate(tiles), lists):
            layout = "offs" if tile.warpgroups == 2 and tile.rows not in hopper.DENSE_ROWS and i % 3 == 1 else "dense"
            kinds = kin[(i + i // 3) % (len(kin) if tile.warpgroups == 2 else 2)]
            yield TileChoice(tile, 1 + (i % 3 == 2)), kinds, name, layout, torch.bfloat16


CASES = [
    *dense_cases(),
    (TileChoice(WIDEST, 1), FP8, "QGMMA", "offs", torch.bfloat16),
    (TileChoice(WIDEST_PAIR, 1), FP8, "QGMMA", "offs", "fp8_1x128"),
    (TileChoice(WIDEST, 1), BF16, "HGMMA", "counts", "mxfp4"),
    (TileChoice(RS_TILES[0][-3], 1), FAMILIES["mxfp4 weights"], "HGMMA", "offs", "mxfp4"),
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
    assert main_loops(code) and sum(map(spills, main_loops(code))) <= MORE_SPILLS * (choice.tile.warpgroups == 3)
    # Where the assembler cannot keep products in flight, it waits after each instruction.
    in_a_sum = 1 if kinds == ("fp8_row", "mxfp4") else 2 if kinds[1] == "int4[1,64]" else 4
    assert all(in_a_sum * loop.count("WARPGROUP.DEPBAR") <= loop.count(instruction) for loop in main_loops(code))
    # Descriptors that are not in uniform registers are moved there before each instruction.
    assert all(loop.count("R2UR") < 4 for loop in main_loops(code))


def built_for_mxfp4(rows, layout):
    plan = hopper.plan_gemm(product_problem(FAMILIES["mxfp4"], rows, layout), TARGETS["sm90"])
    return machine_code(checked_kernels(TARGETS["sm90"], plan)[-1])


@pytest.mark.parametrize(("rows", "layout"), [(4096, "dense"), (9, "counts")])
def test_mxfp4_by_mxfp4_takes_fp8_instructions(compiler, rows, layout):
    code = compiler(built_for_mxfp4, rows, layout)
    assert "E5M2.E5M2" in code and "HGMMA" not in code and spills(code) < 40 + MORE_SPILLS


def built_with_odd_rows():
    x, w = operand((40, 7168), torch.bfloat16), operand((333, 7168), "uint4[1,32]:scale=f16:zero_point=True")
    plan = hopper.plan_gemm(problem_of(fb.gemm, x, w), TARGETS["sm90"])
    return machine_code(checked_kernels(TARGETS["sm90"], plan)[-1])


def test_parameters_out_of_alignment_are_copied_singly(compiler):
    code = compiler(built_with_odd_rows)
    assert "LDG.E.U8" in code and "LDG.E.U16" in code and not any(map(spills, main_loops(code)))


def built_with_residual():
    x, w = operand((4096, 7168), FP8[0]), operand((4096, 7168), FP8[1])
    bias, residual = operand((4096,), torch.bfloat16), operand((4096, 4096), torch.bfloat16)
    problem = problem_of(fb.gemm, x, w, bias=bias, epilogue=fb.fuse(lambda acc, r: F.gelu(acc) + r, residual))
    return machine_code(checked_kernels(TARGETS["sm90"], hopper.plan_gemm(problem, TARGETS["sm90"]))[-1])


def test_a_long_epilogue_hardly_spills(compiler):
    assert spills(compiler(built_with_residual)) < 40


def built_with_two_mx_results():
    x, w = operand((64, 416), torch.bfloat16), operand((352, 416), "e2m1[1,128]")
    problem = problem_of(fb.gemm, x, w, epilogue=fb.fuse(lambda acc: (acc, acc.relu())), to=("mxfp4", "mxfp8"))
    offered = hopper.choices(problem, card := TARGETS["sm90"])
    choice = max(
        (each for each in offered if each.tile.warpgroups == 3 and each.splits == 1), key=lambda c: c.tile.rows
    )
    (launch,) = (plan := hopper.plan_gemm(problem, card, choice)).launches
    return launch.shared_bytes(*checked_kernels(card, plan))


def test_three_warpgroups_leave_triton_room_to_change_layouts(compiler):
    assert compiler(built_with_two_mx_results) <= TARGETS["sm90"].shared_memory
