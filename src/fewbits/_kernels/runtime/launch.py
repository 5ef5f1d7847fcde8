"""The one launcher.

A `Launch` is described by layouts alone, so it compiles without tensors or a GPU. Triton specialises it
once. After that a call only puts addresses into a list and hands it to the compiled kernel.
"""

import re
import threading
import warnings
from collections.abc import Callable, Hashable
from functools import cache, lru_cache, partial
from typing import Any

import torch
import triton

from fewbits import _source
from fewbits._compat import (
    current_device,
    current_raw_stream,
    is_known_triton,
    kernel_parameters,
    set_source_key,
    triton_launcher,
)
from fewbits._ir import PACKED
from fewbits._kernels.problems import Access
from fewbits._kernels.runtime.arguments import Number, Pointer, bits_of_number
from fewbits._kernels.runtime.cuda_driver import DirectLauncher
from fewbits._kernels.runtime.pdl_check import Fault, pdl_faults
from fewbits._kernels.runtime.target import Target, target_of

__all__ = ["ConstexprStruct", "Launch", "Number", "Opaque", "Pointer", "stored_pointer"]

DIRECT = 90  # the target that `cuda_driver` has run on
_INTERPRETED = triton.knobs.runtime.interpret
_ANY_INT64 = (1 << 40) + 1  # Triton takes this for an int64 of which nothing is known
# Types that some target, or Triton, cannot load are read as integers.
_POINTER_TYPES = dict.fromkeys(("e4m3", "e5m2", "uint8", "bool", *PACKED), torch.uint8) | {"uint16": torch.uint16}


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


def stored_pointer(slot: int, access: Access) -> Pointer:
    """A pointer of the type that `codecs` takes for a tensor's storage."""
    dtype = _POINTER_TYPES.get(access.storage)
    return Pointer(slot, access.layout if dtype is None else access.layout._replace(dtype=dtype))


class Opaque(tuple[int, ...]):
    """Integers that the kernel gets as a tuple of int64, and that it is never compiled again for."""


class _Interned(type):
    @lru_cache(1 << 14, typed=True)  # noqa: B019
    def __call__(cls, *values: Any, **named: Any) -> Any:
        return super().__call__(*values, **named)


