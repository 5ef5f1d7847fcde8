"""Registration with `torch.library`, which takes only tensors, numbers and strings."""

import itertools
import operator
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch

from fewbits._ir import kept
from fewbits._ops.core.arguments import Arguments
from fewbits._ops.core.encoding import from_text, to_text
from fewbits._ops.core.operands import Inputs, Numbers
from fewbits._ops.core.outputs import members_of
from fewbits._options import restored
from fewbits._source import IMPORTED

_library = torch.library.Library("fewbits", "DEF")
# PyTorch's checks and compilers lack these types on some devices, so they travel as integers.
_RARE = {
    torch.float8_e4m3fn: ("float8_e4m3fn", torch.uint8),
    torch.float8_e5m2: ("float8_e5m2", torch.uint8),
    torch.float8_e8m0fnu: ("float8_e8m0fnu", torch.uint8),
    torch.uint16: ("uint16", torch.int16),
    torch.uint32: ("uint32", torch.int32),
    torch.bits16: ("bits16", torch.int16),
}

_INTO_OUT = " out"  # follows the inputs' kinds where the results are to be copied to `out`
_kept_text = kept(to_text)
KERNELS: dict[Any, Callable[..., Any]] = {}  # the function behind each operator

# The backward pass of a call whose operands and outputs are plain tensors. It takes the call, the inputs, the numbers,
# the outputs' gradients, and for each input its dtype, or None if it needs no gradient. It gives gradients by slot.
# An output of integers stands in the place of its gradient.
Derivative = Callable[[Any, Inputs, Numbers, list[torch.Tensor], list[Any]], dict[int, Any]]
Implementation = Callable[[Any, Inputs, Numbers, str], list[torch.Tensor]]  # of the call, inputs, numbers and options


def deferred(operation: str, name: str) -> Derivative:
    """One in an operation's module `gradients`, which calls that operation and so cannot be imported by it."""
    return lambda *given: getattr(import_module(f"fewbits._ops.{operation}.gradients"), name)(*given)


