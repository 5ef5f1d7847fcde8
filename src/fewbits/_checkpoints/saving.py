"""`save_pretrained` for a transformers model with quantized layers."""

import copy
import os
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fewbits._checkpoints.choosing import Choice, for_layers
from fewbits._checkpoints.encoders import Matrix, Scheme, Tensors, narrowed
from fewbits._checkpoints.publishing import CONFIG, SHARD_SIZE, as_bytes, updating, write_json, write_shards
from fewbits._checkpoints.shards import read_json
from fewbits._checkpoints.sites import Keys, Part, Site, as_saved
from fewbits._checks import check_shape
from fewbits._formats import WHOLE, Format, axis_blocks, has_global_scale, with_blocks
from fewbits._qtensor import Calibrated, QTensor, format_of
from fewbits.nn import Experts, Linear
from fewbits.nn._layer import QuantizedLayer, layer_called
from fewbits.nn._recipes import Recipe
from fewbits.nn._survey import list_reasons, survey


def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str = SHARD_SIZE,
    variant: None = None,
    *,
    portable: bool = True,
    **_: Any,  # transformers' own method also passes over what it does not know
) -> None:
    for name, value in (("state_dict", state_dict), ("variant", variant)):
        if value is not None:
            raise ValueError(f"{name} is given; it must be None for a model with quantized layers")
    if push_to_hub:
        raise ValueError("push_to_hub is True; for a model with quantized layers, call model.push_to_hub")
    shard_size = as_bytes("max_shard_size", max_shard_size)
    folder = Path(os.path.realpath(save_directory))
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"save_directory is the file {folder}; it must be a folder")
    layers = {name: module for name, module in model.named_modules() if isinstance(module, QuantizedLayer)}
    keys = Keys.usual(_unquantized_twin(model))
    sites = [site for site in keys.sites(survey(keys.model, Recipe("fp8_row", skip=()))) if site.name in layers]
    if strangers := sorted(layers.keys() - {site.name for site in sites}):
        raise ValueError(f"{layer_called(strangers[0])} is not one that the model's config gives, so nothing reads it")
    plain = _plain_state(model, keys, sites, layers)
    sites = [_as_held(site, layers[site.name], model.dtype) for site in sites]
    try:
        choice = for_layers(sites, {site.name: _scheme(site, layers[site.name]) for site in sites}, portable)
    except ValueError as error:
        raise ValueError(f"the model cannot be saved: {error}") from None
    if portable and choice.obstacles:
        reasons = list_reasons(choice.reasons(True))
        warnings.warn(f"fewbits.load reads this checkpoint, but transformers may raise: {reasons}", stacklevel=3)
    if not is_main_process:
        return

    with updating(folder) as new:
        write_shards(new, _tensors(keys, sites, layers, plain, choice, model.dtype), shard_size)
        if model.can_generate():
            model.generation_config.save_pretrained(new)
        config = _unquantized_config(model)
        config.dtype, config.architectures = model.dtype, [type(model).__name__]
        config.save_pretrained(new)
        targets = {site.target: choice.schemes[site.name] for site in sites}
        described = choice.encoder.config(targets, keys.plain(set(layers)))
        write_json(new / CONFIG, read_json(new / CONFIG) | {"quantization_config": described})


def _unquantized_config(model: Any) -> Any:
    config = copy.deepcopy(model.config)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    return config


def _unquantized_twin(model: Any) -> Any:
    """What a reader builds from the config."""
    with torch.device("meta"):
        twin = type(model)(_unquantized_config(model))
    twin.tie_weights()
    return twin


def _plain_state(model: Any, keys: Keys, sites: list[Site], layers: dict[str, Any]) -> dict[str, torch.Tensor]:
    """All but the quantized weights, with tied tensors once."""
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    state = model.state_dict()
    if absent := [key for key, tensor in state.items() if tensor.is_meta]:
        raise ValueError(f"{absent[0]} is on the meta device; the whole model must be in memory")
    for name, layer in layers.items():
        for key in layer.state_dict().keys() - layer._parameters.keys():
            del state[f"{name}.{key}"]
    for site in sites:
        if site.biased:
            joined = state.pop(f"{site.name}.gate_up_bias")
            bias = state[f"{site.parts[0].parameter}_bias"] = torch.empty_like(joined)
            for part, half in zip(site.parts, joined.chunk(len(site.parts) - 1, 1), strict=False):
                bias[:, part.rows] = half
            state[f"{site.parts[-1].parameter}_bias"] = state.pop(f"{site.name}.down_bias")
    quantized = {part.parameter for site in sites for part in site.parts}
    wanted = keys.model.state_dict()
    for key, expected in wanted.items():
        if key in state:
            check_shape(key, state[key].shape, expected.shape)
        elif key not in quantized:
            raise ValueError(f"the model has no {key}, which its config calls for")
    for key in model._keys_to_ignore_on_save or ():
        state.pop(key, None)
    if strangers := [key for key in state if key not in wanted]:
        raise ValueError(f"the model has {strangers[0]}, which its config does not give, so nothing reads it")
    return remove_tied_weights_from_state_dict(state, model)


