"""The warp that fills the ring's notes with scales, by cp.async.

It shares its scheduler with two warps that multiply, and gets an instruction in only every few cycles. With more than
a few for each copy it would set the pace of the whole kernel.
"""

from functools import cache

from fewbits._kernels.common.tile_eval import column_offsets, row_places
from fewbits._kernels.gluon import constexpr_function, gl, jit
from fewbits._kernels.gluon.inline_ptx import Assembly, assembly, prefetch_to_l2, run_assembly
from fewbits._kernels.gluon.pipeline import advance, end_warp
from fewbits._kernels.hopper.gemm.tile_scheduler import receive_job
from fewbits._kernels.hopper.gemm.wgmma_ss.barriers import empty, full, in_free_stages, own_memory, skip, uniform, wait
from fewbits._kernels.hopper.gemm.wgmma_ss.smem_layout import JOB_BYTES, Geometry, Side
from fewbits._kernels.hopper.gemm.wgmma_ss.tma_producer import inside, own_tile, stages_of
from fewbits._kernels.runtime.pdl import pdl_wait

LANES = 32
_LANES = gl.constexpr(LANES)
_ARRIVE = "cp.async.mbarrier.arrive.noinc.shared::cta.b64"
_ARRIVE_EMPTY = gl.constexpr(assembly("at", [f"{_ARRIVE} [at];"]))
_AWAIT_COPIES = gl.constexpr(assembly("", ["cp.async.wait_all;"]))


def _across(side: Side) -> int:
    """The lanes that share a step. Where that leaves others, they take the next steps."""
    return min(1 << (side.scales - 1).bit_length(), LANES)


