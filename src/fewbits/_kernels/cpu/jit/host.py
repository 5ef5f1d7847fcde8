"""What the processor that kernels are compiled for can do."""

import os
import platform
from contextlib import suppress

from llvmlite import binding

TRIPLE, NAME, FEATURES = binding.get_process_triple(), "generic", ""
if not os.environ.get("FEWBITS_TEST_GENERIC_CPU"):
    NAME = binding.get_host_cpu_name()
    with suppress(RuntimeError):  # LLVM cannot list them on every system
        FEATURES = binding.get_host_cpu_features().flatten()
_FEATURES = set(FEATURES.split(","))

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")

# The float32 lanes of an accumulator. Arm has 32 registers of four lanes, and uses them in pairs.
LANES = 16 if "+avx512f" in _FEATURES else 8

PERMUTES = "+avx2" in _FEATURES  # whether a vector of eight floats can be a table

# The best instruction for sums of products of bytes, and the int32 lanes that it takes.
_INTEGER_DOTS = (
    ({"+avx512vnni", "+avx512vl"}, "vpdpbusd", 16),
    ({"+avxvnni"}, "vpdpbusd", 8),
    ({"+avx512bw"}, "vpmaddubsw", 16),
    ({"+avx2"}, "vpmaddubsw", 8),
    ({"+dotprod"}, "sdot", 4),
)


def integer_dot(features: set[str]) -> tuple[str, int]:
    return next(((name, lanes) for needs, name, lanes in _INTEGER_DOTS if needs <= features), ("generic", 4))


# LLVM lists no features on macOS, where every Arm processor has the dot products.
INTEGER_DOT = integer_dot({"+dotprod"} if NAME.startswith("apple-m") else _FEATURES)

# Without the instructions LLVM calls a float16 library, which the process may not have.
CONVERTS_HALVES = {"+f16c", "+avx"} <= _FEATURES or IS_ARM
