"""Quantizing a checkpoint from one folder into another, a matrix at a time."""

import ctypes
import math
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fewbits._checkpoints.choosing import Choice, for_recipe
from fewbits._checkpoints.configs import empty_model
from fewbits._checkpoints.decoders import called
from fewbits._checkpoints.encoders import CompressedTensors, Matrix, Tensors
from fewbits._checkpoints.loading import read_plain, spare_names
from fewbits._checkpoints.publishing import CONFIG, replacing, workplace, write_json, write_shards
from fewbits._checkpoints.shards import Shards, local_folder, read_json
from fewbits._checkpoints.sites import Keys, Site
from fewbits._checks import FLOATS
from fewbits._formats import Format, axis_blocks
from fewbits._ops.cast.dequantize import dequantize
from fewbits._ops.cast.quantize import quantize
from fewbits._qtensor import QTensor
from fewbits._quant.two_levels import SPAN
from fewbits.nn._joined import check_quantizable, quantize_weight
from fewbits.nn._recipes import NAMED, Recipe, describe, matches
from fewbits.nn._survey import list_reasons, survey

_FETCHED = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.md", "LICENSE*", "NOTICE*")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".onnx_data", ".h5", ".msgpack", ".ot")
_TEMPLATES = "additional_chat_templates"
# Servers join these into one matrix, which has one global scale.
_JOINED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("q_a_proj", "kv_a_proj_with_mqa"))
_CHUNK = 2**19  # elements decoded at once to measure the error
_TRIM_BYTES = 2**23

Progress = Callable[[int, int], None]  # of the bytes done and their total


def quantize_checkpoint(
    source: str,
    destination: Path,
    recipe: str,
    *,
    skip: Sequence[str],
    device: torch.device,
    overwrite: bool,
    portable: bool,
    shard_size: int,
    progress: Progress,
) -> dict[str, Any]:
    """Returns a report. Whatever can be known without reading a weight is checked first."""
    folder, target = local_folder(source, also=_FETCHED), Path(os.path.realpath(destination.expanduser()))
    settings = read_json(folder / CONFIG)
    parts = [settings, *(each for each in settings.values() if isinstance(each, dict))]
    if (
        any(each.get("quantization_config") or each.get("compression_config") for each in parts)
        or (folder / "hf_quant_config.json").exists()
    ):
        raise ValueError(f"{folder / CONFIG} is that of a quantized model; the source must be in 16 or 32 bits")
    shards, companions = Shards(folder), _companions(folder)
    _check_destination(folder, [folder / CONFIG, *shards.files, *companions], target, overwrite)
    keys = Keys(empty_model(folder), {name: entry.shape for name, entry in shards.items()})
    modules = [name for name, _ in keys.model.named_modules(remove_duplicate=False)]
    for pattern in skip:
        if not any(matches(name, pattern) for name in modules):
            raise ValueError(f"the pattern {pattern!r} matches no module; their names are like {modules[-4]!r}")
    found = survey(keys.model, Recipe(*NAMED[recipe], skip=[*Recipe.skip, *skip]))
    sites = keys.sites(found)
    _check_unquantized(keys, shards, sites)
    keys.check()
    if not sites:
        raise ValueError(f"{source} has nothing to quantize: {list_reasons(found.left) or 'every layer is skipped'}")
    choice = for_recipe(sites, recipe, portable)
    job = _Job(shards, keys, [site for site in sites if site.name in choice.schemes], choice, device, progress)

    with replacing(target, overwrite) as new:
        size = write_shards(new, job.tensors(), shard_size)
        for path in companions:
            (new / path.relative_to(folder)).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, new / path.relative_to(folder))
        targets = {site.target: choice.schemes[site.name] for site in job.sites}
        described = choice.encoder.config(targets, keys.plain(set(choice.schemes)))
        write_json(new / CONFIG, settings | {"quantization_config": described})
    scheme = next(iter(choice.schemes.values()))
    left = [site for site in sites if site.name not in choice.schemes]
    return {
        "convention": choice.encoder.name,
        "formats": describe(scheme.weight, scheme.activation),
        "source_bytes": job.total,
        "destination_bytes": size,
        "layers": job.layers,
        "unquantized": found.left | choice.reasons(False),
        "dropped": dict.fromkeys(job.dropped, f"a {type(keys.model).__name__} has no such tensor"),
        "unportable": choice.reasons(True),
        "portable_only": portable and bool(left) and _has_more_unportable(sites, recipe, choice),
    }


