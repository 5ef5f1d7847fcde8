"""What a backend is asked by a cast-transpose, which quantizes a matrix and its transpose from one read."""

from typing import NamedTuple

from fewbits._formats import WHOLE
from fewbits._kernels.problems import Map


class Copy(NamedTuple):
    """How one copy is written. A maximum that covers a whole matrix has been found already, and is loaded."""

    stores: Map  # over the copy's own shape, with the value as its `accumulator`: the data, and then the parameters
    blocks: tuple[int, ...]  # the format's along each axis, however short that is
    length: int  # how many elements each row of the data has room for

    @property
    def has_one_scale(self) -> bool:
        return self.blocks[-2:] == (WHOLE, WHOLE)


class CastTranspose(NamedTuple):
    """The maps have the same tensors and numbers, and two axes or, for a stack of matrices, three."""

    source: Map  # its last instruction is an element in f32
    rows: Copy | None
    columns: Copy | None
    alike: bool  # whether the elements of the two copies are known to be the same
    plain: tuple[Map, ...]  # the copies as maps that compute their own values
    sums: int | None  # the number of a contiguous f32 tensor: for each matrix and row of tiles, the columns' sums
    amax: int | None  # that of an f32, which is raised to the largest finite magnitude
