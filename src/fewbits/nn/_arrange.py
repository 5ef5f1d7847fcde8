"""What the modules round quantized layers need, once those are in place."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache

import torch

from fewbits._qtensor import format_of
from fewbits.nn._adapters import guard_adapters_in
from fewbits.nn._calls import called_alike
from fewbits.nn._gated import fuse_gate
from fewbits.nn._linear import Linear
from fewbits.nn._readers import leave_fused_paths
from fewbits.nn._saving import take_over_saving
from fewbits.nn._siblings import Siblings


def arrange(model: torch.nn.Module) -> None:
    """Call this when the layers have their weights. It may be called again."""
    take_over_saving(model)
    guard_adapters_in(model)
    runs_of: Callable[[type], list[list[str]]] = cache(called_alike)
    for module in model.modules():
        if any(isinstance(inner, Linear) for inner in module.modules()):
            leave_fused_paths(module)
        if sum(isinstance(child, Linear) for child in module.children()) > 1:
            fuse_gate(module)
            for run in runs_of(type(module)) if "forward" not in vars(module) else ():
                _share_input(module, run)


def _share_input(parent: torch.nn.Module, names: list[str]) -> None:
    alike: dict[object, list[Linear]] = defaultdict(list)
    stretch = 0  # anything but a linear layer may write to its input
    for child in (getattr(parent, name, None) for name in names):
        stretch += child is not None and not isinstance(child, Linear) and type(child) is not torch.nn.Linear
        if isinstance(child, Linear) and child._siblings is None:
            alike[stretch, format_of(child.activation)].append(child)
    for layers in alike.values():
        if len(layers) == len(set(layers)) > 1:
            Siblings(parent, layers)
