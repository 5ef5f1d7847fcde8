"""Inputs whose reductions are exact in any order, and holding softmax to float64."""

import torch
from tensors import assert_same_values, poisoned

import fewbits as fb
from fewbits._reference import operations

FLOAT_KINDS = ["sum", "prod", "mean", "min", "max", "nanmin", "nanmax", "absmax"]
INTEGER_KINDS = [kind for kind in FLOAT_KINDS if kind != "mean"] + ["and", "or", "xor"]
INTEGER_DTYPES = [torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32]


def terms(shape, kind, dims, dtype, device):
    """Each result has a value of its own, which most of its terms could change."""
    count = torch.Size(shape[dim] for dim in dims).numel()
    rare = torch.rand(shape) < min(3 / count, 0.5)
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        x = torch.randint(info.min, info.max + 1, shape)
        if kind.endswith(("min", "max")):  # or every long row would reach the ends of the range
            x = torch.where(rare, x, (info.min + info.max) // 2)
        x = {"and": torch.where(rare, x, -1), "or": torch.where(rare, x, 0), "prod": x | 1}.get(kind, x)
    elif kind == "prod":
        x = torch.where(rare, 2.0 ** torch.randint(-1, 2, shape), 1.0) * (2 * torch.randint(2, shape) - 1)
    elif kind in ("sum", "mean"):
        x = torch.randint(-8, 9, shape) / 4
    else:
        x = torch.randn(shape) + 6 * torch.randn([1 if axis in dims else size for axis, size in enumerate(shape)])
    return x.to(dtype).to(device)


def assert_reduced(x, kind, dims, values=None, **options):
    """Writes over NaN or a pattern, and expects the exact result, rounded once to f32 and then to its dtype."""
    values = (x if values is None else values).cpu()
    expected = operations.reduce(values, "sum" if kind == "mean" else kind, dims)
    device = x.device if hasattr(x, "device") else x.tensors[0].device
    if values.is_floating_point():
        expected = (expected / (values.numel() // expected.numel()) if kind == "mean" else expected).float()
        out = (
            poisoned(*expected.shape, device=device, dtype=values.dtype)
            if expected.ndim
            else values.new_full((), torch.nan).to(device)
        )
        assert fb.reduce(x, kind, dims, out=out, **options) is out
        assert_same_values(out + 0, expected.to(out.dtype) + 0)  # the sign of a zero is not specified
    else:
        dtype = torch.int64 if kind in ("sum", "prod", "absmax") else x.dtype
        out = (~expected).to(dtype).to(device)
        fb.reduce(x, kind, dims, out=out, **options)
        assert torch.equal(out.cpu().long(), expected)
    return out


def assert_softmax(result, logits, dim):
    """The exponent's three roundings cost 3 (m - x) units, where a unit is 2^-24 of the result.

    In the sum those are weighted, and come to at most 3 log(n). Its additions, rescalings and the rest get 64 units.
    """
    logits = logits.double()
    expected, info = operations.softmax(logits, dim), torch.finfo(result.dtype)
    gap = (logits.amax(dim, keepdim=True) - logits).clamp(max=100)
    units = 3 * gap + 3 * (logits.numel() // logits.amax(dim).numel()).bit_length() + 64
    bound = expected * units * 2.0**-24 + (expected + info.smallest_normal) * info.eps / 2 + 2.0**-126
    assert result.shape == expected.shape
    assert torch.equal(result.isnan(), expected.isnan())
    assert (((result.double() - expected).abs() <= bound) | expected.isnan()).all()
