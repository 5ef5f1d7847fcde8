"""The operators that take tokens to their experts and back. `moe` has checked their arguments."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fewbits._formats import ELEMENTS, WHOLE, Format, axis_blocks, block_sizes, has_global_scale, with_blocks
from fewbits._ir import Node
from fewbits._kernels.problems import NOTHING_TO_DO, Plan, Strided
from fewbits._kernels.problems.routing import LONGEST_BLOCK, Combine, Dispatch
from fewbits._ops.cast.quantize import quantize
from fewbits._ops.core import backends
from fewbits._ops.core import outputs as sinks
from fewbits._ops.core.backends import ExecContext
from fewbits._ops.core.binding import Wiring
from fewbits._ops.core.library import StaticArgs
from fewbits._ops.core.operands import (
    PARTS,
    Source,
    flatten_source,
    lone_format,
    natural_dtype,
    source_shape,
    tensor_names,
)
from fewbits._ops.core.operation import Operation
from fewbits._qtensor import Calibrated, QTensor, assemble, is_odd

Sink = torch.dtype | Format | Calibrated
_MOVED = "moved"  # in place of a sink's word: the rows of a QTensor keep their bits


class Dispatched(NamedTuple):
    rows: torch.Tensor | QTensor  # one for each choice of each token, sorted by expert
    places: torch.Tensor  # which row each choice has
    offs: torch.Tensor


def dispatch(x: Source, index: torch.Tensor, experts: int, to: Format | Calibrated | None = None) -> Dispatched:
    """Sorts by expert, and writes each row of `x` once for each of its choices. It is quantized once."""
    shape = (index.numel(), x.shape[1])
    if to is not None and not _scales_each_row(to, shape[1]):
        x, to = quantize(x, to), None
    tensors: list[Any] = [index]
    numbers: list[float] = []
    source = flatten_source("x", x, tensors, numbers)
    if to is None and isinstance(x, QTensor):
        *moved, places, offs = _dispatch(tensors, (source, _MOVED, f"{experts}"), numbers, ())
        parts = tensors[1:]
        for i, part in zip(_parts_with_rows(x.format, parts), moved, strict=True):
            parts[i] = part
        format = _for_single_rows(x.format)
        return Dispatched(assemble(parts[0], parts[1], format, parts[2], parts[3], is_odd(format, shape)), places, offs)
    sink = natural_dtype(x) if to is None else to
    word = sinks.flatten_sink(sink, shape, None, tensors, numbers)
    *parts, places, offs = _dispatch(tensors, (source, word, f"{experts}"), numbers, ())
    return Dispatched(sinks.result(sink, shape, parts), places, offs)


def combine(rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor, to: Sink, out: Any = None) -> Any:
    """Each token's rows times their weights, summed in float32 in the order of its choices."""
    shape = (places.shape[0], rows.shape[1])
    if not isinstance(to, torch.dtype) and not _scales_each_row(to, shape[1]):
        return quantize(combine(rows, places, weights, torch.float32), to, out=out)
    tensors: list[Any] = [rows, places, weights]
    word = sinks.flatten_sink(to, shape, out, tensors, [])
    results = _combine(tensors, (word,), (), sinks.written(out, shape))
    return sinks.result(to, shape, results) if out is None else out


def _scales_each_row(to: Format | Calibrated, columns: int) -> bool:
    """Whether a kernel that holds one row can compute all of its parameters."""
    if isinstance(to, Calibrated) or has_global_scale(to):
        return False
    down, across = axis_blocks(to, 2)
    return down == 1 and (columns if across == WHOLE else across) <= LONGEST_BLOCK


def _for_single_rows(format: Format) -> Format:
    """Sorted rows no longer lie in their blocks, so each takes a copy of its parameters."""
    down, across = axis_blocks(format, 2)
    return format if down == WHOLE or down == 1 else with_blocks(format, (1, across))


def _parts_with_rows(format: Format, parts: Sequence[Any]) -> list[int]:
    """Which of a QTensor's `PARTS` differ from row to row."""
    if axis_blocks(format, 2)[0] == WHOLE:
        return [0]
    if format.zero_point:
        return [0, 1, 2]
    return [0, 1, 3] if parts[3] is not None and len(parts[3].shape) == 2 and parts[3].shape[0] != 1 else [0, 1]


