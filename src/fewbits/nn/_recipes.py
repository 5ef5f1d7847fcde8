"""Recipes: the formats that a model's layers use, and the layers that are left alone."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from fewbits._checks import check_choice, check_flag
from fewbits._formats import Format, as_format, axis_blocks, with_blocks
from fewbits._ops.gemm.pairing import check_pairing

HEADS = ("head", "*_head", "embed_out", "classifier", "score")
ROUTERS = ("gate", "router", "shared_expert_gate")
DECAYS = ("in_proj_a", "in_proj_b")  # a few rows that gate the state of a delta rule, as in Qwen3.5
# The encoders of images and sound in a multimodal model, and what leads from them to its language model.
TOWERS = (
    *("vision_*", "*_vision", "*_vision_model", "visual", "visual_tokenizer", "*_tower", "vqmodel"),
    *(f"{kind}_{part}" for kind in ("image", "video", "audio") for part in ("encoder", "model")),
    *("embed_audio", "projector", "*_projector", "connector", "*_connector", "aligner", "*_aligner", "*merger"),
    *("qformer", "*resampler*", "mlp_AR"),
)
NEARLY_ALL = 0.95  # of the weights. The rest is not worth smaller blocks, for which servers have slower kernels
NAMED = {
    "fp8": ("fp8_128x128", "fp8_1x128"),
    "fp8_row": ("fp8_row", "fp8_row"),
    "fp8_tensor": ("fp8_tensor", "fp8_tensor"),
    "mxfp8": ("mxfp8", "mxfp8"),
    "mxfp4": ("mxfp4", "mxfp4"),
    "nvfp4": ("nvfp4", "nvfp4"),
    "int8": ("int8_row", "int8_row"),
    "int4_fp8": ("int4_1x128", "fp8_row"),
    "mxfp4_fp8": ("mxfp4", "fp8_row"),
    "int4_int8": ("int4[1,32]:scale=f16", "int8[1,32]"),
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
        gradient: In training, the format of the gradient of a layer's result. None uses it as it is.
        skip: Glob patterns for the modules to leave alone, with all that they contain. A pattern matches
            whole parts of a dotted name: "layers.1" matches "model.layers.1.mlp" and not "model.layers.10".
            The default, `Recipe.skip`, has the usual names of output heads, routers, and the vision towers and
            projectors of multimodal models.
        head: The format of the output head and the input embedding, whose inputs are never quantized. None leaves
            them. The default patterns of `skip` then do not cover them.
        history: If not 0, training has delayed scaling: a scale comes from the largest magnitude of this many earlier
            steps. All three formats must then be FP8, with one float32 scale for the tensor.
        margin: Delayed scales leave room for magnitudes `2 ** margin` times as large.
        hadamard: Whether both operands of the weight gradient are first rotated, 16 tokens at a time.
        stochastic: Whether gradients are rounded at random. Only clipping, as in NVFP4, then biases them.
    """

    __module__ = "fewbits"  # pickles name the public path

    weight: Format
    activation: Format | None = None
    gradient: Format | None = None
    _: KW_ONLY
    skip: tuple[str, ...] = HEADS + ROUTERS + DECAYS + TOWERS
    head: Format | None = None
    history: int = 0
    margin: int = 0
    hadamard: bool = False
    stochastic: bool = False

    def __init__(
        self,
        weight: Format | str,
        activation: Format | str | None = None,
        gradient: Format | str | None = None,
        *,
        skip: str | Sequence[str] = skip,
        head: Format | str | None = None,
        history: int = 0,
        margin: int = 0,
        hadamard: bool = False,
        stochastic: bool = False,
    ) -> None:
        patterns = (skip,) if isinstance(skip, str) else skip
        if not isinstance(patterns, Sequence) or not all(isinstance(pattern, str) for pattern in patterns):
            raise TypeError(f"skip is {skip!r}; it must be a glob pattern or a sequence of them")
        optional = {"activation": activation, "gradient": gradient, "head": head}
        formats = {"weight": as_format(weight, "weight")}
        formats |= {name: as_format(each, name) for name, each in optional.items() if each is not None}
        training = {"history": history, "margin": margin, "hadamard": hadamard, "stochastic": stochastic}
        vars(self).update(optional | formats | training, skip=tuple(patterns))
        check_formats(self.weight, self.activation)
        check_pairing(None, self.head, names=("its input", "head"))
        _check_training(self)
        for name, format in formats.items():
            if any(size != 1 for size in (format.block or ())[:-2]):
                raise ValueError(f"{name} is {format}; its blocks must lie within a matrix")


