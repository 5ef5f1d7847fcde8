"""What the modules round converted layers need, once those are in place."""

import sys

import torch

from fewbits.nn._interop import pretrained
from fewbits.nn._interop.adapters import notice
from fewbits.nn._layer import QuantizedLayer
from fewbits.nn._training.layer import TrainableLayer

# Their fused inference paths call no layer. Clearing the attribute selects the ordinary path.
_FUSED_PATHS = {
    torch.nn.TransformerEncoderLayer: "activation_relu_or_gelu",
    torch.nn.TransformerEncoder: "use_nested_tensor",
}


def arrange(model: torch.nn.Module) -> None:
    """Call this after any layer has changed its class. It undoes what a model that is float again does not need."""
    transformers_model = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    diffusers_model = getattr(sys.modules.get("diffusers.models.modeling_utils"), "ModelMixin", ())
    for module in model.modules():
        if isinstance(module, transformers_model):
            pretrained.adapt(module)
        if isinstance(module, diffusers_model):
            pretrained.adapt_diffusers(module)
        for kind, switch in _FUSED_PATHS.items():
            if isinstance(module, kind):
                _set_fused_path(module, switch)
        for name in {"base_layer", "modules_to_save"} & module._modules.keys():
            notice(module, name, module._modules[name])


def _set_fused_path(module: torch.nn.Module, switch: str) -> None:
    own = vars(module)
    if any(isinstance(inner, QuantizedLayer | TrainableLayer) for inner in module.modules()):
        own.setdefault("_fused_path", own[switch])
        own[switch] = False
    else:
        own[switch] = own.pop("_fused_path", own[switch])
