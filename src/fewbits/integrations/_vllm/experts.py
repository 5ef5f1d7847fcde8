"""The quantization method of our expert layers. vLLM calls it from inside an operator of its own."""

from functools import partial
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe.config import RoutingMethodType
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from fewbits._ops.fused.experts import Choosing
from fewbits.integrations._vllm import operators
from fewbits.integrations._vllm.launching import warmed
from fewbits.integrations._vllm.linear import Loading
from fewbits.integrations._vllm.shards import Run, Shard, with_narrow_scales
from fewbits.integrations._vllm.sources import Source

_SOFTMAX = (RoutingMethodType.Default, RoutingMethodType.RenormalizeNaive)


def unsupported_reason(layer: Any) -> str | None:
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    reasons = {
        f"their activation is {layer.activation.value}": layer.activation.value != "silu",
        "their activation is clamped or scaled": any(
            each is not None for each in (layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta)
        ),
        "they have biases": moe.has_bias,
        "the router's weights scale their inputs": layer.apply_router_weight_on_input,
        "shared experts are among them": layer.expert_map_manager.num_fused_shared_experts,
        "they are moved between ranks as the load changes": parallel.enable_eplb,
        "tokens are split between ranks": moe.dp_size > 1 or moe.pcp_size > 1 or moe.is_sequence_parallel,
        "the model needs a kernel of vLLM's": moe.require_decomposed_backend or moe.require_partial_expert_execution,
    }
    return next(filter(reasons.get, reasons), None)


class ExpertsMethod(Loading, FusedMoEMethodBase):
    def __init__(self, source: Source, layer: Any) -> None:
        Loading.__init__(self, source)
        FusedMoEMethodBase.__init__(self, moe := layer.moe_config)
        self._routes = (
            moe.routing_method in _SOFTMAX
            and layer.routed_scaling_factor == 1
            and not (layer.use_grouped_topk or layer.custom_routing_function or moe.has_hash_routing)
            and not (layer.use_ep or moe.require_routing_replay_capture or envs.VLLM_MOE_ROUTING_SIMULATION_STRATEGY)
        )

    @property
    def is_monolithic(self) -> bool:
        """Whether it takes the router's logits, and chooses the experts itself."""
        return self._routes

    def create_weights(
        self, layer: Any, num_experts: int, hidden_size: int, intermediate_size_per_partition: int,
        params_dtype: torch.dtype, **attributes: Any,
    ) -> None:  # fmt: skip
        inner, whole = intermediate_size_per_partition, self.moe.intermediate_size
        first, edges = self.moe.tp_rank * inner, [inner] if inner < whole else []
        name, widening = layer.layer_name, (num_experts, inner, hidden_size)
        self._shards = {
            "w1": Shard(f"{name}.gate", self.source, widening, hidden_size, 0, edges, self.device),
            "w3": Shard(f"{name}.up", self.source, widening, hidden_size, 0, edges, self.device),
            "w2": Shard(f"{name}.down", self.source, (num_experts, hidden_size, inner), whole, first, [], self.device),
        }
        places = range(num_experts) if layer.expert_map is None else layer.expert_map.tolist()

        def load(
            name: str, param: Any, loaded_weight: torch.Tensor, weight_name: str, shard_id: str, expert_id: int,
            return_success: bool = False,
        ) -> bool:  # fmt: skip
            shard, place = self._shards[shard_id], places[expert_id]
            if place >= 0 and (found := shard.take(place, name, loaded_weight)):
                height = hidden_size if shard_id == "w2" else whole
                rows = range(hidden_size) if shard_id == "w2" else range(first, first + inner)
                if len(found[0]) != height:
                    raise ValueError(f"{weight_name} has {len(found[0])} rows in the checkpoint; it must have {height}")
                shard.put(*found, [Run(rows, 0)], place)
            return place >= 0

        receive = partial(self.receive, layer, load=load)
        receive("w13_", (num_experts, 2 * inner, hidden_size))
        receive("w2_", (num_experts, hidden_size, inner))

    def process_weights_after_loading(self, layer: Any) -> None:
        gate, up, down = shards = self._shards.values()
        if self.is_random:
            for shard in shards:
                shard.fill_at_random()
        *first, last = with_narrow_scales(layer.params_dtype, *[shard.finish() for shard in shards])
        choosing = Choosing(layer.top_k, self.moe.routing_method == RoutingMethodType.RenormalizeNaive)
        self.mixture = operators.Mixture(first, last, (gate.input_format(up), down.input_format()), choosing)
        self.stop_receiving(layer, layer.params_dtype)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """vLLM is to quantize nothing for us."""

    def apply(self, layer: Any, x: torch.Tensor, topk_weights: Any, topk_ids: Any, **_: Any) -> torch.Tensor:
        """An expert of another rank becomes -1, which adds nothing. vLLM then sums the ranks' results."""
        index = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids]
        return warmed(operators.routed, (x, index, topk_weights), [self.mixture.kind], self.mixture)

    def apply_monolithic(self, layer: Any, x: torch.Tensor, router_logits: torch.Tensor, **_: Any) -> torch.Tensor:
        return warmed(operators.routed, (x, None, router_logits), [self.mixture.kind], self.mixture)

    def apply_with_router(self, x: torch.Tensor, *_: Any) -> torch.Tensor:
        """In place of vLLM's operator, so that the norm and the residual sum around it can be fused."""
        return operators.mixture(x, self.mixture.codes, None, None, 0.0, None, [])
