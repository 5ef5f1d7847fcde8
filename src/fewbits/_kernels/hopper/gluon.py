"""Gluon under one set of names. It is experimental, and Triton 3.6 to 3.9 spell parts of it differently."""

from typing import Any

from triton.experimental.gluon import constexpr_function, jit
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor


def _newest(module: Any, name: str, older_name: str) -> Any:
    return getattr(module, name if hasattr(module, name) else older_name)


tma_load = _newest(tma, "async_load", "async_copy_global_to_shared")
async_load = _newest(async_copy, "async_load", "async_copy_global_to_shared")
reinterpret = _newest(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")
arrive_when_loaded = async_copy.mbarrier_arrive


@jit
def prefetch(places, wanted, TO_L1: gl.constexpr = False):
    """Starts to bring the sectors at these addresses to L2, or on to L1."""
    LEVEL: gl.constexpr = "L1" if TO_L1 else "L2"
    ASSEMBLY: gl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global." + LEVEL + " [$1]; }"
    gl.inline_asm_elementwise(ASSEMBLY, "=r,l,r", [places, wanted.to(gl.int32)], gl.int32, False, 1)


__all__ = [
    "TensorDescriptor",
    "arrive_when_loaded",
    "async_load",
    "constexpr_function",
    "fence_async_shared",
    "gl",
    "jit",
    "mbarrier",
    "prefetch",
    "reinterpret",
    "tma_load",
    "warpgroup_mma",
    "warpgroup_mma_wait",
]
