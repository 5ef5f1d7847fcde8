"""The Hugging Face hub and its cache. A model's folder there is named after its commit."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from fewbits._checkpoints.folder.shards import CONFIG, Shards, check_not_gguf, one_line

_BLOCK = 1 << 16  # the least that is asked of the hub at once


@dataclass(frozen=True)
class Hub:
    """How it is reached. The fields are transformers' arguments."""

    cache_dir: str | os.PathLike[str] | None = None
    token: str | bool | None = field(default=None, repr=False)
    local_files_only: bool = False
    force_download: bool = False
    subfolder: str = ""

    def __reduce__(self) -> Any:
        """A model keeps this, and its pickle must not hold the token."""
        return Hub, (self.cache_dir, None, self.local_files_only, False, self.subfolder)

    def __deepcopy__(self, memo: Any) -> "Hub":
        return self

    def fetch(self, name: str, revision: str | None, patterns: Sequence[str], without: Sequence[str] = ()) -> Path:
        """The folder with the files that match. If the hub cannot be reached, it is whatever the cache holds."""
        try:
            import huggingface_hub
        except ImportError as error:
            raise ValueError(f"there is no folder {name}, and the hub needs: pip install 'fewbits[models]'") from error
        wanted, unwanted = ([self._within(each) for each in names] for names in (patterns, without))
        options = {key: value for key, value in vars(self).items() if value and key != "subfolder"}
        options |= ({"ignore_patterns": unwanted} if without else {}) | (
            {"token": False} if self.token is False else {}
        )
        try:
            snapshot = huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=wanted, **options)
            return Path(snapshot, self.subfolder)
        except Exception as error:  # the hub's errors and those of the libraries under it have no common base
            # A cache that transformers filled lacks the files that it did not need, so the hub's client rejects it.
            unreachable = isinstance(error, huggingface_hub.errors.LocalEntryNotFoundError)
            if unreachable and (folder := self.cached(name, revision)) is not None:
                return folder
            reason = one_line(error)
            raise ValueError(f"there is no folder {name}, and it cannot be fetched from the hub: {reason}") from error

    def complete(self, name: str, folder: Path, patterns: Sequence[str], without: Sequence[str] = ()) -> None:
        """Adds files of the folder's own commit, even if the branch has moved."""
        self.fetch(name, self._commit(folder), patterns, without)

    def cached(self, name: str, revision: str | None) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        files, cache = (
            map(self._within, (CONFIG, "adapter_config.json")),
            Path(self.cache_dir) if self.cache_dir else None,
        )
        try:
            found = [try_to_load_from_cache(name, file, cache, revision) for file in files]
        except ValueError:  # it is no hub id
            return None
        return next((Path(each).parent for each in found if isinstance(each, str)), None)

    def files(self, name: str, folder: Path) -> list[str]:
        """Those that the hub has for a folder of its cache. None if it cannot be reached."""
        from huggingface_hub import list_repo_files

        try:
            found = (
                [] if self.local_files_only else list_repo_files(name, revision=self._commit(folder), token=self.token)
            )
        except Exception:
            return []
        return [each.removeprefix(self._within("")) for each in found if each.startswith(self._within(""))]

    @contextmanager
    def opened(self, name: str, folder: Path, file: str) -> Iterator[Any]:
        """A file of which only what is read is downloaded."""
        from huggingface_hub import HfFileSystem

        try:
            place = f"{name}@{self._commit(folder)}/{self._within(file)}"
            with HfFileSystem(token=self.token).open(place, "rb", block_size=_BLOCK) as stream:
                yield stream
        except ValueError:
            raise
        except Exception as error:
            raise ValueError(f"{file} of {name} cannot be read from the hub: {one_line(error)}") from error

    def _within(self, file: str) -> str:
        return "".join(f"{part}/" for part in Path(self.subfolder).parts) + file

    def _commit(self, folder: Path) -> str:
        return folder.parts[-1 - len(Path(self.subfolder).parts)]


USUAL = Hub()


class RemoteShards(Shards):
    """Those of a folder in the cache. What it lacks is read from the hub."""

    def __init__(self, hub: Hub, name: str, folder: Path, named: Any, extra: Sequence[str]) -> None:
        self._hub, self._name = hub, name
        try:
            super().__init__(folder, named, extra)
        except ValueError:
            if not self._entries:
                check_not_gguf(name, self._remote)
            raise

    @cached_property
    def _remote(self) -> list[str]:
        return self._hub.files(self._name, self.folder)

    def _exists(self, path: Path) -> bool:
        return super()._exists(path) or path.relative_to(self.folder).as_posix() in self._remote

    def _open(self, path: Path) -> Any:
        if super()._exists(path) or not self._exists(path):
            return super()._open(path)
        return self._hub.opened(self._name, self.folder, path.relative_to(self.folder).as_posix())
