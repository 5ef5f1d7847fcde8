"""A tile's sizes, and where its operands and their scales are in a stage."""

from dataclasses import dataclass

from fewbits._kernels.hopper.gemm.stages import ROW_BYTES, WGMMA_M, WORK_BYTES, Stages, TmaBox

FP8, HALVES = ("e4m3", "e5m2"), ("bf16", "f16")


@dataclass(frozen=True)
class OperandTile:
    """The rows of x, or of one weight, in a tile."""

    rows: int
    element: str  # as wgmma names it
    unit: int  # the rows that share a scale in each step, or 0 if there is none

    @property
    def scales(self) -> int:
        return self.rows // self.unit if self.unit else 0

    @property
    def step_bytes(self) -> int:
        """Of its scales, in whole vectors."""
        return -(-self.scales // 4) * 16


@dataclass(frozen=True)
class SmemLayout(Stages):
    x: OperandTile
    w: OperandTile
    weights: int
    steps: int  # in a stage
    stages: int
    box: int  # the columns that the epilogue takes at once
    staged: bool  # whether a result goes out through shared memory

    @property
    def swap_ab(self) -> bool:
        """Whether w takes the 64-row side of the matrix instruction."""
        return self.x.rows < WGMMA_M

    @property
    def has_all_rows(self) -> bool:
        return self.swap_ab

    @property
    def warpgroups(self) -> int:
        return max(self.x.rows // WGMMA_M, 1)

    @property
    def boxes(self) -> int:
        return self.w.rows // self.box

    @property
    def box_registers(self) -> int:
        return min(self.x.rows, WGMMA_M) * self.box // 128

    @property
    def step_bytes(self) -> int:
        """A step is the rows of x, and then those of each weight."""
        return (self.x.rows + self.weights * self.w.rows) * ROW_BYTES

    @property
    def stage_bytes(self) -> int:
        return self.steps * self.step_bytes

    @property
    def pitch(self) -> int:
        """Of a staged row. An odd number of 16 bytes puts eight rows in different banks."""
        return 2 * self.w.rows + 16

    @property
    def staged_bytes(self) -> int:
        return self.staged * self.x.rows * self.pitch

    @property
    def w_scales(self) -> int:
        """A header has the scales of x for each step, and then those of each weight."""
        return WORK_BYTES + self.steps * self.x.step_bytes

    @property
    def header_bytes(self) -> int:
        return self.w_scales + self.weights * self.steps * self.w.step_bytes

    @property
    def step(self) -> int:
        """In elements."""
        return ROW_BYTES // 2 if self.x.element in HALVES else ROW_BYTES

    @property
    def stage_k(self) -> tuple[int, int]:
        return self.steps * self.step, self.steps * self.step

    def x_box(self, grouped: bool) -> int:
        return WGMMA_M if grouped else self.x.rows

    def tma_boxes(self, x_rows: int) -> list[TmaBox]:
        places = [(1 + i, self.x.rows + i * self.w.rows, 0) for i in range(self.weights)]
        places += [(0, row, row) for row in range(0, self.x.rows, x_rows)]
        return [
            TmaBox(source, step * self.step_bytes + at * ROW_BYTES, step * self.step, row)
            for step in range(self.steps)
            for source, at, row in places
        ]
