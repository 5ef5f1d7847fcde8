"""`compressed-tensors`, which llm-compressor writes. Each group of the config has a scheme and its targets."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import torch

from fewbits._checkpoints.conventions.decoders import (
    WEIGHTS_ALONE,
    Convention,
    Expected,
    Layer,
    Shape,
    Stored,
    cache_of,
    one_of,
)
from fewbits._checkpoints.conventions.restating import DIVIDING_NVFP4, Scheme
from fewbits._checkpoints.conventions.words import as_integers, as_signed, check_bits, count_words
from fewbits._formats import ELEMENTS, WHOLE, Element, Format, pack, scale_shape

_LAYOUTS = (
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)


def read(settings: dict[str, Any], activations: bool) -> Convention:
    if (settings.get("transform_config") or {}).get("config_groups"):
        _check_transforms(settings["transform_config"]["config_groups"])
    # Zeros that are stored like any other weight need nothing.
    one_of("the sparsity format", (settings.get("sparsity_config") or {}).get("format"), (None, "dense"))
    _check_layout(settings.get("format"))
    schemes: dict[str, Scheme] = {}
    cache = cache_of(settings.get("kv_cache_scheme"))
    for name, group in settings["config_groups"].items():
        try:
            if isinstance(group, list):
                raise ValueError("it names a preset; it must spell out its weights and activations")
            if not group.get("weights") and all(re.search("Attention|attn", each) for each in group["targets"]):
                cache = cache_of(group.get("input_activations") or "other")
            elif (scheme := _group(group, activations)) is not None:
                schemes |= dict.fromkeys(group["targets"], scheme)
        except ValueError as error:
            raise ValueError(f"the group {name!r}: {error}") from None
    ignored = set(settings.get("ignore") or ())
    patterns = {each: re.compile(each[3:]) for each in sorted({*schemes, *ignored}) if each.startswith("re:")}

    def matching(targets: Collection[str], names: Sequence[str], classes: Sequence[str]) -> list[str]:
        """In compressed-tensors' order of precedence."""
        found = [each for each, pattern in patterns.items() if each in targets and any(map(pattern.match, names))]
        return [each for each in (*names, *found, *sorted(classes)) if each in targets]

    def scheme_of(layer: Layer) -> Scheme:
        names, classes = layer.names, layer.classes
        if found := matching(ignored, names[:1], classes):
            raise ValueError(f"its tensors are quantized, but config.json ignores {found[0]!r}")
        if not (found := matching(schemes, names, classes)):
            raise ValueError("its tensors are quantized, but no group in config.json has it among its targets")
        return schemes[found[0]]

    own = ("scale", "zero_point", "global_scale", "shape", "g_idx")
    inputs = ("input_scale", "input_zero_point", "input_global_scale")
    suffixes = {"data": ("packed", "")} | {name: (name,) for name in (*own, *inputs)}
    return Convention(scheme_of, suffixes, cache, lambda _: _Compressed)


def _check_layout(name: Any) -> None:
    if name == "marlin-24":
        raise ValueError(
            "format is 'marlin-24': the codes are sparse, and shuffled into Marlin's layout, which is not read"
        )
    one_of("format", name, (None, *_LAYOUTS))


def _check_transforms(groups: dict[str, Any]) -> None:
    """Those of weights were applied before the weights were saved."""
    for name, group in groups.items():
        for each in group["apply"]:
            if each["location"] not in ("weight_input", "weight_output"):
                raise ValueError(
                    f"the transform {name!r} is applied at {each['location']!r}, as the model runs; "
                    "only transforms that are folded into the weights are read"
                )


def _group(group: dict[str, Any], activations: bool) -> Scheme | None:
    weights, inputs = group.get("weights"), group.get("input_activations") if activations else None
    if activations and group.get("output_activations"):
        raise ValueError(f"it quantizes the results of layers, which fewbits does not do; {WEIGHTS_ALONE}")
    if not weights:
        if inputs:
            raise ValueError(f"it quantizes activations and no weights, which fewbits does not do; {WEIGHTS_ALONE}")
        return None
    _check_layout(group.get("format"))
    weight = _format(weights, ("tensor", "channel", "group", "block", "tensor_group"))
    if not inputs:
        return Scheme(weight, None)
    try:
        static = one_of("dynamic", inputs.get("dynamic", False), (True, False, "local")) is not True
        strategies = ("tensor", "token", "group", "tensor_group")
        if static:
            strategies = ("tensor_group",) if inputs.get("dynamic") else ("tensor",)  # type: ignore[assignment]
        return Scheme(weight, _format(inputs, strategies), static)
    except ValueError as error:
        raise ValueError(f"in input_activations, {error}; {WEIGHTS_ALONE}") from None


