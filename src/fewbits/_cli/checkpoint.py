"""`fewbits quantize`."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from fewbits._checkpoints.calibrating import Text
from fewbits._checkpoints.output.writing import as_bytes
from fewbits._checkpoints.quantizing import quantize_checkpoint
from fewbits._cli import pretrained
from fewbits._cli.arguments import Failure, Setup, failing_as


def quantize(
    source: str,
    destination: Path,
    setup: Setup,
    skip: Sequence[str],
    shard_size: str,
    overwrite: bool,
    portable: bool | None,
    text: Text | None,
) -> dict[str, Any]:
    pretrained.import_transformers()
    console, start = Console(stderr=True), time.perf_counter()
    columns = ("quantizing", BarColumn(), DownloadColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("", total=None)

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()  # not before, since a download has bars of its own

    try:
        with failing_as("", ValueError, TypeError):
            report = quantize_checkpoint(
                source,
                destination,
                setup.recipe_name,
                skip=skip,
                device=setup.device,
                overwrite=overwrite,
                portable=portable,
                shard_size=as_bytes("--shard-size", shard_size),
                progress=advance,
                formats=setup.recipe,
                fit=setup.fit,
                text=text,
            )
    except OSError as error:
        raise Failure(f"cannot write {destination}: {error}") from error
    except torch.OutOfMemoryError:
        remedy = "--calibration-text, with which a block at a time is there" if text and text.windows is None else None
        raise Failure(f"the GPU ran out of memory; free some, or pass {remedy or '--device cpu'}") from None
    finally:
        if bar.live.is_started:
            bar.stop()
    described = {key: value for key, value in setup.describe().items() if key != "dtype"}
    places = {"source": source, "destination": str(destination)}
    return places | described | report | {"seconds": time.perf_counter() - start}
