"""The pipeline of both wgmma GEMMs: its stages, their headers and their barriers, in the kernel's own shared memory.

Triton gives a kernel no address of what it allocates, and its sizes are powers of two. So the launch adds this
memory after Triton's, and only PTX reaches it. Offsets are bytes from its start.
"""

from abc import ABC, abstractmethod
from functools import cache
from typing import NamedTuple

from fewbits._kernels.common.gemm.tile_coords import WorkTile
from fewbits._kernels.gluon import gl, jit
from fewbits._kernels.gluon.inline_ptx import ELECT, SMEM_END, Assembly, assembly, in_one_lane, run_assembly
from fewbits._kernels.gluon.pipeline import PipelineState, advance

WGMMA_M = 64  # the rows of wgmma's first operand
ROW_BYTES = 128  # of a slab that wgmma reads
SWIZZLED = 0x40000040  # a descriptor's upper word: 128-byte swizzle, and 1024 bytes from eight rows to the next
WORK_BYTES = 16


class TmaBox(NamedTuple):
    """One of the copies that fill a stage."""

    source: int  # x, or a weight from 1 on
    to: int
    k: int  # in stored elements, from the stage's first
    row: int = 0  # of x. Unless it is 0, the box is loaded only if the work tile has that row


class Stages(ABC):
    """What the producers, the barriers and split-K know of a kernel's layout. A header starts with its `WorkTile`."""

    weights: int
    stages: int

    @property
    @abstractmethod
    def warpgroups(self) -> int: ...

    @property
    @abstractmethod
    def boxes(self) -> int:
        """The parts of a warpgroup's accumulators that the epilogue takes one by one, for each weight."""

    @property
    @abstractmethod
    def box_registers(self) -> int: ...

    @property
    @abstractmethod
    def stage_bytes(self) -> int: ...

    @property
    @abstractmethod
    def header_bytes(self) -> int: ...

    @property
    @abstractmethod
    def stage_k(self) -> tuple[int, int]:
        """The stored elements in a stage's row of x, and of a weight."""

    @abstractmethod
    def x_box(self, grouped: bool) -> int:
        """The rows of x in one copy."""

    @abstractmethod
    def tma_boxes(self, x_rows: int) -> list[TmaBox]:
        """With so many rows in each box of x."""

    @property
    def first_partition(self) -> int:
        """Its warps."""
        return 4

    @property
    def has_all_rows(self) -> bool:
        """Whether the tile is used only where it holds all the rows of x."""
        return False

    @property
    def w_pitch(self) -> int:
        """The bytes of a weight's row in one copy."""
        return ROW_BYTES

    @property
    def staged_bytes(self) -> int:
        """Of a result that goes out through shared memory."""
        return 0

    @property
    def registers(self) -> int:
        """Of a thread's accumulators."""
        return self.weights * self.boxes * self.box_registers

    @property
    def staging(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def partials_room(self) -> int:
        """The part of the stages in which a warpgroup receives parts of split-K."""
        return self.staging // self.warpgroups // 16 * 16

    @property
    def headers(self) -> int:
        return self.staging + self.staged_bytes

    @property
    def staged_headers(self) -> int:
        return self.headers + self.stages * self.header_bytes

    @property
    def full(self) -> int:
        """The first of the barriers. Each stage has two, each of two store warps has two, and each consumer one."""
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
        return -(-(self.partials_full + 8 * max(self.warpgroups, 2)) // 1024) * 1024


# The barriers and the headers, as each warp reaches them.

_TRY_WAIT = "mbarrier.try_wait.parity.shared::cta.b64"
_WAIT = gl.constexpr(assembly("at phase", [".reg .pred p; AWAIT:", f"{_TRY_WAIT} p, [at], phase; @!p bra.uni AWAIT;"]))
_ARRIVE = gl.constexpr(assembly("at", [f"bar.warp.sync -1; {ELECT} @elected mbarrier.arrive.shared::cta.b64 _, [at];"]))
_POST = gl.constexpr(assembly("at a b c d", ["st.shared.v4.b32 [at], {a, b, c, d};"]))
_READ = gl.constexpr(assembly("at", ["ld.shared.v4.b32 {$0, $1, $2, $3}, [at];"], results=4))
_WORK_BYTES = gl.constexpr(WORK_BYTES)


@cache
def init_barriers_ptx(smem: Stages, early: int, loads_scales: bool) -> Assembly:
    """Each warp takes some of the barriers. The first has those that its `early` loads need."""
    full = 1 + 32 * loads_scales  # the TMA thread, and every lane that loads scales
    pairs = [(smem.staged_full, 4), (smem.staged_empty, 1)] * bool(smem.staged_bytes) + [(smem.partials_full, 1)]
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


def next_stage(smem: Stages) -> str:
    """Moves `stage` and `phase` on, and spoils `p`."""
    wrap = "@p xor.b32 phase, phase, 1; selp.u32 stage, 0, stage, p;"
    return f"add.u32 stage, stage, 1; setp.eq.u32 p, stage, {smem.stages};{wrap}"


def in_free_stages(smem: Stages, lines: list[str], waits: bool = True) -> list[str]:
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
def staged_header(WG, C: gl.constexpr):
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


@jit
def release(state, count, C: gl.constexpr):
    """What a warpgroup with nothing to multiply still owes the others."""
    for _ in range(count):
        wait(full(state, C), state.phase)
        arrive(empty(state, C))
        state = advance(state, C)
