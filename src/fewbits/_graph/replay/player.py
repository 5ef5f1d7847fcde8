"""A recording at the addresses of some inputs, with memory for all that it computes."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx.node import map_aggregate

from fewbits._compat import pytree
from fewbits._graph.replay.recording import Launched, Place, Recording
from fewbits._kernels.cpu.jit.chain import Chain, scratch_size


class Player:
    def __init__(self, recording: Recording, inputs: Sequence[torch.Tensor], workers: int) -> None:
        calls = [step.call for step in recording.steps if isinstance(step, Launched)]
        memory = torch.empty(recording.size + scratch_size(calls, workers), dtype=torch.uint8, device="cpu")
        tensors = dict(enumerate(inputs)) | recording.constants | dict.fromkeys(recording.offsets, memory)
        self._storages = {buffer: each.untyped_storage() for buffer, each in tensors.items()}
        self._starts = {buffer: each.data_ptr() + recording.offsets.get(buffer, 0) for buffer, each in tensors.items()}
        self._steps: list[Callable[[], None]] = []
        for are_launches, group in itertools.groupby(recording.steps, lambda step: isinstance(step, Launched)):
            steps: list[Any] = list(group)
            if are_launches:
                jobs = [(call, [*map(self._address, places)]) for call, places in steps]
                chain = Chain(jobs, memory.data_ptr() + recording.size, workers)
                self._steps.append(partial(chain, (calls, self._storages, memory)))
                continue
            for step in steps:
                given = map_aggregate((*step.arguments, step.results), self._tensor)
                self._steps.append(partial(_operate, step.operator, *given))
        self._result = map_aggregate(recording.result, self._tensor)

    def _address(self, place: Place | None) -> int:
        return 0 if place is None else self._starts[place.buffer] + place.offset

    def _tensor(self, value: Any) -> Any:
        if not isinstance(value, Place):
            return value
        (shape, strides, dtype, device), storage = value.layout, self._storages[value.buffer]
        offset = (self._address(value) - storage.data_ptr()) // dtype.itemsize if shape.numel() else 0
        return torch.empty(0, dtype=dtype, device=device).set_(storage, offset, shape, strides)

    def __call__(self) -> Any:
        for step in self._steps:
            step()
        return self._result


def _operate(operator: Any, args: Any, kwargs: Any, targets: Sequence[Any]) -> None:
    result = operator(*args, **kwargs)
    results = (result,) if type(result) is torch.Tensor else pytree.tree_leaves(result)
    for target, each in zip(targets, results, strict=True):
        if target is not None:
            target.copy_(each)
