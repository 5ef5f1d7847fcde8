"""The KV cache of a traced step: what the model sees of it, and its memory while `generate` runs.

It has transformers' layout, with a fixed capacity and a count of tokens on the device. Layers with a sliding window
may have less capacity, and then their last tokens are moved to the front whenever they are full.
"""

import copy
import math
import mmap
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from transformers import cache_utils
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from fewbits._compat import pytree
from fewbits._graph import Tracer, Untraceable
from fewbits._graph.nodes import Layout
from fewbits._kernels.problems import cdiv
from fewbits._ops.fused.kv_cache import append

Tensor = torch.Tensor
# The keys of a step's inputs that outlive it. Those of a layer's tensors are these with its number, and their own.
POSITION, WINDOW_POSITION, MASK, KV, STATE = "position", "window_position", "mask", "kv", "state"
_ALIGNMENT = 512
_WITHOUT_KEYS = (cache_utils.LinearAttentionLayer, getattr(cache_utils, "DummyLayer", None))


class CacheShape(NamedTuple):
    batch: int
    capacity: int
    window_capacity: int  # of the layers that have a window
    windows: tuple[int | None, ...]  # of each layer: 0 for none, and None for one that holds no keys
    masked: bool  # whether some tokens are padding

    @property
    def is_short(self) -> bool:
        return self.window_capacity < self.capacity


def windows_of(cache: Any) -> tuple[int | None, ...]:
    """Raises if the cache is not one that a traced step can stand in for."""
    if type(cache) is not DynamicCache or cache.offloading:
        raise Untraceable(f"its cache is a {type(cache).__name__}" if cache is not None else "it has no cache")
    for layer in cache.layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer, *_WITHOUT_KEYS):
            raise Untraceable(f"its cache has a {type(layer).__name__}")
        if getattr(layer, "record_past", False):
            raise Untraceable("its cache keeps earlier states")
    return tuple([None if type(e) in _WITHOUT_KEYS else getattr(e, "sliding_window", 0) for e in cache.layers])


def states_of(layer: Any) -> list[Any]:
    """All that a layer without keys holds, such as recurrent states. A tensor with any axes has the batch first."""
    return pytree.tree_leaves(vars(layer))


class _TracedLayer(CacheLayerMixin):
    is_initialized: bool

    def __init__(self, cache: "TracedCache", number: int, window: int) -> None:
        super().__init__()
        self._cache, self._number, self.is_sliding, self.sliding_window = cache, number, window > 0, window or None
        self._capacity = cache.shape.window_capacity if window else cache.shape.capacity
        self.position = cache.window_position if window else cache.position

    def lazy_initialization(self, *_: Any) -> None:
        raise Untraceable("it sets up its cache by hand")

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        tracer, batch = self._cache.tracer, self._cache.shape.batch
        if self.is_initialized or not all(each.ndim == 4 and len(each) == batch for each in (keys, values)):
            raise Untraceable("it does not update each layer of its cache once, by heads")
        held = []
        for i, new in enumerate((keys, values)):
            layout = Layout.of(new).reshaped(batch, new.shape[1], self._capacity, new.shape[3])
            held.append(tracer.update(append, tracer.input((KV, self._number, i), layout), new, self.position))
        (self.keys, self.values), self.is_initialized = held, True
        self._cache.written = self._cache.position + keys.shape[2]
        return held[0], held[1]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._capacity, 0

    def get_seq_length(self) -> Tensor:
        return self._cache.written if self.is_initialized else self._cache.position

    def get_max_length(self) -> int:
        return self.sliding_window or -1


class TracedCache(Cache):
    """Stands for a real cache while a step is traced. It takes the states of layers without keys from that one."""

    def __init__(self, tracer: Tracer, shape: CacheShape, real: Any, device: torch.device) -> None:
        count = Layout(torch.Size(), (), torch.int64, device)
        self.tracer, self.shape, self.position = tracer, shape, tracer.input(POSITION, count)
        self.window_position = tracer.input(WINDOW_POSITION, count) if shape.is_short else self.position
        self.written = self.position
        windows = enumerate(shape.windows)
        layers = [self._states(i, real.layers[i]) if w is None else _TracedLayer(self, i, w) for i, w in windows]
        super().__init__(layers=layers)
        self._before = [states_of(layer) for layer in layers if not isinstance(layer, _TracedLayer)]

    def _states(self, number: int, real: Any) -> Any:
        leaves, structure = pytree.tree_flatten(vars(real))
        for i, each in enumerate(leaves):
            if isinstance(each, Tensor):
                shape = (self.shape.batch, *each.shape[1:]) if each.ndim else ()
                leaves[i] = self.tracer.input((STATE, number, i), Layout.of(each).reshaped(*shape))
        layer = copy.copy(real)
        vars(layer).update(pytree.tree_unflatten(leaves, structure))
        return layer

    is_compileable = False  # or `generate` would make the masks ahead of the model

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        return getattr(self.layers[layer_idx], "position", self.position)

    def check_states(self) -> None:
        after = [states_of(layer) for layer in self.layers if not isinstance(layer, _TracedLayer)]
        for old, new in zip(self._before, after, strict=True):
            if len(old) != len(new) or any(
                a is not b and (isinstance(a, Tensor) or a != b) for a, b in zip(old, new, strict=True)
            ):
                raise Untraceable("it replaces a recurrent state, where a graph needs it changed in place")


