"""The conventions that are written: what each can hold, its tensors, and its part of config.json."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fewbits._checkpoints.conventions.readers import can_load_decoded
from fewbits._checkpoints.conventions.restating import DIVIDING_NVFP4, Matrix, Scheme, divides_otherwise
from fewbits._checkpoints.model.sites import Site, matrices
from fewbits._checkpoints.output.writing import Bundles
from fewbits._formats import (
    ELEMENTS,
    HALF_SCALES,
    PRESETS,
    WHOLE,
    Format,
    axis_blocks,
    has_global_scale,
    pack,
    raw,
    scale_shape,
    unpack,
)
from fewbits._qtensor import QTensor

Matrices = Callable[[int, int], Matrix]  # of an expert and a part


class Harm(IntEnum):
    UNSERVED = 1  # vLLM raises an error
    SERVERS_ONLY = 2  # transformers would raise an error or misread it
    PRIVATE = 3  # other readers might misread it
    IMPOSSIBLE = 4


class Obstacle(NamedTuple):
    harm: Harm
    reason: str
    unserved: bool = False  # whether vLLM would raise an error besides


_FUSED = Obstacle(Harm.PRIVATE, "transformers loses the scales of this model's experts, which it stores in one tensor")
_SERVED_APART = _FUSED._replace(harm=Harm.SERVERS_ONLY)
_REBUILT = Obstacle(Harm.PRIVATE, "with compressed-tensors, transformers loses other weights of this model")
_SPANNED = Obstacle(Harm.IMPOSSIBLE, "a scale would span the gate and up, which are stored in one tensor")
_BIASED = Obstacle(Harm.IMPOSSIBLE, "only gpt-oss's MXFP4 has experts with biases")
_UNSHARED = Obstacle(Harm.PRIVATE, "servers join it with a matrix that has another global scale")


class Encoder:
    name: str
    mixes = False  # whether layers may differ in their schemes

    def holds(self, scheme: Scheme) -> bool:
        raise NotImplementedError

    def packs(self, scheme: Scheme) -> bool:
        """Whether a layer has `weight_packed` in place of `weight`."""
        return False

    def obstacles(
        self, sites: Sequence[Site], meant: dict[str, Scheme], written: dict[str, Scheme]
    ) -> dict[str, Obstacle]:
        """The worst of each site that has any."""
        found = {}
        for site in sites:
            own = list(self._obstacles(site, written[site.name]))
            if site.obstacle:
                own.append(Obstacle(Harm.IMPOSSIBLE, site.obstacle))
            if site.beside_cut:
                own.append(Obstacle(Harm.PRIVATE, "transformers reads no quantized checkpoint of this model"))
            if site.table and not self.mixes:
                own.append(Obstacle(Harm.IMPOSSIBLE, f"{self.name} has no quantized embedding"))
            if site.unshared:
                own.append(_UNSHARED)
            if site.inexact and any(map(divides_otherwise, meant[site.name][:2], written[site.name][:2])):
                own.append(
                    Obstacle(Harm.IMPOSSIBLE, "its global scale is no power of two, so it has no exact reciprocal")
                )
            if own:
                worst = max(own, key=lambda each: each.harm)
                found[site.name] = worst._replace(unserved=any(each.harm == Harm.UNSERVED for each in own))
        return found

    def _obstacles(self, site: Site, scheme: Scheme) -> Iterator[Obstacle]:
        raise NotImplementedError

    def config(self, schemes: dict[str, Scheme], plain: list[str]) -> dict[str, Any]:
        """From the scheme of each name in `Site.targets`, and the names of the layers that are not quantized."""
        raise NotImplementedError

    def matrix(self, matrix: Matrix, scheme: Scheme, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """By what follows its stem. `dtype` is the model's."""
        raise NotImplementedError

    def bundles(self, site: Site, scheme: Scheme, get: Matrices, dtype: torch.dtype) -> Bundles:
        for expert, number in matrices(site):
            stem = site.stem(expert, number)
            yield {f"{stem}.{suffix}": each for suffix, each in self.matrix(get(expert, number), scheme, dtype).items()}


