"""A quantized tensor: data, scales and the format that relates them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils import _pytree

from fewbits._checks import check_device, check_shape, check_tensor
from fewbits._formats import ELEMENTS, SCALES, WHOLE, Format, as_format, axis_blocks, canonical, scale_shape
from fewbits._indexing import index_blocks


@dataclass(frozen=True, eq=False, repr=False, init=False)
class QTensor:
    """A tensor whose value is `data * scale`, with one scale for each block of `format`.

    It is a frozen pytree, not a Tensor subclass. No method requantizes: each is exact or raises.

    Args:
        data: The elements, in the dtype of the format's element.
        scale: The scales, in the shape of the block grid, with any strides. Where at most one axis has
            several blocks they may be 1-D.
        format: A `Format` or a preset's name.
        shape: The logical shape, if it should be checked.
    """

    __module__ = "fewbits"  # pickles name the public path

    data: torch.Tensor
    scale: torch.Tensor
    format: Format

    def __init__(
        self,
        data: torch.Tensor,
        scale: torch.Tensor,
        format: Format | str,
        *,
        shape: Sequence[int] | None = None,
    ) -> None:
        format = as_format(format)
        check_tensor("data", data)
        if data.dtype != ELEMENTS[format.element].dtype:
            raise TypeError(f"data has dtype {data.dtype}; {format} needs {ELEMENTS[format.element].dtype}")
        if shape is not None:
            check_shape("data", data.shape, tuple(shape))
        _fill(self, data, fit_scale(scale, format, data.shape), format)
        check_device("scale", scale.device, "data", data.device)

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def ndim(self) -> int:
        return self.data.ndim

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        """The size of the data and the scales together."""
        return self.data.nbytes + self.scale.nbytes

    @property
    def mT(self) -> "QTensor":
        """A view with the last two axes swapped, in the blocks too."""
        if self.ndim < 2:
            raise ValueError(f"mT needs at least 2 axes; this QTensor has shape {tuple(self.shape)}")
        if self.format.block is None:
            return assemble(self.data.mT, self.scale, self.format)
        *leading, rows, columns = axis_blocks(self.format, self.ndim)
        return assemble(self.data.mT, self.scale.mT, _with_blocks(self.format, (*leading, columns, rows)))

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "QTensor":
        """The same values on another device."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"device is {device!r}; it must be a device. To change the type, use dequantize")
        data, scale = (part.to(device, non_blocking=non_blocking) for part in (self.data, self.scale))
        return assemble(data, scale, self.format)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: Any) -> "QTensor":
        blocks = axis_blocks(self.format, self.ndim)
        if self.format.block is None:
            data, _, _ = index_blocks(self.data, self.scale.view((1,) * self.ndim), blocks, index)
            return assemble(data, self.scale, self.format)
        data, scale, blocks = index_blocks(self.data, self.scale, blocks, index)
        return assemble(data, scale, _with_blocks(self.format, blocks))

    @staticmethod
    def cat(tensors: Iterable["QTensor"], dim: int = 0) -> "QTensor":
        """Joins tensors of one format. Each but the last must end on a block boundary along `dim`."""
        parts = list(tensors)
        if not parts or not all(isinstance(part, QTensor) for part in parts):
            raise TypeError("tensors must be a sequence of one or more QTensors")
        first = parts[0]
        if not -first.ndim <= dim < first.ndim:
            raise ValueError(f"dim is {dim}; it must be an axis of shape {tuple(first.shape)}")
        dim %= first.ndim
        block = axis_blocks(first.format, first.ndim)[dim]
        if block == WHOLE and len(parts) > 1:
            raise ValueError(
                f"one scale of {first.format} spans all of axis {dim}, so it has no boundary to join at; "
                "use a format with blocks along that axis"
            )
        for i, part in enumerate(parts):
            name, size = f"tensors[{i}]", part.shape[dim] if dim < part.ndim else 0
            if part.format != first.format:
                raise ValueError(f"{name} is {part.format}; it must be {first.format}, like tensors[0]")
            check_device(name, part.device, "tensors[0]", first.device)
            check_shape(name, part.shape, (*first.shape[:dim], size, *first.shape[dim + 1 :]))
            if size % block and any(later.shape[dim : dim + 1] != (0,) for later in parts[i + 1 :]):
                raise ValueError(
                    f"{name} has {size} elements along axis {dim}, which ends inside a block; it must have a "
                    f"multiple of {block}, such as {size // block * block} or {(size // block + 1) * block}"
                )
        data = torch.cat([part.data.view(torch.uint8) for part in parts], dim).view(first.data.dtype)
        scale = first.scale.clone() if block == WHOLE else torch.cat([part.scale for part in parts], dim)
        return assemble(data, scale, first.format)

    @staticmethod
    def empty(shape: Sequence[int], format: Format | str, *, device: torch.device | str | None = None) -> "QTensor":
        """An uninitialised tensor in the layout that the kernels like best, for use as `out`."""
        format = as_format(format)
        if not isinstance(shape, tuple | list) or any(size < 0 for size in shape):
            raise ValueError(f"shape is {shape!r}; it must be a tuple of sizes that are not negative")
        data = torch.empty(shape, dtype=ELEMENTS[format.element].dtype, device=device)
        return assemble(data, _empty_scale(format, shape, device), format)

    def state_dict(self, prefix: str = "") -> dict[str, torch.Tensor]:
        """Contiguous tensors that hold everything, the format too, ready for `safetensors.torch.save_file`."""
        text = torch.tensor(list(canonical(self.format).encode()), dtype=torch.uint8, device="cpu")
        parts = {"data": self.data, "scale": self.scale, "format": text}
        return {prefix + name: part.detach().contiguous() for name, part in parts.items()}

    @staticmethod
    def from_state_dict(state: Mapping[str, torch.Tensor], prefix: str = "") -> "QTensor":
        """The inverse of `state_dict`."""
        keys = [prefix + name for name in ("data", "scale", "format")]
        if missing := [key for key in keys if key not in state]:
            raise ValueError(f"state has no {' or '.join(map(repr, missing))}; a QTensor needs {keys}")
        data, scale, text = (state[key] for key in keys)
        if text.dtype != torch.uint8 or text.ndim != 1:
            raise TypeError(f"state[{keys[2]!r}] must be the 1-D uint8 tensor that state_dict wrote")
        return QTensor(data, scale, bytes(text.tolist()).decode(errors="replace"))

    def __getstate__(self) -> dict[str, Any]:
        # Plain pickle cannot read an FP8 tensor back.
        return {"data": self.data.view(torch.uint8), "scale": self.scale, "format": canonical(self.format)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        format = as_format(state["format"])
        QTensor.__init__(self, state["data"].view(ELEMENTS[format.element].dtype), state["scale"], format)

    def __repr__(self) -> str:
        return f"QTensor(shape={tuple(self.shape)}, format={self.format}, device={self.device})"


def assemble(data: torch.Tensor, scale: torch.Tensor, format: Format) -> QTensor:
    """A QTensor from parts that are known to fit."""
    q = object.__new__(QTensor)
    _fill(q, data, scale, format)
    return q


def fit_scale(scale: torch.Tensor, format: Format, shape: Sequence[int]) -> torch.Tensor:
    """A checked view of `scale` in the shape of the block grid."""
    check_tensor("scale", scale)
    if scale.dtype != SCALES[format.scale]:
        raise TypeError(f"scale has dtype {scale.dtype}; {format} needs {SCALES[format.scale]}")
    grid = scale_shape(format, shape)
    if scale.shape == grid:
        return scale
    long = [size for size in grid if size != 1]
    if [size for size in scale.shape if size != 1] == long and (not long or scale.ndim == 1):
        return scale.view(grid)
    raise ValueError(f"scale has shape {tuple(scale.shape)}; {format} of shape {tuple(shape)} needs {grid}")


def _fill(q: QTensor, data: torch.Tensor, scale: torch.Tensor, format: Format) -> None:
    object.__setattr__(q, "data", data)
    object.__setattr__(q, "scale", scale)
    object.__setattr__(q, "format", format)


def _with_blocks(format: Format, blocks: tuple[int, ...]) -> Format:
    changed = replace(format, block=blocks)
    return format if changed == format else changed


def _empty_scale(format: Format, shape: Sequence[int], device: torch.device | str | None) -> torch.Tensor:
    grid, dtype = scale_shape(format, shape), SCALES[format.scale]
    if len(grid) < 2 or axis_blocks(format, len(grid))[-2] != 1:
        return torch.empty(grid, dtype=dtype, device=device)
    # A GEMM step reads the scales of one K block for many rows, so those lie side by side.
    return torch.empty_permuted(grid, (len(grid) - 1, *range(len(grid) - 1)), dtype=dtype, device=device)


def _unflatten(leaves: Iterable[Any], text: str) -> QTensor:
    data, scale = leaves
    return assemble(data, scale, as_format(text))


_pytree.register_pytree_node(
    QTensor,
    lambda q: ([q.data, q.scale], canonical(q.format)),
    _unflatten,
    serialized_type_name="fewbits.QTensor",
    flatten_with_keys_fn=lambda q: (
        [(_pytree.GetAttrKey("data"), q.data), (_pytree.GetAttrKey("scale"), q.scale)],
        canonical(q.format),
    ),
)
torch.serialization.add_safe_globals([QTensor])
