"""`moe`. Its GEMMs and its routing have tests of their own, so these are about how it joins them."""

import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from tensors import OperatorCalls, assert_same_bits, operand, poisoned, varied

import fewbits as fb
from fewbits import _reference
from fewbits._formats import as_format
from fewbits._ops.glu import glu_epilogue
from fewbits._ops.moe import api as module
from fewbits._reference.operations import combine_rows, sort_pairs

FP8 = {"input_format": "fp8_1x128", "hidden_format": "fp8_1x128"}
GPT_OSS = {"limit": 0.75, "alpha": 1.702, "up_offset": 1.0}


def layer(tokens, device, kind="fp8_128x128", dtype=torch.bfloat16, experts=3, choices=2, hidden=160, inner=128):
    """The positional arguments. Some choices are of no expert, and have NaN for a weight."""

    def weight(rows, depth):
        values = varied(experts, rows, depth, device=device) * depth**-0.5
        return values.to(kind) if isinstance(kind, torch.dtype) else _reference.quantize(values, kind)

    index = torch.randint(-1, experts + 1, (tokens, choices), device=device)
    index[:1, 0] = 0
    weights = torch.rand(tokens, choices, device=device).masked_fill((index < 0) | (index >= experts), torch.nan)
    x = varied(tokens, hidden, device=device, dtype=dtype)
    return x, weight(2 * inner, hidden), weight(hidden, inner), index, weights


def biases(down):
    experts, hidden, inner = down.shape
    return {
        "gate_up_bias": torch.randn(experts, 2 * inner, device=down.device),
        "down_bias": torch.randn(experts, hidden, device=down.device),
    }


def assert_moe(result, x, gate_up, down, index, weights, **options):
    """Holds a result in float32 to the twin, element by element.

    A product of depth K is off by (4 sqrt(K) + 4) 2^-24 of the sum of its terms' sizes, as `assert_product` explains,
    which is below 2^-18 here. With that sum S for the gate and for up, and an activation that is at most |gate| with a
    slope of at most 1.2, a hidden value is off by 2.2 times 2^-18 of S * (S + up_offset), and a few units in its last
    place. The second product adds 2^-18 more, so 2^-16 of the layer run on sizes covers it all.
    """
    expected = _reference.moe(x, gate_up, down, index, weights, **options)
    sizes = [_reference.exact(each).abs() for each in (x, gate_up, down)]
    added = {name: value.abs() for name, value in options.items() if "bias" in name}
    size = _reference.moe(*sizes, index, weights.abs(), activation="relu", up_offset=1.0, **added)
    assert result.dtype == torch.float32 and result.shape == expected.shape
    assert ((result - expected).abs() <= 2.0**-16 * size).all()


def step_by_step(x, gate_up, down, index, weights, input_format=None, hidden_format=None):
    """The same GEMMs, with the routing in plain PyTorch."""
    places, offs = sort_pairs(index, len(down))
    tokens = places.flatten().argsort(stable=True) // index.shape[1]
    rows = (x if input_format is None else fb.quantize(x, input_format))[tokens]
    inner = down.shape[2]
    pair, epilogue = (gate_up[:, :inner], gate_up[:, inner:]), glu_epilogue("silu", None, 1.0, 0.0)
    hidden = fb.grouped_gemm(rows, pair, offs, epilogue=epilogue, to=hidden_format or x.dtype)
    return combine_rows(fb.grouped_gemm(hidden, down, offs, to=x.dtype), places, weights).to(x.dtype)


def test_every_element_matches_float64(device):
    given = layer(5, device, dtype=torch.float32)
    options = GPT_OSS | biases(given[2])
    out = poisoned(160, 5, device=device, dtype=torch.float32).T
    assert fb.moe(*given, **options, out=out) is out
    assert_moe(out, *given, **options)


@pytest.mark.parametrize("inner", [40, 96, 192, 131])
def test_a_scale_block_may_straddle_gate_and_up(real_device, inner):
    x, gate_up, *rest = given = layer(9, real_device, dtype=torch.float32, inner=inner)
    assert_moe(fb.moe(*given), *given)
    gate, up = module.as_pair(gate_up)
    assert (gate.data.data_ptr(), up.data.data_ptr()) == (gate_up.data.data_ptr(), gate_up.data[0, inner].data_ptr())
    assert_same_bits(fb.moe(x, (gate, up), *rest), fb.moe(*given))


