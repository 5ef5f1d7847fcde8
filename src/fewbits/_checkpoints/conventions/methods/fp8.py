"""Hugging Face's `fp8`, which is DeepSeek's, and `mxfp8`, which is the same with MX scales."""

from typing import Any

import torch

from fewbits._checkpoints.conventions.decoders import WEIGHTS_ALONE, Convention, Layer, cache_of, one_of
from fewbits._checkpoints.conventions.restating import Scheme
from fewbits._formats import PRESETS, Format

_ELEMENTS = {"e4m3": "e4m3", "e5m2": "e5m2", "e4m3fn": "e4m3", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}


def read(settings: dict[str, Any], activations: bool) -> Convention:
    element = _ELEMENTS[one_of("fmt", settings.get("fmt") or "e4m3", _ELEMENTS)]
    scale = "pow2" if one_of("scale_fmt", settings.get("scale_fmt"), (None, "float", "ue8m0")) == "ue8m0" else "f32"
    has_fp4 = one_of("expert_dtype", settings.get("expert_dtype"), (None, "fp8", "fp4")) == "fp4"
    mode = settings.get("activation_scheme", "dynamic").lower() if activations else "dynamic"
    static = one_of("activation_scheme", mode, ("dynamic", "static"), WEIGHTS_ALONE) == "static"
    block = settings.get("weight_block_size", [128, 128])
    if block is not None and (len(block) != 2 or not all(type(size) is int and size > 0 for size in block)):
        raise ValueError(f"weight_block_size is {block!r}; it must be two positive integers")
    scale = "e8m0" if scale == "pow2" and block == [1, 32] else scale

    def scheme(layer: Layer) -> Scheme:
        # Checkpoints from before there were blocks have no such key, and another name for the scale.
        whole = block is None or ("weight_block_size" not in settings and "scale" in layer.keys)
        weight = Format(element, None if whole else block, scale=scale)
        if has_fp4 and "" in layer.keys and layer.shards[layer.keys[""]].dtype in (torch.int8, torch.uint8):
            weight = PRESETS["mxfp4"]
        if static or whole:
            to = Format(element, None, scale="f32" if static else scale)
        else:
            to = Format(element, (1, block[1]), scale=scale)
        return Scheme(weight, to if activations else None, static)

    suffixes = {
        "data": ("",),
        "scale": ("scale_inv", "scale", ".scale"),
        "input_scale": ("activation_scale", "input_scale"),
    }
    return Convention(scheme, suffixes, cache_of(settings.get("kv_cache_scheme")))


def read_mx(settings: dict[str, Any], activations: bool) -> Convention:
    one_of("weight_block_size", settings.get("weight_block_size"), (None, [1, 32]))
    return read(settings | {"weight_block_size": [1, 32], "scale_fmt": "ue8m0"}, activations)
