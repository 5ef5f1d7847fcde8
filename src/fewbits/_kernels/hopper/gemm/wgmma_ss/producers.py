"""The two producer warps: one fills each stage with tiles by TMA, and one its header with scales.

The first also writes the `WorkTile` in the header. One with nothing to multiply takes a stage that holds nothing else.
Each CTA loads its own tiles: multicast of the weights gains under 2% from 2048 rows on, and loses up to 4% with fewer.
"""

from functools import cache
from typing import Any, NamedTuple

from fewbits._kernels.common.gemm.tile_coords import WorkTile
from fewbits._kernels.common.tile_eval import column_offsets, row_ptrs
from fewbits._kernels.gluon import constexpr_function, gl, jit
from fewbits._kernels.gluon.inline_ptx import Assembly, assembly, in_one_lane, prefetch_to_l2, run_assembly
from fewbits._kernels.gluon.pipeline import PipelineState, advance, cluster_position, end_warp
from fewbits._kernels.hopper.gemm.tile_scheduler import dense_work, peek_mailbox, receive_work, release_mailbox
from fewbits._kernels.hopper.gemm.wgmma_ss import smem
from fewbits._kernels.hopper.gemm.wgmma_ss.smem import ROW_BYTES, WGMMA_M, WORK_BYTES, OperandTile, SmemLayout
from fewbits._kernels.runtime.pdl import pdl_wait

# A descriptor is five of a kernel's parameters, of which the first is its tensor map.
_MAPS = [f"wgmma_ss_kernel_param_{5 * i}" for i in range(3)]
_COPY = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"


class TmaParams(NamedTuple):
    x_group_rows: Any  # from one group to the next
    w_group_rows: Any
    second_group_rows: Any
    nbytes: Any  # of a stage
    policy: Any  # L2's, for the weights


@cache
def prefetch_maps_ptx(layout: SmemLayout) -> Assembly:
    lines = [f"mov.b64 map, {name}; prefetch.param.tensormap [map];" for name in _MAPS[: 1 + layout.weights]]
    return assembly("", [".reg .b64 map;", *in_one_lane(lines)])


@cache
def tma_ptx(layout: SmemLayout, step: int, grouped: bool, waits: bool) -> Assembly:
    """Some stages of a work tile. In a grouped GEMM x is two boxes, and the second is loaded only if it has rows."""
    head = [f"mov.b64 map{i}, {_MAPS[i]}; cvta.param.u64 map{i}, map{i};" for i in range(1 + layout.weights)]
    head += [f"add.u32 lower, row, {WGMMA_M}; setp.lt.s32 two, lower, end; add.u32 lower, x, {WGMMA_M};"]
    head += [f"@two add.u32 nbytes, nbytes, {layout.steps * WGMMA_M * ROW_BYTES};"] * grouped
    lines = [
        f"st.shared.v4.b32 [header+{layout.headers}], {{group, row, end, column}};",
        f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [barrier+{layout.full}], nbytes;",
        f"mad.lo.u32 to, stage, {layout.stage_bytes}, memory;",
    ]
    boxes = [("", layout.x.rows + j * layout.w.rows, 1 + j, f"w{j}") for j in range(layout.weights)]
    boxes += [("", 0, 0, "x")] + [("@two ", WGMMA_M, 0, "lower")] * grouped
    for i in range(layout.steps):
        for guard, row, source, first in boxes:
            hint, policy = (".L2::cache_hint", ", policy") if source else ("", "")
            to = f"[to+{i * layout.step_bytes + row * ROW_BYTES}]"
            lines.append(f"{guard}{_COPY}{hint} {to}, [map{source}, {{k, {first}}}], [barrier+{layout.full}]{policy};")
        lines.append(f"add.u32 k, k, {step};")
    registers = ".reg .b64 map<3>; .reg .b32 to, lower; .reg .pred two;"
    inputs = "memory stage phase count k group row end column x w0 w1 nbytes policy:64"
    return assembly(inputs, [registers, *in_one_lane(head + smem.in_free_stages(layout, lines, waits))])


@jit
def shifted_inside(work, N, C: gl.constexpr):
    """TMA is slow to fill rows past the end, so the last tile moves back to end with the last column.

    The columns that it then shares with its neighbour are written twice, with the same bits.
    """
    end = gl.cdiv(N, C.column_unit) * C.column_unit
    return WorkTile(work.group, work.row, work.row_end, gl.maximum(gl.minimum(work.column, end - C.tile_columns), 0))


@jit
def own_work(wave, sched, C: gl.constexpr):
    tile = cluster_position().cluster if C.splits else gl.program_id(0)
    tile += wave * gl.num_programs(0)
    live, M = tile < sched.num_items, gl.minimum(sched.M, C.tile_rows) if C.smem.swap_ab else sched.M
    return dense_work(tile, live, M, sched.order, C)


@jit
def stage_range(work, sched, C: gl.constexpr):
    """The range of a work tile's stages along K, which is empty if it has nothing to multiply."""
    stages, split_stages = sched.along_k
    first = cluster_position().rank * split_stages if C.splits else stages * 0
    last = gl.minimum(first + split_stages, stages) if C.splits else stages
    return first, gl.where((work.row < work.row_end) & (work.group < sched.groups.num_groups), last, first)


