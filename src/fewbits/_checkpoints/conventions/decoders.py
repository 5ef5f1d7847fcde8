"""From the tensors of one stored weight to a QTensor and its input's parameters. No element changes its size.

`Stored` reads tensors that are laid out as a QTensor's parts are. A convention with another layout has a subclass.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fewbits._checkpoints.conventions.restating import Scheme, are_powers, divides_otherwise, in_format
from fewbits._checkpoints.folder.shards import Shards, Unread, called, check_fit
from fewbits._checks import FLOATS
from fewbits._formats import ELEMENTS, SCALES, Format, block_sizes, data_shape, has_global_scale, scale_shape
from fewbits._ops.cast.dequantize import dequantize
from fewbits._ops.cast.repack import reordered
from fewbits._qtensor import QTensor, assemble, held_zero_points, is_odd
from fewbits.nn._convert.joined import by_expert

Shape = tuple[int, ...]
Expected = dict[str, tuple[tuple[torch.dtype, ...], list[Shape]]]  # the dtypes and shapes that each part may have
Groups = dict[str, dict[str, str]]

WEIGHTS_ALONE = "with activations=False, load takes the weights alone"
INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)

_OF_WEIGHT = "scale_inv|scale_2|scales?|packed|blocks|zero_point|shape|g_idx|global_scale"
_OF_INPUT = "input_scale|input_global_scale|input_zero_point|activation_scale"
_OF_LAYER = re.compile(rf"(.*)\.(?:weight_({_OF_WEIGHT})|({_OF_INPUT}))")
_OF_EXPERTS = re.compile(rf"(.*_proj)_(?:(?:weight_)?({_OF_WEIGHT})|({_OF_INPUT}))")


class Layer(NamedTuple):
    """What a convention may choose a weight's scheme by."""

    names: Sequence[str]  # the checkpoint's, then the model's
    classes: Sequence[str]
    keys: Mapping[str, str]  # of its tensors, by suffix
    shards: Shards