@pytest.mark.parametrize(
    "format", ["fp8_tensor", "fp8_row", "mxfp4", "nvfp4", fb.Format("uint4", (8, 32), zero_point=True)], ids=str
)
def test_the_halves_of_any_format_keep_their_values(format):
    fused = fb.QTensor.cat([operand(1, 24, 33, kind=format, device="cpu")] * (1 if format == "fp8_tensor" else 2))
    halves = [_reference.dequantize(half) for half in module.as_pair(fused)]
    assert_same_bits(torch.cat(halves, 1), _reference.dequantize(fused))


def test_a_layer_in_fp8_is_its_steps(device):
    given = layer(6, device)
    assert_same_bits(fb.moe(*given, **FP8), step_by_step(*given, **FP8))


@pytest.mark.parametrize(
    ("kind", "activations"),
    [("fp8_row", "fp8_row"), ("fp8_tensor", "fp8_tensor"), (torch.bfloat16, None)],
    ids=str,
)
def test_layers_in_other_formats_are_their_steps(real_device, kind, activations):
    given = layer(6, real_device, kind)
    formats = {"input_format": activations, "hidden_format": activations}
    assert_same_bits(fb.moe(*given, **formats), step_by_step(*given, **formats))


def test_given_scales_serve_the_input_and_the_hidden_values(real_device):
    given = layer(6, real_device, "fp8_tensor")
    scale = torch.tensor(0.125, device=real_device)
    formats = dict.fromkeys(FP8, fb.Calibrated("fp8_tensor", scale=scale))
    assert_same_bits(fb.moe(*given, **formats), step_by_step(*given, **formats))


@pytest.mark.parametrize("tokens", [16, 700])
def test_a_larger_layer_follows_the_twin(real_device, tokens):
    given = layer(tokens, real_device, experts=16, choices=4, hidden=512, inner=256)
    result, expected = fb.moe(*given, **FP8), _reference.moe(*given, **FP8)
    assert_same_bits(result, step_by_step(*given, **FP8))
    # Two roundings to bfloat16 are 0.3% rms. Hopper's sums move about one hidden value in 100 by a step of 9%.
    assert (result - expected).norm() < (0.02 if result.is_cuda else 0.005) * expected.norm()


def test_x_may_be_quantized_or_fused_and_the_result_may_have_a_format(real_device):
    x, *rest = layer(7, real_device)
    expected = fb.moe(x, *rest, **FP8)
    assert_same_bits(fb.moe(fb.quantize(x, "fp8_1x128"), *rest, hidden_format="fp8_1x128"), expected)
    assert_same_bits(fb.moe(fb.fuse(lambda half: 2 * half, x / 2), *rest, **FP8), expected)
    for to in (as_format("fp8_1x128"), fb.Calibrated("fp8_tensor", scale=0.25)):
        result = fb.moe(x.float(), *rest, **FP8, to=to)
        assert_same_bits(result, fb.quantize(fb.moe(x.float(), *rest, **FP8), to))
    assert_same_bits(fb.moe(x, *rest, **FP8, out=x), expected)


def test_a_fused_activation_may_have_a_gate_or_none(real_device):
    x, gate_up, down, *routing = given = layer(7, real_device, dtype=torch.float32)
    assert_moe(fb.moe(*given, activation=fb.fuse(lambda g, u: F.relu(g) * u)), *given, activation="relu")
    up = gate_up[:, 128:]
    result = fb.moe(x, up, down, *routing, activation=fb.fuse(lambda u: F.relu(u).square()))
    assert_moe(result, x, fb.QTensor.cat([up, up], 1), down, *routing, activation="relu")


def ones(device, gate=1.0):
    """Experts that turn a row of ones into `gate` for the gate and up, and pass one hidden value on."""
    gate_up, down = torch.zeros(2, 256, 128, device=device), torch.zeros(2, 128, 128, device=device)
    gate_up[..., 0], down[..., 0] = gate, 1
    return fb.quantize(gate_up, "fp8_128x128"), fb.quantize(down, "fp8_128x128")


