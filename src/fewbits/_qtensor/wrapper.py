"""A tensor that stands for the values of QTensors: how it holds them, and how our operations get them back.

`fewbits.nn.Weight` adds what PyTorch's operations do with it, which takes kernels.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch

from fewbits._compat import NO_TORCH_FUNCTION, make_wrapper_subclass
from fewbits._formats import ELEMENTS, SCALES, as_bits
from fewbits._qtensor.parts import from_zero_point_bits, part_names
from fewbits._qtensor.qtensor import QTensor, assemble, description, read_description


class Arrangement(NamedTuple):
    """How one QTensor [..., N, K], or the pair of a gate and up, makes the tensor."""

    transposed: bool = False  # whether the tensor is [..., K, N]
    interleaved: bool = False  # whether the rows of a pair alternate; otherwise the gate's come first

    def shape(self, pieces: Sequence[QTensor]) -> torch.Size:
        if len(pieces) == 1 and not self.transposed:
            return pieces[0].shape
        *leading, rows, columns = pieces[0].shape
        return torch.Size([*leading, *(len(pieces) * rows, columns)[:: -1 if self.transposed else 1]])

    def join(self, values: Sequence[torch.Tensor]) -> torch.Tensor:
        whole = torch.stack(list(values), -2 if self.interleaved else -3).flatten(-3, -2) if values[1:] else values[0]
        return (whole.mT if self.transposed else whole).contiguous()

    def split(self, whole: torch.Tensor, count: int) -> list[torch.Tensor]:
        """The inverse of `join`, as views."""
        whole = whole.mT if self.transposed else whole
        if count == 1:
            return [whole]
        return [whole[..., 0::2, :], whole[..., 1::2, :]] if self.interleaved else list(whole.chunk(2, -2))


class Wrapper(torch.Tensor):
    """It has no memory but that of its pieces. Its strides are those of a view of their values, once joined.

    Each part is also held as integers, in an attribute such as `_scale0`. Compilers see only those, and lack some of
    the parts' own dtypes.
    """

    __torch_function__ = NO_TORCH_FUNCTION

    _pieces: tuple[QTensor, ...]
    _data0: torch.Tensor
    _description: str
    _count: int
    _transposed: bool
    _interleaved: bool
    _is_whole: bool  # whether it is all of the values, in their own order

    @classmethod
    def _of(cls, pieces: Sequence[QTensor], arrangement: Arrangement, dtype: torch.dtype) -> Self:
        names = part_names(pieces[0].format)
        bits = {f"_{name}{i}": getattr(q, name).detach() for i, q in enumerate(pieces) for name in names}
        return cls._from_parts(bits, (description(pieces[0]), len(pieces), *arrangement), dtype)

    @classmethod
    def _from_parts(cls, parts: dict[str, torch.Tensor], *args: Any) -> Self:
        """These views may be saved and written to later, even if the parts were made under `inference_mode`."""
        with torch.inference_mode(False):
            return cls._from_bits({name: as_bits(part) for name, part in parts.items()}, *args)

    @classmethod
    def _from_bits(cls, bits: dict[str, torch.Tensor], kind: tuple[Any, ...], dtype: torch.dtype, *view: Any) -> Self:
        pieces = tuple([_assembled(bits.get, kind[0], i) for i in range(kind[1])])
        fields = dict(zip(("_description", "_count", "_transposed", "_interleaved"), kind, strict=True))
        return cls._make(bits | fields | {"_pieces": pieces}, dtype, *view)

    @classmethod
    def _make(cls, fields: dict[str, Any], dtype: torch.dtype, *view: Any) -> Self:
        """`view` is its size, strides and offset, if it has any."""
        whole = Arrangement(fields["_transposed"], fields["_interleaved"]).shape(fields["_pieces"])
        size, strides, offset = view or (whole, None, None)
        self = make_wrapper_subclass(cls, size, strides, offset, dtype=dtype, device=fields["_data0"].device)
        vars(self).update(fields, _is_whole=self.shape == whole and self.is_contiguous())
        return self

    def _alias(self, *view: Any) -> Self:
        with torch.inference_mode(self.is_inference()):  # a view is of the same kind as its base
            return self._make(self._fields(), self.dtype, *view)

    def _mapped(self, change: Callable[[torch.Tensor], torch.Tensor], dtype: torch.dtype | None = None) -> Self:
        """With a change to the integers of each part."""
        bits = {name: change(part) for name, part in self._bits().items()}
        return self._from_parts(bits, self._kind, dtype or self.dtype, *self._view)

    def _become(self, other: "Wrapper") -> None:
        """Takes the memory, the dtype and the device of another, as assigning to `data` does."""
        torch.Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        vars(self).update(other._fields())

    def _fields(self) -> dict[str, Any]:
        names = ("_pieces", "_description", "_count", "_transposed", "_interleaved")
        return self._bits() | {name: getattr(self, name) for name in names}

    def _bits(self) -> dict[str, torch.Tensor]:
        names = [f"_{name}{i}" for i in range(self._count) for name in part_names(self._pieces[0].format)]
        return {name: getattr(self, name) for name in names}

    @property
    def _kind(self) -> tuple[Any, ...]:
        return self._description, self._count, self._transposed, self._interleaved

    @property
    def _arrangement(self) -> Arrangement:
        return Arrangement(self._transposed, self._interleaved)

    @property
    def _view(self) -> tuple[Any, ...]:
        return self.shape, self.stride(), self.storage_offset()

    def _rows(self) -> slice | None:
        """Which indices of the first axis it is, if it is nothing else."""
        whole = self._arrangement.shape(self._pieces)
        if not (self.ndim and self.is_contiguous() and self.shape[1:] == whole[1:] and self.ndim == len(whole)):
            return None
        start, rest = divmod(int(self.storage_offset()), max(whole[1:].numel(), 1))
        return None if rest else slice(start, start + len(self))

    @property
    def _has_rows_of_pieces(self) -> bool:
        """Whether its first axis is theirs."""
        return self._pieces[0].ndim > 2 or (self._count == 1 and not self._transposed)

    def _own_pieces(self) -> tuple[QTensor, ...] | None:
        """Those that hold just this view, if it cuts no block."""
        if self._is_whole:
            return pieces_of(self)
        if torch.compiler.is_compiling() or not self._has_rows_of_pieces or (rows := self._rows()) is None:
            return None
        try:
            return tuple(q[rows] for q in self._pieces)
        except ValueError:
            return None

    def _stable_hash_for_caching(self) -> str:
        """For the compiler's cache on disk."""
        layouts = [(part.shape, part.stride(), part.storage_offset()) for part in self._bits().values()]
        return repr((self._kind, self.dtype, self.device, self._view, layouts))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(self._bits()), (type(self), self._kind, self.dtype, self.storage_offset())

    @staticmethod
    def __tensor_unflatten__(bits: dict[str, torch.Tensor], context: Any, size: Any, strides: Any) -> "Wrapper":
        cls, kind, dtype, offset = context
        return cls._from_bits(dict(bits), kind, dtype, size, strides, offset)


