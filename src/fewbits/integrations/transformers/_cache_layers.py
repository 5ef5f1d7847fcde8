"""`FP8Cache`, and its layers. A token is quantized once, and is decoded only by `attention`, but in MLA."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import cache_utils
from transformers.cache_utils import CacheLayerMixin

from fewbits._checkpoints.model.cache_scales import KEY
from fewbits._compat import mark_static_address
from fewbits._formats import as_format
from fewbits._fusion import fuse
from fewbits._ops.cast.dequantize import dequantize
from fewbits._ops.cast.quantize import quantize
from fewbits._qtensor import QTensor
from fewbits._qtensor.qtensor import assemble
from fewbits.integrations._attention.function import NAME, CentredKeys, Excerpt

Tensor = torch.Tensor
_FORMAT = as_format("fp8_row")
_BATCH, _TOKENS = 1, 3
_STEP = 128  # a growing layer has room for a multiple of this many tokens


class FP8Cache(cache_utils.Cache):
    """Keeps keys and values in e4m3, with a float32 scale for each token of each head.

    Where the model's checkpoint has calibrated scales for them, every token takes those. An offset that the
    first keys of a head share is taken from all its keys. With MLA the cache holds the latent vectors, and computes
    their scales.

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
        self._is_latent = bool(getattr(decoder, "kv_lora_rank", None))
        # transformers knows which layers slide, share another's keys or have no attention.
        usual = cache_utils.DynamicCache(config=config).layers
        super().__init__(layers=[_in_fp8(layer, max_cache_len) for layer in usual])
        for layer in self.layers:
            if self._is_latent and isinstance(layer, RingLayer):
                raise ValueError(
                    f"max_cache_len is {max_cache_len}; for latent vectors in a sliding window it must be None"
                )
            if isinstance(layer, _Layer):  # an offset would change what is capped, or what the model projects
                layer.centres = not self._is_latent and not getattr(decoder, "attn_logit_softcapping", None)
        scales = {} if self._is_latent else getattr(decoder, KEY, {})  # they are not of latent vectors and rotary keys
        for number, (of_keys, of_values) in scales.items():
            if int(number) < len(self.layers) and isinstance(layer := self.layers[int(number)], _Layer):
                layer.calibrated = [of_keys * (1 + layer.centres), of_values]  # an offset can double the keys' range

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        self._check_implementation()
        held = self.layers[layer_idx].update(key_states, value_states)
        # The model itself projects latent vectors to keys and values.
        return tuple([dequantize(each, key_states.dtype) for each in held]) if self._is_latent else held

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


def _either(is_key: Tensor, key: Any, value: Any) -> Tensor:
    return torch.where(is_key, key, value)


def _centred(key: Tensor, offset: Tensor) -> Tensor:
    return key - offset


def _either_centred(is_key: Tensor, key: Tensor, offset: Tensor, value: Tensor) -> Tensor:
    return torch.where(is_key, key - offset, value)


def _common_offset(key: Tensor) -> Tensor:
    """The mean of each column of a head, where that is well beyond the spread, and otherwise 0.

    FP8's error is in proportion to an element, so such a mean would drown what tells the keys apart. Few tokens say
    little about a column's own spread, so it counts as at least the head's. One says nothing, and is itself the offset.
    """
    count, exact = key.shape[2], key.detach().float()
    if count == 1:
        return exact.nan_to_num(0.0, 0.0, 0.0)
    variance, mean = torch.var_mean(exact, 2, keepdim=True)
    variance = variance.maximum(variance.mean(3, keepdim=True))
    return mean.where(mean.square() > variance * (4 + 64 / count), 0.0)


def _qtensor(data: Tensor, scale: Tensor) -> QTensor:
    return assemble(data.view(torch.float8_e4m3fn), scale, _FORMAT)


def _keys_and_values(parts: list[Tensor]) -> tuple[QTensor, QTensor]:
    return _qtensor(parts[0][0], parts[1][0]), _qtensor(parts[-2][-1], parts[-1][-1])


