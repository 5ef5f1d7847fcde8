"""Rounding at random. The results lie on the element's grid, so the store that follows changes nothing."""

from fewbits._formats import Element
from fewbits._ir import Node, apply, where
from fewbits._quant.parts import is_number

_EXPONENT, _SIGN = 0x7F800000, -0x80000000


def uniform(of_row: Node, of_column: Node) -> Node:
    """A multiple of 2^-24 in [0, 1), from two random i32. The hash is the finalizer of MurmurHash3."""
    bits = of_row ^ of_column
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ _shifted(bits, shift)) * (factor - (1 << 32))
    return _shifted(bits ^ _shifted(bits, 16), 8).to("f32") * 2.0**-24


def to_integer(x: Node, noise: Node) -> Node:
    below = apply("floor", x)
    return where(noise.to(x.type) < x - below, below + 1.0, below)


def to_element(x: Node, element: Element, noise: Node) -> Node:
    """For a floating element. It saturates, and keeps NaN and the sign of a zero."""
    magnitude = apply("min", abs(x), element.max)
    step = apply("max", magnitude.bitcast() & _EXPONENT, (128 - element.bias) << 23) - (element.mantissa_bits << 23)
    rounded = to_integer(magnitude * ((254 << 23) - step).bitcast(), noise) * step.bitcast()
    return where(is_number(x), (rounded.bitcast() | x.bitcast() & _SIGN).bitcast(), x)


def _shifted(bits: Node, places: int) -> Node:
    """To the right, without the sign."""
    return bits >> places & (1 << 32 - places) - 1
