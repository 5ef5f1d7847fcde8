"""Every kernel compiles for its targets, without a GPU, into the code that it should."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from offline import TARGETS, compile_for, dequantize_problem, gemm_problem, machine_code, main_loops, quantize_problem

from fewbits._kernels import hopper, portable
from fewbits._kernels.hopper.cost import TILES, Choice
from fewbits._ops.backends import plan_for_target

pytestmark = pytest.mark.triton
MATRIX_INSTRUCTIONS = {
    "sm80": "HMMA",
    "sm89": "QMMA",
    "sm90": "QGMMA",
    "sm120": "QMMA",
    "gfx1201": "v_wmma_f32_16x16x16_fp8",
}


@pytest.fixture(scope="module")
def compiler():
    """Calls a function in a process where Triton compiles, and may be told that it has another GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        pool.submit(int).result()
    with pool:
        yield lambda function, *args: pool.submit(function, *args).result()


def built(name, planner, problem, *choice):
    """The machine code of each kernel in a plan, once it is known to fit the target."""
    codes = []
    for launch in planner(problem, TARGETS[name], *choice).launches:
        compiled = compile_for(TARGETS[name], launch)
        assert compiled.metadata.shared <= TARGETS[name].shared_memory
        codes.append(machine_code(compiled))
    return codes


def spills(code):
    return len(re.findall(r"\bSTL\b|\bLDL\b|scratch_store", code))


@pytest.mark.parametrize("tile", TILES, ids=lambda tile: f"{tile.x_rows}x{tile.w_rows}")
@pytest.mark.parametrize(
    "formats", [("fp8_1x128", "fp8_128x128", True), ("fp8_row", "fp8_tensor", False, torch.float32)], ids=str
)
def test_hopper_gemm(compiler, tile, formats):
    problem = gemm_problem(tile.x_rows, 4096, 7168, *formats)
    (code,) = compiler(built, "sm90", hopper.plan_gemm, problem, Choice(tile, 1))
    assert "QGMMA" in code and "UTMALDG" in code and "USETMAXREG" in code
    assert main_loops(code) and not any(spills(loop) for loop in main_loops(code))
    # One thread releases a stage for its whole warpgroup, so they must all have met since their wgmma ended.
    events = re.findall(r"WARPGROUP\.DEPBAR|BAR\.SYNC|SYNCS\.ARRIVE\.TRANS64\.A1T0", code)
    releases = [i for i, event in enumerate(events) if event.startswith("SYNCS")]
    assert releases and all(events[i - 1] == "BAR.SYNC" for i in releases)


@pytest.mark.parametrize("rows", [16, 128, 4096])
@pytest.mark.parametrize("name", TARGETS)
def test_portable_gemm(compiler, name, rows):
    (code,) = compiler(built, name, portable.plan_gemm, gemm_problem(rows, 4096, 7168, bias=True))
    # wgmma needs 64 rows, and sm90 has no other FP8 instruction.
    assert ("HMMA" if (name, rows) == ("sm90", 16) else MATRIX_INSTRUCTIONS[name]) in code


@pytest.mark.parametrize("x", [torch.bfloat16, torch.float32, "e5m2[1,32]"], ids=str)
@pytest.mark.parametrize("name", ["sm90", "sm120", "gfx1201"])
def test_portable_gemm_of_other_operands(compiler, name, x):
    assert len(compiler(built, name, portable.plan_gemm, gemm_problem(1001, 1001, 1001, x, "fp8_row"))) == 1


@pytest.mark.parametrize("format", ["fp8_tensor", "fp8_row", "fp8_1x128", "fp8_128x128"])
@pytest.mark.parametrize("name", ["sm89", "sm90", "sm120", "gfx1201"])
def test_casts(compiler, name, format):
    codes = compiler(built, name, portable.plan_quantize, quantize_problem((4096, 7168), format))
    assert ("E4M3" in codes[-1]) == (name in ("sm90", "sm120"))  # elsewhere the instruction is missing or unusable
    codes += compiler(built, name, portable.plan_dequantize, dequantize_problem((4096, 7168), format))
    for code in codes:
        assert re.search(r"LDG\.E\.(128|64)|_load_b(128|64)", code) and spills(code) == 0


def distinct_kernels(name, backend, n, k):
    launches = (plan_for_target(gemm_problem(m, n, k), TARGETS[name], backend).launches[0] for m in range(1, 4097))
    return len({compile_for(TARGETS[name], launch).hash for launch in launches})


@pytest.mark.parametrize(("name", "backend"), [("sm90", "hopper"), ("sm120", "portable")])
def test_all_row_counts_need_few_kernels(compiler, name, backend):
    assert compiler(distinct_kernels, name, backend, 2112, 7168) <= 8
