"""A folder's config as transformers' objects. Nothing that it names is fetched or run."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch

from fewbits._checkpoints.folder.shards import Shards, read_json
from fewbits._checkpoints.folder.sizes import check_counts, oversized, within_reason
from fewbits._checkpoints.folder.sources import GENERATION, Source
from fewbits._checkpoints.model.sites import Keys
from fewbits._checks import FLOATS

# Any other implementation is, or may fall back to, a kernel on the hub.
_BUILT_IN = {
    "_attn_implementation_internal": ("eager", "sdpa", "flex_attention", "fewbits"),
    "_experts_implementation_internal": ("eager", "batched_mm", "grouped_mm"),
}
_KINDS = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM")


def empty_model(source: Source, shards: Shards) -> Any:
    """The unquantized model of the config, on the meta device."""
    import transformers

    if not isinstance(kind := source.settings.get("model_type"), str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{source.config} has the model_type {kind!r}, which transformers {transformers.__version__} does not "
            "know; code from a checkpoint is never run"
        )
    check_counts(source, shards)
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
            with within_reason(shards):
                models.append(build(model_class, own))
    except Exception as error:  # transformers and the libraries under it have no common base for their errors
        raise ValueError(
            f"{source.config} describes no model that transformers can build{oversized(source, shards)}: "
            f"{one_line(error)}"
        ) from error
    return models[0] if len(models) == 1 else min(models, key=lambda model: _misfits(model, shards))


def build(model_class: Any, config: Any) -> Any:
    with torch.device("meta"), without_code(config := deepcopy(config)):
        model = model_class(config)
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


def one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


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
