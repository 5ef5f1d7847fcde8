"""One run of a graph on the CPU, written down as its launches and PyTorch's operators, with no tensor in them.

A tensor becomes a `Place` in a numbered buffer, so that a recording keeps no weight alive and serves at any address.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.fx.node import map_aggregate

from fewbits._compat import TorchDispatchMode, pytree, schema_of
from fewbits._graph.nodes import Layout
from fewbits._graph.simplify import UNWRITTEN
from fewbits._graph.small_operators import as_launch
from fewbits._kernels.cpu.jit.launch import Call, listener
from fewbits._ops.core.explain import recorder
from fewbits._ops.core.library import KERNELS


class Place:
    """It is no tuple, so that it stays whole among nested arguments."""

    __slots__ = ("buffer", "layout", "offset")

    def __init__(self, buffer: int, offset: int, layout: Layout) -> None:
        self.buffer, self.offset, self.layout = buffer, offset, layout  # the offset is in bytes


class Launched(NamedTuple):
    call: Call
    places: list[Place | None]


class Operated(NamedTuple):
    operator: Any
    arguments: Any  # by position and by name
    results: list[Place | None]  # for those of its results that are new tensors
    places: list[Place]  # all of them
    has_effects: bool  # besides those results


def places_in(nested: Any) -> list[Place]:
    leaves: list[Any] = []
    map_aggregate(nested, leaves.append)
    return [each for each in leaves if isinstance(each, Place)]


class Recording(TorchDispatchMode):
    """Attributes:
    origins: For each input, the first input in the same storage, and how many bytes after that one it starts.
        That first one's number is their buffer's, whose offsets count from it.
    sizes: The bytes of each buffer that the run allocated.
    constants: A tensor in each other buffer, from which its offsets count.
    result: What the function gave, with places for tensors.
    """

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.steps: list[Launched | Operated] = []
        self.sizes: dict[int, int] = {}
        self.constants: dict[int, torch.Tensor] = {}
        self._buffers: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._count, self._runs_launches = len(inputs), True
        for number, each in enumerate(inputs):
            self._buffers.setdefault(each.untyped_storage(), (number, each.data_ptr()))
        self.origins = [(place.buffer, place.offset) for place in map(self._place, inputs)]

    def run(self, function: Callable[[], Any]) -> Any:
        with self._listening():
            result = function()
        self.result = map_aggregate(result, self._place)
        needed, kept = {each.buffer for each in places_in(self.result)}, []
        for step in reversed(self.steps):  # planning makes tensors that nothing reads
            if isinstance(step, Launched) or step.has_effects or any(e and e.buffer in needed for e in step.results):
                needed.update(each.buffer for each in step.places if each)
                kept.append(step)
        self.steps = kept[::-1]
        return result

    @contextmanager
    def _listening(self) -> Iterator[None]:
        listener.hear, recorder.modes = self._launch, 1
        try:
            with self:
                yield
        finally:
            listener.hear, recorder.modes = None, 0

    def _place(self, value: Any) -> Any:
        if not _has_memory(value):
            return value
        if value.untyped_storage() not in self._buffers:
            self.constants[self._add(value, value.data_ptr())] = value
        number, start = self._buffers[value.untyped_storage()]
        return Place(number, value.data_ptr() - start if value.numel() else 0, Layout.of(value))

    def _add(self, tensor: torch.Tensor, start: int) -> int:
        self._buffers[tensor.untyped_storage()], self._count = (self._count, start), self._count + 1
        return self._count - 1

    def _launch(self, call: Call, tensors: Sequence[Any]) -> bool:
        self.steps.append(Launched(call, [*map(self._place, tensors)]))
        return self._runs_launches

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in KERNELS:
            with self:
                return KERNELS[op](*args, **kwargs)
        arguments = map_aggregate((args, kwargs), self._place)
        listener.hear = None  # another library's operator may call ours, and will again when it is replayed
        try:
            result = op(*args, **kwargs)
        finally:
            listener.hear = self._launch
        results = [self._allocated(each) for each in pytree.tree_leaves(result)]
        has_effects = result is None or (schema_of(op).is_mutable and torch.Tag.inplace_view not in op.tags)
        if op.overloadpacket in UNWRITTEN or not (has_effects or any(results)):  # it allocates, or gives a view
            return result
        if launch := as_launch(op, args, kwargs, result):
            self._runs_launches = False  # PyTorch has just written the same bits
            launch()
            self._runs_launches = True
        else:
            self.steps.append(Operated(op, arguments, results, places_in((arguments, results)), has_effects))
        return result

    def _allocated(self, value: Any) -> Place | None:
        if not _has_memory(value) or (storage := value.untyped_storage()) in self._buffers:
            return None
        self.sizes[self._add(value, storage.data_ptr())] = storage.nbytes()
        return self._place(value)


def _has_memory(value: Any) -> bool:
    """Planning works on meta tensors."""
    return isinstance(value, torch.Tensor) and not value.is_meta
