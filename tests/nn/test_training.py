"""Trainable linear layers, against a float64 simulation of each recipe."""

import copy
import pickle

import pytest
import torch
from gemm_check import assert_product
from layer_cases import assert_tracks, converted_names, mlp
from tensors import assert_same_bits, varied
from torch import nn
from torch.utils.checkpoint import checkpoint

import fewbits as fb
from fewbits import _reference

E4M3, E5M2 = fb.Format("e4m3", None), fb.Format("e5m2", None)
# The formats of the input, the weight and the gradient.
FORMATS = {
    "fp8": ("fp8_1x128", "fp8_128x128", "fp8_1x128"),
    "fp8_row": ("fp8_row",) * 3,
    "fp8_tensor": (E4M3, E4M3, E5M2),
    "mxfp8": ("mxfp8",) * 3,
    "int8": ("int8_row", "int8_row", None),
    "fp8_weights": (None, "fp8_128x128", None),
}
DELAYED = fb.Recipe(E4M3, E4M3, E5M2, history=3, margin=1)


def trainable(recipe, device="cpu", **options):
    return fb.convert(nn.Linear(160, 144, device=device), recipe, trainable=True, **options)


def batch(device="cpu", tokens=150):
    return varied(tokens, 160, device=device), varied(tokens, 144, device=device) * 1e-6


def passes(layer, x, gradient, call=None):
    """The result, and the gradients of the input and of each parameter."""
    x = x.detach().requires_grad_()
    result = (layer if call is None else call)(x)
    return result.detach(), *torch.autograd.grad(result, (x, *layer.parameters()), gradient.to(result.dtype))


def assert_passes(layer, x, gradient, formats, scales=(None,) * 3):
    def rounded(role, matrix):
        return matrix if formats[role] is None else _reference.quantize(matrix, formats[role], scales[role])

    result, of_x, of_weight, of_bias = passes(layer, x, gradient)
    weight, bias = layer.weight.detach(), layer.bias.detach()
    assert_product(result, rounded(0, x), rounded(1, weight), bias)
    assert_product(of_x, rounded(2, gradient), rounded(1, weight.mT))
    assert_product(of_weight, rounded(2, gradient.mT), rounded(0, x.mT))
    assert_product(of_bias[None], torch.ones_like(x[None, :, 0]), gradient.mT)


@pytest.mark.parametrize("recipe", FORMATS)
def test_all_three_products_follow_the_recipe(real_device, recipe):
    assert_passes(trainable(recipe, real_device), *batch(real_device), FORMATS[recipe])


def test_delayed_scales_come_from_earlier_steps(real_device):
    layer, seen = trainable(DELAYED, real_device), []
    for factor in (1, 8, 0.5, 0.25, 0.125, 1):
        x, gradient = (each * factor for each in batch(real_device))
        maxima = torch.stack([each.detach().abs().max() for each in (x, layer.weight, gradient)])
        known = torch.stack(seen[-3:] or [maxima]).amax(0)
        scales = [amax * (2 / top) for amax, top in zip(known, (448, 448, 57344), strict=True)]
        assert_passes(layer, x, gradient, FORMATS["fp8_tensor"], scales)
        seen.append(maxima)
    assert torch.equal(layer.state_dict()["amax_history"][0], torch.stack(seen[-3:], 1))


@pytest.mark.parametrize("factor", [0.25, 100])
def test_delayed_scales_do_not_saturate_in_evaluation(real_device, factor):
    layer, (x, gradient) = trainable(DELAYED, real_device), batch(real_device)
    passes(layer, x, gradient)
    maxima = [each.detach().abs().max() for each in (x * max(factor, 1), layer.weight, gradient)]
    scales = [amax * (2 / top) for amax, top in zip(maxima, (448, 448, 57344), strict=True)]
    assert_passes(layer.eval(), x * factor, gradient, FORMATS["fp8_tensor"], scales)


@pytest.mark.parametrize("before", ["evaluation", "forward", "zero", "infinity", "empty", "meta"])
def test_what_records_no_magnitude_leaves_a_step_its_own_scales(before):
    layer, (x, gradient) = trainable("fp8_delayed", "meta" if before == "meta" else "cpu"), batch()
    if before in ("evaluation", "forward", "meta"):
        with torch.set_grad_enabled(before != "evaluation"):
            layer(x.to(layer.weight.device) * 0.01)
        layer.load_state_dict(layer.state_dict())
        layer.to_empty(device="cpu").reset_parameters()
    elif before == "empty":
        passes(layer, *batch(tokens=0))
    else:
        passes(layer, x, gradient * 0 + (before == "infinity" and torch.inf))
    maxima = [each.detach().abs().max() for each in (x, layer.weight, gradient)]
    scales = [amax * (1 / top) for amax, top in zip(maxima, (448, 448, 57344), strict=True)]
    for _ in range(4):
        assert_passes(layer, x, gradient, FORMATS["fp8_tensor"], scales)
    assert layer._filled


