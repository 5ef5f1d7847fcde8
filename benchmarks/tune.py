"""Times every tile and split of the Hopper GEMM, to fit its cost model and to see what its choices lose."""

import argparse
import itertools
import json
from functools import partial
from pathlib import Path

import torch

import fewbits as fb
from benchmarks.dense import checked, operand_sets
from benchmarks.timing import race_graphs
from fewbits._kernels.hopper import cost, plan
from fewbits._kernels.problems import Plan
from fewbits._kernels.shared.target import target_of
from tests.offline import problem_of

ROWS = [1, 16, 24, 48, 64, 80, 128, 160, 256, 384, 512, 1024]
WEIGHTS = [(4096, 7168), (7168, 2048), (2112, 7168), (24576, 1536), (12288, 4096), (1024, 8192), (1536, 576)]


def run(chosen: Plan, x: fb.QTensor, w: fb.QTensor, out: torch.Tensor) -> torch.Tensor:
    chosen.run(x.data, x.scale, None, None, w.data, w.scale, None, None, None, None, out)
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the JSON file to write")
    output, results = parser.parse_args().output, []
    target = target_of(torch.device("cuda", torch.cuda.current_device()))
    for (N, K), M in itertools.product(WEIGHTS, ROWS):
        sets = operand_sets(M, N, K)[:32]
        x, w, out = sets[0]
        problem = problem_of(fb.gemm, x, w, out=out)
        choices = {f"{c.tile.x_rows}x{c.tile.w_rows}/{c.splits}": c for c in plan.choices(problem, target)[:8]}
        calls = {name: checked(partial(run, plan.plan_gemm(problem, target, c)), sets) for name, c in choices.items()}
        times = race_graphs(calls, rounds=3, rest=0.001)
        estimates = {
            name: cost.estimate(plan.work_of(problem, target.processors), c) / 1e3 for name, c in choices.items()
        }
        results.append({"shape": (M, N, K), "times": times, "estimates": estimates})
        chosen, best = next(iter(times)), min(times, key=times.__getitem__)
        print(f"{M, N, K}: {chosen} takes {times[chosen]} us, {times[chosen] / times[best]:.2f} times {best}")
    output.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
