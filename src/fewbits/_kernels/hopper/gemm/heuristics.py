"""The cost model that chooses a Hopper GEMM's tile and split.

Times are nanoseconds. `python -m benchmarks.tune` shows how far the choice is from the best.
"""

from functools import lru_cache
from math import ceil, inf
from typing import NamedTuple

from fewbits._kernels.common.gemm.split_k import MAX_SPLITS
from fewbits._kernels.hopper.gemm.tile_configs import CLUSTERS, DECODING_TILES, STORED_TILES, Choice, Kernel, Tile

OF_PEAK = 0.96  # the part of the memory's peak that long reads reach
SHORT_RUNS = 0.11  # how much longer it takes to read 128 bytes of each row at a time
READ_APART = 0.54  # how much longer weights take where several clusters read them
IDLE_GAIN = 0.39  # of a step's time, if the other processors were all idle
OVERLAP = 5.1  # the norm that adds the times of arithmetic and memory. They overlap least when they are alike.
LAST_WRITE = 8.5  # for each column of a staged tile that no other follows
HALF_TILE = 0.65  # the time of a tile that has rows for only one of its two warpgroups
UNEVEN_END = 0.25  # of a tile's time, for which a grouped product waits on its last processor
MOST_ROWS_ALONE = 512  # for tiles of one warpgroup, whose times leave out the traffic in L2 of many rows
MOST_KERNELS = 8  # for all the row counts of one weight
# Whatever can take 64 rows can take fewer, and whatever can take the last can take any number above 64.
SAMPLE_ROWS = (16, 32, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 1 << 20)


class Work(NamedTuple):
    groups: int  # 0 for a dense product
    rows: int  # of a typical group
    columns: int  # of each weight
    weights: int
    steps: int
    row_bytes: int  # of a weight
    decodes: bool
    processors: int
    bytes_per_ns: int


def tiles(work: Work) -> list[Tile]:
    """Any group may turn out to be large, so a grouped product takes only tiles with two warpgroups."""
    offered = [tile for tile in (DECODING_TILES if work.decodes else STORED_TILES) if tile.weights == work.weights]
    if work.groups:
        return [tile for tile in offered if tile.warpgroups == 2]
    if work.decodes:
        return offered
    return [tile for tile in offered if _takes(tile, work.rows)]


def _takes(tile: Tile, rows: int) -> bool:
    if tile.swapped:
        return rows <= tile.rows
    return rows <= MOST_ROWS_ALONE if tile.warpgroups == 1 else rows > 64


def choices(work: Work) -> list[Choice]:
    """K is split only to occupy idle processors."""
    return [Choice(tile, splits) for tile in tiles(work) for splits in (1, *_splits(work, tile))]


def _splits(work: Work, tile: Tile) -> list[int]:
    if work.groups:
        return []
    count = tile_count(work, tile)
    if work.decodes:
        powers = [1 << bits for bits in range(1, MAX_SPLITS.bit_length())]
        return [each for each in powers if count * each <= work.processors and 2 * each <= work.steps]
    stages = ceil(work.steps / tile.steps)
    return [
        each
        for each, part in CLUSTERS.items()
        if count * each <= work.processors * part and (each - 1) * ceil(stages / each) < stages
    ]


def tile_count(work: Work, tile: Tile) -> int:
    return max(work.groups, 1) * ceil(work.rows / tile.rows) * ceil(work.columns / tile.columns)


def estimate(work: Work, choice: Choice) -> float:
    """The time beyond the launch."""
    (tile, splits), (groups, M, N, weights, steps, row_bytes, decodes, processors, bytes_per_ns) = choice, work
    half = not tile.swapped and tile.rows == 128 and M <= 64
    programs = tile_count(work, tile) * splits
    waves = ceil(programs / processors)
    idle = 0 if decodes else 1 - programs / (waves * processors)
    step = tile.step_ns * (HALF_TILE if half else 1) * (1 - IDLE_GAIN * idle)
    compute = waves * ceil(steps / splits) * step + (waves - 1) * tile.finish_ns
    slowdown = 1 if groups or decodes else 1 + SHORT_RUNS / tile.steps
    w_rows = N * weights * (1 + READ_APART * (splits > 1 and tile.rows < M and not decodes))
    memory = max(groups, 1) * ((M + w_rows) * row_bytes + 2 * M * N) / (OF_PEAK * bytes_per_ns) * slowdown
    # A ticket costs two trips to L2, and the last program reads the other parts one after another.
    joining = 1200 + splits * tile.rows * tile.width / 8 if decodes else 89 * splits + tile.rows * tile.width / 11
    ending = tile.finish_ns + LAST_WRITE * tile.width * tile.staged + (UNEVEN_END * steps * step if groups else 0)
    return (compute**OVERLAP + memory**OVERLAP) ** (1 / OVERLAP) + ending + joining * (splits > 1)


@lru_cache(4096)
def shortlist(work: Work, usable: frozenset[Choice]) -> frozenset[Choice]:
    """The choices for a weight, whatever its rows. The kernels that are missed least go until few are left."""
    samples = []
    for rows in SAMPLE_ROWS:
        sample = work._replace(rows=rows)
        timed = sorted((estimate(sample, each), each.kernel) for each in choices(sample) if each in usable)
        samples.append([(time / timed[0][0], kernel) for time, kernel in timed])

    def loss(kernels: set[Kernel]) -> float:
        return sum(next((time for time, kernel in timed if kernel in kernels), inf) for timed in samples)

    kept = {timed[0][1] for timed in samples}
    while len(kept) > MOST_KERNELS:
        kept = min((kept - {kernel} for kernel in sorted(kept)), key=loss)
    return frozenset(each for each in usable if each.kernel in kept)
