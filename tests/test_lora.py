"""LoRA with peft on converted and loaded models."""

import copy

import peft
import pytest
import torch
import transformers
from layer_cases import mlp
from tensors import assert_same_bits
from torch import nn
from written_cases import TOKENS, small_model

import fewbits as fb

F32 = torch.float32


def adapted(model, targets="all-linear", **options):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, **options))


@pytest.mark.parametrize(("source", "targets"), [("convert", ["q_proj", "v_proj", "up_proj"]), ("load", "all-linear")])
def test_lora_has_the_gradients_of_the_decoded_model(tmp_path, source, targets):
    """Both are float32 throughout. Some 20 sums of up to 256 terms, each good to 4e-6, lie on any path."""
    model, twin = fb.convert(small_model("llama", F32), "fp8_weights"), small_model("llama", F32)
    if source == "load":
        model.save_pretrained(tmp_path)
        model = fb.load(tmp_path, device="cpu", dtype=F32)
    for name, layer in model.named_modules():
        if isinstance(layer, fb.nn.Linear):
            twin.get_submodule(name).weight.data = fb.dequantize(layer.weight)
    found = []
    for each in (model, twin):
        each = adapted(each, targets, init_lora_weights=False)
        each(TOKENS, labels=TOKENS).loss.backward()
        found.append({name: parameter.grad for name, parameter in each.named_parameters() if parameter.requires_grad})
    assert found[0].keys() == found[1].keys() and len(found[0]) == (14 if source == "load" else 6)
    for name, expected in found[1].items():
        assert (found[0][name] - expected).abs().max() < 8e-5 * expected.abs().max(), name


def test_an_adapter_is_saved_loaded_and_removed(tmp_path):
    base = fb.convert(small_model("llama", F32), "fp8")
    model = adapted(copy.deepcopy(base), init_lora_weights=False)
    model.save_pretrained(tmp_path)
    with torch.no_grad():
        before, after = base(TOKENS).logits, model(TOKENS).logits
        assert not torch.equal(before, after)
        assert_same_bits(peft.PeftModel.from_pretrained(base, tmp_path)(TOKENS).logits, after)
        assert_same_bits(model.unload()(TOKENS).logits, before)


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("method", ["merge_and_unload", "merge_adapter"])
def test_merging_into_a_quantized_weight_raises(method, safe_merge):
    model = copy.deepcopy(adapted(fb.convert(mlp(), "int8_weights")))
    with pytest.raises(NotImplementedError, match="cannot be merged into a quantized weight"):
        getattr(model, method)(safe_merge=safe_merge)
    assert isinstance(adapted(mlp()).merge_and_unload(safe_merge=safe_merge)[0], nn.Linear)


@pytest.mark.parametrize(
    "options", [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"init_lora_weights": "olora"}]
)
def test_what_reads_the_weight_as_a_tensor_raises(options):
    with pytest.raises((TypeError, AttributeError)):
        adapted(fb.convert(mlp(), "int8_weights"), **options)


@pytest.mark.hub
def test_lora_lowers_the_loss_of_a_real_model(real_device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = "The ferry at Orrin Sound leaves when the keeper's goat has eaten, and never on a day with an even date."
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids.to(real_device)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=F32).to(real_device)
    model = adapted(fb.convert(model, "fp8"))
    optimizer, losses = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3), []
    for _ in range(5):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print(f"{tokens.numel()} tokens, losses {losses}")
    assert losses[-1] < 0.8 * losses[0]


def test_converting_an_adapted_model_leaves_its_adapters_and_refuses_merging():
    model = fb.convert(adapted(mlp(), ["0"]), "int8_weights")
    assert [name for name, each in model.named_parameters() if each.requires_grad and "lora_" in name] == [
        f"base_model.model.0.lora_{side}.default.weight" for side in "AB"
    ]
    with pytest.raises(NotImplementedError, match="cannot be merged"):
        model.merge_and_unload(safe_merge=True)


def test_a_trainable_conv1d_refuses_a_merge_that_would_be_transposed():
    model = fb.convert(nn.Sequential(transformers.pytorch_utils.Conv1D(32, 32)), "fp8", trainable=True)
    with pytest.raises(NotImplementedError, match="cannot be merged"):
        adapted(model, ["0"]).merge_and_unload()
