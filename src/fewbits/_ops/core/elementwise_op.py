"""An operation that computes one value for each element of its operands and writes it to any sink."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fewbits._checks import FLOATS
from fewbits._ir import Node, constant
from fewbits._kernels.problems import NOTHING_TO_DO, Map, Plan, Strided
from fewbits._ops.core import backends
from fewbits._ops.core import outputs as sinks
from fewbits._ops.core.backends import ExecContext
from fewbits._ops.core.binding import Wiring
from fewbits._ops.core.library import StaticArgs
from fewbits._ops.core.operands import ABSENT, flatten_source, natural_dtype, source_shape, tensor_names
from fewbits._ops.core.operation import Operation
from fewbits._options import Settings

# Takes the operands' values, a supply of the run-time numbers, the length of a row and the variant. It returns
# the result and then any side results.
Formula = Callable[[list[Any], Callable[[], Node], int, str], list[Node]]


class Producer:
    """A public function's way into a `Map`.

    Its constants are a word for each operand, the sink's word, the variant and the dtypes of the side results.

    Args:
        name: The public function's name.
        operands: The names of its elementwise operands. The first gives the result its shape.
        formula: What it computes.
        check: Takes the operands' shapes, None for an absent one, and raises if they do not fit.
    """

    def __init__(
        self, name: str, operands: Sequence[str], formula: Formula, check: Callable[..., None] = lambda shape: None
    ) -> None:
        self._operands, self._formula, self._check = operands, formula, check
        self._operation = Operation(name, self._names, self._allocate, self._plan)

    def __call__(
        self,
        operands: Sequence[Any],
        to: Any,
        out: Any,
        *,
        to_name: str = "to",
        variant: str = ABSENT,
        numbers: Sequence[float] = (),
        side_dtype: torch.dtype | None = None,
        side_out: torch.Tensor | None = None,
        stochastic: bool = False,
        generator: torch.Generator | None = None,
    ) -> tuple[Any, torch.Tensor]:
        """The result, and the side result if there is a `side_dtype`."""
        tensors: list[Any] = []
        scalars: list[float] = []
        words = [flatten_source(self._operands[0], operands[0], tensors, scalars)]
        for name, operand in zip(self._operands[1:], operands[1:], strict=True):
            words.append(ABSENT if operand is None else flatten_source(name, operand, tensors, scalars))
        scalars.extend(numbers)
        shape = operands[0].shape
        to = sinks.resolve(to_name, to, out, natural_dtype(operands[0]))
        if stochastic:
            tensors += sinks.draw_noise(shape, tensors[0].device, generator)
        words += [sinks.flatten_sink(to, shape, out, tensors, scalars) + (sinks.RANDOM if stochastic else ""), variant]
        targets = sinks.written(out, shape)
        if side_dtype is not None:
            words.append(FLOATS[side_dtype])
            if side_out is not None:
                targets.append(side_out)
        results = self._operation(tensors, tuple(words), scalars, targets)
        return sinks.result(to, shape, results) if out is None else out, results[-1]

    def _parse(self, constants: StaticArgs) -> tuple[list[tuple[str, str]], str, str, Sequence[str]]:
        count = len(self._operands)
        operands = list(zip(self._operands, constants[:count], strict=True))
        return operands, constants[count], constants[count + 1], constants[count + 2 :]

    def _names(self, constants: StaticArgs) -> tuple[list[str], list[str]]:
        operands, sink, _, sides = self._parse(constants)
        given, outputs = sinks.sink_names(sink)
        inputs = [each for name, word in operands for each in tensor_names(name, word)]
        return inputs + given, outputs + ["out[1]"] * len(sides)

    def _allocate(self, inputs: Sequence[Any], constants: StaticArgs) -> list[torch.Tensor]:
        operands, sink, _, sides = self._parse(constants)
        rest, device = iter(inputs), inputs[0].device
        shapes: list[Any] = [None if word == ABSENT else source_shape(word, rest) for _, word in operands]
        self._check(*shapes)
        outputs = sinks.allocate_sink(sink, shapes[0], list(rest), device)
        return outputs + [torch.empty(shapes[0], dtype=getattr(torch, dtype), device=device) for dtype in sides]

    def _plan(self, context: ExecContext, inputs: list[Any], outputs: list[Strided], constants: StaticArgs) -> Plan:
        problem = self._problem(inputs, outputs, constants, context.settings)
        return backends.plan(problem, context) if problem.program else NOTHING_TO_DO

    def _problem(self, inputs: list[Any], outputs: list[Strided], constants: StaticArgs, settings: Settings) -> Map:
        operands, sink, variant, _ = self._parse(constants)
        shape = source_shape(operands[0][1], iter(inputs))
        sinks.check_invariant(sink, shape, settings)
        wiring = Wiring(inputs, outputs).over(shape)
        values = [None if word == ABSENT else wiring.source(name, word)[0] for name, word in operands]
        value, *sides = self._formula(values, wiring.number, wiring.shape[-1], variant)
        if 0 in shape:  # a block that spans an empty axis still has a scale: that of zeros
            value = constant(0, "f32")
        return wiring.map(sinks.wire_sink(wiring, sink, shape, value) + [wiring.store(side) for side in sides])
