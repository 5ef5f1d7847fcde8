"""`softmax`."""

from collections.abc import Sequence
from typing import Any

import torch

from fewbits._checks import check_axis
from fewbits._fusion import Fused
from fewbits._fusion.text import as_text
from fewbits._ir import accumulator, constant, flatten, load
from fewbits._kernels.problems import NOTHING_TO_DO, Plan, Strided
from fewbits._kernels.problems.reduce import Softmax
from fewbits._ops.core import backends
from fewbits._ops.core import outputs as sinks
from fewbits._ops.core.backends import ExecContext
from fewbits._ops.core.binding import Wiring
from fewbits._ops.core.elementwise_backward import Backward, are_plain
from fewbits._ops.core.explain import explainable
from fewbits._ops.core.library import DERIVATIVES, Derivative, Numbers, StaticArgs
from fewbits._ops.core.operands import Source, flatten_source, natural_dtype, source_shape, tensor_names
from fewbits._ops.core.operation import Operation
from fewbits._ops.core.outputs import To
from fewbits._ops.reduce import plans as reduction_plans
from fewbits._ops.reduce.api import reduce
from fewbits._qtensor import QTensor


def softmax(x: Source, dim: int = -1, *, to: To = None, out: torch.Tensor | QTensor | None = None) -> Any:
    """`exp(x) / sum(exp(x))` along one axis of any length, computed in float32.

    As in PyTorch, a row that holds NaN or +infinity, or nothing but -infinity, gives NaN.

    Args:
        x: A tensor, a `QTensor` or a `fuse`, which is the way to scale or mask the logits.
        dim: The axis.
        to: A dtype, a format or a `Calibrated`. By default it is the dtype of `x`, and bfloat16 for a `QTensor`.
        out: Where to write the result. It implies `to` and keeps its strides.
    """
    tensors: list[Any] = []
    numbers: list[float] = []
    source, shape = flatten_source("x", x, tensors, numbers), x.shape
    axis = check_axis("dim", dim, len(shape))
    sink = sinks.resolve("to", to, out, natural_dtype(x))
    constants = source, sinks.flatten_sink(sink, shape, out, tensors, numbers), str(axis)
    results = _operation(tensors, constants, numbers, sinks.written(out, shape))
    return sinks.result(sink, shape, results) if out is None else out


def _names(constants: StaticArgs) -> tuple[list[str], list[str]]:
    given, outputs = sinks.sink_names(constants[1])
    return tensor_names("x", constants[0]) + given, outputs


def _allocate(inputs: Sequence[Any], constants: StaticArgs) -> list[torch.Tensor]:
    rest = iter(inputs)
    return sinks.allocate_sink(constants[1], source_shape(constants[0], rest), list(rest), inputs[0].device)


def _plan(context: ExecContext, inputs: list[Any], outputs: list[Strided], constants: StaticArgs) -> Plan:
    source, sink, axis = constants
    shape = source_shape(source, iter(inputs))
    sinks.check_invariant(sink, shape, context.settings)
    wiring = Wiring(inputs, outputs).over(shape)
    logits = flatten(wiring.source("x", source))
    if 0 in shape:  # a block that spans an empty axis still has a scale: that of zeros
        scales = wiring.map(sinks.wire_sink(wiring, sink, shape, constant(0, "f32")))
        return backends.plan(scales, context) if scales.program else NOTHING_TO_DO
    finish = wiring.map(sinks.wire_sink(wiring, sink, shape, accumulator(0)))
    both = finish._replace(tensors=tuple(wiring.accesses), program=logits + finish.program).without_unused()
    return reduction_plans.plan_softmax(Softmax(both._replace(program=logits), int(axis), finish.program), context)


def _gradients(
    inputs: list[Any], constants: StaticArgs, numbers: Numbers, gradients: list[torch.Tensor], dtypes: list[Any]
) -> list[Any]:
    """The probabilities are computed again, since the result may have been rounded."""
    axis, (gradient,) = int(constants[2]), gradients
    y = softmax(inputs[0], axis, to=torch.float32)
    terms = Fused(_PRODUCT, (y, gradient), (), y.shape, (torch.float32,), False, 0)
    return _backward([y, gradient, reduce(terms, "sum", axis, keepdim=True)], dtypes)


_PRODUCT = as_text(2, [load(0, "f32") * load(1, "f32")])  # made ahead, since a compiler would record a trace's tensors
_operation = Operation("softmax", _names, _allocate, _plan)
_backward = Backward("softmax", ("y", "the gradient", "its mean"), lambda v, *_: [v[0] * (v[1] - v[2])])
DERIVATIVES["softmax"] = Derivative(lambda constants: are_plain(constants, 1), _gradients)
explainable(softmax)
