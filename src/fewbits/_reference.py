"""Each operation in plain PyTorch. This is the specification that every backend is tested against."""

import torch
import torch.nn.functional as F

from fewbits._formats import ELEMENTS, MIN_SCALE, NAN_CODE, Element, Format, block_sizes, scale_shape
from fewbits._qtensor import QTensor


def quantize(x: torch.Tensor, format: Format, scale: torch.Tensor | None = None) -> QTensor:
    element, values = ELEMENTS[format.element], x.float()
    if scale is None:
        amax = block_amax(values, format)
        # On a GPU, PyTorch divides by a Python number through its reciprocal, which rounds twice.
        scale = (amax / torch.full_like(amax, element.max)).clamp(min=MIN_SCALE)
        scale = torch.where(amax.isfinite(), scale, torch.nan)
    return QTensor(encode(values / spread(scale, format, x.shape), element), scale, format)


def dequantize(q: QTensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return (q.data.float() * spread(q.scale, q.format, q.shape)).to(dtype)


def gemm(
    x: torch.Tensor | QTensor, w: torch.Tensor | QTensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """The product in float64, rounded once. Kernels differ from it by their accumulation error."""
    product = exact(x) @ exact(w).mT
    return (product if bias is None else product + bias.double()).to(dtype)


def exact(operand: torch.Tensor | QTensor) -> torch.Tensor:
    """An operand's values in float64, where the product of an element and its scale is not rounded."""
    if isinstance(operand, QTensor):
        return operand.data.double() * spread(operand.scale, operand.format, operand.shape)
    return operand.double()


def encode(values: torch.Tensor, element: Element) -> torch.Tensor:
    """Rounds to nearest even and saturates. Every NaN gets the same code."""
    codes = values.clamp(-element.max, element.max).to(element.dtype).view(torch.uint8)
    return torch.where(values.isnan(), NAN_CODE, codes).view(element.dtype)


def block_amax(values: torch.Tensor, format: Format) -> torch.Tensor:
    grid = scale_shape(format, values.shape)
    if values.numel() == 0:
        return values.new_zeros(grid)
    amax = values.abs()
    for axis, block in enumerate(block_sizes(format, values.shape)):
        along = amax.movedim(axis, -1)
        amax = F.pad(along, (0, -along.shape[-1] % block)).unflatten(-1, (-1, block)).amax(-1).movedim(-1, axis)
    return amax.reshape(grid)


def spread(scale: torch.Tensor, format: Format, shape: torch.Size) -> torch.Tensor:
    """Every element's scale, in a shape that broadcasts against the tensor."""
    if format.block is not None:
        for axis, block in enumerate(block_sizes(format, shape)):
            if block > 1 and scale.shape[axis] > 1:
                scale = scale.index_select(axis, torch.arange(shape[axis], device=scale.device) // block)
    return scale
