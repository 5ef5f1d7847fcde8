"""Formats as values: what an element is, which elements share a scale, and the shapes of the data and the scales."""

import operator
from array import array
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F

from fewbits._checks import check_choice, check_flag


@dataclass(frozen=True)
class Element:
    """A small floating-point type, an integer type, or a table of values."""

    name: str
    dtype: torch.dtype
    storage: str  # a key of `_ir.VALUE_TYPES`
    bits: int
    min: float
    max: float
    # Of floating types alone:
    mantissa_bits: int = 0
    bias: int = 0
    max_code: int = 0  # the code of `max`; those above it are infinity or NaN
    has_infinity: bool = False
    table: tuple[float, ...] = ()  # the float32 value of each code, in ascending order

    @property
    def is_integer(self) -> bool:
        return self.mantissa_bits == 0 and not self.table

    @property
    def packed(self) -> bool:
        """Whether there are two to a byte along the last axis, the even element in the low nibble."""
        return self.bits == 4


# QLoRA's quantiles of the normal distribution.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
# Above each, a value has the next code. They are float32, so that every backend compares alike.
NF4_BOUNDS = tuple(array("f", [(below + above) / 2 for below, above in pairwise(_NF4)]))
ELEMENTS = {
    element.name: element
    for element in (
        Element("e4m3", torch.float8_e4m3fn, "e4m3", 8, -448.0, 448.0, 3, 7, 0x7E),
        Element("e5m2", torch.float8_e5m2, "e5m2", 8, -57344.0, 57344.0, 2, 15, 0x7B, True),
        Element("e2m1", torch.uint8, "e2m1", 4, -6.0, 6.0, 1, 1, 0x7),
        Element("nf4", torch.uint8, "nf4", 4, -1.0, 1.0, table=_NF4),
        Element("int4", torch.uint8, "int4", 4, -8, 7),
        Element("uint4", torch.uint8, "uint4", 4, 0, 15),
        Element("int8", torch.int8, "int8", 8, -128, 127),
        Element("uint8", torch.uint8, "uint8", 8, 0, 255),
        Element("int16", torch.int16, "int16", 16, -32768, 32767),
        Element("uint16", torch.uint16, "uint16", 16, 0, 65535),
        Element("bits16", torch.bits16, "uint16", 16, 0, 65535),
        Element("int32", torch.int32, "int32", 32, -(2**31), 2**31 - 1),
    )
}
_STAND_INS = {
    torch.float8_e4m3fn: torch.uint8,
    torch.float8_e5m2: torch.uint8,
    torch.float8_e8m0fnu: torch.uint8,
    torch.uint16: torch.int16,
    torch.bits16: torch.int16,
}
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def raw(tensor: torch.Tensor) -> torch.Tensor:
    """A view in a dtype that PyTorch can gather, join, copy and pickle on every device.

    A tensor that needs a gradient stays as it is, since a view as integers would drop that silently.
    """
    return tensor.view(_STAND_INS[tensor.dtype]) if tensor.dtype in _STAND_INS and not tensor.requires_grad else tensor


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_INTEGER_OF_SIZE[tensor.itemsize])


def pack(nibbles: torch.Tensor) -> torch.Tensor:
    """Two uint8 codes to a byte. The unused half of an odd row's last byte is 0."""
    nibbles = F.pad(nibbles, (0, nibbles.shape[-1] % 2))
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)


def unpack(data: torch.Tensor, length: int) -> torch.Tensor:
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)[..., :length]


WHOLE = -1
MIN_SCALE = 2.0**-126
MIN_GLOBAL_SCALE = 2.0**-120  # times NVFP4's least block scale, it is MIN_SCALE
MAX_FLOAT = torch.finfo(torch.float32).max
NAN_CODE = 0x7F  # what NVIDIA's conversion writes for NaN in both FP8 types