def _turns(side: Side) -> int:
    return -(-side.scales // LANES)


across, turns = constexpr_function(_across), constexpr_function(_turns)


def _lane_lines(g: Geometry, n: int, side: Side, in_rows: bool) -> list[str]:
    """A lane's step in a stage, and where its scale goes. Spare lanes repeat a copy, or fill the padding.

    Each 16 scales are put in the order in which a thread finds its own together.
    """
    lines = [
        f".reg .b32 ahead{n}, to{n}; mov.u32 t, %laneid; shr.u32 ahead{n}, t, {_across(side).bit_length() - 1};",
        f"and.b32 ahead{n}, ahead{n}, {g.steps - 1}; and.b32 t, t, {_across(side) - 1};",
    ]
    if side.unit == 1:
        kept, raised, lowered = (16, 7, 3) if in_rows else (17, 6, 2)
        lines.append(f"and.b32 block, t, 8; shr.u32 block, block, {lowered}; and.b32 size, t, {raised};")
        lines.append(f"mad.lo.u32 block, size, 2, block; and.b32 t, t, {kept}; add.u32 t, t, block;")
    return [*lines, f"shl.b32 t, t, 2; mad.lo.u32 to{n}, ahead{n}, {side.step_bytes}, t;"]


def _copy_lines(g: Geometry, n: int, side: Side, at: int, steps_in_block: int) -> list[str]:
    """One stage of one operand. Steps past K get zeros."""
    lines, together = [f"add.u32 to, note, to{n};"], LANES // _across(side)
    for first in range(0, g.steps, together):
        lines.append(f"add.u32 t, step, {first};")
        if g.steps > 1:
            lines += [f"add.u32 t, t, ahead{n};"] * (together > 1)
            lines.append("setp.le.u32 p, t, final; selp.b32 size, 4, 0, p; min.u32 t, t, final;")
        lines.append(f"div.u32 t, t, {steps_in_block};" * (steps_in_block > 1))
        for turn in range(_turns(side)):
            to = g.notes + at + first * side.step_bytes + turn * 4 * LANES
            lines.append(f"mad.wide.u32 from, t, stride{n}, place{n}_{turn};")
            lines.append(f"cp.async.ca.shared.global [to+{to}], [from], 4{', size' * (g.steps > 1)};")
    return lines


@cache
def scaling(g: Geometry, steps_in_blocks: tuple[int, ...]) -> Assembly:
    """Some stages of a job. `steps_in_blocks` is for x and each weight, and 0 where there is no scale."""
    inputs, head, lines = "memory stage phase count step final", [], []
    for n, steps_in_block in enumerate(steps_in_blocks):
        side, at = (g.w, g.w_scales + (n - 1) * g.steps * g.w.step_bytes) if n else (g.x, JOB_BYTES)
        if steps_in_block:
            inputs += f" stride{n}" + "".join(f" place{n}_{turn}:64" for turn in range(_turns(side)))
            head += _lane_lines(g, n, side, bool(n) == g.swapped)
            lines += _copy_lines(g, n, side, at, steps_in_block)
    lines.append(f"{_ARRIVE} [barrier+{g.full}]; add.u32 step, step, {g.steps};")
    head = [".reg .b32 t, to, block, size; .reg .b64 from;", *uniform("memory", "stage", "phase", "count"), *head]
    return assembly(inputs, [*head, *in_free_stages(g, lines)])


@jit
def lanes():
    return gl.arange(0, _LANES, gl.BlockedLayout([1], [_LANES], [gl.num_warps()], [0]))


@jit
def sources(arguments, group, row, end, T: gl.constexpr, SIDE: gl.constexpr):
    """The bytes from one block to the next, and where each lane's rows start. Those past the end borrow the last."""
    found = ()
    if T is not None:
        found += (column_offsets(arguments, gl.to_tensor(4), T).to(gl.int32),)
        for turn in gl.static_range(turns(SIDE)):
            scales = turn * _LANES + lanes() % across(SIDE)
            rows = gl.minimum(row + scales * SIDE.unit, end - 1)
            found += (row_places(arguments, group, rows, T) + rows * 0,)
    return found


@jit
def scale_stages(job, first, last, place, arguments, N, steps, C: gl.constexpr):
    group, row, end, column = job
    inputs = own_memory(C) + lanes() * 0, place[0], place[1], last - first, first * C.g.steps, steps - 1
    inputs += sources(arguments, group, row, end, C.x_scale, C.x)
    inputs += sources(arguments, group, column, N, C.w_scale, C.w)
    inputs += sources(arguments, group, column, N, C.second_scale, C.w)
    run_assembly(C.scaling, inputs)
    return skip(place, last - first, C)


@jit
def prefetch_side(arguments, first, end, step, T: gl.constexpr, SIDE: gl.constexpr, C: gl.constexpr):
    if T is not None:
        rows = gl.minimum(first + (lanes() & 3) * (SIDE.rows // 4), end - 1)
        block = step * C.step // T.column_block if T.column_block > 0 else step * 0
        prefetch_to_l2(row_places(arguments, first * 0, rows, T) + column_offsets(arguments, block, T), True)


@jit
def prefetch_first_scales(arguments, work, steps, C: gl.constexpr):
    """Brings those of eight steps to L2 while the warps take their roles. Smaller tiles gain nothing by it."""
    job = inside(own_tile(gl.to_tensor(0), work, C), work[1][1], C)
    step = gl.minimum(stages_of(job, work, C)[0] * C.g.steps + (lanes() >> 2), steps - 1)
    pdl_wait(C.pdl)
    prefetch_side(arguments, job[1], job[2], step, C.x_scale, C.x, C)
    prefetch_side(arguments, job[3], work[1][1], step, C.w_scale, C.w, C)
    prefetch_side(arguments, job[3], work[1][1], step, C.second_scale, C.w, C)


@jit
def load_scales(arguments, work, steps, mailbox, C: gl.constexpr):
    if C.scale_warp:
        turn = gl.to_tensor(0)
        place, live, N = (turn, turn + 1), turn == 0, work[1][1]
        pdl_wait(C.pdl)
        while live:
            job = inside(receive_job(turn, mailbox) if C.grouped else own_tile(turn, work, C), N, C)
            first, last = stages_of(job, work, C)
            if first == last:
                wait(empty(place, C), place[1])
                run_assembly(_ARRIVE_EMPTY, (full(place, C),))
                place = advance(place, C)
            place = scale_stages(job, first, last, place, arguments, N, steps, C)
            live, turn = (job[1] < job[2]) & (not C.splits), turn + 1
        run_assembly(_AWAIT_COPIES, ())  # which must not outlive their warp
    end_warp()
