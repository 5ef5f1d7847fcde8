"""The mixture of experts whose products are all in low precision. Each step is a function with its own backward."""

from dataclasses import replace
from typing import Any

import torch

from fewbits._fusion import Fused
from fewbits._ops.moe import check_routing, gate_epilogue
from fewbits._ops.moe_backward import Route, activate, activation_gradient, route_of
from fewbits._ops.routing import combine
from fewbits._options import state
from fewbits.nn._experts import by_expert, by_token
from fewbits.nn._float_experts import FloatExperts
from fewbits.nn._layer import result_dtype
from fewbits.nn._recipes import Recipe
from fewbits.nn._trainable import TrainableLayer, as_in_forward, first_order
from fewbits.nn._trainable_linear import linear, with_batch_axes


class TrainableExperts(TrainableLayer):
    """An expert module of transformers that `convert(model, recipe, trainable=True)` has given low-precision products.

    Its parameters are those that it had, and it is called as before. The result has the input's dtype or, under
    autocast, the dtype of autocast.
    """

    __module__ = "fewbits.nn"  # pickles name the public path

    is_transposed: bool
    has_bias: bool
    down_proj: torch.nn.Parameter
    _layout: tuple[str, tuple[slice, ...], str | Fused]  # the last fields of a `FloatExperts`

    def __init__(self) -> None:
        raise TypeError("a TrainableExperts is made by fewbits.convert(model, recipe, trainable=True)")

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        """Takes [..., H], and each token's experts and their weights as [..., k]."""
        x, index, weights = by_token(hidden_states, top_k_index, top_k_weights)
        (first, halves, activation), down, dtype = self._layout, self._stack("down_proj"), result_dtype(x)
        check_routing(x, index, weights, down.shape[1], down.device)
        route = route_of(index, down.shape[0])
        rows = self._product(0, first, _Gather.apply(x, *route), route, dtype)
        rows = _Activate.apply(rows, route.kept(), gate_epilogue(activation, None, 1.0, 0.0), halves)
        result = _Combine.apply(self._product(1, "down_proj", rows, route, dtype), weights, *route)
        return result if hidden_states.ndim == 2 else with_batch_axes(result, hidden_states)

    def _stack(self, name: str) -> torch.Tensor:
        return getattr(self, name).mT if self.is_transposed else getattr(self, name)

    def _product(self, number: int, name: str, rows: torch.Tensor, route: Route, dtype: torch.dtype) -> torch.Tensor:
        weight, bias = self._stack(name), getattr(self, f"{name}_bias") if self.has_bias else None
        return linear(rows, weight, bias, self._quantizer(number, weight.device), dtype, offs=route.offs)

    def _leave_training(self) -> None:
        super()._leave_training()
        del self._layout

    def extra_repr(self) -> str:
        experts, hidden, inner = self._stack("down_proj").shape
        sizes = f"num_experts={experts}, hidden_size={hidden}, intermediate_size={inner}, bias={self.has_bias}"
        return f"{sizes}, {self._describe_formats()}"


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
        with as_in_forward(ctx.settings):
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
        with as_in_forward(ctx.settings):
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
        with as_in_forward(ctx.settings):
            gathered = route.gather(gradient)
            dots = route.dots(gathered, rows).to(weights.dtype) if of_weights else None
            return route.weighted(gathered, weights) if of_rows else None, dots, None, None, None


def adopt_trainable_experts(found: FloatExperts, recipe: Recipe, generator: torch.Generator | None) -> None:
    """The module stays the same object, with the same parameters. A delayed scale serves all its experts."""
    module = found.module
    module.__class__, module._layout = TrainableExperts, tuple(found[1:])
    recipe = recipe if recipe.history else replace(recipe, weight=by_expert(recipe.weight))
    module._configure(recipe, generator, 2, module.down_proj.device)
