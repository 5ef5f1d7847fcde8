"""The CPU backend: vector code compiled by Numba's LLVM, run on PyTorch's own threads."""

from fewbits._kernels.cpu.gemm import plan_gemm
from fewbits._kernels.cpu.map import plan_map
from fewbits._kernels.cpu.map_tiles import holds_blocks

__all__ = ["holds_blocks", "plan_gemm", "plan_map"]