@jit
def load_stages(work, first, last, state, source, C: gl.constexpr, EARLY: gl.constexpr = False):
    group, row, _, column = work
    x_rows, w_rows, second_rows, nbytes, policy = source
    stages = smem.base(C), state.stage, state.phase, last - first, first * (C.smem.steps * C.step)
    rows = group * x_rows + row, group * w_rows + column, group * second_rows + column
    run_assembly(C.early_tma_ptx if EARLY else C.tma_ptx, stages + work + rows + (nbytes, policy))
    return smem.skip(state, last - first, C)


@jit
def load_first_stage(source, sched, C: gl.constexpr):
    """Before the warps take their roles, which would delay it by 0.4 us. Loading its scales here would cost more."""
    wave = gl.to_tensor(0)
    work = shifted_inside(own_work(wave, sched, C), sched.N, C)
    first, _ = stage_range(work, sched, C)
    pdl_wait(C.pdl)
    load_stages(work, first, first + 1, PipelineState(wave, wave), source, C, True)


@jit
def tma_producer(source, sched, mailbox, C: gl.constexpr):
    wave = gl.to_tensor(0)
    state, live = PipelineState(wave, wave + 1), wave == 0
    pdl_wait(C.pdl)
    while live:
        work = shifted_inside(peek_mailbox(wave, mailbox) if C.grouped else own_work(wave, sched, C), sched.N, C)
        first, last = stage_range(work, sched, C)
        if first == last:
            smem.wait(smem.empty(state, C), state.phase)
            smem.write_work(smem.header(state, C), work)
            smem.arrive(smem.full(state, C))
            state = advance(state, C)
        if C.grouped:
            middle = gl.maximum(last - C.draws_ahead, first)
            state = load_stages(work, first, middle, state, source, C)
            release_mailbox(mailbox)
            state = load_stages(work, middle, last, state, source, C)
        else:
            done = gl.where(wave == 0, C.early, 0)
            state = load_stages(work, first + done, last, smem.skip(state, done, C), source, C)
        live, wave = (work.row < work.row_end) & (not C.splits), wave + 1
    end_warp()


# The scale producer copies by cp.async. It shares its warp scheduler with two consumer warps, and gets an instruction
# in only every few cycles. With more than a few for each copy it would set the pace of the whole kernel.

LANES = 32
_LANES = gl.constexpr(LANES)
_ARRIVE_ON_COPY = "cp.async.mbarrier.arrive.noinc.shared::cta.b64"
_ARRIVE_EMPTY = gl.constexpr(assembly("at", [f"{_ARRIVE_ON_COPY} [at];"]))
_AWAIT_COPIES = gl.constexpr(assembly("", ["cp.async.wait_all;"]))


def _across(side: OperandTile) -> int:
    """The lanes that share a step. Where that leaves others, they take the next steps."""
    return min(1 << (side.scales - 1).bit_length(), LANES)


