"""The call of the fused GEMV, and which products it takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fewbits._formats import ELEMENTS, HALF_SCALES, WHOLE, Format, axis_blocks
from fewbits._fusion import Fused
from fewbits._ir import accumulator, kept
from fewbits._kernels.problems import Gemm, Plan
from fewbits._kernels.problems.fused import GEMV_COLUMNS, GEMV_ROWS, GEMV_X, FusedGemv, RmsNorm, Routing, padded_row
from fewbits._ops.core.arguments import Arguments
from fewbits._ops.core.backends import has_planner
from fewbits._ops.core.binding import Binding, program_of
from fewbits._ops.core.operands import Computed, Inputs, Stored
from fewbits._ops.core.operation import Allocated, DirectOperation
from fewbits._ops.core.outputs import Output
from fewbits._ops.fused.norms import Norm
from fewbits._ops.gemm.lowering import bind_operand
from fewbits._options import Settings, state
from fewbits._qtensor import QTensor

_HALVES = (torch.bfloat16, torch.float16)
_PLAIN = ("e4m3", "int8", "int4")
_K_UNITS = {4: 32, 8: 128, 16: 64}  # by the bits of w. Only 4-bit rows may end within 128 bytes
_ACCUMULATORS = accumulator(0), accumulator(1)
_settings = kept(Settings.parse)


class Matrix(NamedTuple):
    shape: Sequence[int]
    kind: Format | torch.dtype

    @staticmethod
    def of(weight: torch.Tensor | QTensor) -> "Matrix":
        return Matrix(weight.shape, weight.format if isinstance(weight, QTensor) else weight.dtype)


def _has_plain_scales(format: Any, elements: tuple[str, ...]) -> bool:
    """Whether they are float32 values for blocks of 128 along K, or for all of it."""
    if not isinstance(format, Format) or format.element not in elements or format.zero_point:
        return False
    return (
        format.scale in ("f32", "pow2") and len(format.block or ()) <= 2 and axis_blocks(format, 2)[1] in (128, WHOLE)
    )


def _has_groups(format: Format) -> bool:
    """Whether it is MXFP4, or 4-bit integers in groups of a row that the kernel takes."""
    if format.block is None or len(format.block) > 2:
        return False
    if format.element == "e2m1":
        return format.scale == "e8m0" and axis_blocks(format, 2) == (1, 32)
    is_integer = format.element in ("int4", "uint4") and format.scale in ("f32", *HALF_SCALES)
    return is_integer and axis_blocks(format, 2) in ((1, 32), (1, 64), (1, 128), (1, WHOLE))


def suits(rows: int, dtype: torch.dtype, weights: Sequence[Matrix], input_format: Any, x_rows: int = 0) -> bool:
    """Whether the kernel takes these sizes and formats. x has `x_rows`, where those are not the result's."""
    (*_, k), kind = weights[0]
    bits = ELEMENTS[kind.element].bits if isinstance(kind, Format) else 16
    if not 0 < rows <= GEMV_ROWS or dtype not in _HALVES or not 0 < (x_rows or rows) * padded_row(k, bits) <= GEMV_X:
        return False
    if kind != dtype if isinstance(kind, torch.dtype) else not (_has_plain_scales(kind, _PLAIN) or _has_groups(kind)):
        return False
    if input_format is not None:
        by_row = _has_plain_scales(input_format, ("e4m3", "int8")) and axis_blocks(input_format, 2)[0] == 1
        if not by_row or input_format.arithmetic != "fewbits":
            return False
    heights, unit = [shape[-2] for shape, _ in weights], 16 if getattr(kind, "zero_point", False) else 8
    return k % _K_UNITS[bits] == 0 and not any(each % unit for each in heights) and rows * sum(heights) <= GEMV_COLUMNS


def is_available(device: torch.device, weights: Sequence[torch.Tensor | QTensor]) -> bool:
    """Whether it can run here, on weights that lie as these do."""
    if not has_planner(FusedGemv, device) or _settings(state.text).batch_invariant:
        return False
    return all(is_packed(w.data) and _has_usual_grids(w) if isinstance(w, QTensor) else is_packed(w) for w in weights)


def _has_usual_grids(w: QTensor) -> bool:
    """Plain scales may lie anyhow. The kernel copies several of any others at once, as `quantize` lays them out."""
    if _has_plain_scales(w.format, _PLAIN):
        return True
    if w.format.scale == "e8m0":
        return w.scale.is_contiguous() and w.scale.data_ptr() % 4 == 0
    if w.zero_point is None:
        return _lies_down_rows(w.scale)
    return w.zero_point.dtype == torch.int8 and _lies_down_rows(w.scale) and _lies_down_rows(w.zero_point)


def _lies_down_rows(grid: torch.Tensor) -> bool:
    """In whole runs of 16 bytes."""
    others = [grid.stride(axis) for axis in range(grid.ndim) if axis != grid.ndim - 2 and grid.shape[axis] > 1]
    lengths = [each * grid.itemsize for each in (grid.shape[-2], *others)]
    return grid.stride(-2) == 1 and not any(each % 16 for each in (grid.data_ptr(), *lengths))


