"""The reducing kernel compiles for each target, and packing saves the shuffles that it should."""

import re
from unittest import mock

import pytest
import torch
from offline import TARGETS, checked_kernels, has_no_stack, machine_code, spills
from planning import afresh, operand

import fewbits as fb
from fewbits._ops.core import backends
from fewbits._ops.core.explain import plan_of

pytestmark = pytest.mark.triton
F16, BF16 = torch.float16, torch.bfloat16
SHUFFLES = r"shfl\.sync|redux\.sync|ds_bpermute|ds_swizzle|v_permlane|row_(?:shr|ror|xmask|bcast|\w*mirror)|quad_perm"


def planned(name, operation, shape, kind, *args, **kwargs):
    with (
        mock.patch.object(backends, "backend_for", lambda *_: "portable"),
        mock.patch.object(backends, "_target", lambda _: TARGETS[name]),
        afresh(),
    ):
        return plan_of(operation, operand(shape, kind), *args, **kwargs)


def built(name, call, options=None):
    """The spills of a call's kernels, and their shuffles for each result of a tile."""
    plan = planned(name, *call, **options or {})
    kernels = checked_kernels(TARGETS[name], plan)
    spilled = sum(0 if has_no_stack(each) else spills(machine_code(each)) for each in kernels)
    shuffles = sum(len(re.findall(SHUFFLES, each.asm.get("ptx") or each.asm["amdgcn"])) for each in kernels)
    return spilled, shuffles / plan.tiles["kept"]


CALLS = [
    (fb.reduce, (1 << 20, 64), F16, "sum", 0),
    (fb.softmax, (512, 131072), BF16),
    (fb.reduce, (512, 131072), torch.int8, "min"),
    (fb.softmax, (2, 150_000), F16),
    (fb.reduce, (64, 96, 7168), "mxfp4", "nanmax", (0, 2)),
]


@pytest.mark.parametrize("name", TARGETS)
def test_every_target(compiler, name):
    """The calls take turns."""
    assert compiler(built, name, CALLS[list(TARGETS).index(name) % len(CALLS)])[0] == 0


@pytest.mark.parametrize(
    ("name", "dtype", "kind", "dim", "lanes"),
    [
        ("sm90", F16, "max", 1, 2),
        ("sm90", torch.int8, "xor", 1, 4),
        ("sm120", BF16, "sum", 1, 2),
        ("gfx942", BF16, "min", 1, 2),
    ],
    ids=str,
)
def test_packing_divides_the_shuffles(compiler, name, dtype, kind, dim, lanes):
    call = fb.reduce, (1 << 20, 64), dtype, kind, dim
    _, unpacked = compiler(built, name, call, {"packed": False})
    _, packed = compiler(built, name, call, {"accumulate": dtype} if kind == "sum" else {})
    assert 0 < packed * lanes <= unpacked


def test_rows_that_are_loaded_element_by_element_are_not_packed():
    lanes = [planned("sm90", fb.reduce, (65536, length), F16, "max").tiles["lanes"] for length in (1000, 1001)]
    assert lanes == [2, 1]


@pytest.mark.parametrize("dim", [0, 1])
def test_few_kernels_serve_every_row_count(dim):
    """No more than one for each doubling."""

    def kernel(rows):
        (launch,) = planned("sm90", fb.reduce, (rows, 4096), F16, "sum", dim).launches
        named = dict(zip(launch.kernel.arg_names, launch.arguments, strict=True))
        return repr(named["TILE"]), named["scratch"] is None

    assert len({kernel(rows) for rows in [*range(1, 70), *range(70, 4097, 61)]}) <= 13
