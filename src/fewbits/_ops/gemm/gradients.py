"""The backward pass of `gemm` and `grouped_gemm` on plain tensors.

Only the operands are saved. An epilogue whose slope depends on the accumulators is differentiated in the epilogue of
the same product, computed again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fewbits._fusion import Fused, fuse
from fewbits._fusion.autodiff import inputs_read, pulled_back
from fewbits._ops.cast.dequantize import dequantize
from fewbits._ops.core.operands import Inputs, Numbers
from fewbits._ops.core.operation import Operation
from fewbits._ops.gemm import lowering
from fewbits._ops.gemm.api import multiply
from fewbits._ops.gemm.backward import grouped_wgrad
from fewbits._ops.gemm.lowering import GemmCall
from fewbits._ops.moe.backward import route_of, sum_by_expert

F32 = torch.float32


class _Dense:
    """The sums of a backward pass, in which each row of x meets every matrix of w that broadcasts against it."""

    offs: Tensor | None = None

    def __init__(self, x: Tensor) -> None:
        self.x = x

    def kept(self, values: Tensor) -> Tensor:
        """Of the result's shape, and zero in any row that the result does not define."""
        return values

    def product(self, x: Tensor, w: Any, to: Any, bias: Any = None, epilogue: Fused | None = None) -> Any:
        return multiply(_backward, x, w, bias, epilogue, to, None, self.offs)

    def of_x(self, gradients: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
        *others, last = [(self._as_rows(gradient), w.mT) for gradient, w in zip(gradients, weights, strict=True)]
        rest = fuse(_plus, self.product(*others[0], F32)) if others else None
        is_whole = last[0].shape[:-1] == self.x.shape[:-1]
        return _summed(self.kept(self.product(*last, self.x.dtype if is_whole else F32, epilogue=rest)), self.x)

    def of_weight(self, gradient: Tensor, w: Tensor) -> Tensor:
        gradient, x = self._as_rows(gradient), self._as_rows(self.x)
        if w.ndim == 2:
            gradient, x = gradient.flatten(0, -2), x.flatten(0, -2)
        return _summed(self.product(gradient.mT, x.mT, w.dtype if gradient.shape[:-2] == w.shape[:-2] else F32), w)

    def of_bias(self, gradient: Tensor, bias: Tensor) -> Tensor:
        return _summed(self._as_rows(gradient), bias[..., None, :])[..., 0, :]

    def of_tensor(self, gradient: Tensor, tensor: Tensor) -> Tensor:
        return _summed(gradient, tensor)

    def _as_rows(self, values: Tensor) -> Tensor:
        return values[..., None, :] if self.x.ndim == 1 else values


class _Masked(_Dense):
    """With `counts`. The other rows may hold NaN."""

    def __init__(self, x: Tensor, counts: Tensor) -> None:
        self._is_kept = torch.arange(x.shape[1], device=x.device)[:, None] < counts[:, None, None]
        super().__init__(self.kept(x))

    def kept(self, values: Tensor) -> Tensor:
        return torch.where(self._is_kept, values, 0)


class _Sorted(_Dense):
    """With `offs`. A sum over a group's rows takes a copy in which the groups are padded."""

    def __init__(self, x: Tensor, offs: Tensor) -> None:
        super().__init__(x)
        self.offs, rows = offs, torch.arange(x.shape[0], dtype=offs.dtype, device=x.device)
        self._route = route_of(torch.searchsorted(offs.cummax(0).values, rows, right=True)[:, None], offs.shape[0])

    def of_weight(self, gradient: Tensor, w: Tensor) -> Tensor:
        return grouped_wgrad(self._route.gather(gradient).mT, self._route.gather(self.x).mT, self._route.offs, w.dtype)

    def of_bias(self, gradient: Tensor, bias: Tensor) -> Tensor:
        return _summed(sum_by_expert(self._route.gather(gradient), self._route.offs), bias)

    def of_tensor(self, gradient: Tensor, tensor: Tensor) -> Tensor:
        if tensor.ndim < 3:
            return _summed(gradient, tensor)
        return self.of_bias(gradient, tensor[:, 0])[:, None]


def gemm_gradients(
    call: GemmCall, inputs: Inputs, numbers: Numbers, gradients: list[Tensor], dtypes: list[Any]
) -> dict[int, Tensor]:
    x_slot, w_slots = call.x.parts[0].slot, [each.parts[0].slot for each in call.w]
    x, weights = inputs[x_slot], [inputs[slot] for slot in w_slots]
    if call.groups is None:
        sums = _Dense(x)
    else:
        sums = (_Masked if call.groups.masked else _Sorted)(x, inputs[call.groups.tensor.slot])
    found: dict[int, Tensor] = {}
    if call.epilogue:
        gradients, found = _through_epilogue(call, sums, inputs, numbers, gradients, dtypes)
    gradients = [sums.kept(each) for each in gradients]
    for bias, gradient in zip(call.bias, gradients, strict=True):
        if bias and dtypes[bias.slot]:
            found[bias.slot] = sums.of_bias(gradient, inputs[bias.slot])
    gradients = [each.to(x.dtype) for each in gradients]
    if dtypes[x_slot]:
        found[x_slot] = sums.of_x(gradients, weights)
    for slot, gradient in zip(w_slots, gradients, strict=True):
        if dtypes[slot]:
            found[slot] = sums.of_weight(gradient, inputs[slot])
    return found


def _through_epilogue(
    call: GemmCall, sums: _Dense, inputs: Inputs, numbers: Numbers, gradients: list[Tensor], dtypes: list[Any]
) -> tuple[list[Tensor], dict[int, Tensor]]:
    """The accumulators' gradients, and by slot those of the epilogue's own tensors."""
    assert call.epilogue
    count, shape, parts = len(call.w), gradients[0].shape, call.epilogue.parts
    wanted = {count + i: part.slot for i, part in enumerate(parts) if dtypes[part.slot]}
    places = (*range(count), *wanted)
    to = [sums.x.dtype] * count + [dtypes[slot] if inputs[slot].shape == shape else F32 for slot in wanted.values()]
    tensors = (*[inputs[part.slot] for part in parts], *gradients)
    text, own_numbers = call.epilogue.function, tuple([numbers[slot] for slot in call.epilogue.numbers])
    if sums.offs is None and inputs_read(pulled_back(text, places)).isdisjoint(range(count)):
        tensors = (gradients[0],) * count + tensors  # in the places of the accumulators
        functions = [Fused(pulled_back(text, (i,)), tensors, own_numbers, shape, (F32,), False, 0) for i in places]
        values = [dequantize(function, dtype) for function, dtype in zip(functions, to, strict=True)]
    else:
        weights = [inputs[each.parts[0].slot] for each in call.w]
        biases = [each and inputs[each.slot] for each in call.bias]
        w, bias = (weights, biases) if count == 2 else (weights[0], biases[0])
        epilogue = Fused(pulled_back(text, places), tensors, own_numbers, shape, (F32,) * len(places), True, count)
        values = sums.product(sums.x, w, to, bias, epilogue)
    own = zip(wanted.values(), values[count:], strict=True)
    return list(values[:count]), {slot: sums.of_tensor(sums.kept(value), inputs[slot]) for slot, value in own}


def _summed(values: Tensor, like: Tensor) -> Tensor:
    """In float32, over the axes along which `like` is broadcast."""
    added = values.ndim - like.ndim
    axes = [axis for axis, size in enumerate(values.shape) if axis < added or like.shape[axis - added] != size]
    return (values.sum(axes, dtype=F32) if axes else values).reshape(like.shape).to(like.dtype)


def _plus(accumulator: Tensor, rest: Tensor) -> Tensor:
    return accumulator + rest


_backward = Operation("gemm_backward", lowering.allocate, lowering.plan)
