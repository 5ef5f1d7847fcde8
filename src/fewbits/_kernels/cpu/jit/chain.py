"""Launches that run one after another in a single call, on threads that stay awake from one to the next.

No thread is waited for unless it is inside a kernel. Each launch has a *gate*, which counts the threads that have come
and those that are inside. The first to leave has found no task left, and closes the gate. The launch has ended when it
is closed and empty, so a thread that was descheduled finds the gates closed, and catches up.
"""

import struct
from collections.abc import Sequence

from llvmlite import ir

from fewbits._kernels.cpu.jit import host, threads
from fewbits._kernels.cpu.jit.compile import deferred
from fewbits._kernels.cpu.jit.launch import JOB_SIZE, Call, Job, count, run_job
from fewbits._kernels.cpu.jit.simd import I32, I64, SIGNATURE, Value, Variable, as_long_as, only_if, provided, read

_CLOSED, _CAME = 1 << 31, 1 << 32  # those inside are counted in the bits below
_LINE = 64  # a gate, with the size of its entry, has a cache line's room before its job
_SPINS = 4096  # of about 20 ns, after which a waiting thread leaves its core to others
_NAP = 50  # microseconds


class Chain:
    """Args:
    calls: Each with the addresses of its tensors.
    scratch: The address of `scratch_size` bytes, which they share.
    workers: The most threads.
    """

    def __init__(self, calls: Sequence[tuple[Call, Sequence[int]]], scratch: int, workers: int) -> None:
        entries = []
        for call, tensors in calls:
            job = call.job(min(call.most_workers, workers), scratch if call.scratch else 0, tensors)
            size = _LINE + len(job) + -len(job) % _LINE
            entries.append((struct.pack("2q", 0, size).ljust(_LINE, b"\0") + job).ljust(size, b"\0"))
        self._workers, body = min(workers, max(call.most_workers for call, _ in calls)), b"".join(entries)
        tail = struct.pack("2q", len(body), threads.c_function("usleep")) + body
        self._job = Call(None, 0, 0, (0, deferred(_run)().address), tail).job(self._workers, 0, ())

    def __call__(self, memory: object) -> None:
        """`memory` owns all that the launches touch."""
        run_job(self._job, self._workers, memory)


def scratch_size(calls: Sequence[Call], workers: int) -> int:
    return max((min(call.most_workers, workers) * call.scratch for call in calls), default=0)


def _run(address: Value) -> None:
    size, sleep = ((address + JOB_SIZE + 8 * i).load(I64) for i in range(2))
    entry, is_wanted = Variable(address + JOB_SIZE + 16), count("joined", address) < read(Job, address).workers
    end = entry.value + size
    with as_long_as(lambda: is_wanted & (entry.value < end)):
        gate, job = entry.value, entry.value + _LINE
        fields = read(Job, job)

        def admits(state: Value) -> Value:
            return (state & _CLOSED).equals(0) & (state >> 32 < fields.workers)

        with provided(admits(gate.acquire())):
            with provided(admits(gate.atomic("add", gate.like(_CAME + 1), "acq_rel"))):
                address.builder.call(fields.kernel.pointer(SIGNATURE), [job.ir])
                gate.atomic("or", gate.like(_CLOSED), "acq_rel")
            gate.atomic("add", gate.like(-1), "acq_rel")
        spins = Variable(gate.like(0))
        with as_long_as(lambda: ~(gate.acquire() & _CAME - 1).equals(_CLOSED)):
            _pause(gate)
            spins.value += 1
            with only_if((spins.value > _SPINS) & (sleep > 0)):
                address.builder.call(sleep.pointer(ir.FunctionType(I32, [I32])), [I32(_NAP)])
        entry.value += (gate + 8).load(I64)


def _pause(beside: Value) -> None:
    if host.IS_X86:
        beside.call("llvm.x86.sse2.pause", ir.VoidType())
    elif host.IS_ARM:
        beside.call("llvm.aarch64.isb", ir.VoidType(), I32(15))  # `yield` takes no time on most cores
