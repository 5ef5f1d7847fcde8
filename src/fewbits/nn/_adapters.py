"""peft's adapters round converted layers.

peft notes in `fan_in_fan_out` whether a layer's weight is [in_features, out_features], and decides that once, by the
layer's class. GPT-2's Conv1D has such a weight, and so has the `TrainableLinear` that it becomes, but not the `Linear`.
"""

from functools import cache, partial
from typing import Any, NoReturn

import torch


def adapter_prefixes(modules: dict[str, torch.nn.Module]) -> tuple[str, ...]:
    """How the names of the layers inside adapters start. They are there to be trained, so they are not converted."""
    own = ((name, getattr(type(module), "adapter_layer_names", ())) for name, module in modules.items())
    return tuple(f"{name}.{part}.".lstrip(".") for name, parts in own for part in parts)


def orient_adapter(module: Any) -> None:
    """For one whose layer is or was a Conv1D."""
    if "base_layer" in module._modules and hasattr(layer := module.get_base_layer(), "nf"):
        transposed = getattr(layer, "_transposed", not isinstance(layer, torch.nn.Linear))
        for each in module.modules():
            if "fan_in_fan_out" in vars(each):
                each.fan_in_fan_out = transposed


@cache
def watch_adapters() -> None:
    """From now on, in this process. peft asks a layer nothing as it takes it."""
    torch.nn.modules.module.register_module_module_registration_hook(_notice)


def _notice(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    if name == "base_layer" and getattr(child, "_transposed", False) is True and hasattr(parent, "update_layer"):
        vars(parent)["update_layer"] = partial(_update_layer, parent)


def _update_layer(adapter: Any, *args: Any, **kwargs: Any) -> Any:
    del adapter.update_layer
    orient_adapter(adapter)
    if "fan_in_fan_out" not in vars(adapter):
        adapter.merge = _refuse
    return adapter.update_layer(*args, **kwargs)


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError("this kind of adapter cannot be merged into a Conv1D, whose weight is transposed")