def _tensors(
    keys: Keys,
    sites: list[Site],
    layers: dict[str, Any],
    plain: dict[str, torch.Tensor],
    choice: Choice,
    dtype: torch.dtype,
) -> Tensors:
    pieces = choice.encoder.takes_plain_pieces(list(choice.schemes.values()))
    fused = {key: tensor for key, tensor in plain.items() if key in keys.stacked and not pieces}
    yield from fused.items()
    for key, tensor in as_saved(keys.model, {key: plain[key] for key in plain if key not in fused}).items():
        yield key, _apart(tensor)
    for site in sites:
        get = partial(_matrix, site, layers[site.name])
        for key, tensor in choice.encoder.tensors(site, choice.schemes[site.name], get, dtype):
            yield key, _apart(tensor)


def _apart(tensor: torch.Tensor) -> torch.Tensor:
    """safetensors refuses tensors that share memory, as experts and their scales may."""
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


def _operands(layer: Any, number: int, count: int) -> tuple[QTensor, Format | Calibrated | None]:
    """The weight that holds a part, and the format of its input."""
    if isinstance(layer, Linear):
        return layer.weight.qtensor, layer.activation
    assert isinstance(layer, Experts)
    if number == count - 1:
        return layer.down, layer.hidden_format
    return layer.gate_up[number] if isinstance(layer.gate_up, tuple) else layer.gate_up, layer.input_format


def _matrix(site: Site, layer: Any, expert: int, number: int) -> Matrix:
    (weight, activation), (rows, _) = _operands(layer, number, len(site.parts)), site.parts[number].shape
    if site.experts:
        weight = weight[expert]
        if number < 2 and len(site.parts) == 3 and not isinstance(layer.gate_up, tuple):
            weight = weight[number * rows : (number + 1) * rows]
    check_shape(f"the weight of {layer_called(site.name)}", weight.shape, site.parts[number].shape)
    if not isinstance(activation, Calibrated):
        return Matrix(weight)
    two_levels = has_global_scale(activation.format)
    given: list[Any] = [activation.global_scale] if two_levels else [activation.scale, activation.zero_point]
    given = [each[expert % len(each)] if each.ndim == 3 else each for each in given if each is not None]
    if (two_levels and activation.scale is not None) or any(each.numel() != 1 for each in given):
        raise ValueError(f"the input of {layer_called(site.name)} has many given scales; every convention has one")
    return Matrix(weight, *given)


def _as_held(site: Site, layer: Any, dtype: torch.dtype) -> Site:
    scales = [_operands(layer, number, len(site.parts))[0].scale for number in range(len(site.parts))]
    site = site._replace(wide_scales=any(narrowed(scale, dtype).itemsize > dtype.itemsize for scale in scales))
    if len(site.parts) == 3 and isinstance(layer.gate_up, QTensor):
        rows, columns = site.parts[0].shape
        if rows % max(axis_blocks(layer.gate_up.format, 3)[1], 1):
            both = Part(site.parts[0].parameter, (2 * rows, columns), slice(None), ())
            return site._replace(parts=(both, site.parts[2]), straddled=True)
    return site


def _scheme(site: Site, layer: Any) -> Scheme:
    found = set()
    for number in range(len(site.parts)):
        weight, activation = _operands(layer, number, len(site.parts))
        found.add(Scheme(_of_a_matrix(weight.format), format_of(activation), isinstance(activation, Calibrated)))
    if len(found) > 1:
        raise ValueError(f"the matrices of {layer_called(site.name)} differ in their formats")
    return found.pop()


def _of_a_matrix(format: Format) -> Format:
    block = axis_blocks(format, 3)[1:]
    return replace(format, block=None) if block == (WHOLE, WHOLE) else with_blocks(format, block)
