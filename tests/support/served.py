"""How vLLM 0.36 reads a checkpoint, as rules on its files. Nothing here uses fewbits."""

import json
import re

import safetensors.torch
import torch

# The layers that its models hold in one matrix, in the order of their rows.
JOINED = [
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
]


def read(folder):
    """The quantization config, and the tensors of each layer by what follows its name."""
    layers = {}
    for path in folder.glob("*.safetensors"):
        for key, tensor in safetensors.torch.load_file(path).items():
            stem, _, suffix = key.rpartition(".")
            layers.setdefault(stem, {})[suffix] = tensor
    return json.loads((folder / "config.json").read_text())["quantization_config"], layers


def joined(layers):
    for first in layers:
        parent, _, own = first.rpartition(".")
        for names in JOINED:
            if own == names[0] and all(f"{parent}.{name}" in layers for name in names):
                yield first, [layers[f"{parent}.{name}"] for name in names]


def is_quantized(layer):
    return "weight_scale" in layer or "weight_scale_inv" in layer


def schemes(config):
    return [each for each in config.get("config_groups", {}).values() if each["targets"] != ["re:^no-such-experts$"]]


def block_of(config):
    blocks = [config.get("weight_block_size"), *(each["weights"].get("block_structure") for each in schemes(config))]
    return next(filter(None, blocks), None)


def misreadings(folder):
    """What it would load, and then compute wrongly."""
    config, layers = read(folder)
    if is_rejected(config):
        return
    block = block_of(config)
    if block and block[0] != block[1]:
        yield "it quantizes inputs in groups of a block's height"
    for first, group in joined(layers):
        for suffix in ("weight_global_scale", "weight_scale_2", "input_global_scale"):
            if len({each[suffix].item() for each in group if suffix in each}) > 1:
                yield f"{first}: it takes the largest {suffix} of the group"
        if config["quant_method"] == "fp8" and is_quantized(group[0]) and is_off_grid(group, block):
            yield f"{first}: its blocks run on into the next layer's rows"
    wants_scale = any((each["input_activations"] or {}).get("group_size") == 16 for each in schemes(config))
    for name, layer in layers.items():
        has_two_levels = layer.keys() & {"weight_global_scale", "weight_scale_2"}
        if wants_scale and has_two_levels and not layer.keys() & {"input_global_scale", "input_scale"}:
            yield f"{name}: the input's scale stays uninitialised"


def failures(folder):
    """What it would raise an error on."""
    config, layers = read(folder)
    if is_rejected(config):
        yield "the config is rejected"
        return
    block = block_of(config)
    for first, group in joined(layers):
        if len(set(map(is_quantized, group))) > 1:
            yield f"{first}: only a part of the group is quantized"
        elif block and is_quantized(group[0]) and is_off_grid(group, block):
            yield f"{first}: the group is off the grid of blocks"
    for name, layer in layers.items():
        if "activation_scale" in layer or (config["quant_method"] == "fp8" and is_quantized(layer) and not block):
            yield f"{name}: it wants weight_scale and input_scale"
        for each in schemes(config) if is_quantized(layer) else ():
            is_packed = layer.get("weight_packed", torch.empty(0)).dtype == torch.int32
            if each["weights"]["type"] == "int" and not each["input_activations"] and not is_packed:
                yield f"{name}: integer weights alone must be packed"
            if each["input_activations"] and is_packed and re.search(r"experts\.\d", name):
                yield f"{name}: int8 experts must not be packed"


def is_rejected(config):
    return config["quant_method"] == "fp8" and config["activation_scheme"] not in ("static", "dynamic")


def is_off_grid(group, block):
    return any(len(each["weight"]) % block[0] for each in group[:-1])


def assert_not_misread(folder):
    assert not list(misreadings(folder))


def assert_served(folder):
    assert not [*misreadings(folder), *failures(folder)]
