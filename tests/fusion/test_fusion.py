"""What a fused function computes."""

import math

import pytest
import torch
import torch.nn.functional as F
from fusion_cases import (
    INF,
    INTEGERS,
    NAN,
    SMOOTH,
    SPECIAL,
    ULP,
    assert_same,
    assert_within,
    evaluate,
    float_program,
    integers,
    next_to_quarter_turns,
    pairs,
    written,
)
from torch import nn

import fewbits as fb

# What each call computes

EXACT = """
    x + y; x - y; x * y; x / y; -x; +x; abs(x); x + 0.1; 0.1 + x; x - 3; 3 - x; 0.3 * x; x * True; x / 0.3; 2 / x
    torch.add(x, y); x.add(y, alpha=0.25); torch.sub(x, y, alpha=0.5); x.subtract(y); torch.rsub(x, y); x.mul(other=y)
    torch.multiply(x, y); torch.div(input=x, other=y); x.divide(y); x.true_divide(y); torch.neg(x); x.negative()
    x.abs(); torch.absolute(x); x.square(); x.reciprocal(); x ** 0; x ** 1; x ** 2; x.pow(3.0); torch.pow(x, -1)
    torch.maximum(x, y); x.minimum(y); torch.max(x, y); x.min(other=y); x.clamp(-1, 2); x.clamp(2, -1); x.clip(max=y)
    torch.clamp(x, min=0.5); x.clamp_min(y); x.clamp_max(1); x.sign(); x.sgn(); x.floor(); x.ceil(); x.trunc()
    x.round(); x < y; x <= y; x > y; x >= y; x == y; x != y; 1 < x; x.lt(0.5); torch.le(x, y); x.gt(y); x.ge(1)
    x.eq(1); torch.ne(x, y); x.less(y); x.less_equal(y); x.greater(y); x.greater_equal(y); x.not_equal(y)
    x.isnan(); torch.isinf(x); x.isfinite(); x.nan_to_num(); torch.nan_to_num(x, 1, posinf=2, neginf=-3)
    (x > 0) & (y > 0); (x > 0) | (y > 0); (x > 0) ^ (y > 0); ~(x > 0); True & (x > 0); (x > 0) == (y > 0)
    (x > 0) < (y > 0); (x > 0) + (y > 0); (x > 0) * y; (x > 0) + 2; x.logical_and(y); torch.logical_or(x, y)
    x.logical_xor(y); x.logical_not(); torch.where(x > y, x, y); torch.where(x > 0, 1.5, y); torch.where(x > 0, 1, 2)
    x.where(y > 0, y); torch.where(condition=x > 0, input=x, other=y); torch.where(x > 0, y > 0, y < 1)
    x.masked_fill(y > 0, -inf); torch.masked_fill(x, y > 0, nan); torch.zeros_like(x); torch.ones_like(x) + y
    torch.full_like(x, 0.1); torch.full_like(x, 2.7, dtype=torch.int8); x.half(); x.bfloat16(); x.float(); x.double()
    x.bool(); x.to(torch.bfloat16).to(x.dtype); x.to(dtype=torch.float16); x.type(torch.bfloat16); x.type_as(y.half())
    x.to(y.bfloat16()); x.clamp(-448, 448).to(torch.float8_e4m3fn); x.clone(); x.contiguous(); x.detach()
    x.nan_to_num().clamp(-1e9, 1e9).int(); x.nan_to_num().clamp(-1e18, 1e18).long(); (x > 0).short()
    x.nan_to_num().clamp(-99, 99).char(); x.nan_to_num().clamp(0, 255).byte()
    x.relu(); torch.relu(x); F.relu(x); nn.ReLU()(x); F.relu6(x); nn.ReLU6()(x); F.hardtanh(x, -2, 0.5)
    F.leaky_relu(x); nn.LeakyReLU(0.2)(x); nn.Identity()(x); nn.Dropout().eval()(x)
    (x * 2).add_(y).clamp_(min=0); F.relu(x - y, inplace=True); nn.LeakyReLU(inplace=True)(x + 0); (x + 0).lt_(y)
"""


@pytest.mark.parametrize(
    "expression", [each.strip() for line in EXACT.strip().splitlines() for each in line.split(";")]
)
def test_exact_calls_give_pytorchs_values(expression):
    function, (x, y) = written(expression), pairs()
    expected = function(x, y)
    assert_same(evaluate(function, x, y), expected)
    assert fb.fuse(function, x, y).dtype == expected.dtype