class BlockFp8(Encoder):
    name = "Hugging Face fp8"

    def holds(self, scheme: Scheme) -> bool:
        weight, activation, static = scheme
        if not _is_plain(weight, "e4m3") or activation is None or not _is_plain(activation, "e4m3"):
            return False
        if static:  # vLLM has other names than transformers for the scales of whole tensors
            return activation.block is None and min(_block(weight)) > 1
        rows, columns = _block(weight)
        # Some checkpoints promise powers of two, and keep that only for inputs.
        alike = weight.scale == activation.scale or (weight.scale, activation.scale) == ("f32", "pow2")
        return min(rows, columns) > 1 and _block(activation) == (1, columns) and alike

    def _obstacles(self, site: Site, scheme: Scheme) -> Iterator[Obstacle]:
        if site.biased:
            yield _BIASED
        elif site.experts and site.transposed:
            yield Obstacle(Harm.IMPOSSIBLE, "Hugging Face's fp8 has no experts that are transposed")
        block = _block(scheme.weight)
        if site.experts and not site.parts[0].stems:
            ragged = site.parts[0].shape[0] % block[0] and not site.straddled
            yield _SPANNED if scheme.static or ragged or site.parts[0].rows.step else _FUSED
        if site.passed_over:
            yield Obstacle(Harm.PRIVATE, "transformers would not apply this layer's scales")
        for part in site.parts:
            # transformers takes the size of a block from the number of scales.
            for axis, (size, length) in enumerate(zip(part.shape, block, strict=True)):
                reason = f"other readers need whole blocks, and {size} is no multiple of {length}"
                if size % length and (size > length or (not axis and _is_followed(site))):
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
            "weight_block_size": list(_block(weight)),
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
        for parameter, data, scale in _fused(site, get):
            yield {parameter: data, f"{parameter}_scale_inv": scale}


class GptOss(Encoder):
    name = "gpt-oss MXFP4"

    def holds(self, scheme: Scheme) -> bool:
        return _is_mx(scheme.weight, "e2m1") and scheme.activation is None

    def _obstacles(self, site: Site, scheme: Scheme) -> Iterator[Obstacle]:
        if not site.gpt_oss:
            yield Obstacle(Harm.IMPOSSIBLE, "gpt-oss's MXFP4 has that model's experts and nothing else")
        yield from _partial_groups(site, 32)

    def config(self, schemes: dict[str, Scheme], plain: list[str]) -> dict[str, Any]:
        return {"quant_method": "mxfp4", "modules_to_not_convert": plain}

    def bundles(self, site: Site, scheme: Scheme, get: Matrices, dtype: torch.dtype) -> Bundles:
        for parameter, data, scale in _fused(site, get):
            yield {f"{parameter}_blocks": data.unflatten(-1, (-1, 16)), f"{parameter}_scales": raw(scale)}


class ModelOpt(Encoder):
    """The only public one that multiplies by the global scale, which it needs if that is no power of two."""

    name = "ModelOpt NVFP4"

    def holds(self, scheme: Scheme) -> bool:
        return all(each == PRESETS["nvfp4"] for each in scheme[:2] if each is not None)

    def _obstacles(self, site: Site, scheme: Scheme) -> Iterator[Obstacle]:
        if site.biased:
            yield _BIASED
        yield from _partial_groups(site, 16)
        yield Obstacle(Harm.SERVERS_ONLY, "transformers does not read ModelOpt's convention")
        if not site.parts[0].stems:
            yield _FUSED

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
        found = {"weight": q.data, "weight_scale": q.scale, "weight_scale_2": _global_scale(q).reshape(())}
        return found if input_scale is None else found | {"input_scale": input_scale.reshape(())}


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
        rows, columns = _block(scheme.weight)
        if site.biased:
            yield _BIASED
        if site.straddled:
            yield _SPANNED
        if rows == 1:
            yield from _partial_groups(site, columns)
        stacked = site.experts and not site.rebuilt  # as transformers holds them
        if stacked and not site.parts[0].stems:
            yield _SERVED_APART if site.served_apart else _FUSED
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
            for each in _partial_groups(site, _block(scheme.activation)[1]):
                yield Obstacle(Harm.SERVERS_ONLY, f"transformers cannot quantize the input, since {each.reason}")
        if rows > 1 and _is_followed(site) and (height := site.parts[0].shape[0]) % rows:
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
            found["weight_global_scale"] = _global_scale(q).reshape(1)
        if input_scale is not None and scheme.activation and has_global_scale(scheme.activation):
            found["input_global_scale"] = input_scale.reshape(1)
        elif input_scale is not None:
            found["input_scale"] = _narrowed(input_scale, dtype).reshape(1)
        if input_zero_point is not None:
            found["input_zero_point"] = input_zero_point.to(torch.int8).reshape(1)
        return found


