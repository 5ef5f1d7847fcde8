"""What other readers do with a model's linear layers: which vLLM joins, and which transformers mishandles."""

import copy
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import torch

from fewbits.nn._convert.joined import input_groups

# These take another input than their siblings do, though it may be as long.
_APART = re.compile(r"(o|out|output|down|c|\w+_b)_proj|w?o|w2|wq_b|proj|out|output|dense(_4h_to_h)?|\w*(fc|linear)_?2")
_DECAYS = re.compile(r"in_proj_(a|b|ba)")  # which are joined with each other alone
# Experts that transformers knows only in one tensor, and that vLLM also reads as `experts.0.gate_proj` and so on.
_SERVED_APART = re.compile(r"(GraniteMoe(Shared|Hybrid)?|Gemma4Text|Qwen3VLMoeText)Experts")


def is_served_apart(experts: torch.nn.Module) -> bool:
    return bool(_SERVED_APART.fullmatch(type(experts).__name__))


def joined_layers(model: Any, widths: dict[str, int]) -> dict[str, tuple[str, ...]]:
    """For each layer, those that a server may hold in one matrix with it, itself included, in the model's order."""
    found: dict[str, tuple[str, ...]] = {}
    for group in input_groups(model, widths):
        parts: dict[object, list[str]] = defaultdict(list)
        for name in group:
            own = name.rpartition(".")[2]
            parts[name if _APART.fullmatch(own) else bool(_DECAYS.fullmatch(own))].append(name)
        found |= {name: tuple(names) for names in parts.values() for name in names}
    return found


def read_by_initialisers(model: Any, names: Collection[str]) -> set[str]:
    """The layers whose `weight` a model on the meta device asks for while it is loaded. Packed layers have none."""
    model = copy.deepcopy(model)
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    layers = {id(layer := model.get_submodule(name)): (name, layer._parameters.pop("weight")) for name in names}
    found: set[str] = set()
    while True:
        try:
            with torch.device("meta"):
                model.initialize_weights()  # which goes on from the module at which it stopped
            return found
        except AttributeError as error:
            if id(error.obj) not in layers:
                return set(names)
            name, error.obj.weight = layers.pop(id(error.obj))  # type: ignore[attr-defined]
            found.add(name)
        except (NotImplementedError, RuntimeError):  # it needs values, so nothing more can be learnt
            return found


def can_load_decoded(names: Iterable[str]) -> bool:
    """Whether transformers, if told to dequantize, gives these layers their `weight` from the start. 5.17 does not."""
    from transformers.quantizers import HfQuantizer

    return hasattr(HfQuantizer, "get_load_operations") and not any(map(is_misnamed, names))


def is_misnamed(name: str) -> bool:
    """transformers finds what to dequantize by the first "weight" in a key, and so drops such a layer's scales."""
    return "weight" in name


def passed_over_by_fp8(model: Any, names: Collection[str]) -> set[str]:
    """The layers whose FP8 codes transformers would take for the weights, on a GPU because it does not replace them."""
    others = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear) and name not in names]
    endings = (*others, *(model._keep_in_fp32_modules or ()), ".dt_proj")  # Mamba multiplies by that weight itself

    def is_replaced(name: str) -> bool:
        return not name.endswith(endings) and (
            type(model.get_submodule(name)) is torch.nn.Linear or name.endswith(".experts")
        )

    return {name for name in names if is_misnamed(name) or not is_replaced(name)}
