"""The operators that take tokens to their experts and back. `moe` has checked their arguments."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fewbits._formats import ELEMENTS, WHOLE, Format, axis_blocks, block_sizes, has_global_scale, with_blocks
from fewbits._ir import Node, store
from fewbits._kernels.problems import NOTHING_TO_DO, Plan, Strided
from fewbits._kernels.problems.routing import LONGEST_BLOCK, Combine, Dispatch
from fewbits._ops.cast.quantize import quantize
from fewbits._ops.core.arguments import Arguments
from fewbits._ops.core.binding import Binding
from fewbits._ops.core.encoding import static
from fewbits._ops.core.library import deferred
from fewbits._ops.core.operands import PARTS, Inputs, OperandSpec, Shape, Source, Stored, natural_dtype
from fewbits._ops.core.operation import Allocated, Operation
from fewbits._ops.core.outputs import Output, Resolved, result_of
from fewbits._qtensor import Calibrated, QTensor, assemble, is_odd


@static
class DispatchCall(NamedTuple):
    choices: Stored  # the index
    x: OperandSpec
    experts: int
    rows: Output | None
    moved: tuple[Output, ...]  # without `rows`: those `PARTS` of x, by name, that differ by row. They keep their bits
    places: Output
    offs: Output


@static
class CombineCall(NamedTuple):
    rows: Stored
    places: Stored
    weights: Stored
    result: Output


class Dispatched(NamedTuple):
    rows: torch.Tensor | QTensor  # one for each choice of each token, sorted by expert
    places: torch.Tensor  # which row each choice has
    offs: torch.Tensor


def dispatch(x: Source, index: torch.Tensor, experts: int, to: Format | Calibrated | None = None) -> Dispatched:
    """Sorts by expert, and writes each row of `x` once for each of its choices. It is quantized once."""
    shape = (index.numel(), x.shape[1])
    if to is not None and not _scales_each_row(to, shape[1]):
        x, to = quantize(x, to), None
    arguments, rows, moved = Arguments(), None, []
    inputs = arguments.tensor("index", index), arguments.operand("x", x)
    if to is None and isinstance(x, QTensor):
        moved = [arguments.plain_output(name, getattr(x, name).dtype) for name in _parts_with_rows(x)]
    else:
        rows = arguments.output("out", natural_dtype(x) if to is None else to, shape, None)
    places, offs = arguments.plain_output("places", torch.int32), arguments.plain_output("offs", torch.int32)
    outputs = _dispatch(DispatchCall(*inputs, experts, rows, tuple(moved), places, offs), arguments)
    if rows is not None:
        return Dispatched(result_of(rows, shape, outputs), outputs[places.slot], outputs[offs.slot])
    assert isinstance(x, QTensor)
    format, sorted_parts = _for_single_rows(x.format), {each.name: outputs[each.slot] for each in moved}
    data, scale, zero_point, global_scale = [sorted_parts.get(name, getattr(x, name)) for name in PARTS]
    result = assemble(data, scale, format, zero_point, global_scale, is_odd(format, shape))
    return Dispatched(result, outputs[places.slot], outputs[offs.slot])


def combine(rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor, to: Resolved, out: Any = None) -> Any:
    """Each token's rows times their weights, summed in float32 in the order of its choices."""
    shape = (places.shape[0], rows.shape[1])
    if not isinstance(to, torch.dtype) and not _scales_each_row(to, shape[1]):
        return quantize(combine(rows, places, weights, torch.float32), to, out=out)
    arguments = Arguments()
    inputs = arguments.tensor("x", rows), arguments.tensor("index", places), arguments.tensor("weights", weights)
    result = arguments.output("out", to, shape, out)
    outputs = _combine(CombineCall(*inputs, result), arguments)
    return result_of(result, shape, outputs) if out is None else out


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


def _parts_with_rows(x: QTensor) -> list[str]:
    if axis_blocks(x.format, 2)[0] == WHOLE:
        return ["data"]
    if x.format.zero_point:
        return ["data", "scale", "zero_point"]
    by_row = x.global_scale is not None and x.global_scale.ndim == 2 and x.global_scale.shape[0] != 1
    return ["data", "scale", "global_scale"] if by_row else ["data", "scale"]