class Verbatim(Encoder):
    """A `QTensor`'s own parts, for what no public convention holds. The config's notes have the formats."""

    name = "fewbits' own"
    mixes = True

    def holds(self, scheme: Scheme) -> bool:
        return not (scheme.static and scheme.activation and scheme.activation.scale == "f64")

    def obstacles(
        self, sites: Sequence[Site], meant: dict[str, Scheme], written: dict[str, Scheme]
    ) -> dict[str, Obstacle]:
        def of(site: Site) -> Obstacle:
            harm = Harm.IMPOSSIBLE if site.unreachable else Harm.PRIVATE
            return (
                _SPANNED if site.straddled else Obstacle(harm, site.obstacle or "no public convention holds the model")
            )

        return {site.name: of(site) for site in sites}

    def config(self, schemes: dict[str, Scheme], plain: list[str]) -> dict[str, Any]:
        return {"quant_method": "fewbits"}

    def matrix(self, matrix: Matrix, scheme: Scheme, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        q, input_scale, input_zero_point = matrix
        found = {"weight": q.data, "weight_scale": q.scale, "weight_zero_point": q.zero_point}
        found |= {"weight_global_scale": None if q.global_scale is None else _global_scale(q)}
        found |= {"input_scale": input_scale, "input_zero_point": input_zero_point}
        return {suffix: each for suffix, each in found.items() if each is not None}


ENCODERS = (BlockFp8(), CompressedTensors(), GptOss(), ModelOpt(), Verbatim())


def _arguments(format: Format, input: bool, static: bool = False) -> dict[str, Any] | None:
    """compressed-tensors' description of a format, if it has one."""
    element, (rows, columns) = ELEMENTS[format.element], _block(format)
    found: dict[str, Any] = {"num_bits": element.bits, "type": "int" if element.is_integer else "float"}
    found |= {"symmetric": not format.zero_point, "dynamic": input and not static}
    if format == DIVIDING_NVFP4:
        found |= {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
        return found | ({"dynamic": "local"} if static else {})
    if input and not _is_plain(format, format.element):
        return None
    if _is_mx(format, "e2m1") or _is_mx(format, "e4m3"):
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


def _block(format: Format) -> tuple[int, int]:
    rows, columns = axis_blocks(format, 2)
    return rows, columns


def _is_plain(format: Format, element: str) -> bool:
    """Whether a reader that knows the element, the block and the kind of scale would quantize alike."""
    if format.element != element:
        return False
    return format == Format(element, format.block, scale=format.scale, zero_point=format.zero_point is True)


def _is_mx(format: Format, element: str) -> bool:
    return (format.element, format.scale, _block(format)) == (element, "e8m0", (1, 32))


def _is_followed(site: Site) -> bool:
    """Whether the rows of another matrix come after its first in what a reader joins."""
    return len(site.parts) == 3 or site.name in site.joined[:-1]


def _partial_groups(site: Site, group: int) -> Iterator[Obstacle]:
    for part in site.parts:
        if group != WHOLE and part.shape[1] % group:
            yield Obstacle(Harm.IMPOSSIBLE, f"rows of {part.shape[1]} do not divide into groups of {group}")


def _fused(site: Site, get: Matrices) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """The data and the scales of each parameter, as [E, N, ...] with its rows in the model's order."""
    for parameter in dict.fromkeys(part.parameter for part in site.parts):
        numbers = [number for number, part in enumerate(site.parts) if part.parameter == parameter]
        axis, whole = 1 if site.parts[numbers[0]].rows.step else 0, []
        for expert in range(site.experts):
            pieces = [(q.data, q.scale) for q in (get(expert, number).weight for number in numbers)]
            for place, halves in enumerate(zip(*pieces, strict=True)):
                joined = torch.stack([raw(half) for half in halves], axis).flatten(0, 1)
                if not expert:
                    whole.append(torch.empty(site.experts, *joined.shape, dtype=halves[0].dtype, device="cpu"))
                raw(whole[place])[expert] = joined
        yield parameter, whole[0], whole[1]


def _global_scale(q: QTensor) -> torch.Tensor:
    assert q.global_scale is not None
    scales = q.global_scale.unique()
    if len(scales) != 1:
        raise ValueError(f"a matrix has {len(scales)} global scales; every convention has one")
    return scales


def _narrowed(scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In the model's dtype, where compressed-tensors keeps scales, unless that would round them."""
    return scale.to(dtype) if scale.dtype == torch.float32 and torch.equal(scale.to(dtype).float(), scale) else scale


def _words(codes: torch.Tensor) -> torch.Tensor:
    return F.pad(codes, (0, -codes.shape[1] % 4)).contiguous().view(torch.int32)
