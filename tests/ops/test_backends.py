"""The table that says which backend plans each kind of problem."""

import subprocess
import sys
from itertools import product

import pytest

from fewbits import _options
from fewbits._kernels.problems.cast_transpose import CastTranspose
from fewbits._kernels.problems.fused import CacheWrite, DecodeAttention, FusedGemv, TopK
from fewbits._kernels.problems.gather import Gather
from fewbits._ops.core.backends import BACKENDS, PLANNERS, module_of, planner_for


@pytest.mark.triton
def test_every_row_names_a_planner():
    for (_, backend), planner in PLANNERS.items():
        module = module_of(planner)
        assert planner.module.split(".")[0] == backend and callable(getattr(module, planner.function))
        assert planner.refuses == hasattr(module, "unsupported_reason")
        assert not planner.refuses or BACKENDS[backend].fallback


def test_every_backend_that_can_be_asked_for_plans_every_problem():
    assert set(BACKENDS) == set(_options.BACKENDS)
    missing = {(kind, name) for kind, _ in PLANNERS for name in BACKENDS if planner_for(kind, name) is None}
    made_of_others = product((CastTranspose, FusedGemv, DecodeAttention, Gather), ("cpu", "reference"))
    assert missing == {*made_of_others, (FusedGemv, "portable"), (CacheWrite, "reference"), (TopK, "reference")}


def test_no_backend_is_imported_with_the_package():
    program = "import sys, fewbits; print(*[name for name in sys.modules if name.startswith('fewbits._kernels.')])"
    names = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {name.split(".")[2] for name in names} <= {"problems", "runtime", "reference"}
