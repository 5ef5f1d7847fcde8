"""`quantize` with an activation's derivative, against float64 autograd."""

import pytest
import torch
import torch.nn.functional as F
from fusion_cases import ACTIVATIONS, written
from tensors import assert_same_bits, varied

import fewbits as fb

PAIR = ("fp8_1x128", "fp8_1x128")


def exact_gradient(gradient, function, first, *others):
    first = first.double().requires_grad_()
    return torch.autograd.grad(function(first, *(each.double() for each in others)), first, gradient.double())[0]


def assert_rounded(made, exact, error):
    """e4m3 is off by at most 2^-4 of a value, or 2^-10 of its scale. Each of the matrix's rows is one block."""
    bound = error + (exact.abs() + error) * 2.0**-4 + made.scale.double() * 2.0**-10
    assert ((fb.dequantize(made).double() - exact).abs() <= bound * (1 + 2.0**-20)).all()


def assert_gradient(made, exact, error):
    assert_rounded(made[0], exact, error)
    assert_rounded(made[1], exact.mT, error.mT)
    assert ((made[2] - exact.sum(0)).abs() <= (error + len(exact) * 2.0**-24 * exact.abs()).sum(0)).all()


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_both_copies_and_the_sums_are_of_the_argument_s_gradient(device, name):
    """A slope has two terms below 1, each good to 1.5e-6 of itself."""
    gradient, before = (varied(24, 64, device=device, dtype=torch.bfloat16) for _ in range(2))
    before[0, :8] = torch.tensor([0, -0.0, 14, -14, 100, -100, 1e30, -1e30])
    made = fb.quantize(gradient, PAIR, derivative=fb.fuse(ACTIVATIONS[name], before), sums=True)
    assert_gradient(made, exact_gradient(gradient, ACTIVATIONS[name], before), 3e-6 * gradient.double().abs())


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_slope_is_that_of_glu(name):
    gradient, before = varied(1, 4096, device="cpu"), torch.linspace(-20, 20, 4096)[None].requires_grad_()
    (expected,) = torch.autograd.grad(fb.glu(before, torch.ones(1, 4096), activation=name), before, gradient)
    derivative = fb.fuse(ACTIVATIONS[name], before.detach())
    assert torch.equal(fb.quantize(gradient, PAIR, derivative=derivative, sums=True)[2], expected[0])


@pytest.mark.parametrize(
    "expression",
    [
        "x.abs() ** 1.5",
        "F.relu(x) ** 1.5",
        "(x / 2) ** 20",
        "2 ** x",
        "x.sin() * torch.exp2(x / 4) + 4 * torch.cos(3 * x)",
        "(x * x + 1) ** (x / 4)",
        "F.relu(x).sqrt()",
        "x.abs()",
        "F.logsigmoid(x)",
        "x.clamp(-1, 2) + 2 * x.clamp(min=0) + 4 * x.clamp_max(1) + 8 * x.clamp_min(-2)",
        "x.clamp(-y, y) + 2 * y.clamp(min=x + 1) + 4 * x.clamp_max(2 * y) + 8 * y.clamp(max=x - 2)",
        "torch.maximum(x, y) + 2 * torch.minimum(x, -x) + 4 * torch.max(2 * y, x)",
        "F.relu6(2 * x) + 4 * F.hardtanh(x) + F.hardsigmoid(x) + F.hardswish(x) + F.leaky_relu(x)",
        "x + (x.round() - x).detach()",
        "F.silu(x.detach()) * x",
        "((z := x * 2).detach().clamp_(-1, 1), z * 3)[1]",
        "((z := x * 2), (w := z.detach()), z.mul_(3), w + x)[3]",
        "x * y.detach() + F.mish(x) + F.softplus(x) + F.elu(x) + torch.log1p(x * x)",
    ],
)
def test_special_points_and_detach_have_the_slopes_of_autograd(device, expression):
    """A power is exp(y * log(x)), whose argument is below 28 here and good to a few units of 2^-24."""
    x, function = torch.arange(-4, 4, 0.5, device=device)[None], written(expression)
    ones = torch.ones_like(x)
    slopes = fb.quantize(ones, (PAIR[0], None), derivative=fb.fuse(function, x, ones), sums=True)[2]
    torch.testing.assert_close(slopes.double(), exact_gradient(ones, function, x, ones)[0], rtol=2**-16, atol=0)


