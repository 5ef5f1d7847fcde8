"""Which of a kernel's pointer parameters each register's value can come from.

It follows every instruction from its operands to its result, in no order, so it finds too many origins and never too
few. A wide value that was read from memory could point anywhere.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

from fewbits._kernels.runtime.ptx_parser import Instruction

UNKNOWN = -1
_NAMES = re.compile(r"[A-Za-z_$%][\w$]*")
_RESULT = re.compile(r"\s*(\{[^}]*\}|\([^)]*\)|[^,\[]*)")
_READS_MEMORY = re.compile(r"(?:ld(?!\.param)|atom|ldu|multimem|call)\b")


def origins(code: list[Instruction], kernel: str, pointers: Iterable[int]) -> dict[str, set[int]]:
    """By name. `pointers` are the numbers of the parameters to follow."""
    found: dict[str, set[int]] = defaultdict(set, {f"{kernel}_param_{number}": {number} for number in pointers})
    flows: dict[str, list[str]] = defaultdict(list)
    for opcode, operands, *_ in code:
        result = _RESULT.match(operands)
        assert result
        written, read = _NAMES.findall(result[0]), _NAMES.findall(operands, result.end())
        is_own_parameter = any(name.startswith(f"{kernel}_param_") for name in read)
        if _READS_MEMORY.match(opcode) or (opcode.startswith("ld.param") and not is_own_parameter):
            for name in written if re.search(r"call|64$|128$", opcode) else ():
                found[name].add(UNKNOWN)
        else:
            for name in read:
                flows[name] += written
    pending = list(found)
    while pending:
        source = pending.pop()
        for name in flows[source]:
            if not found[source] <= found[name]:
                found[name] |= found[source]
                pending.append(name)
    return found


def of_address(instruction: Instruction, found: dict[str, set[int]]) -> set[int]:
    """Those of the address that an instruction reads, which is its last."""
    address = instruction.operands.rpartition("[")[2].partition("]")[0]
    return {origin for name in _NAMES.findall(address) for origin in found.get(name, ())}
