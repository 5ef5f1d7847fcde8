"""The mixture of experts whose products are all in low precision."""

from dataclasses import replace

import torch

from fewbits._fusion import Fused
from fewbits._ops.moe.api import check_routing, gate_epilogue
from fewbits._ops.moe.backward import Route
from fewbits.nn._convert.joined import by_expert
from fewbits.nn._experts.float_experts import FloatExperts
from fewbits.nn._experts.layer import by_token
from fewbits.nn._layer import result_dtype
from fewbits.nn._recipes import Recipe
from fewbits.nn._training.expert_steps import step_by_step
from fewbits.nn._training.layer import TrainableLayer, enter_training
from fewbits.nn._training.linear import linear, with_batch_axes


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

        def product(number: int, rows: torch.Tensor, route: Route) -> torch.Tensor:
            name = (first, "down_proj")[number]
            weight, bias = self._stack(name), getattr(self, f"{name}_bias") if self.has_bias else None
            return linear(rows, weight, bias, self._quantizer(number, weight.device), dtype, offs=route.offs)

        function = gate_epilogue(activation, None, 1.0, 0.0)
        result = step_by_step(x, index, weights, down.shape[0], product, function, halves)
        return result if hidden_states.ndim == 2 else with_batch_axes(result, hidden_states)

    def _stack(self, name: str) -> torch.Tensor:
        return getattr(self, name).mT if self.is_transposed else getattr(self, name)

    def _leave_training(self) -> None:
        super()._leave_training()
        del self._layout

    def extra_repr(self) -> str:
        experts, hidden, inner = self._stack("down_proj").shape
        sizes = f"num_experts={experts}, hidden_size={hidden}, intermediate_size={inner}, bias={self.has_bias}"
        return f"{sizes}, {self._describe_formats()}"


def adopt_trainable_experts(found: FloatExperts, recipe: Recipe, generator: torch.Generator | None) -> None:
    """The module stays the same object, with the same parameters. A delayed scale serves all its experts."""
    module = found.module
    enter_training(module, TrainableExperts)
    module._layout = tuple(found[1:])
    recipe = recipe if recipe.history else replace(recipe, weight=by_expert(recipe.weight))
    module._configure(recipe, generator, 2, module.down_proj.device)
