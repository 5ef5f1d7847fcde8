"""Reports as tables."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from fewbits._ops.core.explain import Explanation
from fewbits.nn._convert.survey import list_reasons

_WORST = 5


def printable(text: str) -> str:
    """Text with line breaks, terminal escapes and other invisible characters spelled out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def show_environment(report: dict[str, Any]) -> None:
    _table(_environment(report))


def show_checks(report: dict[str, Any]) -> None:
    """As plain text, which no terminal's width folds, so that it can be pasted."""
    limits = [(name.replace("_", " "), str(value)) for name, value in report["limits"].items()]
    lines = [f"{name:<15}{value}" for name, value in (*_environment(report), *limits)]
    lines.append("")
    width = max(len(check["name"]) for check in report["checks"])
    for check in report["checks"]:
        lines.append(f"{'pass' if check['passed'] else 'FAIL'}  {check['name']:<{width}}  {check['outcome']}")
        details = [check["kernel"], ", ".join(check["instructions"]), *check["warnings"]]
        lines += [f"        {detail}" for detail in details if detail]
    total = len(report["checks"])
    lines += ["", f"{report['failed']} of {total} checks FAILED" if report["failed"] else f"All {total} checks passed"]
    print("\n".join(map(printable, lines)))


def _environment(report: dict[str, Any]) -> list[tuple[str, str]]:
    versions = [(package, version or "not installed") for package, version in report["versions"].items()]
    return [*versions, ("device", _device(report)), ("backend", report["backend"])]


def show_block(report: dict[str, Any]) -> None:
    layer, sides = report["expert_layer"], (report["dtype"], report["recipe"])
    _table(_setup(report))
    _show_layer("feed-forward block", report, sides, "kernel of the first projection")
    title = f"{layer['experts']} experts, top {layer['choices']}"
    _show_layer(title, layer, sides, "kernels, and the tiles of the first product")


def _show_layer(title: str, report: dict[str, Any], sides: tuple[str, str], kernel: str) -> None:
    original, converted = report["original"]["bytes"], report["converted"]["bytes"]
    print()
    facts = [
        ("model", f"{title}, {report['hidden']} to {report['intermediate']}, seeded weights"),
        ("size", f"{_megabytes(original)} to {_megabytes(converted)} ({converted / original:.2f}x)"),
    ]
    _table(facts)
    rows = [
        (
            str(run["rows"]),
            f"{run['relative_error']:.2%}",
            f"{run['original_seconds'] * 1e3:.3f} ms",
            f"{run['converted_seconds'] * 1e3:.3f} ms",
            f"{run['original_seconds'] / run['converted_seconds']:.2f}x",
        )
        for run in report["runs"]
    ]
    _table(rows, ("rows", "relative error", *sides, "speed"))
    kernels = [(str(run["rows"]), str(Explanation(**run["kernel"]))) for run in report["runs"]]
    _table(kernels, ("rows", kernel))


def show_language_model(report: dict[str, Any]) -> None:
    sides, experts = (report["original"], report["converted"]), report["expert_layers"]
    facts = [
        ("model", report["model"]),
        *([("against", report["against"])] if report["against"] else []),
        *_setup(report),
        ("converted", f"{report['converted_layers']} layers" + (f", {experts} of them experts" if experts else "")),
        *[("groups", each) for each in report["groups"]],
        *([("calibrated", "yes")] if report["calibrated"] else []),
        ("scored", f"{report['tokens']} tokens"),
        *([("prompt", report["prompt"])] if "prompt" in report else []),
        *[("warning", warning) for warning in report["warnings"]],
    ]
    _table(facts)
    rows: list[tuple[str, ...]] = [("size", *[_megabytes(side["bytes"]) for side in sides])]
    rows += _predictions(report, sides) if "prompt" in report else _distances(report, sides)
    _table(rows, ("", f"original ({report['dtype']})", "quantized" if report["against"] else report["recipe"]))


def _distances(report: dict[str, Any], sides: Sequence[dict[str, Any]]) -> list[tuple[str, ...]]:
    return [
        ("relative error", "", f"{report['relative_error']:.2%}"),
        ("mean cosine of tokens", "", f"{report['token_cosine']:.5f}"),
        ("least cosine of embeddings", "", f"{report['embedding_cosine']:.5f}"),
        ("tokens/s", *[f"{side['tokens_per_second']:.0f}" for side in sides]),
    ]


def _predictions(report: dict[str, Any], sides: Sequence[dict[str, Any]]) -> list[tuple[str, ...]]:
    return [
        ("KL divergence", "", f"{report['kl_divergence']:.4g}"),
        ("top-1 agreement", "", f"{report['top1_agreement']:.1%}"),
        ("perplexity", *[f"{side['perplexity']:.2f}" for side in sides]),
        ("prefill tokens/s", *[f"{side['prefill_tokens_per_second']:.0f}" for side in sides]),
        ("decode tokens/s", *[f"{side['decode_tokens_per_second']:.1f}" for side in sides]),
        ("first generate", *[f"{side['first_generate_seconds']:.1f} s" for side in sides]),
        ("sample", *[side["sample"].strip() for side in sides]),
    ]


