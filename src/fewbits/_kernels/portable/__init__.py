"""Plain Triton kernels, for any NVIDIA or AMD GPU."""

from fewbits._kernels.portable.gemm_instructions import instruction
from fewbits._kernels.portable.gemm_plan import plan_gemm
from fewbits._kernels.portable.map_plan import holds_blocks, plan_map

__all__ = ["holds_blocks", "instruction", "plan_gemm", "plan_map"]
