"""The row-wise and the column-wise copy of a tensor, which the products of a backward pass need."""

from typing import NamedTuple

import torch

from fewbits._formats import Format
from fewbits._ops.hadamard import rotated
from fewbits._ops.quantize import _quantize, dequantize
from fewbits._ops.sources import Source
from fewbits._qtensor import Calibrated, QTensor


class Copies(NamedTuple):
    rows: QTensor | None  # of x
    columns: QTensor | None  # of `x.flatten(0, -2).mT`, with contiguous rows that start on 16-byte boundaries
    sums: torch.Tensor | None  # [columns] in f32: of each column, before any rounding
    amax: torch.Tensor | None  # 0-d in f32: the largest magnitude that is finite


def copies(
    x: Source,
    rows: Format | Calibrated | None,
    columns: Format | Calibrated | None,
    *,
    sums: bool = False,
    amax: bool = False,
    hadamard: bool = False,
    stochastic: bool = False,
    generator: torch.Generator | None = None,
) -> Copies:
    """Whichever of the four are asked for, from one read of x unless a computed scale covers more than a tile.

    With `hadamard` the column-wise copy is of x with zero rows up to a multiple of 16, each 16 rows transformed by one
    orthogonal matrix. With `stochastic` both copies round at random, from `generator` or the device's default one.
    """
    values = x if isinstance(x, torch.Tensor) else dequantize(x)
    matrix = values.reshape(-1, x.shape[-1])
    return Copies(
        rows and _quantize((values,), rows, None, stochastic=stochastic, generator=generator)[0],
        columns
        and _quantize(
            ((rotated(matrix) if hadamard else matrix).mT,), columns, None, stochastic=stochastic, generator=generator
        )[0],
        matrix.float().sum(0) if sums else None,
        matrix.float().abs().nan_to_num(0, 0).amax() if amax else None,
    )
