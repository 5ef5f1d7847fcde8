"""What `out=` must satisfy before a kernel may write to it."""

import torch

from fewbits._checks import check_device, check_float_dtype, check_floats, check_shape
from fewbits._kernels.problems import strided


def output_dtype(
    name: str,
    asked: torch.dtype | None,
    out: torch.Tensor | None,
    default: torch.dtype,
    shape: tuple[int, ...],
    device: torch.device,
) -> torch.dtype:
    """The dtype of a result, from the argument called `name` and from `out`, which must agree."""
    if asked is not None:
        check_float_dtype(name, asked)
    if out is None:
        return default if asked is None else asked
    check_floats("out", out)
    check_shape("out", out.shape, shape)
    check_device("out", out.device, "the inputs", device)
    if asked is not None and asked != out.dtype:
        raise ValueError(f"out has dtype {out.dtype}; it must have {asked}, which {name} asks for")
    return out.dtype


def claim(out: torch.Tensor, name: str, inputs: dict[str, torch.Tensor | None]) -> None:
    """Refuses an output that overlaps itself or an input, and tells autograd that it changes."""
    if out.numel() == 0:
        return
    if not out.is_contiguous():
        reach = 1
        for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
            if size > 1 and stride < reach:
                raise ValueError(
                    f"{name} has strides {out.stride()}, so it overlaps itself; each element needs its own memory"
                )
            reach += (size - 1) * stride
    start, end = _bytes(out)
    for other, tensor in inputs.items():
        if tensor is not None:
            first, last = _bytes(tensor)
            if max(start, first) < min(end, last):
                raise ValueError(f"{name} overlaps {other}; it must lie outside the memory that {other} spans")
    torch.autograd.graph.increment_version(out)


def _bytes(tensor: torch.Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    return start, start + (tensor.nbytes if tensor.is_contiguous() else strided(tensor).span * tensor.itemsize)
