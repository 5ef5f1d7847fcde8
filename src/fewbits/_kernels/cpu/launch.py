"""How a kernel is compiled, what it is given, and how its work is shared among threads.

A kernel takes the address of a `Job`. Each thread calls `join`, then `claim` until the tasks run out, so a
thread that is late or descheduled holds up little. No result may depend on which thread ran a task.
"""

import ctypes
import os
import struct
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

import numba
import torch
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock

from fewbits._kernels.cpu import host, threads
from fewbits._kernels.cpu.native import SIGNATURE, Native, compile_native
from fewbits._kernels.cpu.vectors import I8, I32, I64, Value, emitted, read, reader, stack

WORKSPACE_LIMIT = 48 << 20

if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would inherit a lock that nothing releases.
    _lock = global_compiler_lock
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Job(NamedTuple):
    """The addresses of the tensors follow it in memory, and then any numbers, as float64."""

    claimed: int
    joined: int
    workers: int  # threads that join after this many must leave
    scratch: int  # the address of every worker's scratch memory, one after another
    layout: int  # the address of the plan's records
    kernel: int  # its address


def size_of(record: Any) -> int:
    return 8 * len(record._fields)


def count(field: str, job: Value) -> Value:
    return (job + 8 * Job._fields.index(field)).atomic("add", job.like(1))


JOB_SIZE = size_of(Job)
read_job, join, claim = reader(Job), emitted(count, "joined"), emitted(count, "claimed")


def kernel(function: Callable[[int], None]) -> Any:
    return numba.cfunc("void(intp)", error_model="numpy")(function)


def _run_with_subnormals(job: Value) -> None:
    """`torch.set_flush_denormal` changes the calling thread alone, so a result would depend on who ran a task."""
    void, builder = ir.VoidType(), job.builder

    def run() -> None:
        builder.call(read(Job, job).kernel.pointer(SIGNATURE), [job.ir])

    if host.IS_X86:
        saved, wanted = stack(job, 4), stack(job, 4)
        wanted.store(job.constant(0x1F80, I32))  # the state in which a process starts
        job.call("llvm.x86.sse.stmxcsr", void, saved.pointer(I8))
        job.call("llvm.x86.sse.ldmxcsr", void, wanted.pointer(I8))
        run()
        job.call("llvm.x86.sse.ldmxcsr", void, saved.pointer(I8))
    elif host.IS_ARM:
        saved = job.call("llvm.aarch64.get.fpcr", I64)
        job.call("llvm.aarch64.set.fpcr", void, I64(0))
        run()
        job.call("llvm.aarch64.set.fpcr", void, saved.ir)
    else:
        run()


@cache
def _entry() -> Native:
    return compile_native(_run_with_subnormals)


class Launch:
    """A kernel, which is compiled when it first runs, and the records that describe one problem to it."""

    def __init__(
        self,
        build: Callable[[], Any],
        records: Iterable[Iterable[int]],
        useful_workers: int,
        scratch: int = 0,
        numbers: int = 0,
    ) -> None:
        fields = [field for record in records for field in record]
        self._build = build
        self._kernel: Any = None
        self._layout = (ctypes.c_int64 * len(fields))(*fields)
        self._scratch, self._numbers = scratch, numbers
        self._most_workers = max(1, min(useful_workers, os.cpu_count() or 1, WORKSPACE_LIMIT // max(scratch, 1)))

    @property
    def workspace(self) -> int:
        """The most bytes that a call allocates, whatever the thread count."""
        return self._most_workers * self._scratch

    def __call__(self, *arguments: Any) -> None:
        """Runs on tensors, any of which may be None, and then numbers."""
        if self._kernel is None:
            self._kernel = self._build()
        workers = min(self._most_workers, torch.get_num_threads())
        scratch = torch.empty(workers * self._scratch, dtype=torch.uint8, device="cpu") if self._scratch else None
        tensors = len(arguments) - self._numbers
        start, *addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (scratch, *arguments[:tensors])]
        fields = (0, 0, workers, start, ctypes.addressof(self._layout), self._kernel.address, *addresses)
        packed = struct.pack(f"{len(fields)}q{self._numbers}d", *fields, *arguments[tensors:])
        job = (ctypes.c_int64 * (len(packed) // 8)).from_buffer_copy(packed)
        threads.run_on(workers, _entry(), job, (self, scratch, arguments))
