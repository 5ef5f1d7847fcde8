"""What a kernel is given, and how its work is shared among threads.

A kernel takes the address of a `Job`. Each thread counts itself in, then claims tasks until they run out, so a
thread that is late or descheduled holds up little. No result may depend on which thread ran a task.

PyTorch's OpenMP workers spin for milliseconds after each of its operations, so threads of our own would
compete with them for the cores. Kernels run on those workers wherever they can be reached.
"""

import ctypes
import multiprocessing
import os
import struct
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from fewbits._compat import LIBRARY_FILE
from fewbits._kernels.cpu.jit import host
from fewbits._kernels.cpu.jit.compile import Native, deferred
from fewbits._kernels.cpu.jit.simd import I8, I32, I64, SIGNATURE, Value, Variable, loop, read, stack

WORKSPACE_LIMIT = 48 << 20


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


_entry = deferred(_run_with_subnormals)


def run_here(build: Callable[[], Native], tensors: Iterable[torch.Tensor], *sizes: int) -> None:
    """Runs a kernel that has no plan, on this thread. The addresses and then the sizes follow its `Job`, as int64."""
    fields = 0, 0, 1, 0, 0, build().address, *[tensor.data_ptr() for tensor in tensors], *sizes
    _entry().ctypes(struct.pack(f"{len(fields)}q", *fields))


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
        workers = min(self._most_workers, torch.get_num_threads())
        scratch = torch.empty(workers * self._scratch, dtype=torch.uint8, device="cpu") if self._scratch else None
        tensors = len(arguments) - self._numbers
        start, *addresses = [0 if tensor is None else tensor.data_ptr() for tensor in (scratch, *arguments[:tensors])]
        fields = (0, 0, workers, start, *self._addresses, *addresses)
        packed = struct.pack(f"{len(fields)}q{self._numbers}d", *fields, *arguments[tensors:])
        job = (ctypes.c_int64 * (len(packed) // 8)).from_buffer_copy(packed)
        _run_on(workers, _entry(), job, (self, scratch, arguments))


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


def _run_on(workers: int, function: Any, argument: Any, memory: object) -> None:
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
