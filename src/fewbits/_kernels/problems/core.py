"""What every operation's problem is made of: tensors without their memory, a `Map` over them, and the `Plan`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fewbits._ir import Program, tensors_of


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


def strided(tensor: torch.Tensor) -> Strided:
    return Strided(tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() % 16 == 0)


class Access(NamedTuple):
    """How a `Map` reaches into a tensor: element (i, j, ...) is at `i // blocks[0] * strides[0] + ...`.

    So a grid of scales has its format's blocks, a broadcast axis is one block, and 4-bit data has blocks of 2
    along the last axis, however long that is. Any other axis that is one block has its size in `blocks`, and
    stride 0.
    """

    layout: Strided  # of the tensor as it is stored
    storage: str  # a key of `VALUE_TYPES`
    blocks: tuple[int, ...]
    strides: tuple[int, ...]


class Map(NamedTuple):
    """A program to run at every element of a shape that is not empty.

    Quantize, dequantize, `glu` and the norms are all this. The plan runs on the tensors and then the numbers.
    What is stored to a tensor is the same for all the elements that share a place in it. 4-bit data is the
    exception, where the unused half of a row's last byte becomes 0.

    A backend is given no `tensor_max`, and no `block_max` that it has said it cannot hold. Its `blocks` are
    even, or 1, or the whole axis, along the last axis wherever 4-bit data is stored.
    """

    shape: tuple[int, ...]
    blocks: tuple[int, ...]  # of `block_max` and `store_max`; without those, of the scales that matter most
    tensors: tuple[Access | None, ...]  # None for one that the program does not use
    numbers: int
    program: Program

    def uses(self, op: str) -> bool:
        return op in [step.op for step in self.program]

    def without_unused(self) -> "Map":
        used = tensors_of(self.program)
        return self._replace(tensors=tuple(tensor if i in used else None for i, tensor in enumerate(self.tensors)))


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


def in_sequence(plans: Sequence[Plan], given: int, scratch: Sequence[Strided], zeroed: Sequence[int] = ()) -> Plan:
    """One plan, described as the first, that runs them all.

    It supplies contiguous `scratch` tensors after the first `given` arguments, and clears the slots in `zeroed`.
    """
    plans = [each for each in plans if each is not NOTHING_TO_DO]
    first = plans[0] if plans else NOTHING_TO_DO
    if len(plans) < 2 and not scratch and not zeroed:
        return first
    made = [(torch.zeros if slot in zeroed else torch.empty, t.shape, t.dtype) for slot, t in enumerate(scratch, given)]
    cleared = [slot for slot in zeroed if slot < given]

    def run(*arguments: Any) -> None:
        device = arguments[0].device
        tensors = [make(shape, dtype=dtype, device=device) for make, shape, dtype in made]
        for slot in cleared:
            arguments[slot].zero_()
        for each in plans:
            each.run(*arguments[:given], *tensors, *arguments[given:])

    return replace(
        first,
        kernel=" + ".join(each.kernel for each in plans) or first.kernel,
        run=run,
        workspace=sum(t.span * t.dtype.itemsize for t in scratch) + max((each.workspace for each in plans), default=0),
        launches=tuple(launch for each in plans for launch in each.launches),
    )
