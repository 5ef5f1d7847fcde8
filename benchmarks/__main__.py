"""Runs the benchmarks of one device and writes their results as JSON."""

import argparse
import json
from functools import partial
from importlib.metadata import distributions
from pathlib import Path

import torch

from benchmarks import (
    attention,
    casts,
    chain,
    cold,
    cpu,
    dense,
    epilogues,
    experts,
    formats,
    generation,
    grouped,
    humming,
    layers,
    paged,
    reductions,
    serving,
    training,
)
from benchmarks.timing import machine

SUITES = {
    "cuda": {
        "dense": dense.measure,
        "layers": layers.measure,
        "host": dense.measure_host,
        "cold": cold.measure,
        "invariance": dense.measure_invariance,
        "casts": casts.measure,
        "chain": chain.measure,
        "grouped": grouped.measure_fp8,
        "grouped_bf16": grouped.measure_bf16,
        "epilogues": epilogues.measure,
        "experts": experts.measure,
        "weights": formats.measure_few_rows,
        "formats": formats.measure_many_rows,
        "humming": humming.measure_dense,
        "humming_grouped": humming.measure_grouped,
        "reductions": reductions.measure,
        "decode": attention.measure_decode,
        "prefill": attention.measure_prefill,
        "paged_decode": paged.measure_decode,
        "paged_prefill": partial(paged.measure_prefill, paged.BF16, paged.BF16),
        "paged_fp8": partial(paged.measure_prefill, paged.E4M3, paged.E4M3),
        "dense_fp8": paged.measure_dense_fp8,
        "paged_cache": partial(paged.measure_prefill, paged.BF16, paged.E4M3),
        "paged_latent": paged.measure_latent,
        "generation": generation.measure,
        "serving": serving.measure,
        "training": training.measure,
    },
    "cpu": {"cpu": cpu.measure, "cpu_layouts": cpu.layouts},
}
PACKAGES = (
    "torch",
    "triton",
    "llvmlite",
    "sgl-deep-gemm",
    "deep-gemm",
    "humming-kernels",
    "flashinfer-python",
    "transformers",
    "vllm",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the JSON file to write")
    parser.add_argument("--device", choices=SUITES, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", nargs="+", choices=[name for suites in SUITES.values() for name in suites])
    arguments = parser.parse_args()
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    installed = {package.name.replace("_", "-"): package.version for package in distributions()}
    versions = {name: installed[name] for name in PACKAGES if name in installed}
    results = {"machine": machine(arguments.device), "versions": versions, "suites": {}}
    for name, measure in SUITES[arguments.device].items():
        if name in (arguments.only or [name]):
            for row in measure():
                print(row.get("name", name), row["shape"], row["times"], flush=True)
                results["suites"].setdefault(name, []).append(row)
                arguments.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
