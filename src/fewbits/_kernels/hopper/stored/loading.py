"""The two warps that fill the ring: one with tiles by TMA, and one with their scales by cp.async.

The first also posts each stage's job in its notes. A job with no product takes one stage that holds nothing else.
"""

from functools import cache

from fewbits._kernels.hopper.assembly import Assembly, assembly, in_one_lane, run_assembly
from fewbits._kernels.hopper.gluon import constexpr_function, gl, jit
from fewbits._kernels.hopper.jobs import dense_job, draw_ticket, drawn_job, receive_job
from fewbits._kernels.hopper.ring import advance
from fewbits._kernels.hopper.stored.geometry import JOB_BYTES, ROW_BYTES, SLAB, Geometry
from fewbits._kernels.hopper.stored.joining import cluster_place, leave_cluster, meet_cluster
from fewbits._kernels.hopper.stored.memory import arrive, empty, full, notes, own_memory, post_job, wait
from fewbits._kernels.shared.pdl import await_producer
from fewbits._kernels.shared.routines import column_offsets, row_places

# A descriptor is five of a kernel's parameters, of which the first is its tensor map.
_MAPS = [f"stored_gemm_param_{5 * i}" for i in range(3)]
_COPY = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
_SCALE = gl.constexpr(
    assembly(
        "to from:64 size wanted",
        [".reg .pred p; setp.ne.b32 p, wanted, 0;", "@p cp.async.ca.shared.global [to], [from], 4, size;"],
    )
)
_ARRIVE_WHEN_LOADED = gl.constexpr(assembly("at", ["cp.async.mbarrier.arrive.noinc.shared::cta.b64 [at];"]))
_X_SCALES, _SLAB = gl.constexpr(JOB_BYTES), gl.constexpr(SLAB)
_DRAWS_AHEAD = gl.constexpr(2)  # the stages that hide the latency of a ticket


@cache
def prefetching(g: Geometry) -> Assembly:
    lines = [f"mov.b64 map, {name}; prefetch.param.tensormap [map];" for name in _MAPS[: 1 + g.weights]]
    return assembly("", [".reg .b64 map;", *in_one_lane(lines)])


@cache
def loading(g: Geometry, step: int, grouped: bool) -> Assembly:
    """One stage. In a grouped product x is two boxes, and the second is loaded only if it has rows."""
    lines = [f"mov.b64 map{i}, {name}; cvta.param.u64 map{i}, map{i};" for i, name in enumerate(_MAPS[: 1 + g.weights])]
    lines += ["setp.ne.b32 two, both, 0;", f"add.u32 lower, x, {SLAB};"]
    lines += [f"@two add.u32 nbytes, nbytes, {g.steps * SLAB * ROW_BYTES};"] * grouped
    lines += ["mbarrier.arrive.expect_tx.shared::cta.b64 _, [full], nbytes;"]
    for i in range(g.steps):
        lines.append(f"add.u32 column, k, {i * step};")
        boxes = [("", g.x.rows + j * g.w.rows, 1 + j, f"w{j}") for j in range(g.weights)]
        boxes += [("", 0, 0, "x")] + [("@two ", SLAB, 0, "lower")] * grouped
        for guard, row, source, first in boxes:
            hint, policy = (".L2::cache_hint", ", policy") if source else ("", "")
            lines.append(f"add.u32 at, to, {i * g.step_bytes + row * ROW_BYTES};")
            lines.append(f"{guard}{_COPY}{hint} [at], [map{source}, {{column, {first}}}], [full]{policy};")
    head = ".reg .b64 map<3>; .reg .b32 at, column, lower; .reg .pred two;"
    return assembly("to full k x w0 w1 both nbytes policy:64", [head, *in_one_lane(lines)])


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
    M, N = work[1]
    return dense_job(tile, tile < work[4], (gl.minimum(M, C.tile_rows) if C.g.swapped else M, N), C)


@jit
def stages_of(job, work, C: gl.constexpr):
    """The range of a job's stages along K, which is empty if it has no product."""
    stages, share = work[2:4]
    first = cluster_place()[1] * share if C.splits else stages * 0
    last = gl.minimum(first + share, stages) if C.splits else stages
    return first, gl.where((job[1] < job[2]) & (job[0] < work[0][2]), last, first)


@jit
def load_stage(job, index, place, source, C: gl.constexpr):
    group, row, end, column = job
    group_rows, nbytes, policy = source
    post_job(notes(place, C), job)
    to, k = own_memory(C) + place[0] * C.g.stage_bytes, index * (C.g.steps * C.step)
    rows = group * group_rows[0] + row, group * group_rows[1] + column, group * group_rows[2] + column
    run_assembly(C.loading, (to, full(place, C), k) + rows + ((row + _SLAB < end).to(gl.int32), nbytes, policy))  # noqa: RUF005


@jit
def load_stages(job, first, last, place, source, C: gl.constexpr):
    for index in range(first, last):
        wait(empty(place, C), place[1])
        load_stage(job, index, place, source, C)
        place = advance(place, C)
    return place


@jit
def load_first_stage(source, work, C: gl.constexpr):
    """Before the warps take their roles, which is most of a microsecond."""
    turn = gl.to_tensor(0)
    job = inside(own_tile(turn, work, C), work[1][1], C)
    first, _ = stages_of(job, work, C)
    await_producer(C.pdl)
    load_stage(job, first, (turn, turn), source, C)