def test_a_padding_expert_adds_nothing(device):
    x, index = torch.ones(2, 128, device=device), torch.tensor([[0, -1], [-1, -1]], device=device, dtype=torch.int32)
    result = fb.moe(x, *ones(device, 3), index, torch.full((2, 2), 0.5, device=device), activation="relu", **FP8)
    # Each of the five scales is within 2^-24 of what makes its block exact, and is used twice at most.
    torch.testing.assert_close(result[0], torch.full_like(result[0], 4.5), rtol=2.0**-19, atol=0)
    assert not result[1].any()


@pytest.mark.parametrize(("options", "expected"), [({}, 99.99546), ({"alpha": 1.702, "up_offset": 1.0}, 110.0)])
def test_the_clamp_of_swiglu_is_applied(device, options, expected):
    x, index = torch.ones(1, 128, device=device), torch.ones(1, 1, device=device, dtype=torch.int64)
    result = fb.moe(x, *ones(device, 20), index, x[:, :1], limit=10, **options, **FP8)
    torch.testing.assert_close(result, torch.full_like(x, expected), rtol=2.0**-19, atol=0)


@pytest.mark.parametrize("to", [None, "fp8_1x128", "fp8_tensor"])
def test_no_tokens_give_no_rows(device, to):
    assert fb.moe(*layer(0, device), **FP8, to=to).shape == (0, 160)


def test_tokens_that_choose_no_expert_give_zeros(device):
    x, gate_up, down, index, weights = layer(3, device)
    assert not fb.moe(x, gate_up, down, index * 0 + 3, weights, **FP8, **biases(down)).any()


def test_each_intermediate_is_freed_once_it_has_been_read():
    seen, alive = [], []

    def watching(function):
        def call(rows, *args, **kwargs):
            alive.append([each() is not None for each in seen])
            seen.append(weakref.ref(rows))
            return function(rows, *args, **kwargs)

        return mock.patch.object(module, function.__name__, call)

    with watching(module.grouped_gemm), watching(module.combine):
        fb.moe(*layer(4, "cpu"), **FP8)
    assert alive == [[], [False], [False, False]]


def test_explain_names_every_kernel(device):
    explanation = fb.explain(fb.moe, *layer(4, device), **FP8)
    first, *products, last = explanation.kernel.split(" + ")
    assert (first, len(products), last) == ("dispatch", 2, "combine")
    assert explanation.backend != "reference" and explanation.tiles
    assert fb.explain(fb.moe, *layer(0, device), **FP8).backend == "none"


def test_the_reference_backend_agrees():
    given = layer(5, "cpu", dtype=torch.float32)
    with fb.options(backend="reference"):
        assert_moe(fb.moe(*given), *given)


@pytest.mark.parametrize(("inner", "formats"), [(128, FP8), (96, {"input_format": "fp8_tensor"})])
def test_one_compiled_graph_serves_every_token_count(real_device, inner, formats):
    def run(*given):
        return fb.moe(*given, **formats, limit=7.0, to="fp8_1x128")

    torch._dynamo.reset()
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 17, 600):
        given = layer(tokens, real_device, inner=inner)
        with torch._dynamo.config.patch(error_on_recompile=True):
            result, expected = compiled(*given), run(*given)
        assert_same_bits(result, expected)
        assert result.scale.stride() == expected.scale.stride()


def test_the_operators_keep_their_promises():
    x, *rest = layer(5, "cpu")
    rest[2].clamp_(0, 2)  # rows that no pair has are not written, so they would differ between runs
    with OperatorCalls() as calls:
        fb.moe(x, *rest[:3], rest[3].nan_to_num())
    routing = [(operator, args) for operator, args in calls if "moe" in operator.name()]
    assert len(routing) == 2
    for operator, args in routing:
        torch.library.opcheck(operator, args)


