"""Checkpoints that other projects' code writes, and ways to damage them."""

import json
import re

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from written_cases import small_model

import fewbits as fb

PROJECTION = re.compile(r".*(_proj|_proj_with_mqa|\.w\d)\.weight")
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
Q, EXPERTS = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.experts"


def tensors_of(folder):
    return {name: each.clone() for name, each in safetensors.torch.load_file(folder / "model.safetensors").items()}


def write(folder, tensors=None, **settings):
    if tensors is not None:
        safetensors.torch.save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def edit(folder, changes):
    """None removes a tensor, and a function changes it."""
    tensors = tensors_of(folder)
    for name, change in changes.items():
        tensors[name] = change(tensors[name]) if callable(change) else change
    write(folder, {name: each for name, each in tensors.items() if each is not None})


def saved(folder, kind, dtype=torch.float32, fused=False, **changes):
    small_model(kind, dtype, **changes).save_pretrained(folder, save_original_format=not fused)
    return tensors_of(folder)


def in_blocks(weight, scale_dtype=torch.float32):
    """e4m3 codes, a scale for each 128x128 with partial ones at the edges, and the values that they stand for."""
    rows, columns = weight.shape[-2:]
    padded = F.pad(weight.float().abs(), (0, -columns % 128, 0, -rows % 128))
    scale = padded.unflatten(-1, (-1, 128)).unflatten(-3, (-1, 128)).amax((-3, -1)) / 440
    scale = (scale.log2().ceil().exp2() if scale_dtype == torch.float8_e8m0fnu else scale).to(scale_dtype)
    spread = scale.float().repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :rows, :columns]
    codes = (weight.float() / spread).to(torch.float8_e4m3fn)
    return codes, scale, codes.float() * spread


def block_fp8(folder, kind, scale_dtype=torch.float32, dtype=torch.float32, **changes):
    """Returns the values of the quantized weights, by their names in the checkpoint."""
    tensors, values = saved(folder, kind, dtype, **changes), {}
    for name in list(tensors):
        if PROJECTION.fullmatch(name) or name.endswith(("_proj", "put_linear.weight")):
            tensors[name], tensors[f"{name}_scale_inv"], values[name] = in_blocks(tensors[name], scale_dtype)
    powers = {"scale_fmt": "ue8m0"} if scale_dtype == torch.float8_e8m0fnu else {}
    write(folder, tensors, quantization_config=FP8 | powers)
    return values


def with_values(folder, kind, values, **changes):
    """The parameters of the model that transformers makes of the unquantized checkpoint with these values in it."""
    write(folder, saved(folder, kind, **changes) | values)
    return dict(transformers.AutoModelForCausalLM.from_pretrained(folder).named_parameters())


@torch.no_grad()
def compressed(folder, kind, groups, ignore=(), **changes):
    """compressed-tensors quantizes every projection. Returns their values, and their inputs' rounding as functions."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    tensors, tree = saved(folder, kind, **changes), nn.Module()
    for name in filter(PROJECTION.fullmatch, list(tensors)):
        parent, (*path, last, _) = tree, name.split(".")
        for step in path:
            parent = parent._modules.setdefault(step, nn.Module())
        parent.add_module(last, nn.Linear(*tensors[name].shape[::-1], bias=False))
        parent.get_submodule(last).weight.copy_(tensors.pop(name))
    ct.apply_quantization_config(tree, ct.QuantizationConfig(config_groups=groups, ignore=list(ignore)), False, False)
    values, rounders = {}, {}
    for name, layer in tree.named_modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            _calibrate(layer, "weight", layer.weight, scheme.weights)
            values[f"{name}.weight"] = forward_quantize(layer, layer.weight, "weight", scheme.weights)
            if inputs := scheme.input_activations:
                # Layers with one input agree, as after a real calibration, and experts differ.
                reach = 2.0 + sum(int(part) for part in name.split(".") if part.isdigit()) + name.endswith("down_proj")
                _calibrate(layer, "input", torch.linspace(-reach / 2, reach, 16)[None], inputs)
                rounders[name] = lambda x, layer=layer, inputs=inputs: forward_quantize(layer, x, "input", inputs)
    compressor = ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    write(folder, tensors | tree.state_dict())
    compressor.update_config(folder)
    return values, rounders


def _calibrate(layer, name, values, arguments):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    outer = getattr(layer, f"{name}_global_scale", None)
    if outer is not None:
        outer.copy_(generate_gparam(*values.aminmax()))
    if (scale := getattr(layer, f"{name}_scale", None)) is not None:
        rows, columns = scale.shape if scale.ndim == 2 else (1, 1)
        blocks = values.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
        found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, outer)
        for target, each in zip((scale, getattr(layer, f"{name}_zero_point")), found, strict=True):
            target.copy_(each.view(target.shape))


def quantized_layers(model):
    return {name: each for name, each in model.named_modules() if isinstance(each, fb.nn.Linear | fb.nn.Experts)}


def load(folder, **options):
    return fb.load(folder, **({"device": "cpu"} | options))