def test_no_grad_hides_a_slope_and_an_autograd_function_is_refused():
    def straight_through(x):
        y = 2 * x
        with torch.no_grad():
            step = x.round() - x
            y.clamp_(-1, 1)
        return x + step + y

    class Rounded(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, gradient: gradient)

    x, ones = torch.linspace(-3, 3, 16)[None], torch.ones(1, 16)
    with torch.inference_mode():
        slopes = fb.quantize(ones, (PAIR[0], None), derivative=fb.fuse(straight_through, x), sums=True)[2]
    assert torch.equal(slopes.double(), exact_gradient(ones, straight_through, x)[0]) and (slopes == 3).all()
    rounded = fb.fuse(lambda x: Rounded.apply(x), x)
    assert torch.equal(fb.dequantize(rounded), x.round())
    with pytest.raises(ValueError, match=r"autograd\.Function"):
        fb.quantize(ones, PAIR[0], derivative=rounded)


def test_the_gradient_and_the_function_may_have_tensors_and_numbers_of_their_own(device):
    gradient, gate, up = (varied(24, 64, device=device) for _ in range(3))
    kept, bias = torch.rand(24, 64, device=device) < 0.8, varied(64, device=device)

    def function(gate, bias, up):
        return F.silu(0.5 * (gate + bias)) * up

    dropped = fb.fuse(lambda gradient, kept: torch.where(kept, gradient * 1.25, 0.0), gradient, kept)
    made = fb.quantize(dropped, PAIR, derivative=fb.fuse(function, gate, bias, up), sums=True)
    exact = exact_gradient(gradient.double() * kept * 1.25, function, gate, bias, up)
    assert_gradient(made, exact, 3e-6 * (gradient.double() * up).abs())  # as above, and under ten roundings more


def test_one_format_takes_any_shape_and_compiles():
    gradient, before = varied(2, 12, 64, device="cpu"), varied(2, 12, 64, device="cpu")

    def call(gradient, before):
        return fb.quantize(gradient, PAIR[0], derivative=fb.fuse(lambda x: F.gelu(x) + x.detach(), before))

    assert_rounded(call(gradient, before), exact_gradient(gradient, F.gelu, before), 3e-6 * gradient.double().abs())
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    assert_same_bits(compiled(gradient, before), call(gradient, before))


@pytest.mark.parametrize(
    ("derivative", "error", "message"),
    [
        (lambda: "gelu", TypeError, "derivative is a str; it must be a fuse"),
        (lambda: fb.fuse(lambda x: F.gelu(x)), TypeError, "derivative is a fuse whose function takes 1 more"),
        (lambda: fb.fuse(lambda x: (x, x), torch.ones(4, 8)), TypeError, "must return one tensor"),
        (lambda: fb.fuse(F.gelu, torch.ones(4, 9)), ValueError, r"derivative has shape \(4, 9\)"),
        (lambda: fb.fuse(torch.mul, torch.ones(8), torch.ones(4, 8)), ValueError, r"tensors\[0\] has shape \(8,\)"),
        (lambda: fb.fuse(torch.sigmoid, torch.ones(4, 8).int()), TypeError, r"tensors\[0\] is torch.int32"),
    ],
)
def test_bad_derivatives_are_named(derivative, error, message):
    derivative = derivative()
    with pytest.raises(error, match=message):
        fb.quantize(torch.ones(4, 8), PAIR, derivative=derivative)