def test_a_trainable_layer_may_be_batch_invariant():
    layer, x = trainable("fp8"), batch()[0]
    with torch.no_grad(), fb.options(batch_invariant=True):
        assert_same_bits(layer(x[7:8]), layer(x)[7:8])


def test_the_history_is_saved_and_survives_casts():
    layer, twin, (x, gradient) = trainable(DELAYED), trainable(DELAYED), batch()
    passes(layer, x * 3, gradient * 3)
    history = layer.state_dict()["amax_history"].clone()
    with torch.no_grad():
        layer(x * 100)  # evaluation leaves no trace
    twin.load_state_dict(layer.state_dict())
    assert_same_bits(copy.deepcopy(layer).bfloat16().state_dict()["amax_history"], history)
    for ours, theirs in zip(passes(twin, x, gradient), passes(layer, x, gradient), strict=True):
        assert_same_bits(ours, theirs)
    layer.load_state_dict({"bias": torch.zeros(144)}, strict=False)
    assert layer.amax_history.any()
    layer.load_state_dict(nn.Linear(160, 144).state_dict())
    assert not layer.state_dict()["amax_history"].any()
    with pytest.raises(RuntimeError, match=r"amax_history must be \(1, 3, 1024\)"):
        trainable("fp8_delayed").load_state_dict(twin.state_dict())


@pytest.mark.parametrize("recipe", ["fp8", "fp8_tensor", "fp8_delayed", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_broken_gradient_reaches_the_optimiser_and_nothing_later(real_device, recipe, fault):
    layer, (x, gradient) = trainable(recipe, real_device), batch(real_device)
    expected = passes(layer, x, gradient)
    _, of_x, of_weight, of_bias = passes(
        layer, x, gradient.index_put((torch.tensor(5), torch.tensor(7)), x.new_tensor(fault))
    )
    assert not (of_x[5].isfinite().any() or of_weight[7].isfinite().any() or of_bias[7].isfinite())
    assert all(each.isfinite().all() for each in layer.state_dict().values())
    for ours, theirs in zip(passes(layer, x, gradient), expected, strict=True):
        assert ours.isfinite().all() and (recipe == "nvfp4" or torch.equal(ours, theirs))


def test_nvfp4_gradients_are_reproducible_and_average_to_those_of_unrounded_gradients(real_device):
    generator = torch.Generator(real_device)
    layer, (x, gradient) = trainable("nvfp4", real_device, generator=generator), batch(real_device)
    runs = []
    for seed in (0, *range(32)):
        generator.manual_seed(seed)
        runs.append(passes(layer, x, gradient)[1:3])
    assert all(map(torch.equal, runs[0], runs[1])) and not any(map(torch.equal, runs[1], runs[2]))
    weight = _reference.exact(_reference.quantize(layer.weight.detach().mT, layer.recipe.weight))
    signs = torch.tensor([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1.0], device=real_device)
    two = torch.tensor([[1, 1], [1, -1.0]], device=real_device)
    rotation = signs[:, None] * torch.kron(torch.kron(two, two), torch.kron(two, two)) / 4
    turned = [
        (nn.functional.pad(each.mT, (0, 10)).unflatten(1, (-1, 16)) @ rotation).flatten(1) for each in (gradient, x)
    ]
    exact = (
        gradient.double() @ weight.mT,
        turned[0].double() @ _reference.exact(_reference.quantize(turned[1], "nvfp4")).mT,
    )
    for samples, expected in zip(zip(*runs[1:], strict=True), exact, strict=True):
        one, mean = (samples[0] - expected).norm(), (torch.stack(samples).mean(0) - expected).norm()
        # Unbiased errors shrink as the square root of 32. A block's scale is rounded, so its largest may be clipped.
        assert one < 0.2 * expected.norm() and mean < 1.25 * one / 32**0.5


@pytest.mark.parametrize("recipe", ["fp8", "fp8_delayed", "nvfp4"])
@pytest.mark.parametrize("way", ["checkpoint", "reentrant", "compile", "pickle"])
def test_other_ways_to_run_give_the_same_bits(real_device, recipe, way):
    layer = trainable(recipe, real_device)
    twin = pickle.loads(pickle.dumps(layer))
    torch.compiler.reset()
    call = {
        "checkpoint": lambda x: checkpoint(twin, x, use_reentrant=False),
        "reentrant": lambda x: checkpoint(twin, x, use_reentrant=True),
        "compile": torch.compile(twin, fullgraph=True, backend="aot_eager"),
        "pickle": twin,
    }[way]
    for step in range(2):  # whose gradients accumulate
        x, gradient = batch(real_device)
        for each in (layer, call):
            torch.manual_seed(step)
            each(x.clone().requires_grad_()).backward(gradient)
    for ours, theirs in zip(twin.parameters(), layer.parameters(), strict=True):
        assert_same_bits(ours.grad, theirs.grad)
    for ours, theirs in zip(twin.state_dict().values(), layer.state_dict().values(), strict=True):
        assert_same_bits(ours, theirs)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["fp8", "fp8_delayed"])
def test_inductor_gives_the_same_gradients(recipe):
    layer, (x, gradient) = trainable(recipe, "cuda"), batch("cuda")
    passes(layer, x, gradient)
    twin = copy.deepcopy(layer)
    call = torch.compile(twin, fullgraph=True)
    for ours, theirs in zip(passes(twin, x * 0.5, gradient, call), passes(layer, x * 0.5, gradient), strict=True):
        assert_same_bits(ours, theirs)
    assert all(map(torch.equal, twin.state_dict().values(), layer.state_dict().values()))


def test_autocast_keeps_master_weights_and_their_gradients_wide(real_device):
    layer, (x, gradient) = trainable("fp8", real_device), batch(real_device)
    result, *gradients = passes(
        layer, x.view(3, 50, -1), gradient.view(3, 50, -1), torch.autocast(real_device.type, torch.bfloat16)(layer)
    )
    assert result.dtype == torch.bfloat16 and {each.dtype for each in gradients} == {torch.float32}
    assert_tracks(gradients[1], gradient.mT @ x)


@pytest.mark.parametrize("recipe", ["fp8", "fp8_delayed", "nvfp4"])
def test_no_tokens_give_gradients_of_zero(recipe):
    result, of_x, *others = passes(trainable(recipe), *batch(tokens=0))
    assert (result.shape, of_x.shape) == ((0, 144), (0, 160)) and not any(each.any() for each in others)


@pytest.mark.parametrize(("recipe", "share"), [("fp8", 0.52), ("fp8_delayed", 0.51), ("nvfp4", 0.29)])
def test_activations_are_saved_quantized(recipe, share):
    layer, x, sizes = trainable(recipe).bfloat16(), batch(tokens=256)[0].bfloat16(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.nbytes), None.__eq__):
        layer(x)
    assert sum(sizes) - layer.weight.nbytes <= share * x.nbytes


