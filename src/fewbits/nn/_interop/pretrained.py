"""The methods of a transformers or diffusers model that must know of converted layers. They are replaced on it.

What reads and writes checkpoints lies in a higher layer, which this one does not import until it is called.
"""

import copy
import importlib
import os
from functools import partial
from typing import Any

import torch

from fewbits._compat import load_pre_hooks, remove_load_pre_hook
from fewbits.nn._experts.layer import Experts
from fewbits.nn._layer import QuantizedLayer
from fewbits.nn._training.layer import TrainableLayer
from fewbits.nn._weight.tensor import Weight

# Attributes of a model: the checkpoint that `load` read, and where `name_or_path` was found to lead.
ORIGIN, FOLDERS = "_fewbits_origin", "_fewbits_folders"


def adapt(model: Any) -> None:
    """Gives the model those methods while it has converted layers, and takes them away when it has none."""
    is_converted = _has(model, QuantizedLayer | TrainableLayer)
    if is_converted and os.path.isdir(path := str(getattr(model, "name_or_path", ""))):
        vars(model).setdefault(FOLDERS, {path: os.path.abspath(path)})
    for method in (_save_pretrained, _generate, _dequantize, _get_memory_footprint, __init_weights):
        name = method.__name__[1:]
        if method is _generate and (not hasattr(type(model), name) or _has_own_generate(model)):
            continue
        if is_converted or (method is _save_pretrained and name in vars(model) and _may_have_spare(model)):
            vars(model)[name] = partial(method, model)
        elif getattr(vars(model).get(name), "func", None) is method:
            del vars(model)[name]
    own = [number for number, hook in load_pre_hooks(model).items() if hook is _before_loading]
    if is_converted and not own:
        model.register_load_state_dict_pre_hook(_before_loading)
    elif own and not is_converted:
        remove_load_pre_hook(model, own[0])


def adapt_diffusers(model: Any) -> None:
    if _has(model, QuantizedLayer):
        vars(model)["save_pretrained"] = partial(_save_diffusers, model)
    elif getattr(vars(model).get("save_pretrained"), "func", None) is _save_diffusers:
        del vars(model)["save_pretrained"]


def _save_diffusers(
    model: Any,
    save_directory: Any,
    is_main_process: bool = True,
    save_function: Any = None,
    safe_serialization: bool = True,
    variant: str | None = None,
    max_shard_size: int | str = "10GB",
    push_to_hub: bool = False,
    **kwargs: Any,
) -> None:
    """A pipeline passes on only the arguments that it finds in the signature."""
    arguments = (
        save_directory,
        is_main_process,
        save_function,
        safe_serialization,
        variant,
        max_shard_size,
        push_to_hub,
    )
    importlib.import_module("fewbits.integrations.diffusers._quantizer").save_pretrained(model, *arguments, **kwargs)


def _has(model: torch.nn.Module, kind: Any) -> bool:
    return any(isinstance(module, kind) for module in model.modules())


def _has_own_generate(model: Any) -> bool:
    """As one whose repository brings a `custom_generate` has."""
    return "generate" in vars(model) and getattr(vars(model)["generate"], "func", None) is not _generate


def _may_have_spare(model: Any) -> bool:
    """Whether its checkpoint may hold tensors that it does not. Only `load` has looked."""
    return bool(vars(model)[ORIGIN].spare if ORIGIN in vars(model) else getattr(model, "name_or_path", ""))


def _save_pretrained(model: Any, *args: Any, **kwargs: Any) -> None:
    """transformers' own would write names that `from_pretrained` passes over. With an adapter it writes only that."""
    is_quantized = _has(model, QuantizedLayer)
    if not (is_quantized or _may_have_spare(model)) or getattr(model, "_hf_peft_config_loaded", False):
        return type(model).save_pretrained(model, *args, **kwargs)
    if is_quantized and any("_tensor_parallel" in vars(module) for module in model.modules()):
        raise ValueError(
            "the model has tensor-parallel layers; save it before sharding, or with distributed checkpoints"
        )
    saving = importlib.import_module("fewbits._checkpoints.saving")
    (saving.save_pretrained if is_quantized else saving.save_reverted)(model, *args, **kwargs)


def _before_loading(model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Trainer hands `load_state_dict` the tensors that `save_pretrained` wrote."""
    if _has(model, QuantizedLayer) and not state.keys() <= model.state_dict(prefix=prefix).keys():
        importlib.import_module("fewbits._checkpoints.reloading").translate(model, state, prefix)


def _generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    return importlib.import_module("fewbits.integrations._generation.entry").generate(model, *args, **kwargs)


def _dequantize(model: Any, dtype: torch.dtype | None = None) -> Any:
    return importlib.import_module("fewbits").revert(model, dtype)


def _get_memory_footprint(model: Any, return_buffers: bool = True) -> int:
    saved = sum(each.numel() * each.itemsize - each.nbytes for each in model.parameters() if isinstance(each, Weight))
    return type(model).get_memory_footprint(model, return_buffers) - saved


def __init_weights(model: Any, module: Any) -> None:
    """A model knows its experts by their class, and would leave converted ones uninitialised."""
    twin = module
    if isinstance(module, TrainableLayer):
        (twin := copy.copy(module))._leave_training()  # which has the same parameters
    elif isinstance(module, Experts) and module._float_module is not None:
        (twin := copy.copy(module))._to_float(module._decoded())
    type(model)._init_weights(model, twin)
    if isinstance(module, Experts) and twin is not module:
        for name, weight in module._weights().items():
            weight.copy_(twin.get_parameter(name))
        if module.gate_up_bias is not None:
            bias = twin.get_parameter(f"{module._first}_bias")
            module.gate_up_bias.copy_(torch.cat([bias[:, half] for half in module._halves()], 1))
