"""Quantizing a model while `from_pretrained` loads it.

Each weight is quantized as it arrives, or with the last that it shares a scale with, and transformers is given a
stand-in that takes no memory. The layers change class only at the end, since transformers empties every buffer that it
did not load. What it did not offer, or left on the disk, is quantized then.
"""

import warnings
from pathlib import Path
from typing import Any

import torch
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fewbits._checkpoints.contents import stand_in
from fewbits._checkpoints.folder.shards import read_header
from fewbits._checks import check_shape
from fewbits._formats import Format, canonical
from fewbits._qtensor import QTensor
from fewbits.nn._convert.convert import checked_survey, freeze
from fewbits.nn._convert.joined import check_quantizable, quantize_experts, quantize_group
from fewbits.nn._convert.survey import is_transposed, weight_groups
from fewbits.nn._experts.float_experts import FloatExperts
from fewbits.nn._interop.offloading import fetched
from fewbits.nn._recipes import Recipe, as_recipe

METHOD = "fewbits"


@register_quantization_config(METHOD)
class FewbitsConfig(QuantizationConfigMixin):
    """As `quantization_config`, it makes `from_pretrained` give what `convert` would, one weight at a time.

    Args:
        recipe: A `Recipe`, or a name, as in `convert`.
        head: A format for the output head and the input embedding, as in `convert`.
    """

    __module__ = "fewbits.integrations.transformers"  # pickles name the public path

    def __init__(self, recipe: Recipe | str = "fp8", *, head: Format | str | None = None) -> None:
        self.quant_method = METHOD
        self.recipe = as_recipe(recipe, head=head)

    def to_dict(self) -> dict[str, Any]:
        weight, activation = self.recipe.weight, self.recipe.activation
        formats = {"weight": canonical(weight), "activation": activation and canonical(activation)}
        formats |= {} if self.recipe.head is None else {"head": canonical(self.recipe.head)}
        return {"quant_method": METHOD, **formats, "skip": list(self.recipe.skip)}

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        recipe = Recipe(config_dict["weight"], config_dict["activation"], skip=config_dict["skip"])
        config = cls(recipe, head=config_dict.get("head"))
        return (config, kwargs) if return_unused_kwargs else config


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    def __init__(self, quantization_config: FewbitsConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self._recipe = quantization_config.recipe
        self._layers: dict[str, Any] = {}  # by the name of each weight: its linear layer or its `FloatExperts`
        self._groups: dict[str, list[str]] = {}  # by the same names: the weights that are quantized together
        self._waiting: dict[str, torch.Tensor] = {}  # for the rest of their groups
        self._weights: dict[str, list[QTensor]] = {}
        self._device_map: dict[str, Any] = {}
        self._errors: list[Exception] = []

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if self.pre_quantized:
            raise ValueError("the checkpoint's config says that it is already quantized; open it with fewbits.load")
        self._device_map = device_map if isinstance(device_map, dict) else {}

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self._groups and "disk" not in map(self._place, self._groups[param_name])

    def _place(self, name: str) -> Any:
        holders = [each for each in self._device_map if f"{name}.".startswith(f"{each}.".lstrip("."))]
        return self._device_map[max(holders, key=len)] if holders else None

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        if param_name not in self._layers or not param.numel():
            return param.element_size()
        return (
            QTensor.empty(param.shape[-2:], self._format(param_name), device="meta").nbytes / param.shape[-2:].numel()
        )

    def _format(self, name: str) -> Any:
        return self._recipe.head if name.removesuffix(".weight") in self._found.head else self._recipe.weight

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self)

    def is_serializable(self, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    def take(self, model: Any, name: str, weight: torch.Tensor) -> torch.Tensor:
        """Gives the stand-in of the weight or, until the rest of its group has come, itself."""
        layer, empty, format = self._layers[name], model.get_parameter(name), self._recipe.weight
        try:
            check_shape(f"the tensor {name!r}", weight.shape, empty.shape)
            check_quantizable(f"the tensor {name!r}", weight)
            if isinstance(layer, FloatExperts):
                count = len(layer.halves) if name.endswith(f".{layer.first}") else 1
                stacks = layer.arrangement(name.rpartition(".")[2]).split(weight, count)
                self._weights[name] = quantize_experts(stacks, format)
            else:
                self._waiting[name] = weight
                if not self._waiting.keys() >= set(self._groups[name]):
                    return weight
                self._take_group(model, self._groups[name], name)
        except (TypeError, ValueError) as error:
            # transformers would put it in a table and raise an error of its own. Its frames hold the weight.
            self._errors.append(type(error)(str(error)))
        return stand_in(empty.shape, weight.dtype, weight.device)

    def _take_group(self, model: Any, group: list[str], last: str) -> None:
        weights = {name: self._waiting.pop(name) for name in group}
        matrices = [each.mT if is_transposed(self._layers[name]) else each for name, each in weights.items()]
        for (name, weight), q in zip(weights.items(), quantize_group(matrices, self._format(last)), strict=True):
            self._weights[name] = [q]
            if name != last:
                model.get_parameter(name).data = stand_in(weight.shape, weight.dtype, weight.device)

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        _check_unquantized([Path(file) for file in checkpoint_files or () if str(file).endswith(".safetensors")])
        model.tie_weights()
        found, doubts = checked_survey(model, self._recipe)
        for doubt in doubts:
            warnings.warn(doubt, stacklevel=2)
        self._found = found
        self._layers = {f"{name}.weight": layer for name, layer in found.linear.items()}
        linear = [
            each for part, own in found.by_recipe(self._recipe) for each in weight_groups(model, part, own.weight)
        ]
        # A checkpoint has a tied weight under any one of its names, so that is left to the end.
        groups = [[f"{names[0]}.weight" for names in each] for each in linear if not any(n[1:] for n in each)]
        for name, experts in found.experts.items():
            groups.append([f"{name}.{each}" for each in (experts.first, "down_proj")])
            self._layers |= dict.fromkeys(groups[-1], experts)
        self._groups = {name: group for group in groups for name in group}

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if self._errors:
            raise self._errors[0]
        self._waiting.clear()
        for name in self._layers.keys() - self._weights.keys():
            layer, _, own = name.rpartition(".")
            check_quantizable(f"the tensor {name!r}", fetched(model.get_submodule(layer), own))
        freeze(model, self._found, self._recipe, self._weights)
        _forget_quantizer(model)
        return model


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


def _forget_quantizer(model: Any) -> None:
    """From here on it is a converted model like any other, which may be cast, compiled and saved."""
    model.hf_quantizer.remove_quantization_config(model)
    for module in model.modules():
        if (config := vars(module).get("config")) is not None:
            vars(config).pop("_is_quantized", None)
