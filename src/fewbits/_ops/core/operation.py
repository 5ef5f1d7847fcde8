"""The path that every operation takes from tensors to a kernel."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from fewbits._checks import check_device, check_shape
from fewbits._compat import count_dispatch_modes, in_forward_ad, in_functorch_transform, in_jit_trace
from fewbits._kernels.problems import Plan, Strided, strided
from fewbits._ops.core import library
from fewbits._ops.core.backends import ExecContext
from fewbits._ops.core.explain import recorder
from fewbits._ops.core.library import Inputs, Numbers, StaticArgs
from fewbits._ops.core.overlap import Overlaps
from fewbits._options import Settings, state

CALLS_KEPT = 4096  # for each operation; a forgotten one is planned again, without compiling
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class _Prepared(NamedTuple):
    plan: Plan
    device: torch.device
    outputs: list[Strided]
    overlaps: Overlaps | None


class Operation:
    """An operation on flat lists of tensors, run-time numbers, and constants: strings that hold no spaces.

    It is registered as `torch.ops.fewbits.<name>`. A Python operator with an autograd rule costs more host time
    than all the rest of a call, so a plain eager call goes round the dispatcher. It is checked and planned when
    its layouts are first seen, and afterwards only looked up.

    Args:
        name: The public function's name.
        names: Takes the constants, and returns what errors call the inputs and the outputs.
        allocate: Takes the inputs and the constants, checks them, and returns empty outputs. It must work on
            fake tensors, and look at nothing but shapes and dtypes.
        plan: Takes a `ExecContext`, the layouts of the inputs and the outputs, and the constants. Its plan runs on
            the inputs, the outputs and then the numbers.
    """

    def __init__(
        self,
        name: str,
        names: Callable[[StaticArgs], tuple[Sequence[str], Sequence[str]]],
        allocate: Callable[[Inputs, StaticArgs], list[torch.Tensor]],
        plan: Callable[[ExecContext, list[Any], list[Strided], StaticArgs], Plan],
    ) -> None:
        self._names, self._allocate, self._plan = names, allocate, plan
        self._prepared: dict[tuple[Any, ...], _Prepared] = {}
        self._operator = library.register(name, self._run, self._fake)

    def __call__(
        self, inputs: Inputs, constants: StaticArgs, numbers: Numbers, out: Sequence[torch.Tensor]
    ) -> Sequence[torch.Tensor]:
        if not torch.compiler.is_compiling() and not _needs_dispatcher((*inputs, *out)):
            return self._run(inputs, constants, numbers, state.text, out)
        results = self._operator(*library.packed(inputs, constants, len(out) > 0), list(numbers), state.text)
        if not out:
            return results
        self._check_out(constants, out, results, results[0].device)
        return [target.copy_(result) for target, result in zip(out, results, strict=True)]

    def _run(
        self, inputs: Inputs, constants: StaticArgs, numbers: Numbers, settings: str, out: Sequence[torch.Tensor] = ()
    ) -> Any:
        tensors = (*inputs, *out)
        layouts = [t if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15) for t in tensors]
        key = (constants, settings, *layouts)
        prepared = self._prepared.get(key)
        if prepared is None:
            if len(self._prepared) >= CALLS_KEPT:
                self._prepared.clear()
            prepared = self._prepared[key] = self._prepare(inputs, constants, settings, out)
        plan, device, outputs, overlaps = prepared
        if recorder.alone and overlaps is None:
            device = torch.device("meta")  # a plan is explained without the memory for its result
        if overlaps is None:
            out = [
                torch.empty_strided(shape, strides, dtype=dtype, device=device) for shape, strides, dtype, _ in outputs
            ]
        else:
            overlaps.check(tensors)
        if recorder.plans is not None:
            recorder.plans.append(plan)
            return out
        if overlaps is not None:
            torch.autograd.graph.increment_version(out)
        plan.run(*inputs, *out, *numbers)
        return out

    def _prepare(self, inputs: Inputs, constants: StaticArgs, settings: str, out: Sequence[torch.Tensor]) -> _Prepared:
        device, overlaps = self._device(inputs, constants), None
        shadows = [None if t is None else torch.empty(t.shape, dtype=t.dtype, device="meta") for t in inputs]
        results = self._allocate(shadows, constants)
        input_layouts = [None if tensor is None else strided(tensor) for tensor in inputs]
        output_layouts = [strided(tensor) for tensor in out or results]
        if out:
            self._check_out(constants, out, results, device)
            overlaps = Overlaps(*self._names(constants), input_layouts, output_layouts)
        plan = self._plan(ExecContext(device, Settings.parse(settings)), input_layouts, output_layouts, constants)
        return _Prepared(plan, device, output_layouts, overlaps)

    def _fake(self, inputs: Inputs, constants: StaticArgs, numbers: Numbers, settings: str) -> list[torch.Tensor]:
        self._device(inputs, constants)
        return self._allocate(inputs, constants)

    def _device(self, inputs: Inputs, constants: StaticArgs) -> torch.device:
        named = [(name, t.device) for name, t in zip(self._names(constants)[0], inputs, strict=True) if t is not None]
        for name, device in named:
            check_device(name, device, *named[0])
        return named[0][1]

    def _check_out(
        self, constants: StaticArgs, out: Sequence[torch.Tensor], results: Sequence[torch.Tensor], device: torch.device
    ) -> None:
        for name, given, result in zip(self._names(constants)[1], out, results, strict=True):
            check_shape(name, given.shape, result.shape)
            check_device(name, given.device, "the inputs", device)
            if given.dtype != result.dtype:
                raise TypeError(f"{name} has dtype {given.dtype}; it must have {result.dtype}")


def _needs_dispatcher(tensors: Inputs) -> bool:
    """Whether autograd, a tracer, a mode or a subclass has to see this call."""
    if in_forward_ad() and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        raise NotImplementedError("fewbits operations have no forward-mode derivative")
    if in_jit_trace():
        raise NotImplementedError("torch.jit.trace cannot record our operations; use torch.compile or torch.export")
    if count_dispatch_modes() or in_functorch_transform():
        return True
    recording = torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN or (recording and tensor.requires_grad) or tensor.is_neg() or tensor.is_meta
        ):
            return True
    return False
