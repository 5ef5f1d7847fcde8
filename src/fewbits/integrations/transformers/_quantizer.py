"""Quantizing a model while `from_pretrained` loads it.

Each weight is quantized as it arrives, and transformers is given a stand-in that takes no memory. The layers change
class only at the end, since transformers empties every buffer that it did not load.
"""

import warnings
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fewbits._checkpoints.loading import stand_in
from fewbits._checkpoints.shards import read_header
from fewbits._checks import check_shape
from fewbits._formats import canonical
from fewbits._qtensor import QTensor
from fewbits.nn._arrange import arrange
from fewbits.nn._convert import checked_survey
from fewbits.nn._experts import become, experts_like, quantize_experts
from fewbits.nn._float_experts import FloatExperts
from fewbits.nn._joined import quantize_weight
from fewbits.nn._layer import check_quantizable
from fewbits.nn._linear import adopt
from fewbits.nn._recipes import Recipe, as_recipe
from fewbits.nn._survey import is_transposed

METHOD = "fewbits"


@register_quantization_config(METHOD)
class FewbitsConfig(QuantizationConfigMixin):
    """As `quantization_config`, it makes `from_pretrained` give what `convert` would, one weight at a time.

    Args:
        recipe: A `Recipe`, or a name, as in `convert`.
    """

    __module__ = "fewbits.integrations.transformers"  # pickles name the public path

    def __init__(self, recipe: Recipe | str = "fp8") -> None:
        self.quant_method = METHOD
        self.recipe = as_recipe(recipe)

    def to_dict(self) -> dict[str, Any]:
        weight, activation = self.recipe.weight, self.recipe.activation
        formats = {"weight": canonical(weight), "activation": activation and canonical(activation)}
        return {"quant_method": METHOD, **formats, "skip": list(self.recipe.skip)}

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        config = cls(Recipe(config_dict["weight"], config_dict["activation"], skip=config_dict["skip"]))
        return (config, kwargs) if return_unused_kwargs else config


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    def __init__(self, quantization_config: FewbitsConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._recipe = quantization_config.recipe
        self._layers: dict[str, Any] = {}  # by the name of each weight: its linear layer or its `FloatExperts`
        self._weights: dict[str, list[QTensor]] = {}
        self._errors: list[Exception] = []

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if self.pre_quantized:
            raise ValueError("the checkpoint's config says that it is already quantized; open it with fewbits.load")
        places = {str(place) for place in device_map.values()} if isinstance(device_map, dict) else set()
        if "disk" in places or (len(places) > 1 and "cpu" in places):
            raise ValueError("device_map offloads weights to the CPU or the disk; quantized layers must stay in place")

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self._layers

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        if param_name not in self._layers or not param.numel():
            return param.element_size()
        return QTensor.empty(param.shape[-2:], self._recipe.weight, device="meta").nbytes / param.shape[-2:].numel()

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self)

    def is_serializable(self, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    def take(self, model: Any, name: str, weight: torch.Tensor) -> torch.Tensor:
        """Keeps the quantized weight, and gives its stand-in."""
        layer, empty = self._layers[name], model.get_parameter(name)
        try:
            check_shape(f"the tensor {name!r}", weight.shape, empty.shape)
            check_quantizable(f"the tensor {name!r}", weight)
            if isinstance(layer, FloatExperts):
                matrices = weight.mT if layer.module.is_transposed else weight
                halves = layer.halves if name.endswith(f".{layer.first}") else (slice(None),)
                self._weights[name] = [quantize_experts(matrices[:, rows], self._recipe.weight) for rows in halves]
            else:
                matrix = weight.mT if is_transposed(layer) else weight
                self._weights[name] = [quantize_weight(matrix, self._recipe.weight)]
        except (TypeError, ValueError) as error:
            # transformers would put it in a table and raise an error of its own. Its frames hold the weight.
            self._errors.append(type(error)(str(error)))
        return stand_in(empty.shape, weight.dtype, weight.device)

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        _check_unquantized([Path(file) for file in checkpoint_files or () if str(file).endswith(".safetensors")])
        model.tie_weights()
        found, doubts = checked_survey(model, self._recipe)
        for doubt in doubts:
            warnings.warn(doubt, stacklevel=2)
        self._layers = {f"{name}.weight": layer for name, layer in found.linear.items()}
        for name, experts in found.experts.items():
            self._layers |= {f"{name}.{each}": experts for each in (experts.first, "down_proj")}

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        weights, activation = self._all_weights(model), self._recipe.activation
        for name, layer in self._layers.items():
            if not isinstance(layer, FloatExperts):
                adopt(layer, weights[name][0], activation)
                _rebind(layer)
            elif name.endswith(".down_proj"):
                first = weights[name.removesuffix("down_proj") + layer.first]
                become(layer.module, experts_like(layer, [*first, *weights[name]], activation, activation))
                _rebind(layer.module)
        _forget_quantizer(model)
        arrange(model)
        return model

    def _all_weights(self, model: Any) -> dict[str, list[QTensor]]:
        owners = {id(model.get_parameter(name)): name for name in self._weights}  # a checkpoint has tied weights once
        for name in self._layers:
            if id(parameter := model.get_parameter(name)) not in owners:
                # transformers initialised it, or split it from another tensor without offering it.
                owners[id(parameter)] = name
                self.take(model, name, parameter.detach())
        if self._errors:
            raise self._errors[0]
        return {name: self._weights[owners[id(model.get_parameter(name))]] for name in self._layers}


class _Quantize(ConversionOps):
    def __init__(self, quantizer: Quantizer) -> None:
        self.quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], model: Any = None, **kwargs: Any) -> dict[str, torch.Tensor]:
        tensors = {name: each[0] if isinstance(each, list) else each for name, each in input_dict.items()}
        wanted = self.quantizer.param_needs_quantization
        return {name: self.quantizer.take(model, name, t) if wanted(model, name) else t for name, t in tensors.items()}


def _check_unquantized(files: list[Path]) -> None:
    """transformers passes over a convention that it does not know, and would cast the codes and drop their scales."""
    for path in files:
        for name, entry in read_header(path):
            is_wide = entry.dtype.is_floating_point and entry.dtype.itemsize > 1
            if name.endswith(("weight", "_proj", "_packed", "_blocks")) and not is_wide:
                raise ValueError(f"the tensor {name!r} in {path} is already quantized; open it with fewbits.load")


def _rebind(module: Any) -> None:
    """With several devices, accelerate has wrapped the forward of the old class."""
    if "_old_forward" in vars(module):
        module._old_forward = MethodType(type(module).forward, module)


def _forget_quantizer(model: Any) -> None:
    """From here on it is a converted model like any other, which may be cast, compiled and saved."""
    model.hf_quantizer.remove_quantization_config(model)
    for module in model.modules():
        if (config := vars(module).get("config")) is not None:
            vars(config).pop("_is_quantized", None)
