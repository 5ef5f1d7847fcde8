"""`convert`, and `revert`, which undoes it."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch

from fewbits._checks import check_flag, check_float_dtype, check_module
from fewbits._formats import Format
from fewbits._qtensor import QTensor
from fewbits.nn._calibration.calibrate import calibrated
from fewbits.nn._convert.arrange import arrange
from fewbits.nn._convert.joined import (
    by_expert,
    check_quantizable,
    check_scales,
    quantize_experts,
    quantize_group,
)
from fewbits.nn._convert.migration import follow_state, follow_states
from fewbits.nn._convert.survey import Survey, is_transposed, list_reasons, matrix_of, survey, weight_groups
from fewbits.nn._embedding import Embedding, adopt_matrix
from fewbits.nn._experts.float_experts import FloatExperts
from fewbits.nn._experts.layer import Experts, become, experts_like
from fewbits.nn._interop.offloading import fetched, onloaded
from fewbits.nn._layer import Input, QuantizedLayer, describe_input, is_sharded, layer_called
from fewbits.nn._recipes import Recipe, as_recipe, describe, matches
from fewbits.nn._training.experts import adopt_trainable_experts
from fewbits.nn._training.layer import TrainableLayer
from fewbits.nn._training.linear import adopt_trainable

Model = TypeVar("Model", bound=torch.nn.Module)
Ready = Mapping[str, list[QTensor]]
Inputs = Mapping[str, list[Input]]


def convert(
    model: Model,
    recipe: Recipe | str = "fp8",
    *,
    trainable: bool = False,
    generator: torch.Generator | None = None,
    head: Format | str | None = None,
    calibration: str | Iterable[torch.Tensor | Mapping[str, Any]] | None = None,
    seed: int = 0,
    device: torch.device | str | None = None,
) -> Model:
    """Turns the model's linear layers into `fewbits.nn.Linear` and transformers' experts into `fewbits.nn.Experts`.

    It works in place and returns the model. Every check comes before the first change. Layers that cannot be
    converted safely stay as they are, and a warning says why.

    Args:
        model: A module, on a real device or on the meta device.
        recipe: A `Recipe`, or a name. "fp8", "fp8_row", "fp8_tensor", "mxfp8", "mxfp4", "nvfp4", "int8",
            "int4_fp8", "mxfp4_fp8" and "int4_int8" quantize weights and activations. "fp8_weights", "int8_weights",
            "int4_weights", "mxfp4_weights" and "nvfp4_weights" quantize weights alone.
        trainable: Whether the layers keep their parameters, and quantize them for each product. The names "fp8",
            "fp8_row", "fp8_tensor", "fp8_delayed", "mxfp8" and "nvfp4" then quantize gradients too.
        generator: For a recipe that rounds gradients at random. By default it is the device's own.
        head: A format for the output head and the input embedding, such as "int8_row". By default they are left.
        calibration: Batches, each a tensor or a dict of the model's keyword arguments, or "sampled" for text that a
            causal language model writes itself. Weights are then rounded so that the model's results move least, and
            activation scales that span a whole input are fixed.
        seed: Of calibration.
        device: Where calibration runs, a few blocks at a time. By default it is where the weights are.
    """
    check_module("model", model)
    check_flag("trainable", trainable)
    recipe = as_recipe(recipe, trainable, head)
    if trainable and recipe.head is not None:
        raise ValueError("head is given; it must be None with trainable=True, since a quantized table is frozen")
    if generator is not None and not (isinstance(generator, torch.Generator) and trainable and recipe.stochastic):
        raise ValueError("generator is given; it must be a torch.Generator, for training that rounds at random")
    if calibration is None and (seed != 0 or device is not None):
        raise ValueError("seed or device is given; they must come with calibration")
    if calibration is not None and trainable:
        raise ValueError("calibration is given; it must be None with trainable=True, which keeps the master weights")
    found, doubts = checked_survey(model, recipe, trainable)
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=2)
    if trainable:
        make_trainable(model, found, recipe, generator)
    elif calibration is None:
        freeze(model, found, recipe, {})
    else:
        freeze(model, found, recipe, *calibrated(model, found, recipe, calibration, seed, device))
    return model


# A converted model holds this function, and pickles name the public path.
vars(convert)["follow_state"], follow_state.__module__, follow_state.__qualname__ = (
    follow_state,
    "fewbits",
    "convert.follow_state",
)


def revert(model: Model, dtype: torch.dtype | None = None) -> Model:
    """Turns every converted layer back into the float layer that it was.

    It works in place and returns the model. A frozen layer gets its dequantized weights, which need a gradient unless
    they were frozen besides. A trainable one keeps its master weights. Every check comes before the first change.

    Args:
        model: A module. One without converted layers stays as it is.
        dtype: That of the dequantized weights and their biases. By default each keeps its own.
    """
    check_module("model", model)
    if dtype is not None:
        check_float_dtype("dtype", dtype)
    sharing: dict[tuple[Any, ...], list[Any]] = defaultdict(list)
    for name, layer in model.named_modules():
        if isinstance(layer, QuantizedLayer | TrainableLayer):
            _check_revertible(layer_called(name), layer)
            weights = layer._weights().values() if isinstance(layer, QuantizedLayer) else [layer]
            sharing[(*map(id, weights),)].append(layer)
    try:
        for layers in sharing.values():
            with onloaded(layers):
                _revert(layers, dtype)
    finally:
        arrange(model)
    for module in model.modules():
        follow_states(module, None)
    return model


def _revert(layers: list[Any], dtype: torch.dtype | None) -> None:
    """These share their weights, and go on doing so."""
    if isinstance(layers[0], TrainableLayer):
        layers[0]._leave_training()
        return
    weights = layers[0]._decoded(dtype)
    for layer in layers:
        layer._to_float(weights)
        layer.to(dtype=dtype)


def _check_revertible(called: str, layer: Any) -> None:
    if "_tensor_parallel" in vars(layer) or any(is_sharded(each) for each in layer.parameters()):
        raise ValueError(f"{called} is sharded; revert the model before sharding it")
    if torch.nn.utils.parametrize.is_parametrized(layer) or (
        isinstance(layer, QuantizedLayer) and not layer._weights()
    ):
        raise ValueError(f"the weight of {called} is computed, by a parametrization or a hook; remove that first")
    if getattr(layer, "_float_module", ()) is None:
        raise ValueError(f"{called} was not made from a float module, so there is none to become")


def freeze(model: torch.nn.Module, found: Survey, recipe: Recipe, ready: Ready, inputs: Inputs | None = None) -> None:
    """`ready` has what is quantized already, by its parameter's name, and `inputs` the calibrated ones by layer."""
    jobs = [(each.size, partial(_freeze_experts, name, each, recipe)) for name, each in found.experts.items()]
    for part, own in found.by_recipe(recipe):
        for group in weight_groups(model, part, own.weight):
            size = sum(found.linear[names[0]].get_parameter("weight").numel() for names in group)
            jobs.append((size, partial(_freeze_group, group, found.linear, own)))
    try:
        # Each weight is freed as its copy replaces it. With the largest first, memory peaks before any change.
        for _, job in sorted(jobs, key=lambda job: -job[0]):
            job(ready, inputs or {})
    finally:
        arrange(model)
        follow_states(model, recipe)


