"""The kernel's instructions, beside those that it shares with `gemv`.

A copy names its operands by number, since the PDL check follows an address from register to register.
"""

from functools import cache

from fewbits._kernels.gluon import gl, jit
from fewbits._kernels.gluon.inline_ptx import Assembly, assembly, operands, run_assembly, vector

_IF = ".reg .pred p; setp.ne.b32 p, wanted, 0;"
_WARP_SYNC = gl.constexpr(assembly("", ["bar.warp.sync -1;"]))
_PAUSING = [
    ".reg .b32 start, now; .reg .pred p; mov.u32 start, %globaltimer_lo; setp.le.s32 p, nanoseconds, 0; @p bra END;",
    "AGAIN: nanosleep.u32 100; mov.u32 now, %globaltimer_lo; sub.u32 now, now, start;",
    "setp.lt.u32 p, now, nanoseconds; @p bra AGAIN; END: bar.warp.sync -1;",
]
_PAUSE = gl.constexpr(assembly("nanoseconds", _PAUSING))
_LOAD_IF = gl.constexpr(assembly("at wanted", [_IF, "mov.b32 $0, 0; @p ld.volatile.shared.b32 $0, [at];"]))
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
def copying(row_bytes: int, has_scales: bool) -> Assembly:
    """Starts to copy 16 bytes of two rows, and a scale. A weight is read once, so L2 is to drop it first.

    Asking L2 to fetch 256 bytes at once costs 5%.
    """
    lines = [".reg .pred p, q; setp.ne.b32 p, $5, 0; setp.ne.b32 q, $6, 0;"]
    lines.append(".reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once;")
    copy = "@p cp.async.cg.shared.global.L2::cache_hint"
    lines += [f"{copy} [$1+{128 * row}], [$3+{row_bytes * row}], 16, once;" for row in (0, 4)]
    lines += ["@q cp.async.ca.shared.global [$2], [$4], 4;"] * has_scales + ["cp.async.commit_group;"]
    return assembly("", lines)


@cache
def loading_x(pieces: int) -> Assembly:
    """Where they are not wanted the words are undefined, and shared memory does no work."""
    loads = [f"@p ld.shared.v4.b32 {vector(operands(4 * i, 4))}, [at+{128 * i}];" for i in range(pieces)]
    return assembly("at wanted", [_IF, *loads], results=4 * pieces)


@jit
def copy_step(addresses, sources, wanted, has_scale, A: gl.constexpr):
    given = addresses + sources + (wanted.to(gl.int32), has_scale.to(gl.int32))
    gl.inline_asm_elementwise(A.text, "=r,r,r,l,l,r,r", given, gl.int32, False, 1)


@jit
def pause(nanoseconds):
    run_assembly(_PAUSE, (nanoseconds,))


@jit
def warp_sync():
    run_assembly(_WARP_SYNC, ())


@jit
def load_x(address, wanted, A: gl.constexpr):
    return run_assembly(A, (address, wanted.to(gl.int32)))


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
