"""`Weight`."""

import copy
import sys
from functools import cache
from typing import Any, NoReturn

import torch

from fewbits._checks import check_device, check_shape, check_tensor
from fewbits._compat import is_traced_tensor
from fewbits._formats import Format
from fewbits._qtensor import Arrangement, QTensor, Wrapper, pieces_of
from fewbits.nn._interop.callers import called_from
from fewbits.nn._weight.fsdp import Shard
from fewbits.nn._weight.ops import DTYPES, are_alike, dispatch

_UNMAPPED = 1 << 62  # no processor has an address with this bit


@cache
def _untraced() -> Any:
    """After a graph break Dynamo would follow an operator in here. Asking it not to imports it, which is slow."""
    return torch.compiler.disable(dispatch)


class Weight(Wrapper):
    """A frozen parameter that stands for the values of a `QTensor`, and takes no more memory than that does.

    PyTorch's operations read it as those values. A write, also through a view, quantizes it again.

    Args:
        qtensor: It shares this one's memory. For experts it may be a pair, the gate and up, whose rows are joined.
        requires_grad: It must be False.
        dtype: In which it is read. By default it is PyTorch's default, or that of a `Weight` that is given.
        transposed: Whether its last two axes are those of `qtensor` swapped.
        interleaved: Whether the rows of a pair alternate.
    """

    __module__ = "fewbits.nn"  # pickles name the public path

    _stays_frozen = False  # whether it was frozen before it was quantized, or has been since

    def __new__(
        cls,
        qtensor: "QTensor | tuple[QTensor, QTensor] | Weight",
        requires_grad: bool = False,
        dtype: torch.dtype | None = None,
        transposed: bool = False,
        interleaved: bool = False,
    ) -> "Weight":
        arrangement = Arrangement(transposed, interleaved)
        if isinstance(qtensor, Weight):
            qtensor, dtype, arrangement = qtensor.qtensor, dtype or qtensor.dtype, qtensor._arrangement
        pieces = tuple(qtensor) if isinstance(qtensor, tuple | list) and len(qtensor) == 2 else (qtensor,)
        for q in pieces:
            if not isinstance(q, QTensor):
                raise TypeError(
                    f"qtensor is a {type(q).__name__}; it must be a QTensor, such as fewbits.quantize gives"
                )
        first, last = pieces[0], pieces[-1]
        check_shape("qtensor[1]", last.shape, first.shape)
        check_device("qtensor[1]", last.device, "qtensor[0]", first.device)
        if last.format != first.format:
            raise ValueError(f"qtensor[1] is {last.format}; it must be {first.format}, like qtensor[0]")
        if first.ndim < 2 and (pieces[1:] or transposed):
            raise ValueError(f"qtensor has shape {tuple(first.shape)}; to be joined or transposed it must have rows")
        if dtype is not None and dtype not in DTYPES:
            raise TypeError(f"dtype is {dtype!r}; it must be torch.float32, float16, bfloat16 or float64")
        self = cls._of(pieces, arrangement, dtype or torch.get_default_dtype())
        self._is_param = True  # type: ignore[attr-defined]
        return self.requires_grad_() if requires_grad else self

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if not all(issubclass(cls, each) or is_traced_tensor(each) for each in types):
            return NotImplemented  # such as a DTensor, which takes its own apart first
        return (_untraced() if "torch._dynamo" in sys.modules else dispatch)(operator, args, kwargs or {})

    @property
    def qtensor(self) -> Any:
        """The `QTensor`, or the pair, whose memory it shares."""
        pieces = pieces_of(self) if self._is_whole else self._own_pieces()
        if pieces is None:
            raise AttributeError("this view of a weight is no run of whole rows of blocks, so it has no qtensor")
        return pieces if pieces[1:] else pieces[0]

    @property
    def format(self) -> Format:
        return self._pieces[0].format

    @property
    def scale(self) -> torch.Tensor:
        return self.qtensor.scale

    @property
    def zero_point(self) -> torch.Tensor | None:
        return self.qtensor.zero_point

    @property
    def global_scale(self) -> torch.Tensor | None:
        return self.qtensor.global_scale

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The memory that it takes."""
        return sum(q.nbytes for q in self._own_pieces() or self._pieces)

    @property
    def data(self) -> torch.Tensor:
        return torch.Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        check_tensor("data", value)
        check_shape("the new data of a quantized weight", value.shape, self.shape)
        if value.dtype not in DTYPES:
            raise TypeError(f"the new data of a quantized weight has dtype {value.dtype}; it must have a wide float")
        if not self._is_whole:
            raise NotImplementedError("the data of a view of a quantized weight cannot be replaced; use copy_")
        if not are_alike(self, value):
            given, moved = value.detach(), self._mapped(lambda part: part.to(value.device, copy=True))
            value = moved._mapped(lambda part: part, given.dtype)
            if not given.is_meta and not torch.equal(moved.to(given.dtype), given):  # as it is after a mere cast
                value.copy_(given)
        self._become(value)  # type: ignore[arg-type]

    @property
    def requires_grad(self) -> bool:
        return torch.Tensor.requires_grad.__get__(self)  # type: ignore[attr-defined]

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> "Weight":  # type: ignore[override]
        if requires_grad and not called_from("peft", function="transpose"):  # which makes a parameter only to read it
            raise RuntimeError(
                "a quantized weight is frozen, since an optimizer's steps would be rounded away. To train it, skip its "
                "layer, or use fewbits.revert or convert(..., trainable=True). clone() gives its values as a tensor"
            )
        self._stays_frozen = True
        return self

    def dequantize(self) -> torch.Tensor:
        """Its values, as a plain tensor."""
        return self.clone()

    def tolist(self) -> Any:
        return self.clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Read-only, since it is a copy."""
        array = self.clone().numpy(force=force)
        array.flags.writeable = False
        return array

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise BufferError("a quantized weight has no memory of its values to share; clone() makes some")

    def data_ptr(self) -> int:
        """A number that tells weights apart. It is no address, or a foreign kernel would take codes for floats."""
        address = self._data0.data_ptr()
        return address and _UNMAPPED + address + int(self.storage_offset())

    def share_memory_(self) -> "Weight":
        for part in self._bits().values():
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self._data0.is_shared()

    def new_zeros(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """FSDP2 makes its shard with this, and has no other way in. Everyone else wants plain zeros."""
        if called_from("torch.distributed.fsdp._fully_shard", depth=1):
            return Shard.blank(self, *args)
        return super().new_zeros(*args, **kwargs)

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> torch.Tensor:
        """A collective's lists of lists go past the dispatcher, so a DTensor is cut from the values."""
        if called_from("torch.distributed.tensor", depth=1):
            return self.clone(memory_format=memory_format)
        return super().contiguous(memory_format=memory_format)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self._is_whole:
            return self.clone().__reduce_ex__(protocol)
        return Weight, (self.qtensor, False, self.dtype, *self._arrangement)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Weight":
        twin = memo[id(self)] = self._mapped(lambda part: copy.deepcopy(part, memo))
        vars(twin).update(copy.deepcopy({name: vars(self)[name] for name in vars(self).keys() - vars(twin)}, memo))
        return twin

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Weight(shape={tuple(self.shape)}, format={self.format}, dtype={self.dtype}, device={self.device})"


def in_place_of(old: torch.Tensor, held: Any, arrangement: Arrangement) -> Weight:
    """A `Weight` that takes over from a float parameter."""
    weight = Weight(held, False, old.dtype, *arrangement)
    vars(weight).update(_notes(old), _stays_frozen=not old.requires_grad)
    return weight


def as_float(weight: Weight, dtype: torch.dtype | None) -> torch.nn.Parameter:
    """The inverse of `in_place_of`."""
    parameter = torch.nn.Parameter(weight._mapped(lambda part: part, dtype).clone(), not weight._stays_frozen)
    vars(parameter).update(_notes(weight))
    return parameter


def _notes(parameter: torch.Tensor) -> dict[str, Any]:
    """transformers initialises whatever lacks this mark."""
    return {name: value for name, value in vars(parameter).items() if name == "_is_hf_initialized"}


torch.serialization.add_safe_globals([Weight])
