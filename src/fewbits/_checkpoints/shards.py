"""Reading a folder's safetensors files. Whatever is wrong with them is a ValueError that names the file.

Tensors are read, not mapped: the pages of a mapped file stay resident, and touching one that has since been cut off
kills the process.
"""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import torch

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
CONFIGS = ("config.json", "generation_config.json", "hf_quant_config.json")
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # the limit of the safetensors library


class Entry(NamedTuple):
    """What a file's header says of one tensor."""

    path: Path
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int  # in the file

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Shards(Mapping[str, Entry]):
    """The tensors of a folder by name, in the order in which they are stored. Every header is checked at once."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self._entries: dict[str, Entry] = {}
        promised: dict[str, str] = {}
        if os.path.lexists(self.folder / SINGLE):  # which transformers also prefers to an index
            self.files = [self.folder / SINGLE]
        elif os.path.lexists(self.folder / INDEX):
            promised = _read_index(self.folder / INDEX)
            self.files = sorted({self.folder / name for name in set(promised.values())})
        else:
            raise ValueError(f"the folder {self.folder} has neither {SINGLE} nor {INDEX}; pickles are never read")
        for path in self.files:
            for name, entry in read_header(path):
                if name in self._entries:
                    raise ValueError(f"the tensor {name!r} is in both {self._entries[name].path} and {path}")
                self._entries[name] = entry
        for name, file in promised.items():
            if name not in self._entries:
                raise ValueError(f"{self.folder / file} has no tensor {name!r}, which {INDEX} says that it has")

    def __getitem__(self, name: str) -> Entry:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def read(self, name: str, item: int | None = None) -> torch.Tensor:
        """A tensor, or one `item` along its first axis, in memory of its own on the CPU."""
        entry = self._entries[name]
        if item is not None:
            one = entry._replace(shape=entry.shape[1:])
            entry = one._replace(start=entry.start + range(entry.shape[0])[item] * one.nbytes)
        tensor = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        if not entry.nbytes:
            return tensor
        try:
            with open(entry.path, "rb") as file:
                file.seek(entry.start)
                count = file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
        except OSError as error:
            raise _unreadable(entry.path, error) from error
        if count != entry.nbytes:
            raise ValueError(f"{entry.path} is truncated: it ends inside the tensor {name!r}")
        return tensor


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, which may begin with a byte order mark."""
    try:
        return _parsed(path.read_bytes(), str(path))
    except OSError as error:
        raise _unreadable(path, error) from error


def local_folder(source: str | os.PathLike[str], revision: str | None = None, also: Sequence[str] = ()) -> Path:
    """`source` if it is a folder, and otherwise the hub's copy of that model.

    Only `CONFIGS`, the weights that `Shards` reads, and files that match the glob patterns in `also` are fetched.
    """
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source is a {type(source).__name__}; it must be a folder or a hub id")
    name = os.fspath(source)
    if os.path.isdir(folder := os.path.expanduser(name)):
        if revision is not None:
            raise ValueError(f"revision is {revision!r}; it must be None, since {name} is a folder")
        return Path(folder)
    if os.path.exists(folder):
        raise ValueError(f"{name} is a file; it must be a folder or a hub id")
    if not isinstance(source, str) or os.path.isabs(name) or name[:1] in ("", ".", "~") or name.count("/") > 1:
        raise ValueError(f"there is no folder {name}")
    fetched = _fetch(name, revision, [*CONFIGS, SINGLE, INDEX, *also])
    if not (fetched / SINGLE).exists() and (fetched / INDEX).exists():
        # The folder is named after the commit, so the shards are those of this index even if the branch has moved.
        names = set(_read_index(fetched / INDEX).values())
        _fetch(name, fetched.name, ["".join(f"[{c}]" if c in "*?[" else c for c in each) for each in sorted(names)])
    return fetched


def _fetch(name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        from huggingface_hub import snapshot_download
    except ImportError as error:
        raise ValueError(f"there is no folder {name}, and the hub needs: pip install 'fewbits[models]'") from error
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub's errors and those of the libraries under it have no common base
        reason = " ".join(str(error).split()) or type(error).__name__
        raise ValueError(f"there is no folder {name}, and it cannot be fetched from the hub: {reason}") from error


def _read_index(path: Path) -> dict[str, str]:
    files = read_json(path).get("weight_map")
    if not isinstance(files, dict) or not files or not all(isinstance(file, str) for file in files.values()):
        raise ValueError(f"{path} has no weight_map; it must have one that gives the file of each tensor")
    for file in dict.fromkeys(files.values()):
        # Only the name is judged, since in the hub's cache every file is a link that leaves its folder.
        parsed = PureWindowsPath(file)  # which knows both separators
        if parsed.anchor or ".." in parsed.parts or not file.isprintable() or not file.endswith(".safetensors"):
            raise ValueError(f"{path} names the shard {file!r}; it must be a .safetensors file inside the folder")
    return files


def read_header(path: Path) -> list[tuple[str, Entry]]:
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    try:
        with open(path, "rb") as file:
            size, opening = os.fstat(file.fileno()).st_size, file.read(_LENGTH_BYTES)
            length = int.from_bytes(opening, "little")
            if opening == b"version ":
                raise ValueError(f"{path} is a Git LFS pointer; fetch the file itself with git lfs pull")
            if length > min(size - _LENGTH_BYTES, _LONGEST_HEADER):
                raise ValueError(f"{path} is truncated, or is no safetensors file: its header does not fit in it")
            header = _parsed(file.read(length), f"the header of {path}")
    except OSError as error:
        raise _unreadable(path, error) from error
    header.pop("__metadata__", None)
    end = _LENGTH_BYTES + length
    entries = [(name, _entry(path, name, fields, end)) for name, fields in header.items()]
    entries.sort(key=lambda each: (each[1].start, each[1].nbytes))
    for name, entry in entries:
        if entry.start != end:
            raise ValueError(f"{path} is damaged: the tensor {name!r} does not start where the one before it ends")
        end += entry.nbytes
    if end != size:
        fault = "truncated" if size < end else "damaged"
        raise ValueError(f"{path} is {fault}: it has {size} bytes, and its header describes {end}")
    return entries


def _entry(path: Path, name: str, fields: Any, base: int) -> Entry:
    match fields:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(start), int(stop)]} if all(
            type(size) is int and 0 <= size < 2**63 for size in shape
        ):
            if dtype not in DTYPES:
                raise ValueError(f"the tensor {name!r} in {path} has dtype {dtype!r}, which cannot be read")
            entry = Entry(path, DTYPES[dtype], tuple(shape), base + start)
            if stop - start == entry.nbytes:
                return entry
    raise ValueError(f"{path} is damaged: the dtype, shape and size of the tensor {name!r} do not fit each other")


def _parsed(text: bytes, called: str) -> dict[str, Any]:
    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if found.setdefault(key, value) is not value and found[key] != value:
                raise ValueError(f"it has {key!r} twice")
        return found

    try:
        value = json.loads(text, object_pairs_hook=once_each)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{called} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{called} holds a {type(value).__name__}; it must hold a JSON object")
    return value


def _unreadable(path: Path, error: OSError) -> ValueError:
    if isinstance(error, FileNotFoundError):
        return ValueError(f"{path} is missing")
    return ValueError(f"{path} cannot be read: {error.strerror or error}")
