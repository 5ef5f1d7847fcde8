"""A folder's config.json as transformers' objects. Nothing that it names is fetched or run."""

from pathlib import Path
from typing import Any

import torch

from fewbits._checkpoints.shards import read_json

# These may name code on the hub, as may transformers' private attributes.
_CODE = ("auto_map", "attn_implementation", "experts_implementation", "custom_pipelines", "kernel_config")


def empty_model(folder: Path) -> Any:
    """The unquantized model of the folder's config, on the meta device."""
    import transformers

    path = folder / "config.json"
    settings = _without_code(read_json(path))
    if not isinstance(kind := settings.get("model_type"), str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{path} has the model_type {kind!r}, which transformers {transformers.__version__} does not know; "
            "code from a checkpoint is never run"
        )
    try:
        config_class = transformers.CONFIG_MAPPING[kind]
        config = config_class.from_dict(config_class._decode_special_floats(settings))
        named: list[Any] = [getattr(transformers, name, None) for name in config.architectures or ()]
        classes = [each for each in named if getattr(each, "config_class", None) is type(config)]
        with torch.device("meta"):
            model = classes[0](config) if classes else transformers.AutoModelForCausalLM.from_config(config)
    except Exception as error:  # transformers and the libraries under it have no common base for their errors
        raise ValueError(f"{path} describes no model that transformers can build: {one_line(error)}") from error
    model.tie_weights()
    return model


def generation_config(folder: Path, config: Any) -> Any:
    from transformers import GenerationConfig

    path = folder / "generation_config.json"
    if not path.exists():
        return GenerationConfig.from_model_config(config)
    settings = read_json(path)
    try:
        return GenerationConfig.from_dict(settings)
    except Exception as error:
        raise ValueError(f"{path} cannot be used: {one_line(error)}") from error


def one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key == "__float__" or not (key.startswith("_") or key in (*_CODE, "quantization_config"))
    }
