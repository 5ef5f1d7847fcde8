"""Gradients of trainable and of frozen experts, against float64, and the product that is grouped along K."""

import copy
import itertools
import pickle
from dataclasses import replace

import offline
import planning
import pytest
import torch
import torch.nn.functional as F
from gemm_check import assert_product, multiplies_in_fp8
from layer_cases import AFFINE
from planning import planned_by
from tensors import assert_same_bits, operand
from torch.utils.checkpoint import checkpoint

import fewbits as fb
from fewbits import _reference
from fewbits._kernels.problems import NOTHING_TO_DO, Gemm
from fewbits._ops.core import backends
from fewbits._ops.gemm import backward
from fewbits._ops.gemm.backward import grouped_wgrad
from fewbits._ops.moe.backward import activation_gradient, route_of, sum_by_expert
from fewbits._ops.moe.routing import combine
from fewbits.nn._recipes import TRAINING, as_recipe
from tests.nn.test_experts import custom, experts_of, interleaved, small_model

KINDS = {
    "blocks": ("fp8_1x128", "fp8_1x128"),
    "tensor": (fb.Format("e5m2", None), "fp8_tensor"),
    "mxfp8": ("mxfp8", "mxfp8"),
    "nvfp4": ("nvfp4", "nvfp4"),
    "plain": (torch.bfloat16, torch.bfloat16),
}


def assert_along_k(kinds, device, rows, columns, ends):
    x, w = (
        operand(size, ends[-1] + 128, kind=kind, device=device)
        for size, kind in zip((rows, columns), kinds, strict=True)
    )
    left, right = _reference.exact(x), _reference.exact(w)
    if kinds[0] != "nvfp4":  # whose elements have no NaN
        (x if isinstance(x, torch.Tensor) else x.data).view(torch.uint8)[:, -128:] = 0xFF
    torch.full((len(ends), rows, columns), torch.nan, device=device)  # freed at once
    result = grouped_wgrad(x, w, torch.tensor(ends, dtype=torch.int32, device=device), torch.float32)
    for matrix, (first, end) in zip(result, itertools.pairwise([0, *ends]), strict=True):
        assert_product(matrix, left[:, first:end], right[:, first:end], narrow=multiplies_in_fp8(x, w))
        assert first < end or not matrix.any()


@pytest.mark.parametrize("kinds", KINDS)
def test_each_group_sums_its_own_range_of_k(device, kinds):
    rows, columns = (300, 200) if device.type == "cuda" else (70, 20)
    assert_along_k(KINDS[kinds], device, rows, columns, [0, 128, 128, 896, 1152])


def test_the_reference_sums_ranges_of_k_too():
    with fb.options(backend="reference"):
        assert_along_k(KINDS["blocks"], "cpu", 5, 3, [128, 128, 384])


def test_empty_groups_are_zero_whatever_the_scales(device):
    x, w = (operand(20, 128, kind=kind, device=device) for kind in KINDS["tensor"])
    x.scale.fill_(torch.nan)
    assert not grouped_wgrad(x, w, torch.zeros(3, dtype=torch.int32, device=device), torch.float32).any()


def test_each_experts_rows_are_summed(device):
    rows = torch.randint(-8, 9, (384, 80), device=device).bfloat16()
    sums = sum_by_expert(rows, torch.tensor([256, 256, 384], dtype=torch.int32, device=device))
    assert torch.equal(sums, torch.stack([each.float().sum(0) for each in rows.split([256, 0, 128])]))


def test_a_combine_takes_padded_rows(device):
    _, index, weights = (each.to(device) for each in routed(7)[:3])
    route, x = route_of(index, 4), torch.randn(7, 64, device=device).round()
    weights = (weights * 8).round()
    expected = x * torch.where((index >= 0) & (index < 4), weights, 0).sum(1, keepdim=True)
    assert torch.equal(combine(route.gather(x), route.places, weights, torch.float32), expected)


def along_k_problem(kinds):
    problems, (x, w) = (
        [],
        (planning.operand((rows, 8192), kind) for rows, kind in zip((1536, 2048), kinds, strict=True)),
    )
    with planning.afresh(), planned_by(Gemm, lambda p, _: problems.append(p) or NOTHING_TO_DO):
        grouped_wgrad(x, w, planning.operand((2,), torch.int32), torch.bfloat16)
    return problems[0]


def spills(target, problem):
    plan = backends.plan_on(problem, target, "hopper" if target.is_hopper else "portable")
    return offline.spills_in_main_loops(*offline.checked_kernels(target, plan))


