"""Choosing the reducing kernel's tile, and among how many programs to split the reduced axes."""

import math
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from fewbits._kernels.axes import leading_tensor
from fewbits._kernels.problems import Map
from fewbits._kernels.shared.target import Target

THREADS = 128
VECTORS = 4  # of 16 bytes, that a thread asks for in one step
WIDTH = 32  # vectors across a tile where memory runs along the kept axes
PROGRAMS = 8  # for each processor, below which the reduced axes are split
LEAST_STEPS = 4  # of a split
MOST_SPLITS = 1024
ORDERED_LENGTH, ORDERED_STEPS = 256, 64  # of a tile and of a split, where the order must be the same in every layout


class Work(NamedTuple):
    kept: int
    reduced: int
    runs_along_reduced: bool  # whether the innermost axis of the leading tensor is reduced
    itemsize: int
    vector: int  # the elements that one load of that tensor fetches


class Tiling(NamedTuple):
    kept: int
    reduced: int
    unroll: int
    threads: int
    splits: int

    def steps(self, work: Work) -> int:
        """Those of each split."""
        return cdiv(work.reduced, self.reduced * self.unroll * self.splits)


def work_of(terms: Map, reduced: tuple[bool, ...]) -> Work:
    counts = [
        math.prod(size for size, gone in zip(terms.shape, reduced, strict=True) if gone is each)
        for each in (False, True)
    ]
    if (tensor := leading_tensor(terms)) is None:
        return Work(counts[0], counts[1], True, 4, 1)
    inner = min(range(len(reduced)), key=lambda axis: (tensor.strides[axis] or math.inf, -terms.shape[axis]))
    itemsize, others = tensor.layout.dtype.itemsize, tensor.strides[:inner] + tensor.strides[inner + 1 :]
    dense = tensor.layout.aligned and (tensor.blocks[inner], tensor.strides[inner]) == (1, 1)
    vector = math.gcd(max(16 // itemsize, 1), terms.shape[inner], *others) if dense else 1
    return Work(counts[0], counts[1], reduced[inner], itemsize, vector)


def tiling(work: Work, target: Target, lanes: int) -> Tiling:
    """`lanes` results are to share a word, so a thread must hold that many."""
    vector, length = 16 if lanes == 4 else min(16 // work.itemsize, 8), next_power_of_2(work.reduced)
    size = THREADS * VECTORS * vector
    if work.runs_along_reduced:
        reduced = min(length, THREADS * vector)
        kept = size // reduced if length <= reduced else 1 if work.kept == 1 else max(lanes, 2)
    else:
        kept = min(next_power_of_2(work.kept), max(WIDTH * vector, size // length))
        reduced = min(length, size // kept)
    return split(
        Tiling(kept, reduced, max(size // (kept * reduced), 1), THREADS, 1), work, PROGRAMS * target.processors
    )


def ordered_tiling(work: Work) -> Tiling:
    """All that decides the order of a sum follows from the reduced length alone."""
    reduced = min(next_power_of_2(work.reduced), ORDERED_LENGTH)
    splits = min(cdiv(work.reduced, reduced * ORDERED_STEPS), MOST_SPLITS)
    return Tiling(THREADS * 32 // reduced, reduced, 1, THREADS, splits)


def split(whole: Tiling, work: Work, programs: int) -> Tiling:
    """With as many splits as come to at most so many programs, none of them idle."""
    whole = whole._replace(unroll=min(whole.unroll, cdiv(work.reduced, whole.reduced)))
    steps = whole.steps(work)
    splits = max(min(programs // cdiv(work.kept, whole.kept), steps // LEAST_STEPS, MOST_SPLITS), 1)
    return whole._replace(splits=cdiv(steps, cdiv(steps, splits)))


def sharing_threads(tiles: Tiling, work: Work, lanes: int) -> int:
    """How many threads share the reduced axis, as Triton lays out a load, or 1 if none holds `lanes` kept places."""
    vector = min(work.vector, max(tiles.kept * tiles.reduced // tiles.threads, 1))
    inner, outer = (tiles.reduced, tiles.kept) if work.runs_along_reduced else (tiles.kept, tiles.reduced)
    across = min(max(inner // vector, 1), tiles.threads)
    down = min(tiles.threads // across, outer)
    if work.runs_along_reduced:
        return across if outer // down >= lanes else 1
    return down if min(vector, inner) >= lanes else 1
