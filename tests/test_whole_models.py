"""Converted models share quantized inputs and fuse their gates, and compute the same as layer by layer."""

import copy
import pickle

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


@pytest.mark.parametrize("kind", [Projections, Gated])
@pytest.mark.parametrize("change", ["bias", "scale", "number"])
@torch.no_grad()
def test_a_change_after_conversion_takes_effect(kind, change):
    plain, x = kind().eval(), torch.randn(5, 160)
    for name, layer in list(plain.named_children())[:3]:
        weight, to = fb.quantize(layer.weight, "fp8_tensor"), fb.Calibrated("fp8_tensor", scale=torch.tensor(0.01))
        setattr(plain, name, fb.nn.Linear(weight, activation=to).eval())
    arranged = copy.deepcopy(plain)
    arrange(arranged)
    assert launches(arranged, x) == (1, 2)
    for model in (plain, arranged):
        second = model.v if kind is Projections else model.w1
        if change == "bias":
            second.bias = nn.Parameter(torch.ones(second.out_features))
        elif change == "scale":
            second.activation.scale.fill_(1e-3)
        else:
            model.limit = 0.1
    torch.testing.assert_close(arranged(x)[-1], plain(x)[-1])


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
