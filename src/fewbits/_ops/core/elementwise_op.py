"""An operation that computes values at each element of its operands, in one `Map`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fewbits._ir import Node, kept, number
from fewbits._kernels.problems import Plan
from fewbits._ops.core.binding import Binding
from fewbits._ops.core.library import Derivative
from fewbits._ops.core.operands import Dtypes, Inputs, OperandSpec, values_of
from fewbits._ops.core.operation import Allocated, Operation
from fewbits._ops.core.outputs import Output, members_of

Results = dict[Output | None, Node]  # that of None is not wanted


class Values:
    """What a formula may read."""

    def __init__(self, dtypes: Dtypes, numbers: int) -> None:
        self._dtypes = dtypes
        self.row_length = number(numbers).to("f32")  # a run-time number, so that one kernel serves many widths

    def __call__(self, operand: OperandSpec | None) -> Any:
        return operand and values_of(operand, self._dtypes)[0]


class ElementwiseOp(Operation):
    """The first operand among the call's fields gives every output its shape, and the others broadcast against it.

    `formula` gives the value of each output. `check` takes the call and the inputs, and raises if they do not fit.
    """

    def __init__(
        self,
        name: str,
        formula: Callable[[Any, Values], Results],
        check: Callable[[Any, Inputs], None] = lambda call, inputs: None,
        derivative: Derivative | None = None,
    ) -> None:
        super().__init__(name, self._empty_outputs, self._plan_map, derivative)
        self._results = kept(lambda call, dtypes, numbers: formula(call, Values(dtypes, numbers)))
        self._check = check

    def _empty_outputs(self, call: Any, inputs: Inputs) -> Allocated:
        operands, outputs, _ = members_of(call)
        shape, *_others = [each.shape(inputs) for each in operands]
        self._check(call, inputs)
        return {output: output.allocate(shape, inputs) for output in outputs}

    def _plan_map(self, call: Any, binding: Binding) -> Plan:
        (operands, outputs, _), length_slot = members_of(call), binding.numbers
        binding.over(operands[0].shape(binding.layouts))
        for operand in operands:
            binding.read(operand)
        results = self._results(call, binding.dtypes, length_slot)
        problem = binding.map([each for output in outputs for each in binding.write(output, results[output])])
        if not any(step.op == "number" and step.constant == length_slot for step in problem.program):
            return binding.plan(problem)
        # The plan supplies it, since as an argument it would make torch.compile specialise on it.
        plan, length = binding.plan(problem._replace(numbers=length_slot + 1)), float(binding.shape[-1])
        run = plan.run
        return replace(plan, run=lambda *arguments: run(*arguments, length))
