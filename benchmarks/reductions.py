"""Sums, maxima and softmax in float16 on a GPU, beside a device copy and PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import fewbits as fb
from benchmarks.timing import race_eagerly
from tests.support.reduction_check import assert_softmax

SHAPES = [(16384, 7168), (1048576, 64), (512, 131072)]
PEERS: dict[str, Callable[[torch.Tensor, int], torch.Tensor]] = {
    "sum": lambda x, dim: x.sum(dim),
    "max": lambda x, dim: x.amax(dim),
    "softmax": lambda x, dim: x.softmax(dim),
}


def peers(name: str, dim: int) -> dict[str, Callable[..., object]]:
    torch.compiler.reset()  # or it would stop specialising after a few shapes
    compiled = torch.compile(PEERS[name], dynamic=False)
    return {"PyTorch eager": lambda x: PEERS[name](x, dim), "torch.compile": lambda x: compiled(x, dim)}


def race(name: str, moved: int, runs: dict[str, Callable[..., object]], inputs: list[torch.Tensor]) -> dict[str, Any]:
    out = torch.empty_like(inputs[0])
    for run in runs.values():
        run(inputs[0])
    runs = runs | {"copy": out.copy_}
    times = race_eagerly({contender: [partial(run, x) for x in inputs] for contender, run in runs.items()})
    # The time that the copy would take to move as many bytes.
    times["copy limit"] = round(times.pop("copy") * moved / (2 * out.nbytes), 2)
    return {"shape": tuple(out.shape), "name": name, "times": times}


def reductions(kind: str, dim: int, x: torch.Tensor) -> dict[str, Callable[..., object]]:
    """Ours by default and in the other way, packed or not, once they are known to be right."""
    default = partial(fb.reduce, kind=kind, dim=dim)
    if kind == "max":
        runs = {"fewbits": default, "unpacked": partial(default, packed=False)}
        assert all(torch.equal(run(x), x.amax(dim)) for run in runs.values())
        return dict(runs)
    runs = {"fewbits": default, "packed in f16": partial(default, accumulate=torch.float16)}
    # The terms are 0 and 1, and too few of them are 1 for any partial sum to round.
    sparse = (torch.rand_like(x, dtype=torch.float32) < min(500 / x.shape[dim], 0.5)).half()
    assert all(torch.equal(run(sparse), sparse.double().sum(dim).half()) for run in runs.values())
    return dict(runs)


def measure() -> Iterator[dict[str, Any]]:
    for shape in SHAPES:
        inputs = [torch.randn(shape, device="cuda", dtype=torch.float16) for _ in range(4)]
        x = inputs[0]
        for kind in ("sum", "max"):
            for dim, along in ((1, "each row"), (0, "each column")):
                runs = reductions(kind, dim, x) | peers(kind, dim)
                yield race(f"{kind} of {along}", x.nbytes + x.nbytes // shape[dim], runs, inputs)
        assert_softmax(fb.softmax(x), x, 1)
        yield race("softmax", 2 * x.nbytes, {"fewbits": fb.softmax} | peers("softmax", 1), inputs)
