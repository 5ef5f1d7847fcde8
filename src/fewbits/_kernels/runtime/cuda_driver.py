"""Launching a compiled kernel through the CUDA driver itself, on Hopper.

Triton's launcher is C code that is built for each signature, which costs a first call most of a second. It also
encodes every tensor map anew for each call, and has no clusters of CTAs that were compiled one by one.

`cuda-bindings` makes the driver's structures. The launch itself goes through ctypes, since the bindings would pack
every parameter again at each call.
"""

import ctypes
import threading
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from fewbits._compat import kernel_parameters, load_function
from fewbits._kernels.runtime.arguments import Boxed, Number, Pointer, bits_of_number

MAPS_KEPT = 8192


@cache
def _cuda() -> Any:
    """It comes with a CUDA build of PyTorch, and with no other."""
    from cuda.bindings import driver

    return driver


@cache
def _launch_kernel() -> Any:
    return ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx


def _checked(what: str, status: int, result: Any = None) -> Any:
    if status:
        text = _cuda().cuGetErrorString(_cuda().CUresult(status))[1] or b"unknown"
        raise RuntimeError(f"CUDA error {int(status)} in {what}: {text.decode()}")
    return result


class MapLayout(NamedTuple):
    """All of a tensor map but its address. The axes go from the innermost, and the strides are bytes."""

    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int
    fetched: int  # the bytes that L2 fetches at once


class _MapEncoder:
    """It is hashed by identity, which is quicker than its layout."""

    def __init__(self, layout: MapLayout) -> None:
        cuda, rank = _cuda(), len(layout.shape)
        # Unsigned integers of that size, since TMA only copies.
        self._type = getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * layout.itemsize}"), rank
        self._rest = (
            [cuda.cuuint64_t(size) for size in layout.shape],
            [cuda.cuuint64_t(stride) for stride in layout.strides[1:]],
            [cuda.cuuint32_t(size) for size in layout.box],
            [cuda.cuuint32_t(1)] * rank,
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cuda.CUtensorMapSwizzle(layout.swizzle),
            getattr(cuda.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{layout.fetched}B"),
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        span = layout.itemsize + sum((size - 1) * step for size, step in zip(layout.shape, layout.strides, strict=True))
        self._needs_mending = span < 128 << 10 and _driver_version() <= 13010

    def encode(self, address: int) -> tuple[int, Any]:
        """Where the map is, and the object that holds it."""
        encoded = _checked("cuTensorMapEncodeTiled", *_cuda().cuTensorMapEncodeTiled(*self._type, address, *self._rest))
        if self._needs_mending:  # a fault of these drivers, as CUTLASS mends it
            ctypes.c_uint64.from_address(encoded.getPtr() + 8).value &= ~(1 << 21)
        return encoded.getPtr(), encoded


_encoder = lru_cache(MAPS_KEPT)(_MapEncoder)
_tensor_map = lru_cache(MAPS_KEPT)(_MapEncoder.encode)


@cache
def _driver_version() -> int:
    return _checked("cuDriverGetVersion", *_cuda().cuDriverGetVersion())


def parameters(compiled: Any, arguments: Sequence[Any]) -> list[Any]:
    """A kernel's parameters in order: integers, the `Pointer`s and `Number`s of each call, and layouts with slots."""
    return [
        _tensor_map_of(value, known) if known else 0 if isinstance(value, Pointer) and not value.layout.span else value
        for value, known in kernel_parameters(compiled, arguments)
    ]


def _tensor_map_of(descriptor: Any, known: dict[str, Any]) -> tuple[MapLayout, int]:
    base, box, fetched = descriptor.base, known["block_size"], 256
    if isinstance(base, Boxed):
        box, fetched = [base.rows, *box[1:]], base.fetched
    axes = descriptor.shape, [each * base.dtype.itemsize for each in descriptor.strides], box
    shape, strides, box = (tuple(each[::-1]) for each in axes)
    return MapLayout(base.dtype.itemsize, shape, strides, box, known["swizzle"], fetched), base.slot


@cache
def _attributes(cluster: int, launches_early: bool) -> list[Any]:
    cuda, found = _cuda(), []
    if cluster > 1:
        found.append(each := cuda.CUlaunchAttribute())
        each.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        each.value.clusterDim.x, each.value.clusterDim.y, each.value.clusterDim.z = cluster, 1, 1
    if launches_early:
        found.append(each := cuda.CUlaunchAttribute())
        each.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        each.value.programmaticStreamSerializationAllowed = 1
    return found


class DirectLauncher:
    """Holds a launch as the driver reads it, so that a call changes only a few words."""

    def __init__(
        self, compiled: Any, arguments: Sequence[Any], num_ctas: int, cluster: int, shared: int, device: int
    ) -> None:
        given, metadata = parameters(compiled, arguments), compiled.metadata
        self._pointers = [(i, each.slot) for i, each in enumerate(given) if isinstance(each, Pointer)]
        self._numbers = [(i, each.slot) for i, each in enumerate(given) if isinstance(each, Number)]
        self._maps = [(i, _encoder(each[0]), each[1]) for i, each in enumerate(given) if isinstance(each, tuple)]
        # Each parameter has a word, of which a narrower one takes the low bytes.
        self._words = (ctypes.c_int64 * len(given))(*[each if isinstance(each, int) else 0 for each in given])
        first = ctypes.addressof(self._words)
        self._addresses = (ctypes.c_int64 * len(given))(*range(first, first + 8 * len(given), 8))
        config = self._config = _cuda().CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = num_ctas, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = 32 * metadata.num_warps, 1, 1
        config.attrs = attributes = _attributes(cluster, bool(metadata.launch_pdl))
        config.sharedMemBytes, config.numAttrs = shared, len(attributes)
        self._stream, self._config_address = 0, ctypes.c_void_p(config.getPtr())
        self._function, self._name = _function(compiled, shared, device), compiled.name
        self._launch, self._lock = _launch_kernel(), threading.Lock()

    def __call__(self, stream: int, given: Sequence[Any]) -> None:
        words, addresses, held = self._words, self._addresses, []
        with self._lock:
            for i, slot in self._pointers:
                words[i] = given[slot].data_ptr()
            for i, slot in self._numbers:
                words[i] = bits_of_number(given[slot])
            for i, encoder, slot in self._maps:
                addresses[i], memory = _tensor_map(encoder, given[slot].data_ptr())
                held.append(memory)  # another thread may push it out of the cache
            if stream != self._stream:
                self._config.hStream = self._stream = stream
            if status := self._launch(self._config_address, self._function, addresses, None):
                _checked(f"the launch of {self._name}", status)


@cache
def _function(compiled: Any, shared: int, device: int) -> ctypes.c_void_p:
    return ctypes.c_void_p(load_function(compiled, shared, device))
