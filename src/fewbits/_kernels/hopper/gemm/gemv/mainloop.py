"""The main loop, in which a team multiplies one of its stages while it fills the other."""

from fewbits._kernels.gluon import gl, jit
from fewbits._kernels.hopper.gemm.epilogue import END_BLOCK
from fewbits._kernels.hopper.gemm.gemv import ptx, tables
from fewbits._kernels.hopper.gemm.gemv.config import STAGES, SUMS_BYTES, WARPS
from fewbits._kernels.hopper.gemm.gemv.dequant import decode_word, lifted
from fewbits._kernels.hopper.gemm.gemv.stages import fill, read_x, w_addresses

LARGE = gl.constexpr(0x80808080)  # the bits of four e8m0 codes that make a scale 2 or more


@jit
def multiply_tile(sums, x, words, entries, lane, QUICK: gl.constexpr, C: gl.constexpr):
    D: gl.constexpr = C.quick if QUICK else C.decoding
    zero, scales = tables.read_zero_point(entries, lane, C), tables.read_joining_scales(entries, lane, C)
    if QUICK:
        scales = lifted(scales[0]), lifted(scales[1])
    product = (gl.to_tensor(0.0),) * 4 if D.promotes else sums
    for i in gl.static_range(4):
        pairs = decode_word(words[i], scales[i // 2], zero, D)
        product = ptx.mma(x[2 * i], pairs[:2], product, C.mma)
        product = ptx.mma(x[2 * i + 1], pairs[2:], product, C.mma)
    if D.promotes:
        factors = tables.read_factors(entries, lane)
        for i in gl.static_range(4):
            product += (gl.fma(product[i], factors[i % 2], sums[i]),)
    return product[len(product) - 4 :]


@jit
def multiply(sums, x, w, entries, lane, QUICK: gl.constexpr, C: gl.constexpr):
    """`w` is from `w_addresses`, and `entries` is the address of the first tile's in the table."""
    # Within one block, Triton 3.9's assembler starts so many of these tiles at once that it spills addresses.
    MORE: gl.constexpr = C.weights == 2 or C.decoding.weights[0].zero_point is not None
    CROWDED: gl.constexpr = MORE and C.scale_words == 0 and C.weights * C.tiles < 8
    results = ()
    for i in gl.static_range(C.weights * C.tiles):
        if CROWDED and i % 2 == 0 and i > 0:
            gl.inline_asm_elementwise(END_BLOCK, "=r", [], gl.int32, False, 1)
        own = entries + (i // C.tiles * C.memory.parameters + i % C.tiles * 8 * C.memory.entry)
        words = ptx.load(w[i], 4, gl.uint32)
        results += multiply_tile(sums[4 * i : 4 * i + 4], x, words, own, lane, QUICK, C)
    return results


@jit
def sum_shares(arguments, sources, start, rank, steps, C: gl.constexpr):
    """Leaves each warp's sums in its team's first stage: by span, then by weight, then by tile.

    A team may have no steps, and then its sums are zero.
    """
    MEMBERS: gl.constexpr = C.across * C.width
    TURN: gl.constexpr = C.cluster * C.teams
    warp, lane = ptx.warp_number(), ptx.lane_number()
    team, thread = warp // MEMBERS, warp % MEMBERS * 32 + lane
    first, span = warp % C.across * (8 * C.tiles), warp // C.across % C.width
    ring, own = ptx.shared_start() + team * C.memory.team, (rank * C.teams + team).to(gl.int32)
    fill(ring, sources, thread, own, steps, C)
    parameters = tables.load_parameters(arguments, start, thread, gl.minimum(own, steps - 1), C)
    tables.prefetch_scales(arguments, start, (rank * WARPS + warp) * 32 + lane, steps, C)
    sums = (gl.to_tensor(0.0),) * (4 * C.weights * C.tiles)
    for turn in range(gl.cdiv(steps - own, TURN)):
        count = gl.cast(turn, gl.uint32)
        step, stage = own + turn * TURN, ring + count % STAGES * C.memory.stage
        # Until they meet, slower warps may still read the other table and the other stage.
        table = ring + STAGES * C.memory.stage + count % STAGES * C.memory.table
        bits = tables.write_table(table, parameters, thread, C)
        parameters = tables.load_parameters(arguments, start, thread, gl.minimum(step + TURN, steps - 1), C)
        ptx.await_copies()
        if C.quick is None:
            ptx.meet(team, 32 * MEMBERS)
        else:
            large = ptx.meet_and_ask(team, 32 * MEMBERS, bits & LARGE)
        fill(ring + (count + 1) % STAGES * C.memory.stage, sources, thread, step + TURN, steps, C)
        x, w = read_x(stage, span, lane, C), w_addresses(stage, first, span, lane, C)
        entries = table + span * C.memory.span + first * C.memory.entry
        if C.quick is None:  # noqa: SIM114
            sums = multiply(sums, x, w, entries, lane, False, C)
        elif large:
            sums = multiply(sums, x, w, entries, lane, False, C)
        else:
            sums = multiply(sums, x, w, entries, lane, True, C)
    ptx.meet(team, 32 * MEMBERS)  # no copy is running, since the last turn started none
    for i in gl.static_range(C.weights * C.tiles):
        tile = (span * C.weights + i // C.tiles) * (C.tiles * C.across) + first // 8 + i % C.tiles
        ptx.store(ring + tile * SUMS_BYTES + lane * 16, sums[4 * i : 4 * i + 4])