def _has_more_unportable(sites: Sequence[Site], recipe: str, choice: Choice) -> bool:
    try:
        return for_recipe(sites, recipe, False).size > choice.size
    except ValueError:
        return False


class _Job:
    def __init__(
        self, shards: Shards, keys: Keys, sites: list[Site], choice: Choice, device: torch.device, progress: Progress
    ) -> None:
        self.shards, self.keys, self.sites, self.choice = shards, keys, sites, choice
        self.device, self.progress = device, progress
        self.total, self.done = sum(entry.nbytes for entry in shards.values()), 0
        self.layers: list[dict[str, Any]] = []
        self.dtype: torch.dtype = keys.model.config.dtype or shards[self._sources(sites[0])[0]].dtype
        spare = spare_names(keys.model)  # which `load` passes over, as it does no other
        self.dropped = [key for key in keys.foreign if not spare.search(key)]
        self._named = {site.name: site for site in sites}
        self._extremes: dict[tuple[str, int, int], float] = {}
        self._last: tuple[tuple[str, int | None], torch.Tensor] | None = None

    def tensors(self) -> Tensors:
        replaced = {*self.dropped, *(key for site in self.sites for key in self._sources(site))}
        self._advance(sum(self.shards[key].nbytes for key in self.dropped))
        if not self.choice.encoder.takes_plain_pieces(list(self.choice.schemes.values())):
            for parameter in self.keys.stacked:
                if replaced.isdisjoint(pieces := self.keys.sources(parameter)):
                    replaced.update(pieces)
                    yield parameter, self._stacked(parameter)
        for key in self.shards:
            if key not in replaced:
                yield key, self._copied(key)
        for site in self.sites:
            yield from self._quantized(site)

    def _sources(self, site: Site) -> list[str]:
        return [key for each in dict.fromkeys(part.parameter for part in site.parts) for key in self.keys.sources(each)]

    def _advance(self, count: int) -> None:
        self.done += count
        if self.done % _TRIM_BYTES < count:
            _trim_heap()
        self.progress(self.done, self.total)

    def _copied(self, key: str) -> torch.Tensor:
        tensor = read_plain(self.shards, key)
        self._advance(tensor.nbytes)
        return tensor

    def _stacked(self, parameter: str) -> torch.Tensor:
        lists = self.keys.stacked[parameter]
        first = self.shards[lists[0][0]]
        whole = torch.empty(len(lists[0]), len(lists), *first.shape, dtype=first.dtype)
        for half, keys in enumerate(lists):
            for expert, key in enumerate(keys):
                whole[expert, half] = self._copied(key)
        return whole.flatten(1, 2)

    def _quantized(self, site: Site) -> Tensors:
        scheme, sums, size = self.choice.schemes[site.name], [0.0, 0.0], 0
        for key, tensor in self.choice.encoder.tensors(site, scheme, partial(self._matrix, site, sums), self.dtype):
            size += tensor.nbytes
            yield key, tensor
            del tensor
        self._last = None
        before = sum(self.shards[key].nbytes for key in self._sources(site))
        error = math.sqrt(sums[0] / sums[1]) if sums[1] else 0.0
        self.layers.append({"name": site.name, "source_bytes": before, "bytes": size, "relative_error": error})

    def _matrix(self, site: Site, sums: list[float], expert: int, number: int) -> Matrix:
        format = self.choice.schemes[site.name].weight
        given = {"global_scale": self._global_scale(site, expert, number)} if format.divide_global else {}
        weight = self._read(site, expert, number)
        if not given and format.scale == "f32" and isinstance(self.choice.encoder, CompressedTensors):
            given = {"scale": _rounded_up(quantize_weight(weight, format).scale, self.dtype)}
        q = quantize(weight, format, **given)  # type: ignore[arg-type]
        _add_error(sums, q, weight, format)
        self._advance(weight.nbytes)
        return Matrix(q)

    def _read(self, site: Site, expert: int, number: int) -> torch.Tensor:
        """As [N, K] on the device."""
        part = site.parts[number]
        if part.parameter in self.keys.stacked:
            key, item, rows = self.keys.stacked[part.parameter][1 if part.rows.start else 0][expert], None, slice(None)
        else:
            key, item, rows = self.keys.whole[part.parameter], expert if site.experts else None, part.rows
        if self._last is None or self._last[0] != (key, item):
            self._last = None
            self._last = (key, item), self.shards.read(key, item).to(self.device)
            check_quantizable(called(self.shards, key), self._last[1])
        return (self._last[1].mT if site.transposed else self._last[1])[rows].contiguous()

    def _global_scale(self, site: Site, expert: int, number: int) -> torch.Tensor:
        """That of compressed-tensors, over all the matrices that are joined with this one."""
        if site.experts:
            last = len(site.parts) - 1
            joined = [(site, each) for each in ([last] if number == last else range(last))]
        else:
            parent, _, own = site.name.rpartition(".")
            names = [f"{parent}.{each}" for group in _JOINED if own in group for each in group]
            joined = [(self._named[name], 0) for name in names if name in self._named] or [(site, 0)]
        for other, each in joined:
            if (other.name, expert, each) not in self._extremes:
                low, high = self._read(other, expert, each).aminmax()
                self._extremes[other.name, expert, each] = max(-float(low), float(high))
        amax = max(self._extremes[other.name, expert, each] for other, each in joined)
        factor = 1 / torch.tensor(amax, dtype=torch.float32) * SPAN
        return factor.where(factor.isfinite(), 1.0).to(self.device)


