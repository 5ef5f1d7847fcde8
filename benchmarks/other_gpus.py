"""int4 weights as an older NVIDIA card would multiply them, timed on a Hopper beside Humming's own for it."""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from statistics import geometric_mean

import torch

from benchmarks import humming
from benchmarks.timing import race_graphs
from tests.support.older_gpus import OLDER, stand_for

SCHEME = humming.SCHEMES["int4_weights"]
Case = tuple[str, tuple[int, ...], humming.Calls]  # its column of the table, the weight's shape, and its contenders


def cases() -> Iterator[Case]:
    for E, choices, N, K in humming.EXPERTS:
        w = humming.weights(SCHEME, E, N, K)
        for tokens in humming.TOKENS:
            yield f"{tokens} tokens", (E, N, K), humming.grouped_calls(SCHEME, w, tokens, choices)
    for N, K in humming.LAYERS:
        w = humming.weights(SCHEME, N, K)
        for M in humming.ROWS:
            yield f"{M} rows", (N, K), humming.dense_calls(SCHEME, w, M)


def report(timed: Iterator[Case]) -> None:
    ratios = defaultdict(list)
    for column, shape, calls in timed:
        times = race_graphs({name: calls[name] for name in ("fewbits", "Humming")}, 5, 0.003)
        ratios[column].append(times["Humming"] / times["fewbits"])
        print(column, shape, times, flush=True)
    for column, each in ratios.items():
        print(f"{column}: Humming's time over ours is {geometric_mean(each):.2f}, and at least {min(each):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=OLDER)
    stand_for(parser.parse_args().target)
    torch.manual_seed(0)
    report(cases())
