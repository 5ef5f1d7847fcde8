"""Giving a transformers model a `save_pretrained` that knows quantized layers.

transformers' own would write their state under names that `from_pretrained` passes over, leaving random weights.
"""

import importlib
import inspect
import sys
from functools import partial
from typing import Any

import torch

from fewbits.nn._layer import QuantizedLayer

_THEIRS = "transformers.modeling_utils"


def take_over_saving(model: torch.nn.Module) -> None:
    if _THEIRS not in sys.modules:  # then nothing here is part of such a model
        return
    for module in model.modules():
        if isinstance(module, sys.modules[_THEIRS].PreTrainedModel) and _has_quantized(module):
            module.save_pretrained = partial(_save_pretrained, module)
        if isinstance(module, QuantizedLayer) and _refuse_theirs not in module._state_dict_pre_hooks.values():
            module.register_state_dict_pre_hook(_refuse_theirs)


def _has_quantized(model: torch.nn.Module) -> bool:
    return any(isinstance(module, QuantizedLayer) for module in model.modules())


def _save_pretrained(model: Any, *args: Any, **kwargs: Any) -> None:
    if not _has_quantized(model):
        return type(model).save_pretrained(model, *args, **kwargs)
    if any(hasattr(module.forward, "device_mesh") for module in model.modules()):
        raise ValueError(
            "the model has tensor-parallel layers; save it before sharding, or with distributed checkpoints"
        )
    # The writer lies in a higher layer, which this one does not need until now.
    importlib.import_module("fewbits._checkpoints.saving").save_pretrained(model, *args, **kwargs)


def _refuse_theirs(*_: Any) -> None:
    """Where only a part was converted, the model round it has kept its own method."""
    frame = None if torch.compiler.is_compiling() else inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "save_pretrained" and frame.f_globals.get("__name__") == _THEIRS:
            raise ValueError(
                "transformers cannot save quantized layers; give fewbits.convert the whole model, "
                "with a recipe that skips the rest, and its save_pretrained can"
            )
        frame = frame.f_back
