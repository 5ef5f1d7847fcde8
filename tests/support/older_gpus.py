"""A pytest plugin that makes a newer NVIDIA GPU stand for an older one, whose PTX its driver can assemble.

The plans, the limits, Triton's code and the launcher are all the older card's. Only the machine code is not.
"""

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from fewbits._kernels.runtime.target import Target

OLDER = {
    "sm80": Target("cuda", 80, 32, 108, 166_912),
    "sm86": Target("cuda", 86, 32, 82, 101_376),
    "sm89": Target("cuda", 89, 32, 128, 101_376),
}


def pytest_addoption(parser):
    parser.addoption("--as-target", choices=OLDER, help="plan and compile for that GPU, and run its PTX on this one")


def pytest_configure(config):
    if not (name := config.getoption("as_target")):
        return
    if not torch.cuda.is_available() or torch.version.hip or torch.cuda.get_device_capability()[0] < 9:
        raise pytest.UsageError("--as-target needs an NVIDIA GPU from sm90 on")
    stand_for(name)


def pytest_report_header(config):
    return (name := config.getoption("as_target")) and f"running the PTX of {name} on {torch.cuda.get_device_name()}"


def stand_for(name):
    """Call this before any kernel is planned."""
    target, driver = OLDER[name], triton.runtime.driver.active
    limits, load = driver.utils.get_device_properties, CompiledKernel._init_handles

    def older_limits(device):
        own = limits(device)
        num_sms = min(own["multiprocessor_count"], target.num_sms)
        return own | {"max_shared_mem": target.shared_memory, "multiprocessor_count": num_sms}

    def load_ptx(compiled):
        if compiled.metadata.target.arch == target.arch:  # Inductor asks PyTorch for the GPU
            compiled.kernel = compiled.asm["ptx"].encode()
        load(compiled)

    driver.get_current_target = lambda: GPUTarget(target.vendor, target.arch, target.warp_size)
    driver.utils.get_device_properties, CompiledKernel._init_handles = older_limits, load_ptx
