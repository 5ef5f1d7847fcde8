"""Recipes: the formats that a model's layers use, and the layers that are left alone."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from fnmatch import fnmatchcase
from typing import Any

from fewbits._checks import check_choice
from fewbits._formats import Format, as_format
from fewbits._ops.pairing import check_pairing

HEADS = ("head", "*_head", "embed_out", "classifier", "score")
ROUTERS = ("gate", "router", "shared_expert_gate")
NAMED = {
    "fp8": ("fp8_128x128", "fp8_1x128"),
    "fp8_row": ("fp8_row", "fp8_row"),
    "fp8_tensor": ("fp8_tensor", "fp8_tensor"),
    "mxfp8": ("mxfp8", "mxfp8"),
    "mxfp4": ("mxfp4", "mxfp4"),
    "nvfp4": ("nvfp4", "nvfp4"),
    "int8": ("int8_row", "int8_row"),
    "fp8_weights": ("fp8_128x128", None),
    "int8_weights": ("int8_row", None),
    "int4_weights": ("int4_1x128", None),
    "mxfp4_weights": ("mxfp4", None),
    "nvfp4_weights": ("nvfp4", None),
}


@dataclass(frozen=True, init=False)
class Recipe:
    """How `convert` quantizes a model.

    Attributes:
        weight: The format of the weights, given as a `Format` or a preset's name.
        activation: The format to which a layer quantizes its input at each call. None uses the input as it is.
        skip: Glob patterns for the modules to leave alone, with all that they contain. A pattern matches
            whole parts of a dotted name: "layers.1" matches "model.layers.1.mlp" and not "model.layers.10".
            The default, `Recipe.skip`, has the usual names of output heads and routers.
    """

    __module__ = "fewbits"  # pickles name the public path

    weight: Format
    activation: Format | None = None
    _: KW_ONLY
    skip: tuple[str, ...] = HEADS + ROUTERS

    def __init__(
        self, weight: Format | str, activation: Format | str | None = None, *, skip: str | Sequence[str] = skip
    ) -> None:
        patterns = (skip,) if isinstance(skip, str) else skip
        if not isinstance(patterns, Sequence) or not all(isinstance(pattern, str) for pattern in patterns):
            raise TypeError(f"skip is {skip!r}; it must be a glob pattern or a sequence of them")
        object.__setattr__(self, "weight", as_format(weight, "weight"))
        object.__setattr__(self, "activation", None if activation is None else as_format(activation, "activation"))
        object.__setattr__(self, "skip", tuple(patterns))
        check_formats(self.weight, self.activation)
        for name, format in (("weight", self.weight), ("activation", self.activation)):
            if format is not None and any(size != 1 for size in (format.block or ())[:-2]):
                raise ValueError(f"{name} is {format}; its blocks must lie within a matrix")


def as_recipe(recipe: Any) -> Recipe:
    """A recipe from itself or its name."""
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str):
        raise TypeError(f"recipe is a {type(recipe).__name__}; it must be a Recipe or one of {', '.join(NAMED)}")
    check_choice("recipe", recipe, NAMED)
    return Recipe(*NAMED[recipe])


def matches(name: str, pattern: str) -> bool:
    """Whether a pattern of `Recipe.skip` covers the module with this dotted name."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def describe(weight: Format, activation: Format | str | None) -> str:
    return f"{weight} weights, {activation or 'unquantized'} activations"


def check_formats(weight: Format, activation: Format | None) -> None:
    """The first forward pass would be too late to refuse a format, since the original weights are gone by then."""
    check_pairing(activation, weight, names=("activation", "weight"))