def checked_survey(model: torch.nn.Module, recipe: Recipe, trainable: bool = False) -> tuple[Survey, list[str]]:
    """What the recipe converts, and what to warn of."""
    found = survey(model, recipe, trainable)
    if trainable and found.converted:
        raise ValueError(
            f"{layer_called(next(iter(found.converted)))} has lost its master weights; skip it to train the rest"
        )
    if not found.linear and not found.experts and not found.converted:
        reason = list_reasons(found.left) or "it has no torch.nn.Linear outside the modules that the recipe skips"
        raise ValueError(f"model has nothing to convert: {reason}")
    if recipe.head is not None and not found.head:
        raise ValueError(f"head is {recipe.head}, but the model has no embedding and no output head")
    for part, own in found.by_recipe(recipe):
        _check(part, own)
    return found, list(_doubts(model, found, recipe))


def make_trainable(model: torch.nn.Module, found: Survey, recipe: Recipe, generator: torch.Generator | None) -> None:
    for layer in found.linear.values():
        adopt_trainable(layer, is_transposed(layer), recipe, generator)
    for experts in found.experts.values():
        adopt_trainable_experts(experts, recipe, generator)
    arrange(model)
    follow_states(model, recipe, generator)


def formats_held(layer: Any) -> tuple[Format, Input]:
    """Those of a frozen layer's weights and of its input."""
    if isinstance(layer, Experts):
        return layer.down.format, layer.input_format
    return layer.weight.format, None if isinstance(layer, Embedding) else layer.activation


def _freeze_group(group: list[list[str]], layers: Any, recipe: Recipe, ready: Ready, inputs: Inputs) -> None:
    with onloaded(layers[name] for names in group for name in names):
        weights = [ready[key][0] for names in group if (key := f"{names[0]}.weight") in ready]
        weights = weights or quantize_group([matrix_of(layers[names[0]]) for names in group], recipe.weight)
        for (first, *others), weight in zip(group, weights, strict=True):
            adopt_matrix(layers[first], weight, *inputs.get(first, [recipe.activation]))
            for name in others:
                adopt_matrix(layers[name], layers[first].weight, *inputs.get(name, [recipe.activation]))


def _freeze_experts(name: str, found: FloatExperts, recipe: Recipe, ready: Ready, inputs: Inputs) -> None:
    with onloaded([found.module]):
        *first, down = found.weights()
        stacks = {found.first: first, "down_proj": [down]}
        weights = [
            q
            for key, each in stacks.items()
            for q in ready.get(f"{name}.{key}") or quantize_experts(each, recipe.weight)
        ]
        of_input, of_hidden = inputs.get(name, [recipe.activation] * 2)
        become(found.module, experts_like(found, weights, of_input, of_hidden))


def _check(found: Survey, recipe: Recipe) -> None:
    for name, done in found.converted.items():
        has, wanted = formats_held(done), by_expert(recipe.weight) if isinstance(done, Experts) else recipe.weight
        if has != (wanted, recipe.activation):
            inputs = None if has[1] is None else describe_input(has[1])
            raise ValueError(
                f"{layer_called(name)} already has {describe(has[0], inputs)}; "
                f"for {describe(recipe.weight, recipe.activation)}, convert the original model or skip this layer"
            )
    for name, layer in found.linear.items():
        check_quantizable(f"the weight of {layer_called(name)}", weight := fetched(layer, "weight"))
        check_scales(layer_called(name), weight.mT if is_transposed(layer) else weight, recipe.weight)
    for name, experts in found.experts.items():
        experts.check(layer_called(name), recipe.weight)


def _doubts(model: torch.nn.Module, found: Survey, recipe: Recipe) -> Iterable[str]:
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    for pattern in recipe.skip:
        if pattern not in Recipe.skip and not any(matches(name, pattern) for name in names):
            yield f"the pattern {pattern!r} in skip matches no module"
    if found.left:
        yield f"some layers stay unquantized: {list_reasons(found.left)}"
