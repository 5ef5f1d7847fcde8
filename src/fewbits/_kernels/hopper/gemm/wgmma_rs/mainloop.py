"""The main loop for weights that wgmma cannot take as they are stored, which become its operand in registers.

wgmma gives each of four threads two of every eight elements along K. Gathering those would cost more than decoding
them. So a thread takes a quarter of a span as it lies, and x arrives with each span in the matching order, from
`staging`. Scales and zero points come straight from global memory, a step ahead, so they may have any strides.

`ring` is the tiles of x and of w, and the barriers that say that a stage is full and empty.
"""

from fewbits._kernels.common.codecs import decode_scale
from fewbits._kernels.common.tile_eval import column_offsets, row_places
from fewbits._kernels.gluon import (
    constexpr_function,
    gl,
    jit,
    mbarrier,
    reinterpret,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from fewbits._kernels.gluon.inline_ptx import prefetch_to_l2
from fewbits._kernels.gluon.pipeline import advance, await_turn, pass_turn
from fewbits._kernels.hopper.gemm.config import SLAB, SPAN
from fewbits._kernels.hopper.gemm.dequant import LIFT, decode_words


@constexpr_function
def words_layout(words: int):
    """For the words of one span: the rows are those of wgmma's operand, and a thread has a quarter of each."""
    quarter = words // 4
    registers = [[0, 1 << bit] for bit in range(quarter.bit_length() - 1)] + [[8, 0]]
    lanes = [[0, quarter], [0, 2 * quarter], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, words])


