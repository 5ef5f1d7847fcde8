"""Every kernel of the portable GEMM compiles for each target, fits it, and multiplies as its plan says."""

import itertools
import re
from dataclasses import replace

import pytest
import torch
import triton
from offline import TARGETS, checked_kernels, has_turn, main_loops, spills_in_main_loops
from planning import gemm_problem, operand, problem_of, product_problem
from product_cases import BF16, FAMILIES, FP8

import fewbits as fb
from fewbits._kernels.portable.gemm import plan as portable
from fewbits._kernels.runtime.target import Target

pytestmark = pytest.mark.triton
ROWS = (16, 64, 4096)  # one count for each tile
# A kernel takes over a second to compile, so the pairings of a kin take turns at its tiles.
KINS = {
    "FP8": ["fp8", "fp8 rows"],
    "MX and NVFP4": ["mxfp8", "mxfp4", "nvfp4", "mxfp8 by mxfp4"],
    "int8": ["int8"],
    "8-bit weights": ["fp8 weights", "int8 weights"],
    "4-bit weights": ["int4 weights", "mxfp4 weights", "nvfp4 weights"],
}


def _warp_level(start):
    types = {"FP8": r"e[45]m[23]\.e[45]m[23]", "int8": "s8.s8", "float16": "f16.f16", "bfloat16": "bf16.bf16"}
    return {name: rf"{start}\S*\.{each}\b" for name, each in types.items()}


MMA_SYNC = _warp_level("mma.sync") | {"block-scaled": r"mma\.sync\S*block_scale"}
MFMA = {"int8": r"v_mfma_i32_\w+_i8", "float16": r"v_mfma_f32_\w+_f16", "bfloat16": r"v_mfma_f32_\w+_bf16"}
WMMA = {"int8": r"v_wmma_\w+_iu8", "float16": r"v_wmma_\w+_f16", "bfloat16": r"v_wmma_\w+_bf16"}
# In PTX or in AMD's assembly.
INSTRUCTIONS = {
    "sm80": MMA_SYNC,
    "sm86": MMA_SYNC,
    "sm89": MMA_SYNC,
    "sm90": _warp_level("wgmma.mma_async"),
    "sm100": {"FP8": r"tcgen05\.mma\S*f8f6f4", "block-scaled": r"tcgen05\S*block_scale"}
    | {"int8": r"tcgen05\.mma\S*::i8|" + MMA_SYNC["int8"]}  # Triton 3.6 has only the older one
    | dict.fromkeys(("float16", "bfloat16"), r"tcgen05\.mma\S*::f16"),
    "sm120": MMA_SYNC,
    "gfx942": MFMA,
    "gfx950": MFMA | {"FP8": r"v_mfma_\w+_(f8f6f4|[fb][fp]8_[fb][fp]8)", "block-scaled": "v_mfma_scale"},
    "gfx1100": WMMA,
    "gfx1201": WMMA | {"FP8": r"v_wmma_\w+_fp8_fp8"},
}


def built(target, problem):
    """The instruction that the plan names, the kernel's text, and the spills in its main loop."""
    plan = portable.plan_gemm(problem, target)
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.disable_line_info = True  # which only costs time here
        (compiled,) = checked_kernels(target, plan)
    name = re.search(r"by (\S+) instructions", plan.reason)[1]
    return name, compiled.asm.get("ptx") or compiled.asm["amdgcn"], spills_in_main_loops(compiled)


def check(compiler, name, problem):
    instruction, text, spilled = compiler(built, TARGETS[name], problem)
    found = bool(re.search(INSTRUCTIONS[name][instruction], text))
    assert found, f"no {instruction} instruction among {set(re.findall(r'[a-z0-9_.]*mf?ma[_.][^ ]+', text))}"
    assert spilled == 0


def kernels():
    for (name, target), (kin, members) in itertools.product(TARGETS.items(), enumerate(KINS.values())):
        apart = ["nvfp4"] if "nvfp4" in members and "e4m3" in target.block_scales else []  # an instruction of its own
        for turns in filter(None, ([each for each in members if each not in apart], apart)):
            for (i, rows), (j, layout) in itertools.product(enumerate(ROWS), enumerate(("dense", "offs"))):
                if has_turn(name, kin + j):
                    yield name, turns[(i + j) % len(turns)], rows, layout


@pytest.mark.parametrize(("name", "family", "rows", "layout"), list(kernels()))
def test_every_kernel(compiler, name, family, rows, layout):
    check(compiler, name, product_problem(FAMILIES[family], rows, layout))


@pytest.mark.parametrize("name", TARGETS)
def test_those_are_all_the_tiles(name):
    assert sorted(itertools.chain(*KINS.values())) == sorted(FAMILIES)
    for kinds, layout in itertools.product(FAMILIES.values(), ("dense", "offs")):

        def tiles(counts, kinds=kinds, layout=layout):
            plans = (portable.plan_gemm(product_problem(kinds, rows, layout), TARGETS[name]) for rows in counts)
            return {(each.tiles["m"], each.tiles["n"], each.tiles["k"]) for each in plans}

        assert tiles([1, 17, 256, 257, 1 << 20]) == tiles(ROWS)


@pytest.mark.parametrize("name", [name for name in TARGETS if has_turn(name, 1)])
def test_a_pair_with_a_quantized_result(compiler, name):
    check(compiler, name, product_problem(FP8, 4096, "offs", pair=True, to="fp8_1x128"))


