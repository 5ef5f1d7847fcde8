"""The product of operands that wgmma takes as they are stored: FP8, int8 and 16-bit floats."""

from fewbits._kernels.hopper.stored.needs import usable
from fewbits._kernels.hopper.stored.plan import plan_gemm

__all__ = ["plan_gemm", "usable"]