@pytest.mark.triton
@pytest.mark.parametrize(("name", "kinds"), [("sm90", "blocks"), ("sm120", "nvfp4"), ("gfx1201", "tensor")])
def test_the_kernel_compiles(compiler, name, kinds):
    assert compiler(spills, offline.TARGETS[name], along_k_problem(KINDS[kinds])) == 0


def routed(count=150):
    """Expert 0 has more than 128 rows and expert 2 none. Token 1 has no expert, and so its NaNs must reach nothing."""
    index = torch.stack([torch.zeros(count), torch.tensor([1, 3, 3, -1, 4])[torch.arange(count) % 5]], 1).long()
    x, weights, gradient = torch.randn(count, 64), torch.rand(count, 2), torch.randn(count, 64) * 1e-4
    index[1:2], x[1:2], gradient[1:2] = -1, torch.nan, torch.nan
    return x, index, weights.masked_fill((index < 0) | (index > 3), torch.nan), gradient


def passes(layer, x, index, weights, gradient, call=None):
    """The result, and the gradients of the input, the routing weights and each parameter."""
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    layer.zero_grad()
    result = (layer if call is None else call)(x, index, weights)
    result.backward(gradient.to(result.dtype))
    return [result.detach(), x.grad, weights.grad, *(each.grad for each in layer.parameters() if each.requires_grad)]


def simulated(product, activation, parameters, x, index, weights, gradient):
    """What `passes` gives, from PyTorch's autograd in float64. `product` takes a number, the rows and their experts."""
    x, weights = (each.double().nan_to_num().requires_grad_() for each in (x, weights))
    token, choice = torch.cat([(index == expert).nonzero() for expert in range(4)]).unbind(1)
    owners = index[token, choice]
    rows = product(1, activation(product(0, x[token], owners)), owners)
    result = torch.zeros_like(x).index_add(0, token, rows * weights[token, choice, None])
    return [result.detach(), *torch.autograd.grad(result, (x, weights, *parameters), gradient.double())]


def rounded(matrix, format, scale=None):
    return matrix if format is None else _reference.exact(_reference.quantize(matrix.float(), format, scale))


def by_owner(rows, stack, owners):
    return torch.cat([rows[owners == expert] @ matrix.mT for expert, matrix in enumerate(stack)])


class Simulated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, owners, recipe):
        ctx.given = x, weight, owners, recipe
        return by_owner(rounded(x, recipe.activation), Simulated.stack(weight, recipe), owners)

    @staticmethod
    def stack(weight, recipe):
        """One delayed scale serves all the experts."""
        if recipe.history:
            return rounded(weight, recipe.weight)
        return [rounded(matrix, recipe.weight) for matrix in weight]

    @staticmethod
    def backward(ctx, gradient):
        x, weight, owners, recipe = ctx.given

        def columns(rows, format):
            parts = [F.pad(part.mT, (0, -len(part) % 128)) for part in (rows[owners == i] for i in range(4))]
            joined = torch.cat(parts, 1)
            if recipe.hadamard:
                signs = rows.new_tensor([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])
                two = rows.new_tensor([[1, 1], [1, -1]])
                rotation = signs[:, None] * torch.kron(torch.kron(two, two), torch.kron(two, two)) / 4
                joined = (joined.unflatten(1, (-1, 16)) @ rotation).flatten(1)
            return rounded(joined, format).split([part.shape[1] for part in parts], 1)

        pairs = zip(columns(gradient, recipe.gradient), columns(x, recipe.activation), strict=True)
        of_x = by_owner(rounded(gradient, recipe.gradient), Simulated.stack(weight.mT, recipe), owners)
        return of_x, torch.stack([a @ b.mT for a, b in pairs]), None, None


def assert_agree(results, expected, quantizes):
    """Sums in float32 are off by some hundred times 2^-24.

    Where they are then quantized, an error e moves e / s of the values by a whole step s, which is sqrt(e * s) in all.
    A step is at most 2^-1, or 2^-2 in FP8, where a GPU's narrow sums have e = 2^-10 and three of them meet in a slope.
    """
    limit = (2.0**-5 if results[0].is_cuda else 2.0**-8) if quantizes else 2.0**-16
    errors = [float((a.cpu() - b).norm() / b.norm()) for a, b in zip(results, expected, strict=True)]
    assert all(error < limit for error in errors), errors
    assert all(a.shape == b.shape for a, b in zip(results, expected, strict=True))
    assert not any(results[i].cpu()[expected[i] == 0].any() for i in range(3)), "padding has a result or a gradient"


