"""Plain Triton kernels, for any NVIDIA or AMD GPU."""

from fewbits._kernels.portable.gemm import plan_gemm
from fewbits._kernels.portable.quantize import plan_dequantize, plan_quantize

__all__ = ["plan_dequantize", "plan_gemm", "plan_quantize"]