SCALES = {
    "f32": torch.float32,
    "f64": torch.float64,
    "pow2": torch.float32,
    "e8m0": torch.float8_e8m0fnu,
    "e4m3": torch.float8_e4m3fn,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
}
HALF_SCALES = ("f16", "bf16")
_EXECUTORCH: dict[str, tuple[str, ...]] = {"integer": ("f32", "f64")}
# For each arithmetic, the kinds of element that it has and the scales that each may take.
ARITHMETICS: dict[str, dict[str, tuple[str, ...]]] = {
    "fewbits": {
        "FP8": ("f32", "pow2", "e8m0"),
        "FP4": ("f32", "pow2", "e8m0", "e4m3"),
        "NF4": ("f32",),
        "integer": ("f32", *HALF_SCALES),
    },
    "transformer_engine": {"FP8": ("f32", "pow2", "e8m0"), "FP4": ("e4m3",)},
    "executorch": _EXECUTORCH,
    "executorch_token": _EXECUTORCH,
    "executorch_portable": _EXECUTORCH,
    "cadence": _EXECUTORCH,
    "hifi": _EXECUTORCH,
}


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    """How a tensor is quantized. docs/formats.md gives the arithmetic.

    Attributes:
        element: The stored type: "e4m3", "e5m2", "e2m1", "nf4", "int4", "uint4", "int8", "uint8", "int16",
            "uint16", "bits16" or "int32".
        block: How many elements share a scale along each of the last axes. -1 is a whole axis, and axes
            that it does not reach have blocks of 1. None is one scale for the whole tensor.
        scale: The type of the scales: "f32", "f64", "f16" or "bf16" (for integers), "pow2" (held in f32), "e8m0" (MX),
            or "e4m3" (NVFP4), which comes with a global scale.
        zero_point: Whether each block of integers has a zero point. With "midpoint" it has one, which is
            chosen as the middle of the type (128 for uint8), beside a symmetric scale.
        range: The least and the greatest integer to use, if narrower than the element's.
        arithmetic: Whose rounding to reproduce: "fewbits", "transformer_engine", "executorch",
            "executorch_token", "executorch_portable", "cadence" or "hifi".
        scale_rounding: Powers of two round "up", so that nothing clips, or "down", as OCP's MX does.
        amax_floor: A block's largest magnitude counts as at least this.
        min_scale: A floor on computed scales in place of the arithmetic's own; PyTorch's `eps`.
        divide_global: Whether values are divided by the global scale, as in compressed-tensors.
    """

    __module__ = "fewbits"  # pickles name the public path

    element: str
    block: tuple[int, ...] | None
    _: KW_ONLY
    scale: str = "f32"
    zero_point: bool | str = False
    range: tuple[int, int] | None = None
    arithmetic: str = "fewbits"
    scale_rounding: str = "up"
    amax_floor: float | None = None
    min_scale: float | None = None
    divide_global: bool = False

    def __post_init__(self) -> None:
        check_choice("element", self.element, ELEMENTS)
        check_choice("scale", self.scale, SCALES)
        check_choice("arithmetic", self.arithmetic, ARITHMETICS)
        check_choice("scale_rounding", self.scale_rounding, ("up", "down"))
        is_midpoint = isinstance(self.zero_point, str) and self.zero_point == "midpoint"
        if not isinstance(self.zero_point, bool) and not is_midpoint:
            raise TypeError(
                f"zero_point is {self.zero_point!r}; it must be True, False or 'midpoint'. "
                "Give its value to quantize or Calibrated"
            )
        check_flag("divide_global", self.divide_global)
        object.__setattr__(self, "block", _checked_block(self.block, ELEMENTS[self.element]))
        object.__setattr__(self, "range", _checked_range(self))
        object.__setattr__(self, "amax_floor", _checked_floor("amax_floor", self.amax_floor))
        object.__setattr__(self, "min_scale", _checked_floor("min_scale", self.min_scale))
        _check_combination(self)
        object.__setattr__(self, "_text", _spelled(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Format) and canonical(self) == canonical(other)

    def __hash__(self) -> int:
        return hash(self._text)  # type: ignore[attr-defined]

    def __str__(self) -> str:
        return _PRESET_NAMES.get(canonical(self), canonical(self))

    def __repr__(self) -> str:
        fields = [(name, getattr(self, name), default) for name, (default, _) in _FIELDS.items()]
        changed = "".join([f", {name}={value!r}" for name, value, default in fields if value != default])
        return f"Format({self.element!r}, {self.block}{changed})"

    def __getstate__(self) -> str:
        return canonical(self)

    def __setstate__(self, text: str) -> None:
        self.__dict__.update(as_format(text).__dict__)


def _checked_block(block: Any, element: Element) -> tuple[int, ...] | None:
    if block is None:
        return None
    if not isinstance(block, tuple | list) or not all(type(size) is int for size in block):
        raise TypeError(f"block is {block!r}; it must be a tuple of integers, or None")
    if any(size < 1 and size != WHOLE for size in block):
        raise ValueError(f"block is {block}; each size must be positive, or -1 for a whole axis")
    if element.packed and block and block[-1] > 1 and block[-1] % 2:
        raise ValueError(f"block is {block}; {element.name} has two to a byte, so the last size must be even, 1 or -1")
    return tuple(block)


def _checked_range(format: Format) -> tuple[int, int] | None:
    ends, element = format.range, ELEMENTS[format.element]
    if ends is None:
        return None
    if not isinstance(ends, tuple | list) or len(ends) != 2 or not all(type(end) is int for end in ends):
        raise TypeError(f"range is {ends!r}; it must be a pair of integers, or None")
    low, high = ends
    if not element.min <= low < high <= element.max:
        raise ValueError(f"range is {ends}; it must ascend and lie within {element.min} to {element.max}")
    if element.is_integer and format.zero_point is not True:
        zero = symmetric_zero(format)
        if not low <= zero < high:
            raise ValueError(f"range is {ends}; it must hold {zero}, which stands for zero, and something greater")
    return None if element.is_integer and (low, high) == (element.min, element.max) else (low, high)


def _checked_floor(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if not isinstance(value, int | float) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; it must be a number, or None")
    if value != 0 and not MIN_SCALE <= value <= 2.0**100:
        raise ValueError(f"{name} is {value}; it must be 0, or lie between 2**-126 and 2**100")
    if value == 0:
        return MIN_SCALE if name == "min_scale" else None
    return float(value)


def _check_combination(format: Format) -> None:
    element, arithmetic, scale = ELEMENTS[format.element], format.arithmetic, format.scale
    kind = "integer" if element.is_integer else "NF4" if element.table else f"FP{element.bits}"
    kinds = ARITHMETICS[arithmetic]
    if kind not in kinds:
        raise ValueError(f"element is {element.name!r}; arithmetic {arithmetic!r} needs {' or '.join(kinds)} elements")
    if scale not in kinds[kind]:
        raise ValueError(
            f"scale is {scale!r}; for {element.name} with arithmetic {arithmetic!r} it must be one of "
            f"{', '.join(kinds[kind])}"
        )
    ours = arithmetic == "fewbits"
    needs = {
        "zero_point": (element.is_integer, "an integer element"),
        "range": (
            element.is_integer and arithmetic not in ("cadence", "hifi"),
            "an integer element, and an arithmetic other than 'cadence' and 'hifi', which use the whole type",
        ),
        "scale_rounding": (ours and scale in ("pow2", "e8m0"), "scale 'pow2' or 'e8m0', and arithmetic 'fewbits'"),
        "amax_floor": (
            (ours or arithmetic == "transformer_engine") and scale != "e4m3" and format.zero_point is not True,
            "one level of symmetric scales, and arithmetic 'fewbits' or 'transformer_engine'",
        ),
        "min_scale": (
            (ours or arithmetic == "executorch") and scale in ("f32", "f64", *HALF_SCALES),
            "scale 'f32', 'f64', 'f16' or 'bf16', and arithmetic 'fewbits' or 'executorch'",
        ),
        "divide_global": (ours and scale == "e4m3", "scale 'e4m3' and arithmetic 'fewbits'"),
    }
    for name, (met, what) in needs.items():
        if not met and getattr(format, name) != _FIELDS[name][0]:
            raise ValueError(f"{name} is {getattr(format, name)!r}; that needs {what}")


def _read_flag(text: str) -> bool | str:
    return True if text == "True" else text


def _read_integers(text: str) -> tuple[int, ...]:
    return tuple([int(part) for part in text.split(",")])


# Each keyword field's default, and how to read it from the canonical text, which names the others in this order.
_FIELDS: dict[str, tuple[Any, Callable[[str], Any]]] = {
    "scale": ("f32", lambda text: text),
    "zero_point": (False, _read_flag),
    "range": (None, _read_integers),
    "arithmetic": ("fewbits", lambda text: text),
    "scale_rounding": ("up", lambda text: text),
    "amax_floor": (None, float),
    "min_scale": (None, float),
    "divide_global": (False, _read_flag),
}


def _spelled(format: Format) -> str:
    text = f"{format.element}[{'tensor' if format.block is None else _spelled_block(format.block)}]"
    for name, (default, _) in _FIELDS.items():
        value = getattr(format, name)
        if value != default:
            text += f":{name}={value[0]},{value[1]}" if name == "range" else f":{name}={value}"
    return text


def _spelled_block(block: tuple[int, ...]) -> str:
    """The one spelling of a block: two sizes, or more only where the first is not 1."""
    block = (1, 1, *block)
    while len(block) > 2 and block[0] == 1:
        block = block[1:]
    return ",".join([str(operator.index(size)) for size in block])  # `index` makes Dynamo fix a symbolic size


def canonical(format: Format) -> str:
    """The text that stands for a format in operators and files. `as_format` reads it back."""
    return format._text  # type: ignore[attr-defined]


PRESETS = {
    "fp8_tensor": Format("e4m3", None),
    "fp8_row": Format("e4m3", (1, WHOLE)),
    "fp8_1x128": Format("e4m3", (1, 128)),
    "fp8_128x128": Format("e4m3", (128, 128)),
    "mxfp8": Format("e4m3", (1, 32), scale="e8m0"),
    "mxfp4": Format("e2m1", (1, 32), scale="e8m0"),
    "nvfp4": Format("e2m1", (1, 16), scale="e4m3"),
    "int8_row": Format("int8", (1, WHOLE)),
    "int4_1x128": Format("int4", (1, 128)),
}
_PRESET_NAMES = {canonical(format): name for name, format in PRESETS.items()}
_KNOWN = PRESETS | {canonical(format): format for format in PRESETS.values()}


def as_format(format: Any, name: str = "format") -> Format:
    """A format from itself, a preset's name or its canonical text."""
    if isinstance(format, Format):
        return format
    if not isinstance(format, str):
        raise TypeError(f"{name} is a {type(format).__name__}; it must be a Format or a preset's name")
    if format in _KNOWN:
        return _KNOWN[format]
    try:
        element, rest = format.split("[")
        sizes, rest = rest.split("]")
        block = None if sizes == "tensor" else _read_integers(sizes)
        fields = {}
        for field in rest.removeprefix(":").split(":") if rest else []:
            key, text = field.split("=")
            fields[key] = _FIELDS[key][1](text)
    except (ValueError, KeyError):
        raise ValueError(f"{name} is {format!r}; it must be a Format or one of {', '.join(PRESETS)}") from None
    return Format(element, block, **fields)


def with_blocks(format: Format, blocks: tuple[int, ...]) -> Format:
    """The format of a tensor whose axes have been rearranged."""
    if format.block is None:
        return format
    # Through the text, since Dynamo may make the numbers in the fields symbolic.
    text = f"{format.element}[{_spelled_block(blocks)}]{canonical(format).split(']')[1]}"
    return format if text == canonical(format) else as_format(text)


def with_scale(format: Format, scale: str) -> Format:
    """With scales of another width, if it is integers that can have those."""
    kinds = ARITHMETICS["fewbits"]["integer"]
    has_choice = ELEMENTS[format.element].is_integer and format.arithmetic == "fewbits"
    return replace(format, scale=scale) if has_choice and scale in kinds else format


def has_global_scale(format: Format) -> bool:
    return format.scale == "e4m3"


def integer_range(format: Format) -> tuple[int, int]:
    element = ELEMENTS[format.element]
    return format.range or (int(element.min), int(element.max))


def zero_point_dtype(format: Format) -> torch.dtype:
    """In which zero points are made. A QTensor that is given ones which do not fit a byte holds them as int32."""
    return torch.int8 if ELEMENTS[format.element].packed else torch.int32


def symmetric_zero(format: Format) -> int:
    """The integer that stands for zero beside a symmetric scale."""
    element = ELEMENTS[format.element]
    return int(element.min + element.max + 1) // 2 if format.zero_point else 0


torch.serialization.add_safe_globals([Format])


def data_shape(format: Format, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape in which the elements of a logical shape are stored."""
    if not ELEMENTS[format.element].packed:
        return tuple(shape)
    if not shape:
        raise ValueError(f"the tensor has no axes; {format} packs two to a byte, so it must have at least one")
    return (*shape[:-1], (shape[-1] + 1) // 2)


def axis_blocks(format: Format, ndim: int) -> tuple[int, ...]:
    """The block size along every axis of a tensor, with -1 for a whole axis."""
    if format.block is None:
        return (WHOLE,) * ndim
    extra = len(format.block) - ndim
    if extra <= 0:
        return (1,) * -extra + format.block
    if format.block[:extra] != (1,) * extra:
        raise ValueError(f"the tensor has {ndim} axes, too few for the blocks of {format}")
    return format.block[extra:]


def block_sizes(format: Format, shape: Sequence[int]) -> tuple[int, ...]:
    """The elements in a full block along every axis: at least 1, and at most the axis."""
    axes = zip(shape, axis_blocks(format, len(shape)), strict=True)
    return tuple(max(size if block == WHOLE else min(block, size), 1) for size, block in axes)


def scale_shape(format: Format, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of the block grid. One scale for the whole tensor has no axes."""
    if format.block is None:
        return ()
    axes = zip(shape, axis_blocks(format, len(shape)), strict=True)
    return tuple([1 if block == WHOLE else (size + block - 1) // block for size, block in axes])
