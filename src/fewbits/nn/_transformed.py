"""A linear layer whose codes are for an input with its columns in another order, or divided by factors of their own.

GPTQ's scattered groups are neighbours once the columns are sorted. AutoAWQ divides the result of some activations.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch

from fewbits._checks import check_floats, check_shape
from fewbits._compat import NO_TORCH_FUNCTION, make_wrapper_subclass, pytree, return_and_correct_aliasing
from fewbits._formats import Format
from fewbits._ops.gather import gather_columns
from fewbits._qtensor import Arrangement, QTensor, pieces_of
from fewbits.nn._layer import Input, check_local, result_dtype
from fewbits.nn._linear import Linear, adopt, frozen_product
from fewbits.nn._weight.ops import written
from fewbits.nn._weight.state import whole_weight
from fewbits.nn._weight.tensor import Weight, as_float, in_place_of


class Transform(NamedTuple):
    """The codes multiply `(x / divisors)[..., order]`."""

    order: torch.Tensor | None = None
    divisors: torch.Tensor | None = None


class TransformedLinear(Linear):
    """Its parameter is `stored_weight`. `weight` reads as the matrix that the layer multiplies its own input by."""

    stored_weight: Weight
    order: torch.Tensor | None
    divisors: torch.Tensor | None  # the bits of float32, which no cast of the model rounds

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        stored = self.stored_weight
        like = torch.empty(stored.shape[:: -1 if self._transposed else 1], dtype=stored.dtype, device="meta")
        return _ReadOnly.of(lambda: self._in_place(stored.clone()), like, stored)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        check_floats("input", input)
        check_shape("input", input.shape, (*input.shape[:-1], self.in_features))
        check_local(input, self.bias)
        dtype = result_dtype(input)
        if self.divisors is not None:
            input = (input / self.divisors.view(torch.float32)).to(dtype)
        if self.order is not None:
            input = gather_columns(input, self.order)
        return frozen_product(input, pieces_of(self.stored_weight)[0], self.bias, self.activation, dtype, dtype)

    def extra_repr(self) -> str:
        return super().extra_repr().replace("weight=computed", f"weight={whole_weight(self.stored_weight).format}")

    def _in_place(self, values: torch.Tensor) -> torch.Tensor:
        """The float layer's weight, from the values of the codes."""
        if self.order is not None:
            values = values.index_select(1, self.order.argsort())
        if self.divisors is not None:
            values = (values / self.divisors.view(torch.float32)).to(values.dtype)
        return values.mT.contiguous() if self._transposed else values

    def _decoded(self, dtype: torch.dtype | None = None) -> dict[str, torch.nn.Parameter]:
        weight = as_float(self.stored_weight, dtype)
        weight.data = self._in_place(weight.data)
        return {"weight": weight}

    def _to_float(self, weights: dict[str, torch.nn.Parameter]) -> None:
        del self.stored_weight, self.order, self.divisors
        self._parameters = {"weight": None} | self._parameters  # which comes before the bias
        super()._to_float(weights)


def adopt_transformed(module: Any, weight: QTensor, activation: Input, transform: Transform) -> None:
    """As `adopt`."""
    own = in_place_of(module.weight, weight, Arrangement())
    adopt(module, own, activation)
    del module._parameters["weight"]
    module._parameters["stored_weight"], module.__class__ = own, TransformedLinear
    order, divisors = transform
    module.register_buffer("order", None if order is None else order.to(own.device, torch.int32))
    bits = None if divisors is None else divisors.to(own.device, torch.float32).view(torch.int32)
    module.register_buffer("divisors", bits)


class _ReadOnly(torch.Tensor):
    """Values that are computed for each read, so that a write to them, or to a view of them, would be lost."""

    __torch_function__ = NO_TORCH_FUNCTION

    _read: Callable[[], torch.Tensor]
    _stored: Any

    @classmethod
    def of(cls, read: Callable[[], torch.Tensor], like: torch.Tensor, stored: Any) -> "_ReadOnly":
        layout = like.shape, like.stride(), like.storage_offset()
        self = make_wrapper_subclass(cls, *layout, dtype=like.dtype, device=stored.device)
        self._read, self._stored = read, stored
        return self

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if operator.namespace == "aten" and (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if written(operator, args, kwargs, cls):
            _refuse()

        def read(each: _ReadOnly) -> torch.Tensor:
            return each._read().as_strided(each.shape, each.stride(), each.storage_offset())

        if operator.is_view and isinstance(base := args[0], cls):
            shadow = torch.empty(base._stored.numel(), dtype=base.dtype, device="meta")
            views = operator(shadow.as_strided(base.shape, base.stride(), base.storage_offset()), *args[1:], **kwargs)
            views = pytree.tree_map(lambda view: cls.of(base._read, view, base._stored), views)
            return return_and_correct_aliasing(operator, tuple(args), kwargs, views)
        args, kwargs = pytree.tree_map_only(cls, read, (args, kwargs))
        return operator(*args, **kwargs)

    @property
    def data(self) -> torch.Tensor:
        return self

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        _refuse()

    @property
    def format(self) -> Format:
        return whole_weight(self._stored).format

    @property
    def qtensor(self) -> NoReturn:
        raise ValueError("the layer's codes are for a reordered or scaled input, so no QTensor is its weight")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(shape={tuple(self.shape)}, format={self.format}, dtype={self.dtype}, device={self.device})"


def _refuse() -> NoReturn:
    raise NotImplementedError(
        "the layer's codes are for a reordered or scaled input, so its weight is read-only; use fewbits.revert first"
    )
