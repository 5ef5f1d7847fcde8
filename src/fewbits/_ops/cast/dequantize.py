"""`dequantize`."""

from typing import NamedTuple

import torch

from fewbits._checks import output_dtype
from fewbits._fusion import Fused, fuse
from fewbits._ops.core.arguments import Arguments
from fewbits._ops.core.encoding import static
from fewbits._ops.core.explain import explainable
from fewbits._ops.core.operands import OperandSpec
from fewbits._ops.core.operation import ElementwiseOp, Results, Values
from fewbits._ops.core.outputs import Output, check_qtensor
from fewbits._qtensor import QTensor, Wrapper, unwrapped


@static
class CastCall(NamedTuple):
    x: OperandSpec
    result: Output


def cast_formula(call: CastCall, value: Values) -> Results:
    return {call.result: value(call.x)}


def itself(x: torch.Tensor) -> torch.Tensor:
    return x


def dequantize(
    q: QTensor | Wrapper | Fused, dtype: torch.dtype | None = None, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """The values of `q`, computed in float32 and rounded to `dtype`.

    Args:
        q: A `QTensor`, a layer's `Weight`, or a `fuse` to evaluate.
        dtype: float32 (the default), float16 or bfloat16. `out` implies it.
        out: Where to write the result. It keeps its strides.
    """
    if isinstance(q, Wrapper):
        q = held if isinstance(held := unwrapped(q), QTensor) else fuse(itself, held)
    if not isinstance(q, Fused):
        check_qtensor("q", q)
    dtype, arguments = output_dtype("dtype", dtype, out, torch.float32), Arguments()
    call = CastCall(arguments.operand("q", q), arguments.plain_output("out", dtype, out))
    outputs = _operation(call, arguments)
    return outputs[call.result.slot] if out is None else out


_operation = ElementwiseOp("dequantize", cast_formula)
explainable(dequantize)
