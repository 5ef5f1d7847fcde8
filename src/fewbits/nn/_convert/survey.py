"""Which layers of a model a recipe converts. Nothing here changes the model."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fewbits.nn._experts.float_experts import FloatExperts, Unsupported, holds_experts, read_experts
from fewbits.nn._interop.adapters import adapter_prefixes
from fewbits.nn._interop.offloading import has_own_forward
from fewbits.nn._layer import QuantizedLayer
from fewbits.nn._recipes import TOWERS, Recipe, matches
from fewbits.nn._training.linear import TrainableLinear

_NAMES_SHOWN = 3
_PLAIN = (torch.nn.Linear, torch.nn.modules.linear.NonDynamicallyQuantizableLinear, TrainableLinear)


class Survey(NamedTuple):
    """The linear and expert layers that a recipe does not skip, each under its first name."""

    linear: dict[str, torch.nn.Module]  # that are convertible
    experts: dict[str, FloatExperts]  # that are convertible
    converted: dict[str, QuantizedLayer]
    left: dict[str, str]  # why each cannot be converted


def survey(model: torch.nn.Module, recipe: Recipe, trainable: bool = False) -> Survey:
    """A `trainable` conversion keeps every parameter, so ties are no obstacle to it."""
    found = _survey(model, recipe.skip, trainable)
    if not any(found):  # a model that is nothing but a vision tower
        found = _survey(model, [each for each in recipe.skip if each not in TOWERS], trainable)
    return found


def _survey(model: torch.nn.Module, skip: Sequence[str], trainable: bool) -> Survey:
    modules = dict(model.named_modules(remove_duplicate=False))
    names: dict[int, list[str]] = defaultdict(list)
    for name, module in modules.items():
        names[id(module)].append(name)
    adapters = adapter_prefixes(modules)
    found = Survey({}, {}, {}, {})
    for aliases in names.values():
        name, module = aliases[0], modules[aliases[0]]
        if name.startswith(adapters) or any(matches(alias, pattern) for alias in aliases for pattern in skip):
            continue
        if isinstance(module, QuantizedLayer):
            found.converted[name] = module
        elif isinstance(module, torch.nn.Linear) or is_transposed(module):
            if reason := _not_plain(module):
                found.left[name] = reason
            else:
                found.linear[name] = module
        elif holds_experts(module):
            try:
                found.experts[name] = read_experts(module)
            except Unsupported as error:
                found.left[name] = str(error)
    if trainable:
        return found

    converting = {id(module) for module in found.linear.values()}
    staying = {
        id(parameter)
        for module in modules.values()
        for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if key != "weight" or id(module) not in converting
    }
    for name, module in list(found.linear.items()):
        if id(module.weight) in staying:
            del found.linear[name]
            found.left[name] = "the weight is tied to one that stays unquantized"
    owners = Counter(id(each) for aliases in names.values() for each in modules[aliases[0]].parameters(recurse=False))
    for name, experts in list(found.experts.items()):
        if any(owners[id(parameter)] > 1 for parameter in experts.module.parameters()):
            del found.experts[name]
            found.left[name] = "the experts' weights are tied to those of another module"
    return found


def is_plain_linear(module: torch.nn.Module) -> bool:
    return (isinstance(module, torch.nn.Linear) or is_transposed(module)) and _not_plain(module) is None


def is_transposed(module: torch.nn.Module) -> bool:
    """Whether this is GPT-2's Conv1D, a linear layer whose weight is [in_features, out_features]."""
    if isinstance(module, TrainableLinear | QuantizedLayer):
        return getattr(module, "_transposed", False)
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def list_reasons(left: dict[str, str]) -> str:
    """For a message: the first few layers that have each reason."""
    names: dict[str, list[str]] = defaultdict(list)
    for name, reason in left.items():
        names[reason].append(name or "the model itself")
    return "; ".join(f"{_listed(group)} ({reason})" for reason, group in names.items())


def _listed(names: list[str]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def _not_plain(module: torch.nn.Module) -> str | None:
    parameters = dict(module.named_parameters(recurse=False))
    if "weight" not in parameters or ("bias" not in parameters and module.bias is not None):
        return "the weight or bias is computed, by a parametrization or a hook"
    if type(module) not in _PLAIN and not is_transposed(module):
        return f"{type(module).__name__} is a subclass, which may compute something else"
    if not has_own_forward(module):
        return "forward has been replaced"
    if type(module.weight) is not torch.nn.Parameter:
        return f"the weight is a {type(module.weight).__name__}"
    return None
