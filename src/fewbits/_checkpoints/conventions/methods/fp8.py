"""Hugging Face's `fp8`, which is DeepSeek's, and `mxfp8`, which is the same with MX scales."""

from collections.abc import Iterator
from typing import Any

import torch

from fewbits._checkpoints.conventions.decoders import WEIGHTS_ALONE, Convention, Layer, cache_of, one_of
from fewbits._checkpoints.conventions.encoders import (
    BIASED,
    FUSED,
    SPANNED,
    Encoder,
    Harm,
    Matrices,
    Obstacle,
    block_of,
    fused_parameters,
    is_followed,
    is_plain,
)
from fewbits._checkpoints.conventions.restating import Matrix, Scheme
from fewbits._checkpoints.model.sites import Site
from fewbits._checkpoints.output.writing import Bundles
from fewbits._formats import (
    PRESETS,
    Format,
)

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


class BlockFp8(Encoder):
    name = "Hugging Face fp8"

    def holds(self, scheme: Scheme) -> bool:
        weight, activation, static = scheme
        if not is_plain(weight, "e4m3") or activation is None or not is_plain(activation, "e4m3"):
            return False
        if static:  # vLLM has other names than transformers for the scales of whole tensors
            return activation.block is None and min(block_of(weight)) > 1
        rows, columns = block_of(weight)
        # Some checkpoints promise powers of two, and keep that only for inputs.
        alike = weight.scale == activation.scale or (weight.scale, activation.scale) == ("f32", "pow2")
        return min(rows, columns) > 1 and block_of(activation) == (1, columns) and alike

    def _obstacles(self, site: Site, scheme: Scheme) -> Iterator[Obstacle]:
        if site.biased:
            yield BIASED
        elif site.experts and site.transposed:
            yield Obstacle(Harm.IMPOSSIBLE, "Hugging Face's fp8 has no experts that are transposed")
        block = block_of(scheme.weight)
        if site.experts and not site.parts[0].stems:
            ragged = site.parts[0].shape[0] % block[0] and not site.straddled
            yield SPANNED if scheme.static or ragged or site.parts[0].rows.step else FUSED
        if site.passed_over:
            yield Obstacle(Harm.PRIVATE, "transformers would not apply this layer's scales")
        for part in site.parts:
            # transformers takes the size of a block from the number of scales.
            for axis, (size, length) in enumerate(zip(part.shape, block, strict=True)):
                reason = f"other readers need whole blocks, and {size} is no multiple of {length}"
                if size % length and (size > length or (not axis and is_followed(site))):
                    yield Obstacle(Harm.PRIVATE, reason)
                elif size % length and axis:
                    yield Obstacle(Harm.UNSERVED, reason)

    def config(self, schemes: dict[str, Scheme], plain: list[str]) -> dict[str, Any]:
        weight, activation, static = next(iter(schemes.values()))
        assert activation is not None
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "static" if static else "dynamic",
            "weight_block_size": list(block_of(weight)),
            **({} if weight.scale == activation.scale == "f32" else {"scale_fmt": "ue8m0"}),
            "modules_to_not_convert": plain,
        }

    def matrix(self, matrix: Matrix, scheme: Scheme, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        q, input_scale, _ = matrix
        found = {"weight": q.data, "weight_scale_inv": q.scale}
        return found if input_scale is None else found | {"activation_scale": input_scale.reshape(())}

    def bundles(self, site: Site, scheme: Scheme, get: Matrices, dtype: torch.dtype) -> Bundles:
        if site.parts[0].stems:
            yield from super().bundles(site, scheme, get, dtype)
            return
        for parameter, data, scale in fused_parameters(site, get):
            yield {parameter: data, f"{parameter}_scale_inv": scale}
