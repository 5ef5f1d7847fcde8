"""Quantizing a checkpoint from one folder into another, a matrix at a time."""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fewbits._checkpoints.calibrating import Checkpoint, Text, calibrate_checkpoint, matrix_of, stacked
from fewbits._checkpoints.conventions.choosing import Choice, for_recipe, most, schemes_of
from fewbits._checkpoints.conventions.encoders import Harm
from fewbits._checkpoints.conventions.methods.compressed_tensors import CompressedTensors
from fewbits._checkpoints.conventions.parsing import quantization_settings
from fewbits._checkpoints.conventions.restating import Matrix
from fewbits._checkpoints.folder.adapters import check_adapter, merge_adapter
from fewbits._checkpoints.folder.companions import fetch_companions, find_companions
from fewbits._checkpoints.folder.configs import build, empty_model, generation_config, naming_keys, stored_dtype
from fewbits._checkpoints.folder.shards import CONFIG, Held, Shards, called, read_plain
from fewbits._checkpoints.folder.sources import ADAPTER_WEIGHTS, Source, locate
from fewbits._checkpoints.loading import check_folder, from_state
from fewbits._checkpoints.model.sites import Keys, Site, as_saved
from fewbits._checkpoints.output.permissions import restrict
from fewbits._checkpoints.output.publishing import check_destination, replacing, weight_files, workplace
from fewbits._checkpoints.output.writing import Bundles, write_json, write_shards
from fewbits._checkpoints.ties import untied
from fewbits._checks import FLOATS
from fewbits._formats import Format, axis_blocks
from fewbits._ops.cast.dequantize import dequantize
from fewbits._qtensor import Calibrated, QTensor
from fewbits.nn._calibration.calibrate import is_static
from fewbits.nn._calibration.staging import Rounded, trim_heap
from fewbits.nn._convert.joined import (
    check_quantizable,
    for_group,
    input_groups,
    largest_magnitude,
    quantize_weight,
    rounded_up,
    shares_a_scale,
)
from fewbits.nn._convert.survey import list_reasons, row_lengths, survey
from fewbits.nn._recipes import Recipe, as_recipe, describe, fit_groups, matches

_OF_STORAGE = ("transformers_weights", "configuration_files")
_REFUSING: dict[int, list[str]] = {
    Harm.UNSERVED: ["vLLM"],
    Harm.SERVERS_ONLY: ["transformers"],
    Harm.PRIVATE: ["transformers", "vLLM"],
}
_CHUNK = 2**19  # elements decoded at once to measure the error
_TRIM_BYTES = 2**23

Progress = Callable[[int, int], None]  # of the bytes done and their total


