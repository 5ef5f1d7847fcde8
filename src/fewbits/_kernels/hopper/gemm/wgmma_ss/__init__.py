"""The GEMM whose operands wgmma both takes from shared memory as they are stored: W8A8 in FP8 or int8, and 16 bits."""

from fewbits._kernels.hopper.gemm.wgmma_ss.plan import plan_gemm, usable

__all__ = ["plan_gemm", "usable"]
