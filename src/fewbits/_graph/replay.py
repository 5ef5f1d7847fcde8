"""What a CUDA graph is to a GPU: a graph's launches on the CPU, recorded once and then run with no Python between them.

Operators of PyTorch's that are left, such as the lookup of a token, run between chains of launches.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.fx.node import map_aggregate

from fewbits._compat import pytree
from fewbits._graph.runner import Runner
from fewbits._ops.core.backends import backend_for
from fewbits._options import Settings, state

if TYPE_CHECKING:
    from fewbits._graph.recording import Place, Recording

_ALIGNMENT = 64


class Replay:
    """A result lies in memory that the next run writes again."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._recording: Recording | None = None
        self._offsets, self._size = dict[int, int](), 0

    @staticmethod
    def serves(runner: Runner) -> bool:
        devices = {each.device for each in runner.inputs.values()}
        return devices == {torch.device("cpu")} and backend_for(*devices, Settings.parse(state.text).backend) == "cpu"

    def bound(self, inputs: Sequence[torch.Tensor]) -> Callable[[], Any]:
        """What runs the graph on these tensors. It holds the scratch memory, which goes when it does."""
        from fewbits._graph.recording import Recording  # which imports LLVM
        from fewbits._kernels.cpu.jit import threads

        by_workers: dict[int, Callable[[], Any]] = {}

        def run() -> Any:
            if (workers := threads.available()) not in by_workers:
                if self._recording is None or not _lie_alike(self._recording, inputs):
                    result = (recording := Recording(inputs)).run(partial(self._runner, inputs))
                    (self._offsets, self._size), self._recording = _share_memory(recording), recording
                    return result
                by_workers[workers] = _Bound(self._recording, inputs, self._offsets, self._size, workers)
            return by_workers[workers]()

        return run


def _lie_alike(recording: "Recording", inputs: Sequence[torch.Tensor]) -> bool:
    """Whether those that shared a storage still do, as far apart."""
    return all(
        each is inputs[first]
        or not each.numel()
        or (
            each.data_ptr() - inputs[first].data_ptr() == gap
            and each.untyped_storage() is inputs[first].untyped_storage()
        )
        for each, (first, gap) in zip(inputs, recording.origins, strict=True)
    )


def _share_memory(recording: "Recording") -> tuple[dict[int, int], int]:
    """An offset for each buffer, and the bytes of all. One that is done with serves the next of its size, in cache."""
    uses = [[each.buffer for each in step.places if each] for step in recording.steps]
    uses.append([each.buffer for each in pytree.tree_leaves(recording.result) if hasattr(each, "buffer")])
    last = {buffer: number for number, buffers in enumerate(uses) for buffer in buffers}
    offsets, size, free = dict[int, int](), 0, defaultdict(list)
    for number, buffers in enumerate(uses):
        own = {
            each: recording.sizes[each] + -recording.sizes[each] % _ALIGNMENT
            for each in buffers
            if each in recording.sizes
        }
        for buffer, needed in own.items():
            if buffer not in offsets:
                offsets[buffer], size = (free[needed].pop(), size) if free[needed] else (size, size + needed)
        for buffer, needed in own.items():
            if last[buffer] == number:
                free[needed].append(offsets[buffer])
    return offsets, size


class _Bound:
    def __init__(
        self, recording: "Recording", inputs: Sequence[torch.Tensor], offsets: dict[int, int], size: int, workers: int
    ) -> None:
        from fewbits._graph.recording import Launched, Place
        from fewbits._kernels.cpu.jit.chain import Chain, scratch_size

        calls = [step.call for step in recording.steps if isinstance(step, Launched)]
        memory = torch.empty(size + scratch_size(calls, workers), dtype=torch.uint8, device="cpu")
        self._owners = owners = dict(enumerate(inputs)) | recording.constants | dict.fromkeys(offsets, memory)
        starts = {buffer: owner.data_ptr() + offsets.get(buffer, 0) for buffer, owner in owners.items()}

        def tensor(place: "Place | Any") -> Any:
            if not isinstance(place, Place):
                return place
            (shape, strides, dtype, device), storage = place.layout, owners[place.buffer].untyped_storage()
            offset = max(starts[place.buffer] + place.offset - storage.data_ptr(), 0) // dtype.itemsize
            return torch.empty(0, dtype=dtype, device=device).set_(storage, offset, shape, strides)

        self._steps: list[Callable[[], None]] = []
        for is_launch, group in itertools.groupby(recording.steps, lambda step: isinstance(step, Launched)):
            steps: list[Any] = list(group)
            if is_launch:
                jobs = [(call, [starts[e.buffer] + e.offset if e else 0 for e in places]) for call, places in steps]
                self._steps.append(partial(Chain(jobs, memory.data_ptr() + size, workers), (recording, owners, memory)))
            else:
                self._steps += [
                    partial(_operate, e.operator, *map_aggregate((*e.arguments, e.results), tensor)) for e in steps
                ]
        self._result = map_aggregate(recording.result, tensor)

    def __call__(self) -> Any:
        for step in self._steps:
            step()
        return self._result


def _operate(operator: Any, args: Any, kwargs: Any, targets: Sequence[Any]) -> None:
    result = operator(*args, **kwargs)
    for target, each in zip(
        targets, (result,) if type(result) is torch.Tensor else pytree.tree_leaves(result), strict=True
    ):
        if target is not None:
            target.copy_(each)
