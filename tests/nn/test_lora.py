"""peft works on a converted model as it does on the float model with the same weights."""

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
from fewbits.integrations.transformers import FewbitsConfig
from tests.nn.test_revert import gpt2

F32 = torch.float32


def adapted(model, targets="all-linear", **options):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, **options))


def gradients(model):
    model(TOKENS, labels=TOKENS).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


def assert_close(found, expected):
    """Both are float32 throughout. Some 20 sums of up to 256 terms, each good to 4e-6, lie on any path."""
    assert (found - expected).abs().max() < 8e-5 * expected.abs().max()


@pytest.mark.parametrize(("source", "targets"), [("convert", ["q_proj", "v_proj", "up_proj"]), ("load", "all-linear")])
def test_lora_has_the_gradients_of_the_decoded_model(tmp_path, source, targets):
    model, twin = fb.convert(small_model("llama", F32), "fp8_weights"), small_model("llama", F32)
    if source == "load":
        model.save_pretrained(tmp_path)
        model = fb.load(tmp_path, device="cpu", dtype=F32)
    for name, layer in model.named_modules():
        if isinstance(layer, fb.nn.Linear):
            twin.get_submodule(name).weight.data = fb.dequantize(layer.weight)
    found, expected = (gradients(adapted(each, targets, init_lora_weights=False)) for each in (model, twin))
    assert found.keys() == expected.keys() and len(found) == (14 if source == "load" else 6)
    for name in expected:
        assert_close(found[name], expected[name])


EXPERTS = {"targets": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
CASES = {
    "experts": ("qwen3_moe", EXPERTS),
    "one weight of experts": ("mixtral", EXPERTS | {"target_parameters": ["experts.down_proj"]}),
    "transposed experts": ("gpt_oss", EXPERTS),
    "a linear layer's parameter": ("llama", {"targets": [], "target_parameters": ["v_proj.weight"]}),
    "dora": ("llama", {"use_dora": True}),
    "conv1d": ("gpt2", {}),
    "a square conv1d's parameter": ("gpt2", {"targets": [], "target_parameters": ["attn.c_proj.weight"]}),
    "dora on conv1d": ("gpt2", {"use_dora": True}),
    "modules_to_save": ("llama", {"targets": ["q_proj"], "modules_to_save": ["o_proj", "mlp"]}),
    "experts to save": ("gpt_oss", {"targets": ["q_proj"], "modules_to_save": ["experts"]}),
}


def with_exact_weights(kind):
    """A float model whose weights int8 holds, to within the rounding of their scales."""
    model = gpt2() if kind == "gpt2" else small_model(kind, F32)
    model.set_experts_implementation("eager")
    return fb.revert(fb.convert(model, "int8_weights"))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("order", ["convert first", "adapt first", "trainable"])
@pytest.mark.parametrize("case", CASES)
def test_an_adapter_trains_saves_and_merges_as_on_the_float_model(case, order, tmp_path):
    kind, options = CASES[case]
    base, options = with_exact_weights(kind), options | {"init_lora_weights": False}
    twin = adapted(copy.deepcopy(base), **options)
    if order == "adapt first":
        model = fb.convert(adapted(copy.deepcopy(base), **options), "int8_weights")
    else:
        recipe = fb.Recipe(fb.Format("int8", (1, -1))) if order == "trainable" else "int8_weights"
        model = adapted(fb.convert(copy.deepcopy(base), recipe, trainable=order == "trainable"), **options)
    check = assert_roughly if order == "trainable" else assert_close
    found, expected = gradients(model), gradients(twin)
    assert found.keys() == expected.keys()
    for name in expected:
        check(found[name], expected[name])
    with torch.no_grad():
        logits = twin(TOKENS).logits
        assert (logits - base(TOKENS).logits).norm() > 0.1 * logits.norm() or "to_save" in case.replace(" ", "_")
        check(model(TOKENS).logits, logits)
        model.save_pretrained(tmp_path)
        for each in (fb.convert(copy.deepcopy(base), "int8_weights"), base):
            assert_close(peft.PeftModel.from_pretrained(each, tmp_path)(TOKENS).logits, logits)
        before = copy.deepcopy(model.state_dict())
        model.merge_adapter(), model.unmerge_adapter()
        for key in (key for key in before if key.endswith((".data", ".scale"))):
            assert_same_bits(model.state_dict()[key], before[key])
        merged = model.merge_and_unload(safe_merge=order == "adapt first")
        assert any(isinstance(each, fb.nn.Linear | fb.nn.TrainableLinear) for each in merged.modules())
        assert_roughly(merged(TOKENS).logits, logits)


def assert_roughly(found, expected):
    """int8 rounds a row to under 1% of its norm, and a few layers lie on any path. A lost update is over 10%."""
    assert (found - expected).norm() < 0.05 * expected.norm()


@torch.no_grad()
def test_a_new_adapter_on_experts_keeps_their_inputs_quantized():
    base = fb.convert(small_model("mixtral", F32), "int8")
    model = adapted(copy.deepcopy(base), **EXPERTS)
    alone = fb.convert(small_model("mixtral", F32), "int8_weights")
    experts = [each.model.layers[0].mlp.experts for each in (base, model.base_model.model, alone)]
    given = torch.randn(9, 256), torch.randint(4, (9, 2)), torch.rand(9, 2)
    expected, found, unquantized = (each(*given) for each in experts)
    assert (found - expected).norm() < 0.1 * (unquantized - expected).norm()


def test_reverting_leaves_the_base_frozen():
    model = adapted(fb.convert(small_model("mixtral", F32)), **EXPERTS)
    count = model.get_nb_trainable_parameters()
    assert fb.revert(model).get_nb_trainable_parameters() == count


def test_a_second_adapter_loads_its_modules_to_save(tmp_path):
    options = {"targets": ["q_proj"], "modules_to_save": ["up_proj"]}
    trained = adapted(with_exact_weights("llama"), **options)
    for each in trained.parameters():
        each.data.add_(0.05 * each.requires_grad * torch.randn_like(each))
    trained.save_pretrained(tmp_path)
    model = fb.convert(adapted(with_exact_weights("llama"), **options), "int8_weights")
    model.load_adapter(tmp_path, "second")
    model.set_adapter("second")
    assert_close(model(TOKENS).logits, trained(TOKENS).logits)


@pytest.mark.parametrize("init", ["pissa", "olora"])
@torch.no_grad()
def test_an_adapter_may_start_from_the_weight(init):
    base, x = fb.convert(mlp(), "int8_weights"), torch.randn(5, 160)
    expected, model = base(x), adapted(base, init_lora_weights=init)
    assert isinstance(base[0].base_layer.weight, fb.nn.Weight)
    assert_roughly(model(x), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, F32])
