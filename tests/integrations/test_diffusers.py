"""diffusers quantizes while it loads, and saves and loads what is converted."""

import json

import pytest
import safetensors.torch
import torch
from written_cases import assert_same_layers

import fewbits as fb

diffusers = pytest.importorskip("diffusers")
from fewbits.integrations.diffusers import FewbitsConfig  # noqa: E402

KIND = diffusers.DiTTransformer2DModel


def transformer():
    return KIND(num_attention_heads=2, attention_head_dim=64, num_layers=1, sample_size=4).eval()


@pytest.mark.parametrize(("recipe", "shard"), [("nvfp4", "100KB"), ("int8", "1GB")])
@torch.no_grad()
def test_loading_quantizes_as_convert_does_and_a_save_loads_again(tmp_path, reference, recipe, shard):
    transformer().save_pretrained(tmp_path / "plain", max_shard_size=shard)
    options = {"torch_dtype": torch.bfloat16}
    expected = fb.convert(KIND.from_pretrained(tmp_path / "plain", **options), recipe)
    model = KIND.from_pretrained(tmp_path / "plain", quantization_config=FewbitsConfig(recipe), **options)
    assert_same_layers(model, expected)
    model.save_pretrained(tmp_path / "saved", max_shard_size="20KB" if shard == "100KB" else shard)
    assert_same_layers(again := KIND.from_pretrained(tmp_path / "saved", **options), expected)
    inputs = torch.randn(1, 4, 4, 4, dtype=torch.bfloat16), torch.tensor([3]), torch.tensor([5])
    assert torch.equal(again(*inputs)[0], expected(*inputs)[0])
    assert {each.dtype for each in again.parameters()} == {torch.bfloat16}
    again.dequantize().save_pretrained(tmp_path / "reverted")
    assert_same_layers(KIND.from_pretrained(tmp_path / "reverted", **options), fb.revert(expected))


def test_a_pipeline(tmp_path, reference):
    pipeline = diffusers.DiTPipeline(transformer(), diffusers.AutoencoderKL(), diffusers.DDIMScheduler())
    pipeline.save_pretrained(tmp_path / "plain")
    config = diffusers.PipelineQuantizationConfig(quant_mapping={"transformer": FewbitsConfig("int8")})
    diffusers.DiTPipeline.from_pretrained(tmp_path / "plain", quantization_config=config).save_pretrained(
        tmp_path / "saved", variant="int8"
    )
    loaded = diffusers.DiTPipeline.from_pretrained(tmp_path / "saved", variant="int8")
    assert_same_layers(loaded.transformer, fb.convert(pipeline.transformer, "int8"))


def test_a_damaged_checkpoint(tmp_path, reference):
    fb.convert(transformer(), "int8").save_pretrained(tmp_path)
    path, config = tmp_path / "diffusion_pytorch_model.safetensors", tmp_path / "config.json"
    state = safetensors.torch.load(path.read_bytes())
    for key in ("proj_out_1.weight.scale", "proj_out_1.bias", "pos_embed.proj.weight"):
        safetensors.torch.save_file({name: each for name, each in state.items() if name != key}, path)
        with pytest.raises(ValueError, match=f"{key}' is missing"):
            KIND.from_pretrained(tmp_path)
        safetensors.torch.save_file(state | {key: state[key][:3]}, path)
        with pytest.raises(ValueError, match="shape"):
            KIND.from_pretrained(tmp_path)
    safetensors.torch.save_file(state, path)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attention_head_dim": 32}))
    with pytest.raises(ValueError, match="shape"):
        KIND.from_pretrained(tmp_path)