def _dispatch_names(constants: StaticArgs) -> tuple[list[str], list[str]]:
    return ["index", *tensor_names("x", constants[0])], []


def _allocate_dispatched(inputs: Sequence[Any], constants: StaticArgs) -> list[torch.Tensor]:
    (index, *parts), (source, sink, experts) = inputs, constants
    shape = (index.numel(), source_shape(source, iter(parts))[1])
    if sink == _MOVED:
        format: Any = lone_format(source)
        empty = QTensor.empty(shape, _for_single_rows(format), device=index.device)
        rows = [
            parts[i].new_empty(shape[0], parts[i].shape[1]) if PARTS[i] == "global_scale" else getattr(empty, PARTS[i])
            for i in _parts_with_rows(format, parts)
        ]
    else:
        rows = sinks.allocate_sink(sink, shape, [], index.device)
    return [*rows, index.new_empty(index.shape, dtype=torch.int32), index.new_empty(int(experts), dtype=torch.int32)]


def _plan_dispatch(context: ExecContext, inputs: list[Any], outputs: list[Strided], constants: StaticArgs) -> Plan:
    (index, *parts), (source, sink, experts) = inputs, constants
    shape, targets = source_shape(source, iter(parts)), dict(enumerate(outputs[:-2], len(inputs)))
    if not index.span:
        offs = len(inputs) + len(outputs) - 1
        return replace(NOTHING_TO_DO, run=lambda *given: given[offs].zero_())
    unsorted = [_contiguous(shape[0], layout.shape[1], layout.dtype) for layout in targets.values()]
    wiring = Wiring(inputs, [*unsorted, *outputs[-2:]]).over(shape)
    wiring.next_input = 1
    if sink == _MOVED:
        stores = _wire_move(wiring, source, shape, parts)
    else:
        stores = sinks.wire_sink(wiring, sink, shape, wiring.source("x", source)[0])
    rows = wiring.map(stores)
    return backends.plan(Dispatch(index, int(experts), rows._replace(blocks=(1, rows.blocks[1])), targets), context)


def _wire_move(wiring: Wiring, source: str, shape: Sequence[int], parts: Sequence[Any]) -> list[Node]:
    """Narrow floats are moved as integers, since a round trip through f32 would saturate an infinity."""
    format: Any = lone_format(source)
    blocks, stores = block_sizes(format, shape), []
    wiring.blocks = blocks
    for i in _parts_with_rows(format, parts):
        packed = i == 0 and ELEMENTS[format.element].packed
        storage = "uint4" if packed else "uint8" if parts[i].dtype.itemsize == 1 else None
        wiring.next_input = 1 + i
        value: Any = wiring.tensor(blocks if i else (), storage)
        stores.append(wiring.store(value, (1, blocks[1]) if i else (), storage))
    return stores


def _allocate_combined(inputs: Sequence[Any], constants: StaticArgs) -> list[torch.Tensor]:
    rows, places, _ = inputs
    return sinks.allocate_sink(constants[0], (places.shape[0], rows.shape[1]), [], rows.device)


def _plan_combine(context: ExecContext, inputs: list[Any], outputs: list[Strided], constants: StaticArgs) -> Plan:
    rows, places, weights = inputs
    shape = (places.shape[0], rows.shape[1])
    if not places.span:
        return NOTHING_TO_DO
    for each in (rows, places):  # contiguous, as the operators before this one made them
        assert each.span == each.shape[0] * each.shape[1] and 1 in (each.strides[1], each.shape[1])
    wiring = Wiring([_contiguous(*shape, torch.float32), None, None], outputs).over(shape)
    sums: Any = wiring.tensor()
    return backends.plan(
        Combine(rows, places, weights, wiring.map(sinks.wire_sink(wiring, constants[0], shape, sums))), context
    )


def _combine_names(constants: StaticArgs) -> tuple[list[str], list[str]]:
    return ["x", "index", "weights"], sinks.sink_names(constants[0])[1]


def _contiguous(rows: int, columns: int, dtype: torch.dtype) -> Strided:
    return Strided((rows, columns), (columns, 1), dtype, True)


_dispatch = Operation("moe_dispatch", _dispatch_names, _allocate_dispatched, _plan_dispatch)
_combine = Operation("moe_combine", _combine_names, _allocate_combined, _plan_combine)
