"""What a backend is asked, which is a problem, and what it answers, which is a `Plan`.

A problem holds everything about a call but the addresses and the run-time numbers. A plan is a pure function of it and
the target. `Operation` keeps plans under the call, the options and the tensors' layouts, from which both follow.

Here are the two problems that all operations build on, `Map` and `Gemm`. Any other has a file of its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fewbits._formats import Format
from fewbits._ir import Program, tensors_of

K_GROUP_UNIT = 128  # every kernel's step along K divides it
INT32_K = 1 << 17  # from this K on, a sum of products of int8 can overflow int32


def cdiv(size: int, unit: int) -> int:
    """Triton's own, like its `next_power_of_2`, takes microseconds when it is called from the host."""
    return -(-size // unit)


def next_power_of_2(size: int) -> int:
    return size and 1 << (size - 1).bit_length()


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

    def is_aligned(self, axis: int) -> bool:
        """Whether each run along that axis is dense, and starts on a 16-byte boundary."""
        run = 16 // self.layout.dtype.itemsize
        return self.layout.aligned and self.strides[axis] == 1 and not any(each % run for each in self.strides[:axis])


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


class Operand(NamedTuple):
    """One side of a GEMM: a plain tensor, a QTensor, or a `fuse`, which has no `data`.

    `value` says what any of them means. A backend may use the parts instead, and apply scales to partial sums.
    """

    value: Program  # its last instruction is an element in f32. That of a `fuse` is already rounded to `dtype`
    dtype: torch.dtype | None  # None for a QTensor
    format: Format | None = None
    # The numbers of its tensors.
    data: int | None = None
    scale: int | None = None
    zero_point: int | None = None
    global_scale: int | None = None


class Groups(NamedTuple):
    """Which rows each matrix of w multiplies. On a GPU the tensor may hold any values, and they are clamped.

    With `along_k`, as in wgrad, each group has all of its own rows, and the tensor holds the int32 ends of their ranges
    of K instead. They are clamped, and rounded down to multiples of `K_GROUP_UNIT`. For an empty range, `rest` runs.
    """

    tensor: int  # its number. It is int32 or int64, and varies along the axis of groups alone
    masked: bool  # whether it counts each group's own rows, or holds the ends of groups that share one set of rows
    expected_rows: int  # of one group
    along_k: bool = False  # which implies `masked`


class Gemm(NamedTuple):
    """The products of x with one w or a pair, dense or grouped, and a program to run at every element of them.

    The plan runs on the tensors and then the numbers. Every `Access` has three axes: (group, row, k) in an
    operand, and (group, row, column) in the epilogue. No size is 0, and a dense GEMM is one group. Where groups
    share their rows, a row is numbered among all of them.

    The operands of a pair have the same format and dtype. Where neither x nor w is a QTensor they have one dtype.
    """

    shape: tuple[int, int, int]  # groups, rows, and the columns of the result
    k: int
    x: Operand
    w: tuple[Operand, ...]
    groups: Groups | None
    tensors: tuple[Access | None, ...]
    numbers: int
    epilogue: Program  # it reads each product as an `accumulator`. Its only reduction is `block_max`
    block: int  # the columns of one row that `block_max` covers: 16, 32, 64 or 128, or 0 if there is none
    rest: Program = ()  # to run, as if in the last group, at the shared rows that are in no group

    def access(self, tensor: int | None) -> Access:
        access = None if tensor is None else self.tensors[tensor]
        assert access is not None
        return access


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
