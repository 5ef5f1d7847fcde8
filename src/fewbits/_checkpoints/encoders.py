"""The conventions that are written: what each can hold, its tensors, and its part of config.json."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fewbits._checkpoints.sites import Part, Site, matrices
from fewbits._formats import ELEMENTS, PRESETS, WHOLE, Format, axis_blocks, has_global_scale, pack, raw, scale_shape
from fewbits._qtensor import QTensor

Tensors = Iterator[tuple[str, torch.Tensor]]
DIVIDING_NVFP4 = replace(PRESETS["nvfp4"], divide_global=True)  # as compressed-tensors has it


class Scheme(NamedTuple):
    """The formats of one matrix and of its input."""

    weight: Format
    activation: Format | None
    static: bool = False  # whether the input's scale, or its global scale, is calibrated


class Matrix(NamedTuple):
    weight: QTensor
    input_scale: torch.Tensor | None = None  # where the scheme is static
    input_zero_point: torch.Tensor | None = None


Matrices = Callable[[int, int], Matrix]  # of an expert and a part


class Harm(IntEnum):
    FAILS = 1  # transformers raises an error
    MISREAD = 2  # transformers gives other weights, and carries on
    IMPOSSIBLE = 3


class Obstacle(NamedTuple):
    harm: Harm
    reason: str


_FUSED = Obstacle(Harm.MISREAD, "transformers loses the scales of this model's experts, which it stores in one tensor")
_SPANNED = Obstacle(Harm.IMPOSSIBLE, "a scale would span the gate and up, which are stored in one tensor")
_BIASED = Obstacle(Harm.IMPOSSIBLE, "only gpt-oss's MXFP4 has experts with biases")


class Encoder:
    name: str
    mixes = False  # whether layers may differ in their schemes

    def holds(self, scheme: Scheme) -> bool:
        raise NotImplementedError

    def obstacle(self, site: Site, scheme: Scheme) -> Obstacle | None:
        raise NotImplementedError

    def config(self, schemes: dict[str, Scheme], plain: list[str]) -> dict[str, Any]:
        """From the scheme of each name in `Site.targets`, and the names of the layers that are not quantized."""
        raise NotImplementedError

    def matrix(self, matrix: Matrix, scheme: Scheme, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """By what follows its stem. `dtype` is the model's."""
        raise NotImplementedError

    def tensors(self, site: Site, scheme: Scheme, get: Matrices, dtype: torch.dtype) -> Tensors:
        for expert, number in matrices(site):
            for suffix, tensor in self.matrix(get(expert, number), scheme, dtype).items():
                yield f"{site.stem(expert, number)}.{suffix}", tensor

    def takes_plain_pieces(self, schemes: Sequence[Scheme]) -> bool:
        """Whether transformers finds unquantized experts that are stored one by one."""
        return True


