"""What a model's checkpoint holds and the model does not, which saving the model must not lose."""

import os
import re
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch

from fewbits._checkpoints.conventions.choosing import Choice
from fewbits._checkpoints.conventions.decoders import group_tensors, is_quantized, stored_alone
from fewbits._checkpoints.conventions.parsing import quantization_settings, read_convention
from fewbits._checkpoints.conventions.restating import Matrix
from fewbits._checkpoints.folder.companions import Companions, fetch_companions, find_companions
from fewbits._checkpoints.folder.hub import USUAL
from fewbits._checkpoints.folder.shards import CONFIG, Held, Shards
from fewbits._checkpoints.folder.sources import Source, locate
from fewbits._checkpoints.model.sites import Keys, Part, Site
from fewbits._checks import FLOATS
from fewbits.nn._interop.pretrained import FOLDERS, ORIGIN
from fewbits.nn._layer import is_sharded

_UNRELATED = 0.5  # a distance halfway from the same weights to independent ones
_UNREAD = (True, _UNRELATED)  # the rank of a folder whose weights cannot be compared
_SAMPLED = 8  # matrices that are compared with the hub's
_FURTHER = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


class Origin(NamedTuple):
    source: Source
    spare: dict[str, torch.Tensor]  # mapped from their files, so they take no memory and outlive them
    quantization: tuple[Path, Any] | None  # the config that explains those

    @classmethod
    def of(cls, source: Source, shards: Shards, spare: Collection[str]) -> "Origin":
        tensors: dict[str, torch.Tensor] = {}
        paths = {shards[key].path for key in spare}
        source.fetch([path.relative_to(source.folder).as_posix() for path in paths if not path.exists()])
        for path in paths:
            with safetensors.safe_open(path, "pt") as file:
                tensors |= {key: file.get_tensor(key) for key in spare if shards[key].path == path}
        source = source._replace(folder=source.folder.absolute())
        return cls(source, {key: tensors[key] for key in spare}, quantization_settings(source))

    def attach(self, model: Any) -> None:
        vars(model)[ORIGIN] = self

    def guards(self) -> list[Path]:
        """What says who may read the model."""
        return [path for path in (self.source.folder, self.source.folder / CONFIG) if path.exists()]

    def weights(self) -> tuple[list[Path], Collection[str]]:
        try:
            shards = self.source.shards()
        except ValueError:  # they are gone, or are pickles
            return [], ()
        return [shards.first, *shards.files], shards

    def companions(self, destination: Path) -> Companions:
        """Those that the destination lacks."""
        folder = self.source.folder
        if not folder.is_dir() or (destination.exists() and destination.samefile(folder)):
            return Companions({}, {})
        if self.source.hub_id is not None:
            fetch_companions(self.source.hub_id, folder, self.source.hub)
        return find_companions(folder, *self.weights(), destination).lacking_in(destination)

    def spare_tensors(self, choice: Choice | None, dtype: torch.dtype) -> tuple[list[dict[str, torch.Tensor]], Shards]:
        """Those that the choice can hold quantized, in its convention; and the rest, unquantized."""
        held = Held(self.source.folder, self.spare)
        if self.quantization is None or not self.spare:
            return [], held
        activations = choice is not None and choice.meant[choice.sites[0].name].activation is not None
        convention = read_convention(*self.quantization, activations=activations)
        bundles: list[dict[str, torch.Tensor]] = []
        plain: dict[str, torch.Tensor] = {}
        for name, keys in group_tensors(held, convention.suffixes, lambda _: False, True).items():
            codes = next((keys[suffix] for suffix in convention.suffixes["data"] if suffix in keys), None)
            if codes is None or len(keys) == 1 or not is_quantized(held, {"": codes}):
                plain |= {key: self.spare[key] for key in keys.values()}
                continue
            stored, stem = stored_alone(held, convention, name, keys), name.removesuffix(".weight")
            part = Part(name, (stored.shape[-2], stored.shape[-1]), slice(None), (stem,))
            site = Site(choice.sites[0].name if choice else stem, (part,), False)
            alike = choice and len(stored.shape) == 2 and set(choice.meant.values()) == {stored.meant}
            if (
                choice
                and alike
                and stored.order() is None
                and not choice.encoder.obstacles([site], choice.meant, choice.written)
            ):
                matrix = Matrix(stored.weight(), *stored.given().values())
                bundles += choice.bundles(site, lambda *_, matrix=matrix: matrix, dtype)  # type: ignore[misc]
            else:
                plain[name] = stored.values(dtype)
        return bundles, Held(self.source.folder, plain)


def origin_of(model: Any, keys: Keys, destination: Path | None = None) -> Origin | None:
    """That which `load` left, or else the folder that transformers read.

    transformers records neither the subfolder nor the revision, so it is the one whose weights are nearest the model's.
    Nor does it record a `cache_dir`, so what the usual cache lacks is taken from the hub.
    """
    if (origin := vars(model).get(ORIGIN)) is not None:
        return origin
    found = [each for folder in _candidates(model) if (each := _ranked(model, keys, folder))]
    if all(rank == _UNREAD for rank, _ in found) and (origin := _on_the_hub(model, keys)) is not None:
        origin.attach(model)
        return origin
    best = min((rank for rank, _ in found), default=None)
    tied = [origin for rank, origin in found if rank == best]
    tied = [each for each in tied if each.source.folder.resolve() == destination] or tied
    for other in tied[1:]:
        if tied[0].spare and other.spare and not _are_equal(tied[0].spare, other.spare):
            raise ValueError(
                f"{tied[0].source.config} and {other.source.config} both describe this model, but differ in the "
                "tensors that it does not use; set model.name_or_path to the one of these files that it was read with"
            )
    if not tied:
        return None
    # Once a save has replaced its weights, another folder's may be nearer.
    vars(model)[FOLDERS] = {str(model.name_or_path): str(tied[0].source.config.absolute())}
    return tied[0]


