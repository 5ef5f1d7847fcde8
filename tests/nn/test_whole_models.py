"""A converted model computes what its Python says, whatever has changed since, and compiles."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from layer_cases import Gated, assert_tracks
from tensors import assert_same_bits
from torch import nn

import fewbits as fb
import fewbits.integrations.transformers

pytestmark = pytest.mark.filterwarnings("error:some layers stay")
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}


def language_model(kind, device="cpu"):
    config = transformers.AutoConfig.for_model(
        kind, **SIZES, head_dim=32, num_hidden_layers=2, vocab_size=64, pad_token_id=0, eos_token_id=None
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(device).eval()


class Configured(Gated):
    def __init__(self):
        super().__init__()
        self.config = {"gain": 1.0}

    def forward(self, x):
        y = self.w2(F.silu(self.w1(x)) * self.w3(x) * self.config["gain"])
        return y + self.steer if hasattr(self, "steer") else y


CHANGES = {
    "config": lambda block, patch: block.config.update(gain=3.0),
    "buffer": lambda block, patch: block.register_buffer("steer", torch.ones(48)),
    "class": lambda block, patch: patch.setattr(Configured, "forward", lambda self, x: self.w2(self.w3(x))),
    "hook": lambda block, patch: block.w3.register_forward_hook(lambda module, inputs, output: -output),
    "hook in place": lambda block, patch: block.w3.register_forward_pre_hook(lambda module, inputs: inputs[0].neg_()),
    "weight": lambda block, patch: block.w3.weight.data.mul_(-2),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_conversion_takes_effect(change, mode, monkeypatch):
    original, x = Configured().eval(), torch.randn(5, 160)
    converted = fb.convert(copy.deepcopy(original))
    with mode():
        before = converted(x.clone())
    for block in (original, converted):
        CHANGES[change](block, monkeypatch)
    with mode():
        expected = original(x.clone())
        assert (before - expected).norm() > 0.3 * expected.norm()
        assert_tracks(converted(x.clone()), expected)


def test_converting_adds_no_forward_and_no_hook():
    for module in fb.convert(language_model("qwen3")).modules():
        assert "forward" not in vars(module) and not module._forward_hooks and not module._forward_pre_hooks


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@torch.no_grad()
def test_a_copy_uses_its_own_layers(duplicate):
    model, text = fb.convert(language_model("llama")), torch.randint(1, 64, (2, 9))
    expected, twin = model(text).logits, duplicate(model)
    model.load_state_dict(fb.convert(language_model("llama")).state_dict())
    assert_same_bits(twin(text).logits, expected)
    assert twin.dequantize() is twin and isinstance(model.model.layers[0].mlp.up_proj, fb.nn.Linear)


@torch.no_grad()
def test_a_changed_scale_reaches_a_compiled_forward():
    torch.compiler.reset()
    weight, x = fb.quantize(torch.randn(48, 160), "fp8_row"), torch.randn(5, 160)
    layer = fb.nn.Linear(weight, activation=fb.Calibrated("fp8_tensor", scale=0.02))
    compiled, scale = torch.compile(layer, fullgraph=True, backend="aot_eager"), layer.activation.scale
    before = compiled(x)
    scale.fill_(1e-3)
    assert not torch.equal(compiled(x), before)
    assert_same_bits(compiled(x), layer(x))


@torch.no_grad()
def test_layers_that_differ_do_not_share_a_graph():
    torch.compiler.reset()
    x, run = torch.randn(5, 160), torch.compile(lambda layer, x: layer(x), fullgraph=True, backend="aot_eager")
    for format in ("int4_1x128", fb.Format("uint4", (1, 128), range=(0, 7)), fb.Format("e2m1", (1, 128))):
        layer = fb.convert(nn.Linear(160, 48), fb.Recipe(format))
        assert_same_bits(run(layer, x), layer(x))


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
