"""The CPU backend: vector code compiled by LLVM, run on PyTorch's own threads."""

from fewbits._kernels.cpu.attention.plan import plan_attention
from fewbits._kernels.cpu.elementwise.kernel import plan_map
from fewbits._kernels.cpu.gemm.plan import plan_gemm
from fewbits._kernels.cpu.jit.compile import disk_is_usable
from fewbits._kernels.cpu.kv_cache import plan_cache_write
from fewbits._kernels.cpu.moe import plan_combine, plan_dispatch, plan_top_k
from fewbits._kernels.cpu.reduce.kernel import plan_reduce
from fewbits._kernels.cpu.reduce.softmax import plan_softmax

disk_is_usable()  # settled now, when every file that emits code has just been read

__all__ = [
    "plan_attention",
    "plan_cache_write",
    "plan_combine",
    "plan_dispatch",
    "plan_gemm",
    "plan_map",
    "plan_reduce",
    "plan_softmax",
    "plan_top_k",
]
