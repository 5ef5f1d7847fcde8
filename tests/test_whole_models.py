"""Converted models share quantized inputs and fuse their gates, and compute the same as layer by layer."""

import copy
import pickle
from functools import partial
from itertools import product
from types import SimpleNamespace
from unittest import mock

import numpy
import pytest
import torch
import torch.nn.functional as F
import transformers
from gemm_check import assert_product
from layer_cases import RECIPES, assert_layer, assert_tracks
from tensors import OperatorCalls, assert_same_bits
from torch import nn

import fewbits as fb
import fewbits.integrations.transformers
from fewbits.nn._arrange import arrange
from fewbits.nn._calls import called_alike

pytestmark = pytest.mark.filterwarnings("error:some layers stay")
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(160, 96), nn.Linear(160, 48), nn.Linear(160, 48)

    def forward(self, x):
        return self.q(x).view(*x.shape[:-1], -1), self.k(x), self.v(x)


class Overwriting(Projections):
    def forward(self, x):
        alias = x
        q, k = self.q(x), self.k(x)
        alias.mul_(2)
        return q, k, self.v(x)


class Rectifying(Projections):
    def __init__(self):
        super().__init__()
        self.rectify = nn.ReLU(inplace=True)

    def forward(self, x):
        return self.k(x), self.rectify(x), self.v(x)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w3, self.w2 = nn.Linear(160, 192), nn.Linear(160, 192), nn.Linear(192, 48)
        self.drop, self.limit = nn.Dropout(0.5), 1.0

    def forward(self, x):
        up = self.w3(x)
        return self.drop(self.w2(F.gelu(self.w1(x).clamp(max=self.limit)) * up))


class Residual(Gated):
    def forward(self, x):
        return super().forward(x) + x[..., :48]


class Normalised(Gated):
    def forward(self, x):
        return self.w2((self.w1(x) * self.w3(x)).softmax(-1))


class Remembering(Gated):
    def forward(self, x):
        self.hidden = self.w1(x) * self.w3(x)
        return self.w2(self.hidden)


def launches(model, *inputs):
    with torch.no_grad(), OperatorCalls() as calls:
        model(*inputs)
    names = [operator.name().removeprefix("fewbits::") for operator, _ in calls]
    return names.count("quantize"), names.count("gemm")


