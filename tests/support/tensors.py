"""Inputs that make mistakes visible, and exact comparisons."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fewbits as fb

PRESETS = ["fp8_tensor", "fp8_row", "fp8_1x128", "fp8_128x128"]
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def varied(*shape, device, dtype=torch.float32):
    """Random values whose size changes from row to row and along K, so that a misplaced scale shows."""
    x = torch.randn(shape)
    if shape:
        x *= 2 ** (2 * torch.rand(*shape[:-1], 1) - 1)
        x *= (2 ** (2 * torch.rand(shape[-1] // 32 + 1) - 1)).repeat_interleave(32)[: shape[-1]]
    return x.to(device, dtype)


def operand(*shape, kind, device):
    """A GEMM operand made by the reference. `kind` is a format, or the dtype of a plain tensor."""
    if isinstance(kind, torch.dtype):
        return varied(*shape, device=device, dtype=kind)
    with fb.options(backend="reference"):
        return fb.quantize(varied(*shape, device=device), kind)


def poisoned(*shape, device, dtype=torch.bfloat16):
    return torch.full(shape, torch.nan, device=device).to(dtype)


def relaid(tensor, layout):
    """The same values in another layout, surrounded by NaN."""
    if tensor.ndim == 0 or layout == "contiguous":
        return tensor.contiguous()
    *leading, last = tensor.shape

    def buffer(*shape):
        return poisoned(*shape, device=tensor.device, dtype=tensor.dtype)

    view = {
        "transposed": lambda: buffer(*reversed(tensor.shape)).permute(*reversed(range(tensor.ndim))),
        "padded": lambda: buffer(*leading, last // 16 * 16 + 32)[..., :last],
        "misaligned": lambda: buffer(tensor.numel() + 1)[1:].view(tensor.shape),
        "stepped": lambda: buffer(*leading, 3 * last)[..., 1::3],
    }[layout]()
    view.view(INTEGERS[tensor.itemsize]).copy_(tensor.view(INTEGERS[tensor.itemsize]))
    return view


def in_layout(q, data="contiguous", scale="contiguous"):
    if isinstance(q, torch.Tensor):
        return relaid(q, data)
    parts = {"zero_point": q.zero_point, "global_scale": q.global_scale, "shape": q.shape}
    return fb.QTensor(relaid(q.data, data), relaid(q.scale, scale), q.format, **parts)


LAYOUTS = ["contiguous", "transposed", "padded", "misaligned", "stepped"]


def assert_same_bits(actual, expected):
    actual, expected = (each.qtensor if isinstance(each, fb.nn.Weight) else each for each in (actual, expected))
    if isinstance(expected, fb.QTensor):
        assert (actual.format, actual.shape) == (expected.format, expected.shape)
        for part in ("global_scale", "scale", "zero_point", "data"):
            assert_same_bits(getattr(actual, part), getattr(expected, part))
    elif expected is None:
        assert actual is None
    else:
        assert actual.dtype == expected.dtype
        bits = INTEGERS[expected.itemsize]
        torch.testing.assert_close(actual.view(bits).cpu(), expected.view(bits).cpu(), rtol=0, atol=0)


def assert_same_values(actual, expected):
    """The same bits, but any NaN will do for another."""
    actual, expected = actual.cpu(), expected.cpu()
    assert torch.equal(actual.isnan(), expected.isnan())
    assert_same_bits(actual.masked_fill(actual.isnan(), 0), expected.masked_fill(expected.isnan(), 0))


class OperatorCalls(TorchDispatchMode):
    """Records the calls that reach our operators."""

    def __enter__(self):
        super().__enter__()
        self.calls = []
        return self.calls

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "fewbits":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})
