"""A quantized tensor: data, scales and the format that relates them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import torch

from fewbits._checks import check_device, check_shape
from fewbits._compat import pytree
from fewbits._formats import (
    ELEMENTS,
    SCALES,
    WHOLE,
    Format,
    as_format,
    axis_blocks,
    canonical,
    data_shape,
    has_global_scale,
    pack,
    raw,
    unpack,
    with_blocks,
    with_scale,
    zero_point_dtype,
)
from fewbits._qtensor.calibrated import check_given, fit_parameter
from fewbits._qtensor.indexing import cuts_blocks, index_elements, index_grid, index_items, index_packed
from fewbits._qtensor.parts import (
    changed,
    check_dtype,
    empty_grid,
    fit_grid,
    held_zero_points,
    is_odd,
    logical_shape,
    part_names,
    viewed,
    with_copied_data,
)

ODD = "/odd"  # follows the format's text where the last byte of each row holds one element
_SAVED_AS = {torch.bits16: torch.uint16, torch.float8_e8m0fnu: torch.uint8}  # safetensors may lack these


@dataclass(frozen=True, eq=False, repr=False, init=False)
class QTensor:
    """A tensor whose value is `(data - zero_point) * scale * global_scale`, block by block.

    It is a frozen pytree, not a Tensor subclass. No method requantizes: each is exact or raises.

    Args:
        data: The elements, in the dtype of the format's element. 4-bit ones are uint8, two to a byte along the
            last axis, the even element in the low nibble.
        scale: The scales, in the shape of the block grid, with any strides. Where at most one axis has
            several blocks they may be 1-D.
        format: A `Format` or a preset's name.
        zero_point: Integers in the shape of `scale`, if the format has them. They are held as int32, or for 4-bit
            elements as int8 if they all fit.
        global_scale: float32 that broadcasts against the block grid, if the format has one.
        shape: The logical shape. It is needed only for 4-bit rows of odd length.
    """

    __module__ = "fewbits"  # pickles name the public path

    data: torch.Tensor
    scale: torch.Tensor
    format: Format
    zero_point: torch.Tensor | None
    global_scale: torch.Tensor | None
    _odd: bool
    _borrowed: ClassVar[tuple[str, ...]] = ()  # the names of a view's parameters that also serve elements outside it

    def __init__(
        self,
        data: torch.Tensor,
        scale: torch.Tensor,
        format: Format | str,
        *,
        zero_point: torch.Tensor | None = None,
        global_scale: torch.Tensor | None = None,
        shape: Sequence[int] | None = None,
    ) -> None:
        format = as_format(format)
        check_dtype("data", data, ELEMENTS[format.element].dtype, format)
        check_dtype("scale", scale, SCALES[format.scale], format)
        if shape is None:
            shape = logical_shape(data, format, False)
        check_shape("data", data.shape, data_shape(format, shape))
        check_given(format, scale, zero_point, global_scale)
        scale = fit_grid("scale", scale, format, shape)
        if format.zero_point:
            zero_point = held_zero_points(fit_grid("zero_point", zero_point, format, shape), format)
        if global_scale is not None:
            check_dtype("global_scale", global_scale, torch.float32, format)
            global_scale = fit_parameter("global_scale", global_scale, format, shape)
        _fill(self, data, scale, format, zero_point, global_scale, is_odd(format, shape))
        for name, part in _parts(self).items():
            check_device(name, part.device, "data", data.device)

    @property
    def shape(self) -> torch.Size:
        """The shape of the values, whose last axis is longer than that of 4-bit `data`."""
        return logical_shape(self.data, self.format, self._odd)

    @property
    def ndim(self) -> int:
        return self.data.ndim

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def dtype(self) -> torch.dtype:
        """bfloat16, which it counts as in `fuse` and for `to=None`. That of the elements is `data.dtype`."""
        return torch.bfloat16

    @property
    def nbytes(self) -> int:
        """The size of the data, the scales and the zero points together."""
        return sum([part.nbytes for part in _parts(self).values()])

    @property
    def mT(self) -> "QTensor":
        """The last two axes swapped, in the blocks too: a view, or for 4-bit data a copy."""
        if self.ndim < 2:
            raise ValueError(f"mT needs at least 2 axes; this QTensor has shape {tuple(self.shape)}")
        *leading, rows, columns = axis_blocks(self.format, self.ndim)
        format = with_blocks(self.format, (*leading, columns, rows))
        parts = {name: part.mT if part.ndim else part for name, part in _parts(self).items()}
        if ELEMENTS[format.element].packed:
            parts = with_copied_data(parts, pack(unpack(self.data, self.shape[-1]).mT))
            return _from_parts(parts, format, is_odd(format, self.shape[:-1]))
        return _from_parts(parts, format, False, self._borrowed)

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "QTensor":
        """The same values on another device."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"device is {device!r}; it must be a device. To change the type, use dequantize")
        parts = changed(_parts(self), lambda part: part.to(device, non_blocking=non_blocking))
        return _from_parts(parts, self.format, self._odd, self._borrowed if parts["data"].device == self.device else ())

    def __len__(self) -> int:
        return self.shape[0] if self.ndim else len(self.data)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        """NumPy would take it for a sequence, and make an array of one QTensor for each element."""
        raise TypeError("a QTensor is no array; for its values, use dequantize")

    def __getitem__(self, index: Any) -> "QTensor":
        items, shape, format = index_items(index, self.ndim), self.shape, self.format
        blocks, parts, reach = axis_blocks(format, self.ndim), _parts(self), {}
        for name in part_names(format)[1:]:
            grid = parts[name]
            reach[name] = (WHOLE,) * self.ndim if name == "global_scale" else blocks
            if name == "global_scale" and grid.ndim:
                own = tuple([WHOLE if size == 1 else block for size, block in zip(grid.shape, blocks, strict=True)])
                parts[name], reach[name] = index_grid(grid, shape, own, items)[0], own
            elif name != "global_scale" and self.format.block is not None:
                parts[name], kept = index_grid(grid, shape, blocks, items)
                format = with_blocks(self.format, kept)
        if ELEMENTS[format.element].packed:
            data, length = index_packed(self.data, shape[-1], items)
            copied = not isinstance(items[-1], slice)
        else:
            data, length, copied = index_elements(self.data, items), 0, False
        copied = copied or any(isinstance(item, torch.Tensor) for item in items)
        if copied:
            return _from_parts(with_copied_data(parts, data), format, is_odd(format, (length,)))
        borrowed = [name for name in reach if name in self._borrowed or cuts_blocks(shape, reach[name], items)]
        return _from_parts({**parts, "data": data}, format, is_odd(format, (length,)), borrowed)

    @staticmethod
    def cat(tensors: Iterable["QTensor"], dim: int = 0) -> "QTensor":
        """Joins tensors of one format. Each but the last must end on a block boundary along `dim`.

        Each keeps its global scale, so the result has one for every block along `dim`.
        """
        pieces = [getattr(each, "qtensor", each) for each in tensors]  # a layer's weight will do
        dim = _checked_join(pieces, dim)
        first = pieces[0]
        if len(pieces) == 1:
            return _from_parts(changed(_parts(first), torch.clone), first.format, first._odd)
        parts = {}
        for name in part_names(first.format):
            joined = _global_scales(pieces, dim) if name == "global_scale" else [getattr(q, name) for q in pieces]
            parts[name] = _joined(joined, dim)
        return _from_parts(parts, first.format, any(q._odd for q in pieces))

    @staticmethod
    def empty(shape: Sequence[int], format: Format | str, *, device: torch.device | str | None = None) -> "QTensor":
        """An uninitialised tensor in the layout that the kernels like best, for use as `out` or as pages.

        Scales that cover the whole first axis are 1, since `write_pages` only reads those.
        """
        format = as_format(format)
        if not isinstance(shape, tuple | list) or any(size < 0 for size in shape):
            raise ValueError(f"shape is {shape!r}; it must be a tuple of sizes that are not negative")
        scale = empty_grid(format, shape, SCALES[format.scale], device)
        return assemble(
            torch.empty(data_shape(format, shape), dtype=ELEMENTS[format.element].dtype, device=device),
            scale.fill_(1) if axis_blocks(format, len(shape))[:1] == (WHOLE,) else scale,
            format,
            empty_grid(format, shape, zero_point_dtype(format), device) if format.zero_point else None,
            torch.empty((), dtype=torch.float32, device=device) if has_global_scale(format) else None,
            is_odd(format, shape),
        )

    def state_dict(self, prefix: str = "") -> dict[str, torch.Tensor]:
        """Contiguous tensors that hold everything, the format too, ready for `safetensors.torch.save_file`."""
        parts = changed(_parts(self), lambda part: part.detach().contiguous())
        parts["format"] = torch.tensor(list(description(self).encode()), dtype=torch.uint8, device="cpu")
        return {prefix + name: part.view(_SAVED_AS.get(part.dtype, part.dtype)) for name, part in parts.items()}

    @staticmethod
    def from_state_dict(state: Mapping[str, torch.Tensor], prefix: str = "") -> "QTensor":
        """The inverse of `state_dict`."""
        (format, odd), q = saved_format(state, prefix), object.__new__(QTensor)
        _restore(
            q,
            _entries(state, prefix, part_names(format)),
            format,
            odd,
            lambda part, dtype: part.dtype == _SAVED_AS.get(dtype),
        )
        return q

    def __getstate__(self) -> dict[str, Any]:
        return {name: raw(part) for name, part in _parts(self).items()} | {"format": description(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        format, odd = read_description(state["format"])
        _restore(self, {name: state[name] for name in part_names(format)}, format, odd, lambda part, dtype: True)

    def __repr__(self) -> str:
        return f"QTensor(shape={tuple(self.shape)}, format={self.format}, device={self.device})"


def assemble(
    data: torch.Tensor,
    scale: torch.Tensor,
    format: Format,
    zero_point: torch.Tensor | None = None,
    global_scale: torch.Tensor | None = None,
    odd: bool = False,
) -> QTensor:
    """A QTensor from parts that are known to fit. `odd` is for 4-bit data whose logical last axis is odd."""
    q = object.__new__(QTensor)
    _fill(q, data, scale, format, zero_point, global_scale, odd)
    return q


def rescaled(q: QTensor, scale: str) -> QTensor:
    """The same values `with_scale`, or a ValueError."""
    if (format := with_scale(q.format, scale)) == q.format:
        return q
    scales = q.scale.to(SCALES[scale])
    if not scales.is_meta and not ((scales.float() == q.scale.float()) | q.scale.isnan()).all():
        raise ValueError(f"the scales of {q.format} have values that {scale} cannot hold")
    return assemble(q.data, scales, format, q.zero_point, None, q._odd)


def check_parts(
    format: Format, shape: Sequence[int], data: Any, scale: Any, zero_point: Any = None, global_scale: Any = None
) -> None:
    """Refuses parts that are not exactly those of a QTensor. A pytree map can make such a one."""
    q = QTensor(data, scale, format, zero_point=zero_point, global_scale=global_scale, shape=shape)
    for name, part in (("scale", scale), ("zero_point", zero_point), ("global_scale", global_scale)):
        # One global scale may have all the axes or none.
        if part is not None and not (name == "global_scale" and part.shape == (1,) * len(shape)):
            check_shape(f"the QTensor's {name}", part.shape, getattr(q, name).shape)


def check_overwritable(out: QTensor, given: Any) -> None:
    """Refuses to change a parameter that a view shares with elements outside it. `given` may be a `Calibrated`."""
    for name in out._borrowed:
        if getattr(given, name, None) is not getattr(out, name):
            raise ValueError(
                f"out is a view whose {name} also serves elements outside it, which a new one would change; "
                f"it must cover whole blocks, or keep it with {name}=out.{name}"
            )


def _fill(
    q: QTensor, data: torch.Tensor, scale: torch.Tensor, format: Format, zero_point: Any, global_scale: Any, odd: bool
) -> None:
    object.__setattr__(q, "data", data)
    object.__setattr__(q, "scale", scale)
    object.__setattr__(q, "format", format)
    object.__setattr__(q, "zero_point", zero_point)
    object.__setattr__(q, "global_scale", global_scale)
    object.__setattr__(q, "_odd", odd)


def _parts(q: QTensor) -> dict[str, torch.Tensor]:
    return {name: getattr(q, name) for name in part_names(q.format)}


def _from_parts(parts: Mapping[str, torch.Tensor], format: Format, odd: bool, borrowed: Sequence[str] = ()) -> QTensor:
    q = assemble(parts["data"], parts["scale"], format, parts.get("zero_point"), parts.get("global_scale"), odd)
    object.__setattr__(q, "_borrowed", tuple(borrowed))
    return q


def _checked_join(pieces: list[QTensor], dim: int) -> int:
    if not pieces or not all(isinstance(q, QTensor) for q in pieces):
        raise TypeError("tensors must be a sequence of one or more QTensors")
    first = pieces[0]
    if not -first.ndim <= dim < first.ndim:
        raise ValueError(f"dim is {dim}; it must be an axis of shape {tuple(first.shape)}")
    dim %= first.ndim
    block = axis_blocks(first.format, first.ndim)[dim]
    if block == WHOLE and len(pieces) > 1:
        raise ValueError(
            f"one scale of {first.format} spans all of axis {dim}, so it has no boundary to join at; "
            "use a format with blocks along that axis"
        )
    unit = "block"
    if block == 1 and dim == first.ndim - 1 and ELEMENTS[first.format.element].packed:
        block, unit = 2, "byte"
    for i, q in enumerate(pieces):
        name, size = f"tensors[{i}]", q.shape[dim] if dim < q.ndim else 0
        if q.format != first.format:
            raise ValueError(f"{name} is {q.format}; it must be {first.format}, like tensors[0]")
        check_device(name, q.device, "tensors[0]", first.device)
        check_shape(name, q.shape, (*first.shape[:dim], size, *first.shape[dim + 1 :]))
        if size % block and any(later.shape[dim : dim + 1] != (0,) for later in pieces[i + 1 :]):
            raise ValueError(
                f"{name} has {size} elements along axis {dim}, which ends inside a {unit}; it must have a "
                f"multiple of {block}, such as {size // block * block} or {(size // block + 1) * block}"
            )
    return dim


def _joined(parts: list[torch.Tensor], dim: int) -> torch.Tensor:
    if any(part.requires_grad or part.dtype != parts[0].dtype for part in parts):  # zero points may be wider in one
        return torch.cat(parts, dim)
    return viewed(torch.cat([raw(part) for part in parts], dim), parts[0].dtype)


def _global_scales(pieces: list[QTensor], dim: int) -> list[torch.Tensor]:
    """Each piece's, expanded along `dim` and along every axis on which any of them varies."""
    scales = [_parts(q)["global_scale"] for q in pieces]
    full = [
        axis == dim or any(scale.ndim and scale.shape[axis] != 1 for scale in scales) for axis in range(pieces[0].ndim)
    ]
    return [
        scale.expand([size if wanted else 1 for size, wanted in zip(q.scale.shape, full, strict=True)])
        for scale, q in zip(scales, pieces, strict=True)
    ]


def description(q: QTensor) -> str:
    return canonical(q.format) + (ODD if q._odd else "")


def read_description(text: str) -> tuple[Format, bool]:
    return as_format(text.removesuffix(ODD)), text.endswith(ODD)


def _entries(state: Mapping[str, torch.Tensor], prefix: str, names: Sequence[str]) -> dict[str, torch.Tensor]:
    keys = [prefix + name for name in names]
    if missing := [key for key in keys if key not in state]:
        raise ValueError(f"state has no {' or '.join(map(repr, missing))}; a QTensor needs {keys}")
    return {name: state[prefix + name] for name in names}


def saved_format(state: Mapping[str, torch.Tensor], prefix: str) -> tuple[Format, bool]:
    """As `read_description`."""
    text = _entries(state, prefix, ("data", "scale", "format"))["format"]
    if text.dtype != torch.uint8 or text.ndim != 1:
        raise TypeError(f"state[{prefix + 'format'!r}] must be the 1-D uint8 tensor that state_dict wrote")
    return read_description(bytes(text.tolist()).decode(errors="replace"))


def _restore(
    q: QTensor, parts: dict[str, Any], format: Format, odd: bool, stands_in: Callable[[torch.Tensor, torch.dtype], bool]
) -> None:
    """Checks and fills in saved parts, some of which may have been saved under another dtype."""
    for name, dtype in (("data", ELEMENTS[format.element].dtype), ("scale", SCALES[format.scale])):
        if stands_in(parts[name], dtype):
            parts[name] = viewed(parts[name], dtype)
    QTensor.__init__(q, format=format, shape=logical_shape(parts["data"], format, odd), **parts)


def _unflatten(leaves: Iterable[Any], text: str) -> QTensor:
    format, odd = read_description(text)
    return _from_parts(dict(zip(part_names(format), leaves, strict=True)), format, odd)


pytree.register_pytree_node(
    QTensor,
    lambda q: (list(_parts(q).values()), description(q)),
    _unflatten,
    serialized_type_name="fewbits.QTensor",
    flatten_with_keys_fn=lambda q: (
        [(pytree.GetAttrKey(name), part) for name, part in _parts(q).items()],
        description(q),
    ),
)
torch.serialization.add_safe_globals([QTensor])
