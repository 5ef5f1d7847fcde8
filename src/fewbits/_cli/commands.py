"""The commands and their arguments."""

import io
import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from fewbits._cli import arguments, block, conformance, environment, experts, language_model, tables
from fewbits._cli.arguments import Failure
from fewbits.nn._recipes import NAMED

app = typer.Typer(
    help="Low-precision kernels for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default the GPU, if there is one.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
Report = dict[str, Any]


@app.command()
def compare(
    model: Annotated[
        str | None, typer.Argument(help="A causal language model for transformers: a hub id or a folder.")
    ] = None,
    recipe: Annotated[str, typer.Option(help=f"One of {', '.join(NAMED)}.")] = "fp8",
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="UTF-8 text to score. By default, built-in English prose.")
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option(min=arguments.MIN_TOKENS, help=f"The most tokens to score. By default {arguments.TOKENS}."),
    ] = None,
    device: Device = None,
    dtype: Annotated[
        str | None,
        typer.Option(help=f"One of {', '.join(arguments.DTYPES)}. By default float32 on the CPU, bfloat16 on a GPU."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Convert a model and measure it beside the original.

    Without a model, it runs offline on a built-in feed-forward block and expert layer.
    """
    setup = arguments.setup(recipe, device, dtype)
    if model is not None:
        prose = arguments.read_text(text, tokens or arguments.TOKENS)
        _report(lambda: language_model.compare(model, prose, setup), tables.show_language_model, as_json)
    elif text is not None or tokens is not None:
        raise Failure("--text and --tokens need a MODEL; the built-in block reads no text")
    else:
        _report(lambda: block.compare(setup) | {"expert_layer": experts.compare(setup)}, tables.show_block, as_json)


@app.command()
def info(
    device: Device = None,
    check: Annotated[
        bool, typer.Option("--check", help="Test every operation on the device. The exit status is 1 if any fails.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Print the versions, the device and its backend."""
    chosen = arguments.choose_device(device)
    if not check:
        _report(lambda: environment.describe(chosen), tables.show_environment, as_json)
    elif _report(lambda: conformance.run_checks(chosen), tables.show_checks, as_json)["failed"]:
        raise typer.Exit(1)


def _report(measure: Callable[[], Report], show: Callable[[Report], None], as_json: bool) -> Report:
    with redirect_stdout(sys.stderr):  # whatever a library prints must not spoil the JSON
        report = measure()
    if as_json:
        print(json.dumps(report, indent=2, allow_nan=False))
    else:
        show(report)
    return report


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a sample may hold any character
    try:
        app(prog_name="fewbits")
    except Failure as failure:
        sys.exit(f"Error: {tables.printable(str(failure))}")
    except torch.OutOfMemoryError:
        sys.exit("Error: the GPU ran out of memory. The original and the converted layers must fit side by side")
