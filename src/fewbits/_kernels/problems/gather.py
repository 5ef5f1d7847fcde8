"""What a backend is asked for the input of a layer whose groups are scattered over its rows."""

from typing import NamedTuple

from fewbits._kernels.problems import Strided

LONGEST_ROW = 1 << 16  # in bytes: a CTA holds one in shared memory


class Gather(NamedTuple):
    """`result[i] = x[i][order]`, or with experts `result[i * choices + j] = x[i][order[experts[i, j]]]`.

    The plan runs on the tensors that it has, in this order. An expert out of range takes the nearest.
    """

    x: Strided  # [rows, K]
    order: Strided  # [E, K], where E is 1 without experts
    experts: Strided | None  # [rows, choices]
    result: Strided  # contiguous
