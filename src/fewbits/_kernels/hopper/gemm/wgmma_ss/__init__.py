"""The product of operands that wgmma takes as they are stored: FP8, int8 and 16-bit floats."""

from fewbits._kernels.hopper.gemm.wgmma_ss.constraints import usable
from fewbits._kernels.hopper.gemm.wgmma_ss.plan import plan_gemm

__all__ = ["plan_gemm", "usable"]
