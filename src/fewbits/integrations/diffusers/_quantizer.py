"""diffusers' quantizer interface.

Its loader gives each weight to `create_quantized_param`, where the layer changes its class. A saved model's files are
its `state_dict`, whose quantized parts the loader never sees: they are taken from each shard, for a stand-in.
"""

import warnings
from collections import defaultdict
from enum import StrEnum
from typing import Any

import torch
from diffusers.quantizers import DiffusersQuantizer
from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from diffusers.quantizers.quantization_config import QuantizationConfigMixin

from fewbits._checkpoints.contents import stand_in
from fewbits._checkpoints.model.layers import placed
from fewbits._checks import check_shape
from fewbits._formats import Format, as_format, canonical
from fewbits._qtensor import QTensor, part_names
from fewbits.nn._convert.arrange import arrange
from fewbits.nn._convert.convert import checked_survey, freeze, revert, weight_groups
from fewbits.nn._convert.joined import check_quantizable, quantize_group
from fewbits.nn._convert.survey import is_plain_linear
from fewbits.nn._layer import QuantizedLayer, layer_called
from fewbits.nn._linear import Linear, adopt
from fewbits.nn._recipes import Recipe, as_recipe
from fewbits.nn._weight.state import read_weight

Formats = tuple[Format, Format | None]  # of a weight and of its input


class Method(StrEnum):
    FEWBITS = "fewbits"


class FewbitsConfig(QuantizationConfigMixin):
    """As `quantization_config`, it makes diffusers' `from_pretrained` give what `convert` would, a weight at a time.

    Args:
        recipe: A `Recipe`, or a name, as in `convert`.
    """

    __module__ = "fewbits.integrations.diffusers"  # pickles name the public path

    def __init__(self, recipe: Recipe | str = "fp8") -> None:
        self.quant_method: Any = Method.FEWBITS
        self.recipe = as_recipe(recipe)
        self._layers: dict[str, Formats] | None = None  # those of a saved model

    def to_dict(self) -> dict[str, Any]:
        if self._layers is None:
            formats = _spelled((self.recipe.weight, self.recipe.activation))
            return {"quant_method": "fewbits", **formats, "skip": list(self.recipe.skip)}
        names: dict[Formats, list[str]] = defaultdict(list)
        for name, each in self._layers.items():
            names[each].append(name)
        return {"quant_method": "fewbits", "schemes": [_spelled(each) | {"layers": names[each]} for each in names]}

    to_diff_dict = to_dict  # which diffusers prints

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        try:
            if "schemes" in config_dict:
                config = _of_layers({name: _read(each) for each in config_dict["schemes"] for name in each["layers"]})
            else:
                config = cls(Recipe(*_read(config_dict), skip=config_dict["skip"]))
        except (KeyError, TypeError) as error:
            raise ValueError(f"the quantization_config is malformed: {type(error).__name__}: {error}") from error
        return (config, kwargs) if return_unused_kwargs else config


