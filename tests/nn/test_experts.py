"""`fewbits.nn.Experts`, and converting the experts of transformers' models."""

import copy
import io
import pickle
import weakref

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
import written_cases
from layer_cases import AFFINE, RECIPES, assert_tracks
from tensors import assert_same_bits, operand
from torch import nn
from transformers.integrations.moe import use_experts_implementation

import fewbits as fb
from fewbits import _reference
from fewbits.nn._recipes import as_recipe

pytestmark = pytest.mark.filterwarnings("error:some layers stay")

SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 32}
MODELS = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 96},
    "mixtral": {},
    "deepseek_v3": {"moe_intermediate_size": 96, "head_dim": 128},
    "gpt_oss": {},
    "granitemoe": {},
}


def small_model(kind, device="cpu"):
    """Its sizes end inside a block of scales."""
    model = written_cases.small_model(kind, torch.float32, **SMALL | MODELS[kind], initializer_range=0.15)
    model.set_experts_implementation("eager")
    return model.to(device)


def experts_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


def tokens(count=9, device="cpu", size=1.0):
    logits, index = torch.randn(count, 4, device=device).topk(2)
    return size * torch.randn(count, 64, device=device), index, logits.softmax(-1)


def custom(gate=None, **layout):
    """An expert module with transformers' interface, whose weights e4m3 holds exactly in any block."""

    @use_experts_implementation(**layout)
    class Custom(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 4, nn.GELU()
            first = "gate_up_proj" if layout.get("has_gate", True) else "up_proj"
            for name, shape in ((first, (4, 96 * (1 + layout.get("has_gate", True)), 64)), ("down_proj", (4, 64, 96))):
                weight = torch.randint(-1, 2, shape) * 0.21875
                setattr(self, name, nn.Parameter(weight.mT.contiguous() if layout.get("is_transposed") else weight))
                if layout.get("has_bias"):
                    setattr(self, f"{name}_bias", nn.Parameter(torch.randn(shape[:2])))

    if gate is not None:
        Custom._apply_gate = gate
    config = transformers.PreTrainedConfig()
    config._experts_implementation = "batched_mm"
    return Custom(config)


def assert_same_function(layer, original, given):
    """With the same weights, only rounding parts them: some hundred steps of 2^-24 of the largest value."""
    expected = original(*given)
    torch.testing.assert_close(layer(*given), expected, rtol=0, atol=2.0**-16 * expected.abs().max().item())


@torch.no_grad()
@pytest.mark.parametrize("kind", MODELS)
def test_a_models_experts_compute_what_they_did(kind, real_device):
    model = small_model(kind, real_device)
    experts = experts_of(model)
    for weight in (experts.gate_up_proj, experts.down_proj):
        weight.copy_(weight.sign() * 0.21875)
    original, before = copy.deepcopy(experts), [weakref.ref(each) for each in experts.parameters()]
    del weight
    fb.convert(model, "fp8_weights")
    assert type(experts) is fb.nn.Experts and experts is experts_of(model) and not experts.training
    assert not any(each() is not None for each in before)
    assert experts.activation == "silu" or kind == "gpt_oss"
    assert_same_function(experts, original, tokens(device=real_device, size=4))  # large enough to meet the clamps


@torch.no_grad()
@pytest.mark.parametrize("kind", MODELS)
def test_a_converted_model_follows_the_original(kind, real_device):
    model, ids = small_model(kind, real_device), torch.randint(64, (2, 12), device=real_device)
    expected = model(ids).logits
    # With the attention as it was, the one router makes the same choices.
    fb.convert(model, fb.Recipe("fp8_128x128", "fp8_1x128", skip=(*fb.Recipe.skip, "self_attn")))
    assert_tracks(model(ids).logits, expected)
    assert fb.convert(model).generate(ids, max_new_tokens=2, min_new_tokens=2).shape == (2, 14)


def up_first(self, both):
    return both[:, :96].clamp(-1, 1) * torch.tanh(both[..., 96:])


def interleaved(self, both):
    return F.mish(both[..., 1::2]) - both[..., ::2]


@torch.no_grad()
@pytest.mark.parametrize(
    ("gate", "layout"),
    [
        (None, {"has_bias": True}),
        (None, {"has_gate": False, "is_transposed": True, "has_bias": True}),
        (up_first, {}),
        (interleaved, {"has_bias": True}),  # the flag is wrong, and `_apply_gate` is what counts
    ],
)
def test_any_layout_and_elementwise_gate_is_followed(gate, layout):
    original = custom(gate, **layout)
    assert_same_function(fb.nn.Experts.from_float(original, "fp8_weights"), original, tokens())


def with_scale(module):
    module.scale = nn.Buffer(torch.ones(()))
    return module


def subclassed(module):
    module.__class__ = type("Doubled", (type(module),), {"forward": lambda self, *given: None})
    return module


def tied(module):
    other = custom()
    other.down_proj = module.down_proj
    return nn.Sequential(module, other)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: custom(lambda self, x: x[..., :96] * x[..., 96:].softmax(-1)), "fuse cannot trace softmax"),
        (lambda: custom(lambda self, x: x[..., :96] * x[..., ::2]), "either in halves or interleaved"),
        (lambda: custom(lambda self, x: x[..., 1:97]), "neither the gate nor up"),
        (lambda: custom(lambda self, x: x.view(-1, 96, 2).prod(-1)), "uses view of its argument"),
        (lambda: custom(lambda self, x: F.glu(x)), "cannot be fused"),
        (lambda: custom(lambda self, x: x[..., :96] * torch.arange(96.0)), "no tensors of its own"),
        (lambda: custom(has_post_expert_norm=True), "normalises each expert's result"),
        (lambda: with_scale(custom()), "holds gate_up_proj, down_proj, scale"),
        (lambda: subclassed(custom()), "Doubled has a forward of its own"),
        (lambda: tied(custom()), "tied"),
    ],
)
def test_experts_that_cannot_be_reproduced_stay_and_are_reported(make, reason):
    model = nn.ModuleDict({"experts": make(), "other": nn.Linear(8, 8)})
    with pytest.warns(UserWarning, match=f"stay unquantized: experts.*{reason}"):
        fb.convert(model)
    assert not any(isinstance(module, fb.nn.Experts) for module in model.modules())
    if reason != "tied":
        with pytest.raises(ValueError, match=f"experts cannot be converted: .*{reason}"):
            fb.nn.Experts.from_float(model.experts)


