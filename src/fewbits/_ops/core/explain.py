"""Describing a plan instead of running it."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from fewbits._kernels.problems import Plan


@dataclass(frozen=True)
class Explanation:
    """Which kernel would run, and why. Names and tiles describe this release, and may change with tuning.

    Attributes:
        backend: "hopper", "portable", "cpu" or "reference", or "none" for an empty result.
        kernel: The kernel's name.
        tiles: Its tile sizes and other launch parameters.
        reason: Why it was chosen.
        workspace: The bytes of scratch memory that each call allocates.
    """

    __module__ = "fewbits"  # pickles name the public path

    backend: str
    kernel: str
    tiles: dict[str, int]
    reason: str
    workspace: int

    def __str__(self) -> str:
        tiles = ", ".join(f"{name}={size}" for name, size in self.tiles.items())
        return f"{self.backend} {self.kernel}({tiles}): {self.reason}"


class Explained(Exception):
    """Ends a `generate` that is being explained."""


class _Recorder(threading.local):
    plans: list[Plan] | None = None
    alone = False  # whether no later step takes the result, so that it needs no memory
    modes = 0  # the dispatch modes that record launches, and so must not see our operators
    generation = False  # whether `generate` is to raise `Explained`


recorder = _Recorder()
Summary = Callable[[list[Plan]], Plan]
_operations: dict[Callable[..., Any], Summary | None] = {}


def explainable(*operations: Callable[..., Any], summary: Summary | None = None) -> None:
    """An operation of several steps has a `summary`, which makes one plan of theirs."""
    _operations.update(dict.fromkeys(operations, summary))


def explain(operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Says which kernel `operation(*args, **kwargs)` would run, without compiling or running it.

    For a converted model's `generate` it says what a step has fused, or why the model runs as it is.
    """
    if _is_generate(operation):
        return _explain_generation(operation, *args, **kwargs | {"streamer": None})
    plan = plan_of(operation, *args, **kwargs)
    return Explanation(plan.backend, plan.kernel, dict(plan.tiles), plan.reason, plan.workspace)


def _is_generate(operation: Any) -> bool:
    """A converted model has a function of its own, which the method of a wrapper such as peft's calls."""
    owner = (
        operation.args[0] if isinstance(operation, partial) and operation.args else getattr(operation, "__self__", None)
    )
    is_method = isinstance(owner, torch.nn.Module) and operation == getattr(owner, "generate", None)
    return is_method and any("generate" in vars(module) for module in owner.modules())  # type: ignore[union-attr]


def _explain_generation(generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    recorder.generation = True
    try:
        generate(*args, **kwargs)
    except Explained as explained:
        return explained.args[0]
    finally:
        recorder.generation = False
    raise ValueError("this generate does not use transformers' loops, so there is nothing of ours to explain")


def plans_of(function: Callable[[], Any], alone: bool = False) -> list[Plan]:
    """Those of the operations that it calls, which leave their results unwritten."""
    plans: list[Plan] = []
    recorder.plans, recorder.alone = plans, alone
    try:
        with torch.no_grad():
            function()
    finally:
        recorder.plans, recorder.alone = None, False
    return plans


def compile_plans(plans: Iterable[Plan], device: torch.device) -> None:
    """Side by side. One launch of each variant goes first, so that two threads seldom compile the same kernel."""
    launches = {id(launch): launch for plan in plans for launch in plan.launches}.values()
    with ThreadPoolExecutor(initializer=torch.cuda.set_device, initargs=(device,)) as pool:
        for group in ({launch.variant: launch for launch in launches}.values(), launches):
            list(pool.map(lambda launch: launch.compile(), group))


def plan_of(operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Plan:
    if operation not in list(_operations):  # it may be unhashable
        names = ", ".join(f"fewbits.{known.__name__}" for known in _operations)
        raise TypeError(f"operation is {operation!r}; it must be one of {names}")
    summary = _operations[operation]
    plans = plans_of(lambda: operation(*args, **kwargs), summary is None)
    if not plans:
        raise ValueError("the tensors are fake; to choose a kernel they must be on a real device")
    return summary(plans) if summary else plans[-1]
