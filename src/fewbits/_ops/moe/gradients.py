"""The backward passes of `dispatch` and `combine` on plain tensors. With that of `grouped_gemm` they make `moe`'s."""

from typing import Any

import torch
from torch import Tensor

from fewbits._ops.core.operands import Inputs, Numbers
from fewbits._ops.moe.backward import Route, pairs_of_rows
from fewbits._ops.moe.routing import CombineCall, DispatchCall, combine


def dispatch_gradients(
    call: DispatchCall, inputs: Inputs, numbers: Numbers, gradients: list[Tensor], dtypes: list[Any]
) -> dict[int, Tensor]:
    assert call.rows
    slot, rows, places = call.x.parts[0].slot, gradients[call.rows.slot], gradients[call.places.slot]
    return {slot: combine(rows.contiguous(), places, rows.new_ones(places.shape), dtypes[slot])}


def combine_gradients(
    call: CombineCall, inputs: Inputs, numbers: Numbers, gradients: list[Tensor], dtypes: list[Any]
) -> dict[int, Tensor]:
    rows, places, weights = [inputs[each.slot] for each in (call.rows, call.places, call.weights)]
    pairs = pairs_of_rows(places.flatten().long(), torch.arange(places.numel(), device=rows.device), rows.shape[0])
    route = Route(places.new_empty(0), places, pairs)
    spread, found = route.gather(gradients[call.result.slot]), {}
    if dtypes[call.rows.slot]:
        found[call.rows.slot] = route.weighted(spread, weights)
    if dtypes[call.weights.slot]:
        found[call.weights.slot] = route.dots(spread, rows).to(weights.dtype)
    return found
