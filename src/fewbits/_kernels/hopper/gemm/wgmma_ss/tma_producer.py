"""The warp that fills the ring with tiles, by TMA.

It also posts each stage's job in its notes. A job with no product takes one stage that holds nothing else.
"""

from functools import cache

from fewbits._kernels.gluon import gl, jit
from fewbits._kernels.gluon.inline_ptx import Assembly, assembly, in_one_lane, run_assembly
from fewbits._kernels.gluon.pipeline import advance, end_warp
from fewbits._kernels.hopper.gemm.tile_scheduler import collect_letter, dense_job, read_letter
from fewbits._kernels.hopper.gemm.wgmma_ss.barriers import (
    arrive,
    empty,
    full,
    in_free_stages,
    notes,
    own_memory,
    post_job,
    skip,
    wait,
)
from fewbits._kernels.hopper.gemm.wgmma_ss.cluster_split_k import cluster_place
from fewbits._kernels.hopper.gemm.wgmma_ss.smem_layout import ROW_BYTES, SLAB, Geometry
from fewbits._kernels.runtime.pdl import pdl_wait

# A descriptor is five of a kernel's parameters, of which the first is its tensor map.
_MAPS = [f"stored_gemm_param_{5 * i}" for i in range(3)]
_COPY = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"


@cache
def prefetching(g: Geometry) -> Assembly:
    lines = [f"mov.b64 map, {name}; prefetch.param.tensormap [map];" for name in _MAPS[: 1 + g.weights]]
    return assembly("", [".reg .b64 map;", *in_one_lane(lines)])


@cache
def loading(g: Geometry, step: int, grouped: bool, waits: bool) -> Assembly:
    """Some stages of a job. In a grouped product x is two boxes, and the second is loaded only if it has rows."""
    head = [f"mov.b64 map{i}, {name}; cvta.param.u64 map{i}, map{i};" for i, name in enumerate(_MAPS[: 1 + g.weights])]
    head += [f"add.u32 lower, row, {SLAB}; setp.lt.s32 two, lower, end; add.u32 lower, x, {SLAB};"]
    head += [f"@two add.u32 nbytes, nbytes, {g.steps * SLAB * ROW_BYTES};"] * grouped
    lines = [
        f"st.shared.v4.b32 [note+{g.notes}], {{group, row, end, column}};",
        f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [barrier+{g.full}], nbytes;",
        f"mad.lo.u32 to, stage, {g.stage_bytes}, memory;",
    ]
    boxes = [("", g.x.rows + j * g.w.rows, 1 + j, f"w{j}") for j in range(g.weights)]
    boxes += [("", 0, 0, "x")] + [("@two ", SLAB, 0, "lower")] * grouped
    for i in range(g.steps):
        for guard, row, source, first in boxes:
            hint, policy = (".L2::cache_hint", ", policy") if source else ("", "")
            to = f"[to+{i * g.step_bytes + row * ROW_BYTES}]"
            lines.append(f"{guard}{_COPY}{hint} {to}, [map{source}, {{k, {first}}}], [barrier+{g.full}]{policy};")
        lines.append(f"add.u32 k, k, {step};")
    registers = ".reg .b64 map<3>; .reg .b32 to, lower; .reg .pred two;"
    inputs = "memory stage phase count k group row end column x w0 w1 nbytes policy:64"
    return assembly(inputs, [registers, *in_one_lane(head + in_free_stages(g, lines, waits))])


@jit
def inside(job, N, C: gl.constexpr):
    """TMA is slow to fill rows past the end, so the last tile moves back to end with the last column.

    The columns that it then shares with its neighbour are written twice, with the same bits.
    """
    end = gl.cdiv(N, C.grain) * C.grain
    return job[0], job[1], job[2], gl.maximum(gl.minimum(job[3], end - C.tile_columns), 0)


@jit
def own_tile(turn, work, C: gl.constexpr):
    tile = cluster_place()[0] if C.splits else gl.program_id(0)
    tile += turn * gl.num_programs(0)
    M = work[1][0]
    return dense_job(tile, tile < work[4], gl.minimum(M, C.tile_rows) if C.g.swapped else M, work[6], C)


@jit
def stages_of(job, work, C: gl.constexpr):
    """The range of a job's stages along K, which is empty if it has no product."""
    stages, share = work[2:4]
    first = cluster_place()[1] * share if C.splits else stages * 0
    last = gl.minimum(first + share, stages) if C.splits else stages
    return first, gl.where((job[1] < job[2]) & (job[0] < work[0][2]), last, first)


@jit
def load_stages(job, first, last, place, source, C: gl.constexpr, EARLY: gl.constexpr = False):
    group, row, _, column = job
    group_rows, nbytes, policy = source
    stages = own_memory(C), place[0], place[1], last - first, first * (C.g.steps * C.step)
    rows = group * group_rows[0] + row, group * group_rows[1] + column, group * group_rows[2] + column
    run_assembly(C.early_loading if EARLY else C.loading, stages + job + rows + (nbytes, policy))
    return skip(place, last - first, C)


@jit
def load_first_stage(source, work, C: gl.constexpr):
    """Before the warps take their roles, which would delay it by 0.4 us. Loading its scales here would cost more."""
    turn = gl.to_tensor(0)
    job = inside(own_tile(turn, work, C), work[1][1], C)
    first, _ = stages_of(job, work, C)
    pdl_wait(C.pdl)
    load_stages(job, first, first + 1, (turn, turn), source, C, True)


@jit
def load_tiles(source, work, mailbox, C: gl.constexpr):
    turn = gl.to_tensor(0)
    place, live = (turn, turn + 1), turn == 0
    pdl_wait(C.pdl)
    while live:
        job = inside(read_letter(turn, mailbox) if C.grouped else own_tile(turn, work, C), work[1][1], C)
        first, last = stages_of(job, work, C)
        if first == last:
            wait(empty(place, C), place[1])
            post_job(notes(place, C), job)
            arrive(full(place, C))
            place = advance(place, C)
        if C.grouped:
            middle = gl.maximum(last - C.draws_ahead, first)
            place = load_stages(job, first, middle, place, source, C)
            collect_letter(mailbox)
            place = load_stages(job, middle, last, place, source, C)
        else:
            done = gl.where(turn == 0, C.early, 0)
            place = load_stages(job, first + done, last, skip(place, done, C), source, C)
        live, turn = (job[1] < job[2]) & (not C.splits), turn + 1
    end_warp()
