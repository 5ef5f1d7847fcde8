"""Loaded AWQ, GPTQ and NF4 layers beside our own int4, on a GPU: `python -m benchmarks.conventions [ROWS...]`.

bitsandbytes is timed too if it is installed.
"""

import copy
import importlib.util
import multiprocessing
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import fewbits as fb
from benchmarks import loading, timing

SIZE = 4096  # N and K
LAYER = "model.layers.0.self_attn.q_proj"
OURS = ["int4_weights", *(name for name in loading.CONVENTIONS if name != "fp8")]
WORKERS = 3  # that compile each layer's kernels


def plain() -> torch.nn.Linear:
    return torch.nn.Linear(SIZE, SIZE, bias=False, device="cuda", dtype=torch.bfloat16)


def ours(name: str) -> Any:
    if name not in loading.CONVENTIONS:
        return fb.nn.Linear.from_float(plain(), name)
    with tempfile.TemporaryDirectory() as folder:
        loading.write(Path(folder), name, hidden_size=SIZE, intermediate_size=128, num_hidden_layers=1, vocab_size=8)
        return fb.load(folder, device="cuda").get_submodule(LAYER)


def contenders() -> dict[str, torch.nn.Module]:
    found = {name: ours(name) for name in OURS}
    if importlib.util.find_spec("bitsandbytes"):
        import bitsandbytes

        found["bitsandbytes"] = bitsandbytes.nn.LinearNF4(SIZE, SIZE, bias=False, compute_dtype=torch.bfloat16).cuda()
    return found | {"bfloat16": plain()}


def check(name: str, layer: Any, x: torch.Tensor) -> None:
    exact = x.float() @ copy.deepcopy(layer).float().weight.clone().mT
    assert (layer(x) - exact).norm() < 2**-7 * exact.norm(), name  # the result, and NF4's table, are in bfloat16


def inputs(rows: int) -> torch.Tensor:
    return torch.randn(rows, SIZE, device="cuda", dtype=torch.bfloat16)


def fill_cache(name: str, counts: list[int]) -> None:
    """Compiling takes most of a run, so several processes share it, through Triton's cache on disk."""
    torch.set_num_threads(1)
    layer = ours(name)
    for rows in counts:
        check(name, layer, inputs(rows))


@torch.no_grad()
def main(counts: list[int]) -> None:
    transformers.logging.disable_progress_bar()
    jobs = [(name, counts[first::WORKERS]) for name in OURS for first in range(min(WORKERS, len(counts)))]
    workers = [multiprocessing.get_context("fork").Process(target=fill_cache, args=job) for job in jobs]
    for worker in workers:  # before this process uses the GPU, after which it cannot fork
        worker.start()
    count = timing.sets_for(SIZE * SIZE // 2)
    layers = {name: [copy.deepcopy(layer) for _ in range(count)] for name, layer in contenders().items()}
    for worker in workers:
        worker.join()
    for rows in counts:
        x = inputs(rows)
        for name in OURS:
            check(name, layers[name][0], x)
        calls = {name: [partial(layer, x) for layer in copies] for name, copies in layers.items()}
        times = timing.race_graphs(calls, rounds=5)
        cells = (f"{name} {time:.1f} ({time / times['int4_weights']:.2f})" for name, time in times.items())
        print(f"{rows} rows, microseconds (over int4's):", " | ".join(cells), flush=True)


if __name__ == "__main__":
    main([int(each) for each in sys.argv[1:]] or [1, 16, 64, 256, 1024, 4096])
