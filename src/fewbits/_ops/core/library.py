"""Registration with `torch.library`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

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

Inputs = Sequence[torch.Tensor | None]
StaticArgs = tuple[str, ...]
Numbers = Sequence[float]
_INTO_OUT = " out"  # follows the inputs' words where the results are to be copied to `out`


class Derivative(NamedTuple):
    """An operator's backward pass.

    Attributes:
        covers: Takes the constants, and says whether it serves such a call.
        gradients: Takes the inputs, the constants, the numbers, the outputs' gradients, and for each input the dtype
            of its gradient, or None if it needs none. It gives the inputs' gradients.
    """

    covers: Callable[[StaticArgs], bool]
    gradients: Callable[[list[Any], StaticArgs, Numbers, list[torch.Tensor], list[Any]], Sequence[Any]]


DERIVATIVES: dict[str, Derivative] = {}  # by the operator's name


def packed(inputs: Inputs, constants: StaticArgs, into_out: bool = False) -> tuple[list[torch.Tensor], str, str, str]:
    """An operator's first arguments: the tensors, a word for each input, the constants, and the package's digest.

    Autograd overlooks a list that may hold None, so absent inputs are left out. Nothing reads the digest: it keeps
    torch.compile's cache from replaying the backward pass or the strides that another version gave the same call.
    """
    tensors, kinds = [], []
    for tensor in inputs:
        if tensor is None:
            kinds.append("absent")
        elif tensor.dtype in _RARE and not tensor.requires_grad:  # a view as integers would drop the gradient
            kind, carrier = _RARE[tensor.dtype]
            tensors.append(tensor.view(carrier))
            kinds.append(kind)
        else:
            tensors.append(tensor)
            kinds.append("tensor")
    return tensors, " ".join(kinds) + (_INTO_OUT if into_out else ""), " ".join(constants), IMPORTED


def _unpacked(tensors: Sequence[torch.Tensor], kinds: str) -> list[Any]:
    rest = iter(tensors)
    return [
        None if kind == "absent" else next(rest) if kind == "tensor" else next(rest).view(getattr(torch, kind))
        for kind in kinds.removesuffix(_INTO_OUT).split()
    ]


def _unpacking(function: Callable[[Inputs, StaticArgs, Numbers, str], Any]) -> Callable[..., Any]:
    def call(tensors: list[torch.Tensor], kinds: str, constants: str, _: str, numbers: Numbers, options: str) -> Any:
        return function(_unpacked(tensors, kinds), tuple(constants.split()), numbers, options)

    return call


def register(name: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., list[torch.Tensor]]:
    """Defines `torch.ops.fewbits.<name>`, whose backward pass raises unless one of `DERIVATIVES` covers the call."""

    def remember_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        tensors, kinds, constants, _, numbers, options = inputs
        ctx.inputs = [(x.shape, x.dtype) if x.requires_grad else None for x in tensors]
        ctx.numbers = None if numbers else []  # autograd takes an empty list for a list of tensors
        ctx.call, constants = None, tuple(constants.split())
        if name in DERIVATIVES and not kinds.endswith(_INTO_OUT) and DERIVATIVES[name].covers(constants):
            ctx.call = kinds, constants, numbers, options
            ctx.save_for_backward(*tensors)

    def backward(ctx: Any, gradients: list[torch.Tensor]) -> tuple[Any, ...]:
        if ctx.call is None:
            results = [like and _missing_gradient(gradients, name, *like) for like in ctx.inputs]
        else:
            kinds, constants, numbers, options = ctx.call
            inputs, wanted = _unpacked(ctx.saved_tensors, kinds), iter(ctx.inputs)
            dtypes = [x.dtype if x is not None and next(wanted) else None for x in inputs]
            with restored(options):
                found = DERIVATIVES[name].gradients(inputs, constants, numbers, gradients, dtypes)
            results = [each for each, x in zip(found, inputs, strict=True) if x is not None]
        return results, None, None, None, ctx.numbers, None

    schema = f"{name}(Tensor[] inputs, str kinds, str constants, str source, float[] numbers, str options) -> Tensor[]"
    operator = _define(schema, _unpacking(run), _unpacking(fake))
    torch.library.register_autograd(operator, backward, setup_context=remember_inputs, lib=_library)
    return operator


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fewbits::{name}", fake, lib=_library)
    return getattr(torch.ops.fewbits, name).default


def _refuse(gradients: list[torch.Tensor], operation: str, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    if operation.endswith("_backward"):
        raise NotImplementedError(f"fewbits' {operation} has no backward pass, so there are no second derivatives")
    unless = " unless its operands and its result are plain tensors, without out" if operation in DERIVATIVES else ""
    raise NotImplementedError(f"fewbits.{operation} has no backward pass{unless}, so no gradient can flow through it")


# torch.compile traces the backward pass along with the forward one. Raising from an operator puts the
# error where the gradient is really asked for.
_missing_gradient = _define(
    "missing_gradient(Tensor[] gradients, str operation, SymInt[] shape, ScalarType dtype) -> Tensor",
    _refuse,
    lambda gradients, operation, shape, dtype: gradients[0].new_empty(shape, dtype=dtype),
)