def _format(arguments: dict[str, Any], strategies: Sequence[str]) -> Format:
    kind = one_of("type", arguments.get("type", "int").lower(), ("int", "float"))
    bits, size = check_bits("num_bits", arguments.get("num_bits", 8)), arguments.get("group_size")
    implied = "tensor" if size is None else "channel" if size == WHOLE else "group"
    strategy = one_of("strategy", (arguments.get("strategy") or implied).lower(), strategies)
    element = f"int{bits}" if kind == "int" else "e4m3" if bits == 8 else "e2m1"
    zero_point = not one_of("symmetric", arguments.get("symmetric", True), (True, False) if kind == "int" else (True,))
    if strategy == "tensor_group":
        if (element, size) != ("e2m1", 16):
            raise ValueError(f"tensor_group has {element} in groups of {size}; it must have NVFP4's, e2m1 in 16")
        return DIVIDING_NVFP4
    if strategy == "block":
        sizes = arguments["block_structure"]
        block: Any = [int(each) for each in sizes.split("x")] if isinstance(sizes, str) else list(sizes)
    else:
        block = None if strategy == "tensor" else (1, size if strategy == "group" else WHOLE)
    bytes_for_scales = str(arguments.get("scale_dtype")).removeprefix("torch.") == "uint8"
    mx = kind == "float" and block == (1, 32) and (bytes_for_scales or bits == 4)
    return Format(element, block, scale="e8m0" if mx else "f32", zero_point=zero_point)


class _Compressed(Stored):
    """Integers are packed into words along K, or else have a byte each."""

    def own_shape(self) -> Shape:
        if self._has("shape"):
            return tuple(self._read("shape").flatten().tolist())
        return self.shards[self._key("data")].shape if self._element.is_integer else super().own_shape()

    @property
    def _element(self) -> Element:
        return ELEMENTS[self.scheme.weight.element]

    @property
    def _in_words(self) -> bool:
        return "packed" in self.keys and self._element.is_integer

    @property
    def _packs_zero_points(self) -> bool:
        """They are packed down the columns. Older versions left them as int8."""
        block = self.scheme.weight.block
        in_rows = self._in_words and self.scheme.weight.zero_point is True and block is not None and block[0] == 1
        return in_rows and self.shards[self._key("zero_point")].dtype == torch.int32

    def _expected(self) -> Expected:
        found, bits = super()._expected(), self._element.bits
        if self._in_words:
            found["data"] = (torch.int32,), [(*self.shape[:-1], count_words(self.shape[-1], bits))]
        elif self._element.is_integer:
            found["data"] = (torch.int8,), [self.shape]
        if self._packs_zero_points:
            *experts, rows, groups = scale_shape(self._format, self.shape)
            found["zero_point"] = (torch.int32,), [(*experts, count_words(rows, bits), groups)]
        return found

    def _data(self) -> torch.Tensor:
        if self._has("shape") and (saved := self.own_shape()) != self.shape:
            raise ValueError(f"{self._called('shape')} holds {list(saved)}; the config needs {list(self.shape)}")
        if self._in_words:
            return as_signed(self._read("data"), self._element.bits, self.shape[-1])
        if self._element.name != "int4":
            return super()._data()
        data = self._read("data")
        if data.min() < self._element.min or data.max() > self._element.max:
            raise ValueError(f"{self._called('data')} holds values that 4 bits cannot")
        return pack(data.view(torch.uint8) & 15)

    def _zero_point(self) -> torch.Tensor:
        if not self._packs_zero_points:
            return super()._zero_point()
        return as_integers(self._read("zero_point").mT, self._element.bits, self.shape[-2]).mT + int(self._element.min)
