"""Finding a fault of ptxas in machine code.

Where a conversion to FP8 has two uses, ptxas 12.8 may fold it into one and leave the other without a value. It names
the stack pointer, R1, for any value that it does not have, so that register's bytes are followed to the stores.
"""

import re

NONE, ALL = (False,) * 4, (True,) * 4
WIDTHS = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}


def undefined_stores(code):
    """The stores of a byte that came from the stack pointer. Branches are ignored."""
    undefined, found = {}, []
    for line in re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+ )?([^;]+);", code):
        name, _, rest = line.replace(".reuse", "").partition(" ")
        operands = [each.strip() for each in rest.split(",")]
        width = next((WIDTHS[part] for part in name.split(".") if part in WIDTHS), 4)
        undefined["R1"] = ALL
        if name.startswith(("STG", "STS")):
            stored = [byte for each in registers(operands[1], width) for byte in undefined.get(each, NONE)]
            found += [line] * any(stored[:width])
        else:
            result = moved(name, operands[1:], [undefined.get(each, NONE) for each in operands[1:]])
            undefined |= dict.fromkeys(registers(operands[0], 16 if name.endswith(".4") else width), result)
    return found


def registers(first, width):
    return [f"R{int(first[1:]) + i}" for i in range(-(-width // 4))] if re.fullmatch(r"R\d+", first) else []


def moved(name, operands, sources):
    """Which bytes of an instruction's result are undefined. Those that do arithmetic on R1 mean the stack."""
    if name == "PRMT" and operands[1].startswith("0x"):
        return tuple((sources[0] + sources[2])[int(operands[1], 16) >> 4 * i & 7] for i in range(4))
    if name.endswith("MERGE_C"):
        return (False, False, *sources[2][:2])
    if name == "LOP3.LUT" and operands[1].startswith("0x") and operands[3] == "0xc0":
        return tuple(sources[0][i] and int(operands[1], 16) >> 8 * i & 0xFF > 0 for i in range(4))
    if name == "SHF.R.U32.HI" and operands[1] in ("0x8", "0x10", "0x18"):
        return (sources[2] + NONE)[int(operands[1], 16) // 8 :][:4]
    if name in ("MOV", "IMAD.MOV.U32"):
        return sources[-1] if operands[-1] != "R1" else NONE
    return NONE
