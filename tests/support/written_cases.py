"""Small models to write, and the weights that other readers find in what was written."""

import json
import re

import pytest
import tokenizers
import torch
import transformers

import fewbits as fb
from fewbits.nn._experts.float_experts import read_experts
from fewbits.nn._layer import QuantizedLayer

COMMON = {
    "vocab_size": 64,
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MODELS = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True},
    "ragged": {"model_type": "llama", "hidden_size": 192, "head_dim": 96},
    "qwen3_moe": {"num_experts": 12, "moe_intermediate_size": 128},
    "mixtral": {"num_local_experts": 4},
    "deepseek_v3": {
        "n_routed_experts": 4,
        "moe_intermediate_size": 128,
        "first_k_dense_replace": 0,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 128,
        "kv_lora_rank": 128,
        "qk_rope_head_dim": 128,
        "qk_nope_head_dim": 64,
        "v_head_dim": 64,
        "head_dim": 128,
        "num_key_value_heads": 2,
    },
    "llama4_text": {"num_local_experts": 2, "intermediate_size_mlp": 128},
    "gpt_oss": {"num_local_experts": 4},
    "granitemoe": {"num_local_experts": 4, "head_dim": 128},
}
TOKENS = torch.arange(3, 11)[None]


@torch.no_grad()
def small_model(kind, dtype=torch.bfloat16, **changes):
    """Its rows and columns differ in size, so that a scale in the wrong place shows."""
    config = transformers.AutoConfig.for_model(**({"model_type": kind} | COMMON | MODELS[kind] | changes))
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.1)
            elif parameter.ndim > 1:
                parameter.mul_(torch.rand(*parameter.shape[:-1], 1) + 0.5)
                parameter.mul_(torch.linspace(0.5, 2, parameter.shape[-1]))
    return model.eval()


def with_tokenizer(path, context):
    """Saves a tiny Llama, and a tokenizer that has one token for each byte."""
    vocabulary = {token: i for i, token in enumerate(["<s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>").save_pretrained(path)
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=64,
        intermediate_size=160,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=context,
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(path)
    return path


def described(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def our_weights(model):
    """Every parameter as transformers holds it, with the quantized ones decoded to float32."""
    found = {name: parameter.detach() for name, parameter in model.named_parameters()}
    for name, layer in model.named_modules():
        if isinstance(layer, fb.nn.Linear):
            found[f"{name}.weight"] = fb.dequantize(layer.weight)
        elif isinstance(layer, fb.nn.Experts):
            fused = not isinstance(layer.gate_up, tuple)
            first = fb.dequantize(layer.gate_up) if fused else torch.cat([*map(fb.dequantize, layer.gate_up)], 1)
            down = fb.dequantize(layer.down)
            if model.config.model_type == "gpt_oss":
                first, down = interleaved(first).mT, down.mT
                found[f"{name}.gate_up_proj_bias"] = interleaved(found.pop(f"{name}.gate_up_bias"))
                found[f"{name}.down_proj_bias"] = found.pop(f"{name}.down_bias")
            found |= {f"{name}.gate_up_proj": first, f"{name}.down_proj": down}
    return found


@torch.no_grad()
def with_weights_of(model, plain):
    """An unquantized model of the same config, given the values of the quantized one's weights."""
    state = model.state_dict()
    plain.load_state_dict({key: state[key] for key in plain.state_dict().keys() & state.keys()}, strict=False)
    for name, layer in model.named_modules():
        if isinstance(layer, fb.nn.Linear):
            plain.get_submodule(name).weight.copy_(fb.dequantize(layer.weight))
        elif isinstance(layer, fb.nn.Experts):
            first = layer.gate_up if isinstance(layer.gate_up, tuple) else (layer.gate_up,)
            target = read_experts(plain.get_submodule(name))
            for weight, q in zip(target.weights(), (*first, layer.down), strict=True):
                weight.copy_(fb.dequantize(q))
            if target.biased:
                target.module.gate_up_proj_bias.copy_(interleaved(state[f"{name}.gate_up_bias"]))
                target.module.down_proj_bias.copy_(state[f"{name}.down_bias"])
    return plain


def assert_refused_by_transformers(kind, folder):
    with pytest.raises((ValueError, RuntimeError), match=r"only fewbits\.load reads|not for transformers|mismatched"):
        kind.from_pretrained(folder)


def interleaved(halves):
    return torch.stack(halves.chunk(2, 1), 2).flatten(1, 2)


@torch.no_grad()
def their_weights(folder, run=True, **options):
    """What transformers loads with its defaults on the CPU. compressed-tensors decodes at the first call."""
    method = described(folder)["quant_method"]
    if method != "compressed-tensors":  # with a GPU these would stay quantized
        kind = {"fp8": transformers.FineGrainedFP8Config, "mxfp4": transformers.Mxfp4Config}.get(method)
        options |= {"quantization_config": kind(dequantize=True)} if kind else {}
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(loading.values()), loading
    if run:
        model.set_experts_implementation("eager")
        assert model(TOKENS).logits.isfinite().all()
    own = re.compile(r"(weight|input)_(scale|global_scale|shape|zero_point)$")
    return {name: parameter.detach() for name, parameter in model.named_parameters() if not own.search(name)}


def assert_same_weights(theirs, ours, roundings=0):
    """Theirs are ours rounded to the model's dtype, with as many more roundings to bfloat16 on the way."""
    assert theirs.keys() == ours.keys()
    for name, weight in theirs.items():
        if roundings:
            bound = ours[name].double().abs() * ((1 + 2.0**-8) ** (roundings + 1) - 1)
            assert ((weight.double() - ours[name].double()).abs() <= bound).all(), name
        else:
            assert torch.equal(weight, ours[name].to(weight.dtype)), name


def widened(text):
    """With one name for formats that differ in the width of their scales. A file's 16-bit ones are loaded as those."""
    return re.sub(r":scale=b?f16", "", text).replace("int4_1x128", "int4[1,128]")


def assert_same_layers(first, second):
    """Their descriptions have the formats of weights and inputs, and their states every bit of each."""
    layers = [
        [widened(str(each)) for each in model.modules() if isinstance(each, QuantizedLayer)]
        for model in (first, second)
    ]
    assert layers[0] == layers[1]
    ours, theirs = first.state_dict(), second.state_dict()
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        if name.endswith(".format"):
            assert widened(bytes(tensor.tolist()).decode()) == widened(bytes(theirs[name].tolist()).decode()), name
        else:
            assert torch.equal(tensor.double(), theirs[name].double()), name
