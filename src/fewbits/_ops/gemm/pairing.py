"""Which pairs of formats a GEMM takes."""

from fewbits._formats import ELEMENTS, WHOLE, Format, with_blocks

K_BLOCK_UNIT = 16  # the least K of a matrix instruction


def check_pairing(
    x: Format | None, w: Format | None, k: int | None = None, names: tuple[str, str] = ("x", "w")
) -> None:
    """Refuses formats that the kernels cannot multiply, at a given K or, without one, at every K. None is plain."""
    found = [_fault(name, each, k) for name, each in zip(names, (x, w), strict=True) if each is not None]
    faults = [fault for fault in found if fault]  # Dynamo cannot follow `:=` in a comprehension
    if not faults and not _nest(_k_block(x, k), _k_block(w, k)):
        faults = ["their blocks along K do not nest, so one must be a multiple of the other"]
    if faults:
        near_w = w and _nearest(w, WHOLE, k)
        near_x = x and _nearest(x, _k_block(near_w, k), k)
        raise ValueError(
            f"{names[0]} is {x or 'unquantized'} and {names[1]} is {w or 'unquantized'}, which cannot be multiplied: "
            f"{faults[0]}. The nearest pairing that can is {near_x or 'unquantized'} with {near_w or 'unquantized'}; "
            "quantize converts a QTensor"
        )


def _fault(name: str, format: Format, k: int | None) -> str | None:
    if ELEMENTS[format.element].bits > 8:
        return f"the elements of {name} must have 8 bits or fewer"
    if (block := _k_block(format, k)) != WHOLE and block % K_BLOCK_UNIT:
        return f"{name} has blocks of {block} along K, which must be whole rows or a multiple of {K_BLOCK_UNIT}"
    return None


def _k_block(format: Format | None, k: int | None) -> int:
    block = WHOLE if format is None or format.block is None else format.block[-1] if format.block else 1
    return WHOLE if k is not None and block >= k else block


def _nest(a: int, b: int) -> bool:
    return WHOLE in (a, b) or a % b == 0 or b % a == 0


def _nearest(format: Format, other_block: int, k: int | None) -> Format:
    if ELEMENTS[format.element].bits > 8:
        format = Format("int8", format.block, zero_point=format.zero_point)
    block = _k_block(format, k)
    if block == WHOLE:
        return format
    unit = K_BLOCK_UNIT if other_block == WHOLE else other_block
    sizes = [block // unit * unit or unit, -(-block // unit) * unit]
    smaller = range(K_BLOCK_UNIT, min(unit, 2 * block + K_BLOCK_UNIT), K_BLOCK_UNIT)
    sizes += [size for size in smaller if unit % size == 0]
    return with_blocks(format, (*(format.block or ())[:-1], min(sizes, key=lambda size: abs(size - block))))
