"""`revert` gives back the float model, with the weights that the converted one stood for."""

import copy

import pytest
import torch
import transformers
from layer_cases import mlp
from torch import nn
from written_cases import TOKENS, small_model

import fewbits as fb

F32 = torch.float32


def gpt2():
    config = transformers.GPT2Config(vocab_size=64, n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


def described(model):
    return [
        (
            name,
            type(each),
            sorted(vars(each).keys() - {"in_features", "out_features"}),
            [(key, p.shape, p.dtype) for key, p in sorted(each._parameters.items()) if p is not None],
        )
        for name, each in model.named_modules()
    ]


@pytest.mark.parametrize("steps", [["frozen"], ["trainable"], ["trainable", "frozen"]], ids="-".join)
@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt_oss", "gpt2"])
@torch.no_grad()
def test_it_is_the_model_that_it_was(kind, steps, tmp_path):
    """With weights alone quantized, the two models differ only in the order of their sums."""
    original = gpt2() if kind == "gpt2" else small_model(kind, F32)
    model = copy.deepcopy(original)
    for step in steps:
        fb.convert(model, "int8_weights", trainable=step == "trainable")
    expected = (model if "frozen" in steps else original)(TOKENS).logits
    assert model.dequantize() is model
    assert described(model) == described(original) and not model._load_state_dict_pre_hooks
    assert all(type(each) is nn.Parameter and each.requires_grad for each in model.parameters())
    model.save_pretrained(tmp_path)
    for each in (model, type(model).from_pretrained(tmp_path)):
        torch.testing.assert_close(each(TOKENS).logits, expected, rtol=0, atol=2.0**-16 * expected.abs().max())


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@torch.no_grad()
def test_loaded_weights_are_not_initialised_again(kind, tmp_path):
    small_model(kind, F32).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for change in (fb.convert, fb.revert):
        expected = change(model)(TOKENS).logits
        assert torch.equal(model.apply(model._init_weights)(TOKENS).logits, expected)


def test_ties_and_hooks_hold_and_the_dtype_may_be_chosen():
    model, calls = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)), []
    model[1].weight = model[0].weight
    model[0].register_forward_hook(lambda *_: calls.append(1))
    values = fb.dequantize(fb.convert(model)[0].weight, torch.bfloat16)
    assert fb.revert(model, torch.bfloat16)[1].weight is model[0].weight and torch.equal(model[0].weight, values)
    assert model(torch.randn(3, 32).bfloat16()).dtype == torch.bfloat16 and calls == [1]
    assert fb.convert(model, "int4_weights")[0].weight.dtype == torch.bfloat16


def test_a_calibrated_layer_leaves_no_scale_behind():
    layer = fb.nn.Linear(fb.quantize(torch.randn(8, 32), "fp8_row"), activation=fb.Calibrated("fp8_tensor", scale=0.1))
    assert type(fb.revert(layer)) is nn.Linear and not list(layer.buffers()) and list(layer.state_dict()) == ["weight"]


def test_what_has_no_float_form_stops_it_before_any_change():
    stacks = (fb.quantize(torch.randn(2, *shape), "fp8_row") for shape in ((64, 32), (32, 32)))
    model = nn.ModuleList([fb.convert(mlp()), fb.nn.Experts(*stacks)])
    with pytest.raises(ValueError, match="layer '1' was not made from a float module"):
        fb.revert(model)
    assert isinstance(model[0][0], fb.nn.Linear)


def test_the_model_counts_its_parameters_and_its_memory():
    original = small_model("mixtral")
    model = fb.convert(copy.deepcopy(original), "int4_weights")
    assert model.num_parameters() == original.num_parameters() and model.dtype == original.dtype
    stored = [each for key, each in model.state_dict().items() if not key.endswith(".format")]
    assert model.get_memory_footprint(return_buffers=False) == sum(each.nbytes for each in stored)


@pytest.mark.parametrize("trainable", [True, False])
def test_experts_that_were_converted_on_the_meta_device_are_initialised(trainable):
    with torch.device("meta"):
        model = fb.convert(
            transformers.AutoModelForCausalLM.from_config(small_model("mixtral").config), trainable=trainable
        )
    experts = model.to_empty(device="cpu").model.layers[0].mlp.experts
    experts.down_proj.data.fill_(7)
    model.init_weights()
    assert isinstance(experts, fb.nn.TrainableExperts | fb.nn.Experts)
    assert abs(experts.down_proj.float().std() / model.config.initializer_range - 1) < 0.05
