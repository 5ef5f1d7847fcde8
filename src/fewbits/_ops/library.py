"""Registration with `torch.library`, and the rule for when a call may go round the dispatcher."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

_library = torch.library.Library("fewbits", "DEF")
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def needs_dispatcher(*tensors: torch.Tensor | None) -> bool:
    """Whether a compiler, autograd, a mode or a subclass has to see this call.

    A Python operator with an autograd rule costs more host time than the rest of a call together, so
    plain eager calls do without it.
    """
    if torch.compiler.is_compiling():
        return True
    if forward_ad._current_level >= 0 and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        raise NotImplementedError("fewbits operations have no forward-mode derivative")
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active() or torch._C._is_tracing():
        return True
    recording = torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN or (recording and tensor.requires_grad) or tensor.is_meta or tensor.is_neg()
        ):
            return True
    return False


def register(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Defines `torch.ops.fewbits.<name>`, with a backward pass that raises."""
    name = _define(schema, run, fake)

    def remember_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.inputs = [(x.shape, x.dtype) if isinstance(x, torch.Tensor) else None for x in inputs]

    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return tuple(
            torch.ops.fewbits.missing_gradient(list(gradients), name, *like) if needed else None
            for like, needed in zip(ctx.inputs, ctx.needs_input_grad, strict=True)
        )

    torch.library.register_autograd(f"fewbits::{name}", backward, setup_context=remember_inputs, lib=_library)


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> str:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fewbits::{name}", fake, lib=_library)
    return name


def _refuse(gradients: list[torch.Tensor], operation: str, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    raise NotImplementedError(f"fewbits.{operation} has no backward pass, so no gradient can flow through it")


# torch.compile traces the backward pass along with the forward one. Raising from an operator puts the
# error where the gradient is really asked for.
_define(
    "missing_gradient(Tensor[] gradients, str operation, SymInt[] shape, ScalarType dtype) -> Tensor",
    _refuse,
    lambda gradients, operation, shape, dtype: gradients[0].new_empty(shape, dtype=dtype),
)
