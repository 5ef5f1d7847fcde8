"""Writing safetensors files, a shard at a time."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from fewbits._checkpoints.folder.shards import INDEX, SINGLE
from fewbits._checkpoints.output.permissions import set_mode

SHARD_SIZE = "2GB"
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "KI": 2**10, "MI": 2**20, "GI": 2**30}

Bundles = Iterable[dict[str, torch.Tensor]]  # the tensors of each go into one file, as a matrix and its scales do


def as_bytes(name: str, size: int | str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?((?:[KMG]I?)?)B?", str(size).strip().upper())
    if not found or (count := int(float(found[1]) * _UNITS[found[2]])) < 1:
        raise ValueError(f"{name} is {size!r}; it must be a positive size, such as 500MB or 2GiB")
    return count


def write_shards(folder: Path, bundles: Bundles, shard_size: int) -> int:
    """Holds one shard at a time, and returns the bytes of all tensors. A bundle above `shard_size` is a shard alone."""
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

    for bundle in bundles:
        if twice := bundle.keys() & numbers.keys():
            raise ValueError(f"two tensors would both be saved as {min(twice)!r}")
        more = sum(tensor.nbytes for tensor in bundle.values())
        if held and size + more > shard_size:
            flush()
        for name in list(bundle):  # none may outlive its shard
            held[name], numbers[name] = bundle.pop(name).cpu().contiguous(), count + 1
        size, total = size + more, total + more
        if size >= shard_size:
            flush()
    if held:
        flush()
    files = {n: f"model-{n:05}-of-{count:05}.safetensors" if count > 1 else SINGLE for n in range(1, count + 1)}
    for number, file in files.items():
        # safetensors makes its files private, whatever the umask is.
        set_mode((folder / str(number)).rename(folder / file), folder.stat().st_mode & 0o666)
    if count > 1:
        write_index(folder / INDEX, {name: files[number] for name, number in numbers.items()}, total)
    return total


def write_index(path: Path, files: dict[str, str], total: int) -> None:
    write_json(path, {"metadata": {"total_size": total}, "weight_map": dict(sorted(files.items()))})


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="ascii")
