"""One run of a graph on the CPU, written down as its launches and PyTorch's operators, with no tensor in them.

A tensor becomes a `Place` in a numbered buffer, so that a recording keeps no weight alive and serves at any address.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.fx.node import map_aggregate

from fewbits._compat import TorchDispatchMode, pytree, schema_of
from fewbits._graph.nodes import Layout
from fewbits._graph.replay.small_operators import as_launch
from fewbits._graph.simplify import UNWRITTEN
from fewbits._kernels.cpu.jit.launch import Call, listener
from fewbits._ops.core.explain import recorder
from fewbits._ops.core.library import KERNELS

_ALIGNMENT = 64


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
    """Inputs that share a storage are one buffer, which has the number of the first and starts where that does.

    Attributes:
        offsets: Of each buffer that the run allocated, in memory of `size` bytes.
        constants: A tensor in each other buffer, at its start.
        result: What the function gave, with places for tensors.
    """

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.steps: list[Launched | Operated] = []
        self.offsets, self.size, self._sizes = dict[int, int](), 0, dict[int, int]()
        self.constants: dict[int, torch.Tensor] = {}
        self._buffers: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._count, self._runs_launches = len(inputs), True
        for number, each in enumerate(inputs):
            self._buffers.setdefault(each.untyped_storage(), (number, each.data_ptr()))
        self._inputs = [*map(self._place, inputs)]

    def run(self, function: Callable[[], Any]) -> Any:
        with self._listening():
            result = function()
        self.result = map_aggregate(result, self._place)
        self._drop_unread()
        self._share_memory()
        return result

    def suits(self, inputs: Sequence[torch.Tensor]) -> bool:
        """Whether those that shared a storage still do, as far apart."""
        return all(
            each.untyped_storage() is first.untyped_storage() and each.data_ptr() - first.data_ptr() == place.offset
            for each, place in zip(inputs, self._inputs, strict=True)
            if (first := inputs[place.buffer]) is not each and each.numel()
        )

    def _drop_unread(self) -> None:
        """Planning makes tensors that nothing reads."""
        needed, kept = {each.buffer for each in places_in(self.result)}, []
        for step in reversed(self.steps):
            if isinstance(step, Launched) or step.has_effects or any(e and e.buffer in needed for e in step.results):
                needed.update(each.buffer for each in step.places if each)
                kept.append(step)
        self.steps = kept[::-1]

    def _share_memory(self) -> None:
        """A buffer that is done with serves the next of its size, which then finds it in the cache."""
        places = [*(step.places for step in self.steps), places_in(self.result)]
        uses = [{each.buffer: None for each in step if each and each.buffer in self._sizes} for step in places]
        last = {buffer: number for number, buffers in enumerate(uses) for buffer in buffers}
        free: dict[int, list[int]] = defaultdict(list)
        for number, buffers in enumerate(uses):
            for buffer in [each for each in buffers if each not in self.offsets]:
                if not free[size := self._sizes[buffer]]:
                    free[size], self.size = [self.size], self.size + size
                self.offsets[buffer] = free[size].pop()
            for buffer in [each for each in buffers if last[each] == number]:
                free[self._sizes[buffer]].append(self.offsets[buffer])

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
        known = self._count
        results = [self._allocated(each, known) for each in pytree.tree_leaves(result)]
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

    def _allocated(self, value: Any, known: int) -> Place | None:
        """Its place, unless it lies in one of the first `known` buffers."""
        if not _has_memory(value):
            return None
        if (storage := value.untyped_storage()) not in self._buffers:
            self._sizes[self._add(value, storage.data_ptr())] = storage.nbytes() + -storage.nbytes() % _ALIGNMENT
        return self._place(value) if self._buffers[storage][0] >= known else None


def _has_memory(value: Any) -> bool:
    """Planning works on meta tensors."""
    return isinstance(value, torch.Tensor) and not value.is_meta
