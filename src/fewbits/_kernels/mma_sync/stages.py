"""Filling a stage with a step of K: x, w, and a table each of scales and zero points.

Rows past the end are not copied, and reach only results that are not stored. Past K, x and the parameters are 0, so the
products are. A chunk is 16 bytes, and a row's chunks are swizzled so that its readers use different banks.
"""

from collections import namedtuple
from functools import cache

from fewbits._kernels.common.codecs import scale_value
from fewbits._kernels.common.tile_eval import column_offsets, row_ptrs, strides_of
from fewbits._kernels.gluon import constexpr_function, gl, jit
from fewbits._kernels.gluon.inline_ptx import Assembly, assembly, run_assembly
from fewbits._kernels.mma_sync import ptx
from fewbits._kernels.mma_sync.dequant import folded_pair, offset_of

WARPS, THREADS = gl.constexpr(4), gl.constexpr(128)
OWN_ROWS = gl.constexpr(4)  # of w, which a thread multiplies. They are neighbours

# Where a thread copies its first chunk from, the bytes to the next row, and the rows from there to the tile's end.
Source = namedtuple("Source", "ptr stride rows")
# What a thread copies for a tile. `end` is that of the CTA's share of K, and `w` has a `Source` for each weight.
Walk = namedtuple("Walk", "arguments work N end thread x w")
Parameter = namedtuple("Parameter", "offset ptr exists inside")  # the first is that of its entry in the stage


@cache
def copying_x(count: int, every: int, pitch: int) -> Assembly:
    """Starts to copy `size` bytes of a chunk, and to clear the others, from one in `every` of the first `rows` rows."""
    lines = [".reg .pred p;"]
    for i in range(count):
        lines.append(f"setp.gt.s32 p, rows, {every * i};")
        lines.append(f"@p cp.async.cg.shared.global [at+{pitch * every * i}], [source], 16, size;")
        lines.append(f"mad.wide.u32 source, stride, {every}, source;")
    return assembly("at source:64 stride rows size", lines)


@cache
def copying_w(count: int, every: int, pitch: int, once: bool) -> Assembly:
    """The same for whole chunks of w. With `once` no other CTA reads them, so L2 is to drop them before x.

    ptxas 12.8 miscompiles a copy with a cache policy whose address ends with adding the stage, so the swizzle is last.
    """
    lines = [".reg .pred p; .reg .b32 to;"]
    lines += [".reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once;"] * once
    hint, policy = (".L2::cache_hint", ", once") if once else ("", "")
    for i in range(count):
        lines.append(f"setp.gt.s32 p, rows, {every * i};")
        lines.append(f"xor.b32 to, swizzle, {every * i // OWN_ROWS.value % 8 * 16}; xor.b32 to, at, to;")
        lines.append(f"@p cp.async.cg.shared.global{hint} [to+{pitch * every * i}], [source], 16{policy};")
        lines.append(f"mad.wide.u32 source, stride, {every}, source;")
    return assembly("at swizzle source:64 stride rows", lines)


