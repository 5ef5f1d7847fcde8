"""The row-wise and the column-wise copy of a tensor, which the products of a backward pass need."""

import math

import torch

from fewbits._ops.copying import Copies, To, copy_matrices
from fewbits._ops.hadamard import rotated
from fewbits._ops.quantize import dequantize, quantize_to
from fewbits._ops.sources import Source

__all__ = ["Copies", "copies"]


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
    stacked: bool = False,
) -> Copies:
    """Whichever of the four are asked for, from one read of a matrix where the scales are computed for small blocks.

    With `hadamard` the column-wise copy is of x with zero rows up to a multiple of 16, each 16 rows transformed by one
    orthogonal matrix. With `stochastic` both copies round at random, from `generator` or the device's default one.

    The leading axes of x count as rows, unless it is `stacked`. It is then [E, N, K], the column-wise copy is
    [E, K, N], and each matrix has its own sums and computed global scale.
    """
    rank = len(x.shape)
    if rank != 3 if stacked else rank == 0:
        raise ValueError(f"x has shape {tuple(x.shape)}; it must have {'three axes' if stacked else 'an axis'}")
    if rank != 2 and not stacked:
        first = None if rows is None else quantize_to(x, rows, None, stochastic, generator)
        matrix = _values(x).reshape(math.prod(x.shape[:-1]), x.shape[-1])
        rest = copies(
            matrix, None, columns, sums=sums, amax=amax, hadamard=hadamard, stochastic=stochastic, generator=generator
        )
        return Copies(first, rest.columns, rest.sums, rest.amax)
    apart = hadamard and columns is not None
    made = copy_matrices(
        x, rows, None if apart else columns, sums=sums, amax=amax, stochastic=stochastic, generator=generator
    )
    if not apart:
        return made
    turned = copy_matrices(rotated(_values(x)), None, columns, stochastic=stochastic, generator=generator).columns
    return Copies(made.rows, turned, made.sums, made.amax)


def _values(x: Source) -> torch.Tensor:
    return x if isinstance(x, torch.Tensor) else dequantize(x)
