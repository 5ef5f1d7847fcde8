"""Whether a program may use a target's own FP8 casts, and the other steps that `codecs` writes in PTX.

ptxas 12.8 and 12.9 leave half of a word unwritten when its two pairs of FP8 codes come from one conversion. That takes
neighbours which the compiler knows to be equal, so a program that may store such values converts with integers.
"""

from collections.abc import Sequence

from fewbits._ir import PACKED, Program, kept
from fewbits._kernels.problems import Access
from fewbits._kernels.runtime.target import Target

_REDUCTIONS = ("block_max", "tensor_max", "row_sum", "row_max")
_CANCELLING = ("sub", "xor", "lt", "le", "eq", "ne")  # of a value with itself


def is_native(program: Program, tensors: Sequence[Access | None], target: Target) -> bool:
    used = [(slot, access) for slot, access in enumerate(tensors) if access]
    whole = frozenset([slot for slot, each in used if each.blocks[-2:] == (1, 2 if each.storage in PACKED else 1)])
    fp8 = frozenset([slot for slot, each in used if each.storage in ("e4m3", "e5m2")])
    return target.converts_fp8 and not _may_repeat_fp8(program, whole, fp8)


@kept
def _may_repeat_fp8(program: Program, whole: frozenset[int], fp8: frozenset[int]) -> bool:
    """`whole` are the tensors with a place for every element."""
    varies: list[bool] = []
    for step in program:
        if step.op == "load":
            varies.append(step.constant in whole)
        elif step.op in _REDUCTIONS or (step.op in _CANCELLING and len(set(step.args)) == 1):
            varies.append(False)
        else:
            sources = step.args[1:] if step.op == "where" else step.args
            varies.append(step.op == "accumulator" or any(varies[arg] for arg in sources))
    stores = {step.constant: varying for step, varying in zip(program, varies, strict=True) if step.op == "store"}
    return not fp8.isdisjoint(stores) and any(slot in whole and not varying for slot, varying in stores.items())
