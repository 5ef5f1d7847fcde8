"""The kernel's instructions, some of which Hopper's GEMVs share.

Gluon chooses which elements of an operand a thread has, and orders shared memory with barriers of its own. So the
kernel is written for one thread, in scalars, and addresses that memory itself.
"""

from functools import cache
from typing import Any

import torch

from fewbits._kernels.gluon import constexpr_function, gl, jit
from fewbits._kernels.gluon.inline_ptx import WARP_NUMBER, Assembly, assembly, operands, run_assembly, vector


def block(inputs: str, *lines: str, results: int = 1) -> gl.constexpr:
    return gl.constexpr(assembly(inputs, lines, results=results))


def _loading(count: int, width: str) -> gl.constexpr:
    return block("at", f"ld.volatile.shared{width}.b32 {vector(operands(0, count))}, [at];", results=count)


_LOAD_1, _LOAD_2, _LOAD_4 = _loading(1, ""), _loading(2, ".v2"), _loading(4, ".v4")
_LOAD_MATRICES = block("at", "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [at];", results=4)
_UNSEEN = gl.constexpr("{ .reg .b32 t; mov.u32 t, %ctaid.y; or.b32 $0, t, $1; }")  # a grid has one axis
_LOAD_RUNS = gl.constexpr("ld.volatile.shared.v4.b32 {$0, $1, $2, $3}, [$4];")
_WARP_ANY = block("bits", ".reg .pred p; setp.ne.b32 p, bits, 0; vote.sync.any.pred p, p, -1; selp.b32 $0, 1, 0, p;")
_STORE_4 = block("at a b c d", "st.volatile.shared.v4.b32 [at], {a, b, c, d};")
_STORE_IF = block("at a wanted", ".reg .pred p; setp.ne.b32 p, wanted, 0; @p st.volatile.shared.b32 [at], a;")
_COPY_WORD = block(
    "at source:64 size wanted",
    ".reg .pred p; setp.ne.b32 p, wanted, 0; @p cp.async.ca.shared.global [at], [source], 4, size;",
)
_END_COPIES = block("", "cp.async.commit_group;")


@cache
def multiplying(dtype: torch.dtype) -> Assembly:
    kind = "bf16" if dtype == torch.bfloat16 else "f16"
    registers = ", ".join(vector(operands(*each)) for each in ((0, 4), (4, 4), (8, 2), (10, 4)))
    line = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {registers};"
    return assembly("", [line], results=4, tensors=10)


@constexpr_function
def _repeated(dtype: Any, count: int) -> list[Any]:
    return [dtype] * count


@jit
def results_of(A: gl.constexpr, inputs, DTYPE: gl.constexpr):
    """`run_assembly` for any type. Casting its integers would move the arithmetic on floats that follows."""
    return gl.inline_asm_elementwise(A.text, A.constraints, inputs, _repeated(DTYPE, A.results), False, A.pack)


@jit
def warp_number():
    """The shuffle tells the assembler that all of a warp's threads have the same."""
    return gl.inline_asm_elementwise(WARP_NUMBER, "=r", [], gl.uint32, True, 1)


@jit
def lane_number():
    return gl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], gl.uint32, True, 1)


@jit
def in_register(BITS: gl.constexpr):
    """A constant that the assembler cannot see. An instruction takes only one, and it would set a register for each."""
    return gl.inline_asm_elementwise(_UNSEEN, "=r,r", [gl.cast(BITS, gl.uint32)], gl.uint32, True, 1)


@jit
def shared_start():
    return gl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], gl.uint32, True, 1)


@jit
def load(address, COUNT: gl.constexpr, DTYPE: gl.constexpr):
    """A tuple of neighbouring words of shared memory."""
    return results_of(_LOAD_1 if COUNT == 1 else _LOAD_2 if COUNT == 2 else _LOAD_4, (address,), DTYPE)


@jit
def load_matrices(address):
    """Lane 8i + j gives the address of row j of matrix i. A thread gets word `lane % 4` of row `lane // 4` of each."""
    return results_of(_LOAD_MATRICES, (address,), gl.uint32)


@jit
def load_runs(addresses):
    """A tensor of float32, of which a thread has aligned runs of four."""
    return gl.inline_asm_elementwise(_LOAD_RUNS, "=r,=r,=r,=r,r,r,r,r", [addresses], gl.float32, False, 4)


@jit
def warp_any(bits):
    return run_assembly(_WARP_ANY, (bits,))[0] != 0


@jit
def store(address, words):
    """Four neighbours."""
    run_assembly(_STORE_4, (address,) + words)  # noqa: RUF005


@jit
def store_if(address, word, wanted):
    run_assembly(_STORE_IF, (address, word, gl.to_tensor(wanted).to(gl.int32)))


@jit
def copy_word(address, source, size, wanted):
    """Starts to copy the first `size` bytes of a word. The others become 0."""
    run_assembly(_COPY_WORD, (address, source, size, gl.to_tensor(wanted).to(gl.int32)))


@jit
def end_copies():
    run_assembly(_END_COPIES, ())


@constexpr_function
def _awaiting(later: int) -> str:
    return f"cp.async.wait_group {later};"


@jit
def await_copies(LATER: gl.constexpr):
    """Those of this thread alone, but for the last so many groups."""
    gl.inline_asm_elementwise(_awaiting(LATER), "=r", [], gl.int32, False, 1)


@jit
def mma(first, second, sums, A: gl.constexpr):
    return results_of(A, first + second + sums, gl.float32)