def test_convert_checks_experts_before_it_changes_anything():
    model = nn.ModuleDict({"other": nn.Linear(8, 8), "experts": custom()})
    model.experts.down_proj.data[3, 0, 0] = torch.nan
    with pytest.raises(ValueError, match="down_proj of layer 'experts' holds NaN"):
        fb.convert(model)
    assert type(model.other) is nn.Linear


@torch.no_grad()
def test_hooks_hold_and_a_second_conversion_must_agree():
    model, seen = nn.ModuleDict({"experts": custom()}), []
    model.experts.register_forward_hook(lambda module, given, result: seen.append(result.shape))
    fb.convert(fb.convert(model, "fp8_tensor"), "fp8_tensor").experts(*tokens())
    assert seen == [(9, 64)]
    with pytest.raises(ValueError, match="layer 'experts' already has"):
        fb.convert(model, "fp8")


def new_layer(device="cpu", **options):
    gate_up, down = (operand(4, *shape, kind="fp8_128x128", device=device) for shape in ((192, 64), (64, 96)))
    formats = {"input_format": "fp8_1x128", "hidden_format": "fp8_1x128"}
    return fb.nn.Experts(gate_up, down, down_bias=torch.randn(4, 64, device=device), **formats | options)


def test_the_layer_is_moe_with_batch_axes_and_autocast(real_device):
    layer, (x, index, weights) = new_layer(real_device, limit=2.0), tokens(6, real_device)
    options = {"input_format": "fp8_1x128", "hidden_format": "fp8_1x128", "limit": 2.0, "down_bias": layer.down_bias}

    def expected(dtype):
        return fb.moe(x, layer.gate_up, layer.down, index, weights, **options, to=dtype)

    batched = [each.unflatten(0, (2, 3)) for each in (x, index, weights)]
    assert_same_bits(layer(*batched), expected(torch.float32).view(2, 3, 64))
    with torch.autocast(real_device.type, torch.bfloat16):
        assert_same_bits(layer(x, index, weights), expected(torch.bfloat16))
    assert repr(layer) == (
        "Experts(num_experts=4, hidden_size=64, intermediate_size=96, bias=True, weight=fp8_128x128, "
        "input_format=fp8_1x128, hidden_format=fp8_1x128, activation=silu, limit=2.0)"
    )


@torch.no_grad()
def test_a_converted_layer_compiles_whole(real_device):
    layer = fb.nn.Experts.from_float(experts_of(small_model("gpt_oss", real_device)))
    torch._dynamo.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (3, 17):
        given = tokens(count, real_device)
        assert_same_bits(compiled(*given), layer(*given))


