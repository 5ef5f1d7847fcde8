"""The W4A16 GEMV: up to 16 rows of 16-bit floats by 4-bit weights, in one launch."""

from fewbits._kernels.hopper.gemm.gemv.plan import GemvPartition, choices, chosen, plan_gemm, usable

__all__ = ["GemvPartition", "choices", "chosen", "plan_gemm", "usable"]
