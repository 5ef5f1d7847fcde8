"""The kernel's instructions, beside those that it shares with `mma_sync`.

Its teams of warps each go at their own pace, whereas Gluon orders shared memory with barriers of the whole CTA.
So it is written for one thread, in scalars, and addresses that memory itself.
"""

from functools import cache

from fewbits._kernels.gluon import gl, jit
from fewbits._kernels.gluon.inline_ptx import Assembly, assembly, run_assembly
from fewbits._kernels.mma_sync.ptx import block, results_of

_LOAD_TWICE = block("at", ".reg .b16 h; ld.volatile.shared.b16 h, [at]; mov.b32 $0, {h, h};")
_LOAD_EACH_TWICE = block(
    "at",
    ".reg .b16 l, h; .reg .b32 both; ld.volatile.shared.b32 both, [at];",
    "mov.b32 {l, h}, both; mov.b32 $0, {l, l}; mov.b32 $1, {h, h};",
    results=2,
)
_STORE_2 = block("at a b", "st.volatile.shared.v2.b32 [at], {a, b};")
_SYNC = block("number threads", "bar.sync number, threads;")
_SYNC_ANY = block(
    "number threads bits",
    ".reg .pred p; setp.ne.b32 p, bits, 0; bar.red.or.pred p, number, threads, p; selp.b32 $0, 1, 0, p;",
)
_OPEN_INBOX = block(
    "signal bytes",
    ".reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; bar.warp.sync -1;",
    "@p mbarrier.arrive.expect_tx.shared::cta.b64 _, [signal], bytes;",
    "@p fence.mbarrier_init.release.cluster;",
)
_SEND = block(
    "at signal a b c d",
    "mapa.shared::cluster.u32 at, at, 0; mapa.shared::cluster.u32 signal, signal, 0;",
    "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [at], {a, b, c, d}, [signal];",
)
_AWAIT_INBOX = block(
    "signal",
    ".reg .pred p; AGAIN: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [signal], 0; @!p bra AGAIN;",
)


@cache
def copying_w(count: int, every: int) -> Assembly:
    """Starts to copy 16 bytes of one row in `every`. A weight is read once, so L2 is to drop it before x."""
    lines = [".reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once;"]
    for i in range(count):
        lines.append(f"cp.async.cg.shared.global.L2::cache_hint [at+{128 * every * i}], [source], 16, once;")
        lines.append(f"mad.wide.u32 source, stride, {every}, source;")
    return assembly("at source:64 stride", lines)


@cache
def copying_x(count: int, every: int) -> Assembly:
    """The same for x, of which there are only `rows` rows from the first."""
    lines = [".reg .pred p;"]
    for i in range(count):
        lines.append(f"setp.gt.s32 p, rows, {every * i};")
        lines.append(f"@p cp.async.cg.shared.global [at+{256 * every * i}], [source], 16;")
        lines.append(f"mad.wide.u32 source, stride, {every}, source;")
    return assembly("at source:64 stride rows", lines)


@jit
def as_tensor(value, threads):
    """Each thread's value as its element of a tensor, which the compiler does not take for copies of one."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [value, threads], value.dtype, True, 1)


@jit
def load_twice(address):
    """A word with two copies of 16 bits."""
    return results_of(_LOAD_TWICE, (address,), gl.uint32)[0]


@jit
def load_each_twice(address):
    """The same for each half of a word. The assembler keeps the two results in one register."""
    return results_of(_LOAD_EACH_TWICE, (address,), gl.uint32)


@jit
def store_two(address, words):
    run_assembly(_STORE_2, (address,) + words)  # noqa: RUF005


@jit
def team_sync(team, THREADS: gl.constexpr):
    """Barrier 0 is the whole CTA's."""
    run_assembly(_SYNC, (team + 1, gl.to_tensor(THREADS)))


@jit
def team_sync_any(team, THREADS: gl.constexpr, bits):
    """Whether any of the team's threads has a bit set."""
    return run_assembly(_SYNC_ANY, (team + 1, gl.to_tensor(THREADS), bits))[0] != 0


@jit
def open_inbox(signal, BYTES: gl.constexpr):
    """Any lane of the first warp may have initialised the barrier, so they meet first."""
    run_assembly(_OPEN_INBOX, (signal, gl.to_tensor(BYTES)))


@jit
def send(address, signal, words):
    """Puts four words in the inbox of the cluster's first CTA."""
    run_assembly(_SEND, (address, signal) + words)  # noqa: RUF005


@jit
def await_inbox(signal):
    run_assembly(_AWAIT_INBOX, (signal,))
