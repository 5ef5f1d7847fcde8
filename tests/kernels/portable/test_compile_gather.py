"""The gather, compiled for GPUs that are not there."""

import pytest
import torch
from offline import TARGETS, checked_kernels, machine_code, spills
from planning import afresh, operand, planned_for

from fewbits._ops.core.explain import plans_of
from fewbits._ops.gather import gather_columns

pytestmark = pytest.mark.triton


def compiled(name, rows, k):
    with planned_for(TARGETS[name]), afresh():
        (plan,) = plans_of(lambda: gather_columns(operand((rows, k), torch.bfloat16), operand((k,), torch.int32)))
    (kernel,) = checked_kernels(TARGETS[name], plan)
    code = machine_code(kernel)
    return kernel.metadata.shared, code.count("SHFL"), spills(code)


@pytest.mark.parametrize(("name", "rows", "k"), [("sm90", 1, 4096), ("sm90", 4096, 4096), ("gfx942", 512, 28672)])
def test_a_row_goes_through_shared_memory(compiler, name, rows, k):
    shared, shuffles, spilled = compiler(compiled, name, rows, k)
    assert shared >= 2 * k and not shuffles and not spilled
