"""Rewrites the tables in docs/performance.md, and the charts, from the JSON files in benchmarks/results/."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.curves import AVERAGED

ROOT = Path(__file__).parents[1]
PAGE, CHART = ROOT / "docs/performance.md", ROOT / "docs/dense.svg"
Row = dict[str, Any]

# For each suite: how the names start of the contenders that a ratio takes the best of, and the contender that is ours.
RATIOS = {
    "dense": ("DeepGEMM", "fewbits"),
    "host": ("DeepGEMM", "fewbits"),
    "invariance": ("default", "batch-invariant"),
    "grouped": ("DeepGEMM", "fewbits"),
    "grouped_bf16": ("torch._grouped_mm", "fewbits"),
    "epilogues": ("plain", "GELU"),
    "experts": ("DeepGEMM", "fewbits"),
    "weights": ("bf16 cuBLAS", "fewbits"),
    "formats": ("PyTorch", "fewbits"),
    "casts": ("copy limit", "fewbits"),
    "chain": ("off", "eager"),
    "reductions": ("copy limit", "fewbits"),
    "decode": ("cuDNN", "FP8"),
    "prefill": ("cuDNN", "bf16"),
    "paged_prefill": ("FA3", "fewbits"),
    "paged_fp8": ("FA3", "fewbits"),
    "paged_cache": ("bf16 cache", "fewbits"),
    "dense_fp8": ("FA3", "fewbits"),
    "training": ("bf16", "fp8"),
    "cpu": ("PyTorch", "fewbits"),
    "cpu_layouts": ("usual", "fewbits"),
}


def label(row: Row) -> str:
    shape = " x ".join(map(str, row["shape"]))
    return f"{row['name']}, {shape}" if "name" in row else shape


def markdown(heading: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [heading, ["---", *["--:"] * (len(heading) - 1)], *lines])


def layers_table(rows: list[Row]) -> str:
    """The faster peer's time over ours, by layer and row count."""
    ratios: dict[str, dict[int, float]] = {}
    for row in rows:
        (M, N, K), peers = row["shape"], [time for name, time in row["times"].items() if name != "fewbits"]
        ratios.setdefault(f"{row['name']}, {N} x {K}", {})[M] = min(peers) / row["times"]["fewbits"]
    every = [ratio for layer in ratios.values() for ratio in layer.values()]
    counts = list(next(iter(ratios.values())))
    ratios["Geometric mean"] = {M: geometric_mean(layer[M] for layer in ratios.values()) for M in counts}
    lines = [[name, *(f"{layer[M]:.2f}" for M in counts)] for name, layer in ratios.items()]
    summary = f"The geometric mean of all is **{geometric_mean(every):.2f}**, and the least is {min(every):.2f}."
    return markdown(["N x K", *map(str, counts)], lines) + f"\n\n{summary}"


def humming_table(rows: list[Row]) -> str:
    """Humming's time over ours, by recipe and row count, as geometric means over the weights."""
    ratios: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        ratios[row["name"]][row["shape"][0]].append(row["times"]["Humming"] / row["times"]["fewbits"])
    lines = []
    for name, by_rows in ratios.items():
        every = [ratio for each in by_rows.values() for ratio in each]
        means = [f"{geometric_mean(each):.2f}" for each in by_rows.values()]
        lines.append([f"`{name}`", *means, f"**{geometric_mean(every):.2f}**", f"{min(every):.2f}"])
    return markdown(["", *map(str, by_rows), "All", "Least"], lines) + "\n\nHumming's time over ours."


def cold_table(rows: list[Row]) -> str:
    lines = [[label(row), *(f"{time:.1f}" for time in row["times"].values())] for row in rows]
    return markdown(["N x K", *rows[0]["times"]], lines) + "\n\nSeconds."


def generation_table(rows: list[Row]) -> str:
    lines = []
    for row in rows:
        ours, limit, *peers = [row["times"].get(name) for name in ("fewbits", "limit", "vLLM", "bfloat16")]
        ratio = "".join(f"**{peer / ours:.2f}**" for peer in peers if peer)
        times = [f"{each:.2f}" if each else "" for each in (ours, *peers)]
        lines.append([label(row), *times, ratio, f"{limit / ours:.0%}" if limit else ""])
    return markdown(["", "fewbits", "vLLM", "bfloat16", "peer / fewbits", "of the limit"], lines) + "\n\nMilliseconds."


