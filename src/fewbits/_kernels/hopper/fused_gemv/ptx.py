"""The kernel's instructions, beside those that it shares with `mma_sync`.

A copy names its operands by number, since the PDL check follows an address from register to register.
"""

from functools import cache

from fewbits._kernels.gluon import gl, jit
from fewbits._kernels.gluon.inline_ptx import Assembly, assembly, operands, run_assembly, vector
from fewbits._kernels.mma_sync.ptx import results_of

_IF = ".reg .pred p; setp.ne.b32 p, wanted, 0;"
_WARP_SYNC = gl.constexpr(assembly("", ["bar.warp.sync -1;"]))
_PAUSING = [
    ".reg .b32 start, now; .reg .pred p; mov.u32 start, %globaltimer_lo; setp.le.s32 p, nanoseconds, 0; @p bra END;",
    "AGAIN: nanosleep.u32 100; mov.u32 now, %globaltimer_lo; sub.u32 now, now, start;",
    "setp.lt.u32 p, now, nanoseconds; @p bra AGAIN; END: bar.warp.sync -1;",
]
_PAUSE = gl.constexpr(assembly("nanoseconds", _PAUSING))
_LOAD_IF = gl.constexpr(assembly("at wanted", [_IF, "mov.b32 $0, 0; @p ld.volatile.shared.b32 $0, [at];"]))
_LOAD_SIGNED_BYTE = gl.constexpr(assembly("at", ["ld.volatile.shared.s8 $0, [at];"]))
_LOAD_ACROSS = gl.constexpr(
    assembly("at", ["ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [at];"], results=4)
)
_STORE_IF = gl.constexpr(assembly("at wanted a", [_IF, "@p st.volatile.shared.b32 [at], a;"]))


@cache
def awaiting(stages: int) -> Assembly:
    """Waits until the oldest of a warp's stages is filled."""
    return assembly("", [f"cp.async.wait_group {stages - 1};", "bar.warp.sync -1;"])


@cache
def storing_x(bits: int) -> Assembly:
    """Stores eight 16-bit elements in the order in which `dequant` gives those of the weights, and their scale."""
    picks = [("$8", "$10", "0x5410"), ("$8", "$10", "0x7632"), ("$9", "$11", "0x5410"), ("$9", "$11", "0x7632")]
    lines = [_IF, ".reg .b32 w<4>;"]
    lines += [f"prmt.b32 w{i}, {', '.join(picks[i])};" if bits == 4 else f"mov.b32 w{i}, ${8 + i};" for i in range(4)]
    lines += ["@p st.volatile.shared.v4.b32 [at], {w0, w1, w2, w3};", "@p st.volatile.shared.b32 [scale_at], scale;"]
    return assembly("at scale_at scale wanted", lines, pack=8, tensors=1, narrow=True)


@cache
def copying_rows(row_bytes: int) -> Assembly:
    """Starts to copy 16 bytes of two rows. A weight is read once, so L2 is to drop it first.

    Asking L2 to fetch 256 bytes at once costs 5%.
    """
    lines = [".reg .pred p; setp.ne.b32 p, $4, 0;", ".reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once;"]
    copy = "@p cp.async.cg.shared.global.L2::cache_hint"
    return assembly("", lines + [f"{copy} [${1 + i}+{512 * i}], [$3+{4 * row_bytes * i}], 16, once;" for i in range(2)])


@cache
def copying_piece(size: int, pads: bool) -> Assembly:
    """One that `pads` reads only as many bytes as it is told, and writes zeros for the rest."""
    copy = f"@p cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$1], [$2], {size}{', $4' * pads};"
    return assembly("", [".reg .pred p; setp.ne.b32 p, $3, 0;", copy])


@cache
def loading_unsigned(size: int) -> Assembly:
    return assembly("at", [f"ld.volatile.shared.u{8 * size} $0, [at];"])


@cache
def loading_x(pieces: int, spreads: bool) -> Assembly:
    """Where they are not wanted the words are undefined, and shared memory does no work.

    If it `spreads`, a lane loads the one piece whose number is `wanted`, and the others stay as they are given.
    """
    loads = [f"@p ld.shared.v4.b32 {vector(operands(4 * i, 4))}, [at+{128 * i}];" for i in range(pieces)]
    if not spreads:
        return assembly("at wanted", [_IF, *loads], results=4 * pieces)
    lines = [".reg .pred p;", *(f"mov.b32 ${i}, ${4 * pieces + i};" for i in range(4 * pieces))]
    lines += [f"setp.eq.b32 p, wanted, {i}; {load}" for i, load in enumerate(loads)]
    return assembly("at wanted", lines, results=4 * pieces, tensors=4 * pieces)


@jit
def copy_rows(addresses, source, wanted, A: gl.constexpr):
    gl.inline_asm_elementwise(A.text, "=r,r,r,l,r", addresses + (source, wanted.to(gl.int32)), gl.int32, False, 1)  # noqa: RUF005


@jit
def copy_piece(address, source, wanted, size, A: gl.constexpr):
    gl.inline_asm_elementwise(A.text, "=r,r,l,r,r", (address, source, wanted.to(gl.int32), size), gl.int32, False, 1)


@jit
def load_signed_byte(address):
    return run_assembly(_LOAD_SIGNED_BYTE, (address,))[0]


@jit
def load_across(address):
    """ldmatrix: of four runs of 16 bytes in each of eight rows, a thread has one word."""
    return results_of(_LOAD_ACROSS, (address,), gl.uint32)


@jit
def pause(nanoseconds):
    run_assembly(_PAUSE, (nanoseconds,))


@jit
def warp_sync():
    run_assembly(_WARP_SYNC, ())


@jit
def load_x(kept, address, wanted, A: gl.constexpr):
    return run_assembly(A, kept + (address, wanted.to(gl.int32)))  # noqa: RUF005


@jit
def load_or_zero(address, wanted):
    return run_assembly(_LOAD_IF, (address, wanted.to(gl.int32)))[0].to(gl.float32, bitcast=True)


@jit
def store_if(address, wanted, value):
    run_assembly(_STORE_IF, (address, wanted.to(gl.int32), value.to(gl.int32, bitcast=True)))


@jit
def from_lane(value, lane):
    return gl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,r", [value, lane], value.dtype, False, 1
    )


@jit
def warp_max(value):
    return gl.inline_asm_elementwise("redux.sync.max.u32 $0, $1, -1;", "=r,r", [value], gl.uint32, False, 1)


@jit
def warp_sum(value, lane):
    for i in gl.static_range(5):
        value += from_lane(value, lane ^ 1 << i)
    return value
