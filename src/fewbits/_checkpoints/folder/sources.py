"""Which files make up the model that transformers would read from a folder or a hub id."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fewbits._checkpoints.folder.shards import CONFIG, INDEX, SINGLE, Shards, check_inside, read_index, read_json

GENERATION, MODELOPT_CONFIG = "generation_config.json", "hf_quant_config.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


class Source(NamedTuple):
    """A model's folder, its config, and the folder of an adapter that goes on top of it."""

    folder: Path
    config: Path
    settings: dict[str, Any]
    adapter: Path | None = None
    hub_id: str | None = None
    adapter_id: str | None = None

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

    @property
    def extra_files(self) -> Sequence[str]:
        """Some classes also look for weights in files of their own."""
        from transformers import CONFIG_MAPPING

        kind = self.settings.get("model_type")
        known = isinstance(kind, str) and kind in CONFIG_MAPPING
        return getattr(CONFIG_MAPPING[kind], "extra_files", ()) if known else ()


def locate(name: str | os.PathLike[str], revision: str | None = None, weights: bool = True) -> Source:
    """From the hub only the configs are fetched and, with `weights`, the tensors that they name."""
    folder, hub_id = _folder(name, revision)
    adapter, adapter_id = (folder, hub_id) if (folder / ADAPTER_CONFIG).exists() else (None, None)
    if adapter is not None and hub_id is not None and weights:
        fetch(hub_id, folder.name, [ADAPTER_WEIGHTS])
    # transformers takes a hub model with an adapter for the adapter alone, whatever else it holds.
    if adapter is not None and (hub_id is not None or not (folder / CONFIG).exists()):
        base = read_json(adapter / ADAPTER_CONFIG).get("base_model_name_or_path")
        if not base or not isinstance(base, str):
            raise ValueError(f"{adapter / ADAPTER_CONFIG} has no base_model_name_or_path, and no model lies beside it")
        try:
            folder, hub_id = (folder, hub_id) if base == hub_id else _folder(base, None)
        except ValueError as error:
            raise ValueError(f"{adapter / ADAPTER_CONFIG} names a base model, but {error}") from None
    source = Source.of(folder)._replace(adapter=adapter, hub_id=hub_id, adapter_id=adapter_id)
    if hub_id is not None and weights:
        _fetch_weights(hub_id, source)
    return source


def fetch(name: str, revision: str | None, patterns: Sequence[str], without: Sequence[str] = ()) -> Path:
    """The snapshot with the files that match. If the hub cannot be reached, it is whatever the cache holds."""
    try:
        import huggingface_hub
    except ImportError as error:
        raise ValueError(f"there is no folder {name}, and the hub needs: pip install 'fewbits[models]'") from error
    try:
        options: dict[str, Any] = {"ignore_patterns": list(without)} if without else {}
        return Path(
            huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=list(patterns), **options)
        )
    except Exception as error:  # the hub's errors and those of the libraries under it have no common base
        # A cache that transformers filled lacks the files that it did not need, so the hub's client rejects it.
        unreachable = isinstance(error, huggingface_hub.errors.LocalEntryNotFoundError)
        if unreachable and (folder := cached(name, revision)) is not None:
            return folder
        reason = one_line(error)
        raise ValueError(f"there is no folder {name}, and it cannot be fetched from the hub: {reason}") from error


def one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def cached(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = [try_to_load_from_cache(name, file, revision=revision) for file in (CONFIG, ADAPTER_CONFIG)]
    except ValueError:  # it is no hub id
        return None
    return next((Path(each).parent for each in found if isinstance(each, str)), None)


def _folder(source: str | os.PathLike[str], revision: str | None) -> tuple[Path, str | None]:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source is a {type(source).__name__}; it must be a folder or a hub id")
    name = os.fspath(source)
    if os.path.isdir(folder := os.path.expanduser(name)):
        if revision is not None:
            raise ValueError(f"revision is {revision!r}; it must be None, since {name} is a folder")
        return Path(folder), None
    if os.path.exists(folder):
        raise ValueError(f"{name} is a file; it must be a folder or a hub id")
    if not isinstance(source, str) or os.path.isabs(name) or name[:1] in ("", ".", "~") or name.count("/") > 1:
        raise ValueError(f"there is no folder {name}")
    return fetch(name, revision, [CONFIG, "config.*.json", GENERATION, MODELOPT_CONFIG, ADAPTER_CONFIG]), name


def _fetch_weights(name: str, source: Source) -> None:
    """The folder is named after the commit, so the files are those of this config even if the branch has moved."""

    def literally(files: Sequence[str]) -> None:
        fetch(name, source.folder.name, ["".join(f"[{c}]" if c in "*?[" else c for c in each) for each in files])

    named = source.settings.get("transformers_weights")
    entries = [SINGLE, INDEX] if named is None else [check_inside(source.config, named, index=True)]
    literally([*entries, *source.extra_files])
    first = next((source.folder / each for each in entries if (source.folder / each).exists()), None)
    if first is not None and first.suffix == ".json":
        literally(sorted(set(read_index(first).values())))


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
