"""Cast-transpose: the kernel that reads a tile once, and writes it quantized both as it is and transposed.

It runs three programs as `map_kernel` does: that of the source, and that of each copy on its own view of the tile. The
source has one block in each row, because Triton 3.6 may reduce the wrong lanes of an axis that a reshape has merged.
"""

import triton
import triton.language as tl

from fewbits._kernels.common.codecs import bits_of, from_storage
from fewbits._kernels.common.tile_eval import KernelArgs
from fewbits._kernels.portable.elementwise.kernel import MapCoords, along_axis, as_rows, locate, run_program
from fewbits._kernels.runtime.pdl import pdl_wait


@triton.jit
def with_strides(fixed, loose, FIXED: tl.constexpr):
    """Four for each tensor. Any that may follow the row count comes from `loose`, which is never specialised."""
    strides = ()
    for i in tl.static_range(len(loose) // 4):
        own = ()
        for j in tl.static_range(4 * i, 4 * i + 4):
            own += (tl.cast(fixed[j] if FIXED >> j & 1 else loose[j], tl.int32 if j % 4 == 2 else tl.int64),)
        strides += (own,)
    return strides


@triton.jit
def along_rows(values, data, never):
    """The same values in f32, with each thread's in runs along the rows. Only for NVIDIA's GPUs.

    Left alone, Triton moves the finished bytes. Each thread then computes the scales of 16 columns, whose maxima
    cross all the warps. A load that never happens gives the tile the layout in which `data` is stored.

    Where one conversion to FP8 serves both copies, ptxas 12.8 leaves three bytes in eight of the transposed one
    unwritten. It cannot know that `never` is 0, and so converts twice even if no value has to change threads.
    """
    HEIGHT: tl.constexpr = values.shape[0]
    WIDTH: tl.constexpr = values.shape[2]
    unread = tl.load(data + tl.arange(0, HEIGHT)[:, None, None] * WIDTH + tl.arange(0, WIDTH)[None, None, :], never)
    COPY: tl.constexpr = "xor.b32 $0, $1, $3;"
    if values.dtype == tl.bfloat16:
        operands = [values, unread.to(tl.int16), never.to(tl.int16)]
        return from_storage(tl.inline_asm_elementwise(COPY, "=r,r,r,r", operands, tl.bfloat16, True, 2), "bf16", True)
    else:
        operands = [values, unread.to(tl.int32), never.to(tl.int32)]
        return tl.inline_asm_elementwise(COPY, "=f,f,r,r", operands, tl.float32, True, 1)


@triton.jit(do_not_specialize=["rows", "row_tiles"])
def cast_transpose_kernel(
    pointers, numbers, fixed, loose, sums, amax, rows, columns, length, row_tiles, column_tiles,
    FIXED: tl.constexpr, SOURCE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    PLAIN: tl.constexpr, ALIKE: tl.constexpr, DATA: tl.constexpr, NATIVE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`PLAIN` says that the source is a bf16 tensor, and `ALIKE` that the two copies have the same elements."""
    band, column_tile = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles
    row_tile, outer = band, ()
    if row_tiles is not None:
        row_tile, outer = band % row_tiles, (band // row_tiles,)
    tile = MapCoords(row_tile, column_tile, rows, columns, outer)
    arguments = KernelArgs(pointers, with_strides(fixed, loose, FIXED), numbers)
    _, column, real = along_axis(column_tile, columns, SOURCE.columns)
    pdl_wait(PDL)
    # Zeros outside change no sum and no maximum, so nothing below needs to know where the tensor ends.
    if PLAIN:
        VIEW: tl.constexpr = SOURCE.program.steps[0].detail
        pointer, mask, _ = locate(pointers, arguments.strides, tile, VIEW, SOURCE.rows, SOURCE.columns)
        stored = tl.load(pointer, mask, other=0.0)
        values = from_storage(stored, "bf16", NATIVE)
    else:
        stored = run_program(None, arguments, tile, SOURCE.program, SOURCE.rows, SOURCE.columns, SOURCE.result, NATIVE)
        stored = tl.where(as_rows(along_axis(row_tile, rows, SOURCE.rows).real) & real[None, :, :], stored, 0.0)
        values = stored
    if sums is not None:
        tl.store(sums + band.to(tl.int64) * columns + column, tl.sum(values, 0), real)
    if amax is not None:
        finite = tl.abs(tl.fma(values, 0.0, values))  # infinity becomes NaN, which `tl.max` passes over
        largest = tl.max(tl.max(tl.max(finite, 2), 0), 0)
        tl.atomic_max(amax, bits_of(tl.where(largest > 0, largest, 0.0)), sem="relaxed")
    if ROWS is not None:
        elements = run_program(values, arguments, tile, ROWS.program, ROWS.rows, ROWS.columns, ROWS.result, NATIVE)
        if ALIKE:
            stored, values = elements, elements
    if COLUMNS is not None:
        if NATIVE:
            turned = along_rows(tl.permute(stored, 2, 1, 0), pointers[DATA], rows < 0)
        else:
            turned = tl.permute(values, 2, 1, 0)
        across = MapCoords(column_tile, row_tile, columns, length, outer)
        run_program(turned, arguments, across, COLUMNS.program, COLUMNS.rows, COLUMNS.columns, COLUMNS.result, NATIVE)
