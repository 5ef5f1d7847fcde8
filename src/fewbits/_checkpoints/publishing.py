"""Writing a folder that appears whole or not at all."""

import ctypes
import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from filelock import FileLock, Timeout

from fewbits._checkpoints.shards import INDEX, SINGLE

CONFIG = "config.json"
SHARD_SIZE = "2GB"
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "KI": 2**10, "MI": 2**20, "GI": 2**30}
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|hf_quant_config\.json")
_AT_FDCWD, _EXCHANGE = -100, 2


def as_bytes(name: str, size: int | str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?((?:[KMG]I?)?)B?", str(size).strip().upper())
    if not found or (count := int(float(found[1]) * _UNITS[found[2]])) < 1:
        raise ValueError(f"{name} is {size!r}; it must be a positive size, such as 500MB or 2GiB")
    return count


def write_shards(folder: Path, tensors: Iterable[tuple[str, torch.Tensor]], shard_size: int) -> int:
    """Holds one shard at a time, and returns the bytes of all tensors. One above `shard_size` is a shard alone."""
    numbers: dict[str, int] = {}
    held: dict[str, torch.Tensor] = {}
    count = size = total = 0

    def flush() -> None:
        nonlocal count, size
        count, size = count + 1, 0
        try:
            safetensors.torch.save_file(held, folder / str(count), {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        held.clear()

    for name, tensor in tensors:
        if name in numbers:
            raise ValueError(f"two tensors would both be saved as {name!r}")
        if held and size + tensor.nbytes > shard_size:
            flush()
        held[name], numbers[name] = tensor.cpu().contiguous(), count + 1
        size, total = size + tensor.nbytes, total + tensor.nbytes
        del tensor  # or it would outlive its shard
        if size >= shard_size:
            flush()
    if held:
        flush()
    files = {n: f"model-{n:05}-of-{count:05}.safetensors" if count > 1 else SINGLE for n in range(1, count + 1)}
    for number, file in files.items():
        # safetensors makes its files private, whatever the umask is.
        (folder / str(number)).rename(folder / file).chmod(folder.stat().st_mode & 0o666)
    if count > 1:
        weight_map = {name: files[number] for name, number in sorted(numbers.items())}
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
    return total


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="ascii")


def workplace(destination: Path) -> Path:
    """Where the folder is made. It is beside it, so that both are on one file system."""
    return destination.with_name(f".{destination.name}.fewbits-partial")


@contextmanager
def replacing(destination: Path, overwrite: bool) -> Iterator[Path]:
    """Gives an empty folder, which becomes `destination` if the block ends well."""
    work = workplace(destination)
    new, old = work / "new", work / "old"

    def check() -> None:
        if old.exists() and not destination.exists():  # a run was killed between the two renames below
            old.rename(destination)
        if destination.exists() and not overwrite:
            raise ValueError(f"{destination} exists; to replace it, pass --overwrite")

    with _owning(work, destination):
        check()
        _empty(work)
        yield new
        _sync(new)
        check()
        if not destination.exists():
            new.rename(destination)
        elif not _exchanged(new, destination):
            destination.rename(old)
            try:
                new.rename(destination)
            finally:
                check()
        _sync_one(destination.parent)


@contextmanager
def updating(destination: Path) -> Iterator[Path]:
    """Like `replacing`, but a folder that exists keeps every file that is not the model's.

    It has no config while the weights are swapped, so nothing can load a mixture of two models.
    """
    if not destination.exists():
        with replacing(destination, overwrite=False) as new:
            yield new
        return
    work = destination / ".fewbits-partial"
    with _owning(work, destination):
        _empty(work)
        yield work / "new"
        _sync(work / "new")
        names = sorted(os.listdir(work / "new"), key=lambda name: name != CONFIG)
        stale = [name for name in os.listdir(destination) if _WEIGHTS.fullmatch(name) and name not in names]
        (work / "old").mkdir()
        moves = [(destination / name, work / "old" / name) for name in (*names, *stale)]
        moves += [(work / "new" / name, destination / name) for name in reversed(names)]
        _move_all([(source, target) for source, target in moves if os.path.lexists(source)], destination)


def _move_all(moves: list[tuple[Path, Path]], folder: Path) -> None:
    """After an error or an interrupt, every file is where it was."""
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            source.rename(target)
            if source.name == CONFIG:  # the old one leaves first, and the new one comes last
                _sync_one(folder)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                target.rename(source)
        raise


@contextmanager
def _owning(work: Path, destination: Path) -> Iterator[None]:
    """The system drops the lock of a killed process, which is how its leftovers are told from a run under way."""
    if work.is_symlink():
        raise ValueError(f"{work} is a symbolic link; remove it, since {destination.name} is prepared there")
    work.mkdir(parents=True, exist_ok=True)
    lock = FileLock(work / "lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise ValueError(f"another process is writing {destination}") from None
    try:
        yield
    finally:
        if destination.exists() or not (work / "old").exists():  # which may be the only copy
            shutil.rmtree(work, ignore_errors=True)
        lock.release()


def _empty(work: Path) -> None:
    for name in ("new", "old"):
        with suppress(FileNotFoundError):
            shutil.rmtree(work / name)
    (work / "new").mkdir()


def _exchanged(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, where the system and the file system can."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return swap is not None and not swap(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _EXCHANGE)


def _sync(folder: Path) -> None:
    """Some file systems report a full disk only now, and after a power cut a rename may outlive the data."""
    for path in (*folder.rglob("*"), folder):
        _sync_one(path)


def _sync_one(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
