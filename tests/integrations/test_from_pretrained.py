"""With the integration imported, transformers' own entry points give what `fb.load` does."""

import json

import peft
import pytest
import torch
import transformers
from loaded_cases import FP8, Q, edit, load, quantized_layers, tensors_of, write
from published_cases import AWQ, GPTQ, assert_same_logits, awq, blocks, gptq, nvfp4, publish
from written_cases import TOKENS, assert_same_layers, small_model, with_tokenizer

import fewbits as fb
import fewbits.integrations.transformers

LM = transformers.AutoModelForCausalLM


@pytest.fixture(autouse=True)
def switched_on(monkeypatch):
    monkeypatch.delenv("FEWBITS_TRANSFORMERS")


@pytest.mark.parametrize("kind", [LM, transformers.LlamaForCausalLM])
def test_it_gives_our_layers(tmp_path, kind):
    publish(tmp_path / "inner", "llama", AWQ, awq())
    model, info = kind.from_pretrained(
        tmp_path,
        subfolder="inner",
        dtype="bfloat16",
        attn_implementation="eager",
        use_cache=False,
        output_loading_info=True,
    )
    assert not any(info.values()) and model.config._attn_implementation == "eager" and not model.config.use_cache
    assert model.dtype == torch.bfloat16
    assert_same_layers(model, load(tmp_path / "inner", dtype=torch.bfloat16))


def test_a_convention_that_transformers_lacks(tmp_path):
    expected = publish(tmp_path, "llama", None, nvfp4)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "W4A16_NVFP4"}}))
    assert_same_logits(LM.from_pretrained(tmp_path), expected)
    edit(tmp_path, {f"{Q}.weight_scale_2": None})
    with pytest.raises(ValueError, match="weight_scale_2' is missing"):
        LM.from_pretrained(tmp_path)


def test_another_head(tmp_path):
    expected = publish(
        tmp_path, small_model("llama", torch.float32, tie_word_embeddings=False), GPTQ, gptq(), r"(_proj|head)\.weight"
    )
    model, info = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path, num_labels=3, output_loading_info=True
    )
    assert set(info["missing_keys"]) == {"score.weight"} and len(quantized_layers(model)) == 7
    assert (
        torch.equal(model.get_submodule(Q).weight, expected.get_submodule(Q).weight) and model.score.out_features == 3
    )


def test_a_pipeline_and_an_adapter(tmp_path, reference):
    source = LM.from_pretrained(with_tokenizer(tmp_path / "base", 32))
    expected = publish(tmp_path / "base", source, GPTQ, gptq())
    expected = peft.get_peft_model(expected, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    expected.save_pretrained(tmp_path / "adapter")
    assert_same_logits(LM.from_pretrained(tmp_path / "adapter"), expected)
    pipeline = transformers.pipeline("text-generation", str(tmp_path / "base"), device="cpu")
    assert len(quantized_layers(pipeline.model)) == 7 and pipeline("a", max_new_tokens=1)[0]["generated_text"]


def test_what_stays_with_transformers(tmp_path, monkeypatch):
    publish(tmp_path, "llama", FP8, blocks())
    assert quantized_layers(LM.from_pretrained(tmp_path))
    theirs = transformers.FineGrainedFP8Config(dequantize=True)
    assert not quantized_layers(LM.from_pretrained(tmp_path, quantization_config=theirs))
    write(tmp_path, quantization_config=FP8 | {"dequantize": True, "fmt": "unheard of"})
    with pytest.warns(UserWarning, match="leaves this checkpoint to transformers.* fmt is"):
        assert not quantized_layers(LM.from_pretrained(tmp_path))
    write(tmp_path, quantization_config=FP8 | {"dequantize": True})
    monkeypatch.setenv("FEWBITS_TRANSFORMERS", "0")
    assert not quantized_layers(LM.from_pretrained(tmp_path))


@pytest.mark.filterwarnings("error:fewbits leaves")
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{Q}.weight_scale_inv": None}, "weight_scale_inv.* is missing"),
        ({f"{Q}.weight_scale_inv": lambda scale: scale.repeat(2, 1)}, "weight_scale_inv.* has shape"),
        ({f"{Q}.weight": None, f"{Q}.weight_scale_inv": None}, f"{Q}.weight.* is missing"),
        ({f"{Q}.weight": lambda codes: codes.float()}, f"{Q}.weight.* has dtype"),
        ({f"{Q}.pre_quant_scale": torch.ones(128)}, "scales a layer's input"),
        ({"model.norm.weight": None}, "model.norm.weight.* is missing"),
        ({"model.norm.weight": lambda weight: weight[:3]}, "model.norm.weight' has shape"),
        ({"lm_head.weight": None}, "lm_head.weight.* is missing"),
    ],
)
def test_damage_is_an_error_also_where_transformers_knows_the_method(tmp_path, changes, message):
    model = small_model("llama", torch.float32, tie_word_embeddings=False)
    publish(tmp_path, model, FP8 | {"dequantize": True}, blocks())
    edit(tmp_path, changes)
    with pytest.raises(ValueError, match=message):
        LM.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        transformers.pipeline("text-generation", str(tmp_path), device="cpu")