def serving_table(rows: list[Row]) -> str:
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for row in rows:
        ours, theirs = row["times"]["fewbits"], row["times"]["vLLM"]
        unit = 1 if row["shape"][0].startswith("batch") else 1000
        cells[row["name"]][row["shape"][0]] = f"{ours / unit:.2f}, {theirs / unit:.2f}, **{theirs / ours:.2f}**"
    lines = [[name, *each.values()] for name, each in cells.items()]
    return markdown(["", *cells[rows[0]["name"]]], lines) + "\n\nMilliseconds for a step, and seconds for the rest."


def _over_ours(row: Row) -> float:
    """The fastest peer's time over ours."""
    return min(time for name, time in row["times"].items() if name != "fewbits") / row["times"]["fewbits"]


def _of_the_limit(row: Row) -> str:
    return f"{row['limit'] / row['times']['fewbits']:.0%}"


def paged_decode_table(rows: list[Row]) -> str:
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for row in rows:
        batch, heads, kv_heads, longest = row["shape"]
        cell = f"{row['times']['fewbits']:.1f}, **{_over_ours(row):.2f}**"
        cells[f"{row['name']}, {heads} over {kv_heads}"][f"{batch} x {longest}"] = cell + f", {_of_the_limit(row)}" * (
            longest == 131072
        )
    every = [_over_ours(row) for row in rows]
    summary = f"The geometric mean of all is **{geometric_mean(every):.2f}**, and the least is {min(every):.2f}."
    lines = [[name, *each.values()] for name, each in cells.items()]
    return markdown(["Heads", *next(iter(cells.values()))], lines) + f"\n\n{summary}"


def paged_latent_table(rows: list[Row]) -> str:
    lines = []
    for row in rows:
        times = [f"{row['times'][name]:.1f}" if name in row["times"] else "" for name in ("fewbits", "FA2", "FA3")]
        lines.append([label(row), *times, f"**{_over_ours(row):.2f}**" if times[1] else "", _of_the_limit(row)])
    return markdown(["", "fewbits", "FA2", "FA3", "peer / fewbits", "of the limit"], lines) + "\n\nMicroseconds."


def llama_cpp_table(rows: list[Row]) -> str:
    lines, bandwidth = [], max(row.get("bandwidth", 0) for row in rows)
    for row in rows:
        (ours, theirs), work = row["tokens_per_second"].values(), f"prompt of {row['prompt']}"
        name = f"{row['model']}, {row['kind']}, {work if row['prompt'] else 'decoding'}"
        share = "" if row["prompt"] else f"{ours * row['read'] / bandwidth:.0%}"
        lines.append([name, f"{ours:.1f}", f"{theirs:.1f}", f"**{ours / theirs:.2f}**", share])
    heading = ["", "fewbits", "llama.cpp", "fewbits / llama.cpp", f"of {bandwidth / 1e9:.0f} GB/s"]
    return markdown(heading, lines) + "\n\nTokens a second."


def llama_cpp_size_table(rows: list[Row]) -> str:
    lines = []
    for row in rows:
        sizes = [f"{each / 1e6:.1f}" for each in row["bytes"].values()]
        lines.append(
            [f"{row['model']}, {row['kind']}", *sizes, *([f"{e:.4f}" for e in row["kl"].values()] or ["", ""])]
        )
    return markdown(["", "fewbits, MB", "llama.cpp, MB", "fewbits, KL", "llama.cpp, KL"], lines) + "\n\nKL is in nats."


TABLES = {
    "layers": layers_table,
    "cold": cold_table,
    "generation": generation_table,
    "serving": serving_table,
    "paged_decode": paged_decode_table,
    "paged_latent": paged_latent_table,
    "llama_cpp": llama_cpp_table,
    "llama_cpp_sizes": llama_cpp_size_table,
}


