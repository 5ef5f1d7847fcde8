"""`convert`."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any, TypeVar

import torch

from fewbits._checks import check_flag, check_module
from fewbits._formats import Format
from fewbits.nn._adapters import guard_adapters_in
from fewbits.nn._arrange import arrange
from fewbits.nn._experts import Experts, adopt_experts, by_expert
from fewbits.nn._joined import quantize_weight
from fewbits.nn._layer import Input, check_quantizable, describe_input, layer_called
from fewbits.nn._linear import adopt
from fewbits.nn._readers import leave_fused_paths
from fewbits.nn._recipes import Recipe, as_recipe, describe, matches
from fewbits.nn._survey import Survey, is_transposed, list_reasons, survey
from fewbits.nn._trainable_experts import adopt_trainable_experts
from fewbits.nn._trainable_linear import adopt_trainable

Model = TypeVar("Model", bound=torch.nn.Module)


def convert(
    model: Model, recipe: Recipe | str = "fp8", *, trainable: bool = False, generator: torch.Generator | None = None
) -> Model:
    """Turns the model's linear layers into `fewbits.nn.Linear` and transformers' experts into `fewbits.nn.Experts`.

    It works in place and returns the model. Every check comes before the first change. Layers that cannot be
    converted safely stay as they are, and a warning says why.

    Args:
        model: A module, on a real device or on the meta device.
        recipe: A `Recipe`, or a name. "fp8", "fp8_row", "fp8_tensor", "mxfp8", "mxfp4", "nvfp4" and "int8" quantize
            weights and activations. "fp8_weights", "int8_weights", "int4_weights", "mxfp4_weights" and
            "nvfp4_weights" quantize weights alone.
        trainable: Whether the layers keep their parameters, and quantize them for each product. The names "fp8",
            "fp8_row", "fp8_tensor", "fp8_delayed", "mxfp8" and "nvfp4" then quantize gradients too.
        generator: For a recipe that rounds gradients at random. By default it is the device's own.
    """
    check_module("model", model)
    check_flag("trainable", trainable)
    recipe = as_recipe(recipe, trainable)
    if generator is not None and not (isinstance(generator, torch.Generator) and trainable and recipe.stochastic):
        raise ValueError("generator is given; it must be a torch.Generator, for training that rounds at random")
    found, doubts = checked_survey(model, recipe, trainable)
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=2)
    if trainable:
        make_trainable(model, found, recipe, generator)
        return model

    sharing: dict[tuple[int, bool], list[torch.nn.Module]] = defaultdict(list)
    for layer in found.linear.values():
        sharing[id(layer.weight), is_transposed(layer)].append(layer)
    jobs = [(_matrix(layers[0]).numel(), partial(_adopt_all, layers)) for layers in sharing.values()]
    jobs += [(each.size, partial(adopt_experts, each)) for each in found.experts.values()]
    try:
        # Each weight is freed as its copy replaces it. With the largest first, memory peaks before any change.
        for _, job in sorted(jobs, key=lambda job: -job[0]):
            job(recipe)
    finally:
        arrange(model)
    return model


def checked_survey(model: torch.nn.Module, recipe: Recipe, trainable: bool = False) -> tuple[Survey, list[str]]:
    """What the recipe converts, and what to warn of."""
    found = survey(model, recipe, trainable)
    if trainable and found.converted:
        raise ValueError(
            f"{layer_called(next(iter(found.converted)))} has lost its master weights; skip it to train the rest"
        )
    _check(found, recipe)
    doubts = list(_doubts(model, found, recipe))
    if trainable and any(next(each.module.parameters()).is_meta for each in found.experts.values()):
        doubts.append(
            "transformers' init_weights passes over converted experts; load them, or convert after initialising"
        )
    return found, doubts


def make_trainable(model: torch.nn.Module, found: Survey, recipe: Recipe, generator: torch.Generator | None) -> None:
    for layer in found.linear.values():
        adopt_trainable(layer, is_transposed(layer), recipe, generator)
    for experts in found.experts.values():
        adopt_trainable_experts(experts, recipe, generator)
    for module in model.modules():
        leave_fused_paths(module)
    guard_adapters_in(model)


def formats_held(layer: Any) -> tuple[Format, Input]:
    """Those of a frozen layer's weights and of its input."""
    if isinstance(layer, Experts):
        return layer.down.format, layer.input_format
    return layer.weight.format, layer.activation


def _adopt_all(layers: list[torch.nn.Module], recipe: Recipe) -> None:
    weight = quantize_weight(_matrix(layers[0]), recipe.weight)
    for layer in layers:
        adopt(layer, weight, recipe.activation)


def _matrix(layer: torch.nn.Module) -> torch.Tensor:
    weight = layer.get_parameter("weight").detach()
    return weight.mT if is_transposed(layer) else weight


def _check(found: Survey, recipe: Recipe) -> None:
    if not found.linear and not found.experts and not found.converted:
        reason = list_reasons(found.left) or "it has no torch.nn.Linear outside the modules that the recipe skips"
        raise ValueError(f"model has nothing to convert: {reason}")
    for name, done in found.converted.items():
        has, wanted = formats_held(done), by_expert(recipe.weight) if isinstance(done, Experts) else recipe.weight
        if has != (wanted, recipe.activation):
            inputs = None if has[1] is None else describe_input(has[1])
            raise ValueError(
                f"{layer_called(name)} already has {describe(has[0], inputs)}; "
                f"for {describe(recipe.weight, recipe.activation)}, convert the original model or skip this layer"
            )
    for name, layer in found.linear.items():
        check_quantizable(f"the weight of {layer_called(name)}", layer.get_parameter("weight"))
    for name, experts in found.experts.items():
        experts.check(layer_called(name))


def _doubts(model: torch.nn.Module, found: Survey, recipe: Recipe) -> Iterable[str]:
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    for pattern in recipe.skip:
        if pattern not in Recipe.skip and not any(matches(name, pattern) for name in names):
            yield f"the pattern {pattern!r} in skip matches no module"
    if found.left:
        yield f"some layers stay unquantized: {list_reasons(found.left)}"
