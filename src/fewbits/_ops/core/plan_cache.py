"""What an operation keeps for each set of layouts: its plan, and the checks that `out` overlaps nothing."""

import threading
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fewbits._kernels.problems import Plan, Strided

CALLS_KEPT = 4096  # for each operation; a forgotten one is planned again, without compiling


class Overlaps:
    """Refuses an `out` that shares memory with itself, an input or another output. A call checks only addresses."""

    def __init__(self, names: Sequence[str], inputs: Sequence[Strided | None], outputs: Sequence[Strided]) -> None:
        for name, layout in zip(names[len(inputs) :], outputs, strict=True):
            _check_distinct_elements(name, layout)
        self._names = names
        extents = [(i, t.span * t.dtype.itemsize) for i, t in enumerate([*inputs, *outputs]) if t and t.span]
        self._outputs = [(*extents[n], extents[:n]) for n in range(len(extents)) if extents[n][0] >= len(inputs)]

    def check(self, tensors: Sequence[Any]) -> None:
        for i, size, earlier in self._outputs:
            start = tensors[i].data_ptr()
            for j, other_size in earlier:
                if -size < start - tensors[j].data_ptr() < other_size:
                    name, other = self._names[i], self._names[j]
                    raise ValueError(f"{name} overlaps {other}; it must lie outside the memory that {other} spans")


def _check_distinct_elements(name: str, layout: Strided) -> None:
    reach = 1
    for stride, size in sorted(zip(layout.strides, layout.shape, strict=True)):
        if size > 1 and stride < reach and layout.span:
            raise ValueError(
                f"{name} has strides {layout.strides}, so it overlaps itself; each element needs its own memory"
            )
        reach += (size - 1) * stride


@dataclass(slots=True)
class Prepared:
    plan: Plan
    device: torch.device
    outputs: list[Strided]
    overlaps: Overlaps | None  # if the caller gives the outputs
    is_used: bool = False  # whether it was found since it was last passed over for eviction


class PlanCache:
    """Evicts one plan at a time, by the clock algorithm. So a hit is `find` and setting `is_used`, with no lock."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, Prepared] = {}
        self._clock: deque[Hashable] = deque()
        self._lock = threading.Lock()
        self.find = self._entries.get

    def add(self, key: Hashable, prepared: Prepared) -> None:
        with self._lock:
            if key in self._entries:  # another thread was quicker
                return
            spared = 0  # at most once round, since other threads go on setting `is_used`
            while len(self._clock) >= CALLS_KEPT:
                entry = self._entries[self._clock[0]]
                if entry.is_used and spared < len(self._clock):
                    entry.is_used, spared = False, spared + 1
                    self._clock.rotate(-1)
                else:
                    del self._entries[self._clock.popleft()]
            self._entries[key] = prepared
            self._clock.append(key)
