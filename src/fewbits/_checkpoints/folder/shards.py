"""Reading a folder's safetensors files. Whatever is wrong with them is a ValueError that names the file.

Tensors are read, not mapped: the pages of a mapped file stay resident, and touching one that has since been cut off
kills the process.
"""

import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO, NamedTuple

import torch

from fewbits._checks import FLOATS, check_shape

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
CONFIG = "config.json"
BY_RANK = re.compile(r"shard-\d{5}-model-\d{5}-of-\d{5}\.safetensors")  # which transformers prefers to all others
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


class Misfit(ValueError):
    """The tensors are not those that the config calls for.

    Attributes:
        sizes: The length of an axis and the config's for it. None where a layer is missing or has no place.
    """

    def __init__(self, message: str, sizes: tuple[int, int] | None = None) -> None:
        super().__init__(message)
        self.sizes = sizes


class Unread(ValueError):
    """The checkpoint is of a kind that fewbits does not read. Unlike other errors, it is no sign of damage."""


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

    _lent: torch.Tensor | None = None

    def __init__(self, folder: str | os.PathLike[str], named: Any = None, extra: Sequence[str] = ()) -> None:
        """`named` is a file or an index to read in place of the usual ones. `extra` files are read if they exist."""
        self.folder = Path(folder)
        self._entries: dict[str, Entry] = {}
        self._metadata: dict[Path, Any] = {}
        if self.folder.is_dir() and (ranked := next(filter(BY_RANK.fullmatch, os.listdir(self.folder)), None)):
            raise Unread(f"{self.folder / ranked} is one rank's part of a distributed checkpoint; consolidate it")
        if named is not None:
            self.first = self.folder / check_inside(self.folder / CONFIG, named, index=True)
        elif present := [name for name in (SINGLE, INDEX) if self._exists(self.folder / name)]:
            self.first = self.folder / present[0]  # transformers also prefers the one file to an index
        else:
            check_not_gguf(str(self.folder), os.listdir(self.folder) if self.folder.is_dir() else ())
            raise Unread(f"the folder {self.folder} has neither {SINGLE} nor {INDEX}; pickles are never read")
        promised = read_index(self.first) if self.first.suffix == ".json" else {}
        files = sorted({self.folder / name for name in set(promised.values())}) or [self.first]
        self.files = list(dict.fromkeys([*files, *filter(self._exists, (self.folder / name for name in extra))]))
        for path in self.files:
            entries, self._metadata[path] = _read_header(path, self._open)
            for name, entry in entries:
                if name in self._entries:
                    raise ValueError(f"the tensor {name!r} is in both {self._entries[name].path} and {path}")
                self._entries[name] = entry
        for name, file in promised.items():
            if name not in self._entries:
                raise ValueError(
                    f"{self.folder / file} has no tensor {name!r}, which {self.first.name} says that it has"
                )

    def _exists(self, path: Path) -> bool:
        return os.path.lexists(path)

    def _open(self, path: Path) -> AbstractContextManager[BinaryIO]:
        return _open(path)

    def metadata(self, path: Path) -> Mapping[str, str]:
        return self._metadata.get(path) or {}

    def __getitem__(self, name: str) -> Entry:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def read(self, name: str, item: int | slice | None = None) -> torch.Tensor:
        """A tensor, or an `item` or a run along its first axis, in memory of its own on the CPU."""
        entry = self._entries[name]
        if item is not None:
            one, run = entry._replace(shape=entry.shape[1:]), range(entry.shape[0])[item]
            first, shape = (run, one.shape) if isinstance(run, int) else (run.start, (len(run), *one.shape))
            entry = one._replace(shape=shape, start=entry.start + first * one.nbytes)
        return self._fill(torch.empty(entry.shape, dtype=entry.dtype, device="cpu"), name, entry)

    def borrow(self, name: str) -> torch.Tensor:
        """A tensor in memory that the next call reuses. Freed ones would leave holes among the weights that stay."""
        entry = self._entries[name]
        if self._lent is None or len(self._lent) < entry.nbytes:
            self._lent = torch.empty(entry.nbytes, dtype=torch.uint8, device="cpu")
        return self._fill(self._lent[: entry.nbytes].view(entry.dtype).view(entry.shape), name, entry)

    def _fill(self, tensor: torch.Tensor, name: str, entry: Entry) -> torch.Tensor:
        if not entry.nbytes:
            return tensor
        try:
            with self._open(entry.path) as file:
                file.seek(entry.start)
                count = file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)  # type: ignore[attr-defined]
        except OSError as error:
            raise _unreadable(entry.path, error) from error
        if count != entry.nbytes:
            raise ValueError(f"{entry.path} is truncated: it ends inside the tensor {name!r}")
        return tensor


