"""Whatever is wrong with a checkpoint gets one message that names the file or the tensor."""

import json
import math
import shutil

import pytest
import safetensors.torch
import torch
from loaded_cases import EXPERTS, FP8, Q, block_fp8, compressed, edit, load, saved, tensors_of, write
from written_cases import assert_same_layers, described

from fewbits._checkpoints.folder.shards import Shards

SMALL = {"num_experts": 3, "hidden_size": 128}
SCALE, UP, NORM = f"{Q}.weight_scale_inv", f"{EXPERTS}.1.up_proj.weight", "model.norm.weight"
ALONE = "activations=False"


@pytest.fixture(scope="module")
def copy_of(tmp_path_factory):
    made = {}

    def copy(scheme, folder):
        if scheme not in made:
            source = tmp_path_factory.mktemp("source")
            if scheme == "fp8":
                block_fp8(source, "qwen3_moe", **SMALL)
            else:
                compressed(source, "qwen3_moe", {scheme: ["Linear"]}, **SMALL)
            made[scheme] = source
        return shutil.copytree(made[scheme], folder, dirs_exist_ok=True)

    return copy


def with_first(value):
    def change(tensor):
        values = tensor.float()
        values.view(-1)[0] = value
        return values.to(tensor.dtype)

    return change


@pytest.mark.parametrize(
    ("scheme", "changes", "message"),
    [
        ("fp8", {SCALE: lambda scale: scale.repeat(2, 1)}, rf"{SCALE}' in .*model.safetensors has shape \(2, 1\)"),
        ("fp8", {SCALE: lambda scale: scale.to(torch.uint8)}, f"{SCALE}.* has dtype torch.uint8"),
        ("fp8", {SCALE: with_first(math.inf)}, f"{SCALE}.* holds NaN or infinity"),
        ("fp8", {SCALE: lambda scale: (scale * math.nan).to(torch.float8_e8m0fnu)}, f"{SCALE}.* holds NaN"),
        ("fp8", {UP: with_first(math.nan)}, f"{UP}.* holds NaN"),
        ("fp8", {UP: with_first(-math.nan)}, f"{UP}.* holds NaN"),
        ("fp8", {NORM: with_first(math.nan)}, f"{NORM}.* holds NaN"),
        ("fp8", {UP: lambda codes: codes.view(torch.float8_e4m3fnuz)}, f"{UP}.* has dtype torch.float8_e4m3fnuz"),
        ("fp8", {UP: lambda codes: codes.float()}, f"{UP}.* has dtype torch.float32"),
        ("fp8", {UP: lambda codes: codes[:64]}, f"{UP}.* has shape"),
        ("fp8", {UP: None}, f"{UP}' is missing"),
        ("fp8", {f"{UP}_scale_inv": None}, f"{UP}_scale_inv.* is missing"),
        ("fp8", {UP: None, f"{UP}_scale_inv": None}, "expert 1 has no tensor like .*up_proj"),
        ("fp8", {NORM: None}, f"{NORM}.* is missing"),
        ("fp8", {"lm_head.weight": None}, "lm_head.weight.* is missing"),
        ("fp8", {NORM: lambda weight: weight[:3]}, rf"{NORM}' has shape \(3,\)"),
        ("fp8", {NORM: lambda weight: weight.to(torch.float8_e4m3fn)}, f"{NORM}.* is quantized, but only"),
        ("fp8", {f"{Q}.pre_quant_scale": torch.ones(128)}, "pre_quant_scale.* scales a layer's input"),
        ("fp8", {f"{Q}.weight_zero_point": torch.ones(1)}, "weight_zero_point.* has no meaning in fp8_128x128"),
        ("fp8", {"model.layers.1.mlp.gate.weight": torch.ones(3, 128)}, r"layers\.1.* has no place"),
        ("fp8", {"\x1b[2Jname": torch.ones(1)}, r"'\\x1b\[2Jname'"),
        ("FP8", {f"{Q}.input_scale": None}, f"{Q}.input_scale' is missing.*{ALONE}"),
        ("FP8", {f"{Q}.input_scale": with_first(0)}, f"input_scale.* must be positive.*{ALONE}"),
        ("FP8", {f"{EXPERTS}.1.up_proj.input_scale": with_first(7)}, f"different scales for it.*{ALONE}"),
        ("NVFP4", {f"{Q}.input_global_scale": None}, f"input_global_scale' is missing.*{ALONE}"),
        ("NVFP4", {f"{UP}_global_scale": None}, f"{UP}_global_scale' is missing"),
        ("NVFP4", {f"{UP}_scale": with_first(math.nan)}, f"{UP}_scale.* holds NaN"),
        ("W4A16", {f"{UP}_shape": lambda shape: shape - 1}, f"{UP}_shape.* holds"),
        ("W4A16", {f"{UP}_g_idx": torch.arange(128) % 2}, f"{UP}_g_idx.* its full size"),
        ("W4A16", {f"{UP}_zero_point": torch.ones(128, 1, dtype=torch.int8)}, f"{UP}_zero_point.* symmetric"),
        ("W4A16_ASYM", {f"{UP}_zero_point": None}, f"{UP}_zero_point' is missing"),
    ],
)
def test_bad_tensors(tmp_path, copy_of, scheme, changes, message):
    edit(copy_of(scheme, tmp_path), changes)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)
    if ALONE in message:
        assert load(tmp_path, activations=False).get_submodule(Q).activation is None


