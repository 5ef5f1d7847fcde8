"""Which backend plans a problem. Triton and llvmlite are imported here, when first needed."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch

from fewbits._compat import is_known_triton
from fewbits._kernels.problems import Gemm, Map, Plan
from fewbits._kernels.problems.attention import Attention
from fewbits._kernels.problems.passes import plan_in_passes
from fewbits._kernels.reference import plan as reference
from fewbits._options import Settings

if TYPE_CHECKING:
    from fewbits._kernels.runtime.target import Target


class ExecContext(NamedTuple):
    """Where and how an operation is to run."""

    device: torch.device
    settings: Settings


def backend_for(device: torch.device, forced: str | None = None) -> str:
    """The backend that serves a device: the best that it has, or `forced` if it has that one."""
    if device.type == "cpu":
        usable = ["cpu", "portable"] if os.environ.get("TRITON_INTERPRET") == "1" else ["cpu"]
    elif device.type == "cuda":
        usable = ["hopper", "portable"] if is_known_triton() and _target(device).is_hopper else ["portable"]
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


def runs_on_host(context: ExecContext) -> bool:
    """Whether a plan may read its tensors' values. Triton's interpreter stands for a GPU."""
    return context.device.type == "cpu" and context.settings.backend != "portable"


def plan_map(problem: Map, context: ExecContext) -> Plan:
    backend = backend_for(context.device, context.settings.backend)
    if backend == "reference":
        return reference.plan_map(problem)
    if backend == "cpu":
        from fewbits._kernels import cpu

        return plan_in_passes(problem, cpu.holds_blocks, lambda each, _: cpu.plan_map(each))
    return plan_map_for(problem, configured(context))


def plan_map_for(problem: Map, target: "Target") -> Plan:
    from fewbits._kernels import portable

    return plan_in_passes(
        problem, portable.holds_blocks, lambda each, followed: portable.plan_map(each, target, followed)
    )


def plan_gemm(problem: Gemm, context: ExecContext) -> Plan:
    backend = backend_for(context.device, context.settings.backend)
    if backend == "reference":
        return reference.plan_gemm(problem)
    if backend == "cpu":
        from fewbits._kernels import cpu

        return cpu.plan_gemm(problem, context.settings.batch_invariant)
    return plan_gemm_for(problem, configured(context), backend)


def plan_gemm_for(problem: Gemm, target: "Target", backend: str) -> Plan:
    from fewbits._kernels import portable

    if backend != "hopper":
        return portable.plan_gemm(problem, target)
    from fewbits._kernels import hopper

    if obstacle := hopper.unsupported_reason(problem):
        return portable.plan_gemm(problem, target).because(obstacle)
    return hopper.plan_gemm(problem, target)


def plan_attention(problem: Attention, context: ExecContext) -> Plan:
    backend = backend_for(context.device, context.settings.backend)
    if backend == "reference":
        return reference.plan_attention(problem)
    if backend == "cpu":
        from fewbits._kernels import cpu

        return cpu.plan_attention(problem, context.settings.batch_invariant)
    return plan_attention_for(problem, configured(context), backend)


def plan_attention_for(problem: Attention, target: "Target", backend: str) -> Plan:
    from fewbits._kernels.portable.attention import plan as portable

    if backend != "hopper":
        return portable.plan_attention(problem, target)
    from fewbits._kernels.hopper.attention import plan as hopper

    if obstacle := hopper.unsupported_reason(problem, target):
        return portable.plan_attention(problem, target).because(obstacle)
    return hopper.plan_attention(problem, target)


def configured(context: ExecContext) -> "Target":
    _, pdl, batch_invariant, processors = context.settings
    return replace(
        _target(context.device).limited_to(processors),
        pdl=pdl if is_known_triton() else "off",
        batch_invariant=batch_invariant,
    )


def _target(device: torch.device) -> "Target":
    from fewbits._kernels.runtime.target import target_of

    return target_of(device)