def test_a_missing_buffer_or_a_cut_file_is_an_error(tmp_path):
    publish(tmp_path, "deepseek_v3", FP8, blocks())
    edit(tmp_path, {"model.layers.0.mlp.gate.e_score_correction_bias": None})
    with pytest.raises(ValueError, match=r"e_score_correction_bias.* is missing"):
        LM.from_pretrained(tmp_path)
    (path := tmp_path / "model.safetensors").write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="is truncated"):
        LM.from_pretrained(tmp_path)


def test_what_is_left_to_transformers_must_be_whole(tmp_path):
    publish(tmp_path, "llama", FP8 | {"dequantize": True}, blocks())
    edit(tmp_path, {"model.norm.weight": None})
    torch.save(tensors_of(tmp_path), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.warns(UserWarning, match="pickles"), pytest.raises(ValueError, match=r"norm\.weight.* is missing"):
        LM.from_pretrained(tmp_path)


@torch.no_grad()
def test_device_maps(tmp_path, real_device, reference):
    model = small_model("llama", torch.float32, num_hidden_layers=3, tie_word_embeddings=False)
    publish(folder := tmp_path / "model", model, GPTQ, gptq(scattered=True))
    main, whole = real_device.index if real_device.type == "cuda" else "cpu", load(folder, device=real_device)
    wanted, size = whole(TOKENS.to(real_device)).logits, sum(each.nbytes for each in whole.parameters())
    places = dict.fromkeys(["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb", "model.layers.0"], main)
    roomy, cramped = (
        LM.from_pretrained(
            folder, device_map="auto", max_memory={"cpu": 0, main: room}, offload_folder=tmp_path / "disk"
        )
        for room in (2 * size, 3 * size // 4)  # as floats, it would fit neither
    )
    assert [any(each.is_meta for each in model.parameters()) for model in (roomy, cramped)] == [False, True]
    spread = fb.load(folder, device_map=places | {"model.layers.1": "cpu", "model.layers.2": main})
    for model in (roomy, cramped, spread):
        assert torch.equal(model(TOKENS.to(real_device)).logits, wanted)
    for options, message in [
        ({"device_map": places}, "gives no device to model.layers.1"),
        ({"device_map": {"": "disk"}}, "offload_folder"),
        ({"device_map": "everywhere"}, "device_map is 'everywhere'"),
        ({"device_map": "auto", "device": "cpu"}, "both given"),
    ]:
        with pytest.raises(ValueError, match=message):
            fb.load(folder, **options)


def test_a_config_in_a_file_of_its_own(tmp_path):
    """transformers alone would find none of the weights, and fill the layers with random numbers."""
    expected = publish(tmp_path, "llama", None, gptq())
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 64}))
    assert_same_logits(LM.from_pretrained(tmp_path), expected)
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 3, "group_size": 64}))
    with pytest.raises(ValueError, match="bits is 3"):
        LM.from_pretrained(tmp_path)
