"""The path that every operation takes from a call to a kernel."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import empty_strided, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from fewbits._checks import check_device, check_shape
from fewbits._compat import count_dispatch_modes, in_forward_ad, in_functorch_transform, in_jit_trace
from fewbits._ir import Node, kept, number
from fewbits._kernels.problems import Plan, Strided, strided
from fewbits._ops.core.arguments import Arguments
from fewbits._ops.core.backends import ExecContext
from fewbits._ops.core.binding import Binding
from fewbits._ops.core.explain import recorder
from fewbits._ops.core.library import Derivative, Operator, WritingOperator
from fewbits._ops.core.operands import Dtypes, Inputs, Numbers, OperandSpec, values_of
from fewbits._ops.core.outputs import Output, members_of, outputs_in
from fewbits._options import Settings, state
from fewbits._qtensor import check_parts

Allocated = dict[Output, list[torch.Tensor]]
Results = dict[Output | None, Node]  # that of None is not wanted
_check_shadows = kept(check_parts)  # so that a weight is checked once, and not for every row count
_PLAIN = frozenset([torch.Tensor, torch.nn.Parameter])
CALLS_KEPT = 4096  # for each operation; a forgotten one is planned again, without compiling


class Overlaps:
    """Refuses an `out` that shares memory with itself, an input or another output. A call checks only addresses."""

    def __init__(self, names: Sequence[str], inputs: Sequence[Strided | None], outputs: Sequence[Strided]) -> None:
        for name, layout in zip(names[len(inputs) :], outputs, strict=True):
            check_distinct_elements(name, layout)
        self._names = names
        extents = [(i, t.span * t.dtype.itemsize) for i, t in enumerate([*inputs, *outputs]) if t and t.span]
        self._outputs = [(*extents[n], extents[:n]) for n in range(len(extents)) if extents[n][0] >= len(inputs)]

    def check(self, tensors: Sequence[Any]) -> None:
        for i, size, earlier in self._outputs:
            start = tensors[i].data_ptr()
            for j, other_size in earlier:
                if -size < start - tensors[j].data_ptr() < other_size:
                    name, other = self._names[i], self._names[j]
                    raise ValueError(f"{name} overlaps {other}; it must lie outside the memory that {other} spans")


def check_distinct_elements(name: str, layout: Strided) -> None:
    reach = 1
    for stride, size in sorted(zip(layout.strides, layout.shape, strict=True)):
        if size > 1 and stride < reach and layout.span:
            raise ValueError(
                f"{name} has strides {layout.strides}, so it overlaps itself; each element needs its own memory"
            )
        reach += (size - 1) * stride


@dataclass(slots=True)
class Prepared:
    plan: Plan
    device: torch.device
    outputs: list[Strided]
    overlaps: Overlaps | None  # if the caller gives the outputs
    is_used: bool = False  # whether it was found since it was last passed over for eviction


class PlanCache:
    """Evicts one plan at a time, by the clock algorithm. So a hit is `find` and setting `is_used`, with no lock."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, Prepared] = {}
        self._clock: deque[Hashable] = deque()
        self._lock = threading.Lock()
        self.find = self._entries.get

    def add(self, key: Hashable, prepared: Prepared) -> None:
        with self._lock:
            if key in self._entries:  # another thread was quicker
                return
            spared = 0  # at most once round, since other threads go on setting `is_used`
            while len(self._clock) >= CALLS_KEPT:
                entry = self._entries[self._clock[0]]
                if entry.is_used and spared < len(self._clock):
                    entry.is_used, spared = False, spared + 1
                    self._clock.rotate(-1)
                else:
                    del self._entries[self._clock.popleft()]
            self._entries[key] = prepared
            self._clock.append(key)


