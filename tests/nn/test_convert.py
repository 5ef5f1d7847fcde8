"""Which layers `convert` changes, and what it keeps."""

import copy
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from layer_cases import RECIPES, assert_tracks, converted_names, mlp
from tensors import assert_same_bits
from torch import nn
from torch.nn.utils import parametrizations, prune

import fewbits as fb
from fewbits import _reference


def named_layers(*names):
    model = nn.Module()
    for name in names:
        parent = model
        *path, last = name.split(".")
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = getattr(parent, part)
        parent.add_module(last, nn.Linear(32, 32))
    return model


def test_heads_and_routers_are_skipped_by_default():
    model = named_layers("mlp.gate", "mlp.gate_proj", "mlp.router.layer", "lm_head", "output.dense", "classifier")
    assert converted_names(fb.convert(model)) == ["mlp.gate_proj", "output.dense"]


def test_vision_towers_and_projectors_are_skipped_unless_they_are_all_there_is():
    towers = ["vision_tower.blocks.fc", "model.visual.merger.fc", "multi_modal_projector.linear_1"]
    assert converted_names(fb.convert(named_layers(*towers, "language_model.q_proj"))) == ["language_model.q_proj"]
    assert converted_names(fb.convert(named_layers(*towers))) == towers
    assert len(converted_names(fb.convert(named_layers(*towers, "q"), fb.Recipe("fp8_row", skip=[])))) == 4


def test_a_recipe_is_named_in_any_case():
    assert fb.convert(nn.Linear(32, 8), "INT4_Weights").weight.format == fb.Recipe("int4_1x128").weight
    assert fb.convert(nn.Linear(32, 8), "FP8_delayed", trainable=True).recipe.history


@pytest.mark.parametrize(("recipe", "part"), [("nvfp4_weights", "global_scale"), ("fp8_tensor", "scale")])
def test_projections_of_one_input_share_a_scale_whatever_their_names(recipe, part):
    model = named_layers("block.alpha", "block.beta", "block.gamma", "other.alpha")
    for layer, size in zip((*model.block.children(), model.other.alpha), (1, 30, 0.1, 0.01), strict=True):
        layer.weight.data.mul_(size)
    original = copy.deepcopy(model)
    *joined, alone = [
        float(getattr(each.weight, part)) for each in fb.convert(model, recipe).modules() if hasattr(each, "weight")
    ]
    assert len(set(joined)) == 1 and alone < joined[0] / 1000
    assert part == "scale" or math.frexp(joined[0])[0] == math.frexp(alone)[0] == 0.5
    for name in converted_names(model):
        assert_tracks(model.get_submodule(name).weight, original.get_submodule(name).weight)


def test_skip_matches_whole_parts_of_a_name():
    model = named_layers("m.layers.1.up", "m.layers.10.up", "m.layers.10.k_proj", "lm_head")
    with pytest.warns(UserWarning, match="'layer.2' in skip matches no module"):
        fb.convert(model, fb.Recipe("fp8_row", skip=["layers.1", "?_proj", "layer.2"]))
    assert converted_names(model) == ["m.layers.10.up", "lm_head"]


def test_a_bare_linear_is_converted_in_place_with_its_hooks_and_bias():
    linear, x, calls = nn.Linear(160, 48).eval(), torch.randn(3, 160), []
    bias, expected = linear.bias, fb.nn.Linear.from_float(linear)(x)
    hook = linear.register_forward_hook(lambda module, inputs, output: calls.append(module))
    assert fb.convert(linear) is linear
    assert type(linear) is fb.nn.Linear and linear.bias is bias and not linear.training
    assert torch.equal(linear(x), expected)
    hook.remove()
    linear(x)
    assert calls == [linear]


def test_a_module_under_two_names_is_converted_once_or_skipped_under_both():
    model = named_layers("a", "b")
    model.also_a, model.lm_head = model.a, model.b
    fb.convert(model)
    assert model.also_a is model.a and converted_names(model) == ["a"]


def test_tied_weights_stay_tied():
    model = named_layers("a", "b", "c", "d", "lm_head")
    model.embedding = nn.Embedding(32, 32)
    model.b.weight, model.c.weight, model.d.weight = model.a.weight, model.embedding.weight, model.lm_head.weight
    with pytest.warns(UserWarning, match=r"c, d \(the weight is tied"):
        fb.convert(model)
    assert converted_names(model) == ["a", "b"]
    assert model.a.weight is model.b.weight
    assert model.c.weight is model.embedding.weight


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def patched():
    linear = nn.Linear(32, 32)
    linear.forward = lambda x: -F.linear(x, linear.weight)
    return linear


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Doubled(32, 32), "Doubled is a subclass"),
        (patched, "forward has been replaced"),
        (lambda: parametrizations.weight_norm(nn.Linear(32, 32)), "is computed"),
        (lambda: prune.l1_unstructured(nn.Linear(32, 32), "weight", 0.5), "is computed"),
        (lambda: prune.l1_unstructured(nn.Linear(32, 32), "bias", 0.5), "is computed"),
        (lambda: nn.LazyLinear(32), "LazyLinear is a subclass"),
    ],
)
def test_a_layer_that_may_compute_something_else_is_left_with_a_warning(make, reason):
    with pytest.raises(ValueError, match=f"nothing to convert.*{reason}"):
        fb.convert(make())
    model = nn.Sequential(make(), nn.Linear(32, 32))
    with pytest.warns(UserWarning, match=reason):
        fb.convert(model)
    assert converted_names(model) == ["1"]
    assert model(torch.randn(3, 32)).isfinite().all()