def new_experts(gate=None, **layout):
    module = custom(gate, **layout)
    for parameter in module.parameters():
        parameter.data.normal_().mul_(torch.tensor([0.1, 0.05, 0.3, 0.2]).view(-1, *[1] * (parameter.ndim - 1)))
    return module


def assert_trains(original, recipe, device):
    layer, given = fb.convert(copy.deepcopy(original).to(device), recipe, trainable=True), routed()
    assert type(layer) is fb.nn.TrainableExperts
    assert layer.state_dict().keys() - {"amax_history"} == original.state_dict().keys()
    original.double()

    def product(number, rows, owners):
        name = "down_proj" if number else "gate_up_proj" if original.has_gate else "up_proj"
        weight = getattr(original, name).mT if original.is_transposed else getattr(original, name)
        result = Simulated.apply(rows, weight, owners, as_recipe(recipe, True))
        return result + getattr(original, f"{name}_bias")[owners] if original.has_bias else result

    activation = original._apply_gate if original.has_gate else original.act_fn
    results = passes(layer, *(each.to(device) for each in given))
    expected = simulated(product, activation, list(original.parameters()), *given)
    assert_agree(results, expected, layer.recipe.activation is not None)
    assert not any(each[2].any() for each in results[3:]), "the empty expert has a gradient"


@pytest.mark.parametrize("recipe", [*TRAINING, "int8", "fp8_weights"])
def test_every_product_follows_the_recipe(real_device, recipe):
    recipe = replace(as_recipe(recipe, True), stochastic=False)
    assert_trains(new_experts(has_bias=True), recipe, real_device)


@pytest.mark.parametrize(
    "make",
    [
        lambda: new_experts(has_gate=False, is_transposed=True, has_bias=True),
        lambda: new_experts(interleaved),
        lambda: experts_of(small_model("gpt_oss")),
    ],
    ids=["gateless", "interleaved", "gpt_oss"],
)
def test_any_layout_trains(real_device, make):
    assert_trains(make(), "fp8_weights", real_device)


def test_an_activations_slope_is_that_of_autograd():
    def function(a, b):
        smooth = F.gelu(a) + F.gelu(b, approximate="tanh") * torch.erf(a) - F.logsigmoid(a) / (b * b + 1).sqrt()
        smooth = smooth + (a.abs() / 2) ** 1.5 + b * a.detach()
        return smooth + F.softplus(b) * F.relu(a) + b.clamp(-1, 1) + torch.rsqrt(a * a + 1) + F.elu(a) + a.floor()

    a, b = (each.flatten()[:, None] for each in torch.meshgrid(*[torch.arange(-4, 4.25, 0.25)] * 2, indexing="ij"))
    ones, exact = torch.ones_like(a), [each.double().requires_grad_() for each in (a, b)]
    result = activation_gradient(fb.fuse(function), (a, b), ones, ones, (slice(0, 1), slice(1, 2)))
    expected = torch.cat(torch.autograd.grad(function(*exact).sum(), exact), 1)
    # Some dozens of roundings of terms up to 4, and the slope of the error of gelu's polynomial.
    torch.testing.assert_close(result.double(), expected, rtol=0, atol=2.0**-16)


def test_delayed_scales_have_a_history_for_each_product():
    layer = fb.convert(new_experts(), replace(TRAINING["fp8_delayed"], history=2), trainable=True)
    x, index, weights, gradient = routed()
    first = passes(layer, x, index, weights, gradient)[0]
    clipped = passes(layer, x * 8, index, weights, gradient)[0]
    history = layer.state_dict()["amax_history"]
    assert history[0, 0].tolist() == [x.nan_to_num().abs().max() * factor for factor in (1, 8)]
    assert history[:, 1, 1].tolist() == [each.abs().max() for each in layer.parameters()] and history.all()
    assert passes(layer, x * 8, index, weights, gradient)[0].norm() > 2 * clipped.norm() > first.norm()


@pytest.mark.parametrize(
    ("recipe", "way"),
    [("nvfp4", "checkpoint"), ("fp8_delayed", "reentrant"), ("fp8", "compile"), ("fp8_delayed", "compile")],
)
def test_other_ways_to_run_give_the_same_bits(real_device, recipe, way):
    layer = fb.convert(new_experts(has_bias=True).to(real_device), recipe, trainable=True)
    twin = copy.deepcopy(layer)
    torch.compiler.reset()
    call = torch.compile(twin, fullgraph=True, backend="aot_eager")
    if way != "compile":
        call = lambda *given: checkpoint(twin, *given, use_reentrant=way == "reentrant")  # noqa: E731
    given, results = [each.to(real_device) for each in routed()], []
    for module, function in ((layer, None), (twin, call)):
        torch.manual_seed(0)
        results.append([*passes(module, *given, function), *module.state_dict().values()])
    for ours, theirs in zip(*results, strict=True):
        assert_same_bits(ours, theirs)


