"""Block-scaled FP8 GEMM: out = (x * x_scale) @ (w * w_scale).T + bias.

Programs are persistent. One warp fills a ring of shared-memory stages with operand tiles by TMA, and another
adds their scales by cp.async, which takes any strides. One or two warpgroups multiply. Each step of 128 along
K is a fresh wgmma whose result is scaled into an fp32 accumulator, because the instruction's own accumulator
is narrower than that.

wgmma takes a slab of 64 rows of its operand `a`, and 8 to 256 rows of `b`. With many rows x is `a`. With few,
the operands swap, so that the tensor cores do not work on padding.

TMA reads zeros past the edges of an operand, so any M, N and K work.
"""

from dataclasses import dataclass

from fewbits._kernels.hopper import cost
from fewbits._kernels.hopper.gluon import (
    arrive_when_loaded,
    async_load,
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    tma_load,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from fewbits._kernels.shared.gemm import UNSPECIALIZED
from fewbits._kernels.shared.launch import Constants
from fewbits._kernels.shared.pdl import await_producer
from fewbits._kernels.shared.split_k import add_parts, is_last, open_counter
from fewbits._kernels.shared.tiles import scale_pointers, split_steps, tile_position

STEP = gl.constexpr(cost.STEP)
SLAB = gl.constexpr(64)


@dataclass(frozen=True)
class Side(Constants):
    """An operand's part in a tile."""

    rows: int
    scales: int  # how many a stage holds: one a row, one for all rows, or none if they are the same along K
    rows_per_scale: int
    steps_per_scale: int


@dataclass(frozen=True)
class Config(Constants):
    """What the kernel is compiled for."""

    a: Side
    b: Side
    swapped: bool  # whether w is `a`, and all of x is one tile
    groups: int  # warpgroups that multiply
    slabs: int  # for each of them
    stages: int
    pdl: str
    overlap: int  # steps that a warpgroup with one slab has in flight
    wide_stores: bool  # whether the rows of `out` are whole, aligned runs of 8 elements


@jit
def locate(item, work, C: gl.constexpr):
    """The first rows of `a` and `b`, and the range of steps, of one split of one tile."""
    _, a_rows, b_rows, steps, split_bits = work
    first, last = split_steps(item, split_bits, steps)
    if C.swapped:
        return (item >> split_bits) * C.a.rows, 0, first, last
    else:
        i, j = tile_position(item >> split_bits, gl.cdiv(a_rows, C.a.rows), gl.cdiv(b_rows, C.b.rows))
        a_row = i * C.a.rows
        if C.a.scales != 1:
            # TMA is slow to fill rows past the end, so the last tile moves back to end with the last row. The
            # rows that it then shares with its neighbour are written twice, with the same bits.
            a_row = gl.maximum(gl.minimum(a_row, a_rows - C.a.rows), 0)
        return a_row, j * C.b.rows, first, last


@jit
def advance(stage, phase, C: gl.constexpr):
    wraps = stage == C.stages - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@jit
def first_scales(scales, rows, SIDE: gl.constexpr):
    base, row_count, row_stride, _ = scales
    return scale_pointers(base, rows, row_count, row_stride, SIDE.rows_per_scale)


@jit
def load_tiles(a, b, ring, work, C: gl.constexpr):
    a_tiles, b_tiles, _, _, full, empty = ring
    stage, phase = gl.to_tensor(0), gl.to_tensor(1)
    await_producer(C.pdl)
    for item in range(gl.program_id(0), work[0], gl.num_programs(0)):
        a_row, b_row, first, last = locate(item, work, C)
        for step in range(first, last):
            mbarrier.wait(empty.index(stage), phase)
            mbarrier.expect(full.index(stage), (C.a.rows + C.b.rows) * STEP)
            tma_load(a, [a_row, step * STEP], full.index(stage), a_tiles.index(stage))
            tma_load(b, [b_row, step * STEP], full.index(stage), b_tiles.index(stage))
            stage, phase = advance(stage, phase, C)


@jit
def load_scales(a_scales, b_scales, ring, work, C: gl.constexpr):
    LANES: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    _, _, a_staged, b_staged, full, empty = ring
    stage, phase = gl.to_tensor(0), gl.to_tensor(1)
    await_producer(C.pdl)
    for item in range(gl.program_id(0), work[0], gl.num_programs(0)):
        a_row, b_row, first, last = locate(item, work, C)
        a = first_scales(a_scales, a_row + gl.arange(0, a_staged.shape[1], LANES), C.a)
        b = first_scales(b_scales, b_row + gl.arange(0, b_staged.shape[1], LANES), C.b)
        for step in range(first, last):
            mbarrier.wait(empty.index(stage), phase)
            if C.a.scales > 0:
                async_load(a_staged.index(stage), a + (step // C.a.steps_per_scale).to(gl.int64) * a_scales[3])
            if C.b.scales > 0:
                async_load(b_staged.index(stage), b + (step // C.b.steps_per_scale).to(gl.int64) * b_scales[3])
            arrive_when_loaded(full.index(stage), increment_count=False)
            stage, phase = advance(stage, phase, C)


@jit
def staged_scale(ring, stage, ROW: gl.constexpr, MMA: gl.constexpr, C: gl.constexpr):
    """The product of a stage's scales for the slab that starts at ROW. It broadcasts against the slab."""
    _, _, a_staged, b_staged, _, _ = ring
    scale = gl.full((1, 1), 1.0, gl.float32, MMA)
    if C.a.scales > 1:
        scale = a_staged.index(stage).slice(ROW, SLAB).load(gl.SliceLayout(1, MMA))[:, None]
    elif C.a.scales == 1:
        scale = a_staged.index(stage).load(gl.SliceLayout(1, MMA))[:, None]
    if C.b.scales > 0:
        scale = scale * b_staged.index(stage).load(gl.SliceLayout(0, MMA))[None, :]
    return scale


@jit
def start_product(ring, stage, registers, ROW: gl.constexpr):
    a, b = ring[0].index(stage).slice(ROW, SLAB), ring[1].index(stage).permute((1, 0))
    return warpgroup_mma(a, b, registers, use_acc=False, is_async=True)


@jit
def promote(partial, scale, acc):
    # As plain arithmetic this is moved past the next wgmma and spills. Impure assembly stays where it is.
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [partial, scale, acc], dtype=gl.float32, is_pure=False, pack=1
    )


@jit
def named_barrier(INSTRUCTION: gl.constexpr):
    gl.inline_asm_elementwise(INSTRUCTION, "=r", [], dtype=gl.int32, is_pure=False, pack=1)


@jit
def product_in_turn(ring, stage, registers, ROW: gl.constexpr, GROUP: gl.constexpr):
    """The warpgroups start their products by turns, so that one scales while the other multiplies.

    Triton numbers its own barriers from 0, one for each partition, so 8 and 9 are free.
    """
    named_barrier("bar.sync 8, 256;" if GROUP == 0 else "bar.sync 9, 256;")
    pending = start_product(ring, stage, registers, ROW)
    named_barrier("bar.arrive 9, 256;" if GROUP == 0 else "bar.arrive 8, 256;")
    return warpgroup_mma_wait(0, deps=[pending])


@jit
def two_slabs(ring, steps, stage, phase, GROUP: gl.constexpr, MMA: gl.constexpr, C: gl.constexpr):
    """The main loop for two slabs. The registers hold just one partial product, which is why it is passed on."""
    ROW: gl.constexpr = 2 * GROUP * SLAB
    full, empty = ring[4], ring[5]
    top = gl.zeros((SLAB, C.b.rows), gl.float32, MMA)
    bottom, partial = top, top
    for _ in range(steps):
        mbarrier.wait(full.index(stage), phase)
        top_scale, bottom_scale = staged_scale(ring, stage, ROW, MMA, C), staged_scale(ring, stage, ROW + SLAB, MMA, C)
        partial = product_in_turn(ring, stage, partial, ROW, GROUP)
        top = promote(partial, top_scale, top)
        partial = product_in_turn(ring, stage, partial, ROW + SLAB, GROUP)
        mbarrier.arrive(empty.index(stage))
        bottom = promote(partial, bottom_scale, bottom)
        stage, phase = advance(stage, phase, C)
    return top, bottom, stage, phase


@jit
def overlapped(ring, acc, stage, phase, STEPS: gl.constexpr, ROW: gl.constexpr, C: gl.constexpr):
    """Several steps of one slab. All are started before the first is awaited, to hide wgmma's latency."""
    full, empty = ring[4], ring[5]
    started = ()
    for _ in gl.static_range(STEPS):
        mbarrier.wait(full.index(stage), phase)
        started += ((stage, start_product(ring, stage, gl.zeros_like(acc), ROW)),)  # type: ignore[assignment]
        stage, phase = advance(stage, phase, C)
    for i in gl.static_range(STEPS):
        scale = staged_scale(ring, started[i][0], ROW, gl.constexpr(acc.type.layout), C)
        partial = warpgroup_mma_wait(STEPS - 1 - i, deps=[started[i][1]])
        mbarrier.arrive(empty.index(started[i][0]))
        acc = promote(partial, scale, acc)
    return acc, stage, phase


@jit
def one_slab(ring, steps, stage, phase, GROUP: gl.constexpr, MMA: gl.constexpr, C: gl.constexpr):
    acc = gl.zeros((SLAB, C.b.rows), gl.float32, MMA)
    for _ in range(steps // C.overlap):
        acc, stage, phase = overlapped(ring, acc, stage, phase, C.overlap, GROUP * SLAB, C)
    if C.overlap > 1:
        for _ in range(steps % C.overlap):
            acc, stage, phase = overlapped(ring, acc, stage, phase, 1, GROUP * SLAB, C)
    return acc, stage, phase


@jit
def write_slab(acc, a_row, b_row, a_scales, b_scales, result, C: gl.constexpr):
    MMA: gl.constexpr = acc.type.layout
    RUNS: gl.constexpr = gl.BlockedLayout([4, 8], [4, 8], [4, 1], [1, 0])
    out, a_stride, b_stride, bias, bias_stride = result
    a_count, b_count = a_scales[1], b_scales[1]
    i = a_row + gl.arange(0, SLAB, gl.SliceLayout(1, MMA))[:, None]
    j = b_row + gl.arange(0, C.b.rows, gl.SliceLayout(0, MMA))[None, :]
    if C.a.scales == 0 and C.b.scales == 0:  # one factor, since a huge scale may meet a tiny one
        acc *= gl.load(first_scales(a_scales, i, C.a)) * gl.load(first_scales(b_scales, j, C.b))
    elif C.a.scales == 0:
        acc *= gl.load(first_scales(a_scales, i, C.a))
    elif C.b.scales == 0:
        acc *= gl.load(first_scales(b_scales, j, C.b))
    if bias is not None:
        n, N = (i, a_count) if C.swapped else (j, b_count)
        acc += gl.load(bias + n.to(gl.int64) * bias_stride, n < N).to(gl.float32)
    values = acc.to(out.dtype.element_ty)
    if C.wide_stores:
        # 64 columns at a time: a whole slab in shared memory would leave no room for the last stage.
        pieces = gl.split(values.reshape(SLAB, 2, 64).permute(0, 2, 1)) if C.b.rows == 128 else (values,)
        for p in gl.static_range(len(pieces)):
            r = a_row + gl.arange(0, SLAB, gl.SliceLayout(1, RUNS))[:, None]
            c = b_row + 64 * p + gl.arange(0, 64, gl.SliceLayout(0, RUNS))[None, :]
            # What Triton knows of the arguments' alignment does not reach a worker partition.
            places = gl.multiple_of(out + r.to(gl.int64) * a_stride + c, [16, 16])
            gl.store(places, gl.convert_layout(pieces[p], RUNS), (r < a_count) & (c < b_count // 8 * 8))
    else:
        gl.store(out + i.to(gl.int64) * a_stride + j.to(gl.int64) * b_stride, values, (i < a_count) & (j < b_count))


@jit
def multiply(a_scales, b_scales, result, scratch, ring, work, GROUP: gl.constexpr, C: gl.constexpr):
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, C.b.rows, 32])
    PART_SIZE: gl.constexpr = SLAB * C.b.rows
    items, split_bits = work[0], work[4]
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    await_producer(C.pdl)
    if C.slabs == 2 and GROUP == 1:
        named_barrier("bar.arrive 8, 256;")  # the first turn is the other warpgroup's
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        a_row, b_row, first, last = locate(item, work, C)
        a_row += GROUP * C.slabs * SLAB
        if C.slabs == 2:
            top, bottom, stage, phase = two_slabs(ring, last - first, stage, phase, GROUP, MMA, C)
            write_slab(top, a_row, b_row, a_scales, b_scales, result, C)
            write_slab(bottom, a_row + SLAB, b_row, a_scales, b_scales, result, C)
        else:
            slab = (item >> split_bits) * C.groups + GROUP
            counter = open_counter(scratch, slab, items * C.groups, split_bits, PART_SIZE)
            acc, stage, phase = one_slab(ring, last - first, stage, phase, GROUP, MMA, C)
            finished = split_bits == 0
            if not finished:
                # Parts are laid out as the registers are, so that each warp's accesses are contiguous.
                i = gl.arange(0, SLAB, gl.SliceLayout(1, MMA))[:, None]
                j = gl.arange(0, C.b.rows, gl.SliceLayout(0, MMA))[None, :]
                parts = scratch + (slab << split_bits) * PART_SIZE + (j // 8 * 8 * SLAB + j % 8 + i * 8)
                parts = gl.multiple_of(parts, [8, 8])
                finished = is_last(acc, parts, counter, item, split_bits, PART_SIZE)
                if finished:
                    acc = add_parts(acc, parts, item, split_bits, PART_SIZE)
            if finished:
                write_slab(acc, a_row, b_row, a_scales, b_scales, result, C)


@jit(do_not_specialize=[*UNSPECIALIZED, "N", "items", "steps", "out_row"])
def gemm_kernel(
    x, w, x_scale, w_scale, bias, out, scratch, M, N, items, steps, split_bits,
    x_scale_row, x_scale_k, w_scale_row, w_scale_k, bias_stride, out_row, out_column, C: gl.constexpr,
):  # fmt: skip
    x_scales, w_scales = (x_scale, M, x_scale_row, x_scale_k), (w_scale, N, w_scale_row, w_scale_k)
    if C.swapped:
        a, b, a_scales, b_scales = w, x, w_scales, x_scales
        result = (out, out_column, out_row, bias, bias_stride)
    else:
        a, b, a_scales, b_scales = x, w, x_scales, w_scales
        result = (out, out_row, out_column, bias, bias_stride)
    work = (items, a_scales[1], b_scales[1], steps, split_bits)

    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    full = gl.allocate_shared_memory(gl.int64, [C.stages, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [C.stages, 1], mbarrier.MBarrierLayout())
    ring = (
        gl.allocate_shared_memory(a.dtype, [C.stages, C.a.rows, STEP], a.layout),
        gl.allocate_shared_memory(b.dtype, [C.stages, C.b.rows, STEP], b.layout),
        gl.allocate_shared_memory(gl.float32, [C.stages, max(C.a.scales, 1)], FLAT),
        gl.allocate_shared_memory(gl.float32, [C.stages, max(C.b.scales, 1)], FLAT),
        full,
        empty,
    )
    for i in gl.static_range(C.stages):
        mbarrier.init(full.index(i), count=1 + 32)  # the TMA thread, and every lane that loads scales
        mbarrier.init(empty.index(i), count=C.groups)
    fence_async_shared()  # TMA must see the barriers initialised

    if C.groups == 1:
        gl.warp_specialize(
            [
                (multiply, (a_scales, b_scales, result, scratch, ring, work, 0, C)),
                (load_tiles, (a, b, ring, work, C)),
                (load_scales, (a_scales, b_scales, ring, work, C)),
            ],
            [1, 1],
            [40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (multiply, (a_scales, b_scales, result, scratch, ring, work, 0, C)),
                (multiply, (a_scales, b_scales, result, scratch, ring, work, 1, C)),
                (load_tiles, (a, b, ring, work, C)),
                (load_scales, (a_scales, b_scales, ring, work, C)),
            ],
            [4, 1, 1],
            [232, 40, 40],
        )