@torch.no_grad()
def test_pytorchs_transformer_calls_its_converted_layers(real_device):
    model = nn.Transformer(64, 2, 1, 1, 128, batch_first=True, device=real_device).eval()
    x = torch.randn(2, 6, 64, device=real_device)
    padding = torch.arange(6, device=real_device) >= torch.tensor([[6], [4]], device=real_device)
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    expected = model(x, x, **masks)
    names = [name.rpartition(".")[2] for name in converted_names(fb.convert(model))]
    assert names == ["out_proj", "linear1", "linear2", "out_proj", "out_proj", "linear1", "linear2"]
    assert_tracks(model(x, x, **masks), expected)
    assert fb.revert(model).encoder.use_nested_tensor and model.encoder.layers[0].activation_relu_or_gelu == 1


@torch.no_grad()
def test_gpt2s_transposed_layers_are_converted(real_device):
    config = transformers.GPT2Config(vocab_size=99, n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).to(real_device).eval()
    tokens, square = torch.randint(99, (2, 9), device=real_device), model.transformer.h[0].attn.c_proj
    expected, weight = model(tokens).logits, square.weight.T
    assert len(converted_names(fb.convert(model))) == 4
    assert_same_bits(square.weight, _reference.quantize(weight, square.weight.format))
    assert_tracks(square.weight, weight.T)
    assert_tracks(torch.addmm(square.bias, x := torch.randn_like(weight), square.weight), x @ weight.T)
    assert_tracks(model(tokens).logits, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize(
    ("kind", "sizes", "read"),
    [
        ("t5", {"d_model": 64, "d_kv": 32, "d_ff": 96, "num_layers": 1, "num_heads": 2}, "wo"),
        ("mamba", {"hidden_size": 64, "num_hidden_layers": 1, "time_step_rank": 32}, "dt_proj"),
    ],
)
def test_layers_whose_weights_are_read_are_converted(real_device, kind, sizes, read, mode):
    config = transformers.AutoConfig.for_model(kind, vocab_size=99, **sizes)
    model = (transformers.T5EncoderModel if kind == "t5" else transformers.MambaModel)(config).to(real_device).eval()
    tokens, count = torch.randint(99, (2, 9), device=real_device), model.num_parameters()
    with mode():
        expected = model(tokens).last_hidden_state
    assert any(name.endswith(read) for name in converted_names(fb.convert(model)))
    assert model.num_parameters() == count
    with mode():
        assert_tracks(model(tokens).last_hidden_state, expected)


def test_a_model_that_was_converted_or_cast_under_inference_mode_still_trains_and_loads():
    model, other, x = mlp(), fb.convert(mlp()), torch.randn(3, 160, requires_grad=True)
    with torch.inference_mode():
        fb.convert(model), other[2].bfloat16()
    other[2].float()(torch.randn(3, 144, requires_grad=True)).sum().backward()
    model.load_state_dict(other.state_dict())
    assert torch.equal(*[torch.autograd.grad(each(x).sum(), x)[0] for each in (model, other)])


def test_converting_again_never_requantizes():
    model = fb.convert(mlp(), fb.Recipe(*RECIPES["fp8"], skip="2"))
    address = model[0].weight.data.data_ptr()
    with pytest.raises(ValueError, match="layer '0' already has fp8_128x128 weights, fp8_1x128 activations"):
        fb.convert(model, "fp8_weights")
    assert converted_names(model) == ["0"]
    assert converted_names(fb.convert(fb.convert(model))) == ["0", "2"]
    assert model[0].weight.data.data_ptr() == address


@pytest.mark.parametrize("model", [nn.ReLU(), named_layers("lm_head")])
def test_nothing_to_convert_is_an_error(model):
    with pytest.raises(ValueError, match=r"nothing to convert: it has no torch\.nn\.Linear"):
        fb.convert(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_weight_that_is_not_finite_stops_convert_before_any_change(real_device, value, dtype):
    for place in [(0, 0), (20, 77), (-1, -1)]:
        model = mlp(real_device).to(dtype)
        model[2].weight.data[place] = value
        with pytest.raises(ValueError, match="layer '2' holds NaN or infinity"):
            fb.convert(model)
        assert converted_names(model) == []


def test_a_float64_weight_stops_convert_before_any_change():
    model = mlp()
    model[2].double()
    with pytest.raises(TypeError, match=r"layer '2' has dtype torch\.float64"):
        fb.convert(model)
    assert converted_names(model) == []


def test_each_weight_is_freed_before_the_next_is_quantized(monkeypatch):
    model = nn.Sequential(*[nn.Linear(32, rows) for rows in (16, 64, 32)])
    weights = [weakref.ref(layer.weight.untyped_storage()) for layer in model]
    seen = []

    def watched(weight, format, searching):
        seen.append((len(weight), sum(alive() is not None for alive in weights)))
        return fb.quantize(weight, format)

    monkeypatch.setattr("fewbits.nn._convert.joined.quantize_weight", watched)
    fb.convert(model)
    assert seen == [(64, 3), (32, 2), (16, 1)]


@torch.no_grad()
def test_batch_invariance_restricts_activations_and_not_weights(real_device):
    x = torch.randn(257, 160, device=real_device)
    with fb.options(batch_invariant=True):
        model = fb.convert(mlp(real_device))
        assert torch.equal(model(x[100:101]), model(x)[100:101])
        with pytest.raises(ValueError, match="nvfp4 computes a scale from several rows"):
            fb.convert(mlp(real_device), "nvfp4")(x)
