"""NVFP4: e2m1 elements, an e4m3 scale for each block, and a global scale."""

import math

from fewbits._formats import MAX_FLOAT, MIN_GLOBAL_SCALE, Format
from fewbits._ir import Node, apply, where
from fewbits._quant.parts import Given, Parts, at_least, block_max, nan_unless, settled

_ELEMENT_MAX, _SCALE_MAX = 6.0, 448.0
SPAN = _ELEMENT_MAX * _SCALE_MAX


def quantized(x: Node, format: Format, given: Given) -> Parts:
    outer = _computed_global(x, format) if given.global_scale is None else settled(given.global_scale, "f32")
    scale = _computed_scale(x, format, outer) if given.scale is None else _in_e4m3(given.scale.to("f32"))
    if format.divide_global:
        data = x / (scale / outer)
    elif format.arithmetic == "transformer_engine":
        data = x * apply("min", 1.0 / (scale * (1.0 / _engine_factor(outer))), MAX_FLOAT)
    else:
        data = x * (1.0 / outer / scale)
    return Parts(data, scale, None, outer)


def dequantized(parts: Parts, format: Format) -> Node:
    assert parts.global_scale is not None
    if format.divide_global:
        return parts.data * (parts.scale / parts.global_scale)
    scale = parts.scale * parts.global_scale
    return parts.data * (scale * (1 / SPAN) if format.arithmetic == "transformer_engine" else scale)


def global_factor(global_scale: Node, format: Format) -> Node:
    """What a global scale multiplies by, for a product that applies it apart from the blocks' scales."""
    if format.divide_global:
        return 1.0 / global_scale
    return global_scale * (1 / SPAN) if format.arithmetic == "transformer_engine" else global_scale


def _computed_global(x: Node, format: Format) -> Node:
    amax = Node("tensor_max", "f32", (where(abs(x) < math.inf, x, 0.0),))
    if format.divide_global:
        factor = 1.0 / amax * SPAN  # how PyTorch divides a number by a tensor
        return where(factor < math.inf, factor, 1.0)
    return amax if format.arithmetic == "transformer_engine" else at_least(amax / SPAN, MIN_GLOBAL_SCALE)


def _computed_scale(x: Node, format: Format, outer: Node) -> Node:
    amax = block_max(x)
    if format.divide_global:
        scale = _in_e4m3(outer * (amax / _ELEMENT_MAX))
        scale = where(apply("eq", scale, 0.0), 0.125, scale)
    elif format.arithmetic == "transformer_engine":
        scale = _in_e4m3(amax * (_engine_factor(outer) * (1 / _ELEMENT_MAX)))
    else:
        scale = (amax / _ELEMENT_MAX / outer).clamp(2.0**-6, _SCALE_MAX).round_to("e4m3")
    return nan_unless(amax < math.inf, scale)


def _engine_factor(amax: Node) -> Node:
    factor = apply("min", SPAN / amax, MAX_FLOAT)
    return where(apply("eq", amax, 0.0) | apply("eq", factor, 0.0), 1.0, factor)


def _in_e4m3(scale: Node) -> Node:
    return scale.clamp(-_SCALE_MAX, _SCALE_MAX).round_to("e4m3")