@pytest.mark.parametrize("name", ["sm100", "sm120", "gfx950"])
def test_a_block_scaled_pair(compiler, name):
    check(compiler, name, product_problem(FAMILIES["mxfp4"], 4096, "counts", pair=True, to="mxfp4"))


@pytest.mark.parametrize("name", ["sm120", "gfx1201"])
def test_plain_operands(compiler, name):
    check(compiler, name, product_problem(BF16, 4096, "counts"))


@pytest.mark.parametrize("name", ["sm90", "sm120", "gfx1201"])
def test_fused_operands(compiler, name):
    a, codes = operand((4096, 2048), torch.float16), operand((8, 768, 2048), torch.int8)
    w = fb.fuse(lambda codes, scale: codes * scale, codes, operand((8, 768, 1), torch.float16))
    problem = problem_of(fb.grouped_gemm, fb.fuse(lambda a, b: (a + b) / 2, a, a), w, operand((8,), torch.int32))
    assert re.search(INSTRUCTIONS[name]["float16"], compiler(built, TARGETS[name], problem)[1])


def instructions_for_each_product(problem):
    """In RDNA4's mainloop, less the waits."""
    (loop,) = main_loops(built(TARGETS["gfx1201"], problem)[1])
    names = re.findall(r"^\s+((?!s_wait|s_delay)[a-z]\w+)", loop, re.MULTILINE)
    assert not any(re.search(r"_load_[ui](8|16)", name) for name in names), "a tile is loaded by the element"
    return len(names) / sum(name.startswith("v_wmma") for name in names)


@pytest.mark.parametrize(("kinds", "rows", "most"), [(FP8, 4096, 6), ((torch.bfloat16, "int4_1x128"), 16, 48)], ids=str)
def test_rdna4_loads_whole_runs_and_dequantizes_briefly(compiler, kinds, rows, most):
    assert compiler(instructions_for_each_product, product_problem(kinds, rows)) <= most


def fits(target, problem):
    return len(checked_kernels(target, portable.plan_gemm(problem, target)))


@pytest.mark.parametrize(
    ("name", "x", "w", "k"),
    [
        ("sm90", torch.float32, "fp8_row", 1001),
        ("sm90", "int8_row", "int8_row", 1 << 17),
        ("sm90", torch.bfloat16, "nf4[1,64]", 1024),
        ("sm100", "nvfp4", "nvfp4", 1001),
        ("sm120", "mxfp4", "mxfp4", 1001),
        ("sm120", "e5m2[1,32]", "fp8_row", 1001),
        ("gfx950", "mxfp8", "mxfp4", 1001),
        ("gfx1201", torch.float32, "int4[1,16]:zero_point=True", 1001),
    ],
    ids=str,
)
def test_awkward_sizes(compiler, name, x, w, k):
    assert compiler(fits, TARGETS[name], gemm_problem(33, 1001, k, x, w)) == 1


@pytest.mark.always
@pytest.mark.parametrize(
    ("name", "x", "w", "rows"),
    [("sm89", torch.bfloat16, "int4[1,16]", 2), ("sm120", "mxfp4", "e4m3[1,16]", 70)],
    ids=str,
)
def test_a_step_of_16_codes_counts_each_once(compiler, name, x, w, rows):
    assert compiler(fits, TARGETS[name], gemm_problem(rows, 32, 96, x, w)) == 1


UNKNOWN = {
    "sm75": Target("cuda", 75, 32, 40, 65_536),
    "sm121": Target("cuda", 121, 32, 48, 101_376),
    "gfx1030": Target("hip", "gfx1030", 32, 40, 65_536),
}


@pytest.mark.parametrize("family", ["int8", "mxfp4"])
@pytest.mark.parametrize("name", UNKNOWN)
def test_a_gpu_outside_the_table_gets_a_plan_that_compiles(compiler, name, family):
    assert compiler(fits, UNKNOWN[name], product_problem(FAMILIES[family], 16)) == 1


@pytest.mark.parametrize("target", [replace(TARGETS["sm120"], arch=150), replace(TARGETS["gfx1201"], arch="gfx1500")])
def test_a_later_gpu_is_not_trusted_with_block_scales(target):
    for kinds in FAMILIES.values():
        assert portable.instruction(*kinds, target).name != "block-scaled"


@pytest.mark.parametrize(
    ("family", "native_on"),
    [
        ("fp8", "sm89 sm90 sm100 sm120 gfx950 gfx1201"),
        ("mxfp8", "sm100 sm120 gfx950"),
        ("mxfp4", "sm100 sm120 gfx950"),
        ("nvfp4", "sm100 sm120"),
        ("int8", " ".join(TARGETS)),
        ("mxfp4 weights", ""),
    ],
)
def test_where_each_family_is_native(family, native_on):
    native = [name for name, target in TARGETS.items() if portable.instruction(*FAMILIES[family], target).native]
    assert native == native_on.split()


@pytest.mark.parametrize(("name", "format"), [("sm120", "e4m3[1,48]"), ("sm90", "int8[1,96]:zero_point=True")])
def test_a_fused_operand_whose_blocks_straddle_steps_fits(compiler, name, format):
    w = fb.fuse(lambda values: values.bfloat16(), operand((512, 960), format))
    instruction, _, _ = compiler(built, TARGETS[name], problem_of(fb.gemm, operand((512, 960), torch.bfloat16), w))
    assert instruction == "bfloat16"
