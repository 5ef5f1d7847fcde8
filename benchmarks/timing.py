"""How contenders are timed. All times are microseconds for one call."""

import math
import platform
import statistics
import time
from collections.abc import Callable, Sequence

import torch

Calls = Sequence[Callable[[], object]]  # one contender's calls, one for each set of operands
CPU_CACHE = 64 << 20
HEAD_START = 2_000_000  # cycles, about 1 ms, in which the host queues all that is to be timed


def sets_for(nbytes: int, device: str = "cuda") -> int:
    """How many sets of operands to rotate through so that none is still cached when its turn comes again."""
    cache = torch.cuda.get_device_properties().L2_cache_size if device == "cuda" else CPU_CACHE
    return max(8 if device == "cuda" else 2, math.ceil(3 * cache / nbytes))


def race_graphs(contenders: dict[str, Calls], rounds: int = 9, rest: float = 0.01) -> dict[str, float]:
    """GPU time without the host: each contender is a CUDA graph, and the graphs take turns."""
    graphs = {name: _captured(calls) for name, calls in contenders.items()}
    return _race(contenders, rounds, lambda name: _on_gpu(graphs[name].replay, rest))


def race_eagerly(contenders: dict[str, Calls], rounds: int = 9) -> dict[str, float]:
    """GPU time of a few long kernels. A device copy is slower inside a graph."""
    return _race(contenders, rounds, lambda name: _on_gpu(lambda: _call_all(contenders[name]), 0.01))


def machine(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def race_on_host(contenders: dict[str, Calls], rounds: int = 15) -> dict[str, float]:
    """The time until a call returns: the whole work on a CPU, and the cost of launching on a GPU."""

    def measure(name: str) -> float:
        _call_all(contenders[name][:2])
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        start = time.perf_counter()
        _call_all(contenders[name])
        return (time.perf_counter() - start) * 1e6

    return _race(contenders, rounds, measure)


def _race(contenders: dict[str, Calls], rounds: int, measure: Callable[[str], float]) -> dict[str, float]:
    times = [{name: measure(name) / len(calls) for name, calls in contenders.items()} for _ in range(rounds)]
    return {name: round(statistics.median(each[name] for each in times), 2) for name in contenders}


def _call_all(calls: Calls) -> None:
    for call in calls:
        call()


def _captured(calls: Calls) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        calls[0]()
        graph.capture_begin()
        _call_all(calls)
        graph.capture_end()
    torch.cuda.synchronize()
    return graph


def _on_gpu(run: Callable[[], object], rest: float) -> float:
    time.sleep(rest)  # each contender starts from the same power state
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(HEAD_START)
    run()
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3
