"""Integer codes that are packed into int32 words, the first in the least significant bits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fewbits._checkpoints.conventions.decoders import Expected, Shape, Stored
from fewbits._formats import ELEMENTS, WHOLE, Format, scale_shape, unpack
from fewbits._ops.cast.repack import as_bytes, turned

IN_ORDER, INTERLEAVED = range(8), (0, 2, 4, 6, 1, 3, 5, 7)  # which of eight neighbours each nibble holds


def check_bits(name: str, bits: Any, choices: Sequence[int] = (4, 8)) -> int:
    if type(bits) is not int or bits not in choices:
        listed = " or ".join(map(str, choices))
        raise ValueError(f"{name} is {bits!r}; it must be {listed}, since no other width of these codes is read")
    return bits


def grouped_integers(bits: int, group_size: Any, zero_point: bool) -> Format:
    if type(group_size) is not int or (group_size < 1 and group_size != WHOLE):
        raise ValueError(f"group_size is {group_size!r}; it must be a positive integer, or -1 for whole rows")
    return Format(f"int{bits}", (1, group_size), zero_point=zero_point)


def count_words(codes: int, bits: int) -> int:
    return math.ceil(codes * bits / 32)


def as_signed(data: torch.Tensor, bits: int, columns: int, offset: bool = True) -> torch.Tensor:
    """A QTensor's data. Codes that are offset by half their range differ from signed ones in their top bits."""
    codes = data[..., : math.ceil(columns * bits / 8)]
    codes = codes.bitwise_xor_(0x88 if bits == 4 else 0x80) if offset else codes
    if bits == 4 and columns % 2:
        codes[..., -1] &= 15
    return codes if bits == 4 else codes.view(torch.int8)


def as_integers(words: torch.Tensor, bits: int, count: int, nibbles: Sequence[int] = IN_ORDER) -> torch.Tensor:
    """The unsigned codes along the last axis, as int32."""
    codes = as_bytes(words)
    if bits == 4:
        codes = unpack(codes, 2 * codes.shape[-1])
    if bits == 4 and nibbles != IN_ORDER:
        codes = codes.unflatten(-1, (-1, 8))[..., [nibbles.index(each) for each in IN_ORDER]].flatten(-2)
    return codes[..., :count].int()


@dataclass(frozen=True)
class ByGroup(Stored):
    """A matrix whose scales are [groups, N], and whose zero points are those packed along N."""

    def own_shape(self) -> Shape:
        return self.shards[self._key("scale")].shape[-1], self.shards[self._key("data")].shape[0]

    @property
    def _bits(self) -> int:
        return ELEMENTS[self.scheme.weight.element].bits

    def _expected(self) -> Expected:
        if len(self.shape) != 2:
            raise ValueError(f"{self._called('data')} stands for all experts; each must have tensors of its own")
        found, (rows, groups) = super()._expected(), scale_shape(self._format, self.shape)
        found["scale"] = found["scale"][0], [(groups, rows)]
        if self.scheme.weight.zero_point or self._has("zero_point"):
            found["zero_point"] = (torch.int32,), [(groups, count_words(rows, self._bits))]
        return found

    def _scale(self) -> torch.Tensor:
        return super()._scale().mT

    def _turned(self, order: torch.Tensor | None, nibbles: Sequence[int] | None = None) -> torch.Tensor:
        return turned(self.shards.borrow(self._key("data")).to(self.device), self._bits, self.shape, order, nibbles)


@dataclass(frozen=True)
class AlongOutputs(ByGroup):
    """4-bit codes as [K, N / 8]."""

    nibbles: Sequence[int] = INTERLEAVED
    offset: bool = True  # whether signed codes are offset by 8, and not in two's complement

    def _expected(self) -> Expected:
        return super()._expected() | {"data": ((torch.int32,), [(self.shape[1], count_words(self.shape[0], 4))])}

    def _in_order(self, order: torch.Tensor | None) -> torch.Tensor:
        return as_signed(self._turned(order, self.nibbles), 4, self.shape[1], self.offset)

    def _zero_point(self) -> torch.Tensor:
        codes = as_integers(self._read("zero_point"), 4, self.shape[0], self.nibbles).mT
        if self.scheme.weight.element == "uint4":
            return codes
        return (codes if self.offset else codes ^ 8) - 8
