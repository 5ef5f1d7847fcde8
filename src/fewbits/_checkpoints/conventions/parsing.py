"""The conventions that are read: from a folder's config to the formats of each layer.

The tensors say which layers are quantized. The lists of skipped layers in configs leave out routers and heads, and
spell names as some other version of the model did.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fewbits._checkpoints.conventions import notes
from fewbits._checkpoints.conventions.restating import DIVIDING_NVFP4, Scheme
from fewbits._checkpoints.folder.shards import read_json
from fewbits._checkpoints.folder.sources import MODELOPT_CONFIG, Source
from fewbits._formats import PRESETS, WHOLE, Format

WEIGHTS_ALONE = "with activations=False, load takes the weights alone"

_LAYOUTS = (
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_MODELOPT = {
    "NVFP4": Scheme(PRESETS["nvfp4"], PRESETS["nvfp4"], True),
    "W4A16_NVFP4": Scheme(PRESETS["nvfp4"], None),
    "FP8": Scheme(PRESETS["fp8_tensor"], PRESETS["fp8_tensor"], True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(PRESETS["fp8_row"], PRESETS["fp8_row"]),
}


class Convention(NamedTuple):
    """What a config says of its tensors.

    Attributes:
        scheme: Of a layer, from its names, the names of its classes and the suffixes of its tensors.
        suffixes: What may follow a weight's name for each of its parts and its input's, the usual one first.
        quantizes_cache: Whether the config asks for quantized keys and values.
        meant: The scheme that a layer was saved from, if the config notes one.
        spare: The tensors that the config notes as kept for other programs.
        dtype: The model's, if the config states another for other readers.
        verbatim: Whether the tensors are a `QTensor`'s own parts.
    """

    scheme: Callable[[Sequence[str], Sequence[str], Collection[str]], Scheme]
    suffixes: Mapping[str, tuple[str, ...]]
    quantizes_cache: bool = False
    meant: Callable[[str], Scheme | None] = lambda _: None
    spare: frozenset[str] = frozenset()
    dtype: torch.dtype | None = None
    verbatim: bool = False


def quantization_settings(source: Source) -> tuple[Path, Any] | None:
    """The quantization config, and the file that has it."""
    parts = [source.settings, *(source.settings.get(key) for key in ("text_config", "decoder", "generator"))]
    for each in parts:
        if isinstance(each, dict) and (found := each.get("quantization_config") or each.get("compression_config")):
            return source.config, found
    if not (path := source.folder / MODELOPT_CONFIG).exists():
        return None
    found = read_json(path)
    return path, found.get("quantization", found)


def read_convention(path: Path, settings: Any, activations: bool) -> Convention:
    """Without `activations`, what the config says of them is not read."""
    readers = {"fp8": _block_fp8, "compressed-tensors": _compressed_tensors, "modelopt": _modelopt, "mxfp4": _gpt_oss}
    try:
        settings = notes.unsealed(settings)
        method = settings.get("quant_method", "modelopt" if "quant_algo" in settings else None)
        if method == notes.KEY and notes.KEY in settings:
            found = _verbatim(settings, activations)
        else:
            _one_of("quant_method", "modelopt" if method == "modelopt_fp4" else method, readers)
            found = readers[method.removesuffix("_fp4")](settings, activations)
        return found._replace(
            meant=notes.meaning(settings, activations), spare=notes.spare_of(settings), dtype=notes.dtype_of(settings)
        )
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"{path} has a malformed quantization config: {type(error).__name__}: {error}") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _one_of(name: str, value: Any, choices: Collection[Any], advice: str = "") -> Any:
    if value not in list(choices):
        listed = ", ".join(str(each) for each in choices if each is not None)
        raise ValueError(f"{name} is {value!r}; it must be one of {listed}" + (advice and f"; {advice}"))
    return value


def _block_fp8(settings: dict[str, Any], activations: bool) -> Convention:
    element = _one_of("fmt", settings.get("fmt") or "e4m3", ("e4m3", "e5m2"))
    scale = "pow2" if _one_of("scale_fmt", settings.get("scale_fmt"), (None, "float", "ue8m0")) == "ue8m0" else "f32"
    _one_of("expert_dtype", settings.get("expert_dtype"), (None, "fp8"))
    mode = settings.get("activation_scheme", "dynamic").lower() if activations else "dynamic"
    static = _one_of("activation_scheme", mode, ("dynamic", "static"), WEIGHTS_ALONE) == "static"
    block = settings.get("weight_block_size", [128, 128])
    if block is not None and (len(block) != 2 or not all(type(size) is int and size > 0 for size in block)):
        raise ValueError(f"weight_block_size is {block!r}; it must be two positive integers")
    scale = "e8m0" if scale == "pow2" and block == [1, 32] else scale

    def scheme(names: Sequence[str], classes: Sequence[str], suffixes: Collection[str]) -> Scheme:
        # Checkpoints from before there were blocks have no such key, and another name for the scale.
        whole = block is None or ("weight_block_size" not in settings and "scale" in suffixes)
        weight = Format(element, None if whole else block, scale=scale)
        if static or whole:
            to = Format(element, None, scale="f32" if static else scale)
        else:
            to = Format(element, (1, block[1]), scale=scale)
        return Scheme(weight, to if activations else None, static)

    suffixes = {"data": ("",), "scale": ("scale_inv", "scale"), "input_scale": ("activation_scale", "input_scale")}
    return Convention(scheme, suffixes, bool(settings.get("kv_cache_scheme")))


def _verbatim(settings: dict[str, Any], activations: bool) -> Convention:
    meant = notes.meaning(settings, activations)

    def scheme(names: Sequence[str], classes: Sequence[str], suffixes: Collection[str]) -> Scheme:
        if (found := meant(names[-1])) is None:
            raise ValueError("its tensors are quantized, but config.json has no scheme for it")
        return found

    suffixes = {name: (name,) for name in ("scale", "zero_point", "global_scale", "input_scale", "input_zero_point")}
    return Convention(scheme, suffixes | {"data": ("",), "input_global_scale": ("input_scale",)}, verbatim=True)


def _gpt_oss(settings: dict[str, Any], activations: bool) -> Convention:
    return Convention(lambda *_: Scheme(PRESETS["mxfp4"], None), {"data": ("blocks",), "scale": ("scales",)})


def _modelopt(settings: dict[str, Any], activations: bool) -> Convention:
    scheme = _MODELOPT[_one_of("quant_algo", settings.get("quant_algo"), _MODELOPT)]
    groups = list((settings.get("config_groups") or {}).values())
    if scheme.weight.element == "e2m1":
        for each in (settings, *(group.get("weights") or {} for group in groups)):
            _one_of("group_size", each.get("group_size"), (None, 16))
    if not activations:
        scheme = Scheme(scheme.weight, None)
    elif groups and all((group.get("input_activations") or {}).get("dynamic") is True for group in groups):
        scheme = scheme._replace(static=False)
    suffixes = {
        "data": ("",),
        "scale": ("scale",),
        "global_scale": ("scale_2",),
        "input_scale": ("input_scale",),
        "input_global_scale": ("input_scale",),
    }
    cache = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo") not in (None, "none")
    return Convention(lambda *_: scheme, suffixes, bool(cache))


def _compressed_tensors(settings: dict[str, Any], activations: bool) -> Convention:
    if (settings.get("transform_config") or {}).get("config_groups"):
        _check_transforms(settings["transform_config"]["config_groups"])
    # Zeros that are stored like any other weight need nothing.
    _one_of("the sparsity format", (settings.get("sparsity_config") or {}).get("format"), (None, "dense"))
    _one_of("format", settings.get("format"), (None, *_LAYOUTS))
    schemes: dict[str, Scheme] = {}
    cache = bool(settings.get("kv_cache_scheme"))
    for name, group in settings["config_groups"].items():
        try:
            if isinstance(group, list):
                raise ValueError("it names a preset; it must spell out its weights and activations")
            if not group.get("weights") and all(re.search("Attention|attn", each) for each in group["targets"]):
                cache = True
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

    def scheme_of(names: Sequence[str], classes: Sequence[str], suffixes: Collection[str]) -> Scheme:
        if found := matching(ignored, names[:1], classes):
            raise ValueError(f"its tensors are quantized, but config.json ignores {found[0]!r}")
        if not (found := matching(schemes, names, classes)):
            raise ValueError("its tensors are quantized, but no group in config.json has it among its targets")
        return schemes[found[0]]

    own = ("scale", "zero_point", "global_scale", "shape", "g_idx")
    inputs = ("input_scale", "input_zero_point", "input_global_scale")
    return Convention(scheme_of, {"data": ("packed", "")} | {name: (name,) for name in (*own, *inputs)}, cache)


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
    _one_of("format", group.get("format"), (None, *_LAYOUTS))
    weight = _format(weights, ("tensor", "channel", "group", "block", "tensor_group"))
    if not inputs:
        return Scheme(weight, None)
    try:
        static = _one_of("dynamic", inputs.get("dynamic", False), (True, False, "local")) is not True
        strategies = ("tensor", "token", "group", "tensor_group")
        if static:
            strategies = ("tensor_group",) if inputs.get("dynamic") else ("tensor",)  # type: ignore[assignment]
        return Scheme(weight, _format(inputs, strategies), static)
    except ValueError as error:
        raise ValueError(f"in input_activations, {error}; {WEIGHTS_ALONE}") from None


def _format(arguments: dict[str, Any], strategies: Sequence[str]) -> Format:
    kind = _one_of("type", arguments.get("type", "int").lower(), ("int", "float"))
    bits, size = _one_of("num_bits", arguments.get("num_bits", 8), (4, 8)), arguments.get("group_size")
    implied = "tensor" if size is None else "channel" if size == WHOLE else "group"
    strategy = _one_of("strategy", (arguments.get("strategy") or implied).lower(), strategies)
    element = f"int{bits}" if kind == "int" else "e4m3" if bits == 8 else "e2m1"
    zero_point = not _one_of("symmetric", arguments.get("symmetric", True), (True, False) if kind == "int" else (True,))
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
