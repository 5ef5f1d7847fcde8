"""`fewbits.load` finds in a checkpoint what other projects' code put there, or finds there itself."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from gemm_check import assert_product
from loaded_cases import (
    EXPERTS,
    FP8,
    PROJECTION,
    Q,
    block_fp8,
    compressed,
    edit,
    load,
    quantized_layers,
    saved,
    tensors_of,
    with_values,
    write,
)
from torch.utils._python_dispatch import TorchDispatchMode
from written_cases import TOKENS, assert_same_layers, assert_same_weights, our_weights, their_weights

import fewbits as fb

E8M0 = torch.float8_e8m0fnu
FEW = {"num_experts": 3}


@pytest.mark.parametrize(
    ("kind", "scale_dtype"),
    [("llama", torch.bfloat16), ("deepseek_v3", E8M0), ("qwen3_moe", torch.float32), ("mixtral", torch.float32)],
)
def test_fp8_has_the_weights_that_transformers_reads(tmp_path, kind, scale_dtype):
    block_fp8(tmp_path, kind, scale_dtype, **({"head_dim": 128} if kind != "deepseek_v3" else {}))
    model = load(tmp_path)
    assert_same_weights(their_weights(tmp_path, run=False), our_weights(model))
    expected = fb.Format("e4m3", (1, 128), scale="pow2" if scale_dtype == E8M0 else "f32")
    layers = quantized_layers(model).values()
    assert {each.activation if isinstance(each, fb.nn.Linear) else each.hidden_format for each in layers} == {expected}
    assert not model.training


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("ragged", {}),
        ("qwen3_moe", FEW | {"moe_intermediate_size": 160, "hidden_size": 192}),
        ("qwen3_moe", FEW | {"moe_intermediate_size": 160, "fused": True}),  # a block straddles the gate and up
        ("qwen3_moe", FEW | {"fused": True}),
        ("granitemoe", {}),
    ],
)
def test_partial_blocks_and_fused_experts(tmp_path, real_device, kind, changes):
    values = block_fp8(tmp_path / "fp8", kind, **changes)
    model = load(tmp_path / "fp8", device=real_device, activations=False)
    assert {each.device for each in (*model.parameters(), *model.buffers())} == {real_device}
    ours = {name: each.cpu() for name, each in our_weights(model).items()}
    assert_same_weights(with_values(tmp_path / "plain", kind, values, **changes), ours)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain")(TOKENS).logits
    # Both are float32 products of the same weights, a few layers deep; a GPU may multiply in TF32.
    bound = 2.0**-8 if real_device.type == "cuda" else 2.0**-16
    assert (model(TOKENS.to(real_device)).logits.cpu() - expected).abs().max() < bound * expected.abs().max()


def custom(weights, inputs=None):
    return {"group": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}


PRESETS = ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W8A16", "W4A16", "W4A16_ASYM", "W4AFP8", "NVFP4", "NVFP4A16"]
GROUPS = {name: {name: ["Linear"]} for name in (*PRESETS, "MXFP4A16", "MXFP8")} | {
    "static affine": custom({"strategy": "channel", "symmetric": False}, {"strategy": "tensor", "symmetric": False}),
    "packed affine": custom({"strategy": "channel", "symmetric": False}),
    "packed tensor": custom({"strategy": "tensor", "symmetric": False, "num_bits": 4}),
}


@pytest.mark.parametrize(
    ("kind", "scheme"),
    [
        *(("llama", scheme) for scheme in GROUPS),
        *(("qwen3_moe", scheme) for scheme in ("FP8", "W4A16_ASYM", "NVFP4", "static affine")),
        ("deepseek_v3", "FP8_BLOCK"),
    ],
)
@torch.no_grad()
def test_what_compressed_tensors_writes(tmp_path, kind, scheme):
    changes = {"llama": {"head_dim": 128}, "qwen3_moe": FEW, "deepseek_v3": {}}[kind]
    values, rounders = compressed(tmp_path / "written", kind, GROUPS[scheme], **changes)
    model = load(tmp_path / "written")
    theirs = with_values(tmp_path / "plain", kind, values, **changes)
    assert_same_weights(theirs, our_weights(model))
    layer, x = model.get_submodule("model.layers.0.self_attn.o_proj"), torch.randn(1, 5, 256)
    x = x[..., : layer.in_features]
    assert (layer.activation is None) == (not rounders)
    # Their dynamic int8 divides by 127.5 where servers divide by 127, and their MX scales may clip.
    if rounders and scheme not in ("W8A8", "MXFP8"):
        bias = None if layer.bias is None else layer.bias.detach()
        assert_product(layer(x)[0], rounders["model.layers.0.self_attn.o_proj"](x)[0], layer.weight, bias)
    if kind == "qwen3_moe" and rounders:
        x, experts = torch.randn(3, 256), model.get_submodule(EXPERTS)
        for number, result in enumerate(experts(x, torch.arange(3)[:, None], torch.ones(3, 1))):
            gate, up, down = [f"{EXPERTS}.{number}.{name}_proj" for name in ("gate", "up", "down")]
            row = rounders[gate](x[None, [number]])
            hidden = F.silu(row @ values[f"{gate}.weight"].T) * (row @ values[f"{up}.weight"].T)
            expected = rounders[down](hidden) @ values[f"{down}.weight"].T
            # float32 sums, unless a hidden value falls on the other side of a tie: one step in one of 128 terms.
            # With the scales of another expert the difference is that of two roundings in all of them, above 1%.
            assert (result - expected).norm() < 0.005 * expected.norm()


def test_groups_targets_and_ignored_layers(tmp_path):
    groups = {"W4A16": ["Linear"], "FP8_DYNAMIC": ["re:.*self_attn.*"], "NVFP4A16": [Q]}
    values, _ = compressed(tmp_path / "written", "llama", groups, ignore=["re:.*down_proj"])
    model = load(tmp_path / "written")
    assert_same_weights(with_values(tmp_path / "plain", "llama", values), our_weights(model))
    elements = {name.split(".")[-1][0]: each.weight.format.element for name, each in quantized_layers(model).items()}
    assert elements == {"q": "e2m1", "k": "e4m3", "v": "e4m3", "o": "e4m3", "g": "int4", "u": "int4"}


def test_mxfp4_has_the_weights_that_transformers_reads(tmp_path, real_device):
    tensors = saved(tmp_path, "gpt_oss", torch.bfloat16, hidden_size=128)  # down is square, as in the real one
    for name in (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"):
        count, columns, rows = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (count, rows, columns // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(119, 124, (count, rows, columns // 32), dtype=torch.uint8)
    write(tmp_path, tensors, quantization_config={"quant_method": "mxfp4"}, dtype=None)
    model = load(tmp_path, device=real_device)
    assert model.dtype == torch.bfloat16
    ours = {name: each.cpu() for name, each in our_weights(model).items()}
    assert_same_weights(their_weights(tmp_path, run=False, dtype=torch.bfloat16), ours)
    assert model(TOKENS.to(real_device)).logits.isfinite().all()


@pytest.mark.parametrize("place", ["config.json", "hf_quant_config.json"])
def test_modelopt_multiplies_by_its_scales(tmp_path, place):
    folder, values = tmp_path / "nvfp4", {}
    tensors = saved(folder, "qwen3_moe", **FEW)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in filter(PROJECTION.fullmatch, list(tensors)):
        (rows, columns), stem = tensors[name].shape, name.removesuffix(".weight")
        codes = torch.randint(16, (rows, columns), dtype=torch.uint8)
        scale, outer = (torch.rand(rows, columns // 16) * 448).to(torch.float8_e4m3fn), (1 + torch.rand(())) * 1e-5
        tensors |= {name: codes[:, 0::2] | codes[:, 1::2] << 4, f"{name}_scale": scale, f"{name}_scale_2": outer}
        tensors[f"{stem}.input_scale"] = torch.tensor(0.002 * (2 if stem.endswith("1.down_proj") else 1))
        values[name] = torch.cat([magnitudes, -magnitudes])[codes.long()] * (scale.float() * outer).repeat_interleave(
            16, 1
        )
    tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.ones(())
    settings = {"quant_algo": "NVFP4", "group_size": 16, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    write(
        folder, tensors, quantization_config=settings | {"quant_method": "modelopt"} if place == "config.json" else None
    )
    if place != "config.json":
        (folder / place).write_text(json.dumps({"quantization": settings}))
    with pytest.warns(UserWarning, match="quantized keys and values"):
        model = load(folder)
    assert_same_weights(with_values(tmp_path / "plain", "qwen3_moe", values, **FEW), our_weights(model))
    experts = model.get_submodule(EXPERTS)
    assert torch.equal(experts.input_format.global_scale, torch.tensor(0.002))
    assert torch.equal(experts.hidden_format.global_scale.flatten(), torch.tensor([0.002, 0.004, 0.002]))
    assert model(TOKENS).logits.isfinite().all()


@pytest.mark.parametrize(("scale", "input_scale"), [("scale_inv", "activation_scale"), ("scale", "input_scale")])
def test_static_fp8_and_the_weights_alone(tmp_path, scale, input_scale):
    tensors = saved(tmp_path, "llama")
    tensors[f"{Q}.weight"] = torch.full((128, 256), 3.0).to(torch.float8_e4m3fn)
    tensors |= {f"{Q}.weight_{scale}": torch.tensor(0.5), f"{Q}.{input_scale}": torch.tensor(2.0**-9)}
    tensors[f"{Q}.bias"].zero_()
    whole = {"weight_block_size": None} if scale == "scale_inv" else {}
    write(tmp_path, tensors, quantization_config={"quant_method": "fp8", "activation_scheme": "static"} | whole)
    assert (load(tmp_path).get_submodule(Q)(torch.ones(256)) == 256 * 1.5 * 448 * 2.0**-9).all()  # ones saturate
    assert (load(tmp_path, activations=False).get_submodule(Q)(torch.ones(256)) == 256 * 1.5).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, E8M0])
def test_lost_scale(tmp_path, dtype):
    block_fp8(tmp_path, "llama")
    codes, scale = torch.full((128, 256), 448.0).to(torch.float8_e4m3fn), torch.full((1, 2), 2.0**-8).to(dtype)
    edit(tmp_path, {f"{Q}.weight": codes, f"{Q}.weight_scale_inv": scale})
    assert (fb.dequantize(load(tmp_path).get_submodule(Q).weight) == 1.75).all()
    edit(tmp_path, {f"{Q}.weight_scale_inv": None})
    with pytest.raises(ValueError, match=f"layer '{Q}' cannot be loaded: .*weight_scale_inv.* is missing"):
        load(tmp_path)


def test_scales_that_are_promised_as_powers_and_are_not_keep_their_values(tmp_path):
    values = block_fp8(tmp_path, "llama")
    write(tmp_path, quantization_config=FP8 | {"scale_fmt": "ue8m0"})
    weight = load(tmp_path).get_submodule(Q).weight
    assert weight.format.scale == "f32" and torch.equal(fb.dequantize(weight), values[f"{Q}.weight"])


class LargestFloats(TorchDispatchMode):
    most = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        wide = isinstance(result, torch.Tensor) and result.is_floating_point() and result.itemsize > 1
        if wide and not result.is_meta:
            self.most = max(self.most, result.untyped_storage().nbytes() // result.itemsize)
        return result


def test_weights_stay_small_throughout(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # so that all of it happens on this thread
    values = block_fp8(tmp_path, "qwen3_moe", dtype=torch.bfloat16, vocab_size=16, head_dim=128)
    with LargestFloats() as seen:
        model = load(tmp_path)
    assert seen.most == 16 * 256 < min(each.numel() for each in values.values())  # the embeddings
    storages = [each.untyped_storage() for layer in quantized_layers(model).values() for each in layer.buffers()]
    assert sum(each.nbytes() for each in storages) <= 0.52 * 2 * sum(each.numel() for each in values.values())


def test_shards_links_accents_and_byte_order_marks(tmp_path):
    plain, blobs, folder = tmp_path / "plain", tmp_path / "blobs", tmp_path / "modèle à 8 bits"
    block_fp8(plain, "llama")
    tensors = tensors_of(plain)
    files = {name: f"{'échelles' if 'scale' in name else 'the rest'}.safetensors" for name in tensors}
    blobs.mkdir(), folder.mkdir()
    for number, file in enumerate(set(files.values())):
        safetensors.torch.save_file({k: v for k, v in tensors.items() if files[k] == file}, blobs / str(number))
        (folder / file).symlink_to(f"../blobs/{number}")
    index = json.dumps({"weight_map": files}, ensure_ascii=False)
    (folder / "model.safetensors.index.json").write_text(index, encoding="utf-8-sig")
    (folder / "config.json").write_text((plain / "config.json").read_text(), encoding="utf-8-sig")
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 6]}', encoding="utf-8-sig")
    model = load(str(folder))
    assert_same_layers(model, load(plain))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.generation_config.eos_token_id == [5, 6]


def test_the_layer_that_predicts_further_tokens_is_passed_over(tmp_path):
    block_fp8(tmp_path, "deepseek_v3")
    expected, tensors = load(tmp_path), tensors_of(tmp_path)
    extra = {name.replace("layers.0", "layers.1"): each.clone() for name, each in tensors.items() if "layers" in name}
    write(tmp_path, tensors | extra | {"model.layers.1.eh_proj.weight": torch.ones(4, 4)}, num_nextn_predict_layers=1)
    assert_same_layers(load(tmp_path), expected)
    assert expected.model.layers[0].mlp.gate.e_score_correction_bias.dtype == torch.float32


def test_options_and_no_code_from_the_checkpoint(tmp_path):
    block_fp8(tmp_path, "llama")
    (tmp_path / "own.py").write_text("raise SystemExit('this ran')")
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    write(tmp_path, auto_map=code, _attn_implementation_internal="own", attn_implementation="own")
    assert load(tmp_path).config._attn_implementation == "sdpa"
    model = load(tmp_path, dtype=torch.float16, attn_implementation="fewbits")
    assert model.config._attn_implementation == "fewbits" and model(TOKENS).logits.dtype == torch.float16
    write(tmp_path, model_type="own")
    with pytest.raises(ValueError, match=r"config\.json has the model_type 'own'.*never run"):
        load(tmp_path)


def test_a_hub_id_fetches_configs_and_the_indexed_shards_alone(tmp_path, monkeypatch):
    import huggingface_hub
    from huggingface_hub.utils import filter_repo_objects

    remote, cache = tmp_path / "remote", tmp_path / "0123abc"
    block_fp8(remote, "llama")
    expected, files = load(remote), dict.fromkeys(tensors_of(remote), "part[1].safetensors")
    (remote / "model.safetensors").rename(remote / "part[1].safetensors")
    (remote / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    wanted = sorted(path.name for path in remote.iterdir())
    for name in ("pytorch_model.bin", "own.py", "consolidated.safetensors"):
        (remote / name).touch()
    cache.mkdir()

    def download(name, revision, allow_patterns):
        assert name == "someone/model" and revision in ("v2", cache.name)
        for file in filter_repo_objects([path.name for path in remote.iterdir()], allow_patterns=allow_patterns):
            if not (cache / file).exists():
                (cache / file).symlink_to(remote / file)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert_same_layers(load("someone/model", revision="v2"), expected)
    assert sorted(path.name for path in cache.iterdir()) == wanted


@pytest.mark.parametrize("scheme", ["FP8", "NVFP4", "W4A16_ASYM"])
def test_a_loaded_model_saves_and_loads_back(tmp_path, scheme):
    compressed(tmp_path / "first", "qwen3_moe", GROUPS[scheme], **FEW)
    model = load(tmp_path / "first")
    model.save_pretrained(tmp_path / "second", portable=False)
    assert_same_layers(load(tmp_path / "second"), model)


def test_tied_linear_layers_share_the_weight_that_is_stored_once(tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 64, "num_attention_heads": 2, "n_mamba_heads": 2, "mamba_d_state": 8}
    config = transformers.Zamba2Config(num_hidden_layers=2, layers_block_type=["hybrid"] * 2, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tensors, name = tensors_of(tmp_path), "model.layers.{}.shared_transformer.feed_forward.down_proj"
    key = f"{name.format(0)}.weight"
    q = fb.quantize(tensors[key], "fp8_128x128")
    write(tmp_path, tensors | {key: q.data, f"{key}_scale_inv": q.scale}, quantization_config=FP8)
    first, second = map(load(tmp_path).get_submodule, map(name.format, range(2)))
    assert isinstance(second, fb.nn.Linear) and second.activation == first.activation
    assert torch.equal(fb.dequantize(second.weight), fb.dequantize(q))
    assert second.weight.data.data_ptr() == first.weight.data.data_ptr()


@pytest.mark.parametrize("name", ["llama-nvfp4", "mixtral-int8"])
def test_what_the_first_release_wrote_opens_whole(tmp_path, name):
    """In ModelOpt's convention with a global scale for each projection, and with packed int8 experts."""
    folder = Path(__file__).parents[1] / "project" / "stored" / f"{name}-0.1.0"
    model, expected = load(folder), safetensors.torch.load_file(f"{folder}.safetensors")
    state = model.state_dict()
    assert state.keys() == expected.keys()
    assert all(torch.equal(state[key].double(), expected[key].double()) for key in state)
    model.save_pretrained(tmp_path, portable=False)
    assert_same_layers(load(tmp_path), model)
