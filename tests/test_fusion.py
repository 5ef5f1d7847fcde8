"""`fuse`: what each call computes, when a trace is reused, what is refused, and `torch.compile`."""

import functools
import math
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fewbits as fb
from fewbits._fusion import fused, inline
from fewbits._program import flatten, load, number

INF, NAN = math.inf, math.nan
ULP = 2.0**-23
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, -2.5, 2.0, -3.0, 1e-20, -1e-20, 3e38, -3e38, INF, -INF, NAN]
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


SMOOTH = {"silu": F.silu, "gelu": nn.GELU(), "gelu_tanh": functools.partial(F.gelu, approximate="tanh")}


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


def float_program(x, y):
    chosen = torch.where((x < y) ^ (y <= -1) | (x == 2), (x + y).abs().clamp(0.25, 1e30), -(x - y) * 0.3)
    rounded = torch.where(x > 1, y.half().float(), y.bfloat16().float())
    small = (x * 8).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    return torch.where(y > 2.5, x.floor() + small, torch.where(y < -2.75, x.round(), chosen / rounded))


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


def test_power_on_every_backend(device):
    x, y = pairs()
    exact = x.double() ** y.double()
    actual = fb.dequantize(fb.fuse(torch.pow, x.to(device), y.to(device)))
    assert_within(actual, exact, 4 + 6 * exact.abs().log().abs().clamp(max=100))


# When a trace is reused

FACTOR = 2.0


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor, self.act = factor, nn.ReLU()

    def forward(self, x):
        return self.act(x) * self.factor

    def method(self, x):
        return x * self.factor


class Multiplier:
    factor = 1.0

    def __call__(self, x):
        return x * self.factor


def times_global(x):
    return x * FACTOR


def times(x, factor=1.0, *, more=1.0):
    return x * factor * more


def holders():
    """Functions that multiply by a number held in some way, each with the means to change it."""
    cell, space, items, table = 1.0, types.SimpleNamespace(inner=types.SimpleNamespace(factor=1.0)), [1.0], {"a": 1.0}
    module, multiplier, tensor = Scaled(1.0), Multiplier(), torch.ones(())
    partial, listed = functools.partial(times, factor=1.0), nn.ModuleList([module])

    def set_cell(value):
        nonlocal cell
        cell = value

    def default(x, factor=1.0):
        return x * factor

    def keyword(x, *, factor=1.0):
        return x * factor

    def aliased(x):
        alias = module
        return x * alias.factor

    def imports(x):
        import sys

        return x * sys.modules[__name__].FACTOR

    def attribute(owner, name="factor"):
        return functools.partial(setattr, owner, name)

    def set_global(value):
        globals()["FACTOR"] = value

    provable = {
        "closure": (lambda x: x * cell, set_cell),
        "nested": (lambda x: (lambda: x * cell)(), set_cell),
        "global": (times_global, set_global),
        "helper": (lambda x: F.relu(times_global(x)), set_global),
        "default": (default, lambda value: setattr(default, "__defaults__", (value,))),
        "keyword": (keyword, lambda value: keyword.__kwdefaults__.update(factor=value)),
        "partial": (partial, lambda value: partial.keywords.update(factor=value)),
        "attribute": (lambda x: x * space.inner.factor, attribute(space.inner)),
        "list": (lambda x: x * items[0], functools.partial(items.__setitem__, 0)),
        "dict": (lambda x: x * table["a"], functools.partial(table.__setitem__, "a")),
        "module": (module, attribute(module)),
        "called module": (lambda x: module(x.float()), attribute(module)),
        "method": (module.method, attribute(module)),
        "object": (multiplier, attribute(multiplier)),
    }
    return provable, {
        "alias": (aliased, attribute(module)),
        "getattr": (lambda x: x * getattr(module, "factor", 0), attribute(module)),
        "indexed": (lambda x: listed[0].method(x), attribute(module)),
        "sequential": (nn.Sequential(module), attribute(module)),
        "get": (lambda x: x * table.get("a"), functools.partial(table.__setitem__, "a")),
        "import": (imports, set_global),
        "item": (lambda x: x * tensor.item(), tensor.fill_),
        "tensor": (lambda x: x * (tensor + 0), tensor.fill_),
    }


