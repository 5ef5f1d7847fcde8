"""The sine and the cosine of any f32, in the operations that a program has.

The argument is reduced in integers, after Payne and Hanek, with no branch and no table in memory. NVIDIA's library
reads its table with a load that may pass `pdl_wait`, so a kernel that called it would lose its dependent launch.
"""

import math

from fewbits._fusion.activations import polynomial
from fewbits._fusion.text import sloped
from fewbits._ir import Node, apply, constant, where

_TURNS_PER_RADIAN = 0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820FF28  # 2^209 / (2 pi)
_TABLE = _TURNS_PER_RADIAN << 24  # 256 bits after the point of 2^-23 / (2 pi), of which 223 matter
_QUARTER, _SIGN = 1 << 30, -(1 << 31)  # a quarter and a half of a turn, in 32 bits
_RIGHT_ANGLE = 1.5707963705062866  # as an f32
# In powers of x^2, downwards: (sin(x) / x - 1) / x^2 and (cos(x) - 1) / x^2, met at the Chebyshev points of [0, 1].
_SINE = (2.7060669e-06, -0.00019838175, 0.008333327, -0.16666667)
_COSINE = (2.4256145e-05, -0.0013885491, 0.041666597, -0.5)


def sin(x: Node) -> Node:
    sine, cosine = _sin_and_cos(x)
    return sloped(sine, (x, cosine))


def cos(x: Node) -> Node:
    sine, cosine = _sin_and_cos(x)
    return sloped(cosine, (x, -sine))


def _sin_and_cos(x: Node) -> tuple[Node, Node]:
    size, turns = abs(x), _turns(x.bitcast())
    # The angle from the nearest quarter of a turn. No f32 comes within 2^-32 turns of one, so 30 bits are right.
    rest = (turns << 2).to("f32") * 2.0**-64
    angle = where(size < 1, size, apply("fma", rest, _RIGHT_ANGLE, rest * (math.pi / 2 - _RIGHT_ANGLE)))
    angle = where(size < math.inf, angle, math.nan)
    quarters = where(size < 1, 0, (turns >> 32).to("i32") + _QUARTER // 2)
    square = angle * angle
    sine = apply("fma", angle * square, polynomial(square, _SINE), angle)
    cosine = apply("fma", square, polynomial(square, _COSINE), 1)
    is_even = apply("eq", quarters & _QUARTER, 0)
    return (
        _with_flipped_sign(where(is_even, sine, cosine), quarters ^ x.bitcast()),
        _with_flipped_sign(where(is_even, cosine, sine), quarters + _QUARTER),
    )


def _turns(bits: Node) -> Node:
    """The 64 bits after the point of `|x| / (2 pi)`, from those of an x of at least 1."""
    exponent = ((bits >> 23) & 0xFF) - 127
    significand, shift = ((bits & 0x7FFFFF) | 0x800000).to("i64"), (exponent & 63).to("i64")

    def window(start: int) -> Node:
        """The 64 bits of the table from `start + exponent` on. Those before the exponent give whole turns."""
        first, more = [
            where(exponent < 64, _table_bits(start + at, count), _table_bits(start + at + 64, count))
            for at, count in ((0, 64), (64, 63))
        ]
        return (first << shift) | (more >> (63 - shift))

    return significand * window(0) + ((significand * ((window(64) >> 32) & 0xFFFFFFFF)) >> 32)


def _table_bits(start: int, count: int) -> Node:
    bits = (_TABLE >> (256 - start - count)) % (1 << count)
    return constant(bits - (bits >> 63 << 64), "i64")


def _with_flipped_sign(x: Node, where_negative: Node) -> Node:
    return (x.bitcast() ^ (where_negative & _SIGN)).bitcast()