def language_model(kind, device="cpu"):
    config = transformers.AutoConfig.for_model(
        kind, **SIZES, head_dim=32, num_hidden_layers=2, vocab_size=64, pad_token_id=0, eos_token_id=None
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(device).eval()


@pytest.mark.parametrize("recipe", ["fp8", "nvfp4", "int4_weights"])
@torch.no_grad()
def test_projections_quantize_their_input_once(real_device, recipe):
    model, x = fb.convert(Projections().to(real_device), recipe), torch.randn(2, 5, 160, device=real_device)
    assert launches(model, x) == (RECIPES[recipe][1] is not None, 2)
    for layer, result in zip(model.children(), model(x), strict=True):
        assert_layer(layer, x, result)


@torch.no_grad()
def test_a_changed_input_is_quantized_again():
    assert called_alike(Overwriting) == [["q", "k"]]
    model, x = fb.convert(Overwriting()), torch.randn(5, 160)
    assert_layer(model.v, x * 2, model(x)[2])
    model = fb.convert(Rectifying())
    assert_layer(model.v, x.relu(), model(x.clone())[2])
    model = fb.convert(Projections())
    model.k(x), x.neg_()  # outside the parent's forward nothing is kept
    assert_layer(model.v, x, model.v(x))
    model.v.register_forward_pre_hook(lambda layer, inputs: (inputs[0] + 1,))
    assert_layer(model.v, x + 1, model(x)[2])
    model = fb.convert(Projections())
    model.v.register_forward_pre_hook(lambda layer, inputs: inputs[0].neg_())
    assert_layer(model.v, -x, model(x.clone())[2])


@pytest.mark.parametrize("recipe", ["fp8", "fp8_row", "nvfp4", "int8_weights"])
@torch.no_grad()
def test_a_gated_block_is_two_products(real_device, recipe):
    model, x = fb.convert(Gated().to(real_device), recipe).eval(), torch.randn(2, 5, 160, device=real_device)
    format = model.w2.activation
    assert launches(model, x) == (format is not None, 2)
    epilogue = fb.fuse(lambda up, gate: F.gelu(gate.clamp(max=1.0)) * up)
    given = {"bias": (model.w3.bias, model.w1.bias), "epilogue": epilogue, "to": format}
    hidden = fb.gemm(fb.quantize(x, format) if format else x, (model.w3.weight, model.w1.weight), **given)
    assert_product(model(x), hidden, model.w2.weight, model.w2.bias)


def calibrated(kind, device="cpu"):
    """A model that runs layer by layer, and the same with its fusions."""
    plain = kind().to(device).eval()
    for name, layer in list(plain.named_children())[:3]:
        weight, to = fb.quantize(layer.weight, "fp8_tensor"), fb.Calibrated("fp8_tensor", scale=0.01)
        setattr(plain, name, fb.nn.Linear(weight, activation=to).eval())
    arranged = copy.deepcopy(plain)
    arrange(arranged)
    return plain, arranged


def write_and_move(layer):
    dict(layer.named_buffers())["_activation_scale"].view(torch.float32).fill_(1e-3)
    layer._apply(torch.clone)


def write_in_a_hook(layer):
    layer.register_forward_pre_hook(lambda layer, _: (layer.activation.scale.fill_(1e-3), None)[1])


CHANGES = {
    "bias": lambda layer: setattr(layer, "bias", nn.Parameter(torch.ones(layer.out_features))),
    "scale": lambda layer: layer.activation.scale.fill_(1e-3),
    "data": lambda layer: layer.activation.scale.data.fill_(1e-3),
    "inference": torch.inference_mode()(lambda layer: layer.activation.scale.fill_(1e-3)),
    "state": lambda layer: layer.state_dict()["activation.scale"].data.fill_(1e-3),
    "moved": write_and_move,
    "hook": write_in_a_hook,
}


@pytest.mark.parametrize("kind", [Projections, Gated])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_conversion_takes_effect(kind, mode, change):
    with mode():
        (plain, arranged), x = calibrated(kind), torch.randn(5, 160)
        assert launches(arranged, x) == (1, 2)
        for model in (plain, arranged):
            CHANGES[change](model.v if kind is Projections else model.w1)
        torch.testing.assert_close(arranged(x)[-1], plain(x)[-1])


@pytest.mark.parametrize("kind", [Projections, Gated])
@torch.no_grad()
def test_scales_are_read_on_the_host_once_after_a_look(kind):
    model, x = calibrated(kind)[1], torch.randn(5, 160)
    assert next(model.children()).activation.scale == 0.01
    assert launches(model, x) == (1, 2)
    with mock.patch.object(torch.Tensor, "tolist", side_effect=AssertionError):
        repr(model)
        assert launches(model, x) == (1, 2)


@torch.no_grad()
def test_a_changed_scale_reaches_a_compiled_forward():
    torch.compiler.reset()
    (plain, arranged), x = calibrated(Projections), torch.randn(5, 160)
    arranged.forward = torch.compile(arranged.forward, fullgraph=True, backend="eager")
    for model in (plain, arranged):
        model(x)
        model.v.activation.scale.fill_(1e-3)
    assert_same_bits(arranged(x)[-1], plain(x)[-1])


@pytest.mark.gpu
@torch.no_grad()
def test_a_scale_may_change_just_before_a_capture():
    models, x, graph = calibrated(Projections, "cuda"), torch.randn(5, 160, device="cuda"), torch.cuda.CUDAGraph()
    for model in models:
        model.v.activation.scale.fill_(1e-3)
    with torch.cuda.graph(graph):
        result = models[1](x)[-1]
    graph.replay()
    assert_same_bits(result, models[0](x)[-1])


class Configured(nn.Module):
    """With attributes of many kinds, none of which may trouble torch.compile."""

    offset, outer = 0.0, staticmethod(lambda value: F.elu(value))

    def __init__(self):
        super().__init__()
        self.w1, self.w3, self.w2 = nn.Linear(160, 192), nn.Linear(160, 192), nn.Linear(192, 48)
        self.act, self.limit, self.slope, self.bounds, self.inner = F.silu, None, 1.0, (-9.0, 9.0), nn.Hardtanh(-9, 9)
        self.config, self.native = SimpleNamespace(gain=1.0), torch.neg
        self.unused, self.table, self.tensor, self.dtype = [1], {"a": 1}, torch.ones(2), torch.float32
        self.bound, self.partial, self.names, self.size = self._last, partial(F.gelu), {"a"}, torch.Size([1])
        self.append, self.root, self.roots = [].append, numpy.sqrt(2), (numpy.sqrt(3),)

    def _last(self, value):
        return value

    def forward(self, x):
        gate = self.inner(self.w1(x)) * self.slope
        gate = self.act(gate if self.limit is None else gate.clamp(max=self.limit))
        up = self.native(self.w3(x).clamp(*self.bounds)) + self.offset
        return self.w2(self._last(self.outer(gate * up) * self.config.gain))


SETTINGS = {
    "slope": 3.0,
    "limit": 0.1,
    "act": torch.tanh,
    "native": torch.abs,
    "bounds": (0.0, 0.1),
    "offset": 1.0,
    "outer": torch.neg,
    "_last": torch.neg,
    "inner.max_val": 0.1,
}
OBJECTS = {"config": SimpleNamespace(gain=3.0)}  # which a compiled model does not follow


@pytest.mark.parametrize(("name", "compiles"), [*product(SETTINGS, [False, True]), *product(OBJECTS, [False])])
@torch.no_grad()
def test_a_gated_block_follows_its_attributes(name, compiles):
    torch.compiler.reset()
    model, x = fb.convert(Configured()).eval(), torch.randn(5, 160)
    model._noted_by_a_library, fused = True, model(x)
    assert launches(model, x) == launches(pickle.loads(pickle.dumps(model)), x) == (1, 2)
    run = torch.compile(model, fullgraph=True, backend="eager") if compiles else model
    assert_same_bits(run(x), fused)
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, (SETTINGS | OBJECTS)[name])
    assert_same_bits(run(x), Configured.forward(model, x))


