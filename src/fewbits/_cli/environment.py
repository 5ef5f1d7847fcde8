"""The software and hardware in use."""

import platform
from importlib import metadata
from typing import Any

import torch

import fewbits
from fewbits._ops.core.backends import backend_for
from fewbits._options import Settings, state


def describe(device: torch.device) -> dict[str, Any]:
    versions: dict[str, str | None] = {
        "fewbits": fewbits.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    # Triton's distribution has other names on ROCm and in nightly builds. Numba is unused, but its key is promised.
    distributions = metadata.packages_distributions()
    for package in ("triton", "llvmlite", "numba", "transformers"):
        versions[package] = next(map(metadata.version, distributions.get(package, [])), None)
    return {"versions": versions, **describe_device(device)}


def describe_device(device: torch.device) -> dict[str, str]:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        threads = torch.get_num_threads()
        hardware = f"{platform.machine()}, {threads} thread{'s' * (threads > 1)}"
    backend = backend_for(device, Settings.parse(state.text).backend)
    return {"device": str(device), "hardware": hardware, "backend": backend}


def describe_limits(device: torch.device) -> dict[str, Any]:
    """What the device's plans depend on."""
    system = {"system": f"{platform.system()} {platform.machine()}"}
    if device.type == "cpu":
        from fewbits._kernels.cpu.jit import host

        return system | {"architecture": host.NAME, "vectors": torch.backends.cpu.get_cpu_capability()}
    from fewbits._kernels.runtime.target import target_of

    target = target_of(device)
    return system | {
        "runtime": f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}",
        "architecture": f"sm{target.arch}" if target.vendor == "cuda" else target.arch,
        "processors": target.num_sms,
        "warp_size": target.warp_size,
        "shared_memory": target.shared_memory,
    }