class Quantizer(DiffusersQuantizer):
    use_keep_in_fp32_modules = True
    is_serializable = is_compileable = is_trainable = True  # adapters on it may be trained
    supports_parallel_loading = False

    def __init__(self, quantization_config: FewbitsConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._recipe, self._saved = quantization_config.recipe, quantization_config._layers or {}
        self._groups: dict[str, list[str]] = {}  # by the name of each weight: the layers that are quantized with it
        self._waiting: dict[str, torch.Tensor] = {}  # for the rest of their layers, or of their groups
        self._read: dict[str, QTensor] = {}
        self._absent: set[str] = set()  # the tensors that must still come

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if self.pre_quantized != bool(self._saved):
            raise ValueError("the quantization_config must list layers if it is a checkpoint's, and only then")
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError("device_map has the disk, which a model cannot be quantized on or loaded to")

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        keys = set(loaded_keys)
        for name in self._saved:
            if missing := [key for key in self._keys(name) if key not in keys]:
                raise ValueError(f"{layer_called(name)} cannot be loaded: the tensor {missing[0]!r} is missing")
            keys = keys.difference(self._keys(name)) | {f"{name}.weight"}
        return sorted(keys)

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        self._absent -= state_dict.keys()
        for name, (format, _) in self._saved.items():
            keys = self._keys(name)
            self._waiting |= {key: state_dict.pop(key) for key in keys if key in state_dict}
            if all(key in self._waiting for key in keys):
                q = read_weight({key: self._waiting.pop(key) for key in keys}, f"{name}.weight.", format)
                if q.format != format:
                    raise ValueError(f"the weight of {layer_called(name)} is {q.format}; the config has {format}")
                self._read[name], state_dict[f"{name}.weight"] = q, stand_in(q.shape, torch.bfloat16, "meta")
        return state_dict

    def check_if_quantized_param(self, model: Any, param_value: Any, param_name: str, *args: Any, **_: Any) -> bool:
        return param_name in self._groups

    def check_quantized_param_shape(self, param_name: str, current: Any, loaded: Any) -> None:
        check_shape(f"the tensor {param_name!r}", loaded.shape, current.shape)

    def create_quantized_param(self, model: Any, value: torch.Tensor, key: str, device: Any, *_: Any, **__: Any) -> Any:
        name, group = key.removesuffix(".weight"), self._groups[key]
        model.get_parameter(key).data = torch.empty_like(value, device="meta")  # whose dtype the `Weight` takes
        if self._saved:
            adopt(model.get_submodule(name), placed(self._read.pop(name).to(device), copy=True), self._saved[name][1])
            return
        self._waiting[name] = value.to(device)
        check_quantizable(f"the tensor {key!r}", self._waiting[name])
        if self._waiting.keys() >= set(group):
            weights = quantize_group([self._waiting.pop(each) for each in group], self._recipe.weight)
            for each, weight in zip(group, weights, strict=True):
                adopt(model.get_submodule(each), weight, self._recipe.activation)

    def _keys(self, name: str) -> list[str]:
        return [f"{name}.weight.{part}" for part in (*part_names(self._saved[name][0]), "format")]

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if self._saved:
            modules = dict(model.named_modules())
            if strangers := [name for name in self._saved if name not in modules or not is_plain_linear(modules[name])]:
                raise ValueError(f"the quantization_config has {strangers[0]!r}, which is no linear layer of the model")
            self._groups = {f"{name}.weight": [name] for name in self._saved}
            self._absent = model.state_dict().keys() - self._groups.keys()
            self._absent.update(key for name in self._saved for key in self._keys(name))
            return
        found, doubts = checked_survey(model, self._recipe)
        for doubt in doubts:
            warnings.warn(doubt, stacklevel=2)
        # A checkpoint has a tied weight under any one of its names, so that is left to the end.
        groups = [each for each in weight_groups(model, found, self._recipe.weight) if not any(n[1:] for n in each)]
        self._groups = {f"{names[0]}.weight": [n[0] for n in each] for each in groups for names in each}
        self._absent = set(self._groups)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        """From here on it is a converted model like any other, which may be cast, compiled and saved."""
        if self._absent:
            raise ValueError(f"the tensor {min(self._absent)!r} is missing from the checkpoint")
        if not self._saved:
            freeze(model, checked_survey(model, self._recipe)[0], self._recipe, {})
        arrange(model)
        model.is_quantized = False
        del model.quantization_method
        _configure(model, None)
        return model

    def _dequantize(self, model: Any) -> Any:
        return revert(model)


def register() -> None:
    AUTO_QUANTIZER_MAPPING["fewbits"], AUTO_QUANTIZATION_CONFIG_MAPPING["fewbits"] = Quantizer, FewbitsConfig


def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> None:
    """diffusers' own method, under a config that lists the quantized layers."""
    if kwargs.get("use_flashpack"):
        raise ValueError("use_flashpack is True; it must be False for a model with quantized layers")
    layers: dict[str, Formats] = {}
    for name, layer in model.named_modules():
        if type(layer) is Linear and isinstance(layer.activation, Format | None):
            layers[name] = layer.weight.format, layer.activation
        elif isinstance(layer, QuantizedLayer):
            raise ValueError(f"{layer_called(name)} cannot be saved; only linear layers without calibrated inputs can")
    if getattr(model, "_hf_peft_config_loaded", False):
        raise ValueError("the model has an adapter; unload it first, and keep it with save_lora_adapter")
    _configure(model, _of_layers(layers))
    try:
        type(model).save_pretrained(model, *args, **kwargs)
    finally:
        _configure(model, None)


def _configure(model: Any, config: FewbitsConfig | None) -> None:
    rest = {key: value for key, value in model.config.items() if key != "quantization_config"}
    model._internal_dict = type(model.config)(rest if config is None else rest | {"quantization_config": config})


def _of_layers(layers: dict[str, Formats]) -> FewbitsConfig:
    config = FewbitsConfig()
    config._layers = layers
    return config


def _spelled(formats: Formats) -> dict[str, Any]:
    return {"weight": canonical(formats[0]), "activation": formats[1] and canonical(formats[1])}


def _read(settings: dict[str, Any]) -> Formats:
    return as_format(settings["weight"], "weight"), settings["activation"] and as_format(settings["activation"])
