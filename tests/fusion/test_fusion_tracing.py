"""How `fuse` traces: when a trace is reused, what is refused, and torch.compile."""

import functools
import types

import pytest
import torch
import torch.nn.functional as F
from fusion_cases import (
    INF,
    NAN,
    SMOOTH,
    assert_same,
    evaluate,
    float_program,
    pairs,
    written,
)
from torch import nn

import fewbits as fb
from fewbits._fusion import fused, inline
from fewbits._ir import flatten, load, number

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
        ("torch.tan(x)", "tan: it is not one of the elementwise calls"),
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
    with pytest.raises(Exception, match="fuse cannot trace tan"):
        compiled(lambda x: fb.dequantize(fb.fuse(lambda x: x.tan(), x)))(torch.ones(4))
    with pytest.raises(ValueError, match="add_: it writes in place to an input"):
        compiled(lambda x: fb.dequantize(fb.fuse(lambda x: x.add_(1), x)), fullgraph=False)(torch.ones(4))


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_a_compiled_epilogue_may_capture_its_only_tensor_on_any_device(where):
    gain = torch.ones(8, dtype=torch.bfloat16, device=where)

    def describe():
        fused = fb.fuse(lambda acc: torch.where(acc > 0, acc * gain, gain).clamp(max=gain))
        return fused.text, fused.dtypes

    assert torch.compile(describe, fullgraph=True, backend="eager")() == describe()
