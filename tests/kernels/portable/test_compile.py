"""Every kernel compiles for its targets, without a GPU, into the code that it should."""

import re
from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from offline import TARGETS, checked_kernels, compile_for, machine_code, spills
from planning import gemm_problem, plan_of

import fewbits as fb
from fewbits._formats import PRESETS, as_format
from fewbits._kernels.hopper.gemm import plan as hopper
from fewbits._kernels.portable.gemm import plan as portable
from fewbits._ops.cast.search import trials
from fewbits._ops.core.backends import plan_on
from fewbits._ops.core.explain import explainable

pytestmark = pytest.mark.triton


def checked_code(name, plan):
    return [machine_code(compiled) for compiled in checked_kernels(TARGETS[name], plan)]


def built(name, planner, problem, *choice, pdl="safe"):
    return checked_code(name, planner(problem, replace(TARGETS[name], pdl=pdl), *choice))


def eager_gemms():
    problem = gemm_problem(16, 4096, 7168)
    return [built("sm90", backend.plan_gemm, problem, pdl="eager")[0] for backend in (hopper, portable)]


def test_eager_gemms_release_after_waiting(compiler):
    assert all("PREEXIT" in code for code in compiler(eager_gemms))


def every_operation(x, i):
    smooth = torch.tanh(x) + torch.erf(x) * torch.rsqrt(x.abs()) - F.gelu(x).log() / x.exp()
    return torch.where((x > 0) & (i != 3), smooth.half(), x.sqrt().clamp(max=2).bfloat16() + i)


def rows(dtype=torch.bfloat16):
    return torch.empty(64, 7168, dtype=dtype)


UINT16 = {"element": "uint16", "block": (1, -1), "zero_point": True}
MAPS = {
    **{f"quantize {to}": lambda to=to: (fb.quantize, rows(), to) for to in PRESETS},
    **{f"dequantize {to}": lambda to=to: (fb.dequantize, fb.QTensor.empty((64, 7168), to)) for to in PRESETS},
    "uint16": lambda: (fb.quantize, rows(torch.float32), fb.Format(**UINT16)),
    "int32": lambda: (
        fb.quantize,
        rows(),
        fb.Calibrated(fb.Format("int32", None, zero_point=True), scale=0.1, zero_point=3),
    ),
    "requantize": lambda: (fb.quantize, fb.QTensor.empty((64, 7168), "nvfp4"), "fp8_1x128"),
    "fuse": lambda: (fb.quantize, fb.fuse(every_operation, rows(), rows(torch.int8)), "mxfp8"),
    "glu": lambda: (partial(fb.glu, to="fp8_1x128", limit=7.0), rows(), rows()),
    "rms_norm": lambda: (partial(fb.rms_norm, to="fp8_1x128", residual=rows()), rows(), rows()[0]),
    "rope": lambda: (fb.rope, rows().view(8, 448, 128), *[rows(torch.float32).view(-1, 128)[:448]] * 2),
    "layer_norm": lambda: (fb.layer_norm, rows(), rows()[0], rows()[0]),
}
# Between them these use every codec and operation that differs from target to target.
ON_OTHER_TARGETS = ["quantize fp8_1x128", "quantize nvfp4", "dequantize mxfp8", "int32", "fuse", "rms_norm"]


def built_map(name, case):
    return checked_code(name, plan_of(TARGETS[name], *MAPS[case]()))


@pytest.mark.parametrize(
    ("name", "case"), [*product(["sm90"], MAPS), *product(["sm120", "gfx1201"], ON_OTHER_TARGETS), ("sm89", "fuse")]
)
def test_maps(compiler, name, case):
    codes = compiler(built_map, name, case)
    for code in codes:
        assert re.search(r"LDG\.E\.(128|64)|_load_b(128|64)", code)
        assert spills(code) == 0 or case == "fuse"  # a function of that length may run out of registers
    if case in ("quantize fp8_1x128", "fuse"):
        assert ("E4M3" in codes[-1]) == (name in ("sm90", "sm120"))  # elsewhere the instruction is missing or unusable


def waves(name):
    fused = fb.fuse(lambda x: x.sin() * x.cos() + x.exp2(), rows(torch.float32)[:1, :128])
    return checked_code(name, plan_of(TARGETS[name], fb.dequantize, fused))


@pytest.mark.parametrize("name", ["sm90", "gfx1201"])
def test_sines_need_no_stack_and_keep_the_dependent_launch(compiler, name):
    (code,) = compiler(waves, name)
    assert spills(code) == 0


def built_search(name, format):
    explainable(trials)
    format = as_format(format)
    outer = torch.ones(()) if format.scale == "e4m3" else None
    groups = rows().view(-1, format.block[1])
    importance = torch.empty_like(groups, dtype=torch.float32)
    return checked_code(name, plan_of(TARGETS[name], trials, groups, format, torch.bfloat16, outer, importance))


@pytest.mark.parametrize(
    ("name", "format"),
    [("sm90", "int4_1x128"), ("sm90", "nvfp4"), ("sm120", "mxfp4"), ("gfx1201", "uint4[1,64]:zero_point=True")],
)
def test_the_search_for_scales_is_one_kernel(compiler, name, format):
    (code,) = compiler(built_search, name, format)
    assert spills(code) == 0


def one_column_of_blocks():
    weight = torch.empty(512, 128, dtype=torch.bfloat16)
    return checked_code("gfx1201", plan_of(TARGETS["gfx1201"], fb.quantize, weight, "fp8_128x128"))


def test_a_weight_that_is_one_block_wide_compiles_for_amd(compiler):
    assert len(compiler(one_column_of_blocks)) == 1


def distinct_quantizers():
    plans = (plan_of(TARGETS["sm90"], fb.quantize, rows()[:m], "fp8_1x128") for m in range(1, 65))
    return len({compile_for(TARGETS["sm90"], plan.launches[0]).hash for plan in plans})


def test_all_row_counts_need_few_quantizers(compiler):
    assert compiler(distinct_quantizers) <= 3  # one row, a multiple of 16, and any other


def distinct_kernels(name, backend, n, k):
    launches = (plan_on(gemm_problem(m, n, k), TARGETS[name], backend).launches[0] for m in range(1, 4097))
    return len({compile_for(TARGETS[name], launch).hash for launch in launches})


@pytest.mark.parametrize(("name", "backend"), [("sm90", "hopper"), ("sm120", "portable")])
def test_all_row_counts_need_few_kernels(compiler, name, backend):
    assert compiler(distinct_kernels, name, backend, 2112, 7168) <= 8