def group(**changes):
    def change(settings):
        (only,) = settings["config_groups"].values()
        for name, value in changes.items():
            only[name] = (only.get(name) or {}) | value if isinstance(value, dict) else value
        return settings

    return change


def transform(location):
    return {"transform_config": {"config_groups": {"r": {"apply": [{"targets": ["Linear"], "location": location}]}}}}


@pytest.mark.parametrize(
    ("scheme", "change", "message"),
    [
        ("fp8", {"quant_method": "hqq"}, "config.json: quant_method is 'hqq'; it must be one of fp8"),
        ("fp8", {"fmt": "e3m4"}, "fmt is 'e3m4'"),
        ("fp8", {"weight_block_size": [64, 64]}, "weight_scale_inv.* has shape"),
        ("fp8", {"weight_block_size": 128}, "config.json has a malformed"),
        ("fp8", {"activation_scheme": "delayed"}, f"activation_scheme is 'delayed'.*{ALONE}"),
        ("fp8", {"activation_scheme": "static"}, f"activation_scale' is missing.*{ALONE}"),
        ("fp8", {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
        ("fp8", lambda _: None, "has no quantization_config; .* fewbits.convert"),
        ("W4A16", {"format": "marlin-24"}, "format is 'marlin-24'"),
        ("W4A16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity format is 'sparse-24-bitmask'"),
        ("W4A16", transform("input"), "the transform 'r' is applied at 'input'"),
        ("W4A16", {"ignore": ["re:.*q_proj"]}, f"{Q}.* ignores"),
        ("W4A16", {"ignore": ["re:("]}, "config.json has a malformed"),
        ("W4A16", group(targets=["re:.*experts"]), "no group in config.json"),
        ("W4A16", group(weights={"num_bits": 3}), "num_bits is 3"),
        ("FP8", group(output_activations={"num_bits": 8}), f"results of layers.*{ALONE}"),
        ("FP8", group(input_activations={"num_bits": 6}), f"num_bits is 6.*{ALONE}"),
        ("FP8_DYNAMIC", group(input_activations={"strategy": "group", "group_size": 8}), f"blocks of 8.*{ALONE}"),
    ],
)
def test_bad_configs(tmp_path, copy_of, scheme, change, message):
    settings = described(copy_of(scheme, tmp_path))
    write(tmp_path, quantization_config=change(settings) if callable(change) else settings | change)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)
    if ALONE in message:
        assert load(tmp_path, activations=False).get_submodule(Q).activation is None


def test_what_changes_no_number_is_accepted(tmp_path, copy_of):
    expected = load(copy_of("W4A16", tmp_path))
    settings = described(tmp_path) | transform("weight_input") | {"sparsity_config": {"format": "dense"}}
    write(tmp_path, quantization_config=group(weights={"actorder": "weight"})(settings))
    zeros = torch.zeros(128, 1, dtype=torch.int8)
    edit(tmp_path, {f"{UP}_g_idx": torch.zeros(128, dtype=torch.int32), f"{UP}_zero_point": zeros})
    assert_same_layers(load(tmp_path), expected)


def test_scales_for_the_cache_are_never_dropped_silently(tmp_path, copy_of):
    edit(copy_of("FP8", tmp_path), {"model.layers.0.self_attn.k_scale": torch.ones(1)})
    with pytest.warns(UserWarning, match="quantized keys and values") as caught:
        load(tmp_path)
    assert caught[0].filename.endswith("loaded_cases.py")


def test_a_config_that_promises_what_the_tensors_are_not(tmp_path):
    write(tmp_path, saved(tmp_path, "llama"), quantization_config=FP8)
    with pytest.raises(ValueError, match="has no quantized weight"):
        load(tmp_path)


def test_blocks_that_span_interleaved_gates_and_ups(tmp_path):
    block_fp8(tmp_path, "gpt_oss", hidden_size=128)
    with pytest.raises(ValueError, match="cuts across the blocks"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data[:100], "is truncated"),
        (lambda data: b"", "is truncated"),
        (lambda data: data + b"\0", "is damaged"),
        (lambda data: data.replace(b'"F32"', b'"F16"', 1), "is damaged"),
        (lambda data: data.replace(b'"F32"', b'"F33"', 1), "has dtype 'F33'"),
        (lambda data: data.replace(b"{", b"?", 1), "is not valid JSON"),
        (lambda data: data.replace(b"k_norm", b"q_norm", 1), "twice"),
        (lambda data: b"version https://git-lfs", "Git LFS pointer"),
    ],
)
def test_a_damaged_file(tmp_path, copy_of, damage, message):
    path = copy_of("fp8", tmp_path) / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"model.safetensors.* {message}"):
        load(tmp_path)


