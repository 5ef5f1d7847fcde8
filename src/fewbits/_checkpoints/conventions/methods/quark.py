"""AMD's `quark`. Integers in groups are stored transposed."""

from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from fewbits._checkpoints.conventions.decoders import WEIGHTS_ALONE, Convention, Layer, Stored, cache_of, one_of
from fewbits._checkpoints.conventions.restating import Scheme
from fewbits._checkpoints.conventions.words import IN_ORDER, INTERLEAVED, AlongOutputs
from fewbits._formats import ELEMENTS, WHOLE, Format

_ELEMENTS = {"fp8_e4m3": "e4m3", "fp8_e5m2": "e5m2", "fp4": "e2m1"} | {
    name: name for name in ("int8", "uint8", "int4", "uint4")
}
_OF_ATTENTION = ("q_proj", "k_proj", "v_proj")  # whose results' scales are for the cache and for attention


def read(settings: dict[str, Any], activations: bool) -> Convention:
    export = settings.get("export") or {}
    one_of("weight_format", export.get("weight_format", "real_quantized"), ("real_quantized",))
    reorders = one_of("pack_method", export.get("pack_method", "reorder"), ("reorder", "order")) == "reorder"
    by_name = {
        pattern: _scheme(each, activations, pattern.rstrip("*").endswith(_OF_ATTENTION))
        for pattern, each in (settings.get("layer_quant_config") or {}).items()
    }
    by_class = {
        name: _scheme(each, activations) for name, each in (settings.get("layer_type_quant_config") or {}).items()
    }
    usual = _scheme(settings.get("global_quant_config") or {}, activations)

    def scheme(layer: Layer) -> Scheme:
        named = [each for pattern, each in by_name.items() if fnmatchcase(layer.names[0], pattern)]
        found = [*named, *(by_class[name] for name in layer.classes if name in by_class), usual][0]
        if found is None:
            raise ValueError("its tensors are quantized, but config.json gives it no scheme")
        return found

    def layout(scheme: Scheme) -> Any:
        element, block = ELEMENTS[scheme.weight.element], scheme.weight.block
        if element.is_integer and element.packed:
            return partial(AlongOutputs, nibbles=INTERLEAVED if reorders else IN_ORDER, offset=False)
        return partial(Stored, turned=element.is_integer and block is not None and block[1] != WHOLE)

    suffixes = {name: (name,) for name in ("scale", "zero_point", "input_scale", "input_zero_point")}
    return Convention(scheme, suffixes | {"data": ("",)}, _cache(settings), layout)


def _cache(settings: dict[str, Any]) -> str | None:
    layers = (settings.get("layer_quant_config") or {}) | (settings.get("kv_cache_quant_config") or {})
    found = [each.get("output_tensors") for name, each in layers.items() if name.rstrip("*").endswith(_OF_ATTENTION)]
    kinds = {cache_of(each["dtype"] if isinstance(each, dict) else each) for each in found if each}
    return "other" if len(kinds) > 1 else next(iter(kinds), None)


def _scheme(settings: dict[str, Any], activations: bool, of_attention: bool = False) -> Scheme | None:
    if settings.get("bias"):
        raise ValueError("it quantizes biases, which are not read")
    if activations and settings.get("output_tensors") and not of_attention:
        raise ValueError(f"it quantizes the results of layers, which fewbits does not do; {WEIGHTS_ALONE}")
    if not settings.get("weight"):
        return None
    weight, inputs = _format(settings["weight"], False), settings.get("input_tensors") if activations else None
    if not inputs:
        return Scheme(weight, None)
    try:
        to, static = _format(inputs, True), not inputs.get("is_dynamic")
        one_of("a static qscheme", inputs["qscheme"] if static else None, (None, "per_tensor"))
        return Scheme(weight, to, static)
    except ValueError as error:
        raise ValueError(f"in input_tensors, {error}; {WEIGHTS_ALONE}") from None


def _format(spec: Any, of_input: bool) -> Format:
    if isinstance(spec, list):
        raise ValueError(f"it quantizes in {len(spec)} stages, and only one stage is read")
    element = ELEMENTS[_ELEMENTS[one_of("dtype", spec["dtype"], _ELEMENTS)]]
    kinds = ["per_group", *([] if element.packed else ["per_tensor", "per_channel"])]
    kind = one_of(f"the qscheme of {spec['dtype']}", spec["qscheme"], kinds + ["per_block"] * (not element.is_integer))
    if kind == "per_group":
        one_of("ch_axis", spec.get("ch_axis"), (None, -1, 1))
    elif kind == "per_channel" and not of_input:  # that of an input means each token
        one_of("ch_axis", spec.get("ch_axis"), (None, 0))
    blocks = {"per_channel": (1, WHOLE), "per_group": (1, spec.get("group_size")), "per_block": spec.get("block_size")}
    scale = one_of("scale_format", spec.get("scale_format"), (None, "float32", "e8m0"))
    shifted = element.is_integer and (element.min == 0 or spec.get("symmetric") is False)
    return Format(element.name, blocks.get(kind), scale="e8m0" if scale == "e8m0" else "f32", zero_point=shifted)
