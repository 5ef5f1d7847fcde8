"""A kernel, and the passes that quantize its results where it cannot."""

from dataclasses import replace
from typing import Any

import torch

from fewbits._kernels.problems import NOTHING_TO_DO, Plan
from fewbits._ops.core.binding import Wiring


def in_sequence(plans: list[Plan], wiring: Wiring, given: int, zeroed: bool = False) -> Plan:
    """One plan that supplies the scratch tensors, which follow the first `given`, and runs all the plans."""
    scratch: list[Any] = wiring.layouts[given:]
    if len(plans) < 2:
        return plans[0] if plans else NOTHING_TO_DO
    make = torch.zeros if zeroed else torch.empty  # rows that are not computed must enter no scale

    def run(*arguments: Any) -> None:
        tensors = [make(each.shape, dtype=each.dtype, device=arguments[0].device) for each in scratch]
        for each in plans:
            each.run(*arguments[:given], *tensors, *arguments[given:])

    return replace(
        plans[0].because("a scale covers more than a tile, so the result is quantized by a pass of its own"),
        kernel=" + ".join(each.kernel for each in plans),
        run=run,
        workspace=sum(each.span * each.dtype.itemsize for each in scratch) + max(each.workspace for each in plans),
        launches=tuple(launch for each in plans for launch in each.launches),
    )