class Operator:
    """`torch.ops.fewbits.<name>`, whose backward pass raises unless a `derivative` serves the call.

    Nothing reads its argument `source`, the package's digest. That keeps torch.compile's cache from replaying the
    backward pass or the strides that another version gave the same call.
    """

    def __init__(
        self, name: str, run: Implementation, fake: Implementation, derivative: Derivative | None = None
    ) -> None:
        self._name, self.derivative = name, derivative
        schema = f"{name}(Tensor[] inputs, str kinds, str call, str source, float[] numbers, str options) -> Tensor[]"
        self._operator = _define(schema, kernel := _taking_text(run), _taking_text(fake))
        KERNELS[self._operator] = kernel
        torch.library.register_autograd(self._operator, self._backward, setup_context=self._remember, lib=_library)

    def __call__(self, call: Any, arguments: Arguments, options: str) -> list[torch.Tensor]:
        tensors, kinds = [], []
        for tensor in arguments.inputs:
            if tensor is None:  # autograd overlooks a list that may hold None
                kinds.append("absent")
            elif tensor.dtype in _RARE and not tensor.requires_grad:  # a view as integers would drop the gradient
                kind, carrier = _RARE[tensor.dtype]
                tensors.append(tensor.view(carrier))
                kinds.append(kind)
            else:
                tensors.append(tensor)
                kinds.append("tensor")
        text = to_text(call) if torch.compiler.is_dynamo_compiling() else _kept_text(call)
        listed = " ".join(kinds) + (_INTO_OUT if arguments.out else "")
        return self._operator(tensors, listed, text, IMPORTED, arguments.numbers, options)

    def _remember(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        tensors, kinds, text, _, numbers, options = inputs
        ctx.inputs = [(x.shape, x.dtype) if x.requires_grad else None for x in tensors]
        ctx.numbers = None if numbers else []  # autograd takes an empty list for a list of tensors
        ctx.call = None
        if self.derivative and not kinds.endswith(_INTO_OUT) and members_of(from_text(text)).are_plain:
            # Nobody knows which kernel follows one of a backward pass.
            ctx.call = text, kinds, numbers, options.replace("pdl=eager", "pdl=safe")
            ctx.save_for_backward(*tensors, *[None if each.is_floating_point() else each for each in output])

    def _backward(self, ctx: Any, gradients: list[torch.Tensor]) -> tuple[Any, ...]:
        if ctx.call is None or self.derivative is None:
            name, partly = self._name, self.derivative is not None
            results = [like and _missing_gradient(gradients, name, partly, *like) for like in ctx.inputs]
        else:
            (text, kinds, numbers, options), dtypes = ctx.call, [like and like[1] for like in ctx.inputs]
            saved = ctx.saved_tensors
            inputs, integers = _restored(saved, kinds), saved[len(dtypes) :]
            gradients = [given if own is None else own for given, own in zip(gradients, integers, strict=True)]
            with restored(options):
                found = self.derivative(from_text(text), inputs, numbers, gradients, dtypes)
            results = [dtype and found[slot] for slot, dtype in enumerate(dtypes)]
        return results, None, None, None, ctx.numbers, None


class WritingOperator:
    """`torch.ops.fewbits.<name>`, whose schema says which tensors it writes. No gradient flows into those."""

    def __init__(self, name: str, run: Implementation, fake: Implementation) -> None:
        def taking_written(function: Implementation) -> Callable[..., None]:
            def call(written: Any, read: Any, kinds: str, text: str, _: str, numbers: Numbers, options: str) -> None:
                sources = {"written": iter(written), "read": iter(read), "absent": itertools.repeat(None)}
                function(from_text(text), [next(sources[kind]) for kind in kinds.split()], numbers, options)

            return call

        def traced(written: Any, *rest: Any) -> None:
            # Inductor takes a written view's symbolic offset for 0. `index` fixes it, and the sizes that it comes from.
            for tensor in written:
                for number in (*tensor.shape, *tensor.stride(), tensor.storage_offset()):
                    operator.index(number)
            taking_written(fake)(written, *rest)

        tensors = "Tensor(a!)[] written, Tensor[] read"
        schema = f"{name}({tensors}, str kinds, str call, str source, float[] numbers, str options) -> ()"
        self._operator = _define(schema, taking_written(run), traced)

    def __call__(self, call: Any, arguments: Arguments, slots: Sequence[int], options: str) -> None:
        inputs = arguments.inputs
        kinds = ["absent" if t is None else "written" if i in slots else "read" for i, t in enumerate(inputs)]
        read = [t.detach() for t, kind in zip(inputs, kinds, strict=True) if kind == "read"]
        text = to_text(call) if torch.compiler.is_dynamo_compiling() else _kept_text(call)
        self._operator([inputs[i] for i in slots], read, " ".join(kinds), text, IMPORTED, arguments.numbers, options)


def _taking_text(function: Implementation) -> Callable[..., Any]:
    def call(tensors: list[torch.Tensor], kinds: str, text: str, _: str, numbers: Numbers, options: str) -> Any:
        return function(from_text(text), _restored(tensors, kinds), numbers, options)

    return call


def _restored(tensors: Sequence[torch.Tensor], kinds: str) -> Inputs:
    rest = iter(tensors)
    return [
        None if kind == "absent" else next(rest) if kind == "tensor" else next(rest).view(getattr(torch, kind))
        for kind in kinds.removesuffix(_INTO_OUT).split()
    ]


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fewbits::{name}", fake, lib=_library)
    return getattr(torch.ops.fewbits, name).default


def _refuse(_: list[torch.Tensor], operation: str, partly: bool, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    if operation.endswith("_backward"):
        raise NotImplementedError(f"fewbits' {operation} has no backward pass, so there are no second derivatives")
    unless = " unless its operands and its result are plain tensors, without out" if partly else ""
    raise NotImplementedError(f"fewbits.{operation} has no backward pass{unless}, so no gradient can flow through it")


# torch.compile traces the backward pass along with the forward one. Raising from an operator puts the
# error where the gradient is really asked for.
_missing_gradient = _define(
    "missing_gradient(Tensor[] gradients, str operation, bool partly, SymInt[] shape, ScalarType dtype) -> Tensor",
    _refuse,
    lambda gradients, operation, partly, shape, dtype: gradients[0].new_empty(shape, dtype=dtype),
)
