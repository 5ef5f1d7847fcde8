"""What we use of other projects' private names is in one module."""

import re
from pathlib import Path

import torch

import fewbits as fb

PRIVATE = re.compile(r"\b(?:torch|triton)(?:\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-z]|triton\.runtime\.")


def test_only_one_module_names_them():
    package = Path(fb.__file__).parent
    lines = [(path.name, line) for path in package.rglob("*.py") for line in path.read_text().splitlines()]
    naming = {name for name, line in lines if PRIVATE.search(re.sub(r'".*"', "", line))}
    assert naming == {"_compat.py"}


def test_fuse_breaks_the_graph_where_dynamo_lacks_them(monkeypatch):
    monkeypatch.setattr("fewbits._fusion.dynamo.comptime", None)
    torch.compiler.reset()
    x = torch.randn(4, 32)
    compiled = torch.compile(lambda x: fb.dequantize(fb.fuse(lambda x, by=2: x * by, x)), backend="aot_eager")
    assert torch.equal(compiled(x), 2 * x)
