"""The same weights in a format that other readers know, and back again.

A config then states the other format, and notes under `fewbits` the one that is meant.
"""

from dataclasses import replace
from typing import NamedTuple

import torch

from fewbits._formats import (
    HALF_SCALES,
    PRESETS,
    WHOLE,
    Format,
    axis_blocks,
    has_global_scale,
    raw,
    scale_shape,
    with_blocks,
)
from fewbits._qtensor import QTensor, assemble, is_odd, rescaled

DIVIDING_NVFP4 = replace(PRESETS["nvfp4"], divide_global=True)  # as compressed-tensors has it
WEIGHTS_ONLY = 0  # as a block size, for rows that divide into no groups


class Scheme(NamedTuple):
    """The formats of one matrix and of its input."""

    weight: Format
    activation: Format | None
    static: bool = False  # whether the input's scale, or its global scale, is calibrated


class Matrix(NamedTuple):
    weight: QTensor
    input_scale: torch.Tensor | None = None  # where the scheme is static
    input_zero_point: torch.Tensor | None = None


def stated(scheme: Scheme, block: int | None, dividing: bool) -> Scheme:
    """With blocks of at most `block` and, if `dividing`, with the reciprocals of global scales."""
    weight, activation, static = scheme
    # Other readers take an input's global scale from the file. Any guess at it could clip, so they get no format.
    if activation is not None and has_global_scale(activation) and not static:
        activation = None
    if dividing:
        weight, activation = _dividing(weight), activation and _dividing(activation)
    if block == WEIGHTS_ONLY:
        grouped = activation is not None and activation.scale == "f32" and axis_blocks(activation, 2)[1] != WHOLE
        activation = None if grouped else activation
    elif block is not None:
        weight, activation = _smaller(weight, block), activation and _smaller(activation, block)
    return Scheme(weight, activation, static)


def restated(matrix: Matrix, meant: Scheme, written: Scheme) -> Matrix:
    q, input_scale, zero_point = matrix
    if input_scale is not None and divides_otherwise(meant.activation, written.activation):
        input_scale = 1 / input_scale
    return Matrix(q if meant.weight == written.weight else in_format(q, written.weight), input_scale, zero_point)


def divides_otherwise(first: Format | None, second: Format | None) -> bool:
    return first is not None and second is not None and first.divide_global != second.divide_global


def in_format(q: QTensor, format: Format) -> QTensor:
    """A ValueError if that cannot hold the same values. The codes are shared."""
    q = rescaled(q, format.scale)
    if replace(with_blocks(q.format, axis_blocks(format, 2)), divide_global=format.divide_global) != format:
        raise ValueError(f"{q.format} cannot stand for {format}")
    outer = q.global_scale
    if outer is not None and divides_otherwise(q.format, format):
        if not are_powers(outer):
            raise ValueError(f"its global scale is no power of two, so {q.format} cannot stand for {format}")
        outer = 1 / outer
    scale, zero_point = (None if part is None else _regridded(part, q, format) for part in (q.scale, q.zero_point))
    assert scale is not None
    return assemble(q.data, scale, format, zero_point, outer, is_odd(format, q.shape))


def under_one_global_scale(matrices: list[QTensor]) -> list[QTensor] | None:
    """The same values, if the blocks' scales can take up the difference exactly."""
    owns = [q.global_scale for q in matrices if q.global_scale is not None]
    for common in owns:
        factors = [
            (common / own if q.format.divide_global else own / common) for q, own in zip(matrices, owns, strict=True)
        ]
        wanted = [q.scale.float() * factor for q, factor in zip(matrices, factors, strict=True)]
        scales = [each.to(q.scale.dtype) for q, each in zip(matrices, wanted, strict=True)]
        exact = all(torch.equal(torch.frexp(own).mantissa, torch.frexp(common).mantissa) for own in owns)
        if exact and all(torch.equal(scale.float(), each) for scale, each in zip(scales, wanted, strict=True)):
            return [
                assemble(q.data, scale, q.format, None, common, is_odd(q.format, q.shape))
                for q, scale in zip(matrices, scales, strict=True)
            ]
    return None


def are_powers(scale: torch.Tensor) -> bool:
    return bool(((torch.frexp(scale).mantissa == 0.5) & (scale >= 2.0**-127)).all())


def _dividing(format: Format) -> Format:
    return DIVIDING_NVFP4 if format == PRESETS["nvfp4"] else format


def _smaller(format: Format, block: int) -> Format:
    if format.scale not in ("f32", "pow2", *HALF_SCALES):
        return format
    return with_blocks(format, tuple(size if size % block else block for size in axis_blocks(format, 2)))


def _regridded(part: torch.Tensor, q: QTensor, format: Format) -> torch.Tensor:
    """Each value repeated over smaller blocks, or once for the larger block that it is repeated over."""
    grid, bits = scale_shape(format, q.shape), raw(part)
    for axis, old, new in zip((-2, -1), axis_blocks(q.format, 2), axis_blocks(format, 2), strict=True):
        if old == new:
            continue
        if min(old, new) < 1 or max(old, new) % min(old, new):
            raise ValueError(f"{q.format} cannot stand for {format}")
        places = torch.arange(grid[axis], device=part.device) * new // old
        bits, before = bits.index_select(axis, places), bits
        if new > old and not torch.equal(
            bits.repeat_interleave(new // old, axis).narrow(axis, 0, before.shape[axis]), before
        ):
            raise ValueError(f"its scales differ within a block of {format}")
    return bits.view(part.dtype)
