"""What a model's checkpoint holds and the model does not, which saving the model must not lose."""

import os
import re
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
from fewbits._checkpoints.folder.shards import CONFIG, Held, Shards
from fewbits._checkpoints.folder.sources import Source, cached
from fewbits._checkpoints.model.sites import Keys, Part, Site
from fewbits._ops.cast.dequantize import dequantize

_ATTRIBUTE = "_fewbits_origin"
_FURTHER = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


class Origin(NamedTuple):
    source: Source
    spare: dict[str, torch.Tensor]  # mapped from their files, so they take no memory and outlive them
    quantization: tuple[Path, Any] | None  # the config that explains those

    @classmethod
    def of(cls, source: Source, shards: Shards, spare: Collection[str]) -> "Origin":
        tensors: dict[str, torch.Tensor] = {}
        for path in {shards[key].path for key in spare}:
            with safetensors.safe_open(path, "pt") as file:
                tensors |= {key: file.get_tensor(key) for key in spare if shards[key].path == path}
        source = source._replace(folder=source.folder.absolute())
        return cls(source, {key: tensors[key] for key in spare}, quantization_settings(source))

    def attach(self, model: Any) -> None:
        vars(model)[_ATTRIBUTE] = self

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
            fetch_companions(self.source.hub_id, folder)
        found = find_companions(folder, *self.weights(), destination)
        lacking = {name: path for name, path in found.files.items() if not os.path.lexists(destination / name)}
        return found._replace(files=lacking)

    def spare_tensors(self, choice: Choice, dtype: torch.dtype) -> tuple[list[dict[str, torch.Tensor]], Shards]:
        """Those that the choice can hold quantized, in its convention; and the rest, unquantized."""
        held = Held(self.source.folder, self.spare)
        if self.quantization is None or not self.spare:
            return [], held
        first = choice.sites[0].name
        convention = read_convention(*self.quantization, activations=choice.meant[first].activation is not None)
        bundles: list[dict[str, torch.Tensor]] = []
        plain: dict[str, torch.Tensor] = {}
        for name, keys in group_tensors(held, lambda _: False, True).items():
            codes = next((keys[suffix] for suffix in ("packed", "blocks", "") if suffix in keys), None)
            if codes is None or len(keys) == 1 or not is_quantized(held, {"": codes}):
                plain |= {key: self.spare[key] for key in keys.values()}
                continue
            stored, stem = stored_alone(held, convention, name, keys), name.removesuffix(".weight")
            site = Site(first, (Part(name, (stored.shape[-2], stored.shape[-1]), slice(None), (stem,)),), False)
            alike = len(stored.shape) == 2 and set(choice.meant.values()) == {stored.meant}
            if alike and not choice.encoder.obstacles([site], choice.meant, choice.written):
                matrix = Matrix(stored.weight(), *stored.given().values())
                bundles += choice.bundles(site, lambda *_, matrix=matrix: matrix, dtype)  # type: ignore[misc]
            else:
                plain[name] = dequantize(stored.weight()).to(dtype)
        return bundles, Held(self.source.folder, plain)


def origin_of(model: Any, keys: Keys) -> Origin | None:
    """That which `load` left, or else the folder that transformers read, if it still holds this kind of model."""
    if (origin := vars(model).get(_ATTRIBUTE)) is not None:
        return origin
    name = str(model.name_or_path or "")
    folder = Path(name) if os.path.isdir(name) else cached(name, None) if name else None
    try:
        source = None if folder is None else Source.of(folder)
    except ValueError:
        return None
    if source is None or model.config.model_type not in _model_types(source.settings):
        return None
    try:
        shards = source.shards()
    except ValueError:
        return Origin(source, {}, None)
    # Had layers been taken off the model, the next ones would pass for those that predict further tokens.
    depth = (source.settings.get("text_config") or source.settings).get("num_hidden_layers")
    spare = spare_names(keys.model, depth if isinstance(depth, int) else None)
    foreign = Keys(keys.model, dict.fromkeys(shards, ())).foreign
    noted = (
        read_convention(*found, activations=False).spare
        if (found := quantization_settings(source)) and "fewbits" in found[1]
        else ()
    )
    return Origin.of(source, shards, [key for key in foreign if key in noted or spare.search(key)])


def spare_names(model: Any, depth: int | None = None) -> re.Pattern[str]:
    """What checkpoints hold and models do not use: old buffers, and the layers that predict further tokens."""
    patterns = [*(model._keys_to_ignore_on_load_unexpected or ()), r"rotary_emb\.inv_freq$", r"\.position_ids$"]
    patterns.append(r"(^|\.)mtp(_\w+)?\.")
    config = model.config.get_text_config()
    counts = [getattr(config, key, None) for key in _FURTHER]
    for number in range(min(max((each for each in counts if isinstance(each, int)), default=0), 64)):
        patterns.append(rf"(^|\.)layers\.{(depth or config.num_hidden_layers) + number}\.")
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns))


def _model_types(settings: dict[str, Any]) -> list[Any]:
    """A model may have been built from the text part of its config."""
    return [each.get("model_type") for each in (settings, *settings.values()) if isinstance(each, dict)]