@pytest.mark.parametrize("name", [name for group in holders() for name in group])
def test_a_changed_number_gives_the_new_result_from_the_same_text(name):
    provable, others = holders()
    (function, change), x, texts = (provable | others)[name], torch.ones(1), set()
    for value in (2.0, 3.0, 2.0, 1, 0.0, -0.0, 5):
        change(value)
        assert repr(evaluate(function, x).item()) == repr(function(x).item())
        texts.add(fb.fuse(function, x).text)
    assert len(texts) == 1


@pytest.mark.parametrize("name", holders()[0])
def test_an_unchanged_function_is_traced_once(name, monkeypatch):
    first = fb.fuse(holders()[0][name][0], torch.ones(3))
    monkeypatch.setattr(fused, "trace", None)
    second = fb.fuse(holders()[0][name][0], torch.ones(5, 7))
    assert (second.text, second.numbers, second.shape) == (first.text, first.numbers, (5, 7))


def test_branches_exponents_and_callees_are_followed():
    x = torch.randn(9)
    for c, act in [(2, F.relu), (3, F.relu), (-1, F.relu), (-1, torch.abs), (2, nn.Hardtanh()), (2, nn.Hardtanh(0, 2))]:

        def function(x):
            return act(x**c if c > 0 else x + c)  # noqa: B023

        assert_same(evaluate(function, x), function(x))


def test_a_modules_options_and_hooks_are_followed():
    x, gelu = torch.randn(9), nn.GELU()
    exact = evaluate(gelu, x)
    gelu.approximate = "tanh"
    approximate = evaluate(gelu, x)
    assert not torch.equal(exact, approximate)
    gelu.register_forward_hook(lambda module, args, result: -result)
    assert_same(evaluate(gelu, x), -approximate)


def test_a_function_with_effects_runs_each_time():
    x, source, count = torch.ones(1), iter([2, 3]), 0

    def counting(x):
        nonlocal count
        count += 1
        return x * count

    assert [evaluate(lambda x: x * next(source), x).item() for _ in range(2)] == [2, 3]
    assert [evaluate(counting, x).item() for _ in range(2)] == [1, 2]


def test_the_type_of_a_number_or_tensor_is_part_of_the_key():
    i = torch.ones(2, dtype=torch.int8)
    cases = [(i, 1), (i, 1.0), (i.bool(), True), (i.bool(), 1), (i.half(), 1)]
    assert [fb.fuse(functools.partial(times, factor=c, more=True), x).dtype for x, c in cases] == [
        (x * c).dtype for x, c in cases
    ]


def test_numbers_are_read_by_fuse_and_tensors_by_the_operation():
    x, c = torch.ones(2), 2.0
    lazy = fb.fuse(lambda x: x * c, x)
    c = 3.0
    x.fill_(5)
    with fb.options(backend="reference"):
        assert fb.dequantize(lazy).tolist() == [10, 10]


# Epilogues, and what is refused


def test_an_epilogue_takes_its_accumulators_first():
    epilogue = fb.fuse(lambda g, u, bias: (F.relu(g) * u + bias, (u > 0.5)), torch.ones(4).half())
    assert (epilogue.accumulators, epilogue.dtypes) == (2, (torch.float32, torch.bool))
    results = inline(epilogue.text, [load(place, "f32") for place in (7, 8, 9)], [number(3)])
    leaves = [{step.constant for step in flatten([each]) if step.op in ("load", "number")} for each in results]
    assert leaves == [{7, 8, 9}, {8, 3}]
    assert fb.fuse(F.gelu).accumulators == fb.fuse(nn.SiLU()).accumulators == 1


