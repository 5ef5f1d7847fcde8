"""The documentation says what is true: its examples run, and its tables are those of the stored results."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("page", "name"),
    [
        ("README.md", "y"),
        ("docs/interface.md", "y"),
        ("docs/formats.md", "c"),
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
