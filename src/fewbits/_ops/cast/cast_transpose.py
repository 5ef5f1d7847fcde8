"""The operator that quantizes a matrix and its transpose, and may sum its columns and find its largest magnitude.

Its constants are the words of the source and of the two sinks, and then flags.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fewbits._formats import Format, as_format, data_shape, has_global_scale
from fewbits._ops.cast.cast_transpose_plans import ALIKE, AMAX, PADDED, SUMS, plan_copying, transposed
from fewbits._ops.core import outputs as sinks
from fewbits._ops.core.library import StaticArgs
from fewbits._ops.core.operands import ABSENT, Source, flatten_source, source_shape, tensor_names
from fewbits._ops.core.operation import Operation
from fewbits._qtensor import Calibrated, QTensor

To = Format | Calibrated | None
# For a compiler, whether padded rows are contiguous would be a guard on the row count. With this flag they never are.
_SPARE = "spare"


class Copies(NamedTuple):
    rows: QTensor | None  # of x
    columns: QTensor | None  # of its transpose, with contiguous rows that start on 16-byte boundaries
    sums: torch.Tensor | None  # in f32: of each column, before any rounding
    amax: torch.Tensor | None  # 0-d in f32: the largest magnitude that is finite


def copy_matrices(
    x: Source,
    rows: To,
    columns: To,
    *,
    sums: bool = False,
    amax: bool = False,
    stochastic: bool = False,
    generator: torch.Generator | None = None,
    out: Sequence[Any] = (),
) -> Copies:
    """`x` is a matrix or a stack, where each has its own sums and computed global scale. `out` has all but the amax."""
    tensors: list[Any] = []
    numbers: list[float] = []
    words, targets = [flatten_source("x", x, tensors, numbers)], []
    sides = [(rows, tuple(x.shape), out[0] if out else None), (columns, transposed(x.shape), out[1] if out else None)]
    for to, shape, target in sides:
        if to is None:
            words.append(ABSENT)
            continue
        if stochastic:
            tensors += sinks.draw_noise(shape, tensors[0].device, generator)
        words.append(sinks.flatten_sink(to, shape, target, tensors, numbers) + (sinks.RANDOM if stochastic else ""))
        targets += sinks.written(target, shape)
    if rows is None and columns is None and not sums and not amax:
        return Copies(None, None, None, None)
    flags = [(SUMS, sums), (AMAX, amax), (PADDED, not out), (ALIKE, _has_same_parameters(rows, columns))]
    flags += [(_SPARE, torch.compiler.is_compiling() and _is_dynamic(x.shape[-2]))]
    constants = (*words, *[flag for flag, is_set in flags if is_set])
    results = list(_operation(tensors, constants, numbers, [*targets, *out[2:]]))
    if out:
        return Copies(out[0], out[1], out[2] if sums else None, None)
    made: list[Any] = []
    for to, shape, _ in sides:
        if to is not None and made:
            results[0] = results[0].narrow(-1, 0, data_shape(to if isinstance(to, Format) else to.format, shape)[-1])
        made.append(None if to is None else sinks.result(to, shape, results))
        results = results[len(sinks.written(made[-1], shape)) :]
    return Copies(made[0], made[1], results[0] if sums else None, results[-1] if amax else None)


def _is_dynamic(size: int) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(size)


def _has_same_parameters(rows: To, columns: To) -> bool:
    return rows is columns if isinstance(rows, Calibrated) else isinstance(columns, Format)


def _names(constants: StaticArgs) -> tuple[list[str], list[str]]:
    inputs, outputs = tensor_names("x", constants[0]), []
    for place, word in enumerate(constants[1:3]):
        given, written = ([], []) if word == ABSENT else sinks.sink_names(word)
        inputs += given
        outputs += [name.replace("out", f"out[{place}]", 1) for name in written]
    return inputs, outputs + ["out[2]"] * (SUMS in constants) + ["amax"] * (AMAX in constants)


def _allocate(inputs: Sequence[Any], constants: StaticArgs) -> list[torch.Tensor]:
    rest, device, outputs = iter(inputs), inputs[0].device, []
    shape = source_shape(constants[0], rest)
    for word, own, padded in ((constants[1], shape, False), (constants[2], transposed(shape), PADDED in constants)):
        if word == ABSENT:
            continue
        parts = sinks.allocate_sink(word, own, [next(rest) for _ in sinks.sink_names(word)[0]], device)
        if padded:
            used = parts[0].shape[-1]
            room = (used // 128 + 1) * 128 if _SPARE in constants else (used + 15) // 16 * 16
            parts[0] = parts[0].new_empty((*own[:-1], room))
        text, *_, outer = word.removesuffix(sinks.RANDOM).split("|")
        if len(shape) > 2 and has_global_scale(as_format(text)) and outer == sinks.COMPUTED:
            parts[-1] = parts[-1].new_empty((shape[0], 1, 1))
        outputs += parts
    shapes = [(*shape[:-2], shape[-1])] * (SUMS in constants) + [()] * (AMAX in constants)
    return outputs + [torch.empty(each, dtype=torch.float32, device=device) for each in shapes]


_operation = Operation("copies", _names, _allocate, plan_copying)
