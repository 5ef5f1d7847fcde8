"""A transformers model on quantized layers, from a folder.

transformers loads all that is not quantized, so its renaming, tying and choice of dtypes hold. For each quantized
weight it is given a stand-in that takes no memory.
"""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fewbits._checkpoints.configs import empty_model, generation_config, one_line
from fewbits._checkpoints.conventions import read_convention
from fewbits._checkpoints.decoders import called, group_tensors
from fewbits._checkpoints.layers import Groups, Parameter, failure, find_layers, is_quantized
from fewbits._checkpoints.shards import Shards
from fewbits._checkpoints.sites import Keys
from fewbits._checks import FLOATS
from fewbits.nn._arrange import arrange
from fewbits.nn._experts import become, experts_like
from fewbits.nn._float_experts import read_experts
from fewbits.nn._linear import adopt

_OF_CACHE = re.compile(r".*\.((q|k|v|kv|prob)_(scale|zero_point)|[kv]_proj\.([kv]_bias|output_(scale|zero_point)))")
_OF_RESULTS = re.compile(r".*\.output_(scale|zero_point)")


def load_folder(
    folder: Path, device: torch.device, dtype: torch.dtype | None, activations: bool, attention: str | None
) -> Any:
    convention = read_convention(folder, activations)
    shards, empty = Shards(folder), empty_model(folder)
    generation = generation_config(folder, empty.config)
    dtype = dtype or (empty.config.dtype if empty.config.dtype in FLOATS else torch.bfloat16)
    own = set(Keys(empty, dict.fromkeys(shards, ())).whole.values())
    groups = group_tensors(shards, own.__contains__, activations)
    keys = Keys(empty, dict.fromkeys(groups, ()))
    layers = find_layers(keys, shards, groups, convention)
    plain, cached = _plain_tensors(keys, shards, groups, layers, activations)
    if not layers:
        raise ValueError(f"{folder} has no quantized weight, although its config says that it is quantized")
    stand_ins = {name: stand_in(empty.get_parameter(name).shape, dtype) for each in layers.values() for name in each}
    Keys(empty, {key: shards[key].shape for key in plain} | {k: tuple(v.shape) for k, v in stand_ins.items()}).check()
    if cached or convention.quantizes_cache:
        warnings.warn(
            f"{folder} asks for quantized keys and values; its scales for them are not used, and the cache stays "
            "unquantized unless you pass an FP8Cache",
            stacklevel=3,
        )

    state = {key: read_plain(shards, key) for key in plain} | stand_ins
    model = _from_state(empty, state, dtype, generation, attention, folder)
    del state
    tied = _tied_layers(model, layers)
    for name, parameters in layers.items():
        try:
            _install(layer := model.get_submodule(name), list(parameters.values()), device)
        except ValueError as error:
            raise failure(name, error) from None
        for other in tied[name]:
            adopt(other, layer.weight, layer.activation)
    arrange(model.to(device))
    return model


def stand_in(shape: torch.Size, dtype: torch.dtype, device: torch.device | str = "cpu") -> torch.Tensor:
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


def _tied_layers(model: Any, layers: dict[str, dict[str, Parameter]]) -> dict[str, list[torch.nn.Module]]:
    """For each layer, those that transformers has given its stand-in, since a checkpoint holds a tied weight once.

    They are all plain linear layers, or `find_layers` would have refused the weight.
    """
    owners = {id(model.get_parameter(target)): name for name, parameters in layers.items() for target in parameters}
    tied: dict[str, list[torch.nn.Module]] = {name: [] for name in layers}
    for name, module in model.named_modules():
        if name not in layers and (key := id(module._parameters.get("weight"))) in owners:
            tied[owners[key]].append(module)
    return tied


def _plain_tensors(
    keys: Keys, shards: Shards, groups: Groups, layers: dict[str, dict[str, Parameter]], activations: bool
) -> tuple[list[str], bool]:
    """The tensors for transformers to load, and whether there are scales for a cache. Nothing else is passed over."""
    taken = {
        stored.name
        for parameters in layers.values()
        for parameter in parameters.values()
        for pieces in parameter.pieces
        for stored in pieces
    }
    foreign, whole, plain, cached = set(keys.foreign), set(keys.whole.values()), [], False
    spare = spare_names(keys.model)
    for name, tensors in groups.items():
        key = next(iter(tensors.values()))
        if name in taken or (name in foreign and spare.search(name)):
            continue
        if name not in foreign:
            if name not in whole and is_quantized(shards, tensors):
                raise ValueError(f"{called(shards, key)} is quantized, but transformers rearranges it as it loads it")
            plain.append(key)
        elif _OF_CACHE.fullmatch(name):
            cached = True
        elif activations or not _OF_RESULTS.fullmatch(name):
            raise ValueError(f"{called(shards, key)} has no place in the {type(keys.model).__name__} of the config")
    return plain, cached


def spare_names(model: Any) -> re.Pattern[str]:
    """What checkpoints hold and models do not use: old buffers, and the layers that predict further tokens."""
    patterns = [*(model._keys_to_ignore_on_load_unexpected or ()), r"rotary_emb\.inv_freq$", r"\.position_ids$"]
    config = model.config.get_text_config()
    for number in range(getattr(config, "num_nextn_predict_layers", None) or 0):
        patterns.append(rf"(^|\.)layers\.{config.num_hidden_layers + number}\.")
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns))


def read_plain(shards: Shards, key: str) -> torch.Tensor:
    tensor = shards.read(key)
    if tensor.dtype in FLOATS and tensor.numel() and tensor.max().isnan():  # infinity may be a mask's
        raise ValueError(f"{called(shards, key)} holds NaN")
    return tensor


def _from_state(
    empty: Any, state: dict[str, torch.Tensor], dtype: torch.dtype, generation: Any, attention: str | None, folder: Path
) -> Any:
    options = {} if attention is None else {"attn_implementation": attention}
    try:
        with _quiet():
            model, report = type(empty).from_pretrained(
                None,
                config=empty.config,
                state_dict=state,
                dtype=dtype,
                device_map="cpu",
                generation_config=generation,
                use_kernels=False,
                ignore_mismatched_sizes=True,  # to name the tensor below
                output_loading_info=True,
                **options,
            )
    except RuntimeError as error:
        raise ValueError(f"the tensors in {folder} do not fit its config: {one_line(error)}") from error
    # transformers fills these with random numbers.
    if absent := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise ValueError(f"the tensor {absent[0]!r} is missing from {folder}, or has another shape than its config's")
    model.name_or_path = model.config.name_or_path = str(folder)
    for name in ("hf_device_map", "_weight_conversions"):  # which describe the stand-ins, not the checkpoint
        vars(model).pop(name, None)
    return model


@contextmanager
def _quiet() -> Iterator[None]:
    """Its report and its progress bar would describe the stand-ins."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def _install(module: torch.nn.Module, parameters: list[Parameter], device: torch.device) -> None:
    inputs = [each.input(device) for each in parameters]
    weights = [weight for each in parameters for weight in each.weights(device)]
    if len(parameters) == 1:
        adopt(module, weights[0], inputs[0])
        return
    for name, bias in module.named_parameters():
        if name.endswith("_bias"):
            bias.data = bias.data.to(device)
    become(module, experts_like(read_experts(module), weights, inputs[0], inputs[1]))
