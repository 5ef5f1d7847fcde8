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


def guard_adapters_in(model: torch.nn.Module) -> None:
    """For those that took their layers before these were converted."""
    for module in model.modules():
        _notice(module, "base_layer", module._modules.get("base_layer"))


def adapter_prefixes(modules: dict[str, torch.nn.Module]) -> tuple[str, ...]:
    """How the names of the layers inside adapters start. They are there to be trained, so they are not converted."""
    own = ((name, getattr(type(module), "adapter_layer_names", ())) for name, module in modules.items())
    return tuple(f"{name}.{part}.".lstrip(".") for name, parts in own for part in parts)


def _notice(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    """peft would also take a trainable GPT-2 layer for a plain linear one, and add the transposed update."""
    unfit = isinstance(child, QuantizedLayer) or getattr(child, "_transposed", False) is True
    if name == "base_layer" and unfit and hasattr(type(parent), "merge"):
        vars(parent)["merge"] = _refuse


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "an adapter cannot be merged into a quantized weight, or a converted Conv1D; keep it beside the weight, or "
        "merge it into the unquantized model and convert that"
    )