@jit
def in_pieces(words, D: gl.constexpr):
    return words.reshape(SLAB, D.pieces, words.shape[1] // D.pieces)


@jit
def parameter_places(arguments, where, k, T: gl.constexpr):
    """Rows and blocks past the end borrow the last one's parameters."""
    group, rows, K = where
    places = row_places(arguments, group, rows, T) + rows * 0
    return (
        places + column_offsets(arguments, gl.minimum(gl.cast(k, gl.uint32), K - 1) // T.column_block, T)
        if T.column_block > 0
        else places
    )


@jit
def load_parameter(arguments, where, k, T: gl.constexpr):
    if T is None:
        return gl.to_tensor(0)
    else:
        return gl.load(parameter_places(arguments, where, k, T))


@jit
def prefetch_parameter(arguments, where, step, fresh, T: gl.constexpr, C: gl.constexpr):
    if T is not None:
        for span in gl.static_range(C.spans):
            k = step * C.step + span * SPAN
            places, earlier = parameter_places(arguments, where, k, T), parameter_places(arguments, where, k - SPAN, T)
            wanted = fresh | (places.to(gl.int64) >> 5 != earlier.to(gl.int64) >> 5)
            prefetch_to_l2(places, wanted)


@jit
def prefetch_parameters(arguments, group, column, shape, step, fresh, C: gl.constexpr):
    """A warp brings each new sector of these to L2, as the weights are loaded."""
    rows = column + gl.arange(0, C.tile_columns, gl.BlockedLayout([1], [32], [1], [0]))
    where = (group, gl.minimum(rows, shape[0] - 1), shape[1])
    for box in gl.static_range(C.weights):
        prefetch_parameter(arguments, where, step, fresh, C.decoding.weights[box].scale, C)
        prefetch_parameter(arguments, where, step, fresh, C.decoding.weights[box].zero_point, C)


@jit
def load_parameters(arguments, group, column, shape, step, MMA: gl.constexpr, C: gl.constexpr):
    """A step's scale and zero point for each span and weight."""
    D: gl.constexpr = C.decoding
    WORDS: gl.constexpr = SPAN * D.bits // 32
    PIECES: gl.constexpr = in_pieces(gl.zeros((SLAB, WORDS), gl.uint32, words_layout(WORDS)), D).type.layout
    N, K = shape
    rows = gl.arange(0, SLAB, gl.SliceLayout(1, gl.SliceLayout(2, PIECES)))[:, None][:, :, None]
    piece = gl.arange(0, D.pieces, gl.SliceLayout(0, gl.SliceLayout(2, PIECES)))[None, :][:, :, None]
    by_piece = (group, gl.minimum(column + rows, N - 1), K)
    by_row = (group, gl.minimum(column + gl.arange(0, SLAB, gl.SliceLayout(1, MMA)), N - 1), K)
    loaded = ()
    for i in gl.static_range(C.spans * C.weights):
        k = step * C.step + i // C.weights * SPAN
        if D.joins:
            scale = load_parameter(arguments, by_piece, k + piece * (SPAN // D.pieces), D.weights[i % C.weights].scale)
        else:
            scale = load_parameter(arguments, by_row, k, D.weights[i % C.weights].scale)
        loaded += ((scale, load_parameter(arguments, by_piece, k, D.weights[i % C.weights].zero_point)),)
    return loaded


@jit
def decoded_span(
    ring, index, parameters, SPAN_NUMBER: gl.constexpr, GROUP: gl.constexpr, MMA: gl.constexpr, C: gl.constexpr
):
    D: gl.constexpr = C.decoding
    WORDS: gl.constexpr = SPAN * D.bits // 32
    SHARED: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=C.row_bytes, element_bitwidth=32, rank=2)
    slabs = reinterpret(ring[1], gl.uint32, [ring[1].shape[0] * C.warpgroups, SLAB, C.row_bytes // 4], SHARED)
    words = slabs.index(index * C.warpgroups + GROUP).slice(SPAN_NUMBER * WORDS, WORDS, 1).load(words_layout(WORDS))
    floats = decode_words(in_pieces(words, D), parameters[0], parameters[1], D.scale_storage, D)
    arranged = floats.reshape(SLAB, 4, SPAN // 8, 2).permute(0, 2, 1, 3).reshape(SLAB, SPAN)
    return gl.convert_layout(arranged, gl.DotOperandLayout(0, MMA, 2), True)


@jit
def zero_accumulators(C: gl.constexpr):
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, C.tile_rows, 16])
    return (gl.zeros((SLAB, C.tile_rows), gl.float32, MMA),) * C.weights


@jit
def await_products(pending):
    awaited = warpgroup_mma_wait(0, deps=pending)
    return (awaited,) if len(pending) == 1 else awaited


@jit
def promote(partial, scale, acc):
    # As plain arithmetic this is moved past the next wgmma and spills. Impure assembly stays where it is.
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [partial, scale, acc], dtype=gl.float32, is_pure=False, pack=1
    )


@jit
def decoded(arguments, ring, job, shape, steps, place, GROUP: gl.constexpr, C: gl.constexpr):
    first, last = steps
    BOXES: gl.constexpr = C.weights
    accumulators = zero_accumulators(C)
    MMA: gl.constexpr = accumulators[0].type.layout
    following = load_parameters(arguments, job[0], job[3], shape, first, MMA, C)
    for step in range(first, last):
        parameters, following = following, load_parameters(arguments, job[0], job[3], shape, step + 1, MMA, C)
        mbarrier.wait(ring[2].index(place[0]), place[1])
        started = ()
        for i in gl.static_range(C.spans * BOXES):
            w = decoded_span(ring, place[0] * BOXES + i % BOXES, parameters[i], i // BOXES, GROUP, MMA, C)
            x = ring[0].index(place[0] * C.spans + i // BOXES).permute((1, 0))
            if C.pingpong and i == 0:
                await_turn(GROUP)
            if C.decoding.promotes:
                product = warpgroup_mma(w, x, gl.zeros_like(accumulators[0]), use_acc=False, is_async=True)
            else:
                product = warpgroup_mma(w, x, accumulators[i] if i < BOXES else started[i - BOXES], is_async=True)
            started += (product,)
        if C.pingpong:
            pass_turn(GROUP)
        finished = await_products(started if C.decoding.promotes else started[len(started) - BOXES :])
        mbarrier.arrive(ring[3].index(place[0]))
        if C.decoding.promotes:
            for i in gl.static_range(len(finished)):
                scale = decode_scale(parameters[i][0], C.decoding.scale_storage, True)[:, None]
                accumulators += (promote(finished[i], scale, accumulators[i]),)
            finished = accumulators[len(finished) :]
        accumulators, place = finished, advance(place, C)
    if C.decoding.lifts_scales:
        for _ in gl.static_range(BOXES):
            accumulators = accumulators[1:] + (accumulators[0] * (2.0**126 / LIFT),)  # noqa: RUF005
    return accumulators, place
