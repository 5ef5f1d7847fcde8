"""The kernel's own shared memory and its barriers, as each warp reaches them. A `place` is a stage and a phase."""

from fewbits._kernels.hopper.assembly import ELECT, Assembly, assembly, run_assembly
from fewbits._kernels.hopper.gluon import gl, jit
from fewbits._kernels.hopper.stored.geometry import JOB_BYTES, Geometry

_END = gl.constexpr("{ .reg .b32 t; mov.u32 $0, global_smem; mov.u32 t, %dynamic_smem_size; add.u32 $0, $0, t; }")
_WAIT = gl.constexpr(
    assembly(
        "at phase",
        [".reg .pred p;", "AWAIT:", "mbarrier.try_wait.parity.shared::cta.b64 p, [at], phase; @!p bra.uni AWAIT;"],
    )
)
_ARRIVE = gl.constexpr(assembly("at", ["bar.warp.sync -1;", ELECT, "@elected mbarrier.arrive.shared::cta.b64 _, [at];"]))
_POST = gl.constexpr(assembly("at a b c d", ["st.shared.v4.b32 [at], {a, b, c, d};"]))
_READ = gl.constexpr(assembly("at", ["ld.shared.v4.b32 {$0, $1, $2, $3}, [at];"], results=4))
_JOB_BYTES = gl.constexpr(JOB_BYTES)


def initialising(g: Geometry) -> Assembly:
    """For one warp. A stage is full with the TMA thread and every lane that loads scales."""
    arrivals = [(g.full, 1 + 32 * bool(g.x.unit or g.w.unit)), (g.empty, 4 * g.warpgroups), (g.filled, 4), (g.written, 1)]
    lines = [".reg .b32 at, count; .reg .pred p;", f"mov.u32 at, %laneid; mad.lo.u32 at, at, 8, {g.full};"]
    lines += ["mov.u32 count, 1;", *[f"setp.ge.u32 p, at, {at}; @p mov.u32 count, {count};" for at, count in arrivals]]
    lines += ["add.u32 at, at, memory; mbarrier.init.shared::cta.b64 [at], count;"]
    return assembly("memory", [*lines, "fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta; bar.warp.sync -1;"])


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
