"""The threads on which a native function runs.

PyTorch's OpenMP workers spin for milliseconds after each of its operations, so threads of our own would compete with
them for the cores. Kernels run on those workers wherever they can be reached, and have cores to run on.

An OpenMP region ends only when its whole team has come, and meanwhile the others spin. On a busy machine that costs a
time slice for each kernel, and under a CPU quota it spends the quota. Kernels then take a pool of threads that sleep,
and that are not waited for unless they have started.
"""

import ctypes
import math
import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from fewbits._compat import LIBRARY_FILE

# In nanoseconds. Stalls may take a share of the time, and somewhat more for a while, as when a worker changes its core.
STALL = 1_000_000  # of waiting for the team
STALLED_SHARE, EXCESS = 0.2, 50_000_000
AVOIDED = 1_000_000_000  # after which OpenMP is tried again


def c_function(name: str) -> int:
    """Its address, or 0 on a system that is not POSIX."""
    return ctypes.cast(ctypes.CDLL(None)[name], ctypes.c_void_p).value or 0 if os.name == "posix" else 0


def quota(membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> float:
    """The cores' worth of time that this process's control groups allow, in either version of them."""
    cores = math.inf
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
                own = Path(path.lstrip("/"))
                # A container sees its own group at the root, whatever the path says.
                for folder in (mount / controllers / each for each in (own, *own.parents)):
                    with suppress(OSError, ValueError):
                        allowed, period = map(int, " ".join((folder / each).read_text() for each in files).split())
                        cores = min(cores, allowed / period) if allowed > 0 else cores
    return cores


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


_openmp, _pool, _quota = _find_openmp(), _new_pool(), quota()
_avoided_until = _repaid_at = 0  # the latter is when the stalls so far will have been within their share


def _after_fork() -> None:
    """A child has none of its parent's threads, and OpenMP would wait for them for ever."""
    global _openmp, _pool
    _openmp, _pool = None, _new_pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def available() -> int:
    threads = torch.get_num_threads()
    return threads if threads <= _quota else math.ceil(_quota)


def run_on(workers: int, function: Any, argument: Any, memory: object, finished: Callable[[], int]) -> None:
    """Calls a native function on several threads, without the GIL. Any one call must be able to do all the work.

    More calls than `workers` may be made, or fewer. `memory` owns what the function touches, and outlives it even if
    the caller is interrupted. `finished` gives the `time.monotonic_ns` at which the first call ended, or 0.
    """
    if workers == 1:
        function.ctypes(argument)
        return
    # A smaller team would end the spare workers, and PyTorch's next operation would start them again.
    team, start = torch.get_num_threads(), time.monotonic_ns()
    if _openmp is not None and team <= _quota and start >= _avoided_until:
        _openmp(function.address, argument, team, 0)
        end = time.monotonic_ns()
        if end - start > STALL and (first := finished()) and end - first > max(STALL, (first - start) // 4):
            _note_stall(first, end)
    else:
        _run_on_pool(workers, function, argument, [memory])


def _run_on_pool(workers: int, function: Any, argument: Any, memory: list[object]) -> None:
    """Each of the pool's calls has a lock. The caller takes them all for good, so that a late call does nothing."""
    locks = [threading.Lock() for _ in range(workers - 1)]

    def assist(lock: threading.Lock, memory: object) -> None:
        if lock.acquire(blocking=False):
            try:
                function.ctypes(argument)
            finally:
                lock.release()

    try:
        with suppress(RuntimeError):  # the pool takes no work once the main thread has ended
            for lock in locks:
                _pool.submit(assist, lock, memory)
        function.ctypes(argument)
    finally:  # after Ctrl-C too, since the next call may use the same memory
        for lock in locks:
            lock.acquire()
        memory.clear()


def _note_stall(start: int, end: int) -> None:
    global _avoided_until, _repaid_at
    _repaid_at = max(_repaid_at, start) + round((end - start) / STALLED_SHARE)
    if (_repaid_at - end) * STALLED_SHARE > EXCESS:
        _avoided_until, _repaid_at = end + AVOIDED, end
