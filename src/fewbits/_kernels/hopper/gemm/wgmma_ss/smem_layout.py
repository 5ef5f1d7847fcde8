"""A tile's sizes, and where everything is in the kernel's own shared memory.

Triton gives a kernel no address of what it allocates, and its sizes are powers of two. So the launch adds this
memory after Triton's, and only PTX reaches it. Places are bytes from its start.
"""

from dataclasses import dataclass

SLAB = 64  # the rows of wgmma's first operand
ROW_BYTES = 128  # of an operand in one step along K
JOB_BYTES = 16


@dataclass(frozen=True)
class Side:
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
class Geometry:
    x: Side
    w: Side
    weights: int
    steps: int  # in a stage
    stages: int
    box: int  # the columns that the epilogue takes at once
    staged: bool  # whether a result goes out through shared memory

    @property
    def swapped(self) -> bool:
        """Whether w takes the 64-row side of the matrix instruction."""
        return self.x.rows < SLAB

    @property
    def warpgroups(self) -> int:
        return max(self.x.rows // SLAB, 1)

    @property
    def boxes(self) -> int:
        """For each weight."""
        return self.w.rows // self.box

    @property
    def box_registers(self) -> int:
        return min(self.x.rows, SLAB) * self.box // 128

    @property
    def registers(self) -> int:
        """Of a thread's accumulators."""
        return self.weights * self.boxes * self.box_registers

    @property
    def step_bytes(self) -> int:
        """A step is the rows of x, and then those of each weight."""
        return (self.x.rows + self.weights * self.w.rows) * ROW_BYTES

    @property
    def stage_bytes(self) -> int:
        return self.steps * self.step_bytes

    @property
    def staging(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def pitch(self) -> int:
        """Of a staged row. An odd number of 16 bytes puts eight rows in different banks."""
        return 2 * self.w.rows + 16

    @property
    def notes(self) -> int:
        """A stage's notes are its job, the scales of x for each step, and then those of each weight."""
        return self.staging + self.staged * self.x.rows * self.pitch

    @property
    def w_scales(self) -> int:
        return JOB_BYTES + self.steps * self.x.step_bytes

    @property
    def note_bytes(self) -> int:
        return self.w_scales + self.weights * self.steps * self.w.step_bytes

    @property
    def staged_jobs(self) -> int:
        return self.notes + self.stages * self.note_bytes

    @property
    def full(self) -> int:
        """The first of the barriers. There are two for each stage, and then three for each of two warpgroups."""
        return self.staged_jobs + 2 * JOB_BYTES

    @property
    def empty(self) -> int:
        return self.full + 8 * self.stages

    @property
    def filled(self) -> int:
        return self.empty + 8 * self.stages

    @property
    def written(self) -> int:
        return self.filled + 16

    @property
    def joined(self) -> int:
        return self.written + 16

    @property
    def nbytes(self) -> int:
        """In all. TMA's swizzle needs the start aligned to 1024 bytes, and it is found from the end."""
        return -(-(self.joined + 16) // 1024) * 1024