class Held(Shards):
    """Tensors in memory. Messages say that they are in `path`."""

    def __init__(self, path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
        self.folder, self.first, self.files, self._tensors = path.parent, path, [], tensors
        self._metadata = {}
        self._entries = {name: Entry(path, each.dtype, tuple(each.shape), 0) for name, each in tensors.items()}

    def read(self, name: str, item: int | slice | None = None) -> torch.Tensor:
        tensor = self._tensors[name] if item is None else self._tensors[name][item]
        return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)

    def borrow(self, name: str) -> torch.Tensor:
        return self.read(name)


def called(shards: Shards, key: str) -> str:
    return f"the tensor {key!r} in {shards[key].path}"


def read_plain(shards: Shards, key: str) -> torch.Tensor:
    tensor = shards.read(key)
    if tensor.dtype in FLOATS and tensor.numel() and tensor.max().isnan():  # infinity may be a mask's
        raise ValueError(f"{called(shards, key)} holds NaN")
    return tensor


def check_fit(
    name: str, shape: Sequence[int], wanted: Sequence[int], sizes: Sequence[int] | None = None, reason: str = ""
) -> None:
    """`sizes` are those of the config, where the tensor is packed or has an element for each block."""
    try:
        check_shape(name, tuple(shape), tuple(wanted))
    except ValueError as error:
        axes = zip(shape, wanted, sizes or wanted, strict=False)
        wrong = [(found * size // max(due, 1), size) for found, due, size in axes if found != due]
        message = f"{error}{reason}"
        raise (Misfit(message, wrong[0]) if wrong and len(shape) == len(wanted) else ValueError(message)) from None


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, which may begin with a byte order mark."""
    try:
        return parse_json(path.read_bytes(), str(path))
    except OSError as error:
        raise _unreadable(path, error) from error


def read_index(path: Path) -> dict[str, str]:
    files = read_json(path).get("weight_map")
    if not isinstance(files, dict) or not files or not all(isinstance(file, str) for file in files.values()):
        raise ValueError(f"{path} has no weight_map; it must have one that gives the file of each tensor")
    for file in dict.fromkeys(files.values()):
        check_inside(path, file)
    return files


def check_inside(path: Path, file: Any, index: bool = False) -> str:
    """Only the name is judged, since in the hub's cache every file is a link that leaves its folder."""
    parsed = PureWindowsPath(str(file))  # which knows both separators
    endings = (".safetensors", ".safetensors.index.json") if index else ".safetensors"
    if parsed.anchor or ".." in parsed.parts or not str(file).isprintable() or not str(file).endswith(endings):
        what = "has the transformers_weights" if index else "names the shard"
        raise ValueError(f"{path} {what} {file!r}; it must be a .safetensors file inside the folder")
    return file


def check_not_gguf(place: str, files: Sequence[str]) -> None:
    """For a place that holds no model of ours."""
    if found := sorted(name for name in files if name.lower().endswith(".gguf")):
        raise ValueError(
            f"{place} holds GGUF ({found[0]}), which is llama.cpp's format and is not read; "
            "take a safetensors checkpoint of the model"
        )


def read_header(path: Path) -> list[tuple[str, Entry]]:
    return _read_header(path, _open)[0]


def _open(path: Path) -> BinaryIO:
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    return open(path, "rb")


def _read_header(path: Path, opened: Callable[[Path], Any]) -> tuple[list[tuple[str, Entry]], Any]:
    """With its metadata."""
    try:
        with opened(path) as file:
            size, _, opening = file.seek(0, os.SEEK_END), file.seek(0), file.read(_LENGTH_BYTES)
            length = int.from_bytes(opening, "little")
            if opening == b"version ":
                raise ValueError(f"{path} is a Git LFS pointer; fetch the file itself with git lfs pull")
            if length > min(size - _LENGTH_BYTES, _LONGEST_HEADER):
                raise ValueError(f"{path} is truncated, or is no safetensors file: its header does not fit in it")
            header = parse_json(file.read(length), f"the header of {path}")
    except OSError as error:
        raise _unreadable(path, error) from error
    metadata = header.pop("__metadata__", None)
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
    return entries, metadata


def _entry(path: Path, name: str, fields: Any, base: int) -> Entry:
    match fields:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(start), int(stop)]} if all(
            type(size) is int and 0 <= size < 2**63 for size in shape
        ):
            if dtype not in DTYPES:
                raise Unread(f"the tensor {name!r} in {path} has dtype {dtype!r}, which cannot be read")
            entry = Entry(path, DTYPES[dtype], tuple(shape), base + start)
            if stop - start == entry.nbytes:
                return entry
    raise ValueError(f"{path} is damaged: the dtype, shape and size of the tensor {name!r} do not fit each other")


def parse_json(text: bytes, called: str) -> dict[str, Any]:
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


def one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def _unreadable(path: Path, error: OSError) -> ValueError:
    if isinstance(error, FileNotFoundError):
        return ValueError(f"{path} is missing")
    return ValueError(f"{path} cannot be read: {error.strerror or error}")