class DirectOperation:
    """Runs a *call*, a NamedTuple that holds all but tensors and run-time numbers, on its `Arguments`.

    A call is checked and planned when its layouts are first seen, and afterwards only looked up. PyTorch's dispatcher
    knows nothing of it, so it is for plain tensors in a graph that has been traced already, and it may write an input.

    Args:
        allocate: Takes the call and the inputs, checks them, and returns empty tensors for each output. It must work
            on fake tensors, and look at nothing but shapes and dtypes.
        plan: Takes the call and its `Binding`.
        fixed_inputs: What errors call the first inputs, where those have the same slots in every call.
    """

    def __init__(
        self,
        allocate: Callable[[Any, Inputs], Allocated],
        plan: Callable[[Any, Binding], Plan],
        fixed_inputs: Sequence[str] = (),
    ) -> None:
        self._allocate, self._plan, self._fixed_names = allocate, plan, dict(enumerate(fixed_inputs))
        self._cache = PlanCache()

    def __call__(self, call: Any, arguments: Arguments) -> Sequence[torch.Tensor]:
        """The outputs, by slot."""
        return self._run(call, arguments.inputs, arguments.numbers, state.text, arguments.out)

    def _run(self, call: Any, inputs: Inputs, numbers: Numbers, options: str, out: Sequence[torch.Tensor] = ()) -> Any:
        """The outputs, or None for meta tensors, which the dispatcher serves."""
        tensors, parts = [*inputs, *out], [call, options]
        for t in tensors:
            parts.append(t if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15))
        if (prepared := self._cache.find(key := tuple(parts))) is None:
            if any(t is not None and t.is_meta for t in tensors):  # asked here, so that a cached call need not
                return None
            prepared = self._prepare(call, inputs, len(numbers), options, out)
            self._cache.add(key, prepared)
        else:
            prepared.is_used = True
        explained = recorder.plans
        if prepared.overlaps is None:
            # A plan is explained without the memory for its result.
            device, out = torch.device("meta") if explained is not None and recorder.alone else prepared.device, []
            for shape, strides, dtype, _ in prepared.outputs:
                out.append(empty_strided(shape, strides, dtype=dtype, device=device))
        else:
            prepared.overlaps.check(tensors)
            if explained is None:
                torch.autograd.graph.increment_version(out)
        if explained is None:
            prepared.plan.run(*inputs, *out, *numbers)
        else:
            explained.append(prepared.plan)
        return out

    def _prepare(self, call: Any, inputs: Inputs, numbers: int, options: str, out: Sequence[torch.Tensor]) -> Prepared:
        device, overlaps = self._device(call, inputs), None
        shadows = [None if t is None else _shadow(t.shape, t.dtype) for t in inputs]
        results = self._checked_outputs(call, shadows, _check_shadows)
        input_layouts = [None if tensor is None else strided(tensor) for tensor in inputs]
        output_layouts = [strided(tensor) for tensor in out or results]
        if out:
            _check_out(call, out, results, device)
            overlaps = Overlaps(self._input_names(call) + _output_names(call), input_layouts, output_layouts)
        binding = Binding(ExecContext(device, Settings.parse(options)), input_layouts, output_layouts, numbers)
        return Prepared(self._plan(call, binding), device, output_layouts, overlaps)

    def _fake(self, call: Any, inputs: Inputs, numbers: Numbers, options: str) -> list[torch.Tensor]:
        self._device(call, inputs)
        return self._checked_outputs(call, inputs, check_parts)

    def _checked_outputs(self, call: Any, inputs: Inputs, check: Callable[..., None]) -> list[torch.Tensor]:
        members = members_of(call)
        for part in (part for operand in members.operands for part in operand.parts):
            if part.format:
                check(part.format, part.shape(inputs), *[inputs[slot] for slot in part.slots])
        allocated = self._allocate(call, inputs)
        return [tensor for output in members.outputs for tensor in allocated[output]]

    def _input_names(self, call: Any) -> list[str]:
        names = self._fixed_names | members_of(call).input_names
        return [names[slot] for slot in range(len(names))]

    def _device(self, call: Any, inputs: Inputs) -> torch.device:
        named = [(name, t.device) for name, t in zip(self._input_names(call), inputs, strict=True) if t is not None]
        for name, device in named:
            check_device(name, device, *named[0])
        return named[0][1]


