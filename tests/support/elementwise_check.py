"""Holding `glu` and the norms to float64, element by element."""

import torch


def assert_near(result, expected, size):
    """Within 16 roundings of float32, relative to `size`, and then the one rounding to the result's dtype."""
    info = torch.finfo(result.dtype)
    bound = 16 * 2.0**-24 * size + (expected.abs() + info.smallest_normal) * info.eps / 2
    assert result.shape == expected.shape
    assert ((result.double() - expected).abs() <= bound).all()


def assert_normalized(result, x, weight=1.0, bias=0.0, eps=1e-6, centred=False):
    x, weight, bias = (torch.as_tensor(each, device=x.device).double() for each in (x, weight, bias))
    mean = x.mean(-1, keepdim=True) if centred else 0
    gain = ((x - mean).square().mean(-1, keepdim=True) + eps).rsqrt() * weight
    size = (x.abs() + centred * x.abs().mean(-1, keepdim=True)) * gain.abs() + bias.abs()
    assert_near(result, (x - mean) * gain + bias, size)
