"""A transformers model on quantized layers, from a folder.

transformers loads all that is not quantized, so its renaming, tying and choice of dtypes hold. For each quantized
weight it is given a stand-in that takes no memory.
"""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fewbits._checkpoints.conventions.decoders import group_tensors, is_quantized
from fewbits._checkpoints.conventions.notes import is_tied
from fewbits._checkpoints.conventions.parsing import Convention, quantization_settings, read_convention
from fewbits._checkpoints.folder.adapters import add_adapter, check_adapter
from fewbits._checkpoints.folder.configs import (
    empty_model,
    generation_config,
    naming_keys,
    nested,
    stored_dtype,
    without_code,
)
from fewbits._checkpoints.folder.shards import Misfit, Shards, called, read_plain
from fewbits._checkpoints.folder.sources import Source, one_line
from fewbits._checkpoints.model.layers import Groups, Parameter, failure, find_layers
from fewbits._checkpoints.model.origins import Origin, spare_names
from fewbits._checkpoints.model.sites import Keys
from fewbits._checkpoints.ties import tie_again
from fewbits.nn._convert.arrange import arrange
from fewbits.nn._embedding import adopt_matrix
from fewbits.nn._experts.float_experts import read_experts
from fewbits.nn._experts.layer import become, experts_like

_OF_CACHE = re.compile(r".*\.((q|k|v|kv|prob)_(scale|zero_point)|[kv]_proj\.([kv]_bias|output_(scale|zero_point)))")
_OF_RESULTS = re.compile(r".*\.output_(scale|zero_point)")


class _Contents(NamedTuple):
    """All that the config and the headers say of a checkpoint, which they agree on."""

    shards: Shards
    empty: Any
    layers: dict[str, dict[str, Parameter]]
    plain: list[str]  # the tensors for transformers to load
    spare: list[str]  # those that the model does not use
    quantizes_cache: bool
    dtype: torch.dtype

    def stand_ins(self, dtype: torch.dtype, device: str = "cpu") -> dict[str, torch.Tensor]:
        names = (name for each in self.layers.values() for name in each)
        return {name: stand_in(self.empty.get_parameter(name).shape, dtype, device) for name in names}


def load_source(
    source: Source, device: torch.device, dtype: torch.dtype | None, activations: bool, attention: str | None
) -> Any:
    shards, empty, layers, plain, spare, quantizes_cache, own_dtype = contents = _survey(source, activations)
    generation, dtype = generation_config(source), dtype or own_dtype
    if source.adapter is not None:
        check_adapter(source.adapter)
    if quantizes_cache:
        warnings.warn(
            f"{source.folder} asks for quantized keys and values; its scales for them are not used, and the cache "
            "stays unquantized unless you pass an FP8Cache",
            stacklevel=3,
        )

    state = {key: read_plain(shards, key) for key in plain} | contents.stand_ins(dtype)
    model = from_state(empty, state, dtype, source, generation, attention)
    del state
    tied = _tied_layers(model, layers)
    for name, parameters in layers.items():
        try:
            _install(layer := model.get_submodule(name), list(parameters.values()), device)
        except ValueError as error:
            raise failure(name, error) from None
        for other in tied[name]:
            adopt_matrix(other, layer.weight, getattr(layer, "activation", None))
    if is_tied(source.settings):
        tie_again(model)
    arrange(model.to(device))
    Origin.of(source, shards, spare).attach(model)
    if source.adapter is not None:
        add_adapter(model, source.adapter)
    return model


def check_folder(folder: Path, empty: Any = None) -> None:
    """Raises whatever loading the folder would, holding one matrix at a time. `empty` stands for its config's model."""
    source, cpu = Source.of(folder), torch.device("cpu")
    contents = _survey(source, True, empty)
    state = {key: read_plain(contents.shards, key).to("meta") for key in contents.plain}
    for name, parameters in contents.layers.items():
        try:
            for parameter in parameters.values():
                parameter.input(cpu)
                for stored in (stored for pieces in parameter.pieces for stored in pieces):
                    stored.weight()
        except ValueError as error:
            raise failure(name, error) from None
    state |= contents.stand_ins(contents.dtype, "meta")
    with torch.random.fork_rng(devices=()):  # a save in the middle of training must not change its course
        from_state(contents.empty, state, contents.dtype, source, generation_config(source), device="meta")


