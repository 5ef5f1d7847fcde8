"""An operation that computes several gradients for each element, in one `Map`."""

from collections.abc import Sequence
from typing import Any

import torch

from fewbits._checks import FLOATS
from fewbits._kernels.problems import NOTHING_TO_DO, Plan, Strided
from fewbits._ops.core import backends
from fewbits._ops.core.backends import ExecContext
from fewbits._ops.core.binding import Wiring
from fewbits._ops.core.elementwise_op import Formula
from fewbits._ops.core.library import Inputs, Numbers, StaticArgs
from fewbits._ops.core.operands import ABSENT, TENSOR_WORD
from fewbits._ops.core.operation import Operation


class Backward:
    """Its constants are the variant, and a dtype for each result that is wanted.

    Args:
        name: That of the operation whose backward pass it serves.
        operands: The names of its tensors, which broadcast against the first and may be absent.
        formula: What it computes.
    """

    def __init__(self, name: str, operands: Sequence[str], formula: Formula) -> None:
        self._formula = formula
        self._operation = Operation(f"{name}_backward", lambda _: (operands, ()), _allocate, self._plan)

    def __call__(
        self, tensors: Inputs, dtypes: Sequence[torch.dtype | None], variant: str = ABSENT, numbers: Numbers = ()
    ) -> list[Any]:
        """Each of the formula's results in its dtype, or None for one that has none."""
        words = [ABSENT if dtype is None else FLOATS[dtype] for dtype in dtypes]
        results = iter(self._operation(tensors, (variant, *words), numbers, ()) if any(dtypes) else ())
        return [None if dtype is None else next(results) for dtype in dtypes]

    def _plan(self, context: ExecContext, inputs: list[Any], outputs: list[Strided], constants: StaticArgs) -> Plan:
        variant, *words = constants
        wiring = Wiring(inputs, outputs).over(inputs[0].shape)
        results = self._formula([wiring.tensor() for _ in inputs], wiring.number, wiring.shape[-1], variant)
        problem = wiring.map([wiring.store(each) for each, word in zip(results, words, strict=True) if word != ABSENT])
        return backends.plan(problem, context) if problem.program else NOTHING_TO_DO


def are_plain(constants: StaticArgs, count: int) -> bool:
    """Whether the words of `count` operands and then that of the sink, with which these start, are plain tensors'."""
    return set(constants[:count]) <= {TENSOR_WORD, ABSENT} and constants[count] in FLOATS.values()


def _allocate(inputs: Sequence[Any], constants: StaticArgs) -> list[torch.Tensor]:
    first = inputs[0]
    return [first.new_empty(first.shape, dtype=getattr(torch, word)) for word in constants[1:] if word != ABSENT]
