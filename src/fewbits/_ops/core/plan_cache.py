"""The plans that an operation keeps."""

import threading
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass

import torch

from fewbits._kernels.problems import Plan, Strided
from fewbits._ops.core.overlap import Overlaps

CALLS_KEPT = 4096  # for each operation; a forgotten one is planned again, without compiling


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