def replaced_origin(model: Any, keys: Keys, destination: Path) -> Origin | None:
    """The destination, if it holds this model. It may have the only copy of the spare tensors."""
    found = _ranked(model, keys, destination)
    return found[1] if found else None


def _on_the_hub(model: Any, keys: Keys) -> Origin | None:
    """Only a few rows are read to compare the weights, and only the files with spare tensors are downloaded."""
    name = str(model.name_or_path or "")
    if not name or name in vars(model).get(FOLDERS, {}) or os.path.lexists(name) or os.path.isabs(name):
        return None
    try:
        source = locate(name, weights=False)._replace(adapter=None, adapter_id=None)
        found = _compared(model, keys, source, source.headers(), _SAMPLED)
    except ValueError as error:
        found, reason = None, str(error)
    else:
        reason = "the hub's main branch has other weights"
    if found is None and _further_layers(model):
        warnings.warn(
            f"the layers of {name} that predict further tokens are not saved, since its files were not found: "
            f"{reason}. Set model.name_or_path to the path of its config.json, and save again",
            stacklevel=6,
        )
    return found[1] if found else None


def _candidates(model: Any) -> list[Path]:
    """With the likeliest first."""
    from huggingface_hub import constants

    if not (name := str(model.name_or_path or "")):
        return []
    path = Path(vars(model).get(FOLDERS, {}).get(name, name))
    if os.path.isfile(path):
        return [path.parent]
    roots = [path]
    if not os.path.isdir(path):
        snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
        commit = getattr(model.config, "_commit_hash", None)  # which only older versions of transformers keep
        roots = [*filter(None, [USUAL.cached(name, commit)]), *sorted(snapshots.glob(commit or "*"))]
    inner = [each.parent for root in roots for depth in (1, 2) for each in sorted(root.glob("*/" * depth + CONFIG))]
    return list(dict.fromkeys([*roots, *(each for each in inner if not each.name.startswith("checkpoint-"))]))


def _ranked(model: Any, keys: Keys, folder: Path) -> tuple[tuple[bool, float], Origin] | None:
    """None if the folder holds another model. A quantized one ranks last, since few of its weights are compared."""
    try:
        source = Source.of(folder)
    except ValueError:
        return None
    try:
        shards = source.shards()
    except ValueError:
        return (_UNREAD, Origin(source, {}, None)) if model.config.model_type in source.model_types else None
    return _compared(model, keys, source, shards)


def _compared(
    model: Any, keys: Keys, source: Source, shards: Shards, rows: int | None = None
) -> tuple[tuple[bool, float], Origin] | None:
    if model.config.model_type not in source.model_types:
        return None
    stored = Keys(keys.model, dict.fromkeys(shards, ()))
    if (distance := _distance(model, shards, stored, rows)) > _UNRELATED:
        return None
    # Had layers been taken off the model, the next ones would pass for those that predict further tokens.
    depth = (source.settings.get("text_config") or source.settings).get("num_hidden_layers")
    spare = spare_names(keys.model, depth if isinstance(depth, int) else None)
    noted = (
        read_convention(*found, activations=False).spare
        if (found := quantization_settings(source)) and "fewbits" in found[1]
        else ()
    )
    names = [key for key in stored.foreign if key in noted or spare.search(key)]
    return (bool(found), distance), Origin.of(source, shards, names)


def _distance(model: Any, shards: Shards, stored: Keys, rows: int | None) -> float:
    """Over a row of each matrix: 0 for the same weights, little after training, and about 1 for unrelated ones."""
    found: list[float] = []
    for name, weight in model.named_parameters():
        if len(found) == rows:
            break
        key = stored.whole.get(name)
        if key is None or weight.is_meta or is_sharded(weight) or shards[key].dtype not in FLOATS:
            continue
        if weight.ndim == 2 and weight.numel() and shards[key].shape[1:] == weight.shape[1:]:
            row = min(len(weight), shards[key].shape[0]) // 2
            ours, theirs = weight.detach()[row].to("cpu", torch.float64), shards.read(key, row).double()
            found.append(float(((ours - theirs).square().sum() / (ours.square() + theirs.square()).sum()).nan_to_num()))
        elif weight.ndim == 2:
            found.append(1.0)
    return sum(found) / max(len(found), 1)


def _are_equal(first: dict[str, torch.Tensor], second: dict[str, torch.Tensor]) -> bool:
    return first.keys() == second.keys() and all(
        torch.equal(*(each[key].flatten().view(torch.uint8) for each in (first, second))) for key in first
    )


def _further_layers(model: Any) -> int:
    counts = [getattr(model.config.get_text_config(), key, None) for key in _FURTHER]
    return min(max((each for each in counts if isinstance(each, int)), default=0), 64)


def spare_names(model: Any, depth: int | None = None) -> re.Pattern[str]:
    """What checkpoints hold and models do not use: old buffers, and the layers that predict further tokens."""
    patterns = [*(model._keys_to_ignore_on_load_unexpected or ()), r"rotary_emb\.inv_freq$", r"\.position_ids$"]
    patterns.append(r"(^|\.)mtp(_\w+)?\.")
    config = model.config.get_text_config()
    for number in range(_further_layers(model)):
        patterns.append(rf"(^|\.)layers\.{(depth or config.num_hidden_layers) + number}\.")
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns))
