"""Plain Triton kernels, for any NVIDIA or AMD GPU."""

from fewbits._kernels.portable.elementwise.plan import holds_blocks, plan_map
from fewbits._kernels.portable.gemm.plan import instruction, plan_gemm

__all__ = ["holds_blocks", "instruction", "plan_gemm", "plan_map"]
