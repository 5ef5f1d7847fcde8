"""The CPU backend: Numba loops around vector code, run on PyTorch's own threads."""

from fewbits._kernels.cpu.gemm import plan_gemm
from fewbits._kernels.cpu.quantize import plan_dequantize, plan_quantize

__all__ = ["plan_dequantize", "plan_gemm", "plan_quantize"]
