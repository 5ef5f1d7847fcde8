"""The arguments of a launch that each call fills in."""

import struct
from dataclasses import dataclass

import torch

from fewbits._kernels.problems import Strided


@dataclass(frozen=True)
class Pointer:
    """The address of the call's tensor number `slot`, typed as `layout.dtype`. If that is empty, null."""

    slot: int
    layout: Strided

    @property
    def dtype(self) -> torch.dtype:
        return self.layout.dtype

    # Triton specialises a kernel on these two, as it would on a tensor's.
    def data_ptr(self) -> int:
        return 0 if self.layout.aligned else self.dtype.itemsize

    def ptr_range(self) -> int:
        return self.layout.span * self.dtype.itemsize


@dataclass(frozen=True)
class Boxed(Pointer):
    """The base of a tensor descriptor that only a kernel's own PTX uses, so that its box causes no compilation."""

    rows: int
    fetched: int  # the bytes that L2 fetches at once: 128 or 256


@dataclass(frozen=True)
class Number:
    """The call's argument number `slot`, a Python float. The kernel gets the bits of that float64 as an int64."""

    slot: int


_as_double, _from_int64 = struct.Struct("d").pack, struct.Struct("q").unpack


def bits_of_number(number: float) -> int:
    return _from_int64(_as_double(number))[0]
