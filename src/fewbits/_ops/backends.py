"""Which backend plans a problem. Triton and Numba are imported here, when first needed."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from fewbits._kernels.problems import Dequantize, Gemm, Plan, Quantize
from fewbits._ops import reference
from fewbits._options import Settings

if TYPE_CHECKING:
    from fewbits._kernels.shared.target import Target


class Site(NamedTuple):
    """Where and how an operation is to run."""

    device: torch.device
    settings: Settings


def backend_for(device: torch.device, forced: str | None = None) -> str:
    """The backend that serves a device: the best that it has, or `forced` if it has that one."""
    if device.type == "cpu":
        usable = ["cpu", "portable"] if os.environ.get("TRITON_INTERPRET") == "1" else ["cpu"]
    elif device.type == "cuda":
        usable = ["hopper", "portable"] if _target(device).is_hopper else ["portable"]
    else:
        usable = []
    if forced == "reference" or forced in usable:
        return forced
    if not usable:
        raise ValueError(f"the tensors are on {device}; they must be on the CPU, or on an NVIDIA or AMD GPU")
    if forced is not None:
        raise ValueError(
            f"backend is {forced!r}; for tensors on {device} it must be one of {', '.join(usable)}, reference"
        )
    return usable[0]


def plan(problem: Quantize | Dequantize | Gemm, site: Site) -> Plan:
    device, settings = site
    backend = backend_for(device, settings.backend)
    if backend == "reference":
        return _planner(reference, problem)(problem)
    if backend == "cpu":
        from fewbits._kernels import cpu

        return _planner(cpu, problem)(problem)
    return plan_for_target(problem, _target(device).limited_to(settings.processors), backend)


def plan_for_target(problem: Quantize | Dequantize | Gemm, target: "Target", backend: str) -> Plan:
    from fewbits._kernels import portable

    if backend != "hopper" or not isinstance(problem, Gemm):
        return _planner(portable, problem)(problem, target)
    from fewbits._kernels import hopper

    if obstacle := hopper.obstacle(problem):
        return portable.plan_gemm(problem, target).because(obstacle)
    return hopper.plan_gemm(problem, target)


def _planner(backend: Any, problem: tuple) -> Callable[..., Plan]:
    return getattr(backend, f"plan_{type(problem).__name__.lower()}")


def _target(device: torch.device) -> "Target":
    from fewbits._kernels.shared.target import target_of

    return target_of(device)
