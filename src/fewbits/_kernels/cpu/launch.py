"""How a kernel is compiled, what it is given, and how its work is shared among threads.

A kernel takes the address of a `Job`. Each thread calls `join`, then `claim` until the tasks run out, so a
thread that is late or descheduled holds up little. No result may depend on which thread ran a task.
"""

import ctypes
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numba
import torch
from numba.core.compiler_lock import global_compiler_lock

from fewbits._kernels.cpu import threads
from fewbits._kernels.cpu.vectors import Value, emitted, reader

WORKSPACE_LIMIT = 48 << 20

if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would inherit a lock that nothing releases.
    _lock = global_compiler_lock
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Job(NamedTuple):
    """The addresses of the tensors follow it in memory."""

    claimed: int
    joined: int
    workers: int  # threads that join after this many must leave
    scratch: int  # the address of every worker's scratch memory, one after another
    layout: int  # the address of the plan's records
    phase: int


def size_of(record: Any) -> int:
    return 8 * len(record._fields)


def _count(field: str, job: Value) -> Value:
    return (job + 8 * Job._fields.index(field)).atomic("add", job.like(1))


JOB_SIZE = size_of(Job)
read_job, join, claim = reader(Job), emitted(_count, "joined"), emitted(_count, "claimed")


def kernel(function: Callable[[int], None]) -> Any:
    compiled = numba.cfunc("void(intp)", error_model="numpy")(function)
    compiled.ctypes.argtypes = [ctypes.c_void_p]
    return compiled


class Launch:
    """A kernel, which is compiled when it first runs, and the records that describe one problem to it."""

    def __init__(
        self, build: Callable[[], Any], records: Iterable[Iterable[int]], useful_workers: int, scratch: int = 0
    ) -> None:
        fields = [field for record in records for field in record]
        self._build, self._kernel = build, None
        self._layout = (ctypes.c_int64 * len(fields))(*fields)
        self._scratch = scratch
        self._most_workers = max(1, min(useful_workers, os.cpu_count() or 1, WORKSPACE_LIMIT // max(scratch, 1)))

    @property
    def workspace(self) -> int:
        """The most bytes that a call allocates, whatever the thread count."""
        return self._most_workers * self._scratch

    def __call__(self, *tensors: torch.Tensor | None, phase: int = 0) -> None:
        if self._kernel is None:
            self._kernel = self._build()
        workers = min(self._most_workers, torch.get_num_threads())
        scratch = torch.empty(workers * self._scratch, dtype=torch.uint8, device="cpu") if self._scratch else None
        start, *addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (scratch, *tensors)]
        fields = (0, 0, workers, start, ctypes.addressof(self._layout), phase, *addresses)
        threads.run_on(workers, self._kernel, (ctypes.c_int64 * len(fields))(*fields), (self, scratch, tensors))