@pytest.mark.parametrize("kind", [Residual, Normalised, Remembering])
def test_other_blocks_keep_their_forward(kind):
    model, x = kind().eval(), torch.randn(5, 160)
    expected = model(x)
    assert "forward" not in vars(fb.convert(model))
    assert_tracks(model(x), expected)


@pytest.mark.parametrize("change", ["hook", "adapter", "training"])
@torch.no_grad()
def test_a_gated_block_that_has_changed_calls_its_layers(change):
    model, x = fb.convert(Gated()).eval(), torch.randn(50, 160)
    if change == "hook":
        model.w3.register_forward_hook(lambda layer, inputs, result: result * 0)
        assert torch.equal(model(x), model.w2.bias.expand(50, -1))
    elif change == "adapter":
        model.w2 = nn.Sequential(model.w2, nn.ReLU())
        assert model(x).min() == 0
    else:
        assert 0.4 < (model.train()(x) == 0).float().mean() < 0.6


@pytest.mark.parametrize("kind", [Projections, Gated])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@torch.no_grad()
def test_a_copy_uses_its_own_layers(kind, duplicate):
    model, x = fb.convert(kind()).eval(), torch.randn(5, 160)
    expected, twin = model(x), duplicate(fb.convert(model))
    model.load_state_dict(fb.convert(kind()).state_dict())
    assert launches(twin, x) == (1, 2)
    assert_same_bits(twin(x)[-1], expected[-1])


@pytest.mark.parametrize(("kind", "products"), [("qwen3", 5), ("qwen2", 5), ("gemma2", 5), ("phi3", 4)])
@torch.no_grad()
def test_a_decoder_layer_quantizes_three_times(kind, products):
    model, text = language_model(kind), torch.randint(1, 64, (2, 9))
    expected = model(text).logits
    assert launches(fb.convert(model), text) == (2 * 3, 2 * products)
    assert_tracks(model(text).logits, expected)


@torch.no_grad()
def test_layers_that_are_compiled_one_by_one_share_a_graph():
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    model, text = fb.convert(language_model("qwen3")), torch.randint(1, 64, (2, 9))
    expected = model(text, use_cache=False).logits
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend="eager")
    assert_same_bits(model(text, use_cache=False).logits, expected)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


@torch.no_grad()
def test_blocks_that_differ_do_not_share_a_graph():
    torch.compiler.reset()
    gated, x = [Configured().eval() for _ in range(4)], torch.randn(5, 160)
    gated[1].act, gated[2].config.gain = torch.tanh, 3.0
    fb.convert(nn.ModuleList(gated))
    gated[3].limit = 0.1
    equal, unequal = (calibrated(Projections)[1] for _ in range(2))
    unequal.v.activation.scale.fill_(1e-3)
    run = torch.compile(lambda block, x: block(x), fullgraph=True, backend="eager")
    for block in (*gated, equal, unequal):
        expected = block(x)[-1]
        assert_same_bits(run(block, x)[-1], expected)


def test_generate_compiles_whole_with_a_static_cache(real_device):
    model = fb.convert(language_model("qwen3", real_device))
    model.set_attn_implementation("fewbits")
    text = torch.randint(1, 64, (2, 9), device=real_device)
    given = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(text, cache_implementation="static", disable_compile=True, **given)
    backend = {} if real_device.type == "cuda" else {"backend": "aot_eager", "mode": None}
    config = transformers.CompileConfig(fullgraph=True, **backend)
    config._compile_all_devices = True
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    result = model.generate(text, cache_implementation="static", compile_config=config, **given)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    # Inductor's norms differ in the last bit, which moves a few activations by a step of 2^-3. A different token would
    # make the later steps incomparable.
    for step, (ours, theirs) in enumerate(zip(result.logits, expected.logits, strict=True)):
        if torch.equal(result.sequences[:, : 9 + step], expected.sequences[:, : 9 + step]):
            assert (ours - theirs).norm() <= 2**-5 * theirs.norm()
