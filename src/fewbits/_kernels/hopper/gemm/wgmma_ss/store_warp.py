"""Writing a 16-bit result while the next tile is multiplied.

All SMs finish their tiles together, and L2 takes their stores several times slower than they can make them.
So a warpgroup only stages its rows in shared memory. A warp of its own then has TMA copy them out, row by row, which
needs no tensor map and can stop at any row.
"""

from functools import cache

from fewbits._kernels.common.tile_eval import STRIDES, row_ptrs
from fewbits._kernels.gluon import gl, jit
from fewbits._kernels.gluon.inline_ptx import Assembly, assembly, in_one_lane, operands, run_assembly, vector
from fewbits._kernels.gluon.pipeline import end_warp
from fewbits._kernels.hopper.gemm.epilogue import put_tile
from fewbits._kernels.hopper.gemm.wgmma_ss.smem import (
    WGMMA_M,
    SmemLayout,
    arrive,
    read_work,
    smem_base,
    staged_work,
    wait,
    write_work,
)
from fewbits._kernels.runtime.pdl import pdl_wait

BATCH = 16  # rows
_COPY = "cp.async.bulk.global.shared::cta.bulk_group"
_WGMMA_M = gl.constexpr(WGMMA_M)
# For 16 columns of a warpgroup's rows. Each lane names a row of one of stmatrix's four squares.
_STAGE = gl.constexpr(
    assembly(
        "to pitch",
        [
            ".reg .b32 t, row; mov.u32 t, %tid.x; and.b32 row, t, 96; shr.u32 row, row, 1;",
            "lop3.b32 row, t, 15, row, 0xEA; and.b32 t, t, 16; mad.lo.u32 t, row, pitch, t; add.u32 to, to, t;",
            f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [to], {vector(operands(8, 4))};",
        ],
        pack=8,
        tensors=1,
        narrow=True,
    )
)
_SHOW_TO_TMA = gl.constexpr(assembly("", ["fence.proxy.async.shared::cta;"]))


@cache
def store_rows_ptx(smem: SmemLayout) -> Assembly:
    """A warpgroup's rows. It ends once they have been read."""
    lines = [".reg .pred p;"]
    for count in (BATCH, 1):
        lines += [f"ROWS{count}:", f"setp.lt.s32 p, rows, {count}; @p bra END{count};"]
        for i in range(count):
            lines.append(f"{_COPY} [to], [from+{i * smem.pitch}], nbytes; add.u64 to, to, stride;")
        lines.append(f"add.u32 from, from, {count * smem.pitch}; sub.s32 rows, rows, {count};")
        lines += [f"bra ROWS{count};", f"END{count}:"]
    lines.append("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;")
    return assembly("from to:64 stride:64 rows nbytes", in_one_lane(lines))


@jit
def staged_rows(GROUP: gl.constexpr, C: gl.constexpr):
    return smem_base(C) + C.smem.staging + GROUP * _WGMMA_M * C.smem.pitch


@jit
def await_store_warp(phase, GROUP: gl.constexpr, C: gl.constexpr):
    wait(smem_base(C) + C.smem.staged_empty + 8 * GROUP, phase ^ 1)


@jit
def hand_over(work, GROUP: gl.constexpr, C: gl.constexpr):
    """One that is no job ends the writer."""
    run_assembly(_SHOW_TO_TMA, ())
    write_work(staged_work(GROUP, C), work)
    arrive(smem_base(C) + C.smem.staged_full + 8 * GROUP)


@jit
def put_staged(stored, arguments, coords, T: gl.constexpr):
    """`arguments` go on with where the result's column 0 would be staged, and the bytes from one row to the next."""
    if T.wide:
        whole = gl.broadcast(gl.broadcast(stored, coords[1])[0], coords[2])[0]
        to = arguments[3] + 2 * coords[3] + 2 * (coords[2] - coords[3] & -16)
        run_assembly(_STAGE, (whole.to(gl.int16, bitcast=True), to, arguments[4]))
    else:
        put_tile(stored, arguments, coords, T)


@jit
def store_warp(arguments, N, GROUP: gl.constexpr, C: gl.constexpr):
    if C.smem.staged:
        phase, base = gl.to_tensor(0), smem_base(C)
        stride = 2 * arguments[1][STRIDES * C.result.index + 1]
        pdl_wait(C.pdl)
        wait(base + C.smem.staged_full + 8 * GROUP, phase)
        group, row, end, column = read_work(staged_work(GROUP, C))
        while row < end:
            corner = row_ptrs(arguments, group, row, C.result) + column
            size = gl.minimum(end - row, _WGMMA_M), 2 * gl.minimum(N - column, C.tile_columns)
            run_assembly(C.store_rows_ptx, (staged_rows(GROUP, C), corner, stride, size[0], size[1]))
            arrive(base + C.smem.staged_empty + 8 * GROUP)
            phase ^= 1
            wait(base + C.smem.staged_full + 8 * GROUP, phase)
            group, row, end, column = read_work(staged_work(GROUP, C))
    end_warp()
