"""Choosing the reducing kernel's tile, and among how many programs to split the reduced axes."""

import math
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from fewbits._kernels.problems import Map
from fewbits._kernels.problems.axes import leading_tensor
from fewbits._kernels.runtime.target import Target

THREADS, MOST_THREADS = 128, 512
# On an H200, memory is busiest when each processor has this many threads, all running from the start, and each asks for
# 8 vectors of 16 bytes before it waits. Twice the threads took up to a quarter longer.
RESIDENT_THREADS, VECTORS = 1024, 8
LINE = 8  # the vectors in a line of the cache
LEAST_STEPS = 2  # of a split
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
    vector, length = 16 // work.itemsize, next_power_of_2(work.reduced)
    if not work.runs_along_reduced:
        return _down_columns(work, target, vector)
    if length <= THREADS * vector:
        return Tiling(THREADS * 4 * vector // length, length, 1, THREADS, 1)
    kept = 1 if work.kept == 1 else lanes
    threads = min(max(length // (4 * vector), THREADS), MOST_THREADS // max(kept // 2, 1))
    unroll = 2 if kept > 1 and threads == MOST_THREADS else VECTORS // max(kept, 2)
    return split(Tiling(kept, threads * vector, unroll, threads, 1), work, target)


def _down_columns(work: Work, target: Target, vector: int) -> Tiling:
    """Threads share a column only as far as they must for there to be enough of them."""
    length, unroll = next_power_of_2(work.reduced), VECTORS // max(vector // 8, 1)

    def tiled(threads: int, width: int) -> Tiling:
        size = threads * vector
        kept = min(next_power_of_2(work.kept), max(width * vector, size // cdiv(length, unroll)))
        return split(Tiling(kept, min(size // kept, length), unroll, threads, 1), work, target)

    if length >= LINE * unroll and 2 * work.kept >= target.num_sms * RESIDENT_THREADS * vector // LINE:
        return tiled(THREADS // 2, LINE)._replace(splits=1)  # columns enough, and small programs end closer together
    if (wide := tiled(THREADS, 2 * LINE)).splits == 1:
        return wide
    # One program combines a tile's splits while the others are idle, so they must be few.
    return narrow if (narrow := tiled(THREADS, LINE)).splits <= 32 else tiled(MOST_THREADS, LINE)


def ordered_tiling(work: Work) -> Tiling:
    """All that decides the order of a sum follows from the reduced length alone."""
    reduced = min(next_power_of_2(work.reduced), ORDERED_LENGTH)
    splits = min(cdiv(work.reduced, reduced * ORDERED_STEPS), MOST_SPLITS)
    return Tiling(THREADS * 32 // reduced, reduced, 1, THREADS, splits)


def split(whole: Tiling, work: Work, target: Target) -> Tiling:
    """With as many splits as can all run at once, none of them idle."""
    whole = whole._replace(unroll=min(whole.unroll, next_power_of_2(cdiv(work.reduced, whole.reduced))))
    steps, programs = whole.steps(work), target.num_sms * RESIDENT_THREADS // whole.threads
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
