"""NVIDIA's ModelOpt. With `MIXED_PRECISION`, each layer names its own algorithm."""

from typing import Any

from fewbits._checkpoints.conventions.decoders import Convention, Expected, Layer, Stored, cache_of, one_of
from fewbits._checkpoints.conventions.methods import fp8
from fewbits._checkpoints.conventions.restating import Scheme
from fewbits._formats import PRESETS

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