class ConstexprStruct(metaclass=_Interned):
    """A base for frozen dataclasses that are passed as one `constexpr`.

    Triton hands a kernel their fields as they are, and wants a `constexpr` in a shape or a static range. Those are slow
    to make, to hash and to compare, which every new row count would pay for. So the same values give the same object,
    and Triton's own lookup finds the compiled kernel by a stored hash and by identity.
    """

    _values: tuple[Any, ...]
    _hash: int

    def __init_subclass__(cls) -> None:
        cls.__eq__, cls.__hash__ = ConstexprStruct.__eq__, ConstexprStruct.__hash__  # type: ignore[method-assign]

    def __post_init__(self) -> None:
        values = tuple(self.__dict__.values())
        if not _INTERPRETED:
            self.__dict__.update({name: triton.language.constexpr(value) for name, value in self.__dict__.items()})
        self.__dict__.update(_values=values, _hash=hash(values))

    @property
    def itself(self) -> Any:
        """The struct in a form that a kernel can pass on, which one taken from a tuple is not."""
        return self if _INTERPRETED else triton.language.constexpr(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._values == other._values

    def __hash__(self) -> int:
        return self._hash


class Launch:
    """A kernel with its grid and arguments.

    Args:
        kernel: A Triton or Gluon kernel, whose argument `PDL`, if it has one, goes to `pdl_wait`.
        num_ctas: The size of its one-dimensional grid.
        arguments: Values by name. A `Pointer`, a tensor descriptor based on one, or a tuple of `Pointer`s or of
            `Number`s is filled in at each call.
        pdl: What `pdl_mode` gives.
        cluster: How many neighbouring CTAs can reach each other's shared memory. Only on Hopper.
        own_memory: Bytes of shared memory that follow Triton's, from a multiple of 1024. Only on Hopper.
        options: Triton's compile options, such as `num_warps`.
    """

    def __init__(
        self,
        kernel: Any,
        num_ctas: int,
        arguments: dict[str, Any],
        pdl: str,
        cluster: int = 1,
        own_memory: int = 0,
        **options: Any,
    ) -> None:
        self.kernel, self.num_ctas, self.pdl, self.cluster = kernel, num_ctas, pdl, cluster
        self.own_memory, self.steady = own_memory, frozenset[int]()
        self.options = {"enable_fp_fusion": True} | options  # Triton's default depends on its version
        self.arguments: list[Any] = [pdl if name == "PDL" else arguments[name] for name in kernel.arg_names]
        self._launcher: Callable[[int, tuple[Any, ...]], None] | None = None

    def reading_early(self, steady: frozenset[int]) -> "Launch":
        """Takes the slots of the tensors that no running kernel writes, which may be read before the wait."""
        self.steady = steady
        return self

    @property
    def variant(self) -> Hashable:
        """Launches that differ in this are compiled apart. So are some others, for their integers and pointers."""
        return self.kernel.fn, self.pdl, *[each for each in self.arguments if isinstance(each, ConstexprStruct)]

    def compile(self) -> Any:
        """The kernel compiled for the current device of Triton's active driver.

        It is launched early only if its PTX shows that it waits before it touches memory.
        """
        _stamp(self.kernel)
        arguments = [(_ANY_INT64,) * len(v) if _tuple_of(Number, v) or type(v) is Opaque else v for v in self.arguments]
        warmup = partial(self.kernel.warmup, *arguments, grid=(self.num_ctas,), **self.options)
        if self.pdl != "off":
            compiled = warmup(launch_pdl=True)
            if not (faults := self.pdl_faults(compiled)):
                return compiled
            warnings.warn(f"{compiled.name} runs without dependent launch: {faults[0]}", RuntimeWarning, stacklevel=1)
        return warmup()

    def pdl_faults(self, compiled: Any) -> list[Fault]:
        given = enumerate(kernel_parameters(compiled, self.arguments)) if self.steady else ()
        slots = {number: value.slot for number, (value, _) in given if isinstance(value, Pointer)}
        steady = frozenset([number for number, slot in slots.items() if slot in self.steady])
        return _faults(compiled, steady, frozenset(slots) - steady)

    def shared_bytes(self, compiled: Any) -> int:
        tritons: int = compiled.metadata.shared
        return -(-tritons // 1024) * 1024 + self.own_memory if self.own_memory else tritons

    def check(self, compiled: Any, target: Target) -> None:
        """Triton decides a kernel's shared memory and its operands' layouts, so a planner can only expect them."""
        if (needed := self.shared_bytes(compiled)) > target.shared_memory:
            cause = f"needs {needed:,} bytes of shared memory, and this GPU has {target.shared_memory:,}"
        elif target.vendor == "cuda" and _counts_terms_twice(compiled):
            cause = f"is one whose products Triton {triton.__version__} gets wrong"
        else:
            return
        remedy = "fb.options(backend='reference') runs the call in plain PyTorch"
        raise NotImplementedError(f"this call's kernel, {compiled.name}, {cause}; {remedy}")

    def __call__(self, *given: Any) -> None:
        if _INTERPRETED:
            self._interpret(given)
            return
        device = given[0].get_device()
        if device == current_device():
            self._launch(device, given)
        else:
            with torch.cuda.device(device):
                self._launch(device, given)

    def _launch(self, device: int, given: tuple[Any, ...]) -> None:
        if not _thread.has_context:  # a new thread has none until its first CUDA call, and TMA descriptors need one
            torch.cuda.set_device(device)
            _thread.has_context = True
        if self._launcher is None:
            compiled = self.compile()
            self.check(compiled, target_of(torch.device("cuda", device)))
            if compiled.metadata.target.arch == DIRECT and is_known_triton():
                shared = self.shared_bytes(compiled)
                self._launcher = DirectLauncher(compiled, self.arguments, self.num_ctas, self.cluster, shared, device)
            else:
                self._launcher = _TritonLauncher(compiled, self.arguments, self.num_ctas)
        self._launcher(current_raw_stream(device), given)

    def _interpret(self, given: tuple[Any, ...]) -> None:
        def filled(value: Any) -> Any:
            if isinstance(value, Pointer):
                return given[value.slot].detach().view(value.dtype) if value.layout.span else torch.empty(0)
            if isinstance(value, Number):
                return bits_of_number(given[value.slot])
            return tuple(map(filled, value)) if type(value) in (tuple, Opaque) else value

        self.kernel[(self.num_ctas,)](*map(filled, self.arguments))


class _TritonLauncher:
    def __init__(self, compiled: Any, arguments: list[Any], num_ctas: int) -> None:
        placed = list(enumerate(arguments))
        self._pointers = [(i, value.slot) for i, value in placed if isinstance(value, Pointer) and value.layout.span]
        self._pointer_tuples = [(i, [p.slot for p in value]) for i, value in placed if _tuple_of(Pointer, value)]
        self._number_tuples = [(i, [n.slot for n in value]) for i, value in placed if _tuple_of(Number, value)]
        self._template = [0 if isinstance(v, Pointer) else tuple(v) if type(v) is Opaque else v for v in arguments]
        self._launch = triton_launcher(compiled, num_ctas)

    def __call__(self, stream: int, given: tuple[Any, ...]) -> None:
        arguments = self._template.copy()
        for i, slot in self._pointers:
            arguments[i] = given[slot].data_ptr()
        for i, slots in self._pointer_tuples:
            arguments[i] = tuple([given[slot].data_ptr() for slot in slots])
        for i, slots in self._number_tuples:
            arguments[i] = tuple([bits_of_number(given[slot]) for slot in slots])
        self._launch(stream, arguments)


def _stamp(kernel: Any) -> None:
    """Replaces Triton's key for the kernel's source.

    That lacks a constant's properties, so after an upgrade a new plan could launch an old kernel. In Triton 3.6 it also
    depends on what the process has compiled before. A backend is imported when it is first used, and the files may have
    been replaced by then. So both digests count.
    """
    set_source_key(kernel, _source.IMPORTED, _source.digest)


def _tuple_of(kind: type, value: Any) -> bool:
    return type(value) is tuple and len(value) > 0 and isinstance(value[0], kind)


@cache
def _counts_terms_twice(compiled: Any) -> bool:
    """Four threads share a row of an `mma.sync`'s first operand. Their runs must not be longer than the row."""
    operands = re.findall(r"tt\.dot [^:]*: tensor<\d+x(\d+)x[^>]*kWidth = (\d+)", compiled.asm["ttgir"])
    return any(4 * int(run) > int(row) for row, run in operands)


@cache
def _faults(compiled: Any, steady: frozenset[int], others: frozenset[int]) -> list[Fault]:
    return pdl_faults(compiled.asm["ptx"], steady, others)
