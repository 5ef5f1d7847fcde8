"""The fused GEMV's machine code, checked without a GPU."""

import re

import pytest
from fused_cases import GEMVS
from offline import MORE_SPILLS, TARGETS, checked_kernels, machine_code, spills_in_main_loops
from planning import afresh, operand, planned_for

from fewbits._ops.core.explain import plans_of

pytestmark = pytest.mark.triton
SM90 = TARGETS["sm90"]


def built(case):
    with planned_for(SM90), afresh():
        (plan,) = plans_of(lambda: case(**case.tensors(operand)), alone=True)
    ((launch,), (kernel,)) = plan.launches, checked_kernels(SM90, plan)
    assert not re.search(r"desc\[UR\d*[13579]\]", machine_code(kernel)), "ptxas has miscompiled a copy"
    launch.steady = frozenset()
    early = {re.sub(r"\W.*", "", fault.instruction) for fault in launch.pdl_faults(kernel)}
    return launch.shared_bytes(kernel), spills_in_main_loops(kernel), early


@pytest.mark.parametrize("case", GEMVS, ids=str)
def test_two_ctas_share_an_sm_and_read_only_weights_early(compiler, case):
    shared, spills, early = compiler(built, case)
    assert shared + 1024 <= (SM90.shared_memory + 1024) // 2 + 256 and spills <= MORE_SPILLS
    routes_early = case.combines and case.routing != "index"
    expected = {"ld": case.norm or routes_early, "cp": routes_early or not case.routing}
    assert early == {name for name, is_early in expected.items() if is_early and case.steady}
