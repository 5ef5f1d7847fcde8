"""Inputs and comparisons for the tests of `fuse`."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import nn

import fewbits as fb

INF, NAN = math.inf, math.nan
ULP = 2.0**-23
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, -2.5, 2.0, -3.0, 1e-20, -1e-20, 3e38, -3e38, INF, -INF, NAN]
SMOOTH = {"silu": F.silu, "gelu": nn.GELU(), "gelu_tanh": functools.partial(F.gelu, approximate="tanh")}
ACTIVATIONS = SMOOTH | {"relu": F.relu, "sigmoid": torch.sigmoid}
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]


def evaluate(function, *tensors):
    with fb.options(backend="reference"):
        return fb.dequantize(fb.fuse(function, *tensors))


def written(expression):
    return eval(f"lambda x, y: {expression}", {"torch": torch, "F": F, "nn": nn, "inf": INF, "nan": NAN})


def pairs(device="cpu"):
    """Every pair of special values, then ordinary ones."""
    grid = torch.cartesian_prod(torch.tensor(SPECIAL), torch.tensor(SPECIAL))
    return torch.cat([grid, torch.randn(223, 2) * 3]).T.contiguous().to(device).unbind()


def next_to_quarter_turns():
    """Where a sine or a cosine all but vanishes. 16367173 * 2^72 is the float32 that is nearest to such a point."""
    turns = torch.cat([torch.arange(1, 200), torch.randint(200, 2**22, (200,))]).double() * (math.pi / 2)
    x = torch.cat([turns.float(), 16367173 * torch.tensor(2.0) ** torch.arange(68, 76)])
    return torch.cat([x, -x])


def integers(dtype):
    info = torch.iinfo(dtype)
    values = torch.tensor([info.min, info.min + 1, 0, 1, 2, 7, 100, info.max - 1, info.max], dtype=dtype)
    return values[:, None], values[None, :]


def assert_same(actual, expected):
    torch.testing.assert_close(
        actual.cpu(), expected.float().cpu().expand(actual.shape), rtol=0, atol=0, equal_nan=True
    )


def assert_within(actual, exact, ulps):
    """Relative to float64. Below 1e-35 a backend may have flushed a factor to zero."""
    actual, exact = actual.cpu().double(), exact.cpu()
    rounded = exact.float().double()
    finite = rounded.isfinite()
    assert_same(actual[~finite].float(), rounded[~finite])
    excess = ((actual - exact).abs() / (exact.abs() * ulps * ULP + 1e-35))[finite]
    assert excess.max() <= 1, f"{exact[finite][excess.argmax()]} came out as {actual[finite][excess.argmax()]}"


def float_program(x, y):
    chosen = torch.where((x < y) ^ (y <= -1) | (x == 2), (x + y).abs().clamp(0.25, 1e30), -(x - y) * 0.3)
    rounded = torch.where(x > 1, y.half().float(), y.bfloat16().float())
    small = (x * 8).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    return torch.where(y > 2.5, x.floor() + small, torch.where(y < -2.75, x.round(), chosen / rounded))