class Operation(DirectOperation):
    """A public one, whose call is `static`. It is registered as `torch.ops.fewbits.<name>`, with its `derivative`.

    A Python operator with an autograd rule costs more host time than all the rest of a call, so a plain eager call goes
    round the dispatcher.
    """

    def __init__(
        self,
        name: str,
        allocate: Callable[[Any, Inputs], Allocated],
        plan: Callable[[Any, Binding], Plan],
        derivative: Derivative | None = None,
        fixed_inputs: Sequence[str] = (),
    ) -> None:
        super().__init__(allocate, plan, fixed_inputs)
        self.operator = Operator(name, self._run, self._fake, derivative)

    def __call__(self, call: Any, arguments: Arguments) -> Sequence[torch.Tensor]:
        inputs, out = arguments.inputs, arguments.out
        is_direct = not is_compiling() and not needs_dispatcher(inputs + out if out else inputs)
        if is_direct and (results := self._run(call, inputs, arguments.numbers, state.text, out)):
            return results
        results = self.operator(call, arguments, state.text)
        if not out:
            return results
        _check_out(call, out, results, results[0].device)
        return [target.copy_(result) for target, result in zip(out, results, strict=True)]


class WritingOperation(DirectOperation):
    """A public one that has no result, and writes some of its inputs. It is registered as an `Operation` is."""

    def __init__(
        self, name: str, check: Callable[[Any, Inputs], Allocated], plan: Callable[[Any, Binding], Plan]
    ) -> None:
        super().__init__(check, plan)
        self.operator = WritingOperator(name, self._run, self._fake)

    def write(self, call: Any, arguments: Arguments, slots: Sequence[int]) -> None:
        """`slots` are those of the inputs that it writes."""
        inputs = arguments.inputs
        is_direct = not is_compiling() and not needs_dispatcher(inputs)
        if not is_direct or self._run(call, inputs, arguments.numbers, state.text) is None:
            self.operator(call, arguments, slots, state.text)


@kept
def _shadow(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _output_names(call: Any) -> list[str]:
    return [name for output in outputs_in(call) for name in output.output_names()]


def _check_out(call: Any, out: Sequence[torch.Tensor], results: Sequence[torch.Tensor], device: torch.device) -> None:
    for name, given, result in zip(_output_names(call), out, results, strict=True):
        check_shape(name, given.shape, result.shape)
        check_device(name, given.device, "the inputs", device)
        if given.dtype != result.dtype:
            raise TypeError(f"{name} has dtype {given.dtype}; it must have {result.dtype}")


def needs_dispatcher(tensors: Inputs) -> bool:
    """Whether autograd, a tracer, a mode or a subclass has to see this call."""
    if in_forward_ad() and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        raise NotImplementedError("fewbits operations have no forward-mode derivative")
    if in_jit_trace():
        raise NotImplementedError("torch.jit.trace cannot record our operations; use torch.compile or torch.export")
    if ((modes := count_dispatch_modes()) and modes > recorder.modes) or in_functorch_transform():
        return True
    recording = is_grad_enabled()
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN or (recording and tensor.requires_grad) or tensor.is_neg()
        ):
            return True
    return False


class Values:
    """What a formula may read."""

    def __init__(self, dtypes: Dtypes, numbers: int) -> None:
        self._dtypes = dtypes
        self.row_length = number(numbers).to("f32")  # a run-time number, so that one kernel serves many widths

    def __call__(self, operand: OperandSpec | None) -> Any:
        return operand and values_of(operand, self._dtypes)[0]


class ElementwiseOp(Operation):
    """An operation that computes values at each element of its operands, in one `Map`.

    The first operand among the call's fields gives every output its shape, and the others broadcast against it.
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
