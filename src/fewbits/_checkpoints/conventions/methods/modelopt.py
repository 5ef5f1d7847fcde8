"""NVIDIA's ModelOpt. With `MIXED_PRECISION`, each layer names its own algorithm."""

from collections.abc import Iterator
from typing import Any

import torch

from fewbits._checkpoints.conventions.decoders import Convention, Expected, Layer, Stored, cache_of, one_of
from fewbits._checkpoints.conventions.encoders import (
    BIASED,
    FUSED,
    Encoder,
    Harm,
    Obstacle,
    global_scale_of,
    partial_groups,
)
from fewbits._checkpoints.conventions.methods import fp8
from fewbits._checkpoints.conventions.restating import Matrix, Scheme
from fewbits._checkpoints.model.sites import Site
from fewbits._formats import (
    PRESETS,
)

_ALGORITHMS = {
    "NVFP4": Scheme(PRESETS["nvfp4"], PRESETS["nvfp4"], True),
    "W4A16_NVFP4": Scheme(PRESETS["nvfp4"], None),
    "FP8": Scheme(PRESETS["fp8_tensor"], PRESETS["fp8_tensor"], True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(PRESETS["fp8_row"], PRESETS["fp8_row"]),
    "FP8_PB_WO": Scheme(PRESETS["fp8_128x128"], None),
    "MXFP8": Scheme(PRESETS["mxfp8"], PRESETS["mxfp8"]),
}
_SUFFIXES = {
    "data": ("",),
    "scale": ("scale", "scale_inv", ".scale"),
    "global_scale": ("scale_2",),
    "input_scale": ("input_scale",),
    "input_global_scale": ("input_scale",),
}


def read(settings: dict[str, Any], activations: bool) -> Convention:
    cache = cache_of(settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo"))
    if settings.get("quant_algo") != "MIXED_PRECISION":
        only = _as_grouped(_scheme(settings, activations), list((settings.get("config_groups") or {}).values()))
        return Convention(lambda _: only, _SUFFIXES, cache, lambda _: _Exported)
    # The exporter derives `config_groups` from these, and gives quantized inputs to layers that have none.
    schemes = {name: _scheme(each, activations) for name, each in settings["quantized_layers"].items()}
    # A checkpoint that was made from an FP8 one keeps that for the layers that it does not list.
    rest = fp8.read(settings, activations) if settings.get("quant_method") == "fp8" else None

    def scheme(layer: Layer) -> Scheme:
        for name in layer.names:
            while name and name not in schemes:  # experts may be listed as one module
                name = name.rpartition(".")[0]
            if name:
                return schemes[name]
        if rest is None:
            raise ValueError("its tensors are quantized, but the config's quantized_layers do not have it")
        return rest.scheme(layer)

    return Convention(scheme, _SUFFIXES, cache, lambda _: _Exported)


def _scheme(settings: dict[str, Any], activations: bool) -> Scheme:
    name = settings.get("quant_algo")
    name = name.upper() if isinstance(name, str) else name
    if isinstance(name, str) and name.endswith(("_AWQ", "_SVD", "_SQ")):
        raise ValueError(f"quant_algo is {name!r}, which scales each input by a pre_quant_scale; that is not read")
    scheme = _ALGORITHMS[one_of("quant_algo", name, _ALGORITHMS)]
    if scheme.weight.element == "e2m1":
        one_of("group_size", settings.get("group_size"), (None, 16))
    return scheme if activations else Scheme(scheme.weight, None)


def _as_grouped(scheme: Scheme, groups: list[dict[str, Any]]) -> Scheme:
    """The groups say whether the algorithm's inputs are quantized at all, and whether they are calibrated."""
    for group in groups if scheme.weight.element == "e2m1" else ():
        one_of("group_size", (group.get("weights") or {}).get("group_size"), (None, 16))
    if groups and all(group.get("input_activations", True) is None for group in groups):
        return Scheme(scheme.weight, None)
    is_dynamic = groups and all((group.get("input_activations") or {}).get("dynamic") is True for group in groups)
    return scheme._replace(static=False) if is_dynamic else scheme


class _Exported(Stored):
    def _expected(self) -> Expected:
        """The scales of blocks may keep an axis of 1 for the rows of a block, and another for its columns."""
        found = super()._expected()
        dtypes, shapes = found["scale"]
        if self.scheme.weight == PRESETS["fp8_128x128"] and len(self.shape) == 2:
            found["scale"] = dtypes, [*shapes, (shapes[0][0], 1, shapes[0][1], 1)]
        return found


class ModelOpt(Encoder):
    """The only public one that multiplies by the global scale, which it needs if that is no power of two."""

    name = "ModelOpt NVFP4"

    def holds(self, scheme: Scheme) -> bool:
        return all(each == PRESETS["nvfp4"] for each in scheme[:2] if each is not None)

    def _obstacles(self, site: Site, scheme: Scheme) -> Iterator[Obstacle]:
        if site.biased:
            yield BIASED
        yield from partial_groups(site, 16)
        yield Obstacle(Harm.SERVERS_ONLY, "transformers does not read ModelOpt's convention")
        if not site.parts[0].stems:
            yield FUSED

    def config(self, schemes: dict[str, Scheme], plain: list[str]) -> dict[str, Any]:
        _, activation, static = next(iter(schemes.values()))
        elements = {"num_bits": 4, "type": "float", "group_size": 16}
        group = {
            "weights": elements | {"dynamic": False},
            "input_activations": activation and elements | {"dynamic": not static},
            "targets": ["Linear"],
        }
        return {
            "quant_method": "modelopt",
            "quant_algo": "NVFP4" if activation else "W4A16_NVFP4",
            "config_groups": {"group_0": group},
            "ignore": plain,
        }

    def matrix(self, matrix: Matrix, scheme: Scheme, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        q, input_scale, _ = matrix
        found = {"weight": q.data, "weight_scale": q.scale, "weight_scale_2": global_scale_of(q).reshape(())}
        return found if input_scale is None else found | {"input_scale": input_scale.reshape(())}