@jit
def load_tiles(source, work, mailbox, C: gl.constexpr):
    turn = gl.to_tensor(0)
    place, cursor, ticket, live = (turn + C.early, turn + 1), (turn, turn, turn), turn, turn == 0
    meet_cluster(C)
    await_producer(C.pdl)
    while live:
        if C.grouped:
            job, cursor = drawn_job(turn, ticket, cursor, work, mailbox, C)
        else:
            job = own_tile(turn, work, C)
        job = inside(job, work[1][1], C)
        first, last = stages_of(job, work, C)
        if first == last:
            wait(empty(place, C), place[1])
            post_job(notes(place, C), job)
            arrive(full(place, C))
            place = advance(place, C)
        if C.grouped:
            middle = gl.maximum(last - _DRAWS_AHEAD, first)
            place = load_stages(job, first, middle, place, source, C)
            ticket = draw_ticket(turn, job, work)
            place = load_stages(job, middle, last, place, source, C)
        else:
            place = load_stages(job, first + gl.where(turn == 0, C.early, 0), last, place, source, C)
        live, turn = (job[1] < job[2]) & (not C.splits), turn + 1
    leave_cluster(C)


@constexpr_function
def scale_grid(steps: int, scales: int):
    """The shape and layout in which a warp has a stage's scales, by step."""
    across = 1 << (scales - 1).bit_length()
    lanes = min(across, 32)
    return max(steps, 32 // lanes), across, gl.BlockedLayout([1, 1], [32 // lanes, lanes], [1, 1], [1, 0])


@jit
def scale_indices(SIDE: gl.constexpr, C: gl.constexpr):
    GRID: gl.constexpr = scale_grid(C.g.steps, SIDE.scales)
    steps, scales = gl.arange(0, GRID[0], gl.SliceLayout(1, GRID[2])), gl.arange(0, GRID[1], gl.SliceLayout(0, GRID[2]))
    return steps[:, None], scales[None, :]


@jit
def first_scales(arguments, group, row, end, T: gl.constexpr, SIDE: gl.constexpr, C: gl.constexpr):
    """Where each row's scales start. Rows past the end borrow the last row's, and are never stored."""
    if T is None:
        return row
    else:
        rows = gl.minimum(row + scale_indices(SIDE, C)[1] * SIDE.unit, end - 1)
        return row_places(arguments, group, rows, T) + rows * 0


@jit
def stage_scales(
    to, arguments, places, step, steps, ROWS: gl.constexpr, T: gl.constexpr, SIDE: gl.constexpr, C: gl.constexpr
):
    """Each 16 are put in the order in which a thread finds its own together. Steps past K get zeros."""
    if T is not None:
        i, j = scale_indices(SIDE, C)
        wanted = (i < C.g.steps) & (j < SIDE.scales)
        if SIDE.unit == 1 and ROWS:
            j = (j & 0xF0) + (j & 7) * 2 + (j >> 3 & 1)
        elif SIDE.unit == 1:
            j = (j & 0xF1) + (j & 6) * 2 + (j >> 2 & 2)
        block = gl.minimum(step + i, steps - 1).to(gl.uint32) // (T.column_block // C.step)
        size = gl.where(step + i < steps, 4, 0) if C.g.steps > 1 else 4
        source = places + column_offsets(arguments, block.to(gl.int32), T)
        run_assembly(_SCALE, (to + i * SIDE.step_bytes + j * 4, source, size, wanted.to(gl.int32)))


@jit
def load_scales(arguments, work, steps, mailbox, C: gl.constexpr):
    meet_cluster(C)
    if C.scale_warp:
        turn = gl.to_tensor(0)
        place, live, N = (turn, turn + 1), turn == 0, work[1][1]
        await_producer(C.pdl)
        while live:
            job = inside(receive_job(turn, mailbox) if C.grouped else own_tile(turn, work, C), N, C)
            group, row, end, column = job
            first, last = stages_of(job, work, C)
            x = first_scales(arguments, group, row, end, C.x_scale, C.x, C)
            w = first_scales(arguments, group, column, N, C.w_scale, C.w, C)
            second = first_scales(arguments, group, column, N, C.second_scale, C.w, C)
            if first == last:
                wait(empty(place, C), place[1])
                run_assembly(_ARRIVE_WHEN_LOADED, (full(place, C),))
                place = advance(place, C)
            for index in range(first, last):
                wait(empty(place, C), place[1])
                step, to = index * C.g.steps, notes(place, C)
                stage_scales(to + _X_SCALES, arguments, x, step, steps, not C.g.swapped, C.x_scale, C.x, C)
                to += C.g.w_scales
                stage_scales(to, arguments, w, step, steps, C.g.swapped, C.w_scale, C.w, C)
                to += C.g.steps * C.w.step_bytes
                stage_scales(to, arguments, second, step, steps, C.g.swapped, C.second_scale, C.w, C)
                run_assembly(_ARRIVE_WHEN_LOADED, (full(place, C),))
                place = advance(place, C)
            live, turn = (row < end) & (not C.splits), turn + 1
    leave_cluster(C)
