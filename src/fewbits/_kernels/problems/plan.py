"""What a backend answers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Plan:
    """How a backend will solve a problem.

    `run` may take only their addresses from its tensors: batch axes are flattened in the problem alone.
    """

    backend: str
    kernel: str
    tiles: dict[str, int]
    reason: str
    run: Callable[..., None]
    workspace: int = 0  # bytes allocated for each call
    launches: tuple[Any, ...] = ()  # the GPU kernels that `run` launches, which compile without a GPU

    def because(self, cause: str) -> "Plan":
        return replace(self, reason=f"{cause}; {self.reason}")


NOTHING_TO_DO = Plan("none", "none", {}, "the result is empty", lambda *tensors: None)