@torch.no_grad()
def test_a_saved_model_loads_into_one_converted_on_the_meta_device():
    model, given = fb.convert(small_model("gpt_oss")), tokens()
    state = safetensors.torch.load(safetensors.torch.save(model.state_dict()))
    with torch.device("meta"):
        empty = fb.convert(small_model("gpt_oss", "meta"))
    empty.load_state_dict(state, assign=True)
    pickled = io.BytesIO()
    torch.save(experts_of(model), pickled)
    for twin in (experts_of(empty), torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)):
        assert_same_bits(twin(*given), experts_of(model)(*given))
    with pytest.raises(RuntimeError, match="gate_up_proj' is not a QTensor's state"):
        experts_of(model).load_state_dict(experts_of(small_model("gpt_oss")).state_dict(), strict=False)


@torch.no_grad()
@pytest.mark.parametrize("recipe", [*RECIPES, AFFINE])
def test_every_recipe_gives_each_expert_the_layers_that_it_would_have_alone(real_device, recipe):
    original, (x, index, weights) = custom().to(real_device), tokens(9, real_device)
    for weight in original.parameters():
        weight.normal_().mul_(torch.tensor([0.01, 0.1, 0.3, 3.0], device=real_device)[:, None, None])
    layer = fb.nn.Experts.from_float(original, recipe)
    for expert in range(4):
        block = nn.Module()
        for name, matrix in zip(
            "abc", (*original.gate_up_proj[expert].chunk(2), original.down_proj[expert]), strict=True
        ):
            block.add_module(name, nn.Linear(*matrix.shape[::-1], bias=False))
            block.get_submodule(name).weight.data = matrix
        for held, alone in zip((*layer.gate_up, layer.down), fb.convert(block, recipe).children(), strict=True):
            assert_same_bits(_reference.dequantize(held[expert]), _reference.dequantize(alone.weight.qtensor))
    formats = dict.fromkeys(("input_format", "hidden_format"), as_recipe(recipe).activation)
    joined = torch.cat([_reference.exact(half) for half in layer.gate_up], 1)
    expected = _reference.moe(x, joined, layer.down, index, weights, activation="gelu", **formats)
    errors = (layer(x, index, weights) - expected).norm(dim=1) / expected.norm(dim=1)
    # Sums in float32 part them, and now and then move one of a token's hidden values by a whole step. A GPU's narrow
    # sums do that to about one value in 100. Another expert's scale would be off by a factor of 3 or more.
    assert errors.median() < (0.02 if x.is_cuda and layer.input_format else 2.0**-16) and errors.max() < 0.3


@torch.no_grad()
@pytest.mark.parametrize("recipe", ["fp8_tensor", "mxfp4", "nvfp4", AFFINE])
def test_a_layer_holds_moves_saves_loads_and_compiles_every_part(recipe, real_device):
    def new(device="cpu"):
        module = custom().to(device)
        module.gate_up_proj.data, module.down_proj.data = (
            torch.randn(4, n, k, device=device) for n, k in ((66, 64), (64, 33))
        )
        return fb.nn.Experts.from_float(module, recipe)

    layer, given = new(), tokens(5, real_device)
    weights = copy.deepcopy((*layer.gate_up, layer.down))
    state = safetensors.torch.save(layer.half().type(torch.bfloat16).to(real_device).state_dict())
    twins = [new(real_device), new("meta"), pickle.loads(pickle.dumps(layer))]
    twins[0].load_state_dict(safetensors.torch.load(state))
    twins[1].load_state_dict(safetensors.torch.load(state), assign=True)
    for twin in (layer, *twins):
        for held, weight in zip((*twin.gate_up, twin.down), weights, strict=True):
            assert_same_bits(held, weight)
    if recipe in ("nvfp4", AFFINE):
        torch._dynamo.reset()
        assert_same_bits(torch.compile(twins[0], fullgraph=True, backend="aot_eager")(*given), layer(*given))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: fb.nn.Experts(torch.ones(1, 4, 2), torch.ones(1, 2, 2)), TypeError, "use Experts.from_float"),
        (lambda: fb.nn.Experts.from_float(nn.Linear(2, 2)), TypeError, "experts is a Linear"),
        (lambda: new_layer(gate_up_bias=torch.ones(4, 96)), ValueError, r"gate_up_bias has shape \(4, 96\)"),
        (lambda: new_layer(activation=fb.fuse(lambda g, u, s: g * s, torch.ones(96))), ValueError, "with tensors"),
        (lambda: new_layer(hidden_format=fb.Format("e4m3", (1, 24))), ValueError, "hidden_format has blocks of 24"),
    ],
)
def test_bad_arguments_are_named(build, error, message):
    with pytest.raises(error, match=message):
        build()
