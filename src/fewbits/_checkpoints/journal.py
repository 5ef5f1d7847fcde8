"""The layers that a calibration has finished, kept on disk so that they take no memory and outlive a kill."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from fewbits._formats import as_format, canonical
from fewbits._qtensor import Calibrated, QTensor, format_of
from fewbits.nn._calibration.staging import Rounded
from fewbits.nn._layer import Input

_TEXT = "text"


class Journal(MutableMapping[str, Rounded]):
    """`identity` is all that the result depends on. What an earlier run left with another one is dropped."""

    def __init__(self, folder: Path, identity: Any) -> None:
        self._folder = folder / hashlib.sha256(repr(identity).encode()).hexdigest()
        for other in set(folder.glob("*")) - {self._folder}:
            shutil.rmtree(other)
        self._files: dict[str, Path] = {}
        for path in self._folder.glob("layer-*.safetensors"):
            self._files[self._notes(path)["name"]] = path
        self.resumed = len(self._files)

    @property
    def text(self) -> torch.Tensor | None:
        """The tokens that the model has sampled."""
        path = self._folder / f"{_TEXT}.safetensors"
        return safetensors.torch.load_file(path)[_TEXT].clone() if path.exists() else None

    @text.setter
    def text(self, tokens: torch.Tensor) -> None:
        self._write(_TEXT, {_TEXT: tokens.contiguous()}, {})

    def __getitem__(self, name: str) -> Rounded:
        notes, state = self._notes(self._files[name]), safetensors.torch.load_file(self._files[name])
        weights = [QTensor.from_state_dict(state, f"{number}.") for number in range(notes["weights"])]
        return Rounded(weights, [_input(*each) for each in notes["inputs"]])

    def __setitem__(self, name: str, layer: Rounded) -> None:
        parts = [q.state_dict(f"{number}.") for number, q in enumerate(layer.weights)]
        state = {key: each.to("cpu", copy=True) for part in parts for key, each in part.items()}
        notes = {"name": name, "weights": len(parts), "inputs": [_described(each) for each in layer.inputs]}
        self._files[name] = self._write(f"layer-{hashlib.sha256(name.encode()).hexdigest()}", state, notes)

    def __delitem__(self, name: str) -> None:
        self._files.pop(name).unlink()

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def _write(self, stem: str, state: dict[str, torch.Tensor], notes: dict[str, Any]) -> Path:
        """It has its name only once it is whole."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with open(partial := self._folder / "partial", "wb") as file:
            file.write(safetensors.torch.save(state, {"notes": json.dumps(notes)}))
            file.flush()
            os.fsync(file.fileno())
        return partial.replace(self._folder / f"{stem}.safetensors")

    @staticmethod
    def _notes(path: Path) -> Any:
        with safetensors.safe_open(path, "pt") as file:
            return json.loads(file.metadata()["notes"])


def _described(to: Input) -> tuple[Any, ...]:
    format = format_of(to)
    return format and canonical(format), *((to.scale, to.global_scale) if isinstance(to, Calibrated) else (None, None))


def _input(format: str | None, scale: float | None, global_scale: float | None) -> Input:
    if format is None or scale is global_scale is None:
        return None if format is None else as_format(format)
    return Calibrated(format, scale=scale, global_scale=global_scale)
