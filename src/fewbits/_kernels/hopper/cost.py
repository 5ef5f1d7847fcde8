"""The cost model that chooses the Hopper GEMM's tile and split.

Times are nanoseconds, fitted on an H100. `python -m benchmarks.tune` shows how far the choice is from the best.
"""

from typing import NamedTuple

from triton import cdiv

from fewbits._kernels.shared.split_k import MAX_SPLITS

STEP = 128
BYTES_PER_NS = 3050  # of device memory
PADDING_ROW_NS = 3.5  # for TMA to fill one row past the end of an operand
REAL_ROW_NS = 0.9


class Tile(NamedTuple):
    x_rows: int
    w_rows: int
    stages: int  # at most: more loads in flight than hide the latency make memory slower
    step_ns: int  # for one step along K, with every processor busy
    finish_ns: int  # to write the result

    @property
    def swapped(self) -> bool:
        """Whether w takes the 64-row side of the matrix instruction."""
        return self.x_rows < 64

    @property
    def two_slabs(self) -> bool:
        """Whether each warpgroup holds two accumulators, which leaves no registers to add up splits."""
        return self.x_rows == 256


TILES = (
    Tile(16, 64, 10, 115, 200),
    Tile(32, 64, 8, 135, 250),
    Tile(64, 64, 12, 175, 300),
    Tile(128, 64, 8, 250, 500),
    Tile(128, 128, 6, 385, 800),
    Tile(256, 128, 4, 700, 1400),
)


class Choice(NamedTuple):
    tile: Tile
    splits: int


def choices(M: int, N: int, K: int, processors: int) -> list[Choice]:
    """K is split only to occupy idle processors, so the workspace is at most one tile for each."""
    return [
        Choice(tile, 1 << bits)
        for tile in TILES
        if tile.x_rows >= M or not tile.swapped
        for bits in range(1 if tile.two_slabs else MAX_SPLITS.bit_length())
        if bits == 0 or (tile_count(M, N, tile) << bits <= processors and 1 << bits <= cdiv(K, STEP))
    ]


def tile_count(M: int, N: int, tile: Tile) -> int:
    return cdiv(M, tile.x_rows) * cdiv(N, tile.w_rows)


def estimate(M: int, N: int, K: int, processors: int, choice: Choice) -> float:
    """The time beyond the launch."""
    tile, splits = choice
    padding = max(tile.x_rows - M, 0)
    step = max(tile.step_ns, padding * PADDING_ROW_NS + (tile.x_rows + tile.w_rows - padding) * REAL_ROW_NS)
    waves = cdiv(tile_count(M, N, tile) * splits, processors)
    compute = waves * (cdiv(cdiv(K, STEP), splits) * step + tile.finish_ns)
    memory = ((M + N) * K + 2 * M * N) / BYTES_PER_NS + tile.finish_ns
    # A ticket costs two trips to L2, and the last program reads the other parts one after another.
    joining = 0 if splits == 1 else 1200 + splits * tile.x_rows * tile.w_rows / 8
    # The two never overlap perfectly, and least when they are alike.
    return (compute**6 + memory**6) ** (1 / 6) + joining
