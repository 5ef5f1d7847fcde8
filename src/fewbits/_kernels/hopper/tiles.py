"""The tiles of the Hopper GEMMs, with what each costs.

Times are nanoseconds, with every processor busy. A step is 128 bytes of K, which takes the tensor cores as long in FP8
as in 16 bits, or 128 elements where the weights are decoded.
"""

from typing import NamedTuple

STEP = 128
# The numbers of programs that can share a stored tile's K, with the part of an H100 that such clusters can occupy.
# A cluster lies in one GPC, and those come in several sizes.
CLUSTERS = {2: 1.0, 3: 0.89, 4: 0.91, 6: 0.78, 8: 0.91}


class Tile(NamedTuple):
    rows: int  # of x
    columns: int  # the rows of each weight
    weights: int
    stages: int  # at most: more loads in flight than hide the latency make memory slower
    step_ns: int
    finish_ns: int  # to write the result
    steps: int = 1  # in a stage, unless it decodes
    decodes: bool = False
    staged: bool = False  # whether other warps write its result, from shared memory

    @property
    def width(self) -> int:
        return self.columns * self.weights

    @property
    def swapped(self) -> bool:
        """Whether w takes the 64-row side of the matrix instruction."""
        return self.decodes or self.rows < 64

    @property
    def warpgroups(self) -> int:
        return self.columns // 64 if self.decodes else max(self.rows // 64, 1)


class Kernel(NamedTuple):
    """What is compiled. The number of splits is not."""

    tile: Tile
    splits: bool


class Choice(NamedTuple):
    tile: Tile
    splits: int  # of K

    @property
    def kernel(self) -> Kernel:
        return Kernel(self.tile, self.splits > 1)


# A tile of two weights was not timed. Its figures are estimated from the tiles of one.
STORED_TILES = (
    Tile(16, 64, 1, 3, 110, 0, steps=4),
    Tile(16, 128, 1, 5, 181, 20, steps=2),
    Tile(16, 64, 2, 5, 181, 20, steps=2),
    Tile(32, 64, 1, 8, 135, 100, steps=2),
    Tile(32, 64, 2, 5, 220, 200, steps=2),
    Tile(64, 64, 1, 6, 140, 170, steps=2),
    Tile(64, 96, 1, 5, 180, 300, steps=2),
    Tile(64, 128, 1, 4, 220, 380, steps=2),
    Tile(64, 64, 2, 4, 220, 380, steps=2),
    Tile(64, 160, 1, 7, 290, 500),
    Tile(64, 128, 2, 5, 480, 900),
    Tile(128, 64, 1, 4, 230, 400, steps=2),
    Tile(128, 128, 1, 6, 385, 1100),
    Tile(128, 64, 2, 6, 385, 1100),
    Tile(128, 160, 1, 5, 470, 1100, staged=True),
    Tile(128, 192, 1, 4, 540, 1400),
    Tile(128, 192, 1, 4, 540, 1100, staged=True),
    Tile(128, 224, 1, 4, 630, 1300, staged=True),
    Tile(128, 256, 1, 4, 700, 1300, staged=True),
    Tile(128, 256, 1, 4, 700, 1600),
    Tile(128, 128, 2, 4, 700, 1600),
)
DECODING_TILES = (
    Tile(16, 64, 1, 10, 300, 200, decodes=True),
    Tile(16, 128, 1, 5, 380, 250, decodes=True),
    Tile(16, 128, 2, 5, 720, 300, decodes=True),
    Tile(32, 128, 1, 5, 420, 300, decodes=True),
    Tile(64, 128, 1, 5, 520, 500, decodes=True),
    Tile(64, 128, 2, 5, 950, 700, decodes=True),
    Tile(128, 128, 1, 5, 780, 800, decodes=True),
)