class _Layer(CacheLayerMixin):
    """`parts` are bytes and their scales in turn, each [keys or values, batch, heads, tokens, size or 1].

    Keys and values of one size share a pair of parts, so that one launch quantizes both.
    """

    is_croppable = True
    calibrated: list[float] | None = None  # the scales of keys and of values
    centres = False
    key_offset: Any = None  # [batch, heads, 1, size], which the keys lack if it `centres`

    def __init__(self, window: int | None) -> None:  # the base's would assign to `keys` and `values`
        self.sliding_window, self.is_sliding = window, window is not None
        self.parts: list[Tensor] = []

    @property
    def is_initialized(self) -> bool:
        return len(self.parts) > 0

    @property
    def keys(self) -> QTensor | None:
        return _keys_and_values(self._held())[0] if self.parts else None

    @property
    def values(self) -> QTensor | None:
        return _keys_and_values(self._held())[1] if self.parts else None

    def reorder_cache(self, beam_idx: Tensor) -> None:
        for part in (*self._held(), *self._offsets()):  # in place, since a CUDA graph may know the address
            part.copy_(part.index_select(_BATCH, beam_idx.to(part.device)))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._rebatch(lambda part: part.repeat_interleave(repeats, _BATCH))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._rebatch(lambda part: part[:, indices].contiguous())

    def _held(self) -> list[Tensor]:
        return self.parts

    def _centre_if_empty(self, key: Tensor) -> None:
        raise NotImplementedError

    def _offsets(self) -> list[Tensor]:
        """The offset, if there is one, with the axes of a part."""
        return [self.key_offset[None]] if self.parts and self.centres else []

    def _for_attention(self, parts: list[Tensor]) -> tuple[QTensor, QTensor]:
        keys, values = _keys_and_values(parts)
        return CentredKeys.of(keys, self.key_offset) if self.centres else keys, values

    def _rebatch(self, change: Callable[[Tensor], Tensor]) -> None:
        for offset in self._offsets():
            self.key_offset = change(offset)[0]
        self.parts = [change(part) for part in self.parts]

    def _allocate(self, key: Tensor, value: Tensor, tokens: int) -> None:
        groups = [(2, key)] if key.shape == value.shape else [(1, key), (1, value)]
        self.parts = [
            torch.zeros((count, *like.shape[:2], tokens, size), dtype=dtype, device=like.device)
            for count, like in groups
            for size, dtype in ((like.shape[3], torch.uint8), (1, torch.float32))
        ]
        self._is_key = (torch.arange(2, device=key.device) == 0).view(2, 1, 1, 1, 1)
        self._scales: list[Any] = [None] * len(groups)  # for each pair of parts
        if self.calibrated is not None:
            self._scales = list(_either(self._is_key, *self.calibrated).float().chunk(len(groups)))
        self.key_offset = (
            key.new_zeros((*key.shape[:2], 1, key.shape[3]), dtype=torch.float32) if self.centres else None
        )

    def _sources(self, key: Tensor, value: Tensor) -> list[Any]:
        """What to quantize for each pair of parts."""
        if not self.parts:
            self.lazy_initialization(key, value)
        for name, new, part in (("key_states", key, self.parts[0]), ("value_states", value, self.parts[-2])):
            shape = (part.shape[1], part.shape[2], key.shape[2], part.shape[4])
            if new.shape != shape:
                raise ValueError(f"{name} has shape {tuple(new.shape)}; it must have {shape}, to fit the cache")
        if not self.centres:
            return [fuse(_either, self._is_key, key, value)] if len(self.parts) == 2 else [key[None], value[None]]
        if key.shape[2]:
            self._centre_if_empty(key)
        if len(self.parts) == 2:
            return [fuse(_either_centred, self._is_key, key, self.key_offset, value)]
        return [fuse(_centred, key[None], self.key_offset), value[None]]


def _count_to_remove(tokens_to_remove: int) -> int:
    if tokens_to_remove > 0:
        raise ValueError(f"tokens_to_remove is {tokens_to_remove}; it must be minus the number of tokens to remove")
    return -int(tokens_to_remove)


