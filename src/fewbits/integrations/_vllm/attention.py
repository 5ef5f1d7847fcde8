"""`paged_attention` as vLLM's attention backends. Requests are described on the device, so a CUDA graph serves any."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    MLAAttentionImpl,
    MultipleOf,
)

from fewbits._formats import Format
from fewbits._kernels.problems.attention import LARGEST_KEY, AttentionInputs
from fewbits._ops.attention import paged_attention
from fewbits._ops.fused.kv_cache import LARGEST_HEAD
from fewbits._ops.write_pages import write_pages
from fewbits._qtensor import assemble
from fewbits.integrations._vllm.launching import compile_once, launching, planned

Tensor = torch.Tensor
_FP8 = ("fp8", "fp8_e4m3")


@dataclass
class Requests:
    """Those of one step. The tensors are vLLM's own buffers, which it refills in place."""

    table: Tensor
    starts: Tensor
    lengths: Tensor
    causal: bool
    num_actual_tokens: int

    # MLA's layer takes "decoding" to mean that queries absorb the keys' projection, as all of ours do.
    num_prefills = 0
    num_decodes = property(lambda self: len(self.lengths))
    num_decode_tokens = property(lambda self: self.num_actual_tokens)
    decode = property(lambda self: self)


class Builder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, *args: Any, **named: Any) -> None:
        super().__init__(*args, **named)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Requests:
        common, count = common_attn_metadata, common_attn_metadata.num_reqs
        tensors = common.block_table_tensor[:count], common.query_start_loc[: count + 1], common.seq_lens[:count]
        return Requests(*tensors, common.causal, common.num_actual_tokens)


def _pages(cache: Tensor, dtype: str, scale: Tensor) -> Any:
    return assemble(cache.view(torch.float8_e4m3fn), scale.view(()), Format("e4m3", None)) if dtype in _FP8 else cache


def _attend(q: Tensor, keys: Any, values: Any, requests: Requests, out: Tensor | None, **rule: Any) -> Tensor:
    """The kernels depend on how many requests there are, and on how many queries each has."""
    table, starts, lengths, causal = requests.table, requests.starts, requests.lengths, requests.causal

    def calls() -> Iterator[Callable[[], Any]]:
        for count, each in product((1, 2, 3, 16, 64), (1, 2, 3, 5, 8, 12, 16, 32)):
            queries = q.new_empty_strided((count * each, *q.shape[1:]), q.stride())
            described = table.new_empty((count, table.shape[1])), starts.new_empty(count + 1), lengths.new_empty(count)
            yield partial(paged_attention, queries, keys, values, *described, causal=causal, **rule)

    key = q.shape[1:], q.stride(), q.dtype, keys.shape, type(keys), table.shape[1], causal, rule["window"]
    with launching():
        compile_once(key, q.device, calls)
        return paged_attention(q, keys, values, table, starts, lengths, causal=causal, out=out, **rule)