def table(suite: str, rows: list[Row]) -> str:
    if suite not in RATIOS:
        return TABLES.get(suite, humming_table)(rows)
    peer, ours = RATIOS[suite]
    names = list(dict.fromkeys(name for row in rows for name in row["times"]))
    lines = []

    def add(title: str, figures: dict[str, float]) -> None:
        cells = [f"{figures[name]:.{1 if figures[name] < 1000 else 0}f}" if name in figures else "" for name in names]
        peers = [figure for name, figure in figures.items() if name.startswith(peer)]
        lines.append([title, *cells, f"**{min(peers) / figures[ours]:.2f}**" if peers else ""])

    for row in rows:
        add(label(row), row["times"])
        for kind in ("peak", "saved"):
            if sizes := row.get(f"{kind}_bytes"):
                add(f"its {kind} memory, in MB", {name: size / 1e6 for name, size in sizes.items()})
        if "errors" in row and suite not in ("paged_prefill", "paged_cache"):  # where all are those of bfloat16
            lines.append(["its error", *(f"{row['errors'][name]:.2%}" for name in names), ""])
    return markdown(["", *names, f"{peer} / {ours}"], lines) + "\n\nMicroseconds."


def draw(rows: list[Row], machine: str) -> None:
    """Each library's speed over DeepGEMM's, as a geometric mean of the layers at each row count."""
    counts = sorted({row["shape"][0] for row in rows})
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, colour, shift in (("fewbits", "#d95f02", -0.2), ("cuBLASLt", "#aaaaaa", 0.2)):
        speeds = defaultdict(list)
        for row in rows:
            if name in row["times"]:
                speeds[counts.index(row["shape"][0]) + shift].append(row["times"]["DeepGEMM"] / row["times"][name])
        bars = axes.bar(list(speeds), list(map(geometric_mean, speeds.values())), 0.4, label=name, color=colour)
        axes.bar_label(bars, fmt="%.2f", label_type="center")
    axes.axhline(1, color="black", linewidth=0.8, label="DeepGEMM")
    axes.set_xticks(range(len(counts)), list(map(str, counts)))
    axes.set(xlabel="rows", ylabel="speed over DeepGEMM", title=f"Block-scaled FP8 GEMM, {machine}")
    axes.margins(y=0.18)
    axes.legend(ncols=3, loc="upper right", frameon=False)
    save(figure, CHART)


def draw_curves(files: list[dict[str, Any]]) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    runs = {name: run for results in files for name, run in results["recipes"].items()}
    base = runs["bf16"]["curve"]
    steps = [AVERAGED * (i + 1) for i in range(len(base))]
    for name, run in runs.items():
        losses.plot(steps, run["curve"], label=name, linewidth=1)
        gaps.plot(
            steps, [100 * (ours / theirs - 1) for ours, theirs in zip(run["curve"], base, strict=True)], linewidth=1
        )
    losses.set(xlabel="step", ylabel="training loss", ylim=(None, 3))
    gaps.set(xlabel="step", ylabel="% above bf16")
    losses.legend(frameon=False)
    save(figure, ROOT / "docs/curves.svg")


def save(figure: Figure, path: Path) -> None:
    with rc_context({"svg.hashsalt": "fewbits", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def rewritten(page: str, on_layers: Callable[[list[Row], str], None] = lambda rows, machine: None) -> str:
    for path in sorted((ROOT / "benchmarks/results").glob("*.json")):
        results = json.loads(path.read_text())
        source = ", ".join([results["machine"], *(" ".join(pair) for pair in results["versions"].items())])
        for suite, rows in results["suites"].items():
            if f"<!-- {suite} -->" in page:
                block = f"<!-- {suite} -->\n{table(suite, rows)} {source}.\n<!-- end -->"
                page = re.sub(f"<!-- {suite} -->.*?<!-- end -->", block, page, flags=re.DOTALL)
            if suite == "layers":
                on_layers(rows, results["machine"])
    return page


if __name__ == "__main__":
    PAGE.write_text(rewritten(PAGE.read_text(), draw))
    draw_curves([json.loads(path.read_text()) for path in sorted((ROOT / "benchmarks/results/curves").glob("*.json"))])
