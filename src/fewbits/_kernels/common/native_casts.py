"""Whether a program may use a target's own FP8 casts, and the other steps that `codecs` writes in PTX.

ptxas 12.8 and 12.9 leave half of a word unwritten when its two pairs of FP8 codes come from one conversion. That takes
neighbours which the compiler knows to be equal, so a program that may store such values converts with integers.
"""

from collections.abc import Sequence

from fewbits._ir import PACKED, Program
from fewbits._kernels.problems import Access
from fewbits._kernels.runtime.target import Target

_REDUCTIONS = ("block_max", "tensor_max", "row_sum", "row_max")
_CANCELLING = ("sub", "xor", "lt", "le", "eq", "ne")  # of a value with itself


def is_native(program: Program, tensors: Sequence[Access | None], target: Target) -> bool:
    def has_every_element(slot: int) -> bool:
        access = tensors[slot]
        return access is not None and access.blocks[-2:] == (1, 2 if access.storage in PACKED else 1)

    varies: list[bool] = []
    for step in program:
        if step.op == "load":
            varies.append(has_every_element(step.constant))
        elif step.op in _REDUCTIONS or (step.op in _CANCELLING and len(set(step.args)) == 1):
            varies.append(False)
        else:
            sources = step.args[1:] if step.op == "where" else step.args
            varies.append(step.op == "accumulator" or any(varies[arg] for arg in sources))
    stores = {step.constant: varying for step, varying in zip(program, varies, strict=True) if step.op == "store"}
    writes_fp8 = any((access := tensors[slot]) and access.storage in ("e4m3", "e5m2") for slot in stores)
    repeats = any(has_every_element(slot) and not varying for slot, varying in stores.items())
    return target.converts_fp8 and not (writes_fp8 and repeats)