class BlockFp8(Encoder):
    name = "Hugging Face fp8"

    def holds(self, scheme: Scheme) -> bool:
        weight, activation, static = scheme
        if not _is_plain(weight, "e4m3") or activation is None or not _is_plain(activation, "e4m3"):
            return False
        if weight.block is None or static:
            return static and activation.block is None and (weight.block is None or min(_block(weight)) > 1)
        rows, columns = _block(weight)
        # Some checkpoints promise powers of two, and keep that only for inputs.
        alike = weight.scale == activation.scale or (weight.scale, activation.scale) == ("f32", "pow2")
        return min(rows, columns) > 1 and _block(activation) == (1, columns) and alike

    def obstacle(self, site: Site, scheme: Scheme) -> Obstacle | None:
        found: list[Obstacle] = []
        if site.biased or (site.experts and site.transposed):
            return _BIASED
        block = _block(scheme.weight)
        if site.experts and not site.parts[0].stems:
            ragged = site.parts[0].shape[0] % block[0] and not site.straddled
            if block[0] == WHOLE or scheme.static or ragged or site.parts[0].rows.step:
                return _SPANNED
            found.append(_FUSED)
        if site.kept_wide:
            found.append(Obstacle(Harm.MISREAD, "transformers keeps this layer in float32"))
        for part in site.parts:
            grid = scale_shape(scheme.weight, part.shape) or (1, 1)
            # transformers takes the size of a block from the number of scales, and joins those of gate and up.
            axes = zip(part.shape, block, grid, (len(site.parts) == 3, False), strict=True)
            for size, length, count, joined in axes:
                if length != WHOLE and size % length and (count > 1 or joined):
                    reason = f"transformers needs whole blocks, and {size} is no multiple of {length}"
                    found.append(Obstacle(Harm.FAILS if size % count else Harm.MISREAD, reason))
        # One error stops the whole load.
        return min(found, default=None)

    def config(self, schemes: dict[str, Scheme], plain: list[str]) -> dict[str, Any]:
        weight, activation, static = next(iter(schemes.values()))
        assert activation is not None
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "static" if static else "dynamic",
            "weight_block_size": None if weight.block is None else list(_block(weight)),
            **({} if weight.scale == activation.scale == "f32" else {"scale_fmt": "ue8m0"}),
            "modules_to_not_convert": plain,
        }

    def matrix(self, matrix: Matrix, scheme: Scheme, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        q, input_scale, _ = matrix
        found = {"weight": q.data, "weight_scale_inv": q.scale.reshape(()) if scheme.weight.block is None else q.scale}
        return found if input_scale is None else found | {"activation_scale": input_scale.reshape(())}

    def tensors(self, site: Site, scheme: Scheme, get: Matrices, dtype: torch.dtype) -> Tensors:
        if site.parts[0].stems:
            yield from super().tensors(site, scheme, get, dtype)
            return
        for parameter, data, scale in _fused(site, get):
            yield parameter, data
            yield f"{parameter}_scale_inv", scale


class GptOss(Encoder):
    name = "gpt-oss MXFP4"

    def holds(self, scheme: Scheme) -> bool:
        return _is_mx(scheme.weight, "e2m1") and scheme.activation is None

    def obstacle(self, site: Site, scheme: Scheme) -> Obstacle | None:
        if not site.gpt_oss:
            return Obstacle(Harm.IMPOSSIBLE, "gpt-oss's MXFP4 has that model's experts and nothing else")
        return _partial_group(site, 32)

    def config(self, schemes: dict[str, Scheme], plain: list[str]) -> dict[str, Any]:
        return {"quant_method": "mxfp4", "modules_to_not_convert": plain}

    def tensors(self, site: Site, scheme: Scheme, get: Matrices, dtype: torch.dtype) -> Tensors:
        for parameter, data, scale in _fused(site, get):
            yield f"{parameter}_blocks", data.unflatten(-1, (-1, 16))
            yield f"{parameter}_scales", raw(scale)


class ModelOpt(Encoder):
    """The only one that multiplies by the global scale, as `convert` does."""

    name = "ModelOpt NVFP4"

    def holds(self, scheme: Scheme) -> bool:
        return all(each == PRESETS["nvfp4"] for each in scheme[:2] if each is not None)

    def obstacle(self, site: Site, scheme: Scheme) -> Obstacle | None:
        unknown = Obstacle(Harm.FAILS, "transformers does not read ModelOpt's convention")
        if site.biased:
            return _BIASED
        return _partial_group(site, 16) or (unknown if site.parts[0].stems else _FUSED)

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

    def __init__(self, packs_all: bool = False) -> None:
        self._packs_all = packs_all  # transformers reads integer experts only if they are packed

    def holds(self, scheme: Scheme) -> bool:
        weight, activation, static = scheme
        if _arguments(weight, False) is None:
            return False
        if activation is None:
            return True
        found = _arguments(activation, True)
        strategies = ("tensor", "tensor_group") if static else ("tensor", "token", "group", "tensor_group")
        return found is not None and found["strategy"] in strategies

    def obstacle(self, site: Site, scheme: Scheme) -> Obstacle | None:
        (rows, columns), layout = _block(scheme.weight), self._layout(scheme)
        if site.biased:
            return _BIASED
        if site.straddled:
            return _SPANNED
        if rows == 1 and (found := _partial_group(site, columns)):
            return found
        if site.experts and not site.parts[0].stems:
            return _FUSED
        if site.beside_rebuilt or (site.beside_rearranged and not self.takes_plain_pieces([scheme])):
            return Obstacle(Harm.MISREAD, "with compressed-tensors, transformers loses other weights of this model")
        if site.experts and (found := self._of_experts(site.parts, scheme.weight, layout)):
            return found
        if site.experts and site.wide_scales and layout == "pack-quantized":
            return Obstacle(
                Harm.FAILS, "transformers decodes experts to float32, as their scales are; give it that dtype"
            )
        if scheme.activation and not site.experts and (found := _partial_group(site, _block(scheme.activation)[1])):
            return Obstacle(Harm.FAILS, f"transformers cannot quantize the input, since {found.reason}")
        return None

    def _of_experts(self, parts: Sequence[Part], weight: Format, layout: str) -> Obstacle | None:
        """transformers decodes experts itself, and knows less than compressed-tensors does."""
        if weight.element == "e4m3":  # it multiplies the two tensors as they are
            grids = [(scale_shape(weight, part.shape) or (1, 1), part.shape) for part in parts]
            if not all(count in (1, size) for each in grids for count, size in zip(*each, strict=True)):
                return Obstacle(Harm.FAILS, f"transformers does not read experts in {weight} from compressed-tensors")
            known = weight.scale != "e8m0"
        else:
            known = layout in ("pack-quantized", "mxfp4-pack-quantized") and not weight.zero_point
        return None if known else Obstacle(Harm.MISREAD, f"transformers misreads experts that are {layout}")

    def takes_plain_pieces(self, schemes: Sequence[Scheme]) -> bool:
        return all(scheme.weight.element == "e4m3" for scheme in schemes)

    def _layout(self, scheme: Scheme) -> str:
        weight, activation = scheme[:2]
        if weight.element == "e2m1":
            return "nvfp4-pack-quantized" if has_global_scale(weight) else "mxfp4-pack-quantized"
        if weight.element == "e4m3":
            return "mxfp8-quantized" if weight.scale == "e8m0" else "float-quantized"
        packed = self._packs_all or activation is None or ELEMENTS[weight.element].packed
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
        scale = raw(q.scale) if q.format.scale == "e8m0" else narrowed(q.scale, dtype)
        found = {"weight_scale": scale.reshape(grid)}
        if self._layout(scheme) == "pack-quantized":
            # The offset is half the range, so a signed code differs in its top bit and an unsigned one not at all.
            flip = (0x88 if element.packed else 0x80) if element.min else 0
            found |= {"weight_packed": _words(q.data.view(torch.uint8) ^ flip), "weight_shape": torch.tensor(q.shape)}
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
            found["input_scale"] = narrowed(input_scale, dtype).reshape(1)
        if input_zero_point is not None:
            found["input_zero_point"] = input_zero_point.to(torch.int8).reshape(1)
        return found


ENCODERS = (BlockFp8(), CompressedTensors(), CompressedTensors(packs_all=True), GptOss(), ModelOpt())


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
    if format.element not in known or format.scale != "f32":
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


def _partial_group(site: Site, group: int) -> Obstacle | None:
    lengths = [part.shape[1] for part in site.parts if group != WHOLE and part.shape[1] % group]
    return Obstacle(Harm.IMPOSSIBLE, f"rows of {lengths[0]} do not divide into groups of {group}") if lengths else None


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


def narrowed(scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In the model's dtype, where compressed-tensors keeps scales, unless that would round them."""
    return scale.to(dtype) if scale.dtype == torch.float32 and torch.equal(scale.to(dtype).float(), scale) else scale


def _words(codes: torch.Tensor) -> torch.Tensor:
    return F.pad(codes, (0, -codes.shape[1] % 4)).contiguous().view(torch.int32)
