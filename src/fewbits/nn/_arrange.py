"""What the modules round quantized layers need, once those are in place."""

import torch

from fewbits.nn._linear import Linear
from fewbits.nn._readers import leave_fused_paths


def arrange(model: torch.nn.Module) -> None:
    """Call this when the layers have their weights. It may be called again."""
    for module in model.modules():
        if any(isinstance(inner, Linear) for inner in module.modules()):
            leave_fused_paths(module)
