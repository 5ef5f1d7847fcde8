"""Layers whose activations have given scales, as checkpoints bring them."""

import copy
import pickle

import pytest
import torch
from gemm_check import assert_product

import fewbits as fb
from fewbits import _reference

E, H, I = 3, 64, 32  # noqa: E741
DIVIDING = fb.Format("e2m1", (1, 16), scale="e4m3", divide_global=True)
AFFINE = fb.Format("int8", None, zero_point=True)
# The format of the weights, and that of the activations with a different value for each expert.
CASES = {
    "fp8": ("fp8_row", "fp8_tensor", {"scale": [0.003, 0.011, 0.7]}),
    "nvfp4": ("nvfp4", "nvfp4", {"global_scale": [0.0003, 0.002, 0.09]}),
    "dividing": (DIVIDING, DIVIDING, {"global_scale": [3000.0, 700.0, 11.0]}),
    "affine": ("int8_row", AFFINE, {"scale": [0.01, 0.03, 0.2], "zero_point": [-7, 0, 20]}),
}


def calibrated(case, device, expert=None):
    _, format, given = CASES[case]
    parts = {name: torch.tensor(values, device=device).view(E, 1, 1) for name, values in given.items()}
    return fb.Calibrated(format, **{name: part if expert is None else part[expert] for name, part in parts.items()})


def linear(case, device="cpu", expert=0):
    weight = fb.quantize(torch.randn(48, H, device=device), CASES[case][0])
    return fb.nn.Linear(weight, activation=calibrated(case, device, expert)), (torch.randn(5, H, device=device),)


def experts(case, device="cpu", expert=None):
    gate_up, down = [
        fb.quantize(torch.randn(E, *shape, device=device) / 8, CASES[case][0]) for shape in ((2 * I, H), (H, I))
    ]
    to = calibrated(case, device, expert)
    index = torch.tensor([[2, 0], [1, -1], [0, 1], [2, 1], [E, 2]], device=device)
    inputs = torch.randn(5, H, device=device), index, torch.rand(5, 2, device=device)
    return fb.nn.Experts(gate_up, down, input_format=to, hidden_format=to), inputs


@pytest.mark.parametrize("case", CASES)
def test_a_linear_layer_uses_the_given_parameters(real_device, case):
    layer, (x,) = linear(case, real_device)
    to = calibrated(case, real_device, 0)
    given = {name: getattr(to, name).view(()) for name in CASES[case][2]}
    assert_product(layer(x), _reference.quantize(x, to.format, **given), layer.weight.qtensor)
    assert isinstance(layer.activation, fb.Calibrated) and "(calibrated)" in repr(layer)


@pytest.mark.parametrize("case", CASES if torch.cuda.is_available() else ["fp8", "dividing"])
def test_each_expert_uses_its_own_parameters(device, case):
    layer, (x, index, weights) = experts(case, device)
    expected = torch.zeros_like(x)
    for expert in range(E):
        to, own = calibrated(case, device, expert), torch.where(index == expert, index, -1)
        expected += fb.moe(x, layer.gate_up, layer.down, own, weights, input_format=to, hidden_format=to)
    # The same codes meet the same weights, so only the order of a few float32 operations differs. Another
    # expert's parameters would be off by a percent or more.
    assert (layer(x, index, weights) - expected).abs().max() <= 2.0**-16 * expected.abs().max()


@pytest.mark.parametrize("make", [linear, experts])
@pytest.mark.parametrize("case", ["fp8", "dividing", "affine"])
def test_the_parameters_are_held_as_the_weights_are(make, case):
    layer, inputs = make(case)
    expected, state = layer(*inputs), copy.deepcopy(layer.state_dict())
    emptied = copy.deepcopy(layer).to("meta").to_empty(device="cpu")
    for buffer in emptied.buffers():
        buffer.zero_()
    emptied.load_state_dict(state)
    assigned = copy.deepcopy(layer).to("meta")
    assigned.load_state_dict(state, assign=True)
    cast = copy.deepcopy(layer).half().type(torch.bfloat16)
    for other in (emptied, assigned, cast, pickle.loads(pickle.dumps(layer))):
        assert torch.equal(other(*inputs), expected)


@pytest.mark.parametrize("make", [linear, experts])
def test_calibrated_layers_compile_whole(real_device, make):
    layer, inputs = make("fp8" if make is experts else "dividing", real_device)
    torch.compiler.reset()
    compiled = torch.compile(
        layer, fullgraph=True, dynamic=True, backend="inductor" if inputs[0].is_cuda else "aot_eager"
    )
    assert torch.equal(compiled(*inputs), layer(*inputs))


def test_a_number_is_saved_too_and_a_state_never_loses_it_silently():
    weight = fb.quantize(torch.randn(8, H), "fp8_row")
    first, second = [fb.nn.Linear(weight, activation=fb.Calibrated("fp8_tensor", scale=s)) for s in (0.5, 0.25)]
    second.load_state_dict(first.state_dict())
    assert second.activation.scale == 0.5
    dynamic = fb.nn.Linear(weight, activation="fp8_tensor")
    with pytest.raises(RuntimeError, match=r"cannot load 'activation\.scale'"):
        dynamic.load_state_dict(first.state_dict(), strict=False)
    with pytest.raises(RuntimeError, match=r"Missing.*activation\.scale"):
        first.load_state_dict(dynamic.state_dict())


def test_parameters_that_fit_no_batch_are_refused():
    layer, inputs = experts("fp8")
    with pytest.raises(ValueError, match=r"activation\.scale has shape \(5, 1\)"):
        fb.nn.Linear(layer.down[0], activation=fb.Calibrated("fp8_row", scale=torch.ones(5, 1)))
    wrong = fb.Calibrated("fp8_tensor", scale=torch.ones(E + 1, 1, 1))
    with pytest.raises(ValueError, match=r"hidden_format\.scale has shape \(4, 1, 1\).*\(3, 1, 1\)"):
        fb.nn.Experts(layer.gate_up, layer.down, hidden_format=wrong)
    with pytest.raises(ValueError, match=r"input_format\.scale has shape \(4, 1, 1\)"):
        fb.moe(inputs[0], layer.gate_up, layer.down, *inputs[1:], input_format=wrong)


def test_explain_gives_the_first_product_with_parameters_by_expert(device):
    layer, (x, index, weights) = experts("fp8", device)
    arguments = fb.moe, x, layer.gate_up, layer.down, index, weights
    by_expert, dynamic = [fb.explain(*arguments, input_format=to) for to in (layer.input_format, "fp8_row")]
    assert by_expert.reason == dynamic.reason
