"""transformers' continuous batching, on `paged_attention`.

It takes only implementations that it knows, or whose name has "flash", and gives block tables only to FlashAttention.
So while a manager runs, a model with our attention goes by another name, for which `install` lifts the second limit.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from transformers.generation.continuous_batching import ContinuousBatchingManager, initialization
from transformers.masking_utils import causal_mask_function

from fewbits._ops.attention import paged_attention
from fewbits._ops.write_pages import write_pages
from fewbits.integrations._attention.function import NAME, attend, check_options
from fewbits.integrations._attention.masks import make_mask

Tensor = torch.Tensor
BATCHING = "fewbits_flash_paged"
RUN = 16  # keys that were gathered are read as pages of this many
_COMPUTE_WITH_CACHED = ("diffllama", "jetmoe")  # what these give to attention is not what they cache


def install() -> None:
    transformers.AttentionInterface.register(BATCHING, attend_batch)
    transformers.AttentionMaskInterface.register(BATCHING, _mask_on_demand)
    switch = ContinuousBatchingManager.switch_to_cb_friendly_attn
    name = next(
        filter(vars(initialization).get, ("ensure_block_table_is_available", "ensure_decode_fast_path_is_available"))
    )
    ensure = getattr(initialization, name)

    @functools.wraps(switch)
    def switch_attention(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation in (NAME, BATCHING):
            model.config._attn_implementation, self._original_attn_impl = BATCHING, NAME
        else:
            switch(self, model, *args, **kwargs)

    @functools.wraps(ensure)
    def ensure_block_table(config: Any, batching: Any, *args: Any, **kwargs: Any) -> None:
        if config._attn_implementation != BATCHING:
            ensure(config, batching, *args, **kwargs)
        elif not _reads_in_place(config.get_text_config()):
            batching.max_blocks_per_request = 0

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch_attention
    setattr(initialization, name, ensure_block_table)


def _reads_in_place(config: Any) -> bool:
    """transformers keeps no table for sliding layers, and latent vectors are projected before attention."""
    types = getattr(config, "layer_types", None)
    is_full = set(types) == {"full_attention"} if types else getattr(config, "sliding_window", None) is None
    return is_full and not getattr(config, "kv_lora_rank", None) and config.model_type not in _COMPUTE_WITH_CACHED


def _window_of(module: Any) -> int | None:
    """As transformers' cache finds it. Some models, like Qwen2-MoE, say it only in their mask."""
    types = getattr(module.config, "layer_types", None)
    slides = not types or types[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if slides else None


def _mask_on_demand(**options: Any) -> Any:
    """transformers 5.17 asks for that of packed sequences in each step, although requests come with their bounds."""
    is_whole = options.get("attention_mask") is None and options["q_length"] == options["kv_length"]
    is_plain = options.get("allow_is_causal_skip", True) or options.get("mask_function") is causal_mask_function
    return functools.partial(make_mask, **options) if is_whole and not is_plain else make_mask(**options)


@torch.compiler.disable  # as transformers' cache is, since a graph would copy the whole of it
def attend_batch(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    """The function for `AttentionInterface`. The queries are [1, heads, all requests' tokens, size]."""
    if (starts := options.get("cu_seq_lens_q")) is None:  # the model is called as usual, while a manager runs
        mask = attention_mask() if isinstance(attention_mask, functools.partial) else attention_mask
        return attend(module, query, key, value, mask, **options)
    check_options(module, options.get("dropout", 0.0), options)
    for name, given in (("position_bias", options.get("position_bias")), ("a mask", attention_mask)):
        if isinstance(given, Tensor):
            raise ValueError(f'{name} is given to attention; for continuous batching it must not be "{NAME}"')
    causal = options.get("is_causal") is not False  # a vision tower packs its images for a name with "flash"
    window = options.get("sliding_window") or (_window_of(module) if "write_index" in options else None)
    if "max_length_k" not in options:
        key, value = _through_cache(module, key, value, window, options)
    q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
    key_starts, table = options["cu_seq_lens_k"].int(), options.get("block_table")
    lengths = key_starts.diff()
    if table is None:  # a page starts at each key
        k_pages, v_pages = (F.pad(each, (0, 0, 0, 0, 0, RUN - 1)).unfold(0, RUN, 1).mT for each in (k, v))
        firsts = torch.arange(0, options["max_length_k"], RUN, dtype=torch.int32, device=q.device)
        table = key_starts[:-1, None] + firsts
    else:  # each request has one new token
        k_pages, v_pages = (options[name].transpose(1, 2) for name in ("k_cache", "v_cache"))
        page, count, last = k_pages.shape[2], min(len(lengths), len(k)), (lengths - 1).clamp(min=0).long()
        slots = table.gather(1, last[:, None] // page)[:, 0].long() * page + last % page
        write_pages(k[:count], v[:count], k_pages, v_pages, slots.where(lengths > 0, -1)[:count])
    sinks = options.get("sinks") if options.get("s_aux") is None else options["s_aux"]
    named: Any = {"scale": options.get("scaling"), "window": window, "softcap": options.get("softcap"), "sinks": sinks}
    return paged_attention(q, k_pages, v_pages, table, starts.int(), lengths, causal=causal, **named)[None], None


def _of_kind(given: Any, kind: str) -> Any:
    return given[kind] if isinstance(given, dict) else given


def _through_cache(
    module: Any, key: Tensor, value: Tensor, window: int | None, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """What later releases' models do before they call their attention, and those of 5.17 leave to it."""
    if (name := module.config.model_type) in _COMPUTE_WITH_CACHED:
        raise ValueError(f"{name} computes with what it caches; continuous batching then needs a later transformers")
    cache, layer = options["cache"], module.layer_idx
    kind = "sliding_attention" if window else "full_attention"
    options["cu_seq_lens_k"], options["max_length_k"] = (
        _of_kind(options["cu_seq_lens_k"], kind),
        _of_kind(options["max_seqlen_k"], kind),
    )
    if options.get("block_table") is None:
        gathered = cache.update(key, value, layer, options["read_index"], options["write_index"])
        key, value = (each.transpose(0, 1)[None] for each in gathered)
    else:
        group, index = cache.layer_index_to_group_indices[layer]
        options["block_table"] = options["block_table"][group]
        for name, layers in (("k_cache", cache.key_cache), ("v_cache", cache.value_cache)):
            options[name] = layers[index].unflatten(0, (-1, cache.block_size))
    return key, value