def quantize_checkpoint(
    name: str,
    destination: Path,
    recipe: str,
    *,
    skip: Sequence[str],
    device: torch.device,
    overwrite: bool,
    portable: bool | None,
    shard_size: int,
    progress: Progress,
    formats: Recipe | None = None,
    fit: bool = False,
    text: Text | None = None,
) -> dict[str, Any]:
    """Returns a report. `formats` replace those of the named recipe, and with `fit` their groups suit the rows.

    Whatever can be known without reading a weight is checked first.
    """
    source, target = locate(name), Path(os.path.realpath(destination.expanduser()))
    parts = [source.settings, *(each for each in source.settings.values() if isinstance(each, dict))]
    if quantization_settings(source) or any(isinstance(each.get("quantization_config"), dict) for each in parts):
        raise ValueError(f"{source.config} is that of a quantized model; the source must be in 16 or 32 bits")
    shards = source.shards()
    keys = _keys(empty_model(source, shards), shards)
    generation_config(source)
    for hub_id, folder in ((source.hub_id, source.folder), (source.adapter_id, source.adapter)):
        if hub_id is not None and folder is not None:
            fetch_companions(hub_id, folder)
    weights, folders = (
        [shards.first, *shards.files],
        list(dict.fromkeys([source.adapter or source.folder, source.folder])),
    )
    companions = [find_companions(folder, weights, shards, target) for folder in folders]
    if source.adapter is not None:
        check_adapter(source.adapter)
        weights.append(source.adapter / ADAPTER_WEIGHTS)
    read = [source.config, *weights, *(path for each in companions for path in each.files.values())]
    check_destination(folders, read, target, overwrite)
    modules = [name for name, _ in keys.model.named_modules(remove_duplicate=False)]
    for pattern in skip:
        if not any(matches(name, pattern) for name in modules):
            raise ValueError(f"the pattern {pattern!r} matches no module; their names are like {modules[-4]!r}")
    chosen = replace(formats or as_recipe(recipe), skip=(*Recipe.skip, *skip))
    with naming_keys(source):
        keys.check()
    dtype = stored_dtype(keys.model.config, shards)
    settings = {key: value for key, value in source.settings.items() if key not in _OF_STORAGE}
    if source.adapter is not None:
        shards, keys = _with_adapter(source, shards, keys, dtype, settings)
    source_bytes, found = sum(entry.nbytes for entry in shards.values()), survey(keys.model, chosen)
    if chosen.head is not None and not found.head:
        raise ValueError(f"--head is given, but a {type(keys.model).__name__} has no embedding and no output head")
    if portable is not False and not found.head.isdisjoint(found.linear):
        shards, keys = _untied(shards, keys)
        found = survey(keys.model, chosen)
    chosen, regrouped = fit_groups(chosen, *row_lengths(found)) if fit else (chosen, [])
    sites = keys.sites(found)
    _check_unquantized(keys, shards, sites)
    if not sites:
        raise ValueError(f"{name} has nothing to quantize: {list_reasons(found.left) or 'every layer is skipped'}")
    schemes = schemes_of(sites, chosen, text is not None and is_static(chosen))
    choice = for_recipe(sites, recipe, schemes, portable)
    job = _Job(shards, keys, sites, choice, dtype, device, progress)

    with replacing(target, overwrite, [*folders, source.config]) as new:
        calibration = None
        if text is not None:
            whole, folder = Checkpoint(source, shards, keys, sites, dtype, [source.config, *weights]), workplace(target)
            job.calibrated, calibration = calibrate_checkpoint(whole, chosen, choice, text, device, folder / "done")
        size = write_shards(new, job.bundles(), shard_size)
        for path in weight_files(new):
            restrict(path, weights)
        spare = {key: shards[key].shape for key in keys.foreign}
        write_json(new / CONFIG, choice.settings(settings, keys, dtype, spare, keys.foreign))
        for each in companions:
            each.copy_to(new)
        check_folder(new)
    first = min(choice.sites, key=lambda site: site.head).name
    return {
        "convention": choice.encoder.name,
        "formats": describe(*choice.meant[first][:2]),
        "stated_formats": describe(*choice.written[first][:2]),
        "head": chosen.head and str(chosen.head),
        "groups": regrouped,
        "calibration": calibration,
        "source_bytes": source_bytes,
        "destination_bytes": size,
        "layers": job.layers,
        "adapter": source.adapter and str(source.adapter),
        "unquantized": found.left | choice.reasons(False),
        "unused": dict.fromkeys(keys.foreign, f"kept, though a {type(keys.model).__name__} has no such tensor"),
        "dropped": {path: reason for each in companions for path, reason in each.left.items()},
        "unportable": choice.reasons(True),
        "refused_by": _REFUSING.get(choice.harm, []),
        "portable_only": portable is not False and most(sites, schemes, False) > choice.size,
    }


def _keys(empty: Any, shards: Shards) -> Keys:
    return Keys(empty, {name: entry.shape for name, entry in shards.items()})


def _untied(shards: Shards, keys: Keys) -> tuple[Shards, Keys]:
    """As if the checkpoint held each tied tensor under all its names."""
    if (twin := untied(keys.model)) is keys.model:
        return shards, keys
    parameters = dict(keys.model.named_parameters(remove_duplicate=False))
    stored = {id(each): keys.whole[name] for name, each in parameters.items() if name in keys.whole}
    absent = [name for name, each in parameters.items() if name not in keys.whole and id(each) in stored]
    shards = _WithCopies(shards, {name: stored[id(parameters[name])] for name in absent})
    return shards, _keys(twin, shards)


