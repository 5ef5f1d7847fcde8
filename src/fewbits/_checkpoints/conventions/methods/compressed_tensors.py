"""`compressed-tensors`, which llm-compressor writes. Each group of the config has a scheme and its targets."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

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
from fewbits._checkpoints.conventions.encoders import (
    BIASED,
    FUSED,
    SPANNED,
    Encoder,
    Harm,
    Obstacle,
    block_of,
    global_scale_of,
    is_followed,
    is_mx,
    is_plain,
    partial_groups,
)
from fewbits._checkpoints.conventions.readers import can_load_decoded
from fewbits._checkpoints.conventions.restating import DIVIDING_NVFP4, Matrix, Scheme
from fewbits._checkpoints.conventions.words import as_integers, as_signed, check_bits, count_words
from fewbits._checkpoints.model.sites import Site
from fewbits._formats import (
    ELEMENTS,
    HALF_SCALES,
    PRESETS,
    WHOLE,
    Element,
    Format,
    has_global_scale,
    pack,
    raw,
    scale_shape,
    unpack,
)
from fewbits._ops.cast.repack import as_bytes

_LAYOUTS = (
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_SERVED_APART = FUSED._replace(harm=Harm.SERVERS_ONLY)
_REBUILT = Obstacle(Harm.PRIVATE, "with compressed-tensors, transformers loses other weights of this model")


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
            return as_signed(as_bytes(self._read("data")), self._element.bits, self.shape[-1])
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


class CompressedTensors(Encoder):
    name = "compressed-tensors"
    mixes = True

    def __init__(self, unpacked: Collection[Scheme] = ()) -> None:
        """Integers in the `unpacked` schemes take a byte each, under the name `weight`."""
        self._unpacked = unpacked

    def packs(self, scheme: Scheme) -> bool:
        return "pack" in self._layout(scheme)

    def holds(self, scheme: Scheme) -> bool:
        weight, activation, static = scheme
        if _arguments(weight, False) is None:
            return False
        if activation is None:
            return True
        found = _arguments(activation, True)
        strategies = ("tensor", "tensor_group") if static else ("tensor", "token", "group", "tensor_group")
        return found is not None and found["strategy"] in strategies

    def obstacles(
        self, sites: Sequence[Site], meant: dict[str, Scheme], written: dict[str, Scheme]
    ) -> dict[str, Obstacle]:
        found, experts = (
            super().obstacles(sites, meant, written),
            [site.name for site in sites if site.experts and not site.rebuilt],
        )
        mixed = Obstacle(Harm.SERVERS_ONLY, "transformers decodes the experts of all layers by the scheme of the first")
        more = {name: mixed for name in experts if written[name] != written[experts[0]]}
        if len(set(written.values())) > 1 or not can_load_decoded(written):
            lacking = Obstacle(
                Harm.SERVERS_ONLY, "transformers asks for this layer's weight, which a packed layer lacks"
            )
            more |= {site.name: lacking for site in sites if site.initialised and self.packs(written[site.name])}
        # Experts that would be rebuilt are all written, or else nothing is.
        worst = max((found[site.name].harm for site in sites if site.rebuilt and site.name in found), default=0)
        if worst > Harm.UNSERVED:
            more |= {
                site.name: _REBUILT._replace(harm=Harm(min(worst, Harm.PRIVATE))) for site in sites if not site.rebuilt
            }
        return found | {name: max(found.get(name, each), each) for name, each in more.items()}

    def _obstacles(self, site: Site, scheme: Scheme) -> Iterator[Obstacle]:
        rows, columns = block_of(scheme.weight)
        if site.biased:
            yield BIASED
        if site.straddled:
            yield SPANNED
        if rows == 1:
            yield from partial_groups(site, columns)
        stacked = site.experts and not site.rebuilt  # as transformers holds them
        if stacked and not site.parts[0].stems:
            yield _SERVED_APART if site.served_apart else FUSED
        if site.beside_rebuilt or (site.beside_rearranged and stacked and self.packs(scheme)):
            yield _REBUILT
        if stacked and not self._decodes_experts(site, scheme):
            yield Obstacle(
                Harm.SERVERS_ONLY, f"transformers does not read experts in {scheme.weight} from compressed-tensors"
            )
        if site.table and (self._layout(scheme) != "pack-quantized" or scheme.weight.zero_point or rows != 1):
            yield Obstacle(Harm.UNSERVED, "vLLM takes an embedding only as packed integers with no zero point")
        if scheme.activation and (scheme.weight.element[-4:], scheme.activation.element) == ("int4", "e4m3"):
            if columns != 128 or scheme.weight.zero_point:
                yield Obstacle(Harm.UNSERVED, "vLLM takes int4 by FP8 only in groups of 128 with no zero point")
            elif site.experts and any(part.shape[1] % 256 for part in site.parts):
                yield Obstacle(Harm.UNSERVED, "vLLM takes experts in int4 by FP8 only with sizes that 256 divides")
        if site.tiny:
            yield Obstacle(Harm.SERVERS_ONLY, "transformers rounds scales to the model's dtype, which these are below")
        if scheme.activation and not stacked:
            for each in partial_groups(site, block_of(scheme.activation)[1]):
                yield Obstacle(Harm.SERVERS_ONLY, f"transformers cannot quantize the input, since {each.reason}")
        if rows > 1 and is_followed(site) and (height := site.parts[0].shape[0]) % rows:
            yield Obstacle(Harm.UNSERVED, f"vLLM joins it with another layer, and {height} is no multiple of {rows}")

    @staticmethod
    def with_head(config: dict[str, Any], head: Sequence[Site]) -> dict[str, Any]:
        """To vLLM neither end is a "Linear", and it knows some models' embeddings by their class alone."""
        groups = {}
        for key, group in config["config_groups"].items():
            own = [site for site in head if site.name in group["targets"] or group["targets"] == ["Linear"]]
            targets = [*group["targets"], *(each for site in own for each in (site.name, *site.classes))]
            groups[key] = group | {"targets": list(dict.fromkeys(targets))}
        return config | {"config_groups": groups}

    def _decodes_experts(self, site: Site, scheme: Scheme) -> bool:
        """transformers decodes experts itself, and knows less than compressed-tensors does."""
        weight = scheme.weight
        if self.packs(scheme):
            return not has_global_scale(weight) and not weight.zero_point
        # It multiplies the two tensors as they are.
        grids = [(scale_shape(weight, part.shape) or (1, 1), part.shape) for part in site.parts]
        fit = all(count in (1, size) for each in grids for count, size in zip(*each, strict=True))
        return fit and weight.scale != "e8m0" and not weight.zero_point

    @staticmethod
    def with_plain_decoding(config: dict[str, Any]) -> dict[str, Any]:
        """transformers decodes all that it stacks or cuts by the first group that has a pattern with "experts" in it.

        Only if that group is FP8 does it take what is not packed: unquantized weights, and the int8 experts that vLLM
        needs. So it gets such a group, which matches no layer.
        """
        groups = config["config_groups"]
        if all(each["format"] == "float-quantized" for each in groups.values()):
            return config
        weights = _arguments(PRESETS["fp8_row"], False)
        idle = {"unpacked": {"targets": ["re:^no-such-experts$"], "weights": weights, "format": "float-quantized"}}
        return config | {"config_groups": groups | idle if len(groups) == 1 else idle | groups}

    def _layout(self, scheme: Scheme) -> str:
        weight, activation = scheme[:2]
        if weight.element == "e2m1":
            return "nvfp4-pack-quantized" if has_global_scale(weight) else "mxfp4-pack-quantized"
        if weight.element == "e4m3":
            return "mxfp8-quantized" if weight.scale == "e8m0" else "float-quantized"
        if scheme in self._unpacked:
            return "naive-quantized"
        packed = activation is None or ELEMENTS[weight.element].packed
        return "pack-quantized" if packed else "int-quantized"

    def config(self, schemes: dict[str, Scheme], plain: list[str]) -> dict[str, Any]:
        targets: dict[Scheme, list[str]] = defaultdict(list)
        for target, scheme in schemes.items():
            targets[scheme].append(target)
        groups = [
            {
                "targets": names if len(targets) > 1 else ["Linear"],
                "weights": _arguments(scheme.weight, False),
                "input_activations": scheme.activation and _arguments(scheme.activation, True, scheme.static),
                "output_activations": None,
                "format": self._layout(scheme),
            }
            for scheme, names in targets.items()
        ]
        layouts = {self._layout(scheme) for scheme in targets}
        return {
            "quant_method": "compressed-tensors",
            "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": plain,
            "kv_cache_scheme": None,
        }

    def matrix(self, matrix: Matrix, scheme: Scheme, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        (q, input_scale, input_zero_point), element = matrix, ELEMENTS[scheme.weight.element]
        grid = (1,) if scheme.weight.block is None else q.scale.shape
        scale = raw(q.scale) if q.format.scale == "e8m0" else _narrowed(q.scale, dtype)
        found = {"weight_scale": scale.reshape(grid)}
        if self._layout(scheme) == "pack-quantized":
            # The offset is half the range, so a signed code differs in its top bit and an unsigned one not at all.
            flip = (0x88 if element.packed else 0x80) if element.min else 0
            found |= {"weight_packed": _words(q.data.view(torch.uint8) ^ flip), "weight_shape": torch.tensor(q.shape)}
        elif element.packed and element.is_integer:
            codes = unpack(q.data, q.shape[-1]).to(torch.int8)
            found["weight"] = (codes ^ 8) - 8
        else:
            found["weight_packed" if element.packed else "weight"] = q.data
        if q.zero_point is not None and "weight_packed" in found and scheme.weight.block is not None:
            codes = (q.zero_point.mT - int(element.min)).to(torch.uint8)
            found["weight_zero_point"] = _words(pack(codes) if element.packed else codes).mT
        elif q.zero_point is not None:
            found["weight_zero_point"] = q.zero_point.to(torch.int8).reshape(grid)
        if q.global_scale is not None:
            found["weight_global_scale"] = global_scale_of(q).reshape(1)
        if input_scale is not None and scheme.activation and has_global_scale(scheme.activation):
            found["input_global_scale"] = input_scale.reshape(1)
        elif input_scale is not None:
            found["input_scale"] = _narrowed(input_scale, dtype).reshape(1)
        if input_zero_point is not None:
            found["input_zero_point"] = input_zero_point.to(torch.int8).reshape(1)
        return found


def _arguments(format: Format, input: bool, static: bool = False) -> dict[str, Any] | None:
    """compressed-tensors' description of a format, if it has one."""
    element, (rows, columns) = ELEMENTS[format.element], block_of(format)
    found: dict[str, Any] = {"num_bits": element.bits, "type": "int" if element.is_integer else "float"}
    found |= {"symmetric": not format.zero_point, "dynamic": input and not static}
    if format == DIVIDING_NVFP4:
        found |= {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
        return found | ({"dynamic": "local"} if static else {})
    if input and not is_plain(format, format.element):
        return None
    if is_mx(format, "e2m1") or is_mx(format, "e4m3"):
        return found | {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
    known = ("e4m3", "int4", "int8", *(["uint4"] if format.zero_point and format.block and not input else []))
    if format.element not in known or format.scale not in ("f32", *(HALF_SCALES if element.packed else ())):
        return None
    if format.block is None:
        return found | {"strategy": "tensor"}
    if rows == 1 and columns == WHOLE:
        return found | {"strategy": "token" if input else "channel"}
    if rows == 1:
        return found | {"strategy": "group", "group_size": columns}
    whole = WHOLE in (rows, columns) or format.zero_point
    return None if whole else found | {"strategy": "block", "block_structure": [rows, columns]}


def _narrowed(scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In the model's dtype, where compressed-tensors keeps scales, unless that would round them."""
    return scale.to(dtype) if scale.dtype == torch.float32 and torch.equal(scale.to(dtype).float(), scale) else scale


def _words(codes: torch.Tensor) -> torch.Tensor:
    return F.pad(codes, (0, -codes.shape[1] % 4)).contiguous().view(torch.int32)
