"""`revert`."""

from collections import defaultdict
from typing import Any, TypeVar

import torch

from fewbits._checks import check_float_dtype, check_module
from fewbits.nn._convert.arrange import arrange
from fewbits.nn._convert.migration import follow_states
from fewbits.nn._interop.offloading import onloaded
from fewbits.nn._layer import QuantizedLayer, is_sharded, layer_called
from fewbits.nn._training.layer import TrainableLayer

Model = TypeVar("Model", bound=torch.nn.Module)


def revert(model: Model, dtype: torch.dtype | None = None) -> Model:
    """Turns every converted layer back into the float layer that it was.

    It works in place and returns the model. A frozen layer gets its dequantized weights, which need a gradient unless
    they were frozen besides. A trainable one keeps its master weights. Every check comes before the first change.

    Args:
        model: A module. One without converted layers stays as it is.
        dtype: That of the dequantized weights and their biases. By default each keeps its own.
    """
    check_module("model", model)
    if dtype is not None:
        check_float_dtype("dtype", dtype)
    sharing: dict[tuple[Any, ...], list[Any]] = defaultdict(list)
    for name, layer in model.named_modules():
        if isinstance(layer, QuantizedLayer | TrainableLayer):
            _check(layer_called(name), layer)
            weights = layer._weights().values() if isinstance(layer, QuantizedLayer) else [layer]
            sharing[(*map(id, weights),)].append(layer)
    try:
        for layers in sharing.values():
            with onloaded(layers):
                _revert(layers, dtype)
    finally:
        arrange(model)
    for module in model.modules():
        follow_states(module, None)
    return model


def _revert(layers: list[Any], dtype: torch.dtype | None) -> None:
    """These share their weights, and go on doing so."""
    if isinstance(layers[0], TrainableLayer):
        layers[0]._leave_training()
        return
    weights = layers[0]._decoded(dtype)
    for layer in layers:
        layer._to_float(weights)
        layer.to(dtype=dtype)


def _check(called: str, layer: Any) -> None:
    if "_tensor_parallel" in vars(layer) or any(is_sharded(each) for each in layer.parameters()):
        raise ValueError(f"{called} is sharded; revert the model before sharding it")
    if torch.nn.utils.parametrize.is_parametrized(layer) or (
        isinstance(layer, QuantizedLayer) and not layer._weights()
    ):
        raise ValueError(f"the weight of {called} is computed, by a parametrization or a hook; remove that first")
    if getattr(layer, "_float_module", ()) is None:
        raise ValueError(f"{called} was not made from a float module, so there is none to become")
