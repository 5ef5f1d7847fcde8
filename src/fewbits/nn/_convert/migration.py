"""The `state_dict` of a converted model says which of its layers are converted.

Releases differ in which they take: 0.1.0 took vision towers, and left Llama 4's experts and layers whose weight
another module reads.
"""

import copy
from functools import partial
from typing import Any

import torch

from fewbits._compat import load_pre_hooks, remove_load_pre_hook
from fewbits._formats import has_global_scale
from fewbits._qtensor import Calibrated
from fewbits.nn._convert.arrange import arrange
from fewbits.nn._convert.joined import shares_a_scale
from fewbits.nn._convert.survey import is_plain_linear, is_transposed
from fewbits.nn._experts.layer import DenseExperts
from fewbits.nn._layer import QuantizedLayer
from fewbits.nn._linear import Linear, adopt
from fewbits.nn._recipes import Recipe
from fewbits.nn._training.layer import HISTORY, TrainableLayer
from fewbits.nn._training.linear import adopt_trainable
from fewbits.nn._weight.state import read_weight
from fewbits.nn._weight.tensor import Weight


def follow_states(model: torch.nn.Module, recipe: Recipe | None, generator: torch.Generator | None = None) -> None:
    """Without a recipe, the model no longer does."""
    for number, hook in load_pre_hooks(model).items():
        if getattr(hook, "func", None) is follow_state:
            remove_load_pre_hook(model, number)
    if recipe is not None:
        model.register_load_state_dict_pre_hook(partial(follow_state, recipe, generator))


def follow_state(recipe: Recipe, generator: Any, model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """What does not fit is left for each layer to report."""
    if not any(key.endswith((".format", HISTORY)) for key in state):
        return
    for name, layer in model.named_modules(prefix=prefix.removesuffix(".")):
        stem = f"{name}." if name else ""
        if isinstance(layer, QuantizedLayer):
            _take_static_scales(layer, state, stem)
        if isinstance(layer, Linear):
            _leave_if_float(layer, layer.weight, state.get(f"{stem}weight"))
        elif isinstance(layer, DenseExperts):
            _leave_if_float(layer, layer.down_proj, state.get(f"{stem}down_proj"))
        elif is_plain_linear(layer) and f"{stem}weight.format" in state:
            _freeze(layer, state, f"{stem}weight.", recipe)
        elif is_plain_linear(layer) and stem + HISTORY in state and not isinstance(layer, TrainableLayer):
            adopt_trainable(layer, is_transposed(layer), recipe, generator)
    arrange(model)


def _take_static_scales(layer: QuantizedLayer, state: dict[str, Any], stem: str) -> None:
    """Makes room for those that calibration has fixed, which the layer then loads."""
    for name, (format, given) in layer._inputs.items():
        if format is not None and not given and shares_a_scale(format):
            part = "global_scale" if has_global_scale(format) else "scale"
            if f"{stem}{name}.{part}" in state:
                layer._hold_input(name, Calibrated(format, **{part: 1.0}), next(layer.parameters()).device)


def _leave_if_float(layer: Linear | DenseExperts, weight: Any, saved: Any) -> None:
    is_float = type(saved) in (torch.Tensor, torch.nn.Parameter) and saved.is_floating_point() and saved.itemsize > 1
    if is_float and isinstance(weight, Weight) and saved.shape == weight.shape:
        layer._to_float(layer._decoded())


def _freeze(layer: Any, state: dict[str, Any], prefix: str, recipe: Recipe) -> None:
    try:
        q = read_weight(state, prefix, recipe.weight)
    except (KeyError, TypeError, ValueError):
        return
    if (q.format, q.shape) == (recipe.weight, (layer.weight.mT if is_transposed(layer) else layer.weight).shape):
        adopt(layer, copy.deepcopy(q).to(layer.weight.device), recipe.activation)