def is_packed(tensor: torch.Tensor) -> bool:
    """Whether it is contiguous and aligned. One that is not is copied just before the kernel, and so is not steady."""
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


def packed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if is_packed(tensor) else tensor.clone(memory_format=torch.contiguous_format)


class RoutingSpec(NamedTuple):
    chosen: Stored | None
    scores: Stored
    choices: int
    normalized: bool
    combines: bool


class NormSpec(NamedTuple):
    weight: Stored
    offset: float
    eps: int

    @staticmethod
    def of(arguments: Arguments, norm: Norm) -> "NormSpec":
        return NormSpec(arguments.tensor("weight", packed(norm.weight)), norm.offset, arguments.number(norm.eps))

    def bound(self) -> RmsNorm:
        return RmsNorm(self.weight.slot, self.offset, self.eps)


class GemvCall(NamedTuple):
    x: Stored
    w: tuple[Any, ...]
    bias: tuple[Stored, ...]
    norm: NormSpec | None
    input_format: Format | None
    routing: RoutingSpec | None
    epilogue: Computed | None
    is_pair: bool
    steady: bool
    is_alone: bool
    follows: int
    result: Output


def fused_gemv(
    x: torch.Tensor,
    weights: Sequence[torch.Tensor | QTensor],
    to: torch.dtype,
    *,
    biases: Sequence[torch.Tensor] = (),
    norm: Norm | None = None,
    input_format: Format | None = None,
    routing: tuple[Any, torch.Tensor, int, bool, bool] | None = None,
    epilogue: Fused | None = None,
    steady: bool = False,
    is_alone: bool = True,
    follows: int = 0,
) -> torch.Tensor:
    """Takes a matrix and gives one, as `FusedGemv` describes. The caller has asked `suits` and `is_available`.

    `routing` has the fields of `Routing`, with the index and the scores first. `steady` speaks of the weights, the
    norm's too, and of contiguous logits by which it combines.
    """
    arguments, route = Arguments(), None
    rows, w = arguments.tensor("x", packed(x)), tuple([arguments.operand("w", each) for each in weights])
    if routing is not None:
        index = None if routing[0] is None else arguments.tensor("index", routing[0].contiguous())
        route = RoutingSpec(index, arguments.tensor("scores", routing[1].contiguous()), *routing[2:])
    call = GemvCall(
        rows,
        w,
        tuple([arguments.tensor("bias", each if each.stride(-1) == 1 else each.contiguous()) for each in biases]),
        norm and NormSpec.of(arguments, norm),
        input_format,
        route,
        None if epilogue is None else arguments.fused("epilogue", epilogue),
        epilogue is not None and epilogue.accumulators == 2,
        steady and (norm is None or is_packed(norm.weight)),
        is_alone,
        follows,
        arguments.plain_output("out", to),
    )
    return _operation(call, arguments)[0]


def _result_shape(call: GemvCall, inputs: Inputs) -> tuple[int, int]:
    rows, heights = call.x.shape(inputs)[0], [each.shape(inputs)[-2] for each in call.w]
    if call.routing is None:
        return rows, heights[0] if call.is_pair else sum(heights)
    choices = call.routing.choices
    return 1, heights[0] * (rows // choices if call.routing.combines else rows * choices)


def _allocate(call: GemvCall, inputs: Inputs) -> Allocated:
    return {call.result: call.result.allocate(_result_shape(call, inputs), inputs)}


def _plan(call: GemvCall, binding: Binding) -> Plan:
    layouts, routing = binding.layouts, call.routing
    (rows, k), shape = call.x.shape(layouts), (1, *_result_shape(call, layouts))
    x = bind_operand(binding.over((1, rows, k)), call.x, k)
    w = tuple([bind_operand(binding.over((1, *each.shape(layouts))[-3:]), each, k) for each in call.w])
    for each in (*call.bias, call.norm and call.norm.weight, *(routing[:2] if routing else ())):
        if each is not None:
            binding.over(each.shape(layouts)).place(each.slot)
    products = _ACCUMULATORS[: 1 + call.is_pair]
    (value,) = binding.over(shape).read(call.epilogue, products) if call.epilogue else products
    epilogue = program_of(*binding.over(shape).write(call.result, value))
    gemm = Gemm(shape, k, x, w, None, tuple(binding.accesses), binding.numbers, epilogue, 0)
    route = routing and Routing(
        routing.choices, routing.chosen and routing.chosen.slot, routing.scores.slot, *routing[3:]
    )
    return binding.plan(
        FusedGemv(
            gemm,
            call.is_pair,
            tuple([each.slot for each in call.bias]),
            call.norm and call.norm.bound(),
            call.input_format,
            route,
            call.steady,
            call.is_alone,
            call.follows,
        )
    )


_operation = DirectOperation(_allocate, _plan)
