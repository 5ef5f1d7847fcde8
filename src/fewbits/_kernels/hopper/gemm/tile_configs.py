"""The tiles of the Hopper GEMMs, with what each costs.

Times are nanoseconds, with every SM busy. A step is 128 bytes of K, which takes the tensor cores as long in FP8
as in 16 bits, or 128 elements where the weights are dequantized.
"""

from functools import partial
from typing import NamedTuple

STEP = 128
# The numbers of CTAs that can split K, with the part of an H100 that such clusters can occupy.
# A cluster lies in one GPC, and those come in several sizes.
CLUSTERS = {2: 1.0, 3: 0.89, 4: 0.91, 6: 0.78, 8: 0.91}


class TileConfig(NamedTuple):
    rows: int  # of x
    columns: int  # the rows of each weight
    weights: int
    stages: int  # at most: more loads in flight than hide the latency make memory slower
    step_ns: int
    finish_ns: int  # to write the result
    steps: int = 1  # in a stage
    dequantizes: bool = False  # whether it is a tile of `wgmma_rs`
    staged: bool = False  # whether store warps write its result, from shared memory

    @property
    def width(self) -> int:
        return self.columns * self.weights

    @property
    def swap_ab(self) -> bool:
        """Whether w takes the 64-row side of the matrix instruction."""
        return self.dequantizes or self.rows < 64

    @property
    def warpgroups(self) -> int:
        return (3 if self.columns == 192 else 2) if self.dequantizes else max(self.rows // 64, 1)


class KernelVariant(NamedTuple):
    """What is compiled. The number of splits is not."""

    tile: TileConfig
    splits: bool


class TileChoice(NamedTuple):
    tile: TileConfig
    splits: int  # of K

    @property
    def kernel(self) -> KernelVariant:
        return KernelVariant(self.tile, self.splits > 1)


# A tile of two weights was not timed. Its figures are estimated from the tiles of one.
SS_TILES = (
    TileConfig(16, 64, 1, 3, 115, 0, steps=4),
    TileConfig(16, 64, 2, 5, 219, 270, steps=2),
    TileConfig(32, 64, 2, 5, 230, 480, steps=2),
    TileConfig(64, 32, 1, 4, 86, 598, steps=4),
    TileConfig(64, 64, 1, 6, 150, 440, steps=2),
    TileConfig(64, 96, 1, 5, 188, 678, steps=2),
    TileConfig(64, 128, 1, 4, 238, 695, steps=2),
    TileConfig(64, 64, 2, 4, 238, 695, steps=2),
    TileConfig(64, 160, 1, 7, 309, 760),
    TileConfig(64, 128, 2, 5, 490, 1200),
    TileConfig(128, 64, 1, 4, 241, 960, steps=2),
    TileConfig(128, 128, 1, 6, 390, 1282),
    TileConfig(128, 64, 2, 6, 390, 1282),
    TileConfig(128, 160, 1, 5, 495, 678, staged=True),
    TileConfig(128, 192, 1, 4, 562, 1464),
    TileConfig(128, 192, 1, 4, 568, 666, staged=True),
    TileConfig(128, 224, 1, 4, 679, 805, staged=True),
    TileConfig(128, 256, 1, 4, 734, 1236, staged=True),
    TileConfig(128, 256, 1, 4, 738, 1614),
    TileConfig(128, 128, 2, 4, 738, 1614),
)
_rs = partial(TileConfig, dequantizes=True)
# For 16-bit instructions, and then for FP8.
RS_TILES = (
    (
        _rs(8, 128, 1, 6, 285, 300, 2),
        _rs(16, 128, 1, 6, 325, 400, 2),
        _rs(16, 256, 1, 5, 635, 500, 2),
        _rs(32, 128, 1, 6, 360, 500, 2),
        _rs(32, 192, 1, 6, 530, 600, 2),
        _rs(64, 128, 1, 4, 465, 900, 2),
        _rs(64, 192, 1, 4, 660, 1100, 2),
        _rs(96, 128, 1, 6, 615, 1100, staged=True),
        _rs(128, 128, 1, 5, 700, 1300, staged=True),
        _rs(192, 128, 1, 3, 1020, 1700, staged=True),
        _rs(16, 128, 2, 5, 650, 500, 2),
        _rs(32, 128, 2, 5, 720, 600, 2),
        _rs(64, 128, 2, 6, 930, 1100, staged=True),
        _rs(96, 128, 2, 5, 1230, 1400, staged=True),
        _rs(128, 128, 2, 4, 1500, 1700, staged=True),
    ),
    (
        _rs(16, 128, 1, 6, 255, 400, 2),
        _rs(16, 192, 1, 5, 375, 500, 2),
        _rs(16, 256, 1, 5, 480, 500, 2),
        _rs(32, 128, 1, 6, 298, 500, 2),
        _rs(32, 192, 1, 6, 420, 600, 2),
        _rs(64, 128, 1, 5, 345, 900, 2),
        _rs(64, 192, 1, 5, 505, 1100, 2),
        _rs(96, 128, 1, 5, 420, 1100, 2, staged=True),
        _rs(128, 128, 1, 4, 485, 1300, 2, staged=True),
        _rs(256, 128, 1, 5, 810, 2100, staged=True),
        _rs(16, 128, 2, 5, 500, 500, 2),
        _rs(32, 128, 2, 5, 590, 600, 2),
        _rs(64, 128, 2, 4, 690, 1100, 2, staged=True),
        _rs(96, 128, 2, 6, 840, 1400, staged=True),
        _rs(128, 128, 2, 6, 970, 1700, staged=True),
    ),
)
