"""The first pass, of the original model: which layers run when, what they add to, and how much each token matters.

A token matters to a layer as much as the model's result moves with the layer's. That is the size of a gradient, of a
random direction in the Fisher metric of the logits or, for a model without any, in its first result.
"""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

from fewbits._compat import pytree
from fewbits.nn._calibration.coupling import Coupling
from fewbits.nn._calibration.experts import largest_hidden
from fewbits.nn._calibration.staging import Batch, Stage, lineage, trim_heap, wrapped
from fewbits.nn._convert.survey import Survey, matrix_of
from fewbits.nn._layer import layer_called

_SAMPLED_ROWS = 64
_BATCHES_BETWEEN_TRIMS = 8  # after one, the system must give the next batch all its pages anew
_POWER = 1.5  # of a gradient's norm. The error counts by its square, but that would leave too few tokens
_LOGITS = {"cpu": 2**17, "cuda": 2**24}  # at once. On a CPU they stay in its cache


class Residual(NamedTuple):
    """A layer's result is multiplied by `factor`, and added to the input of the module `source`."""

    source: str
    factor: float


class Tail(NamedTuple):
    """A module returns the result of `layer` as it is: alone, or in a tuple before `rest`, which are all None."""

    layer: str
    rest: tuple[None, ...] | None


