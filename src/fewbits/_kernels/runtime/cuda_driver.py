"""Launching a compiled kernel through the CUDA driver itself, on Hopper.

Triton's launcher is C code that is built for each signature, which costs a first call most of a second. It also
encodes every tensor map anew for each call, and has no clusters of CTAs that were compiled one by one.
"""

import ctypes
import struct
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import triton

from fewbits._kernels.runtime.arguments import Boxed, Number, Pointer, bits_of_number

MAPS_KEPT = 8192
_CLUSTER_DIMENSION, _PROGRAMMATIC_SERIALIZATION = 4, 6  # of CUlaunchAttributeID
_ATTRIBUTE = struct.Struct("i4x3I52x")
_CONFIG = struct.Struct("7I3Q")
_STREAM = 4  # its place among the words of a CUlaunchConfig
_MAP_BYTES = 128
_PROMOTIONS = {128: 2, 256: 3}


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int, what: str) -> None:
    if status:
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA error {status} in {what}: {(text.value or b'unknown').decode()}")


@dataclass(frozen=True, eq=False)
class _MapLayout:
    """All of a tensor map but its address. The axes go from the innermost, and the strides are bytes."""

    itemsize: int
    shape: Sequence[int]
    strides: Sequence[int]
    box: Sequence[int]
    swizzle: int
    promotion: int


@lru_cache(MAPS_KEPT)
def _tensor_map(layout: _MapLayout, address: int) -> tuple[int, Any]:
    """Where the map is, and the memory that holds it."""
    memory, rank = ctypes.create_string_buffer(2 * _MAP_BYTES), len(layout.shape)
    place = -(-ctypes.addressof(memory) // _MAP_BYTES) * _MAP_BYTES
    status = _driver().cuTensorMapEncodeTiled(
        ctypes.c_void_p(place),
        layout.itemsize.bit_length() - 1,  # unsigned integers of that size, since TMA only copies
        rank,
        ctypes.c_void_p(address),
        struct.pack(f"{rank}Q", *layout.shape),
        struct.pack(f"{rank - 1}Q", *layout.strides[1:]),
        struct.pack(f"{rank}I", *layout.box),
        struct.pack(f"{rank}I", *[1] * rank),
        0,
        layout.swizzle,
        layout.promotion,
        0,
    )
    _check(status, "cuTensorMapEncodeTiled")
    span = layout.itemsize + sum((size - 1) * step for size, step in zip(layout.shape, layout.strides, strict=True))
    if span < 128 << 10 and _driver_version() <= 13010:
        ctypes.c_uint64.from_address(place + 8).value &= ~(1 << 21)  # a fault of these drivers, as CUTLASS mends it
    return place, memory


@cache
def _driver_version() -> int:
    version = ctypes.c_int()
    _check(_driver().cuDriverGetVersion(ctypes.byref(version)), "cuDriverGetVersion")
    return version.value


def parameters(compiled: Any, arguments: Sequence[Any]) -> list[Any]:
    """A kernel's parameters in order: integers, and the `Pointer`s, `Number`s and tensor maps of each call."""
    maps = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())

    def flattened(kind: Any, value: Any) -> Iterator[Any]:
        if isinstance(kind, tuple):
            for each in zip(kind, value, strict=True):
                yield from flattened(*each)
        elif kind.startswith("tensordesc"):
            known, size = next(maps), value.base.dtype.itemsize
            strides, box, fetched = [each * size for each in value.strides], known["block_size"], 256
            if isinstance(value.base, Boxed):
                box, fetched = [value.base.rows, *box[1:]], value.base.fetched
            layout = _MapLayout(
                size, value.shape[::-1], strides[::-1], box[::-1], known["swizzle"], _PROMOTIONS[fetched]
            )
            yield from ((layout, value.base.slot), *value.shape, *value.strides)
        elif kind != "constexpr":
            yield 0 if isinstance(value, Pointer) and not value.layout.span else value

    # The last two are Triton's own scratch memory, which none of our kernels has.
    return [*flattened(tuple(compiled.src.signature.values()), arguments), 0, 0]


class DirectLauncher:
    """Holds a launch as the driver reads it, so that a call changes only a few words."""

    def __init__(
        self, compiled: Any, arguments: Sequence[Any], num_ctas: int, cluster: int, shared: int, device: int
    ) -> None:
        given, metadata = parameters(compiled, arguments), compiled.metadata
        self._pointers = [(i, each.slot) for i, each in enumerate(given) if isinstance(each, Pointer)]
        self._numbers = [(i, each.slot) for i, each in enumerate(given) if isinstance(each, Number)]
        self._maps = [(i, *each) for i, each in enumerate(given) if isinstance(each, tuple)]
        # Each parameter has a word, of which a narrower one takes the low bytes.
        self._words = (ctypes.c_int64 * len(given))(*[each if isinstance(each, int) else 0 for each in given])
        self._places = (ctypes.c_int64 * len(given))(
            *[ctypes.addressof(self._words) + 8 * i for i in range(len(given))]
        )
        attributes = [_ATTRIBUTE.pack(_CLUSTER_DIMENSION, cluster, 1, 1)] * (cluster > 1)
        attributes += [_ATTRIBUTE.pack(_PROGRAMMATIC_SERIALIZATION, 1, 0, 0)] * metadata.launch_pdl
        self._attributes = ctypes.create_string_buffer(b"".join(attributes))
        sizes = num_ctas, 1, 1, 32 * metadata.num_warps, 1, 1, shared
        config = _CONFIG.pack(*sizes, 0, ctypes.addressof(self._attributes), len(attributes))
        self._config = (ctypes.c_uint64 * (_CONFIG.size // 8)).from_buffer_copy(config)
        self._function, self._name = _function(compiled, shared, device), compiled.name
        self._launch, self._lock = _driver().cuLaunchKernelEx, threading.Lock()

    def __call__(self, stream: int, given: Sequence[Any]) -> None:
        words, places, held = self._words, self._places, []
        with self._lock:
            for i, slot in self._pointers:
                words[i] = given[slot].data_ptr()
            for i, slot in self._numbers:
                words[i] = bits_of_number(given[slot])
            for i, layout, slot in self._maps:
                places[i], memory = _tensor_map(layout, given[slot].data_ptr())
                held.append(memory)  # another thread may push it out of the cache
            self._config[_STREAM] = stream
            if status := self._launch(self._config, self._function, places, None):
                _check(status, f"the launch of {self._name}")


@cache
def _function(compiled: Any, shared: int, device: int) -> ctypes.c_void_p:
    load = triton.runtime.driver.active.utils.load_binary
    return ctypes.c_void_p(load(compiled.name, compiled.kernel, shared, device)[1])
