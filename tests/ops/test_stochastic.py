"""Rounding at random."""

import math

import pytest
import torch
from tensors import assert_same_bits, varied

import fewbits as fb

ELEMENTS = ["e4m3", "e5m2", "e2m1", "int4", "int8", "uint8"]
DRAWS = 2048


def unscaled(element):
    return fb.Calibrated(fb.Format(element, None), scale=1.0)


def grid(element):
    """Every value of an element, in order."""
    sweep = torch.cat([2 ** torch.linspace(-20, 16, 4000), torch.arange(256.0)])
    return fb.dequantize(fb.quantize(torch.cat([-sweep, sweep]), unscaled(element))).unique()


def seeded(device="cpu"):
    return torch.Generator(device).manual_seed(int(torch.randint(1 << 30, ())))


@pytest.mark.parametrize("element", ELEMENTS)
def test_each_value_goes_to_a_neighbour_without_bias(element):
    values = grid(element)
    below, above = values[:-1], values[1:]
    x = below + torch.rand(len(below)) * (above - below)
    drawn = fb.dequantize(fb.quantize(x.expand(DRAWS, -1), unscaled(element), generator=seeded()))
    assert ((drawn == below) | (drawn == above)).all()
    # By Hoeffding's inequality a mean is 3.5 / sqrt(n) steps off with a chance of 5e-11.
    assert ((drawn.double().mean(0) - x).abs() <= 3.5 / DRAWS**0.5 * (above - below)).all()


def test_rows_and_columns_round_independently():
    signs = 2 * fb.dequantize(fb.quantize(torch.full((512, 512), 0.5), unscaled("int8"), generator=seeded())) - 1
    corners = signs[::2, ::2] * signs[1::2, ::2] * signs[::2, 1::2] * signs[1::2, 1::2]  # 1 throughout without a hash
    for products in (signs[::2] * signs[1::2], signs[:, ::2] * signs[:, 1::2], corners):
        assert products.mean().abs() <= 7 / products.numel() ** 0.5  # the same chance


@pytest.mark.parametrize("element", ELEMENTS)
def test_the_grid_saturation_and_nan_are_as_without_a_generator(element):
    x = torch.cat([grid(element), torch.tensor([-0.0, 1e6, -1e6, 3e38, math.inf, -math.inf, math.nan])]).expand(64, -1)
    assert_same_bits(fb.quantize(x, unscaled(element), generator=seeded()), fb.quantize(x, unscaled(element)))


@pytest.mark.parametrize("format", ["fp8_1x128", "nvfp4", "int8_row"])
def test_a_seed_gives_the_same_bits_on_every_backend(device, format):
    x, generator = varied(2, 8, 128, device=device), seeded(device)
    x[0, 0, 0] = math.nan
    state = generator.get_state()
    fb.explain(fb.quantize, x, format, generator=generator)
    first, second = (fb.quantize(x, format, generator=generator) for _ in range(2))
    with fb.options(backend="reference"):
        assert_same_bits(first, fb.quantize(x, format, generator=generator.set_state(state)))
        assert_same_bits(first.scale, fb.quantize(x, format).scale)
    assert not torch.equal(first.data.view(torch.uint8), second.data.view(torch.uint8))


def test_a_generator_must_be_one():
    with pytest.raises(TypeError, match="generator is a int"):
        fb.quantize(torch.ones(4), "fp8_row", generator=0)
    with pytest.raises(ValueError, match="generator is on cpu"):
        fb.quantize(torch.ones(4, device="meta"), "fp8_row", generator=seeded())
