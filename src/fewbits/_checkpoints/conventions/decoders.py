"""From the tensors of one stored weight to a QTensor and its input's parameters. No element changes its size."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch

from fewbits._checkpoints.conventions.parsing import WEIGHTS_ALONE, Convention
from fewbits._checkpoints.conventions.restating import Scheme, are_powers, divides_otherwise, in_format
from fewbits._checkpoints.folder.shards import Shards, called, check_fit
from fewbits._checks import FLOATS
from fewbits._formats import ELEMENTS, SCALES, Format, data_shape, has_global_scale, pack, scale_shape, unpack
from fewbits._qtensor import QTensor, assemble, is_odd
from fewbits.nn._convert.joined import by_expert

Shape = tuple[int, ...]

_OF_WEIGHT = "scale_inv|scale_2|scales?|packed|blocks|zero_point|shape|g_idx|global_scale"
_OF_INPUT = "input_scale|input_global_scale|input_zero_point|activation_scale"
_OF_LAYER = re.compile(rf"(.*)\.(?:weight_({_OF_WEIGHT})|({_OF_INPUT}))")
_OF_EXPERTS = re.compile(rf"(.*_proj)_(?:(?:weight_)?({_OF_WEIGHT})|({_OF_INPUT}))")
_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)


def group_tensors(shards: Shards, is_own: Callable[[str], bool], activations: bool) -> dict[str, dict[str, str]]:
    """For each name that an unquantized checkpoint would have, the tensors that stand for it, by their suffixes.

    `is_own` says whether a tensor that is named like a scale is simply one of the model's parameters. Without
    `activations`, the parameters of inputs are left out.
    """
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for key in shards:
        match = _OF_LAYER.fullmatch(key) or _OF_EXPERTS.fullmatch(key)
        if match is None or is_own(key):
            groups[key][""] = key
            continue
        if match[3] and not activations:
            continue
        name = f"{match[1]}.weight" if match.re is _OF_LAYER else match[1]
        if (other := groups[name].setdefault(match[2] or match[3], key)) != key:
            raise ValueError(f"the tensors {other!r} and {key!r} mean the same; there must be only one")
    return groups


def is_quantized(shards: Shards, tensors: dict[str, str]) -> bool:
    """Whether tensors stand for a floating-point parameter in some other way than by holding its values."""
    dtype = shards[tensors[""]].dtype if list(tensors) == [""] else torch.uint8
    return not dtype.is_floating_point or dtype.itemsize == 1


def stored_alone(shards: Shards, convention: Convention, name: str, keys: dict[str, str]) -> "Stored":
    """A weight that no model gives the shape of."""
    stem = name.removesuffix(".weight")
    scheme = convention.scheme([stem], ["Linear"], keys)
    stored = Stored(shards, convention, name, keys, (), scheme, convention.meant(stem) or scheme)
    data = shards[stored._key("data")]
    if "shape" in keys:
        shape = tuple(shards.read(keys["shape"]).tolist())
    else:
        *rows, columns = (*data.shape[:-2], math.prod(data.shape[-2:])) if "blocks" in keys else data.shape
        shape = (*rows, columns * (2 if data.dtype == torch.uint8 and ELEMENTS[scheme.weight.element].packed else 1))
    (stored := stored._replace(shape=shape)).check()
    return stored


class Stored(NamedTuple):
    """A matrix [N, K], or the matrices [E, N, K] of all experts."""

    shards: Shards
    convention: Convention
    name: str
    keys: dict[str, str]  # by suffix
    shape: Shape
    scheme: Scheme  # as the convention states it
    meant: Scheme  # the same weights as they were before they were saved

    def check(self) -> None:
        """All that the headers can tell."""
        for part, (dtypes, shapes) in self._expected().items():
            entry = self.shards[self._key(part)]
            if entry.dtype not in dtypes:
                wanted = " or ".join(map(str, dtypes))
                raise ValueError(f"{self._called(part)} has dtype {entry.dtype}; it must have {wanted}")
            if entry.shape not in shapes:
                check_fit(self._called(part), entry.shape, shapes[0], self.shape)
        # Calibration leaves behind scales of inputs that end up dynamic, and zero points that are all zero.
        spare = ("shape", "g_idx", "zero_point", "input_scale", "input_global_scale", "input_zero_point")
        known = {self._key(part) for part in (*self._expected(), *spare) if self._has(part)}
        if strangers := sorted(set(self.keys.values()) - known):
            raise ValueError(f"{called(self.shards, strangers[0])} has no meaning in {self.scheme.weight}")

    def weight(self) -> QTensor:
        """On the CPU. Scales that should be powers of two are not yet known to be."""
        format = self._format
        if self._has("shape") and (saved := self._read("shape").flatten().tolist()) != list(self.shape):
            raise ValueError(f"{self._called('shape')} holds {saved}; the config needs {list(self.shape)}")
        if self._has("g_idx"):
            self._check_order(format)
        grid = scale_shape(format, self.shape)
        zero_point = self._zero_point(grid) if format.zero_point else self._no_zero_point("zero_point")
        outer = self._positive("global_scale").view(self._one_each[0]) if has_global_scale(format) else None
        q = assemble(self._data(), self._scale().view(grid), format, zero_point, outer, is_odd(format, self.shape))
        return q if self.meant.weight == self.scheme.weight else in_format(q, self.meant.weight)

    def given(self) -> dict[str, torch.Tensor]:
        """The calibrated parameters of the input, as [1], or [E] for all experts."""
        found = {
            part: self._read(f"input_{part}").int() if part == "zero_point" else self._positive(f"input_{part}")
            for part in self._given_parts
        }
        if found and "zero_point" not in found:
            self._no_zero_point("input_zero_point")
        if found and divides_otherwise(self.scheme.activation, self.meant.activation):
            found = {part: 1 / value for part, value in found.items()}
        return {part: value.flatten() for part, value in found.items()}

    @property
    def _format(self) -> Format:
        return by_expert(self.scheme.weight) if len(self.shape) == 3 else self.scheme.weight

    @property
    def _one_each(self) -> list[Shape]:
        """The shapes of a value for each matrix, first that of a QTensor's."""
        if len(self.shape) == 2:
            return [(), (1,), (1, 1)]
        return [(self.shape[0], 1, 1), self.shape[:1], (self.shape[0], 1)]

    @property
    def _given_parts(self) -> tuple[str, ...]:
        _, to, static = self.scheme
        if to is None or not static:
            return ()
        return ("global_scale",) if has_global_scale(to) else ("scale", "zero_point") if to.zero_point else ("scale",)

    @property
    def _in_words(self) -> bool:
        return "packed" in self.keys and ELEMENTS[self.scheme.weight.element].is_integer

    def _expected(self) -> dict[str, tuple[tuple[torch.dtype, ...], list[Shape]]]:
        format, (*rows, columns), floats = self._format, self.shape, tuple(FLOATS)
        element, grid = ELEMENTS[format.element], tuple(scale_shape(format, self.shape))
        if self._in_words:
            dtype, shape = torch.int32, (*rows, math.ceil(columns * element.bits / 32))
        elif element.is_integer and not self.convention.verbatim:
            dtype, shape = torch.int8, self.shape
        elif "blocks" in self.keys:
            dtype, shape = torch.uint8, (*rows, columns // 32, 16)
        else:
            dtype, shape = element.dtype, tuple(data_shape(format, self.shape))
        grids = self._one_each if self.scheme.weight.block is None else [grid]
        grids = [*grids, tuple(rows)] if grid == (*rows, 1) else grids
        scales = {
            "e4m3": (torch.float8_e4m3fn,),
            "f32": (*floats, torch.float8_e8m0fnu),
            "f64": (torch.float64,),
        }.get(format.scale, (*floats, torch.float8_e8m0fnu, torch.uint8))
        found = {"data": ((dtype,), [shape]), "scale": (scales, grids)}
        if has_global_scale(format):
            found["global_scale"] = floats, self._one_each
        if format.zero_point and self._packs_zero_points:
            found["zero_point"] = (torch.int32,), [(*grid[:-2], math.ceil(grid[-2] * element.bits / 32), grid[-1])]
        elif format.zero_point:
            found["zero_point"] = _INTEGERS, grids
        for part in self._given_parts:
            found[f"input_{part}"] = _INTEGERS if part == "zero_point" else floats, [*self._one_each, (), (1,), (1, 1)]
        return found

    @property
    def _packs_zero_points(self) -> bool:
        """Older versions of compressed-tensors left them as int8."""
        block = self.scheme.weight.block
        in_rows = self._in_words and block is not None and block[0] == 1
        return in_rows and self.shards[self._key("zero_point")].dtype == torch.int32

    def _has(self, part: str) -> bool:
        return any(suffix in self.keys for suffix in self.convention.suffixes.get(part, ()))

    def _key(self, part: str) -> str:
        suffixes = self.convention.suffixes[part]
        if self._has(part):
            return next(self.keys[suffix] for suffix in suffixes if suffix in self.keys)
        if not part.startswith("input"):
            names = " or ".join(repr(f"{self.name}_{suffix}" if suffix else self.name) for suffix in suffixes)
            raise ValueError(f"the tensor {names} is missing")
        stem = self.name.removesuffix("weight") if self.name.endswith(".weight") else f"{self.name}_"
        raise ValueError(f"the tensor {stem + suffixes[0]!r} is missing; {WEIGHTS_ALONE}")

    def _called(self, part: str) -> str:
        return called(self.shards, self._key(part))

    def _read(self, part: str) -> torch.Tensor:
        return self.shards.read(self._key(part))

    def _data(self) -> torch.Tensor:
        data, element = self._read("data"), ELEMENTS[self.scheme.weight.element]
        if self._in_words:
            return _signed(data, element.bits, self.shape[-1])
        if element.name == "int4" and not self.convention.verbatim:
            if data.min() < element.min or data.max() > element.max:
                raise ValueError(f"{self._called('data')} holds values that 4 bits cannot")
            return pack(data.view(torch.uint8) & 15)
        if element.name in ("e4m3", "e5m2") and _reaches_past(data, element.max_code):
            raise ValueError(f"{self._called('data')} holds NaN or infinity")
        return data.view(*self.shape[:-1], -1)

    def _scale(self) -> torch.Tensor:
        scale, wanted = self._read("scale"), SCALES[self.scheme.weight.scale]
        scale = scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale
        if scale.dtype == torch.float8_e8m0fnu:
            broken = bool(scale.view(torch.uint8).max() == 0xFF)
        elif scale.dtype == torch.float8_e4m3fn:
            broken = _reaches_past(scale, ELEMENTS["e4m3"].max_code)
        else:
            broken = not scale.isfinite().all()
        if broken:
            raise ValueError(f"{self._called('scale')} holds NaN or infinity")
        if scale.dtype != wanted == torch.float8_e8m0fnu and not are_powers(scale.float()):
            raise ValueError(f"{self._called('scale')} must hold powers of two, as {self.scheme.weight} needs")
        return scale.to(wanted)

    def _positive(self, part: str) -> torch.Tensor:
        values = self._read(part).float()
        if not ((values > 0) & values.isfinite()).all():
            advice = f"; {WEIGHTS_ALONE}" if part.startswith("input") else ""
            raise ValueError(f"{self._called(part)} must be positive and finite, and is not{advice}")
        return values

    def _zero_point(self, grid: Shape) -> torch.Tensor:
        stored, element = self._read("zero_point"), ELEMENTS[self.scheme.weight.element]
        if not self._packs_zero_points:
            return stored.int().view(grid)
        codes = _bytes(stored.mT)  # they are packed down the columns
        return (unpack(codes, grid[-2]) if element.packed else codes[..., : grid[-2]]).mT.int() + int(element.min)

    def _no_zero_point(self, part: str) -> None:
        if self._has(part) and self._read(part).float().any():
            raise ValueError(f"{self._called(part)} is not zero, but the config says that the scheme is symmetric")

    def _check_order(self, format: Format) -> None:
        groups, size = self._read("g_idx"), (format.block or (0,))[-1]
        in_order = size > 0 and groups.shape[-1:] == self.shape[-1:]
        in_order = in_order and bool((groups == torch.arange(self.shape[-1], device="cpu") // size).all())
        if not in_order and not (groups == -1).all():  # which stands for no order
            raise ValueError(
                f"{self._called('g_idx')} scatters each group over the row, as actorder 'group' does; "
                "only groups of neighbouring columns are read"
            )


def _reaches_past(codes: torch.Tensor, max_code: int) -> bool:
    """Two maxima, one for each sign, need no mask as large as the tensor."""
    return bool(codes.view(torch.int8).max() > max_code or codes.view(torch.uint8).max() > max_code + 0x80)


def _bytes(words: torch.Tensor) -> torch.Tensor:
    return words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)


def _signed(words: torch.Tensor, bits: int, columns: int) -> torch.Tensor:
    """The codes are offset by half their range, so they differ from signed ones in their top bits."""
    codes = _bytes(words)[..., : math.ceil(columns * bits / 8)].bitwise_xor_(0x88 if bits == 4 else 0x80)
    if bits == 4 and columns % 2:
        codes[..., -1] &= 15
    return codes if bits == 4 else codes.view(torch.int8)
