"""How the plugin launches kernels: each lets the next start early, and all are compiled before the first request."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import torch

from fewbits._ops.core.explain import compile_plans, plans_of, recorder
from fewbits._ops.core.operation import CALLS_KEPT
from fewbits._options import options, state

GRAPHED_TOKENS = 4096  # vLLM's own 512 would leave steps to the host that it cannot launch as fast as they run
COMPILING = "cuda"  # the device whose kernels take seconds to compile
_EAGER, _AS_IT_IS = options(pdl="eager"), options()
_runs: dict[Hashable, Callable[..., None]] = {}
_compiled: set[Hashable] = set()


def launching() -> options:
    """vLLM's own kernels release their successors too, so each of its kernels that may start early also waits."""
    return _AS_IT_IS if "pdl=" in state.text else _EAGER


def row_counts(most: int) -> list[int]:
    """Between them they take the kernels that any count takes."""
    even = *range(0, 16, 2), *range(16, 128, 8), *range(128, 512, 16), *range(512, most, 128)
    return [count for each in even for count in (each, each + 1) if 0 < count < most] + [most]


def graph_sizes(most: int) -> list[int]:
    """The tokens of the steps with prompts that get a CUDA graph. From 64 on, padding adds at most a quarter."""
    steps = (8, 8, 64), (64, 16, 256), (256, 32, 512), (512, 64, 1024), (1024, 128, 2048), (2048, 256, most)
    sizes = [1, 2, 4, *(each for start, step, stop in steps for each in range(start, stop, step))]
    return [each for each in sizes if each < most] + [most] * (most > 0)


def compile_once(key: tuple[Any, ...], device: torch.device, calls: Callable[[], Iterable[Callable[[], Any]]]) -> None:
    """The kernels of these calls, side by side. A request that met a new one would hold up all others for seconds."""
    if key not in _compiled and device.type == COMPILING:
        outer = recorder.plans  # of a call that is being planned itself
        compile_plans([plan for call in calls() for plan in plans_of(call)], device)
        recorder.plans = outer
        _compiled.add(key)


def planned(kind: Hashable, tensors: Sequence[Any], call: Callable[[], Any]) -> Callable[..., None]:
    """The `run` of a call's one plan. Between a step's CUDA graphs the host has no time to check each layer's call."""
    layouts = [t if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15) for t in tensors]
    if (run := _runs.get(key := (kind, state.text, *layouts))) is None:
        if len(_runs) >= CALLS_KEPT:
            _runs.clear()
        with launching():
            (plan,) = plans_of(call)
        run = _runs[key] = plan.run
    return run


def warmed(function: Callable[..., Any], by_row: Sequence[Any], kinds: Sequence[Hashable], *rest: Any) -> Any:
    """`function(*by_row, *rest)`. vLLM's first step has the most rows, and all fewer are compiled then."""

    def calls() -> Iterable[Callable[[], Any]]:
        for count in row_counts(len(by_row[0])):
            yield partial(function, *[None if each is None else each[:count] for each in by_row], *rest)

    key = function, by_row[0].dtype, *kinds, *[each is None for each in (*by_row, *rest)]
    with launching():
        compile_once(key, by_row[0].device, calls)
        return function(*by_row, *rest)
