"""What a kernel is given, and how its work is shared among threads.

A kernel takes the address of a `Job`. Each thread counts itself in, then claims tasks until they run out, so a
thread that is late or descheduled holds up little. No result may depend on which thread ran a task.
"""

import ctypes
import os
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from fewbits._kernels.cpu.jit import host, threads
from fewbits._kernels.cpu.jit.compile import Native, deferred
from fewbits._kernels.cpu.jit.simd import I8, I32, I64, SIGNATURE, Value, Variable, loop, provided, read, stack

WORKSPACE_LIMIT = 48 << 20


class Job(NamedTuple):
    """The addresses of the tensors follow it in memory, and then any numbers, as float64."""

    claimed: int
    joined: int
    finished: int  # when the first thread did, in nanoseconds
    clock: int  # the address of `clock_gettime`, or 0
    workers: int  # threads that join after this many must leave
    scratch: int  # the address of every worker's scratch memory, one after another
    layout: int  # the address of the plan's records
    kernel: int  # its address


def size_of(record: Any) -> int:
    return 8 * len(record._fields)


def count(field: str, job: Value) -> Value:
    return (job + 8 * Job._fields.index(field)).atomic("add", job.like(1))


JOB_SIZE = size_of(Job)


@contextmanager
def claims(job: Value, worker: Value, tiles: Value, per_task: Value | int = 1) -> Iterator[Value]:
    """A loop over the numbers of the tiles that a worker claims."""
    wanted = Variable((worker < read(Job, job).workers).cast("zext", I64))
    with loop(0, wanted, 0):
        first = count("claimed", job) * per_task
        stop = tiles.min(first + per_task)
        wanted.value = (stop < tiles).cast("zext", I64)
        with loop(first, stop) as number:
            yield number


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


def _enter(job: Value) -> None:
    _run_with_subnormals(job)
    fields, now = read(Job, job), stack(job, 16)
    with provided((fields.workers > 1) & (fields.clock > 0)):
        clock = fields.clock.pointer(ir.FunctionType(I32, [I32, I64]))
        job.builder.call(clock, [I32(time.CLOCK_MONOTONIC if _CLOCK else 0), now.ir])
        nanoseconds = now.load(I64) * 10**9 + (now + 8).load(I64)
        job.builder.cmpxchg((job + 8 * _FINISHED).pointer(I64), I64(0), nanoseconds.ir, "monotonic")


_entry = deferred(_enter)
_CLOCK = threads.c_function("clock_gettime") if sys.platform == "linux" else 0  # elsewhere Python has another clock
_FINISHED = Job._fields.index("finished")


class Call(NamedTuple):
    """All of a launch but its tensors."""

    owner: object  # of the records
    most_workers: int
    scratch: int  # bytes for each
    addresses: Sequence[int]  # of the records and of the kernel
    tail: bytes  # what follows the tensors

    def job(self, workers: int, scratch: int, tensors: Sequence[int]) -> bytes:
        fields = (0, 0, 0, _CLOCK, workers, scratch, *self.addresses, *tensors)
        return struct.pack(f"{len(fields)}q", *fields) + self.tail


class _Listener(threading.local):
    hear: Callable[[Call, Sequence[Any]], bool] | None = None  # is told of each launch, and says whether to run it


listener = _Listener()


def submit(call: Call, tensors: Sequence[Any]) -> None:
    if listener.hear is not None and not listener.hear(call, tensors):
        return
    workers = min(call.most_workers, threads.available())
    scratch = torch.empty(workers * call.scratch, dtype=torch.uint8, device="cpu") if call.scratch else None
    start, *addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (scratch, *tensors)]
    run_job(call.job(workers, start, addresses), workers, (call, scratch, tensors))


def run_job(packed: bytes, workers: int, memory: object) -> None:
    job = (ctypes.c_int64 * (len(packed) // 8)).from_buffer_copy(packed)
    threads.run_on(workers, _entry(), job, memory, lambda: job[_FINISHED])


def run_here(build: Callable[[], Native], tensors: Sequence[torch.Tensor], *sizes: int) -> None:
    """Runs a kernel that has no plan, on one thread. The addresses and then the sizes follow its `Job`, as int64."""
    submit(Call(None, 1, 0, (0, build().address), struct.pack(f"{len(sizes)}q", *sizes)), tensors)


def arguments_of(job: Value, count: int) -> list[Value]:
    """Those that `run_here` gave."""
    return [(job + JOB_SIZE + 8 * i).load(I64) for i in range(count)]


def _in_memory(field: Any, owners: list[Any]) -> int:
    """An integer as it is. A tuple of fields, or a `deferred` function, becomes its address."""
    if isinstance(field, int):
        return field
    if callable(field):
        owners.append(native := field())
        return native.address
    owners.append(record := (ctypes.c_int64 * len(field))(*[_in_memory(each, owners) for each in field]))
    return ctypes.addressof(record)


class Launch:
    """A kernel, which is compiled when it first runs, and the records that describe one problem to it."""

    def __init__(
        self, build: Callable[[], Native], records: Iterable[Any], workers: int, scratch: int = 0, numbers: int = 0
    ) -> None:
        """`workers` is the most that the problem has use for, and `scratch` the bytes that each needs."""
        self._parts = tuple(field for record in records for field in record), build
        self._addresses: list[int] = []
        self._owners: list[Any] = []
        self._scratch, self._numbers = scratch, numbers
        self._most_workers = max(1, min(workers, os.cpu_count() or 1, WORKSPACE_LIMIT // max(scratch, 1)))

    @property
    def workspace(self) -> int:
        """The most bytes that a call allocates, whatever the thread count."""
        return self._most_workers * self._scratch

    def __call__(self, *arguments: Any) -> None:
        """Runs on tensors, any of which may be None, and then numbers."""
        if not self._addresses:
            self._addresses = [_in_memory(part, self._owners) for part in self._parts]
        tensors = len(arguments) - self._numbers
        tail = struct.pack(f"{self._numbers}d", *arguments[tensors:])
        submit(Call(self, self._most_workers, self._scratch, self._addresses, tail), arguments[:tensors])
