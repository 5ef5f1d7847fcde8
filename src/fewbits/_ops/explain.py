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


recorder = _Recorder()
_operations: list[Callable[..., Any]] = []


def explainable(*operations: Callable[..., Any]) -> None:
    _operations.extend(operations)


def explain(operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Says which kernel `operation(*args, **kwargs)` would run, without compiling or running it."""
    if operation not in _operations:
        names = ", ".join(f"fewbits.{known.__name__}" for known in _operations)
        raise TypeError(f"operation is {operation!r}; it must be one of {names}")
    plans: list[Plan] = []
    recorder.plans = plans
    try:
        with torch.no_grad():
            operation(*args, **kwargs)
    finally:
        recorder.plans = None
    if not plans:
        raise ValueError("the tensors are fake; to choose a kernel they must be on a real device")
    plan = plans[-1]
    return Explanation(plan.backend, plan.kernel, dict(plan.tiles), plan.reason, plan.workspace)
