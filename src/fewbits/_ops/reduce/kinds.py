"""Each kind of `reduce`, as one of the few that backends have, with a program before it and another after."""

from typing import NamedTuple

import torch

from fewbits._ir import Node, apply, where

BITWISE = ("and", "or", "xor")
EXTREMES = ("min", "max", "nanmin", "nanmax", "absmax")
KINDS = ("sum", "prod", "mean", *EXTREMES, *BITWISE)
# Programs have no uint32, so its bits are loaded and stored as int32.
INTEGERS = {
    torch.int8: "int8",
    torch.uint8: "uint8",
    torch.int16: "int16",
    torch.uint16: "uint16",
    torch.int32: "int32",
    torch.uint32: "int32",
}
_SIGN = -1 << 31


class Kind(NamedTuple):
    """A kind of reduction of one dtype."""

    name: str
    dtype: torch.dtype

    @property
    def is_integer(self) -> bool:
        return self.dtype in INTEGERS

    @property
    def basic(self) -> str:
        """The kind that a backend is given."""
        name = {"mean": "sum", "absmax": "max"}.get(self.name, self.name)
        return name.removeprefix("nan") if self.is_integer else name

    @property
    def result_dtype(self) -> torch.dtype:
        """The magnitude of the least integer does not fit its own dtype, any more than a sum does."""
        return torch.int64 if self.is_integer and self.name in ("sum", "prod", "absmax") else self.dtype

    @property
    def _flips_sign(self) -> bool:
        """With the top bit flipped, uint32 orders as int32 does."""
        return self.dtype == torch.uint32 and self.name in EXTREMES

    def term(self, loaded: Node) -> Node:
        if not self.is_integer:
            return abs(loaded) if self.name == "absmax" else loaded
        if self._flips_sign:
            return loaded ^ _SIGN
        if self.name in ("sum", "prod") or (self.name, self.dtype) == ("absmax", torch.int32):
            loaded = self.widened(loaded)
        return abs(loaded) if self.name == "absmax" else loaded

    def value(self, total: Node, count: int) -> Node:
        """What the backend's result stands for: f32, or i64 unless that would only be narrowed again."""
        if self.name == "mean":
            return total / count
        return self.widened(total ^ _SIGN if self._flips_sign else total) if self.dtype == torch.uint32 else total

    def widened(self, value: Node) -> Node:
        return value.to("i64") & 0xFFFFFFFF if (self.dtype, value.type) == (torch.uint32, "i32") else value.to("i64")

    def join(self, value: Node, init: Node) -> Node:
        """With `init` as one more element."""
        op = {"sum": "add", "prod": "mul"}.get(self.basic, self.basic)
        init = abs(init) if self.name == "absmax" else init
        if not op.startswith("nan"):
            return apply(op, value, init)
        both = where(apply("ne", init, init), value, apply(op[3:], value, init))
        return where(apply("ne", value, value), init, both)

    def narrow(self, rounds_sums: bool) -> str | None:
        """The storage in which partial results of a plain tensor may travel."""
        if self.dtype.itemsize > 2 or not (rounds_sums or self.name in EXTREMES + BITWISE):
            return None
        if not self.is_integer:
            return "f16" if self.dtype == torch.float16 else "bf16"
        return f"uint{8 * self.dtype.itemsize}" if self.name == "absmax" else INTEGERS[self.dtype]
