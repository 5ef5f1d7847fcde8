"""A step's scales and zero points, which a team loads a step ahead, decodes once, and shares through a table.

They come straight from global memory. Scales that join the elements come as words of four, and others may have any
strides. A table has an entry for each row and span, with a tile's rows in the order of `stages`.
"""

from fewbits._kernels.common.codecs import decode_scale
from fewbits._kernels.common.tile_eval import STRIDES, column_offsets, row_places
from fewbits._kernels.gluon import gl, jit
from fewbits._kernels.gluon.inline_ptx import prefetch_to_l2
from fewbits._kernels.hopper.gemm.config import SPAN
from fewbits._kernels.hopper.gemm.gemv import ptx
from fewbits._kernels.hopper.gemm.gemv.config import WARPS
from fewbits._kernels.hopper.gemm.gemv.dequant import joining_scales

LINE = gl.constexpr(128)  # the bytes of one prefetch


@jit
def parameter_of(thread, C: gl.constexpr):
    """The row, span and word of a thread's first parameter. Neighbours in the usual layouts go to neighbours."""
    if C.scale_words > 0:
        return thread // (C.width * C.scale_words), thread // C.scale_words % C.width, thread % C.scale_words
    else:
        return thread % C.table_rows, thread // C.table_rows, 0


@jit
def load_parameter(arguments, start, thread, step, T: gl.constexpr, C: gl.constexpr):
    loaded = ()
    if T is not None:
        row, span, word = parameter_of(thread, C)
        place, span = row_places(arguments, 0, start + row, T), step * C.width + span
        if C.scale_words > 0:
            place += (span * C.scale_words + word) * 4
        elif T.column_block > 0:
            place += column_offsets(arguments, span // (T.column_block // SPAN), T)
        for first in gl.static_range(0, C.columns, C.table_rows):
            inside = first + row % C.table_rows < C.columns
            loaded += (gl.load(place.to(gl.pointer_type(gl.uint32)) if C.scale_words > 0 else place, inside, 0),)
            place += C.table_rows * arguments[1][STRIDES * T.place + 1]
    return loaded


@jit
def load_parameters(arguments, start, thread, step, C: gl.constexpr):
    """A thread's share of a step's scales and then of its zero points, for each weight."""
    loaded = ()
    for i in gl.static_range(C.weights):
        scales = load_parameter(arguments, start, thread, step, C.decoding.weights[i].scale, C)
        loaded += (scales, load_parameter(arguments, start, thread, step, C.decoding.weights[i].zero_point, C))
    return loaded


@jit
def prefetch_scales(arguments, start, thread, steps, C: gl.constexpr):
    """A cluster's threads bring all its scales to L2 in whole lines, since a step takes only a few bytes of each row.

    Blocks of 32 have half as many scales, and gain nothing by it.
    """
    if C.scale_words == 2:
        lines = gl.cdiv(steps * (C.width * C.scale_words * 4), LINE)
        for line in range(thread.to(gl.int32), lines * C.columns, 32 * WARPS * C.cluster):
            for i in gl.static_range(C.weights):
                row = row_places(arguments, 0, start + line // lines, C.decoding.weights[i].scale)
                prefetch_to_l2(row + line % lines * LINE, True)


@jit
def write_table(table, loaded, thread, C: gl.constexpr):
    """Returns the union of the bits of the scales that join the elements."""
    row, span, word = parameter_of(thread, C)
    table += span * C.memory.span + (row // 8 * 8 + row % 4 * 2 + row // 4 % 2) * C.memory.entry + word * 8
    bits = gl.cast(0, gl.uint32)
    for kind in gl.static_range(len(loaded)):
        for i in gl.static_range(len(loaded[kind])):
            address = table + (kind // 2 * C.memory.parameters + i * C.table_rows * C.memory.entry)
            if kind % 2 == 1:
                ptx.store(address + C.memory.zero_points, (loaded[kind][i].to(gl.int32),))
            elif C.decoding.joins:
                ptx.store(address, joining_scales(loaded[kind][i], C.decoding))
                bits |= loaded[kind][i]
            else:
                ptx.store(address, (decode_scale(loaded[kind][i], C.decoding.scale_storage, True),))
    return bits


@jit
def read_zero_point(entries, lane, C: gl.constexpr):
    """That of a thread's row of w. `entries` is the address of those of a tile."""
    if C.decoding.weights[0].zero_point is None:
        return 0
    else:
        return ptx.load(entries + C.memory.zero_points + lane // 4 * 4, 1, gl.int32)[0]


@jit
def read_joining_scales(entries, lane, C: gl.constexpr):
    """Those of a thread's first two words of w, and of its last two."""
    if C.scale_words == 2:
        return ptx.load_each_twice(entries + lane * 4)
    elif C.scale_words == 1:
        scale = ptx.load_twice(entries + lane * 2)
        return scale, scale
    else:
        return 0, 0


@jit
def read_factors(entries, lane):
    """The scales of a thread's two columns of a tile's product."""
    return ptx.load(entries + lane % 4 * 8, 2, gl.float32)
