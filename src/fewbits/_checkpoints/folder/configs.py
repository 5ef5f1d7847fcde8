"""A folder's config as transformers' objects, and whether its tensors fit it. Nothing it names is fetched or run."""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch

from fewbits._checkpoints.folder.shards import Misfit, Shards, one_line, read_json
from fewbits._checkpoints.folder.sources import GENERATION, Source
from fewbits._checkpoints.model.sites import Keys
from fewbits._checks import FLOATS

# Any other implementation is, or may fall back to, a kernel on the hub.
_BUILT_IN = {
    "_attn_implementation_internal": ("eager", "sdpa", "flex_attention", "fewbits"),
    "_experts_implementation_internal": ("eager", "batched_mm", "grouped_mm"),
}
_SAME_AS = {"kimi_k2": "deepseek_v3"}  # types whose own code is that of a model in transformers
_KINDS = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM")
_LAYERS = re.compile(r"(num|n)_(\w+_)?(layers?|blocks)|depths?|(en|de)coder_layers")
_EXPERTS = re.compile(r"(\w+_)?experts")
_WIDTHS = re.compile(
    r"\w*(size|dims?|heads?|experts|rank|channels|width|labels|embeddings|positions|groups)\w*|[dn]_\w+"
)
_SHARED = 64  # layers that a model may have beyond its tensors', since some share their weights
_MOST_NAMED = 6


def empty_model(source: Source, shards: Shards) -> Any:
    """The unquantized model of the config, on the meta device."""
    import transformers

    kind = source.settings.get("model_type")
    if not isinstance(kind, str) or (kind := _SAME_AS.get(kind, kind)) not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{source.config} has the model_type {kind!r}, which transformers {transformers.__version__} does not "
            "know; code from a checkpoint is never run"
        )
    _check_counts(source, shards)
    if kind == "mistral" and "layer_types" in source.settings:  # as AutoConfig has it
        kind = "ministral"
    try:
        config_class = transformers.CONFIG_MAPPING[kind]
        config = config_class.from_dict(
            config_class._decode_special_floats(deepcopy(source.settings)) | {"model_type": kind}
        )
        forget_storage(config)
        forget_kernels(config)
        models = []
        for model_class in _classes(config):
            own = config if model_class.config_class is not type(config.get_text_config()) else config.get_text_config()
            with _within_reason(shards):
                models.append(build(model_class, own))
    except Exception as error:  # transformers and the libraries under it have no common base for their errors
        raise ValueError(
            f"{source.config} describes no model that transformers can build{_oversized(source, shards)}: "
            f"{one_line(error)}"
        ) from error
    return models[0] if len(models) == 1 else min(models, key=lambda model: _misfits(model, shards))


def build(model_class: Any, config: Any, **options: Any) -> Any:
    with torch.device("meta"), without_code(config := deepcopy(config)):
        model = model_class(config, **options)
    model.tie_weights()
    return model


def nested(config: Any) -> list[Any]:
    """A config, and all within it."""
    from transformers import PreTrainedConfig

    return [config, *(each for v in vars(config).values() if isinstance(v, PreTrainedConfig) for each in nested(v))]


def forget_storage(config: Any) -> None:
    """What says how one folder holds the model is untrue of any other."""
    for each in nested(config):
        for key in ("quantization_config", "compression_config", "transformers_weights", "configuration_files"):
            vars(each).pop(key, None)


def forget_kernels(config: Any) -> None:
    for each in nested(config):
        for key, names in _BUILT_IN.items():
            if vars(each).get(key) not in names:
                vars(each)[key] = None


@contextmanager
def without_code(config: Any) -> Iterator[None]:
    """A model builds its parts with the Auto classes, which would offer to run what an `auto_map` names."""
    held = [(each, vars(each).pop("auto_map")) for each in nested(config) if "auto_map" in vars(each)]
    try:
        yield
    finally:
        for each, code in held:
            each.auto_map = code


def stored_dtype(config: Any, shards: Shards) -> torch.dtype:
    """The config's, or else that of the weights."""
    weights = (
        shards[key].dtype for key in sorted(shards, key=lambda key: (shards[key].path, key)) if "scale" not in key
    )
    return next((dtype for dtype in (config.dtype, *weights) if dtype in FLOATS), torch.float32)


def generation_config(source: Source) -> Any:
    from transformers import GenerationConfig

    path = source.folder / GENERATION
    # Without that file, the config may hold the settings under keys that its object drops.
    path, read = (
        (path, GenerationConfig.from_dict) if path.exists() else (source.config, GenerationConfig.from_model_config)
    )
    settings = read_json(path)
    try:
        return read(settings)
    except Exception as error:
        raise ValueError(f"{path} cannot be used: {one_line(error)}") from error


