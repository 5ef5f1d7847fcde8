"""Putting a model into a folder so that, whenever that is cut short, the old one or the new one loads whole.

A new folder is renamed into place. Within a folder that exists, the one step that changes the model is replacing
config.json: first with one whose `transformers_weights` names the new weights in a hidden folder, and, once those are
also linked under their usual names, with the final one.
"""

import ctypes
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fewbits._checkpoints.folder.shards import BY_RANK, CONFIG, INDEX, SINGLE, Shards, read_json
from fewbits._checkpoints.folder.sources import ADAPTER_CONFIG, MODELOPT_CONFIG, Source
from fewbits._checkpoints.output.permissions import inherit, restrict
from fewbits._checkpoints.output.writing import write_index, write_json

_WEIGHTS = re.compile(rf"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|{BY_RANK.pattern}")
_STAGED = ".fewbits-weights-"
# vLLM does not know `transformers_weights`, and would pair the new config with old weights. This makes it raise.
_UNFINISHED = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "a save was cut short; save again"}}
_AT_FDCWD, _EXCHANGE = -100, 2


def workplace(destination: Path) -> Path:
    """Where the folder is made. It is beside it, so that both are on one file system."""
    return destination.with_name(f".{destination.name}.fewbits-partial")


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


def weight_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if _WEIGHTS.fullmatch(path.name)]


@contextmanager
def replacing(destination: Path, overwrite: bool, sources: Sequence[Path] = ()) -> Iterator[Path]:
    """Gives an empty folder, which becomes `destination` if the block ends well.

    It is closed to whoever cannot read one of the `sources`.
    """

    def check() -> None:
        if destination.exists() and not overwrite:
            raise ValueError(f"{destination} exists; to replace it, pass --overwrite")

    with _owning(workplace(destination), destination) as new:
        check()
        yield new
        check()
        _prepare(new, destination, sources)
        if not destination.exists():
            new.rename(destination)
        elif not _exchanged(new, destination):
            restrict(destination, sources)
            _swap_within(new, destination, alone=True)
        _sync_one(destination.parent)


@contextmanager
def updating(destination: Path, sources: Sequence[Path] = ()) -> Iterator[Path]:
    """Like `replacing`, but a folder that exists keeps every file that is not the model's."""
    if not destination.exists():
        with replacing(destination, False, sources) as new:
            yield new
        return
    with _owning(destination / ".fewbits-partial", destination) as new:
        _clear_staged(destination)
        yield new
        strays = set(destination.glob("*.safetensors")) - {*weight_files(destination)}
        _index(new, bool(strays))
        _prepare(new, destination, sources)
        _swap_within(new, destination, alone=False)


def _index(new: Path, beside_others: bool) -> None:
    """Without an index, servers read every safetensors file in the folder."""
    if (new / SINGLE).exists() and (beside_others or len(list(new.glob("*.safetensors"))) > 1):
        shards = Shards(new)
        write_index(new / INDEX, dict.fromkeys(shards, SINGLE), sum(entry.nbytes for entry in shards.values()))


def _prepare(new: Path, destination: Path, sources: Sequence[Path]) -> None:
    """Sets permissions, and flushes: some file systems report a full disk only now, and a rename may outlive data."""
    _index(new, False)
    shards = [path for path in _present_weights(destination) if path.suffix == ".safetensors"]
    for path in (*new.rglob("*"), new):
        _sync_one(path)
        old = destination / path.relative_to(new)
        if not old.exists() and path.parent == new and _WEIGHTS.fullmatch(path.name) and shards:
            old = min(shards, key=lambda each: each.stat().st_mode & 0o077)
        if old.exists() and old.is_dir() == path.is_dir():
            inherit(path, old)
        restrict(path, sources)


def _present_weights(folder: Path) -> list[Path]:
    """The files of the folder's model, under whatever names. Those that only a config names may be any others."""
    found = weight_files(folder) if folder.exists() else []
    with suppress(ValueError):
        shards = Source.of(folder).shards()
        found += [shards.first, *shards.files]
    return [path for path in dict.fromkeys(found) if path.exists()]