def test_a_model_keeps_its_parameters_learns_and_can_then_be_frozen():
    model, x, target = mlp(), torch.randn(64, 160), torch.randn(64, 48)
    before = dict(model.named_parameters())
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    fb.convert(model, "fp8", trainable=True)
    assert list(model.state_dict()) == list(before) and all(
        before[name] is each for name, each in model.named_parameters()
    )
    for _ in range(30):
        loss = (model(x) - target).square().mean()
        optimiser.zero_grad(), loss.backward(), optimiser.step()
    assert loss < 0.1
    with torch.no_grad():
        expected = model(x)
        assert converted_names(fb.convert(model, "fp8")) == ["0", "2"]
        assert_same_bits(model(x), expected)


def test_transposed_and_tied_weights_train():
    from transformers.pytorch_utils import Conv1D

    model = nn.Sequential(nn.Embedding(144, 160), Conv1D(160, 160), nn.Linear(160, 144))
    model[2].weight = model[0].weight
    twin, tokens = fb.convert(copy.deepcopy(model), "fp8", trainable=True), torch.randint(144, (50,))
    assert all(isinstance(layer, fb.nn.TrainableLinear) for layer in twin[1:])
    for each in (model, twin):
        each(tokens).square().mean().backward()
    for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
        assert_tracks(ours.grad, theirs.grad)


def test_a_second_derivative_raises():
    layer, x = trainable("fp8"), batch()[0].requires_grad_()
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fb.convert(mlp(), "fp8_delayed"), "must come with trainable=True"),
        (lambda: fb.convert(fb.convert(mlp()), trainable=True), "layer '0' has lost its master weights"),
        (lambda: trainable("fp8", generator=torch.Generator()), "training that rounds at random"),
        (lambda: trainable("fp8")(torch.ones(2, 80)), "a last axis of 160"),
        (lambda: fb.Recipe("fp8_row", "fp8_row", "fp8_row", history=4), "all three formats must then be"),
        (lambda: fb.Recipe(E4M3, E4M3, E5M2, margin=1), "must come with a history"),
        (lambda: fb.Recipe(E4M3, E4M3, E5M2, history=-1), "history is -1"),
        (lambda: fb.Recipe("nvfp4", "nvfp4", hadamard=True), "needs formats for activations and gradients"),
        (lambda: fb.Recipe("mxfp8", "mxfp8", fb.Format("e4m3", (1, 48))), "gradient is e4m3"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
