"""peft's adapters round converted layers.

peft asks a layer nothing as it takes it, so a hook on the registration of modules notices that, in the whole process.
"""

from functools import cache, partial
from typing import Any, NoReturn

import torch

from fewbits.nn._weight.ops import copy_codes
from fewbits.nn._weight.tensor import Weight


def adapter_prefixes(modules: dict[str, torch.nn.Module]) -> tuple[str, ...]:
    """How the names of the layers inside adapters start. They are there to be trained, so they are not converted."""
    own = ((name, getattr(type(module), "adapter_layer_names", ())) for name, module in modules.items())
    return tuple(f"{name}.{part}.".lstrip(".") for name, parts in own for part in parts)


@cache
def watch_adapters() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(notice)


def notice(parent: Any, name: str, child: Any) -> None:
    """It may be called again, and is for the adapters that were there before their layers were converted."""
    if name == "modules_to_save" and isinstance(child, torch.nn.ModuleDict):
        vars(child)["_trains_copies"] = True
    elif "_trains_copies" in vars(parent):  # peft trains them whole, and saves them as floats
        for layer in child.modules():
            if hasattr(type(layer), "_to_float"):
                layer._to_float(layer._decoded())
    elif name == "base_layer" and hasattr(parent, "get_base_layer") and hasattr(parent, "unmerge"):
        layer = child.get_base_layer() if hasattr(child, "get_base_layer") else child
        if hasattr(type(layer), "_to_float") and "unmerge" not in vars(parent):
            vars(parent).update(merge=partial(_merge, parent), unmerge=partial(_unmerge, parent))
        is_new = "base_layer" not in parent._modules and "parameter_name" not in vars(parent)
        if getattr(layer, "_transposed", False) is True and is_new:
            vars(parent)["update_layer"] = partial(_update_transposed, parent)


def _weight_of(adapter: Any) -> Any:
    return getattr(adapter.get_base_layer(), getattr(adapter, "parameter_name", "weight"), None)


def _merge(adapter: Any, *args: Any, **kwargs: Any) -> None:
    """The codes are kept, since taking the update away would round the weight again, and further each time."""
    if not adapter.merged and isinstance(weight := _weight_of(adapter), Weight):
        vars(adapter)["_unmerged"] = weight.to("cpu", copy=True)
    type(adapter).merge(adapter, *args, **kwargs)


def _unmerge(adapter: Any) -> None:
    was_merged = adapter.merged
    type(adapter).unmerge(adapter)
    codes, weight = vars(adapter).pop("_unmerged", None), _weight_of(adapter)
    if was_merged and codes is not None and isinstance(weight, Weight):
        copy_codes(weight, codes)


def _update_transposed(adapter: Any, *args: Any, **kwargs: Any) -> Any:
    """peft has taken GPT-2's Conv1D, whose weight is [in_features, out_features], for the `Linear` that it now is."""
    del adapter.update_layer
    if "fan_in_fan_out" in vars(adapter):
        adapter.fan_in_fan_out = True
    else:
        adapter.merge = _refuse
    return adapter.update_layer(*args, **kwargs)


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError("this kind of adapter cannot be merged into a Conv1D, whose weight is transposed")
