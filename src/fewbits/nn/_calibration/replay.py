"""The inputs of one layer after another, in the original model and in the one that is being quantized.

Each is found by calling the whole model, until the layer. A module that has run before, and before any layer that is
yet to be rounded, returns what it did then. One that was left at its last layer goes on from there. Of a list of blocks
only the last result is kept, and stands for the earlier ones too. That is right wherever blocks form a chain, and it is
checked against the first pass. If it fails, as with blocks that write to shared state, nothing is kept and every call
starts from the beginning.
"""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from fewbits._compat import pytree
from fewbits.nn._calibration.staging import Batch, Rounded, Stage, lineage, wrapped
from fewbits.nn._calibration.tracing import Trace, first_input, sample_of
from fewbits.nn._layer import layer_called

_KEPT_BYTES = 2**31  # for results other than those of blocks
_ARGUMENTS = ".(arguments)"  # after a layer's name, so that they are dropped with the results within it
_TOLERANCE = 0.1  # kernels round otherwise without gradients, which may send a token to another expert


class Seen(NamedTuple):
    calls: list[tuple[Any, ...]]  # the arguments of each call of the layer
    residual: torch.Tensor | None  # what its result is added to


class _Reached(BaseException):
    """Ends a call of the model, whatever errors that catches."""


class Replay(ExitStack):
    def __init__(self, stage: Stage, trace: Trace, batches: Sequence[Batch], done: Mapping[str, Rounded]) -> None:
        """`done` grows as layers are rounded. One that is taken out of `pending` is final in the quantized model."""
        super().__init__()
        self._stage, self._trace, self._batches, self._done = stage, trace, batches, done
        self.pending, self._keeps, self._bytes = set(trace.order), True, 0
        # By batch and whether the model is the quantized one. A list's name has the last result of its blocks.
        self._kept: dict[tuple[int, bool], dict[str, Any]] = {}
        self._passed: dict[tuple[int, bool], set[str]] = {}
        self._tails = {name: tail for name, tail in trace.tails.items() if tail and name not in stage.blocks}
        sources = {each.source for each in trace.residuals.values()}
        for name in trace.watched | sources:
            self.enter_context(wrapped(stage.modules[name], partial(self._call, name)))

    def inputs(self, layer: str) -> Iterator[tuple[int, Seen, Seen]]:
        """For each batch that reaches the layer: its number, and what the quantized model and the original give it."""
        is_reached = False
        for number, calls in enumerate(self._trace.calls):
            if calls[layer]:
                original = self._checked(layer, number)
                is_reached |= bool(original.calls)
                yield number, self._until(layer, number, True), original
        if not is_reached:
            message = f"calibration has no inputs for {layer_called(layer)}, which was called only with gradients on"
            warnings.warn(message, stacklevel=2)

    def _checked(self, layer: str, number: int) -> Seen:
        if not self._keeps:
            return self._until(layer, number, False)
        try:
            seen, (sampled, expected) = self._until(layer, number, False), self._trace.samples[layer]
            found = sample_of(seen.calls[0][0]) if number == sampled else expected
            if found.shape == expected.shape and (found - expected).norm() <= _TOLERANCE * expected.norm():
                return seen
        except torch.OutOfMemoryError:
            raise
        except Exception:  # the first pass took this batch, so it is from what was skipped
            pass
        warnings.warn("calibration is slow for this model, since its blocks do not form a simple chain", stacklevel=2)
        self._keeps, self._kept, self._passed = False, {}, {}
        return self._until(layer, number, False)

    def _until(self, layer: str, number: int, quantized: bool) -> Seen:
        self._layer, self._key, self._calls = layer, (number, quantized), Counter[str]()
        self._seen, self._is_final, self._copies = Seen([], None), True, dict[str, Any]()
        self._ending: str | None = None  # the layer that ends a running module, within which no result need be kept
        with suppress(_Reached):
            self._stage.run(self._batches[number], self._done if quantized else None)
        return self._seen

    def _call(self, name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        expected = self._trace.calls[self._key[0]]
        self._calls[name] += 1
        if (residual := self._trace.residuals.get(self._layer)) and name == residual.source:
            self._seen = self._seen._replace(residual=first_input(args, kwargs).clone())
        if name == self._layer:
            self._seen.calls.append((*args, *kwargs.values()))
            if self._calls[name] == expected[name]:
                if self._ending == name and self._is_final and expected[name] == 1:
                    self._keep(name + _ARGUMENTS, (args, kwargs), self._kept[self._key], self._passed[self._key])
                raise _Reached
            self._seen.calls[-1] = _cloned(self._seen.calls[-1])
        self._is_final &= name not in self.pending
        if not (self._keeps and expected[name] == self._calls[name] == 1):
            return forward(*args, **kwargs)
        kept, passed = self._kept.setdefault(self._key, {}), self._passed.setdefault(self._key, set())
        if name in passed:
            return self._of_block(name, kept)
        if name in kept and name not in self._stage.blocks.values():
            return _cloned(kept[name])  # which the model may write to
        result = self._run(name, partial(forward, *args, **kwargs), kept)
        if name == self._stage.block_of(self._layer):
            raise _Reached  # quantizing has changed where the tokens go
        if self._is_final and self._ending is None and name not in self._stage.blocks.values():
            self._keep(name, result, kept, passed)
        return result

    def _run(self, name: str, whole: Any, kept: dict[str, Any]) -> Any:
        layer, rest = self._tails.get(name, (None, None))
        if layer is None or self._ending or not (layer == self._layer or layer + _ARGUMENTS in kept):
            return whole()
        self._ending = layer
        try:
            if layer == self._layer:
                return whole()
            args, kwargs = kept[layer + _ARGUMENTS]
            result = self._stage.modules[layer].forward(*args, **kwargs)
            return result if rest is None else (result, *rest)
        finally:
            self._ending = None

    def _of_block(self, name: str, kept: dict[str, Any]) -> Any:
        last, result = kept[holder := self._stage.blocks[name]]
        if name == last or holder not in self._copies:
            self._copies[holder] = _cloned(result)
        return self._copies[holder]

    def _keep(self, name: str, result: Any, kept: dict[str, Any], passed: set[str]) -> None:
        is_block = name in self._stage.blocks
        inner = [each for each in kept if name in lineage(each) and each not in self._stage.blocks.values()]
        if not is_block and self._bytes + _size(result) - _size([kept[each] for each in inner]) > _KEPT_BYTES:
            return
        for each in inner:
            self._bytes -= _size(kept.pop(each))
        if is_block:
            kept[self._stage.blocks[name]] = name, _cloned(result)
            passed.add(name)
        else:
            kept[name], self._bytes = _cloned(result), self._bytes + _size(result)


def _cloned(value: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, torch.clone, value)


def _size(value: Any) -> int:
    return sum(each.nbytes for each in pytree.tree_leaves(value) if isinstance(each, torch.Tensor))
