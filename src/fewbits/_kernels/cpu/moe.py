"""The steps of a `Dispatch` and a `Combine` that a `Map` cannot do.

Each row that they move is also multiplied by a whole matrix, so they take a small share of a layer's time, on one
thread.
"""

import numba
import numpy
import torch

_compiled = numba.njit(nogil=True, error_model="numpy")
_SUMMED_AS = {torch.bfloat16: torch.int16, torch.float32: torch.float32}


@_compiled
def _sort(index: numpy.ndarray, places: numpy.ndarray, offs: numpy.ndarray) -> None:
    for expert in range(offs.size):
        offs[expert] = 0
    for expert in index:
        if 0 <= expert < offs.size:
            offs[expert] += 1
    total = 0
    for expert in range(offs.size):
        offs[expert], total = total, total + offs[expert]
    for pair in range(index.size):
        places[pair] = index.size
        if 0 <= index[pair] < offs.size:
            places[pair] = offs[index[pair]]
            offs[index[pair]] += 1  # from the expert's first row to the one after its last


@_compiled
def _scatter(rows: numpy.ndarray, places: numpy.ndarray, target: numpy.ndarray) -> None:
    for token in range(places.shape[0]):
        for place in places[token]:
            if place < places.size:
                for column in range(rows.shape[1]):
                    target[place, column] = rows[token, column]


@_compiled
def _combine(rows: numpy.ndarray, places: numpy.ndarray, weights: numpy.ndarray, sums: numpy.ndarray) -> None:
    for token in range(places.shape[0]):
        total = sums[token]
        for choice in range(places.shape[1]):
            if places[token, choice] < rows.shape[0]:
                row, weight = rows[places[token, choice]], weights[token, choice]
                for column in range(total.size):
                    if rows.itemsize == 2:
                        total[column] += weight * numpy.int32(numpy.int32(row[column]) << 16).view(numpy.float32)
                    else:
                        total[column] += weight * numpy.float32(row[column])


def sort_pairs(index: torch.Tensor, places: torch.Tensor, offs: torch.Tensor) -> None:
    _sort(index.long().contiguous().numpy().ravel(), places.numpy().ravel(), offs.numpy())


def scatter_rows(rows: torch.Tensor, places: torch.Tensor, target: torch.Tensor) -> None:
    _scatter(rows.numpy(), places.numpy(), target.numpy())


def combine_rows(rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    sums = torch.zeros(len(places), rows.shape[1], dtype=torch.float32, device="cpu")
    rows = rows.detach().view(_SUMMED_AS[rows.dtype]) if rows.dtype in _SUMMED_AS else rows.detach().float()
    _combine(rows.numpy(), places.numpy(), weights.detach().float().contiguous().numpy(), sums.numpy())
    return sums
