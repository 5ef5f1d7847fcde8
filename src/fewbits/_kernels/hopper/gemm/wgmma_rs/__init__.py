"""The GEMM whose weights are dequantized in registers, where wgmma takes them: W4A16, W8A16, MX and NVFP4."""

from fewbits._kernels.hopper.gemm.wgmma_rs.plan import plan_gemm

__all__ = ["plan_gemm"]