def test_a_file_that_is_cut_while_it_is_read(tmp_path, copy_of):
    shards = Shards(copy_of("fp8", tmp_path))
    assert torch.equal(shards.read("lm_head.weight", 3), tensors_of(tmp_path)["lm_head.weight"][3])
    (tmp_path / "model.safetensors").write_bytes(b"")
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated: it ends inside the tensor 'lm_head"):
        shards.read("lm_head.weight")


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("../outside.safetensors", "names the shard '../outside.safetensors'"),
        ("{outside}", "names the shard"),
        ("..\\outside.safetensors", "names the shard"),
        ("weights.bin", "names the shard 'weights.bin'"),
        ("absent.safetensors", "absent.safetensors is missing"),
        ("again.safetensors", f"'{NORM}' is in both .*again.safetensors and .*all.safetensors"),
        ("all.safetensors", "all.safetensors has no tensor 'extra'"),
    ],
)
def test_a_bad_index(tmp_path, copy_of, file, message):
    folder, outside = copy_of("fp8", tmp_path / "model"), tmp_path / "outside.safetensors"
    files = dict.fromkeys(tensors_of(folder), "all.safetensors") | {"extra": file.format(outside=outside)}
    (folder / "model.safetensors").rename(folder / "all.safetensors")
    for path in (outside, folder / "again.safetensors"):
        safetensors.torch.save_file({"extra": torch.ones(1), NORM: torch.ones(128)}, path)
    with pytest.raises(ValueError, match="has neither model.safetensors nor"):  # noqa: RUF043
        load(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    with pytest.raises(ValueError, match=message):
        load(folder)


def test_bad_arguments(tmp_path):
    (tmp_path / "file").touch()
    for source, options, error, message in [
        (tmp_path / "absent", {}, ValueError, "there is no folder"),
        (tmp_path / "file", {}, ValueError, "is a file"),
        (tmp_path, {}, ValueError, "config.json is missing"),
        (tmp_path, {"revision": "main"}, ValueError, "revision is 'main'"),
        (3, {}, TypeError, "is a int"),
        (tmp_path, {"dtype": torch.float64}, TypeError, "dtype is torch.float64"),
        (tmp_path, {"device": "auto"}, ValueError, "device is 'auto'"),
        (tmp_path, {"device": "cuda:99"}, ValueError, "device is 'cuda:99'"),
        (tmp_path, {"activations": "fp8"}, TypeError, "activations is 'fp8'"),
    ]:
        with pytest.raises(error, match=message):
            load(source, **options)