def _check_training(recipe: Recipe) -> None:
    for name, most in (("history", 1 << 16), ("margin", 64)):
        if type(value := getattr(recipe, name)) is not int or not 0 <= value <= most:
            raise ValueError(f"{name} is {value!r}; it must be an integer from 0 to {most}")
    for name in ("hadamard", "stochastic"):
        check_flag(name, value := getattr(recipe, name))
        if value and (recipe.gradient is None or recipe.activation is None or recipe.history):
            raise ValueError(f"{name} is True; it needs formats for activations and gradients, and no history")
    if recipe.margin and not recipe.history:
        raise ValueError(f"margin is {recipe.margin}; it must come with a history")
    delayed = (Format("e4m3", None), Format("e5m2", None))
    if recipe.history and any(each not in delayed for each in (recipe.weight, recipe.activation, recipe.gradient)):
        raise ValueError(f"history is {recipe.history}; all three formats must then be {delayed[0]} or {delayed[1]}")
    if recipe.gradient is not None:
        check_pairing(recipe.gradient, recipe.weight, names=("gradient", "weight"))
        check_pairing(recipe.gradient, recipe.activation, names=("gradient", "activation"))


def as_recipe(recipe: Any, trainable: bool = False, head: Any = None) -> Recipe:
    """A recipe from itself or its name, in any case. A `head` replaces its own."""
    if head is not None:
        return replace(as_recipe(recipe, trainable), head=head)
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str):
        raise TypeError(f"recipe is a {type(recipe).__name__}; it must be a Recipe or one of {', '.join(NAMED)}")
    recipe = recipe.lower()
    if trainable and recipe in TRAINING:
        return TRAINING[recipe]
    if recipe in TRAINING.keys() - NAMED.keys():
        raise ValueError(f"recipe is {recipe!r}, which is for training; it must come with trainable=True")
    check_choice("recipe", recipe, NAMED | TRAINING if trainable else NAMED)
    return Recipe(*NAMED[recipe])


def with_groups(recipe: Recipe, size: int | None, zero_point: bool) -> Recipe:
    """`size` is for int4 in the body and the head. The zero point is for the body, since vLLM's embedding has none."""
    weight, head = recipe.weight, recipe.head
    if size is not None:
        weight, head = (with_blocks(each, (1, size)) if each and _group(each) else each for each in (weight, head))  # type: ignore[assignment]
    if zero_point:
        weight = Format("uint4", weight.block, scale=weight.scale, zero_point=True)
    return replace(recipe, weight=weight, head=head)


def fit_groups(recipe: Recipe, body: Mapping[int, int], head: Mapping[int, int]) -> tuple[Recipe, list[str]]:
    """With the largest groups of int4 that divide nearly all rows, from how many weights lie in rows of each length.

    It also says what it has changed.
    """
    changes, said = {}, []
    for field, lengths in (("weight", body), ("head", head)):
        format, total = getattr(recipe, field), sum(lengths.values())
        if format is None or not (wanted := _group(format)):
            continue
        sizes = [wanted, *(size for size in (64, 32, 16) if size < wanted)]
        covered = {size: sum(count for length, count in lengths.items() if length % size == 0) for size in sizes}
        size = next((each for each in sizes if covered[each] >= NEARLY_ALL * total), wanted)
        if size != wanted:
            changes[field] = with_blocks(format, (1, size))
            length = max((each for each in lengths if each % wanted), key=lengths.__getitem__)
            whose = "the head has groups" if field == "head" else "the groups are"
            said.append(f"{whose} of {size}, since {wanted} does not divide rows of {length}")
    return replace(recipe, **changes), said  # type: ignore[arg-type]


def _group(format: Format) -> int:
    """Its length in a 4-bit integer format with groups along the rows, and otherwise 0."""
    rows, columns = axis_blocks(format, 2)
    return max(columns, 0) if format.element in ("int4", "uint4") and rows == 1 else 0


def matches(name: str, pattern: str) -> bool:
    """Whether a pattern of `Recipe.skip` covers the module with this dotted name."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def describe(weight: Format, activation: Format | str | None) -> str:
    return f"{weight} weights, {activation or 'unquantized'} activations"


def check_formats(weight: Format, activation: Format | None) -> None:
    """The first forward pass would be too late to refuse a format, since the original weights are gone by then."""
    check_pairing(activation, weight, names=("activation", "weight"))


_WIDE = Format("e5m2", None)
TRAINING = {
    "fp8": Recipe(*NAMED["fp8"], "fp8_1x128"),
    "fp8_row": Recipe(*NAMED["fp8_row"], "fp8_row"),
    "fp8_tensor": Recipe(*NAMED["fp8_tensor"], _WIDE),
    "fp8_delayed": Recipe(*NAMED["fp8_tensor"], _WIDE, history=1024),
    "mxfp8": Recipe(*NAMED["mxfp8"], "mxfp8"),
    "nvfp4": Recipe(Format("e2m1", (16, 16), scale="e4m3"), "nvfp4", "nvfp4", hadamard=True, stochastic=True),
}