def test_a_gradient_through_quantized_experts_is_refused_and_not_dropped():
    x, *rest = layer(3, "cpu")
    with pytest.raises(NotImplementedError, match="has no backward pass"):
        fb.moe(x.requires_grad_(), *rest).sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [16, 256])
def test_a_graph_follows_new_routing(tokens):
    x, gate_up, down, index, weights = given = layer(tokens, "cuda", experts=2, choices=1)
    index.copy_(torch.arange(tokens)[:, None] % 2)
    weights.fill_(0.5)
    fb.moe(*given, **FP8)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fb.moe(*given, **FP8)
    for first_group in (0, tokens - 1, tokens // 2):
        index.copy_(torch.randperm(tokens)[:, None] >= first_group)
        x.normal_()
        graph.replay()
        assert_same_bits(result, step_by_step(x, gate_up, down, index, weights, **FP8))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x is a list"),
        ({"x": torch.ones(2, 2, 160)}, ValueError, r"x has shape \(2, 2, 160\); it must be \[T, 160\]"),
        ({"x": torch.ones(4, 160, device="meta")}, ValueError, "x is on meta"),
        ({"gate_up": torch.ones(3, 128, 160)}, ValueError, r"gate_up has shape .* \(3, 256, 160\)"),
        ({"gate_up": (torch.ones(3, 128, 160), None)}, TypeError, r"gate_up\[1\] is a NoneType"),
        ({"down": torch.ones(160, 128)}, ValueError, r"down has shape \(160, 128\); it must be \[E, H, I\]"),
        ({"index": torch.ones(4, 2)}, TypeError, "index has dtype torch.float32"),
        ({"index": torch.ones(4, 0, dtype=torch.int32)}, ValueError, r"index has shape \(4, 0\)"),
        ({"index": torch.ones(4, 129, dtype=torch.int32)}, ValueError, "k from 1 to 128"),
        ({"weights": torch.ones(4, 3)}, ValueError, r"weights has shape \(4, 3\)"),
        ({"down_bias": torch.ones(160)}, ValueError, r"down_bias has shape \(160,\)"),
        ({"hidden_format": "fp7"}, ValueError, "hidden_format is 'fp7'"),
        ({"hidden_format": fb.Format("e4m3", (1, 24))}, ValueError, "hidden_format is e4m3"),
        ({"gate_up": (torch.ones(3, 128, 160), torch.ones(3, 128, 160).half())}, TypeError, r"like gate_up\[0\]"),
        ({"activation": "swish"}, ValueError, "activation is 'swish'"),
        ({"activation": fb.fuse(lambda g, u: g * u), "limit": 1}, ValueError, "activation is a fuse; limit"),
        ({"activation": fb.fuse(lambda g, u, r: g * r, torch.ones(8, 128))}, ValueError, r"shape \(8, 128\)"),
        ({"activation": fb.fuse(lambda g, u, r: g * r, torch.ones(2, 1, 128))}, ValueError, r"to \(3, 1, 128\)"),
        ({"activation": fb.fuse(lambda g, u, r: g * r, torch.ones(1, device="meta"))}, ValueError, "activation is on"),
        ({"x": torch.ones(4, 160, dtype=torch.int32)}, TypeError, "dtype of x"),
        ({"x": fb.QTensor.empty((4, 160), fb.Format("int16", None))}, ValueError, "x is int16.* gate_up is fp8"),
        ({"gate_up": torch.ones(3, 256, 160)}, TypeError, "gate_up has dtype torch.float32; .* torch.bfloat16"),
        ({"down": torch.ones(3, 160, 128)}, TypeError, "down has dtype torch.float32; .* torch.bfloat16"),
        ({"hidden_format": fb.Calibrated("fp8_row", scale=torch.ones(8))}, ValueError, "same in every row"),
        ({"out": torch.ones(4, 161)}, ValueError, r"out has shape \(4, 161\)"),
    ],
)
def test_bad_arguments_are_named_before_anything_runs(change, error, message):
    arguments = dict(zip(("x", "gate_up", "down", "index", "weights"), layer(4, "cpu"), strict=True)) | change
    with mock.patch.object(module, "dispatch", pytest.fail), pytest.raises(error, match=message):
        fb.moe(**arguments)