def first_input(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return next(iter((*args, *kwargs.values())), None)


def rows_of(x: torch.Tensor) -> torch.Tensor:
    return x.detach().reshape(-1, x.shape[-1])


def sample_of(x: torch.Tensor) -> torch.Tensor:
    """A copy of a few rows."""
    rows = rows_of(x)
    return rows[:: max(len(rows) // _SAMPLED_ROWS, 1)].to(torch.float32, copy=True)


def main_result(output: Any) -> tuple[torch.Tensor | None, bool]:
    """What the model is judged by, and whether those are logits."""
    if isinstance(logits := getattr(output, "logits", None), torch.Tensor):
        return logits, logits.ndim > 1 and logits.shape[-1] > 1
    leaves = [
        each for each in pytree.tree_leaves(output) if isinstance(each, torch.Tensor) and each.is_floating_point()
    ]
    return max(leaves, key=lambda each: each.ndim > 0, default=None), False


class Trace:
    """It raises a ValueError for a batch that the model refuses, or in which a layer's input is not finite.

    Attributes:
        order: The layers that were called.
        follows: For a layer, the one called just before it, if that had the very same input in every batch.
        calls: For each batch, how often each layer, and each module that holds one, was called.
        importance: For each layer and batch, a number for each row of each call. Their mean is 1.
        couplings: For each linear layer, how the gradients of its rows go together.
        largest: For each layer, the largest magnitude of its input and, in experts, of down's.
        samples: For each layer, the first batch that gave it any rows, and a few rows of that input.
        residuals: For the layers whose result is added to a residual stream.
        tails: For the modules that end with a layer in every call.
    """

    def __init__(
        self, stage: Stage, found: Survey, batches: Sequence[Batch], seed: int, advance: Callable[[], None]
    ) -> None:
        self._stage, self._found = stage, found
        self.order: list[str] = []
        self.follows: dict[str, str | None] = {}
        self.calls: list[Counter[str]] = []
        self.importance: dict[str, dict[int, list[torch.Tensor]]] = defaultdict(dict)
        self.couplings = {name: Coupling(len(matrix_of(layer))) for name, layer in found.linear.items()}
        self.largest: dict[str, torch.Tensor] = {}
        self.samples: dict[str, tuple[int, torch.Tensor]] = {}
        self.residuals: dict[str, Residual] = {}
        self.tails: dict[str, Tail | None] = {}
        self.watched = {each for name in stage.layers for each in lineage(name)[1:] or [name]} | stage.blocks.keys()
        self._zero = torch.zeros((), device=stage.device, requires_grad=True)
        self._has_gradients, self._recording = True, False
        self._keywords: list[dict[str, Any]] = []  # of the blocks that the backward pass runs again
        generator = torch.Generator().manual_seed(seed)
        with ExitStack() as stack:
            for name, module in stage.modules.items():
                stack.enter_context(wrapped(module, partial(self._call, name)))
            for number, batch in enumerate(batches):
                self._take(number, batch, generator)
                self._pack(number)
                advance()
        for by_batch in self.importance.values():
            _normalise([each for calls in by_batch.values() for each in calls])

    def _take(self, number: int, batch: Batch, generator: torch.Generator) -> None:
        failure = None
        if self._has_gradients:
            try:
                with torch.enable_grad():
                    self._backward(self._forward(number, batch), batch, generator)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # a model may raise anything
                failure, self._has_gradients = _first_line(error), False
            finally:  # state among them that holds a block's result is in a cycle that gc cannot see
                while self._keywords:
                    self._keywords.pop().clear()
        if not self._has_gradients:
            try:
                self._forward(number, batch)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                raise ValueError(f"the model refuses calibration batch {number}: {_first_line(error)}") from error
        for name in self._sequence:
            if not self.largest[name].isfinite().all():
                raise ValueError(
                    f"in calibration batch {number}, the input of {layer_called(name)} holds NaN or infinity"
                )
        if failure:
            warnings.warn(f"calibration weights all tokens alike, for want of gradients: {failure}", stacklevel=2)
        self.calls.append(self._calls)
        place = 0
        for name in dict.fromkeys(self._sequence):  # one that is new goes after the one before it
            if name not in self.order:
                self.order.insert(place, name)
            place = self.order.index(name) + 1
        if not number:
            self._find_residuals()

    def _pack(self, number: int) -> None:
        """Small tensors that lie scattered among a batch's activations would keep that memory from being reused."""
        lists = [each[number] for each in self.importance.values() if number in each]
        if parts := [part for calls in lists for part in calls]:
            pieces = iter(torch.cat(parts).split([len(each) for each in parts]))
            for calls in lists:
                calls[:] = [next(pieces) for _ in calls]
        del parts
        if number % _BATCHES_BETWEEN_TRIMS == 0:
            trim_heap()

    def _forward(self, number: int, batch: Batch) -> Any:
        self._number, self._calls, self._sequence, self._recording = number, Counter[str](), list[str](), True
        self._last: tuple[str | None, Any] = (None, None)
        self._result: tuple[str, Any, int] | None = None  # the last layer's, with its version
        self._seen: list[tuple[str, bool, torch.Tensor]] = []  # in the first batch: a module's input, or its result
        for by_batch in self.importance.values():
            by_batch.pop(number, None)
        try:
            return self._stage.run(batch)
        finally:
            self._recording, self._last, self._result = False, (None, None), None

    def _call(self, name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        stage = self._stage
        if self._recording and name in self.watched:
            self._calls[name] += 1
        self._see(name, False, first_input(args, kwargs))
        run = partial(self._call_layer, name, forward) if name in stage.layers else forward
        # Neither a block's weights nor its activations are then held until the backward pass.
        if name in stage.blocks and torch.is_grad_enabled() and (stage.moves or stage.device.type != "cpu"):
            self._keywords.append(kwargs)
            result = checkpoint(lambda *own: run(*own, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)
        else:
            result = run(*args, **kwargs)
        if name in self.watched:
            self._see(name, True, result[0] if isinstance(result, tuple) and result else result)
            if self._recording and name not in stage.layers:
                tail = self._tail(name, result)
                self.tails[name] = tail if self.tails.get(name, tail) == tail else None
        return result

    def _tail(self, name: str, result: Any) -> Tail | None:
        first, rest = (result[0], result[1:]) if type(result) is tuple and result else (result, None)
        if self._result is None or first is not self._result[1] or any(each is not None for each in rest or ()):
            return None
        layer, _, version = self._result
        return Tail(layer, rest) if name in lineage(layer) and first._version == version else None

    def _call_layer(self, name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        result = result + self._zero.to(result.dtype) if torch.is_grad_enabled() else result
        x = first_input(args, kwargs)
        if not self._recording or not x.is_floating_point():  # the second is an embedding
            return result
        before = self._last[0] if self._last[1] is x else None
        self.follows[name], self._last = before if self.follows.get(name, before) == before else None, (name, x)
        self._sequence.append(name)
        self._result = None if result.is_inference() else (name, result, result._version)
        with torch.no_grad():
            largest = [_largest(x)]
            if name in self._found.experts:
                largest.append(largest_hidden(self._found.experts[name], (*args, *kwargs.values())))
            self.largest[name] = torch.stack(largest).maximum(self.largest.get(name, largest[0].new_zeros(())))
        if name not in self.samples or (not len(self.samples[name][1]) and self._calls[name] == 1):
            self.samples[name] = self._number, sample_of(x)
        importance = x.new_full((len(rows_of(x)),), float(not result.requires_grad), dtype=torch.float32)
        self.importance[name].setdefault(self._number, []).append(importance)
        if result.requires_grad:
            result.register_hook(partial(_note_gradient, importance, self.couplings.get(name)))
        return result

    def _backward(self, output: Any, batch: Batch, generator: torch.Generator) -> None:
        result, are_logits = main_result(output)
        if result is None or not result.requires_grad:
            raise ValueError("its result does not depend on its layers")
        rows = rows_of(result) if result.ndim else result.detach().view(1, 1)
        down, across = (torch.randint(2, (size,), generator=generator).to(rows.device) * 2.0 - 1 for size in rows.shape)
        mask = batch[1].get("decoder_attention_mask", batch[1].get("attention_mask"))
        if isinstance(mask, torch.Tensor) and mask.ndim == 2 and mask.shape == result.shape[:-1]:
            down = down * (mask.flatten() != 0).to(rows.device)
        direction, step = torch.empty_like(rows), max(_LOGITS[rows.device.type] // rows.shape[1], 1)
        for logits, signs, part in zip(rows.split(step), down.split(step), direction.split(step), strict=True):
            noise = signs[:, None] * across
            if are_logits:
                probabilities = logits.float().softmax(1)
                noise *= probabilities.sqrt()
                noise -= probabilities * noise.sum(1, keepdim=True)
            part.copy_(noise)
        torch.autograd.grad(result, self._zero, direction.view(result.shape), allow_unused=True)

    def _see(self, name: str, is_result: bool, x: Any) -> None:
        if self._recording and not self._number and isinstance(x, torch.Tensor) and x.is_floating_point() and x.ndim:
            self._seen.append((name, is_result, sample_of(x) if x.numel() else x.new_empty(0)))

    def _find_residuals(self) -> None:
        """A layer adds to a stream if, soon after it, something differs from an earlier input by its result."""
        seen, names = self._seen, Counter(name for name, is_result, _ in self._seen if not is_result)
        for place, (name, is_result, y) in enumerate(seen):
            if not (is_result and name in self._found.linear and names[name] == 1 and y.any()):
                continue
            block = self._stage.block_of(name)
            later = [t for _, _, t in seen[place + 1 : place + 8] if t.shape == y.shape]
            earlier = [
                (source, s)
                for source, was_result, s in seen[max(place - 64, 0) : place][::-1]
                if not was_result
                and s.shape == y.shape
                and names[source] == 1
                and self._stage.block_of(source) == block
            ]
            if later and earlier:
                steps = torch.stack(later) - torch.stack([s for _, s in earlier])[:, None]
                alike = torch.cosine_similarity(steps, y, dim=-1).median(-1).values
                if (best := alike.max()) > 0.99:
                    source, target = (alike == best).nonzero()[0].tolist()
                    factor = ((steps[source, target] * y).sum(-1) / y.square().sum(-1)).nanmedian()
                    self.residuals[name] = Residual(earlier[source][0], float(factor))
        self._seen = []


def _largest(x: torch.Tensor) -> torch.Tensor:
    return torch.stack(x.aminmax()).abs().max().float() if x.numel() else x.new_zeros((), dtype=torch.float32)


def _note_gradient(importance: torch.Tensor, coupling: Coupling | None, gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        importance.copy_(rows_of(gradient).float().norm(dim=1).nan_to_num(0.0, 0.0))
        if coupling:
            coupling.add(rows_of(gradient))


def _normalise(parts: list[torch.Tensor]) -> None:
    """Where no gradient arrives, as in a layer that only another result depends on, all count alike."""
    if parts:
        mean = torch.cat(parts).double().pow(_POWER).mean()
        for each in parts:
            each.copy_((each.double().pow(_POWER) / mean).where(mean > 0, 1.0))


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
