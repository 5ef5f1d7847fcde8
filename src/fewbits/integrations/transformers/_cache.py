"""`FP8Cache`."""

from typing import Any

from transformers import cache_utils

from fewbits.integrations.transformers._attention import NAME
from fewbits.integrations.transformers._cache_layers import GrowingLayer, RingLayer, StaticLayer


class FP8Cache(cache_utils.Cache):
    """Keeps keys and values in e4m3, with a float32 scale for each token of each head.

    Args:
        config: `model.config`, of a model with `attn_implementation="fewbits"`.
        max_cache_len: With it the cache is static: it is allocated once, for this many tokens, and works under
            `torch.compile` and in CUDA graphs. Without it the cache grows.
    """

    __module__ = "fewbits.integrations.transformers"

    def __init__(self, config: Any, max_cache_len: int | None = None) -> None:
        if not hasattr(config, "get_text_config"):
            raise TypeError(f"config is a {type(config).__name__}; it must be a model's config")
        if max_cache_len is not None and (type(max_cache_len) is not int or max_cache_len < 1):
            raise ValueError(f"max_cache_len is {max_cache_len!r}; it must be a positive integer or None")
        decoder = config.get_text_config(decoder=True)
        self._config = decoder if config.sub_configs else config  # a flat encoder-decoder's is a copy
        self._check_implementation()
        if getattr(decoder, "kv_lora_rank", None):
            raise ValueError(
                f"config is of a {decoder.model_type} model, which caches latent vectors and projects them before "
                "attention; it must be of one that caches keys and values"
            )
        # transformers knows which layers slide, share another's keys or have no attention.
        usual = cache_utils.DynamicCache(config=config).layers
        super().__init__(layers=[_in_fp8(layer, max_cache_len) for layer in usual])

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        self._check_implementation()
        return self.layers[layer_idx].update(key_states, value_states)

    def _check_implementation(self) -> None:
        if self._config._attn_implementation != NAME:
            raise ValueError(
                f"the model's attn_implementation is {self._config._attn_implementation!r}; "
                f"it must be {NAME!r} to read an FP8Cache"
            )


def _in_fp8(layer: Any, capacity: int | None) -> Any:
    if not isinstance(layer, cache_utils.CacheLayerMixin):  # it holds no keys
        return layer
    if type(layer) not in (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer):
        raise ValueError(f"config needs a {type(layer).__name__}; an FP8Cache's layers must hold only keys and values")
    window = layer.sliding_window if layer.is_sliding else None
    if capacity is None:
        return GrowingLayer(window)
    return StaticLayer(capacity, window) if window is None or window >= capacity else RingLayer(capacity, window)
