"""Which folders the command may make or replace."""

import os
from collections.abc import Sequence
from pathlib import Path

from fewbits._checkpoints.folder.shards import CONFIG, read_json
from fewbits._checkpoints.output.publishing import workplace


def check_destination(folders: Sequence[Path], files: Sequence[Path], target: Path, overwrite: bool) -> None:
    if any(_is_within(target, folder) for folder in folders):
        raise ValueError(f"{target} is the source or lies inside it; it must be elsewhere, so that the source is kept")
    for path in (*folders, *files):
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
