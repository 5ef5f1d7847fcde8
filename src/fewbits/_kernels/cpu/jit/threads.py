"""Running one native function on several threads.

PyTorch's OpenMP workers spin for milliseconds after each of its operations, so threads of our own would
compete with them for the cores. Kernels run on those workers wherever they can be reached.
"""

import ctypes
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from fewbits._compat import LIBRARY_FILE


def _find_openmp() -> Callable[..., None] | None:
    """The entry to a parallel region in PyTorch's runtime. GNU's, LLVM's and Intel's all have this one."""
    if multiprocessing.parent_process() and multiprocessing.get_start_method(allow_none=True) == "fork":
        return None
    try:
        parallel = ctypes.CDLL(LIBRARY_FILE).GOMP_parallel  # the search covers the library's dependencies
    except (AttributeError, OSError):
        return None
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel


def _new_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="fewbits")  # starts threads only when used


_openmp, _pool = _find_openmp(), _new_pool()


def _after_fork() -> None:
    """A child has none of its parent's threads, and OpenMP would wait for them for ever."""
    global _openmp, _pool
    _openmp, _pool = None, _new_pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def run_on(workers: int, function: Any, argument: Any, memory: object) -> None:
    """Calls a native function on several threads, without the GIL. Any one call must be able to do all the work.

    More calls than `workers` may be made, or fewer. `memory` owns what the function touches, and outlives it
    even if the caller is interrupted.
    """
    if workers == 1:
        function.ctypes(argument)
    elif _openmp is not None:
        # A smaller team would end the spare workers, and PyTorch's next operation would start them again.
        _openmp(function.address, argument, torch.get_num_threads(), 0)
    else:
        others = [_pool.submit(lambda _: function.ctypes(argument), memory) for _ in range(workers - 1)]
        function.ctypes(argument)
        for other in others:
            if not other.cancel():
                other.result()
