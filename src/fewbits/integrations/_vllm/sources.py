"""From the tensors of one whole matrix in a checkpoint to a quantized matrix. Nothing here knows vLLM."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from fewbits._checkpoints.conventions.decoders import Convention, group_tensors
from fewbits._checkpoints.conventions.restating import Scheme
from fewbits._checkpoints.conventions.words import ByGroup
from fewbits._checkpoints.folder.shards import Held
from fewbits._formats import ELEMENTS, SCALES, WHOLE, axis_blocks, has_global_scale
from fewbits._qtensor import QTensor
from fewbits.nn._convert.joined import check_quantizable, quantize_group

Tensors = Mapping[str, torch.Tensor]  # by the last part of their names
Given = dict[str, torch.Tensor]  # the calibrated parameters of an input


class Expected(NamedTuple):
    """A tensor that a checkpoint may have for a matrix."""

    part: str
    dtype: torch.dtype
    output_axis: int | None


class Unquantized(NamedTuple):
    """A 16-bit matrix, which is quantized as it arrives."""

    meant: Scheme
    dtype: torch.dtype

    def expected(self) -> dict[str, Expected]:
        return {"weight": Expected("data", self.dtype, 0)}

    def needed(self) -> set[str]:
        return {"data"}

    def read(self, name: str, tensors: Tensors, columns: int) -> tuple[QTensor, Given]:
        check_quantizable(f"{name}.weight", weight := tensors["weight"])
        return quantize_group([weight.to(self.dtype)], self.meant.weight)[0], {}


class Quantized(NamedTuple):
    """A matrix in one of the conventions that `load` reads."""

    convention: Convention
    stated: Scheme
    meant: Scheme
    folder: Path

    def expected(self) -> dict[str, Expected]:
        weight, layout = self.stated.weight, self.convention.layout(self.stated)
        element, scale = ELEMENTS[weight.element], SCALES[weight.scale]
        axis = int(issubclass(getattr(layout, "func", layout), ByGroup))  # type: ignore[arg-type]
        words, grid_axis = torch.int32 if element.is_integer else element.dtype, None if weight.block is None else axis
        usual = {
            "scale": (torch.uint8 if weight.scale == "e8m0" else scale, grid_axis),
            "zero_point": (torch.int32, grid_axis),
            "shape": (torch.int64, None),
            "input_zero_point": (torch.int8, None),
        }
        return {
            _tensor_name(part, suffix): Expected(part, words if suffix else element.dtype, axis)
            if part == "data"
            else Expected(part, *usual.get(part, (torch.float32, None)))
            for part, suffixes in self.convention.suffixes.items()
            for suffix in suffixes
            if part != "g_idx"  # vLLM refuses columns that are out of order
        }

    def needed(self) -> set[str]:
        stored = self.convention.stored(_Arrived(self.folder, {}), "", {}, (), self.stated, None)
        weight = self.stated.weight
        own = {"zero_point": weight.zero_point, "global_scale": has_global_scale(weight)}
        return {"data", "scale", *filter(own.get, own), *(f"input_{part}" for part in stored.given_parts)}

    def read(self, name: str, tensors: Tensors, columns: int) -> tuple[QTensor, Given]:
        shards = _Arrived(self.folder, {f"{name}.{key}": each for key, each in tensors.items()})
        (keys,) = group_tensors(shards, self.convention.suffixes, lambda _: False, True).values()
        stored = self.convention.stored(shards, f"{name}.weight", keys, (), self.stated, self.meant)
        stored = replace(stored, shape=(stored.own_shape()[0], columns), device=next(iter(tensors.values())).device)
        stored.check()
        return stored.weight(), stored.given()


Source = Unquantized | Quantized


class _Arrived(Held):
    """They are copies already, and stay on their device."""

    def read(self, name: str, item: int | slice | None = None) -> torch.Tensor:
        return self._tensors[name] if item is None else self._tensors[name][item]


def _tensor_name(part: str, suffix: str) -> str:
    if suffix.startswith(".") or part.startswith("input"):
        return suffix.removeprefix(".")
    return f"weight_{suffix}" if suffix else "weight"


def for_a_batch(scheme: Scheme) -> Scheme:
    """A scale that is computed over all of an input would let one request, or padding, change another's result."""
    weight, activation, static = scheme
    if activation is None or static:
        return scheme
    if has_global_scale(activation):
        return Scheme(weight, None)
    rows, columns = axis_blocks(activation, 2)
    return Scheme(weight, replace(activation, block=(1, columns)) if rows == WHOLE else activation)