def _trim_heap() -> None:
    """glibc keeps the holes that freed matrices leave between held ones, which can be several times the shard."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _rounded_up(scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """compressed-tensors rounds scales to the model's dtype as it loads them. These lose nothing, and clip nothing."""
    near = scale.to(dtype)
    return near.where(near.float() >= scale, near.nextafter(torch.full_like(near, math.inf))).float()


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


def _companions(folder: Path) -> list[Path]:
    """The tokenizer, templates, licence and so on: every file but the config and weights of any kind."""
    paths: Iterator[Path] = (path for each in (folder, folder / _TEMPLATES) if each.is_dir() for path in each.iterdir())
    return [
        path
        for path in sorted(paths)
        if path.is_file()
        and not path.name.startswith(".")
        and path.name != CONFIG
        and not path.name.removesuffix(".index.json").endswith(_WEIGHTS)
    ]


def _check_destination(folder: Path, files: Sequence[Path], target: Path, overwrite: bool) -> None:
    if _is_within(target, folder):
        raise ValueError(f"{target} is the source or lies inside it; it must be elsewhere, so that the source is kept")
    for path in (folder, *files):
        if any(
            _is_within(spelling, doomed)
            for spelling in (path.resolve(), path.absolute())
            for doomed in (target, workplace(target))
        ):
            raise ValueError(f"{target} holds the source, {path}; it must be elsewhere, so that the source is kept")
    if not target.exists():
        return
    if not target.is_dir():
        raise ValueError(f"{target} is a file; it must be a folder")
    if not overwrite:
        raise ValueError(f"{target} exists; to replace it, pass --overwrite")
    if _is_within(Path.cwd(), target) or os.path.ismount(target):
        raise ValueError(f"{target} is a mount point or holds the working folder; name a new folder inside it")
    if any(target.iterdir()) and not _holds_a_model(target):
        raise ValueError(f"{target} has no {CONFIG} with a model_type, so it is no model; it is not overwritten")


def _holds_a_model(folder: Path) -> bool:
    """Many other programs have a config.json too."""
    try:
        return "model_type" in read_json(folder / CONFIG)
    except ValueError:
        return False


def _is_within(path: Path, folder: Path) -> bool:
    """By identity, since names may differ in case or through links and mounts."""
    path = Path(os.path.normpath(path))
    return folder.exists() and any(each.exists() and each.samefile(folder) for each in (path, *path.parents))
