"""Split-K within a cluster: adding up a tile through distributed shared memory.

The CTAs take the tile's boxes in turn. Each sends its part of a box into the stages of that box's owner, which adds
the parts in the order of K and runs the epilogue. So the result does not depend on timing.
"""

from functools import cache

from fewbits._kernels.gluon import gl, jit, pipeline
from fewbits._kernels.gluon.inline_ptx import Assembly, assembly, operands, run_assembly, vector
from fewbits._kernels.hopper.gemm import stages
from fewbits._kernels.hopper.gemm.stages import Stages

_SEND = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
_VECTORS = 128 * 16  # the bytes of four registers in each thread of a warpgroup
_PREAMBLE = [
    ".reg .b32 t, rank, size, at; .reg .pred p;",
    "mov.u32 rank, %cluster_ctarank; mov.u32 size, %cluster_nctarank;",
    "mov.u32 t, %tid.x; and.b32 t, t, 127; mad.lo.u32 at, t, 16, room;",
]


def part_bytes(smem: Stages) -> int:
    """Of one CTA's share of a box, in one warpgroup."""
    return smem.weights * smem.box_registers // 4 * _VECTORS


def has_room(smem: Stages, splits: int) -> bool:
    return -(-smem.boxes // splits) * splits * part_bytes(smem) <= smem.partials_room


@cache
def send_partials_ptx(smem: Stages) -> Assembly:
    """A CTA's own part needs no barrier, since each thread reads back what it wrote."""
    nbytes, count = part_bytes(smem), smem.box_registers
    lines = [*_PREAMBLE, ".reg .b32 owner, far, signal, expected;", f"mad.lo.u32 at, rank, {nbytes}, at;"]
    lines.append("mov.u32 owner, 0; mov.u32 expected, 0;")
    for box in range(smem.boxes):
        mine = [each for i in range(smem.weights) for each in operands(count * (1 + i * smem.boxes + box), count)]
        lines.append("mapa.shared::cluster.u32 far, at, owner; mapa.shared::cluster.u32 signal, joined, owner;")
        lines.append(f"setp.eq.u32 p, owner, rank; @p add.u32 expected, expected, {nbytes};")
        for i in range(len(mine) // 4):
            four, offset = vector(mine[4 * i : 4 * i + 4]), i * _VECTORS
            lines.append(f"@p st.shared.v4.b32 [at+{offset}], {four};")
            lines.append(f"@!p {_SEND} [far+{offset}], {four}, [signal];")
        lines.append(f"add.u32 owner, owner, 1; setp.eq.u32 p, owner, size; @p mad.lo.u32 at, size, {nbytes}, at;")
        lines.append("@p mov.u32 owner, 0;")
    lines.append("sub.u32 size, size, 1; mul.lo.u32 expected, expected, size; setp.eq.u32 p, t, 0;")
    lines.append("@p mbarrier.arrive.expect_tx.shared::cta.b64 _, [joined], expected;")
    return assembly("room joined", lines, pack=count, tensors=smem.weights * smem.boxes)


@cache
def add_partials_ptx(smem: Stages, integers: bool) -> Assembly:
    """The sum of the parts that start at `room`."""
    totals = operands(0, smem.weights * smem.box_registers)
    add = "add.s32" if integers else "add.rn.f32"
    lines = [*_PREAMBLE, f".reg .b32 part<{len(totals)}>;", *[f"mov.b32 {each}, 0;" for each in totals], "PART:"]
    for i in range(0, len(totals), 4):
        lines.append(f"ld.shared.v4.b32 {vector([f'part{i + j}' for j in range(4)])}, [at+{i // 4 * _VECTORS}];")
    lines += [f"{add} {each}, {each}, part{i};" for i, each in enumerate(totals)]
    lines.append(f"add.u32 at, at, {part_bytes(smem)}; sub.u32 size, size, 1; setp.ne.u32 p, size, 0; @p bra.uni PART;")
    return assembly("room", lines, results=smem.weights, pack=smem.box_registers)


@jit
def exchange_partials(sums, WG, C: gl.constexpr):
    """Gives the address of the parts of this CTA's first box, once they have all arrived."""
    pipeline.cluster_arrive(C)
    pipeline.cluster_wait(C, C.smem.warpgroups)
    base = stages.base(C)
    room, partials_full = base + WG * C.smem.partials_room, base + C.smem.partials_full + 8 * WG
    run_assembly(C.send_partials_ptx, sums + (room, partials_full))  # noqa: RUF005
    stages.wait(partials_full, gl.to_tensor(0))
    return room
