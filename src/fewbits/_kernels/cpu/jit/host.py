"""What the processor that Numba compiles for can do."""

import platform

from llvmlite import binding
from numba.core import codegen, config

NAME = binding.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_FEATURES = set(FEATURES.split(","))

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")

# The float32 lanes of an accumulator. Arm has 32 registers of four lanes, and uses them in pairs.
LANES = 16 if "+avx512f" in _FEATURES else 8

# Without the instructions LLVM calls a float16 library, which Numba's linker does not always have.
CONVERTS_HALVES = {"+f16c", "+avx"} <= _FEATURES or IS_ARM
