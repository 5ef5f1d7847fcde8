"""The traced steps of a model and their CUDA graphs, which are kept from one `generate` to the next."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from fewbits._compat import abandon_capture, foreach_add_
from fewbits._graph import Replay, Runner, Untraceable
from fewbits._options import state
from fewbits.integrations._generation.cache import POSITION, WINDOW_POSITION, Memory, is_lasting
from fewbits.integrations._generation.snapshot import Snapshot, Watch
from fewbits.integrations._generation.tracing import POSITION_IDS, StepShape, trace_step

MOST_STEPS = 48
MOST_ADDRESSES = 2  # of the cache, for which a step keeps a graph
# One capture runs at a time. It claims the device's generator as it begins, so whatever draws holds this too.
GENERATOR = threading.RLock()


class Changed(Exception):
    """The model is not as it was, so the call must start again."""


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
        self.failure = runner.why_not_captured
        self.replay = Replay(runner) if Replay.serves(runner) else None

    def bound(self, tensors: list[torch.Tensor], memory: Memory) -> Callable[[], torch.Tensor]:
        keys: Any = self.runner.inputs
        inputs = [tensors[k] if isinstance(k, int) else memory[k] if is_lasting(k) else self.own[k] for k in keys]
        counts = [
            memory[POSITION],
            memory[WINDOW_POSITION],
            *([self.own[POSITION_IDS]] if POSITION_IDS in keys else []),
        ]

        forward = self.replay.bound(inputs) if self.replay else partial(self.runner, inputs)

        def run() -> torch.Tensor:
            logits = forward()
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
        self._unverified: Any = None  # the model, while it is only taken to be as it was
        self._idle: Any = None  # an event after the last call's work

    def begin(self, model: Any) -> list[torch.Tensor]:
        """The model's tensors. Looking it over takes milliseconds, so that waits for `verify` wherever it can.

        Until then only graphs are replayed, which read memory that is known to be alive, and write only their own.
        """
        if self._idle is not None:
            self._idle.wait()
        tensors = self._watch.alive() if self._watch and not self._watch.refusal else None
        self._unverified = model
        return self.renew(model) if tensors is None or self._options != state.text else tensors

    def renew(self, model: Any) -> list[torch.Tensor]:
        """`begin` and `verify`, for a call that has gone too far to start again."""
        self._unverified = model
        tensors, _ = self._look()
        if self._watch and self._watch.refusal:
            raise Untraceable(self._watch.refusal)
        return tensors

    @property
    def has_user_code(self) -> bool:
        return self._watch is not None and self._watch.has_user_code

    def verify(self) -> None:
        """Call this before anything comes of a step."""
        if self._unverified is not None and self._look()[1]:
            raise Changed

    def _look(self) -> tuple[list[torch.Tensor], bool]:
        """Forgets what no longer holds, and says whether there was any. A change of values needs nothing."""
        model, self._unverified, is_stale = self._unverified, None, False
        if self._watch is None or (tensors := self._watch.tensors()) is None or self._options != state.text:
            snapshot = Snapshot(model)
            if is_stale := (snapshot.description, state.text) != (self._description, self._options):
                self._steps.clear()
            tensors, self._description, self._options = snapshot.tensors, snapshot.description, state.text
            self._watch = Watch(snapshot)
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        if has_moved := addresses != self._addresses:
            self._forget_graphs()
        self._addresses = addresses
        return tensors, is_stale or has_moved or self._watch.refusal is not None

    def end(self, device: torch.device) -> None:
        self._unverified = None
        self._idle = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def _all(self) -> list[Step]:
        return [step for step in self._steps.values() if isinstance(step, Step)]

    def _forget_graphs(self) -> None:
        for step in self._all():
            step.graphs.clear()

    def get(self, model: Any, tensors: list[torch.Tensor], shape: StepShape, arguments: dict[str, Any]) -> Step:
        if not isinstance(self._steps.get(shape), Step):
            self.verify()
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
        if not step.graphs.get(address):
            self.verify()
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
        pool = others[0].pool() if others else torch.cuda.graph_pool_handle()
        graph, device = torch.cuda.CUDAGraph(), torch.cuda.current_device()
        generator = torch.cuda.default_generators[device]
        with GENERATOR, torch.cuda.stream(_capturing_stream(device)):
            torch.cuda.current_blas_handle()  # which cannot be made during a capture
            own = generator.graphsafe_get_state()
            try:  # the capture gets a copy of its state, so that the user's threads can go on drawing
                generator.graphsafe_set_state(generator.clone_state())
                graph.capture_begin(pool, capture_error_mode="relaxed")
                generator.graphsafe_set_state(own)
                return graph, function()
            finally:
                generator.graphsafe_set_state(own)
                if torch.cuda.is_current_stream_capturing():
                    self._end_capture(graph, device, pool)

    def _end_capture(self, graph: torch.cuda.CUDAGraph, device: int, pool: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:  # its pool is of no more use, so the others are captured again in a new one
            abandon_capture(device, pool)
            self._forget_graphs()
            raise


@cache
def _capturing_stream(device: int) -> torch.cuda.Stream:
    """PyTorch hands out a few streams in turn. Those of high priority are the least likely to be someone else's."""
    return torch.cuda.Stream(device, priority=-1)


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
