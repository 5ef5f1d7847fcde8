"""What a backend is asked, and what it answers.

A problem holds everything about a call but the addresses. It is hashable and is the key under which its
plan is cached, so a plan cannot depend on something that the key leaves out.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fewbits._formats import Format


class Strided(NamedTuple):
    """A tensor without its memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool  # whether it starts on a 16-byte boundary

    @property
    def span(self) -> int:
        """The elements from its first to its last, gaps included."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def view(self, tensor: torch.Tensor) -> torch.Tensor:
        """The memory that starts where `tensor` does, in this layout."""
        return tensor.as_strided(self.shape, self.strides)


def strided(tensor: torch.Tensor) -> Strided:
    return Strided(tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() % 16 == 0)


class Quantize(NamedTuple):
    """Its plan runs on (x, data, scale). It writes `data`, and `scale` too unless that is given."""

    x: Strided
    data: Strided
    scale: Strided
    format: Format
    given: bool


class Dequantize(NamedTuple):
    """Its plan runs on (data, scale, out)."""

    data: Strided
    scale: Strided
    out: Strided
    format: Format


class Operand(NamedTuple):
    """One side of a product. A plain tensor has neither scale nor format."""

    data: Strided
    scale: Strided | None = None
    format: Format | None = None


class Gemm(NamedTuple):
    """out = x @ w.T + bias. Its plan runs on (x, x_scale, w, w_scale, bias, out), with None for what is absent.

    A backend gets matrices that are not empty. Blocks along K are whole rows or multiples of 32.
    """

    x: Operand
    w: Operand
    bias: Strided | None
    out: Strided


@dataclass(frozen=True)
class Plan:
    """How a backend will solve a problem.

    `run` may take only their addresses from its tensors: batch axes are flattened in the problem alone.
    """

    backend: str
    kernel: str
    tiles: dict[str, int]
    reason: str
    run: Callable[..., None]
    workspace: int = 0  # bytes allocated for each call
    launches: tuple[Any, ...] = ()  # the GPU kernels that `run` launches, which compile without a GPU

    def because(self, cause: str) -> "Plan":
        return replace(self, reason=f"{cause}; {self.reason}")


NOTHING_TO_DO = Plan("none", "none", {}, "the result is empty", lambda *tensors: None)
