"""The commands and their arguments."""

import io
import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import fewbits
from fewbits._checkpoints.output.writing import SHARD_SIZE
from fewbits._cli import (
    arguments,
    calibration,
    checkpoint,
    checks,
    description,
    environment,
    language_model,
    offline,
    serving,
    tables,
)
from fewbits._cli.arguments import Changes, Failure
from fewbits._cli.chat import replies, session
from fewbits.nn._recipes import NAMED

app = typer.Typer(
    help="Low-precision kernels for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Device = Annotated[
    str | None, typer.Option(metavar="NAME", help="cpu, cuda or cuda:N. By default the GPU, if there is one.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
GroupSize = Annotated[
    int | None,
    typer.Option(metavar="N", help="Of int4. By default the largest of 128, 64, 32 and 16 that divides the rows."),
]
ZeroPoint = Annotated[bool, typer.Option("--zero-point", help="Give each group of int4 weights a zero point.")]
Head = Annotated[
    str | None,
    typer.Option(metavar="FORMAT", help="Also quantize the output head and the embedding: int8_row or int4_1x128."),
]
Calibrate = Annotated[bool, typer.Option("--calibrate", help="Calibrate, on text that the model samples itself.")]
CalibrationText = Annotated[Path | None, typer.Option(metavar="FILE", help="Calibrate on this UTF-8 text.")]
Report = dict[str, Any]
_RECIPES, _DTYPES = ", ".join(NAMED), ", ".join(arguments.DTYPES)
Dtype = Annotated[
    str | None,
    typer.Option(metavar="NAME", help=f"One of {_DTYPES}. By default float32 on the CPU, bfloat16 on a GPU."),
]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"fewbits {fewbits.__version__}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


@app.command(short_help="Chat with a quantized model.")
def chat(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A causal language model, quantized or not: a hub id or a folder.")
    ],
    recipe: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"For a MODEL that is not quantized: {_RECIPES}. By default fp8.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")] = None,
    temperature: Annotated[float | None, typer.Option(metavar="X", help="0 is greedy.")] = None,
    top_k: Annotated[
        int | None, typer.Option(metavar="N", help="Sample from the N likeliest tokens. 0 is all.")
    ] = None,
    top_p: Annotated[float | None, typer.Option(metavar="P", help="From the likeliest that add up to P.")] = None,
    min_p: Annotated[float | None, typer.Option(metavar="P", help="From those with P of the best's chance.")] = None,
    repetition_penalty: Annotated[float | None, typer.Option(metavar="X", help="1 is none.")] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(metavar="N", help=f"Of a reply. By default the model's, or {replies.LONGEST_REPLY}.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", min=0, max=2**63 - 1, help="Of sampling.")] = None,
    device: Device = None,
    dtype: Dtype = None,
    group_size: GroupSize = None,
    zero_point: ZeroPoint = False,
    head: Head = None,
) -> None:
    """Chat with a quantized checkpoint, or with a model that is quantized as it loads.

    Each line of the input is a message. Sampling follows the model's generation config, but for the options given.
    """
    changes = Changes(group_size, zero_point, head)
    setup = arguments.setup("fp8" if recipe is None else recipe, device, dtype, changes)
    sampling = replies.Sampling(temperature, top_k, top_p, min_p, repetition_penalty, max_new_tokens)
    session.chat(model, setup, recipe is not None or changes != Changes(), system, sampling, seed)


@app.command(
    short_help="Serve a model through vLLM.",
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
    options_metavar="[OPTIONS, AND THOSE OF vllm serve]",
)
def serve(
    context: typer.Context,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="Quantized or not: a hub id or a folder.")],
    recipe: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"Quantize a 16-bit MODEL as it loads: {_RECIPES}.")
    ] = None,
) -> None:
    """Start vLLM's OpenAI server with fewbits' kernels. Options after MODEL that are not listed here go to vLLM.

    It listens on 127.0.0.1 unless --host is given, and reports no usage.
    """
    serving.serve(model, recipe, context.args)


