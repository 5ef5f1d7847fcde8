"""The kernels of a traced step that every GPU gets, compiled without one."""

from itertools import product

import pytest
import torch
from fused_cases import BF16, CACHES
from offline import TARGETS, checked_kernels
from planning import afresh, operand, planned_for

from fewbits._ops.core.explain import plans_of
from fewbits._ops.fused.experts import top_k
from fewbits._ops.fused.kv_cache import decode_attention, write_cache

pytestmark = pytest.mark.triton


def built(name, case):
    target, cache = TARGETS[name], [*case.cache(operand), operand((), torch.int64)]

    def calls():
        write_cache(case.heads_of(operand, 16), *cache)
        tickets = operand((case.batch * case.heads[1],), torch.int32)
        decode_attention(case.heads_of(operand, 1), *cache, tickets, **case.options(operand), to=case.to, steady=True)
        top_k(operand((16, 128), BF16), 8, True)

    with planned_for(target), afresh():
        return [kernel.name for plan in plans_of(calls) for kernel in checked_kernels(target, plan)]


@pytest.mark.parametrize(
    ("name", "case"),
    [*product(["sm90", "gfx1201"], CACHES), *zip(["sm120", "gfx942", "sm80", "gfx942"], CACHES, strict=True)],
    ids=str,
)
def test_they_fit_their_target(compiler, name, case):
    assert compiler(built, name, case) == ["cache_write_kernel", "decode_attention_kernel", "top_k_kernel"]
