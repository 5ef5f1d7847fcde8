"""The sampling kernels compile for each target, once for all batch sizes."""

import pytest
import torch
from offline import TARGETS, checked_kernels, compile_for, has_no_stack, machine_code, spills

from fewbits._kernels.portable.sample.plan import plan_sample
from fewbits._kernels.problems import Strided

pytestmark = pytest.mark.triton


def planned(name, rows, lists=True, vocabulary=151_936, dtype=torch.bfloat16):
    return plan_sample(Strided((rows, vocabulary), (vocabulary, 1), dtype, True), lists, TARGETS[name])


def spilled(name, *args):
    kernels = checked_kernels(TARGETS[name], planned(name, 16, True, *args))
    return sum(0 if has_no_stack(each) else spills(machine_code(each)) for each in kernels)


@pytest.mark.parametrize(
    ("name", "vocabulary", "dtype"),
    [
        ("sm90", 151_936, torch.bfloat16),
        ("sm80", 50_257, torch.float32),
        ("sm120", 262_144, torch.float16),
        ("gfx942", 151_936, torch.bfloat16),
        ("gfx1201", 1000, torch.float16),
    ],
    ids=str,
)
def test_targets(compiler, name, vocabulary, dtype):
    assert compiler(spilled, name, vocabulary, dtype) == 0


def distinct_kernels():
    plans = [planned("sm90", rows, lists) for rows in (1, 2, 16, 100) for lists in (False, True)]
    return len({compile_for(TARGETS["sm90"], launch).hash for plan in plans for launch in plan.launches})


def test_three_kernels_serve_every_batch(compiler):
    assert compiler(distinct_kernels) == 3
