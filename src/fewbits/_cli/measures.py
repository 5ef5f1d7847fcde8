"""What the comparisons share: a converted twin, its size, its error and its speed."""

import copy
import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from fewbits._cli.arguments import failing_as
from fewbits.nn._convert.convert import convert
from fewbits.nn._recipes import Recipe

_SECONDS_PER_TIMING, _TURNS = 0.2, 5


def converted_twin(
    model: torch.nn.Module, recipe: Recipe, calibration: Any = None
) -> tuple[torch.nn.Module, list[str]]:
    """A converted copy that shares whatever stays unquantized, and the warnings of `convert`."""
    twin = copy.deepcopy(model, {id(tensor): tensor for tensor in _tensors(model)})
    with recorded_warnings() as said, failing_as("", TypeError, ValueError):
        convert(twin, recipe, calibration=calibration)
    return twin, said


@contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """A list that holds the block's warnings once it has ended."""
    said: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield said
    said += [str(warning.message) for warning in caught if warning.category is UserWarning]


def size(model: torch.nn.Module) -> int:
    """The bytes of all parameters and buffers, with tied ones counted once."""
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in _tensors(model)}.values())


def relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    return ((result - expected.double()).norm() / expected.double().norm()).item()


def seconds(
    run: Callable[[], object], device: torch.device, warm: bool = False, span: float = _SECONDS_PER_TIMING
) -> float:
    """The median wall time of a call. Unless it is `warm`, a first one that compiles and fills caches is left out."""

    def once() -> float:
        start = time.perf_counter()
        run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    if not warm:
        once()
    deadline = time.perf_counter() + span
    times = [once()]
    while time.perf_counter() < deadline:
        times.append(once())
    return statistics.median(times)


def seconds_in_turns(runs: Sequence[Callable[[], object]], device: torch.device) -> list[float]:
    """`seconds` of each, in short turns, so that a spell of other work on the machine does not fall on one alone."""
    turns = [[seconds(run, device, turn > 0, _SECONDS_PER_TIMING / _TURNS) for run in runs] for turn in range(_TURNS)]
    return [statistics.median(each) for each in zip(*turns, strict=True)]


def _tensors(model: torch.nn.Module) -> list[torch.Tensor]:
    return list(itertools.chain(model.parameters(), model.buffers()))
