"""peft's adapters round a quantized layer.

peft merges by writing to `weight.data`, which here holds codes. With integer codes it would round the update away and
report success. It asks the layer nothing first, so the adapter's `merge` is replaced when it takes the layer.
"""

from functools import cache
from typing import Any, NoReturn

import torch

from fewbits.nn._layer import QuantizedLayer


@cache
def guard_against_merging() -> None:
    """From now on, in this process."""
    torch.nn.modules.module.register_module_module_registration_hook(_notice)


def _notice(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    if name == "base_layer" and isinstance(child, QuantizedLayer) and hasattr(type(parent), "merge"):
        vars(parent)["merge"] = _refuse


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "an adapter cannot be merged into a quantized weight; keep it beside the weight, or merge it into the "
        "unquantized model and convert that"
    )
