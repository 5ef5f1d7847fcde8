"""The traced steps of a model and their CUDA graphs, which are kept from one `generate` to the next."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fewbits._compat import foreach_add_
from fewbits._graph import Runner, Untraceable
from fewbits._options import state
from fewbits.integrations._generation.cache import POSITION, WINDOW_POSITION, Memory, is_lasting
from fewbits.integrations._generation.snapshot import Snapshot, Watch
from fewbits.integrations._generation.tracing import POSITION_IDS, StepShape, trace_step

MOST_STEPS = 48
MOST_ADDRESSES = 2  # of the cache, for which a step keeps a graph
# A capture claims the device's generator as it begins. Whatever draws random numbers holds this too.
GENERATOR = threading.RLock()


class Step:
    """Attributes:
    own: Its small inputs, such as the tokens, which the caller fills in.
    """

    def __init__(self, runner: Runner, shape: StepShape) -> None:
        self.runner, self.shape = runner, shape
        own = {key: each for key, each in runner.inputs.items() if not isinstance(key, int) and not is_lasting(key)}
        with torch.inference_mode(False):  # the next call may be outside it
            self.own: dict[Any, torch.Tensor] = {key: each.empty().zero_() for key, each in own.items()}
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, torch.Tensor] | None] = {}  # None until the second run
        self.failure: str | None = None  # why it could not be captured

    def bound(self, tensors: list[torch.Tensor], memory: Memory) -> Callable[[], torch.Tensor]:
        keys: Any = self.runner.inputs
        inputs = [tensors[k] if isinstance(k, int) else memory[k] if is_lasting(k) else self.own[k] for k in keys]
        counts = [
            memory[POSITION],
            memory[WINDOW_POSITION],
            *([self.own[POSITION_IDS]] if POSITION_IDS in keys else []),
        ]

        def run() -> torch.Tensor:
            logits = self.runner(inputs)
            if self.shape.tokens == 1:
                foreach_add_(counts, 1)
            return logits

        return run


class Steps:
    """Those that one call at a time may use."""

    def __init__(self) -> None:
        self._steps: dict[StepShape, Step | str] = {}  # or why there is none; the last used is last
        self._watch: Watch | None = None
        self._description, self._options = list[Any](), ""
        self._addresses: list[int] = []
        self._stream: Any = None  # on which graphs are captured
        self._idle: Any = None  # an event after the last call's work

    def begin(self, model: Any) -> list[torch.Tensor]:
        """Forgets what no longer holds, and gives the model's tensors. A change in place needs nothing."""
        if self._watch is None or (tensors := self._watch.tensors()) is None or self._options != state.text:
            snapshot = Snapshot(model)
            if (snapshot.description, state.text) != (self._description, self._options):
                self._steps.clear()
            tensors, self._description, self._options = snapshot.tensors, snapshot.description, state.text
            self._watch = Watch(snapshot)
        if self._watch.refusal:
            raise Untraceable(self._watch.refusal)
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        if addresses != self._addresses:
            for step in self._all():
                step.graphs.clear()
        self._addresses = addresses
        if self._idle is not None:
            self._idle.wait()
        return tensors

    def end(self, device: torch.device) -> None:
        self._idle = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def _all(self) -> list[Step]:
        return [step for step in self._steps.values() if isinstance(step, Step)]

    def get(self, model: Any, tensors: list[torch.Tensor], shape: StepShape, arguments: dict[str, Any]) -> Step:
        if (step := self._steps.pop(shape, None)) is None:
            try:
                step = Step(trace_step(model, tensors, shape, arguments), shape)
            except Untraceable as reason:
                step = str(reason)
        self._steps[shape] = step
        if len(self._steps) > MOST_STEPS:
            del self._steps[next(iter(self._steps))]
        if isinstance(step, str):
            raise Untraceable(step)
        return step

    def run(self, step: Step, address: int, bound: Callable[[], Callable[[], torch.Tensor]]) -> torch.Tensor:
        """The first run at an address is a plain one, which also loads the kernels. The second is captured."""
        if address not in step.graphs or step.failure:
            logits = bound()()
            if logits.is_cuda:
                step.graphs = dict([*step.graphs.items()][1 - MOST_ADDRESSES :]) | {address: None}
            return logits
        try:
            graph, logits = step.graphs[address] = step.graphs[address] or self._capture(bound())
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # one of PyTorch's operators waits for the device
            step.failure = str(error).partition("\n")[0]
            return bound()()
        graph.replay()
        return logits

    def _capture(self, function: Callable[[], torch.Tensor]) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
        """All graphs share their scratch memory, since each one's result is read before the next runs."""
        others = [each[0] for step in self._all() for each in step.graphs.values() if each]
        graph, device = torch.cuda.CUDAGraph(), torch.cuda.current_device()
        if self._stream is None or self._stream.device_index != device:
            self._stream = torch.cuda.Stream()
        generator = torch.cuda.default_generators[device]
        with torch.cuda.stream(self._stream):
            torch.cuda.current_blas_handle()  # which cannot be made during a capture
            with GENERATOR:  # the capture gets a copy of its state, so that other threads can go on drawing
                own = generator.graphsafe_get_state()
                try:
                    generator.graphsafe_set_state(generator.clone_state())
                    graph.capture_begin(others[0].pool() if others else None, capture_error_mode="relaxed")
                finally:
                    generator.graphsafe_set_state(own)
            try:
                result = function()
            finally:
                graph.capture_end()
        return graph, result


_idle: weakref.WeakKeyDictionary[torch.nn.Module, list[Steps]] = weakref.WeakKeyDictionary()


@contextmanager
def steps_of(model: Any, device: torch.device) -> Iterator[Steps]:
    """Calls that overlap, in threads or one within another, each have their own."""
    idle = _idle.setdefault(model, [])
    try:
        steps = idle.pop()
    except IndexError:
        steps = Steps()
    try:
        yield steps
    finally:
        steps.end(device)
        idle.append(steps)