class _WithCopies(Shards):
    def __init__(self, shards: Shards, copies: dict[str, str]) -> None:
        self.folder, self.first, self.files = shards.folder, shards.first, shards.files
        self._entries = dict(shards) | {name: shards[key] for name, key in copies.items()}
        self._shards, self.copies = shards, copies

    def read(self, name: str, item: int | slice | None = None) -> torch.Tensor:
        return self._shards.read(self.copies.get(name, name), item)


def _with_adapter(
    source: Source, shards: Shards, keys: Keys, dtype: torch.dtype, settings: dict[str, Any]
) -> tuple[Shards, Keys]:
    """Only peft knows what each kind of adapter does, so the whole model is in memory. `settings` follow its ties."""
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    assert source.adapter is not None
    state = {key: read_plain(shards, key) for key in shards if key not in keys.foreign}
    model = from_state(keys.model, state, dtype, source)
    merge_adapter(model, source.adapter)
    state = as_saved(keys.model, remove_tied_weights_from_state_dict(model.state_dict(), model))
    held = Held(source.adapter / ADAPTER_WEIGHTS, state | {key: shards.read(key) for key in keys.foreign})
    if getattr(model.config, "tie_word_embeddings", None) != getattr(keys.model.config, "tie_word_embeddings", None):
        for each in (settings, settings.get("text_config") or {}):
            each["tie_word_embeddings"] = False
    (keys := _keys(build(type(model), model.config), held)).check()
    return held, keys