def _survey(source: Source, activations: bool, empty: Any = None) -> _Contents:
    if (described := quantization_settings(source)) is None:
        raise ValueError(
            f"{source.config} has no quantization_config; "
            "load an unquantized model with transformers, and then use fewbits.convert"
        )
    convention, shards = read_convention(*described, activations), source.shards()
    empty = empty_model(source, shards) if empty is None else empty
    own = set(Keys(empty, dict.fromkeys(shards, ())).whole.values()) | convention.spare
    groups = group_tensors(shards, own.__contains__, activations)
    keys = Keys(empty, dict.fromkeys(groups, ()))
    with naming_keys(source):
        layers = find_layers(keys, shards, groups, convention)
        plain, spare, cached = _other_tensors(keys, shards, groups, layers, convention, activations)
        if not layers:
            raise ValueError(f"{source.folder} has no quantized weight, although its config says that it is quantized")
        shapes = {name: tuple(empty.get_parameter(name).shape) for each in layers.values() for name in each}
        Keys(empty, {key: shards[key].shape for key in plain} | shapes).check()
    dtype = convention.dtype or stored_dtype(empty.config, shards)
    return _Contents(shards, empty, layers, plain, spare, cached or convention.quantizes_cache, dtype)


def stand_in(shape: torch.Size, dtype: torch.dtype, device: torch.device | str = "cpu") -> torch.Tensor:
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


def _tied_layers(model: Any, layers: dict[str, dict[str, Parameter]]) -> dict[str, list[torch.nn.Module]]:
    """For each layer, those that transformers has given its stand-in, since a checkpoint holds a tied weight once.

    They are all plain linear layers or embeddings, or `find_layers` would have refused the weight.
    """
    owners = {id(model.get_parameter(target)): name for name, parameters in layers.items() for target in parameters}
    tied: dict[str, list[torch.nn.Module]] = {name: [] for name in layers}
    for name, module in model.named_modules():
        if name not in layers and (key := id(module._parameters.get("weight"))) in owners:
            tied[owners[key]].append(module)
    return tied


def _other_tensors(
    keys: Keys,
    shards: Shards,
    groups: Groups,
    layers: dict[str, dict[str, Parameter]],
    convention: Convention,
    activations: bool,
) -> tuple[list[str], list[str], bool]:
    """The tensors for transformers to load, the spare ones, and whether there are scales for a cache."""
    taken = {
        stored.name
        for parameters in layers.values()
        for parameter in parameters.values()
        for pieces in parameter.pieces
        for stored in pieces
    }
    foreign, whole, plain, cached = set(keys.foreign), set(keys.whole.values()), [], False
    known, spare = spare_names(keys.model), set[str]()
    for name, tensors in groups.items():
        key = next(iter(tensors.values()))
        if name in taken:
            continue
        if name in foreign and (known.search(name) or key in convention.spare):
            spare.add(name.rpartition(".")[0])
        elif name not in foreign:
            if name not in whole and is_quantized(shards, tensors):
                raise ValueError(f"{called(shards, key)} is quantized, but transformers rearranges it as it loads it")
            plain.append(key)
        elif _OF_CACHE.fullmatch(name):
            cached = True
        elif activations or not _OF_RESULTS.fullmatch(name):
            raise Misfit(f"{called(shards, key)} has no place in the {type(keys.model).__name__} of the config")
    used = {*plain, *(key for name in taken for key in groups[name].values())}
    return plain, [key for key in shards if key.rpartition(".")[0] in spare and key not in used], cached


def from_state(
    empty: Any,
    state: dict[str, torch.Tensor],
    dtype: torch.dtype,
    source: Source,
    generation: Any = None,
    attention: str | None = None,
    device: str = "cpu",
) -> Any:
    """A model like `empty`, as transformers loads it from these tensors."""
    folder = source.folder
    options = {} if attention is None else {"attn_implementation": attention}
    try:
        with _quiet(), without_code(empty.config):
            model, report = type(empty).from_pretrained(
                None,
                config=empty.config,
                state_dict=state,
                dtype=dtype,
                device_map=device,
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
    if generation is not None and model.can_generate():  # transformers saves doubtful settings only if they are as read
        model.generation_config._original_object_hash = hash(model.generation_config)
    model.name_or_path = model.config.name_or_path = source.hub_id or str(folder)
    for ours, theirs in zip(nested(model.config), nested(empty.config), strict=False):
        if "auto_map" in vars(theirs):
            ours.auto_map = theirs.auto_map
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
        adopt_matrix(module, weights[0], inputs[0])
        return
    for name, bias in module.named_parameters():
        if name.endswith("_bias"):
            bias.data = bias.data.to(device)
    become(module, experts_like(read_experts(module), weights, inputs[0], inputs[1]))