@pytest.mark.parametrize(
    ("function", "count", "message"),
    [
        (lambda a, b: a * b, 1, "q is a fuse whose function takes 1 more argument"),
        (F.silu, 0, "q is a fuse whose function takes 1 more argument"),
        (lambda a: (a, -a), 1, "q is a fuse whose function returns a tuple"),
    ],
)
def test_an_epilogue_is_refused_as_an_operand(function, count, message):
    lazy = fb.fuse(function, *[torch.ones(4)] * count)
    with pytest.raises(TypeError, match=message):
        fb.dequantize(lazy)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("torch.sin(x)", "sin: it is not one of the elementwise calls"),
        ("x.sum()", "sum"),
        ("x @ y", "matmul"),
        ("x // 2", "floor"),
        ("x[0]", "__getitem__"),
        ("x / x.shape[0]", "shape"),
        ("len(x)", "__len__"),
        ("torch.cat([x, y])", "cat"),
        ("F.softmax(x, 0)", "softmax"),
        ("torch.ops.aten.relu(x)", "relu"),
        ("x.max()", "max: it is elementwise only between two tensors"),
        ("torch.max(x, 0)", "max: .* not elementwise"),
        ("x.round(decimals=1)", "round: .*decimals"),
        ("x.div(y, rounding_mode='floor')", "div: rounding_mode"),
        ("F.gelu(x, approximate='fast')", "gelu: .*approximate"),
        ("F.dropout(x)", "dropout: it is random"),
        ("x.to('cpu')", "to: it is given a device"),
        ("x.to(torch.float8_e5m2)", "to: it cannot round"),
        ("x * 1j", "mul.*complex"),
        ("x.byte() > 300", "300 is outside the range of torch.uint8"),
        ("x.int() ** y.int()", "pow.*exponent"),
        ("(x > 0) - (y > 0)", "sub.*bool"),
        ("x if x > 0 else y", "__bool__: control flow"),
        ("max(x, y)", "__bool__: control flow"),
        ("y * x.item()", "item: control flow"),
        ("y * float(x)", "__float__"),
        ("x.add_(1)", "add_: it writes in place to an input"),
        ("x.__imul__(2)", "mul.*in place to an input"),
        ("x.float().relu_()", "relu_: it writes in place to an input"),
        ("nn.SiLU(inplace=True)(x)", "silu: it writes in place to an input"),
        ("torch.ones(4).mul_(x)", "mul_: it writes in place to an input"),
        ("torch.add(x, 1, out=y)", "add: out is given"),
        ("x.__setitem__(y > 0, 1)", "__setitem__"),
    ],
)
def test_what_cannot_be_traced_is_named(expression, message):
    with pytest.raises(ValueError, match=f"fuse cannot trace .*{message}"):
        fb.fuse(written(expression), torch.ones(4), torch.ones(4))


def test_bad_arguments_are_named():
    x, kept = torch.ones(4), []
    with pytest.raises(TypeError, match="function is a Tensor; it must be callable"):
        fb.fuse(x, x)
    with pytest.raises(TypeError, match=r"tensors\[1\] is a float"):
        fb.fuse(torch.mul, x, 2.0)
    with pytest.raises(TypeError, match=r"tensors\[0\] has dtype torch.float8_e4m3fnuz"):
        fb.fuse(torch.neg, x.to(torch.float8_e4m3fnuz))
    with pytest.raises(ValueError, match=r"shapes \(4,\), \(2, 3\); they must broadcast"):
        fb.fuse(torch.mul, x, torch.ones(2, 3))
    with pytest.raises(TypeError, match="function returned None"):
        fb.fuse(lambda x: kept.append(x), x)
    with pytest.raises(ValueError, match="kept from the trace of another fuse"):
        fb.fuse(lambda x: x + kept[0], x)


# torch.compile


@pytest.fixture
def compiled():
    torch.compiler.reset()
    return functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


def test_a_fuse_written_inside_a_compiled_function_equals_eager(compiled, real_device):
    act, weight = nn.GELU(), torch.randn(128, device=real_device)

    def model(x, up, c):
        def function(g, u):
            y = act(g).to(g.dtype) * weight
            y += 1 / c
            return torch.where(u > 0, y, -INF).clamp(min=-c) * F.leaky_relu(u) ** 2

        return fb.quantize(fb.fuse(function, x, up), "fp8_1x128")

    fast = compiled(model, dynamic=True)
    for rows, c in [(3, 3.0), (17, 3.0), (17, 0.7)]:
        x, up = torch.randn(2, rows, 128, device=real_device).bfloat16()
        actual, expected = fast(x, up, c), model(x, up, c)
        assert torch.equal(actual.data.view(torch.uint8), expected.data.view(torch.uint8))
        assert torch.equal(actual.scale, expected.scale)