# Each allows 4 units for a transcendental operation and 1 for a rounding, in units of 2^-23.
ROUNDED = {
    "x.sqrt(); x ** 0.5": 1,
    "x.exp(); torch.log(x); x.tanh(); F.tanh(x); x.erf(); torch.special.erf(x); x.rsqrt(); x ** -0.5": 4,
    "x.sin(); torch.cos(x); (x + 0).sin_(); x.exp2(); torch.special.exp2(x)": 4,
    "x.sigmoid(); F.sigmoid(x); nn.Sigmoid()(x); torch.special.expit(x)": 4,
    "x.log2(); x.log10(); x ** 5; x ** -3; F.silu(x); nn.SiLU()(x); F.hardsigmoid(x); F.hardswish(x)": 6,
    "x.log1p(); x.expm1(); F.elu(x); nn.ELU(0.5)(x)": 12,
    "F.softplus(x); nn.Softplus(2, 10)(x); F.logsigmoid(x); F.mish(x); nn.Mish()(x)": 16,
}


@pytest.mark.parametrize(
    ("expression", "ulps"), [(e, ulps) for line, ulps in ROUNDED.items() for e in line.split("; ")]
)
def test_rounded_calls_are_within_their_bounds(expression, ulps):
    function, (x, y) = written(expression), pairs()
    assert_within(evaluate(function, x, y), function(x.double(), y.double()), ulps)


@pytest.mark.parametrize("expression", ["x ** y", "x.pow(1.25)", "x ** 17", "2 ** x", "torch.pow(0.5, x)", "x ** inf"])
def test_general_powers_have_the_special_cases_of_pow(expression):
    function, (x, y) = written(expression), pairs()
    exact = function(x.double(), y.double())
    # `exp` turns the absolute error of its argument, 5 units of it, into a relative one.
    assert_within(evaluate(function, x, y), exact, 4 + 5 * exact.abs().log().abs().clamp(max=100))


def exact_activation(name, x):
    """The value without cancellation, and its bound: that of the operations plus the rounding of the exponent."""
    x = x.double()
    if name == "gelu":
        return x * torch.special.erfc(-x / math.sqrt(2)) / 2, 12 + 2.5 * x * x * (x < 0)
    exponent = x if name == "silu" else math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)
    return x * exponent.sigmoid(), 6 + 3 * exponent.abs() * (x < 0)


@pytest.mark.parametrize("name", SMOOTH)
def test_activations_keep_their_relative_accuracy_in_the_negative_tail(device, name):
    small = torch.logspace(-30, 0, 64)
    x = torch.cat(
        [torch.linspace(-14, 14, 3960), small, -small, torch.tensor([0, -80, 80, -1e30, 1e30, 3e38, INF, NAN])]
    )
    exact, ulps = exact_activation(name, x)
    torch.testing.assert_close(exact[:-2], SMOOTH[name](x.double())[:-2])
    assert_within(fb.dequantize(fb.fuse(SMOOTH[name], x.to(device))), exact, ulps)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_and_promote_as_in_pytorch(dtype):
    x, y = integers(dtype)
    expressions = """x + y; x - y; x * y; -x; x.abs(); x * 3 + 1; x ** 3; x.square(); x.sign(); x.round(); x.floor();
        x & y; x | 5; x ^ y; ~x; x.bitwise_and(y); x < y; x == 7; x + y > 0; x > 1.5; x / y; x * 0.5; x.clamp(1, 50);
        x.clamp(max=2.5); x.maximum(y); x.relu(); x.char() + y.byte(); x.short(); x.long() * y; x.bool(); x.bfloat16();
        torch.where(x > 1, x, 0.5); x.masked_fill(y > 1, 2.7); x.isfinite(); (x * y) & 127"""
    x, y = torch.broadcast_tensors(x, y)
    for expression in expressions.split(";"):
        function = written(expression.strip())
        assert_same(evaluate(function, x, y), function(x, y))
        assert fb.fuse(function, x, y).dtype == function(x, y).dtype, expression


def test_only_a_cast_rounds():
    x, y = torch.randn(2, 300).bfloat16()
    assert_same(evaluate(lambda a, b: a * b + 0.1, x, y), x.float() * y.float() + 0.1)
    assert_same(evaluate(lambda a, b: (a * b).to(a.dtype) + 0.1, x, y), (x * y).float() + 0.1)
    assert fb.fuse(torch.mul, x, y).dtype == torch.bfloat16


def test_a_0d_tensor_does_not_widen_the_dtype():
    x = torch.randn(5).half()
    assert fb.fuse(torch.mul, x, torch.tensor(2.0)).dtype == torch.float16
    assert fb.fuse(torch.mul, x, torch.tensor([2.0])).dtype == torch.float32


def test_a_cast_to_an_integer_never_leaves_its_range():
    x = torch.tensor([NAN, INF, -INF, -2.9])
    assert evaluate(lambda x: x.int(), x).tolist() == [0, 2**31 - 128, -(2**31), -2]


def test_a_write_in_place_reaches_the_aliases_of_a_value():
    def function(x):
        y = x * 2
        alias, copy = y.float(), y.clone()
        y += 1
        y /= 3
        return alias - copy

    x = torch.randn(9)
    assert_same(evaluate(function, x), function(x))


