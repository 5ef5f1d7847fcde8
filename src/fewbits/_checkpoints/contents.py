"""All that a checkpoint's config and headers say of it, once they are found to agree. No weight is read."""

import os
import re
from typing import Any, NamedTuple

import torch

from fewbits._checkpoints.conventions.decoders import Convention, Groups, group_tensors, is_quantized
from fewbits._checkpoints.conventions.parsing import quantization_settings, read_convention
from fewbits._checkpoints.folder.configs import empty_model, naming_keys, stored_dtype
from fewbits._checkpoints.folder.shards import Misfit, Shards, Unread, called, check_not_gguf, read_plain
from fewbits._checkpoints.folder.sources import Source
from fewbits._checkpoints.model.cache_scales import OF_CACHE, read_scales
from fewbits._checkpoints.model.layers import Found, failure, find_layers
from fewbits._checkpoints.model.origins import spare_names
from fewbits._checkpoints.model.sites import Keys

_OF_RESULTS = re.compile(r".*\.output_(scale|zero_point)")
# Tensors that change what a layer computes, which a config need not announce.
_CAUSES = {
    r"rotation|hadamard|_transform\.": "rotates a layer's input as the model runs, which fewbits does not do",
    r"\.(svdquant_)?lora_[ab](\.weight)?$": "is a low-rank correction of a quantized layer, which is not read",
    r"\.\w*pre_(quant_)?scale$": "scales a layer's input as the model runs, which is not read",
    r"\.(B|B_24)$": "has codes that are shuffled into Marlin's layout, which is not read",
}


class Contents(NamedTuple):
    shards: Shards
    empty: Any
    found: Found
    plain: list[str]  # the tensors for transformers to load
    spare: list[str]  # those that the model does not use
    divisors: dict[str, str]  # for a layer, the tensor that its input is divided by
    cache_scales: dict[str, list[float]] | None  # empty if it asks for a cache that we do not have
    dtype: torch.dtype

    def state(self, dtype: torch.dtype, device: str = "cpu") -> dict[str, torch.Tensor]:
        """What transformers is to load. For each quantized weight it has a stand-in that takes no memory."""
        state = {key: read_plain(self.shards, key).to(device) for key in self.plain}
        for name, loose in self.found.loose.items():
            state[name] = loose.values(self.shards, self.empty.get_parameter(name), dtype).to(device)
        for name, stored in self.found.expanded.items():
            try:
                state[name] = stored.values(torch.float32).to(device)  # transformers keeps some routers in that
            except ValueError as error:
                raise failure(name.rpartition(".")[0], error) from None
            kept = any(re.search(pattern, name) for pattern in self.empty._get_dtype_plan(dtype))
            state[name] = state[name] if kept else state[name].to(dtype)
        names = (name for each in self.found.layers.values() for name in each)
        return state | {name: stand_in(self.empty.get_parameter(name).shape, dtype, device) for name in names}

    def sizes(self, dtype: torch.dtype) -> dict[str, int]:
        """The bytes of each of the model's parameters, once it is loaded."""
        held = {name: parameter for each in self.found.layers.values() for name, parameter in each.items()}
        ours = {id(self.empty.get_parameter(name)): each.nbytes for name, each in held.items()}
        plan = self.empty._get_dtype_plan(dtype)

        def size(name: str, parameter: torch.Tensor) -> int:
            own = next((each for pattern, each in plan.items() if re.search(pattern, name)), dtype)
            return parameter.numel() * (own if parameter.is_floating_point() else parameter.dtype).itemsize

        return {name: ours.get(id(each)) or size(name, each) for name, each in self.empty.named_parameters()}


def stand_in(shape: torch.Size, dtype: torch.dtype, device: torch.device | str = "cpu") -> torch.Tensor:
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


def convention_of(source: Source, activations: bool) -> Convention:
    if (described := quantization_settings(source)) is None:
        check_not_gguf(str(source.folder), os.listdir(source.folder))
        raise ValueError(
            f"{source.config} has no quantization_config; "
            "load an unquantized model with transformers, and then use fewbits.convert"
        )
    return read_convention(*described, activations)


