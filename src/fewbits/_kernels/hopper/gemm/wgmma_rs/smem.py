"""A tile's sizes, and where x, the weights and their parameters are in a stage. A step is 128 elements of K."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fewbits._kernels.hopper.gemm.stages import ROW_BYTES, WGMMA_M, WORK_BYTES, Stages, TmaBox
from fewbits._kernels.hopper.gemm.tile_configs import STEP
from fewbits._kernels.problems import cdiv, next_power_of_2

# How a parameter lies in memory, and so how it is copied.
RUNS = "runs"  # neighbouring rows side by side, in aligned runs of 16 bytes
WORDS = "words"  # elements of four bytes, with any strides
ALONG_K = "along K"  # narrower elements, with those of a row side by side
ELEMENTS = (
    "elements"  # narrower elements, with any strides. They pass through registers, one at a time, which is slower
)


class Parameter(NamedTuple):
    """The scales or the zero points of an operand. A header has an *entry* of each row for every `unit` of K."""

    storage: str
    itemsize: int
    block: int  # along K, or 0 if one covers it
    row_block: int
    order: str
    skewed: bool = False  # whether a stage's entries of a row may start inside a word

    @property
    def unit(self) -> int:
        return math.gcd(self.block, STEP)

    @property
    def per_step(self) -> int:
        return STEP // self.unit


class Table(NamedTuple):
    """A parameter's entries in a header. Offsets are bytes."""

    parameter: Parameter
    number: int
    rows: int
    entries: int
    start: int

    @property
    def row_stride(self) -> int:
        _, itemsize, _, _, order, skewed = self.parameter
        return 4 * next_power_of_2(cdiv(self.entries * itemsize, 4) + skewed) if order == ALONG_K else itemsize

    @property
    def entry_stride(self) -> int:
        return self.parameter.itemsize * (1 if self.parameter.order == ALONG_K else self.rows)

    @property
    def end(self) -> int:
        size = self.rows * self.row_stride * (1 if self.parameter.order == ALONG_K else self.entries)
        return self.start + cdiv(size, 16) * 16


class Arithmetic(NamedTuple):
    """What is multiplied, whatever the tile."""

    x: str  # as wgmma names it
    w: str  # the element
    bits: int
    folds_scale: bool  # whether a scale multiplies the elements, and not their partial sums
    parameters: tuple[Parameter | None, ...]  # the scale of x, then the scale and the zero point of each weight
    shifts: bool = False  # whether MXFP4's blocks are shifted to one scale, so that a step is one partial sum

    @property
    def is_fp8(self) -> bool:
        return self.x in ("e4m3", "e5m2")

    @property
    def mma_k(self) -> int:
        return 32 if self.is_fp8 else 16

    @property
    def can_shift(self) -> bool:
        scale = self.parameters[1]
        return self.is_fp8 and self.w == "e2m1" and bool(scale and scale.storage == "uint8" and scale.unit == 32)

    @property
    def sums(self) -> int:
        """The partial sums in a step, or 0 if the instruction keeps the whole sum."""
        scale = self.parameters[1]
        return scale.per_step if scale and not self.folds_scale and not self.shifts else int(self.is_fp8)


@dataclass(frozen=True)
class RsSmem(Stages):
    """A stage is the slabs of x, and then those of each weight."""

    arithmetic: Arithmetic
    rows: int  # of x
    columns: int  # the rows of each weight
    weights: int
    steps: int  # in a stage
    stages: int
    box: int  # the rows of x that the epilogue takes at once
    staged: bool  # whether a result goes out through shared memory

    @property
    def warpgroups(self) -> int:
        return 3 if self.columns == 3 * WGMMA_M else 2

    @property
    def box_columns(self) -> int:
        """Two warpgroups are one partition and run one copy of the code, which then fits the instruction cache."""
        return WGMMA_M * (2 if self.warpgroups == 2 else 1)

    @property
    def first_partition(self) -> int:
        return self.box_columns // 16

    @property
    def strips(self) -> int:
        """Of 64 rows, that a warpgroup has in each weight."""
        return self.columns // WGMMA_M // self.warpgroups

    @property
    def boxes(self) -> int:
        return self.strips * self.rows // self.box

    @property
    def box_registers(self) -> int:
        return self.box // 2

    @property
    def x_slabs(self) -> int:
        """In a step."""
        return 1 if self.arithmetic.is_fp8 else 2

    @property
    def w_bytes(self) -> int:
        """Of a row in a stage."""
        return self.steps * STEP * self.arithmetic.bits // 8

    @property
    def w_pitch(self) -> int:
        return min(self.w_bytes, ROW_BYTES)

    def x_slab(self, number: int) -> int:
        return number * self.rows * ROW_BYTES

    def w_slab(self, weight: int, number: int = 0) -> int:
        return self.x_slab(self.steps * self.x_slabs) + self.columns * (weight * self.w_bytes + number * self.w_pitch)

    @property
    def stage_bytes(self) -> int:
        return self.w_slab(self.weights)

    @property
    def pitch(self) -> int:
        """Of a consumer's staged row. An odd number of 16 bytes puts eight rows in different banks."""
        return 2 * WGMMA_M + 16

    @property
    def staged_bytes(self) -> int:
        return self.staged * self.warpgroups * self.rows * self.pitch

    @property
    def shifted_tables(self) -> int:
        """Where 16 bytes start for each shift. A scale that is out of their range reads up to 256 entries away."""
        return self.staging + self.staged_bytes

    @property
    def headers(self) -> int:
        return self.shifted_tables + 32 * 16 * self.arithmetic.shifts

    @property
    def nbytes(self) -> int:
        return max(super().nbytes, cdiv(self.shifted_tables + 288 * 16, 1024) * 1024 * self.arithmetic.shifts)

    @cached_property
    def tables(self) -> tuple[Table | None, ...]:
        """For each of the parameters."""
        tables, start = [], WORK_BYTES
        for n, each in enumerate(self.arithmetic.parameters):
            entries = self.steps * each.per_step if each and each.block else 1
            table = each and Table(each, n, self.columns if n else self.rows, entries, start)
            tables.append(table)
            start = table.end if table else start
        return tuple(tables)

    @property
    def header_bytes(self) -> int:
        return max([WORK_BYTES, *(table.end for table in self.tables if table)])

    @property
    def stage_k(self) -> tuple[int, int]:
        return self.steps * STEP, self.w_bytes

    def x_box(self, grouped: bool) -> int:
        return self.rows // cdiv(self.rows, WGMMA_M) if grouped else self.rows

    def tma_boxes(self, x_rows: int) -> list[TmaBox]:
        boxes = [
            TmaBox(1 + i, self.w_slab(i, slab), slab * self.w_pitch)
            for i in range(self.weights)
            for slab in range(self.w_bytes // self.w_pitch)
        ]
        return boxes + [
            TmaBox(0, self.x_slab(slab) + row * ROW_BYTES, slab * STEP // self.x_slabs, row)
            for slab in range(self.steps * self.x_slabs)
            for row in range(0, self.rows, x_rows)
        ]
