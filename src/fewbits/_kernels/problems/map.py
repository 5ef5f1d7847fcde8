"""What a backend is asked by an elementwise operation."""

from typing import NamedTuple

from fewbits._ir import Program, tensors_of
from fewbits._kernels.problems.tensors import Access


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
