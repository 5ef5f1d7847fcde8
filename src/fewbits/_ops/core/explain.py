"""Describing a plan instead of running it."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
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


class _Recorder(threading.local):
    plans: list[Plan] | None = None
    alone = False  # whether no later step takes the result, so that it needs no memory


recorder = _Recorder()
Summary = Callable[[list[Plan]], Plan]
_operations: dict[Callable[..., Any], Summary | None] = {}


def explainable(*operations: Callable[..., Any], summary: Summary | None = None) -> None:
    """An operation of several steps has a `summary`, which makes one plan of theirs."""
    _operations.update(dict.fromkeys(operations, summary))


def explain(operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Says which kernel `operation(*args, **kwargs)` would run, without compiling or running it."""
    plan = plan_of(operation, *args, **kwargs)
    return Explanation(plan.backend, plan.kernel, dict(plan.tiles), plan.reason, plan.workspace)


def plan_of(operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Plan:
    if operation not in list(_operations):  # it may be unhashable
        names = ", ".join(f"fewbits.{known.__name__}" for known in _operations)
        raise TypeError(f"operation is {operation!r}; it must be one of {names}")
    plans: list[Plan] = []
    summary = _operations[operation]
    recorder.plans, recorder.alone = plans, summary is None
    try:
        with torch.no_grad():
            operation(*args, **kwargs)
    finally:
        recorder.plans, recorder.alone = None, False
    if not plans:
        raise ValueError("the tensors are fake; to choose a kernel they must be on a real device")
    return summary(plans) if summary else plans[-1]
