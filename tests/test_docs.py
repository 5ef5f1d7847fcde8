"""The documentation says what is true: its examples run, and its tables are those of the stored results."""

import re
from pathlib import Path

import offline
import pytest
import torch
from layer_cases import RECIPES

from fewbits._kernels import hopper, portable
from fewbits._kernels.hopper.operands import decoded_dtype
from fewbits.nn._recipes import NAMED

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("page", "name"),
    [
        ("README.md", "y"),
        ("docs/interface.md", "y"),
        ("docs/products.md", "y"),
        ("docs/formats.md", "c"),
        ("docs/attention.md", "y"),
        ("docs/reductions.md", "y"),
        ("docs/training.md", "y"),
        ("docs/fusion.md", "own"),
        ("docs/experts.md", "y"),
    ],
)
def test_the_first_example_runs(page, name):
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1], names)
    assert names[name].shape.numel() > 0


def test_the_tables_are_current(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import report

    assert report.rewritten(report.PAGE.read_text()) == report.PAGE.read_text()


def table(page, first_heading):
    """Its rows by their first cells, each with its cells by their headings."""
    text = re.search(rf"^\| {first_heading} \|.*\n(\|.*\n)+", (ROOT / page).read_text(), re.MULTILINE)[0]
    headings, _, *rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    return {row[0].split("`")[0]: dict(zip(headings, row, strict=True)) for row in rows}


def test_every_recipe_is_described_and_measured():
    rows = table("docs/models.md", "Name").items()
    described = {name: (row["Weights"], row["Activations"].replace("not quantized", "") or None) for name, row in rows}
    assert described == NAMED == RECIPES
    assert list(table("docs/models.md", "Recipe"))[1:] == list(NAMED)


FAMILIES = {
    "16-bit": [(torch.bfloat16,) * 2, (torch.float16,) * 2],
    "FP8": [NAMED[recipe][::-1] for recipe in ("fp8", "fp8_row", "fp8_tensor")],
    **{family: [NAMED[family.lower()]] for family in ("int8", "MXFP8", "MXFP4", "NVFP4")},
    "Weights alone": [(torch.bfloat16, weight) for weight, activation in NAMED.values() if activation is None],
}


def is_native(x, w, target):
    if not target.is_hopper:
        return portable.instruction(x, w, target).native
    problem = offline.gemm_problem(256, 1024, 1024, x, w)
    assert hopper.obstacle(problem) is None
    return decoded_dtype(problem) is None


def test_the_support_table_is_what_the_plans_do():
    rows = table("docs/hardware.md", "Target")
    assert list(rows) == [*offline.TARGETS, "CPU"]
    assert [name for name, row in rows.items() if row["Tested"] != "Compiled only"] == ["sm90", "CPU"]
    for name, target in offline.TARGETS.items():
        for family, pairings in FAMILIES.items():
            found = {"native" if is_native(x, w, target) else "emulated" for x, w in pairings}
            assert found == {rows[name][family]}, (name, family)