@dataclass(frozen=True)
class Stored:
    """A matrix [N, K], or the matrices [E, N, K] of all experts."""

    shards: Shards
    convention: "Convention"
    name: str
    keys: dict[str, str]  # by suffix
    shape: Shape
    scheme: Scheme  # as the convention states it
    meant: Scheme  # the same weights as they were before they were saved
    turned: bool = False  # whether the last two axes of its tensors are swapped
    device: torch.device | str = "cpu"  # where they are decoded

    def check(self) -> None:
        """All that the headers can tell."""
        for part, (dtypes, shapes) in self._expected().items():
            entry = self.shards[self._key(part)]
            if entry.dtype not in dtypes:
                wanted = " or ".join(map(str, dtypes))
                raise ValueError(f"{self._called(part)} has dtype {entry.dtype}; it must have {wanted}")
            if self.turned:  # the values of one column lie in the same order either way
                shapes = [*map(_swapped, shapes), *(each for each in shapes if each[-1:] == (1,))]
            if entry.shape not in shapes:
                sizes = _swapped(self.shape) if self.turned else self.shape
                reason = f", since the quantization config says {self.scheme.weight}"
                check_fit(self._called(part), entry.shape, shapes[0], sizes, reason)
        # Calibration leaves behind scales of inputs that end up dynamic, and zero points that are all zero.
        known = {self._key(part) for part in self.convention.suffixes if self._has(part)}
        if self._has("global_scale") and not has_global_scale(self.scheme.weight):
            known.remove(self._key("global_scale"))
        if strangers := sorted(set(self.keys.values()) - known):
            raise ValueError(f"{called(self.shards, strangers[0])} has no meaning in {self.scheme.weight}")

    def weight(self) -> QTensor:
        """With its columns in their `order`. Scales that should be powers of two are not yet known to be."""
        format = self._format
        grid = scale_shape(format, self.shape)
        zero_point = held_zero_points(self._zero_point().reshape(grid), format) if format.zero_point else None
        if zero_point is None:
            self._no_zero_point("zero_point")
        outer = self._for_each(self._positive("global_scale")) if has_global_scale(format) else None
        scale = self._for_each(self._scale()) if self.scheme.weight.block is None else self._scale().reshape(grid)
        q = assemble(self._in_order(self.order()), scale, format, zero_point, outer, is_odd(format, self.shape))
        return q if self.meant.weight == self.scheme.weight else in_format(q, self.meant.weight)

    def values(self, dtype: torch.dtype) -> torch.Tensor:
        values = dequantize(self.weight()).to(dtype)
        return values if (order := self.order()) is None else values.index_select(-1, order.argsort())

    def order(self) -> torch.Tensor | None:
        """The columns that make neighbours of each group, if the groups are scattered over the row."""
        if not self._has("g_idx"):
            return None
        groups = self.shards.read(self._key("g_idx")).long()
        wanted = torch.arange(self.shape[-1], device="cpu") // block_sizes(self._format, self.shape)[-1]
        if (groups == -1).all() or (groups.shape[-1:] == wanted.shape and (groups == wanted).all()):
            return None  # -1 stands for no order
        ranked, order = groups.sort(stable=True)
        if not torch.equal(ranked, wanted):
            raise ValueError(
                f"{self._called('g_idx')} must give each of {self.shape[-1]} columns a group, "
                f"and each group of {self.scheme.weight} its full size"
            )
        return order.to(self.device)

    def given(self) -> dict[str, torch.Tensor]:
        """The calibrated parameters of the input, as [1], or [E] for all experts."""
        found = {
            part: self._read(f"input_{part}").int() if part == "zero_point" else self._positive(f"input_{part}")
            for part in self.given_parts
        }
        if found and "zero_point" not in found:
            self._no_zero_point("input_zero_point")
        if found and divides_otherwise(self.scheme.activation, self.meant.activation):
            found = {part: 1 / value for part, value in found.items()}
        return {part: value.flatten() for part, value in found.items()}

    def own_shape(self) -> Shape:
        """That of the weight, where no model gives it."""
        *rows, columns = self.shards[self._key("data")].shape
        return (*rows, columns * (2 if ELEMENTS[self.scheme.weight.element].packed else 1))

    @property
    def scale_dtype(self) -> torch.dtype:
        """In the file."""
        return self.shards[self._key("scale")].dtype

    @property
    def _format(self) -> Format:
        return by_expert(self.scheme.weight) if len(self.shape) == 3 else self.scheme.weight

    @property
    def _one_each(self) -> list[Shape]:
        """The shapes of a value for each matrix, first that of a QTensor's, or of one for all."""
        experts = self.shape[:-2]
        return [*([(*experts, 1, 1), experts, (*experts, 1)] if experts else []), (), (1,), (1, 1)]

    def _for_each(self, values: torch.Tensor) -> torch.Tensor:
        return values.reshape(-1, 1, 1).expand(self._one_each[0]) if self.shape[2:] else values.reshape(())

    @property
    def given_parts(self) -> tuple[str, ...]:
        _, to, static = self.scheme
        if to is None or not static:
            return ()
        return ("global_scale",) if has_global_scale(to) else ("scale", "zero_point") if to.zero_point else ("scale",)

    def _expected(self) -> Expected:
        format, rows, floats = self._format, self.shape[:-1], tuple(FLOATS)
        element, grid = ELEMENTS[format.element], tuple(scale_shape(format, self.shape))
        grids = self._one_each if self.scheme.weight.block is None else [grid]
        grids = [*grids, rows] if grid == (*rows, 1) else grids
        scales = {
            "e4m3": (torch.float8_e4m3fn,),
            "f32": (*floats, torch.float8_e8m0fnu),
            "f64": (torch.float64,),
        }.get(format.scale, (*floats, torch.float8_e8m0fnu, torch.uint8))
        codes = (element.dtype, torch.int8) if element.name == "e2m1" else (element.dtype,)
        found: Expected = {"data": (codes, [data_shape(format, self.shape)]), "scale": (scales, grids)}
        if has_global_scale(format):
            found["global_scale"] = floats, self._one_each
        if format.zero_point:
            found["zero_point"] = INTEGERS, grids
        for part in self.given_parts:
            found[f"input_{part}"] = INTEGERS if part == "zero_point" else floats, self._one_each
        return found

    def _has(self, part: str) -> bool:
        return any(suffix in self.keys for suffix in self.convention.suffixes.get(part, ()))

    def _key(self, part: str) -> str:
        suffixes = self.convention.suffixes[part]
        if self._has(part):
            return next(self.keys[suffix] for suffix in suffixes if suffix in self.keys)
        stem = self.name.removesuffix("weight") if self.name.endswith(".weight") else f"{self.name}_"
        if part.startswith("input"):
            raise ValueError(f"the tensor {stem + suffixes[0]!r} is missing; {WEIGHTS_ALONE}")
        names = [f"{self.name}_{each}" if re.fullmatch(_OF_WEIGHT, each) else each for each in suffixes]
        names = [stem + each[1:] if each.startswith(".") else each or self.name for each in names]
        raise ValueError(f"the tensor {' or '.join(map(repr, names))} is missing")

    def _called(self, part: str) -> str:
        return called(self.shards, self._key(part))

    def _read(self, part: str) -> torch.Tensor:
        tensor = self.shards.read(self._key(part)).to(self.device)
        return tensor.mT if self.turned and tensor.ndim > 1 else tensor

    def _in_order(self, order: torch.Tensor | None) -> torch.Tensor:
        data, bits = self._data(), 4 if ELEMENTS[self.scheme.weight.element].packed else 8
        return data if order is None else reordered(data.view(torch.uint8), bits, order).view(data.dtype)

    def _data(self) -> torch.Tensor:
        data, element = self._read("data"), ELEMENTS[self.scheme.weight.element]
        if element.name in ("e4m3", "e5m2") and _reaches_past(data, element.max_code):
            raise ValueError(f"{self._called('data')} holds NaN or infinity")
        return data.view(element.dtype)

    def _scale(self) -> torch.Tensor:
        return self._checked_scale(self._read("scale"))

    def _checked_scale(self, scale: torch.Tensor) -> torch.Tensor:
        wanted = SCALES[self.scheme.weight.scale]
        scale = scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale
        if scale.dtype == torch.float8_e8m0fnu:
            broken = bool(scale.view(torch.uint8).max() == 0xFF)
        elif scale.dtype == torch.float8_e4m3fn:
            broken = _reaches_past(scale, ELEMENTS["e4m3"].max_code)
        else:
            scale = scale if scale.dtype == wanted else scale.float()
            broken = not torch.stack(scale.aminmax()).isfinite().all()
        if broken:
            raise ValueError(f"{self._called('scale')} holds NaN or infinity")
        if scale.dtype != wanted == torch.float8_e8m0fnu and not are_powers(scale):
            raise ValueError(f"{self._called('scale')} must hold powers of two, as {self.scheme.weight} needs")
        if scale.dtype != wanted and wanted.itemsize == 2 and not torch.equal(scale.to(wanted).float(), scale):
            raise ValueError(f"{self._called('scale')} has values that {self.scheme.weight} cannot hold")
        return scale.to(wanted)

    def _positive(self, part: str) -> torch.Tensor:
        values = self._read(part).float()
        if not ((values > 0) & values.isfinite()).all():
            advice = f"; {WEIGHTS_ALONE}" if part.startswith("input") else ""
            raise ValueError(f"{self._called(part)} must be positive and finite, and is not{advice}")
        return values

    def _zero_point(self) -> torch.Tensor:
        return self._read("zero_point").int()

    def _no_zero_point(self, part: str) -> None:
        if self._has(part) and (self._zero_point() if part == "zero_point" else self._read(part).float()).any():
            raise ValueError(
                f"{self._called(part)} moves the zero off centre, but the config says that the scheme is symmetric"
            )