@app.command(short_help="Measure the error, size and speed of a quantized model.")
def compare(
    model: Annotated[
        str | None,
        typer.Argument(metavar="MODEL", help="A causal language model or a text encoder: a hub id or a folder."),
    ] = None,
    recipe: Annotated[str | None, typer.Option(metavar="NAME", help=f"One of {_RECIPES}. By default fp8.")] = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="QUANTIZED", help="A quantized checkpoint of MODEL, to measure in place of a recipe."),
    ] = None,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="UTF-8 text to score. By default, built-in English prose.")
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=arguments.MIN_TOKENS, help=f"The most tokens to score. By default {arguments.TOKENS}."
        ),
    ] = None,
    device: Device = None,
    dtype: Dtype = None,
    group_size: GroupSize = None,
    zero_point: ZeroPoint = False,
    head: Head = None,
    calibrate: Calibrate = False,
    calibration_text: CalibrationText = None,
    as_json: AsJson = False,
) -> None:
    """Convert a model, or load its quantized checkpoint, and measure it beside the original.

    Without a model, it runs offline on a built-in feed-forward block and expert layer.
    """
    if against is not None and recipe is not None:
        raise Failure("--recipe cannot go with --against, since a checkpoint has its own")
    changes, calibrate = Changes(group_size, zero_point, head), calibrate or calibration_text is not None
    if (changes != Changes() or calibrate) and (against is not None or model is None):
        raise Failure("--calibrate, --group-size, --zero-point and --head need a MODEL to quantize, without --against")
    if against is not None and model is None:
        raise Failure("--against needs a MODEL, the original to compare it with")
    setup = arguments.setup("fp8" if recipe is None else recipe, device, dtype, changes)
    if model is not None:
        prose = arguments.read_text(text, tokens or arguments.TOKENS)
        given = calibration.requested(model, calibration_text, None, 0, setup) if calibrate else None
        _report(
            lambda: language_model.compare(model, prose, setup, against, given), tables.show_language_model, as_json
        )
    elif text is not None or tokens is not None:
        raise Failure("--text and --tokens need a MODEL; the built-in block reads no text")
    else:
        _report(lambda: offline.compare(setup), tables.show_block, as_json)


@app.command()
def quantize(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A model for transformers, in safetensors: a folder or a hub id.")
    ],
    destination: Annotated[Path, typer.Argument(metavar="DESTINATION", help="The folder to make.")],
    recipe: Annotated[str, typer.Option(metavar="NAME", help=f"One of {_RECIPES}.")] = "fp8",
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Modules to leave, besides the default ones. It may be repeated."),
    ] = None,
    device: Device = None,
    shard_size: Annotated[
        str, typer.Option(metavar="SIZE", help="The most in one file, which is held in memory.")
    ] = SHARD_SIZE,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace DESTINATION and all that it holds.")] = False,
    portable: Annotated[
        bool | None,
        typer.Option(
            help="Write only what transformers reads. That is the default, but for experts that it never does."
        ),
    ] = None,
    group_size: GroupSize = None,
    zero_point: ZeroPoint = False,
    head: Head = None,
    calibrate: Calibrate = False,
    calibration_text: CalibrationText = None,
    calibration_tokens: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="The most to calibrate on. By default 131072 on a GPU, 16384 on a CPU."),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=2**63 - 1, help="Of calibration. By default 0.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a quantized copy of a checkpoint, in a public convention."""
    setup = arguments.setup(recipe, device, None, Changes(group_size, zero_point, head))
    text = None
    if calibrate or calibration_text is not None:
        text = calibration.requested(source, calibration_text, calibration_tokens, seed or 0, setup)
    elif calibration_tokens is not None or seed is not None:
        raise Failure("--calibration-tokens and --seed need --calibrate or --calibration-text")
    write = partial(checkpoint.quantize, source, destination, setup, skip or (), shard_size, overwrite, portable, text)
    _report(write, tables.show_checkpoint, as_json)


@app.command(short_help="Describe the device, or a checkpoint.")
def info(
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="A checkpoint to describe: a hub id or a folder.")
    ] = None,
    device: Device = None,
    check: Annotated[
        bool, typer.Option("--check", help="Test every operation on the device. The exit status is 1 if any fails.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Print the versions and the device, test it with --check, or describe a MODEL.

    Of a MODEL it reads only the config and the headers. The exit status is 1 if it cannot be loaded.
    """
    chosen = arguments.choose_device(device)
    if model is not None and check:
        raise Failure("--check tests the device, and cannot go with a MODEL")
    if model is not None:
        if _report(lambda: description.describe(model, chosen), tables.show_description, as_json)["refusal"]:
            raise typer.Exit(1)
    elif not check:
        _report(lambda: environment.describe(chosen), tables.show_environment, as_json)
    elif _report(lambda: checks.run_checks(chosen), tables.show_checks, as_json)["failed"]:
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
