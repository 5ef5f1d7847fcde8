"""A tile's sizes, and where everything is in the kernel's own shared memory.

Triton gives a kernel no address of what it allocates, and its sizes are powers of two. So the launch adds this
memory after Triton's, and only PTX reaches it. Offsets are bytes from its start.
"""

from dataclasses import dataclass
from functools import cache

from fewbits._kernels.common.gemm.tile_coords import WorkTile
from fewbits._kernels.gluon import gl, jit
from fewbits._kernels.gluon.inline_ptx import ELECT, SMEM_END, Assembly, assembly, in_one_lane, run_assembly
from fewbits._kernels.gluon.pipeline import PipelineState

WGMMA_M = 64  # the rows of wgmma's first operand
ROW_BYTES = 128  # of an operand in one step along K
WORK_BYTES = 16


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
class SmemLayout:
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
    def warpgroups(self) -> int:
        return max(self.x.rows // WGMMA_M, 1)

    @property
    def boxes(self) -> int:
        """For each weight."""
        return self.w.rows // self.box

    @property
    def box_registers(self) -> int:
        return min(self.x.rows, WGMMA_M) * self.box // 128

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
    def headers(self) -> int:
        """A stage's header is its `WorkTile`, the scales of x for each step, and then those of each weight."""
        return self.staging + self.staged * self.x.rows * self.pitch

    @property
    def w_scales(self) -> int:
        return WORK_BYTES + self.steps * self.x.step_bytes

    @property
    def header_bytes(self) -> int:
        return self.w_scales + self.weights * self.steps * self.w.step_bytes

    @property
    def staged_headers(self) -> int:
        return self.headers + self.stages * self.header_bytes

    @property
    def full(self) -> int:
        """The first of the barriers. Each stage has two, and then each of two consumers has three."""
        return self.staged_headers + 2 * WORK_BYTES

    @property
    def empty(self) -> int:
        return self.full + 8 * self.stages

    @property
    def staged_full(self) -> int:
        return self.empty + 8 * self.stages

    @property
    def staged_empty(self) -> int:
        return self.staged_full + 16

    @property
    def partials_full(self) -> int:
        return self.staged_empty + 16

    @property
    def nbytes(self) -> int:
        """In all. TMA's swizzle needs the start aligned to 1024 bytes, and it is found from the end."""
        return -(-(self.partials_full + 16) // 1024) * 1024


# The barriers and the headers, as each warp reaches them.

_TRY_WAIT = "mbarrier.try_wait.parity.shared::cta.b64"
_WAIT = gl.constexpr(assembly("at phase", [".reg .pred p; AWAIT:", f"{_TRY_WAIT} p, [at], phase; @!p bra.uni AWAIT;"]))
_ARRIVE = gl.constexpr(assembly("at", [f"bar.warp.sync -1; {ELECT} @elected mbarrier.arrive.shared::cta.b64 _, [at];"]))
_POST = gl.constexpr(assembly("at a b c d", ["st.shared.v4.b32 [at], {a, b, c, d};"]))
_READ = gl.constexpr(assembly("at", ["ld.shared.v4.b32 {$0, $1, $2, $3}, [at];"], results=4))
_WORK_BYTES = gl.constexpr(WORK_BYTES)


@cache
def init_barriers_ptx(smem: SmemLayout, early: int) -> Assembly:
    """Each warp takes some of the barriers. The first has those that its `early` loads need."""
    full = 1 + 32 * bool(smem.x.unit or smem.w.unit)  # the TMA thread, and every lane that loads scales
    pairs = [(smem.staged_full, 4), (smem.staged_empty, 1)] * smem.staged + [(smem.partials_full, 1)]
    by_warp = [
        [(smem.full + 8 * i, full) for i in range(early)],
        [(smem.full + 8 * i, full) for i in range(early, smem.stages)],
        [(smem.empty + 8 * i, 4 * smem.warpgroups) for i in range(smem.stages)],
        [(at + 8 * i, count) for at, count in pairs for i in range(smem.warpgroups)],
    ]
    lines = []
    for i, own in enumerate(by_warp):
        lines.append(f"setp.ne.b32 p, warp, {i}; @p bra.uni WARP{i};")
        lines += [*[f"mbarrier.init.shared::cta.b64 [memory+{at}], {count};" for at, count in own], f"WARP{i}:"]
    return assembly("memory warp", [".reg .pred p;", *in_one_lane(lines), "fence.mbarrier_init.release.cluster;"])


def next_stage(smem: SmemLayout) -> str:
    """Moves `stage` and `phase` on, and spoils `p`."""
    wrap = "@p xor.b32 phase, phase, 1; selp.u32 stage, 0, stage, p;"
    return f"add.u32 stage, stage, 1; setp.eq.u32 p, stage, {smem.stages};{wrap}"


def in_free_stages(smem: SmemLayout, lines: list[str], waits: bool = True) -> list[str]:
    """Runs `lines` for `count` stages, each once it is free. They have its `barrier` and its `header`."""
    free = f"{_TRY_WAIT} p, [barrier+{smem.empty}], phase; @!p bra.uni AWAIT;"
    return [
        ".reg .b32 barrier, header; .reg .pred p; setp.le.s32 p, count, 0; @p bra.uni END;",
        "STAGE:",
        f"mad.lo.u32 barrier, stage, 8, memory; mad.lo.u32 header, stage, {smem.header_bytes}, memory;",
        *["AWAIT:", free] * waits,
        *lines,
        next_stage(smem),
        "sub.s32 count, count, 1; setp.gt.s32 p, count, 0; @p bra.uni STAGE;",
        "END:",
    ]


def uniform(*names: str) -> list[str]:
    """A reduction tells the assembler that these are the same in all lanes."""
    return [f"redux.sync.max.u32 {name}, {name}, -1;" for name in names]


@jit
def base(C: gl.constexpr):
    return gl.inline_asm_elementwise(SMEM_END, "=r", [], gl.int32, True, 1) - C.smem.nbytes


@jit
def wait(barrier, phase):
    run_assembly(_WAIT, (barrier, phase))


@jit
def arrive(barrier):
    """Once for the warp."""
    run_assembly(_ARRIVE, (barrier,))


@jit
def write_work(at, work):
    run_assembly(_POST, (at,) + work)  # noqa: RUF005


@jit
def read_work(at):
    return WorkTile(*run_assembly(_READ, (at,)))


@jit
def staged_header(WG: gl.constexpr, C: gl.constexpr):
    return base(C) + C.smem.staged_headers + WG * _WORK_BYTES


@jit
def header(state, C: gl.constexpr):
    return base(C) + C.smem.headers + state.stage * C.smem.header_bytes


@jit
def full(state, C: gl.constexpr):
    return base(C) + C.smem.full + state.stage * 8


@jit
def empty(state, C: gl.constexpr):
    return base(C) + C.smem.empty + state.stage * 8


@jit
def skip(state, count, C: gl.constexpr):
    total = (state.stage + count).to(gl.uint32)
    return PipelineState((total % C.stages).to(gl.int32), state.phase ^ (total // C.stages & 1).to(gl.int32))
