"""The product of 16-bit activations and weights that are decoded in registers."""

from fewbits._kernels.hopper.gemm.wgmma_rs.plan import plan_gemm

__all__ = ["plan_gemm"]
