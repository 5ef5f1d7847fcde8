"""How the scale producer fills a header with the scales of each step."""

from functools import cache

from fewbits._kernels.common.tile_eval import column_offsets, row_ptrs
from fewbits._kernels.gluon import constexpr_function, gl, jit
from fewbits._kernels.gluon.inline_ptx import Assembly, assembly, prefetch_to_l2, run_assembly
from fewbits._kernels.hopper.gemm import stages as smem
from fewbits._kernels.hopper.gemm.producers import (
    ARRIVE_ON_COPY,
    LANES,
    lanes,
    own_work,
    produce_scales,
    shifted_inside,
    stage_range,
)
from fewbits._kernels.hopper.gemm.stages import WORK_BYTES
from fewbits._kernels.hopper.gemm.wgmma_ss.smem import OperandTile, SmemLayout
from fewbits._kernels.runtime.pdl import pdl_wait

_LANES = gl.constexpr(LANES)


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
    lines.append(f"{ARRIVE_ON_COPY} [barrier+{layout.full}]; add.u32 step, step, {layout.steps};")
    head = [".reg .b32 t, to, block, size; .reg .b64 from;", *smem.uniform("memory", "stage", "phase", "count"), *head]
    return assembly(inputs, [*head, *smem.in_free_stages(layout, lines)])


@jit
def last_step(K, C: gl.constexpr):
    return ((K - 1).to(gl.uint32) // C.step).to(gl.int32)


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
def scale_stages(work, first, last, state, arguments, N, K, C: gl.constexpr):
    group, row, end, column = work
    inputs = smem.base(C) + lanes() * 0, state.stage, state.phase, last - first, first * C.smem.steps, last_step(K, C)
    inputs += scale_sources(arguments, group, row, end, C.x_scale, C.x)
    inputs += scale_sources(arguments, group, column, N, C.w_scale, C.w)
    inputs += scale_sources(arguments, group, column, N, C.second_scale, C.w)
    run_assembly(C.scales_ptx, inputs)


@jit
def prefetch_side(arguments, first, end, step, T: gl.constexpr, X: gl.constexpr, C: gl.constexpr):
    if T is not None:
        rows = gl.minimum(first + (lanes() & 3) * (X.rows // 4), end - 1)
        block = step * C.step // T.column_block if T.column_block > 0 else step * 0
        prefetch_to_l2(row_ptrs(arguments, first * 0, rows, T) + column_offsets(arguments, block, T), True)


@jit
def prefetch_first_scales(arguments, sched, K, C: gl.constexpr):
    """Brings those of eight steps to L2 while the warps take their roles. Smaller tiles gain nothing by it."""
    work = shifted_inside(own_work(gl.to_tensor(0), sched, C), sched.N, C)
    first, _ = stage_range(work, sched, C)
    step = gl.minimum(first * C.smem.steps + (lanes() >> 2), last_step(K, C))
    pdl_wait(C.pdl)
    prefetch_side(arguments, work.row, work.row_end, step, C.x_scale, C.x, C)
    prefetch_side(arguments, work.column, sched.N, step, C.w_scale, C.w, C)
    prefetch_side(arguments, work.column, sched.N, step, C.second_scale, C.w, C)


@jit
def scale_producer(arguments, sched, K, mailbox, C: gl.constexpr):
    produce_scales(arguments, sched, K, mailbox, C, scale_stages)
