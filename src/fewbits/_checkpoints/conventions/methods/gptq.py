"""`gptq`: codes packed along K, and zero points along N. The first version stores each zero point less one."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from fewbits._checkpoints.conventions.decoders import Convention, Expected, Layer, Shape, one_of
from fewbits._checkpoints.conventions.methods import awq
from fewbits._checkpoints.conventions.restating import Scheme
from fewbits._checkpoints.conventions.words import (
    ByGroup,
    as_integers,
    as_signed,
    check_bits,
    count_words,
    grouped_integers,
)

SUFFIXES = awq.SUFFIXES | {"g_idx": (".g_idx",)}


def read(settings: dict[str, Any], activations: bool) -> Convention:
    named = {settings[key].lower() for key in ("checkpoint_format", "format") if settings.get(key)}
    if settings.get("is_marlin_format") or "marlin" in named:
        raise ValueError(
            "the codes are shuffled into Marlin's layout, which is not read; take the plain GPTQ checkpoint"
        )
    if len(named) > 1:
        raise ValueError(f"checkpoint_format and format differ: they are {' and '.join(sorted(named))}")
    layout = one_of("checkpoint_format", next(iter(named), "gptq"), ("gptq", "gptq_v2"))
    one_of("pack_dtype", str(settings.get("pack_dtype") or "int32").removeprefix("torch."), ("int32",))
    meta = settings.get("meta") or {}
    if rotation := settings.get("rotation") or meta.get("rotation"):
        raise ValueError(f"rotation is {rotation!r}: inputs are rotated as the model runs, which fewbits does not do")
    if settings.get("adapter"):
        raise ValueError("it has an adapter, whose low-rank corrections of each layer are not read")
    overrides = [
        (re.compile(re.sub("^[+-]:", "", pattern)), None if pattern.startswith("-:") else scheme_of(settings | own))
        for pattern, own in (settings.get("dynamic") or {}).items()
    ]
    usual = scheme_of(settings)

    def scheme(layer: Layer) -> Scheme:
        found = next((each for pattern, each in overrides if pattern.match(layer.names[0])), usual)
        if found is None:
            raise ValueError("its tensors are quantized, but the config's dynamic leaves it out")
        return found

    borrows = "gptqmodel" in str(meta.get("quantizer")).lower()
    stored = partial(AlongInputs, less_one=layout == "gptq", borrows=borrows)
    return Convention(scheme, SUFFIXES, layout=lambda _: stored, has_conv1d=True)


def scheme_of(settings: dict[str, Any]) -> Scheme:
    bits = check_bits("bits", settings["bits"])
    return Scheme(grouped_integers(bits, settings.get("group_size", 128), settings.get("sym") is not True), None)


@dataclass(frozen=True)
class AlongInputs(ByGroup):
    less_one: bool = True
    borrows: bool = False  # whether its writer took the ones from a whole word, so that a 0 borrowed from the next

    def own_shape(self) -> Shape:
        rows, words = super().own_shape()
        return rows, self.shards[self._key("g_idx")].shape[0] if self._has("g_idx") else words * 32 // self._bits

    def _expected(self) -> Expected:
        return super()._expected() | {
            "data": ((torch.int32,), [(count_words(self.shape[1], self._bits), self.shape[0])])
        }

    def _in_order(self, order: torch.Tensor | None) -> torch.Tensor:
        return as_signed(self._turned(order), self._bits, self.shape[1])

    def _zero_point(self) -> torch.Tensor:
        words, bits = self._read("zero_point"), self._bits
        codes = as_integers(words + (0xFFFFFFFF // (2**bits - 1) if self.less_one else 0), bits, self.shape[0])
        if self.less_one and not self.borrows and not codes.all():
            raise ValueError(
                f"{self._called('zero_point')} has a zero point of 0, which GPTQ's first version cannot hold. "
                "Its writers spoil the neighbouring ones in different ways, and the config does not say which this was"
            )
        return codes.mT - 2 ** (bits - 1)
