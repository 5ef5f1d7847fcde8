"""Which files make up the model that transformers would read from a folder or a hub id."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fewbits._checkpoints.folder.hub import USUAL, Hub, RemoteShards
from fewbits._checkpoints.folder.shards import (
    CONFIG,
    INDEX,
    SINGLE,
    Shards,
    check_inside,
    check_not_gguf,
    read_index,
    read_json,
)

GENERATION, MODELOPT_CONFIG = "generation_config.json", "hf_quant_config.json"
# Where some tools keep their quantization config, by its method.
QUANTIZATION_FILES = {"modelopt": MODELOPT_CONFIG, "gptq": "quantize_config.json", "awq": "quant_config.json"}
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


class Source(NamedTuple):
    """A model's folder, its config, and the folder of an adapter that goes on top of it."""

    folder: Path
    config: Path
    settings: dict[str, Any]
    adapter: Path | None = None
    hub_id: str | None = None
    adapter_id: str | None = None
    hub: Hub = USUAL

    @classmethod
    def of(cls, folder: Path) -> "Source":
        """The folder's own model, without any adapter."""
        path = _config_path(folder)
        return cls(folder, path, read_json(path))

    @property
    def model_types(self) -> set[str]:
        """A model may be built from the text part of its config."""
        parts = (self.settings, *self.settings.values())
        return {str(each["model_type"]) for each in parts if isinstance(each, dict) and each.get("model_type")}

    def shards(self) -> Shards:
        return Shards(self.folder, self.settings.get("transformers_weights"), self.extra_files)

    def headers(self) -> Shards:
        """As `shards`, for a model whose weights may still be on the hub. No file of them is downloaded."""
        if self.hub_id is None:
            return self.shards()
        # With a file that is sure to be there, since the hub's client complains if nothing matches.
        self.fetch([self.config.name, *(name for name in self._entries() if name.endswith(".json"))])
        named = self.settings.get("transformers_weights")
        return RemoteShards(self.hub, self.hub_id, self.folder, named, self.extra_files)

    def fetch_weights(self) -> None:
        """Those that the config names, and any adapter's."""
        if self.adapter is not None and self.adapter_id is not None:
            self.hub.complete(self.adapter_id, self.adapter, [ADAPTER_WEIGHTS])
        self.fetch([*self._entries(), *self.extra_files])
        first = next((self.folder / each for each in self._entries() if (self.folder / each).exists()), None)
        if first is not None and first.suffix == ".json" and self.hub_id is not None:
            self.fetch(sorted(set(read_index(first).values())))

    def _entries(self) -> list[str]:
        named = self.settings.get("transformers_weights")
        return [SINGLE, INDEX] if named is None else [check_inside(self.config, named, index=True)]

    def fetch(self, files: Sequence[str]) -> None:
        if self.hub_id is not None and files:
            self.hub.complete(self.hub_id, self.folder, list(map(glob.escape, files)))

    @property
    def extra_files(self) -> Sequence[str]:
        """Some classes also look for weights in files of their own."""
        from transformers import CONFIG_MAPPING

        kind = self.settings.get("model_type")
        known = isinstance(kind, str) and kind in CONFIG_MAPPING
        return getattr(CONFIG_MAPPING[kind], "extra_files", ()) if known else ()


def locate(name: str | os.PathLike[str], revision: str | None = None, weights: bool = True, hub: Hub = USUAL) -> Source:
    """From the hub only the configs are fetched and, with `weights`, the tensors that they name."""
    folder, hub_id = _folder(name, revision, hub)
    adapter, adapter_id = (folder, hub_id) if (folder / ADAPTER_CONFIG).exists() else (None, None)
    # transformers takes a hub model with an adapter for the adapter alone, whatever else it holds.
    if adapter is not None and (hub_id is not None or not (folder / CONFIG).exists()):
        base = read_json(adapter / ADAPTER_CONFIG).get("base_model_name_or_path")
        if not base or not isinstance(base, str):
            raise ValueError(f"{adapter / ADAPTER_CONFIG} has no base_model_name_or_path, and no model lies beside it")
        try:
            folder, hub_id = (folder, hub_id) if base == hub_id else _folder(base, None, hub)
        except ValueError as error:
            raise ValueError(f"{adapter / ADAPTER_CONFIG} names a base model, but {error}") from None
    source = Source.of(folder)._replace(adapter=adapter, hub_id=hub_id, adapter_id=adapter_id, hub=hub)
    if weights:
        source.fetch_weights()
    return source


def _folder(source: str | os.PathLike[str], revision: str | None, hub: Hub) -> tuple[Path, str | None]:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source is a {type(source).__name__}; it must be a folder or a hub id")
    name = os.fspath(source)
    if os.path.isdir(folder := os.path.expanduser(name)):
        if revision is not None:
            raise ValueError(f"revision is {revision!r}; it must be None, since {name} is a folder")
        if not any(Path(folder, hub.subfolder, each).exists() for each in (CONFIG, ADAPTER_CONFIG)):
            check_not_gguf(f"the folder {name}", os.listdir(folder))
        return Path(folder, hub.subfolder), None
    if os.path.exists(folder):
        check_not_gguf(f"the file {name}", [os.path.basename(name)])
        raise ValueError(f"{name} is a file; it must be a folder or a hub id")
    if not isinstance(source, str) or os.path.isabs(name) or name[:1] in ("", ".", "~") or name.count("/") > 1:
        raise ValueError(f"there is no folder {name}")
    found = hub.fetch(
        name, revision, [CONFIG, "config.*.json", GENERATION, *QUANTIZATION_FILES.values(), ADAPTER_CONFIG]
    )
    if not any((found / each).exists() for each in (CONFIG, ADAPTER_CONFIG)):
        check_not_gguf(name, hub.files(name, found))
    return found, name


def _config_path(folder: Path) -> Path:
    """A config may list others, each for the versions of transformers from its own on."""
    if (others := read_json(folder / CONFIG).get("configuration_files")) is None:
        return folder / CONFIG
    from transformers.configuration_utils import get_configuration_file

    try:
        return folder / get_configuration_file(others)
    except (AttributeError, TypeError, ValueError):
        raise ValueError(
            f"{folder / CONFIG} has the configuration_files {others!r}; they must be names like config.5.0.0.json"
        ) from None
