"""Every place where we reach into vLLM by a name that it does not offer to plugins."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial, wraps
from typing import Any

from vllm import envs
from vllm.compilation.backends import VllmBackend
from vllm.logger import init_logger
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe import routed_experts
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.model_loader import base_loader
from vllm.platforms import current_platform
from vllm.v1.attention import selector
from vllm.v1.attention.backends.registry import register_backend

from fewbits._source import IMPORTED
from fewbits.integrations._vllm import SWITCH, attention, choosing, quantization_name
from fewbits.integrations._vllm.choosing import UNQUANTIZED, Declined, RecipeConfig
from fewbits.integrations._vllm.experts import ExpertsMethod
from fewbits.integrations._vllm.fusing import fuse
from fewbits.integrations._vllm.launching import GRAPHED_TOKENS, graph_sizes
from fewbits.integrations._vllm.linear import LinearMethod
from fewbits.integrations._vllm.sources import Source
from fewbits.integrations._vllm.summary import summary
from fewbits.nn._recipes import NAMED

_logger = init_logger("vllm.fewbits")
_attention_reasons: set[str] = set()  # of the model that is being built


@cache
def install() -> None:
    for recipe in NAMED:
        register_quantization_config(quantization_name(recipe))(choosing.recipe_config_class(recipe))
    for backend in (attention.PagedBackend, attention.LatentBackend):
        register_backend(backend.get_name(), ".".join(backend.full_cls_name()))
    for (owner, name), ours in WRAPPERS.items():
        _wrap(owner, name, ours)
    # The key of its cache of compiled graphs holds these variables, and nothing else of a plugin's.
    envs.environment_variables[SWITCH] = partial(str, IMPORTED)


def _wrap(owner: Any, name: str, ours: Callable[..., Any]) -> None:
    """`ours` takes what it replaces, and then the arguments."""
    theirs = getattr(owner, name)
    setattr(owner, name, wraps(theirs)(lambda *args, **named: ours(theirs, *args, **named)))


def _quant_method(theirs: Callable[..., Any], config: Any, layer: Any, prefix: str) -> Any:
    is_linear = isinstance(layer, linear.LinearBase)
    try:
        choosing.check_layer(config, layer, prefix)
        source = _source(config, layer, prefix)
    except Declined as reason:
        layer.fewbits_declined = str(reason)
        return theirs(config, layer, prefix)
    return LinearMethod(source) if is_linear else ExpertsMethod(source, layer)


def _source(config: Any, layer: Any, prefix: str) -> Source:
    """vLLM says whether a layer is quantized, since it has put the config's names into those of its own model."""
    if isinstance(config, RecipeConfig):
        return choosing.recipe_source(config, layer, prefix)
    names, is_linear = choosing.checkpoint_names(config, layer, prefix), isinstance(layer, linear.LinearBase)
    if config.get_name() != "compressed-tensors":
        with skip_checkpoint_backend_selection():
            method = config.get_quant_method(layer, prefix)
        if method is None or isinstance(method, linear.UnquantizedLinearMethod | UnquantizedFusedMoEMethod):
            raise Declined(UNQUANTIZED)
        return choosing.checkpoint_source(names, {})
    if not is_linear:
        config._add_fused_moe_to_target_scheme_map()
    group, *others = [config.get_scheme_dict(layer, name) for name in ([prefix] if is_linear else names)]
    if group is None or any(each != group for each in others):
        raise Declined(UNQUANTIZED if group is None else "the matrices of one layer have different formats")
    plain = {key: each.model_dump(mode="json") if hasattr(each, "model_dump") else each for key, each in group.items()}
    return choosing.checkpoint_source(names, {"config_groups": {"own": plain | {"targets": ["Linear"]}}, "ignore": []})


def _attention_backend(theirs: Callable[..., Any], backend: Any, attn_selector_config: Any, **named: Any) -> Any:
    try:
        return choosing.attention_backend(backend, attn_selector_config)
    except Declined as reason:
        _attention_reasons.add(str(reason))
    return theirs(backend, attn_selector_config, **named)


def _finish_loading(theirs: Callable[..., None], model: Any, *rest: Any) -> None:
    theirs(model, *rest)
    for layer in model.modules():
        if isinstance(getattr(layer, "quant_method", None), LinearMethod):
            layer._use_min_latency_gemm = False  # with which DeepSeek's first projection would read its receiver
        elif type(layer) is MoERunner and _has_plain_router(layer):
            method = layer.routed_experts.quant_method
            method.mixture.router, layer._forward_entry = layer.gate.weight.data, method.apply_with_router
    _logger.info("%s", summary(model, sorted(_attention_reasons)))
    _attention_reasons.clear()


def _has_plain_router(runner: Any) -> bool:
    """Whether vLLM's operator only multiplies by a 16-bit router and hands us the logits, and is not counted."""
    method, gate = runner.routed_experts.quant_method, runner.gate
    if not (isinstance(method, ExpertsMethod) and method.is_monolithic and envs.VLLM_USE_LAYERNAME):
        return False
    if runner._shared_experts or runner.shared_expert_gate or runner.routed_input_transform:
        return False
    is_plain = type(gate) is GateLinear and gate.is_unquantized and gate.bias is None and gate.out_dtype is None
    return is_plain and gate.weight.dtype == runner.routed_experts.params_dtype


def _graph_defaults(theirs: Callable[..., Any], config: Any) -> Any:
    if (own := theirs(config)).max_prefill_tokens is not None:
        return own
    decoding = dict.fromkeys(("max_decode_requests", "max_decode_tokens"), own.legacy_max_tokens)
    return replace(own, max_prefill_tokens=GRAPHED_TOKENS, **decoding)


def _graph_sizes(theirs: Callable[..., Any], most: int, dense_head: bool = False) -> list[int]:
    return sorted({*graph_sizes(most), *(each for each in theirs(most, dense_head) if each <= 64)})


def _compile(theirs: Callable[..., Any], backend: Any, graph: Any, example_inputs: Any) -> Any:
    """With several ranks, vLLM's passes join each norm to the collective before it, and count on finding them all."""
    moved = fuse(graph.graph, backend.vllm_config.parallel_config.tensor_parallel_size == 1)
    graph.recompile()
    if moved.total():
        _logger.info("fewbits has fused %s.", ", ".join(f"{name}: {count}" for name, count in (+moved).items()))
    return theirs(backend, graph, example_inputs)


WRAPPERS: dict[tuple[Any, str], Callable[..., Any]] = {
    (linear, "resolve_quant_method"): _quant_method,
    (routed_experts, "resolve_quant_method"): _quant_method,
    (selector, "_cached_get_attn_backend"): _attention_backend,
    (base_loader, "process_weights_after_loading"): _finish_loading,
    (VllmBackend, "__call__"): _compile,
    (current_platform, "get_cudagraph_capture_defaults"): _graph_defaults,
    (current_platform, "get_prefill_cudagraph_capture_grid"): _graph_sizes,
}
