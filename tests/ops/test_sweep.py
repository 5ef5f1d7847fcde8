"""Seeded random calls of every elementwise operation, over the tiles that a GPU's compiler lays out differently.

Set FEWBITS_TEST_CASES for a longer sweep, and FEWBITS_TEST_SEED for other cases.
"""

import os
import random
from functools import partial

import pytest
import torch
from elementwise_check import assert_near, assert_normalized
from tensors import FLOATS, LAYOUTS, assert_same_bits, assert_same_values, operand, relaid, varied

import fewbits as fb
from fewbits import _reference
from fewbits._formats import PRESETS

FIRST = 1000 * int(os.environ.get("FEWBITS_TEST_SEED", "0"))
CASES = range(FIRST, FIRST + int(os.environ.get("FEWBITS_TEST_CASES", "40")))
KINDS = ["rms_norm", "layer_norm", "glu", "quantize", "requantize", "fuse"]
LENGTHS = [2, 16, 33, 64, 96, 256, 512, 576, 1024, 1536, 2048, 2050, 4096, 7168, 20000]


def random_format(choose):
    if choose([True, False]):
        return choose(list(PRESETS.values()))
    block = choose([None, (1, -1), (-1, 1), (1, 16), (1, 32), (1, 96), (16, 16), (3, 64), (1, 1), (-1, 1, -1)])
    element, fields = choose(
        [
            ("e5m2", {}),
            ("e4m3", {"scale": "pow2"}),
            ("e2m1", {"scale": "e4m3"}),
            ("e2m1", {"scale": "e8m0"}),
            ("uint4", {"zero_point": True}),
            ("int8", {}),
            ("uint16", {"zero_point": True}),
        ]
    )
    return fb.Format(element, block, **fields)


def whole_numbers(shape, device, dtype):
    """Rows that sum to 0 and whose squares sum exactly, so a norm's values do not depend on its tiles."""
    half = torch.randint(-9, 10, (*shape[:-1], shape[-1] // 2))
    rows = torch.cat([half, -half, half.new_zeros((*shape[:-1], shape[-1] % 2))], -1)
    return rows[..., torch.randperm(shape[-1])].to(device, dtype)


def check_elementwise(kind, shape, layout, dtype, device):
    """Checks an operation's float32 values, and returns them with the call that gave them."""
    if kind == "glu":
        gate, up = (relaid(varied(*shape, device=device, dtype=dtype), layout) for _ in range(2))
        call = lambda to: fb.glu(gate, up, to=to)  # noqa: E731
        values = call(torch.float32)
        assert_near(values, gate.double() * gate.double().sigmoid() * up.double(), (gate.double() * up).abs())
        return values, call
    x, weight = relaid(whole_numbers(shape, device, dtype), layout), varied(shape[-1], device=device, dtype=dtype)
    call = lambda to: getattr(fb, kind)(x, weight, eps=1e-6, to=to)  # noqa: E731
    values = call(torch.float32)
    assert_normalized(values, x, weight, centred=kind == "layer_norm")
    return values, call


def random_call(kind, rows, choose, device):
    """A call that quantizes, and a check of its result. `choose` picks all but the row count and the values."""
    shape, to = (choose([1, 1, 3]), rows, choose(LENGTHS)), random_format(choose)
    layout, dtype = choose(["contiguous", "contiguous", choose(LAYOUTS)]), choose([torch.bfloat16, choose(FLOATS)])
    x = relaid(varied(*shape, device=device, dtype=dtype), layout)
    if kind == "quantize":
        values, call = x, partial(fb.quantize, x)
    elif kind == "requantize":
        source = operand(*shape, kind=random_format(choose), device="cpu")
        values, call = _reference.dequantize(source), partial(fb.quantize, source.to(device))
    elif kind == "fuse":
        by_row, by_column = varied(shape[1], 1, device=device), varied(shape[2], device=device, dtype=dtype)
        values = x * by_row + by_column
        call = partial(fb.quantize, fb.fuse(lambda x, a, b: x * a + b, x, by_row, by_column))
    else:
        values, call = check_elementwise(kind, shape, layout, dtype, device)

    def check(q):
        expected = _reference.quantize(values.cpu(), to)
        assert_same_bits(q, expected)
        assert_same_values(fb.dequantize(q, dtype), _reference.dequantize(expected, dtype))

    return partial(call, to), check


@pytest.mark.parametrize("case", CASES)
def test_random_calls(real_device, case):
    torch.manual_seed(case)
    choose = random.Random(case).choice
    call, check = random_call(KINDS[case % len(KINDS)], choose([1, 2, 16, 37, 130]), choose, real_device)
    check(call())


@pytest.mark.parametrize("length", [2**power for power in range(4, 14)])
def test_norms_in_tiles_of_every_height(real_device, length):
    values, call = check_elementwise("rms_norm", (19, length), "contiguous", torch.bfloat16, real_device)
    assert_same_bits(call("fp8_1x128"), _reference.quantize(values.cpu(), PRESETS["fp8_1x128"]))
