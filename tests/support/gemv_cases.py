"""Formats that the GEMV takes, partitions that between them take every path, and a way to choose one."""

from contextlib import contextmanager

import torch
from planning import afresh, planned_by

from fewbits._kernels.hopper.gemm.gemv import plan as gemv
from fewbits._kernels.hopper.gemm.gemv.plan import GemvPartition
from fewbits._kernels.problems import Gemm
from fewbits._ops.core import backends

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
MXFP4, NVFP4 = PRESETS = [(BF16, "mxfp4"), (BF16, "nvfp4")]
OTHERS = [(F16, "nvfp4"), (BF16, "e2m1[1,16]:scale=e8m0"), (BF16, "e2m1[1,32]:scale=e4m3")]
USUAL = GemvPartition(tiles=7, across=2, width=2, cluster=2)
# The first has more tiles than warps, in one team. The second has fewer rows than its threads have parameters.
UNUSUAL = [GemvPartition(tiles=5, across=4, width=4, cluster=2), GemvPartition(tiles=1, across=2, width=4, cluster=1)]
FOR_A_PAIR = GemvPartition(tiles=3, across=4, width=2, cluster=2)


@contextmanager
def forced(partition):
    """Makes every product take the GEMV with these shares."""
    planned = []

    def plan(problem, site):
        target = backends.configured(site)
        assert partition in gemv.usable(problem, target)
        planned.append(problem)
        return gemv.plan_gemm(problem, target, partition)

    with planned_by(Gemm, plan), afresh():
        yield
    assert planned
