"""TransformerEngine's Hadamard transform, which spreads an outlier over the 16 rows that share a scale."""

import torch
import torch.nn.functional as F

from fewbits._fusion import fuse
from fewbits._ops.cast.dequantize import dequantize

SIZE = 16
SIGNS = "+++-+------+-+--"


def rotated(x: torch.Tensor) -> torch.Tensor:
    """In float32, with zero rows up to a multiple of 16: each 16 rows times the signs and then Sylvester's H16 / 4."""
    *leading, rows, columns = x.shape
    groups = (rows + SIZE - 1) // SIZE
    if torch.compiler.is_compiling() or rows % SIZE:  # the question would be a guard
        x = F.pad(x, (0, 0, 0, groups * SIZE - rows))
    x = x.reshape(*leading, groups, SIZE, columns)
    places = torch.arange(SIZE, dtype=torch.float32, device=x.device)[:, None]
    result = dequantize(fuse(_butterflies, places, *x.split(1, -2)))
    return result.view(*leading, groups * SIZE, columns)


def _butterflies(place: torch.Tensor, *rows: torch.Tensor) -> torch.Tensor:
    """Each bit of a result's place says whether one level adds or subtracts."""
    terms = [row * (0.25 if sign == "+" else -0.25) for row, sign in zip(rows, SIGNS, strict=True)]
    while len(terms) > 1:
        half = torch.floor(place * 0.5)
        sign, place = 1.0 - 2.0 * (place - 2.0 * half), half
        terms = [terms[i] + sign * terms[i + 1] for i in range(0, len(terms), 2)]
    return terms[0]
