"""The CPU backend: vector code compiled by LLVM, run on PyTorch's own threads."""

from fewbits._kernels.cpu.elementwise.kernel import plan_map
from fewbits._kernels.cpu.elementwise.tiles import holds_blocks
from fewbits._kernels.cpu.gemm.plan import plan_gemm

__all__ = ["holds_blocks", "plan_gemm", "plan_map"]