def test_adapters_have_the_dtype_that_was_asked_for(dtype):
    lora = peft.LoraConfig(r=4, target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    model = peft.get_peft_model(fb.convert(small_model("mixtral")), lora, autocast_adapter_dtype=dtype == F32)
    assert {each.dtype for each in gradients(model).values()} == {dtype}


@pytest.mark.parametrize("source", ["convert", "load"])
@torch.no_grad()
def test_transformers_and_auto_peft_load_an_adapter_that_the_model_saves(source, tmp_path):
    with_exact_weights("qwen3_moe").save_pretrained(tmp_path / "base")
    model = fb.convert(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), "int8_weights")
    if source == "load":
        model.save_pretrained(tmp_path / "quantized")
        model = fb.load(tmp_path / "quantized", device="cpu")
    base = copy.deepcopy(model)
    parameters = EXPERTS["target_parameters"]
    model.add_adapter(
        peft.LoraConfig(
            task_type="CAUSAL_LM", r=4, target_modules=["q_proj"], target_parameters=parameters, init_lora_weights=False
        )
    )
    expected = model(TOKENS).logits
    model.save_pretrained(tmp_path / "adapter")
    base.load_adapter(tmp_path / "adapter")
    assert_same_bits(base(TOKENS).logits, expected)
    configs = [None] if source == "load" else [None, FewbitsConfig("int8_weights")]
    for config in configs:
        given = {"quantization_config": config} if config else {}
        again = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", **given)
        assert_close(again(TOKENS).logits, expected)
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter", **given)
    assert_close(again(TOKENS).logits, expected)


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
@torch.no_grad()
def test_merging_quantizes_the_sum_and_unmerging_takes_it_away(safe_merge):
    model, x = adapted(fb.convert(mlp(), "int8_weights"), ["0"], init_lora_weights=False), torch.randn(5, 160)
    layer, expected = model.base_model.model[0], model(x)
    total = layer.weight + layer.get_delta_weight("default")
    model.merge_adapter(safe_merge=safe_merge)
    assert_same_bits(layer.weight, fb.quantize(total, "int8_row"))
    model.unmerge_adapter()
    assert_same_bits(model(x), expected)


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


def test_a_merge_that_would_be_transposed_is_refused():
    model = fb.convert(nn.Sequential(transformers.pytorch_utils.Conv1D(32, 32)), "fp8", trainable=True)
    with pytest.raises(NotImplementedError, match="cannot be merged"):
        peft.get_peft_model(model, peft.LoHaConfig(target_modules=["0"])).merge_and_unload()
