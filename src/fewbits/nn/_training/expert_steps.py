"""A mixture of experts whose weights get gradients. Each step is a function with its own backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fewbits._fusion import Fused
from fewbits._ops.moe.backward import Route, activate, activation_gradient, route_of
from fewbits._ops.moe.routing import combine
from fewbits._options import state
from fewbits.nn._training.layer import first_order

Product = Callable[[int, torch.Tensor, Route], torch.Tensor]  # of 0 or 1, and rows that are sorted and padded


def step_by_step(
    x: torch.Tensor,
    index: torch.Tensor,
    weights: torch.Tensor,
    experts: int,
    product: Product,
    activation: Fused,
    halves: Sequence[slice],
) -> torch.Tensor:
    """`halves` are the columns of the first product that are the activation's arguments."""
    route = route_of(index, experts)
    rows = _Activate.apply(product(0, _Gather.apply(x, *route), route), route.kept(), activation, halves)
    return _Combine.apply(product(1, rows, route), weights, *route)


class _Gather(torch.autograd.Function):
    """PyTorch's own gradient of a gather adds in no fixed order."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, offs: Any, places: Any, pairs: Any) -> torch.Tensor:
        ctx.save_for_backward(offs, places, pairs)
        ctx.settings = state.text
        return Route(offs, places, pairs).gather(x)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        return Route(*ctx.saved_tensors).sum_by_token(gradient, gradient.dtype), None, None, None


class _Activate(torch.autograd.Function):
    """Padding stays zero, whatever the bias and the function make of it."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, kept: torch.Tensor, function: Fused, halves: Any) -> torch.Tensor:
        ctx.save_for_backward(rows, kept)
        ctx.function, ctx.halves, ctx.settings = function, halves, state.text
        return activate(function, [rows[:, half] for half in halves], kept, rows.dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        rows, kept = ctx.saved_tensors
        arguments = [rows[:, half] for half in ctx.halves]
        return activation_gradient(ctx.function, arguments, kept, gradient, ctx.halves), None, None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, weights: Any, offs: Any, places: Any, pairs: Any) -> torch.Tensor:
        ctx.save_for_backward(rows if weights.requires_grad else None, weights, offs, places, pairs)
        ctx.settings = state.text
        return combine(rows, places, weights, rows.dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        rows, weights, *parts = ctx.saved_tensors
        route, (of_rows, of_weights) = Route(*parts), ctx.needs_input_grad[:2]
        gathered = route.gather(gradient)
        dots = route.dots(gathered, rows).to(weights.dtype) if of_weights else None
        return route.weighted(gathered, weights) if of_rows else None, dots, None, None, None
