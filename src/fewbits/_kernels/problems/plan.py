"""What a backend answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fewbits._kernels.problems.tensors import Strided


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


def in_sequence(plans: Sequence[Plan], given: int, scratch: Sequence[Strided], zeroed: Sequence[int] = ()) -> Plan:
    """One plan, described as the first, that runs them all.

    It supplies contiguous `scratch` tensors after the first `given` arguments, and clears the slots in `zeroed`.
    """
    plans = [each for each in plans if each is not NOTHING_TO_DO]
    first = plans[0] if plans else NOTHING_TO_DO
    if len(plans) < 2 and not scratch and not zeroed:
        return first
    made = [(torch.zeros if slot in zeroed else torch.empty, t.shape, t.dtype) for slot, t in enumerate(scratch, given)]
    cleared = [slot for slot in zeroed if slot < given]

    def run(*arguments: Any) -> None:
        device = arguments[0].device
        tensors = [make(shape, dtype=dtype, device=device) for make, shape, dtype in made]
        for slot in cleared:
            arguments[slot].zero_()
        for each in plans:
            each.run(*arguments[:given], *tensors, *arguments[given:])

    return replace(
        first,
        kernel=" + ".join(each.kernel for each in plans) or first.kernel,
        run=run,
        workspace=sum(t.span * t.dtype.itemsize for t in scratch) + max((each.workspace for each in plans), default=0),
        launches=tuple(launch for each in plans for launch in each.launches),
    )
