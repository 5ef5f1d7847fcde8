"""The types that quantized elements are stored in."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F


@dataclass(frozen=True)
class Element:
    """A small floating-point type or an integer type."""

    name: str
    dtype: torch.dtype
    storage: str  # a key of `_ir.VALUE_TYPES`
    bits: int
    min: float
    max: float
    # Of floating types alone:
    mantissa_bits: int = 0
    bias: int = 0
    max_code: int = 0  # the code of `max`; those above it are infinity or NaN
    has_infinity: bool = False

    @property
    def is_integer(self) -> bool:
        return self.mantissa_bits == 0

    @property
    def packed(self) -> bool:
        """Whether there are two to a byte along the last axis, the even element in the low nibble."""
        return self.bits == 4


ELEMENTS = {
    element.name: element
    for element in (
        Element("e4m3", torch.float8_e4m3fn, "e4m3", 8, -448.0, 448.0, 3, 7, 0x7E),
        Element("e5m2", torch.float8_e5m2, "e5m2", 8, -57344.0, 57344.0, 2, 15, 0x7B, True),
        Element("e2m1", torch.uint8, "e2m1", 4, -6.0, 6.0, 1, 1, 0x7),
        Element("int4", torch.uint8, "int4", 4, -8, 7),
        Element("uint4", torch.uint8, "uint4", 4, 0, 15),
        Element("int8", torch.int8, "int8", 8, -128, 127),
        Element("uint8", torch.uint8, "uint8", 8, 0, 255),
        Element("int16", torch.int16, "int16", 16, -32768, 32767),
        Element("uint16", torch.uint16, "uint16", 16, 0, 65535),
        Element("bits16", torch.bits16, "uint16", 16, 0, 65535),
        Element("int32", torch.int32, "int32", 32, -(2**31), 2**31 - 1),
    )
}
_STAND_INS = {
    torch.float8_e4m3fn: torch.uint8,
    torch.float8_e5m2: torch.uint8,
    torch.float8_e8m0fnu: torch.uint8,
    torch.uint16: torch.int16,
    torch.bits16: torch.int16,
}
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def raw(tensor: torch.Tensor) -> torch.Tensor:
    """A view in a dtype that PyTorch can gather, join, copy and pickle on every device.

    A tensor that needs a gradient stays as it is, since a view as integers would drop that silently.
    """
    return tensor.view(_STAND_INS[tensor.dtype]) if tensor.dtype in _STAND_INS and not tensor.requires_grad else tensor


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_INTEGER_OF_SIZE[tensor.itemsize])


def pack(nibbles: torch.Tensor) -> torch.Tensor:
    """Two uint8 codes to a byte. The unused half of an odd row's last byte is 0."""
    nibbles = F.pad(nibbles, (0, nibbles.shape[-1] % 2))
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)


def unpack(data: torch.Tensor, length: int) -> torch.Tensor:
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)[..., :length]