@pytest.mark.parametrize("name", ["closure", "global", "partial", "module", "method", "object", "tensor"])
def test_compiled_code_follows_a_changed_number(compiled, name):
    provable, others = holders()
    (function, change), x = (provable | others)[name], torch.randn(5)
    fast = compiled(lambda x: fb.dequantize(fb.fuse(function, x)))
    with fb.options(backend="reference"):
        for value in (2.0, 3.0, 0.1):
            change(value)
            assert_same(fast(x), function(x))


def test_compiled_code_gets_the_text_of_eager_code(compiled):
    def describe(x, y, q):
        made = [
            fb.fuse(float_program, x, y),
            fb.fuse(torch.mul, x, q),
            fb.fuse(F.silu, q),
            fb.fuse(lambda a, b: (a, b)),
            fb.fuse(lambda a, c=0.5: a * c * y, x),
            fb.fuse(functools.partial(F.gelu, approximate="tanh"), x),
            fb.fuse(SMOOTH["gelu"], x),
            fb.fuse(torch.Tensor.abs, x),
        ]
        return x + 1, [(each.text, each.numbers, each.shape, each.dtypes, each.accumulators) for each in made]

    arguments = (*pairs(), fb.QTensor.empty((2, 512), "fp8_row"))
    assert compiled(describe)(*arguments)[1] == describe(*arguments)[1]


def test_a_fuse_may_be_passed_into_compiled_code(compiled):
    x, fast = torch.randn(5), compiled(lambda lazy: fb.dequantize(lazy))
    with fb.options(backend="reference"):
        for c in (2.0, 3.0):
            assert_same(fast(fb.fuse(functools.partial(times, factor=c), x)), x * c)


def test_inductor_keeps_special_numbers(compiled):
    def model(x, y):
        lazy = fb.fuse(lambda a, b: torch.where(a > b, a * -0.0, NAN).masked_fill(b > 1, -INF), x, y)
        return fb.dequantize(lazy)

    x, y = torch.randn(2, 64)
    with fb.options(backend="reference"):
        assert torch.equal(compiled(model, backend="inductor")(x, y).view(torch.int32), model(x, y).view(torch.int32))


def test_a_captured_parameter_does_not_lose_its_gradient_silently(compiled):
    weight = nn.Parameter(torch.ones(4))

    def model(x):
        return fb.dequantize(fb.fuse(lambda x: x * weight, x))

    for run in (model, compiled(model)):
        with fb.options(backend="reference"), pytest.raises(NotImplementedError, match="no backward pass"):
            run(torch.ones(4)).sum().backward()


@pytest.mark.parametrize("strict", [False, True])
def test_a_module_that_fuses_can_be_exported(strict):
    class Model(Scaled):
        def forward(self, x):
            return fb.dequantize(fb.fuse(lambda x: self.act(x) * self.factor, x))

    x = torch.randn(5)
    with fb.options(backend="reference"):
        assert_same(torch.export.export(Model(0.37), (x,), strict=strict).module()(x), x.relu() * 0.37)


def test_a_graph_break_inside_the_function_changes_nothing(compiled):
    def function(x):
        y = x * 2
        torch._dynamo.graph_break()
        return y + 1

    x = torch.randn(5)
    with fb.options(backend="reference"):
        assert_same(compiled(lambda x: fb.dequantize(fb.fuse(function, x)), fullgraph=False)(x), x * 2 + 1)


def test_compiled_code_names_what_cannot_be_traced(compiled):
    with pytest.raises(Exception, match="fuse cannot trace sin"):
        compiled(lambda x: fb.dequantize(fb.fuse(lambda x: x.sin(), x)))(torch.ones(4))
    with pytest.raises(ValueError, match="add_: it writes in place to an input"):
        compiled(lambda x: fb.dequantize(fb.fuse(lambda x: x.add_(1), x)), fullgraph=False)(torch.ones(4))
