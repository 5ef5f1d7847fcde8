"""`rope`: a `Map` over the pairs of a row, which reaches each pair's two members through views."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fewbits._checks import broadcasts, check_flag, check_floats, check_shape
from fewbits._compat import count_dispatch_modes
from fewbits._ir import Node, kept, store
from fewbits._kernels.problems import NOTHING_TO_DO, Plan, Strided
from fewbits._ops.core.arguments import Arguments
from fewbits._ops.core.binding import Binding
from fewbits._ops.core.encoding import static
from fewbits._ops.core.explain import explainable
from fewbits._ops.core.operands import Inputs, Numbers, Stored
from fewbits._ops.core.operation import Allocated, Operation
from fewbits._ops.core.outputs import Output, To, resolve, result_of
from fewbits._qtensor import QTensor


@static
class RopeCall(NamedTuple):
    x: Stored
    cos: Stored
    sin: Stored
    interleaved: bool
    transposed: bool  # whether it takes the result's gradient to that of x
    result: Output


def rope(
    x: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    *,
    interleaved: bool = False,
    to: To = None,
    out: torch.Tensor | QTensor | None = None,
) -> Any:
    """Rotary position embedding: `x * cos + turned * sin`, where `turned` has `(-b, a)` for each pair `(a, b)` of `x`.

    It is computed in float32 and rounded once.

    Args:
        x: A tensor whose last axis is even. All of that axis is rotated, so for a partial rotation pass a slice.
        cos: Its last axis has an element for each of those of `x`, or for each pair. The others broadcast against `x`.
        sin: Of the same shape.
        interleaved: Whether a pair is two neighbours. By default it is an element of each half.
        to: A dtype, a format or a `Calibrated`. By default it is the dtype of `x`.
        out: Where to write the result, which may be `x` itself. It implies `to` and keeps its strides.
    """
    check_flag("interleaved", interleaved)
    for name, tensor in (("x", x), ("cos", cos), ("sin", sin)):
        check_floats(name, tensor)
    to, arguments = resolve("to", to, out, x.dtype), Arguments()
    # A kernel's threads do not wait for each other between their loads and their stores.
    source = x.clone() if _is_in_place(x, out) else x
    operands = arguments.tensor("x", source), arguments.tensor("cos", cos), arguments.tensor("sin", sin)
    result = arguments.output("out", to, x.shape, out)
    outputs = _rope(RopeCall(*operands, interleaved, False, result), arguments)
    return result_of(result, x.shape, outputs) if out is None else out


def _is_in_place(x: torch.Tensor, out: Any) -> bool:
    """A traced call writes `out` by a copy in any case."""
    if not isinstance(out, torch.Tensor) or torch.compiler.is_compiling() or count_dispatch_modes():
        return False
    return out.device == x.device and not x.is_meta and out.is_set_to(x)


def _allocate(call: RopeCall, inputs: Inputs) -> Allocated:
    x, cos, sin = [each.shape(inputs) for each in (call.x, call.cos, call.sin)]
    if not x or x[-1] % 2:
        raise ValueError(f"x has shape {x}; it must have a last axis of even size")
    if not cos or not (cos[-1] == x[-1] or 2 * cos[-1] == x[-1]):
        raise ValueError(
            f"cos has shape {cos}; its last axis must be {x[-1]}, like that of x, or half of that. "
            "For a partial rotation, pass a slice of x"
        )
    if not broadcasts(cos[:-1], x[:-1]):
        raise ValueError(f"cos has shape {cos}; it must broadcast against x, {x}, so give it an axis for the heads")
    check_shape("sin", sin, cos)
    return {call.result: call.result.allocate(x, inputs)}


def _members(tensor: torch.Tensor, interleaved: bool) -> tuple[torch.Tensor, ...]:
    """Views of the first member of each pair, and of the second."""
    return (tensor[..., ::2], tensor[..., 1::2]) if interleaved else tensor.tensor_split(2, -1)


def _member_layouts(layout: Strided, interleaved: bool) -> tuple[Strided, Strided]:
    pairs, stride = layout.shape[-1] // 2, layout.strides[-1]
    step, offset = (2 * stride, stride) if interleaved else (stride, pairs * stride)
    first = layout._replace(shape=(*layout.shape[:-1], pairs), strides=(*layout.strides[:-1], step))
    return first, first._replace(aligned=layout.aligned and offset * layout.dtype.itemsize % 16 == 0)


@kept
def _stores(transposed: bool, *loads: Node) -> tuple[Node, Node]:
    """The two members of the result are the tensors that follow the loaded ones."""
    if len(loads) == 4:
        a, b, cos_a, sin_a = loads
        cos_b, sin_b = cos_a, sin_a
    else:
        a, b, cos_a, cos_b, sin_a, sin_b = loads
    into_a, into_b = (sin_b, -sin_a) if transposed else (-sin_a, sin_b)
    return store(len(loads), a * cos_a + b * into_a), store(len(loads) + 1, b * cos_b + a * into_b)


def _plan_rotation(call: RopeCall, binding: Binding, result_slot: int) -> Plan:
    x, cos = binding.layouts[call.x.slot], binding.layouts[call.cos.slot]
    if not x.span:
        return NOTHING_TO_DO
    is_wide = cos.shape[-1] == x.shape[-1]
    is_split = {call.x.slot: True, call.cos.slot: is_wide, call.sin.slot: is_wide, result_slot: True}

    def views(tensors: Inputs, split: Any) -> list[Any]:
        groups = [split(tensors[at], call.interleaved) if is_split[at] else (tensors[at],) for at in is_split]
        return [each for group in groups for each in group]

    *inputs, first, second = views(binding.layouts, _member_layouts)
    pairs = Binding(binding.context, inputs, (first, second), 0).over(first.shape)
    stores = _stores(call.transposed, *[pairs.load(slot) for slot in range(len(inputs))])
    for each in stores:
        pairs.place(each.constant)
    plan = pairs.plan(pairs.map(stores))
    return replace(plan, run=lambda *given: plan.run(*views(given, _members)))


def _plan(call: RopeCall, binding: Binding) -> Plan:
    if call.result.format is None:
        return _plan_rotation(call, binding, binding.slot_of(call.result))
    slot = binding.over(call.x.shape(binding.layouts)).scratch()
    quantizing = binding.plan(binding.map(binding.write(call.result, binding.load(slot))))
    return binding.in_sequence([_plan_rotation(call, binding, slot), quantizing])


def _gradients(call: Any, inputs: Inputs, numbers: Numbers, gradients: Inputs, dtypes: list[Any]) -> dict[int, Any]:
    (x, cos, sin), (gradient,), (for_x, for_cos, for_sin) = inputs, gradients, dtypes
    of_x = of_cos = of_sin = None
    if for_x:
        arguments = Arguments()
        operands = (
            arguments.tensor("the gradient", gradient),
            arguments.tensor("cos", cos),
            arguments.tensor("sin", sin),
        )
        (of_x,) = _backward(
            RopeCall(*operands, call.interleaved, True, arguments.plain_output("out", for_x)), arguments
        )
    if for_cos or for_sin:  # angles are seldom learned
        (a, b), (of_a, of_b) = _members(x.float(), call.interleaved), _members(gradient.float(), call.interleaved)

        def summed(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
            if cos.shape[-1] != x.shape[-1]:
                return (first + second).sum_to_size(cos.shape)
            return torch.stack([first, second], -1 if call.interleaved else -2).flatten(-2).sum_to_size(cos.shape)

        of_cos = for_cos and summed(of_a * a, of_b * b).to(for_cos)
        of_sin = for_sin and summed(-of_a * b, of_b * a).to(for_sin)
    return dict(enumerate((of_x, of_cos, of_sin)))


_rope = Operation("rope", _allocate, _plan, _gradients)
_backward = Operation("rope_backward", _allocate, _plan)
explainable(rope)
