"""Which backend plans a problem. A backend's modules, and with them Triton or LLVM, are imported when first needed."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from fewbits._compat import is_known_triton
from fewbits._kernels.problems import Gemm, Map, Plan
from fewbits._kernels.problems.attention import Attention, PageWrite
from fewbits._kernels.problems.cast_transpose import CastTranspose
from fewbits._kernels.problems.fused import CacheWrite, DecodeAttention, FusedGemv, TopK
from fewbits._kernels.problems.gather import Gather
from fewbits._kernels.problems.reduce import Reduce, Softmax
from fewbits._kernels.problems.routing import Combine, Dispatch
from fewbits._options import Settings, state

if TYPE_CHECKING:
    from fewbits._kernels.runtime.target import Target


class ExecContext(NamedTuple):
    """Where and how an operation is to run."""

    device: torch.device
    settings: Settings

    @property
    def backend(self) -> str:
        return backend_for(self.device, self.settings.backend)


class Backend(NamedTuple):
    serves: Callable[[torch.device], bool]
    has_target: bool  # whether its planners take a `Target` after the problem. The others take `batch_invariant`
    fallback: str | None = None  # which plans what this one has no planner for, or refuses


class Planner(NamedTuple):
    module: str  # in `fewbits._kernels`
    function: str
    refuses: bool = False  # whether the module has an `unsupported_reason`, with the same arguments, to be asked first
    only_stores: bool = False  # whether a reduction's `finish` may do nothing but store the result


# The best first. The reference serves every device, but only when it is asked for.
BACKENDS = {
    "cpu": Backend(lambda device: device.type == "cpu", False),
    "hopper": Backend(lambda device: device.type == "cuda" and _is_hopper(device), True, fallback="portable"),
    "portable": Backend(lambda device: device.type == "cuda" or _is_interpreted(device), True),
    "reference": Backend(lambda device: False, False),
}
PLANNERS: dict[tuple[type, str], Planner] = {
    (Map, "portable"): Planner("portable.elementwise.plan", "plan_passes"),
    (Map, "cpu"): Planner("cpu", "plan_map"),
    (Map, "reference"): Planner("reference", "plan_map"),
    (Gemm, "hopper"): Planner("hopper.gemm.plan", "plan_gemm", refuses=True),
    (Gemm, "portable"): Planner("portable.gemm.plan", "plan_fastest"),
    (Gemm, "cpu"): Planner("cpu", "plan_gemm"),
    (Gemm, "reference"): Planner("reference", "plan_gemm"),
    (Attention, "hopper"): Planner("hopper.attention.plan", "plan_attention", refuses=True),
    (Attention, "portable"): Planner("portable.attention.plan", "plan_attention"),
    (Attention, "cpu"): Planner("cpu", "plan_attention"),
    (Attention, "reference"): Planner("reference", "plan_attention"),
    (PageWrite, "portable"): Planner("portable.attention.write", "plan_page_write"),
    (PageWrite, "cpu"): Planner("cpu.attention.write", "plan_page_write"),
    (PageWrite, "reference"): Planner("reference", "plan_page_write"),
    (Reduce, "portable"): Planner("portable.reduce.plan", "plan_reduce"),
    (Reduce, "cpu"): Planner("cpu", "plan_reduce", only_stores=True),
    (Reduce, "reference"): Planner("reference", "plan_reduce"),
    (Softmax, "portable"): Planner("portable.reduce.plan", "plan_softmax"),
    (Softmax, "cpu"): Planner("cpu", "plan_softmax", only_stores=True),
    (Softmax, "reference"): Planner("reference", "plan_softmax", only_stores=True),
    (Dispatch, "portable"): Planner("portable.moe.plan", "plan_dispatch"),
    (Dispatch, "cpu"): Planner("cpu", "plan_dispatch"),
    (Dispatch, "reference"): Planner("reference", "plan_dispatch"),
    (Combine, "portable"): Planner("portable.moe.plan", "plan_combine"),
    (Combine, "cpu"): Planner("cpu", "plan_combine"),
    (Combine, "reference"): Planner("reference", "plan_combine"),
    (CastTranspose, "portable"): Planner("portable.cast_transpose.plan", "plan_cast_transpose"),  # elsewhere, `Map`s
    (Gather, "portable"): Planner("portable.gather.plan", "plan_gather"),  # elsewhere, PyTorch's
    # Elsewhere `_ops.fused` makes these of other operations.
    (FusedGemv, "hopper"): Planner("hopper.fused_gemv.plan", "plan_fused_gemv"),
    (CacheWrite, "portable"): Planner("portable.kv_cache.plan", "plan_cache_write"),
    (CacheWrite, "cpu"): Planner("cpu", "plan_cache_write"),
    (DecodeAttention, "portable"): Planner("portable.kv_cache.plan", "plan_decode_attention"),
    (TopK, "portable"): Planner("portable.moe.top_k", "plan_top_k"),
    (TopK, "cpu"): Planner("cpu", "plan_top_k"),
}


def backend_for(device: torch.device, forced: str | None = None) -> str:
    """The backend that serves a device: the best that it has, or `forced` if it has that one."""
    usable = [name for name, backend in BACKENDS.items() if backend.serves(device)]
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


def plan(problem: Any, context: ExecContext, *choices: Any) -> Plan:
    backend = context.backend
    target = configured(context) if BACKENDS[backend].has_target else context.settings.batch_invariant
    return plan_on(problem, target, backend, *choices)


def plan_on(problem: Any, target: "Target | bool", backend: str, *choices: Any) -> Plan:
    planner, fallback = planner_for(type(problem), backend), BACKENDS[backend].fallback
    assert planner
    module = module_of(planner)
    if fallback and planner.refuses and (reason := module.unsupported_reason(problem, target)):
        return plan_on(problem, target, fallback).because(reason)
    return getattr(module, planner.function)(problem, target, *choices)


def planner_for(kind: type, backend: str) -> Planner | None:
    fallback = BACKENDS[backend].fallback
    return PLANNERS.get((kind, backend)) or (planner_for(kind, fallback) if fallback else None)


def has_planner(kind: type, device: torch.device) -> bool:
    """Under the options that are in force."""
    return planner_for(kind, backend_for(device, Settings.parse(state.text).backend)) is not None


@cache
def module_of(planner: Planner) -> Any:
    return import_module(f"fewbits._kernels.{planner.module}")


def configured(context: ExecContext) -> "Target":
    _, pdl, batch_invariant, num_sms = context.settings
    return _with_options(_target(context.device), pdl if is_known_triton() else "off", batch_invariant, num_sms)


@lru_cache(256)
def _with_options(target: "Target", pdl: str, batch_invariant: bool, num_sms: int | None) -> "Target":
    return replace(target.limited_to(num_sms), pdl=pdl, batch_invariant=batch_invariant)


def _is_hopper(device: torch.device) -> bool:
    return is_known_triton() and _target(device).is_hopper


def _is_interpreted(device: torch.device) -> bool:
    return device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"


def _target(device: torch.device) -> "Target":
    from fewbits._kernels.runtime.target import target_of

    return target_of(device)