def pieces_of(wrapper: Wrapper) -> tuple[QTensor, ...]:
    """All that it is a view of."""
    if not torch.compiler.is_compiling():
        return wrapper._pieces
    return tuple(
        [_assembled(lambda name: getattr(wrapper, name), wrapper._description, i) for i in range(wrapper._count)]
    )


def unwrapped(value: Any, pair: bool = False) -> Any:
    """For a `Wrapper`, the QTensor of its shape and values, or with `pair` a gate and up; or else those values."""
    if not isinstance(value, Wrapper):
        return value
    pieces = pieces_of(value) if value._is_whole else None if torch.compiler.is_compiling() else value._own_pieces()
    if pieces is None or value._transposed or value._interleaved or len(pieces) > 1 + pair:
        return value.clone()
    return pieces if pieces[1:] else pieces[0]


def _assembled(bits: Callable[[str], Any], text: str, number: int) -> QTensor:
    format, odd = read_description(text)
    names = part_names(format)
    return assemble(
        bits(f"_data{number}").view(ELEMENTS[format.element].dtype),
        bits(f"_scale{number}").view(SCALES[format.scale]),
        format,
        from_zero_point_bits(bits(f"_zero_point{number}")) if "zero_point" in names else None,
        bits(f"_global_scale{number}").view(torch.float32) if "global_scale" in names else None,
        odd,
    )
