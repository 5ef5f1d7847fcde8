"""Formats to sweep, inputs that reach their corners, and a comparison of every part of a QTensor."""

import itertools

import torch
from torch.utils import _pytree

import fewbits as fb
from fewbits._formats import ARITHMETICS, ELEMENTS, SCALES

BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
SPECIALS = [0.0, -0.0, torch.nan, -torch.nan, torch.inf, -torch.inf, 3.4e38, -3.4e38, 1e-45, -1e-39, 2.0**-126]


def every_format(arithmetic):
    """All that `Format` accepts of each element, scale and zero point, alone and with each other field."""
    extras = [
        {},
        {"range": (-5, 6)},
        {"range": (1, 14)},
        {"scale_rounding": "down"},
        {"amax_floor": 1e-4},
        {"min_scale": 2.0**-12},
        {"divide_global": True},
    ]
    assert arithmetic in ARITHMETICS
    for element, scale, zero_point, extra in itertools.product(ELEMENTS, SCALES, (False, True, "midpoint"), extras):
        try:
            yield fb.Format(element, (1, 16), scale=scale, zero_point=zero_point, arithmetic=arithmetic, **extra)
        except ValueError:
            continue


def awkward(columns=48):
    """Rows of every magnitude, of one sign, of ties, of zeros, and with one special value each."""
    powers = [-149, -135, -126, -120, -112, -60, -20, -14, -9, -3, 0, 0, 5, 40, 118, 125]
    sized = torch.randn(len(powers), columns) * torch.tensor([2.0**power for power in powers])[:, None]
    special = torch.randn(len(SPECIALS), columns)
    special[:, 3] = torch.tensor(SPECIALS)
    ties = torch.arange(columns).repeat(2, 1) / 4 - 5
    ties[1, ::16] = 448
    huge = torch.tensor([3e38, -3e38]).repeat(1, columns)[:, :columns]
    return torch.cat([sized, sized[6:11].abs(), -sized[6:11].abs(), special, ties, huge, torch.zeros(1, columns)])


def assert_identical(actual, expected, label=""):
    assert (actual.format, actual.shape) == (expected.format, expected.shape), label
    parts, wanted = _pytree.tree_flatten_with_path(actual)[0], _pytree.tree_leaves(expected)
    for (path, part), twin in zip(parts, wanted, strict=True):
        where = f"{actual.format} {label} {_pytree.keystr(path)}"
        assert (part.dtype, part.shape) == (twin.dtype, twin.shape), where
        assert_equal(part.view(BITS[part.itemsize]), twin.view(BITS[part.itemsize]), where)


def assert_identical_values(actual, expected, label=""):
    """The same bits, but any NaN will do for another."""
    assert actual.dtype == expected.dtype, label
    bits = [x.cpu().masked_fill(x.cpu().isnan(), torch.nan).view(BITS[x.itemsize]) for x in (actual, expected)]
    assert_equal(*bits, label)


def assert_equal(actual, expected, label=""):
    actual, expected = actual.cpu(), expected.cpu()
    assert actual.shape == expected.shape, label
    if not torch.equal(actual, expected):
        wrong = actual != expected
        first = f"first at {wrong.nonzero()[0].tolist()}: {actual[wrong][0]} for {expected[wrong][0]}"
        raise AssertionError(f"{label}: {wrong.sum()} of {wrong.numel()} differ, {first}")
