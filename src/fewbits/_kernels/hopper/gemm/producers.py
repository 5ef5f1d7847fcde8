"""The two producer warps of a wgmma GEMM: one fills each stage with tiles by TMA, and one its header with scales.

The first also writes the `WorkTile` in the header. One with nothing to multiply takes a stage that holds nothing else.
Each CTA loads its own tiles: multicast of the weights gains under 2% from 2048 rows on, and loses up to 4% with fewer.
"""

from collections import Counter, namedtuple
from functools import cache
from typing import Any, NamedTuple

from fewbits._kernels.common.gemm.tile_coords import WorkTile
from fewbits._kernels.gluon import gl, jit
from fewbits._kernels.gluon.inline_ptx import WARP_NUMBER, Assembly, assembly, in_one_lane, run_assembly
from fewbits._kernels.gluon.pipeline import PipelineState, advance, cluster_position, end_warp
from fewbits._kernels.hopper.gemm import stages as smem
from fewbits._kernels.hopper.gemm.stages import ROW_BYTES, Stages
from fewbits._kernels.hopper.gemm.tile_scheduler import dense_work, peek_mailbox, receive_work, release_mailbox
from fewbits._kernels.runtime.pdl import pdl_wait

KStages = namedtuple("KStages", "total per_cta")  # the second is for split-K
# The sizes must never cause a compilation.
UNSPECIALIZED = "x_group w_group second_group nbytes sizes_stride count M N K stages split_stages tiles policy".split()  # noqa: SIM905
_COPY = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"


class TmaParams(NamedTuple):
    x_group_rows: Any  # from one group to the next
    w_group_rows: Any
    second_group_rows: Any
    nbytes: Any  # of a stage
    policy: Any  # L2's, for the weights


def _maps(kernel: str, layout: Stages) -> list[str]:
    """A descriptor is five of a kernel's parameters, of which the first is its tensor map."""
    return [f"{kernel}_param_{5 * i}" for i in range(1 + layout.weights)]


@cache
def prefetch_maps_ptx(kernel: str, layout: Stages) -> Assembly:
    lines = [f"mov.b64 map, {name}; prefetch.param.tensormap [map];" for name in _maps(kernel, layout)]
    return assembly("", [".reg .b64 map;", *in_one_lane(lines)])


@cache
def tma_ptx(kernel: str, layout: Stages, x_rows: int, waits: bool) -> Assembly:
    """Some stages of a work tile, from stage `number` on. `nbytes` counts only the boxes that are always loaded."""
    boxes = layout.tma_boxes(x_rows)
    head = [f"mov.b64 map{i}, {name}; cvta.param.u64 map{i}, map{i};" for i, name in enumerate(_maps(kernel, layout))]
    head += [f"mul.lo.u32 k{i}, number, {k};" for i, k in enumerate(layout.stage_k)]
    for row, count in Counter(box.row for box in boxes if box.row).items():
        head.append(f".reg .b32 x{row}; .reg .pred has{row}; add.u32 x{row}, row, {row};")
        head.append(f"setp.lt.s32 has{row}, x{row}, end; add.u32 x{row}, x0, {row};")
        head.append(f"@has{row} add.u32 nbytes, nbytes, {count * x_rows * ROW_BYTES};")
    lines = [
        f"st.shared.v4.b32 [header+{layout.headers}], {{group, row, end, column}};",
        f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [barrier+{layout.full}], nbytes;",
        f"mad.lo.u32 to, stage, {layout.stage_bytes}, memory;",
    ]
    for source, to, k, row in boxes:
        hint, policy, first = (".L2::cache_hint", ", policy", f"w{source}") if source else ("", "", f"x{row}")
        copy = f"{_COPY}{hint} [to+{to}], [map{source}, {{t, {first}}}], [barrier+{layout.full}]{policy};"
        lines += [f"add.u32 t, k{min(source, 1)}, {k};", f"@has{row} {copy}" if row else copy]
    lines += [f"add.u32 k{i}, k{i}, {k};" for i, k in enumerate(layout.stage_k)]
    inputs = "memory stage phase count number group row end column x0 w1 w2 nbytes policy:64"
    body = in_one_lane(head + smem.in_free_stages(layout, lines, waits))
    return assembly(inputs, [".reg .b64 map<3>; .reg .b32 to, t, k<2>;", *body])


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
    live, M = tile < sched.num_items, gl.minimum(sched.M, C.tile_rows) if C.smem.has_all_rows else sched.M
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
    stages = smem.base(C), state.stage, state.phase, last - first, first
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
ARRIVE_ON_COPY = "cp.async.mbarrier.arrive.noinc.shared::cta.b64"
_ARRIVE_EMPTY = gl.constexpr(assembly("at", [f"{ARRIVE_ON_COPY} [at];"]))
_AWAIT_COPIES = gl.constexpr(assembly("", ["cp.async.wait_all;"]))


@jit
def lanes():
    return gl.arange(0, _LANES, gl.BlockedLayout([1], [_LANES], [gl.num_warps()], [0]))


@jit
def produce_scales(arguments, sched, K, mailbox, C: gl.constexpr, COPY: gl.constexpr):
    """`COPY` is the kernel's own, and fills the headers of a range of stages."""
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
            COPY(work, first, last, state, arguments, N, K, C)
            state = smem.skip(state, last - first, C)
            live, wave = (work.row < work.row_end) & (not C.splits), wave + 1
        run_assembly(_AWAIT_COPIES, ())  # which must not outlive their warp
    end_warp()


@jit
def start_pipeline(source, sched, C: gl.constexpr):
    """What comes before the warps take their roles. Gives the warp's number."""
    warp = gl.inline_asm_elementwise(WARP_NUMBER, "=r", [], gl.int32, False, 1)
    if warp == 0:
        run_assembly(C.prefetch_maps_ptx, ())
    run_assembly(C.init_barriers_ptx, (smem.base(C), warp))
    if C.early and warp == 0:
        load_first_stage(source, sched, C)
    return warp
