"""The quantized embedding."""

import copyreg
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F

from fewbits._checks import FLOATS, check_device, check_tensor
from fewbits._ops.cast.dequantize import dequantize
from fewbits._qtensor import Arrangement, QTensor, pieces_of
from fewbits.nn._interop.offloading import change_class
from fewbits.nn._layer import Input, QuantizedLayer
from fewbits.nn._linear import adopt
from fewbits.nn._weight.state import whole_weight
from fewbits.nn._weight.tensor import Weight, in_place_of


class Embedding(QuantizedLayer, torch.nn.Embedding):
    """A frozen, quantized table. Only the rows that are looked up are dequantized, to the dtype of the weight.

    Args:
        weight: [num_embeddings, embedding_dim]. The layer shares its memory, and a `Linear` that is given the same
            `Weight` is tied to it.
        padding_idx: As in `torch.nn.Embedding`, which it is again after `revert`.
    """

    __module__ = "fewbits.nn"  # pickles name the public path

    weight: Weight  # type: ignore[assignment]
    _float_class: type = torch.nn.Embedding

    def __init__(self, weight: QTensor | Weight, padding_idx: int | None = None) -> None:
        QuantizedLayer.__init__(self)
        if not isinstance(weight, QTensor | Weight):
            raise TypeError(f"weight is a {type(weight).__name__}; it must be a QTensor, as fewbits.quantize gives")
        if weight.ndim != 2 or (isinstance(weight, Weight) and not _is_table(weight)):
            raise ValueError(f"weight has shape {tuple(weight.shape)}; it must be one QTensor of [rows, embedding_dim]")
        rows = weight.shape[0]
        if padding_idx is not None and (type(padding_idx) is not int or not -rows <= padding_idx < rows):
            raise ValueError(f"padding_idx is {padding_idx!r}; it must be one of the {rows} rows")
        self.weight = weight if isinstance(weight, torch.nn.Parameter) else Weight(weight)  # type: ignore[assignment]
        self.num_embeddings, self.embedding_dim = weight.shape
        self.padding_idx = None if padding_idx is None else padding_idx % rows
        self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse = None, 2.0, False, False
        self._inputs = {}

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        check_tensor("input", input)
        if input.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"input has dtype {input.dtype}; it must have torch.int64 or torch.int32")
        weight = self.weight
        if not (isinstance(weight, Weight) and _is_table(weight)):  # it is computed, as by a parametrization
            return F.embedding(input, weight, self.padding_idx)
        check_device("input", input.device, "the weight", weight.device)
        ids = input.flatten()
        rows = pieces_of(weight)[0][ids.where(ids >= 0, self.num_embeddings)]  # a negative one would wrap round
        values = dequantize(rows, weight.dtype if weight.dtype in FLOATS else torch.float32)
        return values.to(weight.dtype).view(*input.shape, self.embedding_dim)

    def _to_float(self, weights: dict[str, torch.nn.Parameter]) -> None:
        self._forget_inputs()
        self._parameters.update(weights)
        change_class(self, vars(self).pop("_float_class", torch.nn.Embedding))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """pickle cannot name a class that `_beneath` has made."""
        if type(self) is _beneath(self._float_class) is not Embedding:
            return _blank, (self._float_class,), self.__getstate__()
        return copyreg.__newobj__, (type(self),), self.__getstate__()  # type: ignore[attr-defined]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, weight={getattr(whole_weight(self.weight), 'format', 'computed')}"


def _is_table(weight: Weight) -> bool:
    return weight._is_whole and weight._count == 1 and not weight._transposed


@cache
def _beneath(kind: type) -> type:
    """A subclass, such as Gemma's, keeps its `forward`, in which `super()` then finds ours."""
    return Embedding if kind is torch.nn.Embedding else type(kind.__name__, (kind, Embedding), {})


def _blank(kind: type) -> Any:
    return object.__new__(_beneath(kind))


def adopt_matrix(module: Any, weight: QTensor | Weight, activation: Input) -> None:
    """Turns an embedding into an `Embedding`, and a linear layer into a `Linear`. It stays the same object."""
    if not isinstance(module, torch.nn.Embedding):
        adopt(module, weight, activation)
        return
    own = weight if isinstance(weight, Weight) else in_place_of(module.weight, weight, Arrangement(False))
    kind: Any = type(module)
    vars(module).update(_parameters={"weight": own}, _float_class=kind, _inputs={})
    change_class(module, _beneath(kind))
