"""What a backend is asked, which is a problem, and what it answers, which is a `Plan`.

A problem holds everything about a call but the addresses and the run-time numbers. A plan is a pure function of it and
the target. `Operation` keeps plans under the call, the options and the tensors' layouts, from which both follow.
"""

from fewbits._kernels.problems.core import NOTHING_TO_DO, Access, Map, Plan, Strided, in_sequence, strided
from fewbits._kernels.problems.gemm import INT32_K, K_GROUP_UNIT, Gemm, Groups, Operand

__all__ = [
    "INT32_K", "K_GROUP_UNIT", "NOTHING_TO_DO", "Access", "Gemm", "Groups", "Map", "Operand", "Plan", "Strided",
    "in_sequence", "strided",
]  # fmt: skip
