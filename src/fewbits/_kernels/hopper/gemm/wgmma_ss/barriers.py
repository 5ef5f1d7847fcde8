"""The kernel's own shared memory and its barriers, as each warp reaches them. A `place` is a stage and a phase."""

from functools import cache

from fewbits._kernels.gluon import gl, jit
from fewbits._kernels.gluon.inline_ptx import ELECT, Assembly, assembly, in_one_lane, run_assembly
from fewbits._kernels.hopper.gemm.wgmma_ss.smem_layout import JOB_BYTES, Geometry

_END = gl.constexpr("{ .reg .b32 t; mov.u32 $0, global_smem; mov.u32 t, %dynamic_smem_size; add.u32 $0, $0, t; }")
_WAIT = gl.constexpr(
    assembly(
        "at phase",
        [".reg .pred p;", "AWAIT:", "mbarrier.try_wait.parity.shared::cta.b64 p, [at], phase; @!p bra.uni AWAIT;"],
    )
)
_ARRIVE = gl.constexpr(
    assembly("at", ["bar.warp.sync -1;", ELECT, "@elected mbarrier.arrive.shared::cta.b64 _, [at];"])
)
_POST = gl.constexpr(assembly("at a b c d", ["st.shared.v4.b32 [at], {a, b, c, d};"]))
_READ = gl.constexpr(assembly("at", ["ld.shared.v4.b32 {$0, $1, $2, $3}, [at];"], results=4))
_JOB_BYTES = gl.constexpr(JOB_BYTES)


@cache
def initialising(g: Geometry, early: int) -> Assembly:
    """Each warp takes some of the barriers. The first has those that its `early` loads need."""
    full = 1 + 32 * bool(g.x.unit or g.w.unit)  # the TMA thread, and every lane that loads scales
    pairs = [(g.filled, 4), (g.written, 1)] * g.staged + [(g.joined, 1)]
    shares = [
        [(g.full + 8 * i, full) for i in range(early)],
        [(g.full + 8 * i, full) for i in range(early, g.stages)],
        [(g.empty + 8 * i, 4 * g.warpgroups) for i in range(g.stages)],
        [(at + 8 * i, count) for at, count in pairs for i in range(g.warpgroups)],
    ]
    lines = []
    for i, share in enumerate(shares):
        lines.append(f"setp.ne.b32 p, warp, {i}; @p bra.uni WARP{i};")
        lines += [*[f"mbarrier.init.shared::cta.b64 [memory+{at}], {count};" for at, count in share], f"WARP{i}:"]
    return assembly("memory warp", [".reg .pred p;", *in_one_lane(lines), "fence.mbarrier_init.release.cluster;"])


def next_stage(g: Geometry) -> str:
    """Moves `stage` and `phase` on, and spoils `p`."""
    return (
        f"add.u32 stage, stage, 1; setp.eq.u32 p, stage, {g.stages};"
        "@p xor.b32 phase, phase, 1; selp.u32 stage, 0, stage, p;"
    )


def in_free_stages(g: Geometry, lines: list[str], waits: bool = True) -> list[str]:
    """Runs `lines` for `count` stages, each once it is free. They have its `barrier` and its `note`."""
    free = f"mbarrier.try_wait.parity.shared::cta.b64 p, [barrier+{g.empty}], phase; @!p bra.uni AWAIT;"
    return [
        ".reg .b32 barrier, note; .reg .pred p; setp.le.s32 p, count, 0; @p bra.uni END;",
        "STAGE:",
        f"mad.lo.u32 barrier, stage, 8, memory; mad.lo.u32 note, stage, {g.note_bytes}, memory;",
        *["AWAIT:", free] * waits,
        *lines,
        next_stage(g),
        "sub.s32 count, count, 1; setp.gt.s32 p, count, 0; @p bra.uni STAGE;",
        "END:",
    ]


def uniform(*names: str) -> list[str]:
    """A reduction tells the assembler that these are the same in all lanes."""
    return [f"redux.sync.max.u32 {name}, {name}, -1;" for name in names]


@jit
def own_memory(C: gl.constexpr):
    return gl.inline_asm_elementwise(_END, "=r", [], gl.int32, True, 1) - C.g.nbytes


@jit
def wait(barrier, phase):
    run_assembly(_WAIT, (barrier, phase))


@jit
def arrive(barrier):
    """Once for the warp."""
    run_assembly(_ARRIVE, (barrier,))


@jit
def post_job(at, job):
    run_assembly(_POST, (at,) + job)  # noqa: RUF005


@jit
def read_job(at):
    return run_assembly(_READ, (at,))


@jit
def staged_job(GROUP: gl.constexpr, C: gl.constexpr):
    return own_memory(C) + C.g.staged_jobs + GROUP * _JOB_BYTES


@jit
def notes(place, C: gl.constexpr):
    return own_memory(C) + C.g.notes + place[0] * C.g.note_bytes


@jit
def full(place, C: gl.constexpr):
    return own_memory(C) + C.g.full + place[0] * 8


@jit
def empty(place, C: gl.constexpr):
    return own_memory(C) + C.g.empty + place[0] * 8


@jit
def skip(place, count, C: gl.constexpr):
    total = (place[0] + count).to(gl.uint32)
    return (total % C.stages).to(gl.int32), place[1] ^ (total // C.stages & 1).to(gl.int32)
