"""The product of a few rows of 16-bit floats and 4-bit weights, in one launch."""

from fewbits._kernels.hopper.gemm.gemv.config import Shares
from fewbits._kernels.hopper.gemm.gemv.constraints import usable
from fewbits._kernels.hopper.gemm.gemv.plan import choices, chosen, plan_gemm

__all__ = ["Shares", "choices", "chosen", "plan_gemm", "usable"]