def _allocate_dispatched(call: DispatchCall, inputs: Inputs) -> Allocated:
    index = inputs[call.choices.slot]
    shape = (index.numel(), call.x.shape(inputs)[1])
    sizes = (call.places, index.shape), (call.offs, (call.experts,)), (call.rows, shape)
    allocated = {output: output.allocate(own, inputs) for output, own in sizes if output}
    if call.moved and isinstance(call.x, Stored):
        x = call.x.qtensor(inputs)
        empty = QTensor.empty(shape, _for_single_rows(x.format), device=index.device)
        for output in call.moved:
            part, is_global = getattr(x, output.name), output.name == "global_scale"
            allocated[output] = [part.new_empty(shape[0], part.shape[1]) if is_global else getattr(empty, output.name)]
    return allocated


def _plan_dispatch(call: DispatchCall, binding: Binding) -> Plan:
    layouts, places, offs = binding.layouts, binding.slot_of(call.places), binding.slot_of(call.offs)
    index, shape = layouts[call.choices.slot], call.x.shape(layouts)
    if not index.span:
        return replace(NOTHING_TO_DO, run=lambda *given: given[offs].zero_())
    targets = {slot: layouts[slot] for slot in range(len(binding.dtypes), len(layouts)) if slot not in (places, offs)}
    for slot, layout in targets.items():  # the program stores as if nothing were sorted
        layouts[slot] = _contiguous(shape[0], layout.shape[1], layout.dtype)
    binding.over(shape)
    rows = binding.map(binding.write(call.rows, binding.read(call.x)[0]) if call.rows else _moves(call, binding, shape))
    rows = rows._replace(blocks=(1, rows.blocks[1]))
    return binding.plan(Dispatch(index, call.experts, rows, targets, call.choices.slot, places, offs))


def _moves(call: DispatchCall, binding: Binding, shape: Shape) -> list[Node]:
    """Narrow floats are moved as integers, since a round trip through f32 would saturate an infinity."""
    assert isinstance(call.x, Stored) and call.x.format
    blocks, stores = block_sizes(call.x.format, shape), []
    binding.blocks = blocks
    for output in call.moved:
        source, target, is_data = call.x.slots[PARTS.index(output.name)], binding.slot_of(output), output.name == "data"
        packed = is_data and ELEMENTS[call.x.format.element].packed
        storage = "uint4" if packed else "uint8" if binding.dtypes[source].itemsize == 1 else None
        binding.place(target, () if is_data else (1, blocks[1]), storage)
        stores.append(store(target, binding.load(source, () if is_data else blocks, storage)))
    return stores


def _allocate_combined(call: CombineCall, inputs: Inputs) -> Allocated:
    return {call.result: call.result.allocate((call.places.shape(inputs)[0], call.rows.shape(inputs)[1]), inputs)}


def _plan_combine(call: CombineCall, binding: Binding) -> Plan:
    slots = call.rows.slot, call.places.slot, call.weights.slot
    rows, places, weights = (binding.layouts[slot] for slot in slots)
    shape = (places.shape[0], rows.shape[1])
    if not places.span:
        return NOTHING_TO_DO
    for each in (rows, places):  # contiguous, as the operators before this one made them
        assert each.span == each.shape[0] * each.shape[1] and 1 in (each.strides[1], each.shape[1])
    binding.layouts[call.rows.slot] = _contiguous(*shape, torch.float32)  # the sums
    result = binding.map(binding.over(shape).write(call.result, binding.load(call.rows.slot)))
    return binding.plan(Combine(rows, places, weights, result, *slots))


def _contiguous(rows: int, columns: int, dtype: torch.dtype) -> Strided:
    return Strided((rows, columns), (columns, 1), dtype, True)


_dispatch = Operation("moe_dispatch", _allocate_dispatched, _plan_dispatch, deferred("moe", "dispatch_gradients"))
_combine = Operation("moe_combine", _allocate_combined, _plan_combine, deferred("moe", "combine_gradients"))
