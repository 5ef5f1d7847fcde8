"""Which layers are ours, and in what formats."""

from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import ColumnParallelLinear, LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from fewbits._checkpoints.conventions.decoders import Layer
from fewbits._checkpoints.conventions.parsing import read_convention
from fewbits._checkpoints.conventions.restating import Scheme
from fewbits._checkpoints.folder.shards import CONFIG, Held
from fewbits._ops.core.backends import backend_for
from fewbits.integrations._vllm import attention, experts, quantization_name
from fewbits.integrations._vllm.linear import own_device
from fewbits.integrations._vllm.sources import Quantized, Source, Unquantized
from fewbits.nn._recipes import as_recipe, check_formats, fit_groups, matches

METHODS = ("fp8", "compressed-tensors", "awq", "auto_awq", "gptq", "auto_gptq", "modelopt", "modelopt_fp4")
LOAD_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "pt", "dummy")
UNQUANTIZED = "not quantized"


class Declined(Exception):
    """A layer keeps vLLM's kernel, for this reason."""


class RecipeConfig(QuantizationConfig):
    """`--quantization` for a checkpoint that is not quantized. A layer that we do not take stays as it is."""

    recipe: ClassVar[str]

    get_name = classmethod(lambda cls: quantization_name(cls.recipe))
    get_supported_act_dtypes = staticmethod(lambda: [torch.bfloat16, torch.float16, torch.float32])
    get_min_capability = staticmethod(lambda: 80)
    get_config_filenames = staticmethod(list[str])
    from_config = classmethod(lambda cls, config: cls())

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    def __reduce__(self) -> Any:
        """vLLM's other processes unpickle it before they load their plugins."""
        return _recipe_config, (self.recipe,), vars(self)


@cache
def recipe_config_class(recipe: str) -> type[RecipeConfig]:
    return type(RecipeConfig.__name__, (RecipeConfig,), {"recipe": recipe})


def _recipe_config(recipe: str) -> RecipeConfig:
    return recipe_config_class(recipe)()


def checkpoint_names(config: Any, layer: Any, prefix: str) -> list[str]:
    """Of the matrices that a layer joins. The first expert's stand for all."""
    if not isinstance(layer, LinearBase):
        names = layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name
        return [f"{prefix}.0.{name}" for name in names if name]
    parent, dot, own = prefix.rpartition(".")
    return [parent + dot + name for name in config.packed_modules_mapping.get(own, [own])]


def check_layer(config: Any, layer: Any, prefix: str) -> None:
    """Raises `Declined` for what rules a layer out, whatever its format."""
    engine, is_linear = get_current_vllm_config(), isinstance(layer, LinearBase)
    kernels, offload = engine.kernel_config, engine.offload_config
    chosen = kernels.linear_backend if is_linear else kernels.moe_backend
    reasons = {
        f"{config.get_name()} is not among the methods that fewbits serves": not isinstance(config, RecipeConfig)
        and config.get_name() not in METHODS,
        f"the backend {chosen} was asked for": chosen != "auto",
        "vLLM is to quantize them": config.online_quantization_config is not None,
        "LoRA is on": engine.lora_config is not None,
        "VLLM_BATCH_INVARIANT is set": envs.VLLM_BATCH_INVARIANT,
        "weights are offloaded": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "weights may be replaced": engine.model_config.enable_sleep_mode or engine.weight_transfer_config,
        f"the load format is {engine.load_config.load_format}": engine.load_config.load_format not in LOAD_FORMATS,
        "they are padded": getattr(layer, "padding_size", 0),
        "vLLM decodes an indexer's weights itself": "indexer" in prefix.split("."),
        "their model cuts them itself": type(layer) is ColumnParallelLinear and prefix.endswith(".in_proj"),
    }
    if reason := next(filter(reasons.get, reasons), None) or (not is_linear and experts.unsupported_reason(layer)):
        raise Declined(reason)


def recipe_source(config: RecipeConfig, layer: Any, prefix: str) -> Source:
    recipe, is_linear = as_recipe(config.recipe), isinstance(layer, LinearBase)
    names = checkpoint_names(config, layer, prefix) if is_linear else [prefix]
    if any(matches(name, pattern) for name in names for pattern in recipe.skip):
        raise Declined("skipped by the recipe")
    lengths = [layer.input_size] if is_linear else [layer.moe_config.hidden_dim, layer.moe_config.intermediate_size]
    recipe = fit_groups(recipe, dict.fromkeys(lengths, 1), {})[0]
    return Unquantized(Scheme(recipe.weight, recipe.activation), layer.params_dtype)


def checkpoint_source(names: list[str], changes: dict[str, Any]) -> Source:
    """`changes` replace parts of the checkpoint's quantization config."""
    model = get_current_vllm_config().model_config
    settings, folder = model.model_arch_config.quantization_config or {}, Path(model.model)
    settings = settings.get("quantization", settings) | changes  # as ModelOpt's own file has it
    if settings.get("expert_dtype", "fp8") != "fp8" or settings.get("store_dtype"):
        raise Declined("the experts are stored in another format than the config's")
    try:
        convention = read_convention(folder / CONFIG, settings, activations=True)
        stated = {convention.scheme(Layer([name], ["Linear"], {"scale": ""}, Held(folder, {}))) for name in names}
        scheme = stated.pop()
        meant = convention.meant(names[0]) or scheme
        check_formats(meant.weight, meant.activation)
    except ValueError as error:
        raise Declined(str(error).removeprefix(f"{folder / CONFIG}: ")) from None
    if stated:
        raise Declined("the matrices of one layer have different formats")
    return Quantized(convention, scheme, meant, folder)


def attention_backend(asked: Any, needs: Any) -> type:
    """`needs` is vLLM's `AttentionSelectorConfig`."""
    engine = get_current_vllm_config()
    ours = attention.LatentBackend if needs.use_mla else attention.PagedBackend
    if asked is not None and not asked.name.startswith("FEWBITS"):
        raise Declined(f"the backend {asked.name} was asked for")
    if asked is None and backend_for(own_device()) == "portable":
        raise Declined("fewbits' attention is tuned only for Hopper")
    reasons = ours.validate_configuration(device_capability=None, **needs._asdict())
    if reasons := reasons + ["ALiBi not supported"] * bool(engine.model_config and engine.model_config.uses_alibi):
        raise Declined(f"fewbits' attention says: {', '.join(reasons)}")
    return ours
