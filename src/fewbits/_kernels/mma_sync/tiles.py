"""The tiles of `mma_gemm`, what each needs of shared memory, and the choice of tile and split-K.

Times are nanoseconds on an H200.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from fewbits._kernels.common.gemm.split_k import MAX_SPLITS
from fewbits._kernels.mma_sync.stages import WARPS
from fewbits._kernels.problems import cdiv

RESERVED = 1024  # the bytes of an SM's shared memory that the driver takes for each CTA
TRITONS = 256  # those that Triton may take, for a ticket or the search of the groups
MOST_STAGES = 5  # of a CTA that has an SM to itself
ALONE = 1.1  # how much longer a step takes there
START_NS, JOIN_NS, PART_NS = 1500, 600, 100  # of each wave, of split-K, and of each of its parts


class MmaTile(NamedTuple):
    """What one CTA multiplies. Each warp has 32 rows of w, and a span of each step."""

    rows: int  # of x
    across: int  # the warps that cover the rows of w. The others share out a step
    span: int
    stages: int  # where shared memory allows, as for the next
    resident: int  # the CTAs that share an SM
    step_ns: int

    @property
    def w_rows(self) -> int:
        return 32 * self.across

    @property
    def step(self) -> int:
        return WARPS.value // self.across * self.span


DENSE_TILES = (
    MmaTile(8, 1, 128, 4, 2, 300),
    MmaTile(8, 2, 128, 4, 4, 280),
    MmaTile(16, 1, 128, 3, 2, 360),
    MmaTile(16, 2, 128, 4, 3, 320),
    MmaTile(32, 1, 128, 3, 1, 500),
    MmaTile(32, 2, 128, 3, 2, 460),
    MmaTile(64, 2, 128, 2, 2, 740),
    MmaTile(64, 4, 128, 3, 2, 710),
)
GROUPED_TILES = (
    MmaTile(8, 4, 256, 3, 3, 560),
    MmaTile(16, 4, 256, 3, 2, 640),
    MmaTile(16, 4, 128, 4, 3, 360),
    MmaTile(32, 4, 128, 3, 3, 460),
    MmaTile(64, 4, 128, 3, 2, 710),
)
INVARIANT_TILES = tuple(tile for tile in DENSE_TILES if tile.across == 2)  # they all sum in one order


class StageSizes(NamedTuple):
    """All that shared memory depends on, beside the tile."""

    x_bytes: int  # of an element
    block: int  # the elements of a row that an entry of a table serves
    has_scales: bool
    has_zero_points: bool


@dataclass(frozen=True)
class MmaSmem:
    """In bytes. A stage begins with x. After the mainloop, the sums lie where the stages did."""

    w: int
    scales: int
    zero_points: int
    block: int  # of a table, from one block's entries to the next's
    stage: int
    sums_row: int
    total: int


class MmaChoice(NamedTuple):
    tile: MmaTile
    stages: int
    resident: int
    splits: int = 1


def smem_layout(sizes: StageSizes, tile: MmaTile, stages: int) -> MmaSmem:
    row = 4 * tile.w_rows + 16  # of a table and of the sums. The excess puts neighbours in different banks
    table, w = tile.step // sizes.block * row, sizes.x_bytes * tile.rows * tile.step
    scales = w + tile.w_rows * tile.step // 2
    zero_points = scales + table * sizes.has_scales
    stage = cdiv(zero_points + table * sizes.has_zero_points, 128) * 128
    sums = tile.step // tile.span * tile.rows * row
    return MmaSmem(w, scales, zero_points, row, stage, row, max(stages * stage, sums) + 8)


@lru_cache(1024)
def fitted(sizes: StageSizes, tile: MmaTile, shared_memory: int, is_grouped: bool) -> MmaChoice | None:
    """As many CTAs to an SM as keep a second step in flight, or else one with all the stages that fit.

    A grouped GEMM needs the CTAs more than that step, so that one multiplies while another starts its next tile.
    """
    for resident in range(tile.resident, 0, -1):
        room = (shared_memory + RESERVED) // resident - RESERVED - TRITONS
        least, most = (min(tile.stages, 2 if is_grouped else 3), tile.stages) if resident > 1 else (2, MOST_STAGES)
        for stages in range(most, least - 1, -1):
            if smem_layout(sizes, tile, stages).total <= room:
                return MmaChoice(tile, stages, resident)
    return None


def with_splits(choice: MmaChoice, tiles: int, k: int, num_sms: int) -> list[MmaChoice]:
    """K is split only while all CTAs start at once, and each has two steps."""
    most = min(num_sms * choice.resident // tiles, cdiv(k, choice.tile.step) // 2, MAX_SPLITS)
    return [choice._replace(splits=1 << bits) for bits in range(max(most, 1).bit_length())]


def estimate(choice: MmaChoice, tiles: int, k: int, num_sms: int) -> float:
    tile, _, resident, splits = choice
    each = cdiv(tiles * splits, num_sms)
    steps = each * cdiv(cdiv(k, tile.step), splits) * tile.step_ns * (ALONE if min(each, resident) == 1 else 1)
    joining = JOIN_NS + splits * (PART_NS + tile.rows * tile.w_rows / 10)
    return steps + cdiv(each, resident) * START_NS + joining * (splits > 1)
