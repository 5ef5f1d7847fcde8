"""Cast-transpose: the row-wise and the column-wise copy of a matrix, which the GEMMs of a backward pass need."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fewbits._formats import Format, data_shape, has_global_scale
from fewbits._fusion import fuse
from fewbits._ops.cast.cast_transpose_passes import CastTransposeCall, plan_passes, transposed
from fewbits._ops.cast.dequantize import dequantize
from fewbits._ops.core.arguments import Arguments
from fewbits._ops.core.operands import Inputs, Shape, Source
from fewbits._ops.core.operation import Allocated, Operation
from fewbits._ops.core.outputs import Output, result_of
from fewbits._qtensor import Calibrated, QTensor

Quantized = Format | Calibrated | None
_HADAMARD_ROWS, _SIGNS = 16, "+++-+------+-+--"


class Copies(NamedTuple):
    rows: QTensor | None  # of x
    columns: QTensor | None  # of its transpose, with contiguous rows that start on 16-byte boundaries
    sums: torch.Tensor | None  # in f32: of each column, before any rounding
    amax: torch.Tensor | None  # 0-d in f32: the largest magnitude that is finite


def cast_transpose(
    x: Source,
    rows: Quantized,
    columns: Quantized,
    *,
    sums: bool = False,
    amax: bool = False,
    hadamard: bool = False,
    stochastic: bool = False,
    generator: torch.Generator | None = None,
    out: Sequence[Any] = (),
) -> Copies:
    """Whichever of the four are asked for, from one read of x where the scales are given or have small blocks.

    With `hadamard` the column-wise copy is of x with zero rows up to a multiple of 16, each 16 rows transformed by one
    orthogonal matrix. With `stochastic` both copies round at random, from `generator` or the device's default one.
    `out` has all but the amax, and does not go with `hadamard`.

    x is a matrix or a stack. For [E, N, K] the column-wise copy is [E, K, N], and each matrix has its own sums and
    computed global scale.
    """
    if hadamard and columns is not None:
        made = cast_transpose(x, rows, None, sums=sums, amax=amax, stochastic=stochastic, generator=generator)
        values = rotated(x if isinstance(x, torch.Tensor) else dequantize(x))
        turned = cast_transpose(values, None, columns, stochastic=stochastic, generator=generator).columns
        return Copies(made.rows, turned, made.sums, made.amax)
    arguments = Arguments()
    source, shape, turned_shape = arguments.operand("x", x), tuple(x.shape), transposed(x.shape)
    if rows is None and columns is None and not sums and not amax:
        return Copies(None, None, None, None)

    def copy(place: int, to: Quantized, shape: Shape) -> Output | None:
        if to is None:
            return None
        noise = arguments.noise(shape, generator) if stochastic else ()
        return arguments.output(f"out[{place}]", to, shape, out[place] if out else None, noise)

    call = CastTransposeCall(
        x=source,
        rows=copy(0, rows, shape),
        columns=copy(1, columns, turned_shape),
        sums=arguments.plain_output("out[2]", torch.float32, out[2] if out else None) if sums else None,
        amax=arguments.plain_output("amax", torch.float32) if amax else None,
        padded=not out,
        always_padded=torch.compiler.is_compiling() and _is_dynamic(shape[-2]),
        alike=not stochastic and _are_alike(rows, columns),
    )
    outputs = list(_operation(call, arguments))
    if out:
        return Copies(out[0], out[1], out[2] if sums else None, None)
    if call.columns is not None and isinstance(call.columns.to, Format):
        slot = call.columns.slot
        outputs[slot] = outputs[slot].narrow(-1, 0, data_shape(call.columns.to, turned_shape)[-1])
    fields = (call.rows, shape), (call.columns, turned_shape), (call.sums, ()), (call.amax, ())
    return Copies(*[None if output is None else result_of(output, own, outputs) for output, own in fields])


def _is_dynamic(size: int) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(size)


def _are_alike(rows: Quantized, columns: Quantized) -> bool:
    if isinstance(rows, Format) and isinstance(columns, Format):
        return rows == columns
    return rows is columns


def _allocate(call: CastTransposeCall, inputs: Inputs) -> Allocated:
    shape, allocated = call.x.shape(inputs), {}
    for output, own, padded in ((call.rows, shape, False), (call.columns, transposed(shape), call.padded)):
        if output and output.format:
            parts = allocated[output] = output.allocate(own, inputs)
            if padded:
                used = parts[0].shape[-1]
                room = (used // 128 + 1) * 128 if call.always_padded else (used + 15) // 16 * 16
                parts[0] = parts[0].new_empty((*own[:-1], room))
            if len(shape) > 2 and has_global_scale(output.format) and output.computes("global_scale"):
                parts[-1] = parts[-1].new_empty((shape[0], 1, 1))
    totals = (call.sums, (*shape[:-2], shape[-1])), (call.amax, ())
    return allocated | {output: output.allocate(own, inputs) for output, own in totals if output}


def rotated(x: torch.Tensor) -> torch.Tensor:
    """TransformerEngine's Hadamard transform, which spreads an outlier over the 16 rows that share a scale.

    In float32, with zero rows up to a multiple of 16: each 16 rows times the signs and then Sylvester's H16 / 4.
    """
    *leading, rows, columns = x.shape
    groups = (rows + _HADAMARD_ROWS - 1) // _HADAMARD_ROWS
    if torch.compiler.is_compiling() or rows % _HADAMARD_ROWS:  # the question would be a guard
        x = F.pad(x, (0, 0, 0, groups * _HADAMARD_ROWS - rows))
    x = x.reshape(*leading, groups, _HADAMARD_ROWS, columns)
    places = torch.arange(_HADAMARD_ROWS, dtype=torch.float32, device=x.device)[:, None]
    result = dequantize(fuse(_butterflies, places, *x.split(1, -2)))
    return result.view(*leading, groups * _HADAMARD_ROWS, columns)


def _butterflies(place: torch.Tensor, *rows: torch.Tensor) -> torch.Tensor:
    """Each bit of a result's place says whether one level adds or subtracts."""
    terms = [row * (0.25 if sign == "+" else -0.25) for row, sign in zip(rows, _SIGNS, strict=True)]
    while len(terms) > 1:
        half = torch.floor(place * 0.5)
        sign, place = 1.0 - 2.0 * (place - 2.0 * half), half
        terms = [terms[i] + sign * terms[i + 1] for i in range(0, len(terms), 2)]
    return terms[0]


_operation = Operation("cast_transpose", _allocate, plan_passes)