class GrowingLayer(_Layer):
    """New tokens are quantized straight into spare room. When that runs out, those still needed are moved."""

    def __init__(self, window: int | None) -> None:
        super().__init__(window)
        self.record_past = False
        self.reset()

    def reset(self) -> None:
        self.parts = []
        self._first = self._end = 0  # the positions of the first token that is held, and of the next to come

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self._allocate(key_states, value_states, 0)

    def activate_past_recording(self, **options: Any) -> None:
        """From now on tokens that leave the window are kept until the next `crop`, so that it can go back."""
        self.record_past = True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[QTensor, QTensor]:
        sources, start, end = self._sources(key_states, value_states), self._end, self._end + key_states.shape[2]
        if end - self._first > self.parts[0].shape[_TOKENS]:
            self._move(self._first if self.record_past else self._visible(start), end)
        room = self._between(start, end)
        for source, given, data, scale in zip(sources, self._scales, room[::2], room[1::2], strict=True):
            quantize(source, _FORMAT, scale=given, out=_qtensor(data, scale))
        self._end = end
        seen = self._for_attention(self._between(self._visible(start), end))
        if not self.record_past:
            self._shed()
        return seen

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = self._visible(self._end)
        return self._end + query_length - first, first

    def get_seq_length(self) -> int:
        return self._end

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def crop(self, tokens_to_remove: int) -> None:
        end = max(self._end - _count_to_remove(tokens_to_remove), 0)
        if self._visible(end) < self._first:
            raise ValueError(
                f"tokens_to_remove is {tokens_to_remove}, which needs tokens that have left the sliding window; "
                "activate_past_recording() must be called before they do"
            )
        self._end = end
        self._shed()

    def _centre_if_empty(self, key: Tensor) -> None:
        if self._end == 0:
            self.key_offset = _common_offset(key)

    def _visible(self, position: int) -> int:
        """The first position that a query at this one sees."""
        return 0 if self.sliding_window is None else max(position - self.sliding_window + 1, 0)

    def _between(self, start: int, end: int) -> list[Tensor]:
        return [part.narrow(_TOKENS, start - self._first, end - start) for part in self.parts]

    def _held(self) -> list[Tensor]:
        return self._between(self._first, self._end)

    def _shed(self) -> None:
        first = self._visible(self._end)
        if first - self._first > self._end - first + _STEP:
            self._move(first, self._end)

    def _move(self, first: int, end: int) -> None:
        """Makes room for these positions and an eighth more, so that moving takes linear time in all."""
        kept, room = self._between(first, self._end), ((end - first) * 9 // 8 // _STEP + 1) * _STEP
        self.parts = [part.new_empty((*part.shape[:_TOKENS], room, part.shape[-1])) for part in self.parts]
        self._first = first
        for new, old in zip(self._held(), kept, strict=True):
            new.copy_(old)


class StaticLayer(_Layer):
    """Addresses and shapes never change, and only the device knows the length."""

    is_compileable = True

    def __init__(self, capacity: int, window: int | None) -> None:
        super().__init__(window)
        self.max_cache_len, self._slots = capacity, min(capacity, window or capacity)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self._allocate(key_states, value_states, self._slots)
        self._end = torch.zeros((), dtype=torch.int64, device=key_states.device)
        self._pin()

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, QTensor]:
        new = self._quantized(key_states, value_states)
        _write(self.parts, self._next(key_states.shape[2]), new)
        self._end.add_(key_states.shape[2])
        return self._for_attention(self.parts)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.max_cache_len, 0

    def get_seq_length(self) -> Tensor | int:
        return self._end if self.parts else 0

    def get_max_length(self) -> int:
        return self.max_cache_len

    def reset(self) -> None:
        if self.parts:
            for tensor in (*self.parts, self._end):  # a caller's own mask does not hide a stale NaN
                tensor.zero_()

    def crop(self, tokens_to_remove: int) -> None:
        count = _count_to_remove(tokens_to_remove)
        if count and not self.is_croppable:
            raise ValueError(
                f"tokens_to_remove is {tokens_to_remove}, but a static cache overwrites tokens that leave the sliding "
                "window; max_cache_len must be None, or at most the window"
            )
        if count and self.parts:
            self._end.sub_(count).clamp_(min=0)

    def _rebatch(self, change: Callable[[Tensor], Tensor]) -> None:
        super()._rebatch(change)
        self._pin()

    def _centre_if_empty(self, key: Tensor) -> None:
        """Only the device knows, and a CUDA graph may have been captured either way."""
        self.key_offset.copy_(torch.where(self._end == 0, _common_offset(key), self.key_offset))

    def _pin(self) -> None:
        """Lets CUDA graphs write to the tensors themselves."""
        if self.parts and not torch.compiler.is_compiling():
            for tensor in (*self.parts, self._end, self._is_key, self.key_offset, *self._scales):
                if tensor is not None:
                    mark_static_address(tensor)

    def _quantized(self, key: Tensor, value: Tensor) -> list[Tensor]:
        if key.shape[2] > self.max_cache_len:
            raise ValueError(f"max_cache_len is {self.max_cache_len}; it must be at least the {key.shape[2]} tokens")
        sources = self._sources(key, value)
        results = [quantize(source, _FORMAT, scale=given) for source, given in zip(sources, self._scales, strict=True)]
        return [part for each in results for part in (each.data.view(torch.uint8), each.scale)]

    def _next(self, count: int) -> Tensor:
        """The positions of the next tokens."""
        return self._end.view(1) if count == 1 else self._end + torch.arange(count, device=self._end.device)


class RingLayer(StaticLayer):
    """A static layer that holds one window, with position p at p modulo its size. Masks still cover every position."""

    is_croppable = False

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, QTensor]:
        new, count, slots = self._quantized(key_states, value_states), key_states.shape[2], self._slots
        positions, seen, start = self._next(count), self.parts, None
        if count > 1:  # later tokens overwrite what earlier ones must see, so these get a copy, in order
            start = (self._end - (slots - 1)).clamp(min=0)
            order = (start + torch.arange(slots - 1 + count, device=start.device)) % slots
            seen = [part.index_select(_TOKENS, order) for part in self.parts]
            _write(seen, positions - start, new)
        _write(self.parts, positions[-slots:] % slots, [part[:, :, :, -slots:] for part in new])
        self._end.add_(count)
        keys, values = self._for_attention(seen)
        return Excerpt(keys, self._end, start, self.max_cache_len), values


def _write(parts: list[Tensor], slots: Tensor, new: list[Tensor]) -> None:
    for part, tokens in zip(parts, new, strict=True):
        part.index_copy_(_TOKENS, slots, tokens)