class _Job:
    def __init__(
        self,
        shards: Shards,
        keys: Keys,
        sites: list[Site],
        choice: Choice,
        dtype: torch.dtype,
        device: torch.device,
        progress: Progress,
    ) -> None:
        self.shards, self.keys, self.choice, self.dtype = shards, keys, choice, dtype
        self.device, self.progress = device, progress
        self.total, self.done = sum(entry.nbytes for entry in shards.values()), 0
        self.calibrated: Mapping[str, Rounded] = {}
        self.layers: list[dict[str, Any]] = []
        linear = {site.name: site for site in sites if not site.experts and not site.unreachable}
        widths = {name: site.parts[0].shape[1] for name, site in linear.items() if not site.head}
        groups = input_groups(keys.model, widths) + [[name] for name in linear.keys() - widths.keys()]
        self._groups = {name: [linear[each] for each in group] for group in groups for name in group}
        self._largest: dict[tuple[str, int, int], torch.Tensor] = {}
        self._last: tuple[tuple[str, int | None], torch.Tensor] | None = None

    def bundles(self) -> Bundles:
        replaced = {key for site in self.choice.sites for key in self._sources(site)}
        for parameter in self.keys.stacked if self.choice.packs_experts else ():
            if replaced.isdisjoint(pieces := self.keys.sources(parameter)):
                replaced.update(pieces)
                yield {parameter: stacked(self.keys.stacked[parameter], self._copied)}
        for key in self.shards:
            if key not in replaced:
                yield {key: self._copied(key)}
        for site in self.choice.sites:
            yield from self._quantized(site)

    def _sources(self, site: Site) -> list[str]:
        return [key for each in dict.fromkeys(part.parameter for part in site.parts) for key in self.keys.sources(each)]

    def _advance(self, count: int) -> None:
        self.done += count
        if self.done % _TRIM_BYTES < count:
            trim_heap()
        self.progress(self.done, self.total)

    def _copied(self, key: str) -> torch.Tensor:
        tensor = read_plain(self.shards, key)
        self._advance(tensor.nbytes)
        return tensor

    def _quantized(self, site: Site) -> Bundles:
        sums, size = [0.0, 0.0], 0
        for bundle in self.choice.bundles(
            site, partial(self._matrix, site, self.calibrated.get(site.name), sums), self.dtype
        ):
            size += sum(tensor.nbytes for tensor in bundle.values())
            yield bundle
        self._last = None
        copies = getattr(self.shards, "copies", ())
        before = sum(self.shards[key].nbytes for key in self._sources(site) if key not in copies)
        error = math.sqrt(sums[0] / sums[1]) if sums[1] else 0.0
        self.layers.append({"name": site.name, "source_bytes": before, "bytes": size, "relative_error": error})

    def _matrix(self, site: Site, layer: Rounded | None, sums: list[float], expert: int, number: int) -> Matrix:
        found = self._without_data(site, expert, number) if layer is None else matrix_of(layer, site, expert, number)
        weight = self._read(site, expert, number)
        _add_error(sums, found.weight.to(self.device), weight, self.choice.meant[site.name].weight)
        self._advance(weight.numel() * self.shards[self.keys.sources(site.parts[number].parameter)[0]].dtype.itemsize)
        return found

    def _without_data(self, site: Site, expert: int, number: int) -> Matrix:
        format = self.choice.meant[site.name].weight
        to = for_group(format, self._of_group(site, expert, number)) if shares_a_scale(format) else format
        weight = self._read(site, expert, number)
        if format.scale == "f32" and isinstance(self.choice.encoder, CompressedTensors):
            first = quantize_weight(weight, to)
            to = Calibrated(format, scale=rounded_up(first.scale, self.dtype), zero_point=first.zero_point)
        return Matrix(quantize_weight(weight, to))

    def _read(self, site: Site, expert: int, number: int) -> torch.Tensor:
        """As [N, K] on the device, in the dtype that transformers would load it in."""
        part = site.parts[number]
        if part.parameter in self.keys.stacked:
            key, item, rows = self.keys.stacked[part.parameter][1 if part.rows.start else 0][expert], None, slice(None)
        else:
            key, item, rows = self.keys.whole[part.parameter], expert if site.experts else None, part.rows
        if self._last is None or self._last[0] != (key, item):
            self._last = None
            plan = self.keys.model._get_dtype_plan(self.dtype)
            dtype = next((each for pattern, each in plan.items() if re.search(pattern, part.parameter)), self.dtype)
            self._last = (key, item), self.shards.read(key, item).to(self.device, dtype)
            check_quantizable(called(self.shards, key), self._last[1])
        is_turned = site.transposed != self.keys.is_turned(part.parameter)
        return (self._last[1].mT if is_turned else self._last[1])[rows].contiguous()

    def _of_group(self, site: Site, expert: int, number: int) -> torch.Tensor:
        """The largest magnitude of the matrices that share a scale with this one."""
        if site.experts:
            last = len(site.parts) - 1
            group = [(site, each) for each in ([last] if number == last else range(last))]
        else:
            group = [(other, 0) for other in self._groups[site.name]]
        for other, each in group:
            if (other.name, expert, each) not in self._largest:
                self._largest[other.name, expert, each] = largest_magnitude([self._read(other, expert, each)])
        return largest_magnitude(self._largest[other.name, expert, each] for other, each in group)


def _add_error(sums: list[float], q: QTensor, weight: torch.Tensor, format: Format) -> None:
    """Adds the squares of the error and of the weight."""
    unit = max(axis_blocks(format, 2)[0], 1)
    step = max(_CHUNK // (unit * weight.shape[1]), 1) * unit
    for start in range(0, len(weight), step):
        exact = weight[start : start + step].float()
        error = dequantize(q[start : start + step]).sub_(exact)
        for place, each in enumerate((error, exact)):
            norm = float(each.norm(dim=1).double().norm())  # only rows are summed in float32, which is quicker
            sums[place] += (norm if norm < math.inf else float(each.double().norm())) ** 2


def _check_unquantized(keys: Keys, shards: Shards, sites: Sequence[Site]) -> None:
    for key in (key for site in sites for part in site.parts for key in keys.sources(part.parameter)):
        if shards[key].dtype not in FLOATS:
            raise ValueError(
                f"{called(shards, key)} has dtype {shards[key].dtype}; "
                "the source must be unquantized, in float32, float16 or bfloat16"
            )
