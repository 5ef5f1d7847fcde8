"""Formats as values: what an element is, and which elements share a scale."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from fewbits._checks import check_choice

WHOLE = -1
MIN_SCALE = 2.0**-126
NAN_CODE = 0x7F  # what NVIDIA's conversion writes for NaN in both FP8 types


@dataclass(frozen=True)
class Element:
    """A small floating-point type."""

    name: str
    dtype: torch.dtype
    mantissa_bits: int
    bias: int
    max: float
    max_code: int  # the code of `max`; those above it are infinity or NaN
    has_infinity: bool


ELEMENTS = {
    "e4m3": Element("e4m3", torch.float8_e4m3fn, 3, 7, 448.0, 0x7E, False),
    "e5m2": Element("e5m2", torch.float8_e5m2, 2, 15, 57344.0, 0x7B, True),
}
SCALES = {"f32": torch.float32}


@dataclass(frozen=True, eq=False)
class Format:
    """How a tensor is quantized.

    Attributes:
        element: The stored type, "e4m3" or "e5m2".
        block: How many elements share a scale along each of the last axes. -1 is a whole axis, and axes
            that it does not reach have blocks of 1. None is one scale for the whole tensor.
        scale: The type of the scales, "f32".
    """

    __module__ = "fewbits"  # pickles name the public path

    element: str
    block: tuple[int, ...] | None
    _: KW_ONLY
    scale: str = "f32"

    def __post_init__(self) -> None:
        check_choice("element", self.element, ELEMENTS)
        check_choice("scale", self.scale, SCALES)
        if self.block is not None:
            if not isinstance(self.block, tuple | list) or not all(type(size) is int for size in self.block):
                raise TypeError(f"block is {self.block!r}; it must be a tuple of integers, or None")
            if any(size < 1 and size != WHOLE for size in self.block):
                raise ValueError(f"block is {self.block}; each size must be positive, or -1 for a whole axis")
            object.__setattr__(self, "block", tuple(self.block))
        sizes = "tensor" if self.block is None else ",".join([str(size) for size in _trimmed(self.block)])
        object.__setattr__(self, "_text", f"{self.element}[{sizes}]")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Format) and canonical(self) == canonical(other)

    def __hash__(self) -> int:
        return hash(canonical(self))

    def __str__(self) -> str:
        return _PRESET_NAMES.get(canonical(self), canonical(self))

    def __getstate__(self) -> str:
        return canonical(self)

    def __setstate__(self, text: str) -> None:
        self.__dict__.update(as_format(text).__dict__)


def _trimmed(block: tuple[int, ...]) -> tuple[int, ...]:
    """The one spelling of a block: two sizes, or more only where the first is not 1."""
    block = (1, 1, *block)
    while len(block) > 2 and block[0] == 1:
        block = block[1:]
    return block


def canonical(format: Format) -> str:
    """The text that stands for a format in operators and files. `as_format` reads it back."""
    return format._text  # type: ignore[attr-defined]


PRESETS = {
    "fp8_tensor": Format("e4m3", None),
    "fp8_row": Format("e4m3", (1, WHOLE)),
    "fp8_1x128": Format("e4m3", (1, 128)),
    "fp8_128x128": Format("e4m3", (128, 128)),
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
    match = re.fullmatch(r"(\w+)\[(tensor|-?\d+(?:,-?\d+)*)\]", format)
    if match is None:
        raise ValueError(f"{name} is {format!r}; it must be a Format or one of {', '.join(PRESETS)}")
    element, sizes = match.groups()
    return Format(element, None if sizes == "tensor" else tuple([int(size) for size in sizes.split(",")]))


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
    blocks = axis_blocks(format, len(shape))
    return tuple(
        max(size if block == WHOLE else min(block, size), 1) for size, block in zip(shape, blocks, strict=True)
    )


def scale_shape(format: Format, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of the block grid. One scale for the whole tensor has no axes."""
    if format.block is None:
        return ()
    blocks = axis_blocks(format, len(shape))
    return tuple(
        [1 if block == WHOLE else (size + block - 1) // block for size, block in zip(shape, blocks, strict=True)]
    )


torch.serialization.add_safe_globals([Format])
