"""The staged stores of `wgmma_rs`. `stmatrix` transposes the result, and one warp copies out each consumer's part."""

from functools import cache

from fewbits._kernels.common.tile_eval import row_ptrs, strides_of
from fewbits._kernels.gluon import gl, jit
from fewbits._kernels.gluon.inline_ptx import Assembly, assembly, operands, run_assembly, vector
from fewbits._kernels.gluon.pipeline import end_warp
from fewbits._kernels.hopper.gemm.epilogue import put_tile
from fewbits._kernels.hopper.gemm.staging import hand_back, staged_part, take_over
from fewbits._kernels.hopper.gemm.wgmma_rs.smem import RsSmem
from fewbits._kernels.runtime.pdl import pdl_wait

# For 16 rows of a warp's 16 columns. Each lane names a row of one of stmatrix's four squares.
_STMATRIX = [
    ".reg .b32 t, row, half; mov.u32 t, %tid.x; and.b32 half, t, 16; shr.u32 half, half, 1;",
    "lop3.b32 row, t, 7, half, 0xEA; and.b32 half, t, 8; and.b32 t, t, 96; mad.lo.u32 t, half, 2, t;",
    "mad.lo.u32 t, row, pitch, t; add.u32 to, to, t;",
    f"stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [to], {vector(operands(8, 4))};",
]
_STAGE = gl.constexpr(assembly("to pitch", _STMATRIX, pack=8, tensors=1, narrow=True))
IN_FLIGHT = 4  # loads of 16 bytes


@jit
def put_staged(stored, arguments, coords, T: gl.constexpr):
    if T.wide:
        whole = gl.broadcast(gl.broadcast(stored, coords.rows)[0], coords.columns)[0]
        to = arguments.staging + coords.first_row * arguments.pitch
        to += (coords.rows - coords.first_row & -16) * arguments.pitch
        run_assembly(_STAGE, (whole.to(gl.int16, bitcast=True), to, arguments.pitch))
    else:
        put_tile(stored, arguments, coords, T)


@cache
def store_rows_ptx(smem: RsSmem) -> Assembly:
    """A consumer's part, of which only so many `rows` and `columns` are wanted."""
    across, down = 8, 4  # lanes
    words = [vector([f"word{4 * i + j}" for j in range(4)]) for i in range(IN_FLIGHT)]
    lines = [
        f".reg .b32 t, row, left, word<{4 * IN_FLIGHT}>; .reg .b64 wide; .reg .pred p; mov.u32 t, %laneid;",
        f"div.u32 row, t, {across}; rem.u32 t, t, {across}; shl.b32 t, t, 3; setp.lt.s32 p, t, columns;",
        "sub.s32 left, rows, row; selp.b32 left, left, 0, p; cvt.u64.u32 wide, row; mad.lo.u64 to, wide, stride, to;",
        f"mad.wide.u32 to, t, 2, to; mad.lo.u32 from, t, 2, from; mad.lo.u32 from, row, {smem.pitch}, from;",
        f"mul.lo.u64 stride, stride, {down}; ROWS:",
        *[f"ld.shared.v4.b32 {each}, [from+{i * down * smem.pitch}];" for i, each in enumerate(words)],
        *[
            f"setp.gt.s32 p, left, {i * down}; @p st.global.v4.b32 [to], {each}; add.u64 to, to, stride;"
            for i, each in enumerate(words)
        ],
        f"add.u32 from, from, {IN_FLIGHT * down * smem.pitch}; sub.s32 left, left, {IN_FLIGHT * down};",
        f"sub.s32 rows, rows, {IN_FLIGHT * down}; setp.gt.s32 p, rows, 0; @p bra.uni ROWS;",
    ]
    return assembly("from to:64 stride:64 rows columns", lines)


@jit
def store_warp(arguments, N, C: gl.constexpr):
    """An idle one makes up a whole warpgroup. A warp that Triton adds would never exit, and hold up its cluster."""
    if C.smem.staged:
        phase, stride = gl.to_tensor(0), 2 * strides_of(arguments, C.result).row
        live = phase == 0
        pdl_wait(C.pdl)
        while live:
            for consumer in gl.static_range(2):
                group, row, end, column = take_over(phase, consumer, C)
                column += consumer * (C.tile_columns // 2)
                corner, rows = row_ptrs(arguments, group, row, C.result) + column, gl.minimum(end - row, C.tile_rows)
                run_assembly(C.store_rows_ptx, (staged_part(consumer, C), corner, stride, rows, N - column))
                hand_back(consumer, C)
                live = row < end
            phase ^= 1
    end_warp()
