"""Each format's arithmetic as program nodes.

Whatever depends only on reductions, numbers and a block's parameters is computed once for the block, so the rules
put there all that they can. `_reference` says the same things plainly.
"""

from fewbits._formats import ELEMENTS, Format, has_global_scale
from fewbits._ir import Node
from fewbits._qtensor import check_given
from fewbits._quant import floats, integers, stochastic, two_levels
from fewbits._quant.floats import block_factor, fp8_quotient
from fewbits._quant.integers import rounded_up, steps
from fewbits._quant.parts import Given, Parts
from fewbits._quant.stochastic import uniform
from fewbits._quant.two_levels import global_factor

__all__ = [
    "Given", "Parts", "block_factor", "dequantized", "fp8_quotient", "global_factor", "quantized", "rounded_up",
    "steps", "uniform",
]  # fmt: skip


def quantized(x: Node, format: Format, given: Given, noise: Node | None = None) -> Parts:
    """What to store for the f32 `x`. With `noise`, which is `uniform`, the elements round at random."""
    check_given(format, given.scale, given.zero_point, given.global_scale)
    if ELEMENTS[format.element].is_integer:
        return integers.quantized(x, format, given, noise)
    parts = (two_levels if has_global_scale(format) else floats).quantized(x, format, given)
    if noise is None:
        return parts
    if ELEMENTS[format.element].table:
        raise ValueError(f"{format} cannot be rounded at random; the element must be an integer, FP8 or FP4")
    return parts._replace(data=stochastic.to_element(parts.data, ELEMENTS[format.element], noise))


def dequantized(parts: Parts, format: Format) -> Node:
    """The f32 value of what was loaded."""
    if ELEMENTS[format.element].is_integer:
        return integers.dequantized(parts, format)
    return (two_levels if has_global_scale(format) else floats).dequantized(parts, format)