def is_lasting(key: Any) -> bool:
    return key in (POSITION, WINDOW_POSITION, MASK) or (isinstance(key, tuple) and key[0] in (KV, STATE))


def _zeros(size: int, device: torch.device) -> Tensor:
    """On a CPU a page takes no memory until a token is written to it."""
    if device.type == "cpu":
        return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=torch.uint8)
    return torch.zeros(size, dtype=torch.uint8, device=device)


class Memory:
    """The tensors that outlive a step, in one allocation that is freed when `generate` returns.

    PyTorch's allocator mostly gives the next call the same address, and then its CUDA graphs serve again.

    Attributes:
        length: How many tokens the sequences have had.
    """

    def __init__(self, shape: CacheShape, inputs: Mapping[Hashable, Layout], device: torch.device) -> None:
        self.shape, self.length, self._window_length = shape, 0, 0
        self._window = max([each or 0 for each in shape.windows])
        count = Layout(torch.Size(), (), torch.int64, device)
        layouts = {POSITION: count, WINDOW_POSITION: count} | {k: v for k, v in inputs.items() if is_lasting(k)}
        self._places: dict[Any, tuple[int, Layout]] = {}
        size = 0
        for key, layout in layouts.items():
            self._places[key] = size, layout
            size += cdiv(math.prod(layout.shape) * layout.dtype.itemsize, _ALIGNMENT) * _ALIGNMENT
        self._bytes = _zeros(size, device)
        self.address = self._bytes.data_ptr()

    def __getitem__(self, key: Hashable) -> Tensor:
        start, (shape, strides, dtype, _) = self._places[key]
        return self._bytes.view(dtype).as_strided(shape, strides, start // dtype.itemsize)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._places

    def _end(self, layer: int) -> int:
        return self._window_length if self.shape.is_short and self.shape.windows[layer] else self.length

    def _held(self) -> dict[Any, Tensor]:
        """The states, and the keys and values that a later token can see."""
        held = {key: self[key] for key in self._places if key[0] in (KV, STATE)}
        for key in [key for key in held if key[0] == KV]:
            end, window = self._end(key[1]), self.shape.windows[key[1]]
            held[key] = held[key][:, :, max(end + 1 - window, 0) if window else 0 : end]
        return held

    def _hold(self, held: Mapping[Any, Tensor], length: int) -> None:
        """Spare rows of the batch repeat the first, so that they change no scale that spans rows."""
        self.seek(length, min(length, self._window))
        for key, given in held.items():
            if key in self._places:
                own = (
                    self[key]
                    if key[0] == STATE
                    else self[key][:, :, self._end(key[1]) - given.shape[2] : self._end(key[1])]
                )
                fill_rows(own, given)

    def seek(self, length: int, window_length: int) -> None:
        self.length, self._window_length = length, window_length
        self[POSITION].fill_(length)
        if self.shape.is_short:
            self[WINDOW_POSITION].fill_(window_length)

    def make_room(self, tokens: int) -> None:
        """In the layers with a window."""
        if self.shape.is_short and self._window_length + tokens > self.shape.window_capacity:
            sliding = {key: each for key, each in self._held().items() if key[0] == KV and self.shape.windows[key[1]]}
            self._hold({key: each.clone() for key, each in sliding.items()}, self.length)

    def advance(self, tokens: int, on_device: bool) -> None:
        """A decoding step counts its own token there."""
        self.length, self._window_length = self.length + tokens, self._window_length + tokens
        if on_device:
            self.seek(self.length, self._window_length)

    def set_mask(self, mask: Tensor) -> None:
        if MASK in self._places:
            fill_rows(self[MASK].fill_(True)[:, : mask.shape[1]], mask)

    def take(self, smaller: "Memory") -> None:
        self._hold(smaller._held(), smaller.length)
        if MASK in smaller:
            self.set_mask(smaller[MASK])

    def load(self, cache: Any, length: int) -> None:
        held: dict[Any, Tensor] = {}
        for number, (layer, window) in enumerate(zip(cache.layers, self.shape.windows, strict=True)):
            if window is None:
                held |= {
                    (STATE, number, i): each for i, each in enumerate(states_of(layer)) if isinstance(each, Tensor)
                }
            elif layer.is_initialized:
                held |= {(KV, number, 0): layer.keys, (KV, number, 1): layer.values}
        self._hold(held, length)

    def store(self, cache: Any, rows: int) -> None:
        """Leaves the cache as the model would have."""
        held = self._held()
        for (kind, number, i), own in held.items():
            layer = cache.layers[number]
            if kind == STATE:
                states_of(layer)[i].copy_(own[:rows] if own.ndim else own)
            elif i == 0:
                keys, values = own[:rows], held[KV, number, 1][:rows]
                layer.lazy_initialization(keys, values)
                layer.keys, layer.values = keys.clone(), values.clone()
                if layer.is_sliding:
                    layer.cumulative_length = self.length


def fill_rows(target: Tensor, given: Tensor) -> None:
    if target.ndim == 0 or len(given) in (1, len(target)):
        target.copy_(given)
    else:
        target[: len(given)], target[len(given) :] = given, given[:1]
