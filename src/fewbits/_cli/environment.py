"""The software and hardware in use."""

import platform
from importlib import metadata
from typing import Any

import torch

import fewbits
from fewbits._ops.backends import backend_for
from fewbits._options import Settings, state


def describe(device: torch.device) -> dict[str, Any]:
    versions: dict[str, str | None] = {
        "fewbits": fewbits.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    # Triton's distribution has other names on ROCm and in nightly builds.
    distributions = metadata.packages_distributions()
    for package in ("triton", "numba", "transformers"):
        versions[package] = next(map(metadata.version, distributions.get(package, [])), None)
    return {"versions": versions, **describe_device(device)}


def describe_device(device: torch.device) -> dict[str, str]:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        hardware = f"{platform.machine()}, {torch.get_num_threads()} threads"
    backend = backend_for(device, Settings.parse(state.text).backend)
    return {"device": str(device), "hardware": hardware, "backend": backend}