class Convention(NamedTuple):
    """What a config says of its tensors.

    Attributes:
        scheme: Of a layer.
        suffixes: What may follow a weight's name for each of its parts and its input's, the usual one first. One that
            starts with a full stop follows the layer's name.
        cache: What the config asks keys and values to be quantized to, if it does: "e4m3", or anything else.
        layout: What reads the tensors of a scheme.
        has_conv1d: Whether it says how GPT-2's Conv1D is stored, which is as any other linear layer.
        meant: The scheme that a layer was saved from, if the config notes one.
        spare: The tensors that the config notes as kept for other programs.
        dtype: The model's, if the config states another for other readers.
    """

    scheme: Callable[[Layer], Scheme]
    suffixes: Mapping[str, tuple[str, ...]]
    cache: str | None = None
    layout: Callable[[Scheme], Callable[..., Stored]] = lambda _: Stored
    has_conv1d: bool = False
    meant: Callable[[str], Scheme | None] = lambda _: None
    spare: frozenset[str] = frozenset()
    dtype: torch.dtype | None = None

    def stored(
        self, shards: Shards, name: str, keys: dict[str, str], shape: Shape, scheme: Scheme, meant: Scheme | None
    ) -> Stored:
        return self.layout(scheme)(shards, self, name, keys, shape, scheme, meant or scheme)


