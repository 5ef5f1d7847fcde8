"""The cost model that chooses a Hopper GEMM's tile and split.

Times are nanoseconds. `python -m benchmarks.tune` shows how far the choice is from the best.
"""

from functools import lru_cache
from math import ceil, inf
from typing import NamedTuple

from fewbits._kernels.hopper.tiles import CLUSTERS, DECODING_TILES, STORED_TILES, Choice, Kernel, Tile
from fewbits._kernels.shared.split_k import MAX_SPLITS

BYTES_PER_NS = 3050  # of device memory
ROW_NS = 0.9  # for a processor to load one step of one row
HALF_TILE = 0.65  # the time of a tile in which one of two warpgroups has rows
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


def tiles(work: Work) -> list[Tile]:
    """Any group may turn out to be large, so a grouped product takes only tiles with two warpgroups."""
    offered = [tile for tile in (DECODING_TILES if work.decodes else STORED_TILES) if tile.weights == work.weights]
    if work.groups:
        return [tile for tile in offered if tile.warpgroups == 2]
    if work.decodes:
        return offered
    return [t for t in offered if (t.rows >= work.rows if t.swapped else t.warpgroups == 1 or work.rows > 64)]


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
        for each in CLUSTERS
        if count * each <= _clustered(work.processors, each) and (each - 1) * ceil(stages / each) < stages
    ]


def _clustered(processors: int, size: int) -> int:
    """The processors that clusters of a size can occupy. A cluster lies in one GPC, and those come in several sizes."""
    return processors


def tile_count(work: Work, tile: Tile) -> int:
    return max(work.groups, 1) * ceil(work.rows / tile.rows) * ceil(work.columns / tile.columns)


def estimate(work: Work, choice: Choice) -> float:
    """The time beyond the launch."""
    (tile, splits), (groups, M, N, weights, steps, row_bytes, decodes, processors) = choice, work
    half = not tile.swapped and tile.rows == 128 and M <= 64
    loading = ((64 if half else tile.rows) + tile.width) * ROW_NS
    step = max(tile.step_ns * (HALF_TILE if half else 1), loading)
    waves = ceil(tile_count(work, tile) * splits / processors)
    compute = waves * (ceil(steps / splits) * step + tile.finish_ns)
    memory = max(groups, 1) * ((M + N * weights) * row_bytes + 2 * M * N) / BYTES_PER_NS + tile.finish_ns
    # A ticket costs two trips to L2, and the last program reads the other parts one after another.
    joining = 1200 + splits * tile.rows * tile.width / 8 if decodes else 500 + tile.rows * tile.width / 32
    # The two never overlap perfectly, and least when they are alike.
    return (compute**6 + memory**6) ** (1 / 6) + joining * (splits > 1)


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