def _swap_within(new: Path, destination: Path, alone: bool) -> None:
    """If `alone`, nothing else stays in the folder."""
    names, settings = sorted(set(os.listdir(new)) - {CONFIG}), read_json(new / CONFIG)
    weights = [name for name in names if _WEIGHTS.fullmatch(name)]
    stale = [*_present_weights(destination), destination / MODELOPT_CONFIG]
    if alone:
        stale = [path for path in destination.iterdir() if path.name != CONFIG and not path.name.startswith(_STAGED)]
        (destination / ADAPTER_CONFIG).unlink(missing_ok=True)  # it must never lie beside the new model
    if (destination / CONFIG).exists():
        # All that needs room on the disk comes before the first change.
        staged, shards = new.with_name("staged"), Shards(new)
        name = f"{_STAGED}{uuid.uuid4().hex[:8]}"
        staged.mkdir()
        inherit(staged, new)
        for path in shards.files:
            _link(path, staged / path.name)
        files = {key: f"{name}/{entry.path.name}" for key, entry in shards.items()}
        write_index(staged / INDEX, files, sum(entry.nbytes for entry in shards.values()))
        described = {"quantization_config": settings["quantization_config"] | _UNFINISHED}
        write_json(staged / CONFIG, settings | described | {"transformers_weights": f"{name}/{INDEX}"})
        for path in (staged / INDEX, staged / CONFIG):
            inherit(path, new / CONFIG)
        for path in (*staged.iterdir(), staged):
            _sync_one(path)
        staged.rename(destination / name)
        _sync_one(destination)
        (destination / name / CONFIG).replace(destination / CONFIG)
        _sync_one(destination)
    for path in stale:
        if path.name not in weights or path.parent != destination:
            _remove(path, destination)
    for name in names:
        _move(new / name, destination / name)
    _sync_one(destination)
    (new / CONFIG).replace(destination / CONFIG)
    _sync_one(destination)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # some file systems have no links
        shutil.copyfile(source, target)
        inherit(target, source)


def _move(source: Path, target: Path) -> None:
    if source.is_dir() and target.is_dir():
        for path in list(source.iterdir()):
            _move(path, target / path.name)
    else:
        source.replace(target)


def _remove(path: Path, folder: Path) -> None:
    """Never through a link, since what lies behind one may be another model's too."""
    if path.parent.resolve() != folder.resolve() / path.parent.relative_to(folder):
        return
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _clear_staged(folder: Path) -> None:
    """All but those that the config names."""
    try:
        named = str(read_json(folder / CONFIG).get("transformers_weights"))
    except ValueError:
        return
    for path in folder.glob(f"{_STAGED}*"):
        if not named.startswith(f"{path.name}/"):
            shutil.rmtree(path, ignore_errors=True)


@contextmanager
def _owning(work: Path, destination: Path) -> Iterator[Path]:
    """The system drops the lock of a killed process, which is how its leftovers are told from a run under way."""
    if work.is_symlink():
        raise ValueError(f"{work} is a symbolic link; remove it, since {destination.name} is prepared there")
    work.mkdir(0o700, parents=True, exist_ok=True)  # nobody else sees the files before they have their permissions
    lock = FileLock(work / "lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise ValueError(f"another process is writing {destination}") from None
    own, done = (work / "new", work / "staged"), False
    try:
        for path in filter(Path.exists, own):
            shutil.rmtree(path)
        own[0].mkdir()
        yield own[0]
        done = True
    finally:
        _clear_staged(destination)
        # After a failure only this run's files go, since any others may be all that is left of a model.
        others = set(work.iterdir()) - {*own, work / "lock"}
        for path in own if others and not done else (work,):
            shutil.rmtree(path, ignore_errors=True)
        lock.release()


def _exchanged(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, where the system and the file system can."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return swap is not None and not swap(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _EXCHANGE)


def _sync_one(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
