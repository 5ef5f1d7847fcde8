"""The row-wise and the column-wise copy of a tensor, which the products of a backward pass need."""

import torch

from fewbits._ops.cast.cast_transpose import Copies, To, copy_matrices
from fewbits._ops.cast.hadamard import rotated
from fewbits._ops.cast.quantize import dequantize
from fewbits._ops.core.operands import Source


def copies(
    x: Source,
    rows: To,
    columns: To,
    *,
    sums: bool = False,
    amax: bool = False,
    hadamard: bool = False,
    stochastic: bool = False,
    generator: torch.Generator | None = None,
) -> Copies:
    """Whichever of the four are asked for, from one read of x where the scales are given or have small blocks.

    With `hadamard` the column-wise copy is of x with zero rows up to a multiple of 16, each 16 rows transformed by one
    orthogonal matrix. With `stochastic` both copies round at random, from `generator` or the device's default one.

    x is a matrix or a stack. For [E, N, K] the column-wise copy is [E, K, N], and each matrix has its own sums and
    computed global scale.
    """
    apart = hadamard and columns is not None
    made = copy_matrices(
        x, rows, None if apart else columns, sums=sums, amax=amax, stochastic=stochastic, generator=generator
    )
    if not apart:
        return made
    values = x if isinstance(x, torch.Tensor) else dequantize(x)
    turned = copy_matrices(rotated(values), None, columns, stochastic=stochastic, generator=generator).columns
    return Copies(made.rows, turned, made.sums, made.amax)