def contents_of(source: Source, shards: Shards, activations: bool, empty: Any = None, whole: bool = True) -> Contents:
    """`empty` stands for the config's model. Unless the tensors must be the `whole` of it, the heads may differ."""
    convention = convention_of(source, activations)
    empty = empty_model(source, shards) if empty is None else empty
    own = set(Keys(empty, dict.fromkeys(shards, ())).whole.values()) | convention.spare
    groups = group_tensors(shards, convention.suffixes, own.__contains__, activations)
    keys = Keys(empty, dict.fromkeys(groups, ()))
    for key in (key for name in keys.foreign for key in groups[name].values() if key not in convention.spare):
        cause = next((text for pattern, text in _CAUSES.items() if re.search(pattern, key, re.IGNORECASE)), None)
        if cause and (_is_near(key, groups.keys() - keys.foreign) or key.endswith((".B", ".B_24"))):
            raise ValueError(f"{called(shards, key)} {cause}")
    with naming_keys(source):
        found = find_layers(keys, shards, groups, convention)
        divisors = _divisors(keys, shards, groups, found)
        plain, spare, cached = _other_tensors(keys, shards, groups, found, divisors, convention, activations, whole)
        if not found.layers:
            raise Unread(_nothing_quantized(source, found))
        made = [*(name for each in found.layers.values() for name in each), *found.expanded, *found.loose]
        shapes = {name: tuple(empty.get_parameter_or_buffer(name).shape) for name in made}
        Keys(empty, {key: shards[key].shape for key in plain} | shapes).check(whole)
    dtype = convention.dtype or stored_dtype(empty.config, shards)
    scales = read_scales(empty, shards, cached) if convention.cache in (None, "e4m3") else {}
    return Contents(shards, empty, found, plain, spare, divisors, scales if cached or convention.cache else None, dtype)


def _nothing_quantized(source: Source, found: Found) -> str:
    if found.expanded:
        return (
            f"the quantized layers of {source.folder}, such as {next(iter(found.expanded))}, are no plain linear ones"
        )
    return f"{source.folder} has no quantized weight, although its config says that it is quantized"


def _divisors(keys: Keys, shards: Shards, groups: Groups, found: Found) -> dict[str, str]:
    """AutoAWQ gives some activations `scales`, by which their results are divided on the way to the next layer."""
    divisors = {}
    for key in (groups[name][".scales"] for name in keys.foreign if list(groups[name]) == [".scales"]):
        parent = key.rsplit(".", 2)[0]
        siblings = {
            name: each[f"{name}.weight"].first for name, each in found.layers.items() if f"{name}.weight" in each
        }
        takers = [
            name
            for name, stored in siblings.items()
            if stored.name.rsplit(".", 2)[0] == parent and shards[key].shape == stored.shape[1:]
        ]
        if len(takers) != 1:
            raise ValueError(f"{called(shards, key)} scales an activation, and no one quantized layer takes the result")
        if not ((values := shards.read(key).float()).isfinite() & (values != 0)).all():
            raise ValueError(f"{called(shards, key)} must be finite and not zero, and is not")
        divisors[takers[0]] = key
    return divisors


def _other_tensors(
    keys: Keys,
    shards: Shards,
    groups: Groups,
    found: Found,
    divisors: dict[str, str],
    convention: Convention,
    activations: bool,
    is_whole: bool,
) -> tuple[list[str], list[str], list[str]]:
    """The tensors for transformers to load, the spare ones, and those that are for a cache."""
    foreign, whole, plain, cached = set(keys.foreign), set(keys.whole.values()), [], []
    taken, known, spare = found.names, spare_names(keys.model), set[str]()
    for name, tensors in groups.items():
        key = next(iter(tensors.values()))
        if name in taken or key in divisors.values():
            continue
        if name in foreign and (known.search(name) or key in convention.spare):
            spare.add(name.rpartition(".")[0])
        elif name not in foreign:
            if name not in whole and is_quantized(shards, tensors):
                raise Unread(f"{called(shards, key)} is quantized, but transformers rearranges it as it loads it")
            plain.append(key)
        elif OF_CACHE.fullmatch(name):
            cached.append(key)
        elif name.endswith(".bias") and f"{name[:-4]}weight" in taken and not shards.read(key).any():
            continue  # AutoGPTQ gave every layer one
        elif not is_whole and not _is_near(name, taken):
            plain += tensors.values()  # which transformers reports
        elif activations or not _OF_RESULTS.fullmatch(name):
            message = f"{called(shards, key)} has no place in the {type(keys.model).__name__} of the config"
            if keys.has(f"{name.rpartition('.')[0]}.weight"):
                raise ValueError(f"{message}: its layer has no such tensor under the config's quant_method")
            raise Misfit(message)
    used = {*plain, *(key for name in taken for key in groups[name].values())}
    kept = [key for key in shards if key.rpartition(".")[0] in spare or key.partition(".weight.")[0] in spare]
    return plain, [key for key in kept if key not in used], cached


def _is_near(name: str, weights: set[str]) -> bool:
    """Whether a tensor lies within the layer of one of these weights, where it could change the result."""
    parts = name.split(".")
    return any(".".join([*parts[:length], "weight"]) in weights for length in range(1, len(parts)))