class Paged(AttentionImpl):
    """A layer's cache is [pages, KV heads, page size, size of a key + size of a value]."""

    def __init__(
        self, num_heads: int, head_size: int, scale: float, num_kv_heads: int, alibi_slopes: Any,
        sliding_window: int | None, kv_cache_dtype: str, logits_soft_cap: float | None = None, attn_type: Any = None,
        kv_sharing_target_layer_name: str | None = None, sinks: Tensor | None = None,
    ) -> None:  # fmt: skip
        if alibi_slopes is not None:
            raise ValueError("fewbits' attention has no ALiBi; choose another with --attention-backend")
        self.num_heads, self.head_size, self.num_kv_heads = num_heads, head_size, num_kv_heads
        self.scale, self.kv_cache_dtype, self.sinks = float(scale), kv_cache_dtype, sinks
        self._window, self._softcap = sliding_window, logits_soft_cap or None
        self._cut, self._kind = [head_size], (head_size, kv_cache_dtype, sliding_window, self._softcap)

    def _sides(self, layer: Any, cache: Tensor) -> tuple[Any, Any]:
        size, dtype = self.head_size, self.kv_cache_dtype
        return _pages(cache[..., :size], dtype, layer._k_scale), _pages(cache[..., size:], dtype, layer._v_scale)

    def _parts(self, layer: Any, cache: Tensor) -> tuple[tuple[Tensor, Any], tuple[Tensor, Any]]:
        """The keys and the values as a plan takes them, with their scales."""
        if self.kv_cache_dtype in _FP8:
            keys, values = self._sides(layer, cache)
            return (keys.data, keys.scale), (values.data, values.scale)
        keys, values = cache.tensor_split(self._cut, 3)
        return (keys, None), (values, None)

    def do_kv_cache_update(self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
        if not kv_cache.numel():
            return
        if len(key) != len(slots):
            key, value, slots = key[: len(slots)], value[: len(slots)], slots[: len(key)]
        run = planned(
            (write_pages, self._kind),
            (key, value, kv_cache, slots),
            lambda: write_pages(key, value, *self._sides(layer, kv_cache), slots),
        )
        keys, values = self._parts(layer, kv_cache)
        run(*[each for each in (slots, key, *keys, value, *values) if each is not None])

    def forward(
        self, layer: Any, query: Tensor, key: Any, value: Any, kv_cache: Tensor, attn_metadata: Requests | None,
        output: Tensor, output_scale: None = None, output_block_scale: None = None,
    ) -> Tensor:  # fmt: skip
        if (requests := attn_metadata) is None:  # vLLM is measuring memory, and has no cache yet
            return output.zero_()

        def call() -> None:
            rule: Any = {"scale": self.scale, "window": self._window, "softcap": self._softcap, "sinks": self.sinks}
            _attend(query, *self._sides(layer, kv_cache), requests, output, **rule)

        table, starts, lengths = requests.table, requests.starts, requests.lengths
        tensors = query, kv_cache, table, starts, lengths, output, self.sinks
        run = planned((paged_attention, self._kind, requests.causal), tensors, call)
        keys, values = self._parts(layer, kv_cache)
        given = AttentionInputs(query, None, *keys, *values, None, lengths, self.sinks, None, table, starts)
        run(*given, output, self.scale, float(self._softcap or 1.0))
        return output


class Latent(MLAAttentionImpl):
    """A layer's cache is [pages, page size, latent + rotated]."""

    supports_pcp = False

    def __init__(self, num_heads: int, head_size: int, scale: float, kv_cache_dtype: str, **named: Any) -> None:
        self.num_heads, self.head_size = num_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self._rank, self._window = named["kv_lora_rank"], named["sliding_window"]
        config = get_current_vllm_config()
        self._most_tokens, self._device = config.scheduler_config.max_num_batched_tokens, config.device_config.device

    def reserve_workspace(self) -> None:
        """The absorbed queries, their join with the rotated part and the result, while vLLM measures memory."""
        shape = self._most_tokens, self.num_heads, self.head_size + 2 * self._rank
        torch.empty(shape, dtype=torch.bfloat16, device=self._device)

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def do_kv_cache_update(
        self, latent: Tensor, rotated: Tensor, kv_cache: Tensor, slots: Tensor, dtype: str, scale: Tensor, *_: Any
    ) -> None:
        if kv_cache.numel():
            slots = slots.flatten()[: len(latent)]
            sides = [_pages(each, dtype, scale) for each in kv_cache[:, None].tensor_split([self._rank], -1)]
            write_pages(latent[: len(slots), None], rotated[: len(slots)], sides[0], sides[1], slots)

    def forward_mqa(self, q: Any, cache: Tensor, attn_metadata: Requests, layer: Any) -> tuple[Tensor, None]:
        sides = cache[:, None], cache[:, None, :, : self._rank]
        keys, values = [_pages(each, self.kv_cache_dtype, layer._k_scale) for each in sides]
        queries = torch.cat(q, -1) if isinstance(q, tuple) else q
        return _attend(queries, keys, values, attn_metadata, None, scale=self.scale, window=self._window), None


class PagedBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", *_FP8]
    forward_includes_kv_cache_update = False

    get_name = staticmethod(lambda: "FEWBITS")
    get_impl_cls: Any = staticmethod(lambda: Paged)
    get_builder_cls = staticmethod(lambda: Builder)
    get_supported_kernel_block_sizes = staticmethod(lambda kv_cache_spec=None: [MultipleOf(16)])
    supports_head_size: Any = staticmethod(lambda head_size: head_size <= LARGEST_HEAD)
    supports_sink = supports_sliding_window = staticmethod(lambda: True)
    supports_kv_connector = staticmethod(lambda: False)  # another process may have another backend's pages


class LatentBackend(PagedBackend):
    get_name = staticmethod(lambda: "FEWBITS_MLA")
    get_impl_cls = staticmethod(lambda: Latent)
    is_mla = staticmethod(lambda: True)
    supports_head_size = staticmethod(lambda head_size: head_size <= LARGEST_KEY)
    supports_sink = staticmethod(lambda: False)
