"""The main loop for weights that wgmma cannot take as they are stored, which become its operand in registers.

wgmma gives each of four threads two of every eight elements along K. Gathering those would cost more than decoding
them. So a thread takes a quarter of a span as it lies, and x arrives with each span in the matching order, from
`staging`. Scales and zero points come straight from global memory, a step ahead, so they may have any strides.
"""

from fewbits._kernels.hopper.config import SLAB, SPAN
from fewbits._kernels.hopper.decoders import LIFT, decode_words
from fewbits._kernels.hopper.gluon import constexpr_function, gl, jit, reinterpret, warpgroup_mma
from fewbits._kernels.hopper.ring import (
    advance,
    await_products,
    await_stage,
    await_turn,
    pass_turn,
    promote,
    release,
    zero_accumulators,
)
from fewbits._kernels.shared.codecs import decode_scale
from fewbits._kernels.shared.routines import column_offsets, row_places

PREFETCH = gl.constexpr("{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; }")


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
        for span in gl.static_range(C.x.boxes):
            k = step * C.step + span * SPAN
            places, earlier = parameter_places(arguments, where, k, T), parameter_places(arguments, where, k - SPAN, T)
            wanted = fresh | (places.to(gl.int64) >> 5 != earlier.to(gl.int64) >> 5)
            gl.inline_asm_elementwise(PREFETCH, "=r,l,r", [places, wanted.to(gl.int32)], gl.int32, False, 1)


@jit
def prefetch_parameters(arguments, group, column, shape, step, fresh, C: gl.constexpr):
    """The warp that has no scales to stage brings each new sector of these to L2, as the weights are loaded."""
    rows = column + gl.arange(0, C.w.rows, gl.BlockedLayout([1], [32], [1], [0]))
    where = (group, gl.minimum(rows, shape[0] - 1), shape[1])
    for box in gl.static_range(C.w.boxes):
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
    for i in gl.static_range(C.x.boxes * C.w.boxes):
        k = step * C.step + i // C.w.boxes * SPAN
        if D.joins:
            scale = load_parameter(arguments, by_piece, k + piece * (SPAN // D.pieces), D.weights[i % C.w.boxes].scale)
        else:
            scale = load_parameter(arguments, by_row, k, D.weights[i % C.w.boxes].scale)
        loaded += ((scale, load_parameter(arguments, by_piece, k, D.weights[i % C.w.boxes].zero_point)),)
    return loaded


@jit
def decoded_span(
    ring, index, parameters, SPAN_NUMBER: gl.constexpr, GROUP: gl.constexpr, MMA: gl.constexpr, C: gl.constexpr
):
    D: gl.constexpr = C.decoding
    WORDS: gl.constexpr = SPAN * D.bits // 32
    SHARED: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=C.w.step, element_bitwidth=32, rank=2)
    slabs = reinterpret(ring[1], gl.uint32, [ring[1].shape[0] * C.warpgroups, SLAB, C.w.step // 4], SHARED)
    words = slabs.index(index * C.warpgroups + GROUP).slice(SPAN_NUMBER * WORDS, WORDS, 1).load(words_layout(WORDS))
    floats = decode_words(in_pieces(words, D), parameters[0], parameters[1], D.scale_storage, D)
    arranged = floats.reshape(SLAB, 4, SPAN // 8, 2).permute(0, 2, 1, 3).reshape(SLAB, SPAN)
    return gl.convert_layout(arranged, gl.DotOperandLayout(0, MMA, 2), True)


@jit
def decoded(arguments, ring, job, shape, first, last, place, GROUP: gl.constexpr, C: gl.constexpr):
    BOXES: gl.constexpr = C.w.boxes
    accumulators = zero_accumulators(C)
    MMA: gl.constexpr = accumulators[0].type.layout
    following = load_parameters(arguments, job[0], job[3], shape, first, MMA, C)
    for step in range(first, last):
        parameters, following = following, load_parameters(arguments, job[0], job[3], shape, step + 1, MMA, C)
        await_stage(ring, place)
        started = ()
        for i in gl.static_range(C.x.boxes * BOXES):
            w = decoded_span(ring, place[0] * BOXES + i % BOXES, parameters[i], i // BOXES, GROUP, MMA, C)
            x = ring[0].index(place[0] * C.x.boxes + i // BOXES).permute((1, 0))
            if C.takes_turns and i == 0:
                await_turn(GROUP)
            if C.decoding.promotes:
                product = warpgroup_mma(w, x, gl.zeros_like(accumulators[0]), use_acc=False, is_async=True)
            else:
                product = warpgroup_mma(w, x, accumulators[i] if i < BOXES else started[i - BOXES], is_async=True)
            started += (product,)
        if C.takes_turns:
            pass_turn(GROUP)
        finished = await_products(started if C.decoding.promotes else started[len(started) - BOXES :], 0)
        release(ring, place[0])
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