def _classes(config: Any) -> list[Any]:
    """The one that the config names, or else those of the Auto classes."""
    import transformers

    own = (type(config), type(config.get_text_config()))
    named = [getattr(transformers, name, None) for name in config.architectures or ()]
    if found := [each for each in named if getattr(each, "config_class", None) in own]:
        return found[:1]
    mappings = [*(getattr(transformers, f"MODEL_FOR_{kind}_MAPPING") for kind in _KINDS), transformers.MODEL_MAPPING]
    found = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    if not found:
        raise ValueError(f"its architectures are {config.architectures}")
    return list(dict.fromkeys(each[0] if isinstance(each, tuple | list) else each for each in found))


def _misfits(model: Any, shards: Shards) -> tuple[int, bool]:
    """How many parameters and tensors have no partner, and whether it is a causal model made of a masked one."""
    keys = Keys(model, dict.fromkeys(shards, ()))
    stored = {*keys.whole, *keys.stacked, *keys.rearranged}
    masked = getattr(model.config, "is_decoder", None) is False and model.can_generate()
    return len(keys.foreign) + sum(name not in stored for name, _ in model.named_parameters()), masked


def _check_counts(source: Source, shards: Shards) -> None:
    """Before anything is built, since that takes time and memory for each layer."""
    numbers = (number for key in shards for number in re.findall(r"(?<!experts)\.(\d{1,9})\.", f".{key}"))
    most = 1 + max(map(int, numbers), default=0)
    for path, key, value in _numbers(source.settings):
        if _LAYERS.fullmatch(key) and not -1 <= value <= 2 * most + _SHARED:
            raise ValueError(f"{source.config} has {path} = {value}, but its tensors have at most {most} layers")
        if _EXPERTS.fullmatch(key) and value > max(len(shards), _longest(shards)):
            raise ValueError(f"{source.config} has {path} = {value}, which is more than its tensors hold")


@contextmanager
def _within_reason(shards: Shards) -> Iterator[None]:
    """Stops a model that grows far past its tensors, whatever its config calls the count."""
    thread, left = threading.get_ident(), 4 * len(shards) + 1000

    def count(*_: Any) -> None:
        nonlocal left
        if threading.get_ident() == thread and (left := left - 1) < 0:
            raise ValueError(f"it has far more parameters than the {len(shards)} tensors")

    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        yield


def _oversized(source: Source, shards: Shards) -> str:
    """For a message: the sizes that no tensor can have."""
    longest = _longest(shards)
    sizes = [each for each in _numbers(source.settings) if _WIDTHS.fullmatch(each[1]) or _LAYERS.fullmatch(each[1])]
    found = [each for each in sizes if not 0 < each[2] <= longest and "position" not in each[1]]
    return f" (it has {_listed(found)})" if found else ""


@contextmanager
def naming_keys(source: Source) -> Iterator[None]:
    """Adds to a `Misfit` the keys of the config from which the size may come."""
    try:
        yield
    except Misfit as error:
        found = _suspects(source.settings, error)
        raise ValueError(f"{error}. {source.config.name} has {_listed(found)}" if found else str(error)) from None


def _suspects(settings: dict[str, Any], error: Misfit) -> list[tuple[str, str, int]]:
    numbers = list(_numbers(settings))
    if error.sizes is None:
        return [each for each in numbers if _LAYERS.fullmatch(each[1])]
    found, wanted = error.sizes
    sizes = [each for each in numbers if _WIDTHS.fullmatch(each[1]) and 0 < each[2] <= max(found, wanted)]
    # A size is mostly a product of keys, so one that divides it could be changed to give the tensor's.
    factors = [each for each in sizes if wanted % each[2] == 0 and each[2] * found % wanted == 0]
    quotients = [each for each in sizes if "head" in each[1]]
    return list(dict.fromkeys([*sorted(factors or sizes, key=lambda each: -each[2]), *quotients]))


def _numbers(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str, int]]:
    """The path, the key and the value of each integer."""
    for key, value in settings.items():
        if isinstance(value, dict) and key not in ("label2id", "quantization_config"):
            yield from _numbers(value, f"{prefix}{key}.")
        elif type(value) is int:
            yield prefix + key, key, value
        elif isinstance(value, list) and key == "depths":
            yield from ((prefix + key, key, each) for each in value if type(each) is int)


def _longest(shards: Shards) -> int:
    """No axis of a weight is longer, even if eight of its elements share a word."""
    return 8 * max((size for entry in shards.values() for size in entry.shape), default=0)


def _listed(found: Sequence[tuple[str, str, int]]) -> str:
    return ", ".join(f"{path} = {value}" for path, _, value in found[:_MOST_NAMED])
