"""Gluon under one set of names. It is experimental, and Triton 3.6 to 3.9 spell parts of it differently."""

from typing import Any

from triton.experimental.gluon import constexpr_function, jit
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2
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
barrier = _newest(gl, "barrier", "thread_barrier")
arrive_when_loaded = async_copy.mbarrier_arrive
commit_copies, await_copies = async_copy.commit_group, async_copy.wait_group
keep_alive = gl.shared_memory_descriptor._keep_alive

__all__ = [
    "TensorDescriptor", "arrive_when_loaded", "async_load", "await_copies", "barrier", "commit_copies",
    "constexpr_function", "fence_async_shared", "gl", "jit", "keep_alive", "mbarrier", "mma_v2", "reinterpret",
    "tma_load", "warpgroup_mma", "warpgroup_mma_wait",
]  # fmt: skip
