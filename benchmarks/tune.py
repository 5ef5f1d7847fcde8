"""Times the likeliest tiles and splits of the Hopper GEMM, to fit its cost model and to see what its choices lose."""

import argparse
import json
from functools import partial
from pathlib import Path

import torch

import fewbits as fb
from benchmarks.layers import checked, operand_sets, weight_sets
from benchmarks.timing import race_graphs
from fewbits._kernels.hopper.gemm import plan
from fewbits._kernels.hopper.gemm.tile_configs import TileChoice
from fewbits._kernels.problems import Plan
from fewbits._kernels.runtime.target import target_of
from tests.support.planning import problem_of

# None of these is in `layers`.
ROWS = [8, 32, 48, 96, 256, 384, 1024, 3000]
WEIGHTS = [(1024, 8192), (1536, 640), (5120, 13824), (13824, 5120), (3072, 3072), (18944, 3584), (512, 7168)]
CHOICES, SETS = 8, 48


def run(chosen: Plan, x: fb.QTensor, w: fb.QTensor, out: torch.Tensor) -> torch.Tensor:
    chosen.run(x.data, x.scale, None, None, w.data, w.scale, None, None, None, None, out)
    return out


def name_of(choice: TileChoice) -> str:
    return f"{choice.tile.rows}x{choice.tile.columns}/{choice.splits}" + " staged" * choice.tile.staged


def race(M: int, weights: list[fb.QTensor]) -> dict[str, dict[str, float]]:
    """Times and estimates, with the cost model's choice first."""
    sets, target = operand_sets(M, weights), target_of(weights[0].device)
    x, w, out = sets[0]
    problem = problem_of(fb.gemm, x, w, out=out)
    choices = {name_of(choice): choice for choice in plan.choices(problem, target)[:CHOICES]}
    calls = {name: checked(partial(run, plan.plan_gemm(problem, target, c)), sets) for name, c in choices.items()}
    work = plan.workload_of(problem, target)
    estimates = {name: plan.estimate(work, choice) / 1e3 for name, choice in choices.items()}
    return {"times": race_graphs(calls, rounds=3, rest=0.001), "estimates": estimates}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the JSON file to write")
    output, results = parser.parse_args().output, []
    for N, K in WEIGHTS:
        weights = weight_sets(N, K)[:SETS]
        for M in ROWS:
            found = race(M, weights)
            results.append({"shape": (M, N, K), **found})
            times = found["times"]
            chosen, best = next(iter(times)), min(times, key=times.__getitem__)
            print(f"{M, N, K}: {chosen} takes {times[chosen]} us, {times[chosen] / times[best]:.2f} times {best}")
    output.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