def test_no_tokens_give_gradients_of_zero():
    layer = fb.convert(new_experts(has_bias=True), "fp8", trainable=True)
    assert not any(each.any() for each in passes(layer, *routed(0)))


def test_a_model_trains_under_autocast_and_is_then_frozen(real_device):
    model, ids = small_model("gpt_oss", real_device), torch.randint(64, (2, 12), device=real_device)
    plain, recipe = copy.deepcopy(model), replace(TRAINING["fp8"], skip=(*fb.Recipe.skip, "self_attn"))
    model = pickle.loads(pickle.dumps(fb.convert(model, recipe, trainable=True)))
    optimiser, losses = torch.optim.Adam(experts_of(model).parameters(), 3e-3), []
    for _ in range(4):
        optimiser.zero_grad()
        for half in ids.split(1):
            with torch.autocast(real_device.type, torch.bfloat16):
                losses.append(model(half, labels=half).loss)
            losses[-1].backward()
        optimiser.step()
    assert sum(losses[-2:]) < 0.9 * sum(losses[:2])
    plain.load_state_dict(model.state_dict())
    frozen, expected = (experts_of(fb.convert(each, recipe)) for each in (model, plain))
    assert type(frozen) is fb.nn.Experts and not hasattr(frozen, "recipe")
    for ours, theirs in zip(frozen.state_dict().values(), expected.state_dict().values(), strict=True):
        assert_same_bits(ours, theirs)


def assert_passes_gradients(layer, activation, device, scales=None):
    given, first = routed(), layer.gate_up if isinstance(layer.gate_up, tuple) else (layer.gate_up,)
    given[0].nan_to_num_()  # `moe` gives a scale for the tensor to all the tokens
    stacks = torch.cat([_reference.exact(each) for each in first], 1), _reference.exact(layer.down)
    biases = [each.detach().double().requires_grad_() for each in layer.parameters() if each.requires_grad]

    def product(number, rows, owners):
        to = layer.hidden_format if number else layer.input_format
        if isinstance(to, fb.Calibrated):
            values = rounded(rows.detach(), "fp8_row", scales[owners, 0])
        else:
            values = rounded(rows.detach(), to)
        result = by_owner(rows + (values - rows).detach(), stacks[number], owners)
        return result + biases[number][owners] if biases else result

    expected, given = simulated(product, activation, biases, *given), [each.to(device) for each in given]
    results = passes(layer.to(device), *given)
    assert_agree(results, expected, layer.input_format is not None)
    with torch.no_grad():
        assert_same_bits(results[0], layer(*given[:3]))
    return given, results


@pytest.mark.parametrize("recipe", ["fp8", "fp8_tensor", "mxfp4_weights", "nvfp4_weights", AFFINE])
def test_gradients_pass_through_frozen_experts(real_device, recipe):
    original = new_experts(has_bias=True)
    assert_passes_gradients(fb.nn.Experts.from_float(original, recipe), original._apply_gate, real_device)


def test_frozen_experts_may_be_gateless_and_compile(real_device):
    layer = fb.nn.Experts.from_float(new_experts(has_gate=False, has_bias=True), "fp8")
    given, results = assert_passes_gradients(layer, F.gelu, real_device)
    torch.compiler.reset()
    compiled = passes(layer, *given, torch.compile(layer, fullgraph=True, backend="aot_eager"))
    for ours, theirs in zip(compiled, results, strict=True):
        assert_same_bits(ours, theirs)


def test_frozen_experts_are_decoded_in_slabs_and_may_be_calibrated(real_device, monkeypatch):
    monkeypatch.setattr(backward, "SCRATCH", 1)
    weights = (fb.quantize(0.1 * torch.randn(4, *shape), "fp8_128x128") for shape in ((320, 64), (64, 160)))
    scales = torch.tensor([0.01, 0.02, 0.03, 0.05]).view(4, 1, 1)
    formats = dict.fromkeys(("input_format", "hidden_format"), fb.Calibrated("fp8_tensor", scale=scales))
    layer = fb.nn.Experts(*weights, **formats, limit=1.0, alpha=1.7, up_offset=1.0)

    def activation(both):
        gate, up = both[:, :160].clamp(max=1), both[:, 160:].clamp(-1, 1)
        return gate * torch.sigmoid(1.7 * gate) * (up + 1)

    assert_passes_gradients(layer, activation, real_device, scales)