def one_of(name: str, value: Any, choices: Collection[Any], advice: str = "") -> Any:
    if value not in list(choices):
        listed = ", ".join(str(each) for each in choices if each is not None)
        raise Unread(f"{name} is {value!r}; it must be one of {listed}" + (advice and f"; {advice}"))
    return value


def cache_of(scheme: Any) -> str | None:
    """From compressed-tensors' `kv_cache_scheme`, which others have taken over, or from a name."""
    if isinstance(scheme, dict):
        is_e4m3 = (scheme.get("type"), scheme.get("num_bits", 8), scheme.get("dynamic") or False) == ("float", 8, False)
        return "e4m3" if is_e4m3 else "other"
    name = str(scheme or "none").lower()
    return None if name == "none" else "e4m3" if name in ("fp8", "fp8_e4m3", "static") else "other"


def group_tensors(
    shards: Shards, suffixes: Mapping[str, Sequence[str]], is_own: Callable[[str], bool], activations: bool
) -> Groups:
    """For each name that an unquantized checkpoint would have, the tensors that stand for it, by their suffixes.

    `suffixes` are a convention's. `is_own` says whether a tensor that is named like a scale is simply one of the
    model's parameters. Without `activations`, the parameters of inputs are left out.
    """
    endings = [each for spellings in suffixes.values() for each in spellings if each.startswith(".")]
    groups: Groups = defaultdict(dict)
    for key in shards:
        name, suffix = key, ""
        if is_own(key):
            pass
        elif ending := next(filter(key.endswith, endings), None):
            name, suffix = f"{key.removesuffix(ending)}.weight", ending
        elif match := _OF_LAYER.fullmatch(key) or _OF_EXPERTS.fullmatch(key):
            if match[3] and not activations:
                continue
            name, suffix = f"{match[1]}.weight" if match.re is _OF_LAYER else match[1], match[2] or match[3]
        if (other := groups[name].setdefault(suffix, key)) != key:
            raise ValueError(f"the tensors {other!r} and {key!r} mean the same; there must be only one")
    return groups


def is_quantized(shards: Shards, tensors: dict[str, str]) -> bool:
    """Whether tensors stand for a floating-point parameter in some other way than by holding its values."""
    dtype = shards[tensors[""]].dtype if list(tensors) == [""] else torch.uint8
    return not dtype.is_floating_point or dtype.itemsize == 1


def stored_alone(shards: Shards, convention: Convention, name: str, keys: dict[str, str]) -> Stored:
    """A weight that no model gives the shape of."""
    stem = name.removesuffix(".weight")
    scheme = convention.scheme(Layer([stem], ["Linear"], keys, shards))
    stored = convention.stored(shards, name, keys, (), scheme, convention.meant(stem))
    (stored := replace(stored, shape=stored.own_shape())).check()
    return stored


def _swapped(shape: Shape) -> Shape:
    return (*shape[:-2], *shape[-2:][::-1])


def _reaches_past(codes: torch.Tensor, max_code: int) -> bool:
    """Two maxima, one for each sign, need no mask as large as the tensor."""
    return bool(codes.view(torch.int8).max() > max_code or codes.view(torch.uint8).max() > max_code + 0x80)
