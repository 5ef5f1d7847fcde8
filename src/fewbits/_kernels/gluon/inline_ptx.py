"""Blocks of PTX that are written on the host, and run in a Gluon kernel.

A block is a constant of its kernel, so Triton's cache sees every change to its text.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import sha256

from fewbits._kernels.gluon import gl, jit
from fewbits._kernels.runtime.launch import ConstexprStruct

ELECT = "elect.sync _|elected, -1;"  # the assembler knows that this is one lane, which spares it a loop over them
_UNFINISHED = re.compile(r"[^;:{}\s] *\n")
_PREFETCH = gl.constexpr("{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; }")


# A branch that is never taken. Within one basic block the assembler moves every load down to its use.
END_BLOCK = gl.constexpr("{ .reg .pred p; AGAIN: mov.u32 $0, %smid; setp.lt.s32 p, $0, 0; @p bra.uni AGAIN; }")
SMEM_END = gl.constexpr("{ .reg .b32 t; mov.u32 $0, global_smem; mov.u32 t, %dynamic_smem_size; add.u32 $0, $0, t; }")
WARP_NUMBER = gl.constexpr("{ .reg .b32 t; mov.u32 t, %tid.x; shr.u32 t, t, 5; shfl.sync.idx.b32 $0, t, 0, 31, -1; }")


@dataclass(frozen=True, repr=False)
class Assembly(ConstexprStruct):
    text: str
    constraints: str
    results: int
    pack: int
    digest: str

    def __repr__(self) -> str:
        """Triton puts this in the name of every function that takes the block, and in the key of its cache."""
        return f"Assembly({self.digest})"


def assembly(
    inputs: str, lines: Iterable[str], *, results: int = 1, pack: int = 1, tensors: int = 0, narrow: bool = False
) -> Assembly:
    """A block whose operands from `$0` on are the registers of its results, and then those of its input tensors.

    Args:
        inputs: The names of the scalars that follow the tensors. One that ends in `:64` has that many bits.
        lines: They may use the predicate `elected`.
        results: How many tensors it gives, of 32-bit elements.
        pack: The elements that a thread has of each tensor.
        tensors: How many it takes.
        narrow: Whether those have 16-bit elements, two in a register.
    """
    constraints = ["=r"] * (results * pack) + ["r"] * (tensors * pack // (1 + narrow))
    head = [".reg .pred elected;"]
    for each in inputs.split():
        name, _, wide = each.partition(":")
        bits = wide or "32"
        head.append(f".reg .b{bits} {name}; mov.b{bits} {name}, ${len(constraints)};")
        constraints += ["l" if wide else "r"] * pack
    text = "\n".join(["{", *head, *lines, "}"])
    assert not _UNFINISHED.search(text), "Triton 3.8 puts a `.loc` between any two lines"
    fields = text, ",".join(constraints), results, pack
    return Assembly(*fields, sha256(repr(fields).encode()).hexdigest())


def in_one_lane(lines: Iterable[str]) -> list[str]:
    return [ELECT, "@!elected bra SKIP;", *lines, "SKIP:", "bar.warp.sync -1;"]


def operands(first: int, count: int) -> list[str]:
    return [f"${first + i}" for i in range(count)]


def vector(registers: Sequence[str]) -> str:
    return "{" + ", ".join(registers) + "}"


@jit
def run_assembly(A: gl.constexpr, inputs):
    return gl.inline_asm_elementwise(A.text, A.constraints, inputs, (gl.int32,) * A.results, False, A.pack)


@jit
def prefetch_to_l2(ptrs, wanted):
    gl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [ptrs, gl.to_tensor(wanted).to(gl.int32)], gl.int32, False, 1)
