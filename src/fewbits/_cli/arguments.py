"""Checked values from what the user typed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fewbits._checks import FLOATS, check_choice
from fewbits._cli.environment import describe_device
from fewbits._formats import as_format
from fewbits._ops.core.backends import backend_for
from fewbits.nn._recipes import Recipe, as_recipe, with_groups

DTYPES = {name: dtype for dtype, name in FLOATS.items()}
TOKENS = 4096
MIN_TOKENS = 16
CHARACTERS_PER_TOKEN = 32  # prose has about 4; reading no more than this keeps a huge file out of memory


class Failure(Exception):
    """Something that the user can put right. It is printed as one line."""


@contextmanager
def failing_as(summary: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turns errors of these kinds into a `Failure` that starts with `summary`."""
    try:
        yield
    except (Failure, torch.OutOfMemoryError):
        raise
    except kinds as error:
        first_line = str(error).strip().partition("\n")[0]
        raise Failure(summary + (first_line or type(error).__name__)) from error


class Changes(NamedTuple):
    """What the options change in a named recipe."""

    group_size: int | None = None
    zero_point: bool = False
    head: str | None = None

    def applied_to(self, name: str) -> Recipe:
        recipe = as_recipe(name, head=None if self.head is None else as_format(self.head.lower(), "--head"))
        if self.zero_point and recipe.weight.element != "int4":
            raise ValueError(f"--zero-point needs --recipe int4_weights, int4_fp8 or int4_int8; {name} has none")
        if self.group_size is not None:
            if "int4" not in (recipe.weight.element, recipe.head and recipe.head.element):
                raise ValueError(
                    "--group-size needs --recipe int4_weights, int4_fp8 or int4_int8, or --head int4_1x128; "
                    f"{name} has its own"
                )
            if self.group_size < 16 or self.group_size % 16:
                raise ValueError(f"--group-size is {self.group_size}; it must be a multiple of 16, such as 64")
        return with_groups(recipe, self.group_size, self.zero_point)


class Setup(NamedTuple):
    """What a comparison runs with."""

    recipe_name: str
    recipe: Recipe
    device: torch.device
    dtype_name: str
    fit: bool = True  # whether groups of int4 shrink to divide the model's rows

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.dtype_name]

    def describe(self) -> dict[str, Any]:
        return {"recipe": self.recipe_name, "dtype": self.dtype_name, **describe_device(self.device)}


def setup(recipe: str, device: str | None, dtype: str | None, changes: Changes) -> Setup:
    chosen = choose_device(device)
    if dtype is None:
        # Rounding to 16 bits adds its own noise to the measured error, and most CPUs are slow at it.
        dtype = "float32" if chosen.type == "cpu" else "bfloat16"
    with failing_as("", ValueError):
        check_choice("dtype", dtype, DTYPES)
        return Setup(recipe.lower(), changes.applied_to(recipe), chosen, dtype, changes.group_size is None)


def choose_device(name: str | None) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    if name is None:
        name = "cuda" if gpus else "cpu"
    with failing_as("", ValueError):
        check_choice("device", name, ["cpu", "cuda", *gpus] if gpus else ["cpu"])
    device = torch.device("cuda:0" if name == "cuda" else name)
    with failing_as(f"{device} cannot be used: ", ImportError):
        backend_for(device)
    return device


class Text(NamedTuple):
    name: str
    content: str
    max_tokens: int


def read_text(path: Path | None, max_tokens: int) -> Text:
    """The start of a file, or of the built-in prose."""
    name = "the built-in text" if path is None else str(path)
    try:
        with open(path or Path(__file__).with_name("prose.txt"), encoding="utf-8-sig") as file:
            content = file.read(min(max_tokens * CHARACTERS_PER_TOKEN, 2**30)).strip()
    except OSError as error:
        raise Failure(f"cannot read {name}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise Failure(f"{name} is not UTF-8 text; save it as UTF-8") from error
    if "\0" in content:
        raise Failure(f"{name} is not UTF-8 text, for it holds NUL bytes; save it as UTF-8")
    if not content:
        raise Failure(f"{name} is empty; it must hold text")
    return Text(name, content, max_tokens)