def _scales_per_lane(side: OperandTile) -> int:
    return -(-side.scales // LANES)


across, scales_per_lane = constexpr_function(_across), constexpr_function(_scales_per_lane)


def _lane_lines(layout: SmemLayout, n: int, side: OperandTile, in_rows: bool) -> list[str]:
    """A lane's step in a stage, and where its scale goes. Spare lanes repeat a copy, or fill the padding.

    Each 16 scales are put in the order in which a thread finds its own together.
    """
    lines = [
        f".reg .b32 ahead{n}, to{n}; mov.u32 t, %laneid; shr.u32 ahead{n}, t, {_across(side).bit_length() - 1};",
        f"and.b32 ahead{n}, ahead{n}, {layout.steps - 1}; and.b32 t, t, {_across(side) - 1};",
    ]
    if side.unit == 1:
        kept, raised, lowered = (16, 7, 3) if in_rows else (17, 6, 2)
        lines.append(f"and.b32 block, t, 8; shr.u32 block, block, {lowered}; and.b32 size, t, {raised};")
        lines.append(f"mad.lo.u32 block, size, 2, block; and.b32 t, t, {kept}; add.u32 t, t, block;")
    return [*lines, f"shl.b32 t, t, 2; mad.lo.u32 to{n}, ahead{n}, {side.step_bytes}, t;"]


def _copy_lines(layout: SmemLayout, n: int, side: OperandTile, at: int, steps_in_block: int) -> list[str]:
    """One stage of one operand. Steps past K get zeros."""
    lines, together = [f"add.u32 to, header, to{n};"], LANES // _across(side)
    for first in range(0, layout.steps, together):
        lines.append(f"add.u32 t, step, {first};")
        if layout.steps > 1:
            lines += [f"add.u32 t, t, ahead{n};"] * (together > 1)
            lines.append("setp.le.u32 p, t, final; selp.b32 size, 4, 0, p; min.u32 t, t, final;")
        lines.append(f"div.u32 t, t, {steps_in_block};" * (steps_in_block > 1))
        for i in range(_scales_per_lane(side)):
            to = layout.headers + at + first * side.step_bytes + i * 4 * LANES
            lines.append(f"mad.wide.u32 from, t, stride{n}, ptr{n}_{i};")
            lines.append(f"cp.async.ca.shared.global [to+{to}], [from], 4{', size' * (layout.steps > 1)};")
    return lines


@cache
def scales_ptx(layout: SmemLayout, steps_in_blocks: tuple[int, ...]) -> Assembly:
    """Some stages of a work tile. `steps_in_blocks` is for x and each weight, and 0 where there is no scale."""
    inputs, head, lines = "memory stage phase count step final", [], []
    for n, steps_in_block in enumerate(steps_in_blocks):
        side, at = (
            (layout.w, layout.w_scales + (n - 1) * layout.steps * layout.w.step_bytes) if n else (layout.x, WORK_BYTES)
        )
        if steps_in_block:
            inputs += f" stride{n}" + "".join(f" ptr{n}_{i}:64" for i in range(_scales_per_lane(side)))
            head += _lane_lines(layout, n, side, bool(n) == layout.swap_ab)
            lines += _copy_lines(layout, n, side, at, steps_in_block)
    lines.append(f"{_ARRIVE_ON_COPY} [barrier+{layout.full}]; add.u32 step, step, {layout.steps};")
    head = [".reg .b32 t, to, block, size; .reg .b64 from;", *smem.uniform("memory", "stage", "phase", "count"), *head]
    return assembly(inputs, [*head, *smem.in_free_stages(layout, lines)])


@jit
def lanes():
    return gl.arange(0, _LANES, gl.BlockedLayout([1], [_LANES], [gl.num_warps()], [0]))


@jit
def scale_sources(arguments, group, row, end, T: gl.constexpr, X: gl.constexpr):
    """The bytes from one block to the next, and where each lane's rows start. Those past the end borrow the last."""
    found = ()
    if T is not None:
        found += (column_offsets(arguments, gl.to_tensor(4), T).to(gl.int32),)
        for i in gl.static_range(scales_per_lane(X)):
            scales = i * _LANES + lanes() % across(X)
            rows = gl.minimum(row + scales * X.unit, end - 1)
            found += (row_ptrs(arguments, group, rows, T) + rows * 0,)
    return found


@jit
def scale_stages(work, first, last, state, arguments, N, steps, C: gl.constexpr):
    group, row, end, column = work
    inputs = smem.base(C) + lanes() * 0, state.stage, state.phase, last - first, first * C.smem.steps, steps - 1
    inputs += scale_sources(arguments, group, row, end, C.x_scale, C.x)
    inputs += scale_sources(arguments, group, column, N, C.w_scale, C.w)
    inputs += scale_sources(arguments, group, column, N, C.second_scale, C.w)
    run_assembly(C.scales_ptx, inputs)
    return smem.skip(state, last - first, C)


@jit
def prefetch_side(arguments, first, end, step, T: gl.constexpr, X: gl.constexpr, C: gl.constexpr):
    if T is not None:
        rows = gl.minimum(first + (lanes() & 3) * (X.rows // 4), end - 1)
        block = step * C.step // T.column_block if T.column_block > 0 else step * 0
        prefetch_to_l2(row_ptrs(arguments, first * 0, rows, T) + column_offsets(arguments, block, T), True)


@jit
def prefetch_first_scales(arguments, sched, steps, C: gl.constexpr):
    """Brings those of eight steps to L2 while the warps take their roles. Smaller tiles gain nothing by it."""
    work = shifted_inside(own_work(gl.to_tensor(0), sched, C), sched.N, C)
    first, _ = stage_range(work, sched, C)
    step = gl.minimum(first * C.smem.steps + (lanes() >> 2), steps - 1)
    pdl_wait(C.pdl)
    prefetch_side(arguments, work.row, work.row_end, step, C.x_scale, C.x, C)
    prefetch_side(arguments, work.column, sched.N, step, C.w_scale, C.w, C)
    prefetch_side(arguments, work.column, sched.N, step, C.second_scale, C.w, C)


@jit
def scale_producer(arguments, sched, steps, mailbox, C: gl.constexpr):
    if C.scale_warp:
        wave = gl.to_tensor(0)
        state, live, N = PipelineState(wave, wave + 1), wave == 0, sched.N
        pdl_wait(C.pdl)
        while live:
            work = shifted_inside(receive_work(wave, mailbox) if C.grouped else own_work(wave, sched, C), N, C)
            first, last = stage_range(work, sched, C)
            if first == last:
                smem.wait(smem.empty(state, C), state.phase)
                run_assembly(_ARRIVE_EMPTY, (smem.full(state, C),))
                state = advance(state, C)
            state = scale_stages(work, first, last, state, arguments, N, steps, C)
            live, wave = (work.row < work.row_end) & (not C.splits), wave + 1
        run_assembly(_AWAIT_COPIES, ())  # which must not outlive their warp
    end_warp()
