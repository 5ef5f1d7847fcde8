"""Random operations, shapes, formats and streams, each checked, for a long time and in flat memory.

    PYTHONPATH=. python tests/support/soak.py --minutes 10

A family is an operation with the formats, layouts and widths that its kernels are compiled for. A step calls one with
new sizes and values, checks the result, and on a GPU calls it again on several streams at once. New families join
during the first two thirds of the time. After that, memory must not grow, but for the code of a newly compiled kernel.
"""

import argparse
import ctypes
import gc
import os
import random
import sys
import time
import traceback
from collections import Counter
from pathlib import Path
from unittest import mock

import soak_cases
import torch
from tensors import assert_same_bits
from torch.utils._pytree import tree_map

import fewbits as fb
from fewbits._kernels.cpu.jit.compile import _native
from fewbits._ops.core import operation

WARM_UP = 2 / 3
COMPILING = 0.6  # of the time so far, above which no new family joins
PLANS_KEPT = 16  # for each operation: few, so that the caches are full before the warm-up ends
HOST_ALLOWANCE = 32 << 20  # for the fragments of the C and Python heaps
HEAD_START = 1_000_000  # cycles for which the streams are held back, while the host fills them


class Soak:
    def __init__(self, device, seed=0):
        self.device, self.random = torch.device(device), random.Random(seed)
        self.streams = [torch.cuda.Stream() for _ in range(4)] if self.device.type == "cuda" else []
        self.next_family, self.families = seed * 100_000, []
        self.steps, self.failures = Counter(), []
        self.gpu_kernels, self.seconds_compiling = 0, 0.0

    def run(self, seconds):
        """Returns what went wrong."""
        if self.streams:
            import triton

            triton.knobs.compilation.listener = self.count_kernel  # which hears of those from the disk too
        with mock.patch.object(operation, "CALLS_KEPT", PLANS_KEPT):
            self.warm_up(seconds * WARM_UP)
            self.report("warm-up")
            self.hold_steady(seconds * (1 - WARM_UP))
            self.report("in all")
        return self.failures

    def warm_up(self, seconds):
        start = time.monotonic()
        for _ in soak_cases.OPERATIONS:
            self.add_family()
        while (elapsed := time.monotonic() - start) < seconds:
            if self.seconds_compiling <= COMPILING * elapsed or not self.families:
                self.add_family()
            for _ in range(4):
                self.visit_any()

    def add_family(self):
        self.families.append(self.next_family)
        self.next_family += 1
        self.visit(self.families[-1])

    def hold_steady(self, seconds):
        gc.collect()
        end, host, device, grown = time.monotonic() + seconds, host_bytes(), self.device_bytes(), 0
        while time.monotonic() < end and self.families:
            kernels = self.kernels()
            self.visit_any()
            before, host = host, host_bytes()
            grown += host - before if self.kernels() == kernels else 0
        gc.collect()
        grown, device = grown + host_bytes() - host, self.device_bytes() - device
        print(f"growth after the warm-up: host {grown / 2**20:.1f} MiB, device {device} bytes")
        if grown > HOST_ALLOWANCE:
            self.failures.append(f"host memory grew by {grown} bytes")
        if device > 0:
            self.failures.append(f"device memory grew by {device} bytes")

    def visit_any(self):
        if self.families:
            self.visit(self.random.choice(self.families))

    def visit(self, family):
        """A family that fails is dropped, and the others go on."""
        seed, kernels, start = self.random.randrange(2**31), self.kernels(), time.monotonic()
        try:
            self.step(family, seed)
        except Exception:
            self.families.remove(family)
            self.failures.append(f"{operation_of(family).__name__} failed: --replay {family} {seed}")
            print(self.failures[-1], traceback.format_exc(), sep="\n", flush=True)
            if self.streams:
                torch.cuda.synchronize()  # raises after a fault that no later call would survive
        self.steps[operation_of(family).__name__] += 1
        if self.kernels() != kernels:
            gc.collect()
            self.seconds_compiling += time.monotonic() - start

    def step(self, family, seed):
        torch.manual_seed(seed)
        random.seed(seed)
        choose, draw = random.Random(family).choice, operation_of(family)
        with fb.options(pdl=choose(["safe", "safe", "eager", "off"])):
            call, check = draw(choose, lambda size: random.randint(size, 2 * size), self.device)
            check(first := call())
            for again in self.at_once(call) if self.streams else [call()]:
                if draw is soak_cases.epilogue:  # whose check is exact, and skips the rows that may hold anything
                    check(again)
                else:
                    tree_map(assert_same_bits, again, first)

    def at_once(self, call):
        """The results of calls that follow one another on each of several streams."""
        results, streams = [], random.sample(self.streams, random.randint(1, 3))
        torch.cuda._sleep(HEAD_START)
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream())
        for stream in streams * 2:
            with torch.cuda.stream(stream):
                results.append(call())
        torch.cuda.synchronize()
        return results

    def count_kernel(self, **_):
        self.gpu_kernels += 1

    def kernels(self):
        return self.gpu_kernels + _native.cache_info().currsize

    def device_bytes(self):
        return torch.cuda.memory_allocated() if self.streams else 0

    def report(self, title):
        counts = ", ".join(f"{name} {count}" for name, count in self.steps.items())
        print(
            f"{title}: {len(self.families)} families, {self.kernels()} kernels, {self.steps.total()} steps ({counts})"
        )
        sys.stdout.flush()


def operation_of(family):
    return soak_cases.OPERATIONS[family % len(soak_cases.OPERATIONS)]


def host_bytes():
    """Resident memory, once glibc has given back what is free."""
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cuda", "cpu"])
    parser.add_argument("--seed", type=int, default=0, help="each seed has families of its own")
    parser.add_argument("--replay", type=int, nargs=2, metavar=("FAMILY", "STEP"), help="run one step that failed")
    arguments = parser.parse_args()
    soak = Soak(arguments.device, arguments.seed)
    if arguments.replay:
        soak.step(*arguments.replay)
    elif failures := soak.run(60 * arguments.minutes):
        sys.exit("\n".join(failures))
    print("passed")


if __name__ == "__main__":
    main()
