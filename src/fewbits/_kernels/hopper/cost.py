"""The cost model that chooses the Hopper GEMM's tile and split.

Times are nanoseconds, fitted on an H100. A step is 128 bytes of K, which takes the tensor cores as long in FP8 as in
16 bits, or 128 elements where the weights are decoded.
`python -m benchmarks.tune` shows how far the choice is from the best.
"""

from typing import NamedTuple

from triton import cdiv

from fewbits._kernels.shared.split_k import MAX_SPLITS

STEP = 128
BYTES_PER_NS = 3050  # of device memory
PADDING_ROW_NS = 3.5  # for TMA to fill one row past the end of an operand
REAL_ROW_NS = 0.9
HALF_TILE = 0.65  # the time of a tile in which one of two warpgroups has rows


class Tile(NamedTuple):
    x_rows: int
    w_box: int
    w_boxes: int
    stages: int  # at most: more loads in flight than hide the latency make memory slower
    step_ns: int  # for one step along K, with every processor busy
    finish_ns: int  # to write the result
    decodes: bool = False

    @property
    def w_rows(self) -> int:
        return self.w_box * self.w_boxes

    @property
    def swapped(self) -> bool:
        """Whether w takes the 64-row side of the matrix instruction."""
        return self.decodes or self.x_rows < 64

    @property
    def warpgroups(self) -> int:
        return (self.w_box if self.swapped else self.x_rows) // 64

    @property
    def largest(self) -> bool:
        """Whether its two boxes serve one weight as well as a pair, and leave no registers to add up splits."""
        return self.w_rows == 256 and not self.decodes


TILES = (
    Tile(16, 64, 1, 10, 115, 200),
    Tile(16, 64, 2, 6, 200, 250),
    Tile(32, 64, 1, 8, 135, 250),
    Tile(64, 64, 1, 12, 175, 300),
    Tile(128, 64, 1, 8, 250, 500),
    Tile(128, 64, 2, 6, 450, 800),
    Tile(128, 128, 1, 6, 385, 800),
    Tile(128, 128, 2, 4, 700, 1400),
)
DECODING_TILES = (
    Tile(16, 64, 1, 10, 300, 200, True),
    Tile(16, 128, 1, 5, 380, 250, True),
    Tile(16, 128, 2, 5, 720, 300, True),
    Tile(32, 128, 1, 5, 420, 300, True),
    Tile(64, 128, 1, 5, 520, 500, True),
    Tile(64, 128, 2, 5, 950, 700, True),
    Tile(128, 128, 1, 5, 780, 800, True),
)


class Work(NamedTuple):
    groups: int  # 0 for a dense product
    rows: int  # of a typical group
    columns: int  # of all the weights
    steps: int
    row_bytes: int  # of a weight
    decodes: bool
    processors: int


class Choice(NamedTuple):
    tile: Tile
    splits: int


def tiles(work: Work) -> list[Tile]:
    """Any group may turn out to be large, so a grouped product takes only tiles with two warpgroups."""
    if work.groups:
        return [tile for tile in (DECODING_TILES if work.decodes else TILES) if tile.warpgroups == 2]
    return list(DECODING_TILES) if work.decodes else [t for t in TILES if t.x_rows >= work.rows or not t.swapped]


def choices(work: Work) -> list[Choice]:
    """K is split only to occupy idle processors, so the workspace is at most one tile for each."""
    return [
        Choice(tile, 1 << bits)
        for tile in tiles(work)
        for bits in range(1 if tile.largest or work.groups else MAX_SPLITS.bit_length())
        if bits == 0 or (tile_count(work, tile) << bits <= work.processors and 1 << bits + work.decodes <= work.steps)
    ]


def tile_count(work: Work, tile: Tile) -> int:
    return max(work.groups, 1) * cdiv(work.rows, tile.x_rows) * cdiv(work.columns, tile.w_rows)


def estimate(work: Work, choice: Choice) -> float:
    """The time beyond the launch."""
    (tile, splits), (groups, M, N, steps, row_bytes, decodes, processors) = choice, work
    half = not tile.swapped and tile.x_rows == 128 and M <= 64
    loaded = 64 if half else tile.x_rows
    padding = 0 if groups or decodes else max(loaded - M, 0)
    loading = padding * PADDING_ROW_NS + (loaded + tile.w_rows - padding) * REAL_ROW_NS
    step = max(tile.step_ns * (HALF_TILE if half else 1), loading)
    waves = cdiv(tile_count(work, tile) * splits, processors)
    compute = waves * (cdiv(steps, splits) * step + tile.finish_ns)
    memory = max(groups, 1) * ((M + N) * row_bytes + 2 * M * N) / BYTES_PER_NS + tile.finish_ns
    # A ticket costs two trips to L2, and the last program reads the other parts one after another.
    joining = 0 if splits == 1 else 1200 + splits * tile.x_rows * tile.w_rows / 8
    # The two never overlap perfectly, and least when they are alike.
    return (compute**6 + memory**6) ** (1 / 6) + joining