def test_tensors_broadcast_and_a_qtensor_is_decoded():
    with fb.options(backend="reference"):
        q = fb.quantize(torch.randn(3, 256), "fp8_1x128")
        decoded = fb.dequantize(q)
    rows, mask = torch.randn(2, 3, 1), torch.rand(256) > 0.5
    assert_same(evaluate(lambda q, r, m: q * r * m, q, rows, mask), decoded * rows * mask)
    assert fb.fuse(lambda q, r, m: q * r * m, q, rows, mask).shape == (2, 3, 256)
    assert fb.fuse(F.silu, q).dtype == torch.bfloat16


def test_captured_tensors_become_inputs():
    x, weight, other = torch.randn(4), nn.Parameter(torch.randn(3, 1)), torch.ones(7).half()

    def function(x):
        return (weight * x + weight).type_as(other)

    result = fb.fuse(function, x)
    assert [id(tensor) for tensor in result.tensors] == [id(x), id(weight)]
    assert result.shape == (3, 4)
    assert_same(evaluate(function, x), function(x).detach())


@pytest.mark.parametrize("value", [NAN, INF, -INF, -0.0, 0.0, 1e-45, 1e300])
def test_special_numbers_keep_their_bits(value):
    actual, expected = evaluate(lambda x: x * value, torch.ones(1)), torch.ones(1) * value
    assert actual.isnan() if math.isnan(value) else actual.view(torch.int32) == expected.view(torch.int32)


def test_a_numbers_own_arithmetic_is_pythons():
    x, c = torch.randn(99), 16777217.0  # which f32 rounds to 2^24
    assert_same(evaluate(lambda x: x * (c - 2**24) * (1 / math.sqrt(c)), x), x * (1 / math.sqrt(c)))


# Every operation, on every backend


def integer_program(i, wide, mask, d):
    narrow = (i * 3 + 1 - i.abs()).maximum(-i).minimum(i | 5)
    return torch.where(mask & (wide != 7), ((wide * wide + narrow) ^ ~wide).int() & 0xFFFF, (d * 100).int()) / 2


def test_float_operations_are_exact_on_every_backend(device):
    x, y = pairs()
    assert_same(fb.dequantize(fb.fuse(float_program, x.to(device), y.to(device))), float_program(x, y))


def test_integer_operations_are_exact_on_every_backend(device):
    tensors = [integers(torch.int8)[0], integers(torch.int64)[1], torch.rand(9, 9) > 0.3, torch.randn(9).double()]
    actual = fb.dequantize(fb.fuse(integer_program, *[tensor.to(device) for tensor in tensors]))
    assert_same(actual, integer_program(*tensors[:3], tensors[3].float()))


def test_transcendental_operations_on_every_backend(device):
    def function(x, row):
        result = x.sqrt()
        for i, each in enumerate([torch.exp, torch.log, torch.tanh, torch.erf, torch.sigmoid, torch.rsqrt]):
            result = torch.where(row == i, each(x), result)
        return result

    x = torch.cat([torch.tensor(SPECIAL), torch.randn(200) * 3, 1 + torch.randn(20) / 1000, torch.randn(19) / 1000])
    row = torch.arange(7)[:, None]
    # A GPU's exponential first multiplies by log2(e), whose rounding grows with the argument.
    ulps = 4 + x.abs().clamp(max=100) * ((row == 0) | (row == 4))
    assert_within(fb.dequantize(fb.fuse(function, x.to(device), row.to(device))), function(x.double(), row), ulps)


def test_sin_cos_and_exp2_are_accurate_for_arguments_of_any_size(device):
    def function(x, row):
        return torch.where(row == 0, x.sin(), torch.where(row == 1, x.cos(), x.exp2()))

    anywhere = torch.randint(-(2**31), 2**31, (1500,)).to(torch.int32).view(torch.float32)
    whole = torch.arange(-160.0, 140)
    x = torch.cat([whole, torch.tensor(SPECIAL), next_to_quarter_turns(), anywhere, torch.linspace(-155, 130, 1000)])
    row = torch.arange(3)[:, None]
    actual, exact = fb.dequantize(fb.fuse(function, x.to(device), row.to(device))).cpu(), function(x.double(), row)
    assert_within(actual, exact, 4)
    assert_same(actual[2, : len(whole)], exact[2, : len(whole)])
    tiny = exact.abs() < 1e-35
    assert ((actual - exact).abs() <= 4 * ULP * exact.abs() + 2.0**-149)[tiny].all()
    assert torch.equal(actual[0, x == 0].signbit(), x[x == 0].signbit())


def test_power_on_every_backend(device):
    x, y = pairs()
    exact = x.double() ** y.double()
    actual = fb.dequantize(fb.fuse(torch.pow, x.to(device), y.to(device)))
    assert_within(actual, exact, 4 + 6 * exact.abs().log().abs().clamp(max=100))