@jit
def x_swizzle(number, C: gl.constexpr):
    """The place in 128 bytes of the quad with that number, and what the row with that number is swizzled by."""
    return number % (4 // C.x_bytes) * (32 * C.x_bytes)


@jit
def source_of(arguments, group, first, end, thread, CHUNKS: gl.constexpr, T: gl.constexpr):
    row = first + (thread // CHUNKS).to(gl.int32)
    ptr = row_ptrs(arguments, group, row, T).to(gl.pointer_type(gl.uint8)) + thread % CHUNKS * 16
    return Source(
        ptr, strides_of(arguments, T).row.to(gl.uint32) * (1 if T.packed or T.storage == "e4m3" else 2), end - row
    )


@jit
def walk_of(arguments, work, N, end, thread, C: gl.constexpr):
    row_end, column_end = gl.minimum(work.row_end, work.row + C.rows), gl.minimum(N, work.column + C.columns)
    x, w = source_of(arguments, work.group, work.row, row_end, thread, C.x_pitch // 16, C.x), ()
    for i in gl.static_range(C.weights):
        w += (source_of(arguments, work.group, work.column, column_end, thread, C.step // 32, C.w[i].itself),)
    return Walk(arguments, work, N, end, thread, x, w)


@jit
def fill_operands(stage, k, walk, C: gl.constexpr):
    thread, end, x = walk.thread, walk.end, walk.x
    row, chunk = thread // (C.step // 32), thread % (C.step // 32)
    for i in gl.static_range(C.weights):
        ptr, stride, rows = walk.w[i]
        at, swizzle = stage + (C.smem.w + i * C.columns * C.step // 2) + thread * 16, (row + i * C.columns) // OWN_ROWS
        rows = gl.where(k + chunk.to(gl.int32) * 32 < end, rows, 0)
        run_assembly(C.copy_w, (at, swizzle % 8 * 16, ptr + k // 2, stride, rows))
    row, chunk = thread // (C.x_pitch // 16), thread % (C.x_pitch // 16)
    inside = k + chunk.to(gl.int32) * (16 // C.x_bytes) < end
    at, source = stage + (thread * 16 ^ x_swizzle(row, C)), x.ptr + gl.where(inside, C.x_bytes * k, 0)
    run_assembly(C.copy_x, (at, source, x.stride, gl.where(k < end, x.rows, 0), gl.where(inside, 16, 0)))


# Scales and zero points may have any strides, and fewer bytes than a copy's four. So a thread copies the aligned word
# that holds one, and when that has arrived turns it into the table's entry. Where a row's scales are whole words of
# bytes, as those of MX and NVFP4 usually are, an entry is such a word, which its readers convert.


@jit
def parameter_of(k, walk, TURN: gl.constexpr, P: gl.constexpr, C: gl.constexpr):
    """Neighbours in memory go to neighbouring threads."""
    T: gl.constexpr = P.view
    number = walk.thread + TURN * THREADS
    if T.dense_axis == 1:
        row, block = number // C.blocks, number % C.blocks
    else:
        row, block = number % C.columns, number // C.columns
    first, column = k.to(gl.uint32) + block * C.block, walk.work.column + row.to(gl.int32)
    inside = first.to(gl.int32) < walk.end
    ptr = row_ptrs(walk.arguments, walk.work.group, gl.minimum(column, walk.N - 1), T)
    if T.column_block > 0:
        ptr += column_offsets(walk.arguments, gl.where(inside, first // T.column_block, 0), T)
    exists = (number < C.blocks * C.columns) | (C.blocks * C.columns >= (TURN + 1) * THREADS)
    return Parameter(P.offset + block * C.smem.block + row * 4, ptr, exists, inside)


@jit
def fill(stage, k, walk, C: gl.constexpr):
    """Starts the copies of the step that begins at `k`, as one group. Past the end it is empty."""
    fill_operands(stage, k, walk, C)
    for i in gl.static_range(len(C.parameters)):
        for turn in gl.static_range(C.turns):
            each = parameter_of(k, walk, turn, C.parameters[i].itself, C)
            address, size = each.ptr.to(gl.int64), 4
            if C.scale_words == 0 and each.ptr.dtype.element_ty.primitive_bitwidth < 32:
                size = (address.to(gl.int32) & 3) + each.ptr.dtype.element_ty.primitive_bitwidth // 8
                address &= -4
            ptx.copy_word(stage + each.offset, address, gl.where(each.inside, size, 0), each.exists & (k < walk.end))
    ptx.end_copies()


@constexpr_function
def _unsigned(dtype):
    return {8: gl.uint8, 16: gl.uint16, 32: gl.uint32}[dtype.primitive_bitwidth]


@jit
def entry_of(word, ptr, IS_SCALE: gl.constexpr, D: gl.constexpr):
    DTYPE: gl.constexpr = ptr.dtype.element_ty
    if DTYPE.primitive_bitwidth < 32:
        word >>= ptr.to(gl.int64).to(gl.uint32) % 4 * 8
    stored = word.to(_unsigned(DTYPE)).to(DTYPE, bitcast=True)
    if not IS_SCALE:
        return offset_of(stored, D)
    elif D.folds_scale:
        return folded_pair(stored.to(gl.uint32) * 0x10001, D)
    else:
        return scale_value(stored, D.scale_storage, False)


@jit
def convert_tables(stage, k, walk, C: gl.constexpr):
    """Each thread takes its own copies, which it sees without a barrier."""
    for i in gl.static_range(len(C.parameters)):
        if C.parameters[i].view.storage != "f32" and C.scale_words == 0:
            words = ()
            for turn in gl.static_range(C.turns):
                each = parameter_of(k, walk, turn, C.parameters[i].itself, C)
                words += ptx.load(stage + gl.where(each.exists, each.offset, 0), 1, gl.uint32)
            for turn in gl.static_range(C.turns):
                each = parameter_of(k, walk, turn, C.parameters[i].itself, C)
                entry = entry_of(words[turn], each.ptr, C.parameters[i].is_scale, C.dequant)
                ptx.store_if(stage + each.offset, entry, each.exists)
