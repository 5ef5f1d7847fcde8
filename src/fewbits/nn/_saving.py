"""Giving a transformers model a `save_pretrained` that knows quantized layers.

transformers' own would write their state under names that `from_pretrained` passes over, leaving random weights.
"""

import importlib
import sys
from functools import partial
from typing import Any

import torch

from fewbits.nn._layer import THEIR_MODELS, QuantizedLayer


def take_over_saving(model: torch.nn.Module) -> None:
    if THEIR_MODELS not in sys.modules:  # then nothing here is part of such a model
        return
    for module in model.modules():
        if isinstance(module, sys.modules[THEIR_MODELS].PreTrainedModel) and _has_quantized(module):
            module.save_pretrained = partial(_save_pretrained, module)


def _has_quantized(model: torch.nn.Module) -> bool:
    return any(isinstance(module, QuantizedLayer) for module in model.modules())


def _save_pretrained(model: Any, *args: Any, **kwargs: Any) -> None:
    if not _has_quantized(model):
        return type(model).save_pretrained(model, *args, **kwargs)
    if any("_tensor_parallel" in vars(module) for module in model.modules()):
        raise ValueError(
            "the model has tensor-parallel layers; save it before sharding, or with distributed checkpoints"
        )
    # The writer lies in a higher layer, which this one does not need until now.
    importlib.import_module("fewbits._checkpoints.saving").save_pretrained(model, *args, **kwargs)
