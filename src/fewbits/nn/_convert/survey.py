"""Which layers of a model a recipe converts. Nothing here changes the model."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from fewbits._formats import Format
from fewbits.nn._convert.joined import input_groups, shares_a_scale
from fewbits.nn._experts.float_experts import FloatExperts, Unsupported, holds_experts, read_experts
from fewbits.nn._interop.adapters import adapter_prefixes
from fewbits.nn._interop.offloading import has_own_forward
from fewbits.nn._layer import QuantizedLayer
from fewbits.nn._recipes import HEADS, TOWERS, Recipe, matches
from fewbits.nn._training.linear import TrainableLinear

_NAMES_SHOWN = 3
_PLAIN = (torch.nn.Linear, torch.nn.modules.linear.NonDynamicallyQuantizableLinear, TrainableLinear)


class Survey(NamedTuple):
    """The linear and expert layers that a recipe does not skip, each under its first name."""

    linear: dict[str, torch.nn.Module]  # that are convertible, with any embedding of the head
    experts: dict[str, FloatExperts]  # that are convertible
    converted: dict[str, QuantizedLayer]
    left: dict[str, str]  # why each cannot be converted
    head: frozenset[str] = frozenset()  # those of all these that take the recipe's `head`

    def by_recipe(self, recipe: Recipe) -> list[tuple["Survey", Recipe]]:
        """The body and any head, each with a recipe whose `weight` and `activation` are its own."""
        body, head = (
            Survey(*({name: each[name] for name in each if (name in self.head) == side} for each in self[:4]))  # type: ignore[arg-type, index, attr-defined]
            for side in (False, True)
        )
        return [(body, recipe)] + ([] if recipe.head is None else [(head, Recipe(recipe.head))])


def survey(model: torch.nn.Module, recipe: Recipe, trainable: bool = False) -> Survey:
    """A `trainable` conversion keeps every parameter, so ties are no obstacle to it."""
    head = set() if recipe.head is None else _head_modules(model)
    found = _survey(model, recipe.skip, trainable, head)
    if not any(found.by_recipe(recipe)[0][0]):  # a model that is nothing but a vision tower
        found = _survey(model, [each for each in recipe.skip if each not in TOWERS], trainable, head)
    return found


def _head_modules(model: Any) -> set[int]:
    """The ids of the input embedding, the output head, and whatever shares their weights."""
    ends = []
    if hasattr(model, "get_input_embeddings") and hasattr(model, "get_output_embeddings"):
        with suppress(NotImplementedError):
            ends = [each for each in [model.get_input_embeddings()] if isinstance(each, torch.nn.Embedding)]
        ends.append(model.get_output_embeddings())
    else:
        for name, each in model.named_modules():
            is_head = isinstance(each, torch.nn.Linear) and any(matches(name, pattern) for pattern in HEADS)
            ends += [each] if is_head or isinstance(each, torch.nn.Embedding) else []
    weights = {id(each.weight) for each in ends if isinstance(each, torch.nn.Linear | torch.nn.Embedding)}
    return {id(each) for each in model.modules() if id(each._parameters.get("weight")) in weights or each in ends}


def _survey(model: torch.nn.Module, skip: Sequence[str], trainable: bool, head: set[int]) -> Survey:
    modules = dict(model.named_modules(remove_duplicate=False))
    names: dict[int, list[str]] = defaultdict(list)
    for name, module in modules.items():
        names[id(module)].append(name)
    adapters = adapter_prefixes(modules)
    found = Survey({}, {}, {}, {}, frozenset(names[each][0] for each in head))
    for aliases in names.values():
        name, module = aliases[0], modules[aliases[0]]
        patterns = [each for each in skip if each not in Recipe.skip] if id(module) in head else skip
        if name.startswith(adapters) or any(matches(alias, pattern) for alias in aliases for pattern in patterns):
            continue
        if isinstance(module, torch.nn.Embedding) and id(module) not in head:
            continue
        if isinstance(module, QuantizedLayer):
            found.converted[name] = module
        elif isinstance(module, torch.nn.Linear | torch.nn.Embedding) or is_transposed(module):
            if reason := _not_plain(module):
                found.left[name] = reason
            else:
                found.linear[name] = module
        elif holds_experts(module):
            try:
                found.experts[name] = read_experts(module, trainable)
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


def weight_groups(model: torch.nn.Module, found: Survey, format: Format) -> list[list[list[str]]]:
    """The linear layers that are quantized together: for each weight of a group, the names of those that have it."""
    sharing: dict[tuple[int, bool], list[str]] = defaultdict(list)
    for name, layer in found.linear.items():
        sharing[id(layer.weight), is_transposed(layer)].append(name)
    tied = {names[0]: names for names in sharing.values()}
    widths = {name: matrix_of(found.linear[name]).shape[1] for name in tied}
    groups = input_groups(model, widths) if shares_a_scale(format) else [[name] for name in tied]
    return [[tied[name] for name in group] for group in groups]


def matrix_of(layer: Any) -> torch.Tensor:
    """Its weight as [out_features, in_features]."""
    weight = layer.weight.detach()
    return weight.mT if is_transposed(layer) else weight


def row_lengths(found: Survey) -> tuple[Counter[int], Counter[int]]:
    """How many weights lie in rows of each length, in the body and in the head."""
    body, head = Counter[int](), Counter[int]()
    for name, layer in found.linear.items():
        (head if name in found.head else body)[matrix_of(layer).shape[1]] += matrix_of(layer).numel()
    for stack in (each for experts in found.experts.values() for each in experts.weights()):
        body[stack.shape[-1]] += stack.numel()
    return body, head


def is_plain_linear(module: torch.nn.Module) -> bool:
    return (isinstance(module, torch.nn.Linear) or is_transposed(module)) and _not_plain(module) is None


def _is_falcons(module: torch.nn.Module) -> bool:
    """Its `forward` only adds the bias apart."""
    return (type(module).__module__, type(module).__name__) == (
        "transformers.models.falcon.modeling_falcon",
        "FalconLinear",
    )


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
    if "weight" not in parameters or ("bias" not in parameters and getattr(module, "bias", None) is not None):
        return "the weight or bias is computed, by a parametrization or a hook"
    if isinstance(module, torch.nn.Embedding):
        if module.max_norm is not None:
            return "max_norm changes its rows as it runs"
        if list(module.state_dict()) != ["weight"]:
            return f"{type(module).__name__} holds more than a table"
    elif type(module) not in _PLAIN and not is_transposed(module) and not _is_falcons(module):
        return f"{type(module).__name__} is a subclass, which may compute something else"
    if not has_own_forward(module):
        return "forward has been replaced"
    if type(module.weight) is not torch.nn.Parameter:
        return f"the weight is a {type(module.weight).__name__}"
    return None