def show_description(report: dict[str, Any]) -> None:
    facts = [("model", report["model"]), ("type", str(report["class"] or report["model_type"]))]
    facts.append(("convention", str(report["convention"] or "none")))
    facts += [] if report["file_bytes"] is None else [("files", _megabytes(report["file_bytes"]))]
    if report["refusal"]:
        _table([*facts, ("fewbits.load", f"no: {report['refusal']}")])
        return
    facts += [("parameters", f"{report['parameters']:,}"), ("fewbits.load", "yes"), ("device", _device(report))]
    facts.append(
        ("memory", f"{_megabytes(report['memory_bytes'])} in {report['dtype']}, without a cache or activations")
    )
    if report["expanded"]:
        facts.append(("expanded", list_reasons(dict.fromkeys(report["expanded"], "no plain linear layers"))))
    _table([*facts, *[("warning", warning) for warning in report["warnings"]]])
    rows = [
        (
            f"{kind['count']} {kind['kind']}",
            kind["weight"],
            (kind["activation"] or "unquantized") + " (calibrated)" * kind["calibrated"],
            _megabytes(kind["bytes"]),
            *map(", ".join, kind["kernels"].values()),
        )
        for kind in report["layers"]
    ]
    counts = [f"kernel for {count} row{'s' * (count != '1')}" for count in report["layers"][0]["kernels"]]
    _table(rows, ("layers", "weights", "activations", "size", *counts))


def show_checkpoint(report: dict[str, Any]) -> None:
    layers = report["layers"]
    notes = [("merged", f"the adapter in {report['adapter']}")] if report["adapter"] else []
    notes += [("head", report["head"])] if report["head"] else []
    notes += [("groups", each) for each in report["groups"]]
    if found := report["calibration"]:
        text = (
            f"{found['tokens']} tokens of {'sampled' if found['sampled'] else 'the given'} text, seed {found['seed']}"
        )
        notes.append(("calibrated on", text))
        notes += [("resumed", f"after {found['resumed_layers']} layers")] if found["resumed_layers"] else []
    if report["stated_formats"] != report["formats"]:
        notes.append(("other readers", report["stated_formats"]))
    if report["refused_by"]:
        notes.append(("refused by", ", ".join(report["refused_by"])))
    labels = ("unquantized", "unportable", "unused", "dropped")
    notes += [(label, list_reasons(report[label])) for label in labels if report[label]]
    if report["portable_only"]:
        notes.append(("", "--no-portable quantizes more of them"))
    facts = [
        ("source", report["source"]),
        ("destination", report["destination"]),
        *_setup(report),
        ("written as", f"{report['convention']}: {report['formats']}"),
        ("time", f"{report['seconds']:.1f} s"),
        *notes,
    ]
    _table(facts)
    before, after = (sum(layer[key] for layer in layers) for key in ("source_bytes", "bytes"))
    sizes = [
        (f"{len(layers)} quantized layers", before, after),
        ("the rest", report["source_bytes"] - before, report["destination_bytes"] - after),
        ("total", report["source_bytes"], report["destination_bytes"]),
    ]
    rows = [(name, _megabytes(old), _megabytes(new), f"{new / old:.2f}x" if old else "") for name, old, new in sizes]
    _table(rows, ("", "source", "destination", "ratio"))
    worst = sorted(layers, key=lambda layer: -layer["relative_error"])[:_WORST]
    _table([(f"{layer['relative_error']:.2%}", layer["name"]) for layer in worst], ("relative error", "worst layers"))
    if found := report["calibration"]:
        sides = {"rounded to nearest": found["nearest"], "calibrated": found["calibrated"]}
        scores = [
            (name, f"{each['kl_divergence']:.4g}", f"{each['top1_agreement']:.1%}") for name, each in sides.items()
        ]
        _table(scores, (f"{found['held_out_tokens']} held-out tokens", "KL divergence", "top-1 agreement"))


def _setup(report: dict[str, Any]) -> list[tuple[str, str]]:
    return [("recipe", report["recipe"]), ("device", _device(report)), ("backend", report["backend"])]


def _device(report: dict[str, Any]) -> str:
    return f"{report['device']} ({report['hardware']})"


def _megabytes(count: int) -> str:
    return f"{count / 1e6:,.1f} MB"


def _table(rows: Iterable[Sequence[str]], header: Sequence[str] | None = None) -> None:
    label, *others = header or ("", "")
    table = Table(
        Column(label, no_wrap=True),
        *[Column(title, overflow="fold") for title in others],
        show_header=header is not None,
        box=None if header is None else box.ROUNDED,
    )
    for row in rows:
        table.add_row(*[Text(printable(cell)) for cell in row])  # rich reads markup in a str, never in a Text
    Console().print(table)
